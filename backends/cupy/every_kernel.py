"""Run each CUDA kernel on a small job, in every width and precision, for compute-sanitizer."""

import importlib
from importlib.resources import files

import cupy

# A pool hands out pieces of larger allocations, in which an overrun would go unseen.
cupy.cuda.set_allocator(None)

for path in sorted((files("xcanon._backend") / "cupy" / "cuda").glob("*.cu")):
    program = importlib.import_module(f"xcanon._backend.cupy.cuda.{path.stem}").PROGRAM
    for dtype in ("float32", "float64"):
        for width in program.widths:  # loading runs the job, and compares it with NumPy
            assert program.load(dtype, width), f"{path.name} failed in {dtype} at width {width}"
    print(f"{path.name} agrees with NumPy")
