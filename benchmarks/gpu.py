"""Workloads on CuPy, beside the same jobs by hand in CuPy and, if they are there, JAX and PyTorch.

backends/cupy/check.py runs them: timed on a GPU, and counted at toy sizes on the emulator.
"""

import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np

import xcanon as xc

from . import by_hand
from .harness import TOLERANCE, Race, Workload, ms, run, same_values
from .jobs.job import finished

TOY_SCALE = 2e-4
EMULATED = "cupy_on_cpu" in sys.modules


class Peer(NamedTuple):
    xp: Any
    send: Callable  # a CuPy array, to this library
    compile: Callable = lambda function: function
    wait: Callable = lambda result: result  # beyond what synchronising the device waits for
    release: Callable = lambda: None  # cached memory


def _sender(xp):
    return lambda x: xp.from_dlpack(x.get() if EMULATED else cupy.ascontiguousarray(x))


def _peers():
    """The libraries that can use the card. Beside the emulator, they use the CPU."""
    peers = {
        "CuPy": Peer(cupy, lambda x: x, release=cupy.get_default_memory_pool().free_all_blocks)
    }
    with suppress(ImportError):
        import jax

        if EMULATED or jax.default_backend() == "gpu":
            jax.config.update("jax_enable_x64", True)
            jax.config.update("jax_default_matmul_precision", "highest")
            peers["JAX"] = Peer(jax.numpy, _sender(jax.numpy), jax.jit, jax.block_until_ready)
    with suppress(ImportError):
        import torch

        if EMULATED or torch.cuda.is_available():
            peers["PyTorch"] = Peer(torch, _sender(torch), release=torch.cuda.empty_cache)
    return peers


PEERS = _peers()


def in_library(peer, method, *arguments):
    """`finished`, for ``method(namespace, *arguments)`` on arrays that the peer has."""
    compiled = peer.compile(partial(method, peer.xp))
    return finished(lambda: peer.wait(compiled(*arguments)))


def corner(array, rows=50):
    """The first rows of any library's array, on the host."""
    array = array[:rows]
    if isinstance(array, cupy.ndarray):
        return array.get()
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


# Two outputs of SplitMix64, through the Box-Muller transform. The emulator has no cupy.random.
_fill_normal = cupy.ElementwiseKernel(
    "uint64 seed",
    "T x",
    "x = sqrt(-2 * log(uniform(seed + 2ull * i))) * cos(2 * M_PI * uniform(seed + 2ull * i + 1))",
    "fill_normal",
    preamble="""
    __device__ double uniform(unsigned long long index) {
        unsigned long long z = (index + 1) * 0x9e3779b97f4a7c15ull;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
        z = (z ^ z >> 27) * 0x94d049bb133111ebull;
        return (((z ^ z >> 31) >> 12) + 0.5) / (1ull << 52);
    }""",
)


def normal(shape, dtype, seed=0):
    return _fill_normal(np.uint64(seed << 40), cupy.empty(shape, dtype))


def form(*shape, dtype):
    x, peers, share = normal(shape, dtype), {}, {}
    for library, peer in PEERS.items():
        data = peer.send(x)
        peers[f"{library} Cholesky"] = in_library(peer, by_hand.cholesky, data)
        if x.ndim == 3:  # Q is formed one matrix at a time, so a share of the batch will do
            data = data[:2000]
            share[f"{library} QR"] = len(data) / len(x)
        peers[f"{library} QR"] = in_library(peer, by_hand.qr, data)

    def agree(ours, theirs):
        by_hand.same_span(corner(ours), corner(theirs), TOLERANCE[dtype])

    return Race(finished(xc.canonical_form, x), peers, agree, share, finished(x.copy))


def by_products(xp, z):
    squares = (z * z).sum(1)
    return xp.sqrt(abs(squares[:, None] + squares - 2 * z @ z.T))


def distances(n, p, *, dtype):
    """The peers start from whitened data, and give the distances' roots as `torch.cdist` does."""
    x = normal((n, p), dtype)
    white = by_hand.cholesky(cupy, x)
    peers = {"CuPy by hand": finished(by_products, cupy, white)}
    if torch := PEERS.get("PyTorch"):
        peers = {"torch.cdist": finished(torch.xp.cdist, *[torch.send(white)] * 2)}

    def agree(ours, theirs):
        same_values(corner(ours), corner(theirs) ** 2, TOLERANCE[dtype])

    fill = finished(cupy.ones, (n, n), dtype)
    return Race(finished(xc.squared_distances, x), peers, agree, copy=fill)


def predict(n, p, c, r, *, dtype):
    axes = cupy.asarray(by_hand.manifold_problem(np.random.default_rng(0), c, p, r), dtype)
    x = normal((n, p), dtype)
    for j in range(c):
        x[j::c] += 3 * normal((len(x[j::c]), r), dtype, seed=1 + j) @ axes[j].T
    loop = by_hand.one_manifold_at_a_time
    peers = {
        f"{library} loop": in_library(peer, loop, peer.send(x), peer.send(axes))
        for library, peer in PEERS.items()
    }

    def agree(ours, theirs):
        by_hand.same_labels(corner(ours, n), corner(theirs, n), 1e-4)

    ours = finished(xc.ManifoldClassifier(axes).predict, x)
    return Race(ours, peers, agree, copy=finished(x.copy))


def permutation_pvalues(xp, x, designs):
    """Pillai's trace by one product for each block of `designs`, ``(n, 2, 1 + resamples)``."""
    (sets, n, p), total = x.shape, designs.shape[-1]
    z = by_hand.cholesky(xp, x).mT.reshape(-1, n)

    def pillai(start, stop):
        products = z @ designs[..., start:stop].reshape(n, -1)
        products *= products
        return products.reshape(sets, 2 * p, -1).sum(1)

    observed = pillai(0, 1)
    hits = sum((pillai(at, at + 250) >= observed).sum(1) for at in range(1, total, 250))
    return (1 + hits) / total


def manovas(sets, n, p, resamples, *, dtype):
    x, groups = normal((sets, n, p), dtype), np.arange(n) % 3
    contrasts = np.linalg.qr(np.eye(3)[groups] - 1 / 3)[0][:, :2]
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(n), (resamples + 1, 1)), axis=1)
    orders[0] = np.arange(n)
    designs = cupy.asarray(np.moveaxis(contrasts[orders], 0, -1), dtype, order="C")
    peers = {
        f"{library} by hand": in_library(peer, permutation_pvalues, *map(peer.send, (x, designs)))
        for library, peer in PEERS.items()
        if library != "JAX"  # which would unroll the loop
    }

    def agree(ours, theirs):  # the permutations differ, by a standard error of at most 0.007
        assert np.abs(corner(ours) - corner(theirs)).max() < 0.03

    def ours():
        return xc.manova(x, groups, n_resamples=resamples, rng=0).permutation_pvalue

    return Race(finished(ours), peers, agree)


_JOBS = [  # the name, the job and its sizes
    ("W, {:,} x ({} x {})", form, (1_000_000, 32, 4)),
    ("W, {:,} x ({} x {})", form, (100_000, 100, 16)),
    ("W, {:,} x {}", form, (20_000_000, 32)),
    ("D², {:,} x {}", distances, (40_000, 16)),
    ("predict, {:,} x {}, {} manifolds", predict, (10_000_000, 64, 32, 4)),
    ("{:,} MANOVAs ({} x {}), {:,} permutations", manovas, (100_000, 60, 5, 9_999)),
]


def workloads(scale=1):
    """The workloads, with `scale` times as many data sets or rows."""
    for name, job, (first, *rest) in _JOBS:
        sizes = max(round(first * scale), 64), *rest
        for dtype in TOLERANCE:
            build = partial(job, *sizes, dtype=dtype)
            yield Workload(f"{name.format(*sizes)}, {dtype}", build)


def _timed(workload):
    for peer in PEERS.values():
        peer.release()
    gc.freeze()  # or each collection between turns takes longer than the turn
    result = run(workload.build(), rounds=3)
    print({name: ms(time) for name, time in result.peers.items()}, flush=True)
    fastest = result.fastest, ms(result.peers[result.fastest]), f"{result.ratio:.1f}x"
    copies = f"{result.ours / result.copy:.1f}" if result.copy else ""
    return ms(result.ours), *fastest, copies, ms(result.first)


def _counted(workload):
    count = sys.modules["cupy_on_cpu"].count
    race = workload.build()
    result = run(race, rounds=1)  # the whole procedure, though its times mean nothing here
    count.clear()
    race.ours()
    return count["launch"], count["sync"], ", ".join(result.peers)


TIMED = ("ms", "Fastest peer", "ms", "Ratio", "Copies", "First call, ms"), _timed
COUNTED = ("Launches", "Synchronisations, with the last wait", "Agrees with"), _counted
