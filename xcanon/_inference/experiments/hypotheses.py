"""The hypotheses of a table, each as a comparison of two models that share the full one's error."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..._inputs.arrays import Received, receive
from ..._inputs.datasets import DataSets
from .coding import CodedDesign, name_of, well_conditioned
from .formula import Term
from .within import Within


class Comparison(NamedTuple):
    """The arguments of `linear_hypothesis`: what `tested` adds to the `covariates`."""

    tested: Received
    covariates: Received
    other_terms: Received
    intercept: bool = True  # if not, it is the tested column


class Hypothesis(NamedTuple):
    name: Any
    comparison: Comparison
    contrasts: Array | None  # (p, k): of the repeated measures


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
    every = np.arange(len(design.owner))
    if not term and type == 3:
        return _of_combination(design, (every == 0)[None, :] * 1.0, None, "The type 3 intercept")
    if not term:  # every other term contains the intercept
        return _without_intercept(design.matrix[:, design.kept], 0)
    adjusted = {
        1: design.terms[: design.terms.index(term)],
        2: [other for other in design.terms if not set(term) <= set(other)],
        3: [other for other in design.terms if other != term],
    }[type]
    before, own = design.columns_of(adjusted), design.columns_of([term])
    rest = np.setdiff1d(every, np.r_[before, own])
    kept = design.independent(np.r_[before, own, rest])[1:]
    own, before, rest = (kept[np.isin(kept, part)] for part in (own, before, rest))
    if len(own) == 0:
        others = ", ".join(repr(name_of(other)) for other in adjusted if other) or "the intercept"
        raise ValueError(
            f"The term {name_of(term)!r} is not estimable: it is aliased with {others}, for which "
            f"a test of type {type} adjusts it. Drop it from the formula, or a term that fixes it."
        )
    return Comparison(design.table(own), design.table(before), design.table(rest))


def _without_intercept(columns: Array, at: int) -> Comparison:
    """Test the constant, which is the column `at`, after the columns before it."""
    columns = well_conditioned(columns)[0]
    parts = columns[:, at : at + 1], columns[:, :at], columns[:, at + 1 :]
    tested, before, rest = (Received((part,), (64,)) for part in parts)
    return Comparison(tested, before, rest, intercept=False)


def of_pairs(
    design: CodedDesign, within: Within | None, factor: str, data: DataSets
) -> Iterator[Hypothesis]:
    """That two marginal means are equal, for each pair of the factor's levels."""
    if within is not None and factor in within.levels:
        mean = _of_combination(design, design.marginal({}), data, f"A marginal mean of {factor!r}")
        for (i, a), (j, b) in itertools.combinations(enumerate(within.levels[factor]), 2):
            yield Hypothesis((a, b), mean, within.difference(factor, i, j))
        return
    # A factor that is written C(dose) also goes by the name of its column.
    known = list(design.levels)
    matches = [name for name in known if design.variables[name].sources == {factor}]
    if factor not in known and len(matches) != 1:
        raise ValueError(
            f"{factor!r} is not a factor of the model, which has "
            f"{[*known, *(within.levels if within else ())]}. A numeric column is a factor if the "
            "formula has it as C(name)."
        )
    name = factor if factor in known else matches[0]
    for (i, a), (j, b) in itertools.combinations(enumerate(design.levels[name]), 2):
        rows = design.marginal({name: i}) - design.marginal({name: j})
        what = f"The difference between {a!r} and {b!r} of {factor!r}"
        comparison = _of_combination(design, rows, data, what)
        yield Hypothesis((a, b), comparison, within and within.contrasts(()))


def _of_combination(
    design: CodedDesign, rows: Array, data: DataSets | None, what: str
) -> Comparison:
    """The hypothesis ``c @ coefficients == 0``, for c the mean of `rows` over each data set.

    Solving it for a coefficient k leaves the model whose columns are ``X[j] - X[k] * c[j] / c[k]``.
    """
    mean = rows.mean(axis=0)
    if not design.is_estimable(mean):
        empty = design.empty_cell()
        cause = (
            f"{name_of(empty[0])!r} has no row with {empty[1]}" if empty else "terms are aliased"
        )
        raise ValueError(f"{what} is not estimable, since {cause}. Use a smaller model.")
    clear = (np.abs(mean) > 1e-6 * np.abs(rows).max(axis=0))[design.kept]
    if not clear.any():
        raise ValueError(f"{what} is 0 by the model's own form. Add the factor as a term.")
    k = design.kept[clear.argmax()]
    others, pivot = design.kept[(design.kept != k) & (design.kept > 0)], design.matrix[:, k : k + 1]
    ratios = mean[others] / mean[k]
    reduced = design.matrix[:, others] - pivot * ratios
    if data is not None and data.weights is not None and np.ptp(rows, axis=0).any():
        # Weights move the covariates' means. Only that change is computed on the device, for
        # columns that its dtype can hold. The constant is among the model's unless it is tested.
        start = int(k > 0)
        reduced, recombine = well_conditioned(np.c_[design.matrix[:, :start], reduced])
        gaps = rows - mean
        of_reduced = (gaps[:, others] - gaps[:, k : k + 1] * ratios) @ recombine[start:, start:]
        send, total = partial(data.be.asarray, dtype=data.x.dtype), data.count
        moved = data.weights.mT @ send(np.c_[gaps[:, k], of_reduced])
        moved = moved / data.be.xp.where(total > 0, total, 1.0)
        change = moved[:, :, 1:] / (float(mean[k]) + moved[:, :, :1])
        reduced = data.unflatten(send(reduced[:, start:]) - send(pivot) * change)
    elif k == 0:
        return _without_intercept(np.c_[reduced, pivot], len(others))
    tested, none = design.table(np.r_[k]), design.table(others[:0])
    return Comparison(tested, receive(reduced, "covariates"), none, intercept=bool(k > 0))
