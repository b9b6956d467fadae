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


class _Allocator:
    """Holds all that `free` needs, since arrays outlive this module when Python shuts down."""

    def __init__(self):
        self.pool = cupy.get_default_memory_pool()
        self.lent, self.sizes, self.usage = {}, allocations, usage

    def malloc(self, size, _device):
        block = self.pool.malloc(size)
        ctypes.memset(block.ptr, POISON, block.mem.size)
        self.lent[block.ptr], self.sizes[block.ptr] = block, size
        usage.now += block.mem.size
        usage.peak = max(usage.peak, usage.now)
        return block.ptr

    def free(self, address, _device):
        del self.sizes[address]
        self.usage.now -= self.lent.pop(address).mem.size


def install():
    allocator = _Allocator()
    # The garbage collector must not take the allocator apart before the last array is freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    hook = cupy.cuda.PythonFunctionAllocator(allocator.malloc, allocator.free)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(hook))
    cupy.cuda.set_allocator(hook.malloc)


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
