"""Products entry by entry, for matrices too tiny to repay their copy into padded vectors."""

from ...trees import Array
from .compiling import strided_kernel

MOST_TERMS = 128
"""The most multiplications in a product that is tiny."""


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
