"""Whitening in a training loop and behind a server, beside plain float32 code with no checks."""

from functools import cache, partial

import numpy as np
from scipy import special

import xcanon as xc

from .harness import Race, Workload, assert_close


def activations(n, p, dead=0, seed=0):
    """Rows with a mean and units of their own. The last columns of every eight are `dead`."""
    rng = np.random.default_rng(0)
    units, mean = rng.uniform(0.5, 2, p), rng.normal(size=p)
    x = np.random.default_rng(seed + 1).normal(size=(n, p)) * units + mean
    return np.where(np.arange(p) % 8 < 8 - dead, x, 0).astype(np.float32)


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
    return Race(ours, {"JAX by hand": theirs}, partial(assert_close, tolerance=1e-3))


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
        assert_close(mine, other, tolerance)


def score(method, rows, n, p, jitted):
    models, new, library = fits(n, p), activations(rows, p, seed=1), (np, special.betainc)
    if jitted:
        import jax

        (models, new), library = (
            jax.device_put((models, new)),
            (jax.numpy, jax.scipy.special.betainc),
        )
    calls, agree = (xc.Whitener.whiten, whiten_by_hand), partial(assert_close, tolerance=1e-4)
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
