"""Lists of columns of one table, as batches of data sets of one width each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backend import Array, Backend, backend_of, tree_map
from .._core.parts import split
from .._core.tolerances import usable
from .._inputs.arrays import Received, working_type
from .._inputs.checks import flatten_batch
from .._inputs.data import DataSets
from .arguments import refuse_missing, set_aside


@dataclass
class Piece:
    """A call's data sets of one width: each table's `columns`, one set after another."""

    data: DataSets
    columns: Array | None = None  # (s, width), on the host; the index p stands for a zero column
    one_of_many: bool = False
    """Whether it is small, and of one among many widths: a kernel compiled for it would not pay."""

    def spread(self, array: Array) -> Array:
        """Repeat what belongs to a table for each of its column sets."""
        if self.columns is None:
            return array
        xp, tables = self.data.be.xp, math.prod(self.data.batch[:-1])
        wide = xp.broadcast_to(array[:, None, ...], (tables, len(self.columns), *array.shape[1:]))
        return xp.reshape(wide, (tables * len(self.columns), *array.shape[1:]))

    def pick(self, table: Array) -> Array:
        """The column sets of ``(b, m, p)`` tables."""
        if self.columns is None:
            return table
        be, xp = self.data.be, self.data.be.xp
        (b, m, p), (s, width) = table.shape, self.columns.shape
        if self.columns.max() == p:
            table = xp.concat([table, xp.zeros_like(table[:, :, :1])], axis=-1)
        picked = xp.take(table, be.asarray(self.columns.ravel()), axis=2)
        picked = xp.permute_dims(xp.reshape(picked, (b, m, s, width)), (0, 2, 1, 3))
        return xp.reshape(picked, (b * s, m, width))


class ColumnSets:
    """The `column_sets` of a call. A missing value counts only against the sets that hold it."""

    def __init__(self, be: Backend, column_sets: Any, x: Received) -> None:
        self.be, self.given, self.p = be, x, x.shape[-1]
        self.sets = read_sets(column_sets, x)
        by_width = defaultdict(list)
        for position, columns in enumerate(self.sets):
            # Where every shape is compiled, sets are padded to within a factor of two.
            size = len(columns)
            by_width[(size - 1).bit_length() if be.differentiable else size].append(position)
        self.groups = list(by_width.values())
        self.parts = split(be, x.parts, working_type(be, x))
        self.missing = ~usable(be, self.parts[0])

    def filled(self) -> Received:
        """The table with each missing value replaced by a good one from its column."""
        xp, missing = self.be.xp, self.missing
        if self.be.any(missing) is False:
            return self.given
        first = xp.argmin(xp.astype(missing, xp.int8), axis=-2, keepdims=True)
        parts = []
        for part in self.parts:
            part = xp.where(missing, 0.0, part)
            parts.append(xp.where(missing, xp.take_along_axis(part, first, axis=-2), part))
        return self.given._replace(parts=tuple(parts))

    def pieces(self, data: DataSets) -> Iterator[Piece]:
        """Cut up the data that were read from the `filled` table."""
        be, xp = self.be, self.be.xp
        complete = be.any(self.missing) is False
        if not complete and data.nan_policy == "raise":
            counted = be.asarray(in_any_set(self.sets, self.p))
            if data.weights is not None:
                counted = counted & data.unflatten(data.weights > 0)
            refuse_missing(be, self.parts[0], counted, "x", self.given)
        for positions in self.groups:
            sets = [self.sets[position] for position in positions]
            sizes = np.array([len(one) for one in sets])
            columns = np.full((len(sets), sizes.max()), self.p)
            columns[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate(sets)
            piece = Piece(replace(data, batch=(*data.batch, len(positions))), columns)
            own = piece.data
            own.x, own.tolerance = piece.pick(data.x), data.tolerance.coarsest()
            piece.one_of_many = len(self.groups) > 3 and math.prod(own.x.shape) < 2**24
            own.weights, own.omitted, own.invalid = tree_map(
                piece.spread, (data.weights, data.omitted, data.invalid)
            )
            if not complete:
                missing = piece.pick(flatten_batch(be, self.missing, data.batch, 2))
                set_aside(own, xp.any(missing, axis=-1))
            yield piece

    def join(self, *results: Array) -> Array:
        """One result for each piece, ``(..., s)``, as one in the order of the sets."""
        order = np.argsort(np.concatenate(self.groups))
        return self.be.xp.take(self.be.xp.concat(results, axis=-1), self.be.asarray(order), axis=-1)


def in_any_set(sets: list[Array], p: int) -> Array:
    """Flags for the columns that are tested."""
    return np.isin(np.arange(p), np.concatenate(sets))


def read_sets(column_sets: Any, x: Received) -> list[Array]:
    """Each set as positions from 0. It may come as positions, names or a mask."""
    p = x.shape[-1]
    if isinstance(column_sets, str | dict) or not isinstance(column_sets, Iterable):
        raise TypeError(f"`column_sets` must be a list of lists of columns; got {column_sets!r}.")
    column_sets = _on_host(column_sets)
    if isinstance(column_sets, np.ndarray) and column_sets.ndim == 2 and column_sets.size:
        exact = column_sets.dtype.kind in "iu"
        if exact and column_sets.min() >= 0 and column_sets.max() < p:  # spares a long loop
            return list(column_sets)
    named = {name: position for position, name in enumerate(x.columns or ())}
    sets = [_read_set(one, at, p, named) for at, one in enumerate(column_sets)]
    if not sets:
        raise ValueError("`column_sets` is empty. List at least one set of columns, or pass None.")
    return sets


def _on_host(value: Any) -> Any:
    source = backend_of(value)
    if source.is_lazy(value):
        raise TypeError("`column_sets` decides shapes, so it cannot be traced. Pass plain lists.")
    return source.to_numpy(value) if hasattr(value, "shape") else value


def _read_set(one: Any, at: int, p: int, named: dict[Any, int]) -> Array:
    one = _on_host(one)
    listed = list(one) if isinstance(one, Iterable) and not isinstance(one, str) else None
    columns = np.asarray(listed)
    if columns.ndim != 1:
        raise TypeError(
            f"`column_sets` must be a list of lists of columns; entry {at} is {one!r}. "
            "Put a single set in a list of its own."
        )
    if columns.dtype == bool and len(columns) == p:
        columns = np.flatnonzero(columns)
    if len(columns) == 0:
        raise ValueError(f"Set {at} of `column_sets` is empty. Give it a column, or leave it out.")
    if columns.dtype.kind not in "iu":
        if unknown := [name for name in listed or () if name not in named]:
            raise ValueError(
                f"Set {at} of `column_sets` names {unknown}, which `x` does not have. "
                "Use integer positions, a mask with one flag per column, or a table's names."
            )
        return np.array([named[name] for name in listed or ()])
    columns = columns.astype(int)
    if len(outside := columns[(columns < -p) | (columns >= p)]):
        raise ValueError(
            f"Set {at} of `column_sets` holds column {outside[0]}, and `x` has {p} columns. "
            "Positions count from 0."
        )
    return columns % p
