"""Random sets of manifolds, and their distances by brute-force least squares."""

import numpy as np

import xcanon as xc
from tests.support.compare import assert_close

N, C, P, R, Q = 12, 3, 6, 2, 1
"""The sizes that most tests share, so that JAX compiles each program once."""


QUICK = ("numpy", "strict", "torch", "cupy")
"""The libraries on which a new shape costs no compiling."""


def problem(seed=0, batch=(), metric="covariance"):
    """Rows `x`, and the constructor's arguments."""
    normal = np.random.default_rng(seed).standard_normal
    case = {
        "x": 2 * normal((*batch, N, P)),
        "bases": normal((*batch, C, P, R)),
        "offsets": normal((*batch, C, P)),
        "nuisance": normal((*batch, P, Q)),
    }
    if metric:
        factor = normal((*batch, *([C] if metric == "class_covariances" else []), P, 3 * P))
        case[metric] = factor @ factor.mT / (3 * P)
    return case


def stored(xp, case):
    return {name: xp.stored(value) for name, value in case.items()}


def pick(case, index):
    return {name: value[index] for name, value in case.items()}


def build(case):
    return xc.ManifoldClassifier(**{name: case[name] for name in case if name != "x"})


def mapped(case, matrix, shift=0.0):
    """The same problem in the coordinates ``matrix @ x + shift``."""
    moved = {}
    for name, value in case.items():
        if name in ("x", "offsets"):
            moved[name] = value @ matrix.T + shift
        else:
            moved[name] = matrix @ value @ matrix.T if "covariance" in name else matrix @ value
    return moved


def measure(x, **arguments):
    classifier = xc.ManifoldClassifier(**arguments)
    return (
        classifier.dims,
        classifier.squared_distances(x),
        classifier.predict(x),
        classifier.nearest_points(x),
    )


def least_squares(x, bases, offsets=None, nuisance=None, covariance=None, class_covariances=None):
    """Squared distances ``(n, c)`` and nearest points ``(n, c, p)``, one manifold at a time."""
    p = x.shape[-1]
    squares, points = [], []
    for j, basis in enumerate(bases):
        metric = covariance if class_covariances is None else class_covariances[j]
        lower = np.eye(p) if metric is None else np.linalg.cholesky(metric)
        span = basis if nuisance is None else np.hstack([basis, nuisance])
        offset = 0.0 if offsets is None else offsets[j]
        design, target = np.linalg.solve(lower, span), np.linalg.solve(lower, (x - offset).T)
        fit = np.linalg.lstsq(design, target)[0]
        squares.append(np.sum((target - design @ fit) ** 2, axis=0))
        points.append(offset + (span @ fit).T)
    return np.stack(squares, axis=1), np.stack(points, axis=1)


def assert_measures(xp, found, case, dims=R + Q, loss=1):
    """Check the results of `measure` against least squares on the stored numbers."""
    squares, points = least_squares(**stored(xp, case))
    penalty = np.linalg.slogdet(case.get("class_covariances", np.eye(1)))[1]
    labels = np.argmin(squares + penalty, axis=1)
    np.testing.assert_array_equal(found[0], np.broadcast_to(dims, squares.shape[1:]), strict=False)
    assert_close(found[1], squares, rtol=loss * xp.floor, atol=loss * xp.floor)
    np.testing.assert_array_equal(found[2], labels)
    assert_close(
        found[3], points[np.arange(len(labels)), labels], rtol=loss * xp.floor, atol=loss * xp.floor
    )
