"""The host's side of teams.cuh: kernels in which a team of threads serves each small matrix."""

import math
from dataclasses import dataclass
from typing import Any

import cupy

from ...trees import Array
from .runtime import Kernels, Program, Struct, blocks_for
from .runtime import by_value as by_value

LARGEST = 64
"""The most columns that a team can hold."""

_THREADS = 64


@dataclass(frozen=True, eq=False)
class TeamProgram(Program):
    """A file that is compiled for teams of several widths."""

    widths: tuple[int, ...] = (4, 8, 16, 32, LARGEST)
    headers = ("common.cuh", "teams.cuh")

    def load_for(self, array: Array, columns: int) -> Kernels | None:
        """The narrowest kernels that hold `columns`, or None if none can serve this array."""
        if not array.size or array.dtype.char not in "fd" or columns > self.widths[-1]:
            return None
        return self.load(array.dtype, next(width for width in self.widths if width >= columns))


def struct(*fields: Struct | int) -> Struct:
    """A struct with these fields, in order."""
    words: list[Any] = []
    for field in fields:
        words += field if isinstance(field, Struct) else (field,)
    return Struct(words)


def stack(array: Array | None, batch: tuple[int, ...] | None = None) -> Struct:
    """Matrices as a kernel's `Stack` takes them: in place, whatever their strides.

    Axes of length 1 broadcast. With two batch axes or more, `batch` gives their full lengths, and
    with more than two there may be a copy.
    """
    if array is None:
        return Struct((0, 1, 0, 0, 0, 0))
    array = cupy.asarray(array)  # on the current device
    if batch is not None and len(batch) > 1 and array.ndim > 2 and array.shape[:-2] != batch:
        array = cupy.broadcast_to(array, (*batch, *array.shape[-2:]))
    if array.ndim > 4:
        array = array.reshape(math.prod(array.shape[:-3]), *array.shape[-3:])
    pairs = zip(array.strides, array.shape, strict=True)
    steps = [step // array.itemsize if size > 1 else 0 for step, size in pairs]
    if array.ndim == 4:
        return Struct((array, array.shape[1], *steps))
    *_, outer, rows, columns = 0, 0, 0, *steps
    return Struct((array, 1, outer, 0, rows, columns))


def launch(kernels: Kernels, name: str, teams: int, *arguments: Any) -> None:
    """`Kernels.launch` for this many teams."""
    kernels.launch(name, blocks_for(teams * kernels.width, _THREADS), _THREADS, *arguments)
