"""Tables give what their arrays give, in every public function; and results become tables."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist, squareform

import xcanon as xc

rng = np.random.default_rng(0)
X = np.c_[rng.normal(size=24), rng.integers(0, 50, 24), rng.integers(0, 2, 24), rng.normal(size=24)]
Y, WEIGHTS, GROUPS = rng.normal(size=(24, 2)), rng.integers(1, 4, 24), np.array(list("bac") * 8)
NAMES = list("pqrs")


def in_pandas(array, names=NAMES):
    """Nullable or categorical, with an index that is no position."""
    index = np.arange(len(array))[::-1] + 7
    if array.ndim == 2:
        return pd.DataFrame(array, index, names[: array.shape[1]]).convert_dtypes()
    return pd.Series(array, index, "category" if array.dtype.kind == "U" else None).convert_dtypes()


def in_polars(array, names=NAMES):
    if array.ndim == 2:
        return pl.DataFrame(array, schema=names[: array.shape[1]], orient="row")
    return pl.Series(
        array.tolist(), dtype=pl.Enum(list("cba")) if array.dtype.kind == "U" else None
    )


def arguments(convert=None):
    """As tables, `new` and `covariance` have their columns in reverse."""
    same = {"x": X, "y": Y, "g": GROUPS, "w": WEIGHTS, "means": X[:3], "labels": WEIGHTS - 1}
    if convert is None:
        return SimpleNamespace(**same, new=X[::-1] + 1, covariance=np.cov(X.T), sets=[[0, 1], [3]])
    return SimpleNamespace(
        **{name: convert(array) for name, array in same.items()},
        new=convert(X[::-1, ::-1] + 1, NAMES[::-1]),
        covariance=convert(np.cov(X.T)[::-1, ::-1], NAMES[::-1]),
        sets=[["p", "q"], ["s"]],
    )


def populations(a, **options):
    return xc.PopulationClassifier.from_samples(a.x, a.g, weights=a.w, **options)


def manifolds(a):
    return xc.ManifoldClassifier(Y[:12].reshape(3, 4, 2), offsets=a.means, covariance=np.eye(4))


ALONE = "canonical_form projection squared_distances centered_leverage rank whiten center stepwise "
ALONE += "contributions mardia henze_zirkler outliers hotelling"
SECOND = {
    "g": "center scatter group_distances manova discriminant",
    "y": "affine_map equivalent linear_test canonical_correlations",
    "new": "hotelling outliers pairwise_mahalanobis",
    "sets": "block_form",
}
CALLS = {
    **{f: lambda a, f=f: getattr(xc, f)(a.x, weights=a.w) for f in ALONE.split()},
    **{
        f"{f}-{second}": lambda a, f=f, second=second: getattr(xc, f)(a.x, getattr(a, second))
        for second, functions in SECOND.items()
        for f in functions.split()
    },
    "fit": lambda a: xc.fit(a.x).whiten(a.new),
    "fit_chunks": lambda a: xc.fit_chunks([a.x, a.new], weights=[a.w, a.w]).covariance,
    "covariance": lambda a: xc.pairwise_mahalanobis(a.x, covariance=a.covariance),
    "covariates": lambda a: xc.manova(a.x, a.g, covariates=a.y, column_sets=a.sets),
    "transform": lambda a: xc.discriminant(a.x, a.g).transform(a.new),
    "match": lambda a: xc.match([a.x, a.new], [a.x]),
    "predict": lambda a: populations(a).predict(a.new),
    "predict_proba": lambda a: populations(a, covariance=a.covariance).predict_proba(a.new),
    "decide": lambda a: manifolds(a).decide(a.new),
    "nearest_points": lambda a: manifolds(a).nearest_points(a.new, a.labels),
}


def arrays_of(result):
    fields = [result] if hasattr(result, "shape") else vars(result).values()
    return [field for field in fields if hasattr(field, "shape")]


@pytest.mark.parametrize("convert", [in_pandas, in_polars])
@pytest.mark.parametrize("name", CALLS)
def test_tables_give_what_arrays_give(name, convert):
    results = [arrays_of(CALLS[name](given)) for given in (arguments(convert), arguments())]
    assert results[0]
    for ours, expected in zip(*results, strict=True):
        if expected.dtype.kind == "f":
            assert_allclose(ours, expected, rtol=1e-9, atol=1e-10)
        else:
            assert_array_equal(ours, expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_null_is_reported_by_the_name_of_its_column(name):
    given = arguments(in_pandas)
    given.x.iloc[5, 1] = given.new.iloc[5, 2] = pd.NA
    with pytest.raises(ValueError, match="column 'q'"):
        CALLS[name](given)


def test_one_row_of_a_table_is_matched_by_name():
    given = arguments(in_pandas)
    for classifier in (populations(given), manifolds(given)):
        expected = classifier.squared_distances(X[-1] + 1)
        assert_allclose(classifier.squared_distances(given.new.iloc[0]), expected)


def test_a_polars_series_is_refused_with_remedies_that_work_on_it():
    new, one, three = pl.Series(X[0, :3]), xc.fit(X[:, :1]), xc.fit(X[:, :3])
    with pytest.raises(ValueError, match=r"`new.to_frame\(\)` or `\[new\]`"):
        xc.outliers(three, new)
    assert_allclose(one.whiten(new.to_frame()), one.whiten(X[0, :3, None]))
    assert_allclose(three.whiten([new]), three.whiten(X[:1, :3]))


def test_tables_and_their_rows_are_matched_at_any_depth_of_a_list():
    table = pd.DataFrame(X, columns=NAMES)
    turned, whitener, z = table[list("rspq")], xc.fit(table), xc.whiten(X)
    assert_allclose(whitener.whiten([X, turned]), [z, z], atol=1e-12)
    assert_allclose(xc.whiten([[table], [turned]]), [[z], [z]], atol=1e-12)
    assert_allclose(whitener.whiten([turned.iloc[0], pd.Series(X[1])]), z[:2], atol=1e-12)


def test_both_axes_of_a_covariance_are_matched_by_name():
    table, order = pd.DataFrame(X, columns=NAMES), list("rspq")
    covariance, expected = table.cov(), squareform(pdist(X, "mahalanobis"))
    turned = covariance.loc[order, order]
    unlabelled = in_polars(turned.to_numpy(), order)
    for each in (
        [turned, covariance, unlabelled, covariance[order], covariance.loc[order]],
        [covariance.to_numpy(), turned, pa.table(unlabelled.to_dict(as_series=False))],
        [table.assign(t=Y[:, 0])[["t", *order]].cov()],
    ):
        found = xc.pairwise_mahalanobis(table, covariance=each)
        assert_allclose(found, [expected] * len(each), atol=1e-12)
    assert_allclose(xc.pairwise_mahalanobis(X, covariance=[covariance, turned])[1], expected)
    assert_allclose(xc.pairwise_mahalanobis(X, table, covariance=turned), expected, atol=1e-12)


def test_categories_are_labels_and_not_measurements():
    codes = pd.Series(WEIGHTS - 1, dtype="category")
    for weights in (codes, codes.array, [codes]):
        with pytest.raises(TypeError, match="`weights` is categorical"):
            xc.fit(X, weights=weights)
    points = manifolds(arguments()).nearest_points
    assert_array_equal(points(X, codes), points(X, WEIGHTS - 1))


def test_priors_indexed_by_class_are_matched_by_label():
    given = arguments()
    posterior, priors = populations(given).predict_proba, pd.Series({"c": 5, "a": 1, "b": 2})
    assert_allclose(posterior(X, priors=priors), posterior(X, priors=[1, 2, 5]))
    scores, priors = manifolds(given).log_scores, priors.set_axis([2, 0, 1])
    assert_allclose(scores(X, spread=1, priors=priors), scores(X, spread=1, priors=[1, 2, 5]))


def test_results_name_their_columns():
    x, y = in_polars(X), in_pandas(Y, ["u", "v"])
    pairs, fitted = xc.canonical_correlations(x, y), xc.affine_map(x, y)
    assert pairs.x_columns == fitted.source_columns == xc.scatter(x, GROUPS).columns == (*NAMES,)
    assert pairs.y_columns == fitted.target_columns == ("u", "v")


@pytest.mark.parametrize(
    ("library", "kind"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame), ("pyarrow", pa.Table)]
)
def test_column_sets_are_rows_of_the_table(library, kind):
    result = xc.manova(in_pandas(X), GROUPS, column_sets=[["p", "q"], [3]], n_resamples=9, rng=0)
    table = result.to_table(library)
    assert isinstance(table, kind)
    assert np.asarray(table["column_set"]).tolist() == ["p, q", "s"]
    assert_array_equal(table["fwer_pvalue"], result.fwer_pvalue)


@pytest.mark.only("numpy-float64", "strict-float32", "jax-float32", "cupy-float32")
def test_each_batch_axis_is_a_column(xp):
    result = xc.manova(xp.array(np.random.default_rng(1).normal(size=(2, 3, 24, 2))), GROUPS)
    table = result.to_table().set_index(["data_set_0", "data_set_1"])
    fields = ["statistic", "f", "df1", "df2", "pvalue", "log_pvalue", "rank", "count"]
    assert list(table) == [*fields, "partial_eta_squared"]
    assert_array_equal(table["pvalue"].unstack(), xp.host(result.pvalue))


def test_the_other_results_as_tables():
    x = in_pandas(X)
    assert list(xc.mardia(x).to_table()["kurtosis"]) == [xc.mardia(x).kurtosis]
    assert list(xc.henze_zirkler([X, X]).to_table()["data_set"]) == [0, 1]
    pairs = xc.canonical_correlations(x, Y)
    assert_array_equal(pairs.to_table()["correlation"], pairs.correlations)
    shares = xc.contributions(x).to_table().set_index("variable")["share"]
    assert_allclose(shares[NAMES], 1 / np.diag(np.linalg.inv(np.corrcoef(X.T))))
    found = xc.outliers(x, X.mean(axis=0) + 500 * np.eye(4)[[3, 1]]).to_table()
    assert list(found["row"]) == [0, 1] and list(found["variable"]) == ["s", "q"]


def test_a_missing_or_unknown_table_library_is_named(monkeypatch):
    result = xc.mardia(X)
    with pytest.raises(ValueError, match="`library`"):
        result.to_table("excel")
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ModuleNotFoundError, match="needs polars"):
        result.to_table("polars")
