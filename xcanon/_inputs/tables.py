"""pandas and polars tables, and their column names."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from .._backend import Array

Columns: TypeAlias = tuple[Hashable, ...]


def is_table(value: Any) -> bool:
    return hasattr(type(value), "columns")


def entries_of(value: Any) -> Iterator[Any]:
    """What a list holds at any depth, short of its numbers; or else the value itself."""
    if not isinstance(value, list | tuple):
        yield value
    elif value and not isinstance(value[0], (float, int, np.generic)):
        for item in value:
            yield from entries_of(item)


def index_of(value: Any) -> Columns | None:
    """The row labels of a pandas series or table, unless they only count the rows."""
    index = tuple(value.index) if hasattr(value, "iloc") else ()
    return None if index == tuple(range(len(index))) else index


def read_table(value: Any, name: str, wanted: Columns | None) -> tuple[Columns, list[Array]]:
    """The names and columns of a table, with nulls masked: all of them, or the `wanted` ones."""
    import narwhals as nw

    try:
        table = nw.from_native(value)
    except nw.exceptions.DuplicateError as error:
        repeated = [column for column, count in Counter(value.columns).items() if count > 1]
        raise ValueError(f"`{name}` repeats the column names {repeated}. Rename them.") from error
    if not isinstance(table, nw.DataFrame):
        raise TypeError(f"`{name}` is a lazy table. Call its `collect()` first.")
    names: Columns = tuple(table.columns)
    columns = list(table.iter_columns())
    if wanted is not None:
        names, columns = wanted, [columns[at] for at in match_columns(names, wanted, name)]
    if not columns:
        raise ValueError(f"`{name}` is a table with no columns. Select at least one.")
    arrays = []
    for column in columns:
        if not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
            kind = column.to_native().dtype if column.dtype == nw.Unknown else column.dtype
            raise TypeError(
                f"Column {column.name!r} of `{name}` holds {kind} values (text, or another kind "
                "that is not a plain real number). Drop the column, or encode it as numbers."
            )
        if column.dtype == nw.Boolean:
            column = column.cast(nw.UInt8) if not column.null_count() else column.cast(nw.Float64)
        elif not (column.dtype.is_integer() or column.dtype.is_float()):
            column = column.cast(nw.Float64)
        arrays.append(np.ma.array(column.fill_null(0).to_numpy(), mask=column.is_null().to_numpy()))
    return names, arrays


def read_series(value: Any) -> Array | None:
    """The values of a pandas or polars series, with nulls masked; None for anything else."""
    if type(value).__name__ != "Series":
        return None
    import narwhals as nw

    series = nw.from_native(value, series_only=True)
    return np.ma.array(series.to_numpy(), mask=series.is_null().to_numpy())


def match_columns(names: Columns, wanted: Columns, name: str) -> list[int]:
    """The position in `names` of each wanted column."""
    position = {column: at for at, column in enumerate(names)}
    if missing := [column for column in wanted if column not in position]:
        raise ValueError(
            f"`{name}` lacks the fitted columns {missing}; it has {list(names)}. Tables are "
            "matched by column name: rename them, or pass an array to match by position."
        )
    return [position[column] for column in wanted]
