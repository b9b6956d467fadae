"""The `Factorization` of rows, ready to be applied to other rows."""

from .._backend import Array, Backend, jit
from .diagonal import Diagonal
from .distances import safe_root
from .factor import factor
from .factorization import Factorization, with_scale
from .location import Location, centred
from .rank_revealing import locate, without_constants
from .relations import for_any_rows
from .row_span import RowSpan
from .shrinkage import Ridge, diagonal_to_add, with_variances_kept
from .sums import present_rows, reciprocal, weigh
from .tolerances import Tolerance, precision, usable
from .wide_ridge import LOST, block_cholesky, is_wide, least_ridge

_WIDEST_SQUARE = 2048
"""Up to this p, a `reg_covar` that a wide factor could lose gets the p x p factor instead."""


def factorize(
    be: Backend, x: Array, weights: Array | None, ridge: Ridge, tolerance: Tolerance
) -> Factorization:
    """The mean and the factored covariance of each ``(n, p)`` data set, with any ridge."""
    diagonal, share = diagonal_to_add(be, x, weights, ridge, tolerance)
    if diagonal is not None and avoids_square(be, x, weights, diagonal, tolerance):
        found = _factorize_wide(be, x, weights, diagonal, tolerance=tolerance)
    else:
        found = factor(be, x, weights, diagonal, tolerance=tolerance, by_variable=True)
        found = with_scale(be, found)
    if share is not None:
        return with_variances_kept(be, found, diagonal.ridge)._replace(shrinkage=share[:, 0, 0])
    return for_any_rows(be, found, tolerance) if ridge is None else found


def avoids_square(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal, tolerance: Tolerance
) -> bool:
    """Whether to factor these rows with no p x p matrix. The `diagonal` holds no `Shrinkage`."""
    if not is_wide(x.shape[1], x.shape[2], diagonal):
        return False
    if diagonal.reg_covar is None or x.shape[2] > _WIDEST_SQUARE:
        return True
    if diagonal.ridge.ndim:  # it stands for each data set's shrinkage, which is enough
        return True
    if be.is_traced(x, weights, diagonal):  # usual settings are safe only in float64
        return precision(be, x).eps < 1e-10
    x, weights, diagonal = be.stop_gradient((x, weights, diagonal))
    return not be.any(standardised_wide(be, x, weights, diagonal, tolerance)[-1] == LOST)


def as_plain_ridge(
    be: Backend, centring: Location, squares: Array, diagonal: Diagonal
) -> tuple[Array, Array]:
    """Lengths ``(b, 1, p)`` and a ridge, such that the diagonal is ``ridge * lengths**2``.

    No column, with its sum of `squares`, is longer. The ridge is 0 if one has nothing added.
    """
    xp, varies = be.xp, centring.length > 0
    added = xp.where(varies, diagonal.added(be, squares, centring.count, centring.scale), 0.0)
    ratios = be.stop_gradient(added) / be.stop_gradient(squares)
    ridge = xp.min(xp.where(varies & (ratios < 1), ratios, 1.0), axis=-1, keepdims=True)
    return safe_root(be, added * reciprocal(be, ridge, ridge > 0)), ridge


def standardised_wide(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal, tolerance: Tolerance
) -> tuple[Location, Array, Array, Array, Array]:
    """Wide data as weighted rows Y to which a multiple of I is added.

    Returns the centring, whose lengths divide the columns; Y; the multiple; the rounding of the
    columns; and the rank.
    """
    xp = be.xp
    x = present_rows(be, x, weights)
    finite = xp.all(usable(be, x), axis=(1, 2))
    x = xp.where(finite[:, None, None], x, 0.0)
    location = locate(be, x, weights, diagonal)
    y = weigh(centred(be, x, location), None if weights is None else safe_root(be, weights))
    squares = xp.sum(y * y, axis=1, keepdims=True)
    length = diagonal.length(be, safe_root(be, squares), location.count, location.scale)
    centring, rounding = without_constants(be, location, length, tolerance, diagonal)
    rank, ridge = xp.count_nonzero(centring.length[:, 0, :] > 0, axis=-1), diagonal.ridge
    if diagonal.reg_covar is not None:
        length, ridge = as_plain_ridge(be, be.stop_gradient(centring), squares, diagonal)
        lost = ridge < least_ridge(be, x.dtype)
        centring = centring._replace(length=xp.where(lost, 0.0, length))
        rank, ridge = xp.where(lost[:, 0, 0], LOST, rank), xp.where(lost, 1.0, ridge)
    y = y * reciprocal(be, centring.length, centring.length > 0)
    return centring, y, ridge, rounding, xp.where(finite, rank, -1)


@jit
def _factorize_wide(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal, *, tolerance: Tolerance
) -> Factorization:
    centring, y, ridge, rounding, rank = standardised_wide(be, x, weights, diagonal, tolerance)
    # Directions that the rows do not span get coordinates of their own, where the ridge is not
    # lost in the rounding of larger numbers.
    rows = be.eigh(be.stop_gradient(y @ y.mT))[1].mT @ y
    no_basis = be.full((x.shape[0], x.shape[2], 0), 0.0, x.dtype)
    root = block_cholesky(be, rows, ridge, centring.length)
    return Factorization(centring, root, rank, RowSpan(no_basis, rounding))
