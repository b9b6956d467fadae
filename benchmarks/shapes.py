"""Recognising landmark shapes under unknown affine maps."""

from functools import partial

import numpy as np
from scipy.linalg import subspace_angles

import xcanon as xc

from .harness import Race, Workload, same_values

SAMPLED = 2
"""Queries that a peer which loops is timed on. Each costs the same."""


def shapes(q, t, n, p):
    """Noisy affine images of some of the templates, and the templates."""
    rng = np.random.default_rng(0)
    templates = rng.standard_normal((t, n, p))
    seen = templates[rng.integers(t, size=q)] + 0.02 * rng.standard_normal((q, n, p))
    return seen @ rng.standard_normal((q, p, p)) + rng.standard_normal((q, 1, p)), templates


def centred(x):
    return x - x.mean(axis=-2, keepdims=True)


def best(scores):
    scores = np.asarray(scores)
    return scores.argmin(axis=1), scores.min(axis=1)


def agree(ours, theirs):
    indices, scores = theirs
    assert (ours.indices[: len(indices), 0] == indices).all(), "the matches differ"
    same_values(ours.scores[: len(scores), 0], scores, 1e-8)


def by_angles(queries, templates):
    """Half the squared distance between two projections is the sum of their squared sines."""
    templates = centred(templates)
    return best(
        [
            [np.sum(np.sin(subspace_angles(query, template)) ** 2) for template in templates]
            for query in centred(queries)
        ]
    )


def by_batched_qr(queries, templates, visible):
    """For each query, NumPy's QR of all templates on the landmarks that it shows."""
    scores = []
    for query, shown in zip(queries, visible, strict=True):
        y, basis = centred(query[shown]), np.linalg.qr(centred(templates[:, shown]))[0]
        scores.append(1 - np.sum((basis.mT @ y) ** 2, axis=(1, 2)) / np.sum(y**2))
    return best(scores)


def against_a_loop(q, t, n, p):
    queries, templates = shapes(q, t, n, p)
    name = "a loop over scipy.linalg.subspace_angles"
    return Race(
        lambda: xc.match(queries, templates, metric="projection"),
        {name: lambda: by_angles(queries[:SAMPLED], templates)},
        agree,
        share={name: SAMPLED / q},
    )


def with_hidden_landmarks(q, t, n, p, hidden):
    queries, templates = shapes(q, t, n, p)
    visible = np.random.default_rng(1).permuted(np.tile(np.arange(n) >= hidden, (q, 1)), axis=1)
    name, some = "NumPy QR for each query", 10 * SAMPLED
    return Race(
        lambda: xc.match(queries, templates, weights=visible),
        {name: lambda: by_batched_qr(queries[:some], templates, visible[:some])},
        agree,
        share={name: some / q},
    )


WORKLOADS = [
    Workload(
        "match 500 to 5,000 of 12 x 2", partial(against_a_loop, 500, 5000, 12, 2), headline=True
    ),
    Workload(
        "match 500 to 5,000 of 12 x 2, 4 hidden",
        partial(with_hidden_landmarks, 500, 5000, 12, 2, 4),
    ),
]
