"""Arguments that set the shape or the kind of a result, and so must be known at the call."""

import numbers
from typing import Any

from .._backend import Array, Backend, Tree, backend_of, common_backend
from .arrays import receive, working_type


def read_count(value: Any, name: str, *, least: int = 1) -> int:
    """An integer option. It may be a 0-d array, such as a rank computed on a device."""
    be = backend_of(value)
    if getattr(value, "shape", None) == () and not be.is_traced(value):
        value = be.to_numpy(value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a plain integer, and not a traced one; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be at least {least}; got {value}.")
    return int(value)


def read_like(like: Any, **beside: Tree) -> tuple[Backend, Array]:
    """The back end that `like` asks for, and an empty array there in the floating dtype."""
    given = () if like is None else (receive(like, "like"),)
    be = common_backend(like=tuple(argument.parts for argument in given), **beside)
    return be, be.full((0,), 0.0, working_type(be, *given))
