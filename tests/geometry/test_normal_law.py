"""A whitener as a normal law, against SciPy and mpmath; and its methods on a single row."""

import dask.array as da
import mpmath
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import xcanon as xc
from tests.geometry.test_divergence import exact_moments
from tests.support.compare import assert_close
from tests.support.geometry import normal

pytestmark = pytest.mark.only("numpy", "strict", "torch", "cupy", "jit-float32")

X, NEW = normal(3, 20, 4) @ (np.eye(4) + 1), normal(3, 5, 4, seed=1)
METHODS = [
    *("canonical_form", "from_canonical", "whiten", "unwhiten"),
    *("squared_mahalanobis", "log_prob", "centered_leverage", "off_span"),
]


def scores(x, new, **options):
    fitted = xc.fit(x, **options)
    return fitted.squared_mahalanobis(new), fitted.log_prob(new)


def by_scipy(x, new, added=0.0):
    mean, covariance = x.mean(0), np.cov(x.T) + added * np.eye(x.shape[1])
    law = multivariate_normal(mean, covariance, allow_singular=True)
    return 2 * (law.logpdf(mean) - law.logpdf(new)), law.logpdf(new)


@pytest.mark.jit_sample("float32")
def test_against_scipy(xp):
    expected = [by_scipy(*pair) for pair in zip(xp.stored(X), xp.stored(NEW), strict=True)]
    assert_close(np.stack(xp(scores, X, NEW), 1), expected, rtol=20 * xp.floor)


def test_a_singular_fit_has_its_density_within_the_span(xp):
    embedding = np.array(
        [
            [[1, 2, 0, 0], [0, 0, 0, 3.0]],
            [[1, 0, 1, 4], [0, 1, 1, -2]],
            [[0, 1, 0, 0], [0, 1, 5, 0]],
        ]
    )
    x, inside = X[..., :2] @ embedding + 1, NEW[..., :2] @ embedding + 1
    expected = [by_scipy(*pair) for pair in zip(x, inside, strict=True)]
    assert_close(np.stack(xp(scores, x, inside), 1), expected, rtol=20 * xp.floor)

    squares, log_prob = xp(scores, x, NEW)
    assert np.isneginf(log_prob).all()
    z = xp(lambda x, new: xc.fit(x).whiten(new), x, NEW)
    assert_close(squares, (z * z).sum(-1), rtol=20 * xp.floor)


def test_ill_conditioned_variables_in_any_units(xp):
    """Three are nearly equal, one is a sum, and SciPy would take the smallest for a constant."""
    mixing = np.eye(3) * xp.eps**0.5 + np.eye(3, 1) @ np.ones((1, 3))
    z = xp.stored(normal(3, 25, 3, seed=2) @ mixing * [2.0**-30, 1, 2.0**30])
    embedding = np.c_[np.eye(3), [0, 4, 0]]
    rows = z @ embedding

    def exact(z):
        with mpmath.workdps(80):
            mean, covariance = exact_moments(z[:20])
            constant = mpmath.log(17 * mpmath.det(2 * mpmath.pi * covariance))
            gaps = [mpmath.matrix([row.tolist()]) - mean for row in z[20:]]
            squares = [(gap * covariance**-1 * gap.T)[0] for gap in gaps]
            return [[float(s) for s in squares], [float(-(s + constant) / 2) for s in squares]]

    found = np.stack(xp(scores, rows[:, :20], rows[:, 20:]), 1)
    assert_close(found, [exact(one) for one in z], rtol=20 * xp.eps**0.5, atol=20 * xp.eps**0.5)


@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_wide_data(xp):
    x = normal(6, 130)
    x = xp.stored(x / x.std(0, ddof=1))
    assert_close(xp(scores, x, x), by_scipy(x, x), rtol=20 * xp.floor)
    new = normal(2, 130, seed=1)
    assert_close(xp(scores, x, new, ridge=0.5), by_scipy(x, new, 0.5), rtol=20 * xp.floor)


@pytest.mark.only("numpy", "strict", "torch", "cupy")
@pytest.mark.parametrize("count", [np.inf, 7.0])
def test_known_moments_whatever_their_count(xp, count):
    x = X[0, :, :3] @ np.c_[np.eye(3), [1, -2, 0]]
    known = xc.Whitener.from_moments(xp.array(x.mean(0)), xp.array(np.cov(x.T)), count=count)
    found = xp(known.squared_mahalanobis, x), xp(known.log_prob, x)
    assert_close(found, by_scipy(x, x), rtol=20 * xp.floor)


@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_bad_rows_and_failed_fits_give_nan(xp):
    x, new = X.copy(), NEW.copy()
    x[0, 0, 0] = new[1, 2, 3] = np.nan
    fitted = xc.fit(xp.array(x), nan_policy="propagate")
    for method in (fitted.squared_mahalanobis, fitted.log_prob):
        unknown = np.isnan(xp(method, new, nan_policy="propagate"))
        assert unknown[0].all() and unknown[1, 2] and unknown.sum() == 6
        with pytest.raises(ValueError, match="`new` holds NaN"):
            xp(method, new)


def each_method(x, new):
    fitted = xc.fit(x)
    return tuple(getattr(fitted, method)(new) for method in METHODS)


@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_one_row_has_no_axis_for_rows(xp):
    rows = xp(each_method, X, NEW[0])
    for found, expected in zip(xp(each_method, X, NEW[0, 0]), rows, strict=True):
        assert_close(found * 1.0, expected[:, 0] * 1.0, of_largest=20 * xp.floor)


def test_one_row_of_one_fit_and_of_dask():
    for found, lazily, against_lazy, expected in zip(
        each_method(X[0], NEW[0, 0].tolist()),
        each_method(X[0], da.from_array(NEW[0, 0])),
        each_method(da.from_array(X[0], chunks=(10, 4)), NEW[0, 0]),
        each_method(X[0], NEW[0]),
        strict=True,
    ):
        for result in (found, lazily.compute(), against_lazy.compute()):
            assert_close(result * 1.0, expected[0] * 1.0, atol=1e-10)


def test_a_vector_of_another_length_is_refused():
    with pytest.raises(ValueError, match=r"`new` must have 4 columns.*got shape \(20,\)"):
        xc.fit(X[0]).log_prob(X[0, :, 0])
