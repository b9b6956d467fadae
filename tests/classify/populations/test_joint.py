"""Simultaneous classification, against enumeration of every labelling."""

import pickle

import numpy as np
import pytest

import xcanon as xc
from tests.support.libraries import UNCOMPILED
from tests.support.obenchain import with_peak_bytes
from tests.support.population_problems import definite, enumerated, from_counts, stacked_misfit
from xcanon._classify.populations import joint

TREND = np.c_[np.ones(3), [0.0, 1.0, 3.0]]


def jointly(x, means, **given):
    result = xc.PopulationClassifier(means, **given).predict_jointly(x)
    return result.labels, result.objective, result.optimal


@pytest.mark.only(*UNCOMPILED, "jax-float32")
def test_two_rows_that_go_together(xp):
    x = np.array([[[4.0], [5.5]], [[1.0], [8.0]]])
    labels, objective, optimal = xp(
        jointly, x, np.array([[0.0], [10.0]]), covariance=np.eye(1), counts=[1, 1]
    )
    np.testing.assert_array_equal(labels, [[0, 0], [0, 1]])
    np.testing.assert_allclose(objective, [97 / 6, 2.5], rtol=xp.floor)
    assert optimal.tolist() == [True, True]


def overlapping(seed, design, kind):
    """A classifier, rows and options; then the same problem as `enumerated` takes it."""
    rng = np.random.default_rng(seed)
    means, x = rng.normal(size=(3, 2)), 1.5 * rng.normal(size=(5, 2))
    covariance, own, error = definite(rng, 2), definite(rng, 3, 2), rng.normal(size=(2, 1))
    counts = [0.5, 1 if design is None else 0, 3]
    given = {"mean_covariances": own} if "separate" in kind else {"counts": counts}
    error = error @ error.T * ("error" in kind)
    options = {"count": 3, "error_covariance": error if error.any() else None}
    of_means = own if "separate" in kind else from_counts(covariance, counts)
    return (
        means,
        {"covariance": covariance, "design": design, **given},
        x,
        options,
        ((covariance / 3 + error, means, of_means, design)),
    )


KINDS = ["counts", "error", "separate", "separate and error"]


@pytest.mark.parametrize("design", [None, TREND], ids=["free", "design"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_search_is_exact(design, kind, monkeypatch):
    differs = 0
    for seed in range(4):
        means, given, x, options, problem = overlapping(seed, design, kind)
        classifier = xc.PopulationClassifier(means, **given)
        labels, objective = enumerated(x, *problem)
        found = [classifier.predict_jointly(x, **options)]
        # The local search is usually right already; the bounds must be too, one node at a time.
        with monkeypatch.context() as patch:
            patch.setattr(joint, "_BLOCK", 1)
            patch.setattr(
                joint,
                "_improved",
                lambda root, rows, _, z: (z, joint._fitted(root, rows, z).cost[0]),
            )
            found.append(classifier.predict_jointly(x, **options))
        for result in found:
            assert result.optimal
            np.testing.assert_array_equal(result.labels, labels)
            np.testing.assert_allclose(result.objective, objective, rtol=1e-10)
        differs += np.any(classifier.predict(x, **options) != labels)
    assert differs  # or labelling the rows one at a time would pass


@pytest.mark.only("numpy-float32", "strict-float64", "torch-float64", "cupy")
@pytest.mark.parametrize("kind", ["error", "separate"])
def test_full_covariances_on_other_libraries(xp, kind):
    means, given, x, options, problem = overlapping(0, None, kind)
    result = xc.PopulationClassifier(xp.array(means), **given).predict_jointly(
        xp.array(x), **options
    )
    labels, objective = enumerated(x, *problem)
    np.testing.assert_array_equal(xp.host(result.labels), labels)
    np.testing.assert_allclose(xp.host(result.objective), objective, rtol=100 * xp.floor)


def triangle(seed, n, count=5):
    """Three populations 2σ apart in four variables, with n new rows."""
    rng = np.random.default_rng(seed)
    truth = 2**0.5 * np.eye(3, 4)
    means = truth + rng.normal(size=(3, 4)) / count**0.5
    x = truth[rng.integers(3, size=n)] + rng.normal(size=(n, 4))
    return xc.PopulationClassifier(means, covariance=np.eye(4), counts=[count] * 3), x


def objective_of(classifier, x, labels):
    of_means = from_counts(np.eye(4), classifier.counts)
    return stacked_misfit(x, labels, np.eye(4), classifier.means, of_means, None)[0]


@pytest.mark.parametrize("seed", range(3))
def test_25_rows_are_proved(seed):
    classifier, x = triangle(seed, 25)
    result = classifier.predict_jointly(x)
    assert result.optimal
    np.testing.assert_allclose(result.objective, objective_of(classifier, x, result.labels))
    assert result.objective <= objective_of(classifier, x, classifier.predict(x)) * (1 + 1e-12)


@pytest.mark.parametrize("max_nodes", [1, 2000])
def test_the_node_limit_gives_a_local_optimum_and_warns(max_nodes):
    classifier, x = triangle(0, 40, count=1)
    with pytest.warns(xc.NodeLimitWarning, match="max_nodes") as caught:
        result = classifier.predict_jointly(x, max_nodes=max_nodes)
    assert caught[0].filename == __file__
    assert not result.optimal
    np.testing.assert_allclose(result.objective, objective_of(classifier, x, result.labels))
    for move in np.eye(40, dtype=int)[::3]:
        for step in (1, 2):
            assert objective_of(classifier, x, (result.labels + step * move) % 3) > result.objective


def test_a_long_search_does_not_hold_every_labelling():
    classifier, x = triangle(0, 1000)
    with pytest.warns(xc.NodeLimitWarning):
        _, peak = with_peak_bytes(lambda: classifier.predict_jointly(x, max_nodes=200_000))
    assert peak < 50e6  # the labels of those nodes would take 800 MB


def test_invalid_rows_take_no_part():
    classifier, x = triangle(1, 6)
    holed = np.insert(x, 2, np.nan, axis=0)
    with pytest.raises(ValueError, match="row 2, column 0"):
        classifier.predict_jointly(holed)
    result, expected = (
        classifier.predict_jointly(holed, nan_policy="omit"),
        classifier.predict_jointly(x),
    )
    np.testing.assert_array_equal(result.labels, np.insert(expected.labels, 2, -1))
    np.testing.assert_allclose(result.objective, expected.objective)


def test_a_batch_with_a_direction_constant_within_classes_and_an_invalid_data_set():
    x = np.array([[-1.0, 0], [1, 0], [9, 0], [11, 0], [4, 1], [6, 1]])
    batch = np.stack([x, x * np.nan])
    classifier = xc.PopulationClassifier.from_samples(batch, list("aabbcc"), nan_policy="propagate")
    result = classifier.predict_jointly([[4.9, 0], [5.1, 0], [4.5, 0], [0, 1]])
    assert result.labels.tolist() == [list("aaac"), [None] * 4]
    _, among_two = enumerated(
        [[4.9], [5.1], [4.5]], [[2.0]], np.array([[0.0], [10]]), [[[1.0]]] * 2, None
    )
    np.testing.assert_allclose(result.objective, [among_two + 25 / 3, np.nan])
    assert pickle.loads(pickle.dumps(result)).optimal.tolist() == [True, False]


def test_one_row_and_none():
    classifier, x = triangle(2, 1)
    one, none = classifier.predict_jointly(x[0]), classifier.predict_jointly(x[:0])
    np.testing.assert_array_equal(one.labels, classifier.predict(x[0]), strict=True)
    np.testing.assert_allclose(one.objective, classifier.squared_distances(x).min())
    assert (none.labels.shape, none.objective, none.optimal) == ((0,), 0, True)
