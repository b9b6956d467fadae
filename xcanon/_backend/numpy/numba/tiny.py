"""Small algebra entry by entry, for matrices too tiny to repay their copy into padded vectors."""

import math

from ...trees import Array
from .compiling import kernel, strided_kernel

MOST_TERMS = 128
"""The most multiplications in a product that is tiny."""

MOST_COLUMNS = 5
"""And the most columns of a triangle."""


@strided_kernel
def product(inputs: tuple[Array, Array], out: Array) -> None:
    left, right = inputs
    (sets, n, p), m = left.shape, right.shape[2]
    for at in range(sets):
        for i in range(n):
            for j in range(m):
                total = left[at, i, 0] * right[at, 0, j]
                for a in range(1, p):
                    total += left[at, i, a] * right[at, a, j]
                out[at, i, j] = total


@kernel
def cholesky(gram: Array, upper: Array, inverse: Array) -> None:
    """R and its inverse. The diagonal of the Gram matrix is read from that of `upper`."""
    p = len(gram)
    for i in range(p):
        pivot = upper[i, i]
        for k in range(i):
            pivot -= upper[k, i] * upper[k, i]
        upper[i, i] = math.sqrt(pivot)
        inverse[i, i] = scale = 1 / upper[i, i]
        for j in range(i + 1, p):
            entry = gram[i, j]
            for k in range(i):
                entry -= upper[k, i] * upper[k, j]
            upper[i, j], upper[j, i], inverse[j, i] = entry * scale, 0, 0
        for a in range(i):
            entry = inverse[a, a] * upper[a, i]
            for k in range(a + 1, i):
                entry += inverse[a, k] * upper[k, i]
            inverse[a, i] = -entry * scale
