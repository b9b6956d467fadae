"""PyTorch: matrix products in full precision, on the way forward and on the way back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from ..settings import SharedSetting
from ..trees import Array, Tree
from .products import product

_PRODUCTS: list[Any] = [
    library.matmul
    for library in (torch.backends.cuda, torch.backends.mkldnn)
    if hasattr(torch.backends, "fp32_precision")  # newer versions have a setting for each
]

Precisions: TypeAlias = tuple[str | None, list[str]]
"""How many bits float32 products keep: the overall setting, and that of each of `_PRODUCTS`."""


def _read_precisions() -> Precisions:
    overall = None
    with suppress(RuntimeError):  # PyTorch refuses to give it once the others contradict it
        overall = torch.get_float32_matmul_precision()
    return overall, [products.fp32_precision for products in _PRODUCTS]


def _write_precisions(precisions: Precisions) -> None:
    overall, each = precisions
    if overall is not None and overall != _read_precisions()[0]:
        torch.set_float32_matmul_precision(overall)
    for products, precision in zip(_PRODUCTS, each, strict=True):
        for choice in ("none", precision):  # "none" lets an inherited setting stay inherited
            if products.fp32_precision != precision:
                products.fp32_precision = choice


def _highest(precisions: Precisions) -> Precisions:
    overall, each = precisions
    return overall and "highest", [own if own == "none" else "ieee" for own in each]


_setting = SharedSetting(_read_precisions, _write_precisions, _highest)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and the settings that let float32 products drop to TF32 or bfloat16."""
    mixed = torch.is_autocast_enabled(device.type)
    with (
        torch.autocast(device.type, enabled=False) if mixed else nullcontext(),
        _setting.overridden(),
    ):
        yield


class _Product(torch.autograd.Function):
    """``left @ right`` for stacks of matrices."""

    @staticmethod
    def keep(ctx: Any, left: Array, right: Array) -> None:
        for_left, for_right = ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        ctx.set_materialize_grads(False)

    @staticmethod
    def forward(ctx: Any, left: Array, right: Array) -> Array:
        _Product.keep(ctx, left, right)
        return product(left, right)

    @staticmethod
    def backward(ctx: Any, cotangent: Array | None) -> Tree:
        if cotangent is None:
            return None, None
        left, right = ctx.saved_tensors
        with full_precision(cotangent.device):  # autograd sums over the axes that were broadcast
            return (
                None if right is None else _product(cotangent, right.mT),
                None if left is None else _product(left.mT, cotangent),
            )


def _product(left: Array, right: Array, node: type[_Product] = _Product) -> Array:
    if not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)):
        return product(left, right)
    if left.ndim == 1:
        return _product(left[None, :], right).squeeze(-min(right.ndim, 2))
    if right.ndim == 1:
        return _product(left, right[:, None]).squeeze(-1)
    return node.apply(left, right)


class _ZeroProduct(_Product):
    """The same where one side is known to be 0, which takes no arithmetic on the way forward."""

    @staticmethod
    def forward(ctx: Any, left: Array, right: Array) -> Array:
        _Product.keep(ctx, left, right)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return left.new_zeros((*batch, left.shape[-2], right.shape[-1]))


_ANY_TENSOR = torch.empty(0, device="cpu")
_MATMUL = {torch.matmul, torch.linalg.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__}


class PreciseProducts(TorchFunctionMode):
    """Records each product so that its gradient is taken in full precision too.

    `backward` runs after the call has returned, when the user's settings are in force again.
    With `of_zeros`, every tensor that requires a gradient holds only zeros.
    """

    def __init__(self, *, of_zeros: bool = False) -> None:
        super().__init__()
        self._node = _ZeroProduct if of_zeros else _Product

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function in _MATMUL and not options:
            left, right = arguments
            return _product(left, right, self._node)
        return function(*arguments, **options or {})


def unwatched(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """Call what records no product, and spare each step the cost of `PreciseProducts`."""
    if not has_torch_function((_ANY_TENSOR,)):  # no mode is on
        return function(*arguments)
    return handle_torch_function(function, (), *arguments)  # a mode is off in its own handler


_thread = threading.local()


@contextmanager
def precise_gradients() -> Iterator[None]:
    """`PreciseProducts`, entered once however deeply calls are nested."""
    if getattr(_thread, "entered", False):
        yield
        return
    try:
        _thread.entered = True
        with PreciseProducts():
            yield
    finally:
        _thread.entered = False
