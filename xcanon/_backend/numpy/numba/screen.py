"""The screen of the classifiers: rows against c manifolds that share a covariance.

Lanes run across rows, so that comparing the manifolds takes no step within a vector.
"""

import math
from typing import Any

import numpy as np

from ...trees import Array
from .compiling import ZERO, kernel, strided_kernel
from .dense import block
from .lanes import (
    LINE,
    add_product,
    copysign,
    entry,
    gather,
    if_less,
    lane_count,
    load,
    prefetch,
    splat,
    sqrt,
    store,
)
from .work import as_input, in_threads, padded

_SPAN = 2048
"""Rows of one data set in a part."""

_DISTANCES, _NEAREST, _WEIGHTED = range(3)


@kernel
def _load_table(whiten: Array, stacked: Array, table: Array, bands: Array) -> None:
    """Put ``whiten.T`` above `stacked`, and find the columns that each four rows use."""
    (p, m), rows = whiten.shape, whiten.shape[1] + len(stacked)
    for top in range(0, rows, 4):
        first, stop = p, 0
        for k in range(top, min(top + 4, rows)):
            for a in range(p):
                value = table[k, a] = whiten[a, k] if k < m else stacked[k - m, a]
                if value != 0:
                    first, stop = min(first, a), max(stop, a + 1)
        bands[top // 4, 0], bands[top // 4, 1] = first, stop


@kernel
def _project(
    x: Array, i: int, columns: Array, table: Array, bands: Array, y: Array, z: Array
) -> Any:
    """Take a vector of rows from i on to ``z = table @ y``. Returns their squared magnitudes."""
    magnitude, lanes = splat(y, 0), lane_count(y)
    for a in range(x.shape[1]):
        prefetch(x, i + 4 * lanes, a * lanes)
        own = (gather(x, i, a) - entry(columns, ZERO, a)) - entry(columns, ZERO + 1, a)
        store(y, a, ZERO, own)
        own = own * entry(columns, ZERO + 2, a)
        magnitude = add_product(own, own, magnitude)
    for band in range(len(bands)):
        sums = block(table, y, 4 * band, ZERO, bands[band, 0], bands[band, 1])
        for k in range(4):
            store(z, 4 * band + k, ZERO, sums[k])
    return magnitude


@kernel
def _squares(z: Array, first: int, stop: int, step: int) -> Any:
    total = splat(z, 0)
    while first < stop:
        total = add_product(load(z, first, ZERO), load(z, first, ZERO), total)
        first += step
    return total


@strided_kernel
def _screen(
    inputs: tuple[Array, ...],
    results: tuple[Array, ...],
    parts: tuple[int, int, int],
    mode: int,
    limits: tuple[float, float],
    work: tuple[Array, ...],
) -> None:
    """A data set has at least a vector of rows, and its last vector overlaps the one before."""
    x, high, low, units, whiten, stacked, constant, reach, weight = inputs
    (squares, labels, flags), (first, stop, pieces), (gain, floor) = results, parts, limits
    columns, table, bands, y, z, found = work
    (_, n, p), m, c, lanes = x.shape, whiten.shape[2], constant.shape[1], lane_count(y)
    linear, zero, one = m + stacked.shape[1] - c, splat(y, 0), splat(y, 1)
    for part in range(first, stop):
        at, piece = part // pieces, part % pieces
        if part == first or piece == 0:
            _load_table(whiten[at], stacked[at], table, bands)
            for a in range(p):
                columns[0, a], columns[1, a] = high[at, 0, a], low[at, 0, a]
                columns[2, a] = units[at, 0, a]
        rows, own, radius = x[at], constant[at], splat(y, reach[at, 0])
        weights, bottom = weight[at], n * (piece + 1) // pieces
        for start in range(n * piece // pieces, bottom, lanes):
            i = min(start, bottom - lanes)
            magnitude = _project(rows, i, columns, table, bands, y, z)
            whole = _squares(z, ZERO, m, ZERO + 1)
            least = second = splat(y, math.inf)
            best = largest = zero
            for j in range(c):
                captured = _squares(z, m + j, linear, c)
                score = whole - ((captured + load(z, linear + j, ZERO)) - entry(own, j, ZERO))
                if mode == _DISTANCES:
                    store(squares, j, at * n + i, score)
                else:
                    factor = entry(weights, j, ZERO)
                    score, size = score * factor, factor if mode == _WEIGHTED else captured
                    second = if_less(score, least, least, if_less(second, score, second, score))
                    best = if_less(score, least, splat(y, j), best)
                    largest = if_less(largest, size, size, largest)
                least = if_less(score, least, score, least)
            if mode == _DISTANCES:
                margin, error = splat(y, gain) * least, add_product(radius, radius, whole)
            else:
                if mode == _WEIGHTED:
                    size = add_product(largest * radius, radius, copysign(least, one))
                else:
                    size = (sqrt(magnitude) + radius) * (sqrt(largest) + radius)
                margin, error = second - least, add_product(splat(y, gain), size, splat(y, floor))
            # The magnitude is finite only if the row is, whichever columns the table uses.
            error = add_product(magnitude, zero, error)
            store(found, ZERO, ZERO, if_less(error, margin, best, zero - one))
            for k in range(lanes):
                flags[at * n + i + k] = found[0, k] < 0
            if mode != _DISTANCES:
                for k in range(lanes):
                    labels[at * n + i + k] = np.intp(found[0, k])


def _run(
    x: Array, screen: Any, weight: Array | None, mode: int, limits: tuple[float, float]
) -> Any:
    (*batch, n, p), dtype, c = x.shape, x.dtype, screen.constant.shape[-2]
    b, lanes, whiten = math.prod(batch), LINE // dtype.itemsize, screen.whiten
    if mode == _NEAREST or (weight is not None and np.all(weight == weight[..., :1, :])):
        whiten = np.empty((p, 0), dtype)  # |z|² adds the same to every score
    elif whiten is None:
        whiten = np.eye(p, dtype=dtype)
    inputs = (
        x.reshape(b, n, p),
        *(as_input(part, (b, 1, p), dtype) for part in (*screen.centre, None)[:2]),
        as_input(screen.units, (b, 1, p), dtype, mode == _NEAREST),
        *(
            as_input(a, (b, *a.shape[-2:]), dtype)
            for a in (whiten, screen.stacked, screen.constant)
        ),
        as_input(screen.reach, (b, 1), dtype),
        as_input(weight, (b, c, 1), dtype, 1),
    )
    squares = np.empty((c, b * n if mode == _DISTANCES else 0), dtype)
    results = squares, np.empty(0 if mode == _DISTANCES else b * n, np.intp), np.empty(b * n, bool)
    fours, pieces = (
        math.ceil((whiten.shape[-1] + screen.stacked.shape[-2]) / 4),
        math.ceil(n / _SPAN),
    )

    def task(own: slice) -> None:
        table, bands = padded(4 * fours, p, dtype), np.empty((fours, 2), np.intp)
        strips = (padded(rows, lanes, dtype) for rows in (p, 4 * fours, 1))
        work = padded(3, p, dtype), table, bands, *strips
        _screen(inputs, results, (own.start, own.stop, pieces), mode, limits, work)

    in_threads(task, b * pieces, n // pieces * (p + 4 * fours))
    found = squares.T.reshape(*batch, n, c) if mode == _DISTANCES else results[1].reshape(*batch, n)
    return found, results[2].reshape(*batch, n)


def screen_distances(x: tuple[Array], screen: Any, *, loss: float) -> Any:
    """Each manifold's distances lie together in memory, where NumPy is quick to go on with them."""
    return _run(x[0], screen, None, _DISTANCES, (loss, 0.0))


def screen_nearest(x: tuple[Array], screen: Any, *, rounding: float, floor: float) -> Any:
    return _run(x[0], screen, None, _NEAREST, (rounding, floor))


def screen_nearest_class(x: tuple[Array], screen: Any, weight: Array, *, rounding: float) -> Any:
    return _run(x[0], screen, weight, _WEIGHTED, (rounding, 0.0))
