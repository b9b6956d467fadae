"""Products and factorisations of one matrix at a time. Lanes run along its rows.

LAPACK reaches a fifth of its best speed at these sizes, and NumPy's QR holds the GIL. Every matrix
here is padded with zeros to whole vectors.
"""

import math
from typing import Any

from llvmlite.binding import get_host_cpu_features

from ...trees import Array
from .compiling import NO, YES, ZERO, kernel
from .lanes import (
    add_product,
    entry,
    lane_count,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
    total,
)

_PAIRS = bool(get_host_cpu_features().get("avx512f"))
"""Whether the processor's registers hold eight vectors of sums."""


@kernel
def clear(matrix: Array, rows: int) -> None:
    for i in range(rows):
        for j in range(0, matrix.shape[1], lane_count(matrix)):
            store(matrix, i, j, splat(matrix, 0))


@kernel
def fetch(source: Array, matrix: Array, top: int, left: int) -> None:
    """Copy a matrix of any strides into `matrix`, from row `top` and column `left` on."""
    n, p = source.shape
    if source.strides[1] == source.itemsize:
        for j in range(0, p, lane_count(matrix)):
            for i in range(n):
                prefetch(source, i + n, j)  # the next matrix of a stack
                store(matrix, top + i, left + j, load_first(source, i, j, p - j))
    else:
        for j in range(p):
            for i in range(n):
                matrix[top + i, left + j] = source[i, j]


@kernel
def put(matrix: Array, top: int, out: Array) -> None:
    """Fill `out` from `matrix`, from row `top` on."""
    n, p = out.shape
    for i in range(n):
        for j in range(0, p, lane_count(matrix)):
            prefetch(out, i + n, j)  # the next rows to be written
            store_first(out, i, j, load(matrix, top + i, j), p - j)


@kernel
def row_squares(matrix: Array, i: int, p: int) -> float:
    """The sum of squares of the first p entries of row i."""
    squares = splat(matrix, 0)
    for j in range(0, p, lane_count(matrix)):
        own = load_first(matrix, i, j, p - j)
        squares = add_product(own, own, squares)
    return total(squares)


@kernel
def block(a: Array, b: Array, i: int, j: int, first: int, stop: int) -> tuple[Any, ...]:
    """Four rows of the vector at (i, j) in ``a[:, first:stop] @ b[first:stop]``."""
    s0 = s1 = s2 = s3 = splat(b, 0)
    for k in range(first, stop):
        row = load(b, k, j)
        s0 = add_product(entry(a, i, k), row, s0)
        s1 = add_product(entry(a, i + 1, k), row, s1)
        s2 = add_product(entry(a, i + 2, k), row, s2)
        s3 = add_product(entry(a, i + 3, k), row, s3)
    return s0, s1, s2, s3


@kernel
def _two_blocks(a: Array, b: Array, i: int, j: int, stop: int) -> tuple[Any, ...]:
    """`block` at j and at the next vector, for half the loads."""
    s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = splat(b, 0)
    for k in range(stop):
        left, right = load(b, k, j), load(b, k, j + lane_count(b))
        a0, a1, a2, a3 = entry(a, i, k), entry(a, i + 1, k), entry(a, i + 2, k), entry(a, i + 3, k)
        s0, t0 = add_product(a0, left, s0), add_product(a0, right, t0)
        s1, t1 = add_product(a1, left, s1), add_product(a1, right, t1)
        s2, t2 = add_product(a2, left, s2), add_product(a2, right, t2)
        s3, t3 = add_product(a3, left, s3), add_product(a3, right, t3)
    return (s0, s1, s2, s3), (t0, t1, t2, t3)


@kernel
def _store_block(out: Array, i: int, j: int, sums: tuple[Any, ...], add: bool) -> None:
    for k in range(4):
        store(out, i + k, j, load(out, i + k, j) + sums[k] if add else sums[k])


@kernel
def multiply(y: Array, t: Array, z: Array, n: int, p: int, m: int, triangular: bool) -> None:
    """``z = y @ t``, for n rows of y and an upper `triangular` or full t of shape ``(p, m)``."""
    j, lanes = 0, lane_count(t)
    while j < m:
        width = 2 * lanes if _PAIRS and j + lanes < m else lanes
        stop = min(j + width, p) if triangular else p
        for i in range(0, n, 4):
            if width > lanes:
                left, right = _two_blocks(y, t, i, j, stop)
                _store_block(z, i, j, left, NO)
                _store_block(z, i, j + lanes, right, NO)
            else:
                _store_block(z, i, j, block(y, t, i, j, ZERO, stop), NO)
        j += width


@kernel
def add_gram(z: Array, y: Array, square: Array, n: int, p: int) -> None:
    """Add ``z.T @ y``, for n rows and p columns, to the upper triangle of `square`."""
    across, lanes = z.T, lane_count(y)
    j = 0
    while j < p:
        paired = _PAIRS and j + lanes < p
        for i in range(0, min(j + lanes, p), 4):
            if paired:
                left, right = _two_blocks(across, y, i, j, n)
                _store_block(square, i, j, left, YES)
                _store_block(square, i, j + lanes, right, YES)
            else:
                _store_block(square, i, j, block(across, y, i, j, ZERO, n), YES)
        j += lanes
        if paired:
            for i in range(j, min(j + lanes, p), 4):
                _store_block(square, i, j, block(across, y, i, j, ZERO, n), YES)
            j += lanes


@kernel
def substitute(table: Array, p: int, factorise: bool) -> None:
    """Take ``[R, L]`` to ``[R, inv(R).T @ L]``, for R upper and L lower triangular.

    To `factorise`, the table holds the upper triangle of ``R.T @ R`` in place of R.
    """
    half, lanes, across = len(table), lane_count(table), table.T
    for top in range(0, p, 4):
        columns = range(top - top % lanes if factorise else half, half + top + 4, lanes)
        for j in columns:
            for k, sums in enumerate(block(across, table, top, j, max(j - half, 0), top)):
                store(table, top + k, j, load(table, top + k, j) - sums)
        for i in range(top, min(top + 4, p)):
            pivot = table[i, i]
            if factorise:
                for k in range(top, i):
                    pivot -= table[k, i] * table[k, i]
                pivot = math.sqrt(pivot)
            for j in columns:
                row = load(table, i, j)
                for k in range(top, i):
                    row -= entry(table, k, i) * load(table, k, j)
                store(table, i, j, row * splat(table, 1 / pivot))


@kernel
def _reflect(table: Array, n: int, left: int, reflectors: Array, first: int, stop: int) -> None:
    """Apply ``I - v @ v.T`` to two vectors of n rows, for each v in ``reflectors[first:stop]``.

    Reflector j is 0 before entry j. Each pass also takes the products that the next one needs.
    """
    right, zero = left + lane_count(table), splat(table, 0)
    next_left = next_right = zero
    for i in range(first, n):
        next_left = add_product(entry(reflectors, first, i), load(table, i, left), next_left)
        next_right = add_product(entry(reflectors, first, i), load(table, i, right), next_right)
    for j in range(first, stop):
        along_left, along_right = zero - next_left, zero - next_right
        next_left = next_right = zero
        for i in range(j, n):
            a = add_product(entry(reflectors, j, i), along_left, load(table, i, left))
            b = add_product(entry(reflectors, j, i), along_right, load(table, i, right))
            store(table, i, left, a)
            store(table, i, right, b)
            next_left = add_product(entry(reflectors, j + 1, i), a, next_left)
            next_right = add_product(entry(reflectors, j + 1, i), b, next_right)


@kernel
def _set_reflector(table: Array, n: int, reflectors: Array, j: int) -> None:
    """Reflector j, of length √2, clears column j under the diagonal. It is 0 if that column is."""
    vector, squares = reflectors[j, j:n], 0.0
    for i in range(n - j):
        vector[i] = table[j + i, j]
        squares += vector[i] * vector[i]
    if not 1e-20 < squares < 1e20:  # some squares may be out of range
        peak = squares = 0.0
        for i in range(n - j):
            peak = max(peak, abs(vector[i]))
        if peak == 0:
            return
        for i in range(n - j):
            vector[i] /= peak
            squares += vector[i] * vector[i]
    norm = math.sqrt(squares)
    scale = 1 / math.sqrt(norm * (norm + abs(vector[0])))
    vector[0] += math.copysign(norm, vector[0])
    for i in range(n - j):
        vector[i] *= scale


@kernel
def triangulate(table: Array, n: int, p: int, reflectors: Array) -> None:
    """Take n rows and p columns to R, by Householder reflections; under it is rounding.

    A strip of columns stays in cache while every reflection passes over it. `reflectors` is work
    space, ``(min(n, p) + 1, n)`` and 0 under its diagonal.
    """
    width = 2 * lane_count(table)
    for left in range(0, p, width):
        _reflect(table, n, left, reflectors, 0, min(left, n))
        for j in range(left, min(left + width, n, p)):
            _set_reflector(table, n, reflectors, j)
            _reflect(table, n, left, reflectors, j, j + 1)
