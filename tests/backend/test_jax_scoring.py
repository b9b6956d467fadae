"""Scoring rows against a fitted model composes with JAX's loops and its export."""

import subprocess
import sys

import numpy as np
import pytest

import xcanon as xc
from tests.support import scoring
from tests.support.compare import assert_close
from tests.support.geometry import normal

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.only("jit-float64")


def test_a_model_is_an_argument_of_a_serialised_function(xp, tmp_path):
    pytest.importorskip("flatbuffers")
    models, rows = scoring.models(np.asarray), normal(5, scoring.P, seed=7)
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {scoring.P}"), rows.dtype)
    saved = jax.export.export(jax.jit(scoring.scores))(models, any_rows).serialize()
    found = jax.export.deserialize(saved).call(models, rows)
    for name, expected in scoring.scores(models, rows).items():
        assert_close(np.asarray(found[name], float), np.asarray(expected, float), atol=1e-9)

    (tmp_path / "scores").write_bytes(saved)  # a process that has made no model can read it too
    script = "import sys, xcanon, jax; jax.export.deserialize(open(sys.argv[1], 'rb').read())"
    subprocess.run([sys.executable, "-c", script, tmp_path / "scores"], check=True)


def test_static_fields_that_would_run_code_are_not_read(xp):
    pytest.importorskip("flatbuffers")
    model = xc.fit(normal(9, 2))
    model._fill(columns=(print, "b"))
    saved = jax.export.export(jax.jit(lambda model: model.mean))(model).serialize()
    with pytest.raises(TypeError, match=r"builtins\.print"):
        jax.export.deserialize(saved)


def test_second_derivatives_inside_a_scan(xp):
    models, (rows, step) = scoring.models(np.asarray), normal(2, 2, 3, scoring.P, seed=7)

    def total(sin, rows):
        return sum(sin(score).sum() for score in scoring.smooth_scores(models, rows).values())

    def loss(t):
        moved = rows + t * step
        return jax.lax.scan(lambda _, own: (None, total(jax.numpy.sin, own)), None, moved)[1].sum()

    h = 1e-4
    values = [total(np.sin, rows + t * step) for t in (-h, 0, h)]
    assert_close(jax.jit(jax.grad(jax.grad(loss)))(0.0), np.diff(values, 2)[0] / h**2, rtol=1e-5)
