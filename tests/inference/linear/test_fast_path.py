"""Batches in which some data sets take the fast path, and others its fallback."""

from functools import partial

import numpy as np
import pytest

import xcanon as xc
from tests.inference.linear import test_unequal
from tests.inference.test_box_m import textbook as textbook_m
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import TESTS, close, one_hot, run, textbook

N = 60
GROUPS = np.repeat([0, 1, 2], [19, 20, 21])
COVARIATES = normal(N, 2, seed=1)


def mixed(xp):
    """Data sets of every kind, and well-conditioned ones that give the same tests."""
    plain = np.round(64 * normal(5, N, 3)) / 64
    plain[4] += 40.0 * np.eye(3)[GROUPS]  # a strong effect
    x = plain.copy()
    x[1, :, 2] = x[1, :, 0] + x[1, :, 2] / (2**20 if xp.double else 2**6)
    x[2] += 2**10
    x[3, :, 1] = x[3, :, 0] - x[3, :, 2]
    return x, [*plain[:3], plain[3][:, ::2], plain[4]]


@uncompiled
@pytest.mark.parametrize("test", TESTS)
def test_the_criteria(xp, test):
    x, same = mixed(xp)
    found = run(xp, xc.manova, x, GROUPS, test=test)
    expected = [textbook(one, one_hot(GROUPS), test=test) for one in same]
    close(xp, found.statistic, expected, 1e-8, 3e-4)
    assert found.rank.tolist() == [3, 3, 3, 2, 3]
    found = run(xp, xc.manova, x, GROUPS, test=test, covariates=COVARIATES, strata=np.arange(N) % 2)
    known = [xp.stored(COVARIATES), np.arange(N) % 2]
    expected = [textbook(one, one_hot(GROUPS), known, test) for one in same]
    close(xp, found.statistic, expected, 1e-8, 3e-4)


@uncompiled
def test_the_tests_of_own_covariances_and_of_one_mean(xp):
    x, same = mixed(xp)
    found = run(xp, xc.manova, x, GROUPS, equal_covariance=False)
    expected = np.transpose([test_unequal.textbook(one, GROUPS)[:2] for one in same])
    close(xp, (found.statistic, found.df2), expected, 1e-8, 3e-4)
    expected = [textbook_m(one, GROUPS)[0] for one in same]
    close(xp, run(xp, xc.box_m, x, GROUPS).statistic, expected, 1e-8, 3e-4)
    gaps = [one.mean(axis=0) - one[0] for one in same]
    expected = [N * d @ np.linalg.solve(np.cov(y.T), d) for d, y in zip(gaps, same, strict=True)]
    close(xp, run(xp, xc.hotelling, x, mean=x[:, 0]).statistic, expected, 1e-8, 3e-4)


@pytest.mark.only("numpy-float32", "numpy-float64")
def test_a_weak_effect_in_many_rows_keeps_its_digits(xp):
    x, groups = xp.stored(normal(60_000, 3) + 100), np.arange(60_000) % 3
    expected = -np.log(textbook(x, one_hot(groups), test="wilks")) * (60_000 - 5) / 6
    close(xp, run(xp, xc.manova, x, groups, test="wilks").f, expected, 1e-4, 1e-3)
    close(xp, run(xp, xc.box_m, x, groups).statistic, textbook_m(x, groups)[0], 1e-8, 1e-3)


@pytest.mark.only("numpy-float32")
def test_nearly_collinear_variables_raise_no_false_alarm_of_unequal_covariances(xp):
    groups = np.arange(20_000) % 10 == 0
    for seed, share in enumerate(np.geomspace(3e-4, 3e-3, 12)):
        x = xp.stored(normal(20_000, 2, seed=seed) @ [[1, 1], [0, share]])
        found = run(xp, xc.manova, x, groups)
        close(xp, found.statistic, textbook(x, one_hot(groups)), atol=1e-6)


@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: xc.manova(x, GROUPS, test="wilks", nan_policy="propagate"),
        lambda x: xc.manova(x, GROUPS, weights=np.arange(N) % 3, nan_policy="omit"),
        lambda x: xc.linear_test(x[..., :2], x[..., 2:], nan_policy="propagate"),
        lambda x: xc.manova(x, GROUPS, equal_covariance=False, nan_policy="propagate"),
        lambda x: xc.box_m(x, GROUPS, nan_policy="propagate"),
        lambda x: xc.hotelling(x, nan_policy="propagate"),
    ],
)
def test_a_large_batch_gives_each_data_set_its_own_result(call):
    x = normal(800, N, 3)
    x[5, :, 1], x[300, 7, 0], x[799] = 2.0, np.nan, x[799] + 1e4 * GROUPS[:, None]
    found = call(x)
    for at in (0, 5, 300, 301, 799):
        alone = call(x[at])
        assert found.rank[at] == alone.rank
        np.testing.assert_allclose(found.log_pvalue[at], alone.log_pvalue, rtol=1e-9)


@uncompiled
@pytest.mark.parametrize(
    "call",
    [
        partial(xc.manova, groups=GROUPS),
        partial(xc.manova, groups=GROUPS, covariates=COVARIATES, test="wilks"),
        partial(xc.manova, groups=GROUPS, equal_covariance=False),
        partial(xc.box_m, groups=GROUPS),
        xc.hotelling,
    ],
)
def test_weights_are_checked_on_either_route(xp, call):
    x, weights = mixed(xp)[0], np.tile(np.arange(N) % 4 + 0.0, (5, 1))
    expected = run(xp, call, x, weights=weights).log_pvalue
    x[:, 0], weights[2, 5] = np.nan, np.inf
    found = run(xp, call, x, weights=weights, nan_policy="propagate")
    close(xp, found.log_pvalue, np.where(np.arange(5) == 2, np.nan, expected))
    assert found.rank.tolist() == [3, 3, -1, 2, 3]
    weights[2, 5] = -1
    with pytest.raises(ValueError, match="`weights` holds -1 in data set 2 at row 5"):
        run(xp, call, x, weights=weights)
    weights[2, 5], x[1, 3, 2] = 1, np.nan
    with pytest.raises(ValueError, match="data set 1 at row 3, column 2"):
        run(xp, call, x, weights=weights)
