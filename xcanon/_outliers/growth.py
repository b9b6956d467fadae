"""From rows that hold no cluster to the inliers: shrink to the nearest half, and grow to a gap."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, RowMap, Tree, tree_map
from .._core.location import mapped_rows
from .._core.moments import moments
from .._core.tolerances import precision

LEVEL = 0.01
"""The chance that a normal sample has a row as far out as the first beyond a gap must be."""

CONCENTRATION_STEPS, GROWTH_STEPS = 3, 3

_RATIO = 1.35
"""The least ratio of the distances on the two sides of a gap."""

_EVIDENCE = 1.5
"""The least log ratio, times the weight beyond the gap. A heavy tail's last few rows are apart."""

_MOST_LOST = 0.5
"""Fitted rows with this much leverage between them may be nearly all that vary in a direction."""

_MOST_CONFIRMATIONS = 12
"""A bound on the steps that tied data take to settle."""

_USUAL = 2.33
"""Until the last step, rows join up to this normal quantile of their law if there is no gap."""


class Sample(NamedTuple):
    """The rows that are searched. Its arrays after the first are ``(b, n)`` or ``(b, 1)``."""

    z: Array  # (b, n, k), whitened over all of them
    present: Array
    distinct: Array  # 1 for one copy of each row that is present, else 0
    weights: Array | None  # None if they equal `distinct`
    count: Array  # of the distinct rows
    rank: Array
    half: Array  # the number of them that are taken to be inliers


class Ellipsoid(NamedTuple):
    """The fit of a subset."""

    count: Array  # (b, 1)
    mean: Array  # (b, 1, k)
    whitening: Array  # (b, k, k)
    ties: Array  # (b, k, k), the projector on the directions in which some subset was constant


class Gap(NamedTuple):
    """Where a gap is sought, as squared distances ``(b, 1)``."""

    base: Array  # distances are measured from here, since in many dimensions none is near 0
    inner: Array  # the least at which a gap may begin
    outer: Array  # and end


def fit_subset(be: Backend, z: Array, weights: Array, ties: Array | None) -> Ellipsoid:
    """Distances from this fit ignore its `ties`, so that no row leaves for being a rare level."""
    xp, floor = be.xp, precision(be, z).eps ** (2 / 3)
    count, shift, mean, gram = moments(be, z, weights[:, :, None])
    covariance = gram / (count - 1) + floor * be.eye(z.shape[2], z.dtype)
    whitening = be.cholesky(covariance)[1]
    ties = xp.zeros_like(whitening) if ties is None else ties
    tied = be.squares(whitening) * floor + be.diagonal(ties) > 0.1 / z.shape[2]
    found = whitening, ties
    whitening, ties = be.if_any(tied, found, _without_ties, covariance, *found, floor=floor)
    return Ellipsoid(count[:, :, 0], shift + mean, whitening, ties)


def _without_ties(
    be: Backend, covariance: Array, whitening: Array, ties: Array, *, floor: float
) -> Tree:
    identity = be.eye(ties.shape[2], ties.dtype)
    both = ties + _null_projector(be, whitening, floor) + floor**0.5 * identity
    free = _null_projector(be, be.cholesky(both)[1], floor**0.5)
    whitening = be.cholesky(be.product(be.product(free, covariance), free) + (identity - free))[1]
    return be.product(free, whitening), identity - free


def _null_projector(be: Backend, whitening: Array, floor: float) -> Array:
    """The projector on the directions with a variance under the `floor` that was added to each."""

    def sharpened(_: Array, matrix: Array) -> Array:  # McWeeny's step takes eigenvalues to 0 and 1
        square = be.product(matrix, matrix)
        return 3 * square - 2 * be.product(square, matrix)

    return be.loop(4, sharpened, floor * be.product(whitening, whitening.mT))


def _distances(be: Backend, sample: Sample, inside: Array, ties: Array) -> tuple[Array, Ellipsoid]:
    """The squared distance of each row from the other rows `inside`, and the fit of them all."""
    xp = be.xp
    own = xp.astype(inside, sample.z.dtype)
    fit = fit_subset(be, sample.z, own * sample.distinct, ties)
    d = mapped_rows(be, sample.z, RowMap(fit.mean, matrix=fit.whitening), lengths=True)
    m, eps = fit.count, precision(be, d).eps
    rest = xp.maximum(1 - own * d * (m / (m - 1) ** 2), xp.full_like(m, eps))
    d = d * (1 + own * (m * m * (m - 2) / (m - 1) ** 3 - 1)) / rest
    return d if sample.weights is None else xp.where(sample.present, d, math.inf), fit


def _ascending(be: Backend, sample: Sample, distances: Array) -> Array:
    """Those of the distinct rows."""
    if sample.weights is not None:
        distances = be.xp.where(sample.distinct > 0, distances, math.inf)
    return be.xp.sort(distances, stable=False)


def _nearest(be: Backend, ascending: Array, count: Array) -> Array:
    """A distance that so many rows are within. It takes in their ties, whatever the rounding."""
    xp = be.xp
    place = xp.where(count > ascending.shape[1], 1.0, xp.where(count > 1, count, 1.0)) - 1
    place = xp.astype(place, be.arange(1).dtype)
    return xp.take_along_axis(ascending, place, axis=1) * (1 + precision(be, count).eps ** (2 / 3))


class Growth(NamedTuple):
    """The outcome of a step of growth."""

    subset: Array  # (b, n), flags for the rows to fit next
    inliers: Array  # and for those inside the first gap
    fit: Ellipsoid
    edge: Array  # (b, 1), the middle of that gap, or inf
    gap: Gap
    lost: Array  # (b, 1), the leverage of the fitted rows beyond it
    distances: Array  # (b, n), from the fit


class Support(NamedTuple):
    """The half of the rows from which the inliers grow."""

    rows: Array  # (b, n), flags
    fit: Ellipsoid
    reach: Array  # (b, 1), the distance from that fit within which they lie


def shrink_and_grow(
    be: Backend, sample: Sample, allowed: Array, first: Ellipsoid
) -> tuple[Support, Growth]:
    """The nearest half of the `allowed` rows, and the rows inside the first gap beyond it.

    The half is found by the concentration steps of Rousseeuw and Van Driessen (1999). That of
    skewed data can be too thin to show a gap that all the allowed rows show, so theirs counts too.
    """
    xp = be.xp

    def nearest_half(distances: Array, fit: Ellipsoid) -> Support:
        distances = xp.where(allowed, distances, math.inf)
        reach = _nearest(be, _ascending(be, sample, distances), sample.half)
        return Support(allowed & (distances <= reach), fit, reach)

    def concentrated(_: Array, last: Support) -> Support:
        return nearest_half(*_distances(be, sample, last.rows, last.fit.ties))

    early = _step(be, sample, allowed, first)
    support = nearest_half(early.distances, early.fit)
    support = be.loop(CONCENTRATION_STEPS - 1, concentrated, support)
    grown = early._replace(subset=support.rows, fit=support.fit)
    grown = be.loop(GROWTH_STEPS, lambda _, last: _step(be, sample, last.subset, last.fit), grown)
    doubtful = grown.lost > _MOST_LOST
    grown = be.if_any(doubtful, grown, _confirmed, sample, grown, doubtful)
    signs = xp.astype(early.inliers, first.count.dtype) - xp.astype(
        grown.inliers, first.count.dtype
    )
    fewer = xp.sum(sample.distinct * signs, axis=1, keepdims=True) < 0
    later_ties = xp.sum(be.diagonal(grown.fit.ties - early.fit.ties), axis=1, keepdims=True)
    sound = (early.lost <= _MOST_LOST) & (later_ties < 0.5)  # so its gap is not due to a rare level
    return support, _either(be, fewer & sound, early, grown)


def _confirmed(be: Backend, sample: Sample, grown: Growth, doubtful: Array) -> Growth:
    """Seek the gap again from the inliers, which may have new ties.

    A sparse column can lose its values one at a time, or trade one for another. To stop there would
    leave the inliers all but constant in it, and give its other values a p-value of 0. So while a
    step loses much, the next takes in no new row, and this goes on until the tie is known.
    """

    def again(state: Tree) -> Tree:
        last, subset, going, steps = state
        grown = _either(be, going, _step(be, sample, subset, last.fit), last)
        losing = grown.lost > _MOST_LOST
        going = going & ((steps < GROWTH_STEPS) | (losing & (steps < _MOST_CONFIRMATIONS)))
        return grown, grown.inliers & (subset | ~losing), going, steps + 1

    first = grown, grown.inliers, doubtful, be.full(doubtful.shape, 1)
    return be.loop_while(lambda state: state[2], again, first)[0]


def _either(be: Backend, flags: Array, flagged: Growth, other: Growth) -> Growth:
    def chosen(*both: Array) -> Array:
        return be.xp.where(flags if both[0].ndim == 2 else flags[:, :, None], *both)

    return tree_map(chosen, flagged, other)


def _step(be: Backend, sample: Sample, subset: Array, last: Ellipsoid) -> Growth:
    xp, (_, _, distinct, weights, count, rank, half) = be.xp, sample
    d, fit = _distances(be, sample, subset, last.ties)
    ascending = _ascending(be, sample, d)
    base, inner = (_nearest(be, ascending, rows) for rows in (xp.ceil(count / 10), half))
    twice_log = 2 * xp.log(count / LEVEL)
    extreme = xp.sqrt(twice_log - xp.log(2 * math.pi * twice_log))  # the quantile of LEVEL / n
    gap = Gap(base, inner, _quantile(be, extreme, fit.count, rank))
    edge = first_gap(be, ascending if weights is None else d, weights, gap)
    usual = xp.maximum(_quantile(be, _USUAL, fit.count, rank), gap.inner)
    inliers = d <= edge
    lost = xp.astype(subset & ~inliers, d.dtype) * distinct / (1 + fit.count / d)
    subset = d <= xp.where(edge < math.inf, edge, usual)
    return Growth(subset, inliers, fit, edge, gap, xp.sum(lost, axis=1, keepdims=True), d)


def first_gap(be: Backend, distances: Array, weights: Array | None, gap: Gap) -> Array:
    """The middle ``(b, 1)`` of the first gap in squared distances, or inf. Absent rows are at inf.

    With no `weights`, no row is absent, and the distances must be in ascending order.
    """
    xp = be.xp
    if weights is None:
        n = distances.shape[1]
        total, distances = xp.full_like(gap.base, n), distances[:, n // 2 :]
        beyond = n - xp.astype(be.arange(n)[n // 2 + 1 :], distances.dtype)
    else:
        order = xp.argsort(distances, axis=1, stable=False)
        distances = xp.take_along_axis(distances, order, axis=1)
        totals = xp.cumulative_sum(xp.take_along_axis(weights, order, axis=1), axis=1)
        total = totals[:, -1:]
        beyond = total - totals[:, :-1]
    base, roots = xp.sqrt(gap.base), xp.sqrt(distances)
    inner, outer = roots[:, :-1] - base, roots[:, 1:] - base
    found = (outer > _RATIO * inner) & (distances[:, 1:] > xp.maximum(gap.inner, gap.outer))
    found = found & (outer < math.inf)
    if be.on_host(distances) and be.any(found) is False:
        return xp.full_like(base, math.inf)
    found = found & (2 * beyond < total) & (outer > inner * xp.exp(_EVIDENCE / beyond))
    middle = xp.min(xp.where(found, inner + outer, math.inf), axis=1, keepdims=True) / 2
    return xp.maximum((middle + base) ** 2, gap.inner)


def _quantile(be: Backend, normal: Array | float, count: Array, rank: Array) -> Array:
    """About the squared distance of a new row that matches this quantile of the normal law.

    Bartlett's approximation takes the F law to χ², and Wilson and Hilferty's that to the normal.
    Half a row less makes up for what the first lacks so far out, when rows are few.
    """
    xp, variance = be.xp, 2 / (9 * rank)
    chi2 = rank * (1 - variance + normal * xp.sqrt(variance)) ** 3
    return (count - 1 / count) * xp.expm1(chi2 / (count - rank / 2 - 1.5))
