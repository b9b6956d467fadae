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

_EARLY_STEPS, _FINALISTS = 6, 16
"""After these steps, the best starts go on until they converge. The usual two steps rank them
so poorly that the search ends over 0.05 above the least log determinant of `milk` and `pulpfiber`.
"""

_MOST_STEPS = 50

_STARTS_PER_RANK, _FEWEST_STARTS = 32, 64
"""A start of few rows is likelier to be free of outliers, so a low rank needs fewer starts."""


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
    starts = _starts(be, distinct, xp.count_nonzero(live, axis=1), z)

    early = from_starts(be, sample, starts, _EARLY_STEPS).log_det
    starts = be.take_rows(starts, xp.argsort(early, axis=1)[:, :_FINALISTS])
    best = _best(be, from_starts(be, sample, starts, _MOST_STEPS))
    if rows.shape[1] < z.shape[1]:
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


@cache
def _uniforms(k: int) -> Array:
    """One for each row of each start. NumPy promises never to change this generator's stream."""
    # Beyond 32 variables hardly any start is free of outliers, and the steps do all the work.
    starts = (
        min(max(_STARTS_PER_RANK * (k - 1), _FEWEST_STARTS), 256) if k <= 32 else _FEWEST_STARTS
    )
    return np.random.RandomState(0).random_sample((k + 1, 256))[:, :starts]


def _starts(be: Backend, distinct: Array, rank: Array, z: Array) -> Array:
    """Subsets of ``rank + 1`` of the `distinct` rows, ``(b, starts, k + 1)``, padded with -1."""
    xp, (b, _, k) = be.xp, z.shape
    # As integers, so that both precisions draw the same rows.
    draws = be.asarray((_uniforms(k) * 2**15).astype(np.int32), rank.dtype)
    count = xp.count_nonzero(distinct, axis=1)[:, None]
    size, column = xp.minimum(rank[:, None] + 1, count), be.arange(k + 1)

    def draw(j: Array, chosen: Array) -> Array:
        """Floyd's algorithm for a sample without replacement."""
        top = count - size + j
        place = draws[j, :] * (top + 1) // 2**15
        place = xp.where(xp.any(chosen == place[:, :, None], axis=-1), top, place)
        return xp.where((column == j) & (j < size[:, :, None]), place[:, :, None], chosen)

    places = be.loop(k + 1, draw, be.full((b, draws.shape[1], k + 1), -1, rank.dtype))
    # The rank sets their number, so that redundant columns change nothing. The rest are left empty.
    wanted = be.arange(draws.shape[1]) < _STARTS_PER_RANK * (rank[:, None] - 1)
    used = (places >= 0) & (wanted | (be.arange(draws.shape[1]) < _FEWEST_STARTS))[:, :, None]
    rows = xp.argsort(xp.astype(~distinct, xp.int8), axis=1)
    rows = xp.take_along_axis(rows, xp.reshape(xp.where(used, places, 0), (b, -1)), axis=1)
    return xp.where(used, xp.reshape(rows, places.shape), -1)


def _best(be: Backend, fits: Ellipsoids) -> Ellipsoids:
    """The start with the least determinant."""
    best = be.xp.argmin(fits.log_det, axis=1, keepdims=True)

    def of_best(array: Array) -> Array:
        index = best if array.ndim == 2 else best[:, :, None, None]
        return be.xp.take_along_axis(array, index, axis=1)

    return tree_map(of_best, fits)
