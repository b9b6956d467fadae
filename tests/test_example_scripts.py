"""The jobs under backends/ run, and print what they should."""

import importlib
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from tests.support.budget import counted

BACKENDS = Path(__file__).parents[1] / "backends"


def run(script, capsys):
    """The script's figures, by the label at the start of their line."""
    runpy.run_path(str(BACKENDS / script), run_name="__main__")
    lines = [re.split(r"  +", line.strip()) for line in capsys.readouterr().out.splitlines()]
    return {label: values for label, *values in lines}


def test_the_demo_on_digits(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = {label: "".join(values) for label, values in run("numpy/digits.py", capsys).items()}
    images, digits = load_digits(return_X_y=True)
    left, values, _ = np.linalg.svd(images - images.mean(axis=0), full_matrices=False)
    left = left[:, values > 1e-8]
    assert int(shown["rank"]) == float(shown["trace of P"]) == left.shape[1]
    assert int(shown["most unusual image, by the diagonal of P"]) == (left**2).sum(axis=1).argmax()
    errors = [float(value) for label, value in shown.items() if label.startswith("largest")]
    assert len(errors) == 4 and max(errors) < 1e-10

    batch = [int(size) for size in re.findall(r"\d+", shown["shape of each W, stacked"])]
    assert batch[0] >= 16 and math.prod(batch) >= 65_536  # enough for the fused kernel

    held_out = np.arange(len(images)) % 3 == 0
    test, misfits = images[held_out], []
    for digit in range(10):
        pca = PCA(10, svd_solver="full").fit(images[~held_out & (digits == digit)])
        misfits.append(np.sum((test - pca.inverse_transform(pca.transform(test))) ** 2, axis=1))
    accuracy = np.mean(np.argmin(misfits, axis=0) == digits[held_out])
    assert shown["accuracy with subspaces of dimension 10"] == f"{accuracy:.1%}"
    assert accuracy > 0.98
    assert (tmp_path / "build/form.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.only("jax-float32")
def test_training_with_jax(xp, capsys):
    shown = run("jax/train.py", capsys)
    for label in ("share of variance within classes", "loss"):
        before, after = map(float, shown[label])
        assert after < before / 4
    assert shown["rank of the codes"] == ["9", "9"]
    for rule in ("mean", "manifold"):
        before, after = map(float, shown[f"held-out accuracy of the nearest {rule}"])
        assert before < 0.9 and after > 0.95


@pytest.mark.only("numpy-float32", "cupy-float32")
def test_the_batch_of_sensor_windows(xp, capsys):
    job = runpy.run_path(str(BACKENDS / "cupy/windows.py"))
    job["main"](importlib.import_module(xp.name), 20_000)
    shown = dict(re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    assert shown["with a stuck sensor"] == shown["of which simulated"] == "80"
    assert shown["with a glitch"] == shown["of which planted"] == "200"


@pytest.mark.only("cupy-float32")
def test_the_sensor_windows_go_through_the_fused_kernels(xp):
    job = runpy.run_path(str(BACKENDS / "cupy/windows.py"))
    x = xp.array(job["simulate"](500))
    assert counted(lambda: job["faults"](x)).kernels.get("basis")


def test_the_gpu_check_fails_without_a_gpu():
    command = [sys.executable, BACKENDS / "cupy/check.py", "bench"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr
