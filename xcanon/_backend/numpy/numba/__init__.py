"""Shares work among threads for the Numba kernels in this folder."""

import math
from itertools import pairwise, product

import numpy as np

from ...base import Limits, RowMap
from ...trees import Array, DType
from ..threads import borrowed_threads, run_tasks, thread_count
from . import basis as kernels
from . import passes, wide
from .dense import triangulate
from .distances import between
from .lanes import LINE

_TASK = 2**19
"""Numbers in one thread's task: a few huge pages, so that two threads seldom wait for one."""

_ROWS = kernels.SCALE + 1
"""In the table `columns`."""

_FEW = 28
"""With more variables than this, lanes do better to run along a row."""

_TILE = 64
"""Rows of a data set with many variables that are taken at once."""


def _vectors(rows: int, columns: int, dtype: DType) -> Array:
    """A matrix of zero vectors, each on a cache line of its own."""
    raw = np.zeros((rows * columns + 1) * LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start - LINE].view(dtype).reshape(rows, columns, -1)


def _matrix(rows: int, columns: int, dtype: DType) -> Array:
    """Zeros, in rows of whole pairs of vectors, and one more so that they spread over the cache."""
    pairs = math.ceil(columns * np.dtype(dtype).itemsize / (2 * LINE))
    return _vectors(rows, 2 * pairs + 1, dtype).reshape(rows, -1)


def _padded(p: int) -> int:
    """Columns for p variables: whole fours, and one more so that rows spread over the cache."""
    return 4 * math.ceil(p / 4) + 1


def _spans(length: int, cost: int, at_least: int) -> list[slice]:
    """Equal shares of an axis, none shorter than `at_least` unless the axis is."""
    count = max(1, min(max(2, length * cost // _TASK), length // at_least))
    if count < 16:  # few shares come out even among threads only as a power of 2
        count = 2 ** (count.bit_length() - 1)
    return [slice(*ends) for ends in pairwise(length * at // count for at in range(count + 1))]


def _read_only(array: Array) -> Array:
    """One layout for every input, so that a kernel is compiled once."""
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


def basis(x: Array, limits: Limits, *, orient: bool, gain: float) -> tuple[Array, Array] | None:
    """`Backend.fused_basis`."""
    (sets, n, p), lanes = x.shape, LINE // x.itemsize
    with borrowed_threads() as blas_limits:
        threads = thread_count(blas_limits)
        # Fewer data sets are better shared by rows. Longer ones would give a sum too many terms.
        in_turn = x.size >= _TASK and sets >= min(threads, 8) and n <= 2**13 and p >= lanes
        # Side by side, data sets must stay in cache together.
        numbers, variables = (2**13, _FEW) if in_turn else (2**15, 80)
        if sets >= lanes and n * p <= numbers and n <= 2**11 and p <= variables:
            return _side_by_side(x, limits, orient, float(gain))
        return _in_turn(x, limits, orient, float(gain)) if in_turn else None


def _side_by_side(x: Array, limits: Limits, orient: bool, gain: float) -> tuple[Array, Array]:
    sets, n, p = x.shape
    lanes, padded = LINE // x.itemsize, _padded(p)
    flat = x.reshape(sets, n * p)
    out, needs_fallback = np.empty(flat.shape, x.dtype), np.empty(sets, bool)
    spans = _spans(sets, n * p, lanes)

    def task(index: int) -> None:
        span = spans[index]
        work = [_vectors(rows, padded, x.dtype) for rows in (n, n, p + 1, p, _ROWS, 2)]
        arrays = _read_only(flat[span]), out[span], needs_fallback[span]
        square = _vectors(lanes, 1, x.dtype)[:, 0]
        kernels.short_sets(*arrays, p, limits, orient, gain, *work, square)

    run_tasks(task, len(spans))
    return out.reshape(x.shape), needs_fallback


def _work_in_turn(p: int, dtype: DType) -> list[Array]:
    """The work space of `wide`: table, t, columns, y and z."""
    lanes = LINE // dtype.itemsize
    size = lanes * math.ceil(p / lanes)
    shapes = (size, 2 * size), (size, size), (_ROWS, size), (_TILE, size), (_TILE, size)
    return [_matrix(rows, columns, dtype) for rows, columns in shapes]


def _in_turn(x: Array, limits: Limits, orient: bool, gain: float) -> tuple[Array, Array]:
    sets, n, p = x.shape
    out, needs_fallback = np.empty(x.shape, x.dtype), np.empty(sets, bool)
    spans = _spans(sets, n * p, 1)

    def task(index: int) -> None:
        span = spans[index]
        arrays = _read_only(x[span]), out[span], needs_fallback[span]
        work = *_work_in_turn(p, x.dtype), _matrix(p + 1, p, x.dtype)
        wide.wide_sets(*arrays, limits, orient, gain, *work)

    run_tasks(task, len(spans))
    return out, needs_fallback


def _packed(x: Array, row_map: RowMap) -> Array:
    """The `maps` that the passes take."""
    sets, _, p = x.shape
    maps = np.zeros((sets, 3 + p, p), x.dtype)
    for part, step, neutral in zip(
        np.split(maps, [1, 2, 3], axis=1), row_map, (0, 1, 0, np.eye(p)), strict=True
    ):
        part[:] = neutral if step is None else step
    return maps


def moments(x: Array, row_map: RowMap) -> tuple[Array, Array]:
    """`Backend.fused_moments`."""
    sets, n, p = x.shape
    maps, mapped = _packed(x, row_map), row_map.matrix is not None
    triangular = mapped and not np.tril(maps[:, 3:], -1).any()
    spans = _spans(n, p, max(_TASK // 4 // p, 6 * p, n // 256))  # each has a sum of its own
    shares = list(product(_spans(sets, n * p, 1), enumerate(spans)))
    sums = np.zeros((len(spans), sets, p + 1, p))

    def task(index: int) -> None:
        own, (at, rows) = shares[index]
        arrays = _read_only(x[own, rows]), maps[own], mapped, triangular, sums[at, own]
        if p > _FEW:
            wide.sum_moments(*arrays, *_work_in_turn(p, x.dtype))
        else:
            tile = max(16, 256 // _padded(p))
            work = [_vectors(size, _padded(p), x.dtype) for size in (tile, tile, p + 1, p, _ROWS)]
            passes.sum_moments(*arrays, *work)

    run_tasks(task, len(shares))
    total = sums.sum(axis=0).astype(x.dtype)
    return total[:, p:], total[:, :p] + np.triu(total[:, :p], 1).mT


def _work_to_apply(x: Array) -> tuple[Array, Array]:
    p = x.shape[-1]
    return _vectors(math.ceil(p * x.itemsize / LINE), p, x.dtype), np.empty((4, p), x.dtype)


def apply(x: Array, row_map: RowMap) -> Array:
    """`Backend.fused_apply`."""
    sets, n, p = x.shape
    maps, out = _packed(x, row_map), np.empty(x.shape, x.dtype)
    shares = list(product(_spans(sets, n * p, 1), _spans(n, p, _TASK // 4 // p)))

    def task(index: int) -> None:
        own, rows = shares[index]
        passes.apply(_read_only(x[own, rows]), maps[own], rows.start, out[own], *_work_to_apply(x))

    run_tasks(task, len(shares))
    return out


def tsqr(x: Array, row_map: RowMap) -> Array:
    """`Backend.fused_tsqr`. A block of rows is reduced under the triangle of those before."""
    sets, n, p = x.shape
    maps, block = _packed(x, row_map), max(256, 4 * p)
    spans = _spans(n, p, 2 * block)
    out = np.empty((sets, len(spans), p, p), x.dtype)

    def task(index: int) -> None:
        at, part = divmod(index, len(spans))
        rows, own = x[at : at + 1, spans[part]], maps[at : at + 1]
        work, y = _work_to_apply(x), np.empty((1, 2 * block, p), x.dtype)
        table, reflectors = _matrix(p + 2 * block, p, np.float64), np.zeros((p + 1, p + 2 * block))
        starts = range(0, rows.shape[1] - block + 1, block)  # the last block takes what is left
        for start, stop in pairwise([*starts, rows.shape[1]]):
            passes.apply(_read_only(rows[:, start:stop]), own, 0, y, *work)
            table[p : p + stop - start, :p] = y[0, : stop - start]
            triangulate(table, p + stop - start, p, reflectors)
        out[at, part] = np.triu(table[:p, :p])

    run_tasks(task, sets * len(spans))
    return out.reshape(sets, -1, p)


def distances(a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool) -> Array:
    """`Backend.fused_distances`."""
    (sets, n, k), m = a.shape, b.shape[1]
    arrays = [_read_only(array) for array in (a, b, slack_a, slack_b)]
    out = np.empty((sets, n, m), a.dtype)
    shares = list(product(_spans(sets, n * m, 1), _spans(n, m, 64)))
    vectors = min(math.ceil(m * a.itemsize / LINE), max(1, 2**12 // (k + 1)))

    def task(index: int) -> None:
        span, rows = shares[index]
        panel = _vectors(vectors, k + 1, a.dtype)
        between(*(array[span] for array in arrays), root, out[span], rows.start, rows.stop, panel)

    run_tasks(task, len(shares))
    return out


def qr_r(stack: Array) -> Array:
    """`Backend.qr_r`, for no more rows than columns. Like NumPy's, it works in float64."""
    sets, n, p = stack.shape
    out = np.empty(stack.shape, stack.dtype)

    def task(at: int) -> None:
        table = _matrix(n, p, np.float64)
        table[:, :p] = stack[at]
        triangulate(table, n, p, np.zeros((n + 1, n)))
        out[at] = np.triu(table[:, :p])

    run_tasks(task, sets)
    return out
