"""The Numba kernels for projection pursuit and for the Beta and F tails."""

import numpy as np
import pytest
from scipy import stats

from tests.support.geometry import normal
from xcanon._backend import HOST
from xcanon._core.special.tails import portable_log_tail
from xcanon._outliers.splits import DIRECTIONS, pursue

pursuit = pytest.importorskip("xcanon._backend.numpy.numba.pursuit")
tails = pytest.importorskip("xcanon._backend.numpy.numba.tails")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(("n", "k", "directions"), [(19, 2, 4), (50, 3, 12), (63, 10, 16)])
def test_pursuit_matches_its_twin(monkeypatch, dtype, tolerance, n, k, directions):
    monkeypatch.setattr(HOST, "has_numba", False)
    used = np.arange(n) % np.array([[99], [7], [3]]) != 2
    given = normal(3, n, k), used, normal(3, directions, k, seed=1), DIRECTIONS[:directions]
    z, used, starts, table = (np.asarray(each, dtype) for each in given)
    arrays = z, used, starts, table[:, 2:]
    for ours, twin in zip(
        pursuit.pursue(*arrays, steps=3), pursue(HOST, *arrays, steps=3), strict=True
    ):
        np.testing.assert_allclose(ours, twin, atol=tolerance)


@pytest.mark.parametrize(
    ("a", "b"), [(0.5, 0.5), (2.5, 27), (24, 175.5), (0.5, 5e6), (500, 5e6), (300, 1), (5e4, 3)]
)
def test_the_tails_match_their_twins(a, b):
    levels = np.r_[10.0 ** -np.arange(1, 200, 9), np.linspace(0.01, 0.99, 200)]
    x = np.r_[np.exp(np.log(levels) / a), 1 - np.exp(np.log(levels) / b), 0, 1, np.nan]
    x = np.r_[x, stats.beta.ppf(levels[-200:], a, b)]
    first, second = np.array([[a], [a], [0]], float), np.array([[b], [b + 1], [b]], float)
    with HOST.context():
        f = x / (1 - x) * b / a
        for law, arrays in [("beta", (x, first, second, 1 - x)), ("f", (f, 2 * first, 2 * second))]:
            twin = portable_log_tail(HOST, law, *np.broadcast_arrays(*arrays))
            found = tails.log_tail(law, *arrays)
            np.testing.assert_allclose(found, twin, rtol=1e-10, atol=1e-280)
