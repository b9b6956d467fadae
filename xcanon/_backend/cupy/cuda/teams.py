"""The host's side of teams.cuh: kernels in which a team of threads serves each small matrix."""

import math
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ...trees import Array
from .runtime import Kernels, Program, blocks_for

LARGEST = 64
"""The most columns that a team can hold."""

_THREADS = 64
_STACK = np.dtype([("fields", np.int64, 6)])


@dataclass(frozen=True)
class TeamProgram(Program):
    """A file that is compiled for teams of several widths."""

    widths: tuple[int, ...] = (4, 8, 16, 32, LARGEST)
    headers: tuple[str, ...] = ("common.cuh", "teams.cuh")

    def load_for(self, array: Array, columns: int) -> Kernels | None:
        """The narrowest kernels that hold `columns`, or None if none can serve this array."""
        if not array.size or columns > self.widths[-1]:
            return None
        return self.load(array.dtype, next(width for width in self.widths if width >= columns))


class Stack:
    """Matrices as a kernel's `Stack` takes them: in place, whatever their strides.

    `batch` is a shape to broadcast them to. More than two batch axes may cost a copy.
    """

    def __init__(self, array: Array | None, batch: tuple[int, ...] | None = None) -> None:
        self.fields = np.array([((0, 1, 0, 0, 0, 0),)], _STACK)
        if array is None:
            return
        array = cupy.asarray(array)  # on the current device
        if batch is not None and array.shape[:-2] != batch:
            array = cupy.broadcast_to(array, (*batch, *array.shape[-2:]))
        self.count = math.prod(array.shape[:-2])
        if array.ndim > 4:
            array = array.reshape(math.prod(array.shape[:-3]), *array.shape[-3:])
        self.array = array  # which must outlive the launch
        pairs = zip(array.strides, array.shape, strict=True)
        *outer, rows, columns = (step // array.itemsize if size > 1 else 0 for step, size in pairs)
        inner = array.shape[1] if array.ndim == 4 else 1
        self.fields[0] = ((array.data.ptr, inner, *[*outer, 0, 0][:2], rows, columns),)


def launch(kernels: Kernels, name: str, teams: int, *arguments: Any) -> None:
    """`Kernels.launch` for this many teams. CuPy passes a host array of one element by value."""
    fields = (value.fields if isinstance(value, Stack) else value for value in arguments)
    kernels.launch(name, blocks_for(teams * kernels.width, _THREADS), _THREADS, *fields)
