"""The check of `manova` that unequal covariances do not put a test far off its level."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..._backend import Array
from ..._core.basis import basis
from ..._core.grouping import group_sums
from ..._core.sums import or_ones, reciprocal, weigh
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from ..arguments import cleared
from ..hypothesis.inflation import Residuals, inflation_check, nearly_balanced
from .coding import CodedDesign
from .formula import Term
from .least_squares import contrasted


def check_covariances(
    data: DataSets, design: CodedDesign, terms: list[Term], contrasts: Iterable[Array | None]
) -> None:
    """Compare the cells of each term, in the residuals of the responses or of their `contrasts`.

    The squared length of a whitened residual is what the responses add to the row's leverage.
    """
    be, xp, (b, n, _) = data.be, data.be.xp, data.x.shape
    partitions = list(_uneven_cells(design, terms, weighted=data.weights is not None))
    if not partitions or be.is_traced(data.x, data.weights):
        return
    data = replace(data, x=be.stop_gradient(data.x), weights=be.stop_gradient(data.weights))
    # The offset shows a column for what it is where a data set's own rows hold only its rounding.
    columns = be.asarray(design.basis[None, ...] + n**-0.5, data.x.dtype)
    each = xp.broadcast_to(columns, (b, *columns.shape[1:]))
    of_design, design_rank = _leverages(data, columns if data.weights is None else each)
    ones = or_ones(be, data.weights, of_design)
    free = 1 - of_design - reciprocal(be, data.count, data.count > 0)[: ones.shape[0], ...]
    shares = xp.concat([ones, ones * free], axis=2)
    for own in contrasts:
        y = data.x if own is None else contrasted(data, own, shifted=True).x
        of_both, rank = _leverages(data, xp.concat([each, cleared(data, y)], axis=2))
        lengths, rank = weigh(of_both - of_design, data.weights), rank - design_rank
        for cells in partitions:
            if check := inflation_check(data, cells):
                codes = be.asarray(cells.codes)[None, :], len(cells.classes)
                counts, left = xp.unstack(group_sums(be, shares, *codes), axis=2)
                # Other terms take more degrees of freedom from some cells than others: undo that.
                gain = xp.abs(counts - 1) * reciprocal(be, left, left > 0.01)
                squares = group_sums(be, lengths, *codes)[:, :, 0] * gain
                whole = xp.sum(squares, axis=1)
                scale = rank * reciprocal(be, whole, (whole > 0) & (rank > 0))
                check.add(data, Residuals(counts, squares * scale[:, None]), rank)
                check.warn_if_far_off()


def _leverages(data: DataSets, table: Array) -> tuple[Array, Array]:
    """The centred leverages ``(·, n, 1)`` of a table on the rows of the data, and its rank."""
    be, rows, tolerance = data.be, data.without_absent(table), data.tolerance.coarsest()
    found, rank, _ = basis(be, rows, data.weights, tolerance=tolerance, follow="leverage")
    rank = be.full(table.shape[:1], table.shape[2]) if rank is None else rank
    return found, be.xp.astype(rank, found.dtype)


def _uneven_cells(
    design: CodedDesign, terms: Iterable[Term], *, weighted: bool
) -> Iterator[Groups]:
    """The cells of each term's factors, unless their sizes are so close that the level holds."""
    for factors in dict.fromkeys(filter(None, map(design.factors, terms))):
        cells = design.cells(factors)
        sizes = np.bincount(cells).tolist()
        if weighted or not (max(sizes) <= 1.1 * min(sizes) or nearly_balanced(tuple(sizes))):
            yield Groups(cells, np.arange(len(sizes)), None)
