"""The engine's passes over the rows: moments and apply. Lanes run along a row.

Rows are copied a tile at a time into y, which stays in cache, and are centred on the way. A kernel
takes a range of parts, and a part is up to `span` rows of one data set.
"""

import math

from ...trees import Array
from .compiling import NO, ZERO, kernel, strided_kernel
from .dense import add_gram, clear, fetch, multiply, put, row_squares
from .lanes import (
    add_product,
    copysign,
    entry,
    if_at_most,
    if_less,
    lane_count,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
    total,
)

# Rows of the table `columns`. The first three map rows to y, and the others are of a group so far.
SHIFT, SCALE, MEAN, CENTRE, REST = (ZERO + row for row in range(5))


@kernel
def _sort(codes: Array, weights: Array, top: int, bottom: int, order: Array, ends: Array) -> None:
    """List the rows that have weight, so that group g is ``order[ends[g] : ends[g + 1]]``."""
    c = len(ends) - 2
    for g in range(c + 2):
        ends[g] = 0
    if c == 1 and codes.strides[0] == 0 and codes[0] == 0:
        present = 0
        for i in range(top, bottom):
            order[present] = i
            present += weights[i] != 0
        ends[1] = present
        return
    for i in range(top, bottom):
        if weights[i] != 0 and 0 <= codes[i] < c:
            ends[codes[i] + 2] += 1
    for g in range(c):
        ends[g + 2] += ends[g + 1]
    for i in range(top, bottom):
        if weights[i] != 0 and 0 <= codes[i] < c:
            order[ends[codes[i] + 1]] = i
            ends[codes[i] + 1] += 1


@kernel
def _read(x: Array, rows: Array, ahead: int, columns: Array, y: Array, left: int) -> None:
    """Map the `rows` of x into y, from column `left` on, and ask for those `ahead` of them."""
    p = x.shape[1]
    if x.strides[1] == x.itemsize:
        for j in range(0, p, lane_count(y)):
            shift, scale = load(columns, SHIFT, left + j), load(columns, SCALE, left + j)
            mean = load(columns, MEAN, left + j)
            for i in range(len(rows)):
                prefetch(x, rows[i] + ahead, j)
                store(y, i, left + j, (load_first(x, rows[i], j, p - j) - shift) * scale - mean)
    else:
        for a in range(p):
            own = columns[SHIFT, left + a], columns[SCALE, left + a], columns[MEAN, left + a]
            for i in range(len(rows)):
                y[i, left + a] = (x[rows[i], a] - own[0]) * own[1] - own[2]


@kernel
def _read_weights(weights: Array, rows: Array, w: Array) -> tuple[float, int]:
    """Copy the weights to w. Returns their sum, NaN if one is negative, and the heaviest row."""
    weight, heaviest, most = 0.0, rows[0], weights[rows[0]]
    least = most
    for i in range(len(rows)):
        own = w[0, i] = weights[rows[i]]
        weight += own
        least = min(least, own)
        if own > most:
            heaviest, most = rows[i], own
    return weight if least >= 0 else math.nan, heaviest


@kernel
def _column_sums(y: Array, n: int, j: int, w: Array, gain: float) -> Array:
    """The sum of the vector at column j over n rows, with weights ``w * gain``."""
    s0 = s1 = s2 = s3 = splat(y, 0)
    factor = splat(y, gain)
    for i in range(0, n - 3, 4):
        s0 = add_product(entry(w, 0, i) * factor, load(y, i, j), s0)
        s1 = add_product(entry(w, 0, i + 1) * factor, load(y, i + 1, j), s1)
        s2 = add_product(entry(w, 0, i + 2) * factor, load(y, i + 2, j), s2)
        s3 = add_product(entry(w, 0, i + 3) * factor, load(y, i + 3, j), s3)
    for i in range(n - n % 4, n):
        s0 = add_product(entry(w, 0, i) * factor, load(y, i, j), s0)
    return (s0 + s1) + (s2 + s3)


@kernel
def _weigh(y: Array, n: int, p: int, w: Array, z: Array) -> None:
    for j in range(0, p, lane_count(y)):
        for i in range(n):
            store(z, i, j, load(y, i, j) * entry(w, 0, i))


@kernel
def _centre(y: Array, n: int, p: int, w: Array, own: float, before: float, columns: Array) -> None:
    """Centre a tile of weight `own`, and merge its mean with that of the weight `before` it.

    Row n of y gets the gap between the two means, scaled to add what the merge adds to the Gram
    matrix (Chan, Golub and LeVeque). The mean so far is CENTRE + REST.
    """
    share = 1 / (own + before)
    root = splat(y, math.sqrt(own * share * before))
    for j in range(0, p, lane_count(y)):
        origin, mean = load(columns, SHIFT, j), _column_sums(y, n, j, w, 1 / own)
        for i in range(n):
            store(y, i, j, load(y, i, j) - mean)
        centre, rest = load(columns, CENTRE, j), load(columns, REST, j)
        gap = (origin - centre) + (mean - rest)
        store(y, n, j, gap * root)
        if own > before:  # the shorter step rounds less
            centre, rest = origin, mean - gap * splat(y, before * share)
        else:
            rest += gap * splat(y, own * share)
        store(columns, CENTRE, j, centre + rest)
        store(columns, REST, j, (centre - (centre + rest)) + rest)


@kernel
def _mirror(square: Array, out: Array) -> None:
    """The symmetric matrix with this upper triangle."""
    put(square, ZERO, out)
    for a in range(1, len(out)):
        for b in range(a):
            out[a, b] = square[b, a]


@kernel
def _load_matrix(matrix: Array, t: Array) -> bool:
    """Copy the matrix to t, and say whether it is large and upper triangular."""
    fetch(matrix, t, ZERO, ZERO)
    (p, m), lanes = matrix.shape, lane_count(t)
    if p <= lanes:
        return False
    zero = under = splat(t, 0)
    for j in range(0, m, lanes):
        for a in range(j + lanes, p):
            under = if_less(zero, load(t, a, j), splat(t, 1), under)
            under = if_less(load(t, a, j), zero, splat(t, 1), under)
            under = add_product(load(t, a, j), zero, under)  # NaN
        if total(under) != 0:
            return False
    return True


@kernel
def _load_map(shift: Array, scale: Array, mean: Array, at: int, g: int, columns: Array) -> None:
    fetch(shift[at, g : g + 1], columns, SHIFT, ZERO)
    fetch(scale[at, g : g + 1], columns, SCALE, ZERO)
    fetch(mean[at, g : g + 1], columns, MEAN, ZERO)


@strided_kernel
def moments(
    inputs: tuple[Array, ...],
    results: tuple[Array, ...],
    parts: tuple[int, int, int],
    weighted: bool,
    centre: bool,
    work: tuple[Array, ...],
) -> None:
    """The moments of each part: about each group's mean if `centre`, else of the mapped rows.

    Results have a row for each part. A matrix, given or wanted, is left out if it has no columns.
    """
    x, beside, weights, codes, shift, scale, mean, matrix = inputs
    counts, shifts, means, grams = results
    order, ends, columns, w, y, z, t, square = work
    (_, n, left), (first, stop, span) = x.shape, parts
    p, c, m = left + beside.shape[2], counts.shape[1], means.shape[2]
    pieces, tile, pooled = (n + span - 1) // span, w.shape[1] - 1, grams.shape[1] < c
    products, one_order = grams.shape[2], pieces == 1 and codes.strides[0] == 0
    ahead, mapped, triangular = tile if c == 1 else min(n, span), matrix.shape[2] > 0, NO
    for part in range(first, stop):
        at, top = part // pieces, part % pieces * span
        # Shared codes give the last order again, if neither data set has a row without weight.
        again = one_order and part != first
        if again and weighted:
            again = ends[c] == n
            for i in range(n):
                again &= weights[at, i] != 0
        if not again:
            _sort(codes[at], weights[at], top, min(top + span, n), order, ends)
        if mapped and (part == first or top == 0):
            triangular = _load_matrix(matrix[at], t)
        for g in range(c):
            if g == 0 or not pooled:
                clear(square, products)
            clear(columns[CENTRE:], ZERO + 2)
            if not centre:
                _load_map(shift, scale, mean, at, g, columns)
            weight = 0.0
            for start in range(ends[g], ends[g + 1], tile):
                rows = order[start : min(start + tile, ends[g + 1])]
                size = len(rows)
                own, origin = _read_weights(weights[at], rows, w) if weighted else (size, rows[0])
                if centre:  # differences from a row of the tile are exact under a large offset
                    fetch(x[at, origin : origin + 1], columns, SHIFT, ZERO)
                    fetch(beside[at, origin : origin + 1], columns, SHIFT, left)
                _read(x[at], rows, ahead, columns, y, ZERO)
                _read(beside[at], rows, ahead, columns, y, left)
                tiled, spare = (z, y) if mapped else (y, z)
                if mapped:
                    multiply(y, t, z, size, p, m, triangular)
                if centre:
                    _centre(y, size, p, w, own, weight, columns)
                    w[0, size] = 1
                    size += weight != 0
                else:
                    for j in range(0, m, lane_count(y)):
                        sums = load(columns, REST, j) + _column_sums(tiled, size, j, w, 1.0)
                        store(columns, REST, j, sums)
                if weighted and products:
                    _weigh(tiled, size, m, w, spare)
                add_gram(spare if weighted else tiled, tiled, square, size, products)
                weight += own
            counts[part, g] = weight
            put(columns, CENTRE, shifts[part, g : g + 1])
            put(columns, REST, means[part, g : g + 1])
            if g == c - 1 or not pooled:
                _mirror(square, grams[part, 0 if pooled else g])


@strided_kernel
def apply(
    inputs: tuple[Array, ...],
    out: Array,
    parts: tuple[int, int, int],
    lengths: bool,
    work: tuple[Array, ...],
) -> None:
    """Map the rows. With `lengths`, `out` has one column, for their sums of squares.

    A matrix or an offset with no columns stands for none.
    """
    (x, shift, scale, mean, matrix, offset), (first, stop, span) = inputs, parts
    order, columns, y, z, t = work
    (_, n, p), mapped, tile = x.shape, matrix.shape[2] > 0, len(order)
    (tiled, m), pieces = (z, matrix.shape[2]) if mapped else (y, p), (n + span - 1) // span
    triangular = NO
    for part in range(first, stop):
        at, top = part // pieces, part % pieces * span
        if part == first or top == 0:
            _load_map(shift, scale, mean, at, ZERO, columns)
            fetch(offset[at], columns, CENTRE, ZERO)
        if part == first or (top == 0 and matrix.strides[0] != 0):
            triangular = _load_matrix(matrix[at], t)
        for start in range(top, min(top + span, n), tile):
            size = min(tile, min(top + span, n) - start)
            _read(x[at, start:], order[:size], tile, columns, y, ZERO)
            if mapped:
                multiply(y, t, z, size, p, m, triangular)
            for j in range(0, offset.shape[2], lane_count(z)):
                for i in range(size):
                    store(tiled, i, j, load(tiled, i, j) + load(columns, CENTRE, j))
            if lengths:
                for i in range(size):
                    out[at, start + i, 0] = row_squares(tiled, i, m)
            else:
                put(tiled, ZERO, out[at, start : start + size])


@strided_kernel
def centre_in_groups(inputs: tuple[Array, ...], out: Array, parts: tuple[int, int, int]) -> None:
    """Take from each row its group's shift and mean. A row of no weight gets 0."""
    (x, weights, codes, shift, mean), (first, stop, span) = inputs, parts
    _, n, p = x.shape
    pieces, by_row = (n + span - 1) // span, x.strides[2] == x.itemsize
    for part in range(first, stop):
        at, top = part // pieces, part % pieces * span
        rows, shifts, means, result = x[at], shift[at], mean[at], out[at]
        for i in range(top, min(top + span, n)):
            g = codes[at, i]
            present = weights[at, i] != 0 and 0 <= g < len(shifts)
            for j in range(0, p if present and by_row else 0, lane_count(x)):
                prefetch(rows, i + 32, j)
                own = load_first(rows, i, j, p - j) - load_first(shifts, g, j, p - j)
                store_first(result, i, j, own - load_first(means, g, j, p - j), p - j)
            for j in range(0 if present and by_row else p):
                result[i, j] = (rows[i, j] - shifts[g, j]) - means[g, j] if present else 0


@kernel
def _is_within(x: Array, i: int, size: int, limit: float) -> bool:
    """Whether `size` numbers that lie side by side, from row i on, are all within the limit."""
    one, bound, beyond = splat(x, 1), splat(x, limit), splat(x, 0)
    for j in range(0, size, lane_count(x)):
        prefetch(x, i, j + 512)  # a processor may not foresee loads under a mask
        own = copysign(load_first(x, i, j, size - j), one)
        beyond += if_at_most(own, bound, splat(x, 0), one)
    return total(beyond) == 0


@strided_kernel
def rows_within(inputs: tuple[Array], out: Array, parts: tuple[int, ...], limit: float) -> None:
    """Clear the flags of the rows in which an entry is NaN, or larger in size than `limit`."""
    x, (first, stop, span) = inputs[0], parts
    _, n, p = x.shape
    pieces, by_row = (n + span - 1) // span, x.strides[2] == x.itemsize
    dense = by_row and x.strides[1] == p * x.itemsize
    for part in range(first, stop):
        at, top = part // pieces, part % pieces * span
        rows, bottom = x[at], min(top + span, n)
        if dense and _is_within(rows, top, (bottom - top) * p, limit):
            continue
        if by_row:
            for i in range(top, bottom):
                out[at, i] = _is_within(rows, i, p, limit)
        else:
            for j in range(p):
                for i in range(top, bottom):
                    out[at, i] &= abs(rows[i, j]) <= limit
