"""The check of `manova` that unequal covariances do not put a test far off its level."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..._backend import Array
from ..._core.grouping import group_sums, of_own_group
from ..._core.sums import or_ones, reciprocal
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from ..arguments import cleared
from ..hypothesis.inflation import inflation_check, nearly_balanced
from ..hypothesis.observed import score_terms
from ..hypothesis.terms import Factor, read_terms
from .coding import CodedDesign
from .formula import Term
from .least_squares import fit_design


def check_covariances(
    data: DataSets, design: CodedDesign, terms: list[Term], contrasts: Iterable[Array | None]
) -> None:
    """Compare the cells of each term, in the residuals of the responses or of their `contrasts`."""
    be, xp = data.be, data.be.xp
    partitions = list(_uneven_cells(design, terms, weighted=data.weights is not None))
    if not partitions or be.is_traced(data.x, data.weights):
        return
    data = replace(data, x=be.stop_gradient(data.x), weights=be.stop_gradient(data.weights))
    fit = fit_design(data, design)
    ones = or_ones(be, data.weights, fit.z)
    shares = xp.concat([ones, ones * (1 - be.squares(fit.z)[:, :, None])], axis=2)
    for own in contrasts:
        _, residuals, offset = fit.errors(data, own)
        for cells in partitions:
            # Other terms take more degrees of freedom from some cells than from others: undo that.
            factor = Factor(be.asarray(cells.codes)[None, :], len(cells.classes))
            sums = group_sums(be, shares, *factor)
            df, left = sums[:, :, :1] - 1, sums[:, :, 1:]
            gain = xp.sqrt(xp.abs(df * reciprocal(be, left, left > 0.01)))
            rows = cleared(data, residuals * of_own_group(be, gain, factor.codes) + offset)
            _compare(replace(data, x=rows, tolerance=data.tolerance.coarsest()), cells)


def _compare(data: DataSets, cells: Groups) -> None:
    if check := inflation_check(data, cells):
        terms = read_terms(data, {}, None, cells)
        found = score_terms(data, terms, "hotelling_lawley", with_bases=False, with_residuals=True)
        assert found.residuals is not None
        check.add(data, found.residuals, found.size.rank)
        check.warn_if_far_off()


def _uneven_cells(
    design: CodedDesign, terms: Iterable[Term], *, weighted: bool
) -> Iterator[Groups]:
    """The cells of each term's factors, unless their sizes are so close that the level holds."""
    for factors in dict.fromkeys(filter(None, map(design.factors, terms))):
        cells = design.cells(factors)
        sizes = np.bincount(cells).tolist()
        if weighted or not (max(sizes) <= 1.1 * min(sizes) or nearly_balanced(tuple(sizes))):
            yield Groups(cells, np.arange(len(sizes)), None)
