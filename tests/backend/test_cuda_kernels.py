"""Each CUDA kernel against its portable twin, and against NumPy.

On the emulator every test runs with threads in several orders, with uninitialised memory poisoned,
and with accesses out of bounds caught.
"""

import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted
from xcanon._backend import backend_of
from xcanon._core.distances import summed_differences
from xcanon._core.factor import factor
from xcanon._core.orientation import orientation
from xcanon._core.tolerances import Tolerance

pytestmark = pytest.mark.only("cupy")

SHAPES = [
    (19, 9, 1),
    (37, 20, 4),
    (11, 50, 7),
    (9, 41, 16),
    (10, 61, 17),
    (3, 70, 32),
    (2, 190, 61),
]
LONG = [(3, 1100, 5), (1, 4099, 3), (2, 2100, 9)]


def in_steps(x):
    be, tolerance = backend_of(x), Tolerance(float(np.finfo(x.dtype).eps) ** 0.75)
    qr = factor(be, x, tolerance=tolerance)
    rotation = orientation(be, x, None, qr, tolerance=tolerance)
    return qr.shift, qr.mean, qr.length, qr.transform, qr.loadings, rotation


def by_qr(x):
    """The basis and R of the centred data, with a positive diagonal."""
    y = x - x.mean(-2, keepdims=True)
    q, r = np.linalg.qr(y - y.mean(-2, keepdims=True))
    signs = np.sign(r.diagonal(0, -2, -1))
    return q * signs[..., None, :], r * signs[..., None]


@pytest.mark.parametrize("least", [1, 0.02], ids=["one pass", "two passes"])
@pytest.mark.parametrize("shape", SHAPES + LONG, ids=str)
def test_cholesky_qr_matches_numpy(xp, order, shape, least):
    rng, (b, n, p) = np.random.default_rng(0), shape
    mixing = np.geomspace(1, least, p)[:, None] * np.linalg.qr(rng.standard_normal((b, p, p)))[0]
    units = np.geomspace(1e-6, 1e6, p)
    x = xp.stored((rng.standard_normal(shape) @ mixing + 3) * units)
    q, r = by_qr(x)
    promise = max(xp.floor, 20 * xp.eps / least)

    np.testing.assert_allclose(
        xp(xc.whiten, x) / (n - 1) ** 0.5, q, rtol=0, atol=promise * abs(q).max()
    )
    leverage = xp(xc.centered_leverage, x)
    np.testing.assert_allclose(leverage, np.vecdot(q, q), rtol=0, atol=promise * leverage.max())

    shift, mean, length, transform, loadings, rotation = xp(in_steps, x)
    np.testing.assert_allclose(
        shift + mean, x.mean(1, np.longdouble, keepdims=True), rtol=16 * xp.eps
    )
    np.testing.assert_allclose(length, x.std(1, keepdims=True) * n**0.5, rtol=xp.floor)
    np.testing.assert_allclose(loadings / length, r / length, rtol=0, atol=promise)
    np.testing.assert_allclose((x - shift - mean) @ transform, q, atol=promise * abs(q).max())
    np.testing.assert_allclose(rotation.mT @ rotation - np.eye(p), 0, atol=xp.floor)
    for w in q @ rotation, xp(xc.canonical_form, x):
        np.testing.assert_allclose(w.mT @ w - np.eye(p), 0, atol=promise)
        last = w[:, : -p - 1 : -1] / abs(w).max()
        assert abs(np.triu(last, 1)).max() <= promise
        assert np.all(last.diagonal(0, 1, 2) > 0)


@pytest.mark.parametrize("least", [1, 0.02], ids=["one pass", "two passes"])
@pytest.mark.parametrize("shape", [(17, 30, 3), (3, 150, 37), (2, 1100, 7)], ids=str)
def test_weights_and_a_ridge_match_numpy(xp, order, shape, least):
    rng, (b, n, p) = np.random.default_rng(1), shape
    mixing = np.geomspace(1, least, p)[:, None] * np.linalg.qr(rng.standard_normal((b, p, p)))[0]
    x = xp.stored(rng.standard_normal(shape) @ mixing + 3)
    weights, reg_covar = rng.integers(0, 5, (b, n)) / 2, xp.stored(np.arange(p) % 2 * 1e-3)
    w, present = weights[..., None], weights[..., None] > 0
    y = x - (w * x).sum(1, keepdims=True) / w.sum(1, keepdims=True)
    covariance = (w * y).mT @ y / (w.sum(1, keepdims=True) - 1)
    upper = np.linalg.cholesky(covariance * (1 + np.eye(p) / 4096) + np.diag(reg_covar)).mT
    expected = y @ np.linalg.inv(upper) * present

    options = {"weights": weights, "ridge": 1 / 4096, "reg_covar": reg_covar}
    holes, promise = np.where(present, x, np.nan), max(xp.floor, 20 * xp.eps / least)
    fitted = xp(lambda holes, x, **given: xc.fit(holes, **given).whiten(x), holes, x, **options)
    for found in xp(xc.whiten, holes, **options), fitted * present:
        np.testing.assert_allclose(found, expected, rtol=0, atol=promise * abs(expected).max())


def hard_batch(xp, shape):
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
    x[9] += 1e9 if xp.double else 1e3
    return x, clean


def by_fit(x, **options):
    whitener, rows = xc.fit(x, **options), x[:, -3:]
    return whitener.canonical_form(rows, **options)


@pytest.mark.parametrize("function", [xc.canonical_form, xc.centered_leverage, xc.rank, by_fit])
@pytest.mark.parametrize("shape", [(19, 20, 4), (12, 40, 9)], ids=str)
def test_hard_data_sets_match_the_twin_and_touch_no_other(xp, order, portable, shape, function):
    x, clean = hard_batch(xp, shape)
    found = xp(function, x, nan_policy="propagate")
    twin = portable(function, x[:10], nan_policy="propagate")
    np.testing.assert_allclose(found[:10], twin, rtol=0, atol=20 * xp.floor)
    np.testing.assert_array_equal(found[10:], xp(function, clean)[10:])


@pytest.mark.parametrize("shape", [(20, 30, 4), (3, 60, 12), (1, 4100, 3)], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_kernels_skip_ties_as_the_twin_does(xp, order, portable, shape, weighted):
    x = np.random.default_rng(3).integers(0, 2, shape).astype(float)
    x[:, -4:] = x[:, -1:]
    weights = np.arange(shape[1], 0, -1) % 7 / 2 if weighted else None
    with mock.patch("xcanon._core.orientation._from_all_rows", None):
        found = xp(xc.canonical_form, x, weights=weights)
    np.testing.assert_allclose(found, portable(xc.canonical_form, x, weights=weights), 0, xp.floor)


@pytest.mark.parametrize("n", [1000, 70_000])
def test_sorted_discrete_data_keep_the_promise(xp, n):
    rng = np.random.default_rng(9)
    x = xp.stored((rng.standard_normal((9, 3)) + 0.3)[np.sort(rng.integers(0, 9, n))])
    y = x - x.mean(axis=0, dtype=np.longdouble)  # sums in float64 would not be exact enough
    q = y @ np.linalg.inv(np.linalg.cholesky((y.T @ y).astype(float)).T)
    w = xp(xc.canonical_form, x).astype(np.longdouble)
    assert abs(w.T @ w - np.eye(3)).max() <= xp.floor
    assert abs(np.vecdot(w, w) - np.vecdot(q, q)).max() <= xp.floor * np.vecdot(q, q).max()


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("shape", [(2, 70, 133, 19), (50, 9, 13, 3)], ids=str)
def test_distances_match_their_twin(xp, order, shape, root):
    rng, (sets, n, m, k) = np.random.default_rng(5), shape
    a, b = rng.standard_normal((sets, n, k)), rng.standard_normal((sets, m, k))
    b[:, 0], a[0, 2, 0] = a[:, 1] + 1e-3, np.nan
    arrays = [xp.array(array) for array in (a, b, np.full((sets, n), 1e-4), np.zeros((sets, m)))]
    be = backend_of(arrays[0])
    found = xp.host(be.kernel("distances", *arrays, root=root))
    assert np.all(found[:, 1, 0] == 0)
    np.testing.assert_allclose(
        found, xp.host(summed_differences(be, *arrays, root=root)), rtol=8 * xp.eps, atol=0
    )


@pytest.mark.parametrize("covariance", ["none", "shared", "own"])
@pytest.mark.parametrize("sizes", [((), 131, 5, 3, 0), ((), 40, 37, 7, 2), ((3,), 35, 4, 3, 1)])
def test_the_nearest_manifold_matches_its_twin(xp, order, portable, sizes, covariance):
    rng, (batch, n, p, c, r) = np.random.default_rng(7), sizes
    bases, offsets = rng.standard_normal((*batch, c, p, r)), rng.standard_normal((*batch, c, p))
    roots = rng.standard_normal((*batch, c, p, 3 * p)) / p**0.5
    options = {
        "none": {},
        "shared": {"covariance": (roots @ roots.mT)[..., 0, :, :]},
        "own": {"class_covariances": roots @ roots.mT},
    }[covariance]
    bases[..., 1, :, :], offsets[..., 1, :] = bases[..., 0, :, :], -offsets[..., 0, :]
    offsets[..., 2:, :] *= 3
    x = 2 * rng.standard_normal((*batch, n, p))
    x[..., 0, :] = 0  # a tie between the first two
    x[..., 1, :] *= 1e200 if xp.double else 1e25
    x[..., 2, 0] = np.nan

    def predict(x, bases, offsets, **options):
        model = xc.ManifoldClassifier(bases, offsets=offsets, **options)
        return model.predict(x, nan_policy="propagate")

    found = xp(predict, x, bases, offsets, **options)
    np.testing.assert_array_equal(found, portable(predict, x, bases, offsets, **options))
    assert len(np.unique(found)) > 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("gap * gap", "gap * missing", "could not be compiled"), ("gap * gap", "gap", "disagree")],
)
def test_a_kernel_that_fails_its_probe_gives_way_with_one_warning(
    xp, monkeypatch, old, new, message
):
    from xcanon._backend.cupy import recording
    from xcanon._backend.cupy.cuda import distances

    @dataclasses.dataclass(frozen=True)
    class Broken(type(distances.PROGRAM)):
        def source(self, *arguments):
            return super().source(*arguments).replace(old, new)

    monkeypatch.setattr(recording, "_memory", functools.cache(recording._memory.__wrapped__))
    monkeypatch.setattr(distances, "PROGRAM", Broken("distances.cu", distances.PROGRAM.probe))
    x = xp.stored(np.random.default_rng(8).standard_normal((30, 3)))
    with pytest.warns(RuntimeWarning, match=f"distances.cu {message}"):
        first = xp(xc.squared_distances, x)
    q = by_qr(x)[0]
    np.testing.assert_allclose(first, np.sum((q[:, None] - q) ** 2, axis=-1), atol=xp.floor)
    np.testing.assert_array_equal(xp(xc.squared_distances, x), first)


@pytest.mark.parametrize("units", [(1e-6, 1, 1e6), (1, 100, 1e4), np.geomspace(1e-6, 1e6, 40)])
@pytest.mark.parametrize("weighted", [False, True])
def test_units_choose_no_pivots(xp, units, weighted):
    """CuPy's own inverse of a stack is wrong here, most of all for uncorrelated columns."""
    p = len(units)
    x = np.random.default_rng(10).standard_normal((200 if p == 3 else 4, 29 + 2 * p, p))
    x[::2] = by_qr(x[::2])[0]
    x = xp.stored(x * units)
    found = xp(xc.whiten, x, weights=np.ones(x.shape[1]) if weighted else None)
    expected = by_qr(x)[0] * (x.shape[1] - 1) ** 0.5
    np.testing.assert_allclose(found, expected, rtol=0, atol=xp.floor * abs(expected).max())


@pytest.mark.parametrize("p", [3, 33])
def test_the_callers_error_state_stays_outside(xp, p):
    import cupyx

    x = np.random.default_rng(11).standard_normal((3, 50, p))
    x[1, :, 2] = x[1, :, 0]
    with cupyx.errstate(linalg="raise"):
        assert list(xp(xc.rank, x, weights=np.ones(50))) == [p, p - 1, p]
        assert cupyx.geterr()["linalg"] == "raise"


def test_eigh_takes_a_huge_stack_in_parts(xp, portable, monkeypatch):
    monkeypatch.setattr("xcanon._backend.cusolver._EIGH_ENTRIES", 1)
    root = np.random.default_rng(12).standard_normal((3, 700, 2, 2))
    matrix = xp.stored(root @ root.mT)

    def eigh(stack):
        return backend_of(stack).eigh(stack)

    values, vectors = portable(eigh, matrix)
    np.testing.assert_allclose(vectors * values[..., None, :] @ vectors.mT, matrix, atol=xp.floor)
    assert counted(lambda: portable(eigh, matrix)).launches >= 3


def test_an_absent_array_is_passed_as_a_zero(xp):
    """CuPy 13.3 on Python 3.12 turns None into the pointer 0xffffffff."""
    from xcanon._backend.cupy.cuda.runtime import Kernels

    module = mock.Mock()
    Kernels(module).launch("any", 1, 32, None, True, 2**40)
    passed = module.get_function("any").call_args.args[2]
    assert [(type(value), value) for value in passed] == [(np.int64, v) for v in (0, 1, 2**40)]
