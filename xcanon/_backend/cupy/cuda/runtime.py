"""Compiles a file of CUDA kernels, and checks it against NumPy before its first use on a device."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from typing import Any, ClassVar

import cupy
import numpy as np

from ...trees import Array, DType

OPTIONS = ("--std=c++17",)


@dataclass(frozen=True)
class Kernels:
    """The compiled kernels of one file."""

    module: Any
    width: int = 0

    def launch(self, name: str, blocks: int, threads: int, *arguments: Any) -> None:
        """Arrays must be contiguous. An int arrives as ``long long``, and None as ``nullptr``."""
        if blocks:
            self.module.get_function(name)((blocks,), (threads,), tuple(map(_argument, arguments)))


def _argument(value: Any) -> Any:
    # Some versions of CuPy turn None into a pointer that is not null.
    return np.int64(value or 0) if value is None or isinstance(value, int) else value


@dataclass(frozen=True)
class Program:
    """A file in this folder. It is compiled after its headers, for one dtype and one `WIDTH`."""

    file: str
    probe: Callable[[Kernels, DType, int], Iterable[tuple[Array, Array]]]
    """Given the kernels, dtype and width, yields results of a small job, each with NumPy's."""
    widths: tuple[int, ...] = (0,)
    """The values of the constant `WIDTH` that the file is written for."""
    uses: tuple[str, ...] = ()
    """The headers that it needs, beyond those of every program of its class."""
    headers: ClassVar[tuple[str, ...]] = ("common.cuh",)

    def source(self, dtype: DType, width: int = 0) -> str:
        real = {"f": "float", "d": "double", "l": "long long", "?": "bool"}[np.dtype(dtype).char]
        texts = [
            files(__package__).joinpath(name).read_text(encoding="utf-8")
            for name in (*self.headers, *self.uses, self.file)
        ]
        return "\n".join([f"typedef {real} real;", f"constexpr int WIDTH = {width};", *texts])

    def load(self, dtype: DType, width: int = 0) -> Kernels | None:
        """The kernels for the current device, or None if they do not work there."""
        return _load(self, np.dtype(dtype), width, cupy.cuda.Device().id)


@cache
def _load(program: Program, dtype: DType, width: int, device: int) -> Kernels | None:
    kernels = Kernels(cupy.RawModule(code=program.source(dtype, width), options=OPTIONS), width)
    probe = partial(program.probe, kernels, dtype, width)
    return kernels if passes_probe(f"CUDA kernels in {program.file}", probe, dtype) else None


def passes_probe(
    what: str, probe: Callable[[], Iterable[tuple[Array, Array]]], dtype: DType
) -> bool:
    """Whether each result of `probe` matches the NumPy array beside it. If not, it warns."""
    tolerance = float(np.finfo(np.result_type(dtype, np.float32)).eps) ** 0.5
    try:
        pairs = [(found.get(), right) for found, right in probe()]
    except MemoryError:  # no fault of the kernels, so the next call tries again
        raise
    except Exception as error:  # NVRTC, the driver and CuPy's loader share no narrower class
        problem = f"could not be compiled or launched ({error})"
    else:
        if all(np.allclose(found, right, tolerance, tolerance) for found, right in pairs):
            return True
        problem = "disagree with NumPy on a small probe"
    warnings.warn(
        f"xcanon's {dtype} {what} {problem} on device {cupy.cuda.Device().id}. "
        "It uses the portable route instead, which gives the same results more slowly.",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def blocks_for(total: int, per_block: int) -> int:
    """The number of blocks that hold `total` items."""
    return -(-total // per_block)


def contiguous(*arrays: Array | None) -> list[Array | None]:
    """The arrays in C order. Only those in another order are copied."""
    return [None if array is None else cupy.ascontiguousarray(array) for array in arrays]
