"""What `outliers` reports for a row that holds a sentinel."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("unit", "size"), [(1, 999), (1, 1e9), (1, 1e30), (1e-10, 1e30)])
def test_the_wild_term_of_a_total_is_blamed(dtype, unit, size):
    x = unit * normal(50, 4)
    x = np.c_[x[:, :3], x[:, :3].sum(axis=1), x[:, 3]].astype(dtype)
    x[:5][np.eye(5, dtype=bool)] = -size
    assert xc.outliers(x).to_table()["variable"][:5].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("unit", [1, 1e-10])
@pytest.mark.parametrize("options", [{}, {"rtol": 0.1}, {"n_components": 2}], ids=str)
def test_a_distance_that_overflows_has_a_pvalue_of_zero(unit, options):
    x = normal(100, 2) @ normal(2, 4, seed=1) + 0.02 * normal(100, 4, seed=2)
    x = (unit * x).astype(np.float32)
    x[:4][np.eye(4, dtype=bool)] = 1e30
    assert xc.outliers(x, **options).pvalue[:4].tolist() == [0] * 4
    assert xc.outliers(x[4:], x[:4], **options).pvalue.tolist() == [0] * 4
