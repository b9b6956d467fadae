"""A fit as a normal law. The code by hand starts from means, covariances and their roots."""

import math

import xcanon as xc

from . import steps
from .job import Job, given
from .steps import centred, squares
from .whitening import mapped


@given
def other_fitted(new):
    return xc.fit(new)


@given
def hand_laws(xp, x, new):
    """The mean, the covariance, its lower root and the whitening matrix, of each of two tables."""

    def law(rows):
        y = centred(rows)
        covariance = y.mT @ y / (rows.shape[-2] - 1)
        root = xp.linalg.cholesky(covariance)
        return rows.mean(-2, keepdims=True), covariance, root, xp.linalg.inv(root).mT

    return *law(x), *law(new)


def log_det(xp, root):
    return 2 * xp.log(xp.linalg.diagonal(root)).sum(-1)


def log_prob(xp, hand_fit, new):
    constant = new.shape[-1] * math.log(2 * math.pi) - log_det(xp, hand_fit[1])
    return (squares(xp, mapped(hand_fit, new)) + constant[..., None]) / -2


def kl(xp, hand_laws):
    mean, _, root, _, other_mean, _, other_root, whitening = hand_laws
    terms = squares(xp, root.mT @ whitening).sum(-1) - root.shape[-1]
    terms = terms + squares(xp, (mean - other_mean) @ whitening)[..., 0]
    return (terms - log_det(xp, root) + log_det(xp, other_root)) / 2


def bhattacharyya(xp, hand_laws):
    mean, covariance, root, _, other_mean, other, other_root, _ = hand_laws
    whitening = steps.inverse_root(xp, (covariance + other) / 2)
    logs = 2 * log_det(xp, whitening) + log_det(xp, root) + log_det(xp, other_root)
    return squares(xp, (mean - other_mean) @ whitening)[..., 0] / 8 - logs / 4


def riemann(xp, hand_laws):
    covariance, whitening = hand_laws[1], hand_laws[-1]
    return xp.sqrt(squares(xp, xp.log(xp.linalg.eigvalsh(whitening.mT @ covariance @ whitening))))


def frechet(xp, hand_laws):
    mean, covariance, root, _, other_mean, other, _, _ = hand_laws
    roots = xp.sqrt(xp.linalg.eigvalsh(root.mT @ other @ root))
    traces = (xp.linalg.diagonal(covariance + other) - 2 * roots).sum(-1)
    return squares(xp, mean - other_mean)[..., 0] + traces


def divergence(hand):
    def ours(fitted, other_fitted):
        return xc.divergence(fitted, other_fitted, kind=hand.__name__)

    return Job(f"divergence, {hand.__name__}", ours, hand)


JOBS = [
    Job(
        "Whitener.squared_mahalanobis",
        lambda fitted, new: fitted.squared_mahalanobis(new),
        lambda xp, hand_fit, new: squares(xp, mapped(hand_fit, new)),
    ),
    Job("Whitener.log_prob", lambda fitted, new: fitted.log_prob(new), log_prob),
    *map(divergence, (kl, bhattacharyya, riemann, frechet)),
]
