"""Run the tests and the benchmarks on a GPU, and write a small report. Installs nothing.

The environment needs xcanon's dependencies, pytest, and CuPy, JAX or PyTorch for CUDA. A test that
needs another package is skipped without it.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NO_TESTS = 5  # pytest's exit status where `--only` leaves a share empty
KERNEL_TESTS = sorted(map(str, ROOT.glob("tests/backend/test_cuda_*.py")))


class Part(NamedTuple):
    library: str
    tested: str = ""  # as XCANON_TEST_LIBRARIES; none for the benchmarks
    arguments: tuple = ()  # of pytest
    word: str = "test"  # in the name of each of its tests


# In the order in which to spend time on a card. JAX compiles for each test, so it is split most.
PARTS = {
    "kernels": Part("CuPy", "cupy", tuple(KERNEL_TESTS)),
    "bench": Part("CuPy"),
    "cupy": Part("CuPy", "cupy", tuple(f"--ignore={path}" for path in KERNEL_TESTS)),
    "torch": Part("PyTorch", "torch"),
    **{
        f"{mode}{bits}": Part("JAX", mode, word=f"{mode}-float{bits}")
        for mode in ("jit", "jax")
        for bits in (32, 64)
    },
}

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
    """Whether this part's tests passed, and their counts. Each worker takes a share of them."""
    words = f"{part.word} and ({options.only})" if options.only else part.word
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", words, *part.arguments]
    if options.emulator:
        command += ["-p", "cupy_on_cpu"]
    path = os.pathsep.join(filter(None, [str(ROOT), str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "PYTHONPATH": path,
        "XCANON_TEST_LIBRARIES": part.tested,
        "OPENBLAS_NUM_THREADS": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
    }

    def run(share):
        settings = environment | {"XCANON_TEST_SHARE": f"{share}/{options.workers}"}
        done = subprocess.run(command, cwd=ROOT, env=settings, stdout=subprocess.PIPE, text=True)
        print(done.stdout, end="", flush=True)
        return done

    with ThreadPoolExecutor(options.workers) as workers:
        shares = list(workers.map(run, range(options.workers)))
    counts = Counter()
    for done in shares:
        closing = done.stdout.strip().rpartition("\n")[2]
        for number, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", closing):
            counts[outcome] += int(number)
    passed = all(done.returncode in (0, NO_TESTS) for done in shares)
    return passed, counts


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
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all that can run")
    add("--emulator", action="store_true", help="run CuPy's parts on a CPU, and count the work")
    add("--only", default="", help="run the tests and workloads with this in their name")
    add("--scale", type=float, help="shrink the workloads by this factor, for a small card")
    add("--workers", type=int, default=min(12, os.cpu_count()), help="processes for the tests")
    add("--report", type=Path, help="by default build/gpu-report.md or build/emulator-report.md")
    add("--commit", help="for a copy of the tree that git does not know")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse_options()
    if options.emulator:
        importlib.import_module("cupy_on_cpu")
    found, lacking = find_devices()
    parts = options.parts or [name for name, part in PARTS.items() if part.library in found]
    if not parts or any(PARTS[name].library in lacking for name in parts):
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
        for name, part in PARTS.items():
            if name not in parts:
                record(f"Part {name} was not run ({lacking.get(part.library, 'not asked for')})\n")
            elif name == "bench":
                passed &= run_benchmarks(options, record)
            else:
                ok, counts = run_tests(part, options)
                passed &= ok and (counts.total() > 0 or bool(options.only))
                outcomes = ", ".join(f"{number} {outcome}" for outcome, number in counts.items())
                record(f"Part {name}: {outcomes or 'no test ran'}\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
