"""Tail probabilities against 40-digit quadrature, on both sides of underflow."""

import mpmath
import numpy as np
import pytest

from xcanon._backend import HOST, backend_of
from xcanon._core import tails

from .obenchain import every_library


def log_beta_tail(x, a, b):
    with mpmath.workdps(40):
        x, a, b = map(mpmath.mpf, (x, a, b))
        width = 1 / abs((a - 1) / x - (b - 1) / (1 - x))
        points = [x + k * width for k in (0, 1, 4, 16, 64, 256) if x + k * width < 1]

        def log_density(u):
            return (a - 1) * mpmath.log(u) + (b - 1) * mpmath.log1p(-u)

        area = mpmath.quad(lambda u: mpmath.exp(log_density(u) - log_density(x)), [*points, 1])
        return float(mpmath.log(area / mpmath.beta(a, b)) + log_density(x))


@pytest.mark.parametrize(
    ("x", "a", "b"),
    [(0.01, 2, 7), (0.009, 2, 5e4), (0.02, 0.5, 5e4), (0.9, 500, 5000), (1e-6, 2.5, 5e8)],
)
def test_beta_and_f(x, a, b):
    expected = pytest.approx(log_beta_tail(x, a, b), rel=1e-11)
    assert tails.beta_log_tail(HOST, np.array(x), a, b) == expected
    assert tails.f_log_tail(HOST, np.array(b * x / (a * (1 - x))), 2 * a, 2 * b) == expected


@pytest.mark.parametrize(("x", "df"), [(5, 7), (2000, 3), (2e5, 1e5), (1e300, 1)])
def test_chi_squared_and_normal(x, df):
    expected = float(mpmath.log(mpmath.gammainc(df / 2, x / 2, mpmath.inf, regularized=True)))
    assert tails.chi2_log_tail(HOST, np.array(float(x)), df) == pytest.approx(expected, rel=1e-11)
    expected = float(mpmath.log(mpmath.ncdf(-mpmath.sqrt(df))))
    assert tails.normal_log_tail(HOST, np.sqrt(df)) == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(("x", "df"), [(5, 7), (1e-200, 7), (100, 1500), (8e4, 1e5)])
def test_chi_squared_from_below(x, df):
    expected = float(mpmath.log(mpmath.gammainc(df / 2, 0, x / 2, regularized=True)))
    assert tails.chi2_log_cdf(HOST, np.array(float(x)), df) == pytest.approx(expected, rel=1e-11)


def all_tails(x, df):
    be = backend_of(x)
    logs = tails.chi2_log_tail(be, x, df), tails.f_log_tail(be, x, df, 2)
    return *map(be.xp.exp, logs), tails.beta_tail(be, x, 1, df)


@every_library
def test_the_ends_and_bad_parameters(xp):
    found = xp(all_tails, np.array([-1, 0, 0.5, np.inf, np.nan]), np.array([[2], [0]]))
    for tail, inside in zip(found, [np.exp(-0.25), 2 / 3, 0.25], strict=True):
        np.testing.assert_allclose(tail, [[1, 1, inside, 0, np.nan], [np.nan] * 5], rtol=xp.floor)
