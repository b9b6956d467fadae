"""The fast path of `incomplete_beta` for NumPy vectors of float64, by SciPy's functions.

Each gives the log of a tail, and flags for the results that are not accurate enough.
"""

from collections.abc import Callable

import numpy as np

from ..._backend import Array

MANY = 2e4
"""With many more degrees of freedom, SciPy's χ² tails and the deep tails here lose digits."""

_DEEP = np.log(1e-200)
"""Smaller tails come from a continued fraction: SciPy's lose digits some way before underflow."""

_UNDERFLOW = -750
"""Under this logarithm a tail is 0, and only the logarithm's relative error matters."""

_TERMS = 200
"""Far more than a continued fraction needs that deep in a tail."""


def log_f(f: Array, df1: Array, df2: Array) -> tuple[Array, Array]:
    f, scale = np.maximum(f, 0), df2 / df1
    return log_beta(1 / (1 + scale / f), df1 / 2, df2 / 2, scale / (scale + f))


def log_beta(x: Array, a: Array, b: Array, rest: Array) -> tuple[Array, Array]:
    from scipy import special

    # The smaller tail is computed, as that of Beta(c, d) above u, where u + v = 1.
    low = x * b < rest * a
    u, v, c, d = np.clip(x, 0, 1), np.clip(rest, 0, 1), a, b
    if low.any():
        u, v, c, d = (np.where(low, *pair) for pair in ((v, u), (u, v), (b, a), (a, b)))
    outer = np.full(x.shape, np.nan)
    valid, rounded = (a > 0) & (b > 0), u * u < 1e-6 + 1e-8 * c  # v has lost the digits of u
    near, far = valid & rounded, valid & ~rounded
    outer[near] = special.betaincc(c[near], d[near], u[near])
    outer[far] = special.betainc(d[far], c[far], v[far])
    result = np.log(outer)
    result[low] = np.log1p(-outer[low])
    deep = (result < _DEEP) & (rest > 0)
    if deep.any():
        result[deep] = _deep_beta(x[deep], a[deep], b[deep], rest[deep])
    return result, deep & (result > _UNDERFLOW) & (a + b > MANY / 2)


def _deep_beta(x: Array, a: Array, b: Array, rest: Array) -> Array:
    from scipy import special

    def terms(j: int) -> tuple[Array, float]:  # DLMF 8.17.22
        m = j // 2
        top = -(b + m) * (a + b + m) if j % 2 else m * (a - m)
        return top * rest / ((b + j - 1) * (b + j)), 1.0

    log_x = np.where(x < 0.5, np.log(x), np.log1p(-rest))
    log_rest = np.where(x < 0.5, np.log1p(-x), np.log(rest))
    fraction = _continued_fraction(np.ones_like(x), terms)
    return a * log_x + b * log_rest - special.betaln(a, b) - np.log(b * fraction)


def log_chi2(x: Array, df: Array, *, upper: bool) -> tuple[Array, Array]:
    from scipy import special

    x, a = np.maximum(x, 0) / 2, df / 2
    outer = np.full(x.shape, np.nan)
    low, high = (a > 0) & (x < a), (a > 0) & (x >= a)
    outer[low], outer[high] = special.gammainc(a[low], x[low]), special.gammaincc(a[high], x[high])
    result = np.where(low == upper, np.log1p(-outer), np.log(outer))
    inside = (x > 0) & (x < np.inf)
    deep = inside & (result < _DEEP)
    if deep.any():
        result[deep] = _deep_gamma(x[deep], a[deep], upper=upper)
    return result, inside & (result > _UNDERFLOW) & (df > MANY)


def _deep_gamma(x: Array, a: Array, *, upper: bool) -> Array:
    from scipy import special

    if upper:  # Legendre's fraction
        fraction = _continued_fraction(x + 1 - a, lambda j: (j * (a - j), x + 2 * j + 1 - a))
    else:  # DLMF 8.9.1
        fraction = _continued_fraction(a, lambda j: (x * (-a - j // 2 if j % 2 else j // 2), a + j))
    return a * np.log(x) - x - special.gammaln(a) - np.log(fraction)


def log_normal(z: Array) -> tuple[Array, Array]:
    from scipy import special

    return special.log_ndtr(-z), np.False_


def _continued_fraction(start: Array, terms: Callable[[int], tuple[Array, Array]]) -> Array:
    """``start + a1 / (b1 + a2 / (b2 + ...))`` by Lentz's method, for ``terms(j) = (aj, bj)``."""
    value, upper, lower = start, start, np.zeros_like(start)
    for j in range(1, _TERMS):
        top, bottom = terms(j)
        upper, lower = bottom + top / upper, 1 / (bottom + top * lower)
        value = value * (upper * lower)
        if j % 2 and not np.any(np.abs(upper * lower - 1) > 1e-15):
            break
    return value
