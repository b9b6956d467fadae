"""Factorisations of stacks of small matrices in elementwise operations, one step per column.

They serve where a library's own would raise for the whole stack, loop over it, or deadlock.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .trees import Array

if TYPE_CHECKING:
    from .portable import Backend


def cholesky(be: Backend, gram: Array) -> tuple[Array, Array]:
    """Reduce ``[gram, I]`` to ``[R, inv(R).mT]``."""
    xp, size = be.xp, gram.shape[-1]
    index = be.arange(size)[:, None]

    def eliminate(j: int, table: Array) -> Array:
        row = table[..., j, :] / xp.sqrt(table[..., j, j])[..., None]
        below = table - row[..., :size, None] * row[..., None, :]
        return xp.where(index > j, below, xp.where(index == j, row[..., None, :], table))

    identity = xp.broadcast_to(be.eye(size, gram.dtype), gram.shape)
    table = be.loop(size, eliminate, xp.concat([gram, identity], axis=-1))
    return xp.where(index <= index.mT, table[..., :size], 0.0), table[..., size:].mT


def invert_upper(be: Backend, upper: Array) -> Array:
    """Back substitution on the identity."""
    xp, size = be.xp, upper.shape[-1]
    index = be.arange(size)[:, None]

    def substitute(step: int, inverse: Array) -> Array:
        j = size - 1 - step
        row = (inverse[..., j, :] / upper[..., j, j][..., None])[..., None, :]
        above = inverse - upper[..., j][..., None] * row
        return xp.where(index < j, above, xp.where(index == j, row, inverse))

    return be.loop(size, substitute, xp.broadcast_to(be.eye(size, upper.dtype), upper.shape))


def triangle(be: Backend, matrix: Array) -> Array:
    """R by Householder reflections."""
    xp = be.xp
    n, p = matrix.shape[-2:]
    index = be.arange(n)

    def reflect(j: int, work: Array) -> Array:
        column = xp.where(index >= j, work[..., j], 0.0)
        # Columns of pure rounding shrink at every step, until their squares would underflow.
        peak = xp.max(xp.abs(column), axis=-1, keepdims=True)
        column = column / xp.where(peak > 0, peak, 1.0)
        norm = xp.sqrt(xp.sum(column * column, axis=-1, keepdims=True))
        head = column[..., j][..., None]
        mirror = xp.where(index == j, head + xp.copysign(norm, head), column)[..., None]
        half_square = xp.where(peak > 0, norm * (norm + xp.abs(head)), 1.0)[..., None]
        return work - mirror * (xp.sum(mirror * work, axis=-2, keepdims=True) / half_square)

    size = min(n, p)
    reduced = be.loop(size, reflect, matrix)[..., :size, :]
    return xp.where(index[:size, None] <= be.arange(p), reduced, 0.0)
