"""The fit of the whole model to each data set's own rows, with its residuals."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._backend import Array, Backend
from ..._core.factor import factor
from ..._core.factorization import scalings
from ..._core.location import apply
from ..._core.regression import project_off
from ..._core.sums import or_ones, present_rows, reciprocal
from ..._inputs.checks import either
from ..._inputs.datasets import DataSets
from .coding import CodedDesign, well_conditioned


class LeastSquares(NamedTuple):
    """A design of q independent columns, the constant first, fitted to each data set's rows."""

    z: Array  # (b, n, q), or (1, n, q) without weights: an orthonormal basis
    to_coefficients: Array  # (·, q, q): from coordinates in it
    rank: Array  # (b,) or (1,)

    def project(self, data: DataSets, centred: Array) -> tuple[Array, Array]:
        """The coordinates ``(b, q, p)`` and the residuals of centred responses."""
        z = data.be.xp.broadcast_to(self.z, (*centred.shape[:2], self.z.shape[2]))
        (first, second), residuals = project_off(data.be, centred, z, data.weights, passes=2)
        return first + second, residuals

    def coefficients(self, be: Backend, coordinates: Array, mean: Array) -> Array:
        constant = be.asarray(np.eye(self.to_coefficients.shape[1], 1), mean.dtype)
        return self.to_coefficients @ coordinates + constant * mean

    def errors(self, data: DataSets, contrasts: Array | None) -> tuple[Array, Array, Array]:
        """The coefficients and residuals of the data or their contrasts, and an offset for those.

        Once it is added they are as large as the numbers that they come from, so that a
        factorization does not take rounding for a dimension.
        """
        be, xp = data.be, data.be.xp
        y = data.x if contrasts is None else data.x @ be.asarray(contrasts, data.x.dtype)
        mean, centred = centre(data, y)
        coordinates, residuals = self.project(data, centred)
        extent = xp.max(xp.abs(be.stop_gradient(centred)), axis=1, keepdims=True)
        stored = xp.abs(be.stop_gradient(mean)) + extent
        if contrasts is not None:
            stored = xp.max(xp.abs(be.stop_gradient(data.x)), axis=(1, 2), keepdims=True)
        return self.coefficients(be, coordinates, mean), residuals, stored + 8 * extent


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


def contrasted(data: DataSets, contrasts: Array, shifted: bool) -> DataSets:
    """Contrasts of the repeated measures, which are as coarse as any of them."""
    be, xp = data.be, data.be.xp
    y = data.x @ be.asarray(contrasts, data.x.dtype)
    if shifted:  # by as much as `x`, so that its rounding is not taken for a dimension
        y = y + xp.max(xp.abs(be.stop_gradient(data.x)), axis=(1, 2), keepdims=True)
    return replace(
        data, x=data.without_absent(y), tolerance=data.tolerance.coarsest(), columns=None
    )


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
