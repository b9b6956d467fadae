"""Formulas and tables as people write them, and designs that once gave wrong numbers."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import xcanon as xc
from tests.support.geometry import normal
from tests.support.inference_cases import close, every_library, residuals
from tests.support.libraries import UNCOMPILED

from .test_model import AGE, DATA, DAYS, A, N, X, results, rows_of, same

LEVELS = ["low", "mid", "high"]
DOSE = np.repeat(LEVELS, 4)
RESPONSE = (np.repeat([1.0, 2, 3], 4) + [0.1, -0.1] * 6)[:, None]
ORDERED = {
    "categorical": {"dose": pd.Categorical(DOSE, ["none", *LEVELS], ordered=True)},
    "pandas": pd.DataFrame({"dose": pd.Categorical(DOSE, LEVELS)}),
    "polars": pl.DataFrame({"dose": pl.Series(DOSE, dtype=pl.Enum(LEVELS))}),
    "enum": {"dose": pl.Series(DOSE, dtype=pl.Enum(LEVELS))},
}


@every_library
@pytest.mark.jit_sample("float64")
def test_a_polynomial_contrast_follows_the_order_of_a_categorical(xp):
    def linear(x):
        return xc.linear_model(x, "C(dose, contr.poly)", ORDERED["categorical"]).coefficients

    close(xp, xp(linear, RESPONSE)[1], [np.sqrt(2)])


@pytest.mark.parametrize("kind", ORDERED)
def test_pairs_and_the_reference_level_follow_it_too(kind):
    pairs = tuple(itertools.combinations(LEVELS, 2))
    for formula in ("dose", "C(dose)"):
        model = xc.linear_model(RESPONSE, formula, ORDERED[kind])
        same([model.coefficients[:, 0]], [[1, 1, 2]])
        assert model.pairwise("dose").terms == pairs
        assert model.pairwise("dose").f.argmax() == 1
    table = ORDERED[kind]
    within = {"dose": table["dose"][::4]} if isinstance(table, dict) else table[::4]
    assert xc.linear_model(X[:, :3], "1", None, within=within).pairwise("dose").terms == pairs


@every_library
def test_a_row_with_no_label_is_omitted(xp):
    labels = [None, "", " ", *A[3:]]

    def pvalues(x):
        return xc.linear_model(x, "a", {"a": labels}, nan_policy="omit").anova().pvalue

    close(xp, xp(pvalues, X), [xc.manova(xp.stored(X[3:]), A[3:]).pvalue])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_labels_as_typed_in_a_table(table):
    model = xc.linear_model(X, "a * b", table(DATA | {"a": ["", *A[1:]]}), nan_policy="omit")
    same(results(model), results(xc.linear_model(X[1:], "a * b", rows_of(slice(1, None)))))
    with pytest.warns(UserWarning, match="'X' and 'x'") as caught:
        xc.linear_model(X, "C(a)", table({"a": ["X", *A[1:]]}))
    assert len(caught) == 1


def f_of(y, tested, others):
    """The F statistic of one column, by two least-squares fits."""
    small, large = (y - m @ np.linalg.lstsq(m, y)[0] for m in (others, np.c_[others, tested]))
    return (small @ small / (large @ large) - 1) * (len(y) - others.shape[1] - 1)


@every_library
def test_type_3_is_at_the_mean_of_a_covariate_in_any_units(xp):
    x, code, centred = xp.stored(X[:, :2] + [0, 1]), 2.0 * DATA["b"] - 1, AGE - AGE.mean()
    slopes, one = np.c_[centred, centred * code], np.ones(N)
    between = f_of(x.sum(axis=1), code, np.c_[one, slopes])
    within = f_of(x[:, 1] - x[:, 0], one, np.c_[code, slopes])

    def tables(x):
        data = DATA | {"age": 1.7e9 + 3600 * AGE}
        model = xc.linear_model(x, "b * age", data, within={"t": [0, 1]})
        return model.anova(type=3).f, model.univariate(type=3).f

    for f in xp(tables, x):
        close(xp, f[[0, 3]], [between, within], 1e-8)


@every_library
def test_each_data_set_has_its_own_means(xp):
    weights = np.array([1 + 2 * (AGE > 40), AGE < 50]).astype(float)
    data = DATA | {"age": 2000 + AGE, "mass": 70 + normal(N, seed=5)}

    def f(x, weights, data=data):
        model = xc.linear_model(x, "b * age * mass", data, within={"t": [0, 1]}, weights=weights)
        return model.univariate(type=3).f

    found = xp(f, X[:, :2], weights)
    for own, counts in zip(found, weights.astype(int), strict=True):
        rows = np.repeat(np.arange(N), counts)
        expected = f(xp.stored(X[rows, :2]), None, rows_of(rows, data))
        np.testing.assert_allclose(own, expected, rtol=1e-7, atol=1e-9 if xp.double else 2e-4)


def test_a_model_that_depends_on_the_origin_keeps_it():
    y, code = X[:, 0], 2.0 * DATA["b"] - 1
    found = xc.linear_model(X[:, :1], "age + b:age", DATA).anova().f[1]
    same([found], [f_of(y, AGE * code, np.c_[np.ones(N), AGE])])


def test_a_covariate_that_repeats_another_in_float32_is_still_aliased():
    data = {"celsius": AGE.astype("float32") / 10, "kelvin": (AGE / 10 + 273.15).astype("float32")}
    assert xc.linear_model(X, "celsius + kelvin", data).df_resid == N - 2


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + age**2", r"I\(age \*\* 2\)"),
        ("a * age^3", r"I\(age \*\* 3\)"),
        ("age + age:age", r"I\(age \*\* 2\)"),
        ("a * age * age", r"I\(age \*\* 2\)"),
        ("log(age)**2", r"I\(log\(age\) \*\* 2\)"),
        ("age**0.5", r"arithmetic in I\("),
        ("a + Error(subject/week)", r"pivot.*within="),
        ("a + (1 | subject)", r"pivot.*within="),
        ("y ~ a + (1 + week|subject)", r"pivot.*within="),
    ],
)
def test_other_notations_get_the_right_one(xp, formula, message):
    with pytest.raises(ValueError, match=message) as caught:
        xp(lambda x: xc.linear_model(x, formula, DATA).residuals, X)
    assert "\x1b" not in str(caught.value)


def test_crossing_several_terms_and_pythons_own_or_are_left_alone():
    model = xc.linear_model(X, "(b + age)**2 + I((a == 'x') | (age > 50))", DATA)
    assert len(model.anova().terms) == 4


@pytest.mark.only(*UNCOMPILED, "jax-float32")
@pytest.mark.parametrize("formula", ["g", "g * h + age"])
def test_unequal_covariances_get_the_warning_of_manova(xp, formula):
    data = {"g": np.arange(50) < 10, "h": np.arange(50) % 2 == 0, "age": normal(50, seed=3)}
    x = normal(50, 4) * np.where(data["g"], 2.5, 1)[:, None]
    for within in (None, DAYS) if xp.name == "numpy" else (None,):
        model = xc.linear_model(xp.array(x), formula, data, within=within)
        for table in (model.anova, model.univariate, lambda model=model: model.pairwise("g")):
            with pytest.warns(xc.UnequalCovarianceWarning, match="rejects too often"):
                table()


def test_equal_covariances_get_none_where_other_terms_use_up_a_small_group():
    data = {"g": np.arange(48) < 8, "h": np.arange(48) % 4}
    assert xc.linear_model(normal(300, 48, 2), "g * C(h)", data).anova().pvalue.shape == (300, 3)


@pytest.mark.only(*UNCOMPILED, "jit-float64")
def test_pairs_of_a_hundred_levels_are_t_tests_with_the_pooled_error(xp):
    x, codes = xp.stored(normal(1000, 1)), np.arange(1000) % 100
    means, error = x.reshape(10, 100).mean(axis=0), residuals(x, np.eye(100)[codes][:, 1:])
    first, second = np.triu_indices(100, 1)
    f = (means[first] - means[second]) ** 2 / (np.sum(error**2) / 900 / 5)
    tracemalloc.start()
    try:
        found = xp(lambda x: xc.linear_model(x, "C(g)", {"g": codes}).pairwise("g").pvalue, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    close(xp, found, stats.f.sf(f, 1, 900), 1e-8)
    assert xp.is_jax or peak < 1e8


@every_library
def test_a_response_that_is_constant_within_levels_counts_only_where_it_differs(xp):
    x = np.c_[X[:, 0], 100 + 0.1 * (A == "z")]

    def pairs(x):
        found = xc.linear_model(x, "a + age", DATA).pairwise("a")
        return found.pvalue, found.rank, found.adjusted_pvalue

    pvalue, rank, adjusted = xp(pairs, x)
    alone = pairs(xp.stored(x[:, :1]))[0][0]
    close(xp, [pvalue, adjusted], [[alone, 0, 0]] * 2)
    assert rank.tolist() == [1, 2, 2]


def test_pairs_with_too_few_rows_are_nan():
    with pytest.warns(xc.SaturatedWarning):
        assert np.isnan(xc.linear_model(normal(N, 38), "a", DATA).pairwise("a").pvalue).all()
