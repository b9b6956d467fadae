"""JAX: what a mesh of devices adds to the type of an array, and how the core is spared it.

Under `shard_map`, a type names the mesh axes along which the array varies. Under explicit sharding,
it says how the array is split, and any operation whose result could be split in several ways fails.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding

from ..trees import Array, BaseRecord, Tree

row_axes = jax.make_user_context(())
"""The mesh axes over which the present call's rows are split, if its arguments' types said so."""


def is_unfilled(node: Any) -> bool:
    """Whether this is a record on the way into its own ``__init__``."""
    return isinstance(node, BaseRecord) and not vars(node)


def _arrays(tree: Tree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree, is_unfilled) if isinstance(leaf, jax.Array)]


def _is_manual() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _varying_axes(tree: Tree) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(a).manual_axis_type.varying for a in _arrays(tree)))


def _varying_along(axes: frozenset[str], tree: Tree) -> Tree:
    def cast(array: Array) -> Array:
        return lax.pcast(array, tuple(axes - _varying_axes(array)), to="varying")

    return jax.tree.map(cast, tree) if axes else tree


def varying_alike(tree: Tree, others: Tree = ()) -> Tree:
    """The tree, with each array marked as varying wherever one here or in `others` does."""
    return _varying_along(_varying_axes((tree, others)), tree) if _is_manual() else tree


def with_one_type(step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """A loop's first state, marked as varying wherever the state will after ``step(state)``."""
    if not _is_manual():
        return state
    types = jax.make_jaxpr(step)(state).out_avals
    axes = frozenset().union(*(each.manual_axis_type.varying for each in types))
    return _varying_along(axes | _varying_axes(state), state)


def with_automatic_sharding(function: Callable[..., Tree], arguments: Any, options: Any) -> Tree:
    """Call `function`, leaving it to the compiler to split the steps on explicitly sharded arrays.

    A result is split like the argument with which it shares the most leading axes, along those.
    """
    split = [
        own for a in _arrays((arguments, options)) if any((own := jax.typeof(a)).sharding.spec)
    ]
    if not split:
        return function(*arguments, **options)
    explicit = split[0].sharding.mesh
    rows = jax.tree.leaves(split[0].sharding.spec[-2]) if split[0].ndim > 1 else ()
    # An axis that stays explicit keeps `on_each_device` from splitting a batch over it. But the
    # functions that `on_own_rows` maps can close over arrays only if every axis is automatic.
    used = jax.tree.leaves([tuple(own.sharding.spec) for own in split])
    freed = explicit.explicit_axes if rows else used
    automatic = explicit.update_axis_types(dict.fromkeys(freed, AxisType.Auto))

    def enter(array: Array) -> Array:
        return jax.reshard(array, NamedSharding(automatic, jax.P()))

    def leave(array: Array) -> Array:
        spec = max((_leading_spec(array, own) for own in split), key=len)
        return jax.reshard(array, NamedSharding(explicit, jax.P(*spec)))

    unfilled = list(filter(is_unfilled, arguments))
    with jax.sharding.use_abstract_mesh(automatic), row_axes(tuple(rows)):
        arguments, options = _map_arrays(enter, (arguments, options))
        result = function(*arguments, **options)
    for record in unfilled:
        vars(record).update(vars(_map_arrays(leave, record)))
    return _map_arrays(leave, result)


def on_own_rows(function: Callable[..., Tree], arrays: Tree, axis: int, at_least: int) -> Tree:
    """`Backend.map_blocks`, with each device's rows as one block.

    XLA would gather all the rows on every device before it cut them into runs or factored them.
    """
    mesh, axes = jax.sharding.get_abstract_mesh(), row_axes.value
    first = jax.tree.leaves(arrays)[0]
    if axes and mesh.are_all_axes_auto and axis == first.ndim - 2 > 0:
        own, left = divmod(first.shape[axis], math.prod(mesh.shape[name] for name in axes))
        if own >= at_least and not left:
            spec = jax.P(*[None] * axis, axes)
            function = jax.shard_map(function, in_specs=spec, out_specs=spec, axis_names=set(axes))
    return function(*arrays)


def _leading_spec(array: Array, like: Any) -> list[Any]:
    """How `like` is split along the leading axes whose lengths `array` shares."""
    spec = []
    for length, other, axes in zip(array.shape, like.shape, like.sharding.spec, strict=False):
        if length != other:
            break
        spec.append(axes)
    return spec if any(spec) else []


def _map_arrays(function: Callable[[Array], Array], tree: Tree) -> Tree:
    def mapped(leaf: Any) -> Any:
        return function(leaf) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(mapped, tree, is_leaf=is_unfilled)
