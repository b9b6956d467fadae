"""JAX on several devices, and programs that are exported for any number of rows."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import close, normal

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.only("jit-float64")


@pytest.mark.parametrize("check", ["shard_map", "sharded_rows", "long_rows"])
def test_functions_and_gradients_on_four_devices(xp, check):
    command = [sys.executable, "-m", "tests.backend.on_four_devices", check]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


X, GROUPS = normal(30, 3), np.arange(30) % 3
MODELS = {
    "Whitener": (
        lambda: xc.fit(X),
        ["whiten", "unwhiten", "canonical_form", "from_canonical", "centered_leverage", "off_span"],
    ),
    "singular Whitener": (lambda: xc.fit(X * [1, 0, 1]), ["whiten", "off_span"]),
    "Discriminant": (lambda: xc.discriminant(X, GROUPS), ["transform"]),
    "PopulationClassifier": (
        lambda: xc.PopulationClassifier.from_samples(X, GROUPS),
        ["predict", "predict_proba", "squared_distances"],
    ),
    "ManifoldClassifier": (
        lambda: xc.ManifoldClassifier(X[:3, :, None], offsets=X[3:6], covariance=np.eye(3)),
        ["predict", "squared_distances", "nearest_points", "log_scores", "decide"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_methods_export_for_any_number_of_rows(xp, name):
    make, methods = MODELS[name]
    model = make()

    def results(rows):
        options = {"log_scores": {"spread": 2.0}}
        return jax.tree.leaves([getattr(model, m)(rows, **options.get(m, {})) for m in methods])

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float64)
    exported = jax.export.export(jax.jit(results))(rows)
    for n in (1, 70):
        new = normal(n, 3, seed=1)
        for found, expected in zip(exported.call(new), results(new), strict=True):
            close(np.asarray(found, float), np.asarray(expected, float), 1e-9)
