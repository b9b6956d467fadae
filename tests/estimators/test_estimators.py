"""The estimators against scikit-learn, SciPy and the definitions."""

import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris, load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

import xcanon as xc
from benchmarks.accuracy import DATA, accuracy
from tests.support.geometry import close
from xcanon.estimators import (
    CanonicalTransformer,
    NearestManifoldClassifier,
    OutlierDetector,
    PopulationDiscriminant,
)

X, Y = load_iris(return_X_y=True)
MIX = np.random.default_rng(0).standard_normal((4, 4)) * [1e-6, 1, 1e3, 1e6]


def whitened(x, fitted):
    root = np.linalg.cholesky(np.cov(fitted.T))
    return np.linalg.solve(root, (x - fitted.mean(axis=0)).T).T


@pytest.mark.parametrize("name", DATA)
def test_untuned_manifolds_keep_up_with_lda(name):
    target = 96.5 if name == "digits" else accuracy(LinearDiscriminantAnalysis, name, 2) - 1
    assert accuracy(NearestManifoldClassifier, name, 1 if name == "digits" else 2) >= target


@pytest.mark.parametrize("shrinkage", [0, 0.2])
def test_distances_to_manifolds_are_the_residuals_of_pca_in_the_pooled_metric(shrinkage):
    within = sum(49 * np.cov(X[code == Y].T) for code in range(3))
    root = np.linalg.cholesky((within + shrinkage * np.diag(150 * X.var(axis=0))) / 147)
    z = np.linalg.solve(root, X.T).T
    fits = [PCA(2).fit(z[code == Y]) for code in range(3)]
    expected = [((z - pca.inverse_transform(pca.transform(z))) ** 2).sum(axis=1) for pca in fits]
    model = NearestManifoldClassifier(2, shrinkage=shrinkage).fit(X, Y)
    assert_allclose(model.squared_distances(X), np.transpose(expected), rtol=1e-9)
    assert not hasattr(model, "predict_proba")


def test_the_inner_scores_are_those_of_refitting_each_dimension():
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    model = NearestManifoldClassifier(cv=folds).fit(X, Y)
    scores = [cross_val_score(NearestManifoldClassifier(r), X, Y, cv=folds) for r in range(4)]
    assert_allclose(model.cv_scores_, np.mean(scores, axis=1))


def test_ties_go_to_the_smallest_dimension():
    model = NearestManifoldClassifier().fit(
        X[:100] * [1, 1, 1, 0] + 99 * (Y[:100, None] > 0), Y[:100]
    )
    assert model.cv_scores_[:2].tolist() == [1, 1]
    assert model.n_components_ == 0


def test_no_manifold_outgrows_its_class_or_fills_the_span():
    x = np.c_[X, X[:, 0] + X[:, 1], np.ones(150)][:102]
    assert NearestManifoldClassifier(9).fit(x, Y[:102]).dims_.tolist() == [3, 3, 1]


def test_weights_that_sum_to_one_give_the_same_manifolds():
    weighted = NearestManifoldClassifier().fit(X, Y, np.full(150, 1 / 150))
    assert_allclose(weighted.cv_scores_, NearestManifoldClassifier().fit(X, Y).cv_scores_)


def test_manifolds_on_wide_data():
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    x = rng.standard_normal((60, 3000)) + y[:, None] * rng.standard_normal(3000)
    assert NearestManifoldClassifier().fit(x[:30], y[:30]).score(x[30:], y[30:]) == 1


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (NearestManifoldClassifier(1, shrinkage=0), "decision_function"),
        (PopulationDiscriminant(), "predict_proba"),
        (OutlierDetector(novelty=True), "score_samples"),
        (CanonicalTransformer("canonical"), "transform"),
    ],
)
def test_coordinates_and_redundant_features_do_not_matter(model, method):
    moved = np.c_[(X + 100) @ MIX, X[:, 0], np.ones(150)]
    expected = getattr(model.fit(X, Y), method)(X)
    assert_allclose(getattr(model.fit(moved, Y), method)(moved), expected, rtol=1e-6, atol=1e-8)


def test_probabilities_are_student_t_with_the_fitted_frequencies():
    x, y = X[:110], Y[:110]
    classes = [x[y == code] for code in range(3)]
    within, df = sum((len(rows) - 1) * np.cov(rows.T) for rows in classes), 110 - 3 - 4 + 1
    joint = [
        len(rows)
        * stats.multivariate_t(rows.mean(axis=0), within * (1 + 1 / len(rows)) / df, df).pdf(X)
        for rows in classes
    ]
    model = PopulationDiscriminant().fit(x, y)
    assert_allclose(model.predict_proba(X), (joint / np.sum(joint, axis=0)).T, rtol=1e-8)
    assert_array_equal(model.predict(X), np.argmax(joint, axis=0))
    counted = PopulationDiscriminant(priors=pd.Series(y).value_counts(ascending=True)).fit(x, y)
    assert_allclose(counted.priors_, np.array([50, 50, 10]) / 110)


def test_the_limits_are_those_of_the_beta_and_f_laws():
    x, n, p = X[:50], 50, 4
    squares = (whitened(X, x) ** 2).sum(axis=1)
    own, limit = (
        OutlierDetector(0.1),
        (n - 1) ** 2 / n * stats.beta(p / 2, (n - p - 1) / 2).isf(0.1),
    )
    assert_array_equal(own.fit_predict(x), np.where(squares[:n] > limit, -1, 1))
    assert_allclose(own.limit_, limit)
    law = stats.f(p, n - p, scale=p * (n * n - 1) / (n * (n - p)))
    new = OutlierDetector(0.1, novelty=True).fit(x)
    assert_allclose(new.limit_, law.isf(0.1))
    assert_allclose(new.score_samples(X), law.logsf(squares))
    assert not hasattr(own, "predict") and not hasattr(new, "fit_predict")


def test_a_broken_relation_is_always_flagged():
    x = np.c_[X, X[:, 0] + X[:, 1]]
    middle = x.mean(axis=0)
    rows = [middle, middle + 1e-6 * np.eye(5)[4]]
    assert OutlierDetector(1e-9, novelty=True).fit(x).predict(rows).tolist() == [1, -1]


def test_whitened_coordinates_and_their_inverse():
    model = CanonicalTransformer().fit(X[::2])
    assert_allclose(model.transform(X), whitened(X, X[::2]), atol=1e-12)
    assert_allclose(model.inverse_transform(whitened(X, X[::2])), X)


def test_canonical_coordinates_have_a_column_for_each_dimension():
    x = np.c_[X, X[:, 0] - X[:, 1]]
    model = CanonicalTransformer("canonical").set_output(transform="pandas")
    w = model.fit_transform(x)
    assert list(w) == [f"canonicaltransformer{at}" for at in range(4)]
    assert_allclose(w.T @ w, np.eye(4), atol=1e-12)
    assert_allclose(model.inverse_transform(w), x, atol=1e-12)


@pytest.mark.parametrize("size", [1, 400])  # rows that wait, and rows enough for summaries
def test_partial_fit_is_the_fit_of_all_the_rows_so_far(size):
    x = np.random.default_rng(0).standard_normal((150 * size, 4)) @ MIX + 1e3 * abs(MIX[0])
    model = CanonicalTransformer().partial_fit(x[:1])
    with pytest.raises(NotFittedError):
        model.transform(x)
    for start, stop in [(1, 60 * size), (60 * size, 61 * size), (61 * size, 150 * size)]:
        model = pickle.loads(pickle.dumps(model)).partial_fit(x[start:stop])
        assert model.n_samples_seen_ == stop
        assert_allclose(model.transform(x[:9]), whitened(x[:9], x[:stop]), atol=1e-8)
    assert model.fit(x[:20]).partial_fit(x[20:30]).n_samples_seen_ == 30
    assert model.partial_fit(x[:5], sample_weight=np.zeros(5)).n_samples_seen_ == 30
    assert model.fit(x[:20]).partial_fit(x[:5], sample_weight=np.zeros(5)).n_samples_seen_ == 20


def continued():
    x = np.random.default_rng(1).standard_normal((60, 3))
    return {
        "units": np.c_[x, x[:, 0] + 1e-4 * x[:, 1] ** 2] * [1e-200, 1, 1e200, 1],
        "dependent": np.c_[np.full(60, 0.1), x + 1e3, x[:, 0] + x[:, 1], np.zeros(60)],
        "dependent at first": np.c_[x, np.where(np.arange(60) < 58, x[:, 0], 0)],
        "tied": np.r_[x[:50], np.repeat(x[50:52], 5, axis=0)],
        "timestamps": (1000 * x).astype(int) + 17 * 10**17,
        "float32": np.c_[x, x[:, 0] + x[:, 1]].astype("f4") + 10,
        "constant at first": np.c_[x, 1e9 + np.r_[30 * np.arange(58), 1e4, 2e4]].astype("f4"),
        "wide": np.random.default_rng(1).standard_normal((60, 70)),
    }


@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize(
    "options", [{}, {"ridge": 0.01}, {"ridge": 1e9}, {"coordinates": "canonical"}]
)
@pytest.mark.parametrize("name", continued())
def test_partial_fit_goes_on_from_a_fit(name, options):
    x = continued()[name]
    for weights in (None, np.arange(60) % 3):
        parts = (None, None) if weights is None else np.split(weights, [58])
        model = CanonicalTransformer(**options).fit(x[:58], sample_weight=parts[0])
        model = pickle.loads(pickle.dumps(model)).partial_fit(x[58:], sample_weight=parts[1])
        whole = xc.fit(x, weights=weights, ridge=model.ridge)
        assert (model.rank_, model.n_samples_seen_) == (whole.rank, 60)
        expected = whole.whiten(x)
        if model.coordinates == "canonical":
            expected = whole.canonical_form(x)[:, : whole.rank]
        close(model.transform(x), expected, 1e-4 if x.dtype == "f4" else 1e-10)


@pytest.mark.parametrize("name", ["ridge", "rtol"])
def test_partial_fit_refuses_an_option_that_has_changed(name):
    model = CanonicalTransformer().fit(X).set_params(**{name: 0.01})
    with pytest.raises(ValueError, match=rf"`{name}` was .* and is now 0\.01"):
        model.partial_fit(X)
    assert model.fit(X).partial_fit(X).n_samples_seen_ == 300


@pytest.mark.parametrize("offset", [0, 1e15])
def test_a_fit_of_whitened_coordinates_keeps_none_of_its_rows(offset):
    x = np.random.default_rng(0).standard_normal((200, 4)) + np.array([0, 0, 0, offset])
    stored = pickle.dumps(CanonicalTransformer().fit(x))
    assert not any(entry.tobytes() in stored for entry in x[:, :3].flat)


def test_canonical_coordinates_take_weights_as_rows_repeated_in_place():
    counts = np.arange(150) % 4
    weighted = CanonicalTransformer("canonical").fit(X, sample_weight=counts)
    repeated = CanonicalTransformer("canonical").fit(np.repeat(X, counts, axis=0))
    close(weighted.transform(X), repeated.transform(X), 1e-12)


def test_each_column_of_a_table_keeps_its_precision():
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "sum": (X[:, 0] + X[:, 1]).astype("f4")})
    assert CanonicalTransformer().fit(table).rank_ == 2


@pytest.mark.parametrize("last", [NearestManifoldClassifier(1), PopulationDiscriminant()])
def test_a_search_over_a_pipeline_of_nullable_tables(last):
    wine = load_wine(as_frame=True)
    x, y = wine.data.convert_dtypes(), wine.target.map(dict(enumerate("cab"))).astype("category")
    pipeline = make_pipeline(CanonicalTransformer(), last).set_output(transform="pandas")
    grid = {"canonicaltransformer__coordinates": ["whitened", "canonical"]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(x, y)
    assert search.best_score_ > 0.9
    assert search.classes_.tolist() == ["a", "b", "c"]


def test_polars_and_nullable_labels_keep_their_kind():
    table = pl.DataFrame(X, schema=list("abcd"), orient="row")
    for y in (pd.Series(Y, dtype="Int64"), pl.Series(Y)):
        labels = NearestManifoldClassifier().fit(table, y).predict(table)
        assert labels.dtype.kind == "i" and np.mean(labels == Y) > 0.95


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (CanonicalTransformer("canonical", ridge=0.1), X, Y, "not defined with a `ridge`"),
        (CanonicalTransformer("oriented"), X, Y, "`coordinates`"),
        (CanonicalTransformer(), pd.DataFrame({"a": [1, 2], "b": [3, None]}), None, "column 'b'"),
        (NearestManifoldClassifier(-1), X, Y, "n_components"),
        (NearestManifoldClassifier("all"), X, Y, "n_components"),
        (NearestManifoldClassifier(max_components=-1), X, Y, "max_components"),
        (NearestManifoldClassifier(shrinkage=np.nan), X, Y, "shrinkage"),
        (NearestManifoldClassifier(cv=1), X, Y, "cv"),
        (NearestManifoldClassifier(1, cv="five"), X, Y, "cv"),
        (NearestManifoldClassifier(), X[:9], Y[:9], "only one class"),
        (PopulationDiscriminant(priors=[1, 1]), X, Y, "`priors` must have shape"),
        (OutlierDetector(5), X, Y, "`alpha`"),
        (OutlierDetector(), np.ones((9, 2)), None, "no law"),
    ],
)
def test_bad_arguments(model, x, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("estimators", "sklearn", "sklearn"), ("plot", "matplotlib", "plot")],
)
def test_a_missing_extra_is_named(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"xcanon.{name}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"xcanon.{name} needs .*\[{extra}\]"):
        importlib.import_module(f"xcanon.{name}")


@pytest.mark.parametrize("p", [6, 140])
def test_shrinkage_adds_a_share_of_each_total_variance(p):
    """With 140 features the covariance is never formed."""
    rng, codes = np.random.default_rng(0), np.arange(30) % 3
    x, new = rng.normal(size=(2, 30, p)) + 2 * rng.normal(size=(3, p))[codes]
    weights = rng.integers(1, 4, size=30)
    rows, own = np.repeat(x, weights, axis=0), np.repeat(codes, weights)
    means = np.stack([rows[own == code].mean(axis=0) for code in range(3)])
    residuals, totals = rows - means[own], np.sum((rows - rows.mean(axis=0)) ** 2, axis=0)
    covariance = (residuals.T @ residuals + 0.2 * np.diag(totals)) / (len(rows) - 3)
    gaps = new[:, None] - means
    model = NearestManifoldClassifier(0, shrinkage=0.2).fit(x, codes, weights)
    expected = np.vecdot(gaps, gaps @ np.linalg.inv(covariance))
    np.testing.assert_allclose(model.squared_distances(new), expected, rtol=1e-10)


@pytest.mark.parametrize(
    "kind", [CanonicalTransformer, NearestManifoldClassifier, PopulationDiscriminant]
)
def test_masked_entries_are_refused_as_missing(kind):
    x, y = np.ma.array(np.random.default_rng(0).normal(size=(20, 2))), np.arange(20) % 2
    kind().fit(x, y)
    x[3, 1] = np.ma.masked
    with pytest.raises(ValueError, match=r"masked entry at \(3, 1\)"):
        kind().fit(x, y)


@pytest.mark.parametrize("option", ["n_components", "max_components", "shrinkage"])
def test_an_option_of_the_wrong_type_is_a_type_error_and_a_value_error(option):
    with pytest.raises(TypeError, match=option) as caught:
        NearestManifoldClassifier(**{option: [1]}).fit(X, Y)
    assert isinstance(caught.value, ValueError)
