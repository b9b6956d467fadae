"""Launches moments.cu."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...base import RowMap
from ...trees import Array, DType, Tree
from . import along_axis
from .runtime import Kernels, blocks_for, empty
from .teams import TeamProgram, launch, stack, struct

SHORT = 1024
"""Longer data sets are taken in parts, each by a team of its own."""

_MOST_GROUPS = 256
"""The codes are scanned once for each group."""
_ROWS_PER_GROUP = 256
"""In a part, on average: enough to dwarf a Gram matrix."""
_MERGED = 64
"""Parts that one team merges."""


class Table(NamedTuple):
    """The arguments that both steps share."""

    x: Array
    beside: Array | None
    weights: Array | None
    codes: Array | None
    groups: int

    @property
    def columns(self) -> int:
        return self.x.shape[2] + (0 if self.beside is None else self.beside.shape[2])

    def kernels(self, mapped_columns: int = 1) -> Kernels | None:
        """The kernels, if they can take this table."""
        arrays = [array for array in self[:3] if array is not None]
        if self.groups > _MOST_GROUPS or not (self.groups and mapped_columns):
            return None
        if any(array.dtype != self.x.dtype for array in arrays):
            return None
        return PROGRAM.load_for(self.x, max(self.columns, mapped_columns))

    def shares(self, pooled: bool) -> tuple[int, int, Tree]:
        """The number of parts, of Gram matrices in each, and the kernels' `Table` and `Sizes`."""
        sets, n, p = self.x.shape
        parts = blocks_for(n, max(SHORT, _ROWS_PER_GROUP * self.groups))
        pooled = pooled and parts == 1  # the parts of a long data set are merged by group
        codes = None if self.codes is None else self.codes.astype(np.int64, copy=False)[:, :, None]
        sizes = sets, n, p, self.columns - p, self.groups, parts, blocks_for(n, parts), pooled
        arguments = struct(*map(stack, (*self[:3], codes))), struct(*sizes)
        return parts, 1 if pooled else self.groups, arguments


def part_moments(*arrays: Any, groups: int, pooled: bool) -> Tree:
    """The twin of `part_moments`, with its parts merged. Short data sets take one launch."""
    table = Table(*arrays, 1 if arrays[-1] is None else groups)  # type: ignore[call-arg]
    kernels = table.kernels()
    return kernels and _part_moments(kernels, table, pooled)


def _part_moments(kernels: Kernels, table: Table, pooled: bool) -> Tree:
    sets, p, c = len(table.x), table.columns, table.groups

    def results(parts: int, grams: int) -> list[Array]:
        shapes = (c, 1), (c, p), (c, p), (grams, p, p)
        return [empty((sets, parts, *shape), table.x.dtype) for shape in shapes]

    parts, grams, arguments = table.shares(pooled)
    found = results(parts, grams)
    launch(kernels, "part_moments", sets * parts * grams, *arguments, *found)
    while parts > 1:
        fewer = blocks_for(parts, _MERGED)
        merged = results(fewer, c)
        sizes = struct(sets, parts, p, 0, c, fewer, blocks_for(parts, fewer), False)
        launch(kernels, "merged_moments", sets * fewer * c, *found, sizes, *merged)
        parts, found = fewer, merged
    return *found[:3], _summed(found[3], (2,)) if pooled else found[3]


def mapped_moments(
    *arrays: Tree, groups: int, pooled: bool, only: str | None, wanted: Array | None = None
) -> Tree:
    """The twin of `mapped_moments`, with its parts summed. It may skip data sets not `wanted`."""
    *rows, row_map = arrays
    table = Table(*rows, 1 if rows[-1] is None else groups)  # type: ignore[call-arg]
    if any(step is not None and step.dtype != table.x.dtype for step in row_map):
        return None
    kernels = table.kernels(1 if row_map.matrix is None else row_map.matrix.shape[-1])
    return kernels and _mapped_moments(kernels, table, row_map, pooled, only, wanted)


def _mapped_moments(
    kernels: Kernels,
    table: Table,
    row_map: RowMap,
    pooled: bool,
    only: str | None = None,
    wanted: Array | None = None,
) -> Tree:
    sets, dtype = len(table.x), table.x.dtype
    m = table.columns if row_map.matrix is None else row_map.matrix.shape[-1]
    parts, grams, arguments = table.shares(pooled)
    sums = None if only == "gram" else empty((sets, parts, table.groups, m), dtype)
    gram = None if only == "sums" else empty((sets, parts, grams, m, m), dtype)
    steps = struct(*map(stack, row_map))
    launch(
        kernels, "mapped_moments", sets * parts * grams, *arguments, steps, m, wanted, sums, gram
    )
    return _summed(sums, (1,)), _summed(gram, (1, 2) if pooled else (1,))


def _summed(terms: Array | None, axes: tuple[int, ...]) -> Array | None:
    if terms is None or all(terms.shape[axis] == 1 for axis in axes):
        return terms
    total = along_axis.reduce("sum", terms, axes, keepdims=True)
    return terms.sum(axes, keepdims=True) if total is None else total


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """Two weighted groups of two tables side by side, whole and in parts."""
    rng = np.random.default_rng(0)
    for n in (21, SHORT + 1):
        x, weights, matrix = (
            rng.random(shape).astype(dtype) for shape in ((1, n, width), (1, n, 1), (width, 3))
        )
        codes = np.arange(n)[None] % 2
        members = (np.arange(2) == codes.T) * weights[0].astype(float)
        count = members.sum(axis=0)[:, None]
        means = members.T @ x[0] / count
        y = x[0] - means[codes[0]]
        gram = y.T @ (weights[0] * y)

        rows = cupy.asarray(x)
        table = Table(rows[..., :1], rows[..., 1:], cupy.asarray(weights), cupy.asarray(codes), 2)
        found = _part_moments(kernels, table, True)
        yield from ((found[0], count), (found[1] + found[2], means), (found[3], gram))
        row_map = RowMap(cupy.asarray(means.astype(dtype)), matrix=cupy.asarray(matrix))
        yield _mapped_moments(kernels, table, row_map, True)[1], matrix.T @ gram @ matrix
        yield _mapped_moments(kernels, table, RowMap(), True, "sums")[0], count * means


PROGRAM = TeamProgram("moments.cu", _probe, uses=("tiles.cuh",))
