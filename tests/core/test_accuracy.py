"""The promise: an error of at most ``max(floor, 20 * eps * κ)``, and R's values on real data."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import datasets

import xcanon as xc
from tests.support.exact import Exact, condition
from tests.support.geometry import close, normal, uncompiled, uncompiled_and

# Leverages are hat(Xc, intercept=TRUE) - 1/N, of the first rows, and distances are [i, j, D²].
REFERENCE = json.loads(Path(__file__).with_name("geometry_reference.json").read_text())


def load(name):
    if name == "longley":
        return np.array(REFERENCE[name]["data"])
    if name == "powers":  # x ** k would round differently
        return np.cumprod(np.tile(np.linspace(-9, -3, 82)[:, None], (1, 10)), axis=1)
    bunch = getattr(datasets, f"load_{name}")()
    return np.hstack([bunch.data, bunch.target]) if name == "linnerud" else bunch.data


def promise(xp, x):
    return max(xp.floor, 20 * xp.eps * condition(x))


@pytest.mark.only("numpy", "cupy", "torch-float64")
@pytest.mark.parametrize("name", sorted(REFERENCE.keys() - {"powers"}))
def test_values_from_r(xp, name):
    x, expected = load(name), REFERENCE[name]
    error = promise(xp, np.delete(x, expected["dropped_columns"], axis=1))
    assert xp(xc.rank, x) == expected["rank"]
    assert np.flatnonzero(~xp(xc.whiten, x).any(axis=0)).tolist() == expected["dropped_columns"]
    leverage, d2 = xp(xc.centered_leverage, x), xp(xc.squared_distances, x)
    close(leverage[:16], expected["leverage"], error)
    for i, j, value in expected["squared_distances"]:
        assert abs(d2[i, j] - value) <= error * (leverage[i] + leverage[j]) * (value > 0)


@pytest.mark.only("numpy-float64", "cupy-float64", "jit-float64")
def test_ten_powers_of_one_variable(xp):
    x, expected = load("powers"), REFERENCE["powers"]
    leverage = xp(xc.centered_leverage, x)
    close(leverage.sum(), 10, 1e-6)
    np.testing.assert_allclose(leverage[:16], expected["leverage"], rtol=1e-6)


def test_the_exact_answers_agree_with_mpmath():
    exact, expected = Exact(load("powers")), REFERENCE["powers"]
    close(exact.leverage[:16], expected["leverage"], 1e-14)
    for i, j, value in expected["squared_distances"]:
        close(exact.squared_distances[i, j], value, 1e-14)


def conditioned(n, p, kappa, seed, spectrum="graded"):
    rng = np.random.default_rng(seed)
    values = {
        "graded": np.geomspace(1, 1 / kappa, p),
        "one small": np.r_[np.ones(p - 1), 1 / kappa],
        "one large": np.r_[kappa, np.ones(p - 1)] / kappa,
    }[spectrum]
    return (rng.standard_normal((n, p)) * values) @ np.linalg.qr(rng.standard_normal((p, p))).Q


@cache
def trials(dtype, n, p):
    """Data sets of full rank across the routes, as `dtype` stores them, and their leverages."""
    double = dtype == np.float64
    kappas = [2, 5, 10, 17, 30, 100, 1e3, 1e4] + [1e6, 1e7, 1e8, 1e9, 1e10] * double
    sets = [
        conditioned(n, p, kappa, seed, spectrum)
        for seed, kappa in enumerate(kappas)
        for spectrum in ("graded", "one small", "one large")
    ]
    plain, far = conditioned(n, p, 3, 0), 1e9 if double else 1e4
    sets += [plain + far, plain * np.geomspace(1e-12, 1e12, p), conditioned(n, p, 30, 1) + far / 30]
    for row in (0, 1, n - 1):
        sets += [plain + 1e3 * (np.arange(n) == row)[:, None] * size for size in (np.eye(p)[0], 1)]
    sets += [np.sort(plain, axis=0) + plain, np.exp(8 * plain), plain + np.arange(n)[:, None]]
    x = np.stack(sets).astype(dtype).astype(np.float64)
    return x, [Exact(one).leverage for one in x]


def form_and_leverage(x):
    return xc.canonical_form(x), xc.centered_leverage(x)


def check_promise(xp, x, expected, w, leverage):
    error, w = promise(xp, x), w.astype(np.float64)
    close(leverage, expected, error)
    close(np.sum(w * w, axis=1), expected, error)
    close(w.T @ w, np.eye(w.shape[1]), error)


@uncompiled_and("jit")
def test_the_promise_holds_on_every_route(xp, n=120, p=6):
    x, expected = trials(xp.dtype, n, p)
    for case in zip(x, expected, *xp(form_and_leverage, x), strict=True):
        check_promise(xp, *case)


@pytest.mark.parametrize(("n", "p"), [(8, 2), (40, 16)])
@uncompiled
def test_the_promise_holds_at_other_shapes(xp, n, p):
    test_the_promise_holds_on_every_route(xp, n, p)


@cache
def levels(dtype, kappa):
    """Twelve rows, and how often each occurs among 400,000."""
    rows = (conditioned(12, 3, kappa, 5) + 0.1).astype(dtype).astype(np.float64)
    counts = np.random.default_rng(0).multinomial(400_000, np.arange(1, 13) / 78)
    return rows, counts, Exact(rows, counts).leverage


@pytest.mark.only("numpy", "torch-float32", "cupy", "jit-float32")
@pytest.mark.parametrize("kappa", [1, 4, 12, 300, 1e4])
def test_the_promise_holds_for_many_sorted_discrete_rows(xp, kappa):
    rows, counts, leverage = levels(xp.dtype, kappa)
    x = np.repeat(rows, counts, axis=0)
    check_promise(xp, x, np.repeat(leverage, counts), *xp(form_and_leverage, x))


@pytest.mark.only("numpy-float32", "cupy-float32")
@pytest.mark.parametrize("kappa", [3, 1e3])
def test_the_promise_holds_for_a_million_rows_in_float32(xp, kappa):
    x = xp.stored(conditioned(1_000_000, 4, kappa, 0) + 3)
    expected = np.sum(np.linalg.qr(x - x.mean(axis=0)).Q ** 2, axis=1)
    check_promise(xp, x, expected, *xp(form_and_leverage, x))


@pytest.mark.only("numpy", "cupy")
def test_distances_are_good_to_the_error_times_their_leverages(xp):
    x = trials(xp.dtype, 120, 6)[0][::4]
    for one, d2 in zip(x, xp(xc.squared_distances, x), strict=True):
        exact = Exact(one)
        size = exact.leverage[:, None] + exact.leverage
        assert np.all(np.abs(d2 - exact.squared_distances) <= 2 * promise(xp, one) * size)


@uncompiled
def test_rank_does_not_depend_on_n(xp):
    x = normal(20, 3)
    x[:, 2] = x[:, 0] + 30 * xp.eps**0.75 * x[:, 2]
    x = np.c_[x, x[:, 0] - x[:, 1]]
    assert_array_equal([xp(xc.rank, np.tile(x, (copies, 1))) for copies in (1, 100, 5000)], 3)
