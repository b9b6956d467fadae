"""Fitted models, and every way to score rows against them."""

import numpy as np

import xcanon as xc
from tests.support.geometry import normal

P = 4


def models(send):
    """`send` takes an array to the library and dtype under test."""
    x, groups = normal(30, P), np.array([3, 5, 8])[np.arange(30) % 3]
    singular = np.c_[x[:, :3], 2 * x[:, 0]]
    bases, offsets = send(normal(3, P, 1, seed=2)), send(normal(3, P, seed=3))
    return {
        "whitener": xc.fit(send(x)),
        "singular": xc.fit(send(singular)),
        "populations": xc.PopulationClassifier.from_samples(send(x), groups),
        "manifolds": xc.ManifoldClassifier(bases, offsets=offsets, covariance=send(np.cov(x.T))),
    }


def smooth_scores(models, rows):
    """The results that have derivatives."""
    whitener, singular, populations, manifolds = (
        models[name] for name in ("whitener", "singular", "populations", "manifolds")
    )
    return {
        "whiten": whitener.whiten(rows),
        "symmetric": whitener.whiten(rows, symmetric=True),
        "unwhiten": whitener.unwhiten(rows),
        "canonical_form": whitener.canonical_form(rows),
        "from_canonical": whitener.from_canonical(rows),
        "centered_leverage": whitener.centered_leverage(rows),
        "log_prob": whitener.log_prob(rows),
        "squared_mahalanobis": singular.squared_mahalanobis(rows),
        "outliers": xc.outliers(whitener, rows[None]).log_pvalue[0],
        "to populations": populations.squared_distances(rows, count=2),
        "predict_proba": populations.predict_proba(rows, priors=[0.2, 0.3, 0.5]),
        "to manifolds": manifolds.squared_distances(rows),
        "nearest_points": manifolds.nearest_points(rows),
        "log_scores": manifolds.log_scores(rows, spread=2.0),
        "p-values": manifolds.decide(rows).pvalues,
    }


def scores(models, rows):
    return smooth_scores(models, rows) | {
        "off_span": models["singular"].off_span(rows),
        "population": models["populations"].predict(rows),
        "manifold": models["manifolds"].predict(rows),
        "decision": models["manifolds"].decide(rows).label,
    }
