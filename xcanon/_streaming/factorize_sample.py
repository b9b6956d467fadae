"""From a `Sample` to its `Factorization`. This is where rank is decided."""

from typing import Any

from .._backend import Array, Backend, DType, RowMap, Tree, copied, jit, tree_map
from .._core.cholesky_qr import has_full_rank
from .._core.diagonal import Diagonal
from .._core.factorization import (
    Factorization,
    Location,
    Triangular,
    amplification,
    of_full_rank,
    uncentred_length,
)
from .._core.jvp import factorization_jvp
from .._core.rank_revealing import complete
from .._core.relations import for_any_rows
from .._core.tolerances import Tolerance
from .sample import Sample, change_in, scale_of


def centring_of(
    be: Backend, sample: Sample, dtype: DType, diagonal: Diagonal | None = None
) -> tuple[Location, Array]:
    """The centring in `dtype`, and p rows with the Gram matrix of the centred rows."""
    xp, (count, shift, mean, root, *_) = be.xp, sample
    b, r, p = root.shape
    sizes = [shift, mean, root]
    if diagonal is not None and diagonal.reg_covar is not None:
        sizes.append(xp.sqrt(diagonal.reg_covar) + xp.zeros_like(mean))
    scale = scale_of(be, xp.concat(sizes, axis=1), float(xp.finfo(dtype).smallest_normal))
    rounded = be.optimization_barrier(xp.astype(shift + mean, dtype))
    mean = ((shift - rounded) + mean) * scale
    rows = xp.concat(
        [root * scale * xp.sqrt(count), be.full((b, p - r, p), 0.0, root.dtype)], axis=1
    )
    length = xp.linalg.vector_norm(rows, axis=1, keepdims=True)
    if diagonal is not None:
        length = diagonal.length(be, length, count, scale)
    found = Location(rounded, scale, mean, count, length), rows
    return tree_map(lambda array: xp.astype(array, dtype), found)


def factorize_sample(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, rtol: float
) -> Factorization:
    """The factorization of samples ``(b, ...)``, differentiable at constant rank.

    `stored` ``(b, 1, p)`` stands for `Tolerance.stored`, and has the dtype of the result.
    """
    each = tree_map(lambda term: term + be.xp.zeros_like(stored[:, :, :1]), diagonal)
    fixed = be.stop_gradient((sample._replace(change=None), each, stored))
    found = be.map_entries(_factorize, fixed, rtol=rtol)
    if not be.is_differentiated(sample, diagonal):
        return found
    change = change_in(be, _scatter, found.scale, sample, diagonal)
    found = be.custom_jvp(_as_found, _scatter_jvp, change, found)
    moved = (sample.mean - be.stop_gradient(sample.mean)) * be.stop_gradient(found.scale)
    found = found.with_location(mean=found.mean + moved, count=sample.weight)
    return for_any_rows(be, found, Tolerance(rtol)) if diagonal is None else found


def _factorize(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, *, rtol: float
) -> Factorization:
    full, rows, needs_fallback = _of_full_rank(be, sample, diagonal, stored, rtol=rtol)
    if be.any(needs_fallback) is False:
        return full
    arrays = full.location, rows, diagonal, stored
    return be.recompute_where(needs_fallback, copied(full), _of_any_rank, arrays, rtol=rtol)


@jit
def _of_full_rank(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, *, rtol: float
) -> tuple[Factorization, Array, Array]:
    """The triangular factor, the rows of `centring_of`, and flags for the fallback."""
    xp, (b, _, p) = be.xp, stored.shape
    centring, rows = centring_of(be, sample, stored.dtype, diagonal)
    stack, rounding = rows, 2 * stored * uncentred_length(be, centring)
    if diagonal is not None:
        added = diagonal.added_length(be, centring) * be.eye(p, rows.dtype)
        stack = xp.concat([rows, added], axis=1)
        rounding = diagonal.unless_regular(be, rounding) * xp.sqrt(1 + diagonal.ridge)
    upper = be.qr_r(stack)
    upper = upper * xp.sign(be.diagonal(upper))[:, :, None]
    qr = Factorization(centring, Triangular(be.invert_upper(upper), upper), be.full((b,), p))
    full = has_full_rank(be, rows, qr, Tolerance(rtol), diagonal)
    return of_full_rank(be, qr), rows, ~(full & (amplification(be, rounding, qr.transform) < 1))


def _of_any_rank(
    be: Backend, centring: Location, rows: Array, diagonal: Any, stored: Any, *, rtol: float
) -> Factorization:
    options: dict[str, Any] = {"tolerance": Tolerance(rtol, stored), "by_variable": True}
    return complete(be, centring, _as_they_are, rows, None, diagonal, centre=False, **options)


def _as_they_are(centring: Location, matrix: Array | None) -> RowMap:
    return RowMap(matrix=matrix)


def _scatter(be: Backend, scale: Array, sample: Sample, diagonal: Diagonal | None) -> Array:
    """S with its diagonal, on the scale of the centred rows."""
    scaled = sample._replace(root=sample.root * scale, change=sample.change * scale * scale.mT)
    scatter = scaled.covariance() * sample.weight
    if diagonal is None:
        return scatter
    added = diagonal.added(be, be.diagonal(scatter)[:, None, :], sample.weight, scale)
    return scatter + added * be.eye(scale.shape[-1], scale.dtype)


def _as_found(be: Backend, change: Array, found: Factorization) -> Factorization:
    """`found`. For second derivatives in a scan, JAX differentiates this in place of the rule."""
    if not be.is_traced(change):
        return found
    zeros = _scatter_jvp(be, None, (change,), found).root._asdict()
    moving = {name: zero for name, zero in zeros.items() if zero is not None}
    return found.with_root(
        **{name: getattr(found.root, name) + zero for name, zero in moving.items()}
    )


@jit
def _scatter_jvp(be: Backend, arrays: Tree, tangents: Tree, found: Factorization) -> Tree:
    """The loadings are rows whose Gram matrix is S. Move them so that it changes as S does."""
    left = found.transform.mT @ (tangents[0] + tangents[0].mT) / 2
    moved = left - (left @ found.transform) @ found.loadings / 2
    return factorization_jvp(
        be,
        (found.loadings, None, None),
        (moved, None, None),
        found.with_location(shift=None, scale=None, mean=None),
        tolerance=Tolerance(0.0),
        by_variable=True,
        centre=False,
    )
