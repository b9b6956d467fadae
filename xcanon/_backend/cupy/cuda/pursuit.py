"""Launches pursuit.cu."""

from collections.abc import Iterator

import cupy
import numpy as np

from ...trees import Array, DType, Tree
from .runtime import Kernels, Program, contiguous, empty


def pursue(z: Array, used: Array, starts: Array, table: Array, *, steps: int) -> Tree:
    """The twin of `xcanon._outliers.splits.pursue`, in one launch."""
    kernels = PROGRAM.load(z.dtype)
    return kernels and _run(kernels, z, used, starts, table, steps)


def _run(kernels: Kernels, z: Array, used: Array, starts: Array, table: Array, steps: int) -> Tree:
    (b, n, k), directions = z.shape, len(table)
    work = empty((b, directions, 2, n), z.dtype)
    found = starts.copy(), *(empty((b, directions, 1), z.dtype) for _ in range(2))
    arrays = contiguous(z, used, table)
    kernels.launch("pursue", b * directions, 32, *arrays, n, k, directions, steps, work, *found)
    return found


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """A quarter of the rows lie apart along the first axis, and a start near it splits them off."""
    z = np.random.default_rng(0).standard_normal((1, 80, 3))
    apart = np.arange(80) < 20
    z[:, apart, 0] += 30
    z = (z - z.mean(axis=1)) / z.std(axis=1)
    given = z, np.ones((1, 80)), [[[1, 0.3, 0.3]]], [[0.7, 1.2, 1, 0.75, -9, 0.7]]
    z_there, used, starts, table = (cupy.asarray(each, dtype) for each in given)
    expected = z[:, apart].sum(axis=1, keepdims=True) / 80, 0.25, 0.0
    yield from zip(_run(kernels, z_there, used, starts, table, 3), expected, strict=True)


PROGRAM = Program("pursuit.cu", _probe)
