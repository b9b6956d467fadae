"""The null laws of the tests of normality, and the sizes at which each can be trusted.

A law is chosen by the count n and the rank p, never by the data. Arrays are NumPy vectors.
"""

import math

import numpy as np

from .._backend import HOST, Array
from .._core.tails import chi2_log_cdf, chi2_log_tail, normal_log_tail, normal_tail

_TOLERABLE = (0.025, 0.09)
"""The predicted levels at which a test at 5% may keep the law for large n, and so agree with R."""


def kurtosis_log_pvalue(surplus: Array, n: Array, p: Array) -> Array:
    """Two-sided, for Mardia's kurtosis less its least value, p²."""
    mean, deviation, skewness = _kurtosis_moments(n, p)
    limit_mean, limit_deviation = 2 * p, np.sqrt(8 * p * (p + 2) / n)
    level = sum(
        normal_tail(HOST, (1.96 * limit_deviation + side * (mean - limit_mean)) / deviation)
        for side in (1, -1)
    )
    # The kurtosis of one variable is so skew that it also fails at smaller levels.
    tolerable = (_TOLERABLE[0] < level) & (level < _TOLERABLE[1]) & ((p > 1) | (n >= 1000))
    # Under 5 rows no curve fits, and the law for large n never rejects.
    finite = ~tolerable & (n >= 5)
    tail = normal_log_tail(HOST, np.abs(surplus - limit_mean) / limit_deviation)
    tail[finite] = _nearer_tail(((surplus - mean) / deviation)[finite], skewness[finite])
    return tail + math.log(2)


def _kurtosis_moments(n: Array, p: Array) -> tuple[Array, Array, Array]:
    """The exact mean (less p²), standard deviation and skewness of the kurtosis.

    The first two are Mardia's. All follow from the joint moments of three diagonal entries of a
    uniformly random projection, which zonal polynomials give.
    """
    q = n - 1 - p
    variance = 8 * p * (p + 2) * q * (q + 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    top = p * q * (n * n - 20 * n - 45) + 4 * (n + 1) * (2 * n * n - n - 9)
    bottom = (n - 3) * (n - 1) * (n + 1) * (n + 2) * (n + 7) * (n + 9)
    deviation = np.sqrt(variance)
    return 2 * p * q / (n + 1), deviation, 8 * (n * n - 5 * n + 2) * top / bottom / deviation


def _nearer_tail(z: Array, skewness: Array) -> Array:
    """The log of the smaller tail at a standard score, under an inverse χ² of this skewness.

    It is the curve of `scipy.stats.kurtosistest`, without that test's normal approximation.
    """
    df = 6 + 16 * (1 + np.sqrt(1 + skewness**2 / 4)) / skewness**2
    chi2 = (df - 2) / np.maximum(1 + z / np.sqrt(df / 2 - 2), 0)
    # The curve may end above the least kurtosis. A steep normal tail keeps the logarithm finite.
    lower = np.maximum(chi2_log_tail(HOST, chi2, df), normal_log_tail(HOST, -3 * z))
    return np.minimum(lower, chi2_log_cdf(HOST, chi2, df))


def smoothing(n: Array, p: Array) -> Array:
    """Henze and Zirkler's β², on any library."""
    return ((2 * p + 1) * n / 4) ** (2 / (p + 4)) / 2


def log_normal_fails(n: Array, p: Array) -> Array:
    """Flags for the sizes at which the log-normal law must give way.

    They hold all at which simulation finds it to reject over 9% of normal samples at 5%.
    """
    return (n < 50) & (p >= 6 + n / 4)


def log_normal_log_pvalue(excess: Array, n: Array, p: Array) -> Array:
    """For the Henze-Zirkler statistic less 1, by their mean and variance for large n."""
    b = smoothing(n, p)
    a, w = 1 + 2 * b, (1 + b) * (1 + 3 * b)
    shortfall = a ** (-p / 2) * (1 + p * b / a + p * (p + 2) * b**2 / (2 * a**2))
    variance = (
        2 * (1 + 4 * b) ** (-p / 2)
        + 2 * a**-p * (1 + 2 * p * b**2 / a**2 + 3 * p * (p + 2) * b**4 / (4 * a**4))
        - 4 * w ** (-p / 2) * (1 + 3 * p * b**2 / (2 * w) + p * (p + 2) * b**4 / (2 * w**2))
    )
    spread = np.log1p(variance / (1 - shortfall) ** 2)
    centre = np.log1p(-shortfall) - spread / 2
    return normal_log_tail(HOST, (np.log1p(np.maximum(excess, -1)) - centre) / np.sqrt(spread))
