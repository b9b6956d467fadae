"""What the tests of inference share: R's values, textbook formulas, and a way to call."""

import dataclasses
import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import datasets

from tests.support.compare import assert_close
from tests.support.geometry import uncompiled_and
from tests.support.libraries import UNCOMPILED

R = json.loads(Path(__file__).with_name("inference_from_r.json").read_text())
TESTS = ("pillai", "wilks", "hotelling_lawley", "roy")

uncompiled_double = pytest.mark.only(*(f"{name}-float64" for name in UNCOMPILED))
# JAX compiles for seconds, so its two modes take one precision each.
every_library = uncompiled_and("jax-float32", "jit-float64")


@cache
def load(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return (np.c_[x, y], None) if name == "linnerud" else (x, y)


def run(xp, function, *arguments, **options):
    """Call on a library, and return the arrays of the record as NumPy attributes."""
    names = []

    def arrays(*arguments, **options):
        record = function(*arguments, **options)
        names[:] = [
            f.name for f in dataclasses.fields(record) if f.name[0] != "_" and not f.metadata
        ]
        return tuple(getattr(record, name) for name in names)

    values = xp(arrays, *arguments, **options)
    return SimpleNamespace(**dict(zip(names, values, strict=True)))


def close(xp, actual, expected, double=1e-10, single=1e-4, atol=0.0):
    """Agreement entry by entry. A single expected number stands for every entry."""
    expected = expected if np.ndim(expected) else np.full(np.shape(actual), expected)
    assert_close(actual, expected, rtol=double if xp.double else single, atol=atol)


def same_records(one, other, rtol=1e-9):
    for name, value in vars(one).items():
        if isinstance(value, np.ndarray) and name[0] != "_":
            np.testing.assert_allclose(value, getattr(other, name), rtol, 1e-11, err_msg=name)


def one_hot(groups):
    return (np.asarray(groups)[:, None] == np.unique(groups)).astype(float)


def residuals(x, *columns):
    design = np.column_stack([np.ones(len(x)), *columns])
    return x - design @ np.linalg.lstsq(design, x, rcond=None)[0]


def textbook(x, predictors, covariates=(), test="pillai"):
    """A criterion from the sums of squares and products of two regressions."""
    full, reduced = residuals(x, *covariates, predictors), residuals(x, *covariates)
    error = full.T @ full
    roots = np.linalg.eigvals(np.linalg.solve(error, reduced.T @ reduced - error)).real
    return {
        "pillai": np.sum(roots / (1 + roots)),
        "wilks": np.prod(1 / (1 + roots)),
        "hotelling_lawley": roots.sum(),
        "roy": roots.max(),
    }[test]


def assert_level(pvalues, level):
    """The share of rejections is within 3.5 standard errors of the level."""
    error = np.sqrt(level * (1 - level) / np.size(pvalues))
    assert abs(np.mean(np.asarray(pvalues) <= level + 1e-9) - level) < 3.5 * error
