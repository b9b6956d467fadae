"""The `Factorization` of rows, ready to be applied to other rows."""

from .._backend import Array, Backend, jit
from .diagonal import Diagonal
from .distances import safe_root
from .factor import factor
from .factorization import Factorization, with_explicit_scale
from .location import Location, centred
from .rank_revealing import locate, without_constants
from .relations import with_derivatives_off_span
from .row_span import RowSpan
from .shrinkage import diagonal_to_add, with_variances_kept
from .sums import present_rows, reciprocal, weigh
from .tolerances import ROUNDING, Tolerance, precision, usable
from .wide_ridge import LOST, block_cholesky, is_wide, may_be_tiny


def factorize(
    be: Backend, x: Array, weights: Array | None, ridge: Diagonal | None, tolerance: Tolerance
) -> Factorization:
    """The mean and the factored covariance of each ``(n, p)`` data set, with any ridge.

    This is `factor`, and beyond it ``ridge="auto"``, and a root in blocks for wide data.
    """
    diagonal, share = diagonal_to_add(be, x, weights, ridge, tolerance)
    if diagonal is not None and is_wide(x.shape[1], x.shape[2], diagonal):
        wide = standardised_wide(be, x, weights, diagonal, tolerance=tolerance)
        in_turn = diagonal.reg_covar is not None and may_be_tiny(be, wide[2])
        found = _factorize_wide(be, *wide, in_turn=in_turn)
    else:
        found = factor(be, x, weights, diagonal, tolerance=tolerance, by_variable=True)
        found = with_explicit_scale(be, found)
    if share is not None:
        return with_variances_kept(be, found, diagonal.ridge)._replace(shrinkage=share[:, 0, 0])
    return with_derivatives_off_span(be, found, tolerance) if ridge is None else found


def as_plain_ridge(
    be: Backend, centring: Location, squares: Array, diagonal: Diagonal, reach: float
) -> tuple[Array, Array]:
    """Lengths ``(b, 1, p)`` and a ridge, such that the diagonal is ``ridge * lengths**2``.

    No column, with its sum of `squares`, is longer. The ridge is 0 if one has nothing added.
    The largest eigenvalue of the correlation matrix is about `reach` or more.
    """
    xp, varies = be.xp, centring.length > 0
    added = xp.where(varies, diagonal.added(be, squares, centring.count, centring.scale), 0.0)
    # As in the fallback, it is at least the rounding of a QR.
    least = (5 * ROUNDING * precision(be, squares).eps) ** 2 * reach * squares
    positive = diagonal.unless_reg_covar(be, added > 0, True)  # even if it has underflowed
    added = xp.where(positive & varies & (added < least), least, added)
    ratios = be.stop_gradient(added) / be.stop_gradient(squares)
    ridge = xp.min(xp.where(varies & (ratios < 1), ratios, 1.0), axis=-1, keepdims=True)
    return safe_root(be, added * reciprocal(be, ridge, ridge > 0)), ridge


@jit
def standardised_wide(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal, *, tolerance: Tolerance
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
        reach = x.shape[2] / x.shape[1]
        length, ridge = as_plain_ridge(be, be.stop_gradient(centring), squares, diagonal, reach)
        lost = ridge == 0
        centring = centring._replace(length=xp.where(lost, 0.0, length))
        rank, ridge = xp.where(lost[:, 0, 0], LOST, rank), xp.where(lost, 1.0, ridge)
    y = y * reciprocal(be, centring.length, centring.length > 0)
    return centring, y, ridge, rounding, xp.where(finite, rank, -1)


@jit
def _factorize_wide(
    be: Backend,
    centring: Location,
    y: Array,
    ridge: Array,
    rounding: Array,
    rank: Array,
    *,
    in_turn: bool,
) -> Factorization:
    if not in_turn:
        # Directions that the rows do not span get coordinates of their own, where the ridge is not
        # lost in the rounding of larger numbers.
        y = be.eigh(be.stop_gradient(y @ y.mT))[1].mT @ y
    no_basis = be.full((y.shape[0], y.shape[2], 0), 0.0, y.dtype)
    root = block_cholesky(be, y, ridge, centring.length, in_turn=in_turn)
    return Factorization(centring, root, rank, RowSpan(no_basis, rounding))
