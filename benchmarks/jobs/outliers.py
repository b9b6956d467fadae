"""Outliers. A robust fit has no few lines by hand, so it stands beside the plain one."""

import numpy as np
from scipy import special

import xcanon as xc

from . import steps
from .job import Job, given
from .steps import centred, squares
from .whitening import as_by_hand

COMPONENTS = 2


def beta_tail(xp, share, a, b):
    if xp.__name__ == "jax.numpy":
        from jax.scipy.special import betainc

        return betainc(b, a, 1 - share)
    if "cupy" in xp.__name__:
        from cupyx.scipy.special import betainc

        return betainc(b, a, 1 - share)
    return xp.asarray(special.betainc(b, a, np.asarray(1 - share)))  # PyTorch has none


def with_drops(xp, mean, root):
    """The fit, and the matrix that takes whitened rows to the roots of their drops."""
    return mean, root, root.mT / xp.sqrt(squares(xp, root))[..., None, :]


@given
def hand_reference(xp, hand_fit):
    return with_drops(xp, *hand_fit)


def scored(xp, hand_reference, new):
    mean, root, to_drops = hand_reference
    z = (new - mean) @ root
    return squares(xp, z), (z @ to_drops) ** 2


def against(xp, x, new):
    return scored(xp, with_drops(xp, *steps.fit(xp, x)), new)


def plain(xp, x):
    y = centred(x)
    precision = xp.linalg.inv(y.mT @ y / (x.shape[-2] - 1))
    pulls = y @ precision
    drops = pulls * pulls / xp.linalg.diagonal(precision)[..., None, :]
    return xp.einsum("...i,...i->...", pulls, y), drops


def plain_test(xp, x):
    (distance, drops), (n, p) = plain(xp, x), x.shape[-2:]
    return distance, drops, beta_tail(xp, distance * n / (n - 1) ** 2, p / 2, (n - 1 - p) / 2)


def components(xp, x):
    y = centred(x)
    z = y / xp.sqrt(squares(xp, y.mT) / (x.shape[-2] - 1))[..., None, :]
    values, axes = steps.descending(xp, z.mT @ z / (x.shape[-2] - 1), COMPONENTS)
    scores = (z @ axes) ** 2
    return (scores / values[..., None, :]).sum(-1), squares(xp, z) - scores.sum(-1)


def statistics(found):
    return found.squared_mahalanobis, found.drop


def as_tested(found):
    return *statistics(found), found.pvalue


# A robust fit of normal data may leave out a few rows.
ROBUST = {"blur": lambda array: np.median(abs(array)), "tolerance": 0.3, "same_work": False}

JOBS = [
    Job("outliers, plain", lambda x: xc.outliers(x, robust=False), plain, statistics),
    Job("outliers, new", lambda x, new: xc.outliers(x, new), against, statistics),
    Job(
        "outliers, whitener",
        lambda fitted, new: xc.outliers(fitted, new),
        scored,
        statistics,
    ),
    Job(
        "outliers, n_components",
        lambda x: xc.outliers(x, robust=False, n_components=COMPONENTS),
        components,
        lambda found: (found.squared_mahalanobis, found.squared_residual),
        cost=6,
        **ROBUST,
    ),
    Job("outliers, robust", lambda x: xc.outliers(x), plain_test, as_tested, cost=2, **ROBUST),
    Job(
        "robust_fit",
        lambda x: xc.robust_fit(x),
        steps.fit,
        lambda found: as_by_hand(found.whitener),
        cost=2,
        **ROBUST,
    ),
]
