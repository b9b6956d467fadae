"""The twin of `xcanon._robust.concentration`. A vector holds one entry of several starts.

Work space, in vectors: `fit` has the whitening in its first k rows and the mean in the last, and
`by_row` has each row's distance and its weight in the subset.
"""

import math

import numpy as np

from ...trees import Array
from ..threads import run_tasks
from .compiling import kernel
from .lanes import add_product, count, entry, if_less, load, splat, sqrt, store
from .work import read_only as _read_only
from .work import spans as _spans
from .work import vectors as _vectors

DISTANCE, WEIGHT = 0, 1


def from_starts(
    z: Array, weights: Array, size: Array, ridge: Array, starts: Array, *options: float
) -> tuple[Array, Array, Array]:
    """`Backend.fused_concentration`, for a multiple of 16 starts."""
    (sets, n, k), each = z.shape, starts.shape[1]
    arrays = [_read_only(array) for array in (z, weights, size, ridge, starts)]
    fits, log_dets = np.zeros((sets, each, k + 1, k), z.dtype), np.empty((sets, each), z.dtype)
    spans = _spans(sets, each * n * k, 1)

    def task(index: int) -> None:
        span = spans[index]
        work = [_vectors(i, j, z.dtype) for i, j in ((n, 2), (k, k), (k + 1, k), (2, k))]
        given = (array[span] for array in arrays)
        _concentrate(*given, *options, fits[span], log_dets[span], *work)

    run_tasks(task, len(spans))
    return fits[:, :, k:], fits[:, :, :k], log_dets


@kernel
def _concentrate(
    z: Array,
    weights: Array,
    size: Array,
    ridge: Array,
    starts: Array,
    steps: int,
    least_gain: float,
    tie: float,
    fits: Array,
    log_dets: Array,
    by_row: Array,
    gram: Array,
    fit: Array,
    row: Array,
) -> None:
    """Fill `fits` ``(b, starts, k + 1, k)`` and `log_dets`."""
    lanes, k = count(z), z.shape[2]
    for at in range(len(z)):
        for first in range(0, starts.shape[1], lanes):
            by_row[:] = 0
            for lane in range(lanes):
                log_dets[at, first + lane] = math.inf
                for index in starts[at, first + lane]:
                    if index >= 0:
                        by_row[index, WEIGHT, lane] = 1
            _fit(z[at], ridge[at : at + 1], by_row, gram, fit, row)
            going = 2**lanes - 1
            for _ in range(steps):
                _measure(z[at], fit, by_row, row)
                _take_nearest(weights[at : at + 1], size[at], tie, by_row, row)
                _fit(z[at], ridge[at : at + 1], by_row, gram, fit, row)
                for lane in range(lanes):
                    if going >> lane & 1:
                        log_det = _log_det(gram, lane)
                        if not log_det < log_dets[at, first + lane] - least_gain:
                            going -= 1 << lane
                        log_dets[at, first + lane] = log_det
                        for i in range(k + 1):
                            for j in range(k):
                                fits[at, first + lane, i, j] = fit[i, j, lane]
                if going == 0:
                    break


@kernel
def _log_det(upper: Array, lane: int) -> float:
    product = 1.0  # of at most 32 deviations, each between 1e-6 and 1e16
    for j in range(len(upper)):
        product *= upper[j, j, lane]
    return 2 * math.log(product) if 0 < product < math.inf else math.inf


@kernel
def _fit(z: Array, ridge: Array, by_row: Array, gram: Array, fit: Array, row: Array) -> None:
    """The mean and whitening of the subsets. `gram` is left with the Cholesky factor."""
    (n, k), zero, one = z.shape, splat(z, 0.0), splat(z, 1.0)
    total = zero
    for j in range(k):
        store(fit, k, j, zero)
        for i in range(j + 1):
            store(gram, i, j, zero)
    for r in range(n):
        weight = load(by_row, r, WEIGHT)
        total += weight
        for j in range(k):
            store(fit, k, j, add_product(weight, entry(z, r, j), load(fit, k, j)))
    share = one / total
    for j in range(k):
        store(fit, k, j, load(fit, k, j) * share)

    for r in range(0, n, 2):  # two rows at a time halve the traffic to `gram`
        s = min(r + 1, n - 1)
        weight, other = load(by_row, r, WEIGHT), load(by_row, s, WEIGHT) if s > r else zero
        for j in range(k):
            a, b = entry(z, r, j) - load(fit, k, j), entry(z, s, j) - load(fit, k, j)
            store(row, 0, j, a)
            store(row, 1, j, b)
            a, b = a * weight, b * other
            for i in range(j + 1):
                sums = add_product(a, load(row, 0, i), load(gram, i, j))
                store(gram, i, j, add_product(b, load(row, 1, i), sums))

    for j in range(k):
        pivot = add_product(load(gram, j, j), share, entry(ridge, 0, j))
        for i in range(j):
            value = load(gram, i, j) * share
            for m in range(i):
                value -= load(gram, m, i) * load(gram, m, j)
            value = value * load(fit, i, i)
            store(gram, i, j, value)
            pivot -= value * value
        store(gram, j, j, sqrt(pivot))
        inverse = one / load(gram, j, j)
        store(fit, j, j, inverse)
        for i in range(j):
            value = zero
            for m in range(i, j):
                value -= load(fit, i, m) * load(gram, m, j)
            store(fit, i, j, value * inverse)


@kernel
def _measure(z: Array, fit: Array, by_row: Array, row: Array) -> None:
    """The squared distance of each row, two at a time."""
    (n, k), zero = z.shape, splat(z, 0.0)
    for r in range(0, n, 2):
        s = min(r + 1, n - 1)
        first, second = zero, zero
        for j in range(k):
            store(row, 0, j, entry(z, r, j) - load(fit, k, j))
            store(row, 1, j, entry(z, s, j) - load(fit, k, j))
            a, b = zero, zero
            for i in range(j + 1):
                factor = load(fit, i, j)
                a = add_product(load(row, 0, i), factor, a)
                b = add_product(load(row, 1, i), factor, b)
            first, second = add_product(a, a, first), add_product(b, b, second)
        store(by_row, r, DISTANCE, first)
        store(by_row, s, DISTANCE, second)


@kernel
def _take_nearest(weights: Array, size: float, tie: float, by_row: Array, row: Array) -> None:
    """The twin of `nearest`."""
    n, zero, one = weights.shape[1], splat(weights, 0.0), splat(weights, 1.0)
    wanted = splat(weights, size)
    limit = _quantile(weights, wanted, by_row, row)
    low, high = limit * (one - splat(weights, tie)), limit * (one + splat(weights, tie))
    inside, within = zero, zero
    for r in range(n):
        distance, weight = load(by_row, r, DISTANCE), entry(weights, 0, r)
        inside += if_less(distance, low, weight, zero)
        within += if_less(high, distance, zero, weight)
    share = if_less(wanted, within, (wanted - inside) / (within - inside), one)
    for r in range(n):
        distance = load(by_row, r, DISTANCE)
        part = if_less(distance, low, one, if_less(high, distance, zero, share))
        store(by_row, r, WEIGHT, part * entry(weights, 0, r))


@kernel
def _quantile(weights: Array, wanted: Array, by_row: Array, row: Array) -> Array:
    """The least distance within which the rows have the `wanted` weight.

    Lanes cannot sort apart, so this bisects, and moves each end of the bracket onto a distance.
    """
    n, zero, infinity = weights.shape[1], splat(weights, 0.0), splat(weights, math.inf)
    low, high = infinity, zero
    for r in range(n):
        distance = load(by_row, r, DISTANCE)
        low, high = if_less(distance, low, distance, low), if_less(high, distance, distance, high)
    for _ in range(n):
        middle = sqrt(low) * sqrt(high)
        middle = if_less(middle, high, if_less(low, middle, middle, low), low)
        weight, below, above = zero, zero, infinity
        for r in range(n):
            distance = load(by_row, r, DISTANCE)
            weight += if_less(middle, distance, zero, entry(weights, 0, r))
            under = if_less(middle, distance, zero, distance)
            over = if_less(middle, distance, distance, infinity)
            below, above = if_less(below, under, under, below), if_less(over, above, over, above)
        low = if_less(weight, wanted, above, if_less(wanted, weight, low, below))
        high = if_less(weight, wanted, high, below)
        store(row, 0, 0, high - low)
        open_lanes = 0
        for lane in range(row.shape[2]):
            open_lanes += row[0, 0, lane] > 0
        if open_lanes == 0:
            break
    return high
