"""The real CuPy wheel on a CPU, for testing. Import this before `cupy`.

CuPy's arrays, dispatch, memory pool and device checks run unchanged, and so does the CUDA C++ that
CuPy generates or is given, compiled by g++. Host memory replaces the memory of two devices, and
NumPy replaces cuBLAS, cuSOLVER and Thrust. The emulator counts work and says nothing about speed.
../README.md lists its limits.

It is also a pytest plug-in (`-p cupy_on_cpu`) and a launcher (`python -m cupy_on_cpu script.py`).
"""

import sys

from .requirements import CUPY_VERSION, unmet

if "cupy" in sys.modules:
    raise ImportError("import cupy_on_cpu before cupy")
if reason := unmet():
    raise ImportError(f"cupy_on_cpu cannot run here: {reason}")

# The order matters: CuPy's modules bind the CUDA functions as they are imported.
from . import cuda_api

cuda_api.install()

from . import compiler, libraries, memory  # noqa: E402
from .counts import count  # noqa: E402
from .kernels import SCHEDULES, KernelError, OutOfBounds, guarded, schedule  # noqa: E402
from .memory import usage  # noqa: E402

compiler.install()
libraries.install()
memory.install()

__all__ = ["SCHEDULES", "KernelError", "OutOfBounds", "count", "guarded", "schedule", "usage"]


def pytest_report_header():
    return f"CuPy {CUPY_VERSION} runs on the CPU emulator, not on a GPU"
