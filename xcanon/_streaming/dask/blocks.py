"""The arguments of a call with Dask input, cut into blocks for tasks that run eager code."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import HOST, Array, DType, Record, backend_of, is_dask, map_record
from ..._backend import dask as graphs
from ..._inputs import block_position as place
from ..._inputs.arrays import Received, receive
from ..._inputs.checks import Index, broadcast_batches
from ..._inputs.tables import Columns

Sizes = tuple[int, ...]
Interval = tuple[int, int]


class Blocks(NamedTuple):
    """An argument, and how it is divided along its batch axes and its rows."""

    value: Any  # a Dask array or a grid; or, in one block, a `Received` or a record
    batch: tuple[Sizes, ...]
    rows: Sizes | None = None

    @property
    def batch_shape(self) -> Index:
        return tuple(map(sum, self.batch))


def shape_stub(value: Any, name: str, shape: Index | None = None) -> Received:
    """Zeros that take no memory, with the dtype and by default the shape of an argument."""
    shape = tuple(value.shape) if shape is None else shape
    if any(map(math.isnan, shape)):
        raise ValueError(
            f"`{name}` has chunks of unknown size, and the shape of the result depends on them. "
            "Call its `compute_chunk_sizes()` first."
        )
    one = receive(np.zeros((), value.dtype), name) if is_dask(value) else value
    return one._replace(parts=(np.broadcast_to(np.zeros((), one.parts[0].dtype), shape),))


def receive_lazily(value: Any, name: str, columns: Columns | None = None) -> Any:
    """A Dask array as it is, once its dtype and shape are known to serve; else a `Received`."""
    if is_dask(value):
        shape_stub(value, name)
        return value
    return receive(value, name, columns)


def blocks_of(value: Any, core: int, *, rows: bool = False) -> Blocks:
    """Divide a received argument. Its last `core` axes stay whole; before them may come rows."""
    if is_dask(value):
        value = graphs.unsplit(value, core)
        sizes = value.chunks
    else:
        sizes = tuple((size,) for size in value.shape)
    sizes = sizes[: len(sizes) - core]
    return Blocks(value, sizes[:-1], sizes[-1]) if rows and sizes else Blocks(value, sizes)


def _spans(divisions: list[Sizes]) -> list[Interval]:
    """The runs along one axis that cross no edge of a block. An axis of length 1 is broadcast."""
    real = [sizes for sizes in divisions if sum(sizes) != 1] or [(1,)]
    edges = sorted({0, *(edge for sizes in real for edge in itertools.accumulate(sizes))})
    return list(itertools.pairwise(edges)) or [(0, 0)]


def sizes_of(spans: list[Interval]) -> Sizes:
    return tuple(stop - start for start, stop in spans)


class Layout(NamedTuple):
    """The blocks of a result."""

    batch: tuple[list[Interval], ...]
    rows: list[Interval] | None

    @classmethod
    def of(cls, arguments: Mapping[str, Blocks]) -> "Layout":
        """The coarsest in which each block needs one block of each argument."""
        shape = broadcast_batches(**{name: given.batch_shape for name, given in arguments.items()})
        batch = tuple(
            _spans([given.batch[axis] for given in arguments.values() if len(given.batch) >= -axis])
            for axis in range(-len(shape), 0)
        )
        rows = [given.rows for given in arguments.values() if given.rows is not None]
        return cls(batch, _spans(rows) if rows else None)

    @property
    def axes(self) -> tuple[list[Interval], ...]:
        return self.batch if self.rows is None else (*self.batch, self.rows)

    @property
    def chunks(self) -> tuple[Sizes, ...]:
        return tuple(map(sizes_of, self.axes))


def grid_of(label: str, jobs: Mapping[Index, graphs.Job], counts: Index) -> Array:
    return graphs.assemble(label, jobs, tuple((1,) * count for count in counts))


def run(
    label: str, function: Callable[..., Any], arguments: Mapping[str, Blocks], layout: Layout
) -> Array:
    """The grid of ``function(**blocks)``. Errors in it name places in the whole arguments."""
    ends = {
        name: [list(itertools.accumulate(sizes)) for sizes in (*given.batch, given.rows or ())]
        for name, given in arguments.items()
    }
    copies: dict[Any, Any] = {}
    jobs: dict[Index, graphs.Job] = {}
    counts = tuple(map(len, layout.axes))
    for index in np.ndindex(counts):
        spans = [axis[at] for axis, at in zip(layout.axes, index, strict=True)]
        batch, rows = spans[: len(layout.batch)], spans[len(layout.batch) :]
        eager, cuts, sources, first_rows = {}, {}, [], {}
        for name, given in arguments.items():
            own = batch[len(batch) - len(given.batch) :] + (rows if given.rows else [])
            found = [_find(*pair) for pair in zip(ends[name], own, strict=False)]
            at, cut = tuple(block for block, _ in found), tuple(cut for _, cut in found)
            if given.rows:
                first_rows[name] = rows[0][0]
            if is_dask(given.value):
                cuts[name] = cut
                sources.append((given.value, at))
                continue
            if (name, cut) not in copies:
                copies[name, cut] = _copy(_cut(given.value, cut), name, arguments)
            eager[name] = copies[name, cut]
        corner = place.Corner(tuple(start for start, _ in batch), first_rows)
        jobs[index] = partial(_call, partial(function, **eager), corner, cuts), sources
    return grid_of(label, jobs, counts)


class _Cut(NamedTuple):
    start: int
    stop: int
    length: int  # of the block


def _find(ends: list[int], span: Interval) -> tuple[int, _Cut]:
    """The block along one axis that holds a span, and the place of the span in it."""
    start, stop = (0, 1) if ends[-1] == 1 else span
    block = min(bisect.bisect_right(ends, start), len(ends) - 1)
    before = ends[block - 1] if block else 0
    return block, _Cut(start - before, stop - before, ends[block] - before)


def _cut(value: Any, cuts: tuple[_Cut, ...]) -> Any:
    if all(cut.stop - cut.start == cut.length for cut in cuts):
        return value
    index = (*(slice(start, stop) for start, stop, _ in cuts), ...)
    shape = tuple(cut.length for cut in cuts)
    if isinstance(value, Received):
        return value._replace(parts=tuple(part[index] for part in value.parts))
    if isinstance(value, Record):  # an array of it that lacks the batch axes is shared
        return map_record(lambda a: a[index] if a.shape[: len(shape)] == shape else a, value)
    return value[index]


def first_of(given: Blocks, name: str) -> Any:
    """The first row of the first data set of an argument; zeros, for a Dask array."""
    lengths = [sum(sizes) for sizes in (*given.batch, given.rows) if sizes is not None]
    cuts = tuple(_Cut(0, min(length, 1), length) for length in lengths)
    return _cut(shape_stub(given.value, name) if is_dask(given.value) else given.value, cuts)


def _copy(value: Any, name: str, arguments: Mapping[str, Blocks]) -> Any:
    """An eager block that later changes to the caller's array cannot reach."""
    lazy = [given.value for given in arguments.values() if is_dask(given.value)]
    allowed = [HOST.xp, *(backend_of(graphs.empty_block(array)).xp for array in lazy)]

    def checked(array: Array) -> Array:
        if backend_of(array).xp not in allowed:
            raise TypeError(
                f"`{name}` holds {type(array).__module__.partition('.')[0]} arrays, and another "
                "argument is a Dask array. Convert one of them, so that the call uses one library."
            )
        return array

    if isinstance(value, Record):
        return map_record(checked, value)
    return value._replace(parts=tuple(checked(part).copy() for part in value.parts))


def _call(
    function: Callable[..., Any], corner: place.Corner, cuts: dict[str, Any], *blocks: Any
) -> Any:
    pairs = zip(cuts.items(), blocks, strict=True)
    with place.in_block(corner):
        return function(**{name: _cut(block, cut) for (name, cut), block in pairs})


def array_of(
    grid: Array,
    chunks: tuple[Sizes, ...],
    core_shape: Index,
    dtype: DType,
    field: str | None = None,
) -> Array:
    """The array whose blocks are a grid's objects, or a `field` of them. `core_shape` ends it."""
    take = partial(_take, field, dtype)
    jobs = {index: (take, [(grid, index)]) for index in np.ndindex(grid.numblocks)}
    return graphs.assemble(
        field or "result", jobs, (*chunks, *((size,) for size in core_shape)), dtype
    )


def _take(field: str | None, dtype: DType, result: Any) -> Array:
    result = result if field is None else getattr(result, field)
    return as_array(result).astype(dtype, copy=False)


def as_array(result: Any) -> Array:
    """A result as an array, which the label of a single row may not be."""
    return np.asarray(result) if result is None or np.isscalar(result) else result
