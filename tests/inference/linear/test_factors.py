"""Strata and very many groups in the linear tests: factors that are absorbed."""

import numpy as np
import pytest
from scipy import stats

import xcanon as xc
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import (
    TESTS,
    assert_level,
    close,
    every_library,
    one_hot,
    run,
    same_records,
    textbook,
    uncompiled_double,
)
from tests.support.obenchain import with_peak_bytes

pytestmark = pytest.mark.usefixtures("no_kernels")

STRATA = np.arange(40) // 20
CONFOUNDED = np.isin(np.arange(40), [0, 1, 2, 3, *range(20, 36)]).astype(int)


@every_library
def test_strata_count_as_their_indicators(xp):
    x = xp.stored(normal(40, 3) + 3 * STRATA[:, None])
    result = run(xp, xc.manova, x, CONFOUNDED, n_groups=2, strata=STRATA)
    trace = textbook(x, CONFOUNDED, [STRATA])
    close(xp, result.statistic, trace)
    assert (result.df1, result.df2) == (3, 35)
    close(xp, result.pvalue, stats.f.sf(trace / (1 - trace) * 35 / 3, 3, 35))


def test_level_with_groups_confounded_with_strata():
    x = normal(4000, 40, 3) + 3 * STRATA[:, None]
    assert_level(xc.manova(x, CONFOUNDED, strata=STRATA).pvalue, 0.05)


@uncompiled
def test_pairs_as_strata_give_the_test_of_their_differences(xp):
    x = xp.stored(normal(2, 50, 2) + 30 * normal(50, 2, seed=1) + [[[0.5]], [[0]]])
    result = run(xp, xc.hotelling, *x, strata=np.tile(np.arange(50), 2))
    change = x[0] - x[1]
    t2 = 50 * change.mean(0) @ np.linalg.solve(np.cov(change.T), change.mean(0))
    close(xp, result.statistic, t2)
    close(xp, result.log_pvalue, stats.f.logsf(t2 * 48 / 98, 2, 48))


@uncompiled
def test_rounding_and_what_the_strata_determine_are_no_dimensions(xp):
    huge = 1e200 if xp.double else 1e25
    x = xp.stored(normal(40, 2) + (1e8 if xp.double else 1e3) * (STRATA[:, None] - 0.5))
    for scale in (1, huge, 1 / huge):
        images = np.c_[x, x @ [0.3, 1.7], 0.1 + STRATA] * scale
        result = run(xp, xc.manova, images, CONFOUNDED, strata=STRATA, covariates=0.7 * STRATA)
        assert (result.rank, result.df2) == (2, 36)
        close(xp, result.statistic, textbook(x, CONFOUNDED, [STRATA]), 1e-6, 2e-3)


@uncompiled_double
def test_strata_with_every_other_option(xp):
    x, predictors, z = normal(2, 40, 4), normal(2, 40, 2, seed=1), normal(40, 1, seed=2)
    strata, weights = np.arange(40) % 5, np.random.default_rng(0).integers(0, 4, 40) * 1.0
    x[1, strata == 2, 0] = np.nan
    options = {"weights": weights, "column_sets": [[0, 1], [1, 2, 3]], "nan_policy": "omit"}
    for test in TESTS:
        found = run(
            xp, xc.linear_test, x, predictors, covariates=z, strata=strata, test=test, **options
        )
        both = np.c_[z, one_hot(strata)]
        same_records(found, xc.linear_test(x, predictors, covariates=both, test=test, **options))


@every_library
def test_many_groups_agree_with_two_regressions(xp):
    groups = np.arange(200) % 70
    x, z = xp.stored(normal(200, 3) + normal(70, 3, seed=1)[groups]), xp.stored(normal(200, seed=2))
    result = run(xp, xc.manova, x, groups, n_groups=72, covariates=z, test="wilks")
    close(xp, result.statistic, textbook(x, one_hot(groups), [z], "wilks"))
    assert result.df1 == 3 * 69


@uncompiled_double
@pytest.mark.parametrize("test", TESTS)
def test_many_groups_agree_with_their_indicators(xp, test):
    groups, strata = np.arange(240) % 70, np.arange(240) // 100
    x = normal(3, 240, 3) + 1e4 * normal(70, 1, seed=1)[groups]
    z = np.c_[normal(240, seed=2), np.cos(groups)]  # the second takes a contrast of the groups
    x[1, groups > 2], x[2, :, 2] = np.nan, x[2, :, 0]
    x[0, groups == 0] = np.nan
    weights = np.random.default_rng(0).integers(1, 4, 240) * 1.0
    for options in ({}, {"covariates": z, "strata": strata, "weights": weights}):
        options = {**options, "test": test, "nan_policy": "omit", "column_sets": [[0], [0, 1, 2]]}
        found = run(xp, xc.manova, x, groups, **options)
        same_records(found, xc.linear_test(x, one_hot(groups), **options), 1e-6)


def test_many_groups_of_each_data_set_its_own():
    x, codes = normal(2, 300, 2), np.random.default_rng(0).integers(0, 80, (2, 300))
    options = {"covariates": normal(300, seed=1), "n_resamples": 19, "rng": 0}
    found = xc.manova(x, codes, n_groups=80, **options)
    same_records(found, xc.linear_test(x, codes[..., None] == np.arange(80), **options))


@pytest.mark.parametrize("factor", ["groups", "strata"])
@pytest.mark.parametrize("options", [{}, {"test": "roy", "n_resamples": 3, "rng": 0}])
def test_memory_is_linear_in_the_rows(factor, options):
    for n in (20_000, 200_000):
        x, many, few = normal(n, 5), np.arange(n) // 10, np.arange(n) % 2
        labels = {"groups": many} if factor == "groups" else {"groups": few, "strata": many}
        result, peak = with_peak_bytes(lambda: xc.manova(x, **labels, **options))  # noqa: B023
        assert peak < 25 * x.nbytes
        assert 1e-4 < result.pvalue < 1


@pytest.mark.only("jax-float64")
def test_derivatives_pass_through_absorbed_factors(xp):
    import jax

    groups, strata = np.arange(150) % 70, np.arange(150) // 75
    arguments = normal(150, 2), normal(150, 1, seed=1), 1.0 + np.arange(150) % 3
    steps = [normal(*array.shape, seed=9) for array in arguments]

    def along(t):
        x, z, weights = (array + t * step for array, step in zip(arguments, steps, strict=True))
        return xc.manova(x, groups, covariates=z, strata=strata, weights=weights).log_pvalue

    close(xp, jax.jit(jax.grad(along))(0.0), (along(1e-5) - along(-1e-5)) / 2e-5, 1e-6)
