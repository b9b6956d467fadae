"""Inputs that other tools get wrong in silence, on every library."""

import tracemalloc
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.linalg import helmert

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import (
    affine_image,
    agree,
    close,
    normal,
    results,
    uncompiled,
    uncompiled_and,
)

X = normal(200, 3)


def rounded_sum(x, offset=1e3):
    z = x + offset
    return np.concatenate([z, 0.3 * z[..., :1] + 1.7 * z[..., 1:2]], axis=-1)


def less_row_means(z):
    return z - z.mean(axis=-1, keepdims=True)


def standardised(z):
    return (z - z.mean(axis=-2, keepdims=True)) / z.std(axis=-2, keepdims=True)


@cache
def hard_inputs(dtype):
    """For each kind: 200 x 4 data computed in `dtype`, its rank, and the share of digits lost."""
    x, four = X.astype(dtype), normal(200, 4).astype(dtype)
    huge, far = (1e200, 1e9) if dtype == np.float64 else (1e30, 1e4)
    tied, centred = four.copy(), np.round(16 * four)
    tied[-1] = tied[-2]
    centred[0] += 200 * centred[-1] - centred.sum(axis=0)
    return {
        "row means removed": (less_row_means(four), 3, 1),
        "row means removed after an offset": (less_row_means(four + 30), 3, 30),
        "standardised sum": (standardised(np.c_[x, x.sum(axis=1)]), 3, 1),
        "mixed units": (four * [1e-6, 1, 1e6, 1], 4, 1),
        "huge units": (four * huge, 4, 1),
        "tiny units": (four / huge, 4, 1),
        "huge and tiny units": (four * [huge, 1 / huge, 1, huge], 4, 1),
        "offset": (four + far, 4, 1),
        "rounded constant": (np.c_[x, np.full(200, 0.1)], 3, 1),
        "constant but for rounding": (np.c_[x, (x[:, 0] + 7.1) - x[:, 0]], 3, 1),
        "rounded sum": (rounded_sum(x), 3, 1e3),
        "sorted one-hot": (np.eye(4)[np.repeat(np.arange(4), [20, 70, 50, 60])], 3, 1),
        "repeated last row": (tied, 4, 1),
        "last row at the mean": (centred, 4, 1),
        "binary": ((four > 0.8) * 1.0, 4, 1),
    }


def answer(xp, kind):
    """The exact results, which are those of the independent columns, and the error allowed."""
    x, rank, lost = hard_inputs(xp.dtype)[kind]
    # Dropping a direction leaves the others uncertain by the rounding of the stored numbers.
    return Exact(xp.stored(x) * (np.arange(4) < rank)), max(xp.floor, 20 * xp.eps * lost)


_found = {}


@pytest.mark.parametrize("kind", hard_inputs(np.dtype("float64")))
def test_hard_input(xp, kind):
    inputs = hard_inputs(xp.dtype)
    if (case := (xp.name, xp.dtype)) not in _found:
        _found[case] = results(xp, np.stack([x for x, _, _ in inputs.values()]))
    agree(_found[case].of(list(inputs).index(kind)), *answer(xp, kind))


@pytest.mark.only("numpy", "cupy")
@pytest.mark.parametrize("copies", [(200, 1), (1, 200)], ids=["many data sets", "many rows"])
def test_hard_inputs_in_large_jobs(xp, copies):
    inputs = hard_inputs(xp.dtype)
    large = np.tile(np.stack([x for x, _, _ in inputs.values()]), (*copies, 1))
    found = xp(xc.canonical_form, large)[-len(inputs) :, -200:] * copies[1] ** 0.5
    for w, kind in zip(found, inputs, strict=True):
        exact, error = answer(xp, kind)
        close(w, exact.form, error)


@uncompiled
def test_hidden_dependence_is_found_in_every_draw(xp):
    x, four = (normal(100, 200, p).astype(xp.dtype) for p in (3, 4))
    sums = np.concatenate([x, x.sum(axis=-1, keepdims=True)], axis=-1)
    for hidden in (less_row_means(four), less_row_means(four + 30), standardised(sums)):
        assert_array_equal(xp(xc.rank, hidden), 3)
    assert_array_equal(xp(xc.rank, rounded_sum(x)), 3)


@pytest.mark.only("numpy", "cupy", "torch-float32", "jit-float32")
@pytest.mark.parametrize("kind", ["rounded sum", "sorted one-hot"])
def test_a_million_rows_add_no_dimension(xp, kind):
    if kind == "rounded sum":
        x = rounded_sum(normal(1_000_000, 3).astype(xp.dtype))
    else:
        x = np.eye(4)[np.repeat(np.arange(4), [100_000, 350_000, 250_001, 299_999])]
    assert xp(xc.rank, x) == 3


@uncompiled_and("jax-float64", "jit-float32")
def test_wide_data_give_helmerts_matrix(xp):
    with nullcontext() if xp.traced else pytest.warns(xc.SaturatedWarning):
        w = xp(xc.canonical_form, normal(10, 100_000))
    close(w, -helmert(10)[::-1].T, xp.floor)


@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize(
    "call",
    [
        xc.canonical_form,
        xc.whiten,
        lambda x: xc.whiten(x, ridge=0.1),
        lambda x: xc.pairwise_mahalanobis(x, x + 1),
        lambda x: xc.fit(x).singular_values,
        lambda x: xc.fit(x, ridge=0.1).centered_leverage(x),
        lambda x: xc.canonical_form(x.T > 0),
        lambda x: xc.fit(x.T).centered_leverage(x.T),
    ],
)
def test_memory_stays_in_proportion_to_the_data(call):
    x = normal(10, 20_000)
    call(x)  # so that imports and compilation are not counted
    tracemalloc.start()
    try:
        call(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * x.nbytes  # a square of the long side would take 2,000 times


def test_a_far_query_and_a_broken_relation(xp):
    x = xp.stored(np.c_[X[:, :2], np.full(200, 0.1)])
    y = np.stack([x[:5], x[:5]])
    y[1, 3, :2] = 1e12
    y[1, 4, 2] = 0.101
    plain, hard = xp(xc.pairwise_mahalanobis, x, y)
    close(plain**2, 199 * Exact(x).squared_distances[:, :5], xp.floor)
    assert_array_equal(hard[:, :3], plain[:, :3])
    assert np.isfinite(hard[:, 3]).all() and np.isposinf(hard[:, 4]).all()


def test_integers_neither_wrap_nor_lose_their_differences(xp):
    if xp.name not in ("jax", "jit", "torch") and not xp.double:
        pytest.skip("integers give float64 here")
    pixels = np.random.default_rng(0).integers(0, 256, (200, 2)).astype(np.uint8)
    stamps = np.c_[1_700_000_000 + np.arange(200), pixels[:, 0]].astype(np.int32)
    for x in (pixels, stamps):
        close(xp(xc.squared_distances, x), Exact(x).squared_distances, xp.floor)


@uncompiled
def test_ties_in_the_last_rows_give_one_form_for_every_image(xp):
    inputs, rng = hard_inputs(xp.dtype), np.random.default_rng(0)
    for kind in ("repeated last row", "last row at the mean", "binary"):
        x = xp.stored(inputs[kind][0])
        images = affine_image(np.stack([x] * 20), rng)
        close(xp(xc.canonical_form, images), np.stack([Exact(x).form] * 20), 10 * xp.floor)
