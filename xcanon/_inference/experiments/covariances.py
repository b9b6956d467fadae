"""The check of `manova` that unequal covariances do not put a test far off its level."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..._backend import Array
from ..._core.grouping import group_sums, of_own_group
from ..._core.sums import or_ones, reciprocal
from ..._inputs.arrays import Received
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from ..linear.arguments import Options
from ..linear.groups import compare_groups
from ..linear.inflation import nearly_balanced
from .coding import CodedDesign
from .formula import Term
from .least_squares import LeastSquares


def uneven_cells(design: CodedDesign, terms: Iterable[Term], *, weighted: bool) -> Iterator[Groups]:
    """The cells of each term's factors, unless their sizes are so close that the level holds."""
    for factors in dict.fromkeys(filter(None, map(design.factors, terms))):
        cells = design.cells(factors)
        sizes = np.bincount(cells).tolist()
        if weighted or not (max(sizes) <= 1.1 * min(sizes) or nearly_balanced(tuple(sizes))):
            yield Groups(cells, np.arange(len(sizes)), None)


def check_covariances(
    data: DataSets,
    fit: LeastSquares,
    partitions: Iterable[Groups],
    contrasts: Array | None,
    as_responses: Callable[[Array], Received],
    options: Options,
) -> None:
    """Compare the cells of each partition in the model's residuals, for the sake of the warning."""
    be, xp = data.be, data.be.xp
    _, residuals, offset = fit.errors(data, contrasts)
    ones = or_ones(be, data.weights, fit.z)
    shares = xp.concat([ones, ones * (1 - be.squares(fit.z)[:, :, None])], axis=2)
    for cells in partitions:
        # Other terms take more degrees of freedom from some cells than from others: undo that.
        codes = be.asarray(cells.codes)[None, :]
        sums = group_sums(be, shares, codes, len(cells.classes))
        df, left = sums[:, :, :1] - 1, sums[:, :, 1:]
        gain = xp.sqrt(xp.abs(df * reciprocal(be, left, left > 0.01)))
        rows = data.finish(residuals * of_own_group(be, gain, codes) + offset, per="row")
        compare_groups(as_responses(rows), cells, None, options, True, None, None)
