"""JAX's transformations, its deadlock on a CPU, and what it would ask of a GPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import FUNCTIONS, close, mixed_batch, normal
from xcanon._backend import backend_of

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.only("jit-float32")


@pytest.mark.jit_sample("float32")
def test_a_whitener_passes_out_of_and_into_jit_and_vmap(xp):
    x = mixed_batch()
    x[0, 0, 0] = np.nan
    fitted = jax.jit(jax.vmap(xc.fit))(xp.array(x))
    assert repr(fitted) == "Whitener(p=3, batch=(6,))"
    assert_array_equal(xp.host(fitted.rank), [-1, 3, 2, 2, 3, 3])
    w = xp.host(jax.jit(jax.vmap(xc.Whitener.canonical_form))(fitted, xp.array(x)))
    assert np.isnan(w[0]).all()
    close(w[1:], np.stack([Exact(one).form for one in x[1:]]), xp.floor)
    assert "Whitener" in str(jax.tree.structure(fitted)) + repr(jax.tree.map(np.shape, fitted))


def test_a_whitener_of_a_table_serves_inside_jit(xp):
    x = xp.stored(normal(12, 3))
    fitted = xc.fit(pd.DataFrame(x, columns=["a", "b", "c"]))
    passed, z = jax.jit(lambda fitted, x: (fitted, fitted.whiten(x)))(fitted, xp.array(x))
    assert passed.columns == ("a", "b", "c")
    close(xp.host(z), Exact(x).whitened, xp.floor)
    close(xp(lambda x: fitted.whiten(x), x), Exact(x).whitened, xp.floor)


def test_vmap_over_weights_alone(xp):
    x, counts = mixed_batch()[4], np.arange(1, 25).reshape(2, 12)
    w = xp(jax.vmap(lambda weights: xc.canonical_form(x, weights=weights)), counts * 1.0)
    close(w, np.stack([Exact(x, one).form for one in counts]), xp.floor)


def test_constants_inside_a_trace(xp):
    x = xp.array(normal(12, 3))
    z = xp(lambda scale: scale * xc.whiten(x), np.array(2.0))
    close(z, 2 * Exact(xp.host(x)).whitened, xp.floor)


def test_a_second_call_compiles_nothing(xp, caplog):
    xc.whiten(xp.array(mixed_batch()))
    x = xp.array(mixed_batch(seed=1)[::-1])
    with jax.log_compiles():
        xc.whiten(x)
    assert not caplog.records


def test_jax_settings_are_left_alone(xp):
    before = jax.config.jax_default_matmul_precision
    xc.whiten(xp.array(mixed_batch()))
    assert jax.config.jax_default_matmul_precision == before
    assert jax.numpy.zeros(1).dtype == np.float32


@pytest.mark.only("jit")
def test_calls_to_the_host_keep_their_precision(xp):
    def after_long_work(x):
        work = jax.lax.fori_loop(
            0, 50, lambda _, a: a @ a / 256, jax.numpy.ones((256, 256)) + 0 * x[0]
        )
        work = work / (work @ work).mean() * 256  # 1, but slow enough to go to another thread
        return backend_of(x).call_on_host(scipy.special.erfc, x * work[0, 0])

    x = xp.stored(normal(3, 2))
    close(xp(jax.vmap(after_long_work), x), scipy.special.erfc(x), 4 * xp.eps)


def run(script):
    root = Path(xc.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200, cwd=root)


TWO_CALLS = """
import jax, numpy as np, xcanon as xc

x, y = np.random.default_rng(0).standard_normal((2, 4000, 40, 16), np.float32)
x[::500, :, 0] = y[::500, :, 1] = 0  # some take the careful route

def loss(x, y):
    return (xc.whiten(x) * xc.whiten(y)).sum()

expected = loss(x.astype(float), y.astype(float))
for value in (
    jax.jit(loss)(x, y),
    jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1))))(x, y)[0].sum(),
):
    assert abs(value - expected) < 1, (value, expected)
"""


def test_two_calls_in_one_jit_finish(xp):
    run(TWO_CALLS)


DEVICES = """
import jax, numpy as np, xcanon as xc
jax.config.update("jax_num_cpu_devices", 2)

x = np.random.default_rng(0).standard_normal((4, 12, 2), np.float32)
x[1, :, 0] = 0  # takes the careful route
devices = jax.devices("cpu")
mesh = jax.sharding.Mesh(devices, "sets")
for place in (devices[1], jax.NamedSharding(mesh, jax.P("sets"))):
    there = jax.device_put(x, place)
    z = xc.whiten(there)
    assert z.devices() == there.devices(), z.devices()
    np.testing.assert_allclose(z, xc.whiten(x), atol=5e-5)
"""


def test_results_stay_on_the_devices_of_the_data(xp):
    run(DEVICES)


def every_product(x, weights, wide):
    fitted, covariance = xc.fit(x, weights=weights), x[:, : x.shape[-1]] * 1
    found = [function(x) for function in FUNCTIONS]
    for method in ("canonical_form", "from_canonical", "whiten", "unwhiten", "centered_leverage"):
        found.append(getattr(fitted, method)(x))
    found += [fitted.covariance, fitted.singular_values, xc.pairwise_mahalanobis(x, x)]
    found.append(xc.pairwise_mahalanobis(x, x, covariance=covariance))
    fitted = xc.fit(wide, ridge=0.1)
    found += [fitted.unwhiten(fitted.whiten(wide)), fitted.covariance]
    return sum((result**2).sum() for result in found)


def test_every_product_on_a_gpu_asks_for_full_precision(xp):
    """The default there is TF32. Rules for derivatives are traced after the call has returned."""
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2, 30, 9), (30,), (4, 130)]]
    program = jax.jit(jax.value_and_grad(jax.jit(every_product), (0, 1, 2))).trace(*shapes)
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 100
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def test_nothing_builds_a_square_of_the_long_side(xp):
    def both_ways(x):
        wide, tall = xc.fit(x), xc.fit(x.T)
        return wide.singular_values.sum() + (wide.whiten(x) + tall.whiten(x.T).T).var()

    program = jax.jit(both_ways).trace(jax.ShapeDtypeStruct((5, 1001), np.float32))
    for platform in ("cpu", "cuda"):
        assert "1001x1001" not in program.lower(lowering_platforms=(platform,)).as_text()
