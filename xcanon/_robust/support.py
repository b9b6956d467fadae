"""The minimum covariance determinant (MCD) subset, also where rows lie in a hyperplane.

Each round whitens by some reference rows and searches on those axes. The innermost rows of its
subset are the next reference. Most data need one search. Another follows if the new reference has
another rank, or if the axes were too coarse. Where the rank falls, the subset lay in a hyperplane,
or nearly all of it did, and had a small determinant whatever else it held. The next search is then
among that hyperplane's rows.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend
from .._core.tolerances import precision
from .concentration import nearest
from .rows import Rows, View, repeats, total
from .search import search

ROWS_PER_DIMENSION = 3
"""With fewer, any subset is thin in some direction, and outliers cannot be told from the rest."""

_INNERMOST = 0.8

_RANK_OF_CLEAN_STARTS = 10
"""Up to this rank some start is free of outliers by chance, and the starts are affine invariant.
Above it, rows that hold a sentinel are barred from the search.
"""


class Round(NamedTuple):
    """The state of the search. Its first four arrays are ``(b, n)``, and the rest ``(b, 1)``."""

    reference: Array  # the weights of the next fit
    subset: Array  # flags for rows that hold no outlier, from which the inliers grow
    distance: Array  # the support is the rows for which this is least
    repeated: Array  # flags for the rows that repeat, if most rows do not
    distinct: Array  # the number of different rows
    rank: Array  # of the last search; -1 before the first
    coarse: Array  # the last search asked for better axes
    plain: Array  # there are too few rows for a search
    going: Array
    left: Array  # rounds


def subset_size(be: Backend, count: Array, rank: Array, fraction: float | None) -> Array:
    """The weight of the MCD subset."""
    xp = be.xp
    size = (count + rank + 1) / 2 if fraction is None else xp.maximum(fraction * count, rank + 1)
    return xp.minimum(xp.floor(size * (1 + 2 * precision(be, count).eps)), count)


def first_round(be: Backend, rows: Rows) -> Round:
    """The state before any search. The reference is every row that is not huge."""
    xp, (x, weights, count, huge, _) = be.xp, rows
    no, present = xp.zeros_like(count, dtype=xp.bool), weights > 0
    return Round(
        reference=xp.where(huge, 0.0, weights),
        subset=present,
        distance=weights,
        repeated=present,
        distinct=count,
        rank=xp.full_like(count, -1),
        coarse=no,
        plain=no,
        going=~no,
        left=xp.full_like(count, min(x.shape[1:]) + 4),
    )


def next_round(
    be: Backend, rows: Rows, last: Round, view: View, *, fraction: float | None
) -> Round:
    """Search where the `view` from the last reference shows a need to."""
    xp, (x, weights, count, huge, sentinel) = be.xp, rows
    first, present = last.rank < 0, weights > 0
    known = last.repeated, last.distinct
    repeated, distinct = be.if_any(first, known, repeats, x, view.leverage, present)
    going = last.going & ((view.rank != last.rank) | last.coarse)

    # Copies of one far row can lower a determinant by more than their distance raises it.
    barred = sentinel & (repeated | (view.rank > _RANK_OF_CLEAN_STARTS))
    pool = xp.where(view.off_span | barred, 0.0, weights)
    pooled = total(be, pool)
    tied = xp.any(view.off_span & present & ~huge, axis=1, keepdims=True) & ~first
    size = subset_size(be, xp.where(tied, pooled, count), view.rank, fraction)
    size = xp.minimum(size, pooled)
    available = xp.minimum(xp.where(tied, pooled, count), distinct)
    few = (available < ROWS_PER_DIMENSION * view.rank) | (view.rank < 1)
    plain = last.plain | (going & few & (view.rank > last.rank))
    searching = going & ~few

    unsearched = view.leverage + 0, xp.zeros_like(searching[:, 0])
    arrays = x, view.z * xp.sqrt(view.count)[:, :, None], pool, size[:, 0], view.live
    distance, coarse = be.recompute_where(searching[:, 0], unsearched, search, arrays)
    distance = xp.where(view.off_span | xp.isnan(distance), math.inf, distance)

    innermost = xp.maximum(xp.ceil(_INNERMOST * size), view.rank + 1)
    sizes = xp.stack([size, innermost], axis=1)
    both = nearest(be, xp.stack([distance, distance], axis=1), pool[:, None, :], sizes)
    subset = xp.where(searching, both[:, 0, :] > 0, last.reference > 0)
    # A hyperplane with fewer rows than the support does not hold the least determinant.
    holds_support = first | (pooled >= subset_size(be, count, last.rank, fraction))
    return Round(
        reference=xp.where(searching, both[:, 1, :], last.reference),
        subset=xp.where(plain, present, xp.where(going, subset, last.subset)),
        distance=xp.where(going & holds_support, distance, last.distance),
        repeated=repeated,
        distinct=distinct,
        rank=xp.where(going, view.rank, last.rank),
        coarse=coarse[:, None],
        plain=plain,
        going=searching & (last.left > 1),
        left=last.left - 1,
    )


def support_of(be: Backend, rows: Rows, last: Round, size: Array) -> Array:
    """Flags for the nearest rows after the `last` round, of total weight `size` or just over."""
    xp, present = be.xp, rows.weights > 0
    order = xp.argsort(xp.where(present, last.distance, math.inf), axis=1, stable=False)
    ordered = xp.take_along_axis(rows.weights, order, axis=1)
    inside = xp.cumulative_sum(ordered, axis=1) - ordered < size
    inside = xp.take_along_axis(inside, xp.argsort(order, axis=1, stable=False), axis=1)
    return present & (inside | last.plain)
