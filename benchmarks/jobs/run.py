"""Time every public job beside a few lines by hand, and print our speed over theirs."""

import argparse
import importlib
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from threadpoolctl import threadpool_limits

from ..harness import ms, peak_bytes, seconds, table_row
from .job import LIBRARIES, SHAPES, Pair


def parse_options(arguments):
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="run the jobs with one of these in their name")
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--scale", type=float, default=1, help="so many times the data, to fill a GPU")
    add("--library", choices=LIBRARIES, default="numpy", help="JAX is jitted")
    add("--dtype", choices=["float64", "float32"], default="float64")
    add("--no-numba", action="store_true", help="as without the extra `fast`")
    add("--cpu-time", action="store_true", help="CPU time with BLAS on one thread")
    add("--rounds", type=int, default=3, help="the best of so many turns counts")
    add("--ms", action="store_true", help="also print our time and that by hand")
    add("--memory", action="store_true", help="also print NumPy's peak memory over the input")
    add("--cold", action="store_true", help="print the seconds of a first call with no cache")
    add("--package", help="a folder that holds another version of xcanon, to time in its place")
    add("--list", action="store_true", help="print the names of the jobs")
    return parser.parse_args(arguments)


def load_jobs(options):
    """xcanon is imported only here, so that `--package` can choose it."""
    if options.package:
        sys.path.insert(0, options.package)
    if options.no_numba:
        sys.modules["numba"] = None
    if options.cpu_time:
        threadpool_limits(1)
    if options.library == "jax":
        importlib.import_module("jax").config.update("jax_enable_x64", True)
    jobs = importlib.import_module(".table", __package__).JOBS
    named = [job for job in jobs if any(text in job.name for text in options.only or [""])]
    return [job for job in named if job.exists()]


def wait_until_idle():
    """BLAS's threads spin for a tenth of a second after a call, on cores that the next needs."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def best_seconds(calls, rounds, clock):
    """The calls take turns, so that a slow spell falls on all alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            wait_until_idle()
            spent = 0.0
            while spent < 0.025:
                elapsed = seconds(call, clock)
                best[index], spent = min(best[index], elapsed), spent + elapsed
    return best


def measure(job, shape, options):
    """Our speed over the hand code's, and the cell that reports it."""
    pair = Pair(job, SHAPES[shape].times(options.scale), options.library, options.dtype)
    pair.check()
    clock = time.process_time if options.cpu_time else time.perf_counter
    ours, hand = best_seconds([pair.ours, pair.hand], options.rounds, clock)
    cell = f"{hand / ours:.2f}"
    if options.ms:
        cell += f" ({ms(ours)} / {ms(hand)} ms)"
    if options.memory and pair.input_bytes:  # a job may take only fitted models
        cell += f" [{peak_bytes(pair.ours)[0] / pair.input_bytes:.1f}]"
    return hand / ours, cell


def first_call(name, shape, options):
    """Seconds, with any fit that the job needs first."""
    job = next(job for job in load_jobs(options) if job.name == name)
    clock = time.process_time if options.cpu_time else time.perf_counter
    return seconds(
        lambda: Pair(
            job, SHAPES[shape].times(options.scale), options.library, options.dtype
        ).ours(),
        clock,
    )


def measure_cold(job, shape, options):
    """`first_call` in a new process, whose caches on disk are empty."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NUMBA_CACHE_DIR=folder, JAX_COMPILATION_CACHE_DIR=folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            elapsed = pool.submit(first_call, job.name, shape, options).result()
    return elapsed, f"{elapsed:.1f} s"


def main(arguments=None):
    options = parse_options(arguments)
    jobs = load_jobs(options)
    if options.list or not jobs:
        sys.exit(print(*(job.name for job in jobs), sep="\n") if jobs else "No job has that name.")
    library = importlib.import_module(options.library)
    print(
        f"xcanon {sys.modules['xcanon'].__version__}, {options.library} {library.__version__}, "
        f"{options.dtype}, Python {platform.python_version()}, {os.cpu_count()} cores\n"
    )
    print(
        table_row(
            "Job", *(f"{name}: {SHAPES[name].times(options.scale)}" for name in options.shapes)
        )
    )
    print(table_row(*["---"] * (len(options.shapes) + 1)))
    columns = {shape: [] for shape in options.shapes}
    for job in jobs:
        cells = dict.fromkeys(columns, "")
        for shape in (name for name in columns if job.runs_on(SHAPES[name], options.library)):
            figure, cells[shape] = (measure_cold if options.cold else measure)(job, shape, options)
            if job.same_work or options.cold:
                columns[shape].append(figure)
        print(table_row(job.name + " †" * (not job.same_work), *cells.values()), flush=True)
    summaries = {"Geometric mean": statistics.geometric_mean, "Worst": max if options.cold else min}
    for name, summary in summaries.items():
        print(
            table_row(
                f"**{name}**", *(f"{summary(own):.2f}" if own else "" for own in columns.values())
            )
        )
    if not all(job.same_work for job in jobs):
        print("\n† Beside a cheaper job by hand, and so left out of the mean and the worst.")
