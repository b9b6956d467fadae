"""The host's side of teams.cuh: kernels in which a team of threads serves each small matrix."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for

LARGEST = 64
"""The most columns that a team can hold."""

_THREADS = 64


@dataclass(frozen=True)
class TeamProgram(Program):
    """A file that is compiled for teams of several widths."""

    widths: tuple[int, ...] = (4, 8, 16, 32, LARGEST)
    headers = ("common.cuh", "teams.cuh")

    def load_for(self, array: Array, columns: int) -> Kernels | None:
        """The narrowest kernels that hold `columns`, or None if none can serve this array."""
        if not array.size or array.dtype.char not in "fd" or columns > self.widths[-1]:
            return None
        return self.load(array.dtype, next(width for width in self.widths if width >= columns))


class Struct(NamedTuple):
    """A kernel's argument that is made of 64-bit words."""

    words: tuple[int, ...]
    arrays: tuple[Array, ...] = ()
    """Those that it points to, which must outlive the launch."""


def struct(*fields: Struct | int) -> Struct:
    """A struct with these fields, in order."""
    parts = [field if isinstance(field, Struct) else Struct((field,)) for field in fields]
    return Struct(*(sum(each, ()) for each in zip(*parts, strict=True)))


def stack(array: Array | None, batch: tuple[int, ...] | None = None) -> Struct:
    """Matrices as a kernel's `Stack` takes them: in place, whatever their strides.

    Axes of length 1 broadcast. With two batch axes or more, `batch` gives their full lengths, and
    with more than two there may be a copy.
    """
    if array is None:
        return Struct((0, 1, 0, 0, 0, 0))
    array = cupy.asarray(array)  # on the current device
    if batch is not None and len(batch) > 1 and array.ndim > 2:
        array = cupy.broadcast_to(array, (*batch, *array.shape[-2:]))
    if array.ndim > 4:
        array = array.reshape(math.prod(array.shape[:-3]), *array.shape[-3:])
    pairs = zip(array.strides, array.shape, strict=True)
    steps = [step // array.itemsize if size > 1 else 0 for step, size in pairs]
    if array.ndim == 4:
        return Struct((array.data.ptr, array.shape[1], *steps), (array,))
    *_, outer, rows, columns = 0, 0, 0, *steps
    return Struct((array.data.ptr, 1, outer, 0, rows, columns), (array,))


def launch(kernels: Kernels, name: str, teams: int, *arguments: Any) -> None:
    """`Kernels.launch` for this many teams."""
    values = (
        by_value(value.words, np.int64) if isinstance(value, Struct) else value
        for value in arguments
    )
    kernels.launch(name, blocks_for(teams * kernels.width, _THREADS), _THREADS, *values)


def by_value(fields: tuple[float, ...], dtype: DType) -> Array:
    """A struct of numbers of one type. CuPy passes a host array of one element by value."""
    return np.array(fields, dtype).view(f"V{len(fields) * np.dtype(dtype).itemsize}")
