"""Whitening in a training loop and behind a server, beside plain float32 code with no checks."""

from functools import cache, partial
from importlib.util import find_spec

import numpy as np
from scipy import special

import xcanon as xc

from .harness import Race, Workload, same_values


def activations(n, p, dead=0, seed=0):
    """Rows with a mean and units of their own. The last columns of every eight are `dead`."""
    rng = np.random.default_rng(0)
    units, mean = rng.uniform(0.5, 2, p), rng.normal(size=p)
    x = np.random.default_rng(seed + 1).normal(size=(n, p)) * units + mean
    return np.where(np.arange(p) % 8 < 8 - dead, x, 0).astype(np.float32)


def features(n, p, relu, seed=0):
    """`activations`, or a hidden layer's after a ReLU: correlated, with dead and rare columns."""
    if not relu:
        return activations(n, p, seed=seed)
    rng = np.random.default_rng(seed)
    inputs = np.tanh(rng.normal(size=(n, 16)) @ rng.normal(size=(16, 2 * p)) / 2)
    x = inputs @ rng.normal(size=(2 * p, p)) / np.sqrt(p) + rng.normal(-0.8, 1.2, p)
    return np.maximum(x, 0).astype(np.float32)


def ready(function, *arguments):
    import jax

    return partial(lambda call: jax.block_until_ready(call(*arguments)), jax.jit(function))


def gradient(n, p, dead):
    import jax
    import jax.numpy as jnp

    def by_hand(x):
        y = x - x.mean(axis=0)
        covariance = y.T @ y / (n - 1) + (1e-6 * jnp.eye(p, dtype=x.dtype) if dead else 0)
        return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(covariance), y.T, lower=True).T

    x = jnp.asarray(activations(n, p, dead))
    ours, theirs = (
        ready(jax.grad(lambda x, whiten=whiten: (whiten(x) ** 4).sum()), x)
        for whiten in (xc.whiten, by_hand)
    )
    return Race(ours, {"JAX by hand": theirs}, partial(same_values, tolerance=1e-3))


REG_COVAR = 1e-3
"""Large enough for the code by hand to keep a few digits of its gradient after a ReLU."""


def torch_step(n, p, relu):
    import torch

    def by_hand(h, reg_covar):
        y = h - h.mean(dim=0)
        lower = torch.linalg.cholesky(y.T @ y / (n - 1) + reg_covar * torch.eye(p))
        return torch.linalg.solve_triangular(lower, y.T, upper=False).T

    h = torch.from_numpy(features(n, p, relu)).requires_grad_()
    cotangent = torch.from_numpy(activations(n, p, seed=1))

    def step(whiten):
        return torch.autograd.grad(whiten(h, reg_covar=REG_COVAR), h, cotangent)[0]

    peers = {"PyTorch by hand": partial(step, by_hand)}
    return Race(partial(step, xc.whiten), peers, partial(same_values, tolerance=2e-2))


def jax_losses(shrinks):
    """Each task's loss of the features, by xcanon and by hand."""
    import jax
    import jax.numpy as jnp

    def whitened(rows, residuals, df):
        covariance = residuals.T @ residuals / df
        identity = jnp.eye(len(covariance), dtype=rows.dtype)
        if shrinks:  # by Ledoit and Wolf's share
            variances = jnp.diag(covariance)
            unit = residuals / jnp.sqrt(df * jnp.where(variances > 0, variances, 1))
            squares = jnp.sum((unit.T @ unit) ** 2)
            spread = jnp.sum(jnp.sum(unit**2, axis=1) ** 2) - squares / len(residuals)
            share = jnp.minimum(spread / (squares - jnp.sum(variances > 0)), 1)
            covariance = (1 - share) * covariance + share * variances * identity
        lower = jnp.linalg.cholesky(covariance + REG_COVAR * identity)
        return jax.scipy.linalg.solve_triangular(lower, rows.T, lower=True).T

    def whiten(h):
        return whitened(h - h.mean(axis=0), h - h.mean(axis=0), len(h) - 1)

    def cca(h):
        left, right = map(whiten, jnp.split(h, 2, axis=1))
        return jnp.linalg.svdvals(left.T @ right / (len(h) - 1)).sum()

    def episode(posteriors, h):
        support, query = jnp.split(h, 2)
        return jnp.mean(posteriors(support, np.arange(len(support)) % 5, query)[:, 0])

    def posteriors(support, labels, query):
        members = np.eye(5, dtype=np.float32)[labels]
        counts = members.sum(axis=0)
        means = members.T @ support / counts[:, None]
        z = whitened(jnp.concat([means, query]), support - members @ means, len(support) - 5)
        distances = jnp.sum((z[5:, None] - z[:5]) ** 2, axis=-1)
        return jax.nn.softmax(-distances * counts / (counts + 1) / 2)

    options = {"reg_covar": REG_COVAR, "ridge": "auto" if shrinks else 0.0}

    def our_cca(h):
        return xc.canonical_correlations(*jnp.split(h, 2, axis=1), **options).correlations.sum()

    def our_posteriors(support, labels, query):
        return xc.PopulationClassifier.from_samples(support, labels, **options).predict_proba(query)

    return {
        "a whitening layer": (
            lambda h: jnp.mean(jnp.tanh(xc.whiten(h, **options)) * h),
            lambda h: jnp.mean(jnp.tanh(whiten(h)) * h),
        ),
        "deep CCA": (our_cca, cca),
        "a few-shot episode": (partial(episode, our_posteriors), partial(episode, posteriors)),
    }


def jax_step(task, n, p, shrinks, relu, compiling):
    """One step of gradient descent on a last layer, which starts as the identity."""
    import jax
    import jax.numpy as jnp

    x, weight = jnp.asarray(features(n, p, relu)), jnp.eye(p, dtype=jnp.float32)

    def call(loss):
        def step(weight, x):
            value, gradient = jax.value_and_grad(lambda weight: loss(x @ weight))(weight)
            return value, weight - 0.1 * gradient

        def afresh():
            jax.clear_caches()
            return ready(step, weight, x)()

        return afresh if compiling else ready(step, weight, x)

    ours, theirs = map(call, jax_losses(shrinks)[task])
    return Race(ours, {"JAX by hand": theirs}, lambda a, b: same_values(a[0], b[0], 2e-2))


@cache
def fits(n, p):
    """Ours, and by hand: the mean, the whitening matrix, and the map from z to the drops' roots."""
    x = activations(n, p)
    whiten = np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T
    to_drops = whiten.T / np.linalg.norm(whiten, axis=1)
    arrays = x.mean(axis=0, dtype=np.float64), whiten, to_drops
    return xc.fit(x), tuple(np.ascontiguousarray(array, np.float32) for array in arrays)


def whiten_by_hand(fit, new):
    return (new - fit[0]) @ fit[1]


def outliers_by_hand(xp, betainc, n, fit, new):
    z, p = whiten_by_hand(fit, new), new.shape[-1]
    distance = (z * z).sum(axis=-1)
    pvalue = betainc((n - p) / 2, p / 2, 1 / (1 + distance * (n / (n * n - 1))))
    return distance, pvalue, xp.log(pvalue), (z @ fit[2]) ** 2


def outliers(whitener, new):
    found = xc.outliers(whitener, new)
    return found.squared_mahalanobis, found.pvalue, found.log_pvalue, found.drop


def same_scores(ours, theirs):
    for mine, other, tolerance in zip(ours, theirs, (1e-4, 2e-2, 2e-2, 1e-3), strict=True):
        same_values(mine, other, tolerance)


def score(method, rows, n, p, jitted):
    models, new, library = fits(n, p), activations(rows, p, seed=1), (np, special.betainc)
    if jitted:
        import jax

        (models, new), library = (
            jax.device_put((models, new)),
            (jax.numpy, jax.scipy.special.betainc),
        )
    calls, agree = (xc.Whitener.whiten, whiten_by_hand), partial(same_values, tolerance=1e-4)
    if method == "outliers":
        calls, agree = (outliers, partial(outliers_by_hand, *library, n)), same_scores
    bind = ready if jitted else partial
    ours, theirs = (bind(call, model, new) for call, model in zip(calls, models, strict=True))
    return Race(ours, {f"{'JAX' if jitted else 'NumPy'} by hand": theirs}, agree)


WORKLOADS = [
    Workload(
        f"training, JAX, gradient of whiten, {n:,} x {p}{', dead columns' * dead}, float32",
        partial(gradient, n, p, dead),
        headline=(n, p) == (1024, 256),
    )
    for n, p in [(1024, 256), (512, 128), (768, 256), (4096, 256), (2048, 512)]
    for dead in (0, 1)
] + [
    Workload(
        f"training, {'JAX, ' * jitted}{method} of {rows:,} against {n:,} x {p:,}, float32",
        partial(score, method, rows, n, p, jitted),
        headline=p == 1024,
    )
    for n, p in [(8000, 1024), (6000, 768), (12_000, 1536)]
    for jitted in (False, True)
    for method in ("Whitener.whiten", "outliers")
    for rows in (1, 2000)
]
WORKLOADS += [
    Workload(
        f"training, JAX, {'compiling' if compiling else 'running'} the step of {task}"
        f"{', shrunk' * shrinks}, {n:,} x {p}{', after a ReLU' * relu}, float32",
        partial(jax_step, task, n, p, shrinks, relu, compiling),
    )
    for task, n, p, shrinks in [
        ("a whitening layer", 512, 128, False),
        ("a whitening layer", 1024, 256, False),
        ("a whitening layer", 512, 128, True),
        ("a whitening layer", 64, 2048, False),
        ("deep CCA", 512, 128, False),
        ("a few-shot episode", 400, 64, False),
        ("a few-shot episode", 100, 64, True),
    ]
    for relu, compiling in [(False, True), (False, False), (True, False)]
]
WORKLOADS += [
    Workload(
        f"training, PyTorch, gradient of whiten, {n:,} x {p}{', after a ReLU' * relu}, float32",
        partial(torch_step, n, p, relu),
    )
    for n, p in [(256, 128), (512, 256), (1024, 512), (1024, 768)]
    for relu in (False, True)
    if find_spec("torch")
]
