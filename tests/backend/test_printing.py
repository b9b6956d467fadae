"""Every record prints in a few lines."""

import numpy as np
import pytest

import xcanon as xc

X = np.random.default_rng(0).standard_normal((50, 8))


def test_small_fields_are_shown_on_one_line():
    found = xc.group_distances([[0], [1], [5], [6]], ["a", "a", "b", "b"])
    assert "counts=[2.0, 2.0]" in repr(found) and "classes=('a', 'b')" in repr(found)
    found = xc.Matches(np.array([1, 0]), np.array([1.23456e-9, 1234.56]))
    assert repr(found) == "Matches(indices=[1, 0], scores=[1.23e-09, 1234.6])"


def test_large_arrays_are_shown_by_their_shapes():
    assert repr(xc.stepwise(X)).splitlines() == [
        "Contributions(axes=<float64 array of shape (50, 8)>,",
        "              kept=<bool array of shape (8,)>,",
        "              share=<float64 array of shape (8,)>)",
    ]


def test_a_record_prints_under_a_jax_trace_and_with_placeholders():
    jax = pytest.importorskip("jax")
    printed = []
    found = xc.Matches(np.zeros(2, np.int32), np.zeros(2, np.float32))
    shapes = jax.eval_shape(lambda record: printed.append(repr(record)) or record, found)
    expected = "Matches(indices=<int32 array of shape (2,)>, scores=<float32 array of shape (2,)>)"
    assert printed == [expected] and repr(shapes) == expected
    assert repr(jax.tree.map(lambda _: None, found)) == "Matches(...)"
    assert repr(jax.tree.map(np.shape, found)) == "Matches(indices=(2,), scores=(2,))"


def test_a_symbolic_size_prints_on_jax():
    jax = pytest.importorskip("jax")
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m"), np.float32)
    assert "shape (m,)" in repr(xc.Matches(rows, None))
