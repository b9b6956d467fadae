"""Workloads on CuPy, beside the same jobs by hand in CuPy, JAX and PyTorch on the same card."""

from functools import partial

import cupy
import jax
import numpy as np
import torch

import xcanon as xc

from . import by_hand
from .harness import TOLERANCE, Race, Workload, assert_close

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest")


def finished(function, *arguments):
    """The call, waiting for the card."""

    def call():
        result = jax.block_until_ready(function(*arguments))
        cupy.cuda.runtime.deviceSynchronize()
        return result

    return call


def corner(array):
    """The first rows of any library's array, on the host."""
    array = array[:50]
    if isinstance(array, torch.Tensor):
        return array.cpu().numpy()
    return array.get() if isinstance(array, cupy.ndarray) else np.asarray(array)


def normal(shape, dtype):
    free_memory()
    return cupy.random.default_rng(0).standard_normal(shape, dtype=dtype)


def free_memory():
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def form(shape, dtype):
    x = normal(shape, dtype)
    cupy.cuda.runtime.deviceSynchronize()
    views = {"CuPy": x, "JAX": jax.numpy.from_dlpack(x), "PyTorch": torch.from_dlpack(x)}
    spaces = {"CuPy": cupy, "JAX": jax.numpy, "PyTorch": torch}
    peers, share = {}, {}
    for library, xp in spaces.items():
        for method in (by_hand.cholesky, by_hand.qr):
            name, data = f"{library} {'QR' if method is by_hand.qr else 'Cholesky'}", views[library]
            if method is by_hand.qr and x.ndim == 3 and library != "JAX":  # a loop over the batch
                data, share[name] = data[:500], 500 / shape[0]
            call = partial(method, xp)
            peers[name] = finished(jax.jit(call) if library == "JAX" else call, data)

    def agree(ours, theirs):
        by_hand.same_span(corner(ours), corner(theirs), TOLERANCE[dtype])

    return Race(finished(xc.canonical_form, x), peers, agree, share, finished(x.copy))


def distances(n, p, dtype):
    x = normal((n, p), dtype)
    white = torch.from_dlpack(by_hand.cholesky(cupy, x))

    def agree(ours, theirs):
        assert_close(corner(ours), corner(theirs) ** 2, TOLERANCE[dtype])

    peers = {"torch.cdist": finished(torch.cdist, white, white)}
    fill = finished(cupy.ones, (n, n), dtype)
    return Race(finished(xc.squared_distances, x), peers, agree, copy=fill)


def predict(n, p, c, r, dtype):
    axes = cupy.asarray(by_hand.manifold_problem(np.random.default_rng(0), c, p, r), dtype)
    x = normal((n, p), dtype)
    for j in range(c):
        x[j::c] += (
            3 * cupy.random.default_rng(j).standard_normal((len(x[j::c]), r), dtype) @ axes[j].T
        )
    loop = by_hand.one_manifold_at_a_time
    peers = {
        "CuPy loop": finished(loop, cupy, x, axes),
        "PyTorch loop": finished(loop, torch, torch.from_dlpack(x), torch.from_dlpack(axes)),
    }

    def agree(ours, theirs):
        by_hand.same_labels(ours.get(), cupy.from_dlpack(theirs).get(), 1e-4)

    return Race(
        finished(xc.ManifoldClassifier(axes).predict, x), peers, agree, copy=finished(x.copy)
    )


def manovas(sets, n, p, resamples, dtype):
    """The peer is one matrix product for each block of permutations, on whitened data."""
    x, groups = normal((sets, n, p), dtype), np.arange(n) % 3
    contrasts = np.linalg.qr(np.eye(3)[groups] - 1 / 3)[0][:, :2]
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(n), (resamples + 1, 1)), axis=1)
    orders[0] = np.arange(n)
    designs = torch.from_dlpack(cupy.asarray(contrasts[orders], dtype))

    def by_hand_in_torch():
        z = by_hand.cholesky(torch, torch.from_dlpack(x)).mT.reshape(-1, n)

        def pillai(designs):
            products = z @ designs.permute(1, 2, 0).reshape(n, -1)
            return products.square_().reshape(sets, 2 * p, -1).sum(1)

        observed = pillai(designs[:1])
        hits = sum((pillai(block) >= observed).sum(1) for block in designs[1:].split(250))
        return (1 + hits) / (1 + resamples)

    def agree(ours, theirs):  # the permutations differ, by a standard error of at most 0.007
        assert np.abs(corner(ours) - corner(theirs)).max() < 0.03

    def ours():
        return xc.manova(x, groups, n_resamples=resamples, rng=0).permutation_pvalue

    return Race(finished(ours), {"PyTorch by hand": finished(by_hand_in_torch)}, agree)


WORKLOADS = [
    Workload(f"{name}, {dtype}", partial(*build, dtype), target)
    for name, build, target in [
        ("W, 1,000,000 x (32 x 4)", (form, (1_000_000, 32, 4)), 3),
        ("W, 100,000 x (100 x 16)", (form, (100_000, 100, 16)), 3),
        ("W, 20,000,000 x 32", (form, (20_000_000, 32)), 1),
        ("D², 40,000 x 16", (distances, 40_000, 16), 1.5),
        ("predict, 10,000,000 x 64, 32 manifolds", (predict, 10_000_000, 64, 32, 4), 3),
        ("100,000 MANOVAs, 9,999 permutations", (manovas, 100_000, 60, 5, 9_999), None),
    ]
    for dtype in ("float32", "float64")
]
