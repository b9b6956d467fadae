"""Cholesky QR for data sets with many variables.

The twin of `_core.factor` and `_core.orientation`, like `basis.py`. Here a p x p matrix for each
lane would leave the cache, so data sets are taken one at a time, and their rows a tile at a time.
Rows are at least a vector long. `table` is ``[square, T.T]``; T maps centred rows to the basis.
"""

import math

import numpy as np

from ...base import Limits
from ...trees import Array
from .basis import BIAS, MEAN, RAW, SCALE, SHIFT, SIZE, SQUARES, SUM, WHOLE
from .compiling import kernel
from .dense import block, substitute, triangulate
from .lanes import count, load, prefetch, splat, store
from .passes import FLUSH

YES, NO = np.True_, np.False_
"""Numba would compile a function anew for each of Python's own."""


@kernel
def _read(rows: Array, columns: Array, y: Array) -> None:
    """Fill y with the centred rows. The last vector of a row overlaps the one before."""
    (n, p), lanes = rows.shape, count(y)
    for i in range(n):
        for a in range(0, p, lanes):
            a = min(a, p - lanes)
            prefetch(rows, i + len(y), a)
            shifted = load(rows, i, a) - load(columns, SHIFT, a)
            store(y, i, a, shifted * load(columns, SCALE, a) - load(columns, MEAN, a))


@kernel
def _map(y: Array, n: int, t: Array, z: Array, triangular: bool) -> None:
    """``z = y @ t`` for n rows."""
    size, lanes = len(t), count(t)
    for j in range(0, size, lanes):
        for i in range(0, n, 4):
            for k, total in enumerate(block(y, t, i, j, 0, j + lanes if triangular else size)):
                store(z, i + k, j, total)


@kernel
def _moments(
    x: Array,
    mapped: bool,
    triangular: bool,
    table: Array,
    t: Array,
    columns: Array,
    y: Array,
    z: Array,
) -> None:
    """The square's upper triangle and SUM, from the centred rows, or those `mapped` by t."""
    size, lanes = len(t), count(t)
    table[:, :size] = 0
    columns[SUM] = 0
    for first in range(0, len(x), len(y)):
        n = min(len(y), len(x) - first)
        _read(x[first : first + n], columns, y)
        if mapped:
            _map(y, n, t, z, triangular)
        rows = z if mapped else y
        across = rows.T
        for j in range(0, size, lanes):
            total = load(rows, 0, j)
            for i in range(1, n):
                total += load(rows, i, j)
            store(columns, SUM, j, load(columns, SUM, j) + total)
            for i in range(0, j + lanes, 4):
                for k, total in enumerate(block(across, rows, i, j, 0, n)):
                    store(table, i + k, j, load(table, i + k, j) + total)


@kernel
def sum_moments(
    x: Array,
    maps: Array,
    mapped: bool,
    triangular: bool,
    sums: Array,
    table: Array,
    t: Array,
    columns: Array,
    y: Array,
    z: Array,
) -> None:
    """`passes.sum_moments` for many variables. From `table` on: work space."""
    _, n, p = x.shape
    for at in range(len(x)):
        for b in range(p):
            for row, step in enumerate((SHIFT, SCALE, MEAN)):
                columns[step, b] = maps[at, row, b]
        for a in range(p if mapped else 0):
            for b in range(p):
                t[a, b] = maps[at, 3 + a, b]
        for first in range(0, n, FLUSH * len(y)):
            _moments(
                x[at, first : first + FLUSH * len(y)], mapped, triangular, table, t, columns, y, z
            )
            for b in range(p):
                sums[at, p, b] += columns[SUM, b]
                for a in range(b, p):
                    sums[at, b, a] += table[b, a]


@kernel
def _set_identity(table: Array, p: int) -> None:
    table[:, len(table) :] = 0
    for a in range(p):
        table[a, len(table) + a] = 1


@kernel
def _eliminate(table: Array, t: Array, columns: Array, p: int, limits: Limits) -> bool:
    """Factor the square into t, note the size of its rows, and say if the rank is surely full."""
    substitute(table, p, YES)
    total = 0.0
    for a in range(p):
        t[a, :a] = 0
        size = 0.0
        for b in range(a, p):
            t[a, b] = table[b, len(t) + a]
            size += t[a, b] * t[a, b]
        columns[SIZE, a] = size
        noise = limits.rtol * math.sqrt(columns[SQUARES, a])
        total += (noise + limits.rounding * math.sqrt(columns[WHOLE, a])) ** 2 * size
    return total < 1


@kernel
def _factor(
    x: Array, limits: Limits, table: Array, t: Array, columns: Array, y: Array, z: Array
) -> bool:
    """Find t by one Cholesky pass or two, and say whether it is sound."""
    n, p = x.shape
    columns[:] = 0
    columns[SCALE] = 1
    # A poor shift would pass for a poor condition, once for each variable.
    sample = min(n, 2 * p)
    for i in range(sample):
        row, shift = x[n * i // sample], columns[SHIFT]
        for a in range(p):
            shift[a] += row[a]
    for a in range(p):
        columns[SHIFT, a] /= sample
    _moments(x, NO, NO, table, t, columns, y, z)
    for a in range(p):
        mean, raw = columns[SUM, a] / n, table[a, a]
        for b in range(a, p):
            table[a, b] -= mean * columns[SUM, b]
        squares = table[a, a]
        columns[MEAN, a], columns[RAW, a], columns[SQUARES, a] = mean, raw, squares
        columns[WHOLE, a] = squares + n * (columns[SHIFT, a] + mean) ** 2
        if not (raw < squares * limits.drift and squares > limits.floor):
            return False
    _set_identity(table, p)
    if not _eliminate(table, t, columns, p, limits):
        return False
    condition = 2.0 - p
    for a in range(p):
        condition += columns[RAW, a] * columns[SIZE, a]
    if condition <= limits.one_pass:
        return True
    _moments(x, YES, YES, table, t, columns, y, z)
    error = 0.0
    for a in range(p):
        error += (table[a, a] - 1) ** 2
        for b in range(a + 1, p):
            error += 2 * table[a, b] ** 2
    return error < 0.25 and _eliminate(table, t, columns, p, limits)


@kernel
def _orient(
    x: Array,
    limits: Limits,
    table: Array,
    t: Array,
    columns: Array,
    y: Array,
    z: Array,
    reflectors: Array,
) -> bool:
    """Turn t to give W, and say whether the last p rows are surely no ties."""
    n, p = x.shape
    typical = growth = 0.0
    for a in range(p):
        typical += columns[WHOLE, a] * columns[SIZE, a] / n
        growth += columns[SQUARES, a] * columns[SIZE, a] / p
    for first in range(0, p, len(y)):
        rows = min(len(y), p - first)
        _read(x[n - p + first : n - p + first + rows], columns, y)
        _map(y, rows, t, z, YES)
        for i in range(rows):
            pivot, far = p - 1 - first - i, 0.0
            for a in range(p):
                table[a, pivot] = z[i, a]
                far += z[i, a] * z[i, a]
            columns[BIAS, pivot] = limits.tie**2 * max(typical, growth * far)
    triangulate(table, p, 2 * len(t), reflectors)
    for b in range(p):
        sign = math.copysign(1, table[b, b])
        for a in range(p):
            t[a, b] = sign * table[b, len(t) + a]

    # Row j of the inverse holds pivot j's coefficients over its residual.
    _set_identity(table, p)
    substitute(table, p, NO)
    for pivot in range(p):
        ratio = 0.0
        for a in range(pivot + 1):
            ratio += table[pivot, len(t) + a] ** 2 * columns[BIAS, a]
        if not ratio * limits.clear < 1:
            return False
    return True


@kernel
def wide_sets(
    x: Array,
    out: Array,
    needs_fallback: Array,
    limits: Limits,
    oriented: bool,
    gain: float,
    table: Array,
    t: Array,
    columns: Array,
    y: Array,
    z: Array,
    reflectors: Array,
) -> None:
    """All steps for each ``(n, p)`` data set of `x`. From `table` on: work space."""
    (_, n, p), lanes = x.shape, count(x)
    for at in range(len(x)):
        result = out[at]
        sound = _factor(x[at], limits, table, t, columns, y, z)
        if sound and oriented:
            sound = _orient(x[at], limits, table, t, columns, y, z, reflectors)
        needs_fallback[at] = not sound
        if not sound:
            continue
        for first in range(0, n, len(y)):
            rows = min(len(y), n - first)
            _read(x[at, first : first + rows], columns, y)
            _map(y, rows, t, z, not oriented)
            for i in range(rows):
                for a in range(0, p, lanes):
                    a = min(a, p - lanes)
                    store(result, first + i, a, load(z, i, a) * splat(z, gain))
