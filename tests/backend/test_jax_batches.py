"""Large, mapped and sharded batches under JAX."""

import math
import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.backend.test_jax import run
from tests.support.geometry import close, mixed_batch, normal
from xcanon._backend import backend_of

jax = pytest.importorskip("jax")
jax_batches = pytest.importorskip("xcanon._backend.jax.batches")
pytestmark = pytest.mark.only("jit-float32")


def shifted(be, x, shift):
    return x + shift


def recomputed(flags, x, shift):
    return backend_of(x).recompute_where(flags, -x, shifted, (x,), (shift,))


@pytest.mark.parametrize("total", [1, 150])
@pytest.mark.parametrize("axes", [(0, 0, None), (0, None, 0), (None, None, 0)])
def test_vmap_recomputes_the_flagged_entries(xp, total, axes):
    rng = np.random.default_rng(0)
    flags = rng.random((3, total)) < np.array([[1], [0], [0.4]])
    given = [flags, xp.stored(rng.random((3, total))), xp.stored(rng.random((3, 1)))]
    given = [array if axis == 0 else array[0] for array, axis in zip(given, axes, strict=True)]
    found = jax.jit(jax.vmap(recomputed, axes))(*given)
    flags, x, shift = given
    assert_array_equal(found, np.where(flags, x + shift, -x).astype(found.dtype))


def test_one_data_set_takes_the_fallback_only_if_it_must(xp):
    x = jax.device_put(np.zeros((12, 2), np.float32), jax.devices("cpu")[0])
    text = jax.jit(xc.rank).lower(x).compile().as_text()
    always = text[text.index("\nENTRY") :]
    assert "gesdd" in text
    assert not re.search("gesdd|geqrf", always)


@pytest.mark.parametrize("inner", [3, 21])
def test_tiny_products_and_their_derivatives(xp, inner):
    left, right, outer = normal(2500, 5, inner), normal(inner, 2), normal(2500, 5, 2)

    def pulled_back(left, right, outer):
        value, back = jax.vjp(jax.vmap(backend_of(left).product, (0, None)), left, right)
        return value, *back(outer)

    expected = left @ right, outer @ right.T, (left.mT @ outer).sum(0)
    for found, wanted in zip(jax.jit(pulled_back)(left, right, outer), expected, strict=True):
        close(xp.host(found) / np.abs(wanted).max(), wanted / np.abs(wanted).max(), 20 * xp.eps)


def test_a_batch_of_several_blocks_gives_each_data_set_its_own_result(xp):
    """The blocks do not divide the batch, whose data sets take every route."""
    few = xp.stored(mixed_batch())
    picks = np.random.default_rng(0).choice(6, 30_001, p=[0.95] + [0.01] * 5)
    picks[-6:] = range(6)
    close(xp(jax.vmap(xc.whiten), few[picks]), xc.whiten(few)[picks], 10 * xp.floor)


def test_only_a_program_lowered_for_a_cpu_takes_a_batch_in_blocks(xp):
    program = jax.jit(xc.whiten).trace(jax.ShapeDtypeStruct((30_001, 32, 4), np.float32))
    block = f"tensor<{jax_batches._BLOCK // 128}x32x4xf32>"
    assert block in program.lower(lowering_platforms=("cpu",)).as_text()
    assert block not in program.lower(lowering_platforms=("cuda",)).as_text()


def test_products_traced_again_by_vmap_ask_for_full_precision(xp):
    program = jax.jit(jax.vmap(jax.jit(xc.fit))).trace(np.zeros((2, 30, 9), np.float32))
    lines = program.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 10
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def stacks_factored_on_a_gpu(function, shape):
    """For each QR and SVD in the program: the number of matrices, and their shape."""
    program = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, np.float32))
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @cu\w*(geqrf|gesvd|orgqr).*? : \(tensor<([\dx]+)xf32>", text)
    shapes = [(name, [int(n) for n in sides.split("x")]) for name, sides in calls]
    return [(name, math.prod(shape[:-2]), *shape[-2:]) for name, shape in shapes]


@pytest.mark.parametrize(
    ("function", "shape"),
    [(xc.rank, (3, 5000, 32)), (jax.vmap(xc.rank), (3, 5000, 9)), (xc.rank, (3, 9, 5000))],
    ids=["tall", "tall under vmap", "wide"],
)
def test_a_gpu_factors_the_small_matrices_of_a_batch_together(xp, function, shape):
    """These are jaxlib's conditions for calling a batched routine."""
    calls = stacks_factored_on_a_gpu(function, shape)
    assert {name for name, *_ in calls} == {"geqrf", "gesvd"}
    for name, count, rows, columns in calls:
        assert count % 3 == 0
        assert rows // count <= 128 if name == "geqrf" else max(rows, columns) <= 32


def test_a_gpu_pads_no_chunk_of_large_matrices(xp):
    assert {count for _, count, *_ in stacks_factored_on_a_gpu(xc.rank, (3, 99, 33))} == {1}


@pytest.mark.parametrize("n", [257, 2999])
def test_the_factorisations_by_slices_that_a_gpu_uses(xp, n):
    from xcanon._backend.jax import linalg

    x = normal(2, n, 32)
    x[1, :, 3:] = x[1, :, :1] * (np.arange(29) % 2)  # of rank 3, with columns of zeros
    be, x = backend_of(xp.array(x)), xp.stored(x / n**0.5)
    upper = xp(linalg._triangle_by_slices, x)
    assert_array_equal(upper, np.triu(upper))
    close(upper.mT @ upper, x.mT @ x, xp.floor)
    values, vectors = xp(lambda wide: linalg._wide_svd_by_slices(be, wide), x.mT)
    close(values, np.linalg.svdvals(x), xp.floor)
    close(vectors.mT @ vectors, np.broadcast_to(np.eye(32), (2, 32, 32)), xp.floor)
    images = x.mT @ vectors
    close(images.mT @ images, np.eye(32) * values[:, None] ** 2, xp.floor)
    close(images @ vectors.mT, x.mT, xp.floor)


@pytest.mark.parametrize("total", [5, 150])
def test_the_larger_chunks_of_a_gpu_recompute_the_flagged_entries(xp, total):
    flags, x = np.arange(total) % 3 != 1, xp.stored(normal(total))
    in_chunks = partial(jax_batches._in_chunks_of, min(total, 64), lambda x: 2 * x)
    found = jax.jit(in_chunks)(-x, flags, (x,), ())
    assert_array_equal(found, np.where(flags, 2 * x, -x))


SHARDED = """
import os
os.environ["JAX_PLATFORMS"] = "cpu"
import jax, numpy as np, xcanon as xc
jax.config.update("jax_num_cpu_devices", 4)

x = np.random.default_rng(0).standard_normal((8, 12, 2), np.float32)
x[1, :, 0] = 0  # singular
x[2, :, 1] = x[2, :, 0] + x[2, :, 1] / 100  # takes a second pass
x[6, -2] = x[6, -1]  # tied
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "sets"), jax.P("sets"))
there = jax.device_put(x, sharding)

def check(found, expected, sharding=sharding):
    assert found.sharding.is_equivalent_to(sharding, found.ndim), found.sharding
    np.testing.assert_allclose(found, expected, atol=2e-3)

check(xc.canonical_form(there), xc.canonical_form(x))

# Six data sets can be shared along only one axis of this mesh.
square = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("sets", "other"))
there = jax.device_put(x[1:7], jax.NamedSharding(square, jax.P("sets")))
check(jax.jit(jax.vmap(xc.canonical_form))(there), xc.canonical_form(x[1:7]), there.sharding)

def loss(x):
    z = xc.whiten(x)
    return (z[:, 0] ** 2).sum(), z

explicit = jax.NamedSharding(jax.make_mesh((4,), ("sets",)), jax.P("sets"))
gradient, z = jax.jit(jax.grad(loss, has_aux=True))(jax.device_put(x, explicit))
check(z, xc.whiten(x))
step = np.zeros(x.shape)
step[7, 3, 1] = 1e-6
slope = (loss(x + step)[0] - loss(x - step)[0]) / 2e-6
assert gradient.sharding.spec[0] == "sets"
assert abs(np.asarray(gradient)[7, 3, 1] - slope) < 1e-4, slope
"""


def test_a_sharded_batch_stays_sharded(xp, tmp_path, monkeypatch):
    """XLA writes out every program that it compiles, those of an eager call included."""
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text")
    run(SHARDED)
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert sum("gesdd" in text for text in programs) == 3  # each call has a fallback
    for text in programs:
        assert not re.findall("all-gather|all-to-all|collective-permute", text)
        assert not re.findall(r"f32\[.* all-reduce\(", text)


PART_OF_A_MESH = """
import os
os.environ["JAX_PLATFORMS"] = "cpu"
import jax, numpy as np, xcanon as xc
jax.config.update("jax_num_cpu_devices", 4)

x = np.random.default_rng(0).standard_normal((24_002, 32, 4), np.float32)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("sets", "other"))
found = jax.jit(xc.whiten)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("sets"))))
np.testing.assert_allclose(found, xc.whiten(x), atol=1e-4)
"""


def test_a_batch_of_several_blocks_on_one_axis_of_a_mesh(xp):
    run(PART_OF_A_MESH)


OVERLAPPING = """
import os
os.environ["JAX_PLATFORMS"] = "cpu"
import jax, numpy as np
from xcanon._backend.jax.batches import _in_blocks
jax.config.update("jax_num_cpu_devices", 4)

sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "sets"), jax.P("sets"))
double = lambda block, _: jax.lax.with_sharding_constraint(2 * block, sharding)
x = np.arange(76.0).reshape(19, 4)
np.testing.assert_array_equal(jax.jit(lambda x: _in_blocks(double, 8, x, ()))(x), 2 * x)
"""


def test_a_last_block_that_is_split_among_devices_lands_in_its_place(xp):
    run(OVERLAPPING)
