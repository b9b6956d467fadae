"""W, P, D², leverage, rank and whitening of a data set's own rows."""

import numpy as np

import xcanon as xc


def test_table_2_1_canonical_form(xp):
    x = np.array([[-2.0, -3, 1, 2, 3], [1, -1, 1, -1, 2]]).T
    printed = [[-0.076, -0.672, 0.230, -0.163, 0.681], [-0.601, -0.139, -0.046, 0.786, 0]]
    np.testing.assert_allclose(xp(xc.canonical_form, x).T, printed, rtol=0, atol=5e-4)
