"""The QR factorisation of centred data: the fast path, and the fallback where it is needed."""

from typing import Any

from .._backend import Array, Backend, Tree, copied, jit, tree_map
from .cholesky_qr import (
    MANY_VARIABLES,
    cholesky_qr,
    cholesky_qr2,
    constant_columns,
    fused_cholesky_qr,
    without_masked,
)
from .diagonal import Diagonal
from .factorization import Factorization, of_full_rank, scalings, with_scale
from .jvp import factorization_jvp
from .moments import over_rows
from .rank_revealing import rank_revealing_qr
from .shrinkage import Ridge, numeric, with_variances_kept
from .tolerances import Tolerance, usable


def factor(
    be: Backend,
    x: Array,
    weights: Array | None = None,
    ridge: Ridge = None,
    *,
    tolerance: Tolerance,
    by_variable: bool = False,
    centre: bool = True,
) -> Any:
    """The QR factorisation of each data set; `by_variable`, stepwise and with its span.

    Without `centre`, it is of the columns as they stand. Differentiable at constant rank.
    """
    diagonal, share = numeric(be, x, weights, ridge, tolerance)
    options = {"tolerance": tolerance, "by_variable": by_variable, "centre": centre}
    qr = be.custom_jvp(_factor_each, factorization_jvp, x, weights, diagonal, **options)
    return qr if share is None else with_variances_kept(be, qr, diagonal.ridge)


def _factor_each(
    be: Backend, x: Array, weights: Array | None, ridge: Diagonal | None, **options: Any
) -> Factorization:
    ridge = tree_map(lambda term: term + be.full((x.shape[0], 1, 1), 0.0, x.dtype), ridge)
    return be.map_entries(fast_path_or_fallback, (x, weights, ridge), **options)


def fast_path_or_fallback(
    be: Backend, x: Array, weights: Array | None, ridge: Diagonal | None, **options: Any
) -> Factorization:
    """Cholesky QR; then CholeskyQR2 or the rank-revealing QR, for the data sets that need it."""
    (_, n, p), centre, data = x.shape, options["centre"], (x, weights, ridge)
    if ridge is None and n - centre < p:  # the Gram matrix is singular, and may be huge
        return _fallback_where_finite(be, *data, **options)

    # A trace masks constant columns from the start. An eager call looks for them only on failure.
    may_mask = options["by_variable"] and centre and p >= MANY_VARIABLES
    qr, needs_fallback = _fast_path(be, *data, mask=may_mask and be.is_traced(data), **options)
    if needs_fallback is None or be.any(needs_fallback) is False:
        return qr

    qr = _to_overwrite(be, qr)
    if be.is_traced(needs_fallback):  # perhaps none does, so only the fallback looks at the data
        return be.recompute_where(needs_fallback, qr, _fallback_where_finite, data, **options)
    qr, needs_fallback = _mark_not_finite(be, x, qr, needs_fallback)
    if may_mask:
        again = needs_fallback & be.xp.any(constant_columns(be, *data)[1], axis=(1, 2))
        found = qr, needs_fallback
        qr, needs_fallback = be.recompute_where(again, found, _masked, data, **options)
    return be.recompute_where(needs_fallback, qr, rank_revealing_qr, data, **options)


def _fast_path(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Diagonal | None,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
    mask: bool,
) -> tuple[Factorization, Array]:
    """One or two passes of Cholesky QR, and flags for the fallback, or None for no flags."""
    data = x, weights, ridge
    if fused := centre and not mask and fused_cholesky_qr(be, *data, tolerance, orient=False):
        qr, needs_fallback = fused
    else:
        qr, needs_second, needs_fallback = cholesky_qr(
            be, *data, tolerance=tolerance, centre=centre, mask=mask
        )
        if be.any(needs_second | needs_fallback) is False and not mask:
            return of_full_rank(be, qr) if by_variable else qr, None
        transform, loadings, needs_fallback = be.recompute_where(
            needs_second,
            (qr.transform, qr.loadings, needs_fallback),
            cholesky_qr2,
            (x, weights, qr, ridge),
            tolerance=tolerance,
            mask=mask,
        )
        qr = qr.with_root(transform=transform, loadings=loadings)
    if mask:
        return without_masked(be, qr, tolerance), needs_fallback
    return of_full_rank(be, qr) if by_variable else qr, needs_fallback


def _masked(be: Backend, *data: Tree, **options: Any) -> Tree:
    qr, needs_fallback = _fast_path(be, *data, mask=True, **options)
    return _to_overwrite(be, qr), needs_fallback


def _to_overwrite(be: Backend, qr: Factorization) -> Factorization:
    """With memory of its own in each field: those that `of_full_rank` adds share theirs."""
    response, scatter_root, span = copied((qr.root.response, qr.root.scatter_root, qr.span))
    qr = qr.with_root(response=response, scatter_root=scatter_root)
    return with_scale(be, qr._replace(span=span))


def _finite_sets(be: Backend, x: Array) -> Array:
    by_block = over_rows(be, lambda x: be.all_in_each(usable(be, x))[:, None], x, reduces=True)
    return be.xp.all(by_block, axis=1)


@jit
def _mark_not_finite(be: Backend, x: Array, qr: Factorization, needs_fallback: Array) -> Tree:
    """Give rank -1 to the data sets that the fallback cannot help, and clear their flags."""
    finite = _finite_sets(be, x)
    rank = be.xp.where(needs_fallback & ~finite, -1, qr.rank)
    return qr._replace(rank=rank), needs_fallback & finite


@jit
def _fallback_where_finite(
    be: Backend, x: Array, *others: Array | None, **options: Any
) -> Factorization:
    finite = _finite_sets(be, x)
    qr = rank_revealing_qr(be, be.xp.where(finite[:, None, None], x, 0.0), *others, **options)
    return qr._replace(rank=be.xp.where(finite, qr.rank, -1))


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
