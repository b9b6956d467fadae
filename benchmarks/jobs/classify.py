"""The two classifiers."""

import numpy as np
from scipy import special

import xcanon as xc

from . import steps
from .data import GROUPS
from .job import Job, given
from .steps import squares

MANIFOLDS, DIMENSION, SPREAD = 5, 2, 9.0


@given
def hand_populations(xp, x, members):
    """The grand mean, the whitening matrix, the whitened means and the weights for the counts."""
    centre, counts = x.mean(-2, keepdims=True), members.sum(1)
    y = x - centre
    means = members @ y / counts[:, None]
    within = y.mT @ y - means.mT @ (means * counts[:, None])
    root = steps.inverse_root(xp, within / (x.shape[-2] - GROUPS))
    return centre, root, means @ root, counts / (counts + 1)


@given
def populations(x, groups):
    return xc.PopulationClassifier.from_samples(x, groups, ridge=0.0)


def to_populations(xp, hand_populations, new):
    centre, root, means, weights = hand_populations
    return steps.pairwise_squares(xp, (new - centre) @ root, means) * weights


def probabilities(xp, hand_populations, new):
    df, p = new.shape[-2] - GROUPS, new.shape[-1]
    distances = to_populations(xp, hand_populations, new)
    density = hand_populations[3] ** (p / 2) * (1 + distances / df) ** (-(df + 1) / 2)
    return density / density.sum(-1)[..., None]


@given
def bases(shape):
    return np.linalg.qr(np.random.default_rng(11).normal(size=(MANIFOLDS, shape.p, DIMENSION)))[0]


@given
def manifolds(bases, eye):
    return xc.ManifoldClassifier(bases, covariance=eye)


def explained(xp, bases, new):
    along = new.reshape(-1, new.shape[-1]) @ bases.mT.reshape(-1, new.shape[-1]).mT
    return squares(xp, along.reshape(*new.shape[:-1], MANIFOLDS, DIMENSION))


def to_manifolds(xp, bases, new):
    return squares(xp, new)[..., None] - explained(xp, bases, new)


def nearest_points(xp, bases, new):
    own = bases[explained(xp, bases, new).argmax(-1)]
    return xp.einsum("...pr,...r->...p", own, xp.einsum("...pr,...p->...r", own, new))


def log_scores(xp, bases, new):
    constant = new.shape[-1] * np.log(2 * np.pi) + DIMENSION * np.log(1 + SPREAD)
    left = squares(xp, new)[..., None] - SPREAD / (1 + SPREAD) * explained(xp, bases, new)
    return -float(np.log(MANIFOLDS) + constant / 2) - left / 2


def decide(xp, bases, new):
    return special.chdtrc(new.shape[-1] - DIMENSION, to_manifolds(xp, bases, new))


JOBS = [
    Job(
        "PopulationClassifier.from_samples + PopulationClassifier.predict",
        lambda x, groups, new: xc.PopulationClassifier.from_samples(x, groups).predict(new),
        lambda xp, x, members, new: to_populations(
            xp, hand_populations(xp, x, members), new
        ).argmin(-1),
    ),
    Job(
        "PopulationClassifier.squared_distances",
        lambda populations, new: populations.squared_distances(new),
        to_populations,
    ),
    Job(
        "PopulationClassifier.predict_proba",
        lambda populations, new: populations.predict_proba(new),
        probabilities,
    ),
    Job(
        "ManifoldClassifier.predict",
        lambda manifolds, new: manifolds.predict(new),
        lambda xp, bases, new: explained(xp, bases, new).argmax(-1),
    ),
    Job(
        "ManifoldClassifier.squared_distances",
        lambda manifolds, new: manifolds.squared_distances(new),
        to_manifolds,
    ),
    Job(
        "ManifoldClassifier.nearest_points",
        lambda manifolds, new: manifolds.nearest_points(new),
        nearest_points,
    ),
    Job(
        "ManifoldClassifier.log_scores",
        lambda manifolds, new: manifolds.log_scores(new, spread=SPREAD),
        log_scores,
    ),
    Job(
        "ManifoldClassifier.decide",
        lambda manifolds, new: manifolds.decide(new),
        decide,
        lambda decision: decision.pvalues,
        cost=8,
        libraries=("numpy",),
    ),
]
