"""Runs the kernels that pass over the rows of data sets."""

import math
from itertools import pairwise, product

import numpy as np

from ...base import Limits, RowMap
from ...trees import Array, DType, Tree
from ..threads import run_tasks
from . import passes, short_sets, tiny
from .dense import triangulate
from .distances import between
from .lanes import LINE
from .work import as_input, in_threads, padded, padded_size, read_only, spans, vectors

_PART = 4096
"""Rows that are summed in the data's own precision, before the core merges the sums."""


def _tile(p: int, dtype: DType) -> int:
    """Rows that stay in the first cache together."""
    return 128 if p * dtype.itemsize <= 2 * LINE else 64


def _columns(p: int, dtype: DType) -> Array:
    columns = padded(int(passes.REST) + 1, p, dtype, spare=1)
    columns[passes.SCALE] = 1
    return columns


def _map_as_inputs(row_map: RowMap, shape: tuple[int, ...], dtype: DType) -> list[Array]:
    """The shift, scale and mean, each in this shape."""
    steps = zip(row_map, (0, 1, 0), strict=False)
    return [as_input(step, shape, dtype, neutral) for step, neutral in steps]


def _moments(rows: Tree, row_map: RowMap | None, c: int, pooled: bool, gram: bool = True) -> Tree:
    """Counts, shifts, means and Gram matrices by parts. With a map the means are sums."""
    x, beside, weights, codes = rows
    (b, n, p), dtype, weighted, centre = x.shape, x.dtype, weights is not None, row_map is None
    q, matrix = 0 if beside is None else beside.shape[2], row_map and row_map.matrix
    m, squares = p + q if matrix is None else matrix.shape[-1], 1 if pooled else c
    inputs = (
        x,
        as_input(beside, (b, n, q), dtype),
        as_input(weights, (b, n, 1), dtype, 1)[:, :, 0],
        as_input(codes, (b, n), np.intp),
        *_map_as_inputs(row_map or RowMap(), (b, c, p + q), dtype),
        as_input(matrix, (b, p + q, 0 if matrix is None else m), dtype),
    )
    pieces = math.ceil(n / max(_PART, 16 * (c + squares * m)))
    pieces = pieces if gram or not centre else 1  # a running mean is accurate for any n
    span, tile, size = math.ceil(n / pieces), _tile(p + q, dtype), max(p + q, m)
    shapes = (c,), (c, m), (c, m), (squares, m * gram, m * gram)
    results = tuple(np.empty((b * pieces, *shape), dtype) for shape in shapes)

    def task(own: slice) -> None:
        lists = np.empty(span, np.intp), np.empty(c + 2, np.intp)
        tiles = [padded(tile + 4, size, dtype, spare=q > 0) for _ in range(2)]
        t = padded(1 if matrix is None else p + q, m, dtype)
        square, w = padded(padded_size(m, dtype), m, dtype), np.ones((1, tile + 1), dtype)
        work = *lists, _columns(size, dtype), w, *tiles, t, square
        passes.moments(inputs, results, (own.start, own.stop, span), weighted, centre, work)

    in_threads(task, b * pieces, span * (size + 4))
    count, *others = (own.reshape(b, pieces, *own.shape[1:]) for own in results)
    return count[..., None], *others


def part_moments(*rows: Array | None, groups: int, pooled: bool) -> Tree:
    return _moments(rows, None, groups, pooled)


def mapped_moments(*arrays: Tree, groups: int, pooled: bool, only: str | None) -> Tree:
    sums, gram = _moments(arrays[:-1], arrays[-1], groups, pooled, only != "sums")[2:]
    return sums, None if only == "sums" else gram


def centred_in_groups(x: Array, weights: Array | None, codes: Array, c: int) -> Tree:
    (b, n, p), span = x.shape, min(x.shape[1], 1024)
    found = _moments((x, None, weights, codes), None, c, True, gram=False)
    counts, shift, mean = (own[:, 0] for own in found[:3])
    weights = as_input(weights, (b, n, 1), x.dtype, 1)[:, :, 0]
    inputs, out = (
        (x, weights, as_input(codes, (b, n), np.intp), shift, mean),
        np.empty(x.shape, x.dtype),
    )

    def task(own: slice) -> None:
        passes.centre_in_groups(inputs, out, (own.start, own.stop, span))

    in_threads(task, b * math.ceil(n / span), span * p)
    return out, shift, mean, counts


def _map_inputs(x: Array, row_map: RowMap) -> tuple[Array, ...]:
    """What `passes.apply` reads, with the batch axes broadcast."""
    (n, p), dtype, (matrix, offset) = x.shape[-2:], x.dtype, row_map[3:]
    batch = np.broadcast_shapes(*(own.shape[:-2] for own in (x, *row_map) if own is not None))
    m = p if matrix is None else matrix.shape[-1]
    return (
        as_input(x, (*batch, n, p), dtype),
        *_map_as_inputs(row_map, (*batch, 1, p), dtype),
        as_input(matrix, (*batch, p, 0 if matrix is None else m), dtype),
        as_input(offset, (*batch, 1, 0 if offset is None else m), dtype),
    )


def _work_to_apply(p: int, m: int, dtype: DType) -> tuple[Array, ...]:
    tile = _tile(max(p, m), dtype)
    y, z, t = (padded(*shape, dtype) for shape in [(tile + 3, p), (tile + 3, m), (p, m)])
    return np.arange(tile), _columns(max(p, m), dtype), y, z, t


def _tiny_product(left: Array, right: Array) -> Array:
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    stacks = [as_input(own, (*batch, *own.shape[-2:]), left.dtype) for own in (left, right)]
    left, right = (own.reshape(-1, *own.shape[-2:]) for own in stacks)
    out = np.empty((len(left), left.shape[1], right.shape[2]), left.dtype)
    in_threads(
        lambda own: tiny.product((left[own], right[own]), out[own]), len(out), out[0].size + 16
    )
    return out.reshape(*batch, *out.shape[1:])


def mapped_rows(x: Array, row_map: RowMap, *, lengths: bool) -> Array:
    matrix, plain = row_map.matrix, not lengths and sum(step is not None for step in row_map) == 1
    if (
        plain
        and matrix is not None
        and x.shape[-2] * math.prod(matrix.shape[-2:]) <= tiny.MOST_TERMS
    ):
        return _tiny_product(x, matrix)
    arrays = _map_inputs(x, row_map)
    *batch, n, p = arrays[0].shape
    b, m, span = math.prod(batch), arrays[4].shape[-1] or p, min(n, max(1024, 4 * p))
    inputs = tuple(own.reshape(b, *own.shape[-2:]) for own in arrays)
    out = np.empty((b, n, 1 if lengths else m), x.dtype)

    def task(own: slice) -> None:
        passes.apply(
            inputs, out, (own.start, own.stop, span), lengths, _work_to_apply(p, m, x.dtype)
        )

    in_threads(task, b * math.ceil(n / span), span * (max(p, m) + 4))
    return out.reshape((*batch, n) if lengths else (*batch, n, m))


def rows_within(x: Array, *, limit: float) -> Array:
    stack = x.reshape(-1, *x.shape[-2:])
    (b, n, p), out = stack.shape, np.ones(stack.shape[:2], bool)
    span = min(n, 128)

    def task(own: slice) -> None:
        passes.rows_within((stack,), out, (own.start, own.stop, span), limit)

    in_threads(task, b * math.ceil(n / span), span * p // 4 + 1)
    return out.reshape(x.shape[:-1])


def block_triangles(x: Array, row_map: RowMap) -> Array:
    """Each block is reduced under the triangle of those before. NumPy's QR would hold the GIL."""
    (sets, n, p), block = x.shape, max(256, 4 * x.shape[2])
    steps = _map_inputs(x, row_map)[1:]
    parts = spans(n, p, 2 * block)
    out = np.empty((sets, len(parts), p, p), x.dtype)

    def task(index: int) -> None:
        at, part = divmod(index, len(parts))
        rows, own = x[at : at + 1, parts[part]], [step[at : at + 1] for step in steps]
        work, y = _work_to_apply(p, p, x.dtype), np.empty((1, 2 * block, p), x.dtype)
        table = padded(p + 2 * block, p, np.float64, spare=1)
        reflectors = np.zeros((p + 1, p + 2 * block))
        starts = range(0, rows.shape[1] - block + 1, block)  # the last block takes what is left
        for start, stop in pairwise([*starts, rows.shape[1]]):
            passes.apply((rows[:, start:stop], *own), y, (0, 1, stop - start), False, work)
            table[p : p + stop - start, :p] = y[0, : stop - start]
            triangulate(table, p + stop - start, p, reflectors)
        out[at, part] = np.triu(table[:p, :p])

    run_tasks(task, sets * len(parts))
    return out.reshape(sets, -1, p)


def basis(x: Array, limits: Limits, *, orient: bool, gain: float) -> Tree:
    """All three steps in one kernel, for data sets that stay in cache side by side."""
    (sets, n, p), lanes = x.shape, LINE // x.itemsize
    if sets < lanes or n * p * max(p, 8) > 2**16 or n > 2**11 or p > 16:
        return None
    # Whole fours of columns, and one more so that rows spread over the cache.
    flat, width = x.reshape(sets, n * p), 4 * math.ceil(p / 4) + 1
    out, needs_fallback = np.empty(flat.shape, x.dtype), np.empty(sets, bool)

    def task(own: slice) -> None:
        sizes = n, n, p + 1, p, short_sets.BIAS + 1, 2
        work = *(vectors(rows, width, x.dtype) for rows in sizes), vectors(lanes, 1, x.dtype)[:, 0]
        arrays = read_only(flat[own]), out[own], needs_fallback[own]
        short_sets.short_sets(*arrays, p, limits, orient, float(gain), *work)

    in_threads(task, sets, n * p, lanes)
    return out.reshape(x.shape), needs_fallback


def distances(a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool) -> Array:
    (sets, n, k), m = a.shape, b.shape[1]
    arrays = [read_only(array) for array in (a, b, slack_a, slack_b)]
    out = np.empty((sets, n, m), a.dtype)
    shares = list(product(spans(sets, n * m), spans(n, m, 64)))
    height = min(math.ceil(m * a.itemsize / LINE), max(1, 2**12 // (k + 1)))

    def task(index: int) -> None:
        span, rows = shares[index]
        panel = vectors(height, k + 1, a.dtype)
        between(*(array[span] for array in arrays), root, out[span], rows.start, rows.stop, panel)

    run_tasks(task, len(shares))
    return out
