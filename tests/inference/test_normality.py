"""mardia and henze_zirkler."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from scipy import stats

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import (
    R,
    assert_level,
    close,
    every_library,
    load,
    run,
    same_records,
    uncompiled_double,
)
from tests.support.obenchain import with_peak_bytes

pytestmark = pytest.mark.usefixtures("no_kernels")
both = pytest.mark.parametrize("function", [xc.mardia, xc.henze_zirkler])


@uncompiled
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "linnerud", "digits"])
def test_agreement_with_r(xp, name):
    x, tiny = load(name)[0], float(np.finfo(xp.dtype).tiny)
    result, expected = run(xp, xc.mardia, x), R[name]["mardia"]
    close(xp, [result.skewness, result.kurtosis], [expected["b1p"], expected["b2p"]], 1e-8)
    ours = [result.skewness_pvalue, result.kurtosis_pvalue]
    close(xp, ours, [expected["skew_p"], expected["kurt_p"]], 1e-8, 3e-3, tiny)
    result, expected = run(xp, xc.henze_zirkler, x), R[name]["henze_zirkler"]
    close(xp, result.statistic, expected["statistic"], 1e-8)
    close(xp, result.pvalue, expected["p"], 1e-8, 3e-3, tiny)
    assert result.rank == R[name]["rank"]
    assert np.isfinite(result.log_pvalue)


def test_logarithms_go_on_where_pvalues_underflow():
    heavy = xc.mardia(normal(2000, 3) ** 3)
    deviate = (heavy.kurtosis - 3 * 5) / np.sqrt(8 * 3 * 5 / 2000)
    assert heavy.kurtosis_log_pvalue == pytest.approx(np.log(2) + stats.norm.logsf(deviate))
    result = xc.mardia(load("digits")[0])
    assert -1.2e6 < result.skewness_log_pvalue < -1e6  # near -n * b1 / 12
    assert -np.inf < result.kurtosis_log_pvalue < -1000
    two_points = np.arange(900.0)[:, None] % 2
    assert -np.inf < xc.mardia(two_points).kurtosis_log_pvalue < -100


def test_the_sizes_of_longley_and_of_one_species_of_iris_keep_the_law_of_r():
    for n, p in [(16, 6), (50, 4)]:
        result = xc.mardia(normal(n, p))
        deviate = (result.kurtosis - p * (p + 2)) / np.sqrt(8 * p * (p + 2) / n)
        assert result.kurtosis_pvalue == pytest.approx(2 * stats.norm.sf(abs(deviate)), rel=1e-10)


def test_the_kurtosis_of_one_variable_is_tested_as_scipy_does():
    x = normal(50, 40, 1)
    expected = stats.kurtosistest(x[:, :, 0], axis=1).pvalue  # the same curve, approximated
    np.testing.assert_allclose(xc.mardia(x).kurtosis_pvalue, expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(4000, 20, 3), (4000, 20, 17), (1000, 60, 20)])
def test_default_kurtosis_holds_its_level(shape):
    pvalues = xc.mardia(normal(*shape)).kurtosis_pvalue
    for level in (0.05, 0.01, 0.001):
        assert_level(pvalues, level)


def test_default_henze_zirkler_holds_its_level_near_saturation():
    pvalues = xc.henze_zirkler(normal(2000, 12, 10)).pvalue
    for level in (0.5, 0.05, 0.01):
        assert_level(pvalues, level)


def default_pvalues(x, weights=None):
    options = {"weights": weights, "nan_policy": "omit"}
    return xc.mardia(x, **options).kurtosis_pvalue, xc.henze_zirkler(x, **options).pvalue


@pytest.mark.only("numpy-float32", "jit-float64")
def test_each_data_set_gets_the_law_for_its_own_count_and_rank(xp):
    x, weights = xp.stored(normal(3, 12, 10)), np.ones((3, 12))
    x[1, 0], x[1, :, 3:] = np.nan, 0
    weights[2], x[2, :, 2:] = 10, 0
    alone = [x[0], x[1, 1:, :3], np.repeat(x[2, :, :2], 10, axis=0)]
    found = np.transpose(xp(default_pvalues, x, weights))
    close(xp, found, [default_pvalues(one) for one in alone], single=2e-3)


def both_tests(x, n_resamples):
    options = {"nan_policy": "omit", "n_resamples": n_resamples, "rng": 0}
    first, second = xc.mardia(x, **options), xc.henze_zirkler(x, **options)
    return first.skewness, first.kurtosis, second.statistic, first.kurtosis_pvalue, second.pvalue


@every_library
def test_images_and_seeds_give_one_answer_on_every_library(xp):
    x = xp.stored(normal(30, 3))
    wider = np.c_[x, x @ [0.3, 1.7, 0]]
    batch = np.stack([wider, wider * [1e-6, 1, 1e6, 1], wider, wider * 0])
    batch[2, :4] = np.nan
    alone = [both_tests(one, 199) for one in (x, x, x[4:])]
    close(xp, np.transpose(xp(both_tests, batch, 199)), [*alone, [np.nan] * 5])


@uncompiled_double
@both
@pytest.mark.parametrize("p", [2, 15])
def test_weights_repeat_rows(xp, function, p):
    x, counts = normal(140, p), np.arange(140) % 3
    for count in (0, 19):
        options = {"n_resamples": count, "rng": 0 if count else None}
        expected = function(np.repeat(x, counts, axis=0), **options)
        same_records(run(xp, function, x, weights=counts, **options), expected)


def test_simulated_pvalues_hold_their_level_in_small_samples():
    x = normal(2000, 12, 3) @ normal(3, 3, seed=1)
    first, second = (test(x, n_resamples=19_999, rng=1) for test in (xc.mardia, xc.henze_zirkler))
    for pvalues in (first.skewness_pvalue, first.kurtosis_pvalue, second.pvalue):
        assert_level(pvalues, 0.05)
    assert np.mean(xc.mardia(x).skewness_pvalue <= 0.05) < 0.01  # the law for large n does not


@pytest.mark.only("numpy-float32")
def test_many_dimensions_in_single_precision(xp):
    x = xp.stored(normal(20, 100, 40))
    close(xp, run(xp, xc.henze_zirkler, x).pvalue, xc.henze_zirkler(x).pvalue, single=1e-3)
    x = xp.stored(normal(400, 396))  # the kurtosis is 156,822, give or take 0.4
    close(xp, run(xp, xc.mardia, x).kurtosis_pvalue, xc.mardia(x).kurtosis_pvalue, single=1e-3)


@both
def test_what_cannot_be_tested(function):
    with pytest.warns(xc.SaturatedWarning):
        assert np.isnan(next(iter(vars(function(normal(10, 500), n_resamples=9)).values())))
    batch = np.stack([normal(20, 2), normal(20, 2) * np.nan])
    assert function(batch, nan_policy="propagate").rank.tolist() == [2, -1]
    with pytest.raises(ValueError, match="`x` holds NaN"):
        function(batch)
    with pytest.raises(ValueError, match="do not sum to a whole number"):
        function(batch[0], weights=np.full(20, 1.01), n_resamples=9)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(xc.henze_zirkler, (8_000, 3)), (xc.mardia, (20_000, 3)), (xc.mardia, (4_000, 70))],
)
def test_memory_is_linear_in_the_rows(function, shape):
    x = normal(*shape)
    function(x[:200])
    assert with_peak_bytes(lambda: function(x))[1] < 10 * x.nbytes + 3e7  # n x n is 1.3e8 or more


def warns_of_no_power(xp):
    return nullcontext() if xp.traced else pytest.warns(xc.SaturatedWarning, match="`mardia`")


@every_library
def test_henze_zirkler_gives_nan_at_sizes_where_it_cannot_reject(xp):
    x = np.random.default_rng(0).exponential(size=(2, 40, 33))
    x[1, :, 4:] = 0
    with warns_of_no_power(xp):
        result = run(xp, xc.henze_zirkler, x)
    close(xp, result.statistic[0], 1, 1e-3, 1e-3)
    assert np.isnan([result.pvalue[0], result.log_pvalue[0]]).all()
    assert result.pvalue[1] < 1e-3


@pytest.mark.only("numpy")
@pytest.mark.parametrize(("n", "p"), [(200, 100), (600, 300)])
def test_mardia_rejects_what_henze_zirkler_cannot(xp, n, p):
    x = np.exp(normal(n, p))
    for options in ({}, {"n_resamples": 9}):
        with warns_of_no_power(xp):
            assert np.isnan(run(xp, xc.henze_zirkler, x, **options).pvalue)
    assert run(xp, xc.mardia, x).kurtosis_pvalue < 1e-6


@pytest.mark.only("numpy-float32")
def test_henze_zirkler_gives_nan_where_its_spread_underflows(xp):
    with warns_of_no_power(xp):
        found = run(xp, xc.henze_zirkler, normal(320, 300), weights=np.full(320, 100.0))
    assert np.isnan(found.pvalue)


def log_pvalues(x, weights=None):
    first, second = xc.mardia(x, weights=weights), xc.henze_zirkler(x, weights=weights)
    return first.skewness_log_pvalue, first.kurtosis_log_pvalue, second.log_pvalue


@pytest.mark.only("jit-float64")
def test_closed_form_laws_have_derivatives_and_no_callback(xp):
    import jax

    # The first data set takes the finite law of the kurtosis, and the second the normal one.
    x, weights = np.exp(normal(2, 12, 2) / 2), np.array([[1.0], [9.0]]) + np.zeros(12)
    program = jax.jit(jax.grad(lambda *given: sum(log_pvalues(*given)).sum(), (0, 1)))
    program = program.lower(xp.array(x), xp.array(weights))
    assert not re.search(r"custom_call @\w*callback", program.as_text())
    gradients = xp.host(program.compile()(xp.array(x), xp.array(weights)))
    dx, dw = 1e-6 * normal(2, 12, 2, seed=1), 1e-6 * normal(2, 12, seed=2)
    for gradient, step, (a, b) in zip(gradients, (dx, dw), [(dx, 0), (0, dw)], strict=True):
        change = np.subtract(log_pvalues(x + a, weights + b), log_pvalues(x - a, weights - b))
        assert np.sum(gradient * step) == pytest.approx(change.sum() / 2, rel=1e-6)


@pytest.mark.only("cupy-float32")
def test_closed_form_laws_stay_on_the_device(xp):
    small, large = (xp.array(normal(b, 20, 3)) for b in (4, 64))
    costs = [counted(lambda x=x: log_pvalues(x)) for x in (small, large)]
    assert costs[0].bytes_to_host == costs[1].bytes_to_host
