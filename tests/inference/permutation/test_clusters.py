"""Cluster tests, against enumeration with SciPy's t tests and image labelling."""

import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage, sparse, stats

import xcanon as xc
from tests.support.geometry import normal, uncompiled_and
from tests.support.inference_cases import close, run, same_records

GRID = {"n_resamples": 999, "family_axis": (0, 1), "adjacency": "grid"}


def enumerated(pvalues, observed, alpha=0.05):
    """The clusters of the observed p-values on a grid, and theirs among all the `pvalues`.

    A p-value may carry the sign of its effect.
    """

    def masses(p):
        rising, falling = (ndimage.label((own > 0) & (own <= alpha))[0] for own in (p, -p))
        keys = (rising - falling).ravel().tolist()
        order = list(dict.fromkeys([0, *keys]))
        labels = np.array([order.index(key) for key in keys])
        return labels.reshape(p.shape), np.bincount(labels, -np.log(np.abs(p)).ravel())[1:]

    largest = np.array([masses(p)[1].max(initial=0) for p in pvalues])
    labels, own = masses(observed)
    assert len(own)
    shares = np.mean(largest[:, None] >= own * (1 - 1e-9), axis=0)
    return labels - 1, np.r_[1, shares][labels]


def signed(test):
    return np.copysign(test.pvalue, test.statistic)


def relabelled(groups):
    return np.array(sorted(set(itertools.permutations(groups))))


def grid_data(n, p=1):
    x = normal(4, 5, n, p)
    x[1:3, 1:4] += 1.2
    x[3, 1:3] -= 1.5
    return x


@uncompiled_and("jax-float32")
@pytest.mark.parametrize("alpha", [0.05, 0.2])
def test_sign_flips_equal_enumeration(xp, alpha):
    x, signs = xp.stored(grid_data(8)), np.array(list(itertools.product([1, -1], repeat=8)))
    pvalues = signed(stats.ttest_1samp(x[..., 0] * signs[:, None, None, :], 0, axis=-1))
    found = run(xp, xc.hotelling, x, cluster_alpha=alpha, **GRID)
    clusters, expected = enumerated(pvalues, pvalues[0], alpha)
    np.testing.assert_array_equal(found.cluster, clusters)
    close(xp, found.cluster_pvalue, expected)


@pytest.mark.parametrize("equal", [True, False])
def test_two_samples_equal_enumeration(equal):
    groups = np.arange(8) // 4
    x = normal(4, 5, 8) + 2 * groups * np.c_[[0, -1, -1, 1, 1]]

    def pvalues(labels):
        samples = x[..., labels == 0], x[..., labels == 1]
        return signed(stats.ttest_ind(*samples, axis=-1, equal_var=equal))

    clusters, expected = enumerated(map(pvalues, relabelled(groups)), pvalues(groups))
    found = xc.hotelling(x[..., :4, None], x[..., 4:, None], equal_covariance=equal, **GRID)
    np.testing.assert_array_equal(found.cluster, clusters)
    np.testing.assert_allclose(found.cluster_pvalue, expected)


@pytest.mark.parametrize("test", ["pillai", "wilks", "hotelling_lawley", "roy"])
def test_column_sets_of_several_sizes_equal_enumeration(test):
    groups = np.array([0, 0, 1, 1, 2, 2, 2])
    x = normal(3, 7, 4) + 1.5 * groups[:, None]
    options = {"test": test, "column_sets": [[0, 1], [1], [2, 3], [3], [0, 2]]}
    every = relabelled(groups)
    pvalues = xc.manova(x, every[:, None], n_groups=3, **options).pvalue
    found = xc.manova(x, groups, **GRID | {"family_axis": 0}, cluster_alpha=0.15, **options)
    clusters, expected = enumerated(pvalues, found.pvalue, 0.15)
    np.testing.assert_array_equal(found.cluster, clusters)
    np.testing.assert_allclose(found.cluster_pvalue, expected)


@uncompiled_and()
@pytest.mark.parametrize("test", ["one sample", "covariate", "wald", "omitted"])
def test_effects_of_opposite_sign_stay_apart_in_any_units(xp, test):
    groups, effect = np.arange(30) % 2, np.repeat([0, 1, -1, 0], 3)
    x = normal(12, 30, 1) + 3 * effect[:, None, None] * groups[:, None]
    x *= np.tile([1, 1e30, 1e-25] if not xp.double else [1, 1e200, 1e-200], 4)[:, None, None]
    options = GRID | {"family_axis": 0, "rng": 0, "cluster_alpha": 0.002, "n_resamples": 99}
    if test == "omitted":
        x[4, 0] = x[7, 1] = np.nan
    calls = {
        "one sample": lambda x: xc.hotelling(x, **options),
        "covariate": lambda x: xc.linear_test(x, groups, covariates=np.arange(30), **options),
        "wald": lambda x: xc.manova(x, groups, equal_covariance=False, **options),
        "omitted": lambda x: xc.manova(x, groups, nan_policy="omit", **options),
    }
    np.testing.assert_array_equal(run(xp, calls[test], x).cluster, np.repeat([-1, 0, 1, -1], 3))


def test_a_constant_sample_has_the_sign_of_its_difference():
    x = normal(1, 4, 8, 1) / 4 + [[[[-2]], [[0]], [[0]], [[2]]]]
    x[0, 1], x[0, 2] = -1, 1
    assert xc.hotelling(x, **GRID).cluster.tolist() == [[0, 0, 1, 1]]


def test_a_sparse_matrix_in_c_order_is_the_grid():
    x = grid_data(8, 2)
    lines = [sparse.eye_array(size, k=1) for size in (5, 4)]
    upper = sparse.kronsum(*lines)
    for matrix in (upper, upper.T.tocoo(), sparse.csr_matrix(upper + upper.T + sparse.eye(20))):
        same_records(xc.hotelling(x, **GRID | {"adjacency": matrix}), xc.hotelling(x, **GRID))


def test_with_no_neighbours_a_cluster_test_is_min_p():
    options = GRID | {"adjacency": sparse.csr_array((20, 20)), "rng": 0}
    x = normal(4, 5, 20, 2) + np.arange(20)[:, None] * normal(4, 5, 1, 1, seed=1) / 10
    found = xc.linear_test(x, np.arange(20), covariates=normal(20, seed=2), **options)
    inside = found.pvalue <= 0.05
    assert inside.sum() > 3
    np.testing.assert_allclose(found.cluster_pvalue, np.where(inside, found.fwer_pvalue, 1))


def test_families_do_not_touch():
    x = np.stack([grid_data(7), grid_data(7)[::-1] + 0.2, normal(4, 5, 7, 1) * 0], axis=1)
    found = xc.hotelling(x, **GRID | {"family_axis": (0, 2)})
    for at in range(3):
        alone = xc.hotelling(x[:, at], **GRID)
        np.testing.assert_array_equal(found.cluster[:, at], alone.cluster)
        np.testing.assert_allclose(found.cluster_pvalue[:, at], alone.cluster_pvalue)
    assert (found.cluster[:, 2] == -1).all()
    assert np.isnan(found.cluster_pvalue[:, 2]).all()


def test_a_perfect_effect_and_an_empty_batch():
    groups = np.arange(8) // 4
    x = normal(1, 3, 8, 1)
    x[0, 1, :, 0] = groups
    assert xc.manova(x, groups, **GRID).cluster_pvalue[0, 1] == pytest.approx(2 / 70)
    assert xc.manova(x[:0], groups, **GRID).cluster.shape == (0, 3)


def test_omitted_rows():
    groups = np.arange(9) // 5
    x = normal(2, 3, 9, 1) + 2 * groups[:, None]
    expected = xc.manova(x[:, :, 1:], groups[1:], **GRID)
    x[:, :, 0] = np.nan
    same_records(xc.manova(x, groups, nan_policy="omit", **GRID), expected)
    x[0, 0, 1] = np.nan
    with pytest.raises(ValueError, match="lack different rows"):
        xc.manova(x, groups, nan_policy="omit", **GRID)
    found = xc.manova(x, groups, nan_policy="omit", **GRID | {"n_resamples": 49, "rng": 0})
    assert found.cluster_pvalue.min() < 0.2


def test_memory_does_not_grow_with_the_resamples():
    x = normal(20, 30, 20, 1)

    def peak(count):
        tracemalloc.start()
        try:
            xc.hotelling(x, **GRID | {"n_resamples": count}, rng=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(9)
    assert peak(10_000) < 1.15 * peak(2000)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_resamples": 0, "family_axis": None}, ValueError, "`adjacency` applies only"),
        ({"family_axis": None}, ValueError, "there is none"),
        ({"adjacency": "ring"}, ValueError, '"grid" or'),
        ({"adjacency": np.eye(20)}, TypeError, "csr_array"),
        ({"adjacency": sparse.eye(19)}, ValueError, r"shape \(20, 20\)"),
        ({"cluster_alpha": 1}, ValueError, "between 0 and 1"),
        ({"cluster_alpha": "5%"}, TypeError, "must be a number"),
        ({"adjacency": None, "cluster_alpha": 0.01}, ValueError, "only to a cluster test"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        xc.hotelling(grid_data(6), **GRID | options)


@pytest.mark.only("jit-float64")
def test_a_traced_call_is_refused(xp):
    with pytest.raises(TypeError, match="outside jit"):
        run(xp, xc.hotelling, grid_data(6), **GRID)
