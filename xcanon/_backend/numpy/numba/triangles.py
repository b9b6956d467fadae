"""The engine's small algebra on triangles, one matrix of a stack at a time.

`table` is ``[square, right]``, two squares side by side, each padded to whole vectors.
"""

import math

from ...base import Limits
from ...trees import Array
from .compiling import NO, YES, ZERO, kernel, strided_kernel
from .dense import add_gram, clear, fetch, multiply, row_squares, substitute, triangulate
from .lanes import add_product, lane_count, load, splat, store
from .short_sets import eliminate

MOST_IN_LANES = 16
"""Up to this p, `first_pass` factors several matrices at once, each in a lane of its own."""


@kernel
def _set_identity(table: Array, p: int) -> None:
    """Put I in the right square."""
    for a in range(p):
        for j in range(len(table), 2 * len(table), lane_count(table)):
            store(table, a, j, splat(table, 0))
        table[a, len(table) + a] = 1


@kernel
def _start(matrix: Array, table: Array) -> None:
    clear(table, len(table))
    fetch(matrix, table, ZERO, ZERO)
    for a in range(len(matrix)):
        table[a, len(table) + a] = 1


@kernel
def _put_upper(table: Array, out: Array) -> None:
    n, p = out.shape
    for a in range(n):
        for b in range(p):
            out[a, b] = table[a, b] if b >= a else 0


@kernel
def _put_inverse(table: Array, out: Array) -> None:
    """The right square holds its transpose."""
    for a in range(len(out)):
        for b in range(len(out)):
            out[a, b] = table[b, len(table) + a] if b >= a else 0


@kernel
def _sum_squares(table: Array, p: int, columns: Array) -> None:
    """Put the sums of squares of the right square's columns in row 0 of `columns`."""
    for j in range(0, p, lane_count(table)):
        squares = splat(table, 0)
        for b in range(j, p):
            own = load(table, b, len(table) + j)
            squares = add_product(own, own, squares)
        store(columns, 0, j, squares)


@strided_kernel
def invert(
    inputs: tuple[Array], upper: Array, inverse: Array, factorise: bool, table: Array
) -> None:
    """The inverse of each triangle or, to `factorise`, of each Cholesky factor."""
    stack = inputs[0]
    for at in range(len(stack)):
        _start(stack[at], table)
        substitute(table, stack.shape[1], factorise)
        if factorise:
            _put_upper(table, upper[at])
        _put_inverse(table, inverse[at])


@kernel
def _frobenius_bound(table: Array, p: int, typical: float, columns: Array, y: Array) -> float:
    """The twin of `_core.cholesky_qr._condition`. Row 1 of `columns` has the squared lengths."""
    for a in range(p):
        columns[1, a] = math.sqrt(columns[1, a])
    for a in range(p):
        for j in range(0, p, lane_count(y)):
            store(y, a, j, load(table, a, len(table) + j) * load(columns, 1, j))
    clear(table, p)
    add_gram(y, y, table, p, p)
    gap = 0.0
    for a in range(p):
        gap += (table[a, a] - typical) ** 2
        for b in range(a + 1, p):
            gap += 2 * table[a, b] ** 2
    return 1 + math.sqrt(gap)


@kernel
def _factorise_in_lanes(inputs: tuple[Array, ...], first: int, lower: Array, t: Array) -> None:
    """Factor the Gram matrices from `first` on, one in each lane, with their ridges."""
    gram, counts, _, _, ridges, reg_covar = inputs
    p = gram.shape[1]
    for lane in range(lane_count(t)):
        at = min(first + lane, len(gram) - 1)
        df = counts[at, 0, 0] - 1 if counts[at, 0, 0] > 1 else 1
        for a in range(p):
            squares = gram[at, a, a]
            lower[a, a, lane] = squares + (ridges[at, 0, 0] * squares + reg_covar[at, 0, a] * df)
            for b in range(a + 1, p):
                lower[b, a, lane] = gram[at, a, b]
    for a in range(p):
        for b in range(a, p):
            store(t, a, b, splat(t, 1 if a == b else 0))
    eliminate(lower, t, p)
    for a in range(p):  # the spare column of `t` takes the squared length of each row
        size = splat(t, 0)
        for b in range(a, p):
            size = add_product(load(t, a, b), load(t, a, b), size)
        store(t, a, p, size)
        store(lower, a, a, splat(t, 1) / load(lower, a, a))


@kernel
def _put_lane(
    lower: Array, t: Array, lane: int, upper: Array, inverse: Array, columns: Array
) -> None:
    """The results of `_factorise` for one lane. The other triangles hold zeros."""
    p = len(upper)
    for a in range(p):
        columns[0, a] = t[a, p, lane]
        for b in range(p):
            upper[a, b], inverse[a, b] = lower[b, a, lane], t[a, b, lane]


@kernel
def _factorise(gram: Array, upper: Array, inverse: Array, table: Array, columns: Array) -> None:
    """R, its inverse, and in `columns` the squared lengths of the inverse's rows.

    The diagonal of the Gram matrix is read from that of `upper`.
    """
    p = len(gram)
    _start(gram, table)
    for a in range(p):
        table[a, a] = upper[a, a]
    substitute(table, p, YES)
    _put_upper(table, upper)
    _put_inverse(table, inverse)
    _sum_squares(table, p, columns)


@strided_kernel
def first_pass(
    inputs: tuple[Array, ...], results: tuple[Array, ...], limits: Limits, work: tuple[Array, ...]
) -> None:
    """The twin of `_core.cholesky_qr.first_pass`."""
    gram, counts, shift, mean, ridges, reg_covar = inputs
    loadings, transform, length, needs_second, needs_fallback = results
    (table, columns, y, lower, t), p = work, gram.shape[1]
    for at in range(len(gram)):
        weight, ridge, in_range = counts[at, 0, 0], ridges[at, 0, 0], True
        for a in range(p):
            squares, least = gram[at, a, a], reg_covar[at, 0, a] * (weight - 1 if weight > 1 else 1)
            about_shift = columns[1, a] = squares + weight * mean[at, 0, a] * mean[at, 0, a]
            whole = loadings[at, a, a] = squares + (ridge * squares + least)
            squares = whole / (1 + ridge) if least > 0 else squares
            own = length[at, 0, a] = math.sqrt(squares)
            in_range &= squares * limits.drift > about_shift and squares > limits.floor
            in_range &= whole < math.inf
            location = shift[at, 0, a] + mean[at, 0, a]
            rounding = limits.rounding * math.sqrt(squares + weight * location * location)
            columns[2, a] = limits.rtol * own + (limits.computed * own if least > 0 else rounding)
        if p <= MOST_IN_LANES:
            lane = at & (t.shape[2] - 1)
            if lane == 0:
                _factorise_in_lanes(inputs, at, lower, t)
            _put_lane(lower, t, lane, loadings[at], transform[at], columns)
        else:
            _factorise(gram[at], loadings[at], transform[at], table, columns)
        noise, condition = 0.0, 2.0 - p
        for a in range(p):
            noise += columns[2, a] * columns[0, a] * columns[2, a]
            condition += columns[1, a] * columns[0, a]
        accepted = in_range and noise * (1 + ridge) < 1
        if accepted and p >= limits.many and condition > limits.one_pass:
            condition = _frobenius_bound(table, p, 1 / (1 + ridge), columns, y)
        needs_second[at] = accepted and condition > limits.one_pass
        needs_fallback[at] = not accepted


@strided_kernel
def qr_r(inputs: tuple[Array], out: Array, table: Array, reflectors: Array) -> None:
    stack = inputs[0]
    sets, n, p = stack.shape
    for at in range(sets):
        clear(table, n)
        for i in range(n):
            for a in range(p):
                table[i, a] = stack[at, i, a]
        triangulate(table, n, p, reflectors)
        _put_upper(table, out[at])


@strided_kernel
def rotation_by_last_rows(
    inputs: tuple[Array, ...], results: tuple[Array, ...], limits: Limits, work: tuple[Array, ...]
) -> None:
    """The twin of `_core.orientation.rotation_by_last_rows`."""
    x, weights, shift, scale, mean, counts, length, transform, ranks = inputs
    (rotation, tied), (table, noise, y, z, t, reflectors) = results, work
    (sets, n, p), m, half = x.shape, transform.shape[2], len(table)
    for at in range(sets):
        rank, weight = max(ranks[at], 0), counts[at, 0, 0]
        fetch(transform[at], t, ZERO, ZERO)
        typical = growth = 0.0
        for a in range(p):
            size = row_squares(t, a, m)
            location = shift[at, 0, a] * scale[at, 0, a] + mean[at, 0, a]
            growth += length[at, 0, a] * size * length[at, 0, a]
            typical += location * size * location
        typical += growth / weight

        row, found = n - 1, 0
        while found < rank and row >= 0:
            if weights[at, row] != 0:
                for a in range(p):
                    y[found, a] = (x[at, row, a] - shift[at, 0, a]) * scale[at, 0, a] - mean[
                        at, 0, a
                    ]
                found += 1
            row -= 1
        multiply(y, t, z, found, p, m, NO)
        clear(table, half)
        for pivot in range(found):
            noise[pivot] = limits.tie**2 * max(typical, growth / m * row_squares(z, pivot, m))
            for a in range(m):
                table[a, pivot] = z[pivot, a]
        _set_identity(table, m)
        triangulate(table, m, 2 * half, reflectors)
        for b in range(m):
            sign = math.copysign(1, table[b, b])
            for a in range(m):
                rotation[at, a, b] = sign * table[b, half + a] if b < rank else 0

        # Row j of the inverse holds pivot j's coefficients over its residual.
        _set_identity(table, found)
        substitute(table, found, NO)
        _sum_squares(table, found, z)
        ratios = 0.0
        for a in range(found):
            ratios += z[0, a] * noise[a]
        tied[at] = found < rank or not ratios * limits.clear < 1
