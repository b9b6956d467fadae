"""PyTorch: the portable code, for values only."""

from typing import Any

import numpy as np
import torch

from .portable import Backend
from .trees import Array, DType


class TorchBackend(Backend):
    def asarray(self, value: Any, dtype: DType = None) -> Array:
        if isinstance(value, torch.Tensor):
            value = value.detach()
        elif isinstance(value, np.ndarray):
            value = value.copy()  # PyTorch takes neither negative strides nor read-only memory
        return super().asarray(value, dtype)

    def to_numpy(self, array: Array) -> Array:
        return array.cpu().numpy()
