"""The incomplete beta function, and so the Beta, F and χ² tails, on any array library.

A tail is a density term over a continued fraction. Both are written in terms of the distance of x
from the mean of the law, which is found without cancellation. That is what keeps float32 accurate
at millions of degrees of freedom. The density term is in the form of Loader (2000), and the
fraction in that of DiDonato and Morris (1992).

Every function is elementwise, for arrays of one shape and dtype. Each is differentiated in forward
mode, so a branch that `where` drops may hold anything.
"""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree

_GAMMA_LIMIT = 1e30
"""The second parameter at which a scaled Beta law is the gamma law, in any precision."""

_MOST_TERMS = 2**17
"""The fraction is slowest at the mean, where this many terms serve 1e12 degrees of freedom."""

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


class _Point(NamedTuple):
    """A value x of a Beta(a, b) variable."""

    a: Array
    b: Array
    gap: Array  # (a + b) * x - a
    of_a: Array  # x over its mean, a / (a + b)
    of_b: Array  # 1 - x over its mean


def log_beta(be: Backend, small: Array, a: Array, b: Array, mirrored: Array) -> Array:
    """``log P(B > x)``, where x is `small`, or ``1 - small`` if `mirrored`."""
    xp = be.xp
    a, b = xp.where(mirrored, b, a), xp.where(mirrored, a, b)
    total = a + b
    lost = xp.where(a > b, (a - total) + b, (b - total) + a)
    (high, low), (total_high, total_low) = _halves(be, small), _halves(be, total)
    gap = (high * total_high - a) + (high * total_low + low * total_high)
    gap = gap + (low * total_low + small * lost)
    point = _Point(a, b, gap, small * (total / a), (1 - small) * (total / b))
    return _log_tail(be, point, upper=~mirrored)


def log_f(be: Backend, f: Array, df1: Array, df2: Array) -> Array:
    """``log P(F > f)``."""
    xp, a, b = be.xp, df1 / 2, df2 / 2
    # F is written as top / bottom, with neither above 1.
    top, bottom = xp.where(f > 1, 1.0, f), xp.where(f > 1, 1 / f, 1.0)
    excess = xp.where(f > 2, 1 - bottom, (f - 1) * bottom)
    both = a * top + b * bottom
    scale = (a + b) / both
    point = _Point(a, b, a * excess * (b / both), top * scale, bottom * scale)
    ends = xp.where(f < 0, 0.0, point.of_a)
    return _log_tail(be, point._replace(of_a=ends), upper=xp.ones_like(f, dtype=xp.bool))


def log_chi2(be: Backend, x: Array, df: Array) -> Array:
    """``log P(χ² > x)``."""
    return _log_gamma(be, x, df, upper=be.xp.ones_like(x, dtype=be.xp.bool))


def log_chi2_below(be: Backend, x: Array, df: Array) -> Array:
    """``log P(χ² < x)``."""
    return _log_gamma(be, x, df, upper=be.xp.zeros_like(x, dtype=be.xp.bool))


def log_normal(be: Backend, z: Array) -> Array:
    """``log P(Z > z)``."""
    xp = be.xp
    beyond = log_chi2(be, z * z, xp.ones_like(z)) - math.log(2)
    # The square has no sign, and so would lose the derivative at 0.
    central = xp.log(0.5 - z * (1 - z * z / 6) / math.sqrt(2 * math.pi))
    return xp.where(xp.abs(z) < 1e-3, central, xp.where(z > 0, beyond, xp.log1p(-xp.exp(beyond))))


def _log_gamma(be: Backend, x: Array, df: Array, upper: Array) -> Array:
    xp = be.xp
    of_b = xp.astype(x != math.inf, x.dtype)
    point = _Point(df / 2, xp.full_like(x, _GAMMA_LIMIT), (x - df) / 2, x / df, of_b)
    return _log_tail(be, point, upper, gamma_limit=True)


def _halves(be: Backend, value: Array) -> tuple[Array, Array]:
    """Veltkamp's split into two numbers of half the bits, whose products are exact."""
    # A power of 2 and a sum give the same bits whether or not a compiler fuses them.
    wide = value * (2.0**27 if _is_double(be, value) else 2.0**12) + value
    high = wide - (wide - value)
    return high, value - high


def _is_double(be: Backend, array: Array) -> bool:
    return bool(be.xp.finfo(array.dtype).bits > 32)


def _log_tail(be: Backend, point: _Point, upper: Array, *, gamma_limit: bool = False) -> Array:
    """The log of the upper or lower tail. `gamma_limit` takes the limit for large b."""
    xp = be.xp
    a, b, gap, of_a, of_b = point
    total, valid = a + b, (a > 0) & (b > 0)
    inside = valid & (of_a > 0) & (of_b > 0)

    exponent = _deviance(be, a, gap, of_a) + _stirling_error(be, a)
    if not gamma_limit:
        others = _stirling_error(be, b) - _stirling_error(be, total)
        exponent = exponent + _deviance(be, b, -gap, of_b) + others

    # The fraction gives the tail that lies away from the mean, or roughly so for a skew law.
    below = gap < 0.75 * (b - a) / (total + 2)
    x = xp.where(below, a * of_a, b * of_b) / total
    near, far, distance = xp.where(below, a, b), xp.where(below, b, a), xp.where(below, -gap, gap)
    fraction = _fraction(be, near, far, x, distance, inside)
    outer = xp.log(xp.sqrt(a * (b / total) / (2 * math.pi)) / fraction) - exponent
    result = xp.where(below == upper, xp.log1p(-xp.exp(outer)), outer)

    whole = xp.where((of_a <= 0) == upper, 0.0, xp.full_like(a, -math.inf))
    return xp.where(inside, result, xp.where(valid & ((of_a <= 0) | (of_b <= 0)), whole, math.nan))


def _deviance(be: Backend, count: Array, gap: Array, ratio: Array) -> Array:
    """``count * (ratio - 1 - log(ratio))``, for ``ratio = 1 + gap / count``."""
    xp = be.xp
    w = gap / (2 * count + gap)
    terms = 14 if _is_double(be, w) else 6
    series = _polynomial([2 / (2 * k + 3) for k in range(terms)], w * w)
    close = w * (gap - count * w * w * series)
    return xp.where(xp.abs(w) < 1 / 3, close, gap - count * xp.log(ratio))


def _stirling_error(be: Backend, z: Array) -> Array:
    """``log Γ(z)`` less Stirling's approximation."""
    xp = be.xp
    steps, terms = (8, 6) if _is_double(be, z) else (3, 3)
    raised = xp.where(z < steps, z + steps, z)
    series = _polynomial(list(_STIRLING[:terms]), 1 / (raised * raised)) / raised
    rising = math.prod((z + k for k in range(1, steps)), start=xp.ones_like(z))
    back = (raised - 0.5) * xp.log(raised) - (z + 0.5) * xp.log(z) - xp.log(rising) - steps
    return xp.where(z < steps, series + back, series)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    total: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _fraction(be: Backend, a: Array, b: Array, x: Array, distance: Array, wanted: Array) -> Array:
    """``x**a * (1 - x)**b / B(a, b)`` over ``P(B < x)``, for ``distance = a - (a + b) * x``."""
    xp = be.xp
    tolerance = 1e-14 if _is_double(be, x) else 1e-7

    # Lentz's method. `change` bounds the last relative change. It does not fall to 0 where a whole
    # b ends the fraction, since the derivative in b goes on.
    def step(state: Tree) -> Tree:
        m, value, upper, lower, change = state
        per_last = 1 / (a + (2 * m - 1))
        common = (a + (m - 1)) * per_last * ((a + b + (m - 1)) * x * per_last) * m
        left = (b - m) * x
        bottom = (
            m + m * left * per_last + (a + m) / (a + (2 * m + 1)) * (distance + 1 + m * (2 - x))
        )
        lower = 1 / (bottom + common * left * lower)
        shrink = xp.abs(common * (xp.abs(left) + x) * lower / upper)
        upper = bottom + common * left / upper
        going = change > tolerance
        value = xp.where(going, value * (upper * lower), value)
        return m + 1, value, upper, lower, xp.where(going, change * shrink, change)

    def unfinished(state: Tree) -> Array:
        return (state[-1] > tolerance) & (state[0] < _MOST_TERMS)

    first = a / (a + 1) * (distance + 1)
    state = (be.full((), 1.0, x.dtype), first, first, xp.zeros_like(x), xp.astype(wanted, x.dtype))
    _, value, _, _, change = be.loop_while(unfinished, step, state)
    return xp.where(change > tolerance, math.nan, value)
