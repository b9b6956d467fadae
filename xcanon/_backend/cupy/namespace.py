"""CuPy's Array API namespace, with reductions along a long axis that fill the card."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import array_api_compat.cupy as standard
import cupy

from ..trees import Array

_LONG, _FEW = 2**14, 2**12
"""CuPy gives each result of a reduction at most one thread block, however many terms it has."""


def _in_two_stages(reduce: Callable[..., Array]) -> Callable[..., Array]:
    """`reduce`, which first folds a long axis of n terms into about sqrt(n) results."""

    def staged(x: Array, /, *, axis: Any = None, **options: Any) -> Array:
        if axis is not None and x.size >= _LONG and (axes := _as_tuple(axis)):
            longest = builtins.max(axes, key=x.shape.__getitem__)
            n, terms = x.shape[longest], math.prod(x.shape[each] for each in axes)
            if n >= _LONG and x.size < _FEW * terms:
                rows, run = cupy.moveaxis(x, longest, 0), math.isqrt(n)
                runs = rows[n % run :].reshape(run, n // run, *rows.shape[1:])
                folded = reduce(runs, axis=0, **options | {"keepdims": False})
                x = cupy.moveaxis(cupy.concatenate([rows[: n % run], folded]), 0, longest)
        return reduce(x, axis=axis, **options)

    return staged


def _as_tuple(axis: int | tuple[int, ...]) -> tuple[int, ...]:
    return axis if isinstance(axis, tuple) else (axis,)


max, min, sum, any, all = map(_in_two_stages, (cupy.max, cupy.min, cupy.sum, cupy.any, cupy.all))

accurate_sum = _in_two_stages(
    cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "accurate_sum", "double")
)
"""A sum of floating-point numbers that is taken in float64. It is no part of the standard."""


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


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(standard, name))
