"""JAX: loops over the entries of a batch, which survive vmap and stay on each entry's device."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from ..trees import Array, Tree
from .meshes import row_axes, varying_alike
from .platforms import update_by_platform

_MOST_CHUNKS = 64
"""Flagged entries are recomputed in chunks of one size, so chosen that this many hold them all."""

_GPU_CHUNK = 64
"""On a GPU, a chunk of small matrices has this many if the batch does: they take no longer."""

BATCHED_SIDE = 32
"""A matrix is small if a side is at most this. cuSOLVER batches the SVDs of such squares."""

_BLOCK = 2**19
"""Array elements in a block: few enough for the cache, and enough for XLA to use its threads."""


def take(array: Array, indices: Array) -> Array:
    """Entries at indices that are in range. Checking them would cost several kernels."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def is_sharded(arrays: Tree) -> bool:
    return any(jax.typeof(array).sharding.mesh.size > 1 for array in jax.tree.leaves(arrays))


def on_each_device(function: Callable[..., Tree], entries: Tree, *shared: Tree) -> Tree:
    """``function(entries, *shared)``, on each device's own part of the first axis.

    Left to itself, XLA gathers the whole batch on every device before it indexes that axis.
    """
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(entries)]
    mesh = next((own.mesh for own in shardings if not own.mesh.empty), None)
    if mesh is None or mesh.manual_axes or row_axes.value:  # rows that are split stay so
        return function(entries, *shared)
    axes = next((own.spec[0] for own in shardings if own.spec[0]), None)
    if axes or not mesh.auto_axes:  # the types say how the batch is split
        entries = jax.reshard(entries, jax.NamedSharding(mesh, jax.P(axes)))
        shared = jax.reshard(shared, jax.NamedSharding(mesh, jax.P()))
    else:  # they do not, so split it over every axis that will divide it
        axes, left = (), len(jax.tree.leaves(entries)[0])
        for name, size in mesh.shape.items():
            if name in mesh.auto_axes and size > 1 and left % size == 0:
                axes, left = (*axes, name), left // size
        if not axes:
            return function(entries, *shared)
    specs = (jax.P(axes), *[jax.P()] * len(shared))
    local = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return local(entries, *shared)


def _as_one_batch(function: Callable[..., Tree], entries: Tree, mapped: Tree, size: int) -> Tree:
    """Call `function` with the axis of a vmap folded into the first axis of the entries."""

    def fold(array: Array, is_mapped: bool) -> Array:
        return lax.collapse(array if is_mapped else lax.broadcast(array, (size,)), 0, 2)

    own = jax.tree.leaves(entries)[0].shape[int(jax.tree.leaves(mapped)[0])]
    results = function(jax.tree.map(fold, entries, mapped))
    return jax.tree.map(lambda array: array.reshape(size, own, *array.shape[1:]), results)


def _all_mapped(results: Tree) -> tuple[Tree, Tree]:
    """What a rule for vmap returns when every result has the mapped axis first."""
    return results, jax.tree.map(lambda _: True, results)


def one_at_a_time(function: Callable[[Array], Tree], stack: Array) -> Tree:
    """Apply `function` to each matrix of a stack, under vmap too. It has no reverse derivative."""

    def loop(matrices: Array) -> Tree:
        if len(matrices) == 1:
            return jax.tree.map(lambda array: array[None], function(matrices[0]))
        return lax.map(function, matrices)

    @jax.custom_batching.custom_vmap
    def each(stack: Array) -> Tree:
        batch = stack.shape[:-2]
        results = on_each_device(loop, stack.reshape(math.prod(batch), *stack.shape[-2:]))
        return jax.tree.map(lambda array: array.reshape(batch + array.shape[1:]), results)

    each.def_vmap(lambda size, mapped, stack: _all_mapped(each(stack)))
    return each(stack)


def in_cache(function: Callable[..., Tree], entries: Tree, shared: Tree) -> Tree:
    """``function(*entries, *shared)``, a block of the first axis at a time on a CPU.

    There an intermediate for the whole batch costs more in fresh pages than in arithmetic.
    """

    def whole(entries: Tree, shared: Tree) -> Tree:
        return function(*entries, *shared)

    def by_platform(entries: Tree, shared: Tree) -> Tree:
        first = jax.tree.leaves(entries)[0]
        if is_symbolic_dim(first.size):
            return whole(entries, shared)
        size = _BLOCK // max(math.prod(first.shape[1:]), 1)
        if size < _MOST_CHUNKS or len(first) < 2 * size:
            return whole(entries, shared)
        in_blocks = partial(_in_blocks, whole, size)
        return lax.platform_dependent(entries, shared, cpu=in_blocks, default=whole)

    blocked = jax.custom_batching.custom_vmap(
        lambda entries, shared: on_each_device(by_platform, entries, shared)
    )

    @blocked.def_vmap
    def under_vmap(size: int, mapped: Tree, entries: Tree, shared: Tree) -> tuple[Tree, Tree]:
        if any(jax.tree.leaves(mapped[1])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            return _all_mapped(jax.vmap(whole, axes)(entries, shared))
        folded = _as_one_batch(lambda own: blocked(own, shared), entries, mapped[0], size)
        return _all_mapped(folded)

    return blocked(entries, shared)


def _in_blocks(function: Callable[..., Tree], size: int, entries: Tree, shared: Tree) -> Tree:
    total = len(jax.tree.leaves(entries)[0])

    def block(start: Array) -> Tree:
        part = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        return function(jax.tree.map(part, entries), shared)

    # The last block overlaps the one before, so it needs no program of its own. XLA would move
    # it back unasked, but not rightly in an array that it has split among devices.
    def step(index: Array, results: Tree) -> Tree:
        start = jnp.minimum(index * size, total - size)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, results, block(start))

    shapes = jax.eval_shape(block, 0)
    empty = jax.tree.map(lambda like: jnp.empty((total, *like.shape[1:]), like.dtype), shapes)
    return lax.fori_loop(0, -(-total // size), step, varying_alike(empty, (entries, shared)))


def recompute_where(function: Any, flags: Array, results: Tree, arrays: Tree, shared: Tree) -> Tree:
    """`Backend.recompute_where`, at no cost if nothing is flagged."""

    @jax.custom_batching.custom_vmap
    def recomputed(entries: Tree, shared: Tree) -> Tree:
        return on_each_device(partial(_in_chunks, function), entries, shared)

    @recomputed.def_vmap
    def under_vmap(size: int, mapped: Tree, entries: Tree, shared: Tree) -> tuple[Tree, Tree]:
        if not any(jax.tree.leaves(mapped[1])):
            whole = lambda entries: recomputed(entries, shared)  # noqa: E731
            return _all_mapped(_as_one_batch(whole, entries, mapped[0], size))

        # Each call has its own shared arrays, so whole calls become the entries to recompute.
        def repeated(array: Array, is_mapped: bool) -> Array:
            return array if is_mapped else lax.broadcast(array, (size,))

        entries = jax.tree.map(repeated, entries, mapped[0])
        leaves, structure = jax.tree.flatten(shared)
        is_own = jax.tree.leaves(mapped[1])
        own = [leaf if flag else None for leaf, flag in zip(leaves, is_own, strict=True)]
        common = [None if flag else leaf for leaf, flag in zip(leaves, is_own, strict=True)]

        def one_call(entries: Tree, own: list[Array], *common: Array) -> Tree:
            merged = [b if a is None else a for a, b in zip(own, common, strict=True)]
            return _in_chunks(function, entries, jax.tree.unflatten(structure, merged))

        calls = jax.vmap(one_call, in_axes=(0, 0, *[None] * len(common)))
        flags, results, _ = entries
        return _all_mapped(
            recompute_where(calls, flags.any(axis=1), results, (entries, own), common)
        )

    return recomputed(*varying_alike(((flags, results, arrays), shared)))


def _in_chunks(function: Any, entries: Tree, shared: Tree) -> Tree:
    flags, results, arrays = entries
    total = flags.shape[0]
    if is_symbolic_dim(total):
        return _in_chunks_of(_GPU_CHUNK, function, results, flags, arrays, shared)
    size = -(-total // _MOST_CHUNKS)
    # A GPU loops over large matrices in any case, and there padding a chunk would cost time.
    small = not any(map(_has_large_matrices, jax.tree.leaves(arrays)))
    on_gpu = max(size, min(total, _GPU_CHUNK)) if small else size
    cpu, default = (partial(_in_chunks_of, each, function) for each in (size, on_gpu))
    if on_gpu == size:
        return cpu(results, flags, arrays, shared)
    return update_by_platform(results, flags, arrays, shared, cpu=cpu, default=default)


def _has_large_matrices(stack: Array) -> bool:
    sides = stack.shape[-2:]
    return stack.ndim > 2 and all(is_symbolic_dim(side) or side > BATCHED_SIDE for side in sides)


def _in_chunks_of(
    size: int, function: Any, results: Tree, flags: Array, arrays: Tree, shared: Tree
) -> Tree:
    total = flags.shape[0]

    def fresh(arrays: Tree) -> Tree:
        found = varying_alike(function(*arrays, *shared), results)
        return jax.tree.map(lambda old, new: new.astype(old.dtype), results, found)

    if total == 1:  # XLA would lift the function out of a loop, and run it whatever the flag
        return lax.cond(flags[0], lambda: fresh(arrays), lambda: results)

    # One sort compiles many times faster than `nonzero`.
    places = jnp.arange(total + size, dtype=jnp.int32)
    chosen = lax.sort(jnp.where(jnp.pad(flags, (0, size)), places, total), is_stable=False)

    def chunk_at(start: Array, size: int) -> Array:
        return lax.dynamic_slice_in_dim(chosen, start, size, allow_negative_indices=False)

    def step(state: Tree) -> Tree:
        start, results = state
        chunk = chunk_at(start, size)
        source = jnp.where(chunk < total, chunk, chunk[0])

        def put(old: Array, new: Array) -> Array:
            return old.at[chunk].set(new, mode="drop", wrap_negative_indices=False)

        found = fresh(jax.tree.map(lambda array: take(array, source), arrays))
        return start + size, jax.tree.map(put, results, found)

    state = varying_alike(0, flags), results
    return lax.while_loop(lambda state: chunk_at(state[0], 1)[0] < total, step, state)[1]
