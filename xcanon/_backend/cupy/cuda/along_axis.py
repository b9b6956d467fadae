"""Launches along_axis.cu.

CuPy's own reductions are several times slower on short lines, and give a long one a single thread
block. Its sort takes dozens of launches, however short the lines are.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for, empty
from .teams import by_value

_THREADS = 256
_ENOUGH = 2**18
"""Threads that fill a card."""
_LONG = 2**12
"""Terms beyond which a line is cut into parts, if there are too few lines."""
_SORTED = 2**10
"""The longest line that is sorted by counting, which takes n² comparisons."""

_OF_PARTS = {"squares": "sum", "count_nonzero": "sum", "within": "all"}
"""The reduction that joins the results of a line's parts, where it is another one."""

Axes = int | tuple[int, ...] | None


class _Lines(NamedTuple):
    """The kernels' `Lines`."""

    lines: int
    middle: int
    inner: int
    outer_step: int
    middle_step: int
    inner_step: int
    n: int
    step: int


class _Launch(NamedTuple):
    blocks: int
    arguments: tuple[Array, Array]
    parts: int
    shape: tuple[int, ...]


def reduce(
    name: str, x: Array, axis: Axes = None, keepdims: bool = False, limit: float = 0.0
) -> Array | None:
    """The reduction of this name, in one launch or two. None if the kernels cannot take x."""
    kernels = _kernels_for(x)
    return kernels and _reduce(kernels, name, x, axis, keepdims, limit)


def sort(x: Array, axis: int, *, order: bool) -> Array | None:
    """The sorted entries or their `order`, in one launch. None if the kernel cannot take x."""
    kernels = _kernels_for(x)
    return _sort(kernels, x, axis, order) if kernels and x.shape[axis] <= _SORTED else None


def _kernels_for(x: Array) -> Kernels | None:
    suits = isinstance(x, cupy.ndarray) and x.ndim and 0 < x.size < 2**32 and x.dtype.char in "fdl?"
    return PROGRAM.load(x.dtype) if suits else None


def _reduce(
    kernels: Kernels, name: str, x: Array, axis: Axes, keepdims: bool, limit: float
) -> Array | None:
    if (launch := _plan(x.shape, x.strides, x.itemsize, axis, keepdims)) is None:
        return None
    blocks, arguments, parts, shape = launch
    out = empty(shape if parts == 1 else (*shape, parts), _result_type(name, x.dtype))
    kernels.launch(name + "_along", blocks, _THREADS, x, *arguments, np.float64(limit), out)
    return out if parts == 1 else reduce(_OF_PARTS.get(name, name), out, -1)


def _result_type(name: str, dtype: DType) -> DType:
    if name in ("any", "all", "within"):
        return np.bool_
    return (
        dtype
        if name in ("max", "min") or (dtype.kind == "f" and name != "count_nonzero")
        else np.int64
    )


@lru_cache(maxsize=4096)
def _plan(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, axis: Axes, keepdims: bool
) -> _Launch | None:
    axes = np.lib.array_utils.normalize_axis_tuple(
        range(len(shape)) if axis is None else axis, len(shape)
    )
    if (lines := _lines(shape, strides, itemsize, axes)) is None:
        return None
    count, n = lines.lines, lines.n
    # Threads share a line where they then read neighbouring entries, or would otherwise be few.
    shared = (
        count == 1
        or abs(lines.step) < abs(lines.inner_step)
        or (n <= _LONG and count < _ENOUGH // 32)
    )
    log2_lanes = min(5, ((n - 1) // 8).bit_length()) if shared else 0
    parts = 1 if n <= _LONG else max(1, min(min(n // 32, _ENOUGH // count) >> log2_lanes, _LONG))
    height = blocks_for(n, parts)
    parts = blocks_for(n, height)
    kept = [
        1 if at in axes else size for at, size in enumerate(shape) if keepdims or at not in axes
    ]
    arguments = by_value(lines, np.int64), by_value((parts, height, log2_lanes), np.int64)
    return _Launch(blocks_for(count * parts << log2_lanes, _THREADS), arguments, parts, tuple(kept))


def _lines(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, axes: tuple[int, ...]
) -> _Lines | None:
    """None unless `axes` can be taken as one, and the others as three."""
    pairs = [(size, stride // itemsize) for size, stride in zip(shape, strides, strict=True)]
    along = _merged(sorted((pairs[at] for at in axes), key=lambda pair: -abs(pair[1])))
    others = _merged([pair for at, pair in enumerate(pairs) if at not in axes])
    if len(along) > 1 or len(others) > 3:
        return None
    sizes, steps = zip(*[(1, 0)] * (3 - len(others)), *others, strict=True)
    return _Lines._make((math.prod(sizes), *sizes[1:], *steps, *(along or [(1, 0)])[0]))


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The lengths and steps of the fewest axes that visit the same entries in the same order."""
    merged: list[tuple[int, int]] = []
    for size, step in axes:
        if merged and merged[-1][1] == size * step:
            merged[-1] = merged[-1][0] * size, step
        elif size > 1:
            merged.append((size, step))
    return merged


def _sort(kernels: Kernels, x: Array, axis: int, order: bool) -> Array | None:
    if axis not in (-1, x.ndim - 1):
        out = _sort(kernels, cupy.moveaxis(x, axis, -1), -1, order)
        return None if out is None else cupy.moveaxis(out, -1, axis)
    if (lines := _lines(x.shape, x.strides, x.itemsize, (x.ndim - 1,))) is None:
        return None
    out = empty(x.shape, np.int64 if order else x.dtype)
    results = (None, out) if order else (out, None)
    given = x, by_value(lines, np.int64)
    kernels.launch("sort_along", blocks_for(x.size, _THREADS), _THREADS, *given, *results)
    return out


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    x = np.random.default_rng(0).integers(-2, 3, (3, 70, 5)).astype(dtype)
    sent = cupy.asarray(x)
    for name in ("sum", "max", "count_nonzero", "all"):
        for axis in (1, 2):
            yield _reduce(kernels, name, sent, axis, False, 0.0), getattr(np, name)(x, axis)
    yield _sort(kernels, sent, 1, True), np.argsort(x, 1, stable=True)


PROGRAM = Program("along_axis.cu", _probe)
