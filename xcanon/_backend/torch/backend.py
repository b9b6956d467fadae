"""The back end for tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from array_api_compat import array_namespace
from torch.utils.checkpoint import checkpoint

from .. import cusolver, elimination
from ..base import Backend, RowMap
from ..spectrum import smooth_singular_values
from ..trees import Array, DType, Tree, tree_map
from . import derivatives, operators, tracing
from .precision import full_precision, precise_gradients
from .products import LARGE, product

_BATCHED_QR, _BATCHED_SVD = 256, 32
"""On CUDA, PyTorch takes a stack at once only up to these many rows, and rows or columns."""

_NEEDS_VALUES = (
    "Under `torch.export`, `torch.vmap`, the rest of `torch.func` and forward-mode derivatives, "
    "xcanon can only score rows against a model that was fitted outside, since a fit looks at "
    "values to decide ranks. In place of `vmap`, pass leading batch axes: every function takes "
    "data of shape (..., n, p). For derivatives, use `backward` or `torch.autograd`."
)


def _finite_moments(
    be: Backend, x: Array, weights: Array | None, row_map: RowMap, only: str | None = None
) -> Tree:
    """By one symmetric product, where that pays and the rows are too few to be summed in runs."""
    n, p = x.shape[1:]
    if weights is not None or only == "sums" or p < LARGE or n > 8 * p:
        return None
    y = be.mapped(x, row_map)
    return None if only == "gram" else be.column_sums(y), be.product(y.mT, y)


class TorchBackend(Backend):
    differentiable = True
    kernels: ClassVar = {"finite_moments": _finite_moments}

    @contextmanager
    def context(self) -> Iterator[None]:
        with super().context(), full_precision(self.device):
            yield

    def call(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        recorded = torch.is_grad_enabled() and _holds_gradient((arguments, options))
        with precise_gradients() if recorded and not tracing.is_active() else nullcontext():
            return super().call(function, arguments, options)

    def without_intermediates(self, function: Callable[[], Any]) -> Any:
        if tracing.is_active() or not torch.is_grad_enabled():
            return function()
        return checkpoint(function, use_reentrant=False, preserve_rng_state=False)

    def float_type(self, bits: int | None = None) -> DType:
        # The default dtype may be a half precision.
        return super().float_type(bits or torch.finfo(torch.get_default_dtype()).bits)

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        if isinstance(value, torch.Tensor):
            return _untransformed(value).to(self.device, dtype)
        if isinstance(value, np.ndarray):
            value = value.copy()  # PyTorch takes neither negative strides nor read-only memory
        return super().asarray(value, dtype)

    def to_numpy(self, array: Array) -> Array:
        return _untransformed(array).numpy(force=True)

    def is_traced(self, *arrays: Tree) -> bool:
        return tracing.is_active()

    def any(self, flags: Array) -> bool | None:
        if tracing.is_active():
            return None
        if torch.compiler.is_exporting():
            raise TypeError(_NEEDS_VALUES)
        return bool(flags.any())

    def note_failure(self, flags: Array) -> None:
        tracing.note(flags)

    def if_any(
        self,
        flags: Array,
        otherwise: Tree,
        function: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        return otherwise if self.any(flags) is False else function(self, *arrays, **options)

    def _blocks(self, arrays: Tree, axis: int, cost: int, at_least: int) -> list[Tree]:
        return [arrays] if tracing.is_active() else super()._blocks(arrays, axis, cost, at_least)

    def recompute_where(
        self,
        flags: Array,
        results: Tree,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        shared: tuple[Tree, ...] = (),
        **options: Any,
    ) -> Tree:
        if not tracing.is_active():
            return super().recompute_where(flags, results, function, arrays, shared, **options)

        def chosen(old: Array, new: Array) -> Array:
            return torch.where(flags[(..., *[None] * (old.ndim - 1))], new, old)

        return tree_map(chosen, results, function(self, *arrays, *shared, **options))

    def is_differentiated(self, *arrays: Tree) -> bool:
        return derivatives.is_recorded(arrays)

    def custom_jvp(
        self,
        function: Callable[..., Tree],
        rule: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        if tracing.is_active():
            return function(self, *arrays, **options)
        function, rule = (partial(each, self, **options) for each in (function, rule))
        return derivatives.custom_jvp(function, rule, arrays)

    def with_derivative_of(
        self,
        function: Callable[..., Tree],
        twin: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
        function, twin = (partial(each, self, **options) for each in (function, twin))
        return derivatives.with_derivative_of(function, twin, arrays)

    def shortcut(
        self, function: Callable[..., Tree], formula: Callable[..., Tree], *arrays: Tree
    ) -> Tree:
        if tracing.is_active():  # the formula is the fallback too, and a trace cannot skip that
            return formula(self, *arrays)
        return super().shortcut(function, formula, *arrays)

    def stop_gradient(self, tree: Tree) -> Tree:
        return (
            tree_map(tracing.detached, tree) if tracing.is_active() else derivatives.detached(tree)
        )

    def without_derivative(self, result: Tree, sources: Tree, what: str) -> Tree:
        return derivatives.without_derivative(result, sources, what)

    def elementwise(self, function: Callable[..., Array], *arrays: Array) -> Array:
        if tracing.is_active():
            return operators.elementwise(function, *arrays)
        return derivatives.elementwise(partial(function, self), *arrays)

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def product(self, left: Array, right: Array) -> Array:
        followed = tracing.is_active() or self.is_differentiated(left, right)
        return left @ right if followed else product(left, right)

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        if gram.is_cpu and gram.shape[-1] < LARGE:  # only then is this order of storage quicker
            upper, failed = torch.linalg.cholesky_ex(gram, upper=True)
            upper = upper.contiguous()
        else:
            lower, failed = torch.linalg.cholesky_ex(gram.mT)
            upper = lower.mT
        if not upper.is_cpu or self.any(failed) is not False:  # on a device, a look costs more
            upper = torch.where(failed[..., None, None] != 0, torch.nan, upper)
        return upper, self.invert_upper(upper)

    def invert_upper(self, upper: Array) -> Array:
        if upper.is_cpu and upper.shape[-1] >= LARGE:
            return elimination.invert_by_halves(self, upper)
        identity = self.eye(upper.shape[-1], upper.dtype)
        # From the right it takes half the time. An exported program saves only contiguous tensors.
        return torch.linalg.solve_triangular(upper, identity, upper=True, left=False).contiguous()

    def qr_r(self, matrix: Array) -> Array:
        if self.is_differentiated(matrix):  # the derivative needs Q
            return super().qr_r(matrix)
        *batch, n, p = matrix.shape
        if self.on_cuda and n > _BATCHED_QR >= 2 * p > 0:  # in panels, and then their triangles
            panels = -(-n // _BATCHED_QR)
            padded = torch.nn.functional.pad(matrix, (0, 0, 0, panels * _BATCHED_QR - n))
            triangles = self.qr_r(padded.reshape(*batch, panels, _BATCHED_QR, p))
            return self.qr_r(triangles.reshape(*batch, panels * p, p))
        return torch.linalg.qr(matrix, mode="r").R  # on CUDA, Q is formed one matrix at a time

    def _is_too_long_for_svd(self, matrix: Array) -> bool:
        return self.on_cuda and 0 < min(matrix.shape[-2:]) <= _BATCHED_SVD < max(matrix.shape[-2:])

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        if self._is_too_long_for_svd(matrix):
            return cusolver.svd_of_small_square(self, matrix, super().svd)
        return super().svd(matrix)

    def singular_values(self, matrix: Array) -> Array:
        return self.with_derivative_of(TorchBackend._svdvals, smooth_singular_values, matrix)

    def _svdvals(self, matrix: Array) -> Array:
        too_long = self._is_too_long_for_svd(matrix)
        return super().singular_values(cusolver.small_square(self, matrix) if too_long else matrix)

    def eigh(self, symmetric: Array) -> tuple[Array, Array]:
        return cusolver.eigh_in_parts(self, symmetric) if self.on_cuda else super().eigh(symmetric)


def _holds_gradient(value: Any) -> bool:
    """Whether an argument, as the user passed it, holds a tensor that requires a gradient."""
    if isinstance(value, torch.Tensor):
        return value.requires_grad
    if is_dataclass(value):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(_holds_gradient, value))


def _untransformed(tensor: Array) -> Array:
    """The tensor itself, unless it belongs to a transformation that the core cannot follow."""
    if not tracing.is_active() and tracing.is_transformed(tensor):
        raise TypeError(_NEEDS_VALUES)
    return tensor


@torch.library.custom_op("xcanon::elementwise", mutates_args=())
def _elementwise(name: str, along: str, arrays: list[torch.Tensor]) -> torch.Tensor:
    """What a traced program calls for `operators.elementwise`."""
    be = TorchBackend(array_namespace(arrays[0]), arrays[0].device)
    return operators.evaluate(be, name, along, arrays)


@_elementwise.register_fake
def _(name: str, along: str, arrays: list[Array]) -> Array:
    return arrays[0].new_empty(arrays[0].shape)
