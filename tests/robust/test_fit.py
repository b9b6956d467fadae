"""robust_fit."""

import json
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import affine_image, normal, uncompiled, uncompiled_and
from tests.support.inference_cases import load
from xcanon._backend import HOST, backend_of
from xcanon._outliers.splits import DIRECTIONS, pursue

CLASSIC = json.loads(Path(__file__).with_name("robustbase.json").read_text())["sets"]
on_numpy = pytest.mark.only("numpy")


def _fields(x, **options):
    found = xc.robust_fit(x, **options)
    whitener = found.whitener
    return found.support, found.inliers, whitener.rank, whitener.mean, whitener.covariance


def robust(xp, x, **options):
    names = "support", "inliers", "rank", "mean", "covariance"
    return SimpleNamespace(**dict(zip(names, xp(_fields, x, **options), strict=True)))


def left_out(found):
    return np.flatnonzero(~found.inliers).tolist()


def contaminated(n=40, p=3, seed=0):
    x = normal(n, p, seed=seed)
    x[: n // 5, 0] += 15
    return x


@uncompiled
@pytest.mark.parametrize(("name", "known"), [("hbk", range(1, 15)), ("wood", [4, 6, 8, 19])])
def test_the_known_outliers_are_left_out(xp, name, known):
    assert left_out(robust(xp, np.array(CLASSIC[name]["x"], float))) == [row - 1 for row in known]


KNOWN = {
    "stars": [7, 11, 20, 30, 34],
    "bushfire": [7, 8, 9, 10, 11, *range(31, 39)],
    "milk": [1, 2, 41, 44, 70, 74],
    "pulp": [51, 52, 56, *range(59, 63)],
    "delivery": [9, 22],
    "aircraft": [14, 22],
    "salinity": [16],
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_gross_outliers_that_r_finds_are_flagged(name):
    pvalue = xc.outliers(np.array(CLASSIC[name]["x"], float)).pvalue
    assert (pvalue[np.array(KNOWN[name]) - 1] < 0.01).all()


@uncompiled_and("jax-float32", "jit-float64")
def test_a_batch_of_hard_data_sets(xp):
    x, bad = xp.stored(normal(7, 40, 3)), np.zeros((7, 40), bool)
    bad[1:6, :6] = True
    x[1, :6, 0] += 15
    x[2, :6] = 1e30
    x[3, :, 2], x[3, :6, 0] = np.arange(40) % 2, x[3, :6, 0] + 50  # an indicator
    x[4, :, 1], x[4, :6] = 7, -999  # a constant
    x[5, :3, 0], x[5, 3:6, 1] = 1e30, -999
    x[6, 0, 0], bad[6] = np.nan, True
    found = robust(xp, x, nan_policy="propagate")
    np.testing.assert_array_equal(found.inliers, ~bad)
    assert found.rank.tolist() == [3, 3, 3, 3, 2, 3, -1]
    assert found.support.sum(axis=1).tolist() == [22, 22, 19, 20, 18, 19, 0]
    for at in range(6):
        rows = x[at, ~bad[at]]
        np.testing.assert_allclose(found.mean[at], rows.mean(0), atol=10 * xp.floor)
        np.testing.assert_allclose(found.covariance[at], np.cov(rows.T), atol=10 * xp.floor)


@on_numpy
@pytest.mark.parametrize("size", [1e2, 1e3, 1e5, 1e7, 1e9, 1e15, 1e30])
@pytest.mark.parametrize("where", ["whole rows", "one column", "any column", "scattered"])
def test_sentinels_of_any_size(xp, size, where):
    x = normal(100, 4) @ normal(4, 4, seed=1)
    match where:
        case "whole rows":
            x[:20] = -size
        case "one column":
            x[:20, 1] = size
        case "any column":
            x[np.arange(20), np.arange(20) % 4] = size
        case "scattered":
            x[:20] *= size
    found = robust(xp, x)
    assert left_out(found) == list(range(20))
    assert found.rank == 4 and found.support.sum() >= 42 and not found.support[:20].any()


@on_numpy
@pytest.mark.parametrize("size", [999, 1e30])
def test_the_rank_is_that_of_the_inliers(xp, size):
    x = normal(100, 3)
    x = np.c_[x, x[:, 0] + x[:, 1]]
    x[:10] = -size
    found = robust(xp, x)
    assert (left_out(found), found.rank, found.support.sum()) == (list(range(10)), 3, 47)


@on_numpy
@pytest.mark.parametrize("columns", [1, np.arange(20) % 4], ids=["one column", "any column"])
def test_sentinels_that_break_a_relation_are_no_level_of_an_indicator(xp, columns):
    x = normal(100, 3)
    x = np.c_[x, x.sum(axis=1)]
    x[np.arange(20), columns] = -999
    found = robust(xp, x)
    assert (left_out(found), found.rank) == (list(range(20)), 3)


@on_numpy
def test_sentinels_that_outnumber_the_rarer_level_of_an_indicator(xp):
    x = np.c_[normal(100, 2), np.arange(100) % 6 == 0]
    x[:20, 2] = -999
    assert left_out(robust(xp, x)) == list(range(20))


@on_numpy
@pytest.mark.parametrize("size", [999, 1e30])
def test_sentinels_in_one_of_many_variables(xp, size):
    x = normal(200, 40)
    x[:40, 0] = -size
    assert left_out(robust(xp, x)) == list(range(40))


@on_numpy
@pytest.mark.parametrize(("p", "count"), [(5, 90), (10, 70), (20, 50)])
def test_many_copies_of_a_row_of_sentinels(xp, p, count):
    x = normal(200, p)
    x[:count] = -999
    found = robust(xp, x)
    assert left_out(found) == list(range(count))
    assert (found.support.sum(), found.support[:count].sum()) == ((201 - count + p) // 2, 0)


@uncompiled
@pytest.mark.parametrize(("offset", "sentinel"), [(0, 2**62), (2**60, -1)])
def test_integers_keep_their_differences_beside_a_sentinel(xp, offset, sentinel):
    small = np.random.default_rng(0).integers(0, 99, (40, 2))
    x = small + offset
    x[:3] = sentinel
    found = xc.robust_fit(xp.array(x))
    assert np.flatnonzero(~xp.host(found.inliers)).tolist() == [0, 1, 2]
    np.testing.assert_allclose(xp.fetch(found.whitener.covariance), np.cov(small[3:].T), rtol=1e-4)


@on_numpy
def test_rtol_judges_the_inliers(xp):
    x = normal(100, 3)
    x = np.c_[x, x[:, 0] + 1e-4 * normal(100, seed=1)]
    x[:10] = 300 * (1 + normal(10, 1, seed=2) ** 2)  # all but this direction are then under rtol
    found = robust(xp, x, rtol=0.03)
    assert (left_out(found), found.rank) == (list(range(10)), 3)


@pytest.mark.parametrize(("n", "p"), [(20, 1), (30, 2), (60, 5), (1500, 3)])
def test_neither_coordinates_nor_row_order_matter(n, p):
    rng = np.random.default_rng(0)
    x = np.stack([normal(n, p), contaminated(n, p), np.exp(normal(n, p, seed=1))])
    order = rng.permutation(n)
    found, moved = xc.robust_fit(x), xc.robust_fit(affine_image(x, rng)[:, order])
    np.testing.assert_array_equal(moved.support, found.support[:, order])
    np.testing.assert_array_equal(moved.inliers, found.inliers[:, order])


def test_redundant_columns_change_nothing():
    x = contaminated()
    wide = x @ normal(3, 60, seed=1)
    np.testing.assert_array_equal(xc.robust_fit(wide).support, xc.robust_fit(x).support)


TIED = {
    "balanced": np.arange(200) % 2,
    "just over half": np.arange(200) % 20 < 11,
    "unbalanced": np.arange(200) % 8 == 0,
    "three indicators": np.random.default_rng(0).random((200, 3)) < [0.5, 0.3, 0.2],
    "five levels": np.eye(5)[np.arange(200) % 5],
    "counts": np.random.default_rng(0).binomial(2, 0.3, (200, 2)),
}


@on_numpy
@pytest.mark.parametrize("kind", TIED)
def test_ties_make_no_outliers_and_hide_none(xp, kind):
    x = np.stack([np.c_[normal(200, 3), TIED[kind]]] * 3)
    x[1, :20, 0] += 50
    x[2, :20] = -999
    for data in (x, x @ (np.eye(x.shape[2]) + 0.25)):
        inliers = robust(xp, data).inliers
        assert inliers[0].all() and inliers[1:, 20:].all() and not inliers[1:, :20].any()


@uncompiled
def test_an_exact_fit_in_iris_setosa(xp):
    x = load("iris")[0][:50]
    found = robust(xp, x)
    assert found.inliers.all() and found.rank == 4


@uncompiled
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.parametrize(("n", "p"), [(2, 1), (13, 5), (6, 20)])
def test_too_few_rows_get_the_plain_fit_and_a_warning(xp, n, p):
    x = xp.stored(normal(n, p))
    x[0] = 5
    with pytest.warns(UserWarning, match="too few rows to search"):
        found = robust(xp, x)
    assert found.inliers.all() and found.support.all()
    np.testing.assert_allclose(found.mean, x.mean(0), atol=10 * xp.floor)
    with pytest.warns(UserWarning, match="too few rows to search"):
        xc.outliers(xp.array(x), robust=True)
    xc.outliers(xp.array(x))  # the default does what it can, in silence


@uncompiled
@pytest.mark.parametrize(("constant", "code"), [(7, -999), (0, -9999), (1, 1e30), (2020, 9999)])
def test_a_code_in_a_constant_column_is_no_indicator(xp, constant, code):
    x = np.stack([np.c_[normal(100, 2), np.full(100, constant)]] * 2)
    x[0, :20, 2], x[1, :20, 2] = code, constant + 1000
    assert robust(xp, x).inliers.sum(axis=1).tolist() == [80, 100]


def test_a_code_among_integers_is_known_by_its_own_value():
    x = np.c_[np.random.default_rng(0).integers(0, 50, (100, 2)), np.full(100, 7)]
    x[:20, 2] = -999
    assert left_out(xc.robust_fit(x)) == list(range(20))


@on_numpy
@pytest.mark.parametrize("rare", [2, 5, 12])
def test_a_rare_level_stays_in(xp, rare):
    x = np.c_[normal(300, 3), np.arange(300) < rare]
    assert robust(xp, np.stack([x, x @ (np.eye(4) + 0.25) + 3])).inliers.all()


def sparse(*shape, cut=0.5, seed=0):
    return np.maximum(normal(*shape, seed=seed) - cut, 0)


@uncompiled
def test_a_sparse_column_keeps_enough_of_its_values_in_the_fit(xp):
    """In each of these, a column's few smallest values leave a gap before the next."""
    seeds = 54, 245, 310, 354, 356, 389
    x = np.stack([np.random.default_rng(seed).standard_normal((50, 4)) for seed in seeds])
    x = np.maximum(x - 0.5, 0)
    inliers = robust(xp, x).inliers
    assert np.count_nonzero(x * inliers[:, :, None], axis=1).min() > 4
    assert all((robust(xp, x[at]).inliers == inliers[at]).all() for at in (0, 2))


@pytest.mark.parametrize(("n", "p", "cut"), [(16, 2, 0), (50, 4, 0.5), (50, 4, 1), (50, 8, 1)])
def test_short_sparse_tables_get_about_the_plain_test(n, p, cut):
    x = sparse(400, n, p, cut=cut)
    plain, default = (xc.outliers(x, robust=flag).pvalue for flag in (False, None))
    assert np.mean(default < 0.01) < np.mean(plain < 0.01) + 0.015
    assert (plain[default == 0] == 0).all()


def test_a_cluster_in_a_short_sparse_table_is_still_found():
    x = sparse(100, 50, 4)
    x[:, :5] += 8
    plain, default = (xc.outliers(x, robust=flag).pvalue[:, :5] for flag in (False, None))
    assert np.mean(plain < 0.01) < 0.3 and np.mean(default < 0.01) > 0.75


def test_outliers_that_hold_a_rare_level_are_found():
    x = normal(40, 200, 7)
    x[:, :, 4:] = x[:, :, 4:] > 2
    x[:, :20, 0] += 12
    assert np.mean(xc.outliers(x).pvalue[:, :20] < 0.01) > 0.9


def test_zeros_beside_the_median_are_one_value_inside_a_gap():
    x = np.r_[np.zeros(7), 0.016, 0.024, 0.18, 0.2, 0.58, 0.62, 0.95, 1.15, 2.58]
    assert xc.robust_fit(x[:, None]).inliers.all()


def test_codes_in_many_columns_may_touch_most_rows():
    x = normal(200, 6)
    x[np.arange(120), np.arange(120) % 6] = -999
    assert left_out(xc.robust_fit(x)) == list(range(120))


def test_a_row_with_most_of_the_weight_is_no_outlier():
    x = normal(30, 2)
    x[0] = 1e3
    assert xc.robust_fit(x, weights=np.r_[40, np.ones(29)]).inliers[0]


def test_a_fault_in_a_direction_that_rtol_drops_is_found():
    x = normal(200, 1) + 0.01 * normal(200, 4, seed=1)
    x[:40, 0] += 0.2
    assert left_out(xc.robust_fit(x, rtol=0.1)) == list(range(40))


def test_constant_data_and_an_empty_batch():
    assert xc.robust_fit(np.ones((9, 2))).inliers.all()
    assert xc.robust_fit(np.ones((0, 9, 2))).inliers.shape == (0, 9)


@uncompiled
def test_weights_are_frequencies(xp):
    x, counts = xp.stored(contaminated(60)), np.arange(60) % 3
    rows = np.repeat(np.arange(60), counts)
    found, repeated = robust(xp, x, weights=counts), robust(xp, x[rows])
    assert found.inliers.tolist() == ((counts > 0) & (np.arange(60) >= 12)).tolist()
    np.testing.assert_array_equal(found.inliers[rows], repeated.inliers)
    np.testing.assert_array_equal(found.support[rows], repeated.support)
    expected = np.cov(x[12:].T, fweights=counts[12:])
    np.testing.assert_allclose(found.covariance, expected, atol=10 * xp.floor)


@pytest.mark.parametrize("padding", [5, 1200])
def test_absent_and_omitted_rows_have_no_say(padding):
    x = contaminated()
    padded, expected = np.r_[x, np.full((padding, 3), np.nan)], xc.robust_fit(x)
    for options in ({"weights": np.arange(len(padded)) < 40}, {"nan_policy": "omit"}):
        found = xc.robust_fit(padded, **options)
        assert found.support.tolist() == [*expected.support, *[False] * padding]
        assert found.inliers.tolist() == [*expected.inliers, *[False] * padding]


@uncompiled
def test_long_data_are_searched_on_a_sample(xp):
    x = xp.stored(contaminated(5000, 2))
    x[1000] = [0, -12]  # too few to be sampled
    found = robust(xp, x)
    assert left_out(found) == list(range(1001))
    assert found.support.mean() == pytest.approx(0.5, abs=0.02)


def test_the_support_fraction():
    x = contaminated()
    assert xc.robust_fit(x, support_fraction=0.75).support.sum() == 30
    assert left_out(xc.robust_fit(x, support_fraction=0.75)) == list(range(8))
    assert xc.robust_fit(x, support_fraction=1).inliers.all()


def test_tables_keep_their_names():
    x = contaminated()
    found = xc.robust_fit(pd.DataFrame(x, columns=list("abc")))
    assert found.whitener.columns == ("a", "b", "c")
    assert left_out(found) == list(range(8))


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (normal(9, 2), {"support_fraction": 0.3}, ValueError, "from 0.5 to 1"),
        (normal(9, 2), {"support_fraction": np.nan}, ValueError, "from 0.5 to 1"),
        (normal(9, 2), {"support_fraction": "half"}, TypeError, "plain number"),
        (normal(9, 2) * np.nan, {}, ValueError, "`x` holds NaN"),
        (normal(1, 2), {}, ValueError, "has 1 row"),
    ],
)
def test_bad_input_is_named(x, options, error, message):
    with pytest.raises(error, match=message):
        xc.robust_fit(x, **options)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(200_000, 10), (8000, 60, 5)])
def test_memory_is_at_most_three_times_the_input(shape):
    x = normal(*shape)
    x[..., : shape[-2] // 10, :] += 9
    xc.outliers(x)  # Numba's compiler's memory would count
    tracemalloc.start()
    with threadpool_limits(1):  # each thread holds a block of its own
        xc.outliers(x)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 3 * x.nbytes


@pytest.mark.only("cupy-float32")
@pytest.mark.parametrize(("n", "p"), [(60, 5), (100, 16)])
def test_the_budget_on_a_gpu(xp, n, p):
    x = xp.array(np.tile([normal(n, p), contaminated(n, p)], (4, 1, 1)))
    xc.outliers(x)
    found = counted(lambda: xc.outliers(x))
    assert found.launches <= 300 and found.syncs <= 4 and found.peak <= 20 * x.nbytes
    assert not found.loops


@pytest.mark.only("cupy")
def test_the_cuda_kernel_for_pursuit_matches_its_twin(xp):
    used = np.arange(45) % np.array([[99], [3]]) != 2
    given = normal(2, 45, 34), used, normal(2, 4, 34, seed=1), np.array(DIRECTIONS)[:4, 2:]
    arrays = [xp.stored(np.asarray(each, float)) for each in given]
    there = [xp.array(each) for each in arrays]
    found = backend_of(there[0]).kernel("pursue", *there, steps=2)
    for ours, twin in zip(found, pursue(HOST, *arrays, steps=2), strict=True):
        np.testing.assert_allclose(xp.fetch(ours), twin, atol=10 * xp.floor)


@pytest.mark.only("cupy-float32")
def test_the_cell_whose_square_overflows_is_blamed_in_a_plain_test(xp):
    new = normal(3, 3, seed=1) + 1e30 * np.eye(3)
    found = xc.outliers(xp.array(normal(40, 3) @ normal(3, 3, seed=2)), xp.array(new))
    assert xp.host(found.drop).argmax(axis=1).tolist() == [0, 1, 2]
