"""The Numba kernels of the engine's steps, against NumPy's own formulas and their twins."""

import numpy as np
import pytest

from tests.support.compare import assert_close
from xcanon._backend import HOST, RowMap
from xcanon._backend.numpy import kernels
from xcanon._core.cholesky_qr import first_pass
from xcanon._core.diagonal import Diagonal
from xcanon._core.factor import factor
from xcanon._core.grouping import centre_groups
from xcanon._core.location import mapped_rows
from xcanon._core.moments import moments, rows_within, sums_and_products
from xcanon._core.orientation import rotation_by_last_rows
from xcanon._core.shared import Shared
from xcanon._core.tolerances import Tolerance, limits

pytest.importorskip("numba")
pytestmark = pytest.mark.only("numpy")

SHAPES = [(11, 21, 1), (5, 131, 4), (3, 300, 13), (2, 150, 37), (1, 9001, 17)]
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: np.ascontiguousarray(x.mT).mT,
    "reversed": lambda x: np.ascontiguousarray(x[::-1, ::-1])[::-1, ::-1],
}


@pytest.fixture(autouse=True)
def _every_job_is_worth_a_kernel(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_A_KERNEL", 1)
    with HOST.context():
        yield


def assert_near(xp, found, expected, times=1):
    assert found.dtype == xp.dtype
    assert_close(found, expected, atol=times * xp.floor * abs(expected).max())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("groups", ["none", "shared", "own"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_moments(xp, shape, groups, weighted, layout):
    rng, (b, n, p), c = np.random.default_rng(0), shape, 1 if groups == "none" else 4
    x, beside = (xp.stored(rng.normal(size=size) + 1e3) for size in (shape, (1, n, 3)))
    weights = xp.stored(rng.random((b, n, 1)) * (rng.random((b, n, 1)) < 0.8)) if weighted else None
    codes = rng.integers(0, max(c - 1, 1), (b if groups == "own" else 1, n))  # the last is empty

    members = (codes[:, None] == np.arange(c)[:, None])[..., None] * np.ones((b, 1, 1, 1))
    members = members * weights[:, None] if weighted else members
    rows = np.concatenate([x, np.broadcast_to(beside, (b, n, 3))], axis=2)[:, None] - 1e3
    count = members.sum(2)
    mean = (members * rows).sum(2) / np.where(count > 0, count, 1)
    gram = (members * (rows - mean[:, :, None])).mT @ (rows - mean[:, :, None])

    given = LAYOUTS[layout](xp.array(np.where(weights == 0, np.nan, x) if weighted else x))
    arrays = given, xp.array(weights) if weighted else None
    options = {"codes": None if c == 1 else codes, "groups": c, "beside": xp.array(beside)}
    centred = centre_groups(HOST, *arrays, codes, c)
    assert_near(xp, centred.counts, count)
    assert_near(xp, centred.rows, ((members > 0) * (rows - mean[:, :, None])).sum(1)[..., :p])
    for pooled in (True, False):
        found = moments(HOST, *arrays, pooled=pooled, **options)
        assert_near(xp, found.count, count)
        assert_near(xp, np.where(count > 0, (found.shift - 1e3) + found.mean, 0), mean)
        assert_near(xp, found.gram, gram.sum(1) if pooled else gram)

        matrix = xp.stored(rng.normal(size=(b, p + 3, p + 1)))
        shift = xp.stored(1e3 + rng.normal(size=(b, c, p + 3)))
        z = (rows - (shift[:, :, None] - 1e3)) @ matrix[:, None]
        row_map = RowMap(xp.array(shift), matrix=xp.array(matrix))
        sums, products = sums_and_products(HOST, *arrays, row_map, pooled=pooled, **options)
        assert_near(xp, sums, (members * z).sum(2))
        alone = sums_and_products(HOST, *arrays, row_map, pooled=pooled, only="sums", **options)
        np.testing.assert_array_equal(alone[0], sums)
        assert_near(xp, products, ((members * z).mT @ z).sum(1) if pooled else (members * z).mT @ z)


def test_moments_where_only_some_data_sets_lack_rows(xp):
    rng, codes = np.random.default_rng(8), np.arange(21)[None] % 3
    x, weights = xp.stored(rng.normal(size=(7, 21, 2))), np.ones((7, 21, 1))
    weights[[2, 3, 5], [0, 20, 7]] = 0
    members = (codes == np.arange(3)[:, None]) * weights.mT
    found = moments(HOST, xp.array(np.where(weights > 0, x, np.nan)), xp.array(weights), codes, 3)
    assert_near(xp, found.shift + found.mean, members @ x / members.sum(2, keepdims=True))


def test_moments_forget_a_far_stretch_of_negligible_weight(xp):
    rng = np.random.default_rng(1)
    x = xp.stored(rng.normal(size=(1, 9000, 3)) + 1e6 * (np.arange(9000) < 4700)[:, None])
    weights = np.where(np.arange(9000) < 4700, 1e-30, 1.0)[None, :, None]
    found = moments(HOST, xp.array(x), xp.array(weights))
    assert_near(xp, found.gram[0], np.cov(x[0, 4700:].T) * 4299)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("triangular", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mapped_rows(xp, shape, triangular, layout):
    rng, (b, _, p) = np.random.default_rng(2), shape
    x = xp.stored(rng.normal(size=shape))
    shift, scale, mean = xp.stored(rng.normal(size=(3, 2, b, 1, p)))
    matrix = xp.stored(rng.normal(size=(b, p, p if triangular else p + 5)))
    matrix = np.triu(matrix) if triangular else matrix
    expected = ((x - shift) * scale - mean) @ matrix
    x, matrix = (LAYOUTS[layout](xp.array(array)) for array in (x, matrix))
    row_map = RowMap(*map(xp.array, (shift, scale, mean)), matrix)
    assert_near(xp, mapped_rows(HOST, x, row_map, lengths=False), expected)
    assert_near(xp, mapped_rows(HOST, x, row_map, lengths=True), (expected**2).sum(-1))
    moved = row_map._replace(matrix=None, offset=row_map.shift)
    assert_near(xp, mapped_rows(HOST, x, moved, lengths=False), (x - shift) * scale - mean + shift)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [*SHAPES, (40, 9, 3)], ids=str)
def test_rows_within(xp, shape, layout):
    rng = np.random.default_rng(3)
    x = rng.choice([1, np.nan, np.inf, -np.inf, -11], shape, p=[0.96, 0.01, 0.01, 0.01, 0.01])
    found = rows_within(HOST, LAYOUTS[layout](xp.array(x)), limit=10.0)
    np.testing.assert_array_equal(found, (x == 1).all(-1))


@pytest.mark.parametrize("p", [1, 3, 8, 13, 17, 31])
def test_small_algebra(xp, p):
    rng = np.random.default_rng(4)
    a = xp.stored(rng.normal(size=(19, 3 * p + 4, p)))
    gram = xp.stored(a.mT @ a)
    expected = np.linalg.cholesky(gram, upper=True)
    upper, inverse = HOST.kernel("cholesky", xp.array(gram))
    assert_near(xp, upper, expected)
    assert_near(xp, inverse, np.linalg.inv(expected))
    assert_near(xp, HOST.kernel("invert_upper", xp.array(expected)), np.linalg.inv(expected))
    for matrix in (a, a.mT):
        assert_near(xp, abs(HOST.kernel("qr_r", xp.array(matrix))), abs(np.linalg.qr(matrix, "r")))

    a = a[:, : p + 2] * np.geomspace(1e-30, 1e30, 19)[:, None, None]
    a[0], a[1, :, 0], a[2] = 0, a[1, :, -1], 3 * np.eye(p + 2, p)
    size = np.where(np.arange(19) == 0, 1, abs(a).max((1, 2)))[:, None, None]
    values, vectors = HOST.kernel("svd", xp.array(a))
    wanted = np.linalg.svdvals(xp.stored(a)) / size[:, 0]
    for found in (values, HOST.kernel("singular_values", xp.array(a).mT)):
        assert_near(xp, xp.array(found / size[:, 0]), wanted)
    assert_near(xp, vectors.mT @ vectors, np.broadcast_to(np.eye(p), vectors.shape))
    images = a / size @ vectors
    assert_near(xp, xp.array(images.mT @ images), np.eye(p) * wanted[:, None] ** 2)

    symmetric = xp.stored(a[:, :p] + a[:, :p].mT)
    values, vectors = HOST.kernel("eigh", xp.array(symmetric))
    assert_near(xp, xp.array(values / size[:, 0]), np.linalg.eigvalsh(symmetric / size))
    assert_near(xp, vectors.mT @ vectors, np.broadcast_to(np.eye(p), vectors.shape))
    rebuilt = vectors * (values[:, None] / size) @ vectors.mT
    assert_near(xp, xp.array(rebuilt), symmetric / size)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("n", "p", "m"), [(1, 1, 1), (2, 13, 2), (8, 4, 4), (9, 4, 4)])
def test_products_of_tiny_matrices(xp, n, p, m, layout):
    rng = np.random.default_rng(7)
    left, right = (xp.stored(rng.normal(size=shape)) for shape in [(300, 3, n, p), (300, 1, p, m)])
    found = HOST.product(*(LAYOUTS[layout](xp.array(own)) for own in (left, right)))
    assert_near(xp, found, left @ right)


@pytest.mark.parametrize("p", [3, 6])
@pytest.mark.parametrize("name", ["cholesky", "svd", "eigh"])
def test_a_bad_matrix_touches_no_other(xp, name, p):
    a = np.random.default_rng(5).normal(size=(21, 9, p))
    gram = xp.array(a.mT @ a)
    spoilt = gram.copy()
    spoilt[0], spoilt[9] = np.nan, -1
    keep = ~np.isin(np.arange(21), [0, 9])
    for found, clean in zip(HOST.kernel(name, spoilt), HOST.kernel(name, gram), strict=True):
        np.testing.assert_array_equal(found[keep], clean[keep])
        assert name != "cholesky" or not np.isfinite(found[~keep]).all((1, 2)).any()


def hard_batch(xp, p):
    rng = np.random.default_rng(6)
    x = rng.normal(size=(9, 12 * p, p))
    x[1, :, 0], x[2, :, 1], x[3, 5, 2] = 0.1, x[2, :, 0], np.nan
    x[4, :, 1] = x[4, :, 0] + 0.01 * x[4, :, 1]
    x[5, -1], x[6] = x[5, -2], x[6] + 1 / xp.eps
    return xp.array(x)


@pytest.mark.parametrize("ridge", ["none", "ridge", "both"])
@pytest.mark.parametrize("p", [4, 13, 37])
def test_first_pass_matches_its_twin(xp, p, ridge):
    x = hard_batch(xp, p)
    reg_covar = xp.array(np.arange(p)[None] % 2 * 0.3) if ridge == "both" else None
    diagonal = None if ridge == "none" else Diagonal(xp.array(0.2), reg_covar)
    count, shift, mean, gram = moments(HOST, x)
    arrays, bound = (gram, count, shift, mean, diagonal), limits(HOST, x, Tolerance(xp.eps**0.75))
    found = HOST.kernel("first_pass", *arrays, limits=bound)
    twin = first_pass.__wrapped__(HOST, *arrays, limits=bound)
    np.testing.assert_array_equal(found[3:], twin[3:])
    done = ~(found[3] | found[4])
    assert done[0] and not done[1] and (diagonal is not None or found[3][4] or found[4][4])
    for ours, expected in zip(found[:3], twin[:3], strict=True):
        assert_near(xp, ours[done], expected[done])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("p", [4, 13])
def test_rotation_matches_its_twin(xp, p, weighted):
    x, tolerance = hard_batch(xp, p), Tolerance(xp.eps**0.75)
    weights = xp.array(np.ones((9, 1, 1)) * (np.arange(12 * p, 0, -1) % 3)[:, None])
    weights = weights if weighted else None
    qr = factor(HOST, x, weights, tolerance=tolerance)
    row_map = RowMap(qr.shift, qr.scale, qr.mean, qr.transform)
    arrays, bound = (x, weights, row_map, qr.count, qr.length, qr.rank), limits(HOST, x, tolerance)
    rotation, tied = HOST.kernel("rotation_by_last_rows", *arrays, limits=bound)
    expected, flags = rotation_by_last_rows.__wrapped__(HOST, *arrays, limits=bound)
    np.testing.assert_array_equal(tied, flags)
    assert tied[5] and not tied[:3].any()
    assert_near(xp, rotation[:3], expected[:3], times=p)


@pytest.mark.parametrize("with_numba", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("n", "p", "q"), [(131, 6, 1), (21, 3, 3), (40, 1, 5)])
def test_moments_of_a_table_that_the_batch_shares(xp, n, p, q, weighted, with_numba, monkeypatch):
    monkeypatch.setattr(HOST, "has_numba", with_numba)
    rows = xp.stored(np.random.default_rng(0).normal(size=(5, n, p + q)) + 1e3)
    rows[:, :, :p], weights = rows[0, :, :p], np.arange(n) % 3 / 2 if weighted else np.ones(n)
    gaps = rows - np.average(rows, 1, weights, keepdims=True)
    given = np.where(weights[:, None] > 0, rows, np.nan).astype(xp.dtype)
    x, own = given[:1, :, :p], given[:, :, p:].copy()
    each = np.broadcast_to(weights.astype(xp.dtype)[:, None], (5, n, 1)) if weighted else None
    found = moments(HOST, Shared((x, own), np.zeros(5, bool)), each)
    assert_near(xp, found.gram, (gaps.mT * weights) @ gaps)
    assert_near(xp, found.shift + found.mean, (rows - gaps)[:, :1])
    assert (found.count == weights.sum()).all()
