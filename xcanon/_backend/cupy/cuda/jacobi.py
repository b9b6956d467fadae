"""Launches jacobi.cu. cuSOLVER batches only up to 32 x 32, and makes the host wait."""

import math
from collections.abc import Iterator

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, empty
from .teams import TeamProgram, launch, stack


def decompose(
    kernels: Kernels, name: str, matrix: Array, *, with_vectors: bool = True
) -> tuple[Array, Array]:
    """`Backend.eigh` or `Backend.svd`, by `name`, in one launch. Both sides must fit a team."""
    *batch, n, p = matrix.shape
    count, values = math.prod(batch), empty((*batch, min(n, p)), matrix.dtype)
    vectors = empty((*batch, p, min(n, p)), matrix.dtype) if with_vectors else None
    launch(kernels, name, count, stack(matrix), count, n, p, values, vectors)
    return values, vectors


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """Matrices made from known values and vectors. A vector is known up to its sign."""
    p = width - 1
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((2, p, p))).Q
    values = np.arange(1, p + 1) / p
    matrix = cupy.asarray((vectors * values @ vectors.mT).astype(dtype))
    for name, order in ("eigh", slice(None)), ("svd", slice(None, None, -1)):
        found = decompose(kernels, name, matrix)
        yield from ((found[0], values[order]), (abs(found[1]), abs(vectors[..., order])))


PROGRAM = TeamProgram("jacobi.cu", _probe)
