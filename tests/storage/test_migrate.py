"""Pickles that xcanon 0.2.0 wrote (see write_files.py) are converted, with 0.2.0's answers."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xcanon as xc
from xcanon.migrate import main

from .cases import CASES, INTERVALS, KEPT_LABELS, ONLY_PICKLED, PAIRS, X
from .compare import HERE, assert_kept_answers, assert_same_labels

OLD = HERE / "pickles"


def convert(old, new, *options):
    main([str(OLD / old), str(new), *options])
    return pickle.loads(new.read_bytes()) if new.suffix == ".pkl" else xc.load(new)


@pytest.mark.parametrize("name", CASES | ONLY_PICKLED)
def test_a_converted_model_gives_the_old_answers(name, tmp_path):
    assert_kept_answers(convert(f"{name}.pkl", tmp_path / "new.npz"), "pickles", name)


@pytest.mark.parametrize("kind", KEPT_LABELS)
def test_labels_are_converted(kind, tmp_path):
    model = convert(f"labels_{kind}.pkl", tmp_path / "new.npz")
    assert_same_labels(model.classes, np.unique(KEPT_LABELS[kind]))


def test_labels_that_a_file_cannot_hold_go_to_a_new_pickle(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot be saved.* new\.pkl"):
        convert("labels_pairs.pkl", tmp_path / "new.npz")
    assert not list(tmp_path.iterdir())
    assert_same_labels(convert("labels_pairs.pkl", tmp_path / "new.pkl").classes, np.unique(PAIRS))


def test_the_types_of_other_labels_are_imported_only_on_trust(tmp_path):
    with pytest.raises(SystemExit, match=r"Interval, which is not imported.* --trust"):
        convert("labels_intervals.pkl", tmp_path / "new.pkl")
    model = convert("labels_intervals.pkl", tmp_path / "new.pkl", "--trust")
    assert_same_labels(model.classes, np.unique(INTERVALS))


def test_models_inside_dictionaries_and_lists_go_to_a_new_pickle(tmp_path):
    with pytest.raises(SystemExit, match=r"holds a dict.* new\.pkl"):
        convert("several.pkl", tmp_path / "new.npz")
    found = convert("several.pkl", tmp_path / "new.pkl")
    assert found["note"] == "kept"
    np.testing.assert_allclose(found["models"][0].covariance, np.cov(X.T), rtol=1e-12)
    assert_same_labels(found["models"][1].classes, np.unique(PAIRS))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ((OLD / "not_computed.pkl").read_bytes(), r"have not been run.*`compute\(\)`"),
        ((OLD / "whitener.pkl").read_bytes()[:-40], "truncated"),
        (b"height,age\n", "no pickle"),
        (pickle.dumps(X), "not a Whitener"),
        (pickle.dumps(xc.fit(X)), "later versions open as they are"),
        (pickle.dumps(Path("model")), "not imported"),
    ],
    ids=["dask", "truncated", "text", "array", "new", "unlisted"],
)
def test_what_cannot_be_converted_is_explained(contents, message, tmp_path):
    (old := tmp_path / "old.pkl").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        convert(old, tmp_path / "new.npz")
    with pytest.raises(SystemExit, match="must not be the old one"):
        convert(old, old)
    assert list(tmp_path.iterdir()) == [old] and old.read_bytes() == contents


@pytest.mark.parametrize("name", CASES)
def test_an_old_pickle_does_not_load_directly(name):
    with pytest.raises((ImportError, AttributeError, TypeError, ValueError), match="xcanon"):
        pickle.loads((OLD / f"{name}.pkl").read_bytes())
    with pytest.raises(ValueError, match=r"python -m xcanon\.migrate"):
        xc.load(OLD / f"{name}.pkl")


def test_the_command_converts_a_jax_model_without_jax(tmp_path):
    command = ["-X", "importtime", "-m", "xcanon.migrate", OLD / "whitener_jax.pkl", tmp_path / "m"]
    run = subprocess.run(
        [sys.executable, *command], cwd=HERE.parents[1], capture_output=True, text=True, check=True
    )
    assert " jax\n" not in run.stderr
    assert xc.load(tmp_path / "m").rank == 2
