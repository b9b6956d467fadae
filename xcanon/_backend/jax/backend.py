"""JAX: compiled stages, derivative rules, and control flow inside a trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import elimination
from ..base import ON_HOST, Backend, Draws, RowMap
from ..spectrum import smooth_singular_values
from ..trees import Array, DType, Tree
from . import batches, derivatives, failures, linalg, meshes
from .products import FEW_TERMS, product

_SMALL = 8
"""Up to this size, a stack is factorised faster in elementwise steps than by LAPACK."""


def _guess_mean(be: Backend, x: Array, weights: Array | None, count: Array) -> Array | None:
    return _column_sums(x) / x.shape[1] if weights is None and x.shape[1] <= FEW_TERMS else None


def _finite_moments(
    be: Backend, x: Array, weights: Array | None, row_map: RowMap, only: str | None = None
) -> Tree:
    if weights is not None or x.shape[1] > FEW_TERMS or only is not None:
        return None
    y = be.mapped(x, row_map)
    return _column_sums(y), product(y.mT, y)


def _mapped_rows(be: Backend, x: Array, row_map: RowMap, *, lengths: bool) -> Array:
    return be.squares(be.mapped(x, row_map)) if lengths else be.mapped(x, row_map)


class JaxBackend(Backend):
    differentiable = compiles = True
    # Forms that XLA fuses, and compiles quickly.
    kernels: ClassVar = {
        "guess_mean": _guess_mean,
        "finite_moments": _finite_moments,
        "mapped_rows": _mapped_rows,
    }

    def __init__(self) -> None:
        # No device: constants follow the data, whose "device" may be a sharding.
        super().__init__(jnp)

    @contextmanager
    def context(self) -> Iterator[None]:
        # A caller's strict settings are for the caller's code: the core broadcasts, mixes integers
        # with floats, and meets NaN on purpose.
        with (
            jax.default_matmul_precision("highest"),  # not TF32, the default on NVIDIA cards
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            yield

    def call(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        with self.context():
            function = partial(failures.with_nan_gradients, function)
            return meshes.with_automatic_sharding(function, arguments, options)

    def on_device_of(self, like: Array, array: Array) -> Array:
        # An array that is committed to no device follows the data, sharded or not.
        if self.is_traced(like) or not like.committed or len(like.devices()) > 1:
            return array
        return jax.device_put(array, like.device)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def float_type(self, bits: int | None = None) -> DType:
        return jax.dtypes.canonicalize_dtype(super().float_type(bits or 64))

    def arange(self, stop: int) -> Array:
        # XLA would lift an iota out of each loop, into a kernel of its own.
        return jnp.asarray(np.arange(stop)) if _at_most(stop, 2**10) else jnp.arange(stop)

    def eye(self, size: int, dtype: DType) -> Array:
        # A constant needs no kernel.
        return (
            jnp.asarray(np.eye(size, dtype=dtype))
            if _at_most(size, 128)
            else jnp.eye(size, dtype=dtype)
        )

    def on_host(self, array: Array) -> bool:
        return not self.is_traced(array) and all(at.platform == "cpu" for at in array.devices())

    def is_traced(self, *arrays: Tree) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))

    def is_sharded(self, *arrays: Tree) -> bool:
        return batches.is_sharded(arrays)

    def any(self, flags: Array) -> bool | None:
        # On the host, so that the answer is a value even while something else is being traced.
        return None if self.is_traced(flags) else bool(np.asarray(flags).any())

    def note_failure(self, flags: Array) -> None:
        if self.is_traced(flags):
            failures.note(flags)

    def all_in_each(self, flags: Array) -> Array:
        if _at_most(flags.shape[-2] * flags.shape[-1], 2**10):
            return super().all_in_each(flags)
        # XLA unrolls a long reduction of booleans into thousands of instructions.
        return jnp.min(flags.astype(jnp.int8), axis=(-2, -1)) > 0

    def optimization_barrier(self, tree: Tree) -> Tree:
        # JAX 0.11 cannot transpose one barrier around several arrays.
        return jax.tree.map(lax.optimization_barrier, tree)

    def jit(self, function: Callable[..., Tree], *arrays: Tree, **options: Any) -> Tree:
        return _compiled(self, function, **options)(*arrays)

    def custom_jvp(
        self,
        function: Callable[..., Tree],
        rule: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        return _with_rule(self, function, rule, **options)(*meshes.varying_alike(arrays))

    def with_derivative_of(
        self,
        function: Callable[..., Tree],
        twin: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        return self.custom_jvp(function, _jvp_of(twin), *arrays, **options)

    def shortcut(
        self, function: Callable[..., Tree], formula: Callable[..., Tree], *arrays: Tree
    ) -> Tree:
        return _with_formula(self, function, formula)(*meshes.varying_alike(arrays))

    def stop_gradient(self, tree: Tree) -> Tree:
        return lax.stop_gradient(tree)

    def if_any(
        self,
        flags: Array,
        otherwise: Tree,
        function: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        if not self.is_traced(flags):
            return self.jit(function, *arrays, **options) if self.any(flags) else otherwise
        # Without the checkpoint, a gradient would fill the branch's intermediates with zeros.
        branch = jax.checkpoint(_compiled(self, function, **options))
        alike = partial(meshes.varying_alike, others=(flags, otherwise, arrays))
        return lax.cond(
            _any_of_all_calls(flags), lambda: alike(branch(*arrays)), lambda: alike(otherwise)
        )

    def without_derivative(self, result: Tree, sources: Tree, what: str) -> Tree:
        return derivatives.without_derivative(result, sources, what)

    def elementwise(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return derivatives.elementwise(_compiled(self, function))(*meshes.varying_alike(arrays))

    def loop(self, count: int, step: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
        if not count:
            return state
        state = meshes.with_one_type(partial(step, np.int32(0)), state)
        return lax.fori_loop(
            0, count, lambda at, own: meshes.varying_alike(step(at, own), own), state
        )

    def scan(self, step: Callable[[Tree, Tree], Tree], state: Tree, arrays: Tree) -> Array:
        return lax.scan(step, *meshes.varying_alike((state, arrays)))[1]

    def loop_while(
        self, unfinished: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree
    ) -> Tree:
        return lax.while_loop(
            lambda own: jnp.any(unfinished(own)),
            lambda own: meshes.varying_alike(step(own), own),
            meshes.with_one_type(step, state),
        )

    def map_range(
        self, function: Callable[[Any], Tree], count: int, *, has_rules: bool = False
    ) -> Tree:
        if has_rules:
            function = derivatives.keeping_rules(function)
        # The checkpoint keeps a gradient from storing every step's intermediates.
        stacked = lax.map(jax.checkpoint(function), jnp.arange(count))
        return jax.tree.map(lambda array: jnp.moveaxis(array, 0, -1), stacked)

    def map_blocks(
        self,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        *,
        axis: int = 0,
        cost: int,
        at_least: int = 1,
    ) -> Tree:
        if not self.is_traced(arrays):
            return function(*arrays)
        return meshes.on_own_rows(function, arrays, axis, at_least)

    def map_entries(
        self,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        shared: tuple[Tree, ...] = (),
        **options: Any,
    ) -> Tree:
        # Step by step, an eager call compiles the fallback only if its data need it.
        if not self.is_traced(arrays) and not batches.is_sharded(arrays):
            return function(self, *arrays, *shared, **options)
        compiled = _compiled(self, function, **options)
        return self.jit(_map_entries, arrays, shared, compiled=compiled)

    def recompute_where(
        self,
        flags: Array,
        results: Tree,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        shared: tuple[Tree, ...] = (),
        **options: Any,
    ) -> Tree:
        if flags.size == 0 or self.any(flags) is False:
            return results
        compiled = _compiled(self, function, **options)
        return self.jit(_recompute_where, flags, results, arrays, shared, compiled=compiled)

    def column_sums(self, rows: Array) -> Array:
        return jnp.sum(rows, axis=-2, keepdims=True)

    def product(self, left: Array, right: Array) -> Array:
        return product(left, right)

    def diagonal(self, matrix: Array) -> Array:
        # JAX's own is a gather and two transposes, where this fuses with its neighbours.
        flat = lax.collapse(matrix, matrix.ndim - 2)
        return lax.slice_in_dim(flat, 0, None, matrix.shape[-1] + 1, axis=-1)

    def take_rows(self, rows: Array, indices: Array) -> Array:
        if len(rows) != len(indices):
            return super().take_rows(rows, indices)
        return jax.vmap(batches.take)(rows, indices)

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        if gram.shape[-1] <= _SMALL:
            return super().cholesky(gram)
        return linalg.each_matrix(partial(linalg.cholesky, self), gram)

    def invert_upper(self, upper: Array) -> Array:
        if upper.shape[-1] <= _SMALL:
            return super().invert_upper(upper)
        return linalg.each_matrix(partial(linalg.invert_upper, self), upper)

    def qr_r(self, matrix: Array) -> Array:
        return elimination.qr_r(self, matrix) if matrix.shape[-2] <= _SMALL else linalg.qr_r(matrix)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        return self.jit(linalg.svd, matrix)

    def singular_values(self, matrix: Array) -> Array:
        return self.with_derivative_of(linalg.singular_values, smooth_singular_values, matrix)

    def eigh(self, symmetric: Array) -> tuple[Array, Array]:
        return linalg.each_matrix(super().eigh, symmetric)

    def call_on_host(self, function: Callable[..., Array], *arrays: Array) -> Array:
        if not self.is_traced(arrays):
            return super().call_on_host(function, *arrays)
        sources, arrays = arrays, tuple(jnp.broadcast_arrays(*lax.stop_gradient(arrays)))
        dtype = arrays[0].dtype
        # Values cross as 32-bit words: the callback's thread knows nothing of a caller's
        # `jax.enable_x64`, and would narrow float64 in both directions.
        words = [lax.bitcast_convert_type(array.astype(dtype), jnp.uint32) for array in arrays]

        def in_double(*words: Array) -> Array:
            own = words[0].shape[:-1] if dtype.itemsize == 8 else words[0].shape
            values = (np.ravel(np.asarray(word)).view(dtype).reshape(own) for word in words)
            with np.errstate(all="ignore"):
                result = function(*(value.astype(np.float64) for value in values))
                return np.ravel(np.asarray(result, dtype)).view(np.uint32).reshape(words[0].shape)

        like = jax.ShapeDtypeStruct(words[0].shape, jnp.uint32)
        result = jax.pure_callback(in_double, like, *words, vmap_method="broadcast_all")
        result = meshes.varying_alike(result, words)
        return self.without_derivative(lax.bitcast_convert_type(result, dtype), sources, ON_HOST)

    def draws(self, rng: Any) -> Draws:
        return KeyDraws(self, rng) if isinstance(rng, jax.Array) else super().draws(rng)


class KeyDraws(Draws):
    """Draws from a JAX key, which may be traced."""

    def _key(self) -> Array:
        self.source, key = jax.random.split(self.source)
        return key

    def normal(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return jax.random.normal(self._key(), shape, dtype)

    def permutations(self, count: int, n: int) -> Array:
        rows = jnp.broadcast_to(jnp.arange(n), (count, n))
        return jax.random.permutation(self._key(), rows, axis=1, independent=True)


@cache
def _compiled(be: Backend, function: Callable[..., Tree], /, **options: Any) -> Any:
    # JAX may trace this again for vmap after the call has returned, so it enters the context.
    def jit(*arrays: Tree) -> Tree:
        with be.context():
            return function(be, *arrays, **options)

    jit.__name__ = getattr(function, "__name__", "jit")
    return jax.jit(jit)


@cache
def _with_rule(
    be: Backend, function: Callable[..., Tree], rule: Callable[..., Tree], /, **options: Any
) -> Any:
    # A rule may be traced long after the call has returned, so both parts enter the context.
    @jax.custom_jvp
    def with_rule(*arrays: Tree) -> Tree:
        with be.context():
            return meshes.varying_alike(function(be, *arrays, **options), arrays)

    @with_rule.defjvp
    def jvp(arrays: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        result = with_rule(*arrays)  # calling the with_rule function gives every higher order too
        with be.context():
            change = meshes.varying_alike(rule(be, arrays, tangents, result, **options), arrays)
        return result, jax.tree.map(_or_zero, change, result, is_leaf=lambda node: node is None)

    return with_rule


@cache
def _with_formula(be: Backend, function: Callable[..., Tree], formula: Callable[..., Tree]) -> Any:
    @jax.custom_jvp
    def with_formula(*arrays: Tree) -> Tree:
        with be.context():
            return meshes.varying_alike(function(be, *arrays), arrays)

    # This leaves no rule behind, for a scan to drop from the next derivative.
    @with_formula.defjvp
    def jvp(arrays: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        with be.context():
            return meshes.varying_alike(jax.jvp(_compiled(be, formula), arrays, tangents), arrays)

    return with_formula


def _or_zero(tangent: Array | None, value: Tree) -> Tree:
    """The tangent that a rule gave for `value`, where None stands for 0."""
    if tangent is None:
        return jax.tree.map(jax.custom_derivatives.zero_from_primal, value)
    return tangent


@cache
def _jvp_of(twin: Callable[..., Tree]) -> Callable[..., Tree]:
    def rule(be: Backend, arrays: Tree, tangents: Tree, result: Tree, **options: Any) -> Tree:
        return jax.jvp(_compiled(be, twin, **options), arrays, tangents)[1]

    return rule


def _map_entries(be: Backend, arrays: Tree, shared: Tree, *, compiled: Any) -> Tree:
    return batches.in_cache(compiled, arrays, shared)


def _recompute_where(be: Backend, *arguments: Tree, compiled: Any) -> Tree:
    return batches.recompute_where(compiled, *arguments)


@jax.custom_batching.custom_vmap
def _any_of_all_calls(flags: Array) -> Array:
    """One answer for a whole vmap. With one for each call, a conditional runs both branches."""
    return jnp.any(flags)


_any_of_all_calls.def_vmap(lambda size, mapped, flags: (_any_of_all_calls(flags), False))


def _at_most(length: Any, limit: int) -> bool:
    """False too for a length that is symbolic, in a program that is being exported."""
    return not jax.export.is_symbolic_dim(length) and length <= limit


def _column_sums(x: Array) -> Array:
    return product(jnp.ones((1, x.shape[1]), x.dtype), x)
