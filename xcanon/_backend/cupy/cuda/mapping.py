"""Launches mapping.cu."""

import math
from collections.abc import Iterator

import cupy
import numpy as np

from ...base import RowMap
from ...trees import Array, DType
from .runtime import Kernels, blocks_for, empty
from .teams import TeamProgram, launch, stack, struct

_HEIGHT = 128
"""Rows for one team: enough to repay loading the matrix."""


def mapped_rows(x: Array, row_map: RowMap, *, lengths: bool) -> Array | None:
    """The twin of `mapped_rows`, in one launch. Nothing is copied or expanded."""
    *centring, matrix, offset = row_map
    steps = [step for step in (*centring, offset) if step is not None]
    if matrix is None or any(
        part.dtype != x.dtype or part.ndim < 2 for part in (x, *steps, matrix)
    ):
        return None
    if not matrix.size or matrix.shape[-2] != x.shape[-1] or any(s.shape[-2] != 1 for s in steps):
        return None
    kernels = PROGRAM.load_for(x, max(matrix.shape[-2:]))
    return kernels and _run(kernels, x, row_map, lengths)


def _run(kernels: Kernels, x: Array, row_map: RowMap, lengths: bool) -> Array:
    batch = np.broadcast_shapes(*(part.shape[:-2] for part in (x, *row_map) if part is not None))
    sets, (n, p), k = math.prod(batch), x.shape[-2:], row_map.matrix.shape[-1]  # type: ignore[union-attr]
    out = empty((*batch, n) if lengths else (*batch, n, k), x.dtype)
    rows, *steps = (stack(part, batch) for part in (x, *row_map))
    parts = blocks_for(n, _HEIGHT)
    sizes = sets, n, p, k, parts, min(n, _HEIGHT), lengths
    launch(kernels, "mapped_rows", sets * parts, rows, struct(*steps), *sizes, out)
    return out


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    rng, p = np.random.default_rng(0), width - 1
    shapes = (2, _HEIGHT + 3, p), (2, 1, p), (1, p), (2, 1, p), (p, width)
    x, shift, scale, mean, matrix = arrays = [rng.random(shape).astype(dtype) for shape in shapes]
    expected = ((x - shift) * scale - mean) @ matrix
    rows, *steps = map(cupy.asarray, arrays)
    yield (
        _run(kernels, rows, RowMap(*steps)._replace(offset=steps[3][:1]), False),
        expected + matrix[0],
    )
    yield _run(kernels, rows, RowMap(*steps), True), np.vecdot(expected, expected)


PROGRAM = TeamProgram("mapping.cu", _probe, uses=("tiles.cuh",))
