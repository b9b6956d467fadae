"""JAX: factorisations of stacks of matrices, in the form that suits each kind of device."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax

from ..base import Backend
from ..cusolver import small_square
from ..trees import Array, Tree
from .batches import BATCHED_SIDE, one_at_a_time

_BATCHED_ROWS = 256
"""On a GPU, jaxlib's QR loops over a stack if the rows exceed 128 times the number of matrices.
So it takes any stack of two or more together up to this many rows, whatever vmap adds later."""


def each_matrix(function: Callable[[Array], Tree], stack: Array) -> Tree:
    """Call LAPACK one matrix at a time on a CPU, under vmap too. A GPU gets the whole stack.

    JAX 0.10 shares a batch among its own threads, and two such calls can wait for each other.
    """
    return lax.platform_dependent(stack, cpu=partial(one_at_a_time, function), default=function)


def cholesky(be: Backend, gram: Array) -> tuple[Array, Array]:
    # The transposes cost nothing: they match LAPACK's order of storage.
    upper = lax.linalg.cholesky(gram.mT, symmetrize_input=False).mT
    return upper, invert_upper(be, upper)


def invert_upper(be: Backend, upper: Array) -> Array:
    identity = jnp.broadcast_to(be.eye(upper.shape[-1], upper.dtype), upper.shape)
    return lax.linalg.triangular_solve(upper.mT, identity.mT, lower=True).mT


def qr_r(matrix: Array) -> Array:
    return lax.platform_dependent(
        matrix, cpu=partial(one_at_a_time, _triangle), default=_triangle_by_slices
    )


def _householder(matrix: Array) -> tuple[Array, Array]:
    """LAPACK's packed QR factorisation, transposed, and the scale of each reflector."""
    # With mode="r", JAX also emits the call that forms Q, and leaves XLA to drop it.
    packed, scales = jnp.linalg.qr(matrix, mode="raw")
    return packed, scales


def _upper(packed: Array) -> Array:
    return jnp.triu(packed.mT[..., : min(packed.shape[-2:]), :])


def _triangle(matrix: Array) -> Array:
    return _upper(_householder(matrix)[0])


def _triangle_by_slices(matrix: Array) -> Array:
    """R by TSQR: the triangles of the slices, stacked, have the same R."""
    while _is_long(matrix):
        matrix = lax.collapse(_triangle(_slices(matrix)), matrix.ndim - 2, matrix.ndim)
    return _triangle(matrix)


def _is_long(matrix: Array) -> bool:
    return matrix.shape[-2] > _BATCHED_ROWS and matrix.shape[-1] <= BATCHED_SIDE


def _slices(matrix: Array) -> Array:
    """The rows dealt out in turn to short slices, along a new axis. Only a last row is padding."""
    *batch, n, p = matrix.shape
    count = -(-n // _BATCHED_ROWS)
    padded = jnp.pad(matrix, [*[(0, 0)] * len(batch), (0, -n % count), (0, 0)])
    return jnp.swapaxes(padded.reshape(*batch, -(-n // count), count, p), -3, -2)


def singular_values(be: Backend, matrix: Array) -> Array:
    # JAX sets aside a square of each side, even for the values alone.
    return each_matrix(jnp.linalg.svdvals, small_square(be, matrix))


def svd(be: Backend, matrix: Array) -> tuple[Array, Array]:
    """By way of the small square, since a GPU takes a larger SVD one matrix at a time."""
    rows, columns = matrix.shape[-2:]
    if rows >= columns:
        square = be.qr_r(matrix) if rows > max(columns, BATCHED_SIDE) else matrix
        return each_matrix(partial(Backend.svd, be), square)
    if not _is_long(matrix.mT):
        return _wide_svd(be, matrix)
    return lax.platform_dependent(
        matrix, cpu=partial(_wide_svd, be), default=partial(_wide_svd_by_slices, be)
    )


def _wide_svd(be: Backend, wide: Array) -> tuple[Array, Array]:
    packed, scales = each_matrix(_householder, wide.mT)
    values, vectors = be.svd(_upper(packed).mT)
    return values, _times_q(be, packed, scales, vectors)


def _wide_svd_by_slices(be: Backend, wide: Array) -> tuple[Array, Array]:
    """The same with one step of TSQR first, whose Q is then applied slice by slice."""
    rows, columns = wide.shape[-2:]
    packed, scales = _householder(_slices(wide.mT))
    values, vectors = be.svd(lax.collapse(_upper(packed), wide.ndim - 2, wide.ndim).mT)
    vectors = _times_q(be, packed, scales, vectors.reshape(*scales.shape, rows))
    vectors = lax.collapse(jnp.swapaxes(vectors, -3, -2), wide.ndim - 2, wide.ndim)
    return values, vectors[..., :columns, :]


def _times_q(be: Backend, packed: Array, scales: Array, top: Array) -> Array:
    """``Q @ top`` for the reduced Q, which a GPU would form one matrix at a time.

    For Householder vectors V, the full Q is ``I - V inv(T) V.mT``, where T is the upper triangle of
    ``V.mT V`` with its diagonal halved.
    """
    (p, n), used = packed.shape[-2:], (scales != 0)[..., None]
    reflectors = jnp.where(used, jnp.triu(packed, 1) + jnp.eye(p, n, dtype=top.dtype), 0)
    diagonal = jnp.eye(p, dtype=top.dtype) / jnp.where(used, scales[..., None], 1)
    upper = jnp.triu(reflectors @ reflectors.mT, 1) + diagonal
    moved = reflectors.mT @ (be.invert_upper(upper) @ (reflectors[..., :p] @ top))
    return jnp.concat([top, jnp.zeros_like(moved[..., p:, :])], axis=-2) - moved
