"""Work space for the kernels, and each thread's share of the work."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ...trees import Array, DType
from ..threads import run_tasks
from .lanes import LINE

TASK = 2**19
"""Numbers in one thread's task: a few huge pages, so that two threads seldom wait for one."""


def vectors(rows: int, columns: int, dtype: DType) -> Array:
    """A matrix of zero vectors, each on a cache line of its own."""
    raw = np.zeros((rows * columns + 1) * LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start - LINE].view(dtype).reshape(rows, columns, -1)


def padded_size(size: int, dtype: DType) -> int:
    """`size`, rounded up to whole vectors."""
    lanes = LINE // np.dtype(dtype).itemsize
    return lanes * math.ceil(size / lanes)


def padded(rows: int, columns: int, dtype: DType, spare: int = 0) -> Array:
    """Zeros, with `spare` more vectors in a row. An odd number spreads the rows over the cache."""
    count = math.ceil(columns * np.dtype(dtype).itemsize / LINE) + spare
    return vectors(rows, count | 1, dtype).reshape(rows, -1)


def spans(length: int, cost: int, at_least: int = 1) -> list[slice]:
    """Equal shares of an axis, none shorter than `at_least` unless the axis is."""
    work = length * cost
    count = max(1, min(max(1 + (4 * work > TASK), work // TASK), length // at_least))
    if count < 16:  # few shares come out even among threads only as a power of 2
        count = 2 ** (count.bit_length() - 1)
    return [slice(*ends) for ends in pairwise(length * at // count for at in range(count + 1))]


def in_threads(task: Callable[[slice], None], length: int, cost: int, at_least: int = 1) -> None:
    """Call `task` on the `spans` of an axis, on several threads."""
    shares = spans(length, cost, at_least)
    run_tasks(lambda index: task(shares[index]), len(shares))


def as_input(
    array: Array | None, shape: tuple[int, ...], dtype: DType, neutral: float = 0
) -> Array:
    """A view of the array in this shape and dtype. None stands for the `neutral` value."""
    array = np.asarray(neutral if array is None else array, dtype)
    return array if array.shape == shape else np.broadcast_to(array, shape)


def read_only(array: Array) -> Array:
    """One layout for every input, so that a kernel is compiled once."""
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view
