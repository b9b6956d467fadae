"""Fits of Dask arrays: one for each block of whole data sets, or a tree of merges over rows."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import HOST, Array, DType, RowMap, backend_of, is_dask, public
from ..._backend import dask as graphs
from ..._core.diagonal import Diagonal
from ..._core.moments import sums_and_products
from ..._core.parts import Parts
from ..._core.tolerances import Tolerance
from ..._geometry.whitener import Whitener, whitener_of
from ..._inputs import block_position as place
from ..._inputs.checks import Index, NanPolicy, check_rows, refuse_auto
from ..._inputs.datasets import DataSets
from ..._inputs.read_data import read_data
from ..._inputs.tables import Columns
from ..fit_summary import Rows, fit_summaries, read_piece, rows_of
from ..summary import Summary, merged
from .blocks import Blocks, Layout, array_of, blocks_of, grid_of, receive_lazily, run, shape_stub

_FAN_IN = 8
"""Summaries merged by one task."""

_SMALL = 2**16
"""A data set of no more numbers is never worth fitting in parts, when there are several."""


class Metadata(NamedTuple):
    """What is known of a fit before any value is."""

    n: int
    p: int
    dtype: DType
    only_integers: Array  # for each column, or for all: whether it holds integers
    ridge: Diagonal | None
    tolerance: Tolerance
    columns: Columns | None
    options: dict[str, Any]  # ridge, reg_covar, rtol and nan_policy, as they were given

    @property
    def k(self) -> int:
        return min(self.p, self.n - 1)


class LazySets(NamedTuple):
    """Data sets of which the rows or the weights are a Dask array."""

    blocks: dict[str, Blocks]  # x, and any weights
    layout: Layout
    meta: Metadata

    @property
    def whole(self) -> bool:
        """Whether each block holds whole data sets."""
        assert self.layout.rows is not None
        return len(self.layout.rows) == 1


def read_sets(arguments: dict[str, Any], *, needs_variance: bool, fitted: bool = True) -> LazySets:
    """Check all but the values. With `needs_variance`, a variance is needed."""
    x, weights = receive_lazily(arguments["x"], "x"), arguments["weights"]
    options: dict[str, Any] = {name: arguments[name] for name in ("rtol", "nan_policy")}
    options |= {name: arguments.get(name, 0.0) for name in ("ridge", "reg_covar")}
    every = {**options, "fitted": fitted}
    outline = shape_stub(x, "x")
    check_rows(outline, "x")
    *batch, n, p = x.shape
    if weights is not None:
        weights = receive_lazily(weights, "weights")
    if 0 in (n, p) or (weights is not None and tuple(weights.shape[-1:]) != (n,)):
        given = None if weights is None else shape_stub(weights, "weights")
        read_data(outline, weights=given, **every)  # raises
    stub = read_data(shape_stub(x, "x", (min(n, p + 1), p)), weights=None, **every)
    if needs_variance and weights is None:
        stub.require_two_rows()

    if is_dask(x):
        x = graphs.unsplit(x, 1)
        # The fit of wide data is as large as they are.
        small = n * p <= max(math.prod(x.chunksize), _SMALL)
        whole = n <= p or 0 in batch or (small and math.prod(batch) > 1)
        x = graphs.unsplit(x, 2) if whole else x
    blocks = {"x": blocks_of(x, 1, rows=True)}
    if weights is not None:
        if is_dask(weights) and blocks["x"].rows == (n,):
            weights = graphs.unsplit(weights, 1)
        blocks["weights"] = blocks_of(weights, 0, rows=True)
    only_integers = np.array(outline.bits) == 0
    meta = Metadata(
        n, p, stub.x.dtype, only_integers, stub.ridge, stub.tolerance, stub.columns, options
    )
    sets = LazySets(blocks, Layout.of(blocks), meta)
    if not sets.whole:
        remedy = "Rechunk so that each data set is whole, or give `ridge` as a number."
        refuse_auto(meta.ridge, "the Dask array is chunked by row", remedy)
    return sets


class LazyFit(NamedTuple):
    sets: LazySets
    whiteners: Blocks  # a grid over the batch
    merged: Array | None  # a grid of the `_Partial` of all the rows, if they came in parts


def fit_blocks(sets: LazySets, *, needs_variance: bool) -> LazyFit:
    blocks, layout, meta = sets
    batch = layout.chunks[:-1]
    if sets.whole:
        grid = run("fit", partial(_fit_whole, meta, needs_variance), blocks, layout)
        return LazyFit(sets, Blocks(grid, batch), None)
    declared = blocks["x"].value.dtype if is_dask(blocks["x"].value) else None
    grid = run("summarise", partial(_summarise, meta, declared), blocks, layout)
    *counts, left = grid.numblocks
    while left > 1:
        groups = [range(at, min(at + _FAN_IN, left)) for at in range(0, left, _FAN_IN)]
        jobs = {
            (*index, position): (_merge, [(grid, (*index, at)) for at in group])
            for index in np.ndindex(*counts)
            for position, group in enumerate(groups)
        }
        left = len(groups)
        grid = grid_of("merge", jobs, (*counts, left))
    finishes = {}
    for index in np.ndindex(*counts):
        corner = tuple(axis[at][0] for axis, at in zip(layout.batch, index, strict=True))
        finishes[index] = (partial(_finish, meta, needs_variance, corner), [(grid, index)])
    return LazyFit(sets, Blocks(grid_of("fit", finishes, tuple(counts)), batch), grid)


def second_pass(fit: LazyFit) -> Blocks:
    """The rows of `x`, for tasks that need their fit too."""
    x, layout = fit.sets.blocks["x"], fit.sets.layout
    if fit.merged is None or not is_dask(x.value):
        return x
    again = graphs.read_again(x.value, fit.whiteners.value)
    if again is x.value:
        return x
    first = fit.whiteners._replace(value=fit.merged)
    blocks = {**fit.sets.blocks, "x": x._replace(value=again), "first": first}
    grid = run("check", partial(_unchanged, fit.sets.meta.options["nan_policy"]), blocks, layout)
    return blocks_of(array_of(grid, layout.chunks, again.shape[-1:], again.dtype), 1, rows=True)


class _Fingerprint(NamedTuple):
    """The rows of one data set in one chunk, in enough numbers to know them again."""

    n: int
    origin: Parts
    shift: Array  # (1, 1, p)
    sums: Array  # (1, 2, p)
    allowed: Array  # (1, 1, p): a source that is computed again may round differently

    @classmethod
    def of(cls, rows: Rows, summary: Summary, dtype: DType) -> "_Fingerprint":
        eps, shift, root = float(np.finfo(dtype).eps), summary.sample.shift, summary.sample.root
        allowed = eps**0.5 * np.abs(root).max(axis=1, keepdims=True) + 8 * eps * np.abs(shift)
        return cls(rows.x.shape[1], rows.origin, shift, _sums(rows, shift), allowed)

    def matches(self, rows: Rows) -> bool:
        if rows.x.shape[1] != self.n or not np.array_equal(rows.origin, self.origin):
            return False
        with HOST.context():
            return not np.any(np.abs(_sums(rows, self.shift) - self.sums) > self.allowed)


def _sums(rows: Rows, shift: Array) -> Array:
    """The mean of the rows about `shift`, and a fixed random combination that shows their order."""
    be, n = rows.be, rows.x.shape[1]
    factors = np.full((2, 1, n, 1), 1 / n)
    factors[1] = np.random.default_rng(0).uniform(-1, 1, (n, 1)) / n**0.5
    with be.context():
        about = RowMap(be.asarray(shift))
        sums = [sums_and_products(be, rows.x, be.asarray(f), about, only="sums") for f in factors]
        return np.concat([be.to_numpy(own) for own, _ in sums], axis=1)


def _unchanged(nan_policy: NanPolicy, x: Array, first: "_Partial", weights: Any = None) -> Array:
    """The block, with the batch axes of its fit."""
    data = read_piece(x, weights, nan_policy=nan_policy)
    if not all(
        first.invalid[at] or (known.matches(rows_of(data, at)) if known else _is_empty(data, at))
        for at, known in enumerate(first.fingerprints[place.of_row("x", 0)])
    ):
        raise ValueError(
            "A chunk of `x` held other values when it was read a second time. A large array that "
            "is chunked by row is read once to fit and once to map: seed any random source, or "
            "call `x.persist()` first."
        )
    if x.shape[:-2] == first.batch:
        return x
    return x + backend_of(x).full((*first.batch, 1, 1), 0, x.dtype)


def _is_empty(data: DataSets, at: int) -> bool:
    return rows_of(data, at).x.shape[1] == 0


@public
def _fit_whole(meta: Metadata, needs_variance: bool, x: Any, weights: Any = None) -> Whitener:
    data = read_data(x, weights=weights, **meta.options)
    if needs_variance:
        data.require_two_rows()
    return whitener_of(data)


class _Partial(NamedTuple):
    """Some rows of each data set of a block."""

    summaries: list[Summary | None]
    batch: Index
    omitted: Array  # (b,): whether any row was
    invalid: Array  # (b,)
    fingerprints: dict[int, list[_Fingerprint | None]]
    """Those of each chunk, by its first row. A task of their own could keep the chunk alive."""


def _summarise(meta: Metadata, declared: DType | None, x: Any, weights: Any = None) -> _Partial:
    if declared is not None and x.dtype.kind == "f" and x.dtype.itemsize < declared.itemsize:
        raise ValueError(
            f"`x` is declared as {declared}, but a chunk of it holds {x.dtype}, whose rounding "
            "would pass for a dimension. Give the Dask array the `dtype` of its chunks."
        )
    data = read_piece(x, weights, nan_policy=meta.options["nan_policy"])
    be, b = data.be, data.x.shape[0]
    omitted = invalid = np.zeros(b, bool)
    if data.omitted is not None:
        omitted = be.to_numpy(be.xp.any(data.omitted, axis=1))
    if data.invalid is not None:
        invalid = be.to_numpy(data.invalid)
    summaries: list[Summary | None] = [None] * b
    known: list[_Fingerprint | None] = [None] * b
    for at in np.flatnonzero(~invalid).tolist():
        rows = rows_of(data, at)
        summaries[at] = summary = rows.summary()
        known[at] = _Fingerprint.of(rows, summary, meta.dtype) if summary else None
    return _Partial(summaries, data.batch, omitted, invalid, {place.of_row("x", 0): known})


def _merge(*parts: _Partial) -> _Partial:
    summaries, batches, omitted, invalid, fingerprints = zip(*parts, strict=True)
    each = [merged(*own) for own in zip(*summaries, strict=True)]
    known = {row: rows for chunks in fingerprints for row, rows in chunks.items()}
    return _Partial(each, batches[0], np.any(omitted, axis=0), np.any(invalid, axis=0), known)


def _finish(meta: Metadata, needs_variance: bool, corner: Index, part: _Partial) -> Whitener:
    counts = np.array(
        [one.sample.weight.item() if one else 0 for one in part.summaries], meta.dtype
    )
    # For the checks, each data set is one row that weighs as much as all of its own.
    data = DataSets(
        HOST,
        np.zeros((len(counts), 1, meta.p), meta.dtype),
        counts[:, None, None],
        meta.ridge,
        meta.tolerance,
        part.batch,
        (),
        meta.columns,
        meta.options["nan_policy"],
        part.omitted[:, None],
        part.invalid,
    )
    if needs_variance:
        with place.in_block(place.Corner(corner, {})):
            data.require_two_rows()
    return fit_summaries(data, part.summaries, meta.only_integers, meta.dtype)
