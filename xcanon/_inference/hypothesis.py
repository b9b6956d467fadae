"""What `manova`, `linear_test` and `hotelling` share, from checked data to the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, Draws, Record, Tree, staged, static, tree_map
from .._core.regression import present_rows
from .._core.tails import f_log_tail
from .._core.tolerances import precision
from .._inputs.arrays import Received
from .._inputs.checks import Index, NanPolicy, read_rng
from .._inputs.data import DataSets
from .._inputs.to_table import Library, fields_of, to_table
from .arguments import backend_for, check_resampling, read_axes, read_beside, warn_saturated
from .arrangements import Arrangements, repeated_rows, without_padding
from .column_sets import ColumnSets, Piece
from .criteria import Dimensions, Score, criterion, degrees_of_freedom, f_ratio
from .permutations import Panel, Shape, resample
from .rescoring import Kernel, Table

_FEW_ROWS = 32
"""With more, arrangements that leave a far group intact are too rare to be worth telling apart."""


class LinearTest(Record):
    """The outcome of `manova`, `linear_test` or `hotelling`.

    Each field has the shape of the batch, with a last axis for the `column_sets` if there are
    any. A data set that cannot be tested has NaN in all but `rank` and `count`.

    Attributes
    ----------
    statistic : array
        The criterion that `test` names, or Hotelling's T².
    f, df1, df2 : array
        Its F statistic and degrees of freedom. The law is exact for normal errors if the rank or
        the hypothesis has one dimension. Otherwise it is an approximation, or Roy's upper bound.
    pvalue, log_pvalue : array
        From that law. The natural logarithm stays accurate where `pvalue` underflows.
    rank : array
        Dimensions of the responses that are left after the covariates; -1 for invalid input.
    count : array
        The number of rows used, or the sum of their weights.
    permutation_pvalue : array or None
        With `n_resamples`, the share of resamples whose statistic is at least as extreme.
    fwer_pvalue : array or None
        With `n_resamples` and a family, the share in which any member has as small a p-value.
    """

    statistic: Array
    f: Array
    df1: Array
    df2: Array
    pvalue: Array
    log_pvalue: Array
    rank: Array
    count: Array
    permutation_pvalue: Array | None
    fwer_pvalue: Array | None
    _sets: range | tuple[str, ...] | None = static(default=None, repr=False)

    def to_table(self, library: Library = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table, with a row for each data set and column set.

        A set is given by the names of a table's columns, or else by its position.
        """
        axes = {} if self._sets is None else {"column_set": self._sets}
        return to_table(library, fields_of(self), **axes)


@dataclass
class Options:
    """The keywords that every linear test takes."""

    column_sets: Any
    n_resamples: int
    family_axis: Any
    rng: Any
    progress: bool | None
    weights: Any
    rtol: float | None
    nan_policy: NanPolicy


class Fit(NamedTuple):
    """A piece of the data after its observed test. The bases are there only for resampling."""

    score: Score
    size: Dimensions
    z: Array | None  # (b, n, k)
    blur: Array | None  # (b,)
    design: Array | None = None  # (b, n, q), or (1, n, q); None for sign flips


@dataclass
class Model:
    """A hypothesis, apart from the responses."""

    fit: Callable[[Piece], Fit]
    arrange: Callable[[Array, Callable[[], Draws]], Arrangements]  # of these rows
    test: str  # or "t2"
    nuisance: int = 0
    shared: bool = True  # whether all data sets have one design, but for the rows they lack


def run_test(
    x: Received,
    others: dict[str, Any],
    batches: dict[str, Index],
    options: Options,
    build: Callable[[DataSets], Model],
) -> LinearTest:
    """Read `x` beside `others`, whose leading axes are `batches`, and test the model on it."""
    options.n_resamples = check_resampling(
        options.n_resamples, options.progress, family_axis=options.family_axis, rng=options.rng
    )
    be = backend_for({"x": x, **others}, options.weights)
    with be.context():
        sets = None if options.column_sets is None else ColumnSets(be, options.column_sets, x)
        data = read_beside(
            x if sets is None else sets.filled(),
            others,
            batches,
            weights=options.weights,
            rtol=options.rtol,
            nan_policy=options.nan_policy,
        )
        family = None if options.family_axis is None else read_axes(options.family_axis, data.batch)
        if sets is not None:
            family = (*(family or ()), len(data.batch))
        model = build(data)
        plan = _plan(data, model, options) if options.n_resamples else None

        pieces, fields, panels, shapes, saturated = [], [], [], [], []
        for piece in [Piece(data)] if sets is None else sets.pieces(data):
            fit, own = model.fit(piece), piece.data
            found, testable, spent = _summarise(
                be, fit.score, fit.size, own.count[:, 0, 0], own.invalid, test=model.test
            )
            pieces.append(own.batch)
            fields.append(found)
            saturated.append(spent)
            if plan is not None:
                panels.append(_panel(own, fit, testable, plan, shared=model.shared))
                shapes.append(Shape(_kernel(be, panels[-1], fit, model, plan), own.batch, family))
        warn_saturated(be, be.xp.concat(saturated))

        resampled: list[Tree] = [(None, None)] * len(pieces)
        if plan is not None:
            with be.blockwise(panels[0].z):
                resampled = resample(be, panels, shapes, plan.arrangements, options.progress)
        results = [
            tree_map(lambda array, batch=batch: be.xp.reshape(array, batch), (*found, *more))
            for batch, found, more in zip(pieces, fields, resampled, strict=True)
        ]
        if sets is None:
            return LinearTest(*results[0])
        return replace(LinearTest(*tree_map(sets.join, *results)), _sets=sets.labels())


@staged
def _summarise(
    be: Backend, score: Score, size: Dimensions, count: Array, invalid: Array | None, *, test: str
) -> Tree:
    """The parametric fields; flags for the data sets that can be tested, and for the saturated."""
    xp = be.xp
    valid = xp.ones_like(count, dtype=xp.bool) if invalid is None else ~invalid
    df1, df2 = degrees_of_freedom(be, criterion(test), size)
    posed = valid & (size.hypothesis > 0)
    saturated = posed & ((size.error < size.rank) | (size.error <= 0) | ((df1 > 0) & (df2 <= 0)))
    testable = posed & (size.rank > 0) & ~saturated
    f = f_ratio(be, criterion(test), score, size)
    log_p = f_log_tail(be, f, df1, df2)
    statistic = score.value
    if test in ("wilks", "t2"):
        statistic = xp.exp(-statistic) if test == "wilks" else size.error * statistic
    fields = [statistic, f, df1, df2, xp.exp(log_p), log_p]
    rank = xp.where(valid, xp.astype(size.rank, be.arange(0).dtype), -1)
    marked = [xp.where(testable, field, math.nan) for field in fields]
    return (*marked, rank, xp.where(valid, count, math.nan)), testable, saturated


class _Plan(NamedTuple):
    arrangements: Arrangements
    copies: tuple[Array, Array] | None  # see `repeated_rows`


def _plan(data: DataSets, model: Model, options: Options) -> _Plan:
    be = data.be

    def draws() -> Draws:
        # Under jit even a new constant is traced, whichever argument brought the trace.
        return read_rng(be, options.rng, data.x, data.weights, be.arange(1) + 0)

    source = None if options.rng is None else draws()  # a bad `rng` fails even if it is not needed

    def over(copies: tuple[Array, Array] | None) -> _Plan:
        rows = np.arange(data.x.shape[1]) if copies is None else copies[0]
        return _Plan(model.arrange(rows, lambda: source or draws()), copies)

    copies = repeated_rows(be, data.weights)
    # Padding must not stop an enumeration. Random draws keep it, so as not to depend on the batch.
    if copies is None and (used := without_padding(be, data.weights)) is not None:
        plan = over(used)
        if plan.arrangements.layout.listed is not None:
            return plan
    return over(copies)


def _kernel(be: Backend, panel: Panel, fit: Fit, model: Model, plan: _Plan) -> Kernel:
    # With one root the criteria rank arrangements alike, and Pillai's is the cheapest.
    single = min(panel.z.shape[1], panel.table.columns.shape[1] - model.nuisance) == 1
    test = "pillai" if single else criterion(model.test)
    careful = False
    if test in ("hotelling_lawley", "roy") and panel.z.shape[2] <= _FEW_ROWS:
        # These follow the largest root, whose rounding grows with its square.
        steep = fit.score.value > 1e-3 * precision(be, panel.z).eps ** -0.75
        careful = be.any(steep & panel.testable) is not False
    return Kernel(test, model.nuisance, plan.arrangements.layout.listed is not None, careful)


def _panel(data: DataSets, fit: Fit, testable: Array, plan: _Plan, *, shared: bool) -> Panel:
    be = data.be
    fit, weights = be.constant((fit, data.weights))
    z, design = fit.z, fit.design
    if plan.copies is not None:
        rows, serial = be.asarray(plan.copies[0]), be.asarray(plan.copies[1], data.x.dtype)
        z, design, weights = tree_map(lambda a: be.xp.take(a, rows, axis=1), (z, design, weights))
        weights = be.xp.astype(weights > serial[:, None], weights.dtype)
    if weights is not None and be.any(weights != 1) is False:
        weights, design = None, design[:1, ...] if shared and design is not None else design
    return _arranged_panel(be, fit._replace(z=z, design=design), weights, testable, shared=shared)


@staged
def _arranged_panel(
    be: Backend, fit: Fit, weights: Array | None, testable: Array, *, shared: bool
) -> Panel:
    xp, z, design, absent = be.xp, fit.z, fit.design, None
    assert z is not None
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
        signs = Table(be.asarray([[[1.0, -1.0]]], z.dtype))
        return Panel(z, signs, testable, fit.size, fit.blur)
    table, usual = Table(present_rows(be, design, weights).mT, absent), None
    if absent is not None and shared and b > 1:
        fullest = xp.argmin(xp.count_nonzero(absent, axis=-1), keepdims=True)
        usual = tree_map(lambda array: xp.take(array, fullest, axis=0), table)
    return Panel(z, table, testable, fit.size, fit.blur, usual)
