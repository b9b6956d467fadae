"""Orthonormal bases for the terms of a linear model, and for the responses."""

import math
from functools import partial
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.basis import basis, stepwise_basis
from ..._core.blocks import over_data_sets
from ..._core.factor import factor
from ..._core.factorization import Factorization
from ..._core.grouping import centre_groups, group_sums, of_own_group
from ..._core.location import apply, uncentred_length
from ..._core.sums import present_rows, reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision, usable
from ..._inputs.datasets import DataSets
from ..angles import live_columns
from ..arguments import as_count
from .terms import Factor, Regressors, Terms, for_batch, indicators, join, width


class Design(NamedTuple):
    """Bases of the terms, ``(b, n, ·)`` or ``(1, n, ·)``, whose columns are orthonormal or zero."""

    basis: Array
    """Of the covariates within the strata, and of what the other terms add to the rest of the
    model; followed by what the tested columns add to the covariates."""
    groups: Array | None = None
    """The codes of groups that are absorbed. Then `basis` has only the covariates."""
    within_groups: Array | None = None
    """Of what the covariates and strata add to those groups."""


class Bases(NamedTuple):
    """What resampling needs of an observed test."""

    z: Array  # (b, n, k)
    rounding: Array  # (b,): see `rounding_bound`
    design: Design | None = None  # None for one sample, whose design is a column of ones


class RankedDesign(NamedTuple):
    """The design and its degrees of freedom, which are plain numbers where the shapes give them."""

    design: Design
    nuisance_df: Any  # of the intercept, strata, covariates and other terms
    hypothesis_df: Any
    rounding: Array | None  # see `rounding_bound`


class ColumnBasis(NamedTuple):
    """An orthonormal basis of some columns, after an intercept or an absorbed factor."""

    z: Array
    rank: Array | None  # -1 for data that are not finite; None if known to be full
    levels: Array | None  # of the factor, those that have rows
    rounding: Array | None


def flagged_data(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> DataSets:
    """The data sets that a fallback gets. Their weights and absent rows may not have been checked.

    A data set with a weight that is refused gets NaN for its rows, and so the rank -1.
    """
    if weights is not None and not be.is_differentiated(x, weights):
        sound = (weights >= 0) & usable(be, weights * weights.shape[1])
        sound = be.all_in_each(sound)[:, None, None]
        weights = be.xp.where(sound, weights, 1.0)
        x = be.xp.where(sound, present_rows(be, x, weights), math.nan)
    return DataSets(be, x, weights, None, tolerance, tuple(x.shape[:1]), (), None, "propagate")


def design_of(
    data: DataSets, terms: Terms, weights: Array | None, *, with_rounding: bool
) -> RankedDesign:
    """The bases and degrees of freedom of the terms, over the rows that have weight."""
    be, (tested, covariates, strata, others, intercept, _) = data.be, terms
    if isinstance(tested, Factor) and not terms.absorbed:
        if terms.groups_alone:
            return _one_way(be, data.x[:1, :, :1], weights, tested.codes, groups=tested.levels)
        tested = indicators(be, data.x, tested)

    options = {"with_rounding": with_rounding, "centre": intercept}

    def basis_of(term: Regressors, absorbed: Factor | None) -> ColumnBasis:
        b = term.values.shape[0] if absorbed is None else absorbed.codes.shape[0]
        b = weights.shape[0] if weights is not None else term.values.shape[0] if b == 1 else b
        values = present_rows(be, for_batch(be, term.values, b), weights)
        return _basis(be, values, weights, absorbed, term.tolerance, stepwise=True, **options)

    def rank(found: ColumnBasis, start: int = 0, stop: int | None = None) -> Any:
        columns = found.z[:, :, start:stop]
        if found.rank is None or columns.shape[-1] == 0:
            return columns.shape[-1]
        return _live_count(be, columns, weights)

    if isinstance(tested, Regressors):
        found = basis_of(join(be, covariates, tested, others), strata)
        if others is not None:  # move the tested columns to the end
            z, start, stop = found.z, width(covariates), width(covariates) + width(tested)
            blocks = [z[:, :, :start], z[:, :, stop:], z[:, :, start:stop]]
            found = found._replace(z=be.xp.concat(blocks, axis=-1))
        means = int(intercept) if found.levels is None else found.levels
        fitted = rank(found, 0, terms.nuisance) + means
        return RankedDesign(Design(found.z), fitted, rank(found, terms.nuisance), found.rounding)

    # Absorbed groups have no basis. Their degrees of freedom are a difference of two ranks.
    design = Design(data.x[:1, :, :0], tested.codes)
    full, reduced = (_levels_with_rows(data, one, weights) for one in (tested, strata))
    nuisance = covariates
    if covariates is not None:
        known = basis_of(covariates, strata)
        design, reduced = design._replace(basis=known.z), reduced + rank(known)
    if strata is not None and strata.levels > 1:
        nuisance = join(be, covariates, indicators(be, data.x, strata))
    if nuisance is not None:
        added = basis_of(nuisance, tested)
        design, full = design._replace(within_groups=added.z), full + rank(added)
    return RankedDesign(design, reduced, full - reduced, None)


@jit
def _one_way(
    be: Backend, like: Array, weights: Array | None, codes: Array, *, groups: int
) -> RankedDesign:
    """The model of groups alone. Helmert's contrasts compare each with all those before it."""
    xp, dtype = be.xp, like.dtype
    ones = be.full((*codes.shape, 1), 1.0, dtype)
    counts = group_sums(be, ones if weights is None else weights, codes, groups).mT
    own, before = counts[:, :, 1:], xp.cumulative_sum(counts, axis=-1)[:, :, :-1]
    live = (own > 0) & (before > 0)
    length = xp.sqrt(xp.where(live, own * before * (own + before), 1.0))
    level, column = be.arange(groups)[:, None], be.arange(groups)[1:]
    contrasts = xp.where(level == column, before, xp.where(level < column, -own, 0.0))
    basis = of_own_group(be, xp.where(live, contrasts / length, 0.0), codes)
    return RankedDesign(Design(basis), 1.0, as_count(be, live[:, 0, :], dtype), None)


def response_basis(
    data: DataSets, terms: Terms, design: Design, *, with_rounding: bool
) -> ColumnBasis:
    """The basis of what the data add to the strata, covariates and other terms.

    Covariates and data are factored together, since in residuals alone rounding error could be
    taken for a dimension.
    """
    be, (b, n, p), covariates = data.be, data.x.shape, terms.covariates
    if terms.others is not None:
        added = design.basis[:, :, width(covariates) : terms.nuisance]
        covariates = join(be, covariates, Regressors(added, data.tolerance._replace(stored=(0.0,))))
    basis_of = partial(_basis, be, with_rounding=with_rounding, centre=terms.intercept)
    if covariates is None:
        return basis_of(data.x, data.weights, terms.strata, data.tolerance, stepwise=False)

    def after_covariates(x: Array, known: Array, weights: Array | None) -> ColumnBasis:
        known = present_rows(be, known, weights)
        both = join(be, covariates._replace(values=known), Regressors(x, data.tolerance))
        found = basis_of(both.values, weights, terms.strata, both.tolerance, stepwise=True)
        rank = be.full((x.shape[0],), p) if found.rank is None else found.rank
        z, rank = _live_part(be, found.z[:, :, terms.nuisance :], rank, weights)
        return found._replace(z=z, rank=rank)

    arrays = (data.x, for_batch(be, covariates.values, b), data.weights)
    return be.map_blocks(after_covariates, arrays, cost=n * (p + terms.nuisance) // 32)


def plain_basis(
    data: DataSets, within: Factor | None = None, *, with_rounding: bool
) -> ColumnBasis:
    """The basis of the data about their mean, or about their means `within` some groups."""
    arrays = data.x, data.weights, within, data.tolerance
    return _basis(data.be, *arrays, stepwise=False, with_rounding=with_rounding, centre=True)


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


def _basis(
    be: Backend,
    x: Array,
    weights: Array | None,
    absorbed: Factor | None,
    tolerance: Tolerance,
    *,
    stepwise: bool,
    with_rounding: bool,
    centre: bool,
) -> ColumnBasis:
    levels = None
    if absorbed is not None:
        x, levels = _absorb(be, x, weights, absorbed.codes, levels=absorbed.levels)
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


def _levels_with_rows(data: DataSets, term: Factor | None, weights: Array | None) -> Any:
    if term is None:
        return 1
    be, dtype = data.be, data.x.dtype
    weights = be.full((*term.codes.shape, 1), 1.0, dtype) if weights is None else weights
    return as_count(be, group_sums(be, weights, term.codes, term.levels)[:, :, 0] > 0, dtype)


@jit
def _live_count(be: Backend, z: Array, weights: Array | None) -> Array:
    return as_count(be, live_columns(be, z, weights), z.dtype)


@jit
def _live_part(be: Backend, z: Array, rank: Array, weights: Array | None) -> Tree:
    """Count the columns that are not zero, and drop most others from wide data."""
    xp, live = be.xp, live_columns(be, z, weights)
    if z.shape[2] >= z.shape[1]:
        order = xp.argsort(xp.astype(~live, xp.int8), axis=-1, stable=True)
        z = xp.take_along_axis(z, order[:, None, : max(z.shape[1] - 1, 1)], axis=-1)
    return z, xp.where(rank < 0, rank, xp.astype(xp.count_nonzero(live, axis=-1), rank.dtype))
