"""NumPy's own namespace, with shortcuts past the Python wrappers that dominate a small call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..trees import Array, DType

isdtype = functools.cache(np.isdtype)
finfo = functools.cache(np.finfo)


def _reduction(ufunc: np.ufunc) -> Callable[..., Array]:
    """For an operation whose result does not depend on the order of its terms."""

    def reduce(array: Array, axis: Any = None, keepdims: bool = False) -> Array:
        # Each run along the last axis costs NumPy as much as copying some twenty numbers.
        if axis == -1 and array.size > 2**12 and array.shape[-1] <= 16:
            found = ufunc.reduce(np.ascontiguousarray(np.moveaxis(array, -1, 0)))
            return found[..., None] if keepdims else found
        return ufunc.reduce(array, axis, keepdims=keepdims)

    return reduce


max, min, any, all = map(_reduction, (np.maximum, np.minimum, np.logical_or, np.logical_and))
sum = functools.partial(np.add.reduce, axis=None)


def reshape(array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape)


def astype(array: Array, dtype: DType, *, copy: bool = True) -> Array:
    return array.astype(dtype, copy=copy)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(np, name))
