"""Race headline workloads against other packages, and print a Markdown table."""

import argparse
import os
import platform

import numpy as np

from xcanon._backend import HOST

from . import (
    clusters,
    core,
    divergences,
    inference,
    populations,
    robust,
    shapes,
    shared_rows,
    training,
)
from .harness import median_seconds, ms, peak_bytes, run, table_row

SUBJECTS = [core, divergences, populations, shapes, inference, clusters, robust, training]
SUBJECTS += [shared_rows]
HEADINGS = ["Workload", "ms", "Fastest peer", "ms", "Ratio", "Without `fast`"]
HEADINGS += ["Copies", "Peak MB", "Result MB", "First call, ms"]


def ratio_without_numba(race, fastest):
    """Timed afresh beside the fastest peer."""
    installed, HOST.has_numba = HOST.has_numba, False
    try:
        race.agree(race.ours(), race.peers[fastest]())
        times = median_seconds({"ours": race.ours, "peer": race.peers[fastest]}, rounds=3)
    finally:
        HOST.has_numba = installed
    return times["peer"] / race.share.get(fastest, 1) / times["ours"]


def measure(workload):
    race = workload.build()
    result = run(race)
    peak, size = peak_bytes(race.ours)
    return table_row(
        workload.name,
        ms(result.ours),
        result.fastest,
        ms(result.peers[result.fastest]),
        f"{result.ratio:.1f}x",
        f"{ratio_without_numba(race, result.fastest):.1f}x",
        f"{result.ours / result.copy:.1f}" if result.copy and result.copy > 1e-4 else "",
        f"{peak / 1e6:.1f}",
        f"{size / 1e6:.1f}" if size else "",
        ms(result.first),
    )


def main():
    parser = argparse.ArgumentParser(prog="make bench-peers ARGS=", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the workloads with one of these in their name")
    parser.add_argument("--neighbours", action="store_true", help="run the nearby shapes instead")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, NumPy {np.__version__}\n")
    print(table_row(*HEADINGS), table_row(*["---"] * len(HEADINGS)), sep="\n")
    for workload in (workload for subject in SUBJECTS for workload in subject.WORKLOADS):
        named = any(text in workload.name for text in options.only)
        if named if options.only else workload.headline != options.neighbours:
            print(measure(workload), flush=True)


if __name__ == "__main__":
    main()
