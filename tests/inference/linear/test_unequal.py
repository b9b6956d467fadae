"""Groups with covariances of their own: the Wald test, and the warning of the classical one."""

import itertools
import warnings
from functools import partial

import numpy as np
import pytest
from scipy import linalg, stats

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal
from tests.support.inference_cases import (
    close,
    every_library,
    run,
    same_records,
    uncompiled_double,
)
from tests.support.libraries import UNCOMPILED

wald = partial(xc.manova, equal_covariance=False)


def samples(b, sizes, p, deviations=(2, 1, 0.5), seed=0):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    scale = np.resize(deviations, len(sizes))[groups, None]
    return normal(b, len(groups), p, seed=seed) * scale, groups


def textbook(x, groups):
    """T, df2 and the p-value from the contrasts of the means, and the rank of their covariance."""
    parts = [x[groups == label] for label in np.unique(groups)]
    c, p = len(parts), x.shape[1]
    contrasts = np.kron(np.c_[np.eye(c - 1), -np.ones(c - 1)], np.eye(p))
    variances = [np.atleast_2d(np.cov(part.T)) / len(part) for part in parts]
    inverse, q = linalg.pinvh(
        contrasts @ linalg.block_diag(*variances) @ contrasts.T, rtol=1e-11, return_rank=True
    )
    gaps = contrasts @ np.concatenate([part.mean(axis=0) for part in parts])
    traces, noise = [], []
    for part, variance, own in zip(parts, variances, np.split(contrasts, c, axis=1), strict=True):
        if variance.any():
            share = inverse @ own @ variance @ own.T
            traces.append(np.trace(share))
            noise.append((np.trace(share @ share) + traces[-1] ** 2) / (len(part) - 1))
    t, d = gaps @ inverse @ gaps, q * (q + 1) / sum(noise)
    if c == 2:  # Krishnamoorthy and Yu (2004)
        return t, d - q + 1, stats.f.sf(t * (d - q + 1) / (q * d), q, d - q + 1), q
    # The F law with the mean and variance of a sum of one T² for each group.
    ratio = np.minimum(np.divide(noise, traces), 0.9)
    means, tail = 1 / (1 - ratio), np.minimum(ratio * (p + 2) / (p + 1), 1)
    mean = np.average(means, weights=traces)
    squares = np.average(means**2 * (1 + tail / (1 - tail * c / (c + 10))), weights=traces)
    df2 = 4 + (q + 2) / (squares / mean**2 - 1)
    return t, df2, stats.f.sf(t / (q * mean) * df2 / (df2 - 2), q, df2), q


def fields(result):
    return result.statistic, result.df2, result.pvalue, result.df1


@every_library
def test_the_statistic_and_its_law(xp):
    x, groups = samples(3, (9, 14, 20), 3)
    x = xp.stored(x @ normal(3, 3) + 5)
    found = run(xp, wald, x, groups, n_groups=3)
    close(xp, fields(found), np.transpose([textbook(one, groups) for one in x]), single=1e-3)
    close(xp, (found.df1, found.rank, found.count), [[6] * 3, [3] * 3, [43] * 3])


@pytest.mark.parametrize("c", [2, 4, 5, 7, 40])
def test_the_statistic_for_any_number_of_groups(c):
    (x,), groups = samples(1, np.arange(c) % 3 + 8, 2)
    found = wald(x, groups)
    assert found.test == "wald"
    assert fields(found) == pytest.approx(textbook(x, groups), rel=1e-10)
    assert found.pvalue == pytest.approx(stats.f.sf(found.f, found.df1, found.df2), rel=1e-10)
    order = np.random.default_rng(0).permutation(c)
    same_records(wald(x, order[groups]), found)


@every_library
def test_groups_that_are_constant_in_one_column(xp):
    rows = np.arange(50)
    rare = np.c_[np.sin(rows), rows == 49]
    plain = [rare, np.c_[np.cos(rows), rows % 31 == 3], np.c_[rows == 5, rows % 12 == 11] * 1.0]
    x = np.stack([*plain, *(one @ [[1, 0.3], [-0.7, 2]] + 3 for one in plain)])
    found = run(xp, wald, x, rows // 10, n_groups=5)
    expected = np.transpose([textbook(one, rows // 10) for one in plain] * 2)
    close(xp, fields(found), expected, 1e-7, 1e-3)
    close(xp, (found.statistic[0], found.df1[0]), (2.7200956, 5), 1e-7)


def test_a_rare_column_gives_no_tiny_pvalues():
    x, groups = samples(500, (10,) * 5, 2, (1,))
    x[:, :, 1] = x[:, :, 1] > 1.8
    assert np.nanmin(wald(x, groups).pvalue) > 1e-4
    found = wald(x[:20], groups, n_resamples=99, rng=0)
    assert np.abs(found.permutation_pvalue - found.pvalue).max() < 0.35


@pytest.mark.filterwarnings("ignore:Precision loss")
@pytest.mark.parametrize("spread", [3, 0])
def test_one_variable_gives_welchs_t_test(spread):
    x, y = spread * normal(4, 6, 1) + 1, normal(4, 15, 1, seed=1)
    found = xc.hotelling(x, y, equal_covariance=False)
    welch = stats.ttest_ind(x[..., 0], y[..., 0], axis=1, equal_var=False)
    expected = (welch.statistic**2, welch.df, welch.pvalue)
    np.testing.assert_allclose((found.statistic, found.df2, found.pvalue), expected, rtol=1e-9)


@pytest.mark.only("numpy-float32", "numpy-float64")
def test_a_huge_effect_keeps_its_digits(xp):
    (x,), groups = samples(1, (12, 20), 3)
    x = xp.stored(x + (1e7 if xp.double else 300) * groups[:, None])
    found = run(xp, wald, x, groups, n_resamples=99, rng=0)
    close(xp, (found.statistic, found.df2), textbook(x, groups)[:2], 1e-6, 1e-3)
    close(xp, found.permutation_pvalue, 0.01)


@pytest.mark.parametrize("row", [0, 20])
def test_one_far_entry_leaves_the_other_groups_their_digits(xp, row):
    """T tends to a limit as the entry grows, and is within 1e-4 of it at 1e5."""
    x, groups = samples(1, (12, 20, 15), 3)
    x[0, row, 0] = 1e5
    expected = textbook(x[0], groups)[0]
    x[0, row, 0] = 1e30 if xp.double else 1e12
    close(xp, run(xp, wald, x, groups, n_groups=3).statistic, expected, 1e-4, 2e-4)


@every_library
def test_one_far_entry_in_singular_or_collinear_data(xp):
    (x,), groups = samples(1, (12, 20, 15), 4)
    constant, rare = np.c_[np.ones(47), x[:, 1:]], np.c_[np.arange(47) == 20, x[:, 1:]]
    summed = np.c_[x[:, 1] + x[:, 2], x[:, 1:]]
    collinear = np.c_[x[:, 3] + x[:, 0] / 100, x[:, 1:]]
    x = xp.stored(np.stack([constant, rare, summed, collinear]))
    x[:, 3, 3] = 1e4  # as far as the textbook's pseudoinverse can follow
    expected = [textbook(one, groups)[0] for one in (x[0, :, 1:], x[1], x[2, :, 1:])]
    x[:, 3, 3] = 1e12
    found = run(xp, wald, x, groups, n_groups=3)
    assert found.df1.tolist() == [6, 7, 6, 8]
    close(xp, found.statistic[:3], expected, 1e-3, 1e-3)


@uncompiled_double
def test_more_columns_than_rows_if_few_are_pivots(xp):
    (x,), groups = samples(1, (8, 9, 12), 2)
    found = run(xp, wald, np.c_[np.ones((29, 20)), x @ normal(2, 20, seed=1)], groups)
    close(xp, fields(found), textbook(x, groups))


@pytest.mark.only("numpy-float32")
def test_a_constant_group_beside_collinear_ones(xp):
    (x,), groups = samples(1, (12, 20, 15), 2)
    x[groups == 0] = 0.3
    found = run(xp, wald, x @ [[1, 1], [0, 1e-3]], groups)
    close(xp, fields(found), textbook(x, groups), single=1e-2)


@pytest.mark.only("jit-float64")
def test_the_derivative_in_singular_data_with_a_far_entry(xp):
    import jax

    (x,), groups = samples(1, (12, 20, 15), 3)
    x[:, 0], x[3, 2] = np.arange(47) == 20, 1e8
    mixing = np.c_[np.eye(3), [1, 2, 0]]
    # The step keeps the constant groups constant, and turns the direction in which they are.
    step = normal(47, 3, seed=1) * [0, 0, 1] + x[:, 1:2] * [1, 0, 0]

    def log_pvalue(t):
        return wald((x + t * step) @ mixing, groups, n_groups=3).log_pvalue

    slope = jax.jit(jax.grad(log_pvalue))(xp.array(np.zeros(())))
    assert float(slope) == pytest.approx((log_pvalue(1e-4) - log_pvalue(-1e-4)) / 2e-4, rel=1e-5)


def test_groups_that_differ_where_none_varies():
    (x,), groups = samples(1, (12, 20), 2)
    assert wald(np.c_[x, groups], groups).pvalue < 1e-50


@uncompiled_double
def test_redundant_columns_weights_omitted_rows_and_empty_groups(xp):
    (x,), groups = samples(1, (8, 9, 12), 2)
    weights = np.arange(len(x)) % 3 + 0.0
    rows = np.repeat(np.arange(len(x)), weights.astype(int))
    wide = np.c_[np.ones(len(x)), x, x @ [1, 2]]
    found = run(xp, wald, wide, 2 * groups, n_groups=6, weights=weights)
    close(xp, fields(found), textbook(x[rows], groups[rows]))
    close(xp, (found.rank, found.df1), [2, 4])
    x[3, 1] = np.nan
    found = run(xp, wald, x, groups, nan_policy="omit", column_sets=[[0], [0, 1]])
    expected = [textbook(x[:, :1], groups), textbook(np.delete(x, 3, 0), np.delete(groups, 3))]
    close(xp, found.pvalue, [one[2] for one in expected])


def by_enumeration(x, groups):
    """The p-value of each distinct labelling, and the observed one."""
    labellings = np.array(sorted(set(itertools.permutations(groups))))
    return np.array([textbook(x, labels)[2] for labels in labellings]), textbook(x, groups)[2]


@every_library
def test_permutations_are_ranked_by_their_own_pvalues(xp):
    x, groups = samples(3, (3, 5), 2)
    x = xp.stored(x + groups[:, None])
    found = run(xp, wald, x, tuple(groups), n_resamples=99, family_axis=0)
    every, observed = map(np.array, zip(*(by_enumeration(one, groups) for one in x), strict=True))
    reached = observed[:, None] * (1 + 1e-9)
    close(xp, found.permutation_pvalue, np.mean(every <= reached, axis=1))
    close(xp, found.fwer_pvalue, np.mean(every.min(axis=0) <= reached, axis=1))


def test_permutations_with_ties_omitted_rows_and_labels_of_each_data_set():
    x = 98 + np.array([[6, 7, 6, 9, 8, 7, 9, 10], [1, 2, 3, np.nan, 2, 4, 5, 7]])[..., None] / 10
    groups = np.array([[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 0, 0, 1, 1]])
    found = wald(x, groups, n_groups=2, n_resamples=9999, nan_policy="omit")
    for one, labels, pvalue in zip(x, groups, found.permutation_pvalue, strict=True):
        kept = np.isfinite(one[:, 0])
        every, observed = by_enumeration(one[kept], labels[kept])
        assert pvalue == pytest.approx(np.mean(every <= observed * (1 + 1e-9)))


def test_what_cannot_be_tested():
    x, groups = samples(3, (3, 12), 3)
    x[1, :, 2], x[2] = 0, 7
    with pytest.warns(xc.SaturatedWarning, match="too few rows for a covariance"):
        found = wald(x, groups, n_resamples=9, rng=0)
    assert found.rank.tolist() == [3, 2, 0]
    for field in (found.statistic, found.df2, found.pvalue, found.permutation_pvalue):
        assert np.isnan(field).tolist() == [True, False, True]
    assert wald(x[:0], groups, n_resamples=9).permutation_pvalue.shape == (0,)


@pytest.mark.parametrize(
    "options", [{"covariates": normal(12)}, {"strata": np.arange(12) // 4}, {"test": "wilks"}]
)
def test_options_that_the_wald_test_lacks_are_refused(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` cannot be used"):
        wald(normal(12, 2), np.arange(12) % 2, **options)


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="needs a second sample"):
        xc.hotelling(normal(12, 2), equal_covariance=False)
    with pytest.raises(TypeError, match="True or False"):
        xc.hotelling(normal(12, 2), normal(9, 2), equal_covariance="no")


def warnings_of(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xc.manova(*arguments, **options)
    return sum(one.category is xc.UnequalCovarianceWarning for one in caught)


@every_library
@pytest.mark.parametrize(("deviations", "says"), [((2, 1), "often"), ((1, 3), "seldom")])
def test_the_classical_test_warns_when_it_is_far_off(xp, deviations, says):
    x, groups = samples(8, (10, 40), 4, deviations)
    if xp.traced:
        run(xp, xc.manova, x, tuple(groups))
        return
    with pytest.warns(xc.UnequalCovarianceWarning, match=f"too {says}.*equal_covariance=False"):
        run(xp, xc.hotelling, x[:, :10], x[:, 10:])


def test_the_warning_catches_most_single_data_sets_and_seldom_errs():
    def share(b, *arguments):
        x, groups = samples(b, *arguments)
        return np.mean([warnings_of(one + 3 * groups[:, None], groups) for one in x])

    assert share(100, (10, 40), 4, (2, 1)) > 0.85
    assert share(300, (10, 40), 4, (1,)) <= 0.01
    assert share(300, (3, 6, 30), 1, (1,)) <= 0.01


def test_the_warning_judges_a_call_as_a_whole():
    x, groups = samples(200, (10, 40), 4, (1,))
    x[0, :10] *= 5
    assert warnings_of(x[0], groups) == 1
    assert warnings_of(x, groups) == 0
    assert warnings_of(x[0], groups, column_sets=[[0], [1, 2], [0, 1, 3]]) == 1
    x[:, :10] *= 1.35  # too little to see in most single data sets
    assert warnings_of(x, groups) == 1
    x[:, ::7, 0] = np.nan
    assert warnings_of(x, np.tile(groups, (200, 1)), n_groups=3, nan_policy="omit") == 1


def test_copies_of_a_data_set_are_no_further_evidence():
    x, groups = samples(60, (5, 40), 1, (1,))
    assert sum(warnings_of(np.tile(one, (50, 1, 1)), groups) for one in x) <= 1


def test_no_warning_for_a_balanced_design_or_a_group_that_is_too_small():
    x, groups = samples(5, (20, 20), 3, (9, 1))
    assert not warnings_of(x, groups) + warnings_of(x, groups, weights=np.ones(40))
    x, groups = samples(5, (10, 40), 3, (9, 1))
    assert not warnings_of(x[:, 7:], groups[7:])


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("n_resamples", [0, 9])
def test_the_warning_looks_past_covariates(xp, n_resamples):
    covariates = normal(50, 2, seed=7) * np.where(np.arange(50) < 10, 5, 1)[:, None]
    for spreads, expected in [((4, 1), 1), ((1, 1), 0)]:
        x, groups = samples(20, (10, 40), 3, spreads)
        x = xp.array(x + covariates @ normal(2, 3, seed=8))
        assert warnings_of(x, groups, covariates=covariates, n_resamples=n_resamples) == expected


@pytest.mark.only("cupy-float32")
@pytest.mark.parametrize("test", ["pillai", "wilks"])
@pytest.mark.parametrize(("sizes", "p"), [((10, 20, 30), 5), ((10, 50), 1), ((40, 160), 32)])
def test_the_warning_stays_within_the_budget(xp, sizes, p, test):
    costs = []
    for b in (96, 192):
        x, groups = map(xp.array, samples(b, sizes, p, (1,)))
        costs.append(counted(partial(xc.manova, x, groups, test=test)))
    assert costs[0].launches == costs[1].launches <= 60
    assert costs[1].syncs <= 3
    assert not costs[1].loops
    assert costs[0].bytes_to_host == costs[1].bytes_to_host
    assert costs[1].peak <= 3 * x.nbytes


def test_the_default_criterion_is_refused_too_if_it_is_named():
    x, groups = samples(1, [12, 12], 2)
    with pytest.raises(ValueError, match="`test` cannot be used with equal_covariance=False"):
        wald(x, groups, test="pillai")
    assert xc.manova(x, groups).test == "pillai"


@pytest.mark.parametrize(("c", "p"), [(2, 3), (3, 1), (3, 4), (6, 2)])
def test_with_equal_sample_covariances_the_effect_size_is_the_classical_one(c, p):
    x = (normal(1, 12, p) + normal(c, 1, p, seed=1)).reshape(-1, p)
    groups = np.repeat(np.arange(c), 12)
    classical = xc.manova(x, groups, test="hotelling_lawley").partial_eta_squared
    np.testing.assert_allclose(wald(x, groups).partial_eta_squared, classical, rtol=1e-10)
