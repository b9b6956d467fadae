"""The terms of a linear model, and orthonormal bases for them and for the responses.

For the bases, a factor is either written out as indicator columns or *absorbed*, by centring every
other variable within its levels. Strata are always absorbed. Groups are if they are many, since
their indicators would take memory that grows with rows times groups.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.basis import basis, stepwise_basis
from ..._core.blocks import over_data_sets
from ..._core.factor import factor
from ..._core.factorization import Factorization
from ..._core.grouping import centre_groups, group_sums, of_own_group
from ..._core.location import apply, uncentred_length
from ..._core.sums import present_rows, reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision, usable
from ..._inputs.checks import check_memory, either, tolerance_for
from ..._inputs.datasets import DataSets
from ..angles import live_columns
from ..arguments import as_count

MOST_INDICATORS = 64
"""Groups that need more indicators than this, the responses and the strata are absorbed."""


class Regressors(NamedTuple):
    """Numeric columns of the design."""

    values: Array  # (b, n, q), or (1, n, q) if the batch shares them; finite
    tolerance: Tolerance
    missing: Array | None = None  # (b, n) or (1, n): rows that hold zeros in place of values


class Factor(NamedTuple):
    codes: Array  # (b, n), or (1, n) if the batch shares them
    levels: int


class Terms(NamedTuple):
    """What the model holds beside the intercept, if it has one.

    The hypothesis is that `tested` adds nothing to the `strata` and `covariates`. What the `others`
    add to all three is orthogonal to the hypothesis. So treating that part as further covariates
    takes it out of the error, and leaves the hypothesis as it is.
    """

    tested: Regressors | Factor
    covariates: Regressors | None
    strata: Factor | None
    others: Regressors | None = None
    intercept: bool = True
    """If not, nothing is centred or absorbed, and a constant may be the tested column."""
    absorbed: bool = False
    """Whether the tested factor is absorbed."""

    @property
    def given(self) -> list[Regressors | Factor]:
        return [term for term in self[:4] if term is not None]

    @property
    def nuisance(self) -> int:
        """The number of columns of the design's basis that are not tested."""
        return width(self.covariates) + width(self.others)

    @property
    def absorbed_groups(self) -> int:
        return self.tested.levels if isinstance(self.tested, Factor) and self.absorbed else 0

    @property
    def shared(self) -> bool:
        """Whether they are the same for all data sets."""
        return all(term[0].shape[0] == 1 for term in self.given)

    @property
    def groups_alone(self) -> bool:
        return isinstance(self.tested, Factor) and len(self.given) == 1

    @property
    def full_rank_df(self) -> tuple[int, int]:
        """The most degrees of freedom that the hypothesis can have, and the whole model."""
        tested = self.tested.levels - 1 if isinstance(self.tested, Factor) else width(self.tested)
        means = self.strata.levels if self.strata else int(self.intercept)
        return tested, means + self.nuisance + tested

    @property
    def arrays(self) -> Tree:
        """Each term's values or codes."""
        return tuple(term and term[0] for term in self[:4])

    @property
    def layout(self) -> "Terms":
        """The terms without their arrays, which can be an option of a compiled function."""
        given: Any = self[:4]
        terms = [term and type(term)(None, term[1]) for term in given]
        return Terms._make([*terms, *self[4:]])

    def holding(self, arrays: Tree) -> "Terms":
        """The same terms, with other `arrays`."""
        pairs: Any = zip(self[:4], arrays, strict=True)
        terms = [term and type(term)(array, *term[1:]) for term, array in pairs]
        return Terms._make([*terms, *self[4:]])

    def with_arrays(self, change: Callable[[Array], Array]) -> "Terms":
        """The same terms, with each one's values or codes changed."""
        return self.holding(tree_map(change, self.arrays))


class Design(NamedTuple):
    """Bases of the terms, ``(b, n, ·)`` or ``(1, n, ·)``, whose columns are orthonormal or zero."""

    basis: Array
    """Of the covariates within the strata, and of what the other terms add to the rest of the
    model; followed by what the tested columns add to the covariates."""
    groups: Array | None = None
    """The codes of groups that are absorbed. Then `basis` has only the covariates."""
    within_groups: Array | None = None
    """Of what the covariates and strata add to those groups."""


class Model(NamedTuple):
    """The design and its degrees of freedom, which are plain numbers where the shapes give them."""

    design: Design
    nuisance_df: Any  # of the intercept, strata, covariates and other terms
    hypothesis_df: Any
    rounding: Array | None  # see `rounding_bound`


class Span(NamedTuple):
    """An orthonormal basis of some columns, after an intercept or an absorbed factor."""

    z: Array
    rank: Array | None  # -1 for data that are not finite; None if known to be full
    levels: Array | None  # of the factor, those that have rows
    rounding: Array | None


def as_data_sets(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> DataSets:
    """The rows that a fast path has flagged, which may have been read `in_place`.

    A data set with a weight that is refused gets NaN for its rows, and so the rank -1.
    """
    if weights is not None and not be.is_differentiated(x, weights):
        sound = (weights >= 0) & usable(be, weights * weights.shape[1])
        sound = be.all_in_each(sound)[:, None, None]
        weights = be.xp.where(sound, weights, 1.0)
        x = be.xp.where(sound, present_rows(be, x, weights), math.nan)
    return DataSets(be, x, weights, None, tolerance, tuple(x.shape[:1]), (), None, "propagate")


def indicators(be: Backend, x: Array, term: Regressors | Factor) -> Regressors:
    """A column for each level but the first. They are exact, whatever `rtol` says of the data."""
    if isinstance(term, Regressors):
        return term
    remedy = "Only the larger of `groups` and `strata` may have this many levels."
    check_memory(be, x, (*term.codes.shape, term.levels), "The indicators", remedy)
    columns = be.xp.astype(term.codes[:, :, None] == be.arange(term.levels)[1:], x.dtype)
    return Regressors(columns, tolerance_for(be, x.dtype, None))


def model_of(data: DataSets, terms: Terms, weights: Array | None, *, with_rounding: bool) -> Model:
    """The bases and degrees of freedom of the terms, over the rows that have weight."""
    be, (tested, covariates, strata, others, intercept, _) = data.be, terms
    if isinstance(tested, Factor) and not terms.absorbed:
        if terms.groups_alone:
            return _one_way(be, data.x[:1, :, :1], weights, tested.codes, groups=tested.levels)
        tested = indicators(be, data.x, tested)

    def span(term: Regressors, absorbed: Factor | None) -> Span:
        b = term.values.shape[0] if absorbed is None else absorbed.codes.shape[0]
        b = weights.shape[0] if weights is not None else term.values.shape[0] if b == 1 else b
        values = present_rows(be, _for_batch(be, term.values, b), weights)
        return _span(be, values, weights, absorbed, term.tolerance, True, with_rounding, intercept)

    def rank(found: Span, start: int = 0, stop: int | None = None) -> Any:
        columns = found.z[:, :, start:stop]
        if found.rank is None or columns.shape[-1] == 0:
            return columns.shape[-1]
        return _live_count(be, columns, weights)

    if isinstance(tested, Regressors):
        found = span(join(be, covariates, tested, others), strata)
        if others is not None:  # move the tested columns to the end
            z, start, stop = found.z, width(covariates), width(covariates) + width(tested)
            blocks = [z[:, :, :start], z[:, :, stop:], z[:, :, start:stop]]
            found = found._replace(z=be.xp.concat(blocks, axis=-1))
        means = int(intercept) if found.levels is None else found.levels
        fitted = rank(found, 0, terms.nuisance) + means
        return Model(Design(found.z), fitted, rank(found, terms.nuisance), found.rounding)

    design = Design(data.x[:1, :, :0], tested.codes)
    full, reduced = (_levels_with_rows(data, one, weights) for one in (tested, strata))
    nuisance = covariates
    if covariates is not None:
        known = span(covariates, strata)
        design, reduced = design._replace(basis=known.z), reduced + rank(known)
    if strata is not None and strata.levels > 1:
        nuisance = join(be, covariates, indicators(be, data.x, strata))
    if nuisance is not None:
        added = span(nuisance, tested)
        design, full = design._replace(within_groups=added.z), full + rank(added)
    return Model(design, reduced, full - reduced, None)


@jit
def _one_way(
    be: Backend, like: Array, weights: Array | None, codes: Array, *, groups: int
) -> Model:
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
    return Model(Design(basis), 1.0, as_count(be, live[:, 0, :], dtype), None)


def response_basis(data: DataSets, terms: Terms, model: Model, *, with_rounding: bool) -> Span:
    """The basis of what the data add to the strata, covariates and other terms.

    Covariates and data are factored together, since in residuals alone rounding error could be
    taken for a dimension.
    """
    be, (b, n, p), covariates = data.be, data.x.shape, terms.covariates
    if terms.others is not None:
        added = model.design.basis[:, :, width(covariates) : terms.nuisance]
        covariates = join(be, covariates, Regressors(added, data.tolerance._replace(stored=(0.0,))))
    span = partial(_span, be, with_rounding=with_rounding, centre=terms.intercept)
    if covariates is None:
        return span(data.x, data.weights, terms.strata, data.tolerance, False)

    def after_covariates(x: Array, known: Array, weights: Array | None) -> Span:
        known = present_rows(be, known, weights)
        both = join(be, covariates._replace(values=known), Regressors(x, data.tolerance))
        found = span(both.values, weights, terms.strata, both.tolerance, True)
        rank = be.full((x.shape[0],), p) if found.rank is None else found.rank
        z, rank = _live_part(be, found.z[:, :, terms.nuisance :], rank, weights)
        return found._replace(z=z, rank=rank)

    arrays = (data.x, _for_batch(be, covariates.values, b), data.weights)
    return be.map_blocks(after_covariates, arrays, cost=n * (p + terms.nuisance) // 32)


def plain_basis(data: DataSets, within: Factor | None = None, *, with_rounding: bool) -> Span:
    """The basis of the data about their mean, or about their means `within` some groups."""
    return _span(data.be, data.x, data.weights, within, data.tolerance, False, with_rounding, True)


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


def _span(
    be: Backend,
    x: Array,
    weights: Array | None,
    absorbed: Factor | None,
    tolerance: Tolerance,
    stepwise: bool,
    with_rounding: bool,
    centre: bool,
) -> Span:
    levels = None
    if absorbed is not None:
        x, levels = _absorb(be, x, weights, absorbed.codes, levels=absorbed.levels)
    if centre and not with_rounding:
        found = basis(
            be, x, weights, tolerance=tolerance, follow="variables" if stepwise else "any"
        )
        return Span(found.z, found.rank, levels, None)
    options: dict[str, Any] = {"tolerance": tolerance, "stepwise": stepwise, "centre": centre}
    z, rank, rounding = over_data_sets(be, partial(_with_rounding, be, **options), x, weights)
    return Span(z, rank, levels, rounding)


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


def _for_batch(be: Backend, values: Array, b: int) -> Array:
    return be.xp.broadcast_to(values, (b, *values.shape[1:]))


def width(term: Regressors | None) -> int:
    return 0 if term is None else term.values.shape[-1]


def join(be: Backend, *terms: Regressors | None) -> Regressors:
    """The columns of the terms that are given, term by term."""
    given = [term for term in terms if term is not None]
    if len(given) == 1:
        return given[0]
    (b,) = np.broadcast_shapes(*(term.values.shape[:1] for term in given))
    values = be.xp.concat([_for_batch(be, term.values, b) for term in given], axis=-1)
    return Regressors(values, side_by_side(*((term.values, term.tolerance) for term in given)))


def side_by_side(*tables: tuple[Array, Tolerance]) -> Tolerance:
    """The tolerance for the columns of several tables, each with its own rounding."""
    stored = [own.stored * (values.shape[-1] // len(own.stored)) for values, own in tables]
    return tables[0][1]._replace(stored=sum(stored, ()))


def require_effect(data: DataSets, terms: Terms, name: str) -> None:
    """Refuse terms that the batch shares, if they test nothing under the weights that it shares."""
    be, xp, rows = data.be, data.be.xp, None
    if data.x.shape[0] == 0 or (data.invalid is not None and be.any(~data.invalid) is not True):
        return
    if be.is_traced(data.weights, terms.arrays):
        return
    if data.weights is not None:
        # Rows that were omitted still count, unless the terms themselves lack their values.
        rows = either(data.weights[:, :, 0] > 0, data.omitted)
        for term in terms.given:
            if isinstance(term, Regressors) and term.missing is not None:
                rows = rows & ~term.missing
        rows = xp.astype(xp.any(rows, axis=0, keepdims=True), data.x.dtype)[:, :, None]
    df = model_of(data, terms, rows, with_rounding=False).hypothesis_df
    if isinstance(df, int) or be.any(df > 0) is not False:
        return
    if terms.covariates is not None:
        beside = "`covariates`" if terms.strata is None else "`covariates` and `strata`"
        raise ValueError(
            f"`{name}` are confounded with {beside}: after those, nothing of them is left "
            "to test. Drop the covariates that determine them."
        )
    if terms.strata is not None:
        raise ValueError(
            f"`{name}` are constant within each of the `strata`, so nothing of them is left to "
            "test. Use strata in which they vary, or test the means of the strata as the rows."
        )
    raise ValueError(
        "`groups` holds a single group among the rows that count. Keep rows of at least two."
        if name == "groups"
        else "`predictors` are constant, so there is nothing to test. Give one that varies."
    )
