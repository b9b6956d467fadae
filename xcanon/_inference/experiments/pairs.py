"""Tests of each pair of a factor's levels: one fit of the model, and a contrast for each pair."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.factorize import factorize
from ..._core.sums import reciprocal
from ..._core.tolerances import Tolerance
from ..._inputs.checks import mark
from ..._inputs.datasets import DataSets
from ..hypothesis.criteria import Dimensions, Score, criterion_for, from_roots, shared_dimensions
from ..linear.f_test import f_test
from ..linear.result import LinearTest
from .coding import CodedDesign
from .least_squares import fit_design, mean_row
from .shared_fit import in_design_basis, single_roots
from .within import Within


class Pairs(NamedTuple):
    """A marginal mean is ``(codes * mean of the covariates) @ coefficients``."""

    names: tuple[tuple[Any, Any], ...]
    codes: Array  # (m, q): the difference for each pair; (1, q) for pairs of repeated measures
    covariates: Array  # (n or 1, q): the product of those in each column
    contrasts: Array | None  # (p, 1), or (p, m) for pairs of repeated measures
    factor: str | None  # as the formula writes it


def pairs_of(design: CodedDesign, within: Within | None, factor: str) -> Pairs:
    """The pairs of a factor's levels, if the design can compare them."""
    if within is not None and factor in within.levels:
        name, levels = None, within.levels[factor]
    else:
        name = _name_in_formula(design, within, factor)
        levels = design.levels[name]
    first, second = np.triu_indices(len(levels), 1)
    names = tuple(itertools.combinations(levels, 2))
    codes, contrasts = design.marginal_codes(name), within and within.contrasts(())
    if name is not None:
        codes = codes[first] - codes[second]
    elif within is not None:
        at_level = 1.0 * (within.codes[factor][:, None] == np.arange(len(levels)))
        contrasts = at_level[:, first] - at_level[:, second]

    def what(at: int) -> str:
        if name is None:
            return f"A marginal mean of {factor!r}"
        return f"The difference between {names[at][0]!r} and {names[at][1]!r} of {factor!r}"

    covariates = design.covariate_products()
    rows = codes * covariates.mean(axis=0)
    if (unknown := ~design.is_estimable(rows)).any():
        raise design.not_estimable(what(unknown.argmax()))
    clear = np.abs(rows) > 1e-6 * np.abs(codes) * np.abs(covariates).max(axis=0)
    if (zero := ~clear[:, design.kept].any(axis=1)).any():
        raise ValueError(
            f"{what(zero.argmax())} is 0 by the model's own form. Add the factor as a term."
        )
    return Pairs(names, codes[:, design.kept], covariates[:, design.kept], contrasts, name)


def _name_in_formula(design: CodedDesign, within: Within | None, factor: str) -> str:
    """A factor that is written C(dose) also goes by the name of its column."""
    known = list(design.levels)
    matches = [name for name in known if design.variables[name].sources == {factor}]
    if factor not in known and len(matches) != 1:
        raise ValueError(
            f"{factor!r} is not a factor of the model, which has "
            f"{[*known, *(within.levels if within else ())]}. A numeric column is a factor if the "
            "formula has it as C(name)."
        )
    return factor if factor in known else matches[0]


def pairs_by_bases(design: CodedDesign, pairs: Pairs, test: str, data: DataSets) -> LinearTest:
    """H is ``d.T @ d / v``, for an estimated difference d with v times the errors' covariance."""
    be, xp, (b, n, _), m = data.be, data.be.xp, data.x.shape, len(pairs.names)
    fit = fit_design(data, design)
    tolerance = data.tolerance if pairs.contrasts is None else data.tolerance.coarsest()
    rows = be.asarray(pairs.codes, data.x.dtype) * mean_row(data, pairs.covariates)
    coefficients, residuals, offset = fit.errors(data, pairs.contrasts)
    errors, weights = data.without_absent(residuals + offset), data.weights
    gaps = rows @ coefficients
    if pairs.factor is None:  # each pair has a response of its own
        errors, gaps = xp.reshape(errors.mT, (b * m, n, 1)), xp.reshape(gaps, (b * m, 1, 1))
        weights = None if weights is None else xp.repeat(weights, m, axis=0)

    def for_each_pair(array: Array) -> Array:
        return xp.reshape(xp.broadcast_to(array, (b, m)), (b * m,))

    found = _in_metric_of(be, errors, weights, gaps, tolerance)
    squares, off, rank = (xp.reshape(array, (b * m,)) for array in found)
    variance = for_each_pair(be.squares(rows @ fit.to_coefficients))
    root = squares * reciprocal(be, variance, variance > 0)
    count = for_each_pair(data.count[:, 0, :])
    error_df = count - for_each_pair(xp.astype(fit.rank, count.dtype)[:, None])
    size = Dimensions(xp.astype(rank, count.dtype), xp.ones_like(count), error_df)
    return _table(data, pairs, test, root, off, size, count)


def pairs_by_moments(
    design: CodedDesign, pairs: Pairs, test: str, data: DataSets
) -> tuple[LinearTest, Array]:
    """The same by the fast path, with its flags."""
    be, (b, n, p), m = data.be, data.x.shape, len(pairs.names)
    rows = pairs.codes * pairs.covariates.mean(axis=0)
    directions = rows @ np.linalg.inv(np.triu(design.coordinates[:, design.kept]))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    question, apart = (directions, pairs.contrasts), pairs.factor is None
    root, flags = in_design_basis(single_roots, data, design, [question], apart=apart)
    size = shared_dimensions(be, root, p if pairs.contrasts is None else 1, 1, n - design.rank)
    count = be.full((b * m,), float(n), root.dtype)
    return _table(data, pairs, test, be.xp.reshape(root, (-1,)), None, size, count), flags


def _table(
    data: DataSets,
    pairs: Pairs,
    test: str,
    root: Array,
    off: Array | None,
    size: Dimensions,
    count: Array,
) -> LinearTest:
    """The tests from their roots ``(b * m,)``, which are infinite where flagged as `off`."""
    be, xp, b, m = data.be, data.be.xp, data.x.shape[0], len(pairs.names)
    criterion, invalid = criterion_for(test, roots=1), data.invalid
    if test == "pillai":
        score = Score(mark(be, root / (1 + root), off, 1.0), mark(be, 1 / (1 + root), off, 0.0))
    else:
        score = Score(from_roots(be, criterion, mark(be, root, off, math.inf)[:, None]))
    invalid = None if invalid is None else xp.repeat(invalid, m)
    fields = f_test(be, criterion, score, size, count, invalid)[0]
    adjusted = data.unflatten(_holm(be, xp.reshape(fields.pvalue, (b, m))))
    fields = tree_map(lambda field: xp.reshape(field, (*data.batch, m)), fields)
    return fields.record(adjusted_pvalue=adjusted, test=test, terms=pairs.names)


def _in_metric_of(
    be: Backend, errors: Array, weights: Array | None, gaps: Array, tolerance: Tolerance
) -> Tree:
    """``gap @ inv(E) @ gap`` for ``(b, m, k)`` gaps, flags where it is inf, and ranks of H + E."""
    fitted = factorize(be, errors, weights, None, tolerance)
    squares = be.squares(fitted.whiten_differences(be, gaps)) / fitted.df(be)[:, 0, :]
    off = fitted.off_span(be, gaps + fitted.location.centre(), squares)
    return squares, off, fitted.rank[:, None] + be.xp.astype(off, fitted.rank.dtype)


@jit
def _holm(be: Backend, pvalues: Array) -> Array:
    """Multiply each of ``(b, m)`` by the number that are no smaller, and keep their order."""
    xp, missing, m = be.xp, be.xp.isnan(pvalues), pvalues.shape[1]
    known = xp.where(missing, 2.0, pvalues)
    order = xp.argsort(known, axis=1, stable=True)
    no_smaller = xp.count_nonzero(~missing, axis=1, keepdims=True) - be.arange(m)
    scaled = xp.take_along_axis(known, order, axis=1) * xp.astype(no_smaller, known.dtype)
    for gap in (2**step for step in range((m - 1).bit_length())):  # a running maximum
        later = xp.maximum(scaled[:, gap:], scaled[:, : m - gap])
        scaled = xp.concat([scaled[:, :gap], later], axis=1)
    adjusted = xp.take_along_axis(scaled, xp.argsort(order, axis=1), axis=1)
    return xp.where(missing, math.nan, xp.where(adjusted < 1, adjusted, 1.0))
