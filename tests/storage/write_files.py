"""Write the models that the tests keep, each with its rows and the answers that it gave.

    PYTHONPATH=<xcanon 0.3.0> python tests/storage/write_files.py format1
    python tests/storage/write_files.py format2
    PYTHONPATH=<a checkout of commit 8946f05> python tests/storage/write_files.py pickles

The last runs xcanon 0.2.0. Files that exist are never rewritten: they stand for users' files.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from cases import (
    CASES,
    INTERVALS,
    LABELS,
    ONLY_PICKLED,
    PAIRS,
    SINCE_0_2_0,
    X,
    answers,
    dask,
    running,
    samples,
)

import xcanon as xc

FOLDER = Path(__file__).parent / sys.argv[1]


def write(name, model):
    if FOLDER.name != "pickles":
        if not (path := FOLDER / f"{name}.npz").exists():
            xc.save(path, model)
    elif not (path := FOLDER / f"{name}.pkl").exists():
        assert not hasattr(xc, "save"), "the pickles must come from 0.2.0"
        path.write_bytes(pickle.dumps(model, protocol=2 + len(name) % 4))  # 2 to 5


if FOLDER.name == "format2":
    FOLDER.mkdir(exist_ok=True)
    write("moments", running(X[:3], 40))
    sys.exit()
if FOLDER.name == "format1" and not (path := FOLDER / "moments_named.pkl").exists():
    path.write_bytes(pickle.dumps(SINCE_0_2_0["moments_named"][0]()))
(FOLDER / "answers").mkdir(parents=True, exist_ok=True)
for name, (make, new) in (
    CASES | (SINCE_0_2_0 if FOLDER.name == "format1" else ONLY_PICKLED)
).items():
    if not (path := FOLDER / "answers" / f"{name}.npz").exists():
        write(name, model := make())
        names = np.array(getattr(new, "columns", ()), str)
        np.savez_compressed(path, new=np.asarray(new), new_names=names, **answers(model, new))
for name, labels in LABELS.items():
    write(f"labels_{name}", samples(X[:, :1], labels))
if FOLDER.name == "pickles":
    write("labels_pairs", samples(X[:, :1], PAIRS))
    write("labels_intervals", samples(X[:, :1], INTERVALS))
    write("not_computed", xc.fit(dask(X, (5, 3))))
    write("several", {"models": [xc.fit(X), samples(X, PAIRS)], "note": "kept"})
