"""W, D² and the manifold classifier on the CPU, with default options."""

import importlib.util
from functools import partial

import jax
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.metrics.pairwise import euclidean_distances

import xcanon as xc

from . import by_hand
from .harness import TOLERANCE, Race, Workload, same_values

jax.config.update("jax_enable_x64", True)

METHODS = {"Cholesky": by_hand.cholesky, "QR": by_hand.qr}


def normal(shape, dtype):
    return np.random.default_rng(0).standard_normal(shape, dtype)


def on_jax(method, x):
    compiled, x = jax.jit(partial(method, jax.numpy)), jax.numpy.asarray(x)
    return lambda: compiled(x).block_until_ready()


def by_hand_peers(x, methods):
    peers = {}
    for name in methods:
        peers[f"NumPy {name}"] = partial(METHODS[name], np, x)
        if x.ndim == 3:
            peers[f"JAX {name}"] = on_jax(METHODS[name], x)
        if (x.ndim == 3 or name == "QR") and importlib.util.find_spec("torch"):
            import torch

            peers[f"PyTorch {name}"] = partial(METHODS[name], torch, torch.from_numpy(x))
    return peers


def form_race(x, peers, agree=by_hand.same_span):
    agree = partial(agree, tolerance=TOLERANCE[x.dtype.name])
    return Race(partial(xc.canonical_form, x), peers, agree, copy=x.copy)


def form(shape, dtype, methods=tuple(METHODS)):
    x = normal(shape, dtype)
    pca = {"scikit-learn PCA": lambda: PCA(whiten=True).fit_transform(x)} if x.ndim == 2 else {}
    return form_race(x, pca | by_hand_peers(x, methods))


def ill_conditioned(shape, condition):
    """Only QR is as accurate here."""
    p = shape[-1]
    rotation = np.linalg.qr(normal((p, p), "float64"))[0]
    x = normal(shape, "float64") @ (np.logspace(0, -np.log10(condition), p)[:, None] * rotation)
    return form_race(x, by_hand_peers(x, ["QR"]))


def some_singular(shape, every):
    """Cholesky fails here. QR invents an axis for the singular, so only the others can agree."""
    x = normal(shape, "float64")
    x[::every, :, -1] = x[::every, :, 0] - x[::every, :, 1]

    def agree(ours, theirs, tolerance):
        assert not ours[::every, :, -1].any()
        by_hand.same_span(ours[1:every], theirs[1:every], tolerance)

    return form_race(x, by_hand_peers(x, ["QR"]), agree)


def one_hot(n, p):
    """Indicators of every level, which sum to 1. Cholesky fails, and QR invents a last axis."""
    x = np.eye(p)[np.random.default_rng(0).integers(0, p, n)]

    def agree(ours, theirs, tolerance):
        by_hand.same_span(ours, theirs[:, :-1], tolerance)

    return form_race(x, by_hand_peers(x, ["QR"]), agree)


def distances(n, p, dtype):
    x = normal((n, p), dtype)
    white = partial(by_hand.cholesky, np, x)
    peers = {
        "whiten, euclidean_distances": lambda: euclidean_distances(white(), squared=True),
        "whiten, SciPy cdist": lambda: cdist(*[white()] * 2, "sqeuclidean"),
    }
    agree = partial(same_values, tolerance=TOLERANCE[dtype])
    fill = partial(np.ones, (n, n), dtype)
    return Race(partial(xc.squared_distances, x), peers, agree, copy=fill)


def on_manifolds(n, p, c, r, dtype):
    """Noisy rows on random subspaces, their labels, and the subspaces' axes."""
    rng = np.random.default_rng(0)
    axes, x = by_hand.manifold_problem(rng, c, p, r).astype(dtype), normal((n, p), dtype)
    for j in range(c):
        x[j::c] += 30 * rng.standard_normal((len(x[j::c]), r), dtype) @ axes[j].T
    return x, np.arange(n) % c, axes


def predict(n, p, c, r, dtype):
    x, labels, axes = on_manifolds(n, p, c, r, dtype)
    peers = {
        "NumPy, one manifold at a time": partial(by_hand.one_manifold_at_a_time, np, x, axes),
        "scikit-learn QDA": partial(QuadraticDiscriminantAnalysis().fit(x, labels).predict, x),
    }
    # QDA estimates its classes, so it may differ on the few rows near the origin.
    agree = partial(by_hand.same_labels, share=0.002)
    return Race(partial(xc.ManifoldClassifier(axes).predict, x), peers, agree, copy=x.copy)


def _workload(name, build, headline, dtype):
    name = name if dtype == "float64" else f"{name}, {dtype}"
    return Workload(name, partial(*build, dtype=dtype), headline)


def form_name(shape):
    rest = f"{shape[1]}" if len(shape) == 2 else f"({shape[1]:,} x {shape[2]})"
    return f"W, {shape[0]:,} x {rest}"


def form_workload(shape, headline=False, dtype="float64"):
    return _workload(form_name(shape), (form, shape), headline, dtype)


def small_workload(n, p, headline=False, dtype="float64"):
    return _workload(f"W, one {n} x {p}", (partial(form, methods=()), (n, p)), headline, dtype)


def distance_workload(n, p, headline=False, dtype="float64"):
    return _workload(f"D², {n:,} x {p}", (distances, n, p), headline, dtype)


def predict_workload(n, p, c, r, headline=False, dtype="float64"):
    name = f"predict, {n:,} x {p}, {c} manifolds of dimension {r}"
    return _workload(name, (predict, n, p, c, r), headline, dtype)


def core_workloads(dtype):
    return [
        form_workload((1_000_000, 32), headline=True, dtype=dtype),
        form_workload((100_000, 32, 4), headline=True, dtype=dtype),
        form_workload((10_000, 100, 16), headline=True, dtype=dtype),
        distance_workload(6_000, 16, headline=True, dtype=dtype),
        predict_workload(100_000, 64, 32, 4, headline=True, dtype=dtype),
        small_workload(50, 4, headline=True, dtype=dtype),
    ]


WORKLOADS = [
    *core_workloads("float64"),
    *core_workloads("float32"),
    Workload(
        "W, 1,000,000 x 32, condition 1e4",
        partial(ill_conditioned, (1_000_000, 32), 1e4),
        headline=True,
    ),
    Workload(
        "W, 100,000 x (32 x 4), 1% singular",
        partial(some_singular, (100_000, 32, 4), 100),
        headline=True,
    ),
    # Neighbouring shapes
    Workload("W, 1,000,000 x 32, singular", partial(one_hot, 1_000_000, 32)),
    distance_workload(5_003, 11),
    distance_workload(4_000, 40),
    predict_workload(150_000, 48, 24, 3),
    predict_workload(60_000, 80, 40, 6),
    small_workload(80, 6),
]
