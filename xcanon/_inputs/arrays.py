"""From whatever the user passed to real arrays of one library."""

from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, DType, backend_of, common_backend
from .._core.parts import Parts, split, total
from .._core.tolerances import ROUNDING
from .tables import Columns, match_columns, read_table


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
    """Check that `value` holds real numbers. A table is put in the order of `columns`."""
    be = backend_of(value)
    if be is HOST and type(value) is not np.ndarray:
        if hasattr(value, "tocsr") or hasattr(value, "todense"):
            raise _sparse(name)
        if table := read_table(value, name):
            names, arrays = table
            if columns is not None:
                names, arrays = columns, [arrays[at] for at in match_columns(names, columns, name)]
            return _from_columns(arrays, name, names)
        if isinstance(value, np.ma.MaskedArray):
            return _from_masked(value, name)
        if (
            isinstance(value, list | tuple)
            and (be := common_backend(**{name: tuple(value)})) is not HOST
        ):
            value = be.xp.stack([be.asarray(item) for item in value])
        else:
            value = _from_sequence(value, name)
    elif getattr(value, "is_sparse", False):
        raise _sparse(name)
    if be is HOST and value.dtype == object:
        value = _from_objects(value, name)
    if not be.xp.isdtype(value.dtype, ("real floating", "integral", "bool")):
        raise _not_real(name, value.dtype)
    floating = be.xp.isdtype(value.dtype, "real floating")
    return Received((be.asarray(value),), (be.xp.finfo(value.dtype).bits if floating else 0,))


def _sparse(name: str) -> TypeError:
    return TypeError(f"`{name}` is sparse, and centring would fill it. Pass a dense array.")


def _not_real(name: str, dtype: DType) -> TypeError:
    if "complex" in str(dtype):
        return TypeError(
            f"`{name}` is complex ({dtype}), and must be real. "
            "Pass the real and imaginary parts as separate columns."
        )
    kind = "text" if getattr(dtype, "kind", "") in ("U", "S", "T") else f"values of dtype {dtype}"
    return TypeError(f"`{name}` holds {kind}, and must hold real numbers. Convert or encode it.")


def _from_sequence(value: Any, name: str) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"`{name}` is ragged: its entries differ in length. "
            "Pad data sets to one shape, and give the padding `weights` of 0."
        ) from error


def _from_objects(array: Array, name: str) -> Array:
    typed = np.asarray([np.nan if item is None else item for item in array.flat])
    if typed.size != array.size:
        raise _not_real(name, array.dtype)
    return typed.reshape(array.shape)


def _from_masked(masked: Array, name: str) -> Received:
    plain = receive(np.asarray(masked.data), name)
    high, *rest = split(HOST, plain.parts, working_type(HOST, plain))
    return plain._replace(parts=(np.where(np.ma.getmaskarray(masked), np.nan, high), *rest))


def _from_columns(arrays: list[Array], name: str, columns: Columns) -> Received:
    if not arrays:
        raise ValueError(f"`{name}` is a table with no columns. Select at least one.")
    received = [_from_masked(array, name) for array in arrays]
    bits = tuple(column.bits[0] for column in received)
    dtype = np.float32 if all(0 < width <= 32 for width in bits) else np.float64
    parts = np.zeros((max(len(c.parts) for c in received), len(arrays), len(arrays[0])), dtype)
    for at, column in enumerate(received):
        parts[: len(column.parts), at] = column.parts
    return Received(tuple(parts.mT), bits, columns)


def working_type(be: Backend, *arguments: Received) -> DType:
    """The floating dtype in which to work: the widest that arrived, and at least float32."""
    widths = [
        backend_of(array).xp.finfo(array.dtype).bits
        for array in (argument.parts[0] for argument in arguments)
        if backend_of(array).xp.isdtype(array.dtype, "real floating")
    ]
    return be.float_type(max(widths, default=None))


def as_float(be: Backend, received: Received, dtype: DType) -> Array:
    """One array of `dtype` on `be`."""
    return total(split(be, received.parts, dtype))


def stored_rounding(received: Received) -> tuple[float, ...]:
    """The level under which a direction is lost in the stored numbers, for `Tolerance`."""
    # Half precision is only stored, never computed in, so it needs no margin.
    return tuple(eps if eps > 1e-4 else ROUNDING * eps for eps in received.eps)
