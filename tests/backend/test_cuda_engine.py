"""The CUDA kernels of the engine's steps, against NumPy's own formulas and their twins."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.budget import counted
from xcanon._backend import RowMap, backend_of
from xcanon._core.cholesky_qr import first_pass
from xcanon._core.diagonal import Diagonal
from xcanon._core.factor import factor_within
from xcanon._core.location import mapped_rows
from xcanon._core.moments import moments, rows_within, sums_and_products
from xcanon._core.tolerances import Tolerance, limits

pytestmark = pytest.mark.only("cupy")

SHAPES = [(19, 21, 1), (5, 131, 4), (3, 70, 13), (2, 50, 61), (1, 2300, 17)]


def on_device(step, **options):
    return lambda x, *arrays: step(backend_of(x), x, *arrays, **options)


def strided(x):
    """The same values, with the rows reversed in memory and each column in one piece."""
    return x[::-1, ::-1].mT.copy().mT[::-1, ::-1]


def assert_near(xp, found, expected):
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=0, atol=xp.floor * abs(expected).max())


@pytest.mark.parametrize("groups", ["none", "shared", "own, with weights"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_moments(xp, order, portable, shape, groups):
    rng, (b, n, p), c = np.random.default_rng(0), shape, 1 if groups == "none" else 4
    x, beside = (xp.stored(rng.normal(size=size) + 1e3) for size in (shape, (1, n, 3)))
    own = groups.startswith("own")
    weights = rng.integers(0, 5, (b, n, 1)) / 4 if own else None
    codes = rng.integers(0, max(c - 1, 1), (b if own else 1, n))  # the last group is empty
    matrix = xp.stored(rng.normal(size=(b, p + 3, p + 1)))
    shift = xp.stored(1e3 + rng.normal(size=(b, c, p + 3)))

    members = (codes[:, None] == np.arange(c)[:, None])[..., None] * np.ones((b, 1, 1, 1))
    members = members * weights[:, None] if own else members
    rows = np.concatenate([x, np.broadcast_to(beside, (b, n, 3))], axis=2)[:, None] - 1e3
    count = members.sum(2)
    mean = (members * rows).sum(2) / np.where(count > 0, count, 1)
    y, z = rows - mean[:, :, None], (rows - (shift[:, :, None] - 1e3)) @ matrix[:, None]
    grams = [(members * each).mT @ each for each in (y, z)]

    def both(x, weights, codes, beside, shift, matrix, pooled):
        be, x, row_map = backend_of(x), strided(x), RowMap(shift, matrix=matrix)
        options = {"codes": codes, "groups": c, "beside": beside, "pooled": pooled}
        found = moments(be, x, weights, **options)
        return *found, *sums_and_products(be, x, weights, row_map, **options)

    x = np.where(weights == 0, np.nan, x) if own else x
    arrays = x, weights, None if c == 1 else codes, beside, shift, matrix
    for call, pooled in (xp, True), (xp, False), (portable, True):
        found = call(both, *arrays, pooled)
        assert_near(xp, found[0], count)
        assert_near(xp, np.where(count > 0, (found[1] - 1e3) + found[2], 0), mean)
        assert_near(xp, found[4], (members * z).sum(2))
        for ours, expected in zip(found[3::2], grams, strict=True):
            assert_near(xp, ours, expected.sum(1) if pooled else expected)


@pytest.mark.parametrize("n", [90, 2300])
def test_moments_forget_a_far_stretch_of_negligible_weight(xp, n):
    far = np.arange(n) < n // 2 + 1
    x = xp.stored(np.random.default_rng(1).normal(size=(1, n, 3)) + 1e9 * far[:, None])
    gram = xp(on_device(moments), x, np.where(far, 1e-30, 1.0)[None, :, None])[3]
    y = x[0] - x[0, ~far].mean(0)
    assert_near(xp, gram[0], y[~far].T @ y[~far] + 1e-30 * y[far].T @ y[far])


@pytest.mark.parametrize("n", [90, 2300])
def test_a_column_that_is_constant_within_groups_has_no_scatter(xp, n):
    rng = np.random.default_rng(2)
    codes, levels = rng.integers(0, 3, (1, n)), xp.stored([0.1, -7e5 / 3, 1e-3])
    x = np.stack([rng.normal(size=(1, n)), levels[codes]], axis=-1)
    _, shift, mean, gram = xp(on_device(moments), x, rng.random((1, n, 1)), codes, 3)
    assert_array_equal(shift[0, :, 1], levels)
    assert not mean[0, :, 1].any() and not gram[0, 1].any() and not gram[0, :, 1].any()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mapped_rows(xp, order, portable, shape):
    rng, (b, _, p) = np.random.default_rng(3), shape
    x, matrix = xp.stored(rng.normal(size=shape)), xp.stored(rng.normal(size=(b, p, p + 2)))
    shift, scale, mean = xp.stored(rng.normal(size=(3, 2, 1, 1, p)))
    offset = xp.stored(rng.normal(size=(b, 1, p + 2)))
    expected = ((x - shift) * scale - mean) @ matrix + offset

    def both(x, *steps):
        row_map = RowMap(*steps[:3], strided(steps[3]), steps[4])
        return [mapped_rows(backend_of(x), strided(x), row_map, lengths=k) for k in (False, True)]

    for call in xp, portable:
        rows, lengths = call(both, x, shift, scale, mean, matrix, offset)
        assert_near(xp, rows, expected)
        assert_near(xp, lengths, np.vecdot(expected, expected))


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 3), (3, 2)),
        ((7, 1, 9), (9, 1)),
        ((4, 3), (2, 6, 3, 5)),
        ((2, 1, 3, 4, 5), (6, 1, 5, 2)),
    ],
    ids=str,
)
def test_a_product_broadcasts_as_numpy_does(xp, order, shapes):
    left, right = (xp.stored(np.random.default_rng(4).normal(size=shape)) for shape in shapes)
    assert_near(xp, xp(lambda a, b: backend_of(a).product(a, b), left, right), left @ right)


def test_rows_within(xp):
    odds = [0.96, 0.01, 0.01, 0.01, 0.01]
    x = np.random.default_rng(5).choice([1, np.nan, np.inf, -np.inf, -11], (4, 30, 7), p=odds)
    assert_array_equal(xp(on_device(rows_within, limit=10.0), x), (x == 1).all(-1))


@pytest.mark.parametrize("ridge", ["none", "ridge", "both"])
@pytest.mark.parametrize("p", [4, 13, 37])
def test_the_first_pass_matches_its_twin(xp, order, p, ridge):
    x = np.random.default_rng(6).normal(size=(7, 6 * p, p))
    x[1, :, 0], x[2, :, 1], x[3, 5, 2] = 0.1, x[2, :, 0], np.nan
    x[4, :, 1], x[5] = x[4, :, 0] + 0.01 * x[4, :, 1], x[5] + 1 / xp.eps
    x = xp.array(x)
    be, reg_covar = backend_of(x), xp.array(np.arange(p)[None] % 2 * 0.3)
    diagonal = Diagonal(xp.array(0.2), reg_covar if ridge == "both" else None)
    count, shift, mean, gram = moments(be, x)
    arrays = gram, count, shift, mean, None if ridge == "none" else diagonal
    bound = limits(be, x, Tolerance(xp.eps**0.75))
    found = xp.host(be.kernel("first_pass", *arrays, limits=bound))
    twin = xp.host(first_pass.__wrapped__(be, *arrays, limits=bound))
    assert_array_equal(found[3:], twin[3:])
    done = ~(found[3] | found[4])
    assert done[0] and not done[1] and (ridge != "none" or found[3][4])
    for ours, expected in zip(found[:3], twin[:3], strict=True):
        assert_near(xp, ours[done], expected[done])


@pytest.mark.parametrize("shape", [(19, 40, 3), (3, 1100, 9)], ids=str)
def test_the_second_pass_costs_no_wait_and_touches_only_what_needs_it(xp, order, shape):
    clean, codes = np.random.default_rng(7).normal(size=shape), np.arange(shape[1])[None] % 2
    x = clean + 5 * codes[..., None]
    plain = xp.stored(x)
    x[1, :, 1] = x[1, :, 0] + 0.005 * clean[1, :, 1]

    def within(x, codes):
        be, tolerance = backend_of(x), Tolerance(xp.eps**0.75)
        qr = factor_within(be, x, None, codes, moments(be, x, None, codes, 2), tolerance=tolerance)
        return qr.transform, qr.loadings

    (transform, loadings), y = xp(within, x, codes), xp.stored(x[1])
    for group in (0, 1):
        y[group::2] -= y[group::2].mean(axis=0)
    q = y @ transform[1]
    assert_allclose(q.T @ q, np.eye(shape[2]), atol=2000 * xp.eps)
    assert_near(xp, q @ loadings[1], y)
    assert_array_equal(transform[::2], xp(within, plain, codes)[0][::2])
    arrays = xp.array(x), xp.array(codes)
    assert counted(lambda: within(*arrays)).syncs == 1
