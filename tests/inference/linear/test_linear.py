"""manova, linear_test and hotelling: the observed test."""

import dataclasses
import pickle

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import xcanon as xc
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import (
    TESTS,
    R,
    close,
    every_library,
    load,
    one_hot,
    run,
    same_records,
    textbook,
    uncompiled_double,
)

X, TWO, THREE = normal(200, 3), np.arange(200) % 2, np.arange(200) % 3
LABELLED = ["iris", "wine", "breast_cancer", "digits"]


def assert_as_in_r(xp, result, expected, test="pillai"):
    ours = [result.statistic, result.f, result.df1, result.df2]
    close(xp, ours, [expected[key] for key in ("statistic", "F", "df1", "df2")], 1e-8, 3e-4)
    if (
        test == "roy"
    ):  # R's p-value is a lower bound; hypothesis/test_largest_root.py has the exact one
        assert result.log_pvalue >= expected["log_p"] * (1 + 3e-4)
        return
    close(xp, result.log_pvalue, expected["log_p"], 1e-8, 3e-4)
    if xp.double:
        close(xp, result.pvalue, expected["p"], 1e-8)


@uncompiled
@pytest.mark.parametrize("name", LABELLED)
def test_manova_agrees_with_r(xp, name):
    x, groups = load(name)
    for test in TESTS:
        result = run(xp, xc.manova, x, groups, test=test)
        assert_as_in_r(xp, result, R[name]["manova"][test], test)
        assert (result.rank, result.count) == (R[name]["rank"], len(x))
        assert result.permutation_pvalue is None
        assert result.fwer_pvalue is None


@uncompiled
@pytest.mark.parametrize("name", ["iris", "wine"])
def test_covariates_agree_with_r(xp, name):
    (x, groups), expected = load(name), R[name]["mancova"]
    y, z = x[:, expected["response_columns"]], x[:, expected["covariate_columns"]]
    for test in TESTS:
        result = run(xp, xc.manova, y, groups, covariates=z, test=test)
        assert_as_in_r(xp, result, expected[test], test)
    result = run(xp, xc.linear_test, y, one_hot(groups), covariates=z)
    assert_as_in_r(xp, result, expected["pillai"])


@every_library
@pytest.mark.jit_sample("float64")
def test_a_batch_with_bad_members_agrees_with_r(xp):
    x, groups = load("iris")
    batch = np.stack([x, x * [1e-6, 1, 1e6, 1], x * 0 + 0.1, x])
    batch[3, 7, 1] = np.nan
    result = run(xp, xc.manova, batch, groups, n_groups=3, test="wilks", nan_policy="propagate")
    expected = R["iris"]["manova"]["wilks"]
    for field, key in [("statistic", "statistic"), ("df2", "df2"), ("log_pvalue", "log_p")]:
        close(xp, getattr(result, field), [expected[key]] * 2 + [np.nan] * 2, 1e-8)
    assert result.rank.tolist() == [4, 4, 0, -1]
    close(xp, result.count, [150, 150, 150, np.nan])


@uncompiled
@pytest.mark.parametrize("name", LABELLED)
def test_two_samples_agree_with_r(xp, name):
    (x, groups), expected = load(name), R[name]["hotelling"]
    result = run(xp, xc.hotelling, *(x[groups == label] for label in expected["groups"]))
    ours = [result.statistic, result.f, result.df1, result.df2, result.log_pvalue]
    theirs = [expected[key] for key in ("T2", "F", "df1", "df2")] + [np.log(expected["p"])]
    close(xp, ours, theirs, 1e-8, 3e-4)


@every_library
def test_one_sample_agrees_with_its_formula(xp):
    x, means = xp.stored(normal(2, 9, 3) + 0.5), np.array([[0.0, 0, 0], [1, -2, 1e6]])
    result = run(xp, xc.hotelling, x, mean=means, n_resamples=512)
    signs = 1 - 2 * (np.arange(512)[:, None] >> np.arange(9) & 1)

    def t2(rows):
        return 9 * rows.mean(0) @ np.linalg.solve(np.cov(rows.T), rows.mean(0))

    expected = np.array([t2(x[0]), t2(x[1] - means[1])])
    close(xp, result.statistic, expected, 1e-8)
    close(xp, result.pvalue, stats.f.sf(expected * 6 / 24, 3, 6), 1e-8, 1e-3)
    flipped = np.array([t2(x[0] * row[:, None]) for row in signs])
    close(xp, result.permutation_pvalue, [np.mean(flipped >= expected[0] * (1 - 1e-9)), 2 / 512])


def test_one_sample_with_one_column_is_the_t_test():
    result = xc.hotelling(X, mean=[0.1, 0.2, 0.3], column_sets=[[2], [0]])
    expected = stats.ttest_1samp(X[:, [2, 0]], [0.3, 0.1])
    np.testing.assert_allclose(result.pvalue, expected.pvalue)


def test_one_sample_against_a_mean_off_its_span():
    x = np.c_[X[:10], np.full(10, 2.0)]
    on, off = (xc.hotelling(x, mean=[0, 0, 0, last], n_resamples=1024) for last in (2, 3))
    same_records(on, xc.hotelling(X[:10], n_resamples=1024))
    assert (off.statistic, off.pvalue, off.permutation_pvalue) == (np.inf, 0, 2 / 1024)


@every_library
def test_a_constant_sample_rejects_every_mean_but_its_own(xp):
    x, means = np.full((12, 2), 0.1), np.array([[0.0, 0], [0.1, 0], [0.1, 0.1]])
    result = run(xp, xc.hotelling, x, mean=means, n_resamples=2**12)
    close(xp, result.statistic, [np.inf, np.inf, np.nan])
    close(xp, result.pvalue, [0, 0, np.nan])
    close(xp, result.permutation_pvalue, [2 / 2**12, 2 / 2**12, np.nan])
    assert result.rank.tolist() == [1, 1, 0]


def test_numeric_predictors_agree_with_two_regressions():
    x, predictors, covariates = normal(40, 4), normal(3, 40, 3, seed=1), normal(40, 2, seed=2)
    for test in TESTS:
        result = xc.linear_test(x, predictors, covariates=covariates, test=test)
        expected = [textbook(x, one, [covariates], test) for one in predictors]
        np.testing.assert_allclose(result.statistic, expected, rtol=1e-10)
    simple = xc.linear_test(x[:, :1], covariates[:, 0])
    assert simple.pvalue == pytest.approx(stats.pearsonr(x[:, 0], covariates[:, 0]).pvalue)


@uncompiled
@pytest.mark.parametrize("test", TESTS)
def test_units_offsets_and_redundant_columns_change_nothing(xp, test):
    z = xp.stored(X + 1e3)
    plain, huge = z - 1e3, 1e200 if xp.double else 1e25
    images = [
        plain * [1e-6, 1, 1e6],
        plain * huge,
        plain / huge,
        z,
        np.c_[z, 0.3 * z[:, 0] + 1.7 * z[:, 1]],
        np.c_[np.full(200, 0.1), plain],
        np.c_[plain, plain],
    ]
    for covariates in ([], [normal(200, 2, seed=3)]):
        expected = textbook(plain, one_hot(THREE), covariates, test)
        options = {"test": test, "covariates": covariates[0] if covariates else None}
        results = [run(xp, xc.manova, image, THREE, **options) for image in images]
        close(xp, [result.statistic for result in results], expected, 1e-9, 1e-3)
        close(xp, [result.pvalue for result in results], results[0].pvalue, 1e-9, 1e-3)
        assert {(int(result.rank), float(result.df2)) for result in results} == {
            (3, float(results[0].df2))
        }


@uncompiled
def test_a_response_that_the_covariates_explain_is_no_dimension(xp):
    z = xp.stored(normal(200, 2, seed=1) + 30)
    x = np.c_[z @ [0.3, 1.7], X]
    result = run(xp, xc.manova, x, THREE, covariates=np.c_[z, z[:, :1]])
    assert (result.rank, result.df1, result.df2) == (3, 6, 2 * (195 - 3 + 2))
    close(xp, result.statistic, textbook(X, one_hot(THREE), [z]), single=1e-3)


def test_wide_data_of_low_rank_can_be_tested():
    x, z = normal(12, 2), normal(12, seed=1)
    options = {"covariates": z, "n_resamples": 99, "rng": 0, "test": "wilks"}
    wide = xc.manova(x @ normal(2, 5000, seed=2), THREE[:12], **options)
    same_records(wide, xc.manova(x, THREE[:12], **options))


@uncompiled
def test_a_strong_effect_keeps_its_digits(xp):
    shift = 1e8 if xp.double else 1e3
    x = xp.stored(X[:30] + shift * (THREE[:30, None] == 0) * [1, 0, 0])
    with mpmath.workdps(60):
        centre = lambda rows: rows - mpmath.ones(rows.rows) * rows / rows.rows  # noqa: E731
        parts = [centre(mpmath.matrix(rows.tolist())) for rows in (x, x[::3], x[1::3], x[2::3])]
        total, *within = (part.T * part for part in parts)
        error = within[0] + within[1] + within[2]
        wilks = mpmath.det(error) / mpmath.det(total)
        trace = sum((error**-1 * total)[j, j] for j in range(3)) - 3
        log_p = mpmath.log(mpmath.betainc(25, 3, 0, mpmath.sqrt(wilks), regularized=True))
    result = run(xp, xc.manova, x, THREE[:30], test="wilks")
    close(xp, [result.statistic, result.log_pvalue], [float(wilks), float(log_p)], 1e-6, 1e-3)
    result = run(xp, xc.manova, x, THREE[:30], test="hotelling_lawley")
    close(xp, result.statistic, float(trace), 1e-6, 1e-3)


@uncompiled
@pytest.mark.usefixtures("no_kernels")
def test_pvalues_are_right_for_many_rows(xp):
    x, groups = xp.stored(normal(200_000, 2)), np.arange(200_000) % 3
    wilks = textbook(x, one_hot(groups), test="wilks")
    expected = stats.f.sf((wilks**-0.5 - 1) * (200_000 - 4) / 2, 4, 2 * (200_000 - 4))
    close(xp, run(xp, xc.manova, x, groups, test="wilks").pvalue, expected, 1e-7, 1e-3)


@uncompiled
def test_no_effect_and_perfect_separation(xp):
    for test, none, perfect in zip(TESTS, (0, 1, 0, 0), (1, 0, np.inf, np.inf), strict=True):
        options = {"test": test, "n_resamples": 99, "rng": 0}
        result = run(xp, xc.manova, np.r_[X, X, X], np.arange(600) // 200, **options)
        close(xp, result.statistic, none, atol=1e-10)
        close(xp, [result.pvalue, result.permutation_pvalue], 1)
        result = run(xp, xc.manova, np.c_[X, TWO], TWO, **options)
        close(xp, [result.statistic, result.pvalue, result.permutation_pvalue], [perfect, 0, 0.01])
        result = run(xp, xc.manova, np.c_[X, THREE], THREE, **options)
        assert result.pvalue < 1e-30
        close(xp, result.permutation_pvalue, 0.01)


@uncompiled
def test_saturated_data_give_nan_and_a_warning(xp):
    for p in (9, 2000):
        with pytest.warns(xc.SaturatedWarning, match="no degrees of freedom"):
            result = run(xp, xc.manova, normal(10, p), TWO[:10], n_resamples=9, rng=0)
        assert np.isnan([result.statistic, result.pvalue, result.permutation_pvalue]).all()
        assert result.rank == 9
    assert run(xp, xc.manova, normal(10, 8), TWO[:10]).df2 == 1
    with pytest.warns(xc.SaturatedWarning):
        assert np.isnan(run(xp, xc.hotelling, normal(10, 10)).pvalue)
    assert run(xp, xc.hotelling, normal(10, 9)).df2 == 1


@uncompiled_double
def test_weights_repeat_rows_and_zero_hides_them(xp):
    x, z, groups = normal(24, 3), normal(24, 1, seed=1), THREE[:24]
    counts = np.random.default_rng(0).integers(0, 4, 24)
    rows = np.repeat(np.arange(24), counts)
    padded, side = (np.where(counts[:, None] > 0, array, np.nan) for array in (x, z))
    for test in TESTS:
        options = {"test": test, "n_resamples": 99, "rng": 1}
        weighted = run(xp, xc.manova, padded, groups, covariates=side, weights=counts, **options)
        same_records(weighted, xc.manova(x[rows], groups[rows], covariates=z[rows], **options))
    weighted = run(xp, xc.hotelling, padded, weights=counts, n_resamples=99, rng=1)
    same_records(weighted, xc.hotelling(x[rows], n_resamples=99, rng=1))
    weighted = run(xp, xc.hotelling, padded[:10], padded[10:], weights=counts)
    same_records(weighted, xc.hotelling(x[rows[rows < 10]], x[rows[rows >= 10]]))


@uncompiled_double
def test_omitted_rows_belong_to_their_own_data_set(xp):
    x, z, groups = normal(3, 30, 2), normal(30, 1, seed=1), THREE[:30]
    x[1, :4, 0], x[2, groups > 0], z[29] = np.inf, np.nan, np.nan
    result = run(xp, xc.manova, x, groups, covariates=z, nan_policy="omit")
    for at, rows in enumerate([slice(0, 29), slice(4, 29)]):
        expected = textbook(x[at, rows], one_hot(groups[rows]), [z[rows]])
        close(xp, result.statistic[at], expected)
    assert np.isnan(result.pvalue[2])  # one group is left
    assert result.count.tolist() == [29, 25, 10]


@uncompiled_double
def test_column_sets_are_data_sets_of_their_own(xp):
    x, sets = normal(2, 30, 7), [[0, 1, 2], [3], [1, 4], [-2, 0, 3]]
    x[:, :, 6], x[1, 5, 4] = np.nan, np.nan
    result = run(xp, xc.manova, x, THREE[:30], column_sets=sets, nan_policy="omit")
    alone = [xc.manova(x[:, :, one], THREE[:30], nan_policy="omit").pvalue for one in sets]
    close(xp, result.pvalue, np.transpose(alone))
    assert result.count.tolist() == [[30] * 4, [30, 30, 29, 30]]
    result = run(xp, xc.manova, x, THREE[:30], column_sets=sets, nan_policy="propagate")
    assert result.rank.tolist() == [[3, 1, 2, 3], [3, 1, -1, 3]]
    with pytest.raises(ValueError, match="data set 1 at row 5, column 4"):
        run(xp, xc.manova, x, THREE[:30], column_sets=sets)


def test_a_coarse_column_costs_the_others_in_its_table_no_rank():
    coarse, fine = X[:, 0].astype("f4"), X[:, 1:] + 1e9
    copy = coarse * np.float32(0.3)
    frame = pd.DataFrame({"a": coarse, "b": fine[:, 0], "c": fine[:, 1], "d": copy})
    sets = [{"b", "c"}, ["b", "a"], ["a", "c"], list(np.ones(4, bool))]
    result = xc.manova(frame, THREE, column_sets=sets)
    plain = np.c_[coarse, fine - 1e9]
    expected = [textbook(plain[:, at], one_hot(THREE)) for at in ([1, 2], [0, 1], [0, 2], ...)]
    np.testing.assert_allclose(result.statistic, expected, 1e-6)
    assert result.rank.tolist() == [2, 2, 2, 3]


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_tables_and_labels_of_any_kind(table):
    frame = table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "g": np.array(list("xyz"))[THREE]})
    sets = [["c", "a"], [False, True, False]]
    result = xc.manova(frame[["a", "b", "c"]], frame["g"], column_sets=sets)
    same_records(result, xc.manova(X, THREE, column_sets=[[2, 0], [1]]))
    result = xc.manova(frame[["a", "b"]], frame["g"], covariates=frame["c"])
    same_records(result, xc.manova(X[:, :2], THREE, covariates=X[:, 2:]))
    result = xc.hotelling(frame[["a", "b"]][:90], frame[["b", "a"]][90:])
    same_records(result, xc.hotelling(X[:90, :2], X[90:, :2]))
    result = xc.hotelling(frame[["a", "b"]], mean=frame[["b", "a"]].mean())
    assert result.statistic < 1e-20


def test_integers_keep_their_differences():
    small = np.random.default_rng(0).integers(0, 50, (40, 3))
    stamps, groups = small + 2**60, TWO[:40]
    same_records(xc.manova(stamps, groups), xc.manova(small * 1.0, groups))
    same_records(xc.linear_test(X[:40], stamps), xc.linear_test(X[:40], small * 1.0))
    same_records(xc.hotelling(stamps[:9], stamps[9:]), xc.hotelling(small[:9] * 1.0, small[9:]))
    same_records(xc.hotelling(stamps, mean=2**60 + 20), xc.hotelling(small * 1.0, mean=20))
    halves = (X + 3).astype(np.float16)
    halves = np.c_[halves, halves[:, 0] + halves[:, 1]]
    result = xc.hotelling(halves[:90], halves[90:])
    assert (result.rank, result.statistic.dtype) == (3, np.float32)


def test_samples_of_two_precisions_have_the_rank_of_the_coarser():
    x = np.c_[X + 1e3, (X + 1e3) @ [0.3, 1.7, 0]]
    single = x.astype(np.float32)
    assert xc.hotelling(single[:90], x[90:]).rank == xc.hotelling(x[:90], single[90:]).rank == 3
    assert xc.hotelling(x, mean=single[0]).rank == 3


def test_batches_broadcast_and_may_be_empty():
    x, codes = normal(2, 1, 30, 2), np.random.default_rng(0).integers(0, 3, (3, 30))
    codes[2] = 1
    result = xc.manova(x, codes, n_groups=4)
    expected = [[textbook(one[0], one_hot(row)) for row in codes[:2]] + [np.nan] for one in x]
    np.testing.assert_allclose(result.statistic, expected)
    empty = xc.manova(normal(0, 30, 2), THREE[:30], n_resamples=9, family_axis=0, rng=0)
    assert empty.pvalue.shape == empty.fwer_pvalue.shape == (0,)


@every_library
def test_a_batch_in_which_no_design_tests_anything(xp):
    x, codes = X[:30], np.ones((2, 30), int)
    results = [
        run(xp, xc.linear_test, x, codes[..., None] * 0.1),
        run(xp, xc.manova, x, codes, n_groups=3),
    ]
    if not xp.traced:
        results += [
            run(xp, xc.linear_test, x, x[:, 0], covariates=x[None, :, :2]),
            run(xp, xc.manova, x, TWO[:30], weights=codes * TWO[:30]),
            run(xp, xc.manova, x, TWO[:30], weights=codes * TWO[:30], equal_covariance=False),
            run(xp, xc.box_m, x, codes, n_groups=3),
        ]
    assert all(np.isnan(result.pvalue).all() for result in results)


def test_weights_too_large_to_resample_are_refused():
    with pytest.raises(MemoryError, match="repeats each row"):
        xc.manova(X, TWO, weights=np.full(200, 1e12), n_resamples=9)


def test_the_result_is_a_record():
    result = xc.manova(X, THREE)
    same_records(result, pickle.loads(pickle.dumps(result)))
    assert repr(result).startswith("LinearTest(statistic=")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.pvalue = 0


HOLE = np.where(np.arange(200)[:, None] == 4, np.nan, X)


def test_responses_with_every_row_omitted_give_nan_and_blame_no_predictor():
    assert np.isnan(xc.linear_test(X * np.nan, X[:, 0], nan_policy="omit").pvalue)
    assert np.isnan(xc.manova(X * np.nan, TWO, covariates=X[:, 0], nan_policy="omit").pvalue)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xc.manova(X, TWO, covariates=3.0 * TWO + 1), "confounded with `covariates`"),
        (lambda: xc.manova(HOLE, TWO, covariates=TWO, nan_policy="omit"), "confounded"),
        (lambda: xc.manova(X, TWO, covariates=HOLE * 0 + TWO[:, None], nan_policy="omit"), "confo"),
        (lambda: xc.linear_test(X, X[:, 0], covariates=X), "`predictors` are confounded"),
        (lambda: xc.linear_test(X, np.full(200, 0.1)), "`predictors` are constant"),
        (lambda: xc.linear_test(X, X[:, :0]), "`predictors` has no columns"),
        (lambda: xc.manova(X, ["a"] * 200), "single group"),
        (lambda: xc.manova(X, TWO * 0, n_groups=2), "single group"),
        (lambda: xc.manova(X, TWO, weights=TWO), "single group among the rows"),
        (lambda: xc.manova(X, TWO[:199]), "one label for each of the 200 rows"),
        (lambda: xc.manova(X, [None, *TWO[1:]]), "missing label at row 0"),
        (lambda: xc.manova(X[:, 0], TWO), r"x\[:, None\]"),
        (lambda: xc.manova(X, TWO, test="lawley"), "`test` must be one of"),
        (lambda: xc.manova(HOLE, TWO), "`x` holds NaN .* row 4"),
        (lambda: xc.manova(HOLE, TWO, covariates=X[:, 0]), "`x` holds NaN .* row 4, column 0"),
        (lambda: xc.manova(X, TWO, covariates=HOLE), "`covariates` holds NaN .* row 4"),
        (lambda: xc.manova(X, TWO, covariates=X[:9]), r"`covariates` must have shape \(..., 200"),
        (lambda: xc.manova(normal(2, 200, 3), TWO, covariates=normal(3, 200, 1)), "broadcast"),
        (lambda: xc.manova(X, TWO, strata=TWO[:9]), "`strata` must hold one label"),
        (lambda: xc.manova(X, TWO, strata=[TWO, TWO]), "shared by the batch"),
        (lambda: xc.manova(X, TWO, strata=TWO), "constant within each of the `strata`"),
        (lambda: xc.manova(X, TWO, covariates=pd.Series(THREE, dtype="category")), "categorical"),
        (lambda: xc.linear_test(X, TWO, covariates=X[:, 0], strata=TWO, n_resamples=9), "`strata`"),
        (lambda: xc.manova(X, TWO, n_resamples=-1), "must be at least 0"),
        (lambda: xc.manova(X, TWO, n_resamples=1e3), "plain integer"),
        (lambda: xc.manova(X, TWO, n_resamples=9, rng="seed"), "`rng` must be"),
        (lambda: xc.manova(X, TWO, n_resamples=9, weights=TWO + 0.5), "whole numbers"),
        (lambda: xc.manova(X, TWO, family_axis=0, n_resamples=9), r"batch has shape \(\)"),
        (lambda: xc.manova(X[None], TWO, family_axis=0), "`family_axis` applies only to resamp"),
        (lambda: xc.hotelling(X[None], family_axis=0), "`family_axis` applies only to resamp"),
        (lambda: xc.linear_test(X, TWO, rng=0), "`rng` applies only to resampling"),
        (lambda: xc.hotelling(X, X, progress=True), "`progress` applies only to resampling"),
        (lambda: xc.manova(X, TWO, n_resamples=10**12), "at most 1,000,000,000"),
        (lambda: xc.hotelling(X, n_resamples=10**12), "at most 1,000,000,000"),
        (lambda: xc.mardia(X, n_resamples=10**12), "at most 1,000,000,000"),
        (lambda: xc.henze_zirkler(X, n_resamples=10**12), "at most 1,000,000,000"),
        (lambda: xc.manova(X, TWO, progress="yes"), "`progress` must be"),
        (lambda: xc.manova(X, TWO, column_sets=[0, 1]), r"sets\[0\]` must be a list of columns"),
        (lambda: xc.manova(X, TWO, column_sets={"a": [0]}), "Pass its `values"),
        (lambda: xc.manova(X, TWO, column_sets=[]), "`column_sets` is empty"),
        (lambda: xc.manova(X, TWO, column_sets=[[0], []]), r"`column_sets\[1\]` is empty"),
        (lambda: xc.manova(X, TWO, column_sets=[[3]]), "holds 3, but `x` has only"),
        (lambda: xc.manova(X, TWO, column_sets=[["a"]]), "holds 'a', which is no column"),
        (lambda: xc.hotelling(X, X[:, :2]), "`y` must have the 3 columns"),
        (lambda: xc.hotelling(X, HOLE), "`y` holds NaN .* row 4"),
        (lambda: xc.hotelling(X, HOLE, column_sets=[[1]]), "`y` holds NaN .* row 4, column 1"),
        (lambda: xc.hotelling(X, X, mean=0), "`mean` is for one sample"),
        (lambda: xc.hotelling(X, X, weights=TWO), "and then those of `y`"),
        (lambda: xc.hotelling(X, mean=[0, 0]), "`mean` must be one number"),
        (lambda: xc.hotelling(X, mean=np.nan), "`mean` holds a value that is not finite"),
        (lambda: xc.hotelling(X, strata=TWO), "need a second sample"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
