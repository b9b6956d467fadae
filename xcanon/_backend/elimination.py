"""Factorisations of stacks of small matrices in elementwise operations, one step per column.

They serve where a library's own would raise for the whole stack, loop over it, or deadlock.
"""

from .base import Backend
from .trees import Array


def invert_by_halves(be: Backend, upper: Array) -> Array:
    """The inverse of a large triangle from those of its two halves, nearly all by products."""
    xp, half = be.xp, upper.shape[-1] // 2
    first = be.invert_upper(upper[..., :half, :half])
    second = be.invert_upper(upper[..., half:, half:])
    corner = -(first @ upper[..., :half, half:]) @ second
    rows = [first, corner], [xp.zeros_like(corner.mT), second]
    return xp.concat([xp.concat(row, axis=-1) for row in rows], axis=-2)


def qr_r(be: Backend, matrix: Array) -> Array:
    """R by Householder reflections."""

    def step(j: int, work: Array) -> Array:
        return _reflect(be, work, *_reflector(be, work, j))

    return _top_triangle(be, be.loop(min(matrix.shape[-2:]), step, matrix))


def qr(be: Backend, matrix: Array) -> tuple[Array, Array]:
    """The reduced QR factorisation of tall matrices. Q is orthonormal at any rank."""
    n, p = matrix.shape[-2:]
    reflectors = []
    for j in range(p):
        reflectors.append(_reflector(be, matrix, j))
        matrix = _reflect(be, matrix, *reflectors[-1])
    q = be.xp.astype(be.arange(n)[:, None] == be.arange(p), matrix.dtype)
    for reflector in reversed(reflectors):
        q = _reflect(be, q, *reflector)
    return q, _top_triangle(be, matrix)


def _reflector(be: Backend, work: Array, j: int) -> tuple[Array, Array]:
    """The vector that clears column j below the diagonal, and half its squared length."""
    xp, index = be.xp, be.arange(work.shape[-2])
    column = xp.where(index >= j, work[..., j], 0.0)
    # Columns of pure rounding shrink at every step, until their squares would underflow.
    peak = xp.max(xp.abs(column), axis=-1, keepdims=True)
    column = column / xp.where(peak > 0, peak, 1.0)
    norm = xp.sqrt(xp.sum(column * column, axis=-1, keepdims=True))
    head = column[..., j][..., None]
    vector = xp.where(index == j, head + xp.copysign(norm, head), column)[..., None]
    return vector, xp.where(peak > 0, norm * (norm + xp.abs(head)), 1.0)[..., None]


def _reflect(be: Backend, work: Array, vector: Array, half_square: Array) -> Array:
    return work - vector * (be.xp.sum(vector * work, axis=-2, keepdims=True) / half_square)


def _top_triangle(be: Backend, reduced: Array) -> Array:
    n, p = reduced.shape[-2:]
    above = be.arange(min(n, p))[:, None] <= be.arange(p)
    return be.xp.where(above, reduced[..., : min(n, p), :], 0.0)
