"""The Cholesky factor R of ``Y.mT @ Y + ridge * I``, when p is too large for a p x p matrix.

Y is the n x p centred data, with each column divided by a length that makes the added diagonal a
multiple of I. With a ridge alone, the columns then have unit length.

R is taken in blocks of n columns. The regression of a block on those before it is a ridge
regression in its dual form, which needs only the n x n sum of their outer products. All blocks
are then found at once, with an error of about ``eps / ridge``. A ridge too small for that takes
them in turn, by QR, with an error of about ``eps / sqrt(ridge)``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._backend import Array, Backend, Tree, jit, tree_map
from .cholesky import cholesky, upper_half
from .diagonal import Diagonal, reg_covar_of
from .location import Location, centred, uncentred
from .sums import reciprocal
from .tolerances import precision

LOST = -2
"""The rank of wide data whose diagonal adds nothing to some column that varies."""

_LEAST_BLOCK = 32
"""Blocks that are taken in turn have at least this many columns, so that the turns are few."""


class LowRankPlusDiagonal(NamedTuple):
    """The root R of a scatter, times the lengths. Its methods are those of `Triangular`.

    Each matrix has an axis for the blocks, before its last two.
    """

    columns: Array  # the blocks of Y, in some orthonormal coordinates for the rows
    gain: Array  # the dual regression coefficients; None if the blocks are taken in turn
    upper: Array  # the diagonal blocks of R
    inverse: Array  # and their inverses
    ridge: Array  # (1, 1)
    length: Array  # (1, p), which divides the centred rows y to give Y; 0 for a constant
    basis: Array = None  # in place of `gain`, the blocks of ``Q = Y @ inv(R)``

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


def is_wide(n: int, p: int, ridge: Diagonal | None = None) -> bool:
    """Whether a p x p matrix would be out of proportion to the data.

    A `reg_covar` is often far under the variances, and then the blocks must be taken in turn.
    """
    return p > max(n, 128 if reg_covar_of(ridge) is None else 1024)


def least_ridge(be: Backend, dtype: Any) -> float:
    """The smallest ridge that is not lost in rounding if all blocks are found at once."""
    return float(be.xp.finfo(dtype).eps) ** 0.6


def may_be_tiny(be: Backend, ridge: Array) -> bool:
    """Whether the blocks must be taken in turn. A trace cannot rule that out."""
    return be.any(ridge < least_ridge(be, ridge.dtype)) is not False


def block_cholesky(
    be: Backend, y: Array, ridge: Array, length: Array, *, in_turn: bool = False
) -> LowRankPlusDiagonal:
    """Factor ``y.mT @ y + ridge * I``, for ``(..., n, p)`` rows that were divided by `length`."""
    *batch, n, _ = y.shape
    ridge = ridge + be.full((*batch, 1, 1), 0.0, y.dtype)
    if in_turn:
        columns = _in_blocks(be, y, max(n, _LEAST_BLOCK))
        basis, upper, inverse = be.custom_jvp(_in_turn, _in_turn_jvp, columns, ridge[..., None])
        return LowRankPlusDiagonal(columns, None, upper, inverse, ridge, length, basis)
    columns, identity = _in_blocks(be, y, n), be.eye(n, y.dtype)
    _, dual = cholesky(be, ridge[..., None] * identity + _sum_before(be, columns @ columns.mT))
    explained = dual.mT @ columns
    upper, inverse = cholesky(be, ridge[..., None] * (identity + explained.mT @ explained))
    return LowRankPlusDiagonal(columns, dual @ explained, upper, inverse, ridge, length)


def _in_turn(be: Backend, columns: Array, ridge: Array) -> Tree:
    """The QR factorisation of Y above ``sqrt(ridge) * I``: Q, R's diagonal blocks, their inverses.

    The n x n matrix `rest` is a root of ``I - Q @ Q.mT`` for the blocks so far.
    """
    xp, (*batch, _, n, size) = be.xp, columns.shape
    identity = be.eye(size + n, columns.dtype)
    added = xp.sqrt(ridge[..., 0]) * identity[:size, :]

    def step(rest: Array, block: Array) -> Tree:
        both = be.qr_r(xp.concat([xp.concat([rest @ block, rest], axis=-1), added], axis=-2))
        return both[..., size:, size:], both[..., :size, :]

    top = _over_blocks(be, step, xp.broadcast_to(identity[:n, :n], (*batch, n, n)), columns)
    top = top * xp.sign(be.diagonal(top[..., :size]))[..., None]
    return top[..., size:].mT, top[..., :size], be.invert_upper(top[..., :size])


@jit
def _in_turn_jvp(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    """``dR = Ω @ R`` and ``dQ = dY @ inv(R) - Q @ Ω``, with Ω taken in blocks too."""
    (columns, ridge), (dcolumns, dridge), (basis, upper, inverse) = arrays, tangents, result
    # A change of the ridge is one of the scale of Y, and one of R in proportion.
    growth = dridge / (2 * ridge)
    moved = _substitute(be, dcolumns - growth * columns, columns, upper, inverse, basis)
    within = basis.mT @ moved
    omega = upper_half(be, within + within.mT)
    above = _sum_before(be, basis @ basis.mT) @ moved + _sum_before(be, basis @ moved.mT) @ basis
    dbasis = moved - above - basis @ omega
    return dbasis, omega @ upper + growth * upper, -(inverse @ omega) - growth * inverse


def _substitute(be: Backend, *arrays: Array) -> Array:
    """Solve ``z @ R = blocks`` in turn, where R is ``basis.mT @ columns`` above its diagonal.

    The arrays are the blocks, the columns, R's diagonal blocks, their inverses, and the basis.
    """

    def step(before: Array, own: Tree) -> Tree:
        block, columns, upper, inverse, basis = own
        rest = block - before @ columns
        z = rest @ inverse
        z = z + (rest - z @ upper) @ inverse  # later blocks would amplify the inverse's rounding
        return before + z @ basis.mT, z

    start = be.xp.zeros_like(arrays[0][..., 0, :, :1] * arrays[-1][..., 0, :, :1].mT)
    return _over_blocks(be, step, start, arrays)


def _over_blocks(be: Backend, step: Callable[..., Tree], state: Array, arrays: Tree) -> Array:
    leading = tree_map(lambda array: _moved(be, array, -3, 0), arrays)
    return _moved(be, be.scan(step, state, leading), 0, -3)


def _moved(be: Backend, array: Array, source: int, target: int) -> Array:
    """`moveaxis`, which `torch.vmap` refuses."""
    axes = [axis for axis in range(array.ndim) if axis != source % array.ndim]
    axes.insert(target % array.ndim, source % array.ndim)
    return be.xp.permute_dims(array, tuple(axes))


@jit
def _solve(be: Backend, x: Array, location: Location, factor: LowRankPlusDiagonal) -> Array:
    """``Y @ inv(R)``, for the rows of `x`."""
    y = centred(be, x, location) * reciprocal(be, factor.length, factor.length > 0)
    blocks = _in_blocks(be, y, factor.upper.shape[-1])
    if factor.basis is not None:
        z = _substitute(be, blocks, factor.columns, factor.upper, factor.inverse, factor.basis)
        return _joined(be, z, y.shape[-1])
    residual = blocks - _sum_before(be, blocks @ factor.columns.mT) @ factor.gain
    return _joined(be, residual @ factor.inverse, y.shape[-1])


@jit
def _solve_transposed(be: Backend, z: Array, factor: LowRankPlusDiagonal) -> Array:
    """``z @ inv(R).mT``, over the lengths."""
    xp, length = be.xp, factor.length
    blocks = _in_blocks(be, z, factor.upper.shape[-1])
    if factor.basis is not None:
        arrays = blocks, factor.basis, factor.upper.mT, factor.inverse.mT, factor.columns
        y = xp.flip(_substitute(be, *(xp.flip(array, axis=-3) for array in arrays)), axis=-3)
    else:
        blocks = blocks @ factor.inverse.mT
        after = xp.flip(_sum_before(be, xp.flip(blocks @ factor.gain.mT, axis=-3)), axis=-3)
        y = blocks - after @ factor.columns
    return _joined(be, y, z.shape[-1]) * reciprocal(be, length, length > 0)


@jit
def _multiply(be: Backend, z: Array, factor: LowRankPlusDiagonal) -> Array:
    """``z @ R``."""
    blocks = _in_blocks(be, z, factor.upper.shape[-1])
    if factor.basis is not None:
        along_rows = blocks @ factor.basis.mT
    else:
        along_rows = (blocks @ factor.inverse.mT) @ factor.gain.mT * factor.ridge[..., None]
    y = blocks @ factor.upper + _sum_before(be, along_rows) @ factor.columns
    return _joined(be, y, z.shape[-1])


def _in_blocks(be: Backend, rows: Array, size: int) -> Array:
    """``(..., m, p)`` as ``(..., blocks, m, size)``, padded with zeros."""
    *batch, m, p = rows.shape
    padded = be.xp.concat([rows, be.full((*batch, m, -p % size), 0.0, rows.dtype)], axis=-1)
    return _moved(be, be.xp.reshape(padded, (*batch, m, -(-p // size), size)), -2, -3)


def _joined(be: Backend, blocks: Array, p: int) -> Array:
    *batch, count, m, size = blocks.shape
    return be.xp.reshape(_moved(be, blocks, -3, -2), (*batch, m, count * size))[..., :p]


def _sum_before(be: Backend, blocks: Array) -> Array:
    return be.xp.cumulative_sum(blocks, axis=-3, include_initial=True)[..., :-1, :, :]
