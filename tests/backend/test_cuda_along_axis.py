"""CuPy's reductions, short sorts and gathers, against NumPy's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.budget import counted
from xcanon._backend import backend_of

pytestmark = pytest.mark.only("cupy")

VIEWS = {
    "whole": lambda x: x,
    "reversed": lambda x: x[::-1, :, ::-2],
    "transposed": lambda x: x.transpose(2, 0, 1),
}


def samples(shape):
    """Floats with ties and both infinities and NaN in a few lines; integers; and rare flags."""
    rng = np.random.default_rng(0)
    whole = rng.integers(-4, 5, shape)
    floats = whole / 4
    floats[0, -1, -1], floats[1, 0, 0], floats[-1, 1, 1] = np.nan, np.inf, -np.inf
    return floats, whole, whole > 3, whole > -4


def of_view(name, view, **options):
    return lambda x: getattr(backend_of(x).xp, name)(view(x), **options)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("shape", [(3, 70, 5), (2, 4201, 3), (40, 2, 13)], ids=str)
def test_reductions(xp, order, shape, view):
    for x in samples(shape):
        for name in ("sum", "max", "min", "any", "all", "count_nonzero"):
            for axis, keepdims in (1, False), (-1, True), ((-2, -1), True), (None, False):
                with np.errstate(invalid="ignore"):
                    expected = getattr(np, name)(view(x), axis=axis, keepdims=keepdims)
                found = xp(of_view(name, view, axis=axis, keepdims=keepdims), x)
                assert found.shape == np.shape(expected)
                assert found.dtype.kind == np.asarray(expected).dtype.kind
                assert_array_equal(found, expected)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sorts_are_stable_and_put_nan_last(xp, order, axis, view):
    for x in samples((3, 70, 5)):
        for name in ("sort", "argsort"):
            expected = getattr(np, name)(view(x), axis=axis, stable=True)
            assert_array_equal(xp(of_view(name, view, axis=axis), x), expected)


def test_a_long_sum_is_accurate(xp):
    x = xp.stored(np.random.default_rng(0).random((20_011, 3)) + 1)
    assert_allclose(xp(of_view("sum", VIEWS["whole"], axis=0), x), x.T.copy().sum(1), 4 * xp.eps)
    assert_allclose(
        xp(lambda x: backend_of(x).squares(x.T), x), (x * x).T.copy().sum(1), 4 * xp.eps
    )


def test_a_long_line_is_shared_out_and_a_short_sort_is_one_launch(xp):
    x = xp.array(np.zeros((2, 20_011, 3)))
    be = backend_of(x)
    assert counted(lambda: be.xp.max(x, axis=1)).kernels == {"max_along": 2}
    assert counted(lambda: be.xp.sort(x, axis=-1)).launches == 1


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_take_along_axis(xp, axis, view):
    x = samples((3, 7, 5))[0]
    for shape in view(x).shape, (1, 1, 1):
        indices = np.random.default_rng(0).integers(-3, 3, shape).repeat(2, axis)

        def take(x, indices):
            return backend_of(x).xp.take_along_axis(view(x), indices, axis=axis)

        assert_array_equal(xp(take, x, indices), np.take_along_axis(view(x), indices, axis))
