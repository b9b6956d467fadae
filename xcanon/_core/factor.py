"""The one factorisation under everything: quick by Cholesky, repaired where that is in doubt."""

from typing import Any

from .._backend import Array, Backend, RowMap, Tree, copied, jit
from .factorization import (
    Factorization,
    amplification,
    row_map,
    uncentred_length,
    with_full_rank_relations,
    with_scale,
)
from .jvp import factorization_jvp
from .moments import guess_mean, over_rows, sums_and_products, total_weight
from .rank_revealing import rank_revealing_qr
from .shrinkage import Ridge, Shrinkage, estimated, with_variances_kept
from .tolerances import Tolerance, limits, usable


def factor(
    be: Backend,
    x: Array,
    weights: Array | None = None,
    ridge: Ridge = None,
    *,
    tolerance: Tolerance,
    by_variable: bool = False,
    centre: bool = True,
) -> Factorization:
    """Find the frame of each data set. Differentiable at constant rank.

    With `by_variable`, column j of the basis is what variable j adds to those before it, and
    the frame has `relations`; otherwise the basis has no particular orientation. Without
    `centre`, the basis is of the columns as they stand.
    """
    options = {"tolerance": tolerance, "by_variable": by_variable, "centre": centre}
    if not isinstance(ridge, Shrinkage):
        return be.custom_jvp(_factor_each, factorization_jvp, x, weights, ridge, **options)
    ridge = estimated(be, x, weights, ridge, tolerance).ridge(be)
    frame = be.custom_jvp(_factor_each, factorization_jvp, x, weights, ridge, **options)
    return with_variances_kept(be, frame, ridge)


def _factor_each(
    be: Backend, x: Array, weights: Array | None, ridge: Array | None, **options: Any
) -> Factorization:
    if ridge is not None:
        ridge = be.xp.broadcast_to(ridge, (x.shape[0], 1, 1))
    return be.map_entries(_factor, (x, weights, ridge), **options)


def _factor(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
) -> Factorization:
    n, p = x.shape[1:]
    options: dict[str, Any] = {"tolerance": tolerance, "by_variable": by_variable, "centre": centre}
    if ridge is None and n - centre < p:  # wide: the Gram matrix is singular, and may be huge
        return _rank_revealing_where_finite(be, x, weights, ridge, **options)

    if fused := centre and fused_factorization(be, x, weights, ridge, tolerance, orient=False):
        frame, needs_fallback = fused
    else:
        frame, needs_fallback = _one_or_two_passes(
            be, x, weights, ridge, tolerance=tolerance, centre=centre
        )
    if by_variable:
        frame = with_full_rank_relations(be, frame)
    if needs_fallback is None or be.any(needs_fallback) is False:
        return frame
    frame = frame._replace(relations=copied(frame.relations))
    frame = with_scale(be, frame)
    if be.is_traced(needs_fallback):  # nothing may be in doubt, so look at the data only on repair
        return be.recompute_where(
            needs_fallback, frame, _rank_revealing_where_finite, (x, weights, ridge), **options
        )
    frame, needs_fallback = _set_aside_unusable(be, x, frame, needs_fallback)
    return be.recompute_where(
        needs_fallback, frame, rank_revealing_qr, (x, weights, ridge), **options
    )


def suits_kernels(x: Array, weights: Array | None, ridge: Ridge = None) -> bool:
    """Whether these data sets may go to a kernel for the whole of Cholesky QR."""
    b, n, p = x.shape
    return weights is None and ridge is None and n > p and b > 0


def fused_factorization(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    tolerance: Tolerance,
    *,
    orient: bool,
) -> Tree:
    """`Backend.fused_factor`, with its first results as a frame; None if no kernel serves."""
    if not suits_kernels(x, weights, ridge):
        return None
    if (fused := be.fused_factor(x, limits(be, x, tolerance), orient=orient)) is None:
        return None
    shift, mean, length, transform, loadings, *rest = fused
    count, rank = total_weight(be, x, None), be.full(x.shape[:1], x.shape[2])
    return Factorization(shift, None, mean, count, length, transform, loadings, rank), *rest


def _one_or_two_passes(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
    centre: bool,
) -> tuple[Factorization, Array | None]:
    """One pass or two, and flags for the data sets that need the fallback; None if none can."""
    frame, rough, needs_fallback = _cholesky_qr(
        be, x, weights, ridge, tolerance=tolerance, centre=centre
    )
    if be.any(rough | needs_fallback) is False:
        return frame, None
    transform, loadings, needs_fallback = be.recompute_where(
        rough,
        (frame.transform, frame.loadings, needs_fallback),
        _cholesky_qr2,
        (x, weights, frame, ridge),
        tolerance=tolerance,
    )
    return frame._replace(transform=transform, loadings=loadings), needs_fallback


def _finite_sets(be: Backend, x: Array) -> Array:
    by_block = over_rows(be, lambda x: be.all_in_each(usable(be, x))[:, None], x, reduces=True)
    return be.xp.all(by_block, axis=1)


@jit
def _set_aside_unusable(be: Backend, x: Array, frame: Factorization, needs_fallback: Array) -> Tree:
    """Mark the data sets that no route can help."""
    finite = _finite_sets(be, x)
    rank = be.xp.where(needs_fallback & ~finite, -1, frame.rank)
    return frame._replace(rank=rank), needs_fallback & finite


@jit
def _rank_revealing_where_finite(
    be: Backend, x: Array, *others: Array | None, **options: Any
) -> Factorization:
    finite = _finite_sets(be, x)
    frame = rank_revealing_qr(be, be.xp.where(finite[:, None, None], x, 0.0), *others, **options)
    return frame._replace(rank=be.xp.where(finite, frame.rank, -1))


@jit
def _cholesky_qr(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
    centre: bool,
) -> tuple[Factorization, Array, Array]:
    """One Cholesky pass; flags for the data sets that need a second, and for the doubtful."""
    xp = be.xp
    b, _, p = x.shape
    count = total_weight(be, x, weights)
    if not centre:
        shift = be.full((b, 1, p), 0.0, x.dtype)
    elif weights is not None or (shift := be.fused_mean(x)) is None:
        shift = guess_mean(be, x, weights, count)
    total, raw = sums_and_products(be, x, weights, RowMap(shift))
    mean = total / count if centre else xp.zeros_like(total)
    gram = raw - total.mT * mean
    raw_squares = be.diagonal(raw)[:, None, :]
    squares = be.diagonal(gram)[:, None, :]
    if ridge is not None:
        gram = gram + be.eye(p, x.dtype) * (ridge * squares)
    # Cholesky needs no equilibration: scaling the columns does not change its rounding.
    loadings, transform = be.cholesky(gram)
    frame = Factorization(
        shift, None, mean, count, xp.sqrt(squares), transform, loadings, be.full((b,), p)
    )

    bound = limits(be, x, tolerance)
    # The eigenvalues of a correlation matrix sum to p, so this bounds 1 / (the least of them).
    condition = amplification(be, xp.sqrt(raw_squares), transform) - (p - 2)
    in_range = (squares * bound.drift > raw_squares) & (squares > bound.floor)
    if ridge is not None:
        in_range = in_range & xp.isfinite(be.diagonal(gram))[:, None, :]
    trusted = frame._replace(length=xp.where(in_range, frame.length, xp.nan))
    needs_fallback = ~has_full_rank(be, x, trusted, tolerance, ridge)
    return frame, (condition > bound.one_pass) & ~needs_fallback, needs_fallback


def _cholesky_qr2(
    be: Backend,
    x: Array,
    weights: Array | None,
    frame: Factorization,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
) -> tuple[Array, Array, Array]:
    """Factor the result of the first pass: a better transform and loadings, and doubts."""
    gram = sums_and_products(be, x, weights, row_map(frame, frame.transform))[1]
    if ridge is not None:
        scaled = frame.length.mT * frame.transform
        gram = gram + ridge * (scaled.mT @ scaled)
    upper, inverse = be.cholesky(gram)
    frame = frame._replace(transform=frame.transform @ inverse, loadings=upper @ frame.loadings)
    error = be.xp.sum((gram - be.eye(gram.shape[-1], gram.dtype)) ** 2, axis=(1, 2))
    sound = (error < 0.25) & has_full_rank(be, x, frame, tolerance)
    return frame.transform, frame.loadings, ~sound


def has_full_rank(
    be: Backend, x: Array, frame: Factorization, tolerance: Tolerance, ridge: Array | None = None
) -> Array:
    """True only where the careful route would keep every direction too."""
    bound = limits(be, x, tolerance)
    noise = bound.rtol * frame.length + bound.rounding * uncentred_length(be, frame)
    if ridge is not None:  # a large one must not lift a constant column above its rounding
        noise = noise * be.xp.sqrt(1 + ridge)
    return amplification(be, noise, frame.transform) < 1


def orthonormal(be: Backend, columns: Array, tolerance: Tolerance) -> tuple[Array, Array, Array]:
    """Orthonormalise finite ``(..., p, r)`` columns: the basis, the map to it, and the rank.

    The basis has ``min(p, r)`` columns, of which those beyond the rank are zero.
    """
    xp = be.xp
    *batch, p, r = columns.shape
    if r == 0:
        return columns, be.full((*batch, 0, 0), 0.0, columns.dtype), be.full(tuple(batch), 0)
    frame = factor(be, xp.reshape(columns, (-1, p, r)), tolerance=tolerance, centre=False)
    transform = frame.transform if frame.scale is None else frame.scale.mT * frame.transform
    transform = xp.reshape(transform, (*batch, r, min(p, r)))
    return columns @ transform, transform, xp.reshape(frame.rank, tuple(batch))
