"""The moments of sliding windows: Welford's updates down each half of a pair, and Chan's merge.

`state` has a row each for the origin, the mean less the origin, and a gap. `gram` is two squares,
one over the other: the sum over this run of rows, and that over the earlier runs.
"""

import numpy as np

from ...trees import Array, Tree
from .compiling import kernel, strided_kernel
from .dense import clear
from .lanes import add_product, entry, lane_count, load, load_first, splat, store, store_first
from .work import as_input, in_threads, padded

_RUN = 64
_ORIGIN, _MEAN, _GAP = 0, 1, 2


@kernel
def _reset(state: Array, gram: Array) -> None:
    clear(state, len(state))
    clear(gram, len(gram))


@kernel
def _add_row(x: Array, i: int, weight: float, before: float, state: Array, gram: Array) -> None:
    p, part = x.shape[1], weight / (before + weight)
    for a in range(p):
        if before == 0:
            state[_ORIGIN, a] = x[i, a]
        state[_GAP, a] = (x[i, a] - state[_ORIGIN, a]) - state[_MEAN, a]
        state[_MEAN, a] += state[_GAP, a] * part
    for j in range(0, p, lane_count(gram)):
        scaled = load(state, _GAP, j) * splat(gram, before * part)
        for a in range(p):
            store(gram, a, j, add_product(entry(state, _GAP, a), scaled, load(gram, a, j)))


@kernel
def _end_run(gram: Array) -> None:
    p = len(gram) // 2
    for a in range(p):
        for j in range(0, p, lane_count(gram)):
            store(gram, p + a, j, load(gram, p + a, j) + load(gram, a, j))
            store(gram, a, j, splat(gram, 0))


@strided_kernel
def _of_pairs(inputs: tuple[Array, Array], results: Tree, state: Array, gram: Array) -> None:
    x, weights = inputs
    counts, shifts, means, grams = results
    length, p = grams.shape[1], grams.shape[2]
    for at in range(len(x)):
        _reset(state, gram)
        seen = 0.0
        for i in range(length - 1, -1, -1):
            weight = weights[at, i, 0]
            if weight != 0:
                _add_row(x[at], i, weight, seen, state, gram)
                seen += weight
            if i % _RUN == 0:
                _end_run(gram)
            counts[at, i, 0, 0], out = seen, grams[at, i]
            for a in range(p):
                shifts[at, i, 0, a], means[at, i, 0, a] = state[_ORIGIN, a], state[_MEAN, a]
                for j in range(0, p, lane_count(gram)):
                    store_first(out, a, j, load(gram, a, j) + load(gram, p + a, j), p - j)

        _reset(state, gram)
        seen = 0.0
        for i in range(length):
            weight = weights[at, length + i - 1, 0]
            if i > 0 and weight != 0:
                _add_row(x[at], length + i - 1, weight, seen, state, gram)
                seen += weight
            if i % _RUN == 0:
                _end_run(gram)
            own, shift, mean, out = (
                counts[at, i, 0, 0],
                shifts[at, i, 0],
                means[at, i, 0],
                grams[at, i],
            )
            part, counts[at, i, 0, 0] = seen / (own + seen) if seen > 0 else 0.0, own + seen
            for a in range(p):
                origin = shift[a] if own > 0 else state[_ORIGIN, a]
                gap = (state[_ORIGIN, a] - origin) + (state[_MEAN, a] - mean[a])
                state[_GAP, a] = gap if seen > 0 else 0
                mean[a] += state[_GAP, a] * part
                shift[a] = origin + mean[a]
                mean[a] += origin - shift[a]
            for j in range(0, p, lane_count(gram)):
                scaled = load(state, _GAP, j) * splat(gram, own * part)
                for a in range(p):
                    both = load_first(out, a, j, p - j) + (load(gram, a, j) + load(gram, p + a, j))
                    store_first(out, a, j, add_product(entry(state, _GAP, a), scaled, both), p - j)


def window_moments(x: Array, weights: Array | None) -> Tree:
    (b, twice, p), dtype = x.shape, x.dtype
    weights, shapes = as_input(weights, (b, twice, 1), dtype, 1), [(1, 1), (1, p), (1, p), (p, p)]
    results = tuple(np.empty((b, twice // 2, *shape), dtype) for shape in shapes)

    def task(own: slice) -> None:
        work = padded(3, p, dtype), padded(2 * p, p, dtype)
        _of_pairs((x[own], weights[own]), tuple(part[own] for part in results), *work)

    in_threads(task, b, twice * p * p)
    return results
