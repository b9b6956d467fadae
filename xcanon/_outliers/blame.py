"""The variables to blame for a row whose distance is infinite."""

import math

from .._backend import Array, Backend
from .._core.factorization import Factorization
from .._core.location import Location, centred
from .._core.spans import off_axes
from .._core.sums import reciprocal
from .._core.tolerances import ROUNDING, precision

_WILD_DEVIATIONS = 10
"""Of the variables that explain a broken relation alike, one alone so far out gets the blame."""


def overflowed_drops(
    be: Backend, drop: Array, overflow: Array, rows: Array, location: Location
) -> Array:
    """The drops, of which only one is inf in a row with `overflow`: that of its furthest entry.

    So far out, rounding swamps the drops of a singular fit, and any may be NaN.
    """
    xp, (rows, location) = be.xp, be.stop_gradient((rows, location))
    size = xp.log(xp.abs(centred(be, rows, location))) - xp.log(location.length)
    size = xp.where(location.length > 0, size, -math.inf)
    furthest = size == xp.max(size, axis=-1, keepdims=True)
    most = precision(be, drop).largest
    capped = xp.where(furthest, math.inf, xp.where(drop < most, drop, most))
    return xp.where(overflow[:, :, None], capped, drop)


def blamed_off_span(
    be: Backend, redundant: Array, rows: Array, fit: Factorization, leverage: Array, stored: Array
) -> Array:
    """Flags ``(b, m, p)``: the constants that moved, and the best single causes of other breaks."""
    xp = be.xp
    y, varies, eps = centred(be, rows, fit), fit.length > 0, precision(be, rows).eps
    rounding = xp.maximum(ROUNDING * eps * xp.abs(rows), stored) * fit.scale
    moved = ~varies & (xp.abs(y) > fit.span.noise + rounding)
    broken = fit.off_span(be, xp.where(moved, fit.shift, rows), leverage, stored)[:, :, None]
    wild = xp.abs(y) * xp.sqrt(fit.count) > _WILD_DEVIATIONS * fit.length
    y = y * reciprocal(be, fit.span.noise, varies)
    for _ in range(2):
        y = off_axes(y, fit.span.basis)
    explained = xp.abs(y) * reciprocal(be, xp.sqrt(redundant), redundant > 0)
    best = explained > 0.99 * xp.max(explained, axis=-1, keepdims=True)
    alone = xp.count_nonzero(best & wild, axis=-1, keepdims=True) == 1
    return moved | (broken & best & (wild | ~alone))
