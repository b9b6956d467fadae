"""From a `Sample` to its `Factorization`. This is where rank is decided."""

from typing import Any

from .._backend import Array, Backend, DType, RowMap, Tree, copied, jit, tree_map
from .._core.cholesky_qr import has_full_rank
from .._core.diagonal import Diagonal
from .._core.factorization import Factorization, of_full_rank, with_explicit_scale
from .._core.jvp import factorization_jvp
from .._core.location import Location
from .._core.rank_revealing import qr_of_located
from .._core.relations import with_derivatives_off_span
from .._core.tolerances import Tolerance, limits
from .._core.triangular import Triangular
from .sample import Sample, differential_of


def location_of(
    be: Backend,
    sample: Sample,
    dtype: DType,
    diagonal: Diagonal | None = None,
    *,
    scaled: bool = True,
) -> tuple[Location, Array]:
    """The location in `dtype`, and p rows with the Gram matrix of the centred rows.

    Unless they are `scaled`, squares may leave the range.
    """
    xp, (count, shift, mean, root, *_), scale = be.xp, sample, None
    b, r, p = root.shape
    rounded = be.optimization_barrier(xp.astype(shift + mean, dtype, copy=False))
    mean = (shift - rounded) + mean
    if scaled:
        sizes = [shift, sample.mean, root]
        if diagonal is not None and diagonal.reg_covar is not None:
            sizes.append(xp.sqrt(diagonal.reg_covar) + xp.zeros_like(mean))
        scale = _scale_of(be, xp.concat(sizes, axis=1), float(xp.finfo(dtype).smallest_normal))
        mean, root = mean * scale, root * scale
    rows = root * xp.sqrt(count)
    if r < p:
        rows = xp.concat([rows, be.full((b, p - r, p), 0.0, root.dtype)], axis=1)
    length = xp.sqrt(be.squares(rows, -2))[:, None, :]
    if diagonal is not None:
        length = diagonal.length(be, length, count, scale)
    found = Location(rounded, scale, mean, count, length), rows
    return tree_map(lambda array: xp.astype(array, dtype, copy=False), found)


def _scale_of(be: Backend, rows: Array, tiny: float) -> Array:
    """Powers of two, which round nothing, that take the largest entry of each column near 1."""
    xp = be.xp
    peak = xp.max(xp.abs(rows), axis=-2, keepdims=True)
    return 2.0 ** -xp.floor(xp.log2(xp.where(peak > tiny, peak, 1.0)))


def factorize_sample(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, rtol: float
) -> Factorization:
    """The factorization of samples ``(b, ...)``, differentiable at constant rank.

    `stored` ``(b, 1, p)`` stands for `Tolerance.stored`, and has the dtype of the result. That has
    no scale only if every sample has full rank and a weight of at least 2.
    """
    found = factorize_fixed_sample(be, sample, diagonal, stored, rtol)
    if not be.is_differentiated(sample, diagonal):
        return found
    found = following_sample(be, with_explicit_scale(be, found), sample, diagonal)
    return with_derivatives_off_span(be, found, Tolerance(rtol)) if diagonal is None else found


def factorize_fixed_sample(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, rtol: float
) -> Factorization:
    """The same values, with no derivative."""
    each = tree_map(lambda term: term + be.xp.zeros_like(stored[:, :, :1]), diagonal)
    fixed = be.stop_gradient((sample._replace(differential=None), each, stored))
    return be.map_entries(_factorize, fixed, rtol=rtol)


def following_sample(
    be: Backend, found: Factorization, sample: Sample, diagonal: Diagonal | None
) -> Factorization:
    """A fit that has a scale and no derivative, with that of its sample's moments."""
    differential = differential_of(be, _scatter, found.scale, sample, diagonal)
    found = be.custom_jvp(_as_found, _scatter_jvp, differential, found)
    moved = (sample.mean - be.stop_gradient(sample.mean)) * be.stop_gradient(found.scale)
    return found.with_location(mean=found.mean + moved, count=sample.weight)


def _factorize(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, *, rtol: float
) -> Factorization:
    full, needs_fallback = _of_full_rank(be, sample, diagonal, stored, rtol=rtol)
    if be.any(needs_fallback) is False:
        return full
    full, arrays = with_explicit_scale(be, copied(full)), (sample, diagonal, stored)
    return be.recompute_where(needs_fallback, full, _of_any_rank, arrays, rtol=rtol)


@jit
def _of_full_rank(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, *, rtol: float
) -> tuple[Factorization, Array]:
    """The triangular factor, and flags for the fallback, which alone can take any range."""
    xp, (b, _, p) = be.xp, stored.shape
    location, rows = location_of(be, sample, stored.dtype, diagonal, scaled=False)
    bound = limits(be, rows, Tolerance(rtol))
    if diagonal is not None:
        added = diagonal.added_length(be, location) * be.eye(p, rows.dtype)
        rows = xp.concat([rows, added], axis=1)
    # Most roots come from a merge or from Cholesky, and are triangular already.
    index = be.arange(p)
    triangular = diagonal is None and be.any((rows != 0) & (index[:, None] > index)) is False
    upper = rows if triangular else be.qr_r(rows)
    upper = xp.where(be.diagonal(upper)[:, :, None] < 0, -upper, upper)
    qr = Factorization(location, Triangular(be.invert_upper(upper), upper), be.full((b,), p))
    length = xp.where(location.length > bound.floor**0.5, location.length, xp.nan)
    bound = bound._replace(
        rounding=xp.where(2 * stored > bound.rounding, 2 * stored, bound.rounding)
    )
    full = has_full_rank(be, location._replace(length=length), qr.transform, bound, diagonal)
    return of_full_rank(be, qr), ~(full & (location.count[:, 0, 0] >= 2))


def _of_any_rank(
    be: Backend, sample: Sample, diagonal: Diagonal | None, stored: Array, *, rtol: float
) -> Factorization:
    location, rows = location_of(be, sample, stored.dtype, diagonal)
    options: dict[str, Any] = {"tolerance": Tolerance(rtol, stored), "by_variable": True}
    return qr_of_located(be, location, _as_they_are, rows, None, diagonal, centre=False, **options)


def _as_they_are(location: Location, matrix: Array | None) -> RowMap:
    return RowMap(matrix=matrix)


def _scatter(be: Backend, scale: Array, sample: Sample, diagonal: Diagonal | None) -> Array:
    """S with its diagonal, on the scale of the centred rows."""
    scaled = sample._replace(
        root=sample.root * scale, differential=sample.differential * scale * scale.mT
    )
    scatter = scaled.covariance() * sample.weight
    if diagonal is None:
        return scatter
    added = diagonal.added(be, be.diagonal(scatter)[:, None, :], sample.weight, scale)
    return scatter + added * be.eye(scale.shape[-1], scale.dtype)


def _as_found(be: Backend, differential: Array, found: Factorization) -> Factorization:
    """`found`. For second derivatives in a scan, JAX differentiates this in place of the rule."""
    if not be.is_traced(differential):
        return found
    zeros = _scatter_jvp(be, None, (differential,), found).root._asdict()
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
