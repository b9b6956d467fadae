"""With many variables, the fast path masks constant columns and bounds the condition closely."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal
from xcanon._core import fallback

pytestmark = pytest.mark.usefixtures("no_kernels")

N, P, DEAD = 90, 33, [0, 7, 32]
LIVE = np.setdiff1d(np.arange(P), DEAD)


def with_dead_columns():
    """Data for one pass, for two, and without dead columns."""
    x = normal(3, N, P).astype(np.float32).astype(np.float64)
    x[1, :, 2] = (x[1, :, 1] + x[1, :, 2] / 32).astype(np.float32)
    x[:2, :, DEAD] = [0, np.float32(0.1), -3 * 2.0**20]
    return x


def by_hand(x, weights=None):
    """`whiten`, by Householder QR of the columns that vary."""
    weights = np.ones(len(x)) if weights is None else weights
    live, z = np.ptp(x[weights > 0], axis=0) > 0, np.zeros(x.shape)
    y = (x - np.average(x, axis=0, weights=weights))[:, live]
    upper = np.linalg.qr(y * np.sqrt(weights / (weights.sum() - 1))[:, None], mode="r")
    z[:, live] = np.linalg.solve(upper.T, y.T).T * np.sign(np.diag(upper))
    return z * (weights > 0)[:, None]


def members(x, new, weights):
    fitted = xc.fit(x, weights=weights)
    own = xc.whiten(x, weights=weights)
    return own, fitted.rank, fitted.off_span(new), fitted.unwhiten(own), fitted.canonical_form(x)


@pytest.mark.only("numpy", "jit-float32", "strict-float64", "torch-float32", "cupy-float32")
def test_constant_columns(xp):
    x, weights = with_dead_columns(), np.arange(N) % 3.0
    new = x[:, 1:4].copy()
    new[:, 1, 0], new[:, 2, 7] = 1e-3, 0.11
    x[:, 0] = 5  # in a row that is absent
    z, rank, off, back, w = xp(members, x, new, weights)
    assert rank.tolist() == [30, 30, 33] and not z[:2, :, DEAD].any()
    assert off.tolist() == [[0, 1, 1], [0, 1, 1], [0, 0, 0]]
    assert_close(back[:, weights > 0], x[:, weights > 0], rtol=xp.floor, atol=xp.floor)
    for at in range(3):
        assert_close(z[at], by_hand(x[at], weights), atol=20 * xp.floor)
    expected = xc.canonical_form(x[0][:, LIVE], weights=weights)[weights > 0]
    assert_close(w[0][weights > 0], np.pad(expected, ((0, 0), (0, 3))), atol=100 * xp.floor)


@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_they_need_no_fallback(monkeypatch, ridge):
    x = with_dead_columns()
    expected = xc.whiten(x[:2, :, LIVE], ridge=ridge)
    monkeypatch.setattr(fallback, "rank_revealing_qr", None)
    assert_close(xc.whiten(x, ridge=ridge)[:2, :, LIVE], expected, atol=1e-11)


@pytest.mark.only("numpy-float32", "jit-float32")
def test_tiny_and_repeated_columns_are_not_masked(xp):
    x = with_dead_columns()
    x[0, :, 3] *= 2.0**-90  # its squares underflow
    x[1, 5, 0] = 2.0**-90
    x[2, :, 4], x[2, :, 0] = x[2, :, 3], 0
    z = xp(xc.whiten, x)
    assert_close(z[:2], [by_hand(one) for one in x[:2]], atol=20 * xp.floor)
    assert_close(z[2], by_hand(x[2] * (np.arange(P) != 4)), atol=20 * xp.floor)


@pytest.mark.only("jit-float64")
def test_the_gradient_is_that_of_the_other_columns(xp):
    import jax

    x, step, target = with_dead_columns()[1], normal(N, P, seed=1), normal(N, P, seed=2)
    gradient = np.asarray(jax.jit(jax.grad(lambda x: (xc.whiten(x) * target).sum()))(x))
    step[:, DEAD] = 0
    slope = np.sum((by_hand(x + 1e-6 * step) - by_hand(x - 1e-6 * step)) * target) / 2e-6
    assert_close(np.sum(gradient * step), slope, rtol=1e-6)
    assert not gradient[:, DEAD].any()


@pytest.mark.parametrize("kind", ["normal", "rectified", "sorted", "equicorrelated"])
def test_sampling_noise_alone_needs_no_second_pass(monkeypatch, kind):
    x = normal(1500, 256)
    if kind == "equicorrelated":
        x = x + 0.3 * normal(1500, 1, seed=1)
    x = {"rectified": np.maximum(x, 0), "sorted": np.repeat(np.sign(x), 4, axis=0) * 0.1}.get(
        kind, x
    )
    x = (x + 0.3).astype(np.float32)
    monkeypatch.setattr("xcanon._core.cholesky_qr.cholesky_qr2", None)
    z, expected = xc.whiten(x).astype(np.float64), by_hand(x.astype(np.float64))
    assert_close(np.cov(z.T), np.eye(256), atol=5e-5)
    assert_close(np.sum(z * z, axis=1), np.sum(expected**2, axis=1), of_largest=5e-5)
