"""Observed tests laid out for resampling, with the score at which a resample counts as a hit."""

from typing import NamedTuple

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.sums import present_rows
from ..._core.tolerances import precision
from ..._inputs.datasets import DataSets
from ..hypothesis.criteria import Dimensions, Score, log_pvalue
from ..hypothesis.design import Bases, Design
from ..hypothesis.statistic import has_one_root
from ..hypothesis.terms import Terms
from .arrangements import Plan
from .families import Family, with_laws_counted
from .refitting import refitted, score_of
from .rescoring import DIRECTION, DesignRows, project, score


class Panel(NamedTuple):
    """Data sets with the same number of columns, laid out for resampling."""

    z: Array  # (b, k, n); zero in absent rows, and for a data set that cannot be tested
    table: DesignRows
    design: Design | None  # None for sign flips, which are never refitted
    testable: Array  # (b,)
    size: Dimensions  # (b,)
    fullest: DesignRows | None = None
    """If the designs differ only by missing rows, that of the data set that lacks the fewest."""


class Scoring(NamedTuple):
    """How a panel is scored. Each value of this gets its own compiled program."""

    test: str
    nuisance: int  # leading columns of the table that are covariates
    groups: int  # how many are absorbed, or 0. With any, every score is a refit
    refits: bool
    may_enumerate: bool
    family: Family | None
    one_variable: bool  # and a table of the tested columns, so that an effect may have a sign


class Threshold(NamedTuple):
    """What a rearranged data set, or its family, must reach to count as a hit."""

    score: Array  # (b,)
    log_pvalue: Array | None  # (families, members)
    refit_from: Array | None  # (b,): a fast-path score that reaches this is recomputed


class Prepared(NamedTuple):
    """All that `resample` needs of one observed test."""

    panel: Panel
    scoring: Scoring
    threshold: Threshold


def prepare(
    data: DataSets,
    bases: Bases,
    terms: Terms | None,
    testable: Array,
    size: Dimensions,
    test: str,
    plan: Plan,
) -> Prepared:
    """Lay out a classical test, and choose how to score it. One sample has no `terms`."""
    be, layout = data.be, plan.arrangements.layout
    nuisance, groups = (terms.nuisance, terms.absorbed_groups) if terms else (0, 0)
    shared, flips = terms is None or terms.shared, terms is None or not terms.intercept
    (z, rounding, design), size = be.stop_gradient((bases, size))
    panel = lay_out(data, bases, testable, size, plan, shared=shared, flips=flips)

    # With one root the criteria rank arrangements alike, and Pillai's is the cheapest.
    single = design is None or has_one_root(z.shape[-1], design, nuisance)
    huge = None
    if not flips and not groups and (single or test != "pillai"):
        huge = _has_huge_root(be, panel, layout.identity, nuisance=nuisance)
        huge = None if be.any(huge) is False else huge
    if single:
        test = "pillai" if huge is None and not groups else "hotelling_lawley"
    family = None
    if plan.family_axes is not None:
        family = with_laws_counted(be, Family(data.batch, plan.family_axes), panel.testable, size)
    refits = groups > 0 or huge is not None
    enumerated, one_variable = layout.n_enumerated is not None, data.x.shape[-1] == 1 and not groups
    scoring = Scoring(test, nuisance, groups, refits, enumerated, family, one_variable)
    threshold = _threshold(be, panel, rounding, huge, layout.identity, scoring=scoring)
    return Prepared(panel, scoring, threshold)


def lay_out(
    data: DataSets,
    bases: Bases,
    testable: Array,
    size: Dimensions,
    plan: Plan,
    *,
    shared: bool,
    flips: bool = False,
) -> Panel:
    """The panel of the rows that the plan rearranges. The batch may have a `shared` design."""
    be, xp = data.be, data.be.xp
    (z, _, design), weights, size = be.stop_gradient((bases, data.weights, size))
    if plan.copies is not None:
        rows, serial = be.asarray(plan.copies[0]), be.asarray(plan.copies[1], z.dtype)
        z, design, weights = tree_map(lambda a: xp.take(a, rows, axis=1), (z, design, weights))
        weights = xp.astype(weights > serial[:, None], weights.dtype)
    if weights is not None and be.any(weights != 1) is False:
        weights, design = None, tree_map(lambda a: a[:1, ...], design) if shared else design
    return _panel(be, z, design, weights, testable, size, shared=shared, flips=flips)


@jit
def _panel(
    be: Backend,
    z: Array,
    design: Design | None,
    weights: Array | None,
    testable: Array,
    size: Dimensions,
    *,
    shared: bool,
    flips: bool,
) -> Panel:
    xp, absent = be.xp, None
    kept = testable[:, None, None]
    if weights is not None:
        absent = weights[:, :, 0] == 0
        # Traced frequencies cannot be turned into repeated rows.
        testable = testable & xp.all(absent | (weights[:, :, 0] == 1), axis=-1)
        kept = testable[:, None, None] & (weights > 0)
    b, n, k = z.shape

    def transposed(z: Array, kept: Array) -> Array:
        flat = xp.reshape(xp.where(kept, z, 0.0).mT, (-1,))  # a copy, in the order that is read
        return xp.reshape(flat, (z.shape[0], k, n))

    z = be.map_blocks(transposed, (z, kept), cost=n * k // 2)
    if design is None:
        design = Design(be.full((1, n, 1), 1.0, z.dtype))
    else:
        design = design._replace(basis=present_rows(be, design.basis, weights))
    if flips:
        signed = xp.concat([design.basis, -design.basis], axis=1)
        return Panel(z, DesignRows(signed.mT), None, testable, size)
    table, fullest = DesignRows(design.basis.mT, absent), None
    if absent is not None and shared and b > 1:
        index = xp.argmin(xp.count_nonzero(absent, axis=-1), keepdims=True)
        fullest = tree_map(lambda array: xp.take(array, index, axis=0), table)
    return Panel(z, table, design, testable, size, fullest)


def _observed_products(be: Backend, panel: Panel, identity: Array) -> Array:
    return project(be, panel.z, be.xp.take(panel.table.columns, identity, axis=2), 1)


def observed_directions(be: Backend, panel: Panel, nuisance: int) -> Array:
    """Numbers ``(b,)`` with the sign of each observed effect."""
    cross = _observed_products(be, panel, be.arange(panel.z.shape[-1]))
    return score(be, cross, DIRECTION, nuisance)[:, 0]


def slack_of(be: Backend, array: Array) -> float:
    """The relative error that the arithmetic may leave in the products of two bases."""
    return max(2 * precision(be, array).eps ** 0.75, 1e-10)


@jit
def _has_huge_root(be: Backend, panel: Panel, identity: Array, *, nuisance: int) -> Array:
    """Flags for the data sets whose roots the products give to fewer than about three digits."""
    cross = _observed_products(be, panel, identity)[:, :, nuisance:, :]
    return score(be, cross, "hotelling_lawley", 0)[:, 0] * slack_of(be, cross) > 2e-3


@jit
def _threshold(
    be: Backend, panel: Panel, rounding: Array, huge: Tree, identity: Array, *, scoring: Scoring
) -> Threshold:
    """The observed score, lowered by its rounding and that of the data, so that a tie is a hit."""
    xp, slack = be.xp, slack_of(be, panel.z)
    test, nuisance, groups, *_ = scoring
    rank, hypothesis, error = panel.size

    def shrunk(cosines: Array) -> Array:
        """Shrinking these, and not the score, allows for how steep it is near θ = 1."""
        others = tuple(range(1, cosines.ndim))
        length = xp.sqrt(xp.sum(cosines * cosines, axis=others))
        kept = xp.where(length > rounding, 1 - slack - rounding / length, 0.0)
        return cosines * xp.reshape(kept, (kept.shape[0], *[1] * len(others)))

    def floored(found: Array) -> Array:
        found = found - slack * rank * hypothesis / (hypothesis + error)
        return xp.where(panel.testable & (found > 0), found, 0.0)

    threshold, refit_from = xp.zeros_like(rank), None
    if not groups:
        threshold = floored(
            score(be, shrunk(_observed_products(be, panel, identity)), test, nuisance)[:, 0]
        )
    if scoring.refits:
        assert panel.design is not None
        wanted = panel.testable if huge is None else huge
        parts = refitted(be, panel.z.mT, panel.design, panel.table.absent, nuisance, groups)
        widen = xp.where(panel.testable, rounding, 0.0) + 4 * precision(be, threshold).eps
        found = score_of(be, parts._replace(inside=shrunk(parts.inside)), test, widen)
        threshold, refit_from = (
            xp.where(wanted, floored(found), threshold),
            xp.where(wanted, threshold, xp.inf),
        )
    if scoring.family is None:
        return Threshold(threshold, None, refit_from)
    log_p = log_pvalue(be, test, Score(threshold), panel.size)
    return Threshold(threshold, scoring.family.gather(be, log_p), refit_from)
