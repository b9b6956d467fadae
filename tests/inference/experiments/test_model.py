"""`linear_model`: its special cases, its invariances, and what it refuses."""

import itertools
import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal
from tests.support.inference_cases import close, every_library, one_hot, residuals, run

N = 40
CODES = np.random.default_rng(0).integers(0, [3, 2], (N, 2))
A, B, AGE = np.array(list("xyz"))[CODES[:, 0]], CODES[:, 1] == 1, 40 + 9 * normal(N, seed=1)
DATA = {"a": A, "b": B, "age": AGE}
X = normal(N, 4) + 0.5 * CODES[:, :1]
DAYS = {"day": [0, 7, 14, 21]}
CORNER = (A == "z") & B
with_and_without_within = pytest.mark.parametrize("within", [None, DAYS], ids=["plain", "within"])


def rows_of(rows, data=DATA):
    return {name: column[rows] for name, column in data.items()}


def results(model, types=(1, 2, 3)):
    tables = [table(type=type) for type in types for table in (model.anova, model.univariate)]
    tables += [model.pairwise(factor) for factor in ("a", *model.within)]
    return [table.log_pvalue for table in tables] + [model.df_resid]


def same(found, expected, rtol=1e-8):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=rtol, equal_nan=False)


def test_the_older_tests_are_its_special_cases():
    x, options = normal(5, N, 3), {"n_resamples": 99, "rng": 0, "family_axis": 0}
    options |= {"adjacency": "grid", "cluster_alpha": 0.5}
    steps = np.diff(x, axis=-1)
    for formula, within, term, other in [
        ("a", None, 0, xc.manova(x, A, **options)),
        ("a + age", None, 0, xc.manova(x, A, covariates=AGE, **options)),
        ("a + age", None, 1, xc.linear_test(x, AGE, covariates=one_hot(A), **options)),
        ("1", {"t": [1, 2, 3]}, 0, xc.hotelling(steps, **options)),
        ("a", {"t": [1, 2, 3]}, 2, xc.manova(steps, A, **options)),
    ]:
        found = xc.linear_model(x, formula, DATA, within=within).anova(**options)
        for field in ("f", "pvalue", "permutation_pvalue", "fwer_pvalue", "cluster_pvalue"):
            same([getattr(found, field)[:, term]], [getattr(other, field)])
        same([found.partial_eta_squared[:, term]], [other.partial_eta_squared])


@every_library
def test_sign_flips_equal_their_enumeration(xp):
    x, groups = normal(7, 3) + np.arange(3), np.array(list("aaaabbb"))
    code, y = np.where(groups == "a", 1.0, -1.0)[:, None], np.diff(x)
    left = y - code @ np.linalg.lstsq(code, y)[0]

    def wilks(y):
        reduced, full = y - code @ np.linalg.lstsq(code, y)[0], residuals(y, code)
        return np.linalg.det(full.T @ full) / np.linalg.det(reduced.T @ reduced)

    every = [wilks(left * np.c_[list(signs)]) for signs in itertools.product([1, -1], repeat=7)]

    def table(x):
        model = xc.linear_model(x, "g", {"g": groups}, within={"t": [1, 2, 3]})
        return model.anova(type=3, n_resamples=128, rng=0)

    close(xp, run(xp, table, x).permutation_pvalue[1], np.mean(every <= every[0] * (1 + 1e-9)))


@with_and_without_within
def test_coding_and_the_order_of_levels_do_not_matter(within):
    expected = results(xc.linear_model(X, "a * b + age", DATA, within=within))
    reordered = pd.DataFrame(DATA | {"a": pd.Categorical(A, ["x", "unused", "y", "z"])})
    for formula, data in [
        ("a * b + age", reordered),
        ("a * b + age", pl.DataFrame(DATA | {"b": np.where(B, "no", "yes")})),
        (
            "a * `b or not` + I(`the age` / 12)",
            pl.DataFrame({"a": A, "b or not": B, "the age": AGE}),
        ),
        ("C(a, contr.helmert) * I(b > 0) + age", DATA | {"a": CODES[:, 0], "b": CODES[:, 1]}),
    ]:
        same(results(xc.linear_model(X, formula, data, within=within)), expected)
    renamed = xc.linear_model(
        X,
        "a * b + age",
        DATA | {"a": np.array(list("qap"))[CODES[:, 0]]},
        within=within and {"day": list("cadb")},
    )
    same(results(renamed)[:6], expected[:6])


@with_and_without_within
def test_weights_and_omitted_rows_are_repeated_and_dropped_rows(within):
    weights = np.random.default_rng(1).integers(0, 3, (2, N))
    weights[:, 0] = 0
    formula, x, age = "a * b + a * age", X.copy(), AGE.copy()
    x[5, 2] = age[9] = np.nan
    data = DATA | {"age": age, "a": np.r_[[None], A[1:]]}  # a row with no weight needs no label
    model = xc.linear_model(x, formula, data, within=within, weights=weights, nan_policy="omit")
    found = [*results(model), model.coefficients]
    assert np.isnan(model.residuals[weights[:, 5] > 0, 5]).all()
    weights[:, [5, 9]] = 0
    for at, own in enumerate(weights):
        rows = np.repeat(np.arange(N), own)
        plain = xc.linear_model(X[rows], formula, rows_of(rows), within=within)
        same([one[at] for one in found], [*results(plain), plain.coefficients])


@with_and_without_within
def test_a_bad_data_set_stays_alone(within):
    x = np.stack([X, X, X * 0 + 3])
    x[1, 3, 1] = np.nan
    model = xc.linear_model(x, "a * b", DATA, within=within, nan_policy="propagate")
    found = results(model)[:-1]
    same([one[0] for one in found], results(xc.linear_model(X, "a * b", DATA, within=within))[:-1])
    assert all(np.isnan(one[1:]).all() for one in found)


def test_a_data_set_that_loses_a_cell_gets_no_test_that_needs_it():
    model = xc.linear_model(X, "a * b", DATA, weights=[np.ones(N), 1.0 - CORNER])
    for table in (model.anova(type=3), model.univariate(type=3), model.pairwise("b")):
        assert np.isfinite(table.pvalue[0]).all() and np.isnan(table.pvalue[1]).all()
    alone = xc.linear_model(X[~CORNER], "a * b", rows_of(~CORNER))
    same([model.anova().pvalue[1], model.df_resid[1]], [alone.anova().pvalue, alone.df_resid])


def test_empty_cells_and_aliased_terms_keep_the_degrees_of_freedom_that_they_have():
    x, a, b = X[~CORNER, :1], one_hot(A[~CORNER]), B[~CORNER]
    model = xc.linear_model(x, "a * b", rows_of(~CORNER))
    full, both = (residuals(x, a, *more) for more in ([a * b[:, None]], [b]))
    fits = [(residuals(x, b), both), (residuals(x, a), both), (both, full)]
    squares = np.array([np.sum(small**2) - np.sum(large**2) for small, large in fits])
    f = squares / [2, 1, 1] / (np.sum(full**2) / (len(x) - 5))
    for table in (model.anova(), model.univariate()):
        same([table.f.ravel(), table.df1.ravel()], [f, [2, 1, 1]])
    assert np.isnan(model.coefficients[:, 0]).tolist() == [False] * 5 + [True]
    partly = xc.linear_model(X[:, :1], "first + a", DATA | {"first": A == "x"})
    assert partly.anova(type=1).df1.tolist() == [1, 1]


def test_the_fit_is_least_squares_on_the_model_matrix():
    formula, data = "a * b + poly(age, 2) + bs(z, df=4)", pd.DataFrame(DATA | {"z": normal(N)})
    data = data.astype({"b": "category"})
    matrix = formulaic.model_matrix(formula, data)
    x = np.round(1000 * X).astype(int) + np.arange(4) * 10**6
    model = xc.linear_model(x, formula, data)
    expected = np.linalg.lstsq(matrix, x)[0]
    assert model.coefficient_names == tuple(matrix.columns)
    same([model.coefficients, model.df_resid], [expected, N - matrix.shape[1]])
    np.testing.assert_allclose(model.residuals, x - matrix.to_numpy() @ expected, atol=1e-6)


def test_only_the_columns_that_a_formula_uses_can_cost_a_row():
    unused = {name: np.full(N, np.nan) for name in ("x", "df", "I", "the")}
    data = DATA | unused | {"the age": AGE, "scale": np.exp(normal(N))}
    formula = "I(a == 'x') + bs(`the age`, df=3) + log(scale) + Q('the age'):b"
    assert xc.linear_model(X, formula, data, nan_policy="omit").df_resid == N - 7


def test_two_measurements_give_the_paired_t_test():
    x = np.round(10 * X[:, :2]).astype(int) + np.array([10**6, 10**6 + 2])
    model = xc.linear_model(x, "1", None, within=pl.DataFrame({"time": ["pre", "post"]}))
    assert model.pairwise("time").terms == (("post", "pre"),)
    for table in (model.anova(), model.univariate(), model.pairwise("time")):
        same([table.pvalue], [stats.ttest_rel(*x.T).pvalue])


def test_the_rounding_of_repeated_measures_is_no_dimension():
    x = 1e4 + np.c_[X[:, 0], X[:, 1], X[:, 1] + 0.1]
    assert xc.linear_model(x, "a", DATA, within={"t": [1, 2, 3]}).anova().rank[-1] == 1


@with_and_without_within
def test_float32_responses_beside_a_covariate_far_from_zero(within):
    x, data = X.astype(np.float32), DATA | {"age": 2000 + AGE}
    formula = "a * b + age + I(age**2)"
    single, double = (
        xc.linear_model(y, formula, data, within=within) for y in (x, x.astype(float))
    )
    same(results(single), results(double), 2e-3)


@with_and_without_within
def test_weighted_float32_pairs_beside_a_covariate_far_from_zero(within):
    weights = 1 + np.arange(N) % 3
    rows, far = np.repeat(np.arange(N), weights), DATA | {"age": AGE + 1.7e9}
    found = xc.linear_model(X.astype("float32"), "a * age", far, within=within, weights=weights)
    expected = xc.linear_model(X[rows], "a * age", rows_of(rows), within=within)
    for factor in ("a", *found.within):
        np.testing.assert_allclose(found.pairwise(factor).f, expected.pairwise(factor).f, rtol=1e-3)


@pytest.mark.parametrize("formula", ["a + I(m ** 3)", "a + I(m ** -1)", "a + m:n"])
def test_integer_columns_do_not_overflow(formula):
    columns = {"m": (AGE * 1e8).astype(np.int64), "n": (AGE[::-1] * 1e8).astype(np.int64)}
    found = xc.linear_model(X, formula, DATA | columns)
    expected = xc.linear_model(X, formula, DATA | {key: 1.0 * one for key, one in columns.items()})
    same([*results(found), found.coefficients], [*results(expected), expected.coefficients])


def test_integers_stay_exact_as_labels():
    model = xc.linear_model(X, "C(plot)", {"plot": 2**60 + CODES[:, 1]})
    assert model.pairwise("plot").terms == ((2**60, 2**60 + 1),)


def test_a_power_in_the_notation_of_r_is_not_taken_for_exclusive_or():
    with pytest.raises(ValueError, match=r"Write a power as \*\*"):
        xc.linear_model(X, "C(k) + a:I(k^2)", DATA | {"k": np.arange(N) % 4})
    model = xc.linear_model(X, "(a + b)^2 + center(`m^2`)", DATA | {"m^2": AGE})
    assert model.anova().terms == ("a", "b", "center(`m^2`)", "a:b")


def test_tables_print_and_convert():
    model = xc.linear_model(pd.DataFrame(X, columns=list("stuv")), "a * b", DATA)
    result = model.anova(test="wilks", n_resamples=99, rng=0)
    heading, *lines = str(result).splitlines()
    assert heading.split()[:7] == ["term", "Wilks", "F", "df1", "df2", "p", "p"]
    assert [line.split()[0] for line in lines] == ["a", "b", "a:b"]
    assert float(lines[0].split()[2]) == round(result.f[0], 2)
    assert repr(result) == str(result)
    table = result.to_table("polars")
    assert table["term"].to_list() == ["a", "b", "a:b"]
    same([table["partial_eta_squared"]], [result.partial_eta_squared])
    assert model.pairwise("a").to_table()["term"].tolist() == ["x - y", "x - z", "y - z"]
    assert model.univariate().to_table()["response"].tolist() == list("stuv") * 3
    large = xc.linear_model(normal(200, N, 2), "a", DATA)
    assert str(large.anova()).startswith("LinearTest(") and "'a'" in repr(large)


def test_a_model_keeps_its_own_responses_and_pickles():
    x = X.copy()
    model = xc.linear_model(x, "a * b", DATA, within=DAYS)
    expected = results(model)
    x[:] = 0
    same(results(pickle.loads(pickle.dumps(model))), expected)


@pytest.mark.only("jit-float64")
def test_a_model_passes_through_jit_and_vmap_with_traced_weights(xp):
    import jax

    def fit(x, weights):
        return xc.linear_model(x, "a * age", DATA, weights=weights)

    x, weights = normal(2, N, 2), 1.0 + (normal(2, N) > 0)
    model = jax.jit(jax.vmap(fit))(xp.array(x), xp.array(weights))
    found = jax.jit(jax.vmap(lambda model: model.pairwise("a")))(model)
    close(xp, xp.host(found.adjusted_pvalue), fit(x, weights).pairwise("a").adjusted_pvalue)


@pytest.mark.only("cupy-float32")
def test_the_cost_on_a_device_does_not_grow_with_the_batch(xp):
    def cost(b):
        x = xp.array(normal(b, N, 4))
        return counted(lambda: xc.linear_model(x, "a * b", DATA).anova())

    small, large = cost(32), cost(64)
    assert not large.loops
    assert (small.launches, small.syncs) == (large.launches, large.syncs)
    assert small.bytes_to_host == large.bytes_to_host


def fit(formula="a * b", data=DATA, x=X, **options):
    return xc.linear_model(x, formula, data, **options)


def with_empty_cell():
    return fit(data=rows_of(~CORNER), x=X[~CORNER])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit("a + dose"), "'dose', which is not a column of `data`"),
        (lambda: fit("a + scale"), "'scale', which is not a column"),
        (lambda: fit("a + log(dose)"), "cannot be evaluated.*dose"),
        (lambda: fit("a + log(age - 40)"), "is not finite at row"),
        (lambda: fit("a +* b"), "cannot be read"),
        (lambda: fit("y ~ a"), "no left-hand side"),
        (lambda: fit("a - 1"), "must keep its intercept"),
        (lambda: fit(["a"]), "must be text"),
        (lambda: fit(data=X), "must be a pandas or polars table"),
        (lambda: fit(x=X[1:]), "40 rows and `x` has 39"),
        (lambda: fit(x=pd.DataFrame(X)[::-1], data=pd.DataFrame(DATA)), "in another order"),
        (lambda: fit("a", {"a": pd.Series(A)[::-1]}, pd.DataFrame(X)), "in another order"),
        (lambda: fit(data={"a": pd.Series(A)[::-1], "b": pd.Series(B)}), "in another order"),
        (lambda: fit(x=pd.DataFrame(X), within=pd.DataFrame(DAYS)[::-1]), "in another order"),
        (lambda: fit(x=X * np.nan), "`x` holds NaN"),
        (lambda: fit(data=DATA | {"a": [*A[1:], None]}), "'a' .* missing label at row 39"),
        (lambda: fit("a", pl.DataFrame({"a": [" ", *A[1:]]})), "missing label"),
        (lambda: fit("b", {"b": [None, *B[1:].tolist()]}), "missing label at row 0"),
        (lambda: fit("age", {"age": [np.nan, *AGE[1:]]}), "'age' .* missing or infinite value"),
        (lambda: fit("day", {"day": pd.date_range("2020", periods=N)}), "Convert it to numbers"),
        (lambda: fit(data=DATA | {"a": ["x"] * N}), "'a' has the single level 'x'"),
        (lambda: fit(within={"s": [0, 0, 1, 1], "t": [0, 1, 2, 0]}), "not fully crossed"),
        (lambda: fit(within={"s": [0, 0, 1, 1]}), "not fully crossed: 2 columns"),
        (lambda: fit(within={"s": [0, 1]}), "each of the 4 columns"),
        (lambda: fit(within={"s": [0, 1, 2, None]}), "missing label"),
        (lambda: fit(within={"a": [0, 1, 2, 3]}), "in both"),
        (lambda: fit(within=[0, 1, 2, 3]), "must map the name"),
        (lambda: fit(weights=np.zeros(N)), "No row has a weight"),
        (lambda: fit("a:center(age)").pairwise("a"), "0 by the model's own form"),
        (lambda: fit("1").anova(), "nothing to test"),
        (lambda: fit().anova(type=4), "1, 2 or 3"),
        (lambda: fit().anova(test="f"), "`test`"),
        (lambda: fit().anova(rng=0), "only to resampling"),
        (lambda: fit("age + I(2 * age)").anova(), "'age' is not estimable"),
        (lambda: fit("a + c", DATA | {"c": A == "x"}).univariate(), "'c' is not estimable"),
        (lambda: fit("a + age").pairwise("age"), "'age' is not a factor"),
        (lambda: with_empty_cell().anova(type=3), "'a:b' has no row with {'a': 'z', 'b': True}"),
        (lambda: with_empty_cell().pairwise("a"), "'x' and 'z' of 'a' is not estimable"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
