"""The rows that the search works on: whitened, with equal ones counted once."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, RowMap, tree_map
from .._core.location import mapped_rows
from .._core.tolerances import precision


class SearchSample(NamedTuple):
    """The rows that are searched. Its arrays after the first are ``(b, n)`` or ``(b, 1)``."""

    z: Array  # (b, n, k), whitened over all of them
    present: Array
    distinct: Array  # 1 for one copy of each row that is present, else 0
    weights: Array | None  # None if they equal `distinct`
    order: Array  # of the distinct rows by leverage, and then the others
    count: Array  # of the distinct rows
    rank: Array
    half: Array  # the number of them that are taken to be inliers


class Ranked(NamedTuple):
    """Rows as they were given, and their order by leverage."""

    x: Array
    weights: Array | None
    present: Array
    leverage: Array  # inf for an absent row
    order: Array


def least_rows(rank: Array | int) -> Array | int:
    """The distinct rows that a search needs. Fewer leave gaps by chance."""
    return 2 * rank + 4


def count_of(be: Backend, flags: Array, like: Array) -> Array:
    """The number ``(b, 1)`` of flags that are set, as a float `like` the data."""
    return be.xp.astype(be.xp.count_nonzero(flags, axis=1, keepdims=True), like.dtype)


def evenly_spaced(be: Backend, rows: Ranked, size: int) -> Ranked:
    """So many rows, evenly spaced in leverage, which no affine map or shuffle changes."""
    xp, (x, *others, order) = be.xp, rows
    step = count_of(be, rows.present, x) / size
    places = (xp.astype(be.arange(size), x.dtype) + 0.5) * xp.where(step > 1, step, 1.0)
    chosen = xp.take_along_axis(order, xp.astype(places, order.dtype), axis=1)
    others = tree_map(lambda each: xp.take_along_axis(each, chosen, axis=1), tuple(others))
    order = xp.broadcast_to(be.arange(size), chosen.shape)
    return Ranked._make((be.take_rows(x, chosen), *others, order))


def sample_of(be: Backend, ranked: Ranked, whitening: RowMap, rank: Array) -> SearchSample:
    """Whiten the rows, and find the equal ones, which lie side by side in order of leverage."""
    xp, (x, weights, present, leverage, order) = be.xp, ranked
    first, ascending = present, xp.take_along_axis(leverage, order, axis=1)
    near = ascending[:, 1:] < ascending[:, :-1] * (1 + precision(be, x).eps ** 0.75) + 1e-30
    if not be.on_host(x) or be.any(near) is not False:  # some rows may be equal
        rows = be.take_rows(x, order)
        differs = xp.any(rows[:, 1:, :] != rows[:, :-1, :], axis=-1)
        del rows
        differs = xp.concat([xp.ones_like(differs[:, :1]), differs], axis=1)
        first = present & xp.take_along_axis(differs, xp.argsort(order, stable=False), axis=1)
        order = xp.argsort(xp.where(first, leverage, math.inf), axis=1, stable=False)
        weights = xp.astype(present, x.dtype) if weights is None else weights
    z = mapped_rows(be, x, whitening, lengths=False)
    if weights is not None:
        z = be.overwrite(z, ~present[:, :, None], 0.0)
    count = count_of(be, first, x)
    half = xp.floor((count + rank + 1) / 2)
    return SearchSample(z, present, xp.astype(first, x.dtype), weights, order, count, rank, half)
