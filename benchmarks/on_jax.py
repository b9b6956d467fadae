"""Jitted `whiten` beside jitted code by hand, and the time that JAX takes to compile."""

import argparse
import itertools
import time
from functools import partial

import jax
import numpy as np

import xcanon as xc

from . import by_hand
from .core import METHODS, normal
from .harness import Race, Workload, ms, run, same_values, table_row

WIDTHS = [2, 4, 16, 64, 512]


def whiten(shape, dtype, gradient, mapped):
    x = jax.numpy.asarray(normal(shape, dtype))
    tolerance = 1e-9 if dtype == "float64" else 1e-3

    def compiled(function):
        function = jax.vmap(function) if mapped else function
        # Even powers of the entries do not depend on the signs that QR gives its columns.
        whole = jax.jit(jax.grad(lambda x: (function(x) ** 4).sum()) if gradient else function)
        return lambda: whole(x).block_until_ready()

    def unit_variance(method, x):
        return method(jax.numpy, x) * (shape[-2] - 1) ** 0.5

    peers = {f"JAX {name}": compiled(partial(unit_variance, own)) for name, own in METHODS.items()}
    agree = partial(same_values if gradient else by_hand.same_span, tolerance=tolerance)
    return Race(compiled(xc.whiten), peers, agree, copy=np.asarray(x).copy)


def whiten_workload(dtype, gradient, mapped):
    words = ["JAX", "gradient of whiten" if gradient else "whiten", "100,000 x (32 x 4)"]
    words += ["vmap"] * mapped + ["float32"] * (dtype == "float32")
    build = partial(whiten, (100_000, 32, 4), dtype, gradient, mapped)
    return Workload(", ".join(words), build)


WORKLOADS = [
    whiten_workload(*case)
    for case in itertools.product(["float64", "float32"], [False, True], [False, True])
]


def compile_seconds(function, shape):
    """The time to trace, to lower and to compile, with nothing cached."""
    jax.clear_caches()
    marks = [time.perf_counter()]
    program = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, np.float64))
    marks.append(time.perf_counter())
    program = program.lower()
    marks.append(time.perf_counter())
    program.compile()
    return np.diff([*marks, time.perf_counter()])


def compile_times(p):
    """`compile_seconds` for each core function, on 100 data sets of p variables."""
    axes = by_hand.manifold_problem(np.random.default_rng(0), 8, p, 1)
    functions = [xc.canonical_form, xc.whiten, xc.squared_distances, xc.fit]
    functions.append(xc.ManifoldClassifier(axes).predict)
    shape = (100, max(32, 2 * p), p)
    return {function.__name__: compile_seconds(function, shape) for function in functions}


def print_headings(*headings):
    print(table_row(*headings), table_row(*["---"] * len(headings)), sep="\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_jax", description=__doc__)
    parser.add_argument("--only", nargs="*", help="run the workloads with one of these words")
    parser.add_argument("--widths", nargs="*", type=int, default=WIDTHS, help="the p to compile")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print_headings("Workload", "ms", "Fastest peer", "ms", "Ratio")
    for workload in WORKLOADS:
        if options.only is None or any(text in workload.name for text in options.only):
            result = run(workload.build())
            peer = result.fastest, ms(result.peers[result.fastest])
            ratio = f"{result.ratio:.2f}x"
            print(table_row(workload.name, ms(result.ours), *peer, ratio), flush=True)
    print()
    print_headings("Function", "p", "Trace, s", "Lower, s", "XLA, s", "Total, s")
    for p in options.widths:
        for name, parts in compile_times(p).items():
            print(table_row(name, p, *(f"{s:.2f}" for s in [*parts, sum(parts)])), flush=True)


if __name__ == "__main__":
    main()
