"""The labels of pandas and xarray objects: rows must agree with them, and variables follow them."""

import inspect
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import xcanon as xc
from xcanon import estimators, plot

rng = np.random.default_rng(0)
N, NAMES = 24, list("pqr")
X, NEW = rng.normal(size=(N, 3)) * [1, 5, 25], rng.normal(size=(5, 3)) * [1, 5, 25]
TABLE, GROUPS = pd.DataFrame(X, columns=NAMES), np.arange(N) % 3
SHUFFLED = rng.permutation(N)
REORDERED = r"same index labels .* another order.*by label.*\.loc.*by position.*to_numpy"


@pytest.fixture
def xr():
    return pytest.importorskip("xarray", reason="xarray is not installed")


def named(xr, array, order=(0, 1, 2)):
    """A DataArray with its variables in that order."""
    dims = [*"ab"[: array.ndim - 1], "variable"]
    return xr.DataArray(array, {"variable": NAMES}, dims)[..., list(order)]


# Rows


def manifolds(x=TABLE):
    return xc.ManifoldClassifier(np.ones((3, 3, 1)), offsets=x[:3], covariance=np.eye(3))


BY_ROW = {
    **dict.fromkeys(("x", "X", "source", "queries", "chunks"), TABLE),
    **dict.fromkeys(("y", "target", "predictors"), pd.DataFrame(rng.normal(size=(N, 2)))),
    **dict.fromkeys(("groups", "labels"), pd.Series(GROUPS)),
    **dict.fromkeys(("weights", "sample_weight", "row_variances"), pd.Series(np.ones(N))),
    "templates": pd.DataFrame(X[:, :2]),
    "covariates": pd.Series(rng.normal(size=N)),
    "strata": pd.Series(np.arange(N) % 2),
    "w": pd.DataFrame(xc.canonical_form(X)),
    "d2": pd.DataFrame(xc.squared_distances(X)),
}
OTHER_ROWS = {("hotelling", "y"), ("pairwise_mahalanobis", "y")}


def callables():
    for module in (xc, xc.laws, plot, estimators):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield name, value
            elif inspect.isclass(value):
                for key in vars(value):
                    if not key.startswith("_") and inspect.isroutine(getattr(value, key, None)):
                        yield f"{name}.{key}", getattr(value, key)


def row_parameters(name, function):
    names = [key for key in inspect.signature(function).parameters if key in BY_ROW]
    return [key for key in names if (name, key) not in OTHER_ROWS and not is_unused(name, key)]


def is_unused(name, key):
    return key == "y" and name.startswith(("CanonicalTransformer", "OutlierDetector"))


PAIRS = [
    pytest.param(name, function, key, id=f"{name}-{key}")
    for name, function in callables()
    for key in row_parameters(name, function)[1:]
    if not name.startswith("ThreePoints")
]


@pytest.mark.parametrize(("name", "function", "key"), PAIRS)
def test_every_argument_with_a_value_for_each_row_is_checked(name, function, key):
    given = {own: BY_ROW[own] for own in row_parameters(name, function)}
    given[key] = given[key].iloc[SHUFFLED]
    for other, parameter in inspect.signature(function).parameters.items():
        if parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            given.setdefault(other, None)
    if hasattr(estimators, kind := name.partition(".")[0]):
        function = getattr(getattr(estimators, kind)(), name.partition(".")[2])
        del given["self"]
    with pytest.raises(ValueError, match=f"(?=.*`{key}`).*{REORDERED}"):
        function(**given)


def test_both_remedies_work_and_other_indexes_pair_by_position():
    x, groups = TABLE.iloc[SHUFFLED], pd.Series(GROUPS)
    by_label, by_position = xc.manova(X, GROUPS).pvalue, xc.manova(X[SHUFFLED], GROUPS).pvalue
    assert_allclose(xc.manova(x, groups.loc[x.index]).pvalue, by_label)
    for labels in (
        groups.to_numpy(),
        groups.set_axis(groups.index + N),
        groups.set_axis(x.index.astype("Int64")),
        groups.set_axis(x.index.astype("category")),
        groups.set_axis(pd.MultiIndex.from_arrays([GROUPS, SHUFFLED])),
        pl.Series(GROUPS),
    ):
        assert_allclose(xc.manova(x, labels).pvalue, by_position)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(N) // 2),
        pd.Index([np.nan, *range(1, N)]),
        pd.date_range("2020", periods=N, tz="UTC"),
        pd.MultiIndex.from_product([list("abcd"), range(6)]),
        pd.Index(["a", *range(1, N)]),
    ],
    ids=["repeated", "missing", "dates", "levels", "unsortable"],
)
def test_indexes_of_any_kind(index):
    x, groups = TABLE.set_axis(index), pd.Series(GROUPS, index)
    assert_allclose(xc.center(x, groups), xc.center(X, GROUPS))
    with pytest.raises(ValueError, match=REORDERED):
        xc.center(x, groups.iloc[SHUFFLED])


def test_two_arguments_are_compared_even_beside_an_array(xp):
    groups, weights = pd.Series(GROUPS), pd.Series(np.arange(N) + 1.0)
    with pytest.raises(ValueError, match=REORDERED):
        xp(lambda x: xc.center(x, groups, weights=weights.iloc[SHUFFLED]), X)


def test_lists_of_tables_and_chunks():
    other, weights = TABLE.iloc[SHUFFLED], pd.Series(np.arange(N) + 1.0)
    both = xc.fit([TABLE, other], weights=[weights, weights.iloc[SHUFFLED]])
    assert_allclose(both.mean, [np.average(X, 0, weights)] * 2)
    rows = [TABLE.iloc[at] for at in range(3)]  # their labels name variables
    assert xc.rank(rows, weights=pd.Series(1.0, NAMES[::-1]) * 2) == 2
    for call in (
        lambda: xc.fit([TABLE, other], weights=weights),
        lambda: xc.fit_chunks(iter([TABLE, other]), weights=iter([weights, weights])),
        lambda: xc.match([TABLE, other], [TABLE, other]),
        lambda: estimators.PopulationDiscriminant().fit(other, pd.DataFrame(GROUPS)),
    ):
        with pytest.raises(ValueError, match=REORDERED):
            call()


def test_two_samples_are_paired_with_their_covariates_as_one():
    x, y, age = TABLE[GROUPS == 0], TABLE[GROUPS > 0], BY_ROW["covariates"]
    with pytest.raises(ValueError, match=REORDERED):
        xc.hotelling(x, y, covariates=age)
    found = xc.hotelling(x, y, covariates=age.loc[x.index.append(y.index)])
    assert_allclose(found.pvalue, xc.manova(X, GROUPS > 0, covariates=age).pvalue)
    assert_allclose(xc.hotelling(TABLE, TABLE.iloc[SHUFFLED]).pvalue, 1)


def test_tables_with_a_row_for_each_class_or_constraint():
    design = pd.DataFrame([[1, 0], [1, 1], [1, 3]], list("cab"))
    labels = np.array(list("abc"))[GROUPS]
    for call in (
        lambda: xc.PopulationClassifier.from_samples(X, labels, design=design),
        lambda: estimators.PopulationDiscriminant(design=design).fit(X, labels),
        lambda: xc.PopulationClassifier(
            TABLE.groupby(labels).mean(), covariance=TABLE.cov(), design=design
        ),
        lambda: xc.ManifoldClassifier.from_constraints([design], [design[0].sort_index()]),
    ):
        with pytest.raises(ValueError, match=r"by label.*by position"):
            call()


def test_rows_and_data_sets_of_data_arrays(xr):
    coordinates = {"subject": list("ab"), "row": np.arange(N)}
    x = xr.DataArray([X, 2 * X], coordinates, ["subject", "row", "variable"])
    weights = xr.DataArray(rng.integers(1, 4, (2, N)), coordinates)
    for moved, axis in ((weights[:, SHUFFLED], "rows"), (weights[::-1], "data sets")):
        with pytest.raises(ValueError, match=f"The {axis} of `weights`.*reindex_like"):
            xc.fit(x, weights=moved)
        found = xc.fit(x, weights=moved.reindex_like(x)).mean
        assert_allclose(found[0], np.average(X, 0, weights[0]))


# Variables

LATER = {
    "whiten": lambda x, new: xc.fit(x).whiten(new),
    "unwhiten": lambda x, new: xc.fit(x).unwhiten(new),
    "leverage": lambda x, new: xc.fit(x).centered_leverage(new),
    "outliers": lambda x, new: xc.outliers(x, new).pvalue,
    "mahalanobis": lambda x, new: xc.pairwise_mahalanobis(x, new).T,
    "transform": lambda x, new: xc.discriminant(x, GROUPS).transform(new),
    "populations": lambda x, new: xc.PopulationClassifier.from_samples(x, GROUPS).predict_proba(
        new
    ),
    "manifolds": lambda x, new: manifolds(x).squared_distances(new),
}
POOLED = {
    "hotelling": lambda x, new: xc.hotelling(x, new).statistic,
    "mean": lambda x, new: xc.hotelling(x, mean=new[0]).statistic,
    "chunks": lambda x, new: xc.fit_chunks([x, new]).covariance,
    "list": lambda x, new: xc.fit([x[:5], new]).mean,
}


@pytest.mark.parametrize("name", LATER | POOLED)
def test_a_later_data_array_is_matched_by_name(xr, name):
    call, new = (LATER | POOLED)[name], named(xr, NEW, (2, 0, 1))
    for x in (named(xr, X), TABLE):
        assert_allclose(call(x, new), call(X, NEW), atol=1e-12)
    assert_allclose(call(named(xr, X), xr.DataArray(NEW)), call(X, NEW), atol=1e-12)


def test_batches_and_misnamed_or_transposed_data_arrays(xr):
    whitener = xc.fit(named(xr, np.stack([X, X + 1])))
    assert whitener.columns == tuple(NAMES)
    new = np.stack([NEW, NEW + 1])
    assert_allclose(whitener.whiten(named(xr, new, (1, 2, 0))), [xc.fit(X).whiten(NEW)] * 2)
    square = named(xr, NEW[:3]).assign_coords(a=[7, 8, 9])
    for wrong in (square.T, square.assign_coords(variable=list("pqz"))):
        with pytest.raises(ValueError, match="lacks the fitted columns"):
            whitener.whiten(wrong)


def test_a_covariance_and_priors_as_data_arrays(xr):
    covariance = xr.DataArray(np.cov(X.T), {"i": NAMES, "j": NAMES})
    for turned in (covariance[::-1], covariance[:, ::-1], covariance[::-1, ::-1].drop_vars("i")):
        found = xc.pairwise_mahalanobis(TABLE, covariance=turned)
        assert_allclose(found, cdist(X, X, "mahalanobis", VI=np.linalg.inv(covariance)), atol=1e-12)
    posterior = xc.PopulationClassifier.from_samples(X, GROUPS).predict_proba
    priors = xr.DataArray([5, 1, 2], {"class": [2, 0, 1]})
    assert_allclose(posterior(NEW, priors=priors), posterior(NEW, priors=[1, 2, 5]))


def test_an_estimator_refuses_reordered_variables_as_it_does_in_a_table(xr):
    transformer = estimators.CanonicalTransformer().fit(named(xr, X))
    assert_allclose(transformer.transform(named(xr, NEW)), xc.fit(X).whiten(NEW))
    with pytest.raises(ValueError, match="feature names"):
        transformer.transform(named(xr, NEW, (2, 0, 1)))


def test_the_rows_of_bases_go_by_name():
    bases, nuisance = rng.normal(size=(3, 3, 1)), rng.normal(size=(3, 1))
    expected = xc.ManifoldClassifier(bases, offsets=X[:3], nuisance=nuisance)
    *tables, shared = [pd.DataFrame(a, NAMES).iloc[::-1] for a in (*bases, nuisance)]
    found = xc.ManifoldClassifier(tables, offsets=TABLE[:3], nuisance=shared)
    assert_allclose(found.squared_distances(NEW), expected.squared_distances(NEW))


@pytest.mark.parametrize("name", LATER)
def test_a_series_is_one_new_row(name):
    row = pd.DataFrame(NEW, columns=NAMES).iloc[0]
    expected = LATER[name](X, NEW[:1])
    expected = expected[0] if name in ("populations", "manifolds") else expected
    for x, new in ((TABLE, row[::-1]), (TABLE, row[::-1].astype(object)), (X, row)):
        assert_allclose(LATER[name](x, new), expected, atol=1e-12, strict=True)


def test_a_series_meets_a_fit_on_any_library(xp):
    row = pd.Series(NEW[0].astype(xp.dtype), NAMES)
    found = xp(lambda x: xc.fit(x).centered_leverage(row), X)
    expected = cdist(NEW[:1], [X.mean(axis=0)], "mahalanobis", VI=np.linalg.inv(np.cov(X.T)))
    assert_allclose(found, expected[0] ** 2 / (N - 1), rtol=xp.floor)


def test_a_row_of_a_mixed_table_leaves_its_text_behind():
    row = TABLE.assign(note="text").iloc[5]
    assert_allclose(xc.fit(TABLE).whiten(row), xc.whiten(X)[5:6])


# Numbers held as objects


@pytest.mark.parametrize("kind", [Decimal, Fraction, float, np.float64])
def test_columns_of_objects_are_read_as_numbers(kind):
    x = pd.DataFrame([[kind(value) for value in row] for row in X], columns=NAMES, dtype=object)
    weights = pd.Series([kind(1 + at % 2) for at in range(N)], dtype=object)
    assert_allclose(xc.whiten(x, weights=weights), xc.whiten(X, weights=1 + np.arange(N) % 2))
    assert_allclose(estimators.CanonicalTransformer().fit_transform(x), xc.whiten(X), atol=1e-12)
    x.iloc[:4, 1] = [None, pd.NA, np.nan, Decimal("NaN")]
    assert_allclose(xc.fit(x, nan_policy="omit").mean, X[4:].mean(axis=0))


def test_integers_as_objects_keep_their_differences():
    times = pd.DataFrame({"t": [2**60, 2**60 + 1, 2**60 + 2]}, dtype=object)
    assert_array_equal(xc.center(times), [[-1], [0], [1]])


@pytest.mark.parametrize("value", ["1.5", 1j, [1], pd.Timestamp("2020")])
def test_other_objects_are_refused_by_the_name_of_their_column(value):
    x = TABLE.astype(object)
    x.at[3, "q"] = value
    with pytest.raises(TypeError, match="Column 'q' of `x`"):
        xc.whiten(x)


@pytest.mark.parametrize("late", [2, 3, 5])
def test_long_integer_labels_whose_last_class_comes_late(late):
    """They serve as their own codes only if no integer is skipped."""
    groups = np.r_[np.arange(2000) % 3, late, late]
    x = np.arange(2002.0)[:, None]
    found = xc.scatter(x, groups)
    assert found.classes == tuple(np.unique(groups).tolist())
    np.testing.assert_allclose(found.means[:, 0], [x[groups == g].mean() for g in found.classes])
