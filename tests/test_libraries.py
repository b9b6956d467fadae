"""The libraries under test are there, and the stand-in for CuPy has CuPy's faults."""

import numpy as np
import pytest

import xcanon as xc
from xcanon._backend import backend_of
from xcanon._backend.cupy_backend import CupyBackend

from . import cupy_standin
from .cupy_standin import namespace, taken_for_cupy
from .geometry import close, normal, uncompiled_and
from .libraries import LIBRARIES


@pytest.mark.parametrize("name", LIBRARIES)
def test_library_is_present(name):
    if reason := LIBRARIES[name].missing():
        pytest.skip(reason)
    library = LIBRARIES[name]("float32")
    with library.context():
        assert library(lambda x: x + 1, np.zeros(1)) == 1


def test_the_stand_in_gets_the_cupy_back_end():
    with taken_for_cupy():
        assert type(backend_of(namespace.zeros(3))) is CupyBackend


def test_the_stand_in_keeps_apart_from_numpy():
    ones = namespace.ones(3)
    for mix in (
        lambda: np.asarray(ones),
        lambda: ones + np.ones(3),
        lambda: np.ones(3) * ones,
        lambda: namespace.concat([ones, np.ones(3)]),
    ):
        with pytest.raises(TypeError):
            mix()


def test_the_stand_in_fails_in_silence():
    for bad in ([[1.0, 2], [2, 1]], [[1.0, 1], [1, 1]], [[np.nan, 0], [0, 1]]):
        for function in (namespace.linalg.cholesky, namespace.linalg.inv):
            assert np.isfinite(function(namespace.asarray(bad)).get()).all()
    with pytest.raises(ValueError, match="shape"):
        namespace.linalg.solve(namespace.eye(2), namespace.ones((3, 2, 2)))


def factorise(gram):
    be = backend_of(gram)
    with be.context():
        return be.cholesky(gram)


@uncompiled_and("jit-float32")
@pytest.mark.parametrize("p", [3, 12])
def test_a_failed_cholesky_is_not_finite_and_spoils_no_other(xp, p):
    x = normal(5, 40, p)
    gram = x.mT @ x
    gram[1, 1, 1] = 1e-3
    gram[2, -1] = gram[2, :, -1] = 0
    gram[3, 0, 0] = np.nan
    upper, inverse = xp(factorise, gram)
    assert np.isfinite(inverse).all(axis=(1, 2)).tolist() == [True, False, False, False, True]
    close(upper[::4], np.linalg.cholesky(gram[::4]).mT, xp.floor)


@pytest.mark.only("standin-float64")
def test_calls_to_cupy_do_not_grow_with_the_batch(xp, monkeypatch):
    calls, launch = [], cupy_standin._on_device
    counted = lambda *arguments, **options: calls.append(1) or launch(*arguments, **options)  # noqa: E731
    monkeypatch.setattr(cupy_standin, "_on_device", counted)
    block = np.random.default_rng(0).standard_normal((10, 32, 4))
    block[0, :, 3] = block[0, :, 0]  # every route is taken: singular, tied and ill conditioned
    block[1, -2] = block[1, -1]
    block[2, :, 1] = block[2, :, 0] + 1e-4 * block[2, :, 1]
    counts = []
    for copies in (10, 10, 1000):  # the first call fills caches
        calls.clear()
        xp(xc.canonical_form, np.tile(block, (copies, 1, 1)))
        counts.append(len(calls))
    assert 0 < counts[1] == counts[2]
