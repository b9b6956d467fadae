"""Launches householder.cu. CuPy's own QR takes the matrices of a stack one at a time."""

import math
from collections.abc import Iterator

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, blocks_for, empty
from .teams import TeamProgram, launch, stack


def qr_r(kernels: Kernels, matrix: Array) -> Array:
    """`Backend.qr_r`. Tall matrices are reduced in panels, and then their triangles (TSQR)."""
    *batch, n, p = matrix.shape
    count = math.prod(batch)
    if n <= kernels.width:
        upper = empty((*batch, min(n, p), p), matrix.dtype)
        launch(kernels, "short_qr", count, stack(matrix), count, n, p, upper)
        return upper
    # Rounding grows with the length of a panel, and the number of launches with their count.
    panels = blocks_for(n, max(256, 16 * kernels.width))
    upper = empty((*batch, panels * p, p), matrix.dtype)
    sizes = count, n, p, panels, blocks_for(n, panels)
    launch(kernels, "tall_qr", count * panels, stack(matrix), *sizes, upper)
    return upper if panels == 1 else qr_r(kernels, upper)


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """R is known up to the signs of its rows."""
    for shape in (2, width - 1, width + 3), (2, width + 40, width - 1):
        matrix = np.random.default_rng(0).standard_normal(shape).astype(dtype)
        yield abs(qr_r(kernels, cupy.asarray(matrix))), abs(np.linalg.qr(matrix).R)


PROGRAM = TeamProgram("householder.cu", _probe, uses=("reflections.cuh",))
