"""Float64 tables on the host keep their rank beside float32 data whose present rows are traced."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xcanon as xc
from tests.support.inference_cases import textbook

pytestmark = pytest.mark.only("jax-float32")
RNG = np.random.default_rng(3)
TIME = RNG.uniform(-1, 1, (40, 1))
X = np.float32(RNG.normal(size=(40, 2)) + 3 * TIME**3)
RAW, SCALED = (2010 + 10 * TIME) ** [1, 2, 3], TIME ** [1, 2, 3]
RAW[:2] = 0  # padding, by which the table as a whole says little of the other rows


def test_predictors_under_traced_weights(xp):
    import jax

    def test(x, weights):
        found = xc.linear_test(x, RAW[:, 2:], covariates=RAW[:, :2], weights=weights)
        return found.statistic, found.df2

    weights = np.float32(np.arange(40) >= [[2], [5]])
    statistic, df2 = jax.jit(jax.vmap(test, (None, 0)))(xp.array(X), xp.array(weights))
    expected = [textbook(np.float64(X[i:]), SCALED[i:, 2], [SCALED[i:, :2]]) for i in (2, 5)]
    assert_allclose(statistic, expected, rtol=1e-4)
    assert df2.tolist() == [33, 30]


def test_covariates_beside_a_traced_predictor(xp):
    import jax

    dose = np.float32(np.cos(np.arange(38)))
    test = jax.jit(lambda x, dose: xc.linear_test(x, dose, covariates=RAW[2:]).statistic)
    expected = textbook(np.float64(X[2:]), dose, [SCALED[2:]])
    assert_allclose(test(xp.array(X[2:]), xp.array(dose)), expected, rtol=1e-3)


def test_a_second_set_under_omitted_rows(xp):
    import jax

    x = np.where(np.arange(40)[:, None] < 2, np.nan, X)
    found = jax.jit(lambda x: xc.canonical_correlations(x, RAW, nan_policy="omit"))(xp.array(x))
    bases = [np.linalg.qr(a - a.mean(axis=0)).Q for a in (np.float64(X[2:]), SCALED[2:])]
    assert found.y_rank == 3
    assert_allclose(found.correlations, np.linalg.svdvals(bases[0].T @ bases[1]), atol=1e-4)
    exact = xc.canonical_correlations(np.float64(X[2:]), RAW[2:]).y_weights
    assert_allclose(found.y_weights, exact, rtol=1e-3)
