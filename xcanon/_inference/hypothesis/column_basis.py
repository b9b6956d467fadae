"""An orthonormal basis of some columns, and how far rounding can have moved it."""

import math
from functools import partial
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.basis import basis, stepwise_basis
from ..._core.blocks import over_data_sets
from ..._core.factor import factor
from ..._core.factorization import Factorization
from ..._core.grouping import centre_groups
from ..._core.location import apply, uncentred_length
from ..._core.sums import present_rows, reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision, usable
from ..._inputs.datasets import DataSets
from ..arguments import as_count
from .terms import Factor


class ColumnBasis(NamedTuple):
    z: Array
    rank: Array | None  # -1 for data that are not finite; None if known to be full
    levels: Array | None  # of the factor, those that have rows
    rounding: Array | None


def column_basis(
    be: Backend,
    x: Array,
    weights: Array | None,
    within: Factor | None,
    tolerance: Tolerance,
    *,
    stepwise: bool = False,
    with_rounding: bool = False,
    centre: bool = True,
) -> ColumnBasis:
    """Of the columns about their mean, or about their means `within` the levels of a factor.

    If it is `stepwise`, each column of the basis is what one of x adds to those before it.
    """
    levels = None
    if within is not None:
        x, levels = _absorb(be, x, weights, within.codes, levels=within.levels)
    if centre and not with_rounding:
        found = basis(
            be, x, weights, tolerance=tolerance, follow="variables" if stepwise else "any"
        )
        return ColumnBasis(found.z, found.rank, levels, None)
    options: dict[str, Any] = {"tolerance": tolerance, "stepwise": stepwise, "centre": centre}
    z, rank, rounding = over_data_sets(be, partial(_with_rounding, be, **options), x, weights)
    return ColumnBasis(z, rank, levels, rounding)


def _with_rounding(
    be: Backend,
    x: Array,
    weights: Array | None,
    *,
    tolerance: Tolerance,
    stepwise: bool,
    centre: bool,
) -> Tree:
    qr = factor(be, x, weights, tolerance=tolerance, by_variable=stepwise, centre=centre)
    z = stepwise_basis(be, x, qr) if stepwise else apply(be, x, qr, qr.transform)
    return z, qr.rank, be.jit(rounding_bound, be.stop_gradient(qr), tolerance=tolerance)


@jit
def _absorb(be: Backend, x: Array, weights: Array | None, codes: Array, *, levels: int) -> Tree:
    """Centre within the levels, and count those that have rows.

    Each column is then moved to the root mean square of its means. That keeps its length before
    centring, against which the factorization tells rounding error from a dimension.
    """
    xp = be.xp
    centred = centre_groups(be, x, weights, codes, levels)
    means, counts = be.stop_gradient((centred.shift, centred.counts))
    largest = xp.max(xp.abs(means), axis=1, keepdims=True)
    total = xp.sum(counts, axis=1, keepdims=True)
    squares = (means * reciprocal(be, largest, largest > precision(be, x).tiny)) ** 2
    share = xp.sum(squares * counts, axis=1, keepdims=True) * reciprocal(be, total, total > 0)
    moved = present_rows(
        be, be.optimization_barrier(centred.rows) + largest * xp.sqrt(share), weights
    )
    return moved, as_count(be, counts[:, :, 0] > 0, x.dtype)


def rounding_bound(be: Backend, qr: Factorization, tolerance: Tolerance) -> Array:
    """How far rounding in the stored numbers can move a correlation with the basis, ``(b,)``.

    An entry errs by at most half its spacing, and the errors of different rows average out. The
    bound is the worst case up to about 8 rows, and five standard deviations for any number.
    """
    eps = precision(be, qr.length).eps
    # Above half precision, a tolerance holds the spacing with a margin.
    spacing = [max(eps, level if level > 1e-4 else level / ROUNDING) for level in tolerance.stored]
    errors = uncentred_length(be, qr) * be.asarray(spacing, qr.length.dtype)
    moved = be.xp.max(be.squares(errors.mT * qr.transform), axis=-1)
    return 2 * be.xp.sqrt(moved / qr.count[:, 0, 0])


def flagged_data(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> DataSets:
    """The data sets that a fallback gets. Their weights and absent rows may not have been checked.

    A data set with a weight that is refused gets NaN for its rows, and so the rank -1.
    """
    # Rows with a derivative have been checked. But a compiler also traces an eager call's fallback.
    if weights is not None and (be.compiles or not be.is_differentiated(x, weights)):
        sound = (weights >= 0) & usable(be, weights * weights.shape[1])
        sound = be.all_in_each(sound)[:, None, None]
        weights = be.xp.where(sound, weights, 1.0)
        x = be.xp.where(sound, present_rows(be, x, weights), math.nan)
    return DataSets(be, x, weights, None, tolerance, tuple(x.shape[:1]), (), None, "propagate")
