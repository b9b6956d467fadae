"""Class means and the covariance within classes, from rows ``(b, n, p)`` and their codes."""

from typing import NamedTuple

from ..._backend import Array, Backend, RowMap, Tree, jit
from ..._core.covariance import cholesky
from ..._core.distances import safe_root
from ..._core.factorization import Factorization, reciprocal
from ..._core.grouping import centre_groups
from ..._core.metric import Metric, fit_metric
from ..._core.moments import gram_of, or_ones, sum_products
from ..._core.parts import Parts, difference, total
from ..._core.shrinkage import Ridge, Shrinkage, estimated
from ..._core.tolerances import Tolerance


class WithinNullSpace(NamedTuple):
    """The directions that vary between classes and not within them."""

    axes: Array  # (..., p, k): maps to coordinates of unit variance over the fitted rows, or to 0
    rounding_bound: Array  # (...): the rounding of those coordinates


class Scatter(NamedTuple):
    """The covariance of one individual, as maps to and from coordinates where it is I."""

    whiten: Array | None  # (..., p, m)
    root: Array | None  # (..., m, p)
    kept: Array  # (..., m): 1 for a coordinate in use, 0 for one that is always 0
    wide: Metric | None = None  # for wide data with a ridge; adds to each map, or stands for it
    df: Array | None = None  # (...), if the covariance is an estimate; more if it is shrunk
    sharp: WithinNullSpace | None = None
    shrinkage: Array | None = None  # (...): the share that was estimated, if one was


@jit
def by_class(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, c: int
) -> tuple[Array, Parts, Array]:
    """Each row less its class's mean, the means ``(b, c, p)``, and the counts ``(b, c)``."""
    residuals, shift, mean, counts = centre_groups(be, x, weights, codes, c)
    return residuals, (shift, mean), counts[:, :, 0]


@jit
def _moved_out(be: Backend, residuals: Array, means: Array, counts: Array) -> Array:
    """The residuals about a point as far from 0 as the stored numbers were."""
    xp = be.xp
    peak = xp.max(xp.abs(be.stop_gradient(means)), axis=1, keepdims=True)
    relative = means * reciprocal(be, peak, peak > 0)
    return residuals + peak * safe_root(be, _shares(be, counts).mT @ (relative * relative))


def _shares(be: Backend, counts: Array) -> Array:
    whole = be.xp.sum(counts, axis=-1, keepdims=True)
    return (counts * reciprocal(be, whole, whole > 0))[..., None]


def pool(
    be: Backend,
    residuals: Array,
    weights: Array | None,
    means: Parts,
    counts: Array,
    df: Array,
    ridge: Ridge,
    tolerance: Tolerance,
) -> tuple[Scatter, Array, Array]:
    """The pooled covariance, its rank (-1 for data that are not finite), and that of the data.

    Residuals carry the rounding of the stored numbers without their size, so the directions to
    keep are chosen with that size put back. The residuals themselves then give the metric.
    """
    xp = be.xp
    moved = _moved_out(be, residuals, total(means), counts)
    if isinstance(ridge, Shrinkage):
        shrinkage = estimated(be, moved, weights, ridge, tolerance)
        ridge = shrinkage.ridge(be)
        # The ridge acts as further rows. Counting them in the divisor keeps the variances.
        df = df * (1 + ridge[:, 0, 0])
        scatter, *ranks = pool(be, residuals, weights, means, counts, df, ridge, tolerance)
        assert shrinkage.share is not None
        return scatter._replace(shrinkage=shrinkage.share[:, 0, 0]), ranks[0], ranks[1]
    frame, wide, _ = fit_metric(be, moved, weights, ridge, tolerance)
    rank, live = frame.rank, frame.length > 0
    if wide is None:
        rows, frequencies, amount = be.stop_gradient((residuals, weights, ridge))
        scatter = _polished(be, rows, frequencies, amount, frame, df)
    else:
        own, wide, _ = fit_metric(be, xp.where(live, residuals, 0.0), weights, ridge, tolerance)
        zero, scale = xp.zeros_like(own.mean), own.scale * xp.sqrt(df)[:, None, None]
        metric = Metric(own._replace(shift=zero, mean=zero, scale=scale), wide)
        scatter = Scatter(None, None, xp.astype(live[:, 0, :], residuals.dtype), metric, df)
    if be.any(rank < residuals.shape[-1]) is False:
        return scatter, rank, rank

    sharp, found = _sharp(be, *be.stop_gradient((means, counts, frame)))
    if be.any(found > 0) is False:
        return scatter, rank, rank
    if ridge is None:
        among = _among(be, means, counts)
        axes = be.with_derivative_of(_first, _turned_axes, sharp.axes, among, frame)
        sharp = sharp._replace(axes=axes)
        # Adding sharp coordinates to the whitened ones changes no residual. The affine invariant
        # choice leaves the two uncorrelated over all the rows.
        whiten = scatter.whiten - axes @ ((among @ axes).mT @ (among @ scatter.whiten))
        scatter = scatter._replace(whiten=whiten)
    return scatter._replace(sharp=sharp), rank, rank + found


@jit
def _polished(
    be: Backend,
    residuals: Array,
    weights: Array | None,
    ridge: Array | None,
    frame: Factorization,
    df: Array,
) -> Scatter:
    """One Cholesky pass in the directions that `frame` kept. It mends rounding: no derivative."""
    xp, transform, scale = be.xp, be.stop_gradient(frame.transform), frame.scale
    assert scale is not None
    kept = xp.astype(xp.any(transform != 0, axis=1), transform.dtype)
    gram = gram_of(be, residuals, weights, RowMap(scale=scale, matrix=transform))
    if ridge is not None:

        def squares(rows: Array, weights: Array | None) -> Tree:
            return [((rows * scale) ** 2, or_ones(be, weights, rows))]

        (diagonal,) = sum_products(be, squares, residuals, weights)
        gram = gram + ridge * ((diagonal * transform).mT @ transform)
    upper, inverse = cholesky(be, gram + (1 - kept[:, None, :]) * be.eye(kept.shape[1], kept.dtype))
    length = xp.sqrt(df)[:, None, None]
    whiten, root = frame.transform @ inverse * length, upper @ frame.loadings / length
    return Scatter(scale.mT * whiten, root / scale, kept, None, df)


def _among(be: Backend, means: Parts, counts: Array) -> Array:
    """Rows ``(b, c, p)`` whose Gram matrix is the covariance of the class means."""
    shares = _shares(be, counts)
    gaps = difference(be, means, (be.stop_gradient(shares.mT @ means[0]),))
    return safe_root(be, shares) * (gaps - shares.mT @ gaps)


@jit
def _sharp(
    be: Backend, means: Parts, counts: Array, frame: Factorization
) -> tuple[WithinNullSpace, Array]:
    """What the class means hold beyond the span of the residuals, and its rank."""
    xp, among = be.xp, _among(be, means, counts)
    per_noise, fitted = _per_noise(be, among, frame), (frame.rank >= 0)[:, None, None]
    values, vectors = be.svd(xp.where(fitted, _off_span(among * per_noise, frame), 0.0))
    kept = values > 1
    inverse = reciprocal(be, values, kept)
    axes = (_off_span(vectors.mT, frame) * per_noise).mT * inverse[:, None, :]
    rounding_bound = xp.max(inverse, axis=-1)
    sharp = WithinNullSpace(
        xp.where(fitted, axes, 0.0), xp.where(rounding_bound < 0.25, rounding_bound, 0.25)
    )
    return sharp, xp.count_nonzero(kept, axis=-1)


def _per_noise(be: Backend, among: Array, frame: Factorization) -> Array:
    """One over the noise of each variable's means, or 0 if it can be in no sharp direction."""
    xp, relations, live = be.xp, frame.relations, frame.length > 0
    assert relations is not None
    assert frame.scale is not None
    scale = frame.scale * xp.sqrt(frame.count)  # from standard deviations to the frame's lengths
    per_noise = scale * reciprocal(be, relations.noise, relations.noise > 0)
    varies = be.squares(among * per_noise, axis=-2)[:, None, :] > 1
    wanted = varies & ~live
    if relations.span is not None:
        # A relation known to within the noise is less certain as far out as the means lie.
        reach = safe_root(be, xp.sum(((among * scale) @ frame.transform) ** 2, axis=(1, 2)))
        per_noise = xp.where(live, per_noise / (1 + reach[:, None, None]), per_noise)
        related = frame.rank < xp.count_nonzero(live[:, 0, :], axis=-1)
        wanted = wanted | (live & related[:, None, None])
    return xp.where(wanted, per_noise, 0.0)


def _off_span(rows: Array, frame: Factorization) -> Array:
    assert frame.relations is not None
    span = frame.relations.span
    return rows if span is None else rows - (rows @ span) @ span.mT


def _first(be: Backend, value: Array, *others: Tree) -> Array:
    return value


def _turned_axes(be: Backend, axes: Array, among: Array, frame: Factorization) -> Array:
    """The sharp axes again, as combinations of the means' parts off the span of the residuals."""
    unused = be.xp.astype(be.xp.all(axes == 0, axis=1, keepdims=True), axes.dtype)
    per_noise = _per_noise(be, among, frame)
    outside = _off_span(be.stop_gradient(among @ axes).mT @ (among * per_noise), frame).mT
    axes = per_noise.mT * (outside / be.stop_gradient(be.squares(outside, -2)[:, None, :] + unused))
    places = among @ axes
    return axes @ cholesky(be, places.mT @ places + unused * be.eye(axes.shape[2], axes.dtype))[1]
