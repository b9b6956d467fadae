"""W, D² and the manifold classifier on the CPU, in float64 with default options."""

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
from .harness import Race, Workload, assert_close

jax.config.update("jax_enable_x64", True)

METHODS = {"Cholesky": by_hand.cholesky, "QR": by_hand.qr}


def normal(shape):
    return np.random.default_rng(0).standard_normal(shape)


def on_jax(method, x):
    compiled, x = jax.jit(partial(method, jax.numpy)), jax.numpy.asarray(x)
    return lambda: compiled(x).block_until_ready()


def form(*shape, by_hand_too=True):
    x, peers = normal(shape), {}
    if x.ndim == 2:
        peers["scikit-learn PCA"] = lambda: PCA(whiten=True).fit_transform(x)
    for name, method in METHODS.items() if by_hand_too else ():
        peers[f"NumPy {name}"] = partial(method, np, x)
        if x.ndim == 3:
            peers[f"JAX {name}"] = on_jax(method, x)
        if x.ndim == 3 and importlib.util.find_spec("torch"):
            import torch

            peers[f"PyTorch {name}"] = partial(method, torch, torch.from_numpy(x))
    agree = partial(by_hand.same_span, tolerance=1e-9)
    return Race(partial(xc.canonical_form, x), peers, agree, copy=x.copy)


def distances(n, p):
    x = normal((n, p))

    def by_cdist():
        white = by_hand.cholesky(np, x)
        return cdist(white, white, "sqeuclidean")

    peers = {
        "whiten, euclidean_distances": lambda: euclidean_distances(
            by_hand.cholesky(np, x), squared=True
        ),
        "whiten, SciPy cdist": by_cdist,
    }
    agree = partial(assert_close, tolerance=1e-9)
    return Race(partial(xc.squared_distances, x), peers, agree, copy=partial(np.ones, (n, n)))


def predict(n, p, c, r):
    rng = np.random.default_rng(0)
    axes, labels = by_hand.manifold_problem(rng, c, p, r), np.arange(n) % c
    x = normal((n, p)) + np.einsum("npr,nr->np", axes[labels], 30 * rng.standard_normal((n, r)))
    qda = QuadraticDiscriminantAnalysis().fit(x, labels)
    peers = {
        "NumPy, one manifold at a time": partial(by_hand.one_manifold_at_a_time, np, x, axes),
        "scikit-learn QDA": partial(qda.predict, x),
    }
    # QDA estimates its classes, so it may differ on the few rows near the origin.
    agree = partial(by_hand.same_labels, share=0.002)
    return Race(partial(xc.ManifoldClassifier(axes).predict, x), peers, agree, copy=x.copy)


def form_workload(shape, target=None):
    size = f"{shape[0]:,} x " + (
        f"{shape[1]}" if len(shape) == 2 else f"({shape[1]:,} x {shape[2]})"
    )
    return Workload(f"W, {size}", partial(form, *shape), target)


def distance_workload(n, p, target=None):
    return Workload(f"D², {n:,} x {p}", partial(distances, n, p), target)


def predict_workload(n, p, c, r, target=None):
    name = f"predict, {n:,} x {p}, {c} manifolds of dimension {r}"
    return Workload(name, partial(predict, n, p, c, r), target)


def small_workload(n, p, target=None):
    return Workload(f"W, one {n} x {p}", partial(form, n, p, by_hand_too=False), target)


WORKLOADS = [
    form_workload((1_000_000, 32), 1.5),
    form_workload((100_000, 32, 4), 2.5),
    form_workload((10_000, 100, 16), 1.3),
    distance_workload(6_000, 16, 1.5),
    predict_workload(100_000, 64, 32, 4, 6),
    small_workload(50, 4, 2),
    *map(form_workload, [(700_000, 25), (500_000, 50), (4_000_000, 5)]),
    *map(form_workload, [(80_000, 27, 5), (150_000, 20, 3), (3_000, 32, 4)]),
    *map(form_workload, [(8_000, 90, 19), (2_000, 300, 24), (100, 10_000, 10)]),
    distance_workload(5_003, 11),
    distance_workload(4_000, 40),
    predict_workload(150_000, 48, 24, 3),
    predict_workload(60_000, 80, 40, 6),
    small_workload(80, 6),
]
