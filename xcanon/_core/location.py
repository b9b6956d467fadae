"""The location of a fit: how rows x are centred and brought into range.

``y = (x - shift) * scale - mean``. The shift is a point near the mean, so subtracting it is exact
where an offset is large, and `mean` is what is left.
"""

import math
from typing import Any, NamedTuple, TypeAlias

from .._backend import Array, Backend, RowMap, has_kernels, jit
from .sums import over_rows
from .tolerances import ROUNDING, Tolerance, precision


def _df(be: Backend, count: Array) -> Array:
    return be.xp.where((count > 1) & (count < math.inf), count - 1, 1.0)


class Location(NamedTuple):
    """The map from rows x to centred rows y, and the size of y."""

    shift: Array  # (1, p)
    scale: Array  # (1, p); as in a `RowMap`, None stands for 1 and saves a pass over the rows
    mean: Array  # (1, p)
    count: Array  # (1, 1), the sum of the weights; inf for moments that are known exactly
    length: Array = None  # (1, p), of the columns of y, once it is known; 0 for a constant

    def df(self, be: Backend) -> Array:
        """The divisor ``(1, 1)`` that turns sums of squares and products into the covariance."""
        return be.jit(_df, self.count)

    def centre(self) -> Array:
        """The mean ``(1, p)``, in the units of x."""
        return unscaled(self.mean, self) + self.shift


Located: TypeAlias = Any
"""A `Location`, or a `Factorization`, which has the fields of its location."""


def row_map(location: Located, matrix: Array | None = None) -> RowMap:
    """The map from rows to y, or to ``y @ matrix``."""
    return RowMap(location.shift, location.scale, location.mean, matrix)


def centred(be: Backend, x: Array, location: Located) -> Array:
    """The rows y of `x`."""
    return be.mapped(x, row_map(location))


def uncentred(y: Array, location: Located) -> Array:
    """The rows x of `y`."""
    return unscaled(y + location.mean, location) + location.shift


def unscaled(y: Array, location: Located) -> Array:
    """Differences of rows y, in the units of x."""
    return y if location.scale is None else y / location.scale


def composed(be: Backend, first: Array, second: Array) -> Array:
    """The product of two matrices, for `apply`. XLA would redo `be.product` for each row."""
    return first @ second if be.compiles else be.product(first, second)


@jit
def apply(be: Backend, x: Array, location: Located, matrix: Array) -> Array:
    """``y @ matrix`` for the rows of `x`."""
    return mapped_rows(be, x, row_map(location, matrix), lengths=False)


@jit
def squared_lengths(be: Backend, x: Array, location: Located, matrix: Array) -> Array:
    """The sum of squares ``(..., n)`` of each row of `apply`, which is not stored."""
    return mapped_rows(be, x, row_map(location, matrix), lengths=True)


@jit
def unapply(be: Backend, z: Array, location: Located, matrix: Array) -> Array:
    """The rows x of ``y = z @ matrix``."""
    centre = unscaled(location.mean, location) + location.shift
    return mapped_rows(
        be, z, RowMap(matrix=unscaled(matrix, location), offset=centre), lengths=False
    )


@has_kernels
def mapped_rows(be: Backend, x: Array, row_map: RowMap, *, lengths: bool) -> Array:
    """The engine's last step: the rows under a map, or their squared `lengths`."""

    def of_block(x: Array) -> Array:
        z = be.mapped(x, row_map)
        return be.squares(z) if lengths else z

    return over_rows(be, of_block, x)


def uncentred_length(be: Backend, location: Located) -> Array:
    """Column lengths before centring, on the scale of y. They set the size of its rounding."""
    shift, scale, length = location.shift, location.scale, location.length
    centre = (shift if scale is None else shift * scale) + location.mean
    return be.xp.sqrt(length * length + location.count * (centre * centre))


def column_rounding(be: Backend, location: Located, tolerance: Tolerance) -> Array:
    """The length ``(1, p)`` that rounding of the stored numbers alone could give a column of y."""
    least = ROUNDING * precision(be, location.length).eps
    levels = be.asarray(tolerance.stored, location.length.dtype)  # `Moments` keeps them in an array
    return be.xp.where(levels > least, levels, least) * uncentred_length(be, location)
