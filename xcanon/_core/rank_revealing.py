"""The fallback: a rank-revealing QR, for data that are singular, nearly so, or of extreme size.

Each column is divided by its noise: its rounding, or what `rtol` makes of its length if that is
more. The directions to keep are then those whose singular value exceeds 1. They are found from
the SVD of the small triangle of a tall-skinny QR, which squares nothing.
"""

from collections.abc import Callable
from typing import Any

from .._backend import Array, Backend, RowMap
from .diagonal import Diagonal, keeps_every_direction, may_be_raised, reg_covar_of
from .echelon import select_pivots
from .factorization import Factorization, of_full_rank
from .location import Located, Location, column_rounding, row_map, uncentred_length
from .moments import gram_of, mean_of, moments, tsqr
from .row_span import RowSpan
from .sums import SHORT, over_rows, present_rows, reciprocal, total_weight
from .tolerances import ROUNDING, Tolerance, limits, precision
from .triangular import Triangular, right_inverse


def rank_revealing_qr(
    be: Backend, x: Array, weights: Array | None, ridge: Diagonal | None, **options: Any
) -> Any:
    """`factor`, for finite data sets of any rank."""
    location = locate(be, x, weights, ridge, centre=options["centre"])
    return qr_of_located(be, location, row_map, x, weights, ridge, **options)


def locate(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Diagonal | None = None,
    *,
    centre: bool = True,
) -> Location:
    """The mean of finite data, and a scale at which no square overflows."""
    xp = be.xp
    peaks = over_rows(be, lambda x: xp.max(xp.abs(x), axis=1, keepdims=True), x, reduces=True)
    peak = xp.max(peaks, axis=1, keepdims=True)
    count = total_weight(be, x, weights)
    if (reg_covar := reg_covar_of(ridge)) is not None:
        peak = xp.maximum(peak, xp.sqrt(reg_covar))
    scale = 1 / xp.where(peak > precision(be, x).tiny, peak, 1.0)
    shift = mean = xp.zeros_like(scale)
    scale = be.stop_gradient(scale)
    if centre:
        shift = be.stop_gradient(mean_of(be, x, weights, count, RowMap(scale=scale)) / scale)
        mean = mean_of(be, x, weights, count, RowMap(shift, scale))
    return Location(shift, scale, mean, count)


def located_gram(
    be: Backend, x: Array, weights: Array | None, *, centre: bool = True
) -> tuple[Location, Array]:
    """`locate`, and the Gram matrix of its rows y: in one pass, if all squares are in range.

    Rows whose mean is 0 already may go without `centre`.
    """
    if not be.is_traced(x, weights):
        count, shift, mean, gram = moments(be, x, weights)
        squares, bound = be.diagonal(gram)[:, None, :], limits(be, x, Tolerance(0.0))
        in_range = (squares > bound.floor) & (squares < 1 / bound.floor)
        if not be.any(~in_range | (count * mean * mean > squares)):
            return Location(shift, None, mean, count), gram
    location = locate(be, present_rows(be, x, weights), weights, centre=centre)
    return location, gram_of(be, x, weights, row_map(location))


def without_constants(
    be: Backend,
    location: Location,
    length: Array,
    tolerance: Tolerance,
    ridge: Diagonal | None = None,
) -> tuple[Location, Array]:
    """Add the column lengths, as 0 where only rounding varies. Also returns that rounding."""
    rounding = column_rounding(be, location._replace(length=length), tolerance)
    rounding = rounding if ridge is None else ridge.unless_reg_covar(be, rounding)
    return location._replace(length=be.xp.where(length > rounding, length, 0.0)), rounding


def noise_of(be: Backend, centring: Located, rounding: Array, largest: Array, rtol: float) -> Array:
    """The length under which each column of y counts as zero, ``(b, 1, p)``.

    `rounding` is that of the stored numbers, and `largest` the largest singular value of the
    columns scaled to unit length.
    """
    xp, length, whole = be.xp, centring.length, uncentred_length(be, centring)
    # Rounding in a factorisation grows with the largest singular value of y / (uncentred length).
    share = xp.max(length * reciprocal(be, whole, length > 0), axis=-1, keepdims=True)
    computed = ROUNDING * precision(be, whole).eps * largest * share * whole
    return xp.maximum(xp.maximum(rounding, computed), rtol * largest * length)


def qr_of_located(
    be: Backend,
    location: Location,
    rows: Callable[[Any, Array | None], RowMap],
    x: Array,
    weights: Array | None,
    ridge: Any,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
) -> Any:
    """The rest of `rank_revealing_qr`, once the location is known.

    ``rows(location, None)`` takes `x` to y or, without `centre`, to any rows with its Gram matrix.
    """
    xp, (_, n, p) = be.xp, x.shape
    width = p if ridge is not None else max(min(p, n - centre), 1)
    triangle = tsqr(be, x, weights, rows(location, None))
    length = xp.linalg.vector_norm(triangle, axis=1, keepdims=True)
    if ridge is not None:
        length = ridge.length(be, length, location.count, location.scale)
    if keeps_every_direction(be, x, ridge, tolerance):
        found = _of_known_rank(
            be, location._replace(length=length), rows, x, weights, triangle, ridge
        )
        return of_full_rank(be, found) if by_variable else found
    centring, rounding = without_constants(be, location, length, tolerance, ridge)
    varies = centring.length > 0
    added: Array = None if ridge is None else ridge.added_length(be, centring)

    def with_ridge(rows: Array, matrix: Array) -> Array:
        """The diagonal acts as p more rows, here mapped by `matrix` like the others."""
        if ridge is None:
            return rows
        return xp.concat([rows, added.mT * matrix], axis=1)

    if ridge is not None:
        triangle = be.qr_r(with_ridge(triangle, be.eye(p, x.dtype)))
    largest = be.singular_values(triangle * reciprocal(be, length, varies))[:, :1, None]
    stored = centring
    if ridge is not None:  # what counts as a constant does not depend on the ridge
        largest = largest / xp.sqrt(1 + ridge.ridge)
        shift, mean = (ridge.unless_reg_covar(be, part) for part in (centring.shift, centring.mean))
        stored = centring._replace(shift=shift, mean=mean)
    noise = noise_of(be, stored, rounding, largest, tolerance.rtol)
    per_noise = reciprocal(be, noise, varies)

    # One QR leaves tens of eps in a null direction. Factoring again, with the directions already
    # separated, leaves only the data's own rounding.
    values, axes = be.svd(triangle * per_noise)
    if may_be_raised(be, x, ridge, tolerance):
        # A `reg_covar` that would be lost is raised above the noise, which moves the covariance by
        # less than its own rounding, and leaves no direction for new rows to hide in.
        rank = xp.count_nonzero(values > 1.5, axis=-1, keepdims=True)[:, :, None]
        lost = (rank < xp.count_nonzero(varies, axis=-1, keepdims=True)) & (ridge.reg_covar > 0)
        added = xp.where(lost, xp.maximum(added, 2 * noise), added)
    to_axes = per_noise.mT * axes
    if centre:  # so too for the mean, whose error on sorted rows would pass for a direction
        error = mean_of(be, x, weights, centring.count, rows(centring, to_axes))
        error = xp.where(varies, (error @ axes.mT) * noise, 0.0)
        centring = centring._replace(mean=centring.mean + error)
    triangle = tsqr(be, x, weights, rows(centring, to_axes))
    values, correction = be.svd(with_ridge(triangle, to_axes))
    values, span = values[:, None, :width], (axes @ correction)[:, :, :width]
    span = xp.where(varies.mT, span, 0.0)
    kept = values > 1
    if ridge is not None:  # beside a huge one, the SVD's rounding could count a constant column
        kept = kept & (be.arange(p) < xp.count_nonzero(varies, axis=-1, keepdims=True))
    root = (span * values * noise.mT).mT
    transform = per_noise.mT * span * reciprocal(be, values, kept)

    # One Cholesky pass makes the basis orthonormal to working precision.
    gram = gram_of(be, x, weights, rows(centring, transform))
    extra = with_ridge(xp.astype(~kept, x.dtype) * be.eye(width, x.dtype), transform)
    upper, inverse = be.cholesky(gram + extra.mT @ extra)
    rank = xp.count_nonzero(kept[:, 0, :], axis=-1)
    maps = Triangular(transform @ inverse, upper @ xp.where(kept.mT, root, 0.0))
    if not by_variable:
        return Factorization(centring, maps, rank)
    least = xp.min(xp.where(kept, values, xp.inf), axis=(1, 2))
    # An SVD may neglect 100 eps of the largest direction, too much for a root that rows will join.
    if ridge is None:
        root = triangle @ xp.where(varies, axes.mT * noise, 0.0)
    maps = _stepwise(be, maps._replace(scatter_root=root), rank, per_noise, least)
    return Factorization(centring, maps, rank, RowSpan(xp.where(kept, span, 0.0), noise))


def _of_known_rank(
    be: Backend,
    centring: Location,
    rows: Callable[[Any, Array | None], RowMap],
    x: Array,
    weights: Array | None,
    triangle: Array,
    ridge: Diagonal,
) -> Factorization:
    """Where no direction can be dropped, one more QR adds the diagonal, with no SVD or pivots.

    The diagonal is at least the rounding of that QR, which moves no result by more than the
    accuracy promise allows, and at least so large that its square does not underflow.
    """
    xp, (b, n, p), (eps, tiny, _) = be.xp, x.shape, precision(be, x)
    shortest = (p * tiny) ** 0.5
    length = xp.where(centring.length < shortest, shortest, centring.length)
    centring = centring._replace(length=length)
    # This is under the largest singular value of the columns scaled to unit length.
    largest = xp.sqrt(xp.max(be.squares(triangle / length), axis=1))[:, None, None]
    added = xp.maximum(ridge.added_length(be, centring), 5 * ROUNDING * eps * largest * length)
    added = xp.where(added < shortest, shortest, added)
    upper = be.qr_r(xp.concat([triangle, added * be.eye(p, x.dtype)], axis=1))
    upper = upper * xp.sign(be.diagonal(upper))[:, :, None]
    inverse = right_inverse(be, upper)
    if not isinstance(n, int) or n > SHORT:  # the rounding of a QR grows with many sorted rows
        extra = added.mT * inverse
        second = be.cholesky(gram_of(be, x, weights, rows(centring, inverse)) + extra.mT @ extra)
        upper, inverse = second[0] @ upper, inverse @ second[1]
    return Factorization(centring, Triangular(inverse, upper), be.full((b,), p))


def _stepwise(
    be: Backend, root: Triangular, rank: Array, per_noise: Array, least: Array
) -> Triangular:
    """Rotate z so that each column is what one variable adds (Obenchain's Lemma 3.1).

    `least` is the smallest singular value kept.
    """
    xp = be.xp
    p, width = root.transform.shape[1:]
    variables = (root.loadings * per_noise).mT
    # A variable is skipped only if its residual is under this cap. Even p such residuals together
    # are shorter than `least`, so a pivot is found for every direction that was kept.
    cap = least / (2 * p**0.5)
    found = select_pivots(be, variables, xp.ones_like(per_noise[:, 0, :]), cap, rank)
    is_pivot = be.arange(p)[:, None] == found.pivots[:, None, :]
    placement = xp.astype(is_pivot & (be.arange(width) < rank[:, None, None]), variables.dtype)
    rotation, from_pivots = found.rotation, (per_noise.mT * placement) @ found.inverse.mT
    if width == p:
        rotation, from_pivots, placement = (
            rotation @ placement.mT,
            from_pivots @ placement.mT,
            None,
        )
    transform, loadings = root.transform @ rotation, rotation.mT @ root.loadings
    return Triangular(transform, loadings, from_pivots, placement, root.scatter_root)
