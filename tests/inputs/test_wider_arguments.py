"""A float64 covariance beside float32 rows keeps its rank and its digits, on every library."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import xcanon as xc
from xcanon._backend import backend_of
from xcanon._core.parts import exact_difference, product, split

pytestmark = pytest.mark.only("float32")

ROWS = np.float32([[0, 0], [0.002, -0.002]])
APART = float(ROWS[1, 0])


def correlated(gap):
    """A covariance, and the squared distance in it between the two `ROWS`."""
    return np.array([[1, 1 - gap], [1 - gap, 1]]), 2 * APART**2 / gap


def whitened_distances(a, b, covariance):
    inverse = np.linalg.inv(np.linalg.cholesky(covariance)).T
    a, b = a.astype(float), b.astype(float)
    return cdist((a - a[0]) @ inverse, (b - a[0]) @ inverse)


def test_the_product_of_parts_survives_cancellation_and_units(xp):
    rng = np.random.default_rng(0)
    units = 10.0 ** np.array([-9, 0, 3, 12, 1])
    x = np.float32((rng.normal(size=(7, 2)) @ rng.normal(size=(2, 5)) + 3) * units)
    gaps = x.astype(float) - x[:1]
    matrix = (np.linalg.svd(gaps / units)[2] / units).T  # three columns cancel to 1e-7
    exactly = np.vectorize(Fraction, otypes=[object])

    def multiply(x):
        be = backend_of(x)
        with be.context():
            right = split(be, (matrix,), x.dtype)
            return product(be, exact_difference(be, x, x[:1, :]), right)

    expected = (exactly(gaps) @ exactly(matrix)).astype(float)
    assert_allclose(xp(multiply, x), expected, rtol=2 * xp.eps, atol=1e-12)


@pytest.mark.parametrize("gap", [1e-6, 1e-10])
def test_distances_keep_a_direction_that_only_the_covariance_can_hold(xp, gap):
    covariance, squared = correlated(gap)
    found = xp(lambda x: xc.pairwise_mahalanobis(x, covariance=covariance.tolist()), ROWS)
    assert_allclose(found, squared**0.5 * (1 - np.eye(2)), rtol=1e-5)


@pytest.mark.parametrize(("noise", "offset"), [(1e-3, 0), (0, 100)])
def test_the_covariance_of_the_rows_themselves_gives_their_distances(xp, noise, offset):
    a, b, c = np.random.default_rng(1).normal(size=(3, 20))
    x = np.float32(np.c_[a, b, a + b + noise * c] + offset)  # with no noise, only rounding is left
    covariance = np.cov(x.T)
    found = xp(lambda x: xc.pairwise_mahalanobis(x, x[:5, :], covariance=covariance), x)
    # Float64 knows the least variance to 1e-16, and in the second case it is 1e-11.
    assert_allclose(found, whitened_distances(x, x[:5], covariance), rtol=1e-5 if noise else 1e-4)


def test_rounding_in_narrow_rows_does_not_take_them_off_a_wider_span(xp):
    rng = np.random.default_rng(2)
    scores, loadings = np.float32(rng.normal(size=(20, 2))), np.float32(rng.normal(size=(2, 3)))
    x, covariance = scores @ loadings, loadings.T.astype(float) @ loadings
    x[-1, 0] += 0.01
    found = xp(lambda x: xc.pairwise_mahalanobis(x, covariance=covariance), x)
    assert_allclose(found[:-1, :-1], cdist(scores, scores)[:-1, :-1], atol=1e-5)
    assert np.isposinf(found[-1, :-1]).all()


def test_a_ridge_is_added_at_the_precision_of_the_covariance(xp):
    found = xp(lambda x: xc.pairwise_mahalanobis(x, covariance=np.ones((2, 2)), ridge=1e-9), ROWS)
    assert_allclose(found[0, 1] ** 2, 2 * APART**2 / 1e-9, rtol=1e-5)


def test_a_variance_out_of_range_is_refused(xp):
    with pytest.raises(ValueError, match="variance beyond the range of float32"):
        xp(lambda x: xc.pairwise_mahalanobis(x, covariance=np.diag([1, 1e-90])), ROWS)


def test_a_narrower_covariance_still_answers_for_its_rounding(xp):
    covariance = np.float32([[1, 1 - 2e-7], [1 - 2e-7, 1]])
    found = xp(lambda x: xc.pairwise_mahalanobis(x, covariance=covariance), ROWS * 500)
    assert_array_equal(found, [[0, np.inf], [np.inf, 0]])


def manifolds(x, **noise):
    return xc.ManifoldClassifier(np.zeros((2, 2, 0), np.float32), offsets=x, **noise)


CLASSIFIERS = {  # each with the variance of a row's difference from a class, over the covariance
    "manifolds": (lambda x, c: manifolds(x, covariance=c), 1),
    "class_covariances": (lambda x, c: manifolds(x, class_covariances=np.stack([c, c])), 1),
    "means": (lambda x, c: xc.PopulationClassifier(x, covariance=c), 1),
    "mean_covariances": (
        lambda x, c: xc.PopulationClassifier(x, covariance=c, mean_covariances=[3 * c, 3 * c]),
        4,
    ),
    "samples": (lambda x, c: xc.PopulationClassifier.from_samples(x, [0, 1], covariance=c), 2),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_take_a_covariance_that_float32_would_make_singular(xp, name):
    (build, variance), (covariance, squared) = CLASSIFIERS[name], correlated(2e-8)
    found = xp(lambda x: build(x, covariance).squared_distances(x), ROWS)
    assert_allclose(found, squared / variance * (1 - np.eye(2)), rtol=1e-3, atol=1e-3)


def test_an_error_covariance_keeps_its_digits(xp):
    covariance, squared = correlated(2e-8)

    def measure(x):
        classifier = xc.PopulationClassifier(x, covariance=covariance)
        return classifier.squared_distances(x, error_covariance=7 * covariance)

    assert_allclose(xp(measure, ROWS), squared / 8 * (1 - np.eye(2)), rtol=1e-3, atol=1e-3)


def test_both_derivatives_pass_through_the_wider_route():
    jax = pytest.importorskip("jax")
    covariance, _ = correlated(1e-6)
    solved = np.linalg.solve(covariance, ROWS[1].astype(float))

    def squared(x, covariance):
        return xc.pairwise_mahalanobis(x, covariance=covariance, squared=True)[0, 1]

    with jax.enable_x64(True):
        by_rows, by_covariance = jax.jit(jax.grad(squared, (0, 1)))(ROWS, covariance)
    assert_allclose(by_rows, [-2 * solved, 2 * solved], rtol=1e-4)
    assert_allclose(by_covariance, -np.outer(solved, solved), rtol=1e-4)


def trend():
    """Float32 responses to a cubic in time, its raw powers, and well conditioned ones."""
    rng = np.random.default_rng(3)
    time = rng.uniform(-1, 1, 40)
    x = np.float32(rng.normal(size=(40, 2)) + 3 * time[:, None] ** 3)
    return x, (2010 + 10 * time[:, None]) ** [1, 2, 3], time[:, None] ** [1, 2, 3]


def wilks(x, tested, known):
    def scatter(columns):
        design = np.c_[np.ones(len(x)), columns]
        residuals = x - design @ np.linalg.lstsq(design, x.astype(float))[0]
        return np.linalg.det(residuals.T @ residuals)

    return scatter(np.c_[known, tested]) / scatter(known)


def test_wider_predictors_and_covariates_keep_their_rank(xp):
    (x, raw, scaled), groups = trend(), np.arange(40) % 2

    def tests(x):
        return [
            (found.statistic, found.df1, found.df2)
            for found in (
                xc.linear_test(x, raw[:, 2:], covariates=raw[:, :2], test="wilks"),
                xc.manova(x, groups, covariates=raw, test="wilks"),
            )
        ]

    cubic, grouped = xp(tests, x)
    assert_allclose(cubic, [wilks(x, scaled[:, 2], scaled[:, :2]), 2, 35], rtol=xp.floor)
    assert_allclose(grouped, [wilks(x, groups, scaled), 2, 34], rtol=xp.floor)


@pytest.mark.only("float32", "numpy", "strict", "jax", "torch", "cupy")
def test_wider_predictors_keep_their_missing_absent_and_redundant_entries(xp):
    x, raw, scaled = trend()
    raw, weights = np.c_[raw, 2 * raw[:, 1]], np.ones((2, 40))
    raw[0, 1], raw[1], weights[:, 1], weights[1, 2] = np.nan, 1e30, 0, 0

    def test(x, **options):
        return xc.linear_test(x, raw, weights=weights, test="wilks", **options).statistic

    expected = [wilks(x[first:], scaled[first:], scaled[first:, :0]) for first in (2, 3)]
    assert_allclose(xp(test, x, nan_policy="omit"), expected, rtol=xp.floor)
    with pytest.raises(ValueError, match=r"`predictors` holds NaN.* row 0, column 1"):
        xp(test, x)


def test_a_wider_second_set_keeps_its_rank_in_canonical_correlations(xp):
    x, raw, scaled = trend()
    bases = [np.linalg.qr(a - a.mean(axis=0)).Q for a in (x.astype(float), scaled)]

    def correlate(x):
        found = xc.canonical_correlations(x, raw)
        return found.correlations, found.y_rank, found.y_weights

    correlations, rank, weights = xp(correlate, x)
    assert rank == 3
    assert_allclose(correlations, np.linalg.svdvals(bases[0].T @ bases[1]), atol=xp.floor)
    exact = xc.canonical_correlations(x.astype(float), raw).y_weights
    assert_allclose(weights, exact, rtol=1e-3)
