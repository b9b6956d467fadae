"""Tail probabilities, and logarithms that stay accurate where the tails underflow.

Each function takes a floating array and parameters that broadcast against it (numbers or arrays),
computes in float64 on the host, and returns the library, device and dtype of that array. The
results have no derivative. NaN, or a parameter that is not positive, gives NaN.
"""

from collections.abc import Callable

import numpy as np

from .._backend import Array, Backend
from .vectors import call_on_vectors

_DEEP = 1e-200
"""Smaller tails come from a continued fraction: SciPy's lose digits some way before underflow."""

_TERMS = 200
"""Far more than a continued fraction needs that deep in a tail."""


def beta_log_tail(be: Backend, x: Array, a: Array, b: Array, *, rest: Array | None = None) -> Array:
    """``log P(B > x)`` for ``B ~ Beta(a, b)``. Give `rest` if ``1 - x`` is known more exactly."""
    return _apply(be, _log_beta, x, a, b, rest)


def beta_tail(be: Backend, x: Array, a: Array, b: Array, *, rest: Array | None = None) -> Array:
    """``P(B > x)`` for ``B ~ Beta(a, b)``. Give `rest` if ``1 - x`` is known more exactly."""
    return _apply(be, lambda *values: np.exp(_log_beta(*values)), x, a, b, rest)


def f_log_tail(be: Backend, f: Array, df1: Array, df2: Array) -> Array:
    """``log P(F > f)`` for ``F ~ F(df1, df2)``."""
    return _apply(be, _log_f, f, df1, df2)


def chi2_log_tail(be: Backend, x: Array, df: Array) -> Array:
    """``log P(χ² > x)`` on `df` degrees of freedom."""
    return _apply(be, _log_chi2, x, df)


def chi2_log_cdf(be: Backend, x: Array, df: Array) -> Array:
    """``log P(χ² < x)`` on `df` degrees of freedom."""
    return _apply(be, _log_chi2_below, x, df)


def normal_log_tail(be: Backend, z: Array) -> Array:
    """``log P(Z > z)`` for a standard normal Z."""
    return be.special("log_ndtr", -z)


def normal_tail(be: Backend, z: Array) -> Array:
    """``P(Z > z)`` for a standard normal Z."""
    return be.special("ndtr", -z)


def _apply(be: Backend, function: Callable[..., Array], x: Array, *others: Array | None) -> Array:
    given = [be.asarray(value, x.dtype) for value in others if value is not None]
    return call_on_vectors(be, function, x, *given)


# From here on, every array is a NumPy vector of float64.


def _log_f(f: Array, df1: Array, df2: Array) -> Array:
    f, scale = np.maximum(f, 0), df2 / df1
    return _log_beta(1 / (1 + scale / f), df1 / 2, df2 / 2, scale / (scale + f))


def _log_beta(x: Array, a: Array, b: Array, rest: Array | None = None) -> Array:
    from scipy import special

    x, rest = np.clip(x, 0, 1), np.clip(1 - x if rest is None else rest, 0, 1)
    result = np.full(x.shape, np.nan)
    valid = (a > 0) & (b > 0)
    # The smaller tail is computed, and from `x` itself where `rest` has rounded its digits away.
    low = valid & (x * b < rest * a)
    high = valid & ~low
    near = high & (x < 1e-3)
    far = high & ~near
    result[low] = np.log1p(-special.betainc(a[low], b[low], x[low]))
    result[near] = np.log(special.betaincc(a[near], b[near], x[near]))
    result[far] = np.log(special.betainc(b[far], a[far], rest[far]))

    deep = (result < np.log(_DEEP)) & (rest > 0)
    x, a, b, rest = x[deep], a[deep], b[deep], rest[deep]

    def terms(j: int) -> tuple[Array, float]:  # DLMF 8.17.22
        m = j // 2
        top = -(b + m) * (a + b + m) if j % 2 else m * (a - m)
        return top * rest / ((b + j - 1) * (b + j)), 1.0

    log_x = np.where(x < 0.5, np.log(x), np.log1p(-rest))
    log_rest = np.where(x < 0.5, np.log1p(-x), np.log(rest))
    fraction = _continued_fraction(np.ones_like(x), terms)
    result[deep] = a * log_x + b * log_rest - special.betaln(a, b) - np.log(b * fraction)
    return result


def _log_chi2(x: Array, df: Array) -> Array:
    from scipy import special

    x, a = np.maximum(x, 0) / 2, df / 2
    result = np.full(x.shape, np.nan)
    low, high = (a > 0) & (x < a), (a > 0) & (x >= a)
    result[low] = np.log1p(-special.gammainc(a[low], x[low]))
    result[high] = np.log(special.gammaincc(a[high], x[high]))

    deep = (result < np.log(_DEEP)) & np.isfinite(x)
    x, a = x[deep], a[deep]
    # Legendre's fraction for the incomplete gamma function.
    fraction = _continued_fraction(x + 1 - a, lambda j: (j * (a - j), x + 2 * j + 1 - a))
    result[deep] = a * np.log(x) - x - special.gammaln(a) - np.log(fraction)
    return result


def _log_chi2_below(x: Array, df: Array) -> Array:
    from scipy import special

    x, a = np.maximum(x, 0) / 2, np.where(df > 0, df / 2, np.nan)
    result = np.log(special.gammainc(a, x))

    deep = (result < np.log(_DEEP)) & (x > 0)
    x, a = x[deep], a[deep]
    # DLMF 8.9.1
    fraction = _continued_fraction(a, lambda j: (x * (-a - j // 2 if j % 2 else j // 2), a + j))
    result[deep] = a * np.log(x) - x - special.gammaln(a) - np.log(fraction)
    return result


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
