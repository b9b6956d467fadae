"""`PopulationClassifier` under jit, vmap and derivatives."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.population_problems import definite, sampled_distances

jax = pytest.importorskip("jax")

Classifier = xc.PopulationClassifier
GROUPS = np.arange(12) % 3
TREND = np.c_[np.ones(3), [0.0, 1.0, 3.0]]


def differences(loss, arguments, directions, step=1e-4):
    """The first and second derivatives along `directions`, from NumPy's values."""
    values = [
        loss(*(a + t * step * d for a, d in zip(arguments, directions, strict=True)))
        for t in (-1, 0, 1)
    ]
    return (values[2] - values[0]) / (2 * step), (values[2] - 2 * values[1] + values[0]) / step**2


def check_gradient(loss, arguments, directions):
    """Each argument's gradient, along its own direction."""
    gradients = jax.jit(jax.grad(lambda arguments: loss(*arguments)))(arguments)
    for at, gradient in enumerate(gradients):
        assert np.isfinite(gradient).all()
        alone = [direction * (at == other) for other, direction in enumerate(directions)]
        expected = differences(loss, arguments, alone)[0]
        assert abs(expected) > 1e-4
        np.testing.assert_allclose(np.sum(gradient * directions[at]), expected, rtol=1e-5)


def scored(classifier, new, **options):
    weights = np.cos(np.arange(3 * len(new))).reshape(-1, 3)
    return (classifier.predict_proba(new, **options) * weights).sum()


@pytest.mark.only("jit-float64")
def test_gradient_in_every_parameter_with_an_empty_cell(xp):
    rng = np.random.default_rng(1)

    def loss(means, covariance, counts, design, new, count, error, priors):
        classifier = Classifier(means, covariance=covariance, counts=counts, design=design)
        return scored(classifier, new, count=count, error_covariance=error, priors=priors)

    def draw():
        means, new, (covariance, error) = *rng.normal(size=(2, 3, 2)), definite(rng, 2, 2)
        counts, priors = (1 + rng.random(3)) * [1, 0, 1], 1 + rng.random(3)
        return (
            means,
            covariance,
            counts,
            rng.normal(size=(3, 2)),
            new,
            1 + rng.random(),
            error,
            priors,
        )

    arguments = draw()
    check_gradient(loss, (*arguments[:3], TREND, *arguments[4:]), draw())


@pytest.mark.only("jit-float64")
def test_second_derivative_of_a_fit(xp):
    rng = np.random.default_rng(2)

    def loss(x, new, ridge):
        return Classifier.from_samples(x, GROUPS, ridge=ridge).squared_distances(new).sum()

    arguments, directions = ((*rng.normal(size=(2, 12, 2)), 0.3) for _ in range(2))

    def slope(*arguments):
        return jax.jvp(loss, arguments, directions)[1]

    actual = jax.jit(lambda: jax.jvp(slope, arguments, directions))()
    np.testing.assert_allclose(actual, differences(loss, arguments, directions), rtol=1e-5)


@pytest.mark.only("jit-float32")
def test_records_pass_through_vmap_and_bad_values_give_nan(xp):
    x = xp.stored(np.random.default_rng(3).normal(size=(12, 2)))
    groups, covariances = np.tile(GROUPS, (5, 1)), np.tile(np.cov(x.T), (5, 1, 1))
    counts, new = np.ones(5), np.tile(x, (5, 1, 1))
    groups[1, 0], groups[2], covariances[3], counts[4], new[0, 5] = 3, -1, 1, -1, np.nan

    @jax.jit
    @jax.vmap
    def fit(groups, covariance):
        return Classifier.from_samples(xp.array(x), groups, n_groups=3, covariance=covariance)

    @jax.jit
    @jax.vmap
    def score(classifier, new, count):
        return classifier.squared_distances(new, count=count), classifier.predict(new, count=count)

    classifiers = fit(groups, xp.array(covariances))
    assert repr(classifiers) == "PopulationClassifier(c=3, p=2, covariance='known', batch=(5,))"
    squares, labels = xp.host(score(classifiers, xp.array(new), xp.array(counts)))
    gaps = new[0, :, None] - [x[j == GROUPS].mean(axis=0) for j in range(3)]
    expected = np.sum(gaps @ np.linalg.inv(covariances[0]) * gaps, axis=-1) / 1.25
    assert_close(squares[0], expected, of_largest=xp.floor)
    np.testing.assert_array_equal(
        labels[0], np.where(np.arange(12) == 5, -1, expected.argmin(axis=1))
    )
    assert np.isnan(squares[1:]).all()
    assert (labels[1:] == -1).all()


@pytest.mark.only("jit-float32")
def test_labels_of_a_host_classifier_under_jit(xp):
    x = xp.stored(np.random.default_rng(4).normal(size=(12, 2)))
    nearest = sampled_distances(x, GROUPS, x).argmin(axis=1)
    classifier = Classifier.from_samples(x, 10 * GROUPS - 1)
    labels = jax.jit(Classifier.predict)(classifier, xp.array(np.r_[x, [[np.nan, 0]]]))
    np.testing.assert_array_equal(xp.host(labels), [*(10 * nearest - 1), -2])
    for classes in (np.array(list("abc")), 2**40 * np.arange(3)):
        with pytest.raises(TypeError, match="integer codes"):
            jax.eval_shape(Classifier.from_samples(x, classes[GROUPS]).predict, xp.array(x))
    with pytest.raises(TypeError, match=r"`predict_jointly`.*trace"):
        jax.eval_shape(classifier.predict_jointly, xp.array(x))
