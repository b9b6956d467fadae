"""PyTorch: keeps `torch.compile` out of the core. Imported only once the compiler is loaded."""

from collections.abc import Callable
from typing import Any

import torch

_REASON = (
    "xcanon cannot be part of a compiled graph, since it looks at values to decide ranks. Compile "
    "without `fullgraph=True`, and its calls run between the graphs. To make fewer calls, pass "
    "leading batch axes: every function takes data of shape (..., n, p)."
)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


between_graphs = torch.compiler.disable(_call, reason=_REASON)
