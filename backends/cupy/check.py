"""Run the tests and the benchmarks on a GPU, and write a small report. Installs nothing.

    python backends/cupy/check.py [cupy] [jax] [bench] [--report FILE]

Each part takes under eight minutes. The environment needs xcanon's dependencies, CuPy, JAX for
CUDA, pytest with its timeout and xdist plug-ins, scikit-learn, pandas, polars, mpmath and, as a
peer in the benchmarks, PyTorch.
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("cupy", "jax", "bench")

# Several processes and three libraries share the card, so JAX must not reserve it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
sys.path.insert(0, str(ROOT))


def describe(commit):
    none = "This check needs a GPU that both CuPy and JAX can use"
    try:
        import cupy
        import jax
    except ImportError as error:
        sys.exit(f"{none}: {error}.")
    if not cupy.cuda.is_available() or jax.default_backend() != "gpu":
        sys.exit(f"{none}, and found none.")
    card = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    versions = [f"Python {platform.python_version()}", f"CuPy {cupy.__version__}"]
    versions += [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch", "numpy")]
    cuda = cupy.cuda.runtime.runtimeGetVersion()
    return (
        f"{card}, CUDA {cuda // 1000}.{cuda % 1000 // 10}, {', '.join(versions)}, commit {commit}"
    )


def run_tests(libraries, workers):
    """Whether the suite passed on these libraries, and its closing line."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(workers)],
        cwd=ROOT,
        env={**os.environ, "XCANON_TEST_LIBRARIES": libraries, "OPENBLAS_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(done.stdout, flush=True)
    return done.returncode == 0, done.stdout.strip().splitlines()[-1]


def run_benchmarks(pattern):
    from benchmarks import gpu
    from benchmarks.harness import ms, run, table_row

    yield table_row(
        "Workload", "ms", "Fastest peer", "ms", "Ratio", "Target", "Copies", "First call, ms"
    )
    yield table_row(*["---"] * 8)
    for workload in gpu.WORKLOADS:
        if pattern in workload.name:
            result = run(workload.build())
            print({name: ms(time) for name, time in result.peers.items()}, flush=True)
            yield table_row(
                workload.name,
                ms(result.ours),
                result.fastest,
                ms(result.peers[result.fastest]),
                f"{result.ratio:.1f}x",
                f"{workload.target}x" if workload.target else "",
                f"{result.ours / result.copy:.1f}" if result.copy else "",
                ms(result.first),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--commit", help="for a copy of the tree that git does not know")
    parser.add_argument("--workers", type=int, default=min(12, os.cpu_count()))
    parser.add_argument("--only", default="", help="run the workloads with this in their name")
    options = parser.parse_args()
    parts = options.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    commit = options.commit or subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty")

    machine = describe(commit)
    options.report.parent.mkdir(parents=True, exist_ok=True)
    passed = True
    with options.report.open("w", encoding="utf-8") as report:

        def record(line):
            print(line, flush=True)
            print(line, file=report, flush=True)

        record(machine + "\n")
        for part, libraries in (("cupy", "cupy"), ("jax", "jax,jit")):
            if part in parts:
                ok, counts = run_tests(libraries, options.workers)
                passed &= ok
                record(f"Tests on {part}: {counts}\n")
        if "bench" in parts:
            for line in run_benchmarks(options.only):
                record(line)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
