"""Lists of columns of one table, as batches of data sets of one width each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Set, ValuesView
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._backend import Array, Backend, tree_map
from ..._core.moments import rows_within
from ..._core.parts import split
from ..._core.tolerances import precision, usable
from ..._inputs.arrays import Received, stored_rounding, working_type
from ..._inputs.checks import flatten_batch
from ..._inputs.columns import read_sets
from ..._inputs.datasets import DataSets
from ..._inputs.paired import refuse_missing, set_aside


@dataclass
class Piece:
    """The column sets of one size, as a batch of data sets: those of each table in turn."""

    data: DataSets
    columns: Array | None = None  # (s, width), on the host; the index p stands for a zero column

    def repeat(self, array: Array) -> Array:
        """Repeat what belongs to a table for each of its column sets."""
        if self.columns is None:
            return array
        xp, tables = self.data.be.xp, math.prod(self.data.batch[:-1])
        wide = xp.broadcast_to(array[:, None, ...], (tables, len(self.columns), *array.shape[1:]))
        return xp.reshape(wide, (tables * len(self.columns), *array.shape[1:]))

    def repeat_unless_shared(self, array: Array) -> Array:
        """The same, but leave an array that the whole batch shares as it is."""
        return array if array.shape[0] == 1 else self.repeat(array)

    def pick(self, table: Array) -> Array:
        """The column sets of ``(b, m, p)`` tables."""
        if self.columns is None:
            return table
        be, xp = self.data.be, self.data.be.xp
        (b, m, p), (s, width) = table.shape, self.columns.shape
        if self.columns.max() == p:
            table = xp.concat([table, xp.zeros_like(table[:, :, :1])], axis=-1)
        columns, p = be.asarray(self.columns), table.shape[2]
        if b == 1:
            picked = xp.take(table, xp.reshape(columns, (-1,)), axis=2)
            picked = xp.permute_dims(xp.reshape(picked, (b, m, s, width)), (0, 2, 1, 3))
        else:  # one copy in place of two, by an index that is small beside a batch
            entries = p * be.arange(m)[:, None] + columns[:, None, :]
            picked = xp.take(xp.reshape(table, (b, m * p)), xp.reshape(entries, (-1,)), axis=1)
        return xp.reshape(picked, (b * s, m, width))


class ColumnSets:
    """The `column_sets` of a call. A missing value counts only against the sets that hold it."""

    def __init__(self, be: Backend, column_sets: Any, x: Received) -> None:
        self.be, self.given, self.p = be, x, x.shape[-1]
        self.sets = read_unordered_sets(column_sets, x)
        # A table's columns may differ in precision, and each must be judged by its own.
        self.stored = np.broadcast_to(stored_rounding(x), self.p)
        self.mixed = np.ptp(self.stored) > 0
        alike = defaultdict(list)
        for position, columns in enumerate(self.sets):
            key: Any = len(columns)
            if self.mixed:
                key = tuple(np.sort(self.stored[columns]))
            elif be.compiles:  # every shape is compiled: pad to within a factor of two
                key = (key - 1).bit_length()
            alike[key].append(position)
        self.groups = list(alike.values())
        self.parts = split(be, x.parts, working_type(be, x))
        values = be.stop_gradient(self.parts[0])
        complete = be.any(~rows_within(be, values, limit=precision(be, values).largest)) is False
        self.missing = None if complete else ~usable(be, values)

    def filled(self) -> Received:
        """The table with each missing value replaced by a good one from its column."""
        xp, missing = self.be.xp, self.missing
        if missing is None:
            return self.given
        first = xp.argmin(xp.astype(missing, xp.int8), axis=-2, keepdims=True)
        parts = []
        for part in self.parts:
            part = xp.where(missing, 0.0, part)
            parts.append(xp.where(missing, xp.take_along_axis(part, first, axis=-2), part))
        return self.given._replace(parts=tuple(parts))

    def pieces(self, data: DataSets) -> Iterator[Piece]:
        """Select the column sets, a size at a time, from data that were read from `filled`."""
        be, xp = self.be, self.be.xp
        complete = self.missing is None
        if not complete and data.nan_policy == "raise":
            counted = be.asarray(in_any_set(self.sets, self.p))
            if data.weights is not None:
                counted = counted & data.unflatten(data.weights > 0)
            refuse_missing(be, self.parts[0], counted, "x", self.given)
        for positions in self.groups:
            sets = [self.sets[position] for position in positions]
            if self.mixed:
                sets = [sorted(one, key=self.stored.__getitem__) for one in sets]
            sizes = np.array([len(one) for one in sets])
            columns = np.full((len(sets), sizes.max()), self.p)
            columns[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(sets)
            piece = Piece(replace(data, batch=(*data.batch, len(positions))), columns)
            own = piece.data
            own.x = piece.pick(data.x)
            stored = tuple(self.stored[sets[0]].tolist())
            own.tolerance = data.tolerance._replace(
                stored=stored if len(set(stored)) > 1 else stored[:1]
            )
            own.weights, own.omitted, own.invalid = tree_map(
                piece.repeat, (data.weights, data.omitted, data.invalid)
            )
            if not complete:
                missing = piece.pick(flatten_batch(be, self.missing, data.batch, 2))
                set_aside(own, xp.any(missing, axis=-1))
            yield piece

    def labels(self) -> range | tuple[str, ...]:
        """For each set, the names of its columns; or its position, if they have none."""
        if (names := self.given.columns) is None:
            return range(len(self.sets))
        return tuple(", ".join(str(names[at]) for at in one) for one in self.sets)

    def join(self, *results: Array) -> Array:
        """One result for each piece, ``(..., s)``, as one in the order of the sets."""
        be, positions = self.be, np.concatenate(self.groups)
        joined = be.xp.concat(results, axis=-1)
        if (np.diff(positions) > 0).all():
            return joined
        return be.xp.take(joined, be.asarray(np.argsort(positions)), axis=-1)


def in_any_set(sets: list[list[int]], p: int) -> Array:
    """Flags for the columns that are tested."""
    return np.isin(np.arange(p), np.concatenate(sets))


def read_unordered_sets(column_sets: Any, x: Received) -> list[list[int]]:
    """The order within a set does not matter to a test, so it may be a Python set too."""
    if isinstance(column_sets, dict):
        raise TypeError("`column_sets` must be a list of lists of columns. Pass its `values()`.")
    if isinstance(column_sets, list | tuple | ValuesView | Iterator):
        column_sets = [list(one) if isinstance(one, Set) else one for one in column_sets]
    return read_sets(column_sets, x)
