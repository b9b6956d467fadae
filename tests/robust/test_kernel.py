"""Numba's concentration steps against their portable twin."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import normal
from xcanon._backend import HOST
from xcanon._robust.concentration import Problem, from_starts

pytest.importorskip("numba")
pytestmark = pytest.mark.slow


def with_and_without(monkeypatch, function):
    with HOST.context():
        fused = function()
        monkeypatch.setattr(HOST, "has_numba", False)
        return fused, function()


@pytest.mark.parametrize(("n", "k", "steps"), [(61, 5, 1), (40, 1, 4), (90, 9, 30)])
def test_the_steps_agree(monkeypatch, n, k, steps):
    rng, b = np.random.default_rng(0), 4096 // (n * k) + 1
    z, weights = normal(b, n, k), rng.integers(0, 3, (b, n)) * 0.75
    z[0, 1::2] = z[0, :-1:2]  # rows that tie
    problem = Problem(z, weights, weights.sum(1) * 0.6, np.full((b, k), 1e-3))
    starts = rng.random((b, 16, n)).argsort()[:, :, : k + 1]
    starts[1, :, -1] = -1
    assert HOST.kernel("concentration", *problem, starts, steps, 1e-4, 1e-8) is not None
    fused, portable = with_and_without(
        monkeypatch, lambda: from_starts(HOST, problem, starts, steps)
    )
    for one, other in zip(fused, portable, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_same_rows_are_chosen(monkeypatch, dtype):
    x = normal(24, 60, 4).astype(dtype)
    x[:8, :12, 0] += 12
    x[6:12, -5:] = 1e30
    x[10:16, :, 3] = np.arange(60) % 3 == 0
    fused, portable = with_and_without(monkeypatch, lambda: xc.robust_fit(x))
    np.testing.assert_array_equal(fused.inliers, portable.inliers)
    np.testing.assert_array_equal(fused.support[:10], portable.support[:10])
