"""Resampling in the linear tests: against refits, and by the level that it holds."""

import io
import itertools
import sys
from functools import partial

import numpy as np
import pytest
import tqdm
from scipy import stats

import xcanon as xc
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import (
    TESTS,
    assert_level,
    close,
    every_library,
    one_hot,
    residuals,
    run,
    same_records,
    textbook,
    uncompiled_double,
)
from tests.support.obenchain import with_peak_bytes
from xcanon._backend import HOST

pytestmark = pytest.mark.usefixtures("no_kernels")


def drawn(seed, count, n):
    return np.random.default_rng(seed).permuted(np.tile(np.arange(n), (count, 1)), axis=1)


def within(order, keys):
    """Rows of equal key trade places in the order in which the permutation lists them."""
    result = order.copy()
    for key in np.unique(keys):
        result[keys == key] = order[keys[order] == key]
    return result


def refits(x, groups, z, orders, test, strata=None):
    """Freedman and Lane's statistics, larger if more extreme, with the observed one first."""
    rows = ~np.isnan(x).any(axis=1)
    z = z if strata is None else np.c_[z, one_hot(strata)]
    left = np.zeros_like(x)
    left[rows] = residuals(x[rows], z[rows])
    found = [
        textbook(left[rows], one_hot(groups)[order[rows]], [z[order[rows]]], test)
        for order in [np.arange(len(x)), *orders]
    ]
    return np.array(found) * (-1 if test == "wilks" else 1)


def share_as_large(values):
    return np.mean(values >= values[0] - 1e-9)


@uncompiled_double
@pytest.mark.parametrize("test", TESTS)
def test_covariates_are_refitted_under_each_permutation(xp, test):
    for c, p, q in [(2, 3, 2), (3, 3, 0), (4, 4, 3), (4, 2, 1)]:
        x, z, groups = normal(3, 20, p), normal(20, q, seed=1), np.arange(20) % c
        result = run(xp, xc.manova, x, groups, covariates=z, test=test, n_resamples=40, rng=7)
        expected = [share_as_large(refits(one, groups, z, drawn(7, 40, 20), test)) for one in x]
        close(xp, result.permutation_pvalue, expected)


@every_library
@pytest.mark.jit_sample("float64")
def test_strata_missing_rows_and_min_p_agree_with_refits(xp):
    x, z = xp.stored(normal(4, 24, 2)), xp.stored(normal(24, 1, seed=1))
    groups, strata = np.arange(24) % 3, np.arange(24) // 12
    x[0] += 0.6 * (groups == 0)[:, None]
    x[1, [2, 3, 20]], x[3] = np.nan, 0.1
    options = {"n_resamples": 50, "rng": 3, "family_axis": 0, "nan_policy": "omit"}
    result = run(xp, xc.manova, x, groups, n_groups=3, covariates=z, strata=strata, **options)

    single, tails = [], []
    for one in x[:3]:
        absent = np.isnan(one[:, 0])
        orders = [within(order, 2 * strata + absent) for order in drawn(3, 50, 24)]
        found = refits(one, groups, z, orders, "pillai", strata)
        df2 = 2 * (19 - absent.sum())
        single.append(share_as_large(found))
        tails.append(stats.f.sf(found / (2 - found) * df2 / 4, 4, df2))
    least = np.min(tails, axis=0)
    close(xp, result.permutation_pvalue, [*single, np.nan])
    close(xp, result.fwer_pvalue, [*(np.mean(least <= own[0]) for own in tails), np.nan])


@uncompiled
def test_ties_are_hits(xp):
    x = normal(50, 8, 2) + 10 * (np.arange(8) >= 4)[:, None]
    for test in TESTS:
        result = run(xp, xc.manova, x, np.arange(8) // 4, test=test, n_resamples=70)
        close(xp, result.permutation_pvalue, 2 / 70)
    same_split = np.ptp(drawn(0, 69, 8)[:, :4] // 4, axis=1) == 0
    result = run(xp, xc.manova, x, np.arange(8) // 4, n_resamples=69, rng=0)
    close(xp, result.permutation_pvalue, (1 + same_split.sum()) / 70)
    assert same_split.any()
    far = normal(50, 9, 2) + 100 * one_hot(np.arange(9) // 3)[:, :2]
    for test in ("pillai", "wilks"):
        result = run(xp, xc.manova, far, np.arange(9) // 3, test=test, n_resamples=1680)
        close(xp, result.permutation_pvalue, 6 / 1680)


@uncompiled
@pytest.mark.parametrize("test", ["hotelling_lawley", "roy"])
def test_far_groups_agree_with_refits(xp, test):
    groups, z = np.arange(9) // 3, normal(9, 1, seed=1)
    x = xp.stored(normal(2, 9, 2) + 100 * one_hot(groups)[:, :2])
    x[1, 4] = np.nan
    options = {"covariates": z, "n_resamples": 300, "rng": 0, "nan_policy": "omit", "test": test}
    strata = np.array([0, 0, 0, 0, 1, 1, 1, 1, 1])  # many of these keep a group intact
    result = run(xp, xc.manova, x, groups, n_groups=3, strata=strata, **options)
    for one, found in zip(x, result.permutation_pvalue, strict=True):
        orders = [within(order, 2 * strata + np.isnan(one[:, 0])) for order in drawn(0, 300, 9)]
        close(xp, found, share_as_large(refits(one, groups, z, orders, test, strata)))


@uncompiled
@pytest.mark.parametrize("test", TESTS[1:])
@pytest.mark.parametrize("far", [(1, 1), (100, 100), (100, 0.01)])
def test_far_groups_tie_only_with_their_relabellings(xp, test, far):
    groups, gaps = np.arange(9) // 3, np.array(far) * (1e5 if xp.double else 100)
    x = xp.stored(normal(9, 2, seed=1) + gaps * one_hot(groups)[:, 1:])
    splits = [
        one_hot(np.isin(range(9), (0, *first)) + 2 * np.isin(range(9), second))
        for first in itertools.combinations(range(1, 9), 2)
        for second in itertools.combinations(sorted({*range(1, 9)} - {*first}), 3)
    ]
    found = []
    for split in [one_hot(groups), *splits]:
        error = residuals(x, split)
        among = (residuals(x) - error) @ np.linalg.inv(np.linalg.qr(error, "r"))
        roots = np.linalg.svdvals(among) ** 2
        found.append({"wilks": np.prod(1 + roots), "roy": roots[0]}.get(test, roots.sum()))
    expected = np.mean(np.array(found[1:]) >= found[0] * (1 - 1e-7))
    result = run(xp, xc.manova, x, groups, test=test, n_resamples=1680)
    close(xp, result.permutation_pvalue, expected)


@uncompiled
def test_discrete_data_tie_as_in_exact_arithmetic(xp):
    counts = np.random.default_rng(0).integers(0, 3, (30, 10, 1))
    result = run(xp, xc.manova, 0.1 * counts + 0.7, np.arange(10) // 5, n_resamples=252)
    halves = np.array(list(itertools.combinations(range(10), 5)))
    gaps = np.abs(2 * counts[:, halves, 0].sum(-1) - counts.sum(1))
    close(xp, result.permutation_pvalue, np.mean(gaps >= gaps[:, :1], axis=1))


def exact_share(statistic, splits):
    """Among whole numbers, where ties are exact. The first split is the observed one."""
    found = statistic(splits)
    return np.mean(found >= found[..., :1], axis=-1)


@every_library
def test_ties_survive_the_rounding_of_stored_numbers(xp):
    x = 98.6 + np.array([[2, 2], [0, 1], [0, 0], [1, 0], [2, 1], [1, 0]]) / 10
    x = np.stack([x, x + 900])
    result = run(xp, xc.manova, x, np.arange(6) // 3, n_groups=2, n_resamples=20, rng=0)
    close(xp, result.permutation_pvalue, 0.2)


@uncompiled
@pytest.mark.parametrize("offset", [0, 98.6, 1013.2])
def test_rounded_readings_tie_in_every_test(xp, offset):
    counts = np.random.default_rng(0).integers(0, 4, (40, 12))
    counts[:, :2] = [0, 3]
    x, groups = offset + counts[:, :, None] / 10, np.arange(12) // 6
    halves = np.array(list(itertools.combinations(range(12), 6)))
    expected = exact_share(
        lambda at: abs(2 * counts[:, at].sum(-1) - counts.sum(1)[:, None]), halves
    )
    close(
        xp, run(xp, xc.hotelling, x[:, :6], x[:, 6:], n_resamples=924).permutation_pvalue, expected
    )

    orders = np.r_[[np.arange(12)], drawn(0, 299, 12)]
    for at in range(4):  # here the rounding is in the predictor
        centred = 12 * counts[at] - counts[at].sum()
        expected = exact_share(lambda order: abs(centred[order] @ groups), orders)  # noqa: B023
        result = run(xp, xc.linear_test, 1.0 * groups[:, None], x[at], n_resamples=299, rng=0)
        close(xp, result.permutation_pvalue, expected)

    signs = 1 - 2 * (np.arange(2**12)[:, None] >> np.arange(12) & 1)
    expected = exact_share(lambda signs: abs((counts - 1) @ signs.T), signs)
    result = run(xp, xc.hotelling, x, mean=np.array([offset + 0.1]), n_resamples=2**12)
    close(xp, result.permutation_pvalue, expected)

    pairs = counts[:, ::2] - counts[:, 1::2]
    expected = exact_share(lambda signs: abs(pairs @ signs.T), signs[:64, :6])
    strata = np.arange(12) // 2
    apart = x + offset * (strata % 2)[:, None]
    result = run(xp, xc.manova, apart, np.arange(12) % 2, strata=strata, n_resamples=64)
    close(xp, result.permutation_pvalue, expected)


def test_ties_survive_half_precision_and_continuous_data_keep_their_pvalues():
    x = 3.6 + np.array([[2, 2], [0, 1], [0, 0], [1, 0], [2, 1], [1, 0]]) / 10
    result = xc.manova(x.astype(np.float16), np.arange(6) // 3, n_resamples=20)
    assert result.permutation_pvalue == pytest.approx(0.2)
    x = (normal(50, 300, 3) + 1000).astype(np.float32)
    single, double = (
        xc.manova(one, np.arange(300) % 3, n_resamples=999, rng=0) for one in (x, x.astype(float))
    )
    np.testing.assert_allclose(single.permutation_pvalue, double.permutation_pvalue, atol=0.0031)


@every_library
def test_a_far_row_in_both_tables_does_not_tie_all_orders_that_keep_it(xp):
    x, predictor = xp.stored(normal(2, 40, 1))
    x[0] = predictor[0] = 1e7 if xp.double else 3e3
    x[1:] = xp.stored(x[1:] + predictor[1:])
    result = run(xp, xc.linear_test, x, predictor, n_resamples=999, rng=0)
    orders = np.r_[[np.arange(40)], drawn(0, 999, 40)]
    left = np.array([np.sum(residuals(x, predictor[order]) ** 2) for order in orders])
    assert np.sum(orders[:, 0] == 0) > 20
    close(xp, result.permutation_pvalue, np.mean(left <= left[0]))


@uncompiled
@pytest.mark.parametrize("test", TESTS)
def test_many_groups_are_refitted_under_each_permutation(xp, test):
    x, z = xp.stored(normal(2, 210, 2)), xp.stored(normal(210, 1, seed=1))
    groups, strata = np.arange(210) % 70, np.arange(210) // 105
    options = {"test": test, "n_resamples": 12, "rng": 7, "nan_policy": "omit"}
    result = run(xp, xc.manova, x, groups, **options)
    expected = [refits(one, groups, z[:, :0], drawn(7, 12, 210), test) for one in x]
    close(xp, result.permutation_pvalue, list(map(share_as_large, expected)))
    x[1, [0, 70, 140, 5]] = np.nan
    result = run(xp, xc.manova, x, groups, covariates=z, strata=strata, family_axis=0, **options)
    for one, found in zip(x, result.permutation_pvalue, strict=True):
        orders = [within(order, 2 * strata + np.isnan(one[:, 0])) for order in drawn(7, 12, 210)]
        close(xp, found, share_as_large(refits(one, groups, z, orders, test, strata)))
    assert np.all(result.fwer_pvalue >= result.permutation_pvalue)


def test_enumeration_visits_each_arrangement_once():
    x, groups = normal(6, 2), np.array([0, 0, 1, 1, 1, 0])
    z, strata = np.array([[0.0], [0], [0], [1], [1], [2]]), np.array([0, 1, 0, 1, 0, 0])
    every = np.array(list(itertools.permutations(range(6))))
    found = refits(x, groups, z, every, "pillai")
    hits = found[1:] >= found[0] - 1e-9
    call = partial(xc.manova, x, groups, covariates=z, rng=0)
    assert call(n_resamples=180).permutation_pvalue == pytest.approx(hits.mean())
    assert call(n_resamples=178).permutation_pvalue * 179 % 1 == pytest.approx(0, abs=1e-9)
    allowed = (strata[every] == strata).all(axis=1)
    exact = call(n_resamples=48, strata=strata).permutation_pvalue
    found = refits(x, groups, z, every[allowed], "pillai", strata)
    assert exact == pytest.approx(np.mean(found[1:] >= found[0] - 1e-9))


@uncompiled_double
def test_enumeration_is_exact_with_missing_rows(xp):
    x, groups = normal(3, 9, 2), np.arange(9) % 2
    x[1, 0], x[2, [1, 4]] = np.nan, np.nan
    result = run(xp, xc.manova, x, groups, n_resamples=200, nan_policy="omit", family_axis=0)
    kept = ~np.isnan(x[:, :, 0])
    alone = [xc.manova(one[k], groups[k], n_resamples=200) for one, k in zip(x, kept, strict=True)]
    single = np.array([one.permutation_pvalue for one in alone])
    close(xp, result.permutation_pvalue, single)
    close(xp, result.fwer_pvalue, np.minimum(3 * single, 1))
    options = {"n_resamples": 200, "column_sets": [[0], [1]], "nan_policy": "omit"}
    result = run(xp, xc.manova, x[1], groups, **options)
    same_records(result, xc.manova(x[1, 1:], groups[1:], **options))


@uncompiled
def test_padding_does_not_stop_an_enumeration(xp):
    x, groups = normal(2, 20, 2) + 10 * (np.arange(20) % 2)[:, None], np.arange(20) % 2
    weights = 1.0 * (np.arange(20) < [[8], [6]])
    result = run(xp, xc.manova, x, groups, weights=weights, n_resamples=99)
    close(xp, result.permutation_pvalue, [2 / 70, 2 / 20])
    x[:, 6:] = np.nan
    result = run(xp, xc.hotelling, x + 100, n_resamples=99, nan_policy="omit")
    close(xp, result.permutation_pvalue, 2 / 64)


@pytest.mark.only("numpy-float64", "jit-float32")
def test_a_traced_design_is_enumerated_too(xp):
    x, groups = normal(2, 8, 2) + 10 * (np.arange(8) >= 4)[:, None], np.arange(8) // 4
    x[1, 0] = np.nan
    result = run(xp, xc.manova, x, groups, n_groups=2, n_resamples=99, rng=0, nan_policy="omit")
    close(xp, result.permutation_pvalue, [2 / 70, 1 / 35])


@pytest.mark.only("numpy")
def test_mirror_images_tie_in_collinear_data(xp):
    x = normal(300, 8, 3) @ np.array([[1, 1, 1], [0, 1e-2, 0], [0, 0, 1e-3]]) + 5
    result = run(xp, xc.manova, x, np.arange(8) // 4, n_resamples=70)
    assert not np.any(np.round(70 * result.permutation_pvalue) % 2)


def test_each_data_set_may_have_its_own_design():
    x, predictors = normal(3, 20, 2), normal(3, 20, 2, seed=1)
    for n, count in [(20, 99), (5, 120)]:
        options = {"n_resamples": count, "rng": 0, "column_sets": [[0], [1]]}
        result = xc.linear_test(x[:, :n], predictors[:, :n], **options)
        for at in range(3):
            alone = xc.linear_test(x[at, :n], predictors[at, :n], **options)
            np.testing.assert_allclose(result.fwer_pvalue[at], alone.fwer_pvalue)


def test_families_run_along_the_named_axes():
    x, groups = normal(2, 3, 4, 20, 2), np.arange(20) % 2
    call = partial(xc.manova, groups=groups, n_resamples=99, rng=0)
    assert call(x).fwer_pvalue is None
    result = call(x, family_axis=(-1, 0))
    for at in range(3):
        alone = call(x[:, at].reshape(8, 20, 2), family_axis=0)
        np.testing.assert_array_equal(result.fwer_pvalue[:, at].ravel(), alone.fwer_pvalue)
    both = call(x[0, 0], family_axis=0, column_sets=[[0], [1]])
    stacked = call(x[0, 0].mT.reshape(8, 20, 1), family_axis=0)
    np.testing.assert_array_equal(both.fwer_pvalue.ravel(), stacked.fwer_pvalue)


def test_what_cannot_be_tested_stays_out_of_the_family():
    x, groups = np.c_[normal(12, 30), np.ones(12)], np.arange(12) % 2
    sets, call = [[0, 1], [2, 3, 4]], partial(xc.manova, x, groups, n_resamples=99, rng=0)
    with pytest.warns(xc.SaturatedWarning):
        result = call(column_sets=[*sets, range(30), [30]])
    expected = [*call(column_sets=sets).fwer_pvalue, np.nan, np.nan]
    np.testing.assert_array_equal(result.fwer_pvalue, expected)


def test_one_seed_gives_one_answer_whatever_the_block_size(monkeypatch):
    x, groups = normal(40, 30, 3), np.arange(30) % 3
    x[::7, 3] = np.nan
    call = partial(xc.manova, x, groups, n_resamples=1100, family_axis=0, nan_policy="omit")
    expected = call(rng=5)
    monkeypatch.setattr(type(HOST), "block_size", 500)
    monkeypatch.setattr("xcanon._inference.permutation.pvalues._STEP", 32)
    monkeypatch.setattr("xcanon._inference.permutation.arrangements._AT_ONCE", 64)
    same_records(call(rng=np.random.default_rng(5)), expected)


def repeated(trial, rounds=20):
    """Data sets that share permutations err together, so the seed changes too."""
    return np.concatenate([trial(np.random.default_rng(seed)) for seed in range(rounds)])


@pytest.mark.parametrize("test", ["pillai", "wilks"])
def test_level_with_six_covariates(test):
    def trial(rng):
        groups = np.arange(30) % 3
        z = rng.standard_normal((30, 6)) + groups[:, None]
        x = z @ rng.standard_normal((200, 6, 3)) + rng.standard_t(5, (200, 30, 3))
        options = {"covariates": z, "test": test, "n_resamples": 99, "rng": rng}
        return xc.manova(x, groups, **options).permutation_pvalue

    assert_level(repeated(trial), 0.05)


def test_level_within_strata():
    strata = np.arange(40) // 20
    groups = np.isin(np.arange(40), [0, 1, 2, 3, *range(20, 36)])

    def trial(rng, strata_used=strata):
        x = rng.exponential(size=(200, 40, 3)) + 3 * strata[:, None]
        return xc.manova(x, groups, strata=strata_used, n_resamples=99, rng=rng).permutation_pvalue

    assert_level(repeated(trial), 0.05)
    assert np.mean(trial(np.random.default_rng(0), None) <= 0.05) > 0.5


def test_level_with_missing_rows():
    def trial(rng):
        x, groups = rng.exponential(size=(200, 30, 3)), np.arange(30) // 15
        x[rng.random((200, 30)) < 0.1 + 0.3 * groups] = np.nan
        return xc.manova(x, groups, n_resamples=99, rng=rng, nan_policy="omit").permutation_pvalue

    assert_level(repeated(trial), 0.05)


def test_level_of_sign_flips():
    def trial(rng):
        x = rng.standard_t(2, (200, 15, 3)) + 4
        return xc.hotelling(x, mean=4, n_resamples=99, rng=rng).permutation_pvalue

    assert_level(repeated(trial), 0.05)


SETS = [range(2), range(2, 7), range(5, 25), range(60), range(120)]


def test_family_wise_level_over_sets_of_2_to_120_columns():
    def trial(rng):
        x, groups = rng.standard_normal((50, 150, 120)), np.arange(150) % 3
        return xc.manova(x, groups, column_sets=SETS, n_resamples=99, rng=rng).fwer_pvalue

    corrected = repeated(trial, rounds=16)
    assert_level(corrected.min(axis=1), 0.1)
    assert np.all(np.mean(corrected <= 0.1, axis=0) > 0.005)  # no size is shut out


def test_a_small_set_keeps_its_power_beside_large_ones():
    x, groups = normal(20, 150, 120), np.arange(150) % 3
    x[:, groups == 0, :2] += 0.8
    result = xc.manova(x, groups, column_sets=SETS, n_resamples=99, rng=0)
    assert np.mean(result.fwer_pvalue[:, 0] <= 0.05) >= 0.9


def test_memory_does_not_grow_with_the_permutations():
    x, groups = normal(300, 60, 5), np.arange(60) % 3

    def peak(count):
        options = {"n_resamples": count, "family_axis": 0, "rng": 0}
        return with_peak_bytes(lambda: xc.manova(x, groups, **options))[1]

    peak(9)
    assert peak(20_000) < 1.2 * peak(2_000)


@pytest.mark.parametrize(
    ("progress", "terminal", "shown"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_progress_bar(monkeypatch, progress, terminal, shown):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    ticks = itertools.count()  # a clock on which every run is long
    monkeypatch.setattr(tqdm.std, "time", lambda: float(next(ticks)))
    monkeypatch.setattr(sys, "stderr", Screen())
    xc.manova(normal(30, 2), np.arange(30) % 2, n_resamples=999, progress=progress)
    assert ("/999" in sys.stderr.getvalue()) == shown
    xc.mardia(normal(30, 2), n_resamples=77, progress=progress)
    assert ("/77" in sys.stderr.getvalue()) == shown
