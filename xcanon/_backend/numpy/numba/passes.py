"""Passes over long data sets.

`maps` is ``(sets, 3 + p, p)``: each data set's shift, scale and mean, then its matrix.
"""

from ...trees import Array
from .basis import SCALE, SHIFT, SUM, moments, multiply, scale
from .compiling import kernel
from .lanes import add_product, gather, load, prefetch, splat, store, store_first

FLUSH = 32
"""Tiles summed in the data's own precision."""


@kernel
def _broadcast(own: Array, t: Array, columns: Array) -> None:
    """Copy one data set's map to every lane."""
    p = own.shape[1]
    for b in range(p):
        store(columns, SHIFT, b, splat(t, own[0, b]))
        store(columns, SCALE, b, splat(t, own[1, b]))
        store(columns, SUM, b, splat(t, own[2, b]))  # MEAN stays 0, for `multiply`
        for a in range(p):
            store(t, a, b, splat(t, own[3 + a, b]))


@kernel
def _read(x: Array, first: int, columns: Array, y: Array) -> None:
    """Fill y with rows from `first` on. Its last vector overlaps the one before if x ends there."""
    (count, _, lanes), (n, p) = y.shape, x.shape
    for i in range(count):
        row = min(first + i * lanes, n - lanes)
        for a in range(p):
            prefetch(x, row + count * lanes, a * lanes)
            shifted = gather(x, row, a) - load(columns, SHIFT, a)
            store(y, i, a, shifted * load(columns, SCALE, a) - load(columns, SUM, a))


@kernel
def sum_moments(
    x: Array,
    maps: Array,
    mapped: bool,
    triangular: bool,
    sums: Array,
    y: Array,
    z: Array,
    gram: Array,
    t: Array,
    columns: Array,
) -> None:
    """Add to float64 `sums` the moments of the rows, times the matrix if `mapped`.

    Its upper triangle takes their products, and its row p their sums.
    Lanes hold consecutive rows, a tile of them at a time. From y on: work space.
    """
    (tile, _, lanes), (_, n, p) = y.shape, x.shape
    for at in range(len(x)):
        _broadcast(maps[at], t, columns)
        for flush in range(0, n, FLUSH * tile * lanes):
            scale(gram, 0.0)
            for first in range(flush, min(n, flush + FLUSH * tile * lanes), tile * lanes):
                count = min(tile, (n - first + lanes - 1) // lanes)
                rows = y[:count]
                _read(x[at], first, columns, rows)
                if mapped:
                    multiply(rows, t, columns, z, p, triangular)
                    rows = z[:count]
                for lane in range(first + count * lanes - n):  # rows that were read twice
                    for a in range(p):
                        rows[count - 1, a, lane] = 0
                moments(rows, gram, p)
            for b in range(p):
                for lane in range(lanes):
                    sums[at, p, b] += gram[p, b, lane]
                    for a in range(b, p):
                        sums[at, b, a] += gram[a, b, lane]


@kernel
def apply(x: Array, maps: Array, start: int, out: Array, t: Array, y: Array) -> None:
    """Map the rows, four at a time, to those of `out` from `start` on. Lanes run along a row.

    Work space: t is ``(vectors, p, lanes)``, and y is ``(4, p)``.
    """
    (vectors, _, lanes), (_, n, p) = t.shape, x.shape
    zero = splat(t, 0)
    for at in range(len(x)):
        rows, own, result = x[at], maps[at], out[at]
        for a in range(p):
            for b in range(p):
                t[b // lanes, a, b % lanes] = own[3 + a, b]
        for first in range(0, n, 4):
            first = min(first, n - 4)
            for i in range(4):
                for a in range(0, p - lanes + 1, lanes):
                    shifted = (load(rows, first + i, a) - load(own, 0, a)) * load(own, 1, a)
                    store(y, i, a, shifted - load(own, 2, a))
                    prefetch(rows, first + i + 16, a)
                for a in range(p - p % lanes, p):
                    y[i, a] = (rows[first + i, a] - own[0, a]) * own[1, a] - own[2, a]
            for v in range(vectors):
                s0 = s1 = s2 = s3 = zero
                for a in range(p):
                    row = load(t, v, a)
                    s0 = add_product(splat(t, y[0, a]), row, s0)
                    s1 = add_product(splat(t, y[1, a]), row, s1)
                    s2 = add_product(splat(t, y[2, a]), row, s2)
                    s3 = add_product(splat(t, y[3, a]), row, s3)
                for i, total in enumerate((s0, s1, s2, s3)):
                    store_first(result, start + first + i, v * lanes, total, p - v * lanes)
