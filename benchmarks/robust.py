"""The robust fit beside scikit-learn's MinCovDet and, where it is installed, R's covMcd.

Run as a script, this prints the error rates of `outliers` that docs/robust.md quotes.
"""

import shutil
import subprocess
import tempfile
import weakref
from functools import partial
from pathlib import Path

import numpy as np

import xcanon as xc

from .harness import Race, Workload, table_row

# One process serves every call, so that no time goes to starting R or to reading the data.
COV_MCD = """
library(robustbase)
x <- array(readBin("{path}", "double", {size}), c({p}, {n}, {b}))
sets <- lapply(seq_len({b}), function(at) t(x[, , at]))
requests <- file("stdin", "r")
while (length(readLines(requests, 1))) {{
  cat(sapply(sets, function(one) covMcd(one)$crit), "\\n")
  flush(stdout())
}}
"""


def has_robustbase():
    check = ["Rscript", "-e", "library(robustbase)"]
    return shutil.which("Rscript") and not subprocess.run(check, capture_output=True).returncode


def log_dets(x, supports):
    return np.array(
        [np.linalg.slogdet(np.cov(a[at].T))[1] for a, at in zip(x, supports, strict=True)]
    )


def by_scikit_learn(x):
    from sklearn.covariance import MinCovDet

    return lambda: log_dets(x, [MinCovDet(random_state=0).fit(one).raw_support_ for one in x])


def by_r(x):
    folder = tempfile.TemporaryDirectory()
    data, script = Path(folder.name, "x"), Path(folder.name, "serve.R")
    x.tofile(data)
    script.write_text(
        COV_MCD.format(path=data.as_posix(), size=x.size, **dict(zip("bnp", x.shape, strict=True)))
    )
    r = subprocess.Popen(
        ["Rscript", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def call():
        print(file=r.stdin, flush=True)
        return np.array(r.stdout.readline().split(), float)

    weakref.finalize(call, lambda: (r.communicate(), folder.cleanup()))
    return call


def race(name, peer, shape):
    x = np.random.default_rng(0).standard_normal(shape)
    x[:, : shape[1] // 10] += 6
    part = x[:50]

    def agree(ours, theirs):
        excess = np.mean(log_dets(part, ours.support[:50]) - theirs)
        assert abs(excess) < 0.1 and excess < 0.05, f"log determinants differ by {excess:.2g}"

    return Race(partial(xc.robust_fit, x), {name: peer(part)}, agree, {name: len(part) / len(x)})


PEERS = [("", "scikit-learn MinCovDet", by_scikit_learn)]
if has_robustbase():
    PEERS.append((", beside R", "R covMcd", by_r))

WORKLOADS = [
    Workload(f"robust_fit, {size}{suffix}", partial(race, name, peer, shape), headline=True)
    for size, shape in [("2,000 x (60 x 5)", (2000, 60, 5)), ("100,000 x 10", (1, 100_000, 10))]
    for suffix, name, peer in PEERS
]

SIZES = [(9, 3), (15, 5), (30, 10), (20, 2), (20, 4), (25, 5), (50, 10), (200, 10)]
SIZES += [(60, 15), (100, 20), (400, 20), (400, 40)]

LAWS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "Poisson, mean 1": lambda rng, shape: rng.poisson(1, shape),
    "Student's t, 5 df": lambda rng, shape: rng.standard_t(5, shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(size=shape),
}


def percent(flags):
    return f"{100 * np.mean(flags):.1f}"


def flagged(*tables, **options):
    return xc.outliers(*tables, **options).pvalue < 0.01


def found(x, share, spread=1.0):
    """Flags for the outliers that are found: a share of the rows, moved by 12 along one axis."""
    x, moved = x.copy(), round(share * x.shape[1])
    x[:, :moved] *= spread
    x[:, :moved, 0] += 12
    return flagged(x)[:, :moved]


def print_table(headings, rows):
    print(table_row(*headings), table_row(*["---"] * len(headings)), sep="\n")
    for row in rows:
        print(table_row(*row), flush=True)
    print()


def by_size(rng, n, p):
    x, new = rng.standard_normal((2, max(30_000 // n, 200), n, p))
    beside_new = xc.outliers(x, new, robust=True)
    clean = flagged(x), beside_new.pvalue < 0.01, beside_new.inliers.all(axis=1)
    x = x[: max(len(x) // 3, 100)]
    return f"{n} x {p}", *map(percent, (*clean, found(x, 0.2), found(x, 1 / 3), found(x, 0.2, 0.1)))


def by_law(rng, name):
    x = LAWS[name](rng, (150, 200, 5))
    robust = xc.outliers(x)
    return name, *map(percent, (flagged(x, robust=False), robust.pvalue < 0.01, ~robust.inliers))


def main():
    rng = np.random.default_rng(0)
    headings = ["Size", "Fitted rows flagged", "New rows flagged", "Samples kept whole"]
    headings += ["Found, of a fifth", "Of a third", "Of a tight fifth"]
    print_table(headings, (by_size(rng, *size) for size in SIZES))
    headings = ["Columns", "Flagged by the plain fit", "By the robust fit", "Not inliers"]
    print_table(headings, (by_law(rng, name) for name in LAWS))


if __name__ == "__main__":
    main()
