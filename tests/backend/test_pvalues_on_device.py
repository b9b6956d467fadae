"""The classifiers' p-values stay on the device, and have derivatives."""

import numpy as np
import pytest
from scipy import stats

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal

AXES = np.eye(3)[None, :, :1]  # the first axis, so that the other two give the distance


def pvalues(x):
    return xc.ManifoldClassifier(AXES, covariance=np.eye(3)).decide(x).pvalues


@pytest.mark.only("jit")
@pytest.mark.jit_sample("float32")
def test_decide_has_a_derivative_and_exports(xp):
    import jax

    x = xp.stored(normal(5, 3))
    gradient = jax.jit(jax.grad(lambda x: pvalues(x).sum()))
    density = stats.chi2.pdf(np.sum(x[:, 1:] ** 2, axis=1, keepdims=True), 2)
    expected = -2 * density * x * [0, 1, 1]
    np.testing.assert_allclose(xp.host(gradient(xp.array(x))), expected, atol=xp.floor)
    jax.export.export(jax.jit(pvalues), platforms=["cuda"])(xp.array(x))  # refuses a callback


@pytest.mark.only("cupy-float32")
def test_decide_sends_no_rows_to_the_host(xp):
    costs = [counted(lambda n=n: pvalues(xp.array(normal(n, 3)))) for n in (8, 800)]
    assert all(cost.bytes_to_host <= 8 * cost.syncs <= 24 for cost in costs)  # flags and counts
