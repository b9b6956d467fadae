"""JAX: a NaN gradient for whatever would be an error outside a trace.

A check that cannot raise blanks the results with `where`, which alone would give a gradient of 0,
and an optimiser would see nothing wrong. So each public call collects the flags of its checks, and
ties its results to its arguments by a term of value 0 whose derivative is NaN where one is set.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import get_opaque_trace_state

from ..trees import Array, BaseRecord, Tree
from .meshes import is_unfilled, varying_alike

_KEPT = "_failures_and_sources"
"""Where a model keeps these for later calls. It is not a field, so it holds no leaves."""


class _Call(NamedTuple):
    trace: Any
    flags: dict[tuple[int, ...], Array]  # the union of those of each shape


_present: ContextVar[_Call | None] = ContextVar("present call", default=None)


def note(flags: Array) -> None:
    """See `Backend.note_failure`. A flag must not leave the trace that made it."""
    call = _present.get()
    if call is not None and call.trace == get_opaque_trace_state():
        known = call.flags.get(flags.shape)
        call.flags[flags.shape] = flags if known is None else known | flags


def with_nan_gradients(function: Callable[..., Tree], /, *arguments: Any, **options: Any) -> Tree:
    """Call a public function, and give it a derivative of NaN where it fails."""
    outer, call = _present.get(), _Call(get_opaque_trace_state(), {})
    if outer is not None and outer.trace == call.trace:  # the outer call will see to it
        return function(*arguments, **options)
    unfilled = list(filter(is_unfilled, arguments))
    given = [argument for argument in arguments if not is_unfilled(argument)], options
    token = _present.set(call)
    try:
        for model in _records(given):
            for flags in vars(model).get(_KEPT, ((), ()))[0]:
                note(flags)
        result = function(*arguments, **options)
    finally:
        _present.reset(token)
    if not call.flags:
        return result

    failures, sources = tuple(call.flags.values()), _sources(given)
    result, filled = _tied((result, unfilled), sources, failures)
    for model, tied in zip(unfilled, filled, strict=True):
        model._fill(**vars(tied))
    for model in _records((result, unfilled)):
        model._fill(**{_KEPT: (failures, tuple(sources))})
    return result


def _sources(arguments: Tree) -> list[Array]:
    """The arrays whose gradients get the NaN.

    A model stands for the arrays that it was made from, unless those are more than its own. A tie
    to its own costs the derivatives of parts that the loss does not use.
    """
    found: dict[int, Array] = {}
    for node in jax.tree.leaves(arguments, _is_record):
        arrays = list(filter(_may_move, jax.tree.leaves(node)))
        if _is_record(node) and _KEPT in vars(node):
            arrays = min(vars(node)[_KEPT][1], arrays, key=len)
        found |= {id(array): array for array in arrays}
    return list(found.values())


def _is_record(node: Any) -> bool:
    return isinstance(node, BaseRecord)


def _records(tree: Tree) -> list[Any]:
    return list(filter(_is_record, jax.tree.leaves(tree, _is_record)))


def _may_move(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _tied(results: Tree, sources: list[Array], failures: tuple[Array, ...]) -> Tree:
    leaves, structure = jax.tree.flatten(results)
    moving = list(filter(_may_move, leaves))
    if not moving or not sources:
        return results
    tied = iter(_unchanged(moving, sources, failures))
    return structure.unflatten([next(tied) if _may_move(leaf) else leaf for leaf in leaves])


@jax.custom_jvp
def _unchanged(results: list[Array], sources: list[Array], failures: tuple[Array, ...]) -> Tree:
    return varying_alike(results, (sources, failures))


def _jvp(arrays: Tree, tangents: Tree) -> Tree:
    failures, (changes, moves, _) = arrays[2], tangents

    def is_batched(array: Array) -> bool:
        """If so the term has an entry for each data set, and a sharded batch needs no exchange."""
        return all(flags.ndim and flags.shape[:1] == jnp.shape(array)[:1] for flags in failures)

    def nan_if_failed(move: Array) -> Array:
        # The outer `where` keeps a NaN that comes back from reaching the other data sets.
        failed = _lined_up(failures, jnp.asarray(move))  # it may be a plain number
        terms = jnp.where(failed, move * jnp.where(failed, jnp.nan, 0.0), 0.0)
        return jnp.sum(terms, axis=tuple(range(is_batched(move), terms.ndim)))

    # A rule may be traced after the call has returned.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        term = sum(nan_if_failed(move) for move in moves if not isinstance(move, SymbolicZero))

    def with_term(change: Array, result: Array) -> Array:
        if isinstance(change, SymbolicZero):
            return zero_from_primal(result, symbolic_zeros=True)
        own = jnp.asarray(term, change.dtype)
        own = own.reshape(-1, *[1] * (change.ndim - 1)) if is_batched(change) else own.sum()
        added = jnp.where(_lined_up(failures, change), own, 0.0)
        return varying_alike(change + added, arrays)

    results = _unchanged(*arrays)
    return results, list(map(with_term, changes, results))


_unchanged.defjvp(_jvp, symbolic_zeros=True)


def _lined_up(failures: tuple[Array, ...], array: Array) -> Array:
    """Flags that broadcast to `array`: by the leading axes that the two share, or else for all.

    So other data sets keep their gradients, unless they share the argument. A row fails whole.
    """

    def along_shared_axes(flags: Array) -> Array:
        shared, most = 0, min(flags.ndim, array.ndim, max(array.ndim - 1, 1))
        while shared < most and flags.shape[shared] == array.shape[shared]:
            shared += 1
        found = jnp.any(flags, axis=tuple(range(shared, flags.ndim)))
        return jnp.reshape(found, (*found.shape, *[1] * (array.ndim - shared)))

    return reduce(jnp.logical_or, map(along_shared_axes, failures))
