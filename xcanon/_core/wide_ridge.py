"""The Cholesky factor R of ``Y.mT @ Y + ridge * I``, when p is too large for a p x p matrix.

Y is the n x p centred data, with each column divided by a length that makes the added diagonal a
multiple of I. With a ridge alone, the columns then have unit length.

R is taken in blocks of n columns. The regression of a block on those before it is a ridge
regression in its dual form, which needs only the n x n sum of their outer products.
"""

from typing import Any, NamedTuple

from .._backend import Array, Backend, jit
from .cholesky import cholesky
from .diagonal import reg_covar_of
from .location import Location, centred, uncentred
from .sums import reciprocal
from .tolerances import precision

LOST = -2
"""The rank of wide data whose diagonal is under `least_ridge` of some variance."""


class LowRankPlusDiagonal(NamedTuple):
    """The root R of a scatter, times the lengths. Its methods are those of `Triangular`.

    Each of the four matrices has an axis for the blocks, before its last two.
    """

    columns: Array  # the blocks of Y, in some orthonormal coordinates for the rows
    gain: Array  # the dual regression coefficients
    upper: Array  # the diagonal blocks of R
    inverse: Array  # and their inverses
    ridge: Array  # (1, 1)
    length: Array  # (1, p), which divides the centred rows y to give Y; 0 for a constant

    @property
    def is_dense(self) -> bool:
        return False

    def rows(self, be: Backend) -> Array:
        """n rows whose Gram matrix is ``Y.mT @ Y``."""
        return _joined(be, self.columns, self.length.shape[-1])

    def whiten(self, be: Backend, x: Array, location: Location, gain: Array = None) -> Array:
        z = _solve(be, x, location, self)
        return z if gain is None else z * gain

    def leverage(self, be: Backend, x: Array, location: Location) -> Array:
        return be.squares(self.whiten(be, x, location))

    def whiten_differences(self, be: Backend, gaps: Array, location: Location) -> Array:
        scale = location.scale * be.xp.sqrt(location.df(be))
        return _solve(be, gaps, Location(None, scale, None, None), self)

    def to_variables(self, be: Backend, axes: Array, location: Location) -> Array:
        scale = location.scale * be.xp.sqrt(location.df(be))
        return (_solve_transposed(be, axes.mT, self) * scale).mT

    def used_columns(self, be: Backend) -> Array:
        return self.length[..., 0, :] > 0

    def place(self, z: Array) -> Array:
        return z

    def unwhiten(self, be: Backend, z: Array, location: Location, gain: Array) -> Array:
        return uncentred(_multiply(be, z / gain, self) * self.length, location)

    def diagonal(self, be: Backend) -> Array:
        unit = _joined(be, be.diagonal(self.upper)[..., None, :], self.length.shape[-1])
        return unit * self.length

    def scatter(self, be: Backend) -> Array:
        rows, length = self.rows(be), self.length
        unit = rows.mT @ rows + self.ridge * be.eye(rows.shape[-1], rows.dtype)
        return unit * length * length.mT

    def matrices(self, be: Backend) -> tuple[Array, Array]:
        identity = be.eye(self.length.shape[-1], self.length.dtype)
        varying = identity * be.xp.astype(self.length > 0, identity.dtype)
        transform = _solve(be, identity, Location(None, None, None, None), self)
        return transform, _multiply(be, varying, self) * self.length

    def unit_lengths(self, be: Backend, location: Location) -> Array:
        return be.xp.where(self.length > 0, location.scale * be.xp.sqrt(location.df(be)), 0.0)

    def divided(self, gain: Array) -> "LowRankPlusDiagonal":
        return self._replace(length=self.length / gain)

    def rounding_bound(self, be: Backend, length: Array) -> Array:
        growth = be.xp.sqrt(self.upper.shape[-1] / self.ridge[..., 0, 0] + 1)
        return 8 * precision(be, growth).eps * growth

    def singular_values(self, be: Backend, length: Array, finite: Array) -> Array:
        values = be.singular_values(be.xp.where(finite, self.rows(be), 0.0))
        return be.xp.sqrt(values * values + self.ridge[..., 0])


def is_wide(n: int, p: int, ridge: Any = None) -> bool:
    """Whether a p x p matrix would be out of proportion to the data.

    A `reg_covar` is often far under the variances, which only the p x p factor can bear.
    """
    return p > max(n, 128 if reg_covar_of(ridge) is None else 1024)


def least_ridge(be: Backend, dtype: Any) -> float:
    """The smallest ridge that the factor in blocks does not lose in rounding."""
    return float(be.xp.finfo(dtype).eps) ** 0.6


def block_cholesky(be: Backend, y: Array, ridge: Array, length: Array) -> LowRankPlusDiagonal:
    """Factor ``y.mT @ y + ridge * I``, for ``(..., n, p)`` rows that were divided by `length`."""
    *batch, n, _ = y.shape
    columns, identity = _in_blocks(be, y, n), be.eye(n, y.dtype)
    ridge = ridge + be.full((*batch, 1, 1), 0.0, y.dtype)
    _, dual = cholesky(be, ridge[..., None] * identity + _sum_before(be, columns @ columns.mT))
    explained = dual.mT @ columns
    upper, inverse = cholesky(be, ridge[..., None] * (identity + explained.mT @ explained))
    return LowRankPlusDiagonal(columns, dual @ explained, upper, inverse, ridge, length)


@jit
def _solve(be: Backend, x: Array, location: Location, factor: LowRankPlusDiagonal) -> Array:
    """``Y @ inv(R)``, for the rows of `x`."""
    y = centred(be, x, location) * reciprocal(be, factor.length, factor.length > 0)
    blocks = _in_blocks(be, y, factor.upper.shape[-1])
    residual = blocks - _sum_before(be, blocks @ factor.columns.mT) @ factor.gain
    return _joined(be, residual @ factor.inverse, y.shape[-1])


@jit
def _solve_transposed(be: Backend, z: Array, factor: LowRankPlusDiagonal) -> Array:
    """``z @ inv(R).mT``, over the lengths."""
    xp, length = be.xp, factor.length
    blocks = _in_blocks(be, z, factor.upper.shape[-1]) @ factor.inverse.mT
    after = xp.flip(_sum_before(be, xp.flip(blocks @ factor.gain.mT, axis=-3)), axis=-3)
    y = _joined(be, blocks - after @ factor.columns, z.shape[-1])
    return y * reciprocal(be, length, length > 0)


@jit
def _multiply(be: Backend, z: Array, factor: LowRankPlusDiagonal) -> Array:
    """``z @ R``."""
    blocks = _in_blocks(be, z, factor.upper.shape[-1])
    along_rows = (blocks @ factor.inverse.mT) @ factor.gain.mT * factor.ridge[..., None]
    y = blocks @ factor.upper + _sum_before(be, along_rows) @ factor.columns
    return _joined(be, y, z.shape[-1])


def _in_blocks(be: Backend, rows: Array, size: int) -> Array:
    """``(..., m, p)`` as ``(..., blocks, m, size)``, padded with zeros."""
    *batch, m, p = rows.shape
    padded = be.xp.concat([rows, be.full((*batch, m, -p % size), 0.0, rows.dtype)], axis=-1)
    return be.xp.moveaxis(be.xp.reshape(padded, (*batch, m, -(-p // size), size)), -2, -3)


def _joined(be: Backend, blocks: Array, p: int) -> Array:
    *batch, count, m, size = blocks.shape
    return be.xp.reshape(be.xp.moveaxis(blocks, -3, -2), (*batch, m, count * size))[..., :p]


def _sum_before(be: Backend, blocks: Array) -> Array:
    return be.xp.cumulative_sum(blocks, axis=-3, include_initial=True)[..., :-1, :, :]
