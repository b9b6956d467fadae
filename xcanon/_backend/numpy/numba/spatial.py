"""Spatial ranks: each row's mean direction from all the rows. Lanes run along the other rows.

Rows are transformed once, and subtracted afterwards. That loses digits for a pair that is close
beside its distance from the anchor, so such a pair is subtracted first, as in the twin.
"""

import math
from itertools import product

import numpy as np

from ...trees import Array, Tree
from ..threads import run_tasks
from .compiling import kernel, strided_kernel
from .lanes import add_product, entry, if_less, lane_count, load, splat, sqrt, store, total
from .work import padded, spans

_SHARE, _SIZE, _PULL = range(3)
"""Rows of the work space: each row's share, its squared length, and its share over its distance."""


def spatial_ranks(x: Array, shares: Array, at: Tree) -> Array:
    (b, n, p), k, dtype = x.shape, at.transform.shape[2], x.dtype
    out, info = np.empty((b, n, k), dtype), np.finfo(dtype)
    inputs = x, shares, at.transform, at.anchor.astype(np.intp)
    jobs = list(product(spans(b, n * n * (k + 4) // 4), spans(n, n * (k + 4) // 4, 8 * p)))

    def task(index: int) -> None:
        sets, rows = jobs[index]
        work = padded(k, n, dtype), padded(3, n, dtype), np.empty(k, dtype)
        own = tuple(array[sets] for array in inputs)
        _ranks(own, out[sets], rows.start, rows.stop, float(info.tiny / info.eps), work)

    run_tasks(task, len(jobs))
    return out


@kernel
def _transformed_gap(x: Array, i: int, j: int, transform: Array, out: Array) -> None:
    for a in range(len(out)):
        out[a] = 0
    for column in range(x.shape[1]):
        gap = x[i, column] - x[j, column]
        if gap != 0:
            for a in range(len(out)):
                out[a] += gap * transform[column, a]


@kernel
def _add_sign(vector: Array, share: float, out: Array) -> None:
    peak = squares = 0.0
    for value in vector:
        peak = max(peak, abs(value))
    if peak != 0:
        for value in vector:
            squares += (value / peak) ** 2
        for a in range(len(out)):
            out[a] += vector[a] / peak * (share / math.sqrt(squares))


@strided_kernel
def _ranks(inputs: Tree, out: Array, first: int, stop: int, least: float, work: Tree) -> None:
    (x, shares, transform, anchor), (z, by_row, gap) = inputs, work
    (sets, n, k), zero, lanes = out.shape, splat(z, 0), lane_count(z)
    for at in range(sets):
        for j in range(n):
            _transformed_gap(x[at], j, anchor[at, 0], transform[at], gap)
            by_row[_SHARE, j], by_row[_SIZE, j] = shares[at, j, 0], 0
            for a in range(k):
                by_row[_SIZE, j] += 8 * gap[a] * gap[a]  # it overflows before a distance does
            for a in range(k):
                z[a, j] = gap[a] if by_row[_SIZE, j] < math.inf else 0

        for i in range(first, stop):
            for j in range(0, n, lanes):
                squares = zero
                for a in range(k):
                    step = entry(z, a, i) - load(z, a, j)
                    squares = add_product(step, step, squares)
                sizes = entry(by_row, _SIZE, i) + load(by_row, _SIZE, j)
                close = add_product(sizes, splat(z, 2.0**-11), splat(z, least))
                pull = load(by_row, _SHARE, j) / sqrt(squares)
                store(by_row, _PULL, j, if_less(close, squares, pull, zero))
            for a in range(k):
                sums = zero
                for j in range(0, n, lanes):
                    sums = add_product(entry(z, a, i) - load(z, a, j), load(by_row, _PULL, j), sums)
                out[at, i, a] = total(sums)
            for j in range(n):
                if by_row[_PULL, j] == 0 and by_row[_SHARE, j] != 0 and j != i:
                    _transformed_gap(x[at], i, j, transform[at], gap)
                    _add_sign(gap, by_row[_SHARE, j], out[at, i])
