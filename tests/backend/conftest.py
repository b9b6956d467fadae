"""Fixtures for the tests of the CUDA kernels."""

import contextlib
import sys

import pytest

from xcanon._backend import Backend


@pytest.fixture(params=["forward", "reverse", "shuffled"])
def order(request, xp):
    """On the emulator, threads run in this order, and accesses out of bounds are caught."""
    emulator = sys.modules.get("cupy_on_cpu")
    if emulator is None and request.param != "forward":
        pytest.skip("a GPU chooses its own order")
    with contextlib.ExitStack() as stack:
        if emulator is not None:
            stack.enter_context(emulator.schedule(request.param))
            stack.enter_context(emulator.guarded())
        yield


@pytest.fixture
def portable(xp, monkeypatch):
    """Calls a function with the CUDA kernels turned off."""
    from xcanon._backend.cupy.cuda.runtime import Program

    def call(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Program, "load", lambda *_: None)
            patch.setattr("xcanon._backend.cupy.backend.CupyBackend.jit", Backend.jit)
            return xp(*arguments, **options)

    return call
