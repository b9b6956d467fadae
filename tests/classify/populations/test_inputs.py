"""What `PopulationClassifier` accepts, what it refuses, and the labels that it gives back."""

import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import polars as pl
import pytest

import xcanon as xc
from tests.support.libraries import UNCOMPILED

Classifier = xc.PopulationClassifier
MEANS = np.array([[0.0, 0.0], [4.0, 0.0], [0.0, 4.0], [4.0, 4.0]])
EYE, SQUARE = np.eye(2), xc.two_way_design(2, 2)
X = np.array([[0.0, 1.0], [1.0, 0.0], [0.5, 0.0], [9.0, 8.0], [8.0, 9.5], [9.0, 9.0]])
CODES = np.array([0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"means": MEANS[0]}, r"`means` must have shape \(\.\.\., c, p\).*means\[:, None\]"),
        ({"means": MEANS[:0]}, "`means` must have shape"),
        ({"means": np.add(MEANS, [0, np.inf])}, "`means` is not finite at row 0, column 1"),
        ({"covariance": None}, "`covariance` is None.*from_samples"),
        ({"covariance": np.eye(3)}, r"`covariance` must end in shape \(2, 2\)"),
        ({"covariance": np.ones((2, 2))}, "`covariance` is not positive definite"),
        ({"covariance": [EYE, -EYE]}, r"`covariance\[1\]` is not positive definite"),
        ({"covariance": [[1, 0.5], [0, 1]]}, "`covariance` is not symmetric"),
        ({"covariance": [EYE] * 2, "counts": np.ones((3, 4))}, "do not broadcast.*`counts` has"),
        ({"counts": [1, 2]}, r"`counts` must have shape \(\.\.\., 4\)"),
        ({"counts": [1, -2, 1, 1]}, r"`counts\[1\]` must be a number and not negative; got -2"),
        ({"counts": [1, 1, np.nan, 1]}, r"`counts\[2\]` must be a number.*nan"),
        ({"counts": [[1] * 4, [0] * 4]}, "`counts` is all 0 in data set 1"),
        ({"counts": [1] * 4, "mean_covariances": [EYE] * 4}, "not both"),
        ({"mean_covariances": EYE}, r"`mean_covariances` must have shape \(\.\.\., 4, 2, 2\)"),
        ({"mean_covariances": [EYE] * 3 + [0 * EYE]}, r"`mean_covariances\[3\]` is not positive"),
        ({"design": SQUARE.T}, r"`design` must have shape \(4, q\)"),
        ({"design": np.ones(4)}, r"`design` must have shape \(4, q\)"),
        ({"design": SQUARE * np.nan}, r"`design\[0, 0\]` is not finite"),
        ({"design": SQUARE, "counts": [0] * 4}, "`counts` is all 0"),
        ({"rtol": 2}, "`rtol`"),
    ],
)
def test_bad_parameters(change, message):
    with pytest.raises(ValueError, match=message):
        Classifier(**{"means": MEANS, "covariance": EYE, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[:, 0]}, r"x\[:, None\]"),
        ({"x": np.where(X == 9.5, np.nan, X)}, "row 4, column 1"),
        ({"x": np.where(X == 9.5, np.inf, X), "covariance": EYE}, "row 4, column 1"),
        ({"groups": CODES[1:]}, "one label for each of the 6 rows"),
        ({"groups": ["a", "b", None, "a", "b", "a"]}, "missing label"),
        ({"groups": np.arange(6)}, "no more rows than classes.*give `covariance`"),
        ({"weights": np.full(6, 1 / 6)}, "no more rows than classes.*frequencies"),
        ({"weights": 0 * CODES, "covariance": EYE}, "`weights` is all 0"),
        ({"design": SQUARE}, "empty cells.*`n_groups`"),
        ({"covariance": np.zeros((2, 2))}, "`covariance` is not positive definite"),
        ({"x": [X] * 2, "covariance": [EYE] * 3}, "do not broadcast"),
        ({"ridge": -1}, "`ridge`"),
        ({"nan_policy": "drop"}, "`nan_policy`"),
    ],
)
def test_bad_samples(change, message):
    with pytest.raises(ValueError, match=message):
        Classifier.from_samples(**{"x": X, "groups": CODES, **change})


@pytest.mark.parametrize(
    "method", ["squared_distances", "predict", "predict_proba", "predict_jointly"]
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((2, 3))}, "`x` must have 2 columns"),
        ({"x": 1.0}, "`x` must have 2 columns"),
        ({"x": np.ones(5)}, r"`x` must have 2 columns.*got shape \(5,\)"),
        ({"x": [[[0, 0]], [[0, np.inf]]]}, "inf in data set 1 at row 0, column 1"),
        ({"count": 0}, "`count` must be positive"),
        ({"count": np.nan}, "`count` must be positive"),
        ({"count": [1, 2]}, "`count` must be one number"),
        ({"error_covariance": np.ones(2)}, "`error_covariance` must end in shape"),
        ({"error_covariance": [[1, 2], [2, 1]]}, "not positive semidefinite"),
        ({"error_covariance": -EYE}, "not positive semidefinite"),
        ({"nan_policy": None}, "`nan_policy`"),
    ],
)
def test_bad_rows_and_options(method, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(Classifier(MEANS, covariance=EYE), method)(**{"x": X, **change})


def test_other_refusals():
    classifier = Classifier(MEANS, covariance=EYE)
    for priors, message in [([1, 1], "shape"), ([1, -1, 1, 1], "got -1"), ([0] * 4, "all 0")]:
        with pytest.raises(ValueError, match=f"`priors.*{message}"):
            classifier.predict_proba(X, priors=priors)
    for max_nodes, error in ((0, ValueError), (2.5, TypeError), ("many", TypeError)):
        with pytest.raises(error, match="`max_nodes`"):
            classifier.predict_jointly(X, max_nodes=max_nodes)
    with pytest.raises(ValueError, match="pooled covariance is singular"):
        Classifier.from_samples(X[:, [0, 0]], CODES).as_manifolds()
    with pytest.raises(TypeError, match="complex"):
        classifier.predict(X * 1j)
    with pytest.raises(TypeError, match=r"`rows`.*integer"):
        xc.two_way_design(2.0, 3)
    with pytest.raises(ValueError, match=r"`columns`.*at least 1"):
        xc.two_way_design(2, 0)


def test_a_result_beyond_memory_is_refused():
    many = Classifier(np.arange(100_000.0)[:, None], covariance=[[1.0]])
    for method in (many.squared_distances, many.predict_proba):
        with pytest.raises(MemoryError, match="Use `predict`"):
            method(np.broadcast_to(0.0, (10**7, 1)))
    with pytest.raises(MemoryError, match="Use `predict`"):
        many.as_manifolds()


@pytest.mark.parametrize(
    ("classes", "none"),
    [
        (np.array([3, 7]), -1),
        (np.array([-1, 1]), -2),
        (np.array([-128, 1], np.int8), -129),
        (np.array([0, 255], np.uint8), -1),
        (np.array([0, 5], np.uint64), -1),
        (np.array([0, 2**64 - 1], np.uint64), None),
        (np.array([False, True]), -1),
        (np.array([0.5, 2.0]), np.nan),
        (np.array(["a", "b"]), None),
        (np.array(["a", "b"], object), None),
        (np.array(["2020-01-01", "2021-01-01"], "M8[ns]"), np.datetime64("NaT", "ns")),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
def test_labels_come_back_as_they_went_in(classes, none):
    groups = classes[1 - CODES]
    classifier = Classifier.from_samples(X, groups)
    np.testing.assert_array_equal(classifier.classes, classes, strict=True)
    np.testing.assert_array_equal(classifier.predict(X), groups, strict=True)
    labels = classifier.predict([X[0], [np.nan, 0]], nan_policy="propagate")
    assert labels[0] == groups[0]
    np.testing.assert_equal(labels[1], none)


@pytest.mark.only("strict-float64", "torch-float64", "cupy")
def test_only_numbers_are_labels_on_the_device(xp):
    numbered, named = (Classifier.from_samples(xp.array(X), g) for g in (CODES + 5, list("aaabbb")))
    np.testing.assert_array_equal(xp(numbered.predict, X), CODES + 5)
    np.testing.assert_array_equal(xp.host(numbered.classes), [5, 6])
    assert named.predict(xp.array(X)).tolist() == list("aaabbb")
    holed = np.where(X == 9.5, np.nan, X)
    np.testing.assert_array_equal(
        xp(numbered.predict, holed, nan_policy="omit"), [5, 5, 5, 6, -1, 6]
    )


@pytest.mark.only(*UNCOMPILED)
def test_results_follow_the_rows(xp):
    classifier = Classifier(MEANS + 1e9, covariance=EYE)  # float64, on the host
    x = xp.stored([[1e9, 1e9], [np.nan, 0.0]])
    squares = xp(classifier.squared_distances, x, nan_policy="propagate")
    np.testing.assert_allclose(squares, [[0, 16, 16, 32], [np.nan] * 4], atol=16 * xp.floor)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_tables_are_matched_by_name(table):
    frame, swapped = table({"a": X[:, 0], "b": X[:, 1]}), table({"b": X[:, 1], "a": X[:, 0]})
    covariance = table({"b": [9.0, 1.0], "a": [1.0, 2.0]})
    classifier = Classifier.from_samples(frame, CODES, covariance=covariance)
    expected = Classifier.from_samples(X, CODES, covariance=[[2, 1], [1, 9]]).squared_distances(X)
    np.testing.assert_allclose(classifier.squared_distances(swapped), expected)
    np.testing.assert_array_equal(Classifier(frame, covariance=EYE).predict(swapped), np.arange(6))
    with pytest.raises(ValueError, match=r"lacks the fitted columns \['b'\]"):
        classifier.predict(table({"a": X[:, 0], "c": X[:, 1]}))


def test_a_row_of_a_table_and_tables_of_covariances_are_matched_by_name():
    frame, matrix = pd.DataFrame(X, columns=["a", "b"]), np.array([[2.0, 1.0], [1.0, 9.0]])
    table = pd.DataFrame(matrix, columns=["a", "b"])
    mirrored, swapped = table.iloc[::-1, ::-1], frame[["b", "a"]]
    gaps = X[:, None] - X[:2]
    expected = np.sum(gaps @ np.linalg.inv(2 * matrix) * gaps, axis=-1)
    for classifier in (
        Classifier(frame[:2], covariance=matrix, counts=[1, 1]),
        Classifier(X[:2], covariance=table, counts=[1, 1]),
        Classifier.from_samples(X[:2], [0, 1], covariance=table),
        Classifier(frame[:2], covariance=matrix, mean_covariances=[mirrored, table]),
        Classifier(X[:2], covariance=matrix, mean_covariances=[table, mirrored]),
    ):
        np.testing.assert_allclose(classifier.squared_distances(swapped), expected, atol=1e-12)
        np.testing.assert_allclose(classifier.squared_distances(swapped.iloc[3]), expected[3])


def test_a_series_of_priors_or_counts_is_matched_to_the_classes():
    groups = pd.Series(list("aabbbb"))
    sizes = groups.value_counts()  # "b" comes first
    classifier = Classifier.from_samples(X, groups)
    expected = classifier.predict_proba(X, priors=[2, 4])
    for priors in (sizes, pd.Series([2, 4])):
        np.testing.assert_array_equal(classifier.predict_proba(X, priors=priors), expected)
    means = pd.DataFrame(X).groupby(groups).mean()
    np.testing.assert_array_equal(Classifier(means, covariance=EYE, counts=sizes).counts, [2, 4])
    with pytest.raises(ValueError, match=r"`counts` is a series with index \['b', 'a'\]"):
        Classifier(means.to_numpy(), covariance=EYE, counts=sizes)

    points = xc.ManifoldClassifier(np.zeros((2, 2, 0)), covariance=EYE)
    scores = points.log_scores(X[0], spread=1, priors=pd.Series({1: 4, 0: 2}))
    np.testing.assert_allclose(scores[1] - scores[0], np.log(2))


def test_a_data_set_that_omission_empties_leaves_the_others_alone():
    batch = np.stack([X, X * np.nan])
    classifier = Classifier.from_samples(batch, CODES, nan_policy="omit")
    np.testing.assert_array_equal(classifier.predict(X), [CODES, [-1] * 6])
    assert np.isnan(classifier.fitted_means[1]).all()
    alone = Classifier.from_samples(X, CODES).predict_proba(X)
    np.testing.assert_allclose(classifier.predict_proba(X), [alone, alone * np.nan])
    vector = np.r_[X[0], classifier.means[0].ravel()]
    np.testing.assert_array_equal(classifier.as_manifolds().predict(vector), [0, -1])


def test_the_record_is_immutable_and_pickles():
    means, counts = MEANS.copy(), np.ones(4)
    classifier = Classifier(means, covariance=EYE, counts=counts)
    expected = classifier.predict_proba(X)
    members = ("means", "fitted_means", "counts", "covariance", "classes")
    for array in (means, counts, *(getattr(classifier, name) for name in members)):
        array[...] = 7
    with pytest.raises(FrozenInstanceError):
        classifier.columns = ("a", "b")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict_proba(X), expected)
    assert repr(classifier) == "PopulationClassifier(c=4, p=2, covariance='known')"
    batched = Classifier.from_samples([X] * 3, CODES)
    assert repr(batched) == "PopulationClassifier(c=2, p=2, covariance='estimated', batch=(3,))"
