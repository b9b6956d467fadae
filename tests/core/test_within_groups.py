"""The engine's steps with groups, on every library, against the plain formulas."""

import numpy as np
import pytest

from tests.support.compare import assert_close
from xcanon._backend import backend_of
from xcanon._core.factor import factor_within
from xcanon._core.moments import gram_of, moments
from xcanon._core.tolerances import Tolerance

CODES = np.arange(40)[None] % 3


def sample(xp):
    """Well conditioned, in need of a second pass, and constant within groups in one column."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 40, 4))
    x[1, :, 1] = x[1, :, 0] + 0.03 * x[1, :, 1]
    x[2, :, 3] = 0
    return xp.stored(x + 100 * rng.normal(size=(3, 4))[CODES]), rng.integers(0, 3, (3, 40, 1)) * 1.0


def scatters(x, weights):
    members = (np.arange(3)[:, None] == CODES)[:, :, None] * weights[:, None]
    y = x[:, None] - (members * x[:, None]).sum(2, keepdims=True) / members.sum(2, keepdims=True)
    return (members * y).mT @ y


@pytest.mark.jit_sample("float32")
def test_moments_by_group_skip_absent_rows(xp):
    def by_group(x, weights, codes):
        be = backend_of(x)
        with be.context():
            return moments(
                be, x[:, :, :3], weights, codes, 4, beside=x[:, :, 3:], pooled=False
            ).gram

    x, weights = sample(xp)
    found = xp(by_group, np.where(weights > 0, x, np.nan), weights, CODES)
    assert_close(found[:, :3], scatters(x, weights), of_largest=xp.floor)
    assert np.all(found[:, 3] == 0)


def pooled_root(x, weights, codes):
    be = backend_of(x)
    with be.context():
        tolerance = Tolerance(float(be.xp.finfo(x.dtype).eps) ** 0.75)
        known = moments(be, x, weights, codes, 3)
        qr = factor_within(be, x, weights, codes, known, tolerance=tolerance)
        return qr.loadings if qr.scale is None else qr.loadings / qr.scale, qr.rank


def test_the_pooled_root_and_its_rank(xp):
    x, weights = sample(xp)
    root, rank = xp(pooled_root, np.where(weights > 0, x, np.nan), weights, CODES)
    assert rank.tolist() == [4, 4, 3]
    within = scatters(x, weights).sum(1)
    assert_close(root[:2], np.linalg.cholesky(within[:2], upper=True), of_largest=xp.floor)
    assert_close(root[2].T @ root[2], within[2], of_largest=xp.floor)


@pytest.mark.only("jit-float64")
def test_two_derivatives_of_the_pooled_root(xp):
    from jax import jit
    from jax.test_util import check_grads

    x, weights = (xp.array(array[:1]) for array in sample(xp))
    root = jit(lambda x, weights: pooled_root(x, weights, xp.array(CODES))[0])
    check_grads(root, (x, weights + 1), order=2, modes=["fwd"])


@pytest.mark.only("jit-float64")
def test_the_derivative_in_a_weight_of_zero(xp):
    """That of a Gram matrix's trace is the row's squared length. A row of NaN stays absent."""
    import jax

    x = np.array([[[1.0, 2.0], [3.0, 4.0], [np.nan, np.nan]]])

    def trace(weights, x):
        return gram_of(backend_of(x), x, weights)[0].trace()

    slopes = xp(jax.grad(trace), np.array([[[2.0], [0.0], [0.0]]]), x)
    assert slopes.ravel().tolist() == [5, 25, 0]
