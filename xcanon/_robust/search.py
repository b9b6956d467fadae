"""FastMCD with starts that depend on neither coordinates, nor row order, nor a seed.

The rows are put in the order of their leverage, which is affine invariant, and the starts are fixed
places in that order.
"""

import math
from functools import cache

import numpy as np

from .._backend import Array, Backend, Tree, tree_map
from .._core.tolerances import precision
from .concentration import Ellipsoids, Problem, concentrate, from_starts, squared_distances

_GROUP, _MOST_GROUPS = 64, 8
"""The starts in a group, and the most groups."""

_EARLY_STEPS, _MOST_STEPS = 8, 50
"""Every start takes the early steps, and the best goes on. After FastMCD's usual two, the starts
rank so poorly that the search often ends 0.1 above the least log determinant of `pulpfiber`.
"""

_BITS = 15


def search(be: Backend, x: Array, z: Array, weights: Array, size: Array, live: Array) -> Tree:
    """Squared distances ``(b, n)`` from the best subset found, and flags for a search to repeat.

    `z` holds the rows `x` on axes of unit variance, of which those not `live` ``(b, k)`` are 0.
    The search must be repeated on other axes if its subset is too thin for these to resolve.
    """
    xp, eps = be.xp, precision(be, z).eps
    floor, reach = eps ** (2 / 3), 1 / eps
    z = xp.where(xp.abs(z) < reach, z, reach)  # no square overflows
    problem = Problem(z, weights, size, xp.where(live, xp.full_like(z[:, 0, :], floor), 1.0))

    rows, sample_weights = _sample(be, z, weights)
    share = xp.sum(sample_weights, axis=1) / xp.sum(weights, axis=1)
    sample = Problem(be.take_rows(z, rows), sample_weights, size * share, problem.ridge)
    distinct = (sample_weights > 0) & ~equals_previous(be, be.take_rows(x, rows))
    best = _best_start(be, sample, distinct, xp.count_nonzero(live, axis=1, keepdims=True))

    best = concentrate(be, problem, best, _MOST_STEPS)
    resolved = xp.sum(best.whitening**2, axis=(1, 2, 3)) < 0.01 / floor
    return squared_distances(be, z, best)[:, 0, :], ~resolved


def equals_previous(be: Backend, rows: Array) -> Array:
    """Flags ``(b, n)`` for the rows that repeat the one before."""
    same = be.xp.all(rows[:, 1:, :] == rows[:, :-1, :], axis=-1)
    return be.xp.concat([be.full((rows.shape[0], 1), False, be.xp.bool), same], axis=1)


def _sample(be: Backend, z: Array, weights: Array) -> tuple[Array, Array]:
    """The rows that the starts work on, in the order of their leverage, and their weights.

    They are all the rows, unless too many have weight. Then they are evenly spaced in that order.
    """
    xp = be.xp
    n, most = z.shape[1], max(512, 16 * z.shape[2])
    order = xp.argsort(xp.where(weights > 0, be.squares(z), math.inf), axis=1, stable=False)
    weights = xp.take_along_axis(weights, order, axis=1)
    if n <= most:
        return order, weights

    totals = xp.cumulative_sum(weights, axis=1)
    targets = (xp.astype(be.arange(most), z.dtype) + 0.5) / most * totals[:, -1:]

    def bisect(_: Array, state: Tree) -> Tree:
        low, high = state
        middle = (low + high) // 2
        beyond = xp.take_along_axis(totals, middle, axis=1) < targets
        return xp.where(beyond, middle + 1, low), xp.where(beyond, high, middle)

    first = xp.zeros_like(order[:, :most])
    spaced = be.loop(n.bit_length(), bisect, (first, first + (n - 1)))[1]
    many = weights[:, most : most + 1] > 0
    rows = xp.where(many, xp.take_along_axis(order, spaced, axis=1), order[:, :most])
    return rows, xp.where(many, 1.0, weights[:, :most])


def _best_start(be: Backend, sample: Problem, distinct: Array, rank: Array) -> Ellipsoids:
    """The least determinant after the early steps. A start is ``rank + 1`` `distinct` rows."""
    xp, (b, _, k), dtype = be.xp, sample.z.shape, sample.z.dtype
    count = xp.count_nonzero(distinct, axis=1, keepdims=True)
    rows = xp.argsort(xp.astype(~distinct, xp.int8), axis=1)
    wanted, draws = _GROUP * _groups(be, count, rank), be.asarray(_draws(k), rank.dtype)
    # A trace cannot know how many starts are wanted, and so takes one group at a time.
    width = _GROUP if be.is_traced(wanted) else int(xp.max(wanted))

    def try_starts(state: Tree) -> Tree:
        done, best = state
        index = done + be.arange(width)
        places = _places(be, xp.take(draws, index, axis=1), count, xp.minimum(rank + 1, count))
        starts = xp.take_along_axis(rows[:, None, :], xp.where(places < 0, 0, places), axis=2)
        found = from_starts(be, sample, xp.where(places < 0, -1, starts), _EARLY_STEPS)
        found = found._replace(log_det=xp.where(index < wanted, found.log_det, math.inf))
        return done + width, _least(be, tree_map(lambda *two: xp.concat(two, axis=1), best, found))

    identity = xp.broadcast_to(be.eye(k, dtype), (b, 1, k, k))
    none = Ellipsoids(be.full((b, 1, 1, k), 0.0, dtype), identity, be.full((b, 1), math.inf, dtype))
    start = be.full((), 0, rank.dtype), none
    return be.loop_while(lambda state: state[0] < wanted, try_starts, start)[1]


def _groups(be: Backend, count: Array, rank: Array) -> Array:
    """How many groups of starts each data set gets, ``(b, 1)``.

    As the rank grows, fewer starts are free of outliers, until hardly any is and the steps do all
    the work. Among few rows the steps are cheap, and soon stop at a local minimum.
    """
    xp = be.xp
    for_rank = xp.where(rank > 32, 1, xp.where(rank > 8, 4, rank // 2))
    wanted = xp.maximum(for_rank, 160 // xp.where(count > 0, count, 1))
    return xp.where(wanted > _MOST_GROUPS, _MOST_GROUPS, xp.where(wanted < 1, 1, wanted))


@cache
def _draws(k: int) -> Array:
    """Integers, so that both precisions draw the same rows. NumPy never changes this stream."""
    uniform = np.random.RandomState(0).random_sample((k + 1, _MOST_GROUPS * _GROUP))
    return (uniform * 2**_BITS).astype(np.int32)


def _places(be: Backend, draws: Array, count: Array, size: Array) -> Array:
    """Sets of `size` integers under `count`, padded with -1 to ``(b, starts, k + 1)``.

    This is Floyd's algorithm for a sample without replacement.
    """
    xp, (width, starts) = be.xp, draws.shape
    column = be.arange(width)

    def draw(j: Array, chosen: Array) -> Array:
        top = count - size + j
        place = draws[j, :] * (top + 1) // 2**_BITS
        place = xp.where(xp.any(chosen == place[:, :, None], axis=-1), top, place)
        return xp.where((column == j) & (j < size[:, :, None]), place[:, :, None], chosen)

    return be.loop(width, draw, be.full((count.shape[0], starts, width), -1, count.dtype))


def _least(be: Backend, fits: Ellipsoids) -> Ellipsoids:
    """The fit with the least determinant."""
    best = be.xp.argmin(fits.log_det, axis=1, keepdims=True)

    def of_best(array: Array) -> Array:
        index = best if array.ndim == 2 else best[:, :, None, None]
        return be.xp.take_along_axis(array, index, axis=1)

    return tree_map(of_best, fits)
