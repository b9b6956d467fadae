"""A guard for results whose derivative rules are exact only to the second order."""

from .._backend import Array, Backend, Tree


def to_second_order(be: Backend, result: Array, what: str) -> Array:
    """`result`, with a third derivative that is refused like any other that does not exist.

    This is the identity. Its slope is 1, whose own slope is a 0 that has no derivative.
    """
    return be.custom_jvp(_identity, _times_one, result, what=what)


def _identity(be: Backend, result: Array, *, what: str) -> Array:
    return result


def _times_one(be: Backend, arrays: Tree, tangents: Tree, _: Array, *, what: str) -> Array:
    return tangents[0] * be.custom_jvp(_one, _times_zero, arrays[0], what=what)


def _one(be: Backend, result: Array, *, what: str) -> Array:
    return be.xp.ones_like(result)


def _times_zero(be: Backend, arrays: Tree, tangents: Tree, _: Array, *, what: str) -> Array:
    zero = be.xp.zeros_like(arrays[0])
    return tangents[0] * be.without_derivative(zero, arrays, f"the second derivative of {what}")
