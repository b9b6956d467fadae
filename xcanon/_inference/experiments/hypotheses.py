"""The hypotheses of a table, each as a comparison of two models that share the full one's error."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..._inputs.arrays import Received, receive
from ..._inputs.datasets import DataSets
from .coding import CodedDesign, name_of, well_conditioned
from .formula import Term
from .least_squares import mean_row
from .within import Within


class Tables(NamedTuple):
    """What the `predictors` add to the `covariates` is tested. All three take part in the error."""

    covariates: Received
    predictors: Received
    other_terms: Received


class Comparison(NamedTuple):
    """What a term adds to a smaller model: as `directions` for moments, as `tables` for bases."""

    directions: Array  # (h, rank): in the design's basis, for rows that have no weights
    tables: Callable[[DataSets], Tables]
    intercept: bool = True  # if not, it is the tested column


class Hypothesis(NamedTuple):
    name: Any
    comparison: Comparison
    contrasts: Array | None  # (p, k): of the repeated measures

    @property
    def question(self) -> tuple[Array, Array]:
        """As `shared_fit` takes it."""
        return self.comparison.directions, self.contrasts


def of_terms(design: CodedDesign, within: Within | None, type: int) -> list[Hypothesis]:
    """One for each between-subject term, alone and crossed with each within-subject one."""
    if isinstance(type, bool) or type not in (1, 2, 3):
        raise ValueError(f"`type` must be 1, 2 or 3; got {type!r}.")
    if type != 1 and (shared := design.shared_effect()):
        effect, first, second = map(name_of, shared)
        raise ValueError(
            f"The terms {first!r} and {second!r} both contain {effect!r}, which the formula leaves "
            f"out, so tests of type {type} would depend on their order. Add {effect!r} as a term, "
            "which leaves the fit as it is, or use type 1."
        )
    if type == 3 and (empty := design.empty_cell()):
        raise ValueError(
            f"Type 3 tests are not defined with empty cells, and {name_of(empty[0])!r} has no row "
            f"with {empty[1]}. Use type 2, or drop that term."
        )
    between = {term: _of_term(design, term, type) for term in design.terms if term or within}
    if within is not None:
        return [
            Hypothesis(name_of(term + repeated), comparison, within.contrasts(repeated))
            for repeated in within.terms
            for term, comparison in between.items()
            if term or repeated
        ]
    if not between:
        raise ValueError(
            "The model has no term but the intercept, and no `within`, so there is nothing to "
            "test. `hotelling` tests a mean."
        )
    return [Hypothesis(name_of(term), comparison, None) for term, comparison in between.items()]


def _of_term(design: CodedDesign, term: Term, type: int) -> Comparison:
    if type == 3:
        return _at_means(design, term)
    if not term:  # every other term contains the intercept
        constant = np.eye(1, design.rank)
        return Comparison(
            constant, lambda _: _without_intercept(design.matrix[:, design.kept], 0), False
        )
    adjusted = design.terms[: design.terms.index(term)]
    if type == 2:
        adjusted = [other for other in design.terms if not set(term) <= set(other)]
    own, before, rest = _independent(design, term, type, adjusted)
    columns = np.eye(len(design.owner))[:, np.concatenate([before, own])]
    directions = design.directions(columns, len(own), intercept=True)
    return Comparison(directions, lambda _: Tables(*map(design.table, (before, own, rest))))


def _independent(
    design: CodedDesign, term: Term, type: int, adjusted: list[Term], matrix: Array | None = None
) -> list[Array]:
    """The columns that count: of the term, of those that it is `adjusted` for, and of the rest."""
    before, own = design.columns_of(adjusted), design.columns_of([term])
    rest = design.columns_of(set(design.terms) - {term, *adjusted})
    kept = np.concatenate([before, own, rest])
    if design.rank == len(design.owner):
        return [part[part > 0] for part in (own, before, rest)]
    kept = design.independent(kept, matrix)[1:]  # the order decides which columns count
    if not np.isin(own, kept).any():
        others = ", ".join(repr(name_of(other)) for other in adjusted if other) or "the intercept"
        raise ValueError(
            f"The term {name_of(term)!r} is not estimable: it is aliased with {others}, for which "
            f"a test of type {type} adjusts it. Drop it from the formula, or a term that fixes it."
        )
    return [kept[np.isin(kept, part)] for part in (own, before, rest)]


def _without_intercept(columns: Array, at: int) -> Tables:
    """Test the constant, which is the column `at`, after the columns before it."""
    columns = well_conditioned(columns)[0]
    parts = columns[:, :at], columns[:, at : at + 1], columns[:, at + 1 :]
    return Tables(*(Received((part,), (64,)) for part in parts))


def _at_means(design: CodedDesign, term: Term) -> Comparison:
    """Type 3: that the term has no effect where all further covariates are at their means.

    Under that hypothesis a slope, which is one of the term's columns times such covariates, enters
    as that column times the distance of their product from its value at the means.
    """
    own, slopes = design.columns_of([term]), design.slopes_of(term)
    recoded = np.eye(len(design.owner))
    further = {
        name: np.c_[design.tables[name], np.ones(len(design.matrix))]  # a pick of -1 takes the 1
        for name in design.covariates
        if name not in term and slopes[:, design.picks[name] >= 0].any()
    }
    means = [table.mean(axis=0)[design.picks[name]] for name, table in further.items()]
    at_means = np.prod(means, axis=0) * np.ones(len(design.owner))
    recoded[own] -= slopes * at_means
    carriers = design.matrix[:, own] @ slopes
    matrix = design.matrix - carriers * at_means
    others = np.setdiff1d(np.arange(len(design.owner)), own)
    if term:
        adjusted = [other for other in design.terms if other != term]
        own, before = _independent(design, term, 3, adjusted, matrix + design.origin)[:2]
    elif design.is_estimable(np.r_[1, (slopes * at_means)[0, 1:]][None, :])[0]:
        before = np.intersect1d(others, design.kept)
    else:
        raise design.not_estimable("The type 3 intercept")
    directions = design.directions(recoded[:, np.r_[before, own]], len(own), bool(term))

    def tables(data: DataSets) -> Tables:
        none = design.table(own[:0])
        if data.weights is None or not further:
            if not term:
                return _without_intercept(matrix[:, np.r_[before, 0]], len(before))
            return Tables(design.table(before, matrix), design.table(own), none)

        # Weights move the means. Only that change is computed on the device, for columns that its
        # dtype can hold. The constant is among the model's unless it is tested.
        be, start = data.be, int(bool(term))
        send = partial(be.asarray, dtype=data.x.dtype)
        reduced, recombine = well_conditioned(matrix[:, np.r_[others[:start], before]])
        means = [
            mean_row(data, table[:, design.picks[name][before]]) for name, table in further.items()
        ]
        moved = math.prod(means) - send(at_means[before])
        change = (send(carriers[:, before]) * moved) @ send(recombine[start:, start:])
        covariates = receive(data.unflatten(send(reduced[:, start:]) - change), "covariates")
        return Tables(covariates, design.table(own), none)

    return Comparison(directions, tables, bool(term))
