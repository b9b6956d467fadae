"""NumPy's own namespace, with shortcuts past the Python wrappers that dominate a small call."""

import functools
from typing import Any

import numpy as np

from ..trees import Array, DType

isdtype = functools.cache(np.isdtype)
finfo = functools.cache(np.finfo)

max = functools.partial(np.maximum.reduce, axis=None)
min = functools.partial(np.minimum.reduce, axis=None)
sum = functools.partial(np.add.reduce, axis=None)
any = functools.partial(np.logical_or.reduce, axis=None)
all = functools.partial(np.logical_and.reduce, axis=None)


def reshape(array: Array, shape: tuple[int, ...]) -> Array:
    return array.reshape(shape)


def astype(array: Array, dtype: DType, *, copy: bool = True) -> Array:
    return array.astype(dtype, copy=copy)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(np, name))
