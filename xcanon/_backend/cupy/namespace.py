"""CuPy's Array API namespace, with quicker reductions, sorts and gathers."""

import math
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

_take_along = cupy.ElementwiseKernel(
    "raw T x, I index, int64 length, int64 taken, int64 inner",
    "T y",
    """const long long place = (index % length + length) % length;
    y = x[(i / (taken * inner) * length + place) * inner + i % inner]""",
    "take_along",
)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """One launch, where CuPy's takes two for each axis. That serves where x must be broadcast."""
    axis %= x.ndim
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    if not x.size or cupy.broadcast_shapes(indices.shape, shape) != shape:
        return standard.take_along_axis(x, indices, axis=axis)
    sizes = x.shape[axis], shape[axis], math.prod(shape[axis + 1 :])
    return _take_along(x, indices, *sizes, cupy.empty(shape, x.dtype))


def reshape(x: Array, /, shape: tuple[int, ...]) -> Array:
    """The standard's, without three layers of Python: a call reshapes dozens of arrays."""
    return x.reshape(shape)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(standard, name))
