"""Device memory: poisoned whenever CuPy's pool hands it out, measured, and seen from NumPy."""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace

import cupy
import numpy as np

from .guards import allocations

POISON = 0xFF  # NaN as a float, -1 as an integer


@dataclass
class Usage:
    """Bytes that the pool has lent, now and at most since `reset_peak`."""

    now: int = 0
    peak: int = 0

    def reset_peak(self):
        self.peak = self.now


usage = Usage()


class _Loan:
    """A block of the pool, for as long as an array refers to it."""

    # Arrays outlive this module's names when Python shuts down.
    _usage, _allocations = usage, allocations

    def __init__(self, block, size):
        self.address, self.held, self.block = block.ptr, block.mem.size, block
        ctypes.memset(self.address, POISON, self.held)
        allocations[self.address] = size
        usage.now += self.held
        usage.peak = max(usage.peak, usage.now)

    def __del__(self):
        del self._allocations[self.address]
        self._usage.now -= self.held


def _allocate(size):
    block = cupy.get_default_memory_pool().malloc(size)
    if not size:
        return block
    memory = cupy.cuda.UnownedMemory(block.ptr, size, _Loan(block, size), block.device_id)
    return cupy.cuda.MemoryPointer(memory, 0)


def install():
    cupy.cuda.set_allocator(_allocate)


def view(address, shape, dtype, steps=None):
    """Memory as a NumPy array. `steps` are its strides, in elements."""
    dtype = np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "data": (address, False),
        "shape": tuple(shape),
        "typestr": dtype.str,
        "strides": tuple(step * dtype.itemsize for step in steps) if steps else None,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def as_numpy(array):
    """A view of a CuPy array, which no count sees."""
    steps = [stride // array.itemsize for stride in array.strides]
    return view(array.data.ptr, array.shape, array.dtype, steps)


def as_cupy(value):
    """A copy of a NumPy array, which no count sees."""
    array = cupy.empty(value.shape, value.dtype)
    as_numpy(array)[...] = value
    return array
