"""JAX: factorisations of stacks of matrices, in the form that suits each kind of device."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax

from ..base import Backend
from ..trees import Array, Tree
from .batches import one_at_a_time

BATCHED_SIDE = 32
"""cuSOLVER takes a stack's SVDs together only if neither side is longer than this."""


def each_matrix(function: Callable[[Array], Tree], stack: Array) -> Tree:
    """Call LAPACK one matrix at a time on a CPU, under vmap too. A GPU gets the whole stack.

    JAX 0.10 shares a batch among its own threads, and two such calls can wait for each other.
    """
    return lax.platform_dependent(stack, cpu=partial(one_at_a_time, function), default=function)


def cholesky(gram: Array) -> tuple[Array, Array]:
    # The transposes cost nothing: they match LAPACK's order of storage.
    upper = lax.linalg.cholesky(gram.mT, symmetrize_input=False).mT
    return upper, invert_upper(upper)


def qr_r(matrix: Array) -> Array:
    return each_matrix(_triangle, matrix)


def invert_upper(upper: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(upper.shape[-1], dtype=upper.dtype), upper.shape)
    return lax.linalg.triangular_solve(upper.mT, identity.mT, lower=True).mT


def _triangle(matrix: Array) -> Array:
    # With mode="r", JAX also emits the call that forms Q, and leaves XLA to drop it.
    packed, _ = jnp.linalg.qr(matrix, mode="raw")
    return jnp.triu(packed.mT[..., : min(matrix.shape[-2:]), :])


def singular_values(be: Backend, matrix: Array) -> Array:
    # JAX sets aside a square of each side, even for the values alone.
    if matrix.shape[-2] != matrix.shape[-1]:
        matrix = be.qr_r(matrix if matrix.shape[-2] > matrix.shape[-1] else matrix.mT)
    return each_matrix(jnp.linalg.svdvals, matrix)


def svd(be: Backend, matrix: Array) -> tuple[Array, Array]:
    """By way of the small square, since a GPU takes a larger SVD one matrix at a time."""
    rows, columns = matrix.shape[-2:]
    if rows >= columns:
        square = be.qr_r(matrix) if rows > max(columns, BATCHED_SIDE) else matrix
        return each_matrix(partial(Backend.svd, be), square)
    packed, scales = each_matrix(lambda wide: tuple(jnp.linalg.qr(wide.mT, mode="raw")), matrix)
    values, vectors = svd(be, jnp.tril(packed[..., :rows]))
    # A GPU forms Q one matrix at a time too. For Householder vectors V it is I - V inv(T) V.mT,
    # where T is the upper triangle of V.mT V with its diagonal halved.
    used, identity = (scales != 0)[..., None], jnp.eye(rows, dtype=matrix.dtype)
    reflectors = jnp.where(
        used, jnp.triu(packed, 1) + jnp.eye(rows, columns, dtype=matrix.dtype), 0
    )
    upper = jnp.triu(reflectors @ reflectors.mT, 1) + identity / jnp.where(
        used, scales[..., None], 1
    )
    moved = reflectors.mT @ (be.invert_upper(upper) @ (reflectors[..., :rows] @ vectors))
    padding = jnp.zeros_like(moved[..., rows:, :])
    return values, jnp.concat([vectors, padding], axis=-2) - moved
