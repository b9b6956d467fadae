"""The QR factorisation of centred data: the fast path, and the fallback where it is needed."""

from typing import Any

from .._backend import Array, Backend, RowMap, Tree, copied, jit, tree_map
from .blocks import in_blocks
from .cholesky_qr import (
    Sample,
    cholesky_qr,
    constant_columns,
    second_pass,
    typical_mean,
    without_masked,
)
from .diagonal import DefiniteDiagonal, Diagonal
from .factorization import Factorization, of_full_rank, scalings, with_scale
from .grouping import centre_groups, of_own_group
from .jvp import factorization_jvp
from .moments import GroupMoments, moments
from .rank_revealing import complete, locate, rank_revealing_qr
from .shrinkage import Ridge, numeric, with_variances_kept
from .sums import over_rows, present_rows
from .tolerances import MANY_VARIABLES, Tolerance, limits, usable


def factor(
    be: Backend,
    x: Array,
    weights: Array | None = None,
    ridge: Ridge = None,
    *,
    tolerance: Tolerance,
    by_variable: bool = False,
    centre: bool = True,
    known: GroupMoments | None = None,
) -> Factorization:
    """The QR factorisation of each data set; `by_variable`, stepwise and with its span.

    Without `centre`, it is of the columns as they stand. If the `moments` of the rows are `known`,
    well-conditioned data are not read again. Differentiable at constant rank.
    """
    diagonal, share = numeric(be, x, weights, ridge, tolerance)
    options = {"tolerance": tolerance, "by_variable": by_variable, "centre": centre}
    sample = Sample(x, weights, diagonal, be.stop_gradient(known))
    qr = be.custom_jvp(_factor_each, _tangent, sample, **options)
    return qr if share is None else with_variances_kept(be, qr, diagonal.ridge)


def factor_within(
    be: Backend,
    x: Array,
    weights: Array | None,
    codes: Array,
    groups: int,
    ridge: Diagonal | None = None,
    *,
    tolerance: Tolerance,
    by_variable: bool = False,
    known: GroupMoments | None = None,
) -> tuple[GroupMoments, Factorization]:
    """The groups' pooled `moments`, and `factor` of the rows less their own group's mean.

    The fit's count is that of all the rows. Its location only sets the size of their rounding.
    Data with too few rows for any fast path get no Gram matrix.
    """
    if known is None and _too_few_rows(x, ridge, centre=True):
        found = centre_groups(be, present_rows(be, x, weights), weights, codes, groups)
        count = be.xp.broadcast_to(found.counts, (x.shape[0], groups, 1))
        known = GroupMoments(count, found.shift, found.mean, None)
    known = known or moments(be, x, weights, codes, groups)
    options = {"tolerance": tolerance, "by_variable": by_variable, "centre": True}
    fixed = known._replace(count=be.stop_gradient(known.count), gram=be.stop_gradient(known.gram))
    sample = Sample(x, weights, ridge, fixed, be.xp.broadcast_to(codes, x.shape[:2]))
    return known, be.custom_jvp(_factor_each, _tangent, sample, **options)


def _tangent(be: Backend, arrays: Tree, tangents: Tree, qr: Factorization, **options: Any) -> Tree:
    (x, weights, ridge, known, codes), change = arrays[0], tangents[0][:3]
    if codes is not None:  # the groups' means drop out of the derivative, as the overall mean does
        x = x - of_own_group(be, known.shift, codes) - of_own_group(be, known.mean, codes)
        qr, options = qr.with_location(shift=qr.mean), options | {"centre": False}
    return factorization_jvp(be, (x, weights, ridge), change, qr, **options)


def _factor_each(be: Backend, sample: Sample, **options: Any) -> Factorization:
    def for_each(term: Array) -> Array:
        term = be.asarray(term, sample.x.dtype)
        return be.xp.broadcast_to(term, (sample.x.shape[0], 1, term.shape[-1] if term.ndim else 1))

    sample = sample._replace(ridge=tree_map(for_each, sample.ridge))
    return be.map_entries(fast_path_or_fallback, (sample,), **options)


def _too_few_rows(x: Array, ridge: Diagonal | None, centre: bool) -> bool:
    """Whether the Gram matrix is surely singular. It may then be huge."""
    return ridge is None and x.shape[1] - centre < x.shape[2]


def fast_path_or_fallback(be: Backend, sample: Sample, **options: Any) -> Factorization:
    """Cholesky QR; then CholeskyQR2 or the rank-revealing QR, for the data sets that need it."""
    x, centre = sample.x, options["centre"]
    if _too_few_rows(x, sample.ridge, centre):
        return _fallback_where_finite(be, sample, **options)

    # A trace masks constant columns from the start. An eager call looks for them only on failure.
    may_mask = options["by_variable"] and centre and x.shape[2] >= MANY_VARIABLES
    may_mask = may_mask and not isinstance(sample.ridge, DefiniteDiagonal)
    qr, needs_fallback = _fast_path(be, sample, mask=may_mask and be.is_traced(sample), **options)
    if needs_fallback is None or be.any(needs_fallback) is False:
        return qr

    qr = _to_overwrite(be, qr)
    if be.is_traced(needs_fallback):  # perhaps none does, so only the fallback looks at the data
        return be.recompute_where(needs_fallback, qr, _fallback_where_finite, (sample,), **options)
    qr, needs_fallback = _mark_not_finite(be, sample, qr, needs_fallback)
    if may_mask:
        again = needs_fallback & be.xp.any(constant_columns(be, *sample[:3])[1], axis=(1, 2))
        found = qr, needs_fallback
        qr, needs_fallback = be.recompute_where(again, found, _masked, (sample,), **options)
    return be.recompute_where(needs_fallback, qr, _fallback_in_blocks, (sample,), **options)


def _fallback_in_blocks(be: Backend, sample: Sample, **options: Any) -> Factorization:
    return in_blocks(be, lambda *block: _fallback(be, Sample(*block), **options), *sample)


def _fast_path(
    be: Backend,
    sample: Sample,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
    mask: bool,
) -> tuple[Factorization, Array]:
    """One or two passes of Cholesky QR, and flags for the fallback, or None for no flags."""
    qr, *flags = cholesky_qr(be, sample, tolerance=tolerance, centre=centre, mask=mask)
    transform, loadings, needs_fallback = second_pass(
        be, sample, qr, *flags, limits=limits(be, sample.x, tolerance), mask=mask
    )
    qr = qr.with_root(transform=transform, loadings=loadings)
    if mask:
        return without_masked(be, qr, tolerance), needs_fallback
    return of_full_rank(be, qr) if by_variable else qr, needs_fallback


def _masked(be: Backend, sample: Sample, **options: Any) -> Tree:
    qr, needs_fallback = _fast_path(be, sample, mask=True, **options)
    return _to_overwrite(be, qr), needs_fallback


def _to_overwrite(be: Backend, qr: Factorization) -> Factorization:
    """With memory of its own in each field. Some share theirs with another, or with the moments."""
    response, scatter_root = copied((qr.root.response, qr.root.scatter_root))
    qr = qr.with_root(response=response, scatter_root=scatter_root)
    return with_scale(be, qr._replace(location=copied(qr.location), span=copied(qr.span)))


def _finite_sets(be: Backend, sample: Sample) -> Array:
    n = sample.x.shape[1]

    def of_block(x: Array, weights: Array | None) -> Array:
        finite = usable(be, present_rows(be, x, weights))
        if weights is not None:
            finite = finite & (weights >= 0) & usable(be, weights * n)
        return be.all_in_each(finite)[:, None]

    return be.xp.all(over_rows(be, of_block, sample.x, sample.weights, reduces=True), axis=1)


@jit
def _mark_not_finite(be: Backend, sample: Sample, qr: Factorization, needs_fallback: Array) -> Tree:
    """Give rank -1 to the data sets that the fallback cannot help, and clear their flags."""
    finite = _finite_sets(be, sample)
    rank = be.xp.where(needs_fallback & ~finite, -1, qr.rank)
    return qr._replace(rank=rank), needs_fallback & finite


@jit
def _fallback_where_finite(be: Backend, sample: Sample, **options: Any) -> Factorization:
    finite = _finite_sets(be, sample)
    x, weights = tree_map(lambda own: be.xp.where(finite[:, None, None], own, 0.0), sample[:2])
    qr = _fallback(be, sample._replace(x=x, weights=weights), **options)
    return qr._replace(rank=be.xp.where(finite, qr.rank, -1))


def _fallback(be: Backend, sample: Sample, **options: Any) -> Factorization:
    x, weights, ridge, known, codes = sample
    x = present_rows(be, x, weights)
    if codes is None or known is None:
        return rank_revealing_qr(be, x, weights, ridge, **options)
    residuals, means, _, counts = centre_groups(be, x, weights, codes, known.shift.shape[1])
    location = locate(be, x, weights, ridge, centre=False)
    offset = typical_mean(be, counts, means * location.scale)[1] / location.scale

    def rows(location: Any, matrix: Array | None) -> RowMap:
        return RowMap(scale=location.scale, matrix=matrix)

    options["centre"] = False
    return complete(be, location._replace(shift=offset), rows, residuals, weights, ridge, **options)


def orthonormal(be: Backend, columns: Array, tolerance: Tolerance) -> tuple[Array, Array, Array]:
    """Orthonormalise finite ``(..., p, r)`` columns: the basis, the map to it, and the rank.

    The basis has ``min(p, r)`` columns, of which those beyond the rank are zero.
    """
    xp = be.xp
    *batch, p, r = columns.shape
    if r == 0:
        return columns, be.full((*batch, 0, 0), 0.0, columns.dtype), be.full(tuple(batch), 0)
    qr = factor(be, xp.reshape(columns, (-1, p, r)), tolerance=tolerance, centre=False)
    transform = xp.reshape(scalings(qr), (*batch, r, min(p, r)))
    return columns @ transform, transform, xp.reshape(qr.rank, tuple(batch))
