"""The fast path: Cholesky QR and CholeskyQR2, for data that surely have full rank.

Cholesky QR takes R from ``y.mT @ y = R.mT @ R``, and then ``Q = y @ inv(R)``. Q is orthonormal to
about ``eps * κ²``. CholeskyQR2 does the same again to Q, which brings that down to about eps.

A column that is exactly constant can be masked: it gets a row and a column of zeros in R.
"""

from typing import Any

from .._backend import Array, Backend, RowMap, Tree, jit
from .diagonal import Diagonal, as_diagonal
from .factorization import (
    Factorization,
    Location,
    RowSpan,
    Triangular,
    amplification,
    column_rounding,
    of_full_rank,
    row_map,
    uncentred_length,
)
from .moments import guess_mean, over_rows, sums_and_products, total_weight, tree_sum
from .tolerances import Tolerance, limits

MANY_VARIABLES = 32
"""From this p on, it pays to look for constant columns, and to bound the condition more closely."""


@jit
def cholesky_qr(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Diagonal | None,
    *,
    tolerance: Tolerance,
    centre: bool,
    mask: bool = False,
) -> tuple[Factorization, Array, Array]:
    """The QR, and flags for the data sets that need a second pass and that need the fallback.

    With `mask`, constant columns need no fallback. They get a `length` of 0.
    """
    xp = be.xp
    b, _, p = x.shape
    count = total_weight(be, x, weights)
    if not centre:
        shift = be.full((b, 1, p), 0.0, x.dtype)
    elif weights is not None or (shift := be.fused_mean(x)) is None:
        shift = guess_mean(be, x, weights, count)
    if mask:
        first, constant = constant_columns(be, x, weights, ridge)
        shift = xp.where(constant, first, shift)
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
    if mask:
        ones = be.eye(p, x.dtype) * xp.astype(constant, x.dtype)
        loadings, transform = (factor - ones for factor in be.cholesky(gram + ones))
    else:
        loadings, transform = be.cholesky(gram)
    location = Location(shift, None, mean, count, xp.sqrt(squares))
    qr = Factorization(location, Triangular(transform, loadings), be.full((b,), p))

    bound = limits(be, x, tolerance)
    length = xp.sqrt(squares_about_shift)
    if p < MANY_VARIABLES:
        # The eigenvalues of a correlation matrix sum to p, so this bounds 1 / (the least of them).
        condition = amplification(be, length, transform) - (p - 2)
    else:
        typical = 1.0 if ridge is None else 1 / (1 + ridge.ridge)
        typical = typical * xp.astype(~constant, x.dtype) if mask else typical
        condition = _condition(be, length.mT * transform, typical)
    # A sum of squares must not have cancelled, underflowed or overflowed.
    in_range = (squares * bound.drift > squares_about_shift) & (squares > bound.floor)
    if ridge is not None:
        in_range = in_range & xp.isfinite(be.diagonal(gram))[:, None, :]
    in_range = in_range | constant if mask else in_range
    checked = qr.with_location(length=xp.where(in_range, qr.length, xp.nan))
    needs_fallback = ~has_full_rank(be, x, checked, tolerance, ridge)
    return qr, (condition > bound.one_pass) & ~needs_fallback, needs_fallback


def _condition(be: Backend, root: Array, typical: Array | float) -> Array:
    """A bound on the largest eigenvalue of ``root @ root.mT``, the inverse correlation matrix.

    This is its distance from a `typical` diagonal, in which the sampling noise of the p eigenvalues
    adds in squares. Where that is small, so is their mean, which sets the rounding of a row.
    """
    b, p, _ = root.shape
    gap = root @ root.mT - be.eye(p, root.dtype) * typical
    return 1 + be.xp.sqrt(be.squares(be.xp.reshape(gap, (b, p * p))))


def constant_columns(
    be: Backend, x: Array, weights: Array | None, ridge: Diagonal | None
) -> tuple[Array, Array]:
    """A row that has weight, and flags ``(b, 1, p)`` for the columns in which all equal it.

    No square is taken, since that of a tiny column is 0 too. A tiny constant is left to the
    fallback, which can tell its rounding, and a column with a `reg_covar` does not count.
    """
    xp = be.xp
    first = x[:, :1, :] if weights is None else be.take_rows(x, xp.argmax(weights, axis=1))

    def gaps(x: Array, weights: Array | None) -> Array:
        gap = xp.abs(x - first)
        return be.column_sums(gap if weights is None else xp.where(weights > 0, gap, 0.0))

    total = tree_sum(be, over_rows(be, gaps, x, weights, reduces=True))[:, None, :]
    in_range = (first == 0) | (first * first > limits(be, x, Tolerance(0.0)).floor)
    constant = (total == 0) & in_range
    return first, constant if ridge is None else ridge.unless_regular(be, constant, False)


def without_masked(be: Backend, qr: Factorization, tolerance: Tolerance) -> Factorization:
    """The `Factorization` for a masked QR: it spans the columns that are not constant."""
    xp, full, varies = be.xp, of_full_rank(be, qr), qr.length > 0
    ones = xp.astype(varies, qr.length.dtype)
    return full._replace(
        rank=xp.astype((ones @ ones.mT)[:, 0, 0], qr.rank.dtype),  # a sum is slower to compile
        span=RowSpan(
            xp.where(varies, full.span.basis, 0.0),
            xp.where(varies, full.span.noise, column_rounding(be, qr, tolerance)),
        ),
    )


def cholesky_qr2(
    be: Backend,
    x: Array,
    weights: Array | None,
    first: Factorization,
    ridge: Diagonal | None,
    *,
    tolerance: Tolerance,
    mask: bool,
) -> tuple[Array, Array, Array]:
    """The second pass: a better transform and loadings, and flags for the fallback."""
    gram = sums_and_products(be, x, weights, row_map(first, first.transform))[1]
    if ridge is not None:
        scaled = ridge.added_length(be, first).mT * first.transform
        gram = gram + scaled.mT @ scaled
    if mask:
        gram = gram + be.eye(gram.shape[-1], gram.dtype) * be.xp.astype(
            first.length == 0, gram.dtype
        )
    upper, inverse = be.cholesky(gram)
    qr = first.with_root(transform=first.transform @ inverse, loadings=upper @ first.loadings)
    # The second pass is accurate only if the first left Q nearly orthonormal.
    error = be.xp.sum((gram - be.eye(gram.shape[-1], gram.dtype)) ** 2, axis=(1, 2))
    accepted = (error < 0.25) & has_full_rank(be, x, qr, tolerance, ridge)
    return qr.transform, qr.loadings, ~accepted


def has_full_rank(
    be: Backend, x: Array, qr: Factorization, tolerance: Tolerance, ridge: Any = None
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
    """`Backend.fused_factor`, with its first results as a fit; None if no kernel serves."""
    if not suits_kernels(x, weights, ridge):
        return None
    if (fused := be.fused_factor(x, limits(be, x, tolerance), orient=orient)) is None:
        return None
    shift, mean, length, transform, loadings, *rest = fused
    count, rank = total_weight(be, x, None), be.full(x.shape[:1], x.shape[2])
    location = Location(shift, None, mean, count, length)
    return Factorization(location, Triangular(transform, loadings), rank), *rest
