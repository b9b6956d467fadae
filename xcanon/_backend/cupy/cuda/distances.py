"""Launches distances.cu."""

from collections.abc import Iterator

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for, contiguous, empty

_THREADS, _HEIGHT, _BREADTH = 256, 64, 128


def distances(a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool) -> Array | None:
    """The twin of `summed_differences`, in one launch."""
    kernels = PROGRAM.load(a.dtype)
    return kernels and _run(kernels, a, b, slack_a, slack_b, root)


def _run(kernels: Kernels, a: Array, b: Array, slack_a: Array, slack_b: Array, root: bool) -> Array:
    (sets, n, k), m = a.shape, b.shape[1]
    out = empty((sets, n, m), a.dtype)
    if min(n, m) < 32 or n * m < 2048:
        name, blocks = "by_entry", blocks_for(out.size, _THREADS)
    else:
        name, blocks = "by_tile", sets * blocks_for(n, _HEIGHT) * blocks_for(m, _BREADTH)
    arrays = contiguous(a, b, slack_a, slack_b)
    kernels.launch(name, blocks, _THREADS, *arrays, sets, n, m, k, root, out)
    return out


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    for n in (5, 70):
        z = np.random.default_rng(0).standard_normal((2, n, 19)).astype(dtype)
        rows, slack = cupy.asarray(z), cupy.asarray(np.zeros((2, n), dtype))
        expected = np.linalg.norm(z[:, :, None] - z[:, None], axis=-1)
        yield _run(kernels, rows, rows, slack, slack, True), expected


PROGRAM = Program("distances.cu", _probe)
