"""The Numba kernel for spatial ranks, against its twin."""

import numpy as np
import pytest

from tests.support.compare import assert_close
from xcanon._backend import HOST
from xcanon._scores.spatial import Coordinates, spatial_ranks

pytest.importorskip("numba")
pytestmark = pytest.mark.only("numpy")


@pytest.mark.parametrize(("b", "n", "p", "k"), [(80, 31, 1, 1), (3, 101, 5, 4), (1, 700, 19, 19)])
def test_ties_close_pairs_and_far_rows(xp, b, n, p, k):
    rng = np.random.default_rng(0)
    x, shares = rng.normal(size=(b, n, p)), rng.random((b, n, 1))
    x[:, 1], x[:, 3] = x[:, 2], x[:, 4] * (1 + 64 * xp.eps)
    x[:, 5:7] *= np.finfo(xp.dtype).max / 1e4
    x[:, 7:9] += x[:, :1] * 1e4
    shares[:, 9] = 0
    x, shares = xp.array(x), xp.array(shares / shares.sum(axis=1, keepdims=True))
    transform = xp.array(np.eye(p, k) + rng.normal(size=(b, p, k)) / p)
    at = Coordinates(transform, np.zeros((b, 1), int), None)
    with HOST.context():
        found = HOST.kernel("spatial_ranks", x, shares, at)
        assert_close(found, spatial_ranks.__wrapped__(HOST, x, shares, at), atol=32 * xp.eps)
    assert found.dtype == xp.dtype and (found[:, 1] == found[:, 2]).all()
