"""Sends calls whose input is not in memory on their own way. Dask is loaded only for those."""

import inspect
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import numpy as np

from .._backend import HOST, common_backend, is_dask

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def dispatch_dask(module: str, route: str, **fixed: Any) -> Callable[[Function], Function]:
    """With a Dask argument, call that module's ``route(function, arguments, **fixed)`` instead.

    `module` is one of `_streaming.dask`. `arguments` holds every parameter by name.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            if not any(map(is_dask, (*arguments, *options.values()))):
                return function(*arguments, **options)
            bound = inspect.signature(function).bind(*arguments, **options)
            bound.apply_defaults()
            found = import_module(f"xcanon._streaming.dask.{module}")
            return getattr(found, route)(call, dict(bound.arguments), **fixed)

        return cast(Function, call)

    return decorate


def takes_dask_rows(methods: str, batch: Callable[[Any], Any]) -> Callable[[Class], Class]:
    """Let the named methods of a record, which treat each row alone, take Dask rows.

    ``batch(record)`` is the shape of its batch.
    """

    def decorate(kind: Class) -> Class:
        divert = dispatch_dask("rows", "by_rows", batch=batch)
        for method in methods.split():
            setattr(kind, method, divert(getattr(kind, method)))
        return kind

    return decorate


def is_mapped_data_set(x: Any, weights: Any, ridge: Any) -> bool:
    """Whether these are the arguments of one large, tall data set that lies on disk."""
    if not (isinstance(x, np.memmap) and x.ndim == 2 and x.size > 2**20 and len(x) > x.shape[1]):
        return False
    return common_backend(weights=weights, ridge=ridge) is HOST and np.ndim(weights) <= 1
