"""The back end for tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..base import Backend
from ..spectrum import smooth_singular_values
from ..trees import Array, DType, Tree
from . import derivatives
from .precision import full_precision, precise_gradients


class TorchBackend(Backend):
    differentiable = True

    @contextmanager
    def context(self) -> Iterator[None]:
        with super().context(), full_precision(self.device):
            yield

    def call(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        recorded = torch.is_grad_enabled() and _holds_gradient((arguments, options))
        with precise_gradients() if recorded else nullcontext():
            return super().call(function, arguments, options)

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

    def is_differentiated(self, *arrays: Tree) -> bool:
        return derivatives.is_recorded(arrays)

    def custom_jvp(
        self,
        function: Callable[..., Tree],
        rule: Callable[..., Tree],
        *arrays: Tree,
        **options: Any,
    ) -> Tree:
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

    def stop_gradient(self, tree: Tree) -> Tree:
        return derivatives.detached(tree)

    def without_derivative(self, result: Tree, sources: Tree, what: str) -> Tree:
        return derivatives.without_derivative(result, sources, what)

    def elementwise(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return derivatives.elementwise(partial(function, self), *arrays)

    def singular_values(self, matrix: Array) -> Array:
        return self.with_derivative_of(Backend.singular_values, smooth_singular_values, matrix)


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
    if torch.func.debug_unwrap(tensor) is not tensor:
        raise TypeError(
            "xcanon cannot run under `torch.vmap` or the other transformations of `torch.func`, "
            "since it looks at values to decide ranks. In place of `vmap`, pass leading batch "
            "axes: every function takes data of shape (..., n, p). For derivatives, use "
            "`backward`, `torch.autograd.grad` or `torch.autograd.functional`."
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(
            "xcanon has no forward-mode derivatives in PyTorch. Use `backward`, or "
            "`torch.autograd.functional.jvp`."
        )
    return tensor
