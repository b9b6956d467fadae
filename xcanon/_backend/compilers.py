"""Keeps a compiler that reads Python code, which is PyTorch's, from rewriting the core."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, as it is written, even inside `torch.compile`."""
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    from .torch.compiling import between_graphs

    return between_graphs(function, *arguments)


def is_internal(frame: FrameType) -> bool:
    """Whether a frame is this package's, or the one that `uncompiled` puts between two of those."""
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] == "xcanon" or module == "torch._dynamo.eval_frame"
