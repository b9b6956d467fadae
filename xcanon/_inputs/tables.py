"""pandas and polars tables, xarray's arrays, and the labels along their axes."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from .._backend import Array

Columns: TypeAlias = tuple[Hashable, ...]


def is_table(value: Any) -> bool:
    return hasattr(type(value), "columns")


def axis_labels(value: Any) -> tuple[Any, ...]:
    """For a pandas or xarray object, each axis's pandas index or None. Otherwise nothing."""
    kind = type(value)
    if hasattr(kind, "iloc"):
        return tuple(index if hasattr(index, "factorize") else None for index in value.axes)
    if hasattr(kind, "indexes") and hasattr(kind, "shape"):
        return tuple(map(value.indexes.get, value.dims))
    return ()


def columns_of(value: Any) -> Columns | None:
    """The names of a DataArray's variables: the coordinate of its last axis, if none repeats."""
    labels = () if is_table(value) else axis_labels(value)
    if len(labels) < 2 or labels[-1] is None or not labels[-1].is_unique:
        return None
    return tuple(labels[-1].tolist())


def has_columns(value: Any) -> bool:
    """Whether this is a matrix that names its variables."""
    return is_table(value) or columns_of(value) is not None


def row_labels(value: Any) -> Columns:
    """The labels of a matrix's rows or of a vector's entries, if it has any."""
    labels = axis_labels(value)[-2:]
    return tuple(labels[0].tolist()) if labels and labels[0] is not None else ()


def take_rows(value: Any, positions: list[int]) -> Any:
    """Those rows of a pandas or xarray matrix, or those entries of a vector."""
    if hasattr(type(value), "iloc"):
        return value.iloc[positions]
    return value[..., positions, :] if value.ndim > 1 else value[positions]


def rows_by_name(value: Any, columns: Columns | None) -> Any:
    """A matrix with a row for each variable, or a list of them, with labelled rows in order."""
    if columns is None:
        return value
    if isinstance(value, list | tuple):
        return [rows_by_name(item, columns) for item in value]
    names = row_labels(value)
    if len(names) != len(columns) or set(names) != set(columns):
        return value
    return take_rows(value, match_columns(names, columns, ""))


def is_labelled_by(value: Any, columns: Columns | None) -> bool:
    """Whether the last axis of a table, a row or a DataArray has just these names, in any order."""
    labels = axis_labels(value) or (
        getattr(value, "column_names", getattr(value, "columns", None)),
    )
    return columns is not None and labels[-1] is not None and set(labels[-1]) == set(columns)


def as_rows(value: Any) -> Any:
    """New rows. A pandas series, as from ``table.iloc[0]``, or a DataArray of one axis is one."""
    return [value] if len(axis_labels(value)) == 1 else value


def entries_of(value: Any) -> Iterator[Any]:
    """What a list holds at any depth, short of its numbers; or else the value itself."""
    if not isinstance(value, list | tuple):
        yield value
    elif value and not isinstance(value[0], (float, int, np.generic)):
        for item in value:
            yield from entries_of(item)


def index_of(value: Any) -> Columns | None:
    """The `row_labels`, unless they only count the rows."""
    index = row_labels(value)
    return None if index == tuple(range(len(index))) else index


def read_table(value: Any, name: str, wanted: Columns | None) -> tuple[Columns, list[Array]]:
    """The names and columns of a table, with nulls masked: all of them, or the `wanted` ones.

    A column of Python objects comes as it is.
    """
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
        if column.dtype == nw.Object:
            arrays.append(np.ma.array(column.to_numpy(), mask=column.is_null().to_numpy()))
            continue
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


def split_nulls(value: Any) -> tuple[Array, Array] | None:
    """A series's values that are not null, in their own dtype, and flags for the nulls."""
    if type(value).__name__ != "Series":
        return None
    import narwhals as nw

    series = nw.from_native(value, series_only=True)
    nulls = series.is_null().to_numpy()
    return (series.drop_nulls() if nulls.any() else series).to_numpy(), nulls


def is_categorical(value: Any) -> bool:
    """Whether this is a categorical of pandas or polars, whose labels the user has declared."""
    return type(getattr(value, "dtype", None)).__name__.startswith(("Categorical", "Enum"))


def match_columns(names: Columns, wanted: Columns, name: str) -> list[int]:
    """The position in `names` of each wanted column."""
    position = {column: at for at, column in enumerate(names)}
    if missing := [column for column in wanted if column not in position]:
        raise ValueError(
            f"`{name}` lacks the fitted columns {missing}; it has {list(names)}. Variables are "
            "matched by name: rename them, or pass `.to_numpy()` to match by position."
        )
    return [position[column] for column in wanted]
