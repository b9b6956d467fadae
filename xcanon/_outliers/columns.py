"""The gap rule for the entries of each column.

A far cluster, or a fault that breaks an exact relation, is an indicator after some affine map. Only
the columns as they stand tell the two apart. Rows found here also never reach a fit, in which they
would cost the others their digits.
"""

import math

from .._backend import Array, Backend
from .._core.sums import over_rows
from .._core.tolerances import ROUNDING, precision
from .sample import count_of, least_rows

_RATIO = 10
"""The entries beyond a gap are this many times as far from the median as all the others."""

_LEAST_INSIDE = 4
"""Entries off the median that must lie inside a gap. Fewer would often leave one by chance."""

_CODES = (999, 9999, 99999, 999999, 1e30)
"""The usual codes for a missing value, of either sign. They need no entries inside their gap."""


def without_far_rows(
    be: Backend, x: Array, weights: Array | None, origin: Array | None, present: Array
) -> tuple[Array, Array | None]:
    """Flags for the `present` rows with no entry beyond a gap in its column, and their weights."""
    xp, far = be.xp, _far_rows(be, x, None if weights is None else present, origin)
    if be.on_host(x) and be.any(far) is False:
        return present, weights
    weights = xp.astype(present, x.dtype) if weights is None else weights
    lighter = xp.sum(xp.where(far, weights, -weights), axis=1, keepdims=True) < 0
    # Codes in many columns may touch most rows, though each column has few.
    left = count_of(be, present & ~far, x)
    far = far & (lighter | ((left <= count_of(be, far, x)) & (left >= least_rows(x.shape[2]))))
    return present & ~far, xp.where(far, 0.0, weights)


def _far_rows(be: Backend, x: Array, present: Array | None, origin: Array | None) -> Array:
    """Flags ``(b, n)`` for the rows with an entry beyond a gap. `x` is measured from `origin`."""
    xp, (b, n, _) = be.xp, x.shape
    low, high = be.map_blocks(
        lambda x, origin: _limits(be, x, origin, present), (x, origin), axis=2, cost=b * n // 4
    )
    if be.on_host(x) and be.any(high < math.inf) is False:
        return be.full((b, n), False)
    far = over_rows(be, lambda x: xp.any((x < low) | (x > high), axis=-1), x)
    return far if present is None else far & present


def _limits(
    be: Backend, x: Array, origin: Array | None, present: Array | None
) -> tuple[Array, Array]:
    """The middle ``(b, 1, p)`` of each column's first gap, below and above the median, or inf."""
    xp, (b, n, _) = be.xp, x.shape
    if present is None:
        entries, count = x.mT, be.full((b, 1, 1), n)
    else:
        entries = xp.where(present[:, None, :], x.mT, math.inf)
        count = xp.count_nonzero(present, axis=1, keepdims=True)[:, :, None]
    entries = xp.sort(xp.reshape(xp.reshape(entries, (-1,)), entries.shape), stable=False)
    last = xp.where(count > 0, count - 1, 0)
    # The quartiles are rounded towards the median.
    places = (last * be.arange(5) + be.asarray([0, 4, 0, -1, 0], last.dtype)) // 4
    quantiles = xp.take_along_axis(entries, xp.where(last > 1, places, 0), axis=-1)
    least, lower, median, upper, greatest = (quantiles[:, :, at : at + 1] for at in range(5))

    # Half the entries are at least as far from the median as the nearer quartile.
    reach = xp.maximum(median - least, greatest - median)
    quartile = xp.minimum(median - lower, upper - median)
    possible = reach > _RATIO * quartile
    if be.on_host(x) and be.any(possible) is False:
        edge = xp.full_like(median, math.inf)
    else:
        ends = xp.concat([least, greatest], axis=-1)
        coded = _is_code(be, ends, median, None if origin is None else origin.mT)
        code = xp.min(xp.where(coded, xp.abs(ends - median), math.inf), axis=-1, keepdims=True)
        entries = xp.sort(xp.abs(entries - median), stable=False)
        rounding = ROUNDING * precision(be, x).eps * xp.abs(median)
        edge = _first_gap(be, entries, count, rounding, quartile, code)
    return (median - edge).mT, (median + edge).mT


def _is_code(be: Backend, values: Array, median: Array, origin: Array | None) -> Array:
    """Flags for the `values` that are one of the codes, and not of the size of the median."""
    xp = be.xp
    if origin is not None:
        values, median = values + origin, median + origin
    size, found = xp.abs(values), xp.zeros_like(values, dtype=xp.bool)
    for code in _CODES:
        found = found | (xp.abs(size - code) <= 1e-7 * code)  # it may have been stored in float32
    return found & (xp.abs(values - median) > xp.abs(median))


def _first_gap(
    be: Backend, deviations: Array, count: Array, rounding: Array, quartile: Array, code: Array
) -> Array:
    """The middle of the first gap in sorted `deviations` that has most of the column inside it.

    In a column that is mostly one value, the others have a size of their own. So half of those must
    lie inside too, counted with or without their repeats. An indicator therefore has no gap.
    """
    xp, n = be.xp, deviations.shape[-1]
    inner, outer = deviations[:, :, :-1], deviations[:, :, 1:]
    inside = xp.astype(be.arange(n)[1:], count.dtype)
    step = (outer > rounding) & (outer < math.inf)
    gap = step & (outer > _RATIO * inner) & (2 * inside > count)
    if be.on_host(deviations) and be.any(gap) is False:
        return xp.full_like(rounding, math.inf)
    tied = xp.count_nonzero(deviations <= rounding, axis=-1, keepdims=True)
    rises = xp.astype(step & (outer > inner), xp.int32)
    values = xp.cumulative_sum(rises, axis=-1, dtype=xp.int32)
    most = (2 * inside >= count + tied) | (2 * (values - rises) >= values[:, :, -1:])
    # A heavy tail's last entry can lie far from the others, and the search finds one row anyway.
    gap = gap & ((inside < count - 1) | (outer > _RATIO**2 * inner))
    # A column that is nearly half zeros has them beside the median, as far off as a quartile.
    tied = xp.maximum(tied, xp.count_nonzero(deviations == quartile, axis=-1, keepdims=True))
    gap = gap & ((most & (inside - tied >= _LEAST_INSIDE)) | (outer >= code))
    return xp.min(xp.where(gap, outer / 2, math.inf), axis=-1, keepdims=True)
