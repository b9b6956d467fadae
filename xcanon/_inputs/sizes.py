"""Arguments that set the shape or the kind of a result, and so must be known at the call."""

import operator
from typing import Any

from .._backend import Array, Backend, Tree, backend_of, common_backend
from .arrays import receive, working_type


def read_count(value: Any, name: str, *, least: int = 1) -> int:
    """A whole number that fixes a shape."""
    be = backend_of(value)
    if getattr(value, "shape", None) == () and not be.is_traced(value):
        value = be.to_numpy(value)  # such as a rank that was computed on a device
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` sets the shape of the result, so it must be one integer, and not a traced "
            f"one; got {value!r}."
        ) from None
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}; got {count}.")
    return count


def read_like(like: Any, **beside: Tree) -> tuple[Backend, Array]:
    """The back end that `like` asks for, and an empty array there in the floating dtype."""
    given = () if like is None else (receive(like, "like"),)
    be = common_backend(like=tuple(argument.parts for argument in given), **beside)
    with be.context():
        return be, be.full((0,), 0.0, working_type(be, *given))
