"""The reader of new rows that every fitted model shares."""

import numpy as np
import pytest

from xcanon._inputs.new_rows import Model, read_new_rows

MEAN = np.array([[1.0, 2.0, 3.0 + 1e-10]])
MODEL = Model("model", MEAN, (), 3)


def test_a_fit_is_moved_only_when_it_differs_from_the_rows():
    fit = (MEAN,)
    rows = read_new_rows(np.ones((2, 3)), "x", MODEL, "raise")
    assert rows.moved(fit) is fit and rows.moved_exactly(fit) is fit
    rows = read_new_rows(np.ones((2, 3), np.float32), "x", MODEL, "raise")
    assert rows.moved(fit)[0].dtype == np.float32
    assert rows.moved_exactly(fit)[1][0, 2] == pytest.approx(1e-10, rel=1e-5, abs=0)


@pytest.mark.parametrize("together", [False, True])
def test_bad_rows_and_invalid_data_sets_are_marked(together):
    x = np.array([[1.0, 2.0, 3.0], [np.nan, 0.0, 0.0]])
    rows = read_new_rows(x, "x", MODEL._replace(batch=(2,)), "propagate")
    rows = rows.invalidate(None, np.array([False, True])).flattened(together=together)
    assert rows.finish(rows.parts[0].sum(axis=-1), -1).tolist() == [[6, -1], [-1, -1]]


def test_a_vector_is_one_row_only_where_that_is_allowed():
    rows = read_new_rows([1, 2, 3], "x", MODEL, "raise", allow_vector=True)
    assert rows.finish(sum(rows.parts)).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="must have shape"):
        read_new_rows([1, 2, 3], "x", MODEL, "raise")


def test_the_number_of_rows_may_be_symbolic_on_jax():
    jax = pytest.importorskip("jax")

    def sums(x):
        rows = read_new_rows(x, "x", MODEL, "raise", result=("The sums", 1))
        rows = rows.flattened(together=True)
        return rows.finish(rows.parts[0].sum(axis=-1))

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 3"), np.float32)
    exported = jax.export.export(jax.jit(sums))(shape)
    x = np.array([[1, 2, 3], [np.inf, 0, 0]], np.float32)
    np.testing.assert_array_equal(exported.call(x), [6, np.nan])
