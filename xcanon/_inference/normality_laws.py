"""The null laws of the tests of normality, and the sizes at which each can be trusted.

A law is chosen by the count n and the rank p, never by the data. Arrays have one shape and dtype.
"""

import math

from .._backend import Array, Backend, replayed
from .._core.special.tails import chi2_log_cdf, chi2_log_tail, normal_log_tail
from .._core.tolerances import precision

_TOLERABLE = (0.025, 0.09)
"""The predicted levels at which a test at 5% may keep the law for large n, and so agree with R."""


def kurtosis_log_pvalue(be: Backend, surplus: Array, n: Array, p: Array) -> Array:
    """Two-sided, for Mardia's kurtosis less its least value, p²."""
    xp = be.xp
    # Under 5 rows no curve fits, and the law for large n never rejects.
    fits = n >= 5
    mean, deviation, skewness = _kurtosis_moments(be, xp.where(fits, n, p + 4), p)
    limit_mean, limit_deviation = 2 * p, xp.sqrt(8 * p * (p + 2) / n)
    z, bias = (surplus - mean) / deviation, mean - limit_mean
    deviates = [(1.96 * limit_deviation + side * bias) / deviation for side in (1, -1)]
    deviates += [xp.abs(surplus - limit_mean) / limit_deviation, -3 * z]
    above, below, tail, steep = xp.unstack(normal_log_tail(be, xp.stack(deviates)))
    level = xp.exp(above) + xp.exp(below)
    # The kurtosis of one variable is so skew that it also fails at smaller levels.
    tolerable = (_TOLERABLE[0] < level) & (level < _TOLERABLE[1]) & ((p > 1) | (n >= 1000))
    finite = fits & ~tolerable
    # On a device, a flag that is set on ordinary data would keep these steps from being fused.
    if not be.on_host(n) or be.any(finite) is not False:
        lower, upper = _inverse_chi2_tails(be, z, xp.where(finite, skewness, 1.0))
        # The curve may end above the least kurtosis. A steep normal tail keeps the log finite.
        tail = xp.where(finite, xp.minimum(xp.maximum(lower, steep), upper), tail)
    return tail + math.log(2)


def _kurtosis_moments(be: Backend, n: Array, p: Array) -> tuple[Array, Array, Array]:
    """The exact mean (less p²), standard deviation and skewness of the kurtosis.

    The first two are Mardia's. All follow from the joint moments of three diagonal entries of a
    uniformly random projection, which zonal polynomials give. Ratios keep float32 in range.
    """
    q = n - 1 - p
    variance = 8 * p * (p + 2) * (q / (n + 1)) * ((q + 2) / (n + 1)) * ((n - 3) / (n + 3)) / (n + 5)
    top = p * q / (n + 1) * (n * n - 20 * n - 45) + 4 * (2 * n * n - n - 9)
    third = top / ((n + 2) * (n + 7)) * ((n * n - 5 * n + 2) / ((n - 3) * (n - 1))) / (n + 9)
    deviation = be.xp.sqrt(variance)
    return 2 * p * q / (n + 1), deviation, 8 * third / deviation


def _inverse_chi2_tails(be: Backend, z: Array, skewness: Array) -> tuple[Array, Array]:
    """The logs of the lower and upper tails at a standard score, for this skewness.

    It is the curve of `scipy.stats.kurtosistest`, without that test's normal approximation.
    """
    xp = be.xp
    df = 6 + 16 * (1 + xp.sqrt(1 + skewness**2 / 4)) / skewness**2
    inverse = 1 + z / xp.sqrt(df / 2 - 2)
    chi2 = xp.where(inverse <= 0, math.inf, (df - 2) / xp.where(inverse <= 0, 1.0, inverse))
    return chi2_log_tail(be, chi2, df), chi2_log_cdf(be, chi2, df)


def smoothing(n: Array, p: Array) -> Array:
    """Henze and Zirkler's β²."""
    return ((2 * p + 1) * n / 4) ** (2 / (p + 4)) / 2


def log_normal_fails(n: Array, p: Array) -> Array:
    """Flags for the sizes at which the log-normal law must give way.

    They hold all at which simulation finds it to reject over 9% of normal samples at 5%.
    """
    return (n < 50) & (p >= 6 + n / 4)


@replayed
def has_no_power(be: Backend, n: Array, p: Array) -> Array:
    """Flags for the sizes at which the Henze-Zirkler statistic barely depends on the law.

    The rows then lie so far apart that their kernels do not meet. The first bound follows the
    rank at which, by simulation from 40 to 4,000 rows, a test at 5% rejects only about 5% of
    exponential samples. Beyond the second, the statistic's variance underflows.
    """
    eps, tiny, _ = precision(be, n)
    return (p >= 5 + be.xp.log(n) ** 3 / 2) | (_log_scale(be, n, p) < math.log(tiny / eps))


def _log_scale(be: Backend, n: Array, p: Array) -> Array:
    """The log of the leading factor in the standard deviation of the Henze-Zirkler statistic."""
    return -p / 4 * be.xp.log1p(4 * smoothing(n, p))


def log_normal_log_pvalue(be: Backend, excess: Array, n: Array, p: Array) -> Array:
    """For the Henze-Zirkler statistic less 1, by their mean and variance for large n."""
    xp, b, log_scale = be.xp, smoothing(n, p), _log_scale(be, n, p)
    a, w = 1 + 2 * b, (1 + b) * (1 + 3 * b)
    shortfall = a ** (-p / 2) * (1 + p * b / a + p * (p + 2) * b**2 / (2 * a**2))
    # The variance is taken over the squared scale, which would underflow first.
    by_a, by_w = (xp.exp(-p / 2 * xp.log(base) - 2 * log_scale) for base in (a * a, w))
    variance = (
        2
        + 2 * by_a * (1 + 2 * p * b**2 / a**2 + 3 * p * (p + 2) * b**4 / (4 * a**4))
        - 4 * by_w * (1 + 3 * p * b**2 / (2 * w) + p * (p + 2) * b**4 / (2 * w**2))
    ) / (1 - shortfall) ** 2
    relative = variance * xp.exp(2 * log_scale)
    log_variance, small = xp.log1p(relative), relative < precision(be, n).eps
    variance = variance * xp.where(small, 1.0, log_variance / xp.where(small, 1.0, relative))
    centre = xp.log1p(-shortfall) - log_variance / 2
    gap = xp.log1p(xp.where(excess < -1, -1.0, excess)) - centre
    return normal_log_tail(be, gap * xp.exp(-log_scale) / xp.sqrt(variance))
