"""A criterion from the bases of the responses and of the design.

In the basis of the responses, H + E is the identity. So the squared cosines θ of the angles
between the two spans are the eigenvalues of H, and the squared sines those of E. The sines come
from residuals, since ``1 - θ`` would leave no digit of a strong effect.
"""

from collections.abc import Callable

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._backend.spectrum import spectrum
from ..._core.cholesky import cholesky
from ..._core.grouping import group_means
from ..._core.regression import products, residual
from ..angles import (
    Projection,
    cosines_and_sines,
    cross_products,
    first_residual,
    odds,
    padding_rows,
    project_narrower,
    roots,
    weighted,
)
from .criteria import Dimensions, Score, from_roots, pillai_trace
from .design import Design


@jit
def criterion(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    size: Dimensions | None,
    *,
    test: str,
    nuisance: int,
    groups: int,
) -> Score:
    """The score of each data set. `size` is None if no basis has a zero column."""
    if test == "pillai" or has_one_root(z.shape[-1], design, nuisance):
        cross, squared_sines = _by_traces(be, z, design, weights, size, nuisance, groups)
        trace = pillai_trace(be, cross)
        ratio = odds(be, trace, squared_sines)  # the root itself, if there is only one
        return (
            Score(trace, ratio) if test == "pillai" else Score(from_roots(be, test, ratio[:, None]))
        )

    def by_roots(be: Backend, parts: Projection, *, test: str) -> Array:
        return from_roots(be, test, roots(be, parts))

    parts = split(be, z, design, weights, nuisance, groups, full_rank=size is None)
    return Score(be.with_derivative_of(by_roots, _by_cholesky, parts, test=test))


def in_blocks(be: Backend, function: Callable[..., Score], arrays: Tree) -> Score:
    """Apply `criterion` to a block of data sets at a time, with no copy of what they share."""
    (b, n, k), design = arrays[0].shape, arrays[1]

    def of_block(*block: Tree) -> Score:
        own = tree_map(lambda part, whole: whole if whole.shape[0] == 1 else part, block, arrays)
        return function(be, *own)

    for_each = tree_map(lambda array: be.xp.broadcast_to(array, (b, *array.shape[1:])), arrays)
    return be.map_blocks(of_block, for_each, cost=n * (k + design.basis.shape[-1]) // 4)


def has_one_root(k: int, design: Design, nuisance: int) -> bool:
    """Whether k responses and this design leave at most one root, whatever their values."""
    return k == 1 or (design.groups is None and design.basis.shape[-1] - nuisance == 1)


def split(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    nuisance: int,
    groups: int,
    *,
    full_rank: bool = False,
) -> Projection:
    """Project the narrower of the responses' and the tested basis on the other."""
    if not groups:
        bases = weighted(be, weights, z, design.basis[:, :, nuisance:])
        return project_narrower(be, *bases, full_rank=full_rank)
    # Absorbed groups have no basis: take the fitted values and residuals of the full model.
    fitted = group_means(be, z, weights, design.groups, groups)
    left = z - fitted
    if (others := design.within_groups) is not None:
        others = be.xp.broadcast_to(others, (*z.shape[:2], others.shape[2]))
        left = residual(be, left, others, weights)
        fitted = z - left
    inside, outside = weighted(be, weights, fitted, left)
    return Projection(inside, outside, None if full_rank else padding_rows(be, z, weights))


def _by_traces(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    size: Dimensions | None,
    nuisance: int,
    groups: int,
) -> tuple[Array, Array]:
    """The fast path: a matrix with the cosines as singular values, and the sum of squared sines.

    That sum is what Pillai's trace lacks of its greatest value. No eigenvalue is computed.
    """
    xp = be.xp
    if groups:
        assert size is not None
        parts = split(be, z, design, weights, nuisance, groups)
        s = xp.minimum(size.rank, size.hypothesis)
        sines = _total_squares(be, parts.outside) - (size.rank - s)
        # That cancels if so few groups have rows that some angles must be right ones.
        rough, *arrays = be.stop_gradient((sines, parts, s))
        exact = be.recompute_where(size.rank > s, rough * 1, _least_squared_sines, tuple(arrays))
        return parts.inside, exact + (sines - rough)

    z, tested = weighted(be, weights, z, design.basis[:, :, nuisance:])
    cross = cross_products(be, tested, z)

    def squared_sines(*, of_design: bool) -> Array:
        bases = (tested, z, cross.mT) if of_design else (z, tested, cross)
        left, excess = first_residual(*bases)
        return _total_squares(be, left) - _total_squares(be, excess)

    if size is None:
        return cross, squared_sines(of_design=z.shape[-1] > tested.shape[-1])
    tall = size.rank > size.hypothesis
    return cross, xp.where(tall, squared_sines(of_design=True), squared_sines(of_design=False))


def _total_squares(be: Backend, stack: Array) -> Array:
    b, rows, columns = stack.shape
    return be.squares(be.xp.reshape(stack, (b, rows * columns)))


def _least_squared_sines(be: Backend, parts: Projection, count: Array) -> Array:
    sines = cosines_and_sines(be, parts)[1]
    counted = be.xp.astype(be.arange(sines.shape[1]), count.dtype) < count[:, None]
    return be.squares(be.xp.where(counted, sines, 0.0))


def _by_cholesky(be: Backend, parts: Projection, *, test: str) -> Array:
    """The score for derivatives: less accurate than `roots` gives, but smooth if roots repeat."""
    xp = be.xp
    error = products(be, parts.outside, parts.outside, None)
    error = error if parts.padding is None else error + parts.padding
    # An infinite root has no derivative, and must not spoil that of a covariate which is shared.
    definite = xp.all(
        xp.isfinite(be.cholesky(be.stop_gradient(error))[1]), axis=(1, 2), keepdims=True
    )
    upper, inverse = cholesky(be, xp.where(definite, error, be.eye(error.shape[-1], error.dtype)))
    if test == "wilks":
        return -2 * xp.sum(xp.log(xp.linalg.diagonal(upper)), axis=-1)
    scaled = parts.inside @ inverse
    return spectrum(be, scaled)[0][:, 0] if test == "roy" else _total_squares(be, scaled)
