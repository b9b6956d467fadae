"""A cluster test over a grid, beside MNE."""

import numpy as np
from scipy import ndimage, stats

import xcanon as xc

from .harness import Race, Workload


def sign_flips(subjects=20):
    from mne.stats import permutation_cluster_1samp_test

    noise = np.random.default_rng(0).standard_normal((subjects, 64, 100))
    maps = ndimage.gaussian_filter(noise, (0, 1.5, 1.5))
    maps[:, 20:32, 40:60] += 0.15
    x = np.ascontiguousarray(np.moveaxis(maps, 0, -1)[..., None])
    threshold = stats.t.isf(0.025, subjects - 1)

    def ours():
        return xc.hotelling(x, n_resamples=999, family_axis=(0, 1), adjacency="grid", rng=0)

    def by_mne():  # which counts the observed signs among its permutations
        return permutation_cluster_1samp_test(maps, threshold, 1000, rng=0, verbose=False)

    def agree(ours, theirs):
        """MNE's mass is the sum of t, so only the clusters and the verdicts can be the same."""
        pvalues = np.full(maps.shape[1:], np.nan)
        for cluster, pvalue in zip(theirs[1], theirs[2], strict=True):
            pvalues[cluster] = pvalue
        assert np.array_equal(ours.cluster >= 0, np.isfinite(pvalues))
        assert np.array_equal(ours.cluster_pvalue <= 0.01, pvalues <= 0.01)
        assert np.count_nonzero(pvalues <= 0.01) > 100

    return Race(ours, {"MNE": by_mne}, agree)


WORKLOADS = [
    Workload("Clusters on a 64 x 100 grid, 20 subjects, 999 sign flips", sign_flips, headline=True)
]
