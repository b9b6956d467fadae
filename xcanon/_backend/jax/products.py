"""JAX: a matrix product that a CPU takes in elementwise steps when the matrices are tiny.

XLA's batched product costs a call for each matrix, and stores both factors first. Elementwise
steps fuse with whatever makes the factors. The product is a primitive so that the choice is made
on the final shapes, after vmap, and made afresh for the products in its derivatives.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..trees import Array
from .meshes import varying_alike

_NARROW = 8
"""The most columns, and the most terms written out in one sum."""

FEW_TERMS = 128
"""So many terms may be added one after another, as in a run of `_core.moments`."""

_LEAST_WORK = 2**16
"""Multiplications under which a product is not worth the time to compile a kernel for it."""

_product = Primitive("xcanon_product")


def product(left: Array, right: Array) -> Array:
    """``left @ right`` in full precision, for stacks of one dtype."""
    if any(jax.typeof(a).sharding.mesh.explicit_axes for a in (left, right)):
        return _by_library(left, right)  # which knows how to shard its result
    batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    factors = varying_alike((left, right))
    return _product.bind(*(jnp.broadcast_to(a, batch + a.shape[-2:]) for a in factors))


def _by_library(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def _on_cpu(left: Array, right: Array) -> Array:
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if is_symbolic_dim(left.size * columns):
        return _by_library(left, right)
    tiny = columns <= _NARROW and min(rows, inner) <= _NARROW and inner <= FEW_TERMS
    if not tiny or left.size * columns < _LEAST_WORK:
        return _by_library(left, right)
    if inner <= _NARROW:
        return reduce(jnp.add, (left[..., j, None] * right[..., j, None, :] for j in range(inner)))

    def add(total: Array, *factors: Array) -> Array:
        for j in range(factors[0].shape[-2]):
            total += factors[0][..., j, :, None] * factors[1][..., j, None, :]
        return total

    def step(index: Array, total: Array) -> Array:
        part = partial(lax.dynamic_slice_in_dim, axis=-2, allow_negative_indices=False)
        return add(total, *(part(factor, index * _NARROW, _NARROW) for factor in factors))

    factors, steps = (left.mT, right), inner // _NARROW
    zeros = varying_alike(jnp.zeros((*left.shape[:-1], columns), left.dtype), factors)
    total = lax.fori_loop(0, steps, step, zeros)
    return add(total, *(factor[..., steps * _NARROW :, :] for factor in factors))


def _under_vmap(arrays: tuple[Array, ...], axes: tuple[int | None, ...]) -> tuple[Array, int]:
    pairs = zip(arrays, axes, strict=True)
    return product(*(a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs)), 0


_product.def_impl(_by_library)
_product.def_abstract_eval(
    lambda left, right: left.update(shape=(*left.shape[:-1], right.shape[-1]), weak_type=False)
)
ad.defbilinear(
    _product,
    lambda cotangent, _, right: product(cotangent, right.mT),
    lambda cotangent, left, _: product(left.mT, cotangent),
)
batching.primitive_batchers[_product] = _under_vmap
_lowering = partial(mlir.lower_fun, multiple_results=False)
mlir.register_lowering(_product, _lowering(_by_library))
mlir.register_lowering(_product, _lowering(_on_cpu), platform="cpu")
