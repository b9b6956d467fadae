"""What a call asks of a GPU, counted on the emulator in backends/cupy."""

import gc
import sys
from typing import NamedTuple

import pytest


class Cost(NamedTuple):
    launches: int  # kernels, memsets, copies on the device, sorts and library calls
    syncs: int  # times that the host waits for the device
    bytes_to_host: int
    loops: list  # (routine, *shape) of each call that takes several matrices one at a time
    peak: int  # bytes on the device beyond those held before the call, the result included
    kernels: dict  # launches by the kernel's name


def emulator():
    """The module `cupy_on_cpu`. Skips the test unless CuPy runs on it."""
    if "cupy_on_cpu" not in sys.modules:
        pytest.skip("needs the emulator: make cupy-on-cpu")
    return sys.modules["cupy_on_cpu"]


def counted(function, *, first=False):
    """The cost of `function()`, after two calls that record it and compile its kernels.

    With `first`, what those taught is forgotten, so that it costs what a first call does.
    """
    count, usage = emulator().count, emulator().usage
    function()
    function()
    if first:
        from xcanon._backend import speculation
        from xcanon._backend.cupy import recording

        recording._memory.cache_clear()
        speculation._found_none.clear()
    gc.collect(1)
    count.clear()
    usage.reset_peak()
    before = usage.now
    function()
    calls = [key for key in count if isinstance(key, tuple)]
    return Cost(
        launches=count["launch"],
        syncs=count["sync"],
        bytes_to_host=count["d2h bytes"],
        loops=[key for key in calls if key[0].endswith("LOOP") and key[1] > 1],
        peak=usage.peak - before,
        kernels={key[1]: count[key] for key in calls if key[0] == "kernel"},
    )
