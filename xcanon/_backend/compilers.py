"""Keeps a compiler that reads Python code, which is PyTorch's, from rewriting the core."""

import sys
from collections.abc import Callable
from typing import Any


def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, as it is written, even inside `torch.compile`."""
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    from .torch.compiling import between_graphs

    return between_graphs(function, *arguments)
