"""Launches tails.cu."""

import math
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for, empty

LAWS = ("beta", "f", "chi2", "chi2_below", "normal")
_THREADS = 128


def log_tail(law: str, x: Array, *others: Array | float) -> Array | None:
    """The twin of the tail of this `law`, in one launch."""
    kernels = PROGRAM.load(x.dtype)
    return kernels and _run(kernels, law, x, *others)


def _run(kernels: Kernels, law: str, x: Array, *others: Array | float) -> Array:
    out = empty(np.broadcast_shapes(x.shape, *map(np.shape, others)), x.dtype)
    values = [x, *others, 0.0, 0.0, 0.0][:4]
    arguments = [part for value in values for part in _argument(value, out)]
    blocks = blocks_for(out.size, _THREADS)
    kernels.launch("log_tails", blocks, _THREADS, LAWS.index(law), out.size, *arguments, out)
    return out


def _argument(value: Array | float, out: Array) -> tuple[Any, ...]:
    """The kernel's description of a value that broadcasts to `out`."""
    if isinstance(value, np.ndarray) and value.size == 1:  # a copy would make the host wait
        value = out.dtype.type(value.item())
    if np.isscalar(value):
        return None, np.float64(value), 1, 1  # type: ignore[arg-type]
    array = cupy.asarray(value)
    shape = (1,) * (out.ndim - array.ndim) + array.shape
    axes = [axis for axis, length in enumerate(shape) if length != 1] or [0]
    first, stop = axes[0], axes[-1] + 1
    if array.size > 1 and shape[first:stop] != out.shape[first:stop]:
        array, stop = cupy.broadcast_to(array, out.shape), out.ndim
    array = cupy.ascontiguousarray(array, out.dtype)
    return array, np.float64(0), math.prod(out.shape[stop:]), array.size


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """Tails that have closed forms."""
    x = np.arange(1, 16, dtype=dtype) / 16
    small, rest, large = cupy.asarray(x), cupy.asarray(1 - x), cupy.asarray(32 * x)
    arcsine = 2 / np.pi * np.arccos(np.sqrt(x))
    yield _run(kernels, "beta", small, 0.5, 0.5, rest), np.log(arcsine)
    yield _run(kernels, "f", large, 2.0, 64.0), -32 * np.log1p(x)
    yield _run(kernels, "chi2", large, 4.0), np.log1p(16 * x) - 16 * x
    yield _run(kernels, "chi2_below", small, 2.0), np.log(-np.expm1(-x / 2))
    yield _run(kernels, "normal", small), np.log([math.erfc(z / 2**0.5) / 2 for z in x])


PROGRAM = Program("tails.cu", _probe)
