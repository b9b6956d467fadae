"""Launches cholesky.cu. CuPy's own Cholesky hides a failure, and its inverse pivots by units."""

import math
from collections.abc import Iterator

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, empty
from .teams import TeamProgram, launch, stack


def cholesky(kernels: Kernels, gram: Array) -> tuple[Array, Array]:
    """`Backend.cholesky`, in one launch."""
    count, results = (
        math.prod(gram.shape[:-2]),
        [empty(gram.shape, gram.dtype) for _ in range(2)],
    )
    launch(kernels, "cholesky", count, stack(gram), count, gram.shape[-1], *results)
    return results[0], results[1]


def invert_upper(kernels: Kernels, upper: Array) -> Array:
    """`Backend.invert_upper`, in one launch."""
    count, inverse = math.prod(upper.shape[:-2]), empty(upper.shape, upper.dtype)
    launch(kernels, "invert_upper", count, stack(upper), count, upper.shape[-1], inverse)
    return inverse


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    rows = np.random.default_rng(0).standard_normal((3, 4 * width, width - 1)).astype(dtype)
    gram = rows.mT @ rows
    upper = np.linalg.cholesky(gram).mT
    inverse = np.linalg.inv(upper)
    yield from zip(cholesky(kernels, cupy.asarray(gram)), (upper, inverse), strict=True)
    yield invert_upper(kernels, cupy.asarray(upper)), inverse


PROGRAM = TeamProgram("cholesky.cu", _probe, uses=("triangles.cuh",))
