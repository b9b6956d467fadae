"""CuPy's Array API namespace, with quicker reductions, sorts and gathers."""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy as standard
import cupy

from ..trees import Array
from .cuda import along_axis


def _reduction(name: str) -> Callable[..., Array]:
    def reduce(x: Array, /, *, axis: Any = None, keepdims: bool = False, **others: Any) -> Array:
        found = None if others else along_axis.reduce(name, x, axis, keepdims)
        if found is None:
            return getattr(standard, name)(x, axis=axis, keepdims=keepdims, **others)
        return found

    return reduce


def _sorting(name: str) -> Callable[..., Array]:
    def sort(x: Array, /, *, axis: int = -1, stable: bool = True) -> Array:
        found = along_axis.sort(x, axis, order=name == "argsort")
        return getattr(standard, name)(x, axis=axis, stable=stable) if found is None else found

    return sort


max, min, sum, any, all, count_nonzero = map(
    _reduction, ("max", "min", "sum", "any", "all", "count_nonzero")
)
sort, argsort = map(_sorting, ("sort", "argsort"))

_take_in_rows = cupy.ElementwiseKernel(
    "raw T x, I index, int64 length, int64 taken",
    "T y",
    "y = x[i / taken * length + (index % length + length) % length]",
    "take_in_rows",
)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """Along the last axis this is one launch, where CuPy's takes two for each axis."""
    if axis in (-1, x.ndim - 1) and x.shape[:-1] == indices.shape[:-1] and x.size:
        return _take_in_rows(x, indices, x.shape[-1], indices.shape[-1])
    return standard.take_along_axis(x, indices, axis=axis)


def reshape(x: Array, /, shape: tuple[int, ...]) -> Array:
    """The standard's, without three layers of Python: a call reshapes dozens of arrays."""
    return x.reshape(shape)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(standard, name))
