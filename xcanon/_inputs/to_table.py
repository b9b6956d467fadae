"""Results as pandas, polars or Arrow tables."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from .._backend import Array, Record, backend_of
from .checks import check_choice
from .tables import axis_labels

Library: TypeAlias = Literal["pandas", "polars", "pyarrow"]


class Tabular(Record):
    """The base of the records that have a row of a table for each entry of their fields."""

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each data set, and each column set, term, pair or variable in it.

        It has the fields that hold one number for each row, after the columns that name the rows.
        A column set is given by the names of a table's columns, or else by its position.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> xc.manova([[1], [2], [6], [8]], list("aabb")).to_table()["df2"].tolist()
        [2.0]
        >>> xc.stepwise([[0, 0], [1, 2], [3, 6]]).to_table()["kept"].tolist()
        [True, False]
        """
        return to_table(library, self._columns(), **self._axes())

    def _columns(self) -> dict[str, Array]:
        return fields_of(self)

    def _axes(self) -> dict[str, Any]:
        return {}


class RowIndex:
    """A pandas index of rows, made hashable so that a record can hold it."""

    def __init__(self, labels: Any) -> None:
        self.labels = labels

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowIndex) and bool(self.labels.equals(other.labels))

    def __hash__(self) -> int:
        return len(self.labels)

    def given_to(self, table: Any) -> Any:
        """A pandas table of results for these rows, in each data set, under their labels."""
        return table.set_axis(self.labels[table["row"].to_numpy()])


def row_index(value: Any) -> RowIndex | None:
    """The labels of the rows of a pandas table or a DataArray. A series is one row."""
    labels = axis_labels(value)
    if len(labels) == 1 and hasattr(value, "to_frame") and value.name is not None:
        return RowIndex(value.iloc[:0].to_frame().columns)
    return RowIndex(labels[-2]) if len(labels) > 1 and labels[-2] is not None else None


def fields_of(record: Any, *, without: Sequence[str] = ()) -> dict[str, Array]:
    """A record's public arrays, by name."""
    return {
        name: value
        for name, value in vars(record).items()
        if hasattr(value, "shape") and name not in without and not name.startswith("_")
    }


def to_table(library: Library, fields: dict[str, Array], **axes: Sequence[Any] | None) -> Any:
    """A table with one row for each entry of the fields, which have one shape.

    `axes` names their last axes, and may label the entries. The others count the data sets.
    """
    import narwhals as nw

    check_choice(library, "library", get_args(Library))
    if find_spec(library) is None:
        raise ModuleNotFoundError(
            f"`to_table` needs {library}, which is not installed. Install it, or pass another of "
            f"{get_args(Library)} as `library`.",
            name=library,
        )
    arrays = {name: on_host(array) for name, array in fields.items()}
    shape = next(iter(arrays.values())).shape
    batch = len(shape) - len(axes)
    leading = ["data_set"] if batch == 1 else [f"data_set_{axis}" for axis in range(batch)]
    named = {**dict.fromkeys(leading), **axes}
    index = {
        name: at.ravel() if labels is None else np.asarray(labels)[at.ravel()]
        for (name, labels), at in zip(named.items(), np.indices(shape), strict=True)
    }
    columns = index | {name: array.flatten() for name, array in arrays.items()}
    return nw.from_dict(columns, backend=library).to_native()


def on_host(array: Array) -> Array:
    be = backend_of(array)
    if be.is_traced(array):
        raise TypeError("A traced result has no values yet. Use it outside jit, vmap and grad.")
    return be.to_numpy(array)


def as_text(columns: Sequence[Any] | None) -> list[str] | None:
    """Column names, which pandas allows to be of any kind, as labels for `to_table`."""
    return None if columns is None else [str(name) for name in columns]
