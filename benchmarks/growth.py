"""How time and memory grow when each core workload is made ten times as large."""

from functools import partial

import xcanon as xc

from . import core
from .harness import median_seconds, peak_bytes, table_row


def on_normal(function, *shape):
    return partial(function, core.normal(shape, "float64"))


def predict(n):
    x, _, axes = core.on_manifolds(n, 64, 32, 4, "float64")
    return partial(xc.ManifoldClassifier(axes).predict, x)


JOBS = {
    "W, 1,000,000 x 32": lambda k: on_normal(xc.canonical_form, k * 1_000_000, 32),
    "W, 100,000 x (32 x 4)": lambda k: on_normal(xc.canonical_form, k * 100_000, 32, 4),
    "W, 10,000 x (100 x 16)": lambda k: on_normal(xc.canonical_form, k * 10_000, 100, 16),
    "D², 6,000 x 16": lambda k: on_normal(xc.squared_distances, round(k**0.5 * 6_000), 16),
    "predict, 100,000 x 64": lambda k: predict(k * 100_000),
}


def cost(call):
    call()
    return median_seconds({"ours": call}, rounds=3)["ours"], peak_bytes(call)[0]


def main():
    print(table_row("Workload", "Time", "Peak memory"), table_row(*["---"] * 3), sep="\n")
    for name, job in JOBS.items():
        growth = [large / small for small, large in zip(cost(job(1)), cost(job(10)), strict=True)]
        print(table_row(name, *(f"{factor:.1f}x" for factor in growth)), flush=True)


if __name__ == "__main__":
    main()
