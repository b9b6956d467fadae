"""Launches small_matrices.cu. CuPy's own QR loops over a stack, and its inverse pivots by units."""

import math
from collections.abc import Iterator

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for

LARGEST = 32
"""A warp has a lane for each column."""

_THREADS = 128
_PANEL = 128
"""Taller matrices are reduced in panels of this many rows (TSQR)."""


def load(matrix: Array) -> Kernels | None:
    """The kernels, if this stack's smaller side is small enough for them."""
    return PROGRAM.load(matrix.dtype) if matrix.size and min(matrix.shape[-2:]) <= LARGEST else None


def _launch(
    kernels: Kernels, name: str, matrix: Array, sizes: tuple[int, ...], *out: Array
) -> None:
    count = math.prod(matrix.shape[:-2])
    lanes = min(1 << (matrix.shape[-1] - 1).bit_length(), LARGEST)
    blocks = blocks_for(count * lanes, _THREADS)
    kernels.launch(name, blocks, _THREADS, matrix, count, *sizes, lanes, *out)


def of_square(kernels: Kernels, name: str, matrix: Array) -> Array:
    """The result of the kernel "cholesky" or "invert_upper"."""
    out = cupy.empty(matrix.shape, matrix.dtype)
    _launch(kernels, name, cupy.ascontiguousarray(matrix), matrix.shape[-1:], out)
    return out


def qr_r(kernels: Kernels, matrix: Array) -> Array:
    """R of the reduced QR factorisation."""
    *batch, n, p = matrix.shape
    if n <= _PANEL:
        work = matrix.copy(order="C")
        _launch(kernels, "householder", work, (n, p))
        return work[..., : min(n, p), :]
    panels = blocks_for(n, _PANEL)
    work = cupy.zeros((*batch, panels * _PANEL, p), matrix.dtype)
    work[..., :n, :] = matrix
    work = work.reshape(*batch, panels, _PANEL, p)
    _launch(kernels, "householder", work, (_PANEL, p))
    return qr_r(kernels, work[..., :p, :].reshape(*batch, panels * p, p))


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    matrix = np.random.default_rng(0).standard_normal((3, 20, 5)).astype(dtype)
    gram = matrix.mT @ matrix
    upper = np.linalg.cholesky(gram).mT
    yield of_square(kernels, "cholesky", cupy.asarray(gram)), upper
    yield of_square(kernels, "invert_upper", cupy.asarray(upper)), np.linalg.inv(upper)
    yield qr_r(kernels, cupy.asarray(matrix)), np.linalg.qr(matrix, mode="r")


PROGRAM = Program("small_matrices.cu", _probe)
