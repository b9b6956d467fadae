"""Run the tests and the benchmarks on a GPU, and write a small report. Installs nothing.

The environment needs xcanon's dependencies, pytest, and CuPy, JAX or PyTorch for CUDA. Other
packages are used if they are there: pytest-xdist, and those that some tests need.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NEEDS = {"cupy": "CuPy", "jax": "JAX", "torch": "PyTorch", "bench": "CuPy"}
TESTED = {"cupy": "cupy", "jax": "jax,jit", "torch": "torch"}

# Several processes and three libraries share the card, so JAX must not reserve it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
sys.path.insert(0, str(ROOT))


def cupy_device():
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    cuda = cupy.cuda.runtime.runtimeGetVersion()
    return f"CuPy {cupy.__version__} on {card}, CUDA {cuda // 1000}.{cuda % 1000 // 10}"


def jax_device():
    import jax

    return f"JAX {jax.__version__} on {jax.devices('gpu')[0].device_kind}"


def torch_device():
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("it finds no GPU")
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def find_devices():
    """What each library runs on, and for each that has no GPU, the reason."""
    found, lacking = {}, {}
    for library, describe in {
        "CuPy": cupy_device,
        "JAX": jax_device,
        "PyTorch": torch_device,
    }.items():
        try:
            found[library] = describe()
        except (ImportError, RuntimeError) as error:
            lacking[library] = f"{library}: {error}"
    return found, lacking


def run_tests(part, options):
    """Whether the suite passed on this part's libraries, and its closing line."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", options.only]
    if options.emulator:
        command += ["-p", "cupy_on_cpu"]
    if options.workers > 1 and importlib.util.find_spec("xdist"):
        command += ["-n", str(options.workers), "--dist", "worksteal"]
    path = os.pathsep.join(filter(None, [str(ROOT), str(HERE), os.environ.get("PYTHONPATH")]))
    settings = {"XCANON_TEST_LIBRARIES": TESTED[part], "OPENBLAS_NUM_THREADS": "1"}
    environment = os.environ | settings | {"PYTHONPATH": path}
    last = "no output"
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as tests:
        for line in tests.stdout:
            print(line, end="", flush=True)
            last = line.strip() or last
    return tests.returncode == 0, last.rpartition(" in ")[0] or last


def run_benchmarks(options, record):
    """Whether every workload ran and agreed with its peers. One that fails stops no other."""
    from benchmarks import gpu
    from benchmarks.harness import table_row

    headings, measure = gpu.COUNTED if options.emulator else gpu.TIMED
    scale = options.scale or (gpu.TOY_SCALE if options.emulator else 1)
    record(table_row("Workload", *headings))
    record(table_row(*["---"] * (1 + len(headings))))
    passed = True
    for workload in gpu.workloads(scale):
        if options.only in workload.name:
            try:
                cells = measure(workload)
            except Exception as error:
                traceback.print_exc()
                passed, cells = False, [f"failed with {type(error).__name__}"]
            record(table_row(workload.name, *cells))
    return passed


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(NEEDS)}; by default all that can run")
    add("--emulator", action="store_true", help="run CuPy's parts on a CPU, and count the work")
    add("--only", default="", help="run the tests and workloads with this in their name")
    add("--scale", type=float, help="shrink the workloads by this factor, for a small card")
    add("--workers", type=int, default=min(12, os.cpu_count()), help="if xdist is installed")
    add("--report", type=Path, help="by default build/gpu-report.md or build/emulator-report.md")
    add("--commit", help="for a copy of the tree that git does not know")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(NEEDS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse_options()
    if options.emulator:
        importlib.import_module("cupy_on_cpu")
    found, lacking = find_devices()
    parts = options.parts or [part for part, library in NEEDS.items() if library in found]
    if not parts or any(NEEDS[part] in lacking for part in parts):
        sys.exit(
            "\n".join(
                ["This check needs a GPU, and CuPy, JAX or PyTorch to use it.", *lacking.values()]
            )
        )

    commit = options.commit or subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty")
    versions = f"Python {platform.python_version()}, NumPy {importlib.metadata.version('numpy')}"
    path = options.report or ROOT / f"build/{'emulator' if options.emulator else 'gpu'}-report.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    passed = True
    with path.open("w", encoding="utf-8") as report:

        def record(line):
            print(line, flush=True)
            print(line, file=report, flush=True)

        record(f"{'; '.join(found.values())}; {versions}; commit {commit}\n")
        for part, library in NEEDS.items():
            if part not in parts:
                record(f"Part {part} was not run ({lacking.get(library, 'not asked for')})\n")
            elif part == "bench":
                passed &= run_benchmarks(options, record)
            else:
                ok, counts = run_tests(part, options)
                passed &= ok
                record(f"Tests on {part}: {counts}\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
