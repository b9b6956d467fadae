"""The robust fit beside scikit-learn's MinCovDet and, where it is installed, R's covMcd."""

import shutil
import subprocess
import tempfile
import weakref
from functools import partial
from pathlib import Path

import numpy as np

import xcanon as xc

from .harness import Race, Workload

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
        # A subset that held a moved row would have a far larger determinant.
        excess = np.mean(log_dets(part, ours.support[:50]) - theirs)
        assert excess < 1, f"log determinants differ by {excess:.2g}"
        assert ours.inliers[:, : shape[1] // 10].mean() < 0.01

    return Race(partial(xc.robust_fit, x), {name: peer(part)}, agree, {name: len(part) / len(x)})


PEERS = [("", "scikit-learn MinCovDet", by_scikit_learn)]
if has_robustbase():
    PEERS.append((", beside R", "R covMcd", by_r))

WORKLOADS = [
    Workload(f"robust_fit, {size}{suffix}", partial(race, name, peer, shape), headline=True)
    for size, shape in [("2,000 x (60 x 5)", (2000, 60, 5)), ("100,000 x 10", (1, 100_000, 10))]
    for suffix, name, peer in PEERS
]
