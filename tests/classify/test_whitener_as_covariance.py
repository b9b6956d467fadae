"""A `Whitener` as the covariance of either classifier."""

import numpy as np
import pytest

import xcanon as xc

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(2, 30, 3)) @ [[1, 2, 0], [0, 1, 1], [0, 0, 3]] + 7
MEANS, NEW = RNG.normal(size=(2, 3)), RNG.normal(size=(5, 3))


def of_points(means, covariance, new):
    classifier = xc.ManifoldClassifier(
        means[..., None][..., :0], offsets=means, covariance=covariance
    )
    return classifier.squared_distances(new)


def of_populations(means, covariance, new):
    return xc.PopulationClassifier(means, covariance=covariance).squared_distances(new)


def of_samples(means, covariance, new):
    """A mean of one row doubles the variance."""
    classifier = xc.PopulationClassifier.from_samples(means, [0, 1], covariance=covariance)
    return 2 * classifier.squared_distances(new)


each_classifier = pytest.mark.parametrize("distances", [of_points, of_populations, of_samples])


def by_matrix(covariance, means=MEANS, new=NEW):
    gaps = new[:, None] - means
    return np.vecdot(gaps, gaps @ np.linalg.inv(covariance))


@each_classifier
@pytest.mark.only("numpy-float64", "numpy-float32", "strict-float64", "jit-float64")
def test_a_batch_of_whiteners_gives_the_distances_of_their_covariances(xp, distances):
    found = xp(lambda rows, means, new: distances(means, xc.fit(rows), new), ROWS, MEANS, NEW)
    expected = [by_matrix(np.cov(rows.T)) for rows in ROWS]
    np.testing.assert_allclose(found, expected, rtol=1e-10 if xp.double else 1e-4)


@each_classifier
def test_it_keeps_the_digits_that_the_matrix_loses(distances):
    """The map is exact in float64, so the distances must be those from before it."""
    rows, means, new = (np.round(array * 2**10) for array in (ROWS[0], MEANS, NEW))
    mixing = np.array([[1, 1, 1], [0, 2.0**-30, 0], [0, 0, 1]])
    whitener = xc.fit(rows @ mixing)
    found = distances(means @ mixing, whitener, new @ mixing)
    np.testing.assert_allclose(found, by_matrix(np.cov(rows.T), means, new), rtol=1e-5)
    with pytest.raises(ValueError, match="not positive definite"):
        distances(means @ mixing, whitener.covariance, new @ mixing)


@each_classifier
def test_a_singular_one_is_refused(distances):
    with pytest.raises(ValueError, match="`covariance` is not positive definite"):
        distances(MEANS, xc.fit(ROWS[0][:, [0, 1, 0]]), NEW)


@each_classifier
def test_its_columns_are_matched_by_name(distances):
    pd = pytest.importorskip("pandas")
    rows, means, new = (pd.DataFrame(array, columns=list("abc")) for array in (ROWS[0], MEANS, NEW))
    if distances is of_points:

        def distances(means, covariance, new):
            points = xc.ManifoldClassifier(
                np.zeros((2, 3, 0)), offsets=means, covariance=covariance
            )
            return points.squared_distances(new)

    found = distances(means, xc.fit(rows[["c", "a", "b"]]), new[["b", "c", "a"]])
    np.testing.assert_allclose(found, by_matrix(np.cov(ROWS[0].T)), rtol=1e-10)


@each_classifier
def test_a_wide_one_counts_with_its_ridge(distances):
    rows, means, new = np.split(np.random.default_rng(1).normal(size=(17, 140)), [10, 12])
    covariance = np.cov(rows.T) * (1 + 0.5 * np.eye(140))
    found = distances(means, xc.fit(rows, ridge=0.5), new)
    np.testing.assert_allclose(found, by_matrix(covariance, means, new), rtol=1e-10)


def test_densities_take_its_covariance_as_it_is():
    """The posterior is the normal one, not Student's, and the scores have the true determinant."""
    whitener, covariance = xc.fit(ROWS[0]), np.cov(ROWS[0].T)
    odds = np.exp(-by_matrix(covariance) / 2)
    found = xc.PopulationClassifier(MEANS, covariance=whitener).predict_proba(NEW)
    np.testing.assert_allclose(found, odds / odds.sum(axis=1, keepdims=True), rtol=1e-10)
    points = xc.ManifoldClassifier(np.zeros((2, 3, 0)), offsets=MEANS, covariance=whitener)
    log_density = -(by_matrix(covariance) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    np.testing.assert_allclose(points.log_scores(NEW, spread=0), log_density - np.log(2))


def test_other_covariances_must_be_matrices():
    with pytest.raises(TypeError, match="`class_covariances` takes matrices"):
        xc.ManifoldClassifier(np.zeros((2, 3, 0)), class_covariances=xc.fit(ROWS))


@each_classifier
@pytest.mark.only("jit-float64")
def test_the_gradient_reaches_the_fitted_rows(xp, distances):
    import jax

    def total(rows, means, new):
        return distances(means, xc.fit(rows), new).sum()

    step = 1e-6 * np.random.default_rng(2).normal(size=ROWS[0].shape)
    change = by_matrix(np.cov((ROWS[0] + step).T)) - by_matrix(np.cov((ROWS[0] - step).T))
    gradient = xp(jax.grad(total), ROWS[0], MEANS, NEW)
    np.testing.assert_allclose(np.sum(gradient * step), change.sum() / 2, rtol=1e-6)
