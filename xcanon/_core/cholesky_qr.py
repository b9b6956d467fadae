"""The fast path: Cholesky QR and CholeskyQR2, for data that surely have full rank.

Cholesky QR takes R from ``y.mT @ y = R.mT @ R``, and then ``Q = y @ inv(R)``. Q is orthonormal to
about ``eps * κ²``. CholeskyQR2 does the same again to Q, which brings that down to about eps.
"""

from typing import Any

from .._backend import Array, Backend, RowMap, Tree, jit
from .diagonal import Diagonal, as_diagonal
from .factorization import QR, AnyQR, amplification, row_map, uncentred_length
from .moments import guess_mean, sums_and_products, total_weight
from .tolerances import Tolerance, limits


@jit
def cholesky_qr(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Diagonal | None,
    *,
    tolerance: Tolerance,
    centre: bool,
) -> tuple[QR, Array, Array]:
    """The QR, and flags for the data sets that need a second pass and that need the fallback."""
    xp = be.xp
    b, _, p = x.shape
    count = total_weight(be, x, weights)
    if not centre:
        shift = be.full((b, 1, p), 0.0, x.dtype)
    elif weights is not None or (shift := be.fused_mean(x)) is None:
        shift = guess_mean(be, x, weights, count)
    total, about_shift = sums_and_products(be, x, weights, RowMap(shift))
    mean = total / count if centre else xp.zeros_like(total)
    gram = about_shift - total.mT * mean
    squares_about_shift = be.diagonal(about_shift)[:, None, :]
    squares = be.diagonal(gram)[:, None, :]
    if ridge is not None:
        gram = gram + be.eye(p, x.dtype) * ridge.added(be, squares, count)
        if ridge.reg_covar is not None:
            squares = be.diagonal(gram)[:, None, :] / (1 + ridge.ridge)
    # Cholesky needs no equilibration: scaling the columns does not change its rounding.
    loadings, transform = be.cholesky(gram)
    qr = QR(shift, None, mean, count, xp.sqrt(squares), transform, loadings, be.full((b,), p))

    bound = limits(be, x, tolerance)
    # The eigenvalues of a correlation matrix sum to p, so this bounds 1 / (the least of them).
    condition = amplification(be, xp.sqrt(squares_about_shift), transform) - (p - 2)
    # A sum of squares must not have cancelled, underflowed or overflowed.
    in_range = (squares * bound.drift > squares_about_shift) & (squares > bound.floor)
    if ridge is not None:
        in_range = in_range & xp.isfinite(be.diagonal(gram))[:, None, :]
    checked = qr._replace(length=xp.where(in_range, qr.length, xp.nan))
    needs_fallback = ~has_full_rank(be, x, checked, tolerance, ridge)
    return qr, (condition > bound.one_pass) & ~needs_fallback, needs_fallback


def cholesky_qr2(
    be: Backend,
    x: Array,
    weights: Array | None,
    first: QR,
    ridge: Diagonal | None,
    *,
    tolerance: Tolerance,
) -> tuple[Array, Array, Array]:
    """The second pass: a better transform and loadings, and flags for the fallback."""
    gram = sums_and_products(be, x, weights, row_map(first, first.transform))[1]
    if ridge is not None:
        scaled = ridge.added_length(be, first).mT * first.transform
        gram = gram + scaled.mT @ scaled
    upper, inverse = be.cholesky(gram)
    qr = first._replace(transform=first.transform @ inverse, loadings=upper @ first.loadings)
    # The second pass is accurate only if the first left Q nearly orthonormal.
    error = be.xp.sum((gram - be.eye(gram.shape[-1], gram.dtype)) ** 2, axis=(1, 2))
    accepted = (error < 0.25) & has_full_rank(be, x, qr, tolerance, ridge)
    return qr.transform, qr.loadings, ~accepted


def has_full_rank(
    be: Backend, x: Array, qr: AnyQR, tolerance: Tolerance, ridge: Any = None
) -> Array:
    """True only where the rank-revealing QR would keep every direction too."""
    bound = limits(be, x, tolerance)
    rounding, gain = bound.rounding * uncentred_length(be, qr), 1.0
    if (diagonal := as_diagonal(ridge)) is not None:
        computed = limits(be, x, Tolerance(0.0)).rounding * qr.length
        rounding = diagonal.unless_regular(be, rounding, computed)
        # A large ridge must not lift a constant column above its rounding.
        gain = be.xp.sqrt(1 + diagonal.ridge)
    return amplification(be, (bound.rtol * qr.length + rounding) * gain, qr.transform) < 1


def suits_kernels(x: Array, weights: Array | None, ridge: Any = None) -> bool:
    """Whether these data sets may go to a kernel for the whole of Cholesky QR."""
    b, n, p = x.shape
    return weights is None and ridge is None and n > p and b > 0


def fused_cholesky_qr(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Any,
    tolerance: Tolerance,
    *,
    orient: bool,
) -> Tree:
    """`Backend.fused_factor`, with its first results as a `QR`; None if no kernel serves."""
    if not suits_kernels(x, weights, ridge):
        return None
    if (fused := be.fused_factor(x, limits(be, x, tolerance), orient=orient)) is None:
        return None
    shift, mean, length, transform, loadings, *rest = fused
    count, rank = total_weight(be, x, None), be.full(x.shape[:1], x.shape[2])
    return QR(shift, None, mean, count, length, transform, loadings, rank), *rest
