"""`Whitener.from_moments`, `Whitener.log_det`, and a `Whitener` as `covariance`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal

X = normal(12, 3) @ [[1.0, 0.5, 0], [0, 1, 2], [0, 0, 1]] * [1e-3, 1, 1e3]
NEW = normal(4, 3, seed=1) * [1e-3, 1, 1e3]
MEAN, COVARIANCE = X.mean(axis=0), np.cov(X.T)
SINGULAR = np.array([[1.0, 2, 0], [2, 4, 0], [0, 0, 0]])
WIDE = normal(6, 150)


def test_moments_give_cholesky_whitening_at_any_rank(xp):
    def members(mean, covariance, count, new):
        known = xc.Whitener.from_moments(mean, covariance, count=count)
        z = known.whiten(new)
        found = known.mean, known.covariance, known.count, known.rank, known.log_det
        return *found, z, known.unwhiten(z), known.centered_leverage(new), known.off_span(new)

    means, matrices = np.stack([MEAN, [1, 1, 5]]), np.stack([COVARIANCE, SINGULAR])
    rows = np.stack([NEW, [[2, 3, 5], [-2, -5, 5], [2, 3.5, 5], [2, 3, 5.5]]])
    mean, covariance, count, rank, log_det, z, back, leverage, off = xp(
        members, means, matrices, np.array([12.0, 5.0]), rows
    )
    rtol = 20 * xp.floor
    expected = np.linalg.solve(np.linalg.cholesky(COVARIANCE), (NEW - MEAN).T).T
    assert_allclose(mean, means, rtol)
    assert_allclose(covariance, matrices, rtol)
    assert count.tolist() == [12, 5]
    assert rank.tolist() == [3, 1]
    assert_allclose(log_det, [np.linalg.slogdet(COVARIANCE)[1], -np.inf], atol=rtol)
    assert_allclose(z[0], expected, atol=rtol)
    assert_allclose(z[1, :2], [[1, 0, 0], [-3, 0, 0]], atol=rtol)
    assert_allclose(back[0], NEW, rtol)
    assert_allclose(back[1, :2], rows[1, :2], rtol)
    assert_allclose(leverage[0], (expected**2).sum(axis=1) / 11, rtol)
    assert_allclose(leverage[1], [1 / 4, 9 / 4, np.inf, np.inf], rtol)
    assert off.tolist() == [[False] * 4, [False, False, True, True]]


def test_exact_moments_have_no_scale_of_s_and_no_orientation():
    known = xc.Whitener.from_moments(MEAN, COVARIANCE)
    assert (known.count, known.shrinkage) == (np.inf, 0)
    assert_allclose(known.whiten(NEW), xc.fit(X).whiten(NEW), atol=1e-12)
    with pytest.raises(ValueError, match="`count` is inf"):
        known.centered_leverage(NEW)
    for method in (known.canonical_form, known.from_canonical):
        with pytest.raises(ValueError, match="made from moments"):
            method(NEW)


def test_moments_broadcast_and_keep_an_exact_mean():
    known = xc.Whitener.from_moments(
        2**60 + np.arange(2)[:, None, None], [[4.0]], count=[3, 4, np.inf]
    )
    assert known.rank.shape == (2, 3)
    assert_allclose(known.whiten(np.array([[2**60 + 5]]))[..., 0, 0], [[2.5] * 3, [2] * 3])


def test_a_table_names_the_moments():
    table = pd.DataFrame(X, columns=list("abc"))
    known = xc.Whitener.from_moments(table.mean()[::-1], table.cov())
    assert known.columns == ("a", "b", "c")
    assert_allclose(known.whiten(table[list("cab")]), xc.whiten(X), atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean": 1.0}, r"`mean` must have shape \(..., p\)"),
        ({"mean": MEAN[:2]}, r"must end in shape \(2, 2\)"),
        ({"mean": MEAN * np.nan}, "`mean` holds NaN"),
        ({"covariance": -COVARIANCE}, "not positive semidefinite"),
        ({"covariance": np.triu(COVARIANCE)}, "not symmetric"),
        ({"count": 1}, "`count` must be more than 1"),
        ({"count": np.nan}, "`count` must be more than 1"),
        ({"count": [3, 4], "mean": np.zeros((5, 3))}, "do not broadcast"),
    ],
)
def test_bad_moments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        xc.Whitener.from_moments(**{"mean": MEAN, "covariance": COVARIANCE} | arguments)


@pytest.mark.only("jit")
def test_bad_moments_give_nan_under_a_trace(xp):
    def whitened(mean, covariance, count):
        known = xc.Whitener.from_moments(mean, covariance, count=count)
        return known.rank, known.whiten(mean[:1, None, :])

    mean, covariance = np.array([[0.0], [np.nan], [0], [0]]), np.array([1.0, 1, -1, 1])
    rank, z = xp(whitened, mean, covariance[:, None, None], np.array([5.0, 5, 5, 1]))
    assert rank.tolist() == [1, -1, -1, -1]
    assert_array_equal(z.ravel(), [0, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("x", [X, WIDE[:, :9], WIDE], ids=["tall", "wide", "very wide"])
@pytest.mark.parametrize("ridge", [0.3, "auto"])
def test_a_ridge_counts_in_log_det_and_in_distances(x, ridge):
    fitted, covariance = xc.fit(x, ridge=ridge), np.cov(x.T)
    variances, share = np.diag(np.diag(covariance)), fitted.shrinkage
    covariance += share * (variances - covariance) if ridge == "auto" else ridge * variances
    assert_allclose(fitted.log_det, np.linalg.slogdet(covariance)[1], atol=1e-9)
    expected = cdist(x[:3], x[3:], "mahalanobis", VI=np.linalg.inv(covariance))
    assert_allclose(xc.pairwise_mahalanobis(x[:3], x[3:], covariance=fitted), expected)
    classifier = xc.ManifoldClassifier(
        np.zeros((3, x.shape[1], 0)), offsets=x[:3], covariance=fitted
    )
    assert_allclose(classifier.squared_distances(x[3:]), expected.T**2)


def test_log_det_stays_in_range_and_marks_singular_and_failed_fits():
    x = np.stack([X, X * 1e200, X * [1, 0, 1], X * np.nan])
    expected = np.linalg.slogdet(COVARIANCE)[1] + np.array([0, 6 * np.log(1e200), -np.inf, np.nan])
    assert_allclose(xc.fit(x, nan_policy="propagate").log_det, expected)
    with pytest.warns(xc.SaturatedWarning):
        assert xc.fit(WIDE).log_det == -np.inf


def test_a_whitener_is_the_covariance_of_distances(xp):
    plane = np.round(4 * normal(12, 2)) @ [[1.0, 0, 1], [0, 1, 1]]
    x, y = np.stack([NEW, plane[:4]]), np.stack([X[:2], plane[4:6] + np.eye(2, 3, 2)])

    def distances(data, x, y):
        return xc.pairwise_mahalanobis(x, y, covariance=xc.fit(data))

    found = xp(distances, np.stack([X, plane]), x, y)
    full = cdist(NEW, X[:2], "mahalanobis", VI=np.linalg.inv(COVARIANCE))
    flat = cdist(x[1, :, :2], y[1, :, :2], "mahalanobis", VI=np.linalg.inv(np.cov(plane[:, :2].T)))
    flat[:, 0] = np.inf
    assert_allclose(found, [full, flat], 20 * xp.floor)


def test_a_whitener_is_the_covariance_of_both_classifiers(xp):
    def distances(data, means, new):
        fitted = xc.fit(data)
        populations = xc.PopulationClassifier(means, covariance=fitted)
        manifolds = xc.ManifoldClassifier(
            means[..., None][..., :0], offsets=means, covariance=fitted
        )
        return populations.predict(new), manifolds.squared_distances(new)

    labels, found = xp(distances, X, X[:3], NEW)
    expected = cdist(NEW, X[:3], "mahalanobis", VI=np.linalg.inv(COVARIANCE)) ** 2
    assert_array_equal(labels, expected.argmin(axis=1))
    assert_allclose(found, expected, 20 * xp.floor)


def test_a_whitener_keeps_the_digits_that_its_matrix_loses():
    z = np.round(64 * normal(12, 2))
    x = z @ [[1, 1], [0, 2.0**-30]]  # exact, with a condition number of 2e9
    fitted, expected = xc.fit(x), cdist(z, z[:3], "mahalanobis", VI=np.linalg.inv(np.cov(z.T)))
    assert_allclose(xc.pairwise_mahalanobis(x, x[:3], covariance=fitted), expected, atol=1e-5)
    classifier = xc.ManifoldClassifier(np.zeros((3, 2, 0)), offsets=x[:3], covariance=fitted)
    assert_allclose(classifier.squared_distances(x), expected**2, atol=1e-4)
    with pytest.raises(ValueError, match="not positive definite"):
        xc.PopulationClassifier(x[:3], covariance=fitted.covariance)


def test_a_whitener_is_matched_to_tables_by_name():
    table = pd.DataFrame(X, columns=list("abc"))
    fitted, turned = xc.fit(table), table[list("cab")]
    expected = cdist(X, X[:3], "mahalanobis", VI=np.linalg.inv(COVARIANCE))
    found = xc.pairwise_mahalanobis(turned, table[list("bca")][:3], covariance=fitted)
    assert_allclose(found, expected, atol=1e-10)
    classifier = xc.PopulationClassifier(turned[:3], covariance=fitted)
    assert_array_equal(classifier.predict(table), expected.argmin(axis=1))


def test_a_ridge_is_added_to_a_whitener_by_a_classifier():
    options = {"covariance": xc.fit(X), "ridge": 0.5}
    found = xc.PopulationClassifier.from_samples(X, np.arange(12) % 2, **options).covariance
    assert_allclose(found, COVARIANCE * (1 + np.eye(3) / 2))


def test_whiteners_that_cannot_serve_are_refused():
    fitted, singular = xc.fit(X), xc.fit(X * [1, 0, 1])
    with pytest.raises(ValueError, match="not positive definite"):
        xc.PopulationClassifier(X[:3], covariance=singular)
    with pytest.raises(ValueError, match="not positive definite"):
        xc.ManifoldClassifier(X[:3, :, None], covariance=singular)
    for option in ("ridge", "rtol"):
        with pytest.raises(ValueError, match="factored already"):
            xc.pairwise_mahalanobis(X, covariance=fitted, **{option: 0.1})
    with pytest.raises(ValueError, match="must have 3 columns"):
        xc.pairwise_mahalanobis(X[:, :2], covariance=fitted)
    with pytest.raises(TypeError, match="must be a matrix"):
        xc.Whitener.from_moments(MEAN, fitted)


def test_moments_are_exact_by_default_in_either_precision(xp):
    count = xp(lambda *given: xc.Whitener.from_moments(*given).count, np.zeros(2), np.eye(2))
    assert count == np.inf


def test_a_large_stack_is_checked_throughout():
    covariances = np.tile(np.eye(8) + 1, (3000, 1, 1))
    covariances[1500, 0, 1] += 1e-12  # only rounding
    assert_close(
        xc.Whitener.from_moments(np.zeros(8), covariances).log_det,
        np.full(3000, np.log(9)),
        atol=1e-11,
    )
    for entry, value, cause in [
        ((0, 1), 0.5, "symmetric"),
        ((2, 2), np.nan, "NaN"),
        ((3, 3), 0, "semidefinite"),
    ]:
        wrong = covariances.copy()
        wrong[2999][entry] = value
        with pytest.raises(ValueError, match=rf"covariance\[2999\].*{cause}"):
            xc.Whitener.from_moments(np.zeros(8), wrong)
