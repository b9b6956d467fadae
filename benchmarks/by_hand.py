"""What users write today, for any array namespace: no checks, no rank and no orientation."""

import numpy as np

from .harness import same_values


def cholesky(xp, x):
    y = x - x.mean(-2, keepdims=True)
    return y @ xp.linalg.inv(xp.linalg.cholesky(y.mT @ y)).mT


def qr(xp, x):
    return xp.linalg.qr(x - x.mean(-2, keepdims=True))[0]


def one_manifold_at_a_time(xp, x, axes):
    """`axes` are orthonormal, and prepared beforehand like the classifier's."""
    squares = []
    for q in axes:
        residual = x - (x @ q) @ q.T
        squares.append(xp.einsum("ij,ij->i", residual, residual))
    return xp.argmin(xp.stack(squares, 1), 1)


def manifold_problem(rng, c, p, r):
    """Orthonormal axes of `c` random subspaces."""
    return np.linalg.qr(rng.standard_normal((c, p, r)))[0]


def same_span(ours, theirs, tolerance):
    """Bases differ by a rotation and a scale, so compare the leading rows' inner products."""

    def inner(basis):
        rows = np.asarray(basis[:50, ...], np.float64)[..., :50, :]
        products = rows @ rows.mT
        return products / np.linalg.norm(products)

    same_values(inner(ours), inner(theirs), tolerance)


def same_labels(ours, theirs, share):
    differing = np.mean(np.asarray(ours)[: len(theirs)] != np.asarray(theirs))
    assert differing <= share, f"{differing:.2%} of the labels differ"
