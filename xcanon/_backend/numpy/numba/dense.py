"""Products and factorisations of one matrix at a time. Lanes run along its rows.

LAPACK reaches a fifth of its best speed at these sizes, and NumPy's QR holds the GIL. Every matrix
here is padded with zeros to whole vectors.
"""

import math
from typing import Any

from ...trees import Array
from .compiling import kernel
from .lanes import add_product, count, entry, load, splat, store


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
def substitute(table: Array, p: int, factorise: bool) -> None:
    """Take ``[R, L]`` to ``[R, inv(R).T @ L]``, for R upper and L lower triangular.

    To `factorise`, the table holds the upper triangle of ``R.T @ R`` in place of R.
    """
    half, lanes, across = len(table), count(table), table.T
    for top in range(0, p, 4):
        columns = range(top - top % lanes if factorise else half, half + top + 4, lanes)
        for j in columns:
            for k, total in enumerate(block(across, table, top, j, max(j - half, 0), top)):
                store(table, top + k, j, load(table, top + k, j) - total)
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
    right, zero = left + count(table), splat(table, 0)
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
    width = 2 * count(table)
    for left in range(0, p, width):
        _reflect(table, n, left, reflectors, 0, min(left, n))
        for j in range(left, min(left + width, n, p)):
            _set_reflector(table, n, reflectors, j)
            _reflect(table, n, left, reflectors, j, j + 1)
