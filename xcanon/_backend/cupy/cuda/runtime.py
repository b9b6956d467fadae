"""Compiles a file of CUDA kernels, and checks it against NumPy before its first use on a device."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from typing import Any, ClassVar, NamedTuple

import cupy
import numpy as np

from ...trees import Array, DType

OPTIONS = ("--std=c++17",)


_tape: ContextVar[list[Any] | None] = ContextVar("tape", default=None)


@contextmanager
def taping() -> Iterator[list[Any]]:
    """A list that collects each array from `empty` and each `Launch`, in order.

    A replay repeats these in place of a launcher that made no other array. So a launcher may
    write to its arguments, and to an array from `empty`, only by `Kernels.launch`.
    """
    tape: list[Any] = []
    token = _tape.set(tape)
    try:
        yield tape
    finally:
        _tape.reset(token)


def empty(shape: int | tuple[int, ...], dtype: DType) -> Array:
    """An array for a kernel to fill."""
    array = cupy.empty(shape, dtype)
    if (tape := _tape.get()) is not None:
        tape.append(array)
    return array


def by_value(fields: Sequence[float], dtype: DType) -> Array:
    """A struct of numbers of one type. CuPy passes a host array of one element by value."""
    array = np.array(fields, dtype)
    return array.view(f"V{array.nbytes}")


class Struct(tuple[Any, ...]):
    """A kernel's argument that is made of 64-bit words. An array stands for its address."""

    def packed(self) -> Array:
        words = [
            word.data.ptr if type(word) is not int and isinstance(word, cupy.ndarray) else word
            for word in self
        ]
        return by_value(words, np.int64)


class Launch(NamedTuple):
    kernel: Any
    blocks: int
    threads: int
    arguments: list[Any]


class Kernels:
    """The compiled kernels of one file."""

    def __init__(self, module: Any, width: int = 0) -> None:
        self.width, self._function = width, cache(module.get_function)

    def launch(self, name: str, blocks: int, threads: int, *arguments: Any) -> None:
        """An array arrives as its address, an int as ``long long``, and None as ``nullptr``.

        Never pass an address as an int, which a replay would take for a constant.
        """
        if not blocks:
            return
        # Some versions of CuPy turn None into a pointer that is not null.
        given = [np.int64(v or 0) if v is None or isinstance(v, int) else v for v in arguments]
        kernel = self._function(name)
        kernel(
            (blocks,), (threads,), tuple([v.packed() if type(v) is Struct else v for v in given])
        )
        if (tape := _tape.get()) is not None:
            tape.append(Launch(kernel, blocks, threads, given))


@dataclass(frozen=True, eq=False)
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
