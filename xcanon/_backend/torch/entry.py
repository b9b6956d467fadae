"""The ways into the core for PyTorch's compiler and traces. Importing this loads no PyTorch."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, as it is written, even inside `torch.compile`."""
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    from .compiling import between_graphs

    return between_graphs(function, *arguments)


def in_any_trace(function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    """``function(*arguments, **options)``, inside whatever PyTorch is tracing, if anything."""
    if "torch" not in sys.modules:
        return function(*arguments, **options)
    import torch

    from . import tracing

    if torch.compiler.is_dynamo_compiling():
        from .compiling import as_one_node

        return as_one_node(function, arguments, options)
    if not tracing.is_active() and tracing.is_needed(*arguments, *options.values()):
        return tracing.traced(function, arguments, options)
    return function(*arguments, **options)


def is_internal(frame: FrameType) -> bool:
    """Whether a frame is this package's, or the one that `uncompiled` puts between two of those."""
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] == "xcanon" or module == "torch._dynamo.eval_frame"
