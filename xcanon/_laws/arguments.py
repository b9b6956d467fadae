"""The parameters of a law, and its evaluation by SciPy for the arrays of any library."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import Array, backend_of, common_backend
from .._core.special.on_host import call_on_vectors
from .._inputs.arrays import as_float, receive, working_type
from .._inputs.checks import broadcast_batches, require


def read_parameter(value: Any, name: str, valid: Callable[[Any], Array], wanted: str) -> Any:
    """A finite number, or a copy of an array of them. Under a trace, NaN where it is not valid."""
    given = receive(value, name)
    be = backend_of(given.parts[0])
    with be.context():
        array = as_float(be, given, be.float_type(64))
        bad = require(
            be,
            ~(be.xp.isfinite(array) & valid(array)),
            lambda at: f"`{name}` must be {wanted}; got {float(be.to_numpy(array)[at]):g}.",
        )
        if isinstance(value, numbers.Real):
            return np.asarray(value).item()
        array = array * 1 if bad is None else be.xp.where(bad, math.nan, array)
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def too_few_rows(n: float, p: float) -> str:
    return (
        f"A law needs n > p + 1; got n = {n:g} and p = {p:g}. With so few rows every data set has "
        "the same form, and nothing is random. Use more rows or fewer variables."
    )


def read_sizes(n: Any, p: Any) -> tuple[Any, Any]:
    """The numbers of rows and of variables. Under a trace, NaN where there is no law."""
    n = read_parameter(n, "n", lambda n: n > 0, "a positive number of rows")
    p = read_parameter(p, "p", lambda p: (p >= 1) & (p % 1 == 0), "a whole number, at least 1")
    be = common_backend(n=n, p=p)
    broadcast_batches(n=np.shape(n), p=np.shape(p))
    sizes = be.xp.broadcast_arrays(*(be.asarray(size, be.float_type(64)) for size in (n, p)))
    bad = require(
        be,
        sizes[0] <= sizes[1] + 1,
        lambda at: too_few_rows(*(be.to_numpy(size)[at] for size in sizes)),
    )
    if bad is not None:
        n, p = (be.xp.where(bad, math.nan, size) for size in sizes)
    return n, p


def evaluate(function: Callable[..., Array], **arguments: Any) -> Array:
    """Apply a function of NumPy float64 vectors elementwise. The first argument sets the dtype."""
    given = {name: receive(value, name) for name, value in arguments.items()}
    be = common_backend(**{name: argument.parts for name, argument in given.items()})
    broadcast_batches(**{name: argument.shape for name, argument in given.items()})
    first, *others = given.values()

    parameters = [as_float(be, other, be.float_type(64)) for other in others]
    return call_on_vectors(be, function, as_float(be, first, working_type(be, first)), *parameters)
