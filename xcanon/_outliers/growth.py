"""From rows that hold no cluster to the inliers: shrink to the nearest half, and grow to a gap."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, tree_map
from .._core.tolerances import precision
from .ellipsoid import Ellipsoid, fit_subset
from .few_inliers import unproven
from .sample import SearchSample

LEVEL = 0.01
"""The chance that a normal sample has a row as far out as the first beyond a gap must be."""

CONCENTRATION_STEPS, GROWTH_STEPS = 3, 3

_RATIO = 1.35
"""The least ratio of the distances on the two sides of a gap."""

_WEIGHTED_RATIO = 1.5
"""The least log ratio, times the weight beyond the gap. A heavy tail's last few rows are apart."""

_USUAL = 2.33
"""Until the last step, rows join up to this normal quantile of their law if there is no gap."""


class Gap(NamedTuple):
    """Where a gap is sought, as squared distances ``(b, 1)``."""

    base: Array  # distances are measured from here, since in many dimensions none is near 0
    inner: Array  # the least at which a gap may begin
    outer: Array  # and end


class Growth(NamedTuple):
    """The outcome of a step of growth."""

    subset: Array  # (b, n), flags for the rows to fit next
    inliers: Array  # and for those inside the first gap
    fit: Ellipsoid
    edge: Array  # (b, 1), the middle of that gap, or inf
    gap: Gap
    distances: Array  # (b, n), from the fit


class Support(NamedTuple):
    """The half of the rows from which the inliers grow."""

    rows: Array  # (b, n), flags
    fit: Ellipsoid
    reach: Array  # (b, 1), the distance from that fit within which they lie


def shrink_and_grow(
    be: Backend, sample: SearchSample, allowed: Array, ties: Array | None
) -> tuple[Support, Growth]:
    """The nearest half of the `allowed` rows, and the rows inside the first gap beyond it.

    The half is found by the concentration steps of Rousseeuw and Van Driessen (1999). That of
    skewed data can be too thin to show a gap that all the allowed rows show, so theirs counts too.
    """

    def nearest_half(distances: Array, fit: Ellipsoid) -> Support:
        distances = be.xp.where(allowed, distances, math.inf)
        reach = _radius(be, _ascending(be, sample, distances), sample.half)
        return Support(allowed & (distances <= reach), fit, reach)

    def concentrate(_: Array, last: Support) -> Support:
        return nearest_half(*_held_out_distances(be, sample, last.rows, last.fit.ties))

    def grow(_: Array, last: Growth) -> Growth:
        return _grow(be, sample, last.subset, last.fit.ties)

    early = _grow(be, sample, allowed, ties)
    support = be.loop(
        CONCENTRATION_STEPS - 1, concentrate, nearest_half(early.distances, early.fit)
    )
    late = be.loop(GROWTH_STEPS, grow, early._replace(subset=support.rows, fit=support.fit))
    grown = _where(be, _leaves_out_more(be, sample, early, late), early, late)
    if be.on_host(sample.z) and be.any(sample.present & ~grown.inliers) is False:
        return support, grown
    rows = unproven(be, sample, grown.inliers, grown.fit.ties, grown.distances)
    return support, be.if_any(rows, grown, _take_back, sample, grown, rows)


def _grow(be: Backend, sample: SearchSample, subset: Array, ties: Array | None) -> Growth:
    """Fit the `subset`, and find the first gap in the distances from it."""
    xp, weights, count, rank = be.xp, sample.weights, sample.count, sample.rank
    d, fit = _held_out_distances(be, sample, subset, ties)
    ascending = _ascending(be, sample, d)
    radii = _radius(be, ascending, xp.where(be.arange(2) == 0, xp.ceil(count / 10), sample.half))
    extreme = _distance_at(be, xp.sqrt(extreme_square(be, count)), fit.count, rank)
    gap = Gap(radii[:, :1], radii[:, 1:], extreme)
    edge = first_gap(be, ascending if weights is None else d, weights, gap)
    usual = xp.maximum(_distance_at(be, _USUAL, fit.count, rank), gap.inner)
    return Growth(d <= xp.where(edge < math.inf, edge, usual), d <= edge, fit, edge, gap, d)


def _leaves_out_more(be: Backend, sample: SearchSample, early: Growth, late: Growth) -> Array:
    """Flags ``(b, 1)`` where the `early` gap does, and not for a tie that was found later."""
    xp, dtype = be.xp, sample.z.dtype
    gained = xp.astype(late.inliers, dtype) - xp.astype(early.inliers, dtype)
    new_ties = xp.sum(be.diagonal(late.fit.ties - early.fit.ties), axis=1, keepdims=True)
    return (xp.sum(sample.distinct * gained, axis=1, keepdims=True) > 0) & (new_ties < 0.5)


def _take_back(be: Backend, sample: SearchSample, grown: Growth, rows: Array) -> Growth:
    """Let the unproven `rows` in for good and seek the gap again, until there are none."""

    def again(state: tuple[Growth, Array]) -> tuple[Growth, Array]:
        xp, (last, rows) = be.xp, state
        kept = last.inliers | rows
        grown = _grow(be, sample, kept, last.fit.ties)
        # A long table's other rows go by `edge` and `gap`, which must take in those that are kept.
        reach = xp.max(xp.where(kept, grown.fit.distances(be, sample.z), 0.0), axis=1)[:, None]
        reach = reach * (1 + precision(be, reach).eps ** 0.25)
        gap = grown.gap._replace(inner=xp.maximum(grown.gap.inner, reach))
        edge = xp.maximum(grown.edge, reach)
        grown = grown._replace(inliers=grown.inliers | kept, edge=edge, gap=gap)
        grown = _where(be, xp.any(rows, axis=1, keepdims=True), grown, last)
        return grown, unproven(be, sample, grown.inliers, grown.fit.ties, grown.distances)

    return be.loop_while(lambda state: state[1], again, (grown, rows))[0]


def _where(be: Backend, flags: Array, flagged: Growth, other: Growth) -> Growth:
    def chosen(*both: Array) -> Array:
        return be.xp.where(flags if both[0].ndim == 2 else flags[:, :, None], *both)

    return tree_map(chosen, flagged, other)


def _held_out_distances(
    be: Backend, sample: SearchSample, inside: Array, ties: Array | None
) -> tuple[Array, Ellipsoid]:
    """The squared distance of each row from the other rows `inside`, and the fit of them all."""
    xp = be.xp
    own = xp.astype(inside, sample.z.dtype)
    fit = fit_subset(be, sample.z, own * sample.distinct, ties)
    d = fit.distances(be, sample.z)
    m, eps = fit.count, precision(be, d).eps
    rest = xp.maximum(1 - own * d * (m / (m - 1) ** 2), xp.full_like(m, eps))
    d = d * (1 + own * (m * m * (m - 2) / (m - 1) ** 3 - 1)) / rest
    return d if sample.weights is None else xp.where(sample.present, d, math.inf), fit


def _ascending(be: Backend, sample: SearchSample, distances: Array) -> Array:
    """Those of the distinct rows."""
    if sample.weights is not None:
        distances = be.xp.where(sample.distinct > 0, distances, math.inf)
    return be.xp.sort(distances, stable=False)


def _radius(be: Backend, ascending: Array, count: Array) -> Array:
    """A distance that so many rows are within. It takes in their ties, whatever the rounding."""
    xp = be.xp
    place = xp.where(count > ascending.shape[1], 1.0, xp.where(count > 1, count, 1.0)) - 1
    place = xp.astype(place, be.arange(1).dtype)
    return xp.take_along_axis(ascending, place, axis=1) * (1 + precision(be, count).eps ** (2 / 3))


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
    found = found & (2 * beyond < total) & (outer > inner * xp.exp(_WEIGHTED_RATIO / beyond))
    middle = xp.min(xp.where(found, inner + outer, math.inf), axis=1, keepdims=True) / 2
    return xp.maximum((middle + base) ** 2, gap.inner)


def extreme_square(be: Backend, count: Array) -> Array:
    """About the square of the normal quantile that has a tail of ``LEVEL / count``."""
    twice_log = 2 * be.xp.log(count / LEVEL)
    return twice_log - be.xp.log(2 * math.pi * twice_log)


def _distance_at(be: Backend, normal: Array | float, count: Array, rank: Array) -> Array:
    """About the squared distance of a new row that matches this quantile of the normal law.

    Bartlett's approximation takes the F law to χ², and Wilson and Hilferty's that to the normal.
    Half a row less makes up for what the first lacks so far out, when rows are few.
    """
    xp, variance = be.xp, 2 / (9 * rank)
    chi2 = rank * (1 - variance + normal * xp.sqrt(variance)) ** 3
    return (count - 1 / count) * xp.expm1(chi2 / (count - rank / 2 - 1.5))
