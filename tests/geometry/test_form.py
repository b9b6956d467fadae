"""W, P, D², leverage, rank and whitening of a data set's own rows."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import helmert

import xcanon as xc
from tests.support.exact import Exact, squared_gaps
from tests.support.geometry import (
    FUNCTIONS,
    affine_image,
    agree,
    close,
    mixed_batch,
    normal,
    results,
    uncompiled,
    uncompiled_and,
)

TABLE_2_1 = np.array([[-2.0, -3, 1, 2, 3], [1, -1, 1, -1, 2]]).T


@uncompiled_and("jit-float32")
@pytest.mark.jit_sample("float32")
def test_table_2_1_canonical_form(xp):
    printed = [[-0.076, -0.672, 0.230, -0.163, 0.681], [-0.601, -0.139, -0.046, 0.786, 0]]
    assert_allclose(xp(xc.canonical_form, TABLE_2_1).T, printed, rtol=0, atol=5e-4)


@uncompiled
def test_table_2_1_other_entries(xp):
    p = [0.367, 0.134, 0.471, 0.010, -0.148, 0.055, -0.460, 0, -0.074, 0.644]
    p += [-0.051, -0.457, 0.156, -0.111, 0.463]
    # The paper prints 0.846 for 0.846535.
    d2 = [0.569, 0.401, 0.822, 1.931, 1.114, 0.847, 0.933, 1.849, 0.205, 1.329]
    found, fitted = results(xp, TABLE_2_1), xc.fit(xp.array(TABLE_2_1))
    assert_allclose(found.projection[np.tril_indices(5)], p, rtol=0, atol=5e-4)
    assert_allclose(found.squared_distances[np.tril_indices(5, -1)], d2, rtol=0, atol=5e-4)
    close(xp.host(fitted.mean), [0.2, 0.4], xp.floor)
    close(4 * xp.host(fitted.covariance), [[26.8, 5.6], [5.6, 7.2]], xp.floor)


@uncompiled
def test_lemma_3_2_every_direction_has_mean_zero_and_unit_length(xp):
    w = xp(xc.canonical_form, np.exp(normal(20, 30, 5)))
    along = w @ np.linalg.qr(normal(5, 5)).Q
    close(along.sum(axis=1), np.zeros((20, 5)), xp.floor)
    close(along.mT @ along, np.tile(np.eye(5), (20, 1, 1)), xp.floor)


@uncompiled
def test_lemmas_3_3_and_3_4_distances_and_their_bounds(xp):
    x = xp.stored(normal(20, 9, 4))
    x[0, :, 0] = np.arange(9) == 0  # attains the bound on leverage
    found, y = results(xp, x), x - x.mean(axis=1, keepdims=True)
    inverse, gaps = np.linalg.inv(y.mT @ y), x[:, :, None] - x[:, None]
    d2, leverage = found.squared_distances, found.leverage
    close(d2, np.einsum("bijk,bkl,bijl->bij", gaps, inverse, gaps), xp.floor)
    close(d2, leverage[:, :, None] + leverage[:, None] - 2 * found.projection, xp.floor)
    close(d2, squared_gaps(found.form, found.form), xp.floor)
    assert d2.min() == 0 and d2.max() <= 2 + xp.floor
    close(leverage, np.einsum("bik,bkl,bil->bi", y, inverse, y), xp.floor)
    close(leverage.sum(axis=1), found.rank, xp.floor)
    close(leverage.max(), 8 / 9, xp.floor)


@uncompiled
@pytest.mark.parametrize(("n", "p"), [(3, 2), (5, 4), (5, 5), (6, 40), (12, 300)])
def test_lemma_3_5_saturated_data_have_one_form(xp, n, p):
    with pytest.warns(xc.SaturatedWarning, match="rank n - 1.*more rows") as caught:
        found = results(xp, np.eye(n, p) + 0.2 * normal(n, p))
    assert len(caught) == 5  # the rank itself says something
    assert {Path(warning.filename).name for warning in caught} == {"geometry.py"}
    assert found.rank == n - 1
    close(found.form, -helmert(n)[::-1].T, xp.floor)
    close(found.projection, np.eye(n) - 1 / n, xp.floor)
    close(found.squared_distances, 2 - 2 * np.eye(n), xp.floor)


@uncompiled
def test_one_saturated_data_set_is_enough_to_warn(xp):
    x = normal(3, 4, 3)
    x[:2, 0] = x[:2, 1]
    for function in (xc.whiten, xc.fit, xc.pairwise_mahalanobis):
        function(xp.array(x[:2]))
        function(xp.array(x), ridge=0.1)
        with pytest.warns(xc.SaturatedWarning):
            function(xp.array(x))


@uncompiled
def test_wide_data_of_low_rank_are_not_saturated(xp):
    x = np.round(4 * normal(7, 3)) @ np.round(4 * normal(3, 20, seed=1))
    agree(results(xp, x), Exact(x), xp.floor)


@uncompiled
@pytest.mark.parametrize(("n", "p"), [(4, 1), (9, 3), (40, 8), (60, 17)])
def test_affine_invariance(xp, n, p):
    rng = np.random.default_rng(n)
    x = rng.standard_normal((10, n, p))
    if p > 1:
        x[5:, :, 0] = x[5:, :, -1]
    first, second = results(xp, x), results(xp, affine_image(x, rng))
    assert_array_equal(first.rank, second.rank)
    for name in ("projection", "squared_distances", "leverage"):
        close(getattr(second, name), getattr(first, name), xp.floor)
    close(second.whitened @ second.whitened.mT, (n - 1) * first.projection, xp.floor)
    # The orientation is as sensitive as the last rows are dependent.
    for w, image, rank in zip(first.form, second.form, first.rank, strict=True):
        close(image, w, xp.floor * np.linalg.cond(w[-rank:, :rank]))


def test_a_batch_gives_each_data_set_its_own_answer(xp):
    x = mixed_batch()
    found = results(xp, x)
    for at in range(len(x)):
        agree(found.of(at), Exact(x[at]), xp.floor)


@uncompiled
@pytest.mark.parametrize("batch", [(2, 3), (1, 6, 1), (70, 6)])
def test_batches_agree_with_loops(xp, batch):
    x = mixed_batch()
    found = results(xp, np.resize(x, (*batch, 12, 3)))
    assert found.rank.shape == batch
    for at in range(6):
        alone = results(xp, x[at])
        for first in (0, found.rank.size - 6):
            agree(found.of(np.unravel_index(first + at, batch)), alone, xp.floor)


@pytest.mark.parametrize("fault", ["nan", "inf", "huge", "constant", "dependent", "tied"])
def test_one_bad_data_set_leaves_the_bits_of_the_others(xp, fault):
    # A trace propagates by default, which lets these calls share a program with others.
    options = {} if xp.traced else {"nan_policy": "propagate"}
    # CuPy picks its kernels, and so its rounding, by the number of data sets on a route.
    error = xp.floor if xp.name == "cupy" else 0
    for x in (mixed_batch(), normal(6, 12, 3)):
        before = results(xp, x, **options)
        x[0, :, 1] = {
            "nan": np.nan,
            "inf": np.inf,
            "huge": x[0, :, 1] / 100 * float(np.finfo(xp.dtype).max),
            "constant": 0.1,
            "dependent": x[0, :, 0],
            "tied": x[0, :, 1],
        }[fault]
        x[0, -1] = x[0, -2]
        for old, new in zip(before, results(xp, x, **options), strict=True):
            close(new[1:], old[1:], error)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("shape", [(2, 20, 4), (20_000, 12, 4), (3, 50_000, 4)])
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_bad_data_sets_leave_the_others_in_jobs_of_any_size(xp, shape, nan_policy):
    # An omitted row sends the whole batch down the weighted route, which rounds differently.
    x, error = normal(*shape), xp.floor * (nan_policy == "omit")
    for function in (xc.canonical_form, xc.whiten):
        before = xp(function, x, nan_policy=nan_policy)
        for value in (np.nan, 1e30):
            spoiled = x.copy()
            spoiled[0, 0, :2] = value
            close(xp(function, spoiled, nan_policy=nan_policy)[1:], before[1:], error)


@uncompiled
def test_whiten_does_not_jump_at_a_tie(xp):
    x = mixed_batch()[4]
    moved = np.stack([x, x])
    moved[:, -1, 0] += [1e-3, -1e-3]
    w, z = xp(xc.canonical_form, moved), xp(xc.whiten, moved)
    assert np.abs(w[0] - w[1]).max() > 0.5
    close(z[0], z[1], 2e-3)


@uncompiled
@pytest.mark.parametrize("p", [1, 3, 17, 70])
def test_distances_are_symmetric_and_exactly_zero_between_equal_rows(xp, p):
    which = np.random.default_rng(p).integers(0, 100, 301)
    x = (normal(2, 100, p) @ (np.eye(p) + normal(p, p)) + 10)[:, which]
    x[1, :, 0] = x[1, :, -1]
    for function in (xc.squared_distances, xc.pairwise_mahalanobis):
        for d2 in xp(function, x):
            assert_array_equal(d2, d2.T)
            assert_array_equal(np.sign(d2), which[:, None] != which)


@uncompiled
def test_close_rows_keep_their_distance(xp):
    x = xp.stored(normal(30, 4))
    x[1] = xp.stored(x[0] + xp.eps**0.5)
    expected = Exact(x).squared_distances[0, 1]
    assert_allclose(xp(xc.squared_distances, x)[0, 1], expected, rtol=20 * xp.eps**0.5)


@uncompiled_and("jit-float32")
def test_one_row(xp):
    x = normal(2, 1, 3)
    assert xp(xc.canonical_form, x).shape == (2, 1, 0)
    assert_array_equal(xp(xc.rank, x), [0, 0])
    assert_array_equal(xp(xc.squared_distances, x), np.zeros((2, 1, 1)))
    if not xp.is_jax:
        assert_array_equal(xp(xc.projection, x), np.zeros((2, 1, 1)))
        assert_array_equal(xp(xc.centered_leverage, x), np.zeros((2, 1)))
    for function in (xc.whiten, xc.fit, xc.pairwise_mahalanobis):
        with pytest.raises(ValueError, match="`x` has 1 row, and a variance needs at least 2"):
            xp(function, x)


@uncompiled
@pytest.mark.parametrize("p", [1, 3])
def test_two_rows_are_not_called_saturated(xp, p):
    x = xp.stored(normal(2, p))
    agree(results(xp, x), Exact(x), xp.floor)


@uncompiled
@pytest.mark.parametrize("shape", [(2, 1), (6, 3), (3, 6)])
@pytest.mark.parametrize("value", [0.0, 0.1, -1e30])
def test_equal_rows_span_nothing(xp, shape, value):
    for result in results(xp, np.full(shape, value)):
        assert not result.any()


@uncompiled_and("jax-float32")
def test_empty_batches(xp):
    shapes = [(5, 3), (5, 5), (5, 5), (5,), (), (5, 3)]
    for function, shape in zip(FUNCTIONS, shapes, strict=True):
        assert xp(function, np.zeros((2, 0, 5, 3))).shape == (2, 0, *shape)
    assert xp(xc.pairwise_mahalanobis, np.zeros((0, 5, 3))).shape == (0, 5, 5)


@uncompiled
@pytest.mark.parametrize("shape", [(0, 5, 3), (0, 3, 5), (0, 4, 200), (0, 3000, 2)])
def test_empty_batches_with_options(xp, shape):
    x, weights = np.zeros(shape), np.ones(shape[1])
    assert results(xp, x, weights=weights, nan_policy="omit").whitened.shape == shape
    for ridge in (0.0, 0.1):
        fitted = xc.fit(xp.array(x), ridge=ridge)
        assert xp(fitted.whiten, x).shape == shape
        assert xp(fitted.off_span, x).shape == shape[:2]
        assert xp.host(fitted.singular_values).shape == (0, min(shape[1] - 1, shape[2]))


@uncompiled
@pytest.mark.parametrize("n", [40, 4000])
def test_rtol_cuts_at_the_singular_values_of_unit_columns(xp, n):
    x = normal(n, 4)
    x[:, 2] = x[:, 0] + 3e-2 * x[:, 2]
    x[:, 3] = x[:, 1] + 3e-4 * x[:, 3]
    x = xp.stored(x * [1e-5, 1, 1e5, 7])
    y = x - x.mean(axis=0)
    left, values, _ = np.linalg.svd(y / np.linalg.norm(y, axis=0), full_matrices=False)
    for rank in (2, 3):
        ratio = float(values[rank] / values[0])
        assert xp(xc.rank, x, rtol=0.98 * ratio) == rank + 1
        assert xp(xc.rank, x, rtol=1.02 * ratio) == rank
        leverage = xp(xc.centered_leverage, x, rtol=1.02 * ratio)
        close(leverage, np.sum(left[:, :rank] ** 2, axis=1), 10 * xp.floor)


@uncompiled
def test_rtol_defaults_to_three_quarters_of_the_digits(xp):
    a, b = np.linalg.qr(np.c_[np.ones(50), normal(50, 2)]).Q.T[1:]
    x = np.stack([np.c_[a + t * xp.eps**0.75 * b, a - t * xp.eps**0.75 * b] for t in (0.7, 1.4)])
    assert_array_equal(xp(xc.rank, x), [1, 2])
    assert_array_equal(xp(xc.rank, x, rtol=0), [2, 2])
    assert xp(xc.rank, np.c_[a, 0.3 * a + 5], rtol=0) == 1  # rounding is never a direction
