"""The way into a public function. Dask is imported only for a call that has a Dask array."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from .._backend import HOST, common_backend, is_dask, public, traceable
from .batch_blocks import BATCH_OF, COPIES, in_batch_blocks, may_share_rows
from .pairing import row_label_check

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

DASK_ROUTES: dict[str, Callable[..., Any]] = {}
"""By name. They lie above the functions that they serve, so `_streaming.dask.routes` fills this."""


def entry_point(
    same_rows: str = "",
    *,
    every_pair: bool = False,
    dask: str | None = None,
    whole: bool = False,
    copies: int = COPIES,
    matrices: int = 0,
    **fixed: Any,
) -> Callable[[Function], Function]:
    """`public`, for a function that pairs the rows of its arguments or takes Dask arrays.

    Parameters
    ----------
    same_rows, every_pair
        The parameters that describe the same rows, whose labels `row_label_check` compares.
    whole
        Whether the function must see its whole batch. Otherwise its data sets are independent, and
        `in_batch_blocks` may take those that share their rows a block at a time.
    copies
        How many copies of its expanded arguments it may make, which sets the size of those blocks.
    matrices
        For a function that can keep its tables `Shared`: how many square matrices, as wide as all
        the tables, it then holds for each data set.
    dask
        A key of `DASK_ROUTES`. A call with a Dask argument goes instead to
        ``route(function, arguments, **fixed)``, where `arguments` holds every parameter by name.
    """

    def decorate(function: Function) -> Function:
        check_labels = row_label_check(function, same_rows, every_pair)
        signature, rows = inspect.signature(function), same_rows.replace("+", " ").split()

        @public
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            check_labels(arguments, options)
            values = (*arguments, *options.values())
            if dask is not None and any(map(is_dask, values)):
                bound = signature.bind(*arguments, **options)
                bound.apply_defaults()
                return DASK_ROUTES[dask](call, dict(bound.arguments), **fixed)
            if not whole and may_share_rows(values):
                bound = signature.bind(*arguments, **options)
                return in_batch_blocks(function, dict(bound.arguments), rows, copies, matrices)
            return function(*arguments, **options)

        return cast(Function, call)

    return decorate


def takes_dask_rows(methods: str, batch: Callable[[Any], Any]) -> Callable[[Class], Class]:
    """Let the named methods of a record, which treat each row alone, take Dask rows.

    They are `traceable` too.

    ``batch(record)`` is the shape of its batch.
    """

    def decorate(kind: Class) -> Class:
        BATCH_OF[kind] = batch
        for name in methods.split():
            method = getattr(kind, name).__wrapped__  # without the `public` that `Record` put on it
            rows = list(inspect.signature(method).parameters)[1]
            enter = entry_point(rows, dask="rows.by_rows", batch=batch)
            setattr(kind, name, traceable(enter(method)))
        return kind

    return decorate


def is_mapped_data_set(x: Any, weights: Any, ridge: Any) -> bool:
    """Whether these are the arguments of one large, tall data set that lies on disk."""
    if not (isinstance(x, np.memmap) and x.ndim == 2 and x.size > 2**20 and len(x) > x.shape[1]):
        return False
    return common_backend(weights=weights, ridge=ridge) is HOST and np.ndim(weights) <= 1
