"""Counts at their limits: means that are exact, classes with no rows, and classes with one."""

import mpmath
import numpy as np
import pytest
from scipy import special

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.libraries import UNCOMPILED
from tests.support.population_problems import (
    ADDITIVE,
    definite,
    sampled_distances,
    student_posterior,
)

Classifier = xc.PopulationClassifier
RNG = np.random.default_rng(0)
MEANS, NEW, COVARIANCE = RNG.normal(size=(6, 2)), RNG.normal(size=(5, 2)), definite(RNG, 2)
X = RNG.normal(size=(12, 2))


def scores(classifier, new, **options):
    methods = (classifier.squared_distances, classifier.predict, classifier.predict_proba)
    return tuple(method(new, **options) for method in methods)


def of_means(means, new, **given):
    return scores(Classifier(means, **given), new)


def of_samples(x, groups, new, **options):
    return scores(Classifier.from_samples(x, groups, n_groups=4, **options), new)


def mahalanobis(new, means, covariance):
    gaps = new[:, None] - means
    return np.vecdot(gaps, gaps @ np.linalg.inv(covariance))


def among(present, values, blank, c=4):
    """Columns for the classes that are `present`, with `blank` for the others."""
    whole = np.full((len(values), c), blank)
    whole[:, present] = values
    return whole


def test_means_without_counts_are_exact(xp):
    means, new = np.array([[0.0], [10.0]]), np.array([2.0])
    squares, label, proba = xp(of_means, means, new, covariance=np.eye(1))
    assert_close(squares, [4, 64], of_largest=xp.floor)
    assert_close(proba, special.softmax([-2, -32]), of_largest=xp.floor)
    assert label == 0
    mixed = xp(of_means, means, new, covariance=np.eye(1), counts=np.array([1, np.inf]))
    assert_close(mixed[0], [2, 64], of_largest=xp.floor)


def test_members_of_a_classifier_with_exact_means():
    classifier = Classifier(MEANS, covariance=COVARIANCE)
    assert np.isposinf(classifier.counts).all()
    assert classifier.shrinkage == 0
    expected = mahalanobis(NEW, MEANS, COVARIANCE)
    together = classifier.predict_jointly(NEW)  # no row can move a mean
    np.testing.assert_array_equal(together.labels, expected.argmin(axis=1))
    np.testing.assert_allclose(together.objective, expected.min(axis=1).sum())
    np.testing.assert_allclose(
        xc.from_dict(xc.to_dict(classifier)).squared_distances(NEW), expected
    )


INF = np.inf
COUNTS = np.array(
    [[INF] * 6, [INF, 2, 3, 1, 5, INF], [INF, INF, 0, INF, INF, 4], [1, 2, 3, 4, 5, 6]]
)


def in_the_limit(counts, design, large=10**40):
    """The fitted means and their leverages, in exact arithmetic with a very large count."""
    with mpmath.workdps(120):
        weights = mpmath.diag([large if count == INF else int(count) for count in counts])
        columns = mpmath.matrix(design.tolist())
        hat = columns * (columns.T * weights * columns) ** -1 * columns.T
        hat, smoother = (np.array(matrix.tolist(), float) for matrix in (hat, hat * weights))
    return smoother, np.diag(hat)


@pytest.mark.only(*UNCOMPILED, "jit-float32")
def test_exact_means_under_a_design_are_the_limit_of_large_counts(xp):
    means, new, covariance = map(xp.stored, (MEANS, NEW, COVARIANCE))
    squares = xp(of_means, means, new, covariance=covariance, counts=COUNTS, design=ADDITIVE)[0]
    for found, counts in zip(squares, COUNTS, strict=True):
        smoother, leverage = in_the_limit(counts, ADDITIVE[:, 1:])
        assert_close(
            found,
            mahalanobis(new, smoother @ means, covariance) / (1 + leverage),
            of_largest=xp.floor,
        )


@pytest.mark.parametrize("design", [None, ADDITIVE])
def test_manifolds_hold_exact_means_fixed(design):
    """The means obey the design here, so there is no misfit to add."""
    means, counts = ADDITIVE @ MEANS[:5], COUNTS[[0, 1, 3]]
    classifier = Classifier(means, covariance=COVARIANCE, counts=counts, design=design)
    vectors = np.c_[NEW, np.tile(means.ravel(), (5, 1))]
    found = classifier.as_manifolds().squared_distances(vectors)
    np.testing.assert_allclose(found, classifier.squared_distances(NEW), rtol=1e-9)


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_class_with_no_rows_is_ruled_out(xp, offset):
    x, new = xp.stored(X + offset), xp.stored(NEW + offset)
    codes = np.array([np.arange(12) % 4, np.arange(12) % 2 * 2 + 1, np.full(12, 2)])
    squares, labels, proba = xp(of_samples, x, codes, new)
    for at, own in enumerate(codes):
        present, groups = np.unique(own, return_inverse=True)
        expected = among(present, sampled_distances(x, groups, new), INF)
        assert_close(squares[at], expected, of_largest=xp.floor)
        assert_close(
            proba[at], among(present, student_posterior(x, groups, new), 0.0), of_largest=xp.floor
        )
        np.testing.assert_array_equal(labels[at], expected.argmin(axis=1))


@pytest.mark.parametrize(
    "options", [{}, {"error_covariance": COVARIANCE}, {"nan_policy": "marginalize"}], ids=str
)
@pytest.mark.parametrize("p", [2, 3, 300])
def test_a_class_with_no_rows_changes_nothing_for_the_others(options, p):
    """The third variable is constant within classes, and 300 make the covariance wide."""
    rng, groups = np.random.default_rng(p), np.arange(12) % 2
    x, new = rng.normal(size=(2, 12, p))
    x[:, 2:3], new[:, 2:3] = groups[:, None], rng.random((12, 1))
    if "error_covariance" in options:
        options = {"error_covariance": np.diag(np.arange(p) != 2) * 0.5}
    elif options:
        new[::2, 0] = np.nan
    whole = Classifier.from_samples(x, 2 * groups + 1, n_groups=4)
    expected = scores(Classifier.from_samples(x, groups), new, **options)
    for classifier in (whole, xc.from_dict(xc.to_dict(whole))):
        squares, labels, proba = scores(classifier, new, **options)
        np.testing.assert_allclose(squares, among([1, 3], expected[0], INF), rtol=1e-9)
        np.testing.assert_array_equal(labels, 2 * expected[1] + 1)
        np.testing.assert_allclose(proba, among([1, 3], expected[2], 0.0), atol=1e-9)


def test_a_count_of_zero_rules_out_a_mean_that_the_design_leaves_open():
    counts, present = np.array([1, 2, 0, 0, 3, 0]), [0, 1, 3, 4]
    classifier = Classifier(MEANS, covariance=COVARIANCE, counts=counts, design=ADDITIVE)
    square = xc.two_way_design(2, 2)
    part = Classifier(MEANS[present], covariance=COVARIANCE, counts=counts[present], design=square)
    expected = among(present, part.squared_distances(NEW), INF, c=6)
    np.testing.assert_allclose(classifier.squared_distances(NEW), expected)
    assert np.isnan(classifier.fitted_means[[2, 5]]).all()
    together = classifier.predict_jointly(NEW).labels
    np.testing.assert_array_equal(together, np.take(present, part.predict_jointly(NEW).labels))
    with pytest.raises(ValueError, match="Class 2 has no count"):
        classifier.as_manifolds()


@pytest.mark.parametrize("p", [2, 300])
def test_with_one_row_for_each_class_the_covariance_is_reg_covar(xp, p):
    x, new = xp.stored(np.random.default_rng(p).normal(size=(2, 4, p)) / p**0.5)
    codes = np.array([[2, 0, 3, 1], [0, 0, 1, 1]])
    squares, labels, proba = xp(of_samples, x, codes, new, reg_covar=0.25)
    expected = mahalanobis(new, x[np.argsort(codes[0])], 0.25 * np.eye(p)) / 2
    assert_close(squares[0], expected, of_largest=xp.floor)
    assert_close(proba[0], special.softmax(-expected / 2, axis=1), of_largest=xp.floor)
    np.testing.assert_array_equal(labels[0], expected.argmin(axis=1))
    assert np.isfinite(squares[1, :, :2]).all()


@pytest.mark.parametrize("ridge", [None, 0, 0.5, "auto"])
def test_one_row_for_each_class_leaves_nothing_to_shrink(ridge):
    weights, groups = np.array([1, 0, 1, 1]), [0, 0, 1, 2]
    classifier = Classifier.from_samples(
        X[:4], groups, weights=weights, ridge=ridge, reg_covar=[1, 4]
    )
    np.testing.assert_allclose(classifier.covariance, np.diag([1, 4]), atol=1e-14)
    known = Classifier.from_samples(X[:4], groups, weights=weights, covariance=np.diag([1, 4]))
    np.testing.assert_allclose(classifier.predict_proba(NEW), known.predict_proba(NEW))
    for options in ({"reg_covar": [1, 0]}, {"reg_covar": 1, "weights": np.full(4, 0.25)}):
        with pytest.raises(ValueError, match="no more rows than classes"):
            Classifier.from_samples(X[:4], groups, **{"weights": weights, **options})


@pytest.mark.only("jit-float64")
def test_gradients_through_minibatches_that_lack_classes_or_have_one_row_of_each(xp):
    import jax

    codes = np.array([[0, 0, 2, 2], [0, 1, 2, 3]])
    x, direction = X[:8].reshape(2, 4, 2), X[4:].reshape(2, 4, 2)

    def loss(x, codes, log):
        squares, _, proba = of_samples(x, codes, NEW, reg_covar=0.5)
        return squares[..., 0].sum() - log(proba)[..., 2].sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=2)(x, codes, jax.numpy.log)
    with np.errstate(divide="ignore"):
        after, before = (loss(x + step * direction, codes, np.log) for step in (1e-5, -1e-5))
    np.testing.assert_allclose(np.sum(gradient * direction), (after - before) / 2e-5, rtol=1e-6)
