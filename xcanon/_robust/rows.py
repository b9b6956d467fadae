"""What every stage of a robust fit asks about the rows."""

import math
from typing import NamedTuple

from .._backend import Array, Backend
from .._core.factor import factor
from .._core.tolerances import ROUNDING, Tolerance, precision
from .search import equals_previous

_SENTINEL_DEVIATIONS = 50
"""A sentinel is so many times as far from the median as half the column's distinct values are."""


class Rows(NamedTuple):
    """A block of data sets."""

    x: Array  # (b, n, p)
    weights: Array  # (b, n)
    count: Array  # (b, 1), their sum
    huge: Array  # (b, n), flags for the rows with an entry that would wreck a fit
    sentinel: Array  # (b, n), flags for those and the rows that hold a sentinel, if most do not


class View(NamedTuple):
    """All the rows, as the plain fit of some of them sees them."""

    z: Array  # (b, n, k), orthonormal over the fitted rows, or 0 beyond the rank
    leverage: Array  # (b, n)
    off_span: Array  # (b, n)
    live: Array  # (b, k): the axes that are not 0
    count: Array  # (b, 1)
    rank: Array  # (b, 1), as floats


def view_from(be: Backend, x: Array, weights: Array, tolerance: Tolerance) -> View:
    """Fit the rows under `weights` ``(b, n)``. The others have no say, even in the rounding."""
    xp, weights = be.xp, weights[:, :, None]
    fitted = factor(
        be, xp.where(weights > 0, x, 0.0), weights, tolerance=tolerance, by_variable=True
    )
    z = fitted.coordinates(be, x)
    leverage = be.squares(z)
    leverage = xp.where(xp.isnan(leverage), math.inf, leverage)
    off_span = fitted.off_span(be, x, leverage)
    live, rank = xp.any(fitted.transform != 0, axis=1), xp.astype(fitted.rank, x.dtype)
    return View(z, leverage, off_span, live, fitted.count[:, :, 0], rank[:, None])


def total(be: Backend, weights: Array) -> Array:
    return be.xp.sum(weights, axis=1, keepdims=True)


def far_out(be: Backend, x: Array, present: Array) -> tuple[Array, Array]:
    """Flags for the `huge` rows and for the `sentinel` rows, from each column alone.

    An entry is huge if a fit would lose half its digits to it. A sentinel, such as -999, is a value
    that repeats far from its column's other values. Anything further out counts with it.
    """
    xp, eps = be.xp, precision(be, x).eps

    def ascending(columns: Array, counted: Array) -> Array:
        return xp.sort(xp.where(counted, columns, math.inf), axis=-1, stable=False)

    def median(ordered: Array) -> Array:
        count = xp.count_nonzero(ordered < math.inf, axis=-1, keepdims=True)
        return xp.take_along_axis(ordered, xp.where(count > 0, (count - 1) // 2, 0), axis=-1)

    centre = median(ascending(x.mT, present[:, None, :]))
    deviation = xp.abs(x.mT - centre)
    apart = present[:, None, :] & (deviation > ROUNDING * eps * xp.abs(centre))
    ordered = ascending(deviation, apart)
    huge = xp.any(deviation * eps**0.5 > median(ordered), axis=1)

    again = ordered == xp.concat([xp.zeros_like(centre), ordered[:, :, :-1]], axis=-1)
    far = again & (ordered > _SENTINEL_DEVIATIONS * median(ascending(ordered, ~again)))
    least = xp.min(xp.where(far, ordered, math.inf), axis=-1, keepdims=True)
    sentinel = present & (huge | xp.any(deviation >= least, axis=1))
    few = 2 * xp.count_nonzero(sentinel, axis=1) < xp.count_nonzero(present, axis=1)
    return huge, sentinel & few[:, None]


def repeats(be: Backend, x: Array, leverage: Array, among: Array) -> Array:
    """Flags for the rows that repeat, if most do not, and the number ``(b, 1)`` of distinct rows.

    Among measurements that all differ, a row that repeats is likely to be a sentinel.
    """
    xp = be.xp
    order = xp.argsort(xp.where(among, leverage, -1.0), axis=1, stable=False)
    rows = xp.where(among[:, :, None], x, math.nan)
    again = equals_previous(be, be.take_rows(rows, order))
    distinct = xp.count_nonzero(among, axis=1) - xp.count_nonzero(again, axis=1)
    repeated = again | xp.roll(again, -1, axis=1)
    repeated = xp.take_along_axis(repeated, xp.argsort(order, axis=1, stable=False), axis=1)
    rare = 2 * xp.count_nonzero(repeated, axis=1) < xp.count_nonzero(among, axis=1)
    return repeated & rare[:, None], xp.astype(distinct, x.dtype)[:, None]
