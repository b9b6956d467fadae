"""Tails by mpmath, at points that float32 holds exactly."""

import itertools
from functools import cache

import mpmath
import numpy as np
from scipy import stats

FREEDOM = (1, 4, 37, 1001, 1e7)
LEVELS = (1e-30, 1e-4, 0.3, 0.52)


def _sum_of_series(ratio):
    """``1 + ratio(0) + ratio(0) * ratio(1) + ...``, for positive ratios that end under 1."""
    one = 1 << 400  # fixed point, which is ten times faster than mpmath for 100,000 terms
    total, term, k = one, one, 0
    while term > total >> 180:
        top, bottom = ratio(k)
        term = term * top // bottom
        total, k = total + term, k + 1
    return mpmath.mpf(total) / one


def _both_logs(log_lower):
    return float(log_lower), float(mpmath.log1p(-mpmath.exp(log_lower)))


@mpmath.workdps(70)
def log_beta(top, bottom, df1, df2):
    """The logs of the lower and upper tails of Beta(df1 / 2, df2 / 2) at ``top / bottom``."""
    if 2 * top > bottom:
        return log_beta(bottom - top, bottom, df2, df1)[::-1]
    x, a, b = mpmath.mpf(top) / bottom, mpmath.mpf(df1) / 2, mpmath.mpf(df2) / 2
    series = _sum_of_series(lambda k: ((df1 + df2 + 2 * k) * top, (df1 + 2 + 2 * k) * bottom))
    front = a * mpmath.log(x) + b * mpmath.log1p(-x) - mpmath.log(a * mpmath.beta(a, b))
    return _both_logs(front + mpmath.log(series))  # DLMF 8.17.8


@mpmath.workdps(70)
def log_chi2(x, df):
    """The logs of the lower and upper tails."""
    (top, bottom), a, x = x.as_integer_ratio(), mpmath.mpf(df) / 2, mpmath.mpf(x) / 2
    series = _sum_of_series(lambda k: (top, (df + 2 + 2 * k) * bottom))
    return _both_logs(a * mpmath.log(x) - x - mpmath.loggamma(a + 1) + mpmath.log(series))


def _points(law, levels, end=1e30):
    points = np.r_[law.ppf(levels), law.isf(levels)]
    points = points[(points > 1e-30) & (points < end)].astype(np.float32)
    return [float(point) for point in points if point < end]


@cache
def cases(law, freedom=FREEDOM, levels=LEVELS):
    """Columns of arguments, and then the log of the tail."""
    rows, freedom = [], [int(df) for df in freedom]
    if law == "normal":
        points = [*_points(stats.norm(20), levels), 20, 20 + 2**-11, 20 - 2**-9]
        with mpmath.workdps(70):
            rows = [(x - 20, float(mpmath.log(mpmath.ncdf(20 - x)))) for x in points]
    elif law.startswith("chi2"):
        for df in freedom:
            rows += [
                (x, df, log_chi2(x, df)[law == "chi2"]) for x in _points(stats.chi2(df), levels)
            ]
    else:
        for df1, df2 in itertools.product(freedom, repeat=2):
            for x in _points(stats.beta(df1 / 2, df2 / 2), levels, end=1):
                if law == "beta":
                    rows.append((x, df1 / 2, df2 / 2, log_beta(*x.as_integer_ratio(), df1, df2)[1]))
                else:
                    f = float(np.float32(x * df2 / (df1 * (1 - x))))
                    top, bottom = f.as_integer_ratio()
                    found = log_beta(df1 * top, df1 * top + df2 * bottom, df1, df2)[1]
                    rows.append((f, df1, df2, found))
    return tuple(np.array(rows, float).T)
