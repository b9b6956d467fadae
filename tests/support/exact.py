"""Answers for the stored numbers: ranks and pivots in integers, the rest to 100 digits."""

import decimal
import math
from fractions import Fraction
from functools import cached_property

import numpy as np

DIGITS = decimal.Context(prec=100)


def integers(values):
    """Each column times the factor that makes it whole, as Python's integers."""
    columns = []
    for column in np.asarray(values).T.tolist():
        fractions = [Fraction(value) for value in column]
        scale = math.lcm(*(value.denominator for value in fractions))
        columns.append([int(value * scale) for value in fractions])
    return np.array(columns, object).T


def independent(vectors):
    """The positions of the integer vectors that add a direction to those before them."""
    normals, found = list(np.eye(vectors.shape[1], dtype=int).astype(object)), []
    for at, vector in enumerate(vectors):
        products = [vector @ normal for normal in normals]
        if used := [j for j, product in enumerate(products) if product]:
            found.append(at)
            pivot, size = normals.pop(used[0]), products.pop(used[0])
            normals = [size * a - b * pivot for a, b in zip(normals, products, strict=True)]
            normals = [normal // math.gcd(*normal) for normal in normals]
    return found


def _over_root(rows, gram):
    """``rows @ inv(R)``, for the upper triangular R with ``R.T @ R = gram``."""
    table, size = np.vstack([gram, rows]) * decimal.Decimal(1), len(gram)
    for j in range(size):
        table[:, j] /= table[j, j].sqrt()
        table[:, j + 1 :] -= np.outer(table[:, j], table[j + 1 : size, j])
    return table[size:]


class Exact:
    """The geometry of one data set, with positive whole `counts` of its rows."""

    def __init__(self, x, counts=None):
        x = integers(x)
        self.n, self.p = x.shape
        counts = np.array([1] * self.n if counts is None else counts.tolist(), object)
        self.count = counts.sum()
        self._y = self.count * x - counts @ x
        self._gram = (self._y.T * counts) @ self._y
        self.kept = independent(self._gram)
        self.rank = len(self.kept)

    @cached_property
    def pivots(self):
        """The rows that orient W, last first."""
        return [self.n - 1 - at for at in independent(self._y[::-1])]

    @cached_property
    def _basis(self):
        with decimal.localcontext(DIGITS):
            return _over_root(self._y[:, self.kept], self._gram[np.ix_(self.kept, self.kept)])

    @cached_property
    def form(self):
        w, pivots = np.zeros((self.n, min(self.p, self.n - 1))), self._basis[self.pivots]
        with decimal.localcontext(DIGITS):
            w[:, : self.rank] = _over_root(self._basis @ pivots.T, pivots @ pivots.T)
        return w

    @cached_property
    def stepwise(self):
        z = np.zeros((self.n, self.p))
        z[:, self.kept] = self._basis
        return z

    @property
    def whitened(self):
        return self.stepwise * (self.count - 1) ** 0.5

    @property
    def projection(self):
        return self.stepwise @ self.stepwise.T

    @property
    def leverage(self):
        return np.sum(self.stepwise**2, axis=1)

    @property
    def squared_distances(self):
        return squared_gaps(self.stepwise, self.stepwise)


def squared_gaps(a, b):
    return np.sum((a[..., :, None, :] - b[..., None, :, :]) ** 2, axis=-1)


def condition(x):
    """κ of the accuracy promise: that of the centred data in columns of unit length."""
    y = x - x[0]
    y = y / np.abs(y).max(axis=0)
    y = y - y.mean(axis=0)
    return np.linalg.cond(y / np.linalg.norm(y, axis=0))
