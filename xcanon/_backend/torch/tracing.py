"""PyTorch: calls that score rows under `torch.func`, `torch.export` or `torch.compile`.

Such a call has no values to look at, and behaves as under a JAX trace. Its model is a constant and
its steps are plain operations, which the transformation follows and differentiates by itself.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import reduce
from typing import Any

import torch
from torch.autograd import forward_ad

from ..trees import Array

_failures: ContextVar[list[Array] | None] = ContextVar("failures", default=None)
"""The flags of the checks that the present call could not raise; None outside a trace."""


def is_active() -> bool:
    return _failures.get() is not None


def note(flags: Array) -> None:
    """See `Backend.note_failure`."""
    if (failures := _failures.get()) is not None:
        failures.append(flags)


def is_transformed(tensor: Array) -> bool:
    """Whether it belongs to a transformation of `torch.func`, or has a tangent."""
    wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return wrapped or forward_ad.unpack_dual(tensor).tangent is not None


def detached(leaf: Any) -> Any:
    """A traced tensor does not say whether it has a derivative, so all are detached.

    The model's own are left alone: `torch.export` fails on some constants that were detached.
    """
    if not isinstance(leaf, torch.Tensor):
        return leaf
    constant = type(leaf) is torch.Tensor and not (leaf.requires_grad or is_transformed(leaf))
    return leaf if constant else leaf.detach()


def is_needed(*arguments: Any) -> bool:
    """Whether a call on these arguments must be traced."""
    tensors = _tensors(arguments)
    if not tensors:
        return False
    # Under `torch.func.grad` even a new tensor is transformed.
    return torch.compiler.is_compiling() or any(map(is_transformed, (*tensors, torch.empty(0))))


def traced(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """``function(*arguments, **options)`` as a trace, with a gradient of NaN where it fails."""
    failures: list[Array] = []
    token = _failures.set(failures)
    try:
        result = function(*arguments, **options)
    finally:
        _failures.reset(token)
    sources = [
        each for each in _tensors((*arguments, *options.values())) if each.is_floating_point()
    ]
    if not (
        failures and sources and isinstance(result, torch.Tensor) and result.is_floating_point()
    ):
        return result
    # A result that was blanked by `where` would have a gradient of 0, and hide the failure.
    failed = (torch.where(_lined_up(failures, each), each, 0.0) for each in sources)
    nan = sum((each * torch.nan).sum().to(result.dtype) for each in failed) * torch.nan
    return torch.where(result.isnan(), nan, result)


def _tensors(arguments: Any) -> list[Array]:
    return [argument for argument in arguments if isinstance(argument, torch.Tensor)]


def _lined_up(failures: list[Array], source: Array) -> Array:
    """Flags that broadcast to `source`: for its own rows if they have one each, or else for all."""

    def lined_up(flags: Array) -> Array:
        # To compare a symbolic length with a number would fix it at that number.
        same = flags.ndim == source.ndim - 1 and all(
            type(own) is type(other) and own == other
            for own, other in zip(flags.shape, source.shape, strict=False)
        )
        return flags[..., None] if same else flags.any()

    return reduce(torch.logical_or, map(lined_up, failures))
