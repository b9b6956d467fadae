"""Divergences between fits, beside pyRiemann and the usual code for FID."""

from functools import partial

import numpy as np
import scipy.linalg

import xcanon as xc

from .harness import Race, Workload, same_values


def of_moments(means, covariances, kind):
    return xc.divergence(*map(xc.Whitener.from_moments, means, covariances), kind=kind)


def covariances_of(rows):
    centred = rows - rows.mean(-2, keepdims=True)
    return centred.mT @ centred / (rows.shape[-2] - 1)


def pairs(kind, metric):
    """Both sides start from the covariance matrices."""
    from pyriemann.geometry import distance

    covariances = covariances_of(np.random.default_rng(0).standard_normal((2, 10_000, 40, 8)))
    ours = partial(of_moments, np.zeros((2, 8)), covariances, kind)
    peer = partial(getattr(distance, f"distance_{metric}"), *covariances)
    return Race(ours, {"pyRiemann": peer}, partial(same_values, tolerance=1e-9))


def fid(p=2048):
    """Both sides start from the means and covariances of features that follow a ReLU."""
    rng = np.random.default_rng(0)
    rows = np.maximum(rng.standard_normal((2, 3 * p, p)) + rng.standard_normal((2, 3 * p, 1)), 0)
    means, (a, b) = rows.mean(1), covariances_of(rows)

    def by_sqrtm():
        gap = means[0] - means[1]
        return gap @ gap + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)

    ours = partial(of_moments, means, (a, b), "frechet")
    return Race(ours, {"scipy.linalg.sqrtm": by_sqrtm}, partial(same_values, tolerance=1e-8))


WORKLOADS = [
    Workload("Riemannian distance, 10,000 pairs of 8 x 8", partial(pairs, "riemann", "riemann")),
    Workload("KL divergence, 10,000 pairs of 8 x 8", partial(pairs, "kl", "kullback")),
    Workload("FID at 2,048 features", fid),
]
