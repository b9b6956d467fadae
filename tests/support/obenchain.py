"""The paper's quantities by their definitions, and what the tests of sections 2 to 6 share."""

import tracemalloc
from dataclasses import fields
from functools import cache

import numpy as np
import pytest

from tests.support.compare import assert_close
from tests.support.geometry import uncompiled_and
from xcanon._backend import HOST

TABLE_2_1 = np.array([[-2.0, 1], [-3, -1], [1, 1], [2, -1], [3, 2]])
TABLE_2_1_W = np.array(
    [
        [-0.075634463422, -0.671983117330, 0.229812408091, -0.162904998141, 0.680710170802],
        [-0.600925212577, -0.138675049056, -0.046225016352, 0.785825277986, 0],
    ]
).T

# JAX compiles each function anew for each precision, so it gets one eager and one traced.
every_library = uncompiled_and("jax-float64", "jit-float32")
traced = pytest.mark.only("jit-float64")


def normal(*shape, seed=0):
    """Unlike the geometry's, draws of different shapes are independent."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def centred(x):
    return x - x.mean(axis=-2, keepdims=True)


def projection(x):
    """(2.3), for data whose rank is plain to see."""
    y = centred(x)
    return y @ np.linalg.pinv(y, rtol=1e-9)


def squared_distances(x):
    """(3.7)."""
    p = projection(x)
    leverage = np.linalg.diagonal(p)
    return leverage[..., :, None] + leverage[..., None, :] - 2 * p


def form(x):
    """(2.8) to (2.11): Gram-Schmidt on the columns of P, last first."""
    axes = []
    for column in projection(x)[::-1]:
        for axis in axes * 2:
            column = column - axis * (axis @ column)
        if (length := np.linalg.norm(column)) > 1e-7:
            axes.append(column / length)
    return np.array(axes).T


@cache
def arrays_of(function):
    """The same function, giving the arrays of its record as a tuple."""

    def call(*arguments, **options):
        record = function(*arguments, **options)
        return tuple(getattr(record, item.name) for item in fields(record) if not item.metadata)

    return call


def with_peak_bytes(call):
    """A call's result and the most memory it held, without the kernels, whose compiler counts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HOST, "has_numba", False)
        tracemalloc.start()
        try:
            return call(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def assert_near(actual, expected, tolerance):
    """Agreement to an absolute tolerance, in shape too, with NaN in the same places."""
    if isinstance(actual, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_near(one, other, tolerance)
        return
    assert_close(np.asarray(actual, float), expected, atol=tolerance)


def check_derivatives(function, start, *, order=1):
    """The reverse-mode gradient, and its own derivative, against central differences on NumPy."""
    import jax

    def loss(point):
        results = jax.tree.leaves(function(point))
        return sum((normal(*part.shape, seed=7) * part).sum() for part in results)

    direction, step = normal(*start.shape, seed=8), 1e-4
    before, here, after = (loss(start + k * step * direction) for k in (-1, 0, 1))
    if order == 1:
        gradient = jax.jit(jax.grad(loss))(start)
    else:
        gradient, change = jax.jit(lambda at: jax.jvp(jax.grad(loss), (at,), (direction,)))(start)
        curvature = (after - 2 * here + before) / step**2
        assert np.vdot(change, direction) == pytest.approx(curvature, rel=1e-4)
    assert np.vdot(gradient, direction) == pytest.approx((after - before) / (2 * step), rel=1e-5)
