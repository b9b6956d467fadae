"""Stepwise whitening with a ridge when p is too large for a p x p matrix.

With Y the n x p data in unit columns, the Cholesky factor of ``Y.mT @ Y + ridge * I`` is taken
in blocks of n columns. The regression of a block on those before it is a ridge regression in its
dual form, which needs only the n x n sum of their outer products.
"""

from typing import NamedTuple

from .._backend import Array, Backend, jit
from .covariance import cholesky
from .distances import safe_root
from .factorization import Factorization, Relations, centred, reciprocal
from .moments import weigh
from .rank_revealing import locate, without_constants
from .tolerances import Tolerance, usable


class WideRidge(NamedTuple):
    """Each matrix has an axis for the blocks, before its last two."""

    columns: Array  # the blocks of Y, in some orthonormal coordinates for the rows
    gain: Array  # the dual regression coefficients
    upper: Array  # the diagonal blocks of the factor
    inverse: Array  # and their inverses
    ridge: Array  # (b, 1, 1)


def is_wide(n: int, p: int) -> bool:
    """Whether a p x p matrix would be out of proportion to the data."""
    return p > max(n, 128)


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


@jit
def fit_wide(
    be: Backend, x: Array, weights: Array | None, ridge: Array, *, tolerance: Tolerance
) -> tuple[Factorization, WideRidge]:
    """The centring, lengths and rank of a frame, and the factor that stands for its transform."""
    xp = be.xp
    b, n, _ = x.shape
    finite = xp.all(usable(be, x), axis=(1, 2))
    x = xp.where(finite[:, None, None], x, 0.0)
    frame = locate(be, x, weights)
    y = weigh(centred(be, x, frame), None if weights is None else safe_root(be, weights))
    length = safe_root(be, xp.sum(y * y, axis=1, keepdims=True))
    frame, rounding = without_constants(be, frame, length, tolerance)
    live = frame.length > 0
    y = y * reciprocal(be, frame.length, live)
    # Directions that the rows do not span get coordinates of their own, where the ridge is not
    # lost in the rounding of larger numbers.
    y = be.eigh(be.stop_gradient(y @ y.mT))[1].mT @ y

    columns, identity = _in_blocks(be, y, n), be.eye(n, x.dtype)
    ridge = ridge + be.full((b, 1, 1), 0.0, x.dtype)
    _, dual = cholesky(be, ridge[..., None] * identity + _sum_before(be, columns @ columns.mT))
    explained = dual.mT @ columns
    upper, inverse = cholesky(be, ridge[..., None] * (identity + explained.mT @ explained))
    rank = xp.where(finite, xp.count_nonzero(live[:, 0, :], axis=-1), -1)
    relations = Relations(None, None, None, None, rounding)
    factor = WideRidge(columns, dual @ explained, upper, inverse, ridge)
    return frame._replace(rank=rank, relations=relations), factor


@jit
def whiten_wide(be: Backend, x: Array, frame: Factorization, factor: WideRidge) -> Array:
    """The coordinates that `frame.transform` would give."""
    y = centred(be, x, frame) * reciprocal(be, frame.length, frame.length > 0)
    y = _in_blocks(be, y, factor.upper.shape[-1])
    residual = y - _sum_before(be, y @ factor.columns.mT) @ factor.gain
    return _joined(be, residual @ factor.inverse, x.shape[-1])


@jit
def unwhiten_wide(be: Backend, z: Array, frame: Factorization, factor: WideRidge) -> Array:
    """The rows y that `frame.loadings` would give."""
    blocks = _in_blocks(be, z, factor.upper.shape[-1])
    own = factor.ridge[..., None] * factor.gain @ factor.inverse
    y = blocks @ factor.upper + _sum_before(be, blocks @ own.mT) @ factor.columns
    return _joined(be, y, z.shape[-1]) * frame.length


def unit_columns(be: Backend, frame: Factorization, factor: WideRidge) -> Array:
    """n rows whose Gram matrix is the correlation matrix, without the ridge."""
    return _joined(be, factor.columns, frame.length.shape[-1])
