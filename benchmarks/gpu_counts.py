"""What each call asks of a GPU, counted on the emulator, and NVRTC's time to compile each kernel.

Run it with the Python of `make cupy-on-cpu`, and with backends/cupy on PYTHONPATH.
"""

import importlib
import time
from functools import partial
from importlib.resources import files

import cupy_on_cpu  # noqa: F401 (it must come before CuPy)

# isort: split
import cupy
import numpy as np

import xcanon as xc
from tests.support.budget import counted
from tests.support.gpu_budgets import JOBS, SHAPES, arguments
from tests.support.nvrtc import compile_kernels

from .harness import table_row


def normal(*shape):
    return cupy.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def calls():
    """Names; and for each shape, a call and the bytes against which its memory is measured."""
    batches = [arguments(cupy.asarray, *shape) for shape in SHAPES]
    for name, (_, call, tables) in JOBS.items():
        yield name, [(partial(call, given), tables * given.x.nbytes) for given in batches]
    yield "D² of 1,000 x 16", [(partial(xc.squared_distances, normal(1000, 16)), 4 * 1000**2)]
    rows = normal(2000, 64)
    model = xc.ManifoldClassifier(normal(32, 64, 4), covariance=cupy.eye(64, dtype="f"))
    yield "predict, 2,000 x 64, 32 manifolds", [(partial(model.predict, rows), rows.nbytes)]


def worst(cases, **options):
    """The greatest counts among the cases."""
    costs = [(counted(call, **options), size) for call, size in cases]
    most = np.max([(cost.launches, cost.syncs, cost.peak / size) for cost, size in costs], axis=0)
    return f"{most[0]:.0f}", f"{most[1]:.0f}", f"{most[2]:.2f}"


def main():
    print(table_row("Call", "Launches", "Synchronisations", "Peak memory", "First call"))
    print(table_row(*["---"] * 5))
    for name, cases in calls():
        print(table_row(name, *worst(cases), "; ".join(worst(cases, first=True))), flush=True)
    print()
    for path in sorted((files("xcanon._backend") / "cupy" / "cuda").glob("*.cu")):
        program = importlib.import_module(f"xcanon._backend.cupy.cuda.{path.stem}").PROGRAM
        seconds = []
        for architecture in ("sm_75", "sm_90"):
            for dtype in (np.float32, np.float64):
                for width in program.widths:
                    start = time.process_time()
                    compile_kernels(program, np.dtype(dtype), width, architecture)
                    seconds.append(time.process_time() - start)
        print(f"NVRTC compiles {path.name} in at most {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
