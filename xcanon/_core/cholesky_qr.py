"""The fast path: Cholesky QR and CholeskyQR2, for data that surely have full rank.

Cholesky QR takes R from ``y.mT @ y = R.mT @ R``, and then ``Q = y @ inv(R)``. Q is orthonormal to
about ``eps * κ²``. CholeskyQR2 does the same again to Q, which brings that down to about eps.

A column that is exactly constant can be masked: it gets a row and a column of zeros in R.
"""

from typing import NamedTuple

from .._backend import Array, Backend, Limits, RowMap, Tree, has_kernels, jit, replayed
from .diagonal import Diagonal
from .factorization import Factorization, of_full_rank
from .location import Location, column_rounding, uncentred_length
from .moments import GroupMoments, gram_of, moments, sums_and_products
from .row_span import RowSpan
from .sums import over_rows, sum_of_squares, total_weight, tree_sum
from .tolerances import Tolerance, limits
from .triangular import Triangular, amplification


class FactorInput(NamedTuple):
    """What is factored. Each array runs along the batch."""

    x: Array
    weights: Array | None
    ridge: Diagonal | None
    known: GroupMoments | None = None
    """The moments of x, if the caller has them."""
    codes: Array | None = None
    """``(b, n)``: with these, each row is taken about the `known` mean of its group."""


@replayed
def one_or_two_passes(
    be: Backend,
    sample: FactorInput,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
    mask: bool,
) -> tuple[Factorization, Array]:
    """Cholesky QR, CholeskyQR2 where that is needed, and flags for the fallback or None."""
    qr, *flags = cholesky_qr(be, sample, tolerance=tolerance, centre=centre, mask=mask)
    transform, loadings, needs_fallback = second_pass(
        be, sample, qr, *flags, limits=limits(be, sample.x, tolerance), mask=mask
    )
    qr = qr.with_root(transform=transform, loadings=loadings)
    if mask:
        return without_masked(be, qr, tolerance), needs_fallback
    return of_full_rank(be, qr) if by_variable else qr, needs_fallback


@jit
def cholesky_qr(
    be: Backend, sample: FactorInput, *, tolerance: Tolerance, centre: bool, mask: bool = False
) -> tuple[Factorization, Array, Array]:
    """One pass: the QR, and flags for the data sets that need a second and that need the fallback.

    With `mask`, constant columns need no fallback. They get a `length` of 0.
    """
    xp, (x, weights, ridge, known, codes) = be.xp, sample
    b, _, p = x.shape
    if not centre:
        zero = be.full((b, 1, p), 0.0, x.dtype)
        known = GroupMoments(total_weight(be, x, weights), zero, zero, gram_of(be, x, weights))
    known = known or moments(be, x, weights)
    if codes is not None:
        count, shift = typical_mean(be, known.count, known.shift)
        known = GroupMoments(count, shift, xp.zeros_like(shift), known.gram)
    if not mask:
        return qr_of_moments(be, known, None, ridge, tolerance)
    first, constant = constant_columns(be, x, weights, ridge)
    qr, needs_second, needs_fallback = qr_of_moments(be, known, constant, ridge, tolerance)
    return zero_where_constant(be, qr, constant, first), needs_second, needs_fallback


def qr_of_moments(
    be: Backend,
    known: GroupMoments,
    constant: Array | None,
    ridge: Diagonal | None,
    tolerance: Tolerance,
) -> tuple[Factorization, Array, Array]:
    """`first_pass` as a fit. A `constant` column stands in as one of unit length, uncorrelated."""
    xp, (count, shift, mean, gram), (b, p, _) = be.xp, known, known.gram.shape
    if constant is not None:
        shift, mean = (xp.where(constant, 0.0, part) for part in (shift, mean))
        gram = xp.where(constant | constant.mT, be.eye(p, gram.dtype), gram)
    loadings, transform, length, needs_second, needs_fallback = first_pass(
        be, gram, count, shift, mean, ridge, limits=limits(be, gram, tolerance)
    )
    location = Location(shift, None, mean, count, length)
    qr = Factorization(location, Triangular(transform, loadings), be.full((b,), p))
    return qr, needs_second, needs_fallback


def zero_where_constant(
    be: Backend, qr: Factorization, constant: Array, values: Array
) -> Factorization:
    """Put the constant columns, with their `values`, back in place of those stand-ins."""
    transform, loadings, length = (
        be.xp.where(constant, 0.0, part) for part in (qr.transform, qr.loadings, qr.length)
    )
    qr = qr.with_location(shift=be.xp.where(constant, values, qr.shift), length=length)
    return qr.with_root(transform=transform, loadings=loadings)


def typical_mean(be: Backend, count: Array, means: Array) -> tuple[Array, Array]:
    """The total count ``(b, 1, 1)``, and the root mean square ``(b, 1, p)`` of the groups' means.

    Residuals from those means carry the rounding of the stored numbers, as if offset by this.
    """
    total = be.column_sums(count)
    return total, be.xp.sqrt(
        be.product(count.mT, means * means) / be.xp.where(total > 0, total, 1.0)
    )


@has_kernels
def first_pass(
    be: Backend,
    gram: Array,
    count: Array,
    shift: Array,
    mean: Array,
    ridge: Diagonal | None,
    *,
    limits: Limits,
) -> Tree:
    """The engine's second step: from moments to R, its inverse and the columns' lengths.

    Then come the flags for a second pass, and for the fallback.
    """
    xp, p = be.xp, gram.shape[-1]
    squares = be.diagonal(gram)[:, None, :]
    about_shift = squares + count * mean * mean
    if ridge is not None:
        gram = gram + be.eye(p, gram.dtype) * ridge.added(be, squares, count)
        whole = be.diagonal(gram)[:, None, :]
        squares = squares if ridge.reg_covar is None else whole / (1 + ridge.ridge)
    # Cholesky needs no equilibration: scaling the columns does not change its rounding.
    loadings, transform = be.cholesky(gram)
    length, sizes = xp.sqrt(squares), be.squares(transform)[:, :, None]
    if p < limits.many:
        # The eigenvalues of a correlation matrix sum to p, so this bounds 1 / (the least of them).
        condition = be.product(about_shift, sizes)[:, 0, 0] - (p - 2)
    else:
        typical = 1.0 if ridge is None else 1 / (1 + ridge.ridge)
        condition = _condition(be, xp.sqrt(about_shift).mT * transform, typical)
    # A sum of squares must not have cancelled, underflowed or overflowed.
    in_range = (squares * limits.drift > about_shift) & (squares > limits.floor)
    in_range = in_range if ridge is None else in_range & xp.isfinite(whole)
    checked = Location(shift, None, mean, count, xp.where(in_range, length, xp.nan))
    noise = noise_bound(be, checked, limits, ridge)
    accepted = be.product(noise * noise, sizes)[:, 0, 0] < 1
    return loadings, transform, length, (condition > limits.one_pass) & accepted, ~accepted


def _condition(be: Backend, root: Array, typical: Array | float) -> Array:
    """A bound on the largest eigenvalue of ``root @ root.mT``, the inverse correlation matrix.

    This is its distance from a `typical` diagonal, in which the sampling noise of the p eigenvalues
    adds in squares. Where that is small, so is their mean, which sets the rounding of a row.
    """
    gap = be.product(root, root.mT) - be.eye(root.shape[1], root.dtype) * typical
    return 1 + be.xp.sqrt(sum_of_squares(be, gap))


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
    return first, constant if ridge is None else ridge.unless_reg_covar(be, constant, False)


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


@has_kernels
def second_pass(
    be: Backend,
    sample: FactorInput,
    first: Factorization,
    needs_second: Array,
    needs_fallback: Array,
    *,
    limits: Limits,
    mask: bool,
) -> tuple[Array, Array, Array | None]:
    """The transform and loadings, improved where flagged; and flags for the fallback, or None.

    It may overwrite those of `first`.
    """
    if be.any(needs_second | needs_fallback) is False and not mask:
        return first.transform, first.loadings, None
    found = first.transform, first.loadings, needs_fallback
    return be.recompute_where(
        needs_second, found, cholesky_qr2, (sample, first), bound=limits, mask=mask
    )


def cholesky_qr2(
    be: Backend, sample: FactorInput, first: Factorization, *, bound: Limits, mask: bool
) -> tuple[Array, Array, Array]:
    """The second pass: a better transform and loadings, and flags for the fallback."""
    xp, (x, weights, ridge, known, codes), p = be.xp, sample, first.transform.shape[1]
    centre, identity = first if codes is None else known, be.eye(p, x.dtype)
    assert centre is not None
    to_basis = RowMap(centre.shift, None, centre.mean, first.transform)
    groups = centre.shift.shape[1]
    gram = sums_and_products(be, x, weights, to_basis, codes, groups, only="gram")[1]
    if ridge is not None:
        scaled = ridge.added_length(be, first).mT * first.transform
        gram = gram + be.product(scaled.mT, scaled)
    if mask:
        gram = gram + identity * xp.astype(first.length == 0, gram.dtype)
    upper, inverse = be.cholesky(gram)
    transform, loadings = be.product(first.transform, inverse), be.product(upper, first.loadings)
    # The second pass is accurate only if the first left Q nearly orthonormal.
    error = sum_of_squares(be, gram - identity)
    full = has_full_rank(be, first.location, transform, bound, ridge)
    return transform, loadings, ~((error < 0.25) & full)


def has_full_rank(
    be: Backend, location: Location, transform: Array, bound: Limits, ridge: Diagonal | None = None
) -> Array:
    """True only where the rank-revealing QR would keep every direction too."""
    return amplification(be, noise_bound(be, location, bound, ridge), transform) < 1


def noise_bound(be: Backend, location: Location, bound: Limits, ridge: Diagonal | None) -> Array:
    """A bound on the length ``(b, 1, p)`` under which the fallback takes a column for zero."""
    length, rounding = location.length, bound.rounding * uncentred_length(be, location)
    if ridge is None:
        return bound.rtol * length + rounding
    rounding = ridge.unless_reg_covar(be, rounding, bound.computed * length)
    # A large ridge must not lift a constant column above its rounding.
    return (bound.rtol * length + rounding) * be.xp.sqrt(1 + ridge.ridge)
