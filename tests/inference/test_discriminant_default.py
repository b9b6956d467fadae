"""By default, `discriminant` shrinks the data sets that have too few rows."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import normal


def test_many_small_classes_are_told_apart():
    centres, groups = 2 * normal(40, 80), np.arange(120) % 40
    fitted = xc.discriminant(centres[groups] + normal(120, 80, seed=1), groups)
    new = fitted.transform(centres + normal(40, 80, seed=2))
    centroids = fitted.scores.reshape(3, 40, -1).mean(axis=0)
    nearest = np.linalg.norm(new[:, None] - centroids, axis=-1).argmin(axis=1)
    np.testing.assert_array_equal(nearest, np.arange(40))


@pytest.mark.parametrize(
    ("n", "p", "shrunk"), [(13, 10, False), (12, 10, True), (25, 11, False), (24, 11, True)]
)
def test_the_rule_is_that_of_the_population_classifier(n, p, shrunk):
    x, groups = normal(n, p) + normal(n, 1, seed=1), np.arange(n) % 3
    found = xc.discriminant(x, groups)
    assert (found.shrinkage > 0) == shrunk
    expected = xc.PopulationClassifier.from_samples(x, groups).shrinkage
    np.testing.assert_allclose(found.shrinkage, expected)
    assert xc.discriminant(x, groups, weights=np.full(n, 3)).shrinkage == 0


@pytest.mark.parametrize(("p", "reg_covar"), [(8, 0.0), (8, 0.1), (150, 0.0)])
@pytest.mark.only("numpy-float64", "strict-float64", "jit-float64")
def test_each_data_set_of_a_batch_is_judged_alone(xp, p, reg_covar):
    x, groups = normal(9, p) + normal(9, 1, seed=1), np.arange(9) % 3
    batch = np.stack([x, x[:, :2] @ normal(2, p, seed=2)])

    def fit(x, **options):
        fitted = xc.discriminant(x, groups, reg_covar=reg_covar, **options)
        return fitted.eigenvalues, fitted.scores, fitted.transform(x), fitted.shrinkage

    alone = fit(batch[0], ridge="auto"), fit(batch[1], ridge=0)
    for found, *expected in zip(xp(fit, batch), *alone, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_change_to_the_shrinkage_does_not_reach_the_model():
    fitted = xc.discriminant(normal(2, 12, 10), np.arange(12) % 3)
    fitted.shrinkage[:] = -1
    assert (fitted.shrinkage > 0).all()
