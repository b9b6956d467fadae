"""Cholesky QR of each data set: centre, factor, orient and apply.

The twin of `_core.factor` and `_core.orientation`. Each SIMD lane holds a data set of its own, so
a matrix here is ``(rows, columns, lanes)``, with its columns padded by zeros past a multiple of 4.
No kernel depends on n or p, so each is compiled once for each dtype.
"""

from ...base import Limits
from ...trees import Array
from .compiling import kernel
from .lanes import (
    add_product,
    copysign,
    gather,
    if_less,
    lane_count,
    load,
    load_first,
    prefetch,
    splat,
    sqrt,
    store,
    store_first,
)

SAMPLE = 8
"""Rows averaged for a first guess at the mean."""

# Rows of the table `columns`, which holds a value for each variable ...
SHIFT, MEAN, RAW, SQUARES, WHOLE, SIZE, BIAS = range(7)
# ... and of `flags`, which holds 0 or 1 for each data set.
SECOND_PASS, FALLBACK = range(2)


@kernel
def read(x: Array, first: int, columns: Array, y: Array, p: int, square: Array) -> None:
    """Fill y with the shifted data sets from `first` on, of which `x` has one in each row.

    A vector of each passes through `square`. Read in place, data sets that lie a power of 2 apart
    would keep pushing each other out of the cache.
    """
    size, lanes = x.shape[1], lane_count(x)
    i = a = 0
    for start in range(0, size, lanes):
        for lane in range(lanes):
            prefetch(x, first + lanes, start * lanes + lane * lanes)
            store(square, lane, 0, load_first(x, first + lane, start, size - start))
        for k in range(min(lanes, size - start)):
            store(y, i, a, gather(square, 0, k) - load(columns, SHIFT, a))
            i, a = (i, a + 1) if a + 1 < p else (i + 1, 0)


@kernel
def write(y: Array, out: Array, first: int, p: int, square: Array) -> None:
    size, lanes = out.shape[1], lane_count(out)
    i = a = 0
    for start in range(0, size, lanes):
        for k in range(min(lanes, size - start)):
            store(square, k, 0, load(y, i, a))
            i, a = (i, a + 1) if a + 1 < p else (i + 1, 0)
        for lane in range(lanes):
            store_first(out, first + lane, start, gather(square, 0, lane), size - start)


@kernel
def moments(y: Array, gram: Array, p: int) -> None:
    """Add the products of y's columns to the lower triangle of `gram`, and their sums to row p."""
    n, zero = y.shape[0], splat(y, 0)
    run = max(16, 256 // y.shape[1])  # rows that stay in the first cache
    for start in range(0, n, run):
        stop = min(start + run, n)
        for b in range(0, p, 4):
            for a in range(b, p + 1):
                s0 = s1 = s2 = s3 = zero
                for i in range(start, stop):
                    factor = load(y, i, a) if a < p else splat(y, 1)
                    s0 = add_product(factor, load(y, i, b), s0)
                    s1 = add_product(factor, load(y, i, b + 1), s1)
                    s2 = add_product(factor, load(y, i, b + 2), s2)
                    s3 = add_product(factor, load(y, i, b + 3), s3)
                store(gram, a, b, load(gram, a, b) + s0)
                store(gram, a, b + 1, load(gram, a, b + 1) + s1)
                store(gram, a, b + 2, load(gram, a, b + 2) + s2)
                store(gram, a, b + 3, load(gram, a, b + 3) + s3)


@kernel
def multiply(y: Array, t: Array, columns: Array, z: Array, p: int, triangular: bool) -> None:
    """``z = (y - mean) @ t``."""
    zero = splat(y, 0)
    for b in range(t.shape[1]):
        bias = zero
        for a in range(p):
            bias -= load(columns, MEAN, a) * load(t, a, b)
        store(columns, BIAS, b, bias)
    for b in range(0, p, 4):
        for i in range(y.shape[0]):
            s0, s1 = load(columns, BIAS, b), load(columns, BIAS, b + 1)
            s2, s3 = load(columns, BIAS, b + 2), load(columns, BIAS, b + 3)
            for a in range(min(b + 4, p) if triangular else p):
                factor = load(y, i, a)
                s0 = add_product(factor, load(t, a, b), s0)
                s1 = add_product(factor, load(t, a, b + 1), s1)
                s2 = add_product(factor, load(t, a, b + 2), s2)
                s3 = add_product(factor, load(t, a, b + 3), s3)
            store(z, i, b, s0)
            store(z, i, b + 1, s1)
            store(z, i, b + 2, s2)
            store(z, i, b + 3, s3)


@kernel
def eliminate(gram: Array, t: Array, p: int) -> None:
    """Multiply the triangular t by the inverse Cholesky factor of `gram`, which is overwritten."""
    one = splat(t, 1)
    for j in range(p):
        for s in range(j + 1):
            rest = load(gram, j, s)
            for c in range(s):
                rest -= load(gram, j, c) * load(gram, s, c)
            # The diagonal keeps the reciprocals of the pivots.
            store(gram, j, s, rest * load(gram, s, s) if s < j else one / sqrt(rest))
        for a in range(j + 1):
            rest = load(t, a, j)
            for s in range(a, j):
                rest -= load(t, a, s) * load(gram, j, s)
            store(t, a, j, rest * load(gram, j, j))


@kernel
def check_rank(t: Array, columns: Array, flags: Array, p: int, limits: Limits) -> None:
    """Note the size of each row of t, and flag a data set unless it surely has full rank."""
    zero, one = splat(t, 0), splat(t, 1)
    total = zero
    for a in range(p):
        size = zero
        for b in range(a, p):
            size += load(t, a, b) * load(t, a, b)
        store(columns, SIZE, a, size)
        noise = splat(t, limits.rtol) * sqrt(load(columns, SQUARES, a))
        noise += splat(t, limits.rounding) * sqrt(load(columns, WHOLE, a))
        total += noise * noise * size
    store(flags, FALLBACK, 0, if_less(total, one, load(flags, FALLBACK, 0), one))


@kernel
def first_pass(
    gram: Array, n: int, t: Array, columns: Array, flags: Array, p: int, limits: Limits
) -> None:
    zero, one, rows = splat(t, 0), splat(t, 1), splat(t, n)
    needs_fallback = zero
    for a in range(p):
        mean, raw = load(gram, p, a) / rows, load(gram, a, a)
        for b in range(a + 1):
            store(gram, a, b, load(gram, a, b) - mean * load(gram, p, b))
        for b in range(p):
            store(t, a, b, one if a == b else zero)
        squares, location = load(gram, a, a), load(columns, SHIFT, a) + mean
        store(columns, MEAN, a, mean)
        store(columns, RAW, a, raw)
        store(columns, SQUARES, a, squares)
        store(columns, WHOLE, a, squares + rows * location * location)
        needs_fallback = if_less(raw, squares * splat(t, limits.drift), needs_fallback, one)
        needs_fallback = if_less(splat(t, limits.floor), squares, needs_fallback, one)
    store(flags, FALLBACK, 0, needs_fallback)
    eliminate(gram, t, p)
    check_rank(t, columns, flags, p, limits)
    condition = splat(t, 2 - p)
    for a in range(p):
        condition += load(columns, RAW, a) * load(columns, SIZE, a)
    again = if_less(splat(t, limits.one_pass), condition, one - load(flags, FALLBACK, 0), zero)
    store(flags, SECOND_PASS, 0, again)


@kernel
def second_pass(
    gram: Array, t: Array, columns: Array, flags: Array, p: int, limits: Limits
) -> None:
    zero, one = splat(t, 0), splat(t, 1)
    error = zero
    for a in range(p):
        for b in range(a + 1):
            identity = one if a == b else zero  # which changes no bit of t
            entry = if_less(zero, load(flags, SECOND_PASS, 0), load(gram, a, b), identity)
            store(gram, a, b, entry)
            error += (entry - identity) * (entry - identity) * (splat(t, 2) - identity)
    store(flags, FALLBACK, 0, if_less(error, splat(t, 0.25), load(flags, FALLBACK, 0), one))
    eliminate(gram, t, p)
    check_rank(t, columns, flags, p, limits)


@kernel
def orient(
    z: Array, n: int, t: Array, columns: Array, flags: Array, p: int, limits: Limits
) -> None:
    """Turn t to give W, from the last p rows z of the basis. Flag whatever might be a tie.

    Entries of z that the triangle no longer needs hold each row's coefficients on the pivots
    before it, times their noise.
    """
    zero, one = splat(t, 0), splat(t, 1)
    typical = growth = zero
    for a in range(p):
        typical += load(columns, WHOLE, a) * load(columns, SIZE, a) / splat(t, n)
        growth += load(columns, SQUARES, a) * load(columns, SIZE, a) / splat(t, p)
    for i in range(p):
        far = zero
        for c in range(p):
            far += growth * load(z, i, c) * load(z, i, c)
        store(columns, BIAS, i, splat(t, limits.tie) * sqrt(if_less(far, typical, typical, far)))

    needs_fallback = load(flags, FALLBACK, 0)
    for s in range(p):
        pivot = p - 1 - s
        noise, head = load(columns, BIAS, pivot), load(z, pivot, s)
        allowed, residual = noise * noise, zero
        for c in range(s):
            allowed += load(z, pivot, c) * load(z, pivot, c)
        for c in range(s, p):
            residual += load(z, pivot, c) * load(z, pivot, c)
        needs_fallback = if_less(splat(t, limits.clear) * allowed, residual, needs_fallback, one)

        # Reflect the pivot onto axis s, and make it point the positive way.
        flip, norm = zero - copysign(one, head), copysign(sqrt(residual), head)
        store(z, pivot, s, head + norm)
        scale = one / (norm * (head + norm))
        for i in range(pivot + p):
            rows, row = (z, i) if i < pivot else (t, i - pivot)
            along = zero
            for c in range(s, p):
                along = add_product(load(z, pivot, c), load(rows, row, c), along)
            along = (zero - along) * scale
            for c in range(s, p):
                store(rows, row, c, add_product(along, load(z, pivot, c), load(rows, row, c)))
        for a in range(p):
            store(t, a, s, load(t, a, s) * flip)
        for i in range(pivot):
            minus = load(z, i, s) / norm
            for c in range(s):
                store(z, i, c, add_product(minus, load(z, pivot, c), load(z, i, c)))
            store(z, i, s, minus * noise)
    store(flags, FALLBACK, 0, needs_fallback)


@kernel
def scale(matrix: Array, factor: float) -> None:
    """Multiply in place; a factor of 0 clears NaN too."""
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            value = load(matrix, i, j) * splat(matrix, factor) if factor else splat(matrix, 0)
            store(matrix, i, j, value)


@kernel
def short_sets(
    x: Array,
    out: Array,
    needs_fallback: Array,
    p: int,
    limits: Limits,
    oriented: bool,
    gain: float,
    y: Array,
    z: Array,
    gram: Array,
    t: Array,
    columns: Array,
    flags: Array,
    square: Array,
) -> None:
    """All steps for data sets that fit the cache, one in each row of `x`. From y on: work space."""
    n, _, lanes = y.shape
    for start in range(0, len(x), lanes):
        first = min(start, len(x) - lanes)  # the last few overlap those before
        for a in range(p):
            total = splat(y, 0)
            for i in range(SAMPLE):
                total += gather(x, first, n * i // SAMPLE * p + a)
            store(columns, SHIFT, a, total / splat(y, SAMPLE))
        read(x, first, columns, y, p, square)
        scale(gram, 0.0)
        moments(y, gram, p)
        first_pass(gram, n, t, columns, flags, p, limits)
        again = False
        for lane in range(lanes):
            again |= flags[SECOND_PASS, 0, lane] != 0
        if again:
            multiply(y, t, columns, z, p, again)
            scale(gram, 0.0)
            moments(z, gram, p)
            second_pass(gram, t, columns, flags, p, limits)
        if oriented:
            multiply(y[n - p :], t, columns, z, p, oriented)
            orient(z, n, t, columns, flags, p, limits)
        if gain != 1:
            scale(t, gain)
        multiply(y, t, columns, z, p, not oriented)
        write(z, out, first, p, square)
        for lane in range(lanes):
            needs_fallback[first + lane] = flags[FALLBACK, 0, lane] != 0
