"""PyTorch: keeps `torch.compile` from reading the core. Imported only once the compiler is loaded.

A call runs between the compiler's graphs or, if it scores rows, is one node of a graph. The next
stage of the compiler runs that node on tensors with no values, and records its operations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import tracing

_REASON = (
    "Only xcanon's methods that score rows against a fitted model can be part of a compiled graph, "
    "and the model must not require a gradient. A fit looks at values to decide ranks: compile "
    "without `fullgraph=True`, and it runs between the graphs. To make fewer calls, pass leading "
    "batch axes: every function takes data of shape (..., n, p)."
)

_outlines: dict[str, Any] = {}
"""The calls that have been compiled, without their tensors. A graph can hold only the key."""

_results: dict[str, Any] = {}
"""The same for their results."""


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


between_graphs = torch.compiler.disable(_call, reason=_REASON)


def as_one_node(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """``function(*arguments, **options)`` for the compiler, which reads this code."""
    tensors: list[Any] = []
    model = _outline(arguments[0], tensors)
    learns = not isinstance(arguments[0], torch.Tensor) and any(t.requires_grad for t in tensors)
    if learns or not tracing.is_needed(*arguments, *options.values()):
        return between_graphs(lambda: function(*arguments, **options))
    key = _key(function, model, _outline((arguments[1:], options), tensors))
    results = _node(key, *tensors)
    return _filled(_result_of(key), results)


def _outline(value: Any, tensors: list[Any]) -> tuple[Any, Any]:
    """A kind and its contents, in constants alone. The arrays are moved to `tensors`."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        tensors.append(value if isinstance(value, torch.Tensor) else torch.as_tensor(value))
        return "tensor", len(tensors) - 1
    if isinstance(value, tuple | list):
        return type(value), tuple([_outline(item, tensors) for item in value])
    if isinstance(value, dict) or hasattr(type(value), "__dataclass_fields__"):
        items = (value if isinstance(value, dict) else value.__dict__).items()
        return type(value), tuple([(name, _outline(item, tensors)) for name, item in items])
    return "constant", value


def _filled(outline: tuple[Any, Any], tensors: Any) -> Any:
    kind, contents = outline
    if isinstance(kind, str):
        return tensors[contents] if kind == "tensor" else contents
    if issubclass(kind, tuple | list):
        items = [_filled(item, tensors) for item in contents]
        return items if kind is list else tuple.__new__(kind, items)
    fields = {name: _filled(item, tensors) for name, item in contents}
    if kind is dict:
        return fields
    record: Any = object.__new__(kind)
    for name, field in fields.items():
        object.__setattr__(record, name, field)
    return record


@torch.compiler.assume_constant_result
def _key(function: Callable[..., Any], *outlines: Any) -> str:
    key = repr((function.__module__, function.__qualname__, outlines))
    _outlines[key] = function, *outlines
    return key


@torch.compiler.allow_in_graph
def _node(key: str, *tensors: Any) -> Any:
    function, first, others = _outlines[key]
    arguments, options = _filled(others, tensors)
    result = tracing.traced(function, (_filled(first, tensors), *arguments), options)
    results: list[Any] = []
    _results[key] = _outline(result, results)
    return tuple(results)


@torch.compiler.assume_constant_result
def _result_of(key: str) -> Any:
    return _results[key]
