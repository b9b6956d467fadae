"""The fast path of `incomplete_beta` for NumPy vectors of float64, by SciPy's functions.

Each gives the log of a tail, and flags for the results that need the fallback.
"""

import numpy as np

from ..._backend import Array

MANY = 2e4
"""With many more degrees of freedom, SciPy's χ² tails lose digits."""

_DEEP = np.log(1e-200)
"""SciPy's tails lose digits under this logarithm, some way before they underflow."""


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
    return result, (result < _DEEP) & (rest > 0)


def log_chi2(x: Array, df: Array, *, upper: bool) -> tuple[Array, Array]:
    from scipy import special

    x, a = np.maximum(x, 0) / 2, df / 2
    outer = np.full(x.shape, np.nan)
    low, high = (a > 0) & (x < a), (a > 0) & (x >= a)
    outer[low], outer[high] = special.gammainc(a[low], x[low]), special.gammaincc(a[high], x[high])
    result = np.where(low == upper, np.log1p(-outer), np.log(outer))
    inside = (x > 0) & (x < np.inf)
    return result, inside & ((result < _DEEP) | (df > MANY))


def chi2_by_sum(x: Array, df: int) -> Array:
    """The upper tail itself, for a small whole `df`. Its terms are those of a Poisson law.

    Over many values this takes a fraction of the time of SciPy's series.
    """
    from scipy import special

    half, start = np.clip(x, 0, 4000) / 2, df % 2 / 2
    total = np.full_like(half, df > 1)
    for k in range(df // 2 - 1, 0, -1):
        total *= half
        total *= 1 / (k + start)
        total += 1
    if df % 2:
        root = np.sqrt(half)
        total *= root
        total *= 2 / np.pi**0.5
        total += special.erfcx(root, out=root)
    half /= -2
    decay = np.exp(half, out=half)  # its square underflows before the tail does
    total *= decay
    total *= decay
    return np.minimum(total, 1, out=total)


def log_normal(z: Array) -> tuple[Array, Array]:
    from scipy import special

    return special.log_ndtr(-z), np.False_
