"""Singular values and eigenvalues by Jacobi rotations. Each lane holds a matrix of its own.

Matrices are ``(rows, columns, lanes)``. A lane that has converged is turned by an angle of exactly
0, so its result does not depend on the others.
"""

import math
from typing import Any

from ...trees import Array
from .compiling import ZERO, kernel, strided_kernel
from .lanes import add_product, copysign, if_less, lane_count, load, splat, sqrt, store, total

_SWEEPS = 40


@kernel
def _angle(a: Array, first: Any, second: Any, cross: Any, small: Any) -> tuple[Any, Any, Any]:
    """The cosine and tangent that clear `cross` from a symmetric 2 x 2, unless it is `small`.

    Also 1 in the lanes that turn.
    """
    zero, one = splat(a, 0), splat(a, 1)
    turns = if_less(small, copysign(cross, one), one, zero)
    ratio = (second - first) / (cross + cross)
    tangent = one / (ratio + copysign(sqrt(add_product(ratio, ratio, one)), ratio))
    tangent = if_less(zero, turns, tangent, zero)
    return one / sqrt(add_product(tangent, tangent, one)), tangent, turns


@kernel
def _turn(a: Array, i: int, j: int, cosine: Any, sine: Any) -> None:
    for k in range(a.shape[1]):
        upper, lower = load(a, i, k), load(a, j, k)
        store(a, i, k, cosine * upper - sine * lower)
        store(a, j, k, add_product(sine, upper, cosine * lower))


@kernel
def _one_sided(a: Array, n: int, eps: float, values: Array) -> None:
    """Turn the rows of `a` until their first n entries are orthogonal, and note their lengths."""
    zero, p = splat(a, 0), len(a)
    for _ in range(_SWEEPS):
        turned = zero
        for gap in range(1, p):  # neighbouring steps share no row, so they can overlap
            for i in range(p - gap):
                first = second = cross = zero
                for k in range(n):
                    upper, lower = load(a, i, k), load(a, i + gap, k)
                    first, second = (
                        add_product(upper, upper, first),
                        add_product(lower, lower, second),
                    )
                    cross = add_product(upper, lower, cross)
                # A row of pure rounding shrinks at each turn, so it would never be done.
                small = splat(a, eps * math.sqrt(n)) * sqrt(first * second) + splat(a, eps**4)
                cosine, tangent, turns = _angle(a, first, second, cross, small)
                if total(turns) > 0:
                    _turn(a, i, i + gap, cosine, cosine * tangent)
                    turned += turns
        if total(turned) == 0:
            break
    for i in range(p):
        squares = zero
        for k in range(n):
            squares = add_product(load(a, i, k), load(a, i, k), squares)
        store(values, 0, i, sqrt(squares))


@kernel
def _two_sided(a: Array, eps: float, values: Array) -> None:
    """Turn the symmetric square at the left of `a` until it is diagonal, and note the diagonal."""
    zero, p = splat(a, 0), len(a)
    for _ in range(_SWEEPS):
        turned = zero
        for gap in range(1, p):
            for i in range(p - gap):
                j = i + gap
                first, second, cross = load(a, i, i), load(a, j, j), load(a, i, j)
                cosine, tangent, turns = _angle(a, first, second, cross, splat(a, eps / 8))
                if total(turns) > 0:
                    _turn(a, i, j, cosine, cosine * tangent)
                    store(a, i, i, first - tangent * cross)
                    store(a, j, j, second + tangent * cross)
                    store(a, i, j, cross - cross * turns)
                    store(a, j, i, cross - cross * turns)
                    for k in range(p):
                        store(a, k, i, load(a, i, k))
                        store(a, k, j, load(a, j, k))
                    turned += turns
        if total(turned) == 0:
            break
    for i in range(p):
        store(values, 0, i, load(a, i, i))


@kernel
def _read(matrix: Array, symmetric: bool, a: Array, lane: int) -> float:
    """Put ``[matrix.T / peak, I]`` in a lane of `a`, as far as that reaches. Returns the peak."""
    (n, p), peak = matrix.shape, 0.0
    for k in range(n):
        for i in range(k + 1 if symmetric else p):
            peak = max(peak, abs(matrix[k, i]))
    share = 1 / peak if peak > 1e-300 else 1.0
    for i in range(p):
        for k in range(n):
            a[i, k, lane] = (matrix[i, k] if symmetric and k < i else matrix[k, i]) * share
        for k in range(a.shape[1] - n):
            a[i, n + k, lane] = i == k
    return 1 / share


@strided_kernel
def spectra(
    inputs: tuple[Array],
    results: tuple[Array, Array],
    symmetric: bool,
    eps: float,
    work: tuple[Array, ...],
) -> None:
    """Eigenvalues, ascending, of `symmetric` matrices; else singular values, descending.

    The vectors are found only if their array has columns.
    """
    stack, (values, vectors), (a, found, peaks) = inputs[0], results, work
    sets, n, p = stack.shape
    for first in range(0, sets, lane_count(a)):
        lanes = min(lane_count(a), sets - first)
        for lane in range(lanes):
            peaks[lane] = _read(stack[first + lane], symmetric, a, lane)
        if symmetric:
            _two_sided(a, eps, found)
        else:
            _one_sided(a, n, eps, found)
        for lane in range(lanes):
            for i in range(p):
                own, place = found[0, i, lane], ZERO
                for k in range(p):
                    other = found[0, k, lane]
                    ahead = other < own if symmetric else other > own
                    place += ahead or (k < i and not (other < own or other > own))
                values[first + lane, place] = own * peaks[lane]
                for k in range(p if vectors.shape[2] else 0):
                    vectors[first + lane, k, place] = a[i, n + k, lane]
