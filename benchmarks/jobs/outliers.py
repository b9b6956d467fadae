"""Outliers. A robust fit has no few lines by hand, so it stands beside the plain one."""

import numpy as np

import xcanon as xc

from . import steps
from .job import Job, given
from .steps import centred, squares
from .whitening import as_by_hand

COMPONENTS = 2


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


def components(xp, x):
    y = centred(x)
    z = y / xp.sqrt(squares(xp, y.mT) / (x.shape[-2] - 1))[..., None, :]
    values, axes = steps.descending(xp, z.mT @ z / (x.shape[-2] - 1), COMPONENTS)
    scores = (z @ axes) ** 2
    return (scores / values[..., None, :]).sum(-1), squares(xp, z) - scores.sum(-1)


def distances_and_drops(found):
    return found.squared_mahalanobis, found.drop


# A robust fit of normal data may leave out a few rows.
ROBUST = {"blur": lambda array: np.median(abs(array)), "tolerance": 0.3, "same_work": False}

JOBS = [
    Job("outliers, plain", lambda x: xc.outliers(x, robust=False), plain, distances_and_drops),
    Job("outliers, new", lambda x, new: xc.outliers(x, new), against, distances_and_drops),
    Job(
        "outliers, whitener",
        lambda fitted, new: xc.outliers(fitted, new),
        scored,
        distances_and_drops,
    ),
    Job(
        "outliers, n_components",
        lambda x: xc.outliers(x, robust=False, n_components=COMPONENTS),
        components,
        lambda found: (found.squared_mahalanobis, found.squared_residual),
        cost=6,
        **ROBUST,
    ),
    Job("outliers, robust", lambda x: xc.outliers(x), plain, distances_and_drops, cost=8, **ROBUST),
    Job(
        "robust_fit",
        lambda x: xc.robust_fit(x),
        steps.fit,
        lambda found: as_by_hand(found.whitener),
        cost=8,
        **ROBUST,
    ),
]
