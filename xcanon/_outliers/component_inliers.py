"""The inliers of a model of principal components, chosen robustly in scores and in residuals.

The data may be too wide for a covariance, so the first fit is of the least outlying half in the
sense of Stahel and Donoho, as in ROBPCA (Hubert, Rousseeuw and Vanden Branden 2005). Rows whose
residuals are ordinary join it, and it is fitted again. The rows beyond a gap in the residuals
leave, and the search of `robust_fit` judges the scores of the others.
"""

import math

from .._backend import Array, Backend, Tree, jit
from .._core.distances import safe_root
from .._core.median import median
from .._core.sums import reciprocal
from .._core.tolerances import ROUNDING, Tolerance, precision
from .component_model import mean_and_squares, symmetrised
from .growth import Gap, extreme_square, first_gap
from .principal_axes import held_out, principal_axes
from .sample import least_rows
from .search import Choice, search

_DIRECTIONS = 64
_ROUNDS = 4

_TIE_STEPS = 10
"""In a column that is mostly one value, so many typical steps from it are no sign of an outlier."""


def component_inliers(
    be: Backend, x: Array, weights: Array, k: int, tolerance: Tolerance
) -> Choice:
    """Choose among finite rows with weights ``(b, n)`` and no derivative."""
    xp, present = be.xp, weights > 0
    if x.shape[0] == 0:
        return Choice(present, None, None)
    scores, ordinary = _by_residuals(be, x, weights, k=k, tolerance=tolerance)
    pool = xp.where(ordinary, weights, 0.0)
    inliers = search(be, scores, pool, tolerance=Tolerance(tolerance.rtol)).inliers
    too_few = _total(be, weights) < least_rows(k)
    return Choice(xp.where(too_few, present, inliers), None, too_few)


def _total(be: Backend, weights: Array) -> Array:
    return be.xp.sum(weights, axis=1, keepdims=True)


@jit
def _by_residuals(be: Backend, x: Array, weights: Array, *, k: int, tolerance: Tolerance) -> Tree:
    """The scores ``(b, n, k)`` in a robust fit, and flags for the rows with ordinary residuals."""
    return be.map_entries(_in_blocks, (x, weights), k=k, tolerance=tolerance)


def _in_blocks(be: Backend, x: Array, weights: Array, **options: Tree) -> Tree:
    cost = x.shape[1] * (x.shape[2] + _DIRECTIONS) // 4
    return be.map_blocks(
        lambda *block: _grow_by_residuals(be, *block, **options), (x, weights), cost=cost
    )


def _grow_by_residuals(
    be: Backend, x: Array, weights: Array, *, k: int, tolerance: Tolerance
) -> Tree:
    xp, rtol, (y, floor) = be.xp, tolerance.rtol, _standardised(be, x, weights, tolerance)
    outlyingness = _outlyingness(be, y, weights)
    start = (outlyingness <= median(be, outlyingness, weights, more=k)) & (weights > 0)

    def refit(state: Tree) -> Tree:
        _, _, chosen, _, left = state
        own = xp.where(chosen, weights, 0.0)
        axes = principal_axes(be, y, own, floor, k, rtol)
        scores, _, squares = held_out(be, y, own, axes, floor, k, rtol)
        rounding = 16 * floor * (1 + xp.sum(scores * scores * axes.precisions, axis=-1))
        ordinary = _not_too_large(be, symmetrised(be, squares, floor), weights)
        ordinary = (ordinary | (squares <= rounding)) & (weights > 0)
        return scores, squares, ordinary, xp.any(ordinary != chosen, axis=1) & (left > 1), left - 1

    left = be.full(x.shape[:1], _ROUNDS)
    first = xp.zeros_like(y[:, :, :k]), weights, start, left > 0, left
    scores, squares, ordinary, *_ = be.loop_while(lambda state: state[3], refit, first)
    # Of the other rows, only those beyond a gap in Q leave the fit.
    squares = xp.where(weights > 0, squares, math.inf)
    largest = xp.max(xp.where(ordinary, squares, 0.0), axis=1, keepdims=True)
    gap = Gap(xp.minimum(xp.min(squares, axis=1, keepdims=True), largest), largest, largest)
    ordinary = (squares <= first_gap(be, squares, weights, gap)) & (weights > 0)
    return xp.where(ordinary[:, :, None], scores, 0.0), ordinary


def _standardised(be: Backend, x: Array, weights: Array, tolerance: Tolerance) -> Tree:
    """Columns less their median, over their median step from it; and the Q of their rounding."""
    xp, eps, weights = be.xp, precision(be, x).eps, weights[:, None, :]
    centre = median(be, x.mT, weights, axis=-1)
    rounding = max(ROUNDING * eps, *tolerance.stored) * xp.abs(centre)
    y = xp.where(weights > 0, x.mT - centre, 0.0)
    apart = xp.where(xp.abs(y) > rounding, weights, 0.0)
    step = median(be, xp.abs(y), apart, axis=-1)
    weight_apart = xp.sum(apart, axis=-1, keepdims=True)
    per_step = reciprocal(be, step, weight_apart > 0)
    y = xp.clip(y * per_step, -(eps**-0.5), eps**-0.5)
    tied = 2 * weight_apart <= xp.sum(weights, axis=-1, keepdims=True)
    y = xp.where(tied, y - xp.clip(y, -_TIE_STEPS, _TIE_STEPS), y)
    return y.mT, be.squares(rounding * per_step + eps**0.75, -2)


def _outlyingness(be: Backend, y: Array, weights: Array) -> Array:
    """Each row's largest robust z-score, along the directions from the median to some rows.

    Those rows are evenly spaced in the order of the rows' lengths.
    """
    xp, count = be.xp, min(y.shape[1], _DIRECTIONS)
    order = xp.argsort(xp.where(weights > 0, -be.squares(y), math.inf), axis=1, stable=False)
    present = xp.astype(xp.count_nonzero(weights, axis=1, keepdims=True), order.dtype)
    places = xp.astype(be.arange(count), order.dtype) * present // count
    projected = be.take_rows(y, xp.take_along_axis(order, places, axis=1)) @ y.mT
    deviations = xp.abs(projected - median(be, projected, weights[:, None, :], axis=-1))
    scale = median(be, deviations, weights[:, None, :], axis=-1)
    return xp.max(deviations * reciprocal(be, scale, scale > 0), axis=1)


def _not_too_large(be: Backend, values: Array, weights: Array) -> Array:
    """Flags for all but the `values` that are too large beyond reasonable doubt.

    From those within 2.5 robust standard deviations above the median, every value is added that a
    t interval at level ``0.01 / n`` holds. The t quantile is approximated from the normal one.
    """
    xp, centre = be.xp, median(be, values, weights, axis=-1)
    first = values <= centre + 2.5 * 1.4826 * median(be, xp.abs(values - centre), weights, axis=-1)
    z_square = extreme_square(be, 1 + _total(be, weights))

    def add(_: Array, chosen: Array) -> Array:
        own = xp.where(chosen, weights, 0.0)
        (mean, squares), n = mean_and_squares(be, values, own), _total(be, own)
        df = xp.where(n > 3, n - 1, 2.0)
        reach = safe_root(be, squares * (1 + 1 / (df + 1)) * xp.expm1(z_square / (df - 0.5)))
        return chosen | (values <= mean + reach)

    return be.loop(6, add, first)
