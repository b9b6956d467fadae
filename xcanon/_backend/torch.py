"""PyTorch: the portable code, for values only."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np
import torch

from .base import Backend
from .settings import SharedSetting
from .trees import Array, DType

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


_full_precision = SharedSetting(_read_precisions, _write_precisions, _highest)


class TorchBackend(Backend):
    @contextmanager
    def context(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, enabled=False)
        with super().context(), autocast, _full_precision.overridden():
            yield

    def float_type(self, bits: int | None = None) -> DType:
        # The default dtype may be a half precision.
        return super().float_type(bits or torch.finfo(torch.get_default_dtype()).bits)

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        if isinstance(value, torch.Tensor):
            value = value.detach()
        elif isinstance(value, np.ndarray):
            value = value.copy()  # PyTorch takes neither negative strides nor read-only memory
        return super().asarray(value, dtype)

    def to_numpy(self, array: Array) -> Array:
        return array.cpu().numpy()
