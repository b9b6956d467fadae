"""Fit data larger than the memory allowed: python -m benchmarks.beyond_memory

The rows are made a chunk at a time. They have an offset, correlated columns, and one column that
is the sum of two others. The Dask workers may not spill to disk, and one that passed its limit
would be killed, so a run that ends has held the data nowhere.
"""

import argparse
import resource
import sys
import time

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import xcanon as xc

from .harness import same_values, table_row

P, ROWS, LIMIT = 16, 62_500, 500e6
SETTINGS = {
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    # Dask's default has glibc hand every temporary back to the system, which doubles the time.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
}
MIXING = np.triu(np.ones((P - 1, P)))
MIXING[:, -1] = MIXING[:, 0] + MIXING[:, 1]


def chunk(position):
    return np.random.default_rng(position).random((ROWS, P - 1)) @ MIXING + 1e6


def peak_memory():
    """The most that this process has held, in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def check(whitener, n):
    """The rank is known, and the covariance of uniform draws is known to its sampling error."""
    assert (whitener.count, whitener.rank) == (n, P - 1), whitener
    same_values(whitener.covariance, MIXING.T @ MIXING / 12, 5 / n**0.5)


def report(job, call, size, memory):
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    print(table_row(job, f"{elapsed:.1f}", f"{size / elapsed / 1e9:.2f}", f"{memory() / 1e6:.0f}"))
    return result


def gram(w):
    return (w.T @ w)[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.2, help="the size of the data")
    count = max(round(parser.parse_args().gigabytes * 1e9 / (ROWS * P * 8)), 1)
    blocks = [da.from_delayed(dask.delayed(chunk)(at), (ROWS, P), float) for at in range(count)]
    x = da.concatenate(blocks)
    n, size = len(x), x.nbytes
    print(f"{n:,} x {P} in float64: {size / 1e9:.1f} GB, in {count} chunks.")
    print(f"Two Dask workers of one thread, each limited to {LIMIT / 1e6:.0f} MB.\n")
    print(table_row("Job", "Seconds", "GB/s", "Peak memory of a process so far, MB"))
    print(table_row(*["---"] * 4))

    with (
        dask.config.set(SETTINGS),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=LIMIT,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):

        def on_workers():
            return max(client.run(peak_memory).values())

        xc.canonical_form(x[: 4 * ROWS]).sum().compute()  # each worker loads its kernels
        report("Dask: make the data and sum it", x.sum().compute, size, on_workers)
        lazy = report("Dask: `fit`", xc.fit(x).compute, size, on_workers)
        grams = xc.canonical_form(x).map_blocks(gram, new_axis=2, chunks=(1, P, P), dtype=float)
        identity = report("Dask: W, and `W.T @ W`", grams.sum(axis=0).compute, size, on_workers)
        assert on_workers() < LIMIT

    xc.fit_chunks([chunk(0)])
    report("make the data", lambda: sum(len(chunk(at)) for at in range(count)), size, peak_memory)
    eager = report(
        "`fit_chunks`", lambda: xc.fit_chunks(map(chunk, range(count))), size, peak_memory
    )

    check(lazy, n)
    check(eager, n)
    same_values(lazy.canonical_form(chunk(0)), eager.canonical_form(chunk(0)), 1e-8)
    error = np.abs(identity - np.diag(np.arange(P) < P - 1)).max()
    assert error < 1e-12, error
    print(f"\nThe rank is {P - 1}, and the largest error in `W.T @ W` is {error:.0e}.")


if __name__ == "__main__":
    main()
