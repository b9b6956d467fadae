"""What distances, `predict` and the fallback ask of a GPU: launches, waits and memory."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted

pytestmark = pytest.mark.only("cupy", "float32")


def normal(xp, *shape):
    return xp.array(np.random.default_rng(0).standard_normal(shape))


def check(small, large, size, launches, syncs, memory):
    """`large` is the cost of a larger batch, which takes up `size` bytes."""
    assert large.launches == small.launches <= launches, large.kernels
    assert large.syncs == small.syncs <= syncs
    assert large.bytes_to_host == small.bytes_to_host <= 8 * syncs
    assert large.peak <= memory * size
    assert not large.loops


@pytest.mark.parametrize("p", [4, 32])
def test_distances_of_one_data_set(xp, p):
    x, part = normal(xp, 400, p), normal(xp, 100, p)
    costs = [counted(lambda x=x: xc.squared_distances(x)) for x in (part, x)]
    check(*costs, 400 * 400 * 4, 15, 1, 1.1)


@pytest.mark.parametrize("covariance", [None, "covariance", "class_covariances"])
@pytest.mark.parametrize(("p", "c", "r"), [(2, 32, 0), (16, 8, 2), (70, 3, 4)])
def test_predict(xp, p, c, r, covariance):
    identities = xp.array(np.broadcast_to(np.eye(p), (c, p, p)))
    options = {covariance: identities[0] if covariance == "covariance" else identities}
    model = xc.ManifoldClassifier(
        normal(xp, c, p, r), offsets=normal(xp, c, p), **options if covariance else {}
    )
    x = normal(xp, 4000 // p, p)
    costs = counted(lambda: model.predict(x[:9])), counted(lambda: model.predict(x))
    check(*costs, x.nbytes, 20, 2, 3)


def singular(x):
    x[..., -1] = x[..., 0]
    return x


@pytest.mark.parametrize(
    "call",
    [
        xc.canonical_form,
        lambda x: xc.canonical_form(singular(x)),
        lambda x: xc.whiten(singular(x), ridge=1e-9 if x.shape[1] > x.shape[2] else 0.1),
        lambda x: xc.fit(singular(x)).singular_values,
    ],
)
@pytest.mark.parametrize("shape", [(3, 50, 4), (2, 200, 32), (3, 8, 40), (2, 32, 50)], ids=str)
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
def test_no_loop_over_a_batch_with_a_small_side(xp, call, shape):
    x = normal(xp, *shape)
    assert counted(lambda: call(x)).loops == []
