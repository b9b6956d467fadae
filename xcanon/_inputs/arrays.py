"""From whatever the user passed to real arrays of one library."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, DType, backend_of, common_backend
from .._core.parts import Parts, split, total
from .._core.tolerances import HALF_PRECISION, ROUNDING
from .tables import (
    Columns,
    columns_of,
    entries_of,
    has_columns,
    index_of,
    is_table,
    match_columns,
    read_series,
    read_table,
    row_labels,
    take_rows,
)


class Received(NamedTuple):
    """An argument in its own library and dtype. Missing values are NaN."""

    parts: Parts
    """Arrays whose sum is the value: one, unless integers had to make room for NaN or floats."""
    bits: tuple[int, ...]
    """Width of the floats that arrived, or 0 for exact integers: one value, or one per column."""
    columns: Columns | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape)

    @property
    def eps(self) -> tuple[float, ...]:
        """The spacing of the stored numbers, where they are narrower than float64."""
        array = self.parts[0]
        if self.bits == (16,):  # two formats have this width
            return (float(backend_of(array).xp.finfo(array.dtype).eps),)
        return tuple(float(np.finfo(f"float{n}").eps) if 0 < n < 64 else 0.0 for n in self.bits)


def receive(value: Any, name: str, columns: Columns | None = None) -> Received:
    """Check that `value` holds real numbers. Variables that have names follow `columns`."""
    if isinstance(value, Received):
        return value
    if type(value) is np.ndarray:
        return _from_array(HOST, value, name)
    be = backend_of(value)
    if _is_sparse(be, value):
        raise TypeError(f"`{name}` is sparse, and centring would fill it. Pass a dense array.")
    if be is not HOST:
        return _from_array(be, value, name)
    if is_table(value):
        return _from_columns(*read_table(value, name, columns), name)
    if (own := columns_of(value)) is not None:  # a DataArray
        if columns not in (None, own):
            value = value[..., match_columns(own, columns, name)]
        return _from_array(HOST, np.asarray(value), name)._replace(columns=columns or own)
    if isinstance(value, list | tuple):
        if any(_has_names(entry, name, columns) for entry in entries_of(value)):
            return _from_named(value, name, columns)
    elif _has_names(value, name, columns):  # one row, such as a series
        assert columns is not None
        value = take_rows(value, match_columns(row_labels(value), columns, name))
    value = _as_array(value, name)
    if isinstance(value, np.ma.MaskedArray):
        return _from_masked(value, name)
    return _from_array(backend_of(value), value, name)


def receive_optional(value: Any, name: str, columns: Columns | None = None) -> Received | None:
    return None if value is None else receive(value, name, columns)


def _has_names(value: Any, name: str, columns: Columns | None) -> bool:
    """Whether this names its variables, or is a row that can be matched. Categories are refused."""
    if type(value) is np.ndarray:
        return False
    if getattr(getattr(value, "dtype", None), "name", None) == "category":
        raise TypeError(
            f"`{name}` is categorical, and its labels are not measurements. Pass a column of "
            "indicators for each category, as from `pandas.get_dummies`, or convert it to numbers."
        )
    if columns is None or getattr(value, "ndim", None) != 1:
        return has_columns(value)
    return index_of(value) is not None or set(columns) <= set(row_labels(value))


def _is_sparse(be: Backend, value: Any) -> bool:
    if hasattr(value, "todense"):
        return True
    return hasattr(value, "tocsr") if be is HOST else getattr(value, "is_sparse", False)


def _from_array(be: Backend, array: Array, name: str) -> Received:
    """Where every kind of argument ends: an array of any library, with no mask or labels."""
    xp, dtype = be.xp, array.dtype
    if be is HOST and dtype.kind == "O":
        return _from_objects(array, name)
    if be is HOST and dtype.isbuiltin == 2:  # one that another package has added, as ml_dtypes does
        raise TypeError(
            f"`{name}` is a NumPy array of {dtype}, which is not one of NumPy's own dtypes. "
            "Convert it with `.astype('float32')`, or pass a JAX or PyTorch array."
        )
    if xp.isdtype(dtype, "real floating"):
        return Received((be.asarray(array),), (xp.finfo(dtype).bits,))
    if xp.isdtype(dtype, ("integral", "bool")):
        return Received((be.asarray(array),), (0,))
    raise _not_real(name, dtype)


def _not_real(name: str, dtype: DType) -> TypeError:
    if "complex" in str(dtype):
        return TypeError(
            f"`{name}` is complex ({dtype}), and complex data are not supported. The real and "
            "imaginary parts can go in separate columns, but their covariance then needs twice "
            "the rows to be estimated as well."
        )
    kind = "text" if getattr(dtype, "kind", "") in ("U", "S", "T") else f"values of dtype {dtype}"
    return TypeError(f"`{name}` holds {kind}, and must hold real numbers. Convert or encode it.")


def _stacked(stack: Callable[[Any], Array], entries: Any, name: str) -> Array:
    try:
        return stack(entries)
    except ValueError as error:
        raise ValueError(
            f"`{name}` is ragged: its entries differ in length. "
            "Pad data sets to one shape, and give the padding `weights` of 0."
        ) from error


def _as_array(value: Any, name: str) -> Array:
    """An array of the library of the entries, masked if they can hold nulls."""
    if isinstance(value, np.ma.MaskedArray):
        return value
    if (series := read_series(value)) is not None:
        return series if series.mask.any() else series.data
    if isinstance(value, list | tuple):
        if any(isinstance(item, np.ma.MaskedArray) for item in value):
            return _stacked(np.ma.stack, value, name)
        if (be := common_backend(**{name: tuple(value)})) is not HOST:
            with be.context():
                return _stacked(be.xp.stack, [be.asarray(item) for item in value], name)
    return _stacked(np.asarray, value, name)


def _from_objects(array: Array, name: str) -> Received:
    items = [float(item) if isinstance(item, Decimal | Fraction) else item for item in array.flat]
    for kind in dict.fromkeys(map(type, items)):
        if not issubclass(kind, int | float | complex | str | np.generic | None):
            raise _not_real(name, f"object ({kind.__name__})")
    typed = np.asarray([False if item is None else item for item in items])
    if typed.dtype == object:
        raise TypeError(
            f"`{name}` holds integers beyond 64 bits. Subtract an offset, or make them floats."
        )
    masked = np.ma.array(typed, mask=[item is None for item in items])
    return _from_masked(masked.reshape(array.shape), name)


def _from_masked(masked: Array, name: str) -> Received:
    # False widens no dtype that the other objects share.
    values = masked.filled(False) if masked.dtype == object else masked.data
    plain = _from_array(HOST, np.asarray(values), name)
    high, *rest = split(HOST, plain.parts, working_type(HOST, plain))
    return plain._replace(parts=(np.where(np.ma.getmaskarray(masked), np.nan, high), *rest))


def _from_named(entries: Sequence[Any], name: str, columns: Columns | None) -> Received:
    """A list that holds tables or rows of them, each matched to `columns` or to the first table."""
    if columns is None:
        columns = receive(next(filter(has_columns, entries_of(entries))), name).columns
    assert columns is not None
    if not all(map(is_table, entries)):
        each = [total(receive(entry, name, columns).parts) for entry in entries]
        return receive(each, name)._replace(columns=columns)
    # Each column keeps its own dtype.
    tables = [read_table(table, name, columns)[1] for table in entries]
    arrays = [_stacked(np.ma.stack, column, name) for column in zip(*tables, strict=True)]
    return _from_columns(columns, arrays, name)


def _from_columns(columns: Columns, arrays: list[Array], name: str) -> Received:
    received = []
    for column, array in zip(columns, arrays, strict=True):
        try:
            received.append(_from_masked(array, name))
        except TypeError as error:
            raise TypeError(f"Column {column!r} of {error}") from None
    bits = tuple(column.bits[0] for column in received)
    dtype = np.float32 if all(0 < width <= 32 for width in bits) else np.float64
    parts = np.zeros((max(len(c.parts) for c in received), len(arrays), *arrays[0].shape), dtype)
    for at, column in enumerate(received):
        parts[: len(column.parts), at] = column.parts
    return Received(tuple(np.moveaxis(parts, 1, -1)), bits, columns)


def working_type(be: Backend, *arguments: Received) -> DType:
    """The floating dtype in which to work: the widest that arrived, and at least float32."""
    widths = []
    for argument in arguments:
        array = argument.parts[0]
        xp = backend_of(array).xp
        if xp.isdtype(array.dtype, "real floating"):
            widths.append(xp.finfo(array.dtype).bits)
    return be.float_type(max(widths, default=None))


def as_float(be: Backend, received: Received, dtype: DType) -> Array:
    """One array of `dtype` on `be`."""
    if len(received.parts) == 1 and 0 not in received.bits:
        with np.errstate(over="ignore"):
            return be.asarray(received.parts[0], dtype)
    first, *rest = split(be, received.parts, dtype)
    # What is left of an infinite number after its first part is NaN.
    return be.xp.where(be.xp.isinf(first), first, total((first, *rest))) if rest else first


def stored_rounding(received: Received) -> tuple[float, ...]:
    """The level under which a direction is lost in the stored numbers, for `Tolerance`."""
    # Half precision is only stored, never computed in, so it needs no margin.
    return tuple(eps if eps > HALF_PRECISION else ROUNDING * eps for eps in received.eps)


def rounding_levels(received: Received, eps: float) -> list[float]:
    """`stored_rounding`, but at least that of `eps`, so that only integers have none."""
    levels = zip(stored_rounding(received), received.bits, strict=True)
    return [max(level, ROUNDING * eps) if bits else 0.0 for level, bits in levels]
