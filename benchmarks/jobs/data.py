"""The inputs that many jobs share. Variables are correlated, with units and means of their own."""

import numpy as np

from .job import given

GROUPS = 3


def table(shape, seed):
    (batch, n, p), rng = shape, np.random.default_rng(0)
    mixing = (np.eye(p) + 0.4 * rng.normal(size=(p, p)) / p**0.5) * rng.uniform(0.3, 3, p)
    rows = np.random.default_rng(seed).standard_normal((*batch, n, p))
    return rows @ mixing + 3 * rng.normal(size=p)


@given
def x(shape):
    return table(shape, 1)


@given
def new(shape):
    return table(shape, 2)


@given
def y(shape):
    """Other variables on the same rows, about half as many."""
    return table(shape._replace(p=shape.p // 2 + 1), 3)


@given
def weights(shape):
    return np.random.default_rng(4).uniform(0.5, 2, (*shape.batch, shape.n))


@given
def holed(shape):
    """`x`, with one value missing from about one row in twenty."""
    rows = table(shape, 1)
    rows[..., 1][np.random.default_rng(5).random(rows.shape[:-1]) < 0.05] = np.nan
    return rows


@given
def covariates(shape):
    """Shared by the batch."""
    return np.random.default_rng(6).standard_normal((shape.n, 2))


@given
def eye(shape):
    return np.eye(shape.p)


@given(static=True)
def groups(shape):
    """Labels in no order, shared by the batch."""
    return np.random.default_rng(7).permutation(shape.n) % GROUPS


@given
def members(groups):
    """Indicators ``(c, n)``. The code by hand is not charged for making them."""
    return (groups == np.arange(GROUPS)[:, None]).astype(float)


@given(static=True)
def rows_of_groups(groups):
    return [np.flatnonzero(groups == group) for group in range(GROUPS)]
