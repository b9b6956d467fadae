"""Launches the CUDA kernels in this folder. CuPy compiles each once, and caches it on disk."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from ..portable import Limits
from ..trees import Array, DType

MOST_VARIABLES = 32
"""A warp has a lane for each."""

_THREADS = 128
_RUN = 512
"""The most rows that are summed in the data's own precision: 64 tiles."""
_TEAMS = 8192
"""Enough teams to fill a card."""


@cache
def _module(name: str, dtype: DType, **constants: int) -> Any:
    lines = [f"typedef {'double' if dtype == np.float64 else 'float'} real;"]
    lines += [f"#define {key} {int(value)}" for key, value in constants.items()]
    source = "\n".join([*lines, files(__name__).joinpath(name).read_text(encoding="utf-8")])
    return cupy.RawModule(code=source, options=("--std=c++17",))


def _ceil(total: int, size: int) -> int:
    return -(-total // size)


def _blocks(p: int, itemsize: int) -> int:
    """Blocks to fit on a multiprocessor, which caps the registers that the compiler may take."""
    return max(2, 512 // (64 + 13 * p * itemsize // 16))


def basis(x: Array, limits: Limits, *, orient: bool, gain: float) -> tuple[Array, Array]:
    """`Backend.fused_basis`, in a fixed number of launches and with no synchronisation."""
    x = cupy.ascontiguousarray(x)
    sets, n, p = x.shape
    lanes = max(4, 1 << (p - 1).bit_length())
    module = _module("basis.cu", x.dtype, P=p, SPLIT=n > _RUN, BLOCKS=_blocks(p, x.itemsize))
    # CuPy passes a host array of one element by value, here as the kernel's `Limits`.
    rules = np.array([(*limits, gain)], [(name, x.dtype) for name in (*limits._fields, "gain")])
    out, doubtful, oriented = cupy.empty_like(x), cupy.empty(sets, bool), np.int32(orient)

    def launch(name: str, slots: int, *arguments: Any) -> None:
        grid = (_ceil(sets * slots * lanes, _THREADS),)
        module.get_function(name)(grid, (_THREADS,), (x, np.int64(sets), np.int64(n), *arguments))

    if n <= _RUN:
        launch("whole", 1, rules, oriented, out, doubtful)
        return out, doubtful

    teams = _ceil(_TEAMS * 32 // lanes, sets)
    slots = min(teams, _ceil(n, _RUN // 2))
    rounds = _ceil(n, slots * _RUN)
    share = (np.int32(slots), np.int32(rounds), np.int32(_ceil(n, slots * rounds)))
    sums = cupy.empty((sets, slots, p + 2, lanes), np.float64)
    frames = cupy.empty((sets, lanes, p + 6), x.dtype)
    launch("first_sums", slots, *share, sums)
    launch("first_factor", 1, rules, sums.sum(axis=1), frames)
    launch("second_sums", slots, *share, frames, sums)
    launch("second_factor", 1, rules, oriented, sums.sum(axis=1), frames, doubtful)
    slots = _ceil(n, _RUN // 2)
    launch("apply", slots, np.int32(slots), np.int32(_ceil(n, slots)), frames, out)
    return out, doubtful


def distances(a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool) -> Array:
    """`Backend.fused_distances`, in one launch."""
    (sets, n, k), m = a.shape, b.shape[1]
    out = cupy.empty((sets, n, m), a.dtype)
    if min(n, m) < 32 or n * m < 2048:
        name, blocks = "entries", _ceil(out.size, 256)
    else:
        name, blocks = "tiles", sets * _ceil(n, 64) * _ceil(m, 128)
    arrays = [cupy.ascontiguousarray(array) for array in (a, b, slack_a, slack_b)]
    sizes = (np.int64(sets), np.int64(n), np.int64(m), np.int32(k), np.int32(root))
    if blocks:
        kernel = _module("distances.cu", a.dtype).get_function(name)
        kernel((blocks,), (256,), (*arrays, *sizes, out))
    return out
