"""Sums over all pairs of rows, in memory that is linear in the number of rows."""

from collections.abc import Callable

from .._backend import Array, Backend

_TILE = 128
"""Rows on a side of the squares in which the n x n matrix is visited."""


def pair_sum(
    be: Backend, function: Callable[[Array], Array], left: Array, right: Array, weights: Array
) -> Array:
    """Sum ``w[i] * w[j] * function(left[i] @ right[j])`` over ``i != j``, for each data set.

    The products must be symmetric in i and j. Arrays are ``(b, n, ·)``, and the result ``(b,)``.
    """
    xp = be.xp
    b, n, _ = left.shape
    # A library that does not work in blocks holds b * n * size products at once.
    size = min(_TILE, max(2**25 // max(b * n, 1), 8)) if be.compiles else _TILE
    count = -(-n // size)
    size = -(-n // count)

    def tiled(rows: Array) -> Array:
        padding = be.full((b, count * size - n, rows.shape[2]), 0.0, rows.dtype)
        return xp.reshape(xp.concat([rows, padding], axis=1), (b, count, size, rows.shape[2]))

    left, right, weights = tiled(left), tiled(right), tiled(weights)

    def band(right: Array, other_weights: Array, mask: Array | None) -> Array:
        def tiles(left: Array, right: Array, weights: Array, other_weights: Array) -> Array:
            terms = function(left @ right.mT)
            terms = terms if mask is None else terms * mask
            return (weights.mT @ (terms @ other_weights))[:, 0, 0]

        arrays = tuple(
            xp.reshape(array, (b * count, size, array.shape[3]))
            for array in (left, right, weights, other_weights)
        )
        sums = be.map_blocks(tiles, arrays, cost=size * size)
        return xp.sum(xp.reshape(sums, (b, count)), axis=1)

    def further_band(step: Array) -> Array:
        partners = (be.arange(count) + (step + 1)) % count
        return band(xp.take(right, partners, axis=1), xp.take(weights, partners, axis=1), None)

    total = band(right, weights, 1 - be.eye(size, left.dtype))
    if count == 1:
        return total
    # Each band of tiles stands for its mirror image too, but for the one that is its own.
    times = [1.0 if 2 * apart == count else 2.0 for apart in range(1, count // 2 + 1)]
    return total + be.map_range(further_band, count // 2) @ be.asarray(times, left.dtype)
