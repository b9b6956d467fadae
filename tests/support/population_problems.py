"""Random population problems, and their answers from the definitions in plain float64."""

import itertools

import numpy as np
from scipy import linalg, special, stats

ADDITIVE = np.array(  # 2 x 3 cells, with one redundant column
    [[row == 0, row == 1, *(np.arange(3) == column)] for row in range(2) for column in range(3)],
    float,
)


def definite(rng, *shape):
    """Random covariance matrices of `shape`, whose last entry is p."""
    root = rng.normal(size=(*shape, 2 * shape[-1]))
    return root @ root.mT / (2 * shape[-1]) + 0.2 * np.eye(shape[-1])


def stacked_misfit(rows, labels, row_covariance, means, mean_covariances, design):
    """Ellison's squared distance of all the observations from one manifold, and the fitted means.

    A mean whose covariance is None was not observed.
    """
    p = means.shape[1]
    design = np.eye(len(means)) if design is None else design
    observed = [j for j, matrix in enumerate(mean_covariances) if matrix is not None]
    covariances = [row_covariance] * len(rows) + [mean_covariances[j] for j in observed]
    root = np.linalg.cholesky(linalg.block_diag(*covariances))
    basis = np.linalg.solve(root, np.kron(design[[*labels, *observed]], np.eye(p)))
    vector = np.linalg.solve(root, np.concatenate([*rows, *means[observed]]))
    coefficients = np.linalg.lstsq(basis, vector, rcond=1e-10)[0]
    return np.sum((vector - basis @ coefficients) ** 2), design @ coefficients.reshape(-1, p)


def general_rule(x, *problem):
    """Each row's distances less their common part, that part, and the fitted means."""
    common, fitted = stacked_misfit([], [], *problem)
    whole = [[stacked_misfit([row], [j], *problem)[0] for j in range(len(fitted))] for row in x]
    return np.array(whole) - common, common, fitted


def enumerated(x, *problem):
    """The best labels of all the rows at once, and their objective."""
    labellings = list(itertools.product(range(len(problem[1])), repeat=len(x)))
    misfits = [stacked_misfit(x, labels, *problem)[0] for labels in labellings]
    return labellings[np.argmin(misfits)], min(misfits) - stacked_misfit([], [], *problem)[0]


def from_counts(covariance, counts):
    return [covariance / count if count else None for count in counts]


def pooled(x, groups, ridge=0.0):
    """The means, counts and pooled covariance of rows with codes from 0."""
    x = x - x[0]
    counts = np.bincount(groups)
    means = np.array([x[groups == j].mean(axis=0) for j in range(len(counts))])
    residuals = x - means[groups]
    covariance = residuals.T @ residuals / (len(x) - len(counts))
    return means, counts, covariance * (1 + ridge * np.eye(x.shape[1]))


def sampled_distances(x, groups, new, ridge=0.0):
    means, counts, covariance = pooled(x, groups, ridge)
    gaps = (new - x[0])[:, None] - means
    return np.sum(gaps @ np.linalg.inv(covariance) * gaps, axis=-1) / (1 + 1 / counts)


def student_posterior(x, groups, new):
    """Geisser's predictive law, from SciPy's multivariate t."""
    means, counts, covariance = pooled(x, groups)
    freedom = len(x) - len(counts)
    df = freedom - x.shape[1] + 1
    logs = [
        stats.multivariate_t(mean, covariance * (1 + 1 / count) * freedom / df, df).logpdf(
            new - x[0]
        )
        for mean, count in zip(means, counts, strict=True)
    ]
    return special.softmax(logs, axis=0).T
