"""The minimum covariance determinant (MCD) subset, also where rows lie in a hyperplane.

Each round whitens by some reference rows and searches on those axes. The innermost rows of its
subset are the next reference. Most data need one search. Another follows if the new reference has
another rank, or if the axes were too coarse. Where the rank falls, the subset lay in a hyperplane,
or nearly all of it did, and had a small determinant whatever else it held. The next search is then
among that hyperplane's rows.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree
from .._core.tolerances import Tolerance, precision
from .concentration import nearest
from .rows import repeats, total, view_from
from .search import search

ROWS_PER_DIMENSION = 3
"""With fewer, any subset is thin in some direction, and outliers cannot be told from the rest."""

_INNERMOST = 0.8


class Round(NamedTuple):
    """The state of the search. Its flags and numbers are ``(b, 1)``."""

    reference: Array  # (b, n), weights
    subset: Array  # (b, n), flags: rows that hold no outlier, from which the inliers grow
    distance: Array  # (b, n): the support is the rows for which this is least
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


def find_subset(
    be: Backend, x: Array, weights: Array, huge: Array, tolerance: Tolerance, fraction: float | None
) -> tuple[Round, Array]:
    """The last round, and flags for the rows that repeat in data whose rows mostly do not."""
    xp, (b, n, p) = be.xp, x.shape
    count, present = total(be, weights), weights > 0

    def step(state: Tree) -> Tree:
        last, repeated, distinct = state
        view = view_from(be, x, last.reference, tolerance)
        first = last.rank < 0
        repeated, distinct = be.if_any(
            first, (repeated, distinct), repeats, x, view.leverage, present
        )
        going = last.going & ((view.rank != last.rank) | last.coarse)

        pool = xp.where(view.off_span, 0.0, weights)
        pooled = total(be, pool)
        tied = xp.any(view.off_span & present & ~huge, axis=1, keepdims=True) & ~first
        size = subset_size(be, xp.where(tied, pooled, count), view.rank, fraction)
        size = xp.minimum(size, pooled)
        rows = xp.minimum(xp.where(tied, pooled, count), distinct)
        few = (rows < ROWS_PER_DIMENSION * view.rank) | (view.rank < 1)
        plain = last.plain | (going & few & (view.rank > last.rank))
        searching = going & ~few

        z = view.z * xp.sqrt(view.count)[:, :, None]
        unsearched = view.leverage + 0, xp.zeros_like(searching[:, 0])
        arrays = x, z, pool, size[:, 0], view.live
        distance, coarse = be.recompute_where(searching[:, 0], unsearched, search, arrays)
        distance = xp.where(view.off_span | xp.isnan(distance), math.inf, distance)

        inner = xp.maximum(xp.ceil(_INNERMOST * size), view.rank + 1)
        sizes = xp.stack([size, inner], axis=1)
        both = nearest(be, xp.stack([distance, distance], axis=1), pool[:, None, :], sizes)
        subset = xp.where(searching, both[:, 0, :] > 0, last.reference > 0)
        holds_support = first | (pooled >= subset_size(be, count, last.rank, fraction))
        this = Round(
            reference=xp.where(searching, both[:, 1, :], last.reference),
            subset=xp.where(going, subset, last.subset),
            distance=xp.where(going & holds_support, distance, last.distance),
            rank=xp.where(going, view.rank, last.rank),
            coarse=coarse[:, None],
            plain=plain,
            going=searching & (last.left > 1),
            left=last.left - 1,
        )
        return this, repeated, distinct

    no, rounds = be.full((b, 1), False, xp.bool), be.asarray(min(n, p) + 4)
    reference, unknown = xp.where(huge, 0.0, weights), xp.full_like(count, -1)
    start = Round(reference, present, weights, unknown, no, no, ~no, rounds), present, count
    last, repeated, _ = be.loop_while(lambda state: state[0].going, step, start)
    rare = 2 * xp.count_nonzero(repeated, axis=1) < xp.count_nonzero(present, axis=1)
    return last, repeated & rare[:, None]
