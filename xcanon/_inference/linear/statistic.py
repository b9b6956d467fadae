"""A criterion from the bases of the responses and of the design.

In the basis of the responses, H + E is the identity. So the squared cosines θ of the angles
between the two spans are the eigenvalues of H, and the squared sines those of E. The sines come
from residuals, since ``1 - θ`` would leave no digit of a strong effect.
"""

from functools import partial
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._backend.spectrum import spectrum
from ..._core.covariance import cholesky
from ..._core.distances import safe_root
from ..._core.grouping import group_means
from ..._core.moments import sum_products, tsqr
from ..._core.regression import products, residual
from ..angles import live_columns, odds
from .criteria import Dimensions, Score, from_roots
from .design import Design


class Split(NamedTuple):
    """One basis, of m columns, as its parts in and out of the span of the other."""

    inside: Array  # (b, ·, m): its singular values are the cosines
    outside: Array  # (b, n, m): its singular values are the sines
    dead: Array | None  # (b, m, m): rows that put zero columns at a right angle


def observed_score(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    size: Dimensions | None,
    **options: Any,
) -> Score:
    """The score of each data set. `size` is None if no basis has a zero column."""
    (b, n, k), arrays = z.shape, (z, design, weights, size)

    def of_block(*block: Tree) -> Score:
        own = tree_map(lambda part, whole: whole if whole.shape[0] == 1 else part, block, arrays)
        return _score(be, *own, **options)

    spread = tree_map(lambda array: be.xp.broadcast_to(array, (b, *array.shape[1:])), arrays)
    return be.map_blocks(of_block, spread, cost=n * (k + design.basis.shape[-1]) // 4)


def has_one_root(k: int, design: Design, nuisance: int) -> bool:
    """Whether k responses and this design leave at most one root, whatever their values."""
    return k == 1 or (design.groups is None and design.basis.shape[-1] - nuisance == 1)


@jit
def _score(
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
    xp = be.xp
    if test != "pillai" and not has_one_root(z.shape[-1], design, nuisance):
        parts = split(be, z, design, weights, nuisance, groups, full_rank=size is None)
        return Score(be.with_derivative_of(_from_angles, _smooth, parts, test=test))

    # Pillai's trace V, and what it lacks of its greatest value.
    if groups:
        assert size is not None
        parts = split(be, z, design, weights, nuisance, groups)
        inside, s = parts.inside, xp.minimum(size.rank, size.hypothesis)
        shortfall = total_squares(be, parts.outside) - (size.rank - s)
        # That cancels if so few groups have rows that some angles must be right ones.
        rough, *arrays = be.stop_gradient((shortfall, parts, s))
        exact = be.recompute_where(size.rank > s, rough * 1, _least_squared_sines, tuple(arrays))
        shortfall = exact + (shortfall - rough)
    else:
        z, tested = _weighted(be, weights, z, design.basis[:, :, nuisance:])
        inside = _cross_products(be, tested, z)
        left_of = partial(_residual_squares, be, z, tested, inside)
        if size is None:
            shortfall = left_of(of_design=z.shape[-1] > tested.shape[-1])
        else:
            tall = size.rank > size.hypothesis
            shortfall = xp.where(tall, left_of(of_design=True), left_of(of_design=False))
    trace = total_squares(be, inside)
    ratio = odds(be, trace, shortfall)
    if test == "pillai":
        return Score(trace, ratio)
    return Score(from_roots(be, test, ratio[:, None]))


def total_squares(be: Backend, stack: Array) -> Array:
    """The sum of squares of each matrix."""
    b, rows, columns = stack.shape
    return be.squares(be.xp.reshape(stack, (b, rows * columns)))


def split(
    be: Backend,
    z: Array,
    design: Design,
    weights: Array | None,
    nuisance: int,
    groups: int,
    *,
    full_rank: bool = False,
) -> Split:
    """Split the narrower of the two bases."""
    if groups:
        inside, outside = _split_by_groups(be, z, design, weights, groups)
        narrow = _weighted(be, weights, z)[0]
    else:
        z, tested = _weighted(be, weights, z, design.basis[:, :, nuisance:])
        inside, of_design = _cross_products(be, tested, z), z.shape[-1] > tested.shape[-1]
        outside, excess = _residual(z, tested, inside, of_design=of_design)
        narrow, wide, inside = (tested, z, inside.mT) if of_design else (z, tested, inside)
        outside -= wide @ excess
    if full_rank:
        return Split(inside, outside, None)
    b, _, m = outside.shape
    dead = be.xp.astype(~live_columns(be, narrow, None), z.dtype)[:, None, :] * be.eye(m, z.dtype)
    return Split(inside, outside, be.xp.broadcast_to(dead, (b, m, m)))


def cosines_and_sines(be: Backend, parts: Split) -> tuple[Array, Array]:
    """Of the principal angles, from the smallest angle to the largest. Values only."""
    rows = tsqr(be, parts.outside, None)
    rows = rows if parts.dead is None else be.xp.concat([rows, parts.dead], axis=1)
    return be.singular_values(parts.inside), be.xp.flip(be.singular_values(rows), axis=-1)


def _least_squared_sines(be: Backend, parts: Split, count: Array) -> Array:
    sines = cosines_and_sines(be, parts)[1]
    counted = be.xp.astype(be.arange(sines.shape[1]), count.dtype) < count[:, None]
    return be.squares(be.xp.where(counted, sines, 0.0))


def _from_angles(be: Backend, parts: Split, *, test: str) -> Array:
    cosines, sines = cosines_and_sines(be, parts)
    return from_roots(be, test, odds(be, cosines * cosines, sines * sines))


def _smooth(be: Backend, parts: Split, *, test: str) -> Array:
    """The same by a Cholesky factor of E: less accurate, but smooth also where roots repeat."""
    xp = be.xp
    error = products(be, parts.outside, parts.outside, None)
    error = error if parts.dead is None else error + parts.dead
    # An infinite root has no derivative, and must not spoil that of a covariate which is shared.
    sound = xp.all(xp.isfinite(be.cholesky(be.stop_gradient(error))[1]), axis=(1, 2), keepdims=True)
    upper, inverse = cholesky(be, xp.where(sound, error, be.eye(error.shape[-1], error.dtype)))
    if test == "wilks":
        return -2 * xp.sum(xp.log(xp.linalg.diagonal(upper)), axis=-1)
    scaled = parts.inside @ inverse
    return spectrum(be, scaled)[0][:, 0] if test == "roy" else total_squares(be, scaled)


def _weighted(be: Backend, weights: Array | None, *bases: Array) -> tuple[Array, ...]:
    """Bases that are orthonormal without the weights."""
    return bases if weights is None else tuple(one * safe_root(be, weights) for one in bases)


def _cross_products(be: Backend, tested: Array, z: Array) -> Array:
    """``tested.mT @ z``, with no copy of a shared design for each data set."""
    return sum_products(be, lambda z, tested: [(tested, z)], z, tested)[0]


def _residual(z: Array, tested: Array, cross: Array, *, of_design: bool) -> tuple[Array, Array]:
    """What one basis has outside the other, up to sign; and its excess coordinates in the other.

    The excess is there because the bases are orthonormal only up to rounding.
    """
    left = z @ cross.mT if of_design else tested @ cross
    left -= tested if of_design else z
    return left, (left.mT @ z).mT if of_design else tested.mT @ left


def _residual_squares(
    be: Backend, z: Array, tested: Array, cross: Array, *, of_design: bool
) -> Array:
    left, excess = _residual(z, tested, cross, of_design=of_design)
    return total_squares(be, left) - total_squares(be, excess.mT if of_design else excess)


def _split_by_groups(
    be: Backend, z: Array, design: Design, weights: Array | None, groups: int
) -> tuple[Array, ...]:
    """The fitted values and residuals of `z` in the full model, whose groups are absorbed."""
    fitted = group_means(be, z, weights, design.groups, groups)
    left = z - fitted
    if design.within_groups is not None:
        others = be.xp.broadcast_to(
            design.within_groups, (*z.shape[:2], design.within_groups.shape[2])
        )
        left = residual(be, left, others, weights)
        fitted = z - left
    return _weighted(be, weights, fitted, left)
