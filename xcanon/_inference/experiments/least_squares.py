"""The fit of the whole model to each data set's own rows, with its residuals."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._backend import Array
from ..._core.factor import factor
from ..._core.factorization import scalings
from ..._core.location import apply
from ..._core.regression import products
from ..._core.sums import or_ones, present_rows, reciprocal
from ..._inputs.checks import either
from ..._inputs.datasets import DataSets
from .coding import CodedDesign, well_conditioned


class LeastSquares(NamedTuple):
    """A design of q independent columns, the constant first, fitted to each data set's rows."""

    z: Array  # (b, n, q), or (1, n, q) without weights: an orthonormal basis
    to_coefficients: Array  # (·, q, q): from coordinates in it
    rank: Array  # (b,) or (1,)

    def solve(self, data: DataSets, y: Array) -> tuple[Array, Array]:
        """The coefficients ``(b, q, p)`` and the residuals of responses on the rows of `data`."""
        be, xp, weights = data.be, data.be.xp, data.weights
        mean, left = centre(data, y)
        z, coordinates = xp.broadcast_to(self.z, (*y.shape[:2], self.z.shape[2])), 0
        for _ in range(2):  # the second pass takes out what rounding left
            step = products(be, z, left, weights)
            coordinates, left = coordinates + step, left - z @ step
        constant = be.asarray(np.eye(self.to_coefficients.shape[1], 1), y.dtype)
        return self.to_coefficients @ coordinates + constant * mean, left

    def errors(self, data: DataSets, contrasts: Array | None) -> tuple[Array, Array, Array]:
        """The same for the data or their contrasts, and a constant to add to the residuals.

        It is as large as the numbers that they come from, so that a factorization does not take
        rounding for a dimension.
        """
        be, xp = data.be, data.be.xp
        y = data.x if contrasts is None else data.x @ be.asarray(contrasts, data.x.dtype)
        coefficients, residuals = self.solve(data, y)
        x, y = be.stop_gradient((data.x, y))
        stored = xp.max(xp.abs(x), axis=1 if contrasts is None else (1, 2), keepdims=True)
        extent = xp.max(xp.abs(be.stop_gradient(centre(data, y)[1])), axis=1, keepdims=True)
        return coefficients, residuals, stored + 8 * extent


def mean_row(data: DataSets, table: Array) -> Array:
    """The means ``(b, 1, q)`` of a table on the host, or ``(1, 1, q)`` without weights."""
    be, dtype, mean = data.be, data.x.dtype, table.mean(axis=0)[None, None, :]
    if data.weights is None or len(table) == 1:
        return be.asarray(mean, dtype)
    moved = data.weights.mT @ be.asarray(table - mean[0], dtype)
    return be.asarray(mean, dtype) + moved * reciprocal(be, data.count, data.count > 0)


def centre(data: DataSets, y: Array) -> tuple[Array, Array]:
    """The mean ``(b, 1, p)``, and the rows less it."""
    be, count = data.be, data.count
    mean = or_ones(be, data.weights, y).mT @ y * reciprocal(be, count, count > 0)
    return mean, present_rows(be, y - mean, data.weights)


def least_squares(data: DataSets, matrix: Array) -> LeastSquares:
    """Factor a ``(n, q)`` design that is on the host, under the weights of the data."""
    be, weights = data.be, data.weights
    columns, back = (be.asarray(part, data.x.dtype) for part in well_conditioned(matrix))
    b = 1 if weights is None else weights.shape[0]
    columns = present_rows(be, be.xp.broadcast_to(columns, (b, *columns.shape)), weights)
    tolerance = data.tolerance._replace(stored=(0.0,))
    qr = factor(be, columns, weights, tolerance=tolerance, centre=False)
    return LeastSquares(apply(be, columns, qr, qr.transform), back @ scalings(qr), qr.rank)


def fit_design(data: DataSets, design: CodedDesign) -> LeastSquares:
    return least_squares(data, design.matrix[:, design.kept])


def without_lost_cells(data: DataSets, design: CodedDesign) -> DataSets:
    """Give no results to the data sets whose own rows leave the design a lower rank."""
    if data.weights is None:
        return data
    lost = data.be.stop_gradient(fit_design(data, design).rank) < design.rank
    return data if data.be.any(lost) is False else replace(data, invalid=either(data.invalid, lost))
