"""W for tied data, against the pivots that exact arithmetic chooses."""

from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import affine_image, close, uncompiled, uncompiled_and


def pivots_of(w, rank, noise):
    """The last row that reaches into each column."""
    return [int(np.flatnonzero(np.abs(column) > noise)[-1]) for column in w.T[:rank]]


@cache
def tables(n, p):
    rng = np.random.default_rng(p)
    binary = rng.random((60, n, p)) < rng.uniform(0.1, 0.6, (60, 1, 1))
    ratings = rng.integers(1, 4, (40, n, p))
    ratings[:10, -3:] = ratings[:10, -1:]
    ratings[10:20] = np.sort(ratings[10:20], axis=1)
    ratings[20:30, 0] += n * ratings[20:30, -1] - ratings[20:30].sum(axis=1)  # last row at the mean
    ratings[30:, -3] = 3 * ratings[30:, -2] - 2 * ratings[30:, -1]
    x = np.concatenate([binary, ratings]).astype(float)
    return x, np.stack([Exact(one).form for one in x])


@uncompiled_and("jit-float32")
@pytest.mark.jit_sample("float32")
def test_tied_tables_and_their_affine_images_have_the_exact_form(xp):
    x, expected = tables(16, 4)
    images = [x, 0.1 * x + 0.7, affine_image(x, np.random.default_rng(0))]
    # The choice of pivots is under test; a wrong one moves W by about 1.
    close(xp(xc.canonical_form, np.stack(images)), np.stack([expected] * 3), 10 * xp.floor)


@uncompiled
@pytest.mark.parametrize(("n", "p"), [(7, 1), (9, 2), (50, 9)])
def test_tied_tables_of_other_shapes(xp, n, p):
    x, expected = tables(n, p)
    close(xp(xc.canonical_form, x), expected, 10 * xp.floor)


@cache
def real_table(name):
    digits, iris = load_digits(), np.round(10 * load_iris().data)
    x = {
        "digits": digits.data,
        "digits by class": digits.data[np.argsort(digits.target, kind="stable")],
        "threes": digits.data[digits.target == 3],
        "binary digits": (digits.data[:400] > 8) * 1.0,
        "sorted iris": iris[np.lexsort(iris.T)],
        "one-hot": np.eye(6)[np.repeat(np.arange(6), 500)],
        "factorial": np.indices((3,) * 6).reshape(6, -1).T * 1.0,
    }[name]
    return x, Exact(x).pivots


@pytest.mark.only("numpy", "cupy", "torch-float64")
@pytest.mark.parametrize(
    "name",
    ["digits", "digits by class", "threes", "binary digits", "sorted iris", "one-hot", "factorial"],
)
def test_pivots_of_real_tables(xp, name):
    x, pivots = real_table(name)
    rank = len(pivots)
    basis = np.linalg.svd(x - x.mean(axis=0), full_matrices=False).U[:, :rank]
    rotation, triangle = np.linalg.qr(basis[pivots].T)
    expected = basis @ (rotation * np.sign(np.diag(triangle)))
    w = xp(xc.canonical_form, x)
    assert not w[:, rank:].any()
    close(w[:, :rank], expected, 1e-9 if xp.double else 1e-2)
    if xp.double:
        assert pivots_of(w, rank, 1e-9) == pivots


@uncompiled
def test_a_row_that_is_nearly_tied_is_still_a_pivot(xp):
    x = tables(16, 4)[0][60].copy()
    x[-2, 0] += 1000 * xp.eps
    exact = Exact(x)
    assert exact.pivots[:2] == [15, 14]
    close(xp(xc.canonical_form, x), exact.form, 0.05)
