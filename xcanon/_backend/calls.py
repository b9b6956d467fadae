"""Decorators that run a function on the right device, or as a compiled program."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from .base import Backend
from .lookup import HOST, backend_of, is_dask
from .torch.entry import in_any_trace, uncompiled
from .trees import Tree

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = {np.ndarray, int, float, bool, str, type(None)}


def public(function: Function) -> Function:
    """Run a function on the device of its arrays, and under the settings that the core needs.

    A record's methods and properties get this on their own.
    """

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return uncompiled(_in_context, function, arguments, options)

    return cast(Function, call)


def traceable(function: Function, model: type = object) -> Function:
    """Let PyTorch trace a `public` function, where it scores rows and so needs no values.

    That is where its first argument is of the class `model`.
    """

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], model):
            return in_any_trace(function, arguments, options)
        return function(*arguments, **options)

    return cast(Function, call)


def _in_context(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    be = _first_backend((*arguments, *options.values()))
    with HOST.context():
        if be is HOST:
            return function(*arguments, **options)
        return be.call(function, arguments, options)


def _first_backend(values: Iterable[Any]) -> Backend:
    """That of the first array that is not NumPy's. Data come before the records that score them."""
    of_record: Backend = HOST
    for value in values:
        if type(value) in _PLAIN:
            continue
        while isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
            value = value[0]
        if isinstance(value, list | tuple):
            plain = not value or isinstance(value[0], int | float | str)
            be = HOST if plain else _first_backend(value)
        elif hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
            if of_record is HOST:
                of_record = _first_backend((_first_leaf(tuple(vars(value).values())),))
            continue
        else:
            be = HOST if is_dask(value) else backend_of(value)
        if be is not HOST:
            return be
    return of_record


def _first_leaf(tree: Tree) -> Any:
    """``leaves(tree)[0]``, or None, without a visit to the others."""
    if not isinstance(tree, (list, tuple)):
        return tree
    for node in tree:
        if (leaf := _first_leaf(node)) is not None:
            return leaf
    return None


def jit(function: Function) -> Function:
    """Compile ``function(backend, *arrays, **options)`` on libraries that compile."""

    @wraps(function)
    def call(be: Backend, *arrays: Tree, **options: Any) -> Tree:
        if be is HOST:  # small calls feel one more frame
            return function(be, *arrays, **options)
        return be.jit(function, *arrays, **options)

    return cast(Function, call)


def replayed(function: Function) -> Function:
    """`jit` for CuPy alone: for steps too small to compile, or that hold a rare fallback."""

    @wraps(function)
    def call(be: Backend, *arrays: Tree, **options: Any) -> Tree:
        if be is HOST or be.compiles:
            return function(be, *arrays, **options)
        return be.jit(function, *arrays, **options)

    return cast(Function, call)


def has_kernels(twin: Function) -> Function:
    """Let a back end's kernel of the same name stand in for ``twin(backend, *arrays)``."""

    @wraps(twin)
    def call(be: Backend, *arrays: Tree, **options: Any) -> Tree:
        found = be.kernel(twin.__name__, *arrays, **options)
        return twin(be, *arrays, **options) if found is None else found

    return cast(Function, call)
