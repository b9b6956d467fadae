"""JAX: derivatives of elementwise loops, and results that have no derivative."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..trees import Array, Tree
from .meshes import varying_alike


@cache
def elementwise(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function`, with partial derivatives of every order taken in forward mode.

    Reverse mode cannot pass through a loop whose length depends on values. For an elementwise
    function it need not: one forward pass gives all the derivatives in one argument.
    """
    ruled = jax.custom_jvp(lambda *arrays: function(*arrays))

    def jvp(arrays: Tree, tangents: Tree) -> tuple[Array, Array]:
        result = _kept_whole(ruled, arrays)
        terms = (
            _kept_whole(elementwise(_partial_derivative(function, at)), arrays) * tangent
            for at, tangent in enumerate(tangents)
            if _moves(tangent)
        )
        return result, sum(terms, jnp.zeros_like(result))

    ruled.defjvp(jvp, symbolic_zeros=True)
    return ruled


def _kept_whole(ruled: Callable[..., Array], arrays: Tree) -> Array:
    """``ruled(*arrays)``, in a conditional that the compiler removes. See `keeping_rules`."""
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return ruled(*arrays)
    always = jnp.any(jnp.isnan(jnp.stack([array.astype(arrays[0].dtype) for array in arrays])))
    return jax.lax.cond(always | True, ruled, _never_called, *arrays)


def _never_called(*arrays: Array) -> Array:
    return varying_alike(jnp.zeros_like(arrays[0]), arrays)


@cache
def _partial_derivative(function: Callable[..., Array], at: int) -> Callable[..., Array]:
    def derivative(*arrays: Array) -> Array:
        def of_one(array: Array) -> Array:
            return function(*arrays[:at], array, *arrays[at + 1 :])

        return jax.jvp(of_one, (arrays[at],), (jnp.ones_like(arrays[at]),))[1]

    return jax.jit(derivative)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def keeping_rules(step: Callable[[Array], Tree]) -> Callable[[Array], Tree]:
    """The step of a loop over 0, 1, ..., in a conditional that always takes it.

    Reverse mode splits the body of a scan to hoist its constants, and drops every custom rule as
    it does so, which spoils the next derivative. It leaves a conditional on the index whole.
    """

    def guarded(index: Array) -> Tree:
        # The compiler drops this first call, which gives only the types and shardings.
        zeros = jax.tree.map(jnp.zeros_like, step(index))
        return jax.lax.cond(index >= 0, step, lambda _: zeros, index)

    return guarded


def without_derivative(result: Tree, sources: Tree, what: str) -> Tree:
    """See `Backend.without_derivative`."""
    traced = [leaf for leaf in jax.tree.leaves(sources) if isinstance(leaf, jax.core.Tracer)]

    def marked(array: Array) -> Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        return _marked(what, *varying_alike((jax.lax.stop_gradient(array), traced)))

    return jax.tree.map(marked, result) if traced else result


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _marked(what: str, result: Array, sources: list[Array]) -> Array:
    return result


@partial(_marked.defjvp, symbolic_zeros=True)
def _marked_jvp(what: str, arrays: Tree, tangents: Tree) -> tuple[Array, Array]:
    result = _marked(what, *arrays)
    moving = [jnp.sum(tangent).astype(result.dtype) for tangent in tangents[1] if _moves(tangent)]
    if not moving:
        return result, jnp.zeros_like(result)
    return result, jnp.broadcast_to(
        _unknown.bind(sum(moving[1:], moving[0]), what=what), result.shape
    )


def _not_a_number(tangent: Array, *, what: str) -> Array:
    return jnp.full_like(tangent, jnp.nan)


def _refuse(cotangent: Array, tangent: Any, *, what: str) -> list[None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise NotImplementedError(
        f"There is no derivative of {what}. Differentiate the statistic instead, or wrap this "
        "result in `jax.lax.stop_gradient` to treat it as a constant."
    )


# A linear map that stands for the missing derivative. JAX transposes it only if the loss uses it.
_unknown = Primitive("xcanon_unknown_derivative")
_unknown.def_impl(_not_a_number)
_unknown.def_abstract_eval(lambda tangent, what: tangent)
mlir.register_lowering(_unknown, mlir.lower_fun(_not_a_number, multiple_results=False))
ad.deflinear2(_unknown, _refuse)
batching.defvectorized(_unknown)
