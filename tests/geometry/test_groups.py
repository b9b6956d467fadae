"""Several populations: (2.1), (2.2), (2.4) to (2.7) and Lemma 3.6."""

import pickle

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import uncompiled, uncompiled_and
from tests.support.obenchain import (
    TABLE_2_1,
    arrays_of,
    assert_near,
    centred,
    check_derivatives,
    every_library,
    normal,
    projection,
    squared_distances,
    traced,
    with_peak_bytes,
)

scatter, group_distances = arrays_of(xc.scatter), arrays_of(xc.group_distances)
CODES = np.array([0, 2, 0, 1, 2, 2, 0, 2, 0, 2])  # group 1 has one row


def center(x, groups, **options):
    return (xc.center(x, groups, **options),)


def scatter_by_definition(x, codes):
    groups = [x[..., codes == code, :] for code in np.unique(codes)]
    by_group = np.stack([centred(rows).mT @ centred(rows) for rows in groups], axis=-3)
    means = np.stack([rows.mean(axis=-2) for rows in groups], axis=-2)
    counts = np.broadcast_to([rows.shape[-2] for rows in groups], means.shape[:-1])
    apart = means - x.mean(axis=-2, keepdims=True)
    among = apart.mT @ (apart * counts[..., None])
    return centred(x).mT @ centred(x), by_group.sum(axis=-3), among, by_group, means, counts


def distances_by_definition(x, codes):
    """(3.12) and the left side of (3.15), from all the pairs."""
    members = 1.0 * (codes[:, None] == np.unique(codes))
    counts = members.sum(axis=0)
    pairs = np.outer(counts, counts) - np.diag(counts)
    means = members.T @ squared_distances(x) @ members / np.where(pairs > 0, pairs, np.nan)
    to_origin = np.linalg.diagonal(projection(x)) @ members
    return means, to_origin, np.broadcast_to(counts, to_origin.shape)


def center_by_definition(x, codes):
    same = 1.0 * (codes[:, None] == codes)
    return ((np.eye(len(codes)) - same / same.sum(axis=0)) @ x,)


PAIRS = [
    (center, center_by_definition),
    (scatter, scatter_by_definition),
    (group_distances, distances_by_definition),
]


@every_library
@pytest.mark.jit_sample("float32")
def test_center_applies_the_projections_2_1_and_2_2(xp):
    x = normal(2, 10, 3)
    assert_near(xp(xc.center, x), (np.eye(10) - 1 / 10) @ x, xp.floor)
    assert_near(xp(center, x, CODES, n_groups=3), center_by_definition(x, CODES), xp.floor)


@every_library
def test_scatter_gives_2_4_to_2_7(xp):
    x = normal(2, 10, 3)
    found = xp(scatter, x, CODES, n_groups=3)
    assert_near(found, scatter_by_definition(x, CODES), xp.floor)
    assert all((matrix == matrix.mT).all() for matrix in found[:4])


def test_scatter_of_table_2_1():
    found = xc.scatter(TABLE_2_1, ["one"] * 5)
    assert_near(found.total, [[26.8, 5.6], [5.6, 7.2]], 1e-13)
    assert_near(found.means, [[0.2, 0.4]], 1e-15)
    assert not found.among.any()


@every_library
def test_lemma_3_6_gives_the_means_over_all_pairs(xp):
    x = np.round(normal(2, 10, 3) * 16)
    x[1, :, 2] = x[1, :, 0] - x[1, :, 1]
    found = xp(group_distances, x, CODES, n_groups=3)
    assert_near(found, distances_by_definition(x, CODES), xp.floor)
    assert np.isnan(found[0]).sum() == 2 and np.isnan(found[0][:, 1, 1]).all()


def test_lemma_3_6_in_traces_of_the_scatter():
    x, codes = normal(30, 3) @ normal(3, 3), np.arange(30) % 4
    total, _, _, by_group, means, counts = scatter_by_definition(x, codes)
    found = xc.group_distances(x, codes)

    def trace(matrix):
        return pytest.approx(np.trace(np.linalg.solve(total, matrix)), abs=1e-12)

    for i, j in np.ndindex(4, 4):
        gap = means[i] - means[j]
        between = by_group[i] / counts[i] + by_group[j] / counts[j] + np.outer(gap, gap)
        within = 2 * by_group[i] / (counts[i] - 1)
        assert found.mean_squared[i, j] == trace(within if i == j else between)  # (3.13), (3.14)
        gap = means[i] - x.mean(axis=0)
        assert found.to_origin[i] == trace(by_group[i] + counts[i] * np.outer(gap, gap))  # (3.15)


def test_3_16_the_mean_distance_depends_only_on_the_rank():
    x = normal(3, 11, 3) ** 3 * np.tri(3)[:, None, :]
    found = xc.group_distances(x, [0] * 11)
    assert_near(found.mean_squared[:, 0, 0], 2 * np.array([1, 2, 3]) / 10, 1e-13)


@uncompiled_and("jit-float32")
def test_many_groups_that_differ_between_data_sets(xp):
    x = normal(2, 90, 2)
    codes = np.random.default_rng(0).permuted([np.arange(90) % 40, np.r_[:40, [7] * 50]], axis=1)
    for function, definition in PAIRS[1:2] if xp.is_jax else PAIRS:
        found = xp(function, x, codes, n_groups=40)
        for at in range(2):
            own = tuple(field[at] for field in found)
            assert_near(own, definition(x[at], codes[at]), 4 * xp.floor)


@pytest.mark.parametrize("c", [3, 50])
def test_a_group_with_no_rows_spoils_no_other(c):
    x, codes = normal(10, 2), CODES % 2 + 1
    parts, apart = xc.scatter(x, codes, n_groups=c), xc.group_distances(x, codes, n_groups=c)
    assert_near(scatter(x, codes, n_groups=c)[:3], scatter_by_definition(x, codes)[:3], 1e-12)
    assert parts.counts.tolist() == [0, 9, 1] + [0] * (c - 3)
    assert np.isnan(parts.means[0]).all() and not parts.by_group[0].any()
    assert np.isnan(apart.mean_squared[0]).all() and apart.to_origin[0] == 0
    assert_near(apart.mean_squared[1:3, 1:3], distances_by_definition(x, codes)[0], 1e-12)


@uncompiled
def test_offsets_cost_no_digits_in_any_group(xp):
    x, codes = np.round(normal(3000, 2) * 16), np.arange(3000) // 1000
    far = x + (2.0**50 if xp.double else 2.0**22) * np.array([1, 0, -1])[codes, None]
    (y,) = xp(center, np.c_[far, 0.1 * (codes + 1)], codes, weights=np.full(3000, 0.7))
    assert_near(y[:, :2], center_by_definition(x, codes)[0], xp.floor)
    assert not y[:, 2].any()
    expected = scatter_by_definition(x, codes)
    assert_near(xp(scatter, far, codes)[1], expected[1], 1e6 * xp.floor / 10)
    assert_near(xp(scatter, x + far.max() // 2, codes)[2], expected[2], 100 * xp.floor)


def test_extreme_units_and_integers():
    x = normal(10, 3)
    assert_near(xc.center(x * 1e306 + 1e307) / 1e306, centred(x), 1e-12)
    units = [1e-200, 1, 1e200]
    assert_near(group_distances(x * units, CODES), distances_by_definition(x, CODES), 1e-12)
    steps = np.arange(10)[:, None] ** 2
    assert_near(center(2**62 + steps, CODES), center_by_definition(steps, CODES), 1e-12)
    small = (steps * 3).astype("u1")
    assert_near(scatter(small, CODES), scatter_by_definition(small * 1.0, CODES), 1e-10)


@uncompiled
@pytest.mark.parametrize(("function", "definition"), PAIRS)
def test_weights_and_missing_rows(xp, function, definition):
    x, counts = normal(10, 2), np.array([2, 0, 1, 3, 1, 1, 2, 1, 1, 4])
    spoilt = np.stack([x, x])
    spoilt[0, 1, 1] = np.nan

    def check(found, counts, absent):
        found = tuple(field[0] for field in found)
        if function is center:
            assert_near(found[0][1], [absent] * 2, 0)
            found = (np.repeat(found[0], counts, axis=0),)
        rows = np.repeat(np.arange(10), counts)
        assert_near(found, definition(x[rows], CODES[rows]), xp.floor)

    check(xp(function, spoilt, CODES, weights=counts), counts, 0)
    check(xp(function, spoilt, CODES, nan_policy="omit"), np.sign(counts), np.nan)
    expected = [[field * np.nan, field] for field in definition(x, CODES)]
    assert_near(xp(function, spoilt, CODES, nan_policy="propagate"), expected, xp.floor)
    with pytest.raises(ValueError, match="data set 0 at row 1, column 1"):
        xp(function, spoilt, CODES)


@pytest.mark.parametrize(
    ("function", "c"), [(center, 20_000), (scatter, 20_000), (group_distances, 50)]
)
def test_memory_is_linear_in_the_rows(function, c):
    x = normal(40_000, 2)
    _, peak = with_peak_bytes(lambda: function(x, np.arange(40_000) % c))
    assert peak < 30 * x.nbytes


def test_labels_and_bad_input():
    x = normal(10, 2)
    found = pickle.loads(pickle.dumps(xc.scatter(x, [["z", "a", "m"][code] for code in CODES])))
    assert found.classes == ("a", "m", "z") and found.counts.tolist() == [1, 5, 4]
    assert xc.scatter(x, np.stack([CODES, 2 - CODES]), n_groups=3).counts.shape == (2, 3)
    assert xc.group_distances(np.ones((0, 10, 2)), CODES).mean_squared.shape == (0, 3, 3)
    with pytest.raises(ValueError, match="one label for each of the 10 rows"):
        xc.center(x, CODES[1:])
    with pytest.raises(ValueError, match="missing label at row 9"):
        xc.scatter(x, ["a"] * 9 + [None])
    with pytest.raises(ValueError, match="`n_groups` is given without `groups`"):
        xc.center(x, n_groups=2)
    with pytest.raises(ValueError, match=r"Use `x\[:, None\]`"):
        xc.center(x[:, 0])
    with pytest.raises(MemoryError, match="sums of products"):
        xc.scatter(np.ones((2, 10**6)), [0, 1])
    with pytest.warns(xc.SaturatedWarning):
        saturated = xc.group_distances(normal(4, 5), [0, 0, 1, 1])
    assert_near(saturated.mean_squared, np.full((2, 2), 2), 1e-12)


@traced
def test_traced_codes_out_of_range_give_nan(xp):
    import jax

    x, codes = normal(10, 2), np.stack([CODES, CODES + 1])
    found = jax.jit(jax.vmap(lambda codes: xc.scatter(x, codes, n_groups=3)))(codes)
    assert found.classes == (0, 1, 2)
    among = scatter_by_definition(x, CODES)[2]
    assert_near(found.among, [among, among * np.nan], 1e-12)


@traced
def test_derivatives_in_the_data_and_the_weights(xp):
    def results(point):
        x, options = point[:, :2], {"weights": 1 + point[:, 2] ** 2}
        apart = xc.group_distances(x, CODES, weights=options["weights"] * (CODES != 1))
        return (
            scatter(x, CODES, **options),
            center(x, CODES, **options),
            apart.mean_squared[::2, ::2],
        )

    check_derivatives(results, normal(10, 3), order=2)


def test_a_number_and_its_text_are_not_one_label():
    with pytest.raises(TypeError, match="mixes labels"):
        xc.center(np.eye(4), [1, 1, "1", "1"])


@pytest.mark.parametrize("weights", [None, np.ones(600)])
def test_a_sentinel_in_the_first_row_of_integers_costs_the_others_no_digits(weights):
    x = np.random.default_rng(0).integers(0, 20, (600, 3))
    x[0] = np.iinfo(np.int64).min  # NaT, as an integer
    centred = xc.center(x, np.arange(600) > 0, weights=weights)
    np.testing.assert_allclose(centred[1:], x[1:] - x[1:].mean(axis=0), atol=1e-12)
    distances = xc.pairwise_mahalanobis(x[:9], covariance=np.eye(3))
    np.testing.assert_allclose(distances[1:, 1], np.linalg.norm(x[1:9] - x[1], axis=1))
