"""Finds the back end of an array. Each library is imported when one of its arrays arrives."""

import sys
from functools import cache
from typing import Any

import array_api_compat as compat
import numpy as np

from .base import Backend
from .numpy.backend import HOST
from .trees import Tree, leaves


@cache
def _jax() -> Backend:
    from .jax.backend import JaxBackend

    return JaxBackend()


@cache
def _cupy(device: int) -> Backend:
    import cupy

    from .cupy import namespace
    from .cupy.backend import CupyBackend

    return CupyBackend(namespace, cupy.cuda.Device(device))


def is_dask(value: Any) -> bool:
    """Whether this is a Dask array. Those have no back end: each of their blocks has."""
    return "dask.array" in sys.modules and compat.is_dask_array(value)


def backend_of(value: Any) -> Backend:
    """The back end of an array. Anything that is no library's array belongs to the host."""
    if isinstance(value, np.ndarray) or not compat.is_array_api_obj(value):
        return HOST
    if compat.is_cupy_array(value):
        return _cupy(value.data.device_id)
    if compat.is_jax_array(value):
        return _jax()
    if is_dask(value):
        raise TypeError(
            "A Dask array is not supported here, and using it would load all of it. Call its "
            "`.compute()` first, if it fits in memory. Dask arrays go through `fit`, `whiten` and "
            "their kin, and as rows through the methods of whiteners and classifiers."
        )
    xp, device = compat.array_namespace(value), compat.device(value)
    if compat.is_torch_array(value):
        from .torch.backend import TorchBackend

        return TorchBackend(xp, device)
    return HOST if isinstance(value, np.generic) else Backend(xp, device)


def common_backend(**arguments: Tree) -> Backend:
    """The one back end of a call. NumPy arrays give way to any other library."""
    found: Backend = HOST
    owner = ""
    for name, tree in arguments.items():
        for array in leaves(tree):
            be = backend_of(array)
            if found is HOST:
                found, owner = be, name
            elif be is not HOST and be.xp is not found.xp:
                raise TypeError(
                    f"`{owner}` is a {_library(found)} array and `{name}` is a {_library(be)} "
                    "array. Convert one of them, so that the call uses one library."
                )
    return found


def _library(be: Backend) -> str:
    name = be.xp.__name__.removeprefix("array_api_compat.").removeprefix("xcanon._backend.")
    return name.partition(".")[0]
