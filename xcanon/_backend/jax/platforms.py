"""JAX: a choice between a CPU's program and a GPU's, of which only one is ever traced.

`lax.platform_dependent` traces both, which for a long program would slow every compilation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ..trees import Array, Tree
from .meshes import row_axes

_update = Primitive("xcanon_update_by_platform")
_update.multiple_results = True


def update_by_platform(
    state: Tree, *others: Tree, cpu: Callable[..., Tree], default: Callable[..., Tree]
) -> Tree:
    """``function(state, *others)``, which has the types of `state`. There is no derivative."""
    arrays, structure = jax.tree.flatten((state, *others))
    x64, axes = jax.config.jax_enable_x64, row_axes.value

    def flat(function: Callable[..., Tree], *arrays: Array) -> list[Array]:
        with jax.enable_x64(x64), row_axes(axes):  # the call may have returned by now
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

    own = jax.tree.structure(state)
    functions = {"cpu": partial(flat, cpu), "default": partial(flat, default)}
    return jax.tree.unflatten(own, _update.bind(*arrays, count=own.num_leaves, **functions))


def _run(platform: str, *arrays: Array, count: int, **functions: Any) -> list[Array]:
    return functions[platform](*arrays)


def _under_vmap(arrays: Any, axes: Any, *, count: int, **functions: Any) -> Tree:
    size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    state = [
        lax.broadcast(a, (size,)) if axis is None else jax.numpy.moveaxis(a, axis, 0)
        for a, axis in zip(arrays[:count], axes, strict=False)
    ]
    in_axes = (*[0] * count, *axes[count:])
    mapped = {name: jax.vmap(function, in_axes) for name, function in functions.items()}
    return _update.bind(*state, *arrays[count:], count=count, **mapped), [0] * count


_update.def_impl(partial(_run, "cpu"))
_update.def_abstract_eval(lambda *types, count, **_: list(types[:count]))
batching.primitive_batchers[_update] = _under_vmap
mlir.register_lowering(_update, mlir.lower_fun(partial(_run, "default")))
mlir.register_lowering(_update, mlir.lower_fun(partial(_run, "cpu")), platform="cpu")
