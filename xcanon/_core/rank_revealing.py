"""The careful route: QR and SVD, for data that are singular, nearly so, or of extreme size."""

from collections.abc import Callable

from .._backend import Array, Backend, RowMap
from .echelon import select_pivots
from .factorization import Factorization, Relations, noise_of, reciprocal, row_map, uncentred_length
from .moments import gram_of, mean_of, over_rows, total_weight, tsqr
from .tolerances import ROUNDING, Tolerance, precision


def locate(be: Backend, x: Array, weights: Array | None, *, centre: bool = True) -> Factorization:
    """A frame with only its centring filled in, on a scale at which no square overflows."""
    xp = be.xp
    peaks = over_rows(be, lambda x: xp.max(xp.abs(x), axis=1, keepdims=True), x, reduces=True)
    peak = xp.max(peaks, axis=1, keepdims=True)
    scale = 1 / xp.where(peak > precision(be, x).tiny, peak, 1.0)
    count = total_weight(be, x, weights)
    shift = mean = xp.zeros_like(scale)
    scale = be.stop_gradient(scale)
    if centre:
        shift = be.stop_gradient(mean_of(be, x, weights, count, RowMap(scale=scale)) / scale)
        mean = mean_of(be, x, weights, count, RowMap(shift, scale))
    return Factorization(shift, scale, mean, count, None, None, None, None)


def without_constants(
    be: Backend, frame: Factorization, length: Array, tolerance: Tolerance
) -> tuple[Factorization, Array]:
    """Record the column lengths, as 0 where only rounding varies, and return that rounding."""
    levels = [max(level, ROUNDING * precision(be, length).eps) for level in tolerance.stored]
    rounding = be.asarray(levels, length.dtype) * uncentred_length(
        be, frame._replace(length=length)
    )
    return frame._replace(length=be.xp.where(length > rounding, length, 0.0)), rounding


def rank_revealing_qr(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
) -> Factorization:
    """The frame of finite data sets, at any rank."""
    frame = locate(be, x, weights, centre=centre)
    options = {"by_variable": by_variable, "centre": centre}
    return complete(be, frame, row_map, x, weights, ridge, tolerance=tolerance, **options)


def complete(
    be: Backend,
    frame: Factorization,
    rows: Callable[[Factorization, Array | None], RowMap],
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
    by_variable: bool,
    centre: bool,
) -> Factorization:
    """Decide the rank of a located frame, and fill in its basis.

    ``rows(frame, None)`` takes `x` to y or, without `centre`, to any rows with its Gram matrix.
    Each column is divided by its noise: its rounding, or what `rtol` makes of its length if that
    is more. The directions to keep are then those whose singular value exceeds 1.
    """
    xp = be.xp
    n, p = x.shape[1:]
    width = p if ridge is not None else max(min(p, n - centre), 1)
    triangle = tsqr(be, x, weights, rows(frame, None))
    length = xp.linalg.vector_norm(triangle, axis=1, keepdims=True)
    frame, rounding = without_constants(be, frame, length, tolerance)
    live = frame.length > 0

    def with_ridge(rows: Array, matrix: Array) -> Array:
        """A ridge acts as p more rows, here mapped by `matrix` like the others."""
        if ridge is None:
            return rows
        return xp.concat([rows, xp.sqrt(ridge) * frame.length.mT * matrix], axis=1)

    if ridge is not None:
        triangle = be.qr_r(with_ridge(triangle, be.eye(p, x.dtype)))
    largest = be.singular_values(triangle * reciprocal(be, length, live))[:, :1, None]
    if ridge is not None:  # what counts as a constant does not depend on the ridge
        largest = largest / xp.sqrt(1 + ridge)
    noise = noise_of(be, frame, rounding, largest, tolerance.rtol)
    per_noise = reciprocal(be, noise, live)

    # One QR leaves tens of eps in a null direction. Factoring again, with the directions already
    # separated, leaves only the data's own rounding.
    _, axes = be.svd(triangle * per_noise)
    rough = per_noise.mT * axes
    if centre:  # so too for the mean, whose error on sorted rows would pass for a direction
        left = mean_of(be, x, weights, frame.count, rows(frame, rough))
        frame = frame._replace(mean=frame.mean + xp.where(live, (left @ axes.mT) * noise, 0.0))
    triangle = tsqr(be, x, weights, rows(frame, rough))
    values, correction = be.svd(with_ridge(triangle, rough))
    values, span = values[:, None, :width], (axes @ correction)[:, :, :width]
    span = xp.where(live.mT, span, 0.0)
    kept = values > 1
    root = (span * values * noise.mT).mT
    transform = per_noise.mT * span * reciprocal(be, values, kept)

    # One Cholesky pass makes the basis orthonormal to working precision.
    gram = gram_of(be, x, weights, rows(frame, transform))
    extra = with_ridge(xp.astype(~kept, x.dtype) * be.eye(width, x.dtype), transform)
    upper, inverse = be.cholesky(gram + extra.mT @ extra)
    frame = frame._replace(
        transform=transform @ inverse,
        loadings=upper @ xp.where(kept.mT, root, 0.0),
        rank=xp.count_nonzero(kept[:, 0, :], axis=-1),
    )
    if not by_variable:
        return frame
    least = xp.min(xp.where(kept, values, xp.inf), axis=(1, 2))
    # An SVD may neglect 100 eps of the largest direction, too much for a root that rows will join.
    if ridge is None:
        root = triangle @ xp.where(live, axes.mT * noise, 0.0)
    relations = Relations(None, None, root, xp.where(kept, span, 0.0), noise)
    return _follow_variables(be, frame, relations, per_noise, least)


def _follow_variables(
    be: Backend, frame: Factorization, relations: Relations, per_noise: Array, least: Array
) -> Factorization:
    """Rotate the basis so that each column is what one variable adds (Lemma 3.1)."""
    xp = be.xp
    p, width = frame.transform.shape[1:]
    variables = (frame.loadings * per_noise).mT
    # Under the cap, the variables skipped cannot between them hold a direction that was kept.
    found = select_pivots(
        be, variables, xp.ones_like(per_noise[:, 0, :]), least / (2 * p**0.5), frame.rank
    )
    owns = (be.arange(p)[:, None] == found.pivots[:, None, :]) & (
        be.arange(width) < frame.rank[:, None, None]
    )
    placement = xp.astype(owns, variables.dtype)
    rotation, response = found.rotation, (per_noise.mT * placement) @ found.inverse.mT
    if width == p:
        rotation, response, placement = rotation @ placement.mT, response @ placement.mT, None
    return frame._replace(
        transform=frame.transform @ rotation,
        loadings=rotation.mT @ frame.loadings,
        relations=relations._replace(response=response, placement=placement),
    )
