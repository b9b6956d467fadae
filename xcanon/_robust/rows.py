"""What every stage of a robust fit asks about the rows."""

import math
from typing import NamedTuple

from .._backend import Array, Backend
from .._core.factor import factor
from .._core.tolerances import ROUNDING, Tolerance, precision
from .search import equals_previous


class Rows(NamedTuple):
    """A block of data sets."""

    x: Array  # (b, n, p)
    weights: Array  # (b, n)
    count: Array  # (b, 1), their sum
    huge: Array  # (b, n), flags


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


def huge(be: Backend, x: Array, present: Array) -> Array:
    """Flags for the rows with an entry so far out that a fit would lose half its digits to it."""
    xp, eps = be.xp, precision(be, x).eps

    def median(columns: Array, counted: Array) -> Array:
        ordered = xp.sort(xp.where(counted, columns, math.inf), axis=-1, stable=False)
        count = xp.count_nonzero(counted, axis=-1, keepdims=True)
        return xp.take_along_axis(ordered, xp.where(count > 0, (count - 1) // 2, 0), axis=-1)

    present = xp.broadcast_to(present[:, None, :], x.mT.shape)
    centre = median(x.mT, present)
    deviation = xp.abs(x.mT - centre)
    scale = median(deviation, present & (deviation > ROUNDING * eps * xp.abs(centre)))
    return xp.any(deviation * eps**0.5 > scale, axis=1)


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
