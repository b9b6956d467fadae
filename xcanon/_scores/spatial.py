"""Spatial signs and ranks, in given coordinates.

Rows are subtracted as they are stored, and only then transformed. So equal rows tie exactly, and
close rows keep their difference however far away the mean is.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from .._backend import Array, Backend, has_kernels

Kind = Literal["rank", "sign"]


class Coordinates(NamedTuple):
    """Takes rows x to ``(x - x[anchor]) @ transform - offset``. Ranks need only the transform."""

    transform: Array  # (b, p, k); zero beyond the rank
    anchor: Array  # (b, 1), the index of the row nearest the centre
    offset: Array  # (b, 1, k); exactly 0 if the centre is that row

    def of(self, be: Backend, x: Array) -> Array:
        return (x - be.take_rows(x, self.anchor)) @ self.transform - self.offset


def by_column(be: Backend, rows: Array) -> Array:
    """The same rows, stored column by column. Short rows are then far quicker to scale."""
    b, n, p = rows.shape
    return be.xp.reshape(be.xp.reshape(rows.mT, (b, p * n)), (b, p, n)).mT


def mean_size(be: Backend, vectors: Array, axis: int = -1) -> Array:
    """The mean absolute entry along one of the last two axes, which is kept. It cannot overflow."""
    size = vectors.shape[axis]
    share = be.full((size, 1), 1 / size, vectors.dtype)  # a product is far quicker than a maximum
    return be.xp.abs(vectors) @ share if axis == -1 else share.mT @ be.xp.abs(vectors)


def polar(be: Backend, vectors: Array, axis: int = -1) -> tuple[Array, Array]:
    """The spatial sign ``v / |v|`` of each vector, and its length. Both are 0 for a zero vector."""
    xp, size = be.xp, mean_size(be, be.stop_gradient(vectors), axis)
    zero = xp.astype(size == 0, vectors.dtype)
    scaled = vectors / (size + zero)  # so that squares neither overflow nor underflow
    length = xp.sqrt(xp.reshape(be.squares(scaled, axis), size.shape) + zero)
    return scaled * ((1 - zero) / length), size * length


def shortest(be: Backend, rows: Array, shares: Array) -> Array:
    """The index ``(b, 1)`` of the shortest row that is present."""
    return be.xp.argmin(be.xp.where(shares > 0, be.squares(rows)[:, :, None], math.inf), axis=1)


def spatial_scores(be: Backend, x: Array, shares: Array, at: Coordinates, kind: Kind) -> Array:
    """The signs or the ranks, ``(b, n, k)``. `shares` are weights ``(b, n, 1)`` that sum to 1."""
    if kind == "sign":
        return polar(be, at.of(be, x))[0]
    return spatial_ranks(be, x, shares, at)


@has_kernels
def spatial_ranks(be: Backend, x: Array, shares: Array, at: Coordinates) -> Array:
    """The mean sign of each row's differences from all the rows."""
    return over_pairs(be, _mean_sign, x, shares, at.transform)


def _mean_sign(be: Backend, signs: Array, shares: Array) -> Array:
    return (signs @ shares)[..., 0]


def over_pairs(
    be: Backend,
    summary: Callable[[Backend, Array, Array], Array],
    x: Array,
    shares: Array,
    transform: Array,
    *,
    width: int = 1,
) -> Array:
    """For each row, a summary of the signs of its differences from all rows: ``(b, n, ·)``.

    `summary` takes signs ``(b, rows, k, n)`` and shares ``(b, 1, n, 1)`` to ``(b, rows, ·)``, and
    may hold `width` numbers for each pair. Rows go a block at a time, so memory is linear in n.
    """
    xp, (_, n, p) = be.xp, x.shape
    per_row = n * max(p, width)

    def some_data_sets(x: Array, shares: Array, transform: Array) -> Array:
        b = x.shape[0]
        count = -(-n // max(be.block_size // max(b * per_row, 1), 1))
        size = -(-n // count)
        columns = by_column(be, x).mT[:, None, :, :]

        def block(index: Array) -> Array:
            rows = xp.take(x, (index * size + be.arange(size)) % n, axis=1)
            # As its own twin, a block is recomputed for a gradient instead of being stored.
            arrays = rows, columns, shares, transform
            return be.with_derivative_of(_summarise, _summarise, *arrays, summary=summary)

        blocks = xp.permute_dims(be.map_range(block, count), (0, 3, 1, 2))
        return xp.reshape(blocks, (b, count * size, blocks.shape[3]))[:, :n, :]

    return be.map_blocks(some_data_sets, (x, shares, transform), cost=n * per_row)


def _summarise(
    be: Backend,
    rows: Array,
    columns: Array,
    shares: Array,
    transform: Array,
    *,
    summary: Callable[[Backend, Array, Array], Array],
) -> Array:
    differences = transform.mT[:, None, :, :] @ (rows[:, :, :, None] - columns)
    return summary(be, polar(be, differences, axis=-2)[0], shares[:, None, :, :])
