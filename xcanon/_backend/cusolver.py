"""Keeps stacks of matrices within the sizes that CUDA's libraries take at once."""

import math
from collections.abc import Callable

from . import elimination
from .base import Backend
from .trees import Array, Tree

_EIGH_ENTRIES = 2**20
"""Matrix entries in one call of cuSOLVER's batched `eigh`, whose workspace has a 32-bit size."""


def eigh_in_parts(be: Backend, symmetric: Array) -> tuple[Array, Array]:
    """`Backend.eigh`. One call of cuSOLVER is reported to fail above about 32,000 matrices."""
    xp, (*batch, size, _) = be.xp, symmetric.shape
    count, step = math.prod(batch), min(max(_EIGH_ENTRIES // max(size * size, 1), 2**10), 2**14)
    if count <= step:
        return Backend.eigh(be, symmetric)
    stack = xp.reshape(symmetric, (count, size, size))
    parts = [Backend.eigh(be, stack[at : at + step]) for at in range(0, count, step)]
    values, vectors = (xp.concat(part) for part in zip(*parts, strict=True))
    return xp.reshape(values, (*batch, size)), xp.reshape(vectors, symmetric.shape)


def small_square(be: Backend, matrix: Array) -> Array:
    """A square with the same singular values, as large as the matrix's shorter side."""
    n, p = matrix.shape[-2:]
    return matrix if n == p else be.qr_r(matrix if n > p else matrix.mT)


def svd_of_small_square(be: Backend, matrix: Array, svd: Callable[[Array], Tree]) -> Tree:
    """`Backend.svd`, from an `svd` that is handed only squares as large as the shorter side."""
    n, p = matrix.shape[-2:]
    if n >= p:
        return svd(small_square(be, matrix))
    q, r = elimination.qr(be, matrix.mT)
    values, vectors = svd(r.mT)
    return values, q @ vectors
