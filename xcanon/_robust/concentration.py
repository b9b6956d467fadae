"""Concentration steps (Rousseeuw and Van Driessen 1999), from many starts at once.

A step fits a subset, and replaces it with the rows that are nearest to that fit. The determinant of
the subset's covariance never rises. A subset is a weight for each row, ``(b, starts, n)``.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, tree_map
from .._core.tolerances import precision

LEAST_GAIN = 1e-4
"""A start has converged when a step lowers its log determinant by less than this."""


class Problem(NamedTuple):
    """The search for a subset of total weight `size` with the least covariance determinant."""

    z: Array  # (b, n, k), whitened
    weights: Array  # (b, n)
    size: Array  # (b,)
    ridge: Array  # (b, k), added to the variances, so that a subset within a hyperplane has a fit


class Ellipsoids(NamedTuple):
    """The fit of each start's subset."""

    mean: Array  # (b, starts, 1, k)
    whitening: Array  # (b, starts, k, k), upper triangular
    log_det: Array  # (b, starts); inf if the covariance could not be factored


def from_starts(be: Backend, problem: Problem, starts: Array, steps: int) -> Ellipsoids:
    """Up to `steps` steps from the subsets of rows ``(b, starts, k + 1)``, padded with -1."""
    xp = be.xp
    fused = be.kernel("concentration", *problem, starts, steps, LEAST_GAIN, _tie(be, problem.z))
    if fused is not None:
        return Ellipsoids(*fused)

    def block(problem: Problem, starts: Array) -> Ellipsoids:
        used = starts >= 0
        flat = xp.reshape(xp.where(used, starts, 0), (starts.shape[0], -1))
        rows = xp.reshape(be.take_rows(problem.z, flat), (*starts.shape, problem.z.shape[2]))
        first = _fit(be, rows, xp.astype(used, rows.dtype), problem.ridge)
        return concentrate(be, problem, first, steps)

    cost = starts.shape[1] * math.prod(problem.z.shape[1:])
    return be.map_blocks(block, (problem, starts), cost=cost, at_least=4)


def concentrate(be: Backend, problem: Problem, fits: Ellipsoids, steps: int) -> Ellipsoids:
    """Take up to `steps` steps from each fit."""
    xp = be.xp
    z, weights, size, ridge = problem

    def step(state: Tree) -> Tree:
        fits, going, left = state
        distance = squared_distances(be, z, fits)
        subsets = nearest(be, distance, weights[:, None, :], size[:, None, None])
        new = _fit(be, z[:, None, :, :], subsets, ridge)

        def if_going(new: Array, old: Array) -> Array:
            return xp.where(going if new.ndim == 2 else going[:, :, None, None], new, old)

        gained = new.log_det < fits.log_det - LEAST_GAIN
        return tree_map(if_going, new, fits), going & gained & (left > 1), left - 1

    fits = fits._replace(log_det=xp.full_like(fits.log_det, math.inf))  # it was of another size
    start = fits, xp.ones_like(fits.log_det, dtype=xp.bool), be.asarray(steps)
    return be.loop_while(lambda state: state[1], step, start)[0]


def squared_distances(be: Backend, z: Array, fits: Ellipsoids) -> Array:
    """From each fit to each row, ``(b, starts, n)``."""
    return be.squares((z[:, None, :, :] - fits.mean) @ fits.whitening)


def nearest(be: Backend, distance: Array, weights: Array, size: Array) -> Array:
    """The subset of total weight `size` with the least distances, along the last axis.

    Rows that tie for the last place share it, so that neither rounding nor row order chooses.
    """
    xp, tie = be.xp, _tie(be, distance)
    weights = xp.broadcast_to(weights, distance.shape)
    order = xp.argsort(distance, axis=-1, stable=False)
    totals = xp.cumulative_sum(xp.take_along_axis(weights, order, axis=-1), axis=-1)
    last = xp.count_nonzero(totals[..., :-1] < size, axis=-1, keepdims=True)
    limit = xp.take_along_axis(distance, xp.take_along_axis(order, last, axis=-1), axis=-1)
    inside = xp.where(distance < limit * (1 - tie), weights, 0.0)
    tied = xp.where(distance <= limit * (1 + tie), weights, 0.0) - inside
    wanted = size - xp.sum(inside, axis=-1, keepdims=True)
    offered = xp.sum(tied, axis=-1, keepdims=True)
    return inside + tied * xp.where(wanted < offered, wanted / offered, 1.0)


def _tie(be: Backend, like: Array) -> float:
    """Distances that differ by less than this share count as equal."""
    return float(precision(be, like).eps ** 0.5)


def _fit(be: Backend, rows: Array, subsets: Array, ridge: Array) -> Ellipsoids:
    xp = be.xp
    shares = (subsets / xp.sum(subsets, axis=-1, keepdims=True))[:, :, None, :]
    mean = shares @ rows
    centred = rows - mean
    diagonal = ridge[:, None, None, :] * be.eye(rows.shape[-1], rows.dtype)
    upper, whitening = be.cholesky((centred.mT * shares) @ centred + diagonal)
    log_det = 2 * xp.sum(xp.log(be.diagonal(upper)), axis=-1)
    return Ellipsoids(mean, whitening, xp.where(xp.isfinite(log_det), log_det, math.inf))
