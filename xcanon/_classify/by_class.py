"""Arguments that both classifiers read: single numbers, and a number for each class."""

from collections.abc import Hashable, Sequence
from typing import Any

from .._backend import Array, Backend, DType, Tree, backend_of
from .._core.parts import Parts
from .._core.tolerances import usable
from .._inputs.arrays import Received, as_float, receive
from .._inputs.checks import either, require
from .._inputs.covariance import at_index
from .._inputs.tables import index_of, row_labels, take_rows


def parts_of(**given: Received | None) -> dict[str, Tree]:
    """The arrays of some optional arguments, by name, from which a call's library is found."""
    return {name: value and value.parts for name, value in given.items()}


def read_between(
    given: Received, name: str, low: float, high: float, wanted: str
) -> tuple[Array, Array | None]:
    """One number strictly between two limits; under a trace, also a flag for any other.

    It stays in its own library, so that a plain number keeps the range of float64.
    """
    if given.shape:
        raise ValueError(f"`{name}` must be one number; got shape {given.shape}. It {wanted}.")
    own = backend_of(given.parts[0])
    value = as_float(own, given, own.float_type(64))
    outside = ~((value > low) & (value < high))
    bad = require(own, outside, lambda _: f"`{name}` {wanted}; got {float(own.to_numpy(value)):g}.")
    return value if bad is None else own.xp.where(bad, 0.5, value), bad


def read_finite(be: Backend, parts: Parts, name: str, core: int) -> tuple[Parts, Array | None]:
    """Require finite entries. Under a trace, others become 0, with flags for their leading axes."""
    bad = require(be, ~usable(be, parts[0]), lambda at: f"{at_index(name, at)} is not finite.")
    if bad is None:
        return parts, None
    zeroed = tuple(be.xp.where(bad, 0.0, part) for part in parts)
    return zeroed, be.xp.any(bad, axis=tuple(range(-core, 0)))


def receive_by_class(value: Any, name: str, classes: Sequence[Hashable]) -> Received | None:
    """Receive ``(..., c)``. A pandas series, as from `value_counts`, is matched by its index."""
    if value is None:
        return None
    given, c = receive(value, name), len(classes)
    if given.shape[-1:] != (c,):
        raise ValueError(
            f"`{name}` must have shape (..., {c}), one number for each class; got {given.shape}."
        )
    if len(given.shape) > 1:
        return given
    position = {label: at for at, label in enumerate(row_labels(value))}
    if len(position) == c and position.keys() == set(classes):
        return receive(take_rows(value, [position[label] for label in classes]), name)
    if index_of(value) not in (None, tuple(classes)):
        raise ValueError(
            f"`{name}` is a series with index {list(position)}, and the classes are "
            f"{list(classes)}. Index it by class, or pass an array in their order."
        )
    return given


def read_not_negative(
    be: Backend, given: Received, name: str, dtype: DType, *, infinite: bool = False
) -> tuple[Array, Array | None]:
    """Values ``(..., c)`` or ``(1,)``; under a trace, also flags ``(...)`` for the invalid."""
    xp, values = be.xp, as_float(be, given, dtype)
    in_range = usable(be, values) | xp.isinf(values) if infinite else usable(be, values)
    wanted = "a number" if infinite else "finite"
    bad = require(
        be,
        ~((values >= 0) & in_range),
        lambda at: (
            f"{at_index(name, at)} must be {wanted} and not negative; "
            f"got {float(be.to_numpy(values)[at]):g}."
        ),
    )
    shape = given.shape or (1,)
    if bad is None:
        return xp.reshape(values, shape), None
    return xp.reshape(xp.where(bad, 1.0, values), shape), xp.any(xp.reshape(bad, shape), axis=-1)


def read_priors(be: Backend, given: Received, dtype: DType) -> tuple[Array, Array | None]:
    """The same, for values of which at least one must be positive."""
    priors, bad = read_not_negative(be, given, "priors", dtype)
    none = require(
        be,
        be.xp.all(priors == 0, axis=-1),
        lambda at: f"{at_index('priors', at)} is all 0. Make at least one positive.",
    )
    return priors if none is None else be.xp.where(none[..., None], 1.0, priors), either(bad, none)
