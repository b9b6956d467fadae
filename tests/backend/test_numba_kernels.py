"""Each fused kernel against its portable twin, and against NumPy's QR."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.exact import Exact
from xcanon._backend import HOST, RowMap, backend_of
from xcanon._backend.numpy import batch_last
from xcanon._core.basis import basis
from xcanon._core.distances import summed_differences
from xcanon._core.moments import sums_and_products
from xcanon._core.tolerances import Tolerance, limits

pytest.importorskip("numba")
pytestmark = pytest.mark.only("numpy")

SHAPES = [(900, 20, 4), (4001, 17, 1), (203, 50, 7), (130, 100, 16), (37, 61, 32), (19, 1100, 5)]
SHAPES += [(7001, 5, 2), (1, 50, 4), (5, 40, 16), (250, 143, 41), (9, 470, 128), (8, 4001, 17)]
LONG = [(1, 200_001, 3), (2, 9_001, 32), (1, 80_003, 19), (3, 700_001, 1), (1, 8_300, 97)]


def kernel(xp, x, orient):
    x = xp.array(x)
    be = backend_of(x)
    with be.context():
        bound = limits(be, x, Tolerance(xp.eps**0.75))
        wanted = {"orient": orient, "gain": 1.0, "lengths": False, "same_bits": False}
        fused = be.kernel("basis", x, None, None, limits=bound, **wanted)
        if fused is None:  # the steps take this shape in turn
            follow = "rows" if orient else "any"
            z, rank, _ = basis(be, x, None, tolerance=Tolerance(xp.eps**0.75), follow=follow)
            fused = z, rank < x.shape[-1]
    return xp.host(fused)


@pytest.fixture(params=["Numba", "batch axis last"])
def either_route(request, monkeypatch):
    if request.param != "Numba":  # at every shape, even those at which it is not the faster
        monkeypatch.setattr(batch_last, "suits", lambda x: True)
        monkeypatch.setattr(HOST, "has_numba", False)


@pytest.fixture
def portable(xp, monkeypatch):
    """Calls a function with the kernels turned off."""

    def call(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(type(HOST), "kernels", {})
            return xp(*arguments, **options)

    return call


def leverages(x):
    y = x - x.mean(-2, keepdims=True)
    q = np.linalg.qr(y - y.mean(-2, keepdims=True))[0]  # one mean of many rows is not exact
    return np.sum(q * q, axis=-1)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_basis_matches_its_twin(xp, either_route, portable, shape):
    x = np.random.default_rng(0).standard_normal(shape) + 3
    z, needs_fallback = kernel(xp, x, orient=False)
    assert not needs_fallback.any()
    twin = portable(xc.whiten, x) / (shape[1] - 1) ** 0.5
    np.testing.assert_allclose(z, twin, rtol=0, atol=xp.floor * np.abs(twin).max())

    w, needs_fallback = kernel(xp, x, orient=True)
    assert needs_fallback.mean() < 0.01
    twin = portable(xc.canonical_form, x)
    # The orientation is as uncertain as the last rows are dependent.
    last = twin[:, ::-1][:, : shape[2] - 1]
    growth = np.linalg.cond(last) if shape[2] > 1 else 1.0
    error = np.abs(w - twin).max(axis=(1, 2)) / np.abs(twin).max() / growth
    assert error[~needs_fallback].max() < xp.floor


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
def test_second_pass_keeps_the_promise(xp, either_route, shape):
    rng = np.random.default_rng(1)
    b, _, p = shape
    spread = np.logspace(0, -4 if xp.double else -2, p)
    mixing = np.linalg.qr(rng.standard_normal((b, p, p)))[0]
    x = xp.stored(rng.standard_normal(shape) * spread @ mixing)
    z, needs_fallback = kernel(xp, x, orient=False)
    assert not needs_fallback.any()
    y = x - x.mean(1, keepdims=True)
    promise = np.maximum(xp.floor, 20 * xp.eps * np.linalg.cond(y / y.std(1, keepdims=True)))
    z, expected = z.astype(float), leverages(x)
    assert np.all(np.abs(z.mT @ z - np.eye(p)).max(axis=(1, 2)) <= promise)
    assert np.all(np.abs(np.sum(z * z, -1) - expected).max(1) <= promise * expected.max(1))


@pytest.mark.parametrize("least", [1, 0.01])
@pytest.mark.parametrize("shape", LONG, ids=str)
def test_long_data_sets_match_the_twin(xp, portable, shape, least):
    rng = np.random.default_rng(7)
    p = shape[2]
    mixing = (
        np.logspace(0, np.log10(least), p)[:, None] * np.linalg.qr(rng.standard_normal((p, p)))[0]
    )
    x = xp.stored(rng.standard_normal(shape) @ mixing + 3)
    twin = portable(xc.whiten, x)
    promise = max(xp.floor, 20 * xp.eps / least)
    np.testing.assert_allclose(xp(xc.whiten, x), twin, rtol=0, atol=promise * np.abs(twin).max())
    w, expected = xp(xc.canonical_form, x).astype(float), leverages(x)
    assert np.abs(w.mT @ w - np.eye(p)).max() <= promise
    assert np.abs(np.sum(w * w, -1) - expected).max() <= promise * expected.max()
    last = w[:, : -p - 1 : -1] / np.abs(w).max()
    assert np.abs(np.triu(last, 1)).max() <= promise
    assert np.all(np.diagonal(last, axis1=1, axis2=2) > 0)


@pytest.mark.parametrize(
    "shape", [(900, 20, 4), (19, 1100, 5), (12, 20, 4), (90, 143, 41)], ids=str
)
def test_hard_data_sets_take_the_fallback_and_touch_no_other(xp, either_route, portable, shape):
    rng = np.random.default_rng(2)
    clean = rng.standard_normal(shape)
    x = clean.copy()
    x[0, :, 1] = 0.1
    x[1, :, 2] = x[1, :, 0] - x[1, :, 1]
    x[2, 3, 0] = np.nan
    x[3] *= 1e200 if xp.double else 1e25
    x[4] *= 1e-200 if xp.double else 1e-25
    x[5, -2] = x[5, -1]
    x[6] = rng.integers(0, 2, shape[1:])
    x[7, :, 1] = x[7, :, 0] + 0.02 * x[7, :, 1]
    x[8, -1] = x[8, :-1].mean(0)
    assert kernel(xp, x, orient=True)[1][:3].all()
    w = xp(xc.canonical_form, x, nan_policy="propagate")
    twin = portable(xc.canonical_form, x[:9], nan_policy="propagate")
    np.testing.assert_allclose(w[:9], twin, rtol=0, atol=20 * xp.floor)
    np.testing.assert_array_equal(w[9:], xp(xc.canonical_form, clean)[9:])
    with pytest.raises(ValueError, match="data set 2 at row 3, column 0"):
        xp(xc.canonical_form, x)


@pytest.mark.parametrize("shape", [(8, 8192, 33), (1, 70_000, 33)], ids=str)
def test_sorted_discrete_data_keep_the_promise(xp, shape):
    """Equal rows all round the same way, so the error of a sum grows with its length."""
    rng = np.random.default_rng(9)
    b, n, p = shape
    levels = rng.standard_normal((b, 3 * p, p)) + 0.3
    x = xp.stored(levels[:, np.sort(rng.integers(0, 3 * p, n))])
    z = xp(xc.whiten, x).astype(float) / (n - 1) ** 0.5
    expected = leverages(x)
    assert np.abs(z.mT @ z - np.eye(p)).max() <= xp.floor
    assert np.abs(np.sum(z * z, -1) - expected).max() <= xp.floor * expected.max()


@pytest.mark.parametrize("shape", [(1, 40_001, 17), (2, 8_003, 37)], ids=str)
@pytest.mark.parametrize("steps", [(0, 1, 2, 3), (1,), (0, 2)], ids=str)
def test_moments_and_triangle_of_mapped_rows(xp, shape, steps):
    rng, (b, _, p) = np.random.default_rng(11), shape
    x = xp.stored(rng.standard_normal(shape))
    drawn = [xp.stored(rng.standard_normal((b, rows, p))) for rows in (1, 1, 1, p)]
    shift, scale, mean, matrix = (
        drawn[at] if at in steps else neutral for at, neutral in enumerate([0, 1, 0, np.eye(p)])
    )
    y = ((x - shift) * scale - mean) @ matrix
    row_map = RowMap(*(xp.array(drawn[at]) if at in steps else None for at in range(4)))
    rows = HOST.kernel("block_triangles", xp.array(x), row_map).astype(float)
    found = *sums_and_products(HOST, xp.array(x), None, row_map), rows.mT @ rows
    for ours, expected in zip(found, (y.sum(1, keepdims=True), *[y.mT @ y] * 2), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=xp.floor * abs(expected).max())


@pytest.mark.parametrize("levels", [9, 40])
def test_a_long_singular_data_set_keeps_its_rank_and_the_promise(xp, levels):
    rng = np.random.default_rng(12)
    labels = np.sort(rng.integers(0, levels, 70_000))
    x = np.eye(levels)[labels] * rng.uniform(0.1, 3, levels) + 0.3
    expected = 1 / np.bincount(labels)[labels] - 1 / len(labels)
    assert xp(xc.rank, x) == levels - 1
    np.testing.assert_allclose(xp(xc.centered_leverage, x), expected, rtol=xp.floor)


@pytest.mark.parametrize("shape", [(3, 150, 301), (1, 260, 260)], ids=str)
def test_triangle_matches_numpy(xp, shape):
    matrix = xp.stored(np.random.default_rng(10).standard_normal(shape))
    matrix[0, :, 0] = 0
    matrix[0, :, 1] *= 2.0 ** (-600 if xp.double else -100)
    found, expected = HOST.qr_r(xp.array(matrix)), np.linalg.qr(matrix, mode="r")
    assert found.dtype == xp.array(matrix).dtype
    np.testing.assert_allclose(abs(found), abs(expected), rtol=1e3 * xp.eps, atol=xp.floor)
    np.testing.assert_allclose(abs(found[0, :2, 1]), abs(expected[0, :2, 1]), rtol=8 * xp.eps)


def test_binary_data_get_the_same_pivots_as_the_twin(xp, portable):
    x = np.random.default_rng(3).integers(0, 2, (900, 20, 4)).astype(float)
    np.testing.assert_allclose(
        xp(xc.canonical_form, x), portable(xc.canonical_form, x), rtol=0, atol=xp.floor
    )


def test_strided_input(xp):
    x = np.random.default_rng(4).standard_normal((900, 4, 40))
    view = xp.array(x).mT[:, ::2, :]
    found = xp.host(xc.centered_leverage(view))
    np.testing.assert_allclose(found, leverages(xp.stored(x).mT[:, ::2]), rtol=0, atol=xp.floor)


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("shape", [(1, 701, 533, 5), (2, 333, 701, 37), (5000, 9, 13, 3)], ids=str)
def test_distances_match_their_twin(xp, shape, root):
    rng = np.random.default_rng(5)
    sets, n, m, k = shape
    a, b = rng.standard_normal((sets, n, k)), rng.standard_normal((sets, m, k))
    b[:, 0] = a[:, 1] + 1e-3
    arrays = [xp.array(array) for array in (a, b, np.full((sets, n), 1e-4), np.zeros((sets, m)))]
    be = backend_of(arrays[0])
    with be.context():
        fused = xp.host(be.kernel("distances", *arrays, root=root))
        twin = xp.host(summed_differences(be, *arrays, root=root))
    assert np.all(fused[:, 1, 0] == 0)
    np.testing.assert_allclose(fused, twin, rtol=8 * xp.eps, atol=0)


@pytest.mark.parametrize("shape", [(901, 5), (900, 20, 4), (90, 143, 41)], ids=str)
def test_distances_are_exactly_symmetric_and_zero_between_equal_rows(xp, shape):
    x = np.random.default_rng(6).standard_normal(shape)
    x[..., -1, :] = x[..., 2, :]
    d = xp(xc.squared_distances, x)
    np.testing.assert_array_equal(d, d.mT)
    assert np.all(d[..., 2, -1] == 0)
    assert np.count_nonzero(d == 0) == d.size // shape[-2] + 2 * d[..., 0, 0].size


@pytest.mark.parametrize("shape", [(901, 5), (900, 20, 4), (200_001, 3), (9, 3000, 7)], ids=str)
def test_without_numba_the_answers_are_the_same(xp, monkeypatch, shape):
    x = np.random.default_rng(8).standard_normal(shape)
    x[..., -1, :] = x[..., 2, :]
    function = xc.squared_distances if shape[-2] < 1000 else xc.canonical_form
    with_numba = xp(function, x)
    monkeypatch.setattr(HOST, "has_numba", False)
    without = xp(function, x)
    np.testing.assert_allclose(without, with_numba, rtol=0, atol=xp.floor * with_numba.max())
    if function is xc.squared_distances:
        np.testing.assert_array_equal(without == 0, with_numba == 0)
        np.testing.assert_array_equal(without, without.mT)


@pytest.mark.parametrize("kappa", [1, 12, 300])
def test_without_numba_a_batch_of_sorted_discrete_data_keeps_the_promise(xp, monkeypatch, kappa):
    monkeypatch.setattr(HOST, "has_numba", False)
    rng = np.random.default_rng(13)
    mixing = np.geomspace(1, 1 / kappa, 3)[:, None] * np.linalg.qr(rng.standard_normal((3, 3)))[0]
    levels = xp.stored(rng.standard_normal((24, 9, 3)) @ mixing + 100.3)
    counts = rng.multinomial(1000, np.full(9, 1 / 9))
    x = np.repeat(levels, counts, axis=1)
    assert batch_last.suits(x)
    y = x - x.mean(1, keepdims=True)
    promise = np.maximum(xp.floor, 20 * xp.eps * np.linalg.cond(y / y.std(1, keepdims=True)))
    expected = np.repeat([Exact(rows, counts).leverage for rows in levels], counts, axis=1)
    error = np.abs(xp(xc.centered_leverage, x) - expected).max(1)
    assert np.all(error <= promise * expected.max(1))
