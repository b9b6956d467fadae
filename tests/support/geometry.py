"""What the tests of the geometry share."""

from typing import NamedTuple

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.libraries import UNCOMPILED

uncompiled = pytest.mark.only(*UNCOMPILED)


def uncompiled_and(*names):
    return pytest.mark.only(*UNCOMPILED, *names)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def close(actual, expected, error):
    """Agreement within `error` times the largest finite entry, with NaN and inf in like places."""
    assert_close(actual, expected, of_largest=error)


class Results(NamedTuple):
    form: object
    projection: object
    squared_distances: object
    leverage: object
    rank: object
    whitened: object

    def of(self, index):
        """Those of some data sets of a batch."""
        return Results(*(result[index] for result in self))


FUNCTIONS = Results(
    xc.canonical_form, xc.projection, xc.squared_distances, xc.centered_leverage, xc.rank, xc.whiten
)


def _everything(x, **options):
    return [function(x, **options) for function in FUNCTIONS]


def results(xp, x, **options):
    """Every function of a data set's own rows, in one program where the library compiles."""
    return Results(*xp(_everything, x, **options))


def agree(found, expected, error):
    """Compare `Results` with others, or with an `Exact`."""
    for name in Results._fields:
        close(getattr(found, name), getattr(expected, name), 0 if name == "rank" else error)


def affine_image(x, rng):
    """`x` in other coordinates of condition number 4 at most, with other units and origin."""
    *batch, _, p = x.shape
    left, right = np.linalg.qr(rng.standard_normal((2, *batch, p, p))).Q
    moved = x @ (left * rng.uniform(0.5, 2, p)) @ right + rng.standard_normal((*batch, 1, p))
    return moved * 10.0 ** rng.integers(-6, 7, (*batch, 1, p))


def mixed_batch(n=12, seed=0):
    """Six ``(n, 3)`` data sets that take different routes. Every entry is exact in float32."""
    x = np.round(normal(6, n, 3, seed=seed) * 256) / 256
    x[1, :, 2] = x[1, :, 0] + x[1, :, 2] / 16  # nearly dependent
    x[2, :, 1] = 2 * x[2, :, 0]  # dependent
    x[3, :, 0] = 5  # constant
    x[4, -1] = x[4, -2]  # tied
    x[5] *= 2.0 ** np.array([-70, 0, 70])  # squares leave the range of float32
    return x
