"""pandas and polars tables, and their column names."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from .._backend import Array

Columns: TypeAlias = tuple[Hashable, ...]


def read_table(value: Any, name: str) -> tuple[Columns, list[Array]] | None:
    """The names and columns of a table, with nulls masked; None if `value` is no table."""
    if not hasattr(type(value), "columns"):
        return None
    import narwhals as nw

    table = nw.from_native(value, eager_only=True)
    arrays = []
    for column in table.iter_columns():
        if not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
            raise TypeError(
                f"Column {column.name!r} of `{name}` holds {column.dtype} values (text, or another "
                "kind that is not a real number). Drop the column, or encode it as numbers."
            )
        if column.dtype == nw.Boolean:
            column = column.cast(nw.UInt8) if not column.null_count() else column.cast(nw.Float64)
        elif not (column.dtype.is_integer() or column.dtype.is_float()):
            column = column.cast(nw.Float64)
        arrays.append(np.ma.array(column.fill_null(0).to_numpy(), mask=column.is_null().to_numpy()))
    return tuple(table.columns), arrays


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
