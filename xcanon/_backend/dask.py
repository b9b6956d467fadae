"""Dask: graphs of tasks, each of which runs eager code on a block.

A *grid* is a Dask array whose every block is one Python object, such as a fitted record.
"""

import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

# Dask's own graphs still hold tasks as tuples (`concatenate`'s do), and it has no public converter.
from dask._task_spec import convert_legacy_graph
from dask.array.utils import meta_from_array
from dask.base import DaskMethodsMixin
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, List, Task, TaskRef
from dask.utils import parse_bytes

from .trees import Array, DType

Index = tuple[int, ...]
Chunks = tuple[tuple[int, ...], ...]
Job = tuple[Callable[..., Any], Sequence[tuple[Array, Index]]]
"""A function, and the blocks to call it on, each as an array and the leading part of an index."""


def assemble(label: str, jobs: Mapping[Index, Job], chunks: Chunks, dtype: DType = object) -> Array:
    """The array whose blocks the jobs give. Trailing zeros of an index need not match its axes."""
    name = f"xcanon-{label}-{uuid.uuid4().hex}"
    layer, sources = {}, {}
    for index, (function, blocks) in jobs.items():
        sources.update({array.name: array for array, _ in blocks})
        key = _key(name, index, len(chunks))
        layer[key] = Task(key, function, *(TaskRef(_key(a.name, at, a.ndim)) for a, at in blocks))
    graph = HighLevelGraph.from_collections(name, layer, list(sources.values()))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _key(name: str, index: Index, ndim: int) -> tuple[Any, ...]:
    return (name, *(index + (0,) * ndim)[:ndim])


def each_pair(
    function: Callable[..., Array], left: Array, right: Array, chunks: Chunks, dtype: DType
) -> Array:
    """The array whose block ``(..., i, j)`` is ``function(left[..., i], right[..., j])``."""
    *batch, i, j = axes = tuple(range(len(chunks)))
    return da.blockwise(
        function,
        axes,
        *(left, (*batch, i), right, (*batch, j)),
        name=f"xcanon-pairs-{uuid.uuid4().hex}",
        adjust_chunks=dict(enumerate(chunks)),
        align_arrays=False,
        meta=np.empty((0,) * len(chunks), dtype),
    )


def empty_block(array: Array) -> Array:
    """An array with no entries, of the library of the blocks."""
    return meta_from_array(array)


def unsplit(array: Array, axes: int) -> Array:
    """The array with its last `axes` axes in one chunk, and blocks no larger than they must be."""
    leading = array.ndim - axes
    if math.prod(array.numblocks[leading:]) == 1:
        return array
    sizes, excess = list(array.chunksize), math.prod(array.numblocks[leading:])
    for axis in range(leading):
        sizes[axis], excess = max(sizes[axis] // excess, 1), -(-excess // max(sizes[axis], 1))
    return array.rechunk((*sizes[:leading], *[-1] * axes), method="tasks")


def read_again(array: Array, after: Array) -> Array:
    """The same array for a second pass, which waits for the grid `after`.

    Dask would hold every block from the first pass until the second, so a large array is read
    or computed afresh. (Dask's own `bind` leaves tasks such as `from_delayed`'s shared.)
    """
    if array.nbytes <= parse_bytes(dask.config.get("array.chunk-size")):
        return array
    graph = array.__dask_graph__()
    nodes = convert_legacy_graph(dict(graph))
    # Tasks that are pinned to workers, or that a scheduler tracks by key, cannot be copied.
    pinned = any(layer.annotations for layer in graph.layers.values())
    if pinned or not all(type(node) in (Task, Alias, DataNode, List) for node in nodes.values()):
        return array

    waited = [(after, at) for at in np.ndindex(after.numblocks)]
    gate = assemble("wait", {(): (_nothing, waited)}, ())

    token = uuid.uuid4().hex
    copies = {
        key: (f"{key[0]}-{token}", *key[1:]) if isinstance(key, tuple) else f"{key}-{token}"
        for key, node in nodes.items()
        if not isinstance(node, DataNode)
    }
    layer = {}
    for key, copy in copies.items():
        node = nodes[key].substitute(copies, key=copy)
        if not any(source in copies for source in nodes[key].dependencies):
            # Marked as a source of data, it is not started until there is room for its result.
            node = Task(copy, _second, TaskRef((gate.name,)), node, _data_producer=True)
        layer[copy] = node
    name = f"xcanon-again-{token}"
    for at in np.ndindex(array.numblocks):
        layer[name, *at] = Alias((name, *at), copies.get((array.name, *at), (array.name, *at)))
    graph = HighLevelGraph.from_collections(name, layer, [array, gate])
    return da.Array(graph, name, array.chunks, meta=empty_block(array))


def _nothing(*finished: Any) -> None:
    return None


def _second(finished: None, value: Any) -> Any:
    return value


class Collection(DaskMethodsMixin):
    """Makes a Dask collection of an object that holds a grid."""

    def _grid(self) -> Array:
        raise NotImplementedError

    def _from_grid(self, grid: Array) -> Any:
        """The same object about another grid."""
        raise NotImplementedError

    def _joiner(self) -> Callable[[Any], Any]:
        """Makes the computed result from the grid's objects, in nested lists."""
        raise NotImplementedError

    def __dask_graph__(self) -> Any:
        return self._grid().__dask_graph__()

    def __dask_layers__(self) -> Iterable[str]:
        return self._grid().__dask_layers__()

    def __dask_keys__(self) -> Any:
        return self._grid().__dask_keys__()

    def __dask_tokenize__(self) -> str:
        return self._grid().name

    __dask_optimize__ = staticmethod(da.Array.__dask_optimize__)
    __dask_scheduler__ = staticmethod(da.Array.__dask_scheduler__)

    def __dask_postcompute__(self) -> Any:
        return self._joiner(), ()

    def __dask_postpersist__(self) -> Any:
        rebuild, arguments = self._grid().__dask_postpersist__()
        return lambda graph, **options: self._from_grid(rebuild(graph, *arguments, **options)), ()
