"""The jobs that have a budget on a GPU. The tests hold them to it, and a benchmark lists them."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import xcanon as xc


class Budget(NamedTuple):
    launches: int
    syncs: int
    memory: float  # the peak, results included, over the size of the tables that the job reads


GEOMETRY, OTHER = Budget(16, 2, 1.6), Budget(80, 3, 2.5)
SHAPES = [(128, 40, 4), (16, 100, 16), (3, 320, 64)]


class Job(NamedTuple):
    budget: Budget
    call: Callable  # of the result of `arguments`
    tables: float = 1


def arguments(send, b, n, p):
    """Well-conditioned float32 batches, on the library that `send` moves them to."""
    rng, groups = np.random.default_rng(0), np.arange(n) % 3
    x, y = rng.standard_normal((2, b, n, p), np.float32)
    x += (np.arange(p) % 3 == groups[:, None]) * np.float32(0.5)
    holes = np.where(np.arange(n)[:, None] == 5, np.float32(np.nan), x)
    arrays = {"x": x, "y": y, "holes": holes, "weights": rng.random((b, n), np.float32) + 0.5}
    arrays |= {"design": y[..., :2].copy()}
    given = SimpleNamespace(groups=groups, **{name: send(array) for name, array in arrays.items()})
    given.whitener = xc.fit(given.x)
    return given


def _with_options(function, a, names):
    options = {"weights": a.weights, "nan_policy": "omit", "ridge": 0.1, "reg_covar": 0.01}
    return function(a.holes if "nan_policy" in names else a.x, **{k: options[k] for k in names})


def _geometry():
    plain = {"": (), ", weights": ("weights",), ", omit": ("nan_policy",)}
    plain[", weights, omit"] = ("weights", "nan_policy")
    ridged = {", ridge": ("ridge",), ", reg_covar": ("reg_covar",)}
    ridged[", weights, omit, ridge, reg_covar"] = ("weights", "nan_policy", "ridge", "reg_covar")
    for function in xc.canonical_form, xc.centered_leverage, xc.whiten, xc.fit:
        cases = plain | ridged if function in (xc.whiten, xc.fit) else plain
        for label, names in cases.items():
            call = partial(_with_options, function, names=names)
            yield function.__name__ + label, Job(GEOMETRY, call)


def _streamed(a):
    b, _, p = a.x.shape
    return xc.Moments.empty(p, batch=(b,), like=a.x).update(a.x).update(a.y).fit()


def _classified(a):
    return xc.PopulationClassifier.from_samples(a.x, a.groups).predict(a.y)


def _correlations(a):
    half = a.x.shape[2] // 2
    return xc.canonical_correlations(a.x[..., :half], a.x[..., half:])


def _each_with_each(a):
    return xc.canonical_correlations(a.x[:, None, :, :2], a.y[:3, :, :2])


def _in_windows(function, a):
    return function(a.x[..., :4], window=a.x.shape[1] // 2)


def _decoded(a, **options):
    return xc.cross_validate(a.x[..., :4], a.groups, **options)


JOBS = dict(_geometry()) | {
    "rank": Job(GEOMETRY, lambda a: xc.rank(a.x)),
    "whiten, auto": Job(OTHER, lambda a: xc.whiten(a.x, ridge="auto")),
    "whiten, symmetric": Job(OTHER, lambda a: xc.whiten(a.x, symmetric=True)),
    "Whitener.whiten": Job(OTHER, lambda a: a.whitener.whiten(a.y)),
    "Whitener.centered_leverage": Job(OTHER, lambda a: a.whitener.centered_leverage(a.y)),
    "outliers, new rows": Job(OTHER, lambda a: xc.outliers(a.whitener, a.y)),
    "canonical_correlations": Job(OTHER, _correlations),
    "discriminant": Job(OTHER, lambda a: xc.discriminant(a.x, a.groups)),
    "from_samples, predict": Job(OTHER, _classified, 2),
    "manova, Wilks": Job(OTHER, lambda a: xc.manova(a.x, a.groups, test="wilks")),
    "hotelling, one sample": Job(OTHER, lambda a: xc.hotelling(a.y)),
    "hotelling, two samples": Job(OTHER, lambda a: xc.hotelling(a.x, a.y), 2),
    "linear_test": Job(OTHER, lambda a: xc.linear_test(a.x, a.design)),
    "scatter": Job(OTHER, lambda a: xc.scatter(a.x, a.groups)),
    "box_m": Job(OTHER, lambda a: xc.box_m(a.x, a.groups)),
    "manova, unequal": Job(OTHER, lambda a: xc.manova(a.x, a.groups, equal_covariance=False)),
    "hotelling, unequal": Job(OTHER, lambda a: xc.hotelling(a.x, a.y, equal_covariance=False), 2),
    "affine_map": Job(OTHER, lambda a: xc.affine_map(a.x, a.y), 2),
    "invariant_coordinates": Job(OTHER, lambda a: xc.invariant_coordinates(a.x)),
    "Moments: two updates, fit": Job(OTHER, _streamed, 2),
    "linear_test, one table": Job(OTHER, lambda a: xc.linear_test(a.x[0], a.design)),
    "canonical_correlations, each with each": Job(Budget(110, 3, 2.5), _each_with_each),
    # These hold a matrix for each row, or the rows for each fold, until they fill a block.
    "fit, windows": Job(Budget(115, 2, 25), partial(_in_windows, xc.fit)),
    "outliers, windows": Job(Budget(155, 2, 15), partial(_in_windows, xc.outliers)),
    "cross_validate": Job(Budget(225, 2, 33), _decoded),
    "cross_validate, loo": Job(Budget(175, 2, 10), partial(_decoded, folds="loo")),
}
