"""PyTorch: an elementwise function as one operator of a trace, which cannot follow its loops."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ..base import Backend
from ..trees import Array, Tree
from .derivatives import partial_derivative


def elementwise(function: Callable[..., Array], *arrays: Array) -> Array:
    """See `Backend.elementwise`. The arrays have one shape, and the first is floating."""
    return _Elementwise.apply(f"{function.__module__}:{function.__name__}", "", *arrays)


def evaluate(be: Backend, name: str, along: str, arrays: list[Array]) -> Array:
    """The function of this name, differentiated in the arguments whose places are `along`."""
    module, _, attribute = name.partition(":")
    function = getattr(sys.modules[module], attribute)
    if not (module.startswith("xcanon.") and function.__module__ == module):
        raise ValueError(f"The program calls {name}, which is not a function of xcanon.")
    function = partial(function, be)
    for at in along:
        function = partial(partial_derivative, function, int(at))
    stream = (
        nullcontext() if arrays[0].is_cpu else torch.accelerator.current_stream(arrays[0].device)
    )

    def run() -> Array:
        with stream, torch.no_grad():
            return function(*arrays).contiguous().clone()

    # The operator's own thread has forward mode shut off, and may be inside a trace.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(name: str, along: str, *arrays: Array) -> Array:
        return torch.ops.xcanon.elementwise(name, along, list(arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Tree, output: Array) -> None:
        ctx.name, ctx.along, *arrays = inputs
        ctx.save_for_backward(*arrays)
        ctx.save_for_forward(*arrays)
        ctx.set_materialize_grads(False)

    @staticmethod
    def slope(ctx: Any, at: int) -> Array:
        return _Elementwise.apply(ctx.name, f"{ctx.along}{at}", *ctx.saved_tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Array | None) -> Tree:
        slope = partial(_Elementwise.slope, ctx)
        return tuple(
            cotangent * slope(at) if needed and cotangent is not None else None
            for at, needed in enumerate(ctx.needs_input_grad, -2)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Array | None) -> Array:
        moving = ((at, each) for at, each in enumerate(tangents, -2) if each is not None)
        return sum(tangent * _Elementwise.slope(ctx, at) for at, tangent in moving)

    @staticmethod
    def vmap(info: Any, axes: Tree, name: str, along: str, *arrays: Array) -> Tree:
        mapped = (
            array.expand(info.batch_size, *array.shape) if axis is None else array.movedim(axis, 0)
            for array, axis in zip(arrays, axes[2:], strict=True)
        )
        return _Elementwise.apply(name, along, *mapped), 0
