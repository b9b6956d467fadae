"""Orthonormal bases for the terms of a linear model, and for the responses."""

from functools import partial
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.grouping import group_counts, group_sums, of_own_group
from ..._core.sums import present_rows
from ..._inputs.datasets import DataSets
from ..angles import live_columns
from ..arguments import as_count
from .column_basis import ColumnBasis, column_basis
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


def design_of(
    data: DataSets, terms: Terms, weights: Array | None, *, with_rounding: bool
) -> RankedDesign:
    """The bases and degrees of freedom of the terms, over the rows that have weight."""
    be, (tested, covariates, strata, others, intercept, absorbed) = data.be, terms
    if isinstance(tested, Factor) and absorbed:
        return _with_absorbed_groups(data, tested, covariates, strata, weights)
    if isinstance(tested, Factor) and terms.groups_alone:
        return _one_way(be, data.x[:1, :, :1], weights, tested.codes, groups=tested.levels)
    tested = indicators(be, data.x, tested)
    columns = join(be, covariates, tested, others)
    found = _term_basis(be, columns, strata, weights, centre=intercept, with_rounding=with_rounding)
    z, start, stop = found.z, width(covariates), width(covariates) + width(tested)
    if others is not None:  # move the tested columns to the end
        z = be.xp.concat([z[:, :, :start], z[:, :, stop:], z[:, :, start:stop]], axis=-1)
    parts = z[:, :, : terms.nuisance], z[:, :, terms.nuisance :]
    nuisance_df, hypothesis_df = (_rank(be, found._replace(z=part), weights) for part in parts)
    means = int(intercept) if found.levels is None else found.levels
    return RankedDesign(Design(z), nuisance_df + means, hypothesis_df, found.rounding)


def _with_absorbed_groups(
    data: DataSets,
    groups: Factor,
    covariates: Regressors | None,
    strata: Factor | None,
    weights: Array | None,
) -> RankedDesign:
    """These have no basis. Their degrees of freedom are the difference of two models' ranks."""
    be, design, nuisance = data.be, Design(data.x[:1, :, :0], groups.codes), covariates
    full, reduced = (_levels_with_rows(data, one, weights) for one in (groups, strata))
    if covariates is not None:
        known = _term_basis(be, covariates, strata, weights)
        design, reduced = design._replace(basis=known.z), reduced + _rank(be, known, weights)
    if strata is not None and strata.levels > 1:
        nuisance = join(be, covariates, indicators(be, data.x, strata))
    if nuisance is not None:
        added = _term_basis(be, nuisance, groups, weights)
        design, full = design._replace(within_groups=added.z), full + _rank(be, added, weights)
    return RankedDesign(design, reduced, full - reduced, None)


def _term_basis(
    be: Backend, term: Regressors, within: Factor | None, weights: Array | None, **options: bool
) -> ColumnBasis:
    """Column by column. The batch shares it if it shares the term, the factor and the weights."""
    arrays = term.values, within and within.codes, weights
    sizes = [array.shape[0] for array in arrays if array is not None]
    b = next((size for size in sizes if size != 1), 1)
    values = present_rows(be, for_batch(be, term.values, b), weights)
    return column_basis(be, values, weights, within, term.tolerance, stepwise=True, **options)


def _rank(be: Backend, found: ColumnBasis, weights: Array | None) -> Any:
    k = found.z.shape[-1]
    return k if found.rank is None or k == 0 else _live_count(be, found.z, weights)


@jit
def _one_way(
    be: Backend, like: Array, weights: Array | None, codes: Array, *, groups: int
) -> RankedDesign:
    """The model of groups alone. Helmert's contrasts compare each with all those before it."""
    xp, dtype = be.xp, like.dtype
    counts = group_counts(be, weights, codes, groups, dtype).mT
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
    basis_of = partial(column_basis, be, with_rounding=with_rounding, centre=terms.intercept)
    if covariates is None:
        return basis_of(data.x, data.weights, terms.strata, data.tolerance)

    def after_covariates(x: Array, known: Array, weights: Array | None) -> ColumnBasis:
        known = present_rows(be, known, weights)
        both = join(be, covariates._replace(values=known), Regressors(x, data.tolerance))
        found = basis_of(both.values, weights, terms.strata, both.tolerance, stepwise=True)
        rank = be.full((x.shape[0],), p) if found.rank is None else found.rank
        z, rank = _live_part(be, found.z[:, :, terms.nuisance :], rank, weights)
        return found._replace(z=z, rank=rank)

    arrays = (data.x, for_batch(be, covariates.values, b), data.weights)
    return be.map_blocks(after_covariates, arrays, cost=n * (p + terms.nuisance) // 32)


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
