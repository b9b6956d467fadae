"""`PopulationClassifier` against scikit-learn's LDA, and a fit and its scores by hand.

Run as a module, this prints the reach of `predict_jointly` and the calibration of `predict_proba`.
"""

import time
from functools import cache, partial

import numpy as np
from scipy.special import softmax

import xcanon as xc

from .harness import Race, Workload, same_values


def predict(n, p, c, *, dtype=np.float64, trained=20_000, unequal=False):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    rng = np.random.default_rng(0)
    means, mixing = 3 * rng.normal(size=(c, p)) / p**0.5, np.eye(p) + rng.normal(size=(p, p)) / p

    def sample(groups):
        return ((means[groups] + rng.normal(size=(len(groups), p))) @ mixing + 5).astype(dtype)

    groups = rng.integers(c, size=trained) if unequal else np.arange(trained) % c
    x, new = sample(groups), sample(rng.integers(c, size=n))
    ours = xc.PopulationClassifier.from_samples(x, groups)
    theirs = LinearDiscriminantAnalysis(priors=np.full(c, 1 / c)).fit(x, groups)

    def agree(mine, other):
        # The two rules are the same only for equal groups, and then only up to rounding.
        allowed = 1e-3 if unequal else 1e-5
        assert np.mean(mine != other) <= allowed, f"{np.sum(mine != other)} labels differ"

    return Race(lambda: ours.predict(new), {"scikit-learn LDA": lambda: theirs.predict(new)}, agree)


@cache
def embeddings(n=8000, p=1024, c=100):
    """Labelled float32 rows, in classes of unequal sizes, and 2,000 new rows."""
    rng = np.random.default_rng(0)
    groups = rng.integers(c, size=n + 2000)
    x = (0.3 * rng.normal(size=(c, p))[groups] + rng.normal(size=(n + 2000, p))).astype(np.float32)
    return x[:n], groups[:n], x[n:]


def fit_by_hand(x, groups):
    """The whitening matrix, the whitened means, their squares and the weights. No checks."""
    members = (groups == np.arange(groups.max() + 1)[:, None]).astype(x.dtype)
    counts = members.sum(axis=1)
    means = members @ x / counts[:, None]
    residuals = x - means[groups]
    whiten = np.linalg.inv(np.linalg.cholesky(residuals.T @ residuals / (len(x) - len(means)))).T
    means = means @ whiten
    return whiten, means, np.vecdot(means, means), 1 / (1 + 1 / counts)


def squared_distances_by_hand(fit, new):
    whiten, means, squares, weights = fit
    z = new @ whiten
    return ((z * z).sum(axis=1)[:, None] - 2 * (z @ means.T) + squares) * weights


def predict_by_hand(fit, new):
    return squared_distances_by_hand(fit, new).argmin(axis=1)


def from_samples():
    x, groups, new = embeddings()

    def agree(ours, theirs):
        same_values(ours.squared_distances(new), squared_distances_by_hand(theirs, new), 1e-4)

    peers = {"NumPy by hand": partial(fit_by_hand, x, groups)}
    return Race(partial(xc.PopulationClassifier.from_samples, x, groups), peers, agree)


def score(method, rows, *, jitted=False):
    x, groups, new = embeddings()
    fits, new = (
        (xc.PopulationClassifier.from_samples(x, groups), fit_by_hand(x, groups)),
        new[:rows],
    )
    by_hand = {"squared_distances": squared_distances_by_hand, "predict": predict_by_hand}[method]
    calls, library = [getattr(xc.PopulationClassifier, method), by_hand], "NumPy"
    if jitted:
        import jax

        (fits, new), library = jax.device_put((fits, new)), "JAX"
        calls = [
            lambda *given, call=call: call(*given).block_until_ready()
            for call in map(jax.jit, calls)
        ]
    ours, theirs = (partial(call, fit, new) for call, fit in zip(calls, fits, strict=True))
    return Race(ours, {f"{library} by hand": theirs}, partial(same_values, tolerance=1e-4))


def score_workloads(*, jitted):
    return [
        Workload(
            f"{'JAX, ' * jitted}populations, {method} of {rows:,} x 1,024, 100 classes, float32",
            partial(score, method, rows, jitted=jitted),
            headline=True,
        )
        for method in ("squared_distances", "predict")
        for rows in (1, 2000)
    ]


WORKLOADS = [
    Workload(
        "populations, 1,000,000 x 32, 10 classes", partial(predict, 10**6, 32, 10), headline=True
    ),
    Workload(
        "populations, 1,000,000 x 32, 10 unequal classes",
        partial(predict, 10**6, 32, 10, unequal=True),
    ),
    Workload(
        "populations, 1,000,000 x 32, 10 classes, float32",
        partial(predict, 10**6, 32, 10, dtype=np.float32),
    ),
    Workload("populations, 1,000,000 x 4, 3 classes", partial(predict, 10**6, 4, 3, trained=300)),
    Workload("populations, 100,000 x 256, 10 classes", partial(predict, 10**5, 256, 10)),
    Workload(
        "populations, fit of 8,000 x 1,024, 100 classes, float32", from_samples, headline=True
    ),
    *score_workloads(jitted=False),
    *score_workloads(jitted=True),
]


def joint_reach(trials=10):
    """25 new rows among three populations at the corners of a triangle of side 2σ."""
    print(f"{'p':>3} {'count':>6} {'proved':>7} {'median s':>9} {'worst s':>8}")
    for p, count in [(2, 5), (4, 1), (4, 5), (4, 50), (10, 5), (10, 50)]:
        truth = np.array([[-1, 0], [1, 0], [0, 3**0.5]]) @ np.eye(2, p)
        times, proved = [], 0
        for rng in map(np.random.default_rng, range(trials)):
            means = truth + rng.normal(size=(3, p)) / count**0.5
            x = truth[rng.integers(3, size=25)] + rng.normal(size=(25, p))
            classifier = xc.PopulationClassifier(means, covariance=np.eye(p), counts=[count] * 3)
            start = time.perf_counter()
            proved += bool(classifier.predict_jointly(x).optimal)
            times.append(time.perf_counter() - start)
        print(f"{p:3} {count:6} {proved:4}/{trials} {np.median(times):9.2f} {max(times):8.2f}")


def calibration(fits=4000, rows=100):
    """How often a stated chance of 0.85 to 0.95 comes true, for two classes 2σ apart.

    Under "flat" the observed means are 2σ apart and the true ones are drawn around them, as a flat
    prior has it. Under "fixed" the true means are 2σ apart. "Plug-in" is the posterior of LDA.
    """
    columns = [f"{means} {kind}" for means in ("flat", "fixed") for kind in ("known", "t")]
    print(f"{'p':>3} {'count':>6}", *(f"{name:>14}" for name in [*columns, "fixed plug-in"]))
    for p, count in [(5, 5), (5, 10), (5, 25), (5, 100), (20, 15), (20, 40), (20, 100)]:
        rng, shares = np.random.default_rng(0), []
        groups, apart = np.repeat([0, 1], count), np.array([[0], [2]]) * np.eye(1, p)
        noise = rng.normal(size=(fits, 2, count, p))
        truth, new = np.arange(rows) % 2, rng.normal(size=(fits, rows, p))
        for shift in (noise.mean(axis=2), np.zeros((fits, 2, p))):
            means = apart - shift
            x = (means[:, :, None] + noise).reshape(fits, -1, p)
            for covariance in (np.eye(p), None):
                fit = xc.PopulationClassifier.from_samples(x, groups, covariance=covariance)
                shares.append(come_true(fit.predict_proba(means[:, truth] + new), truth))
        fit = xc.PopulationClassifier.from_samples(x, groups, ridge=0)
        squares = fit.squared_distances(apart[truth] + new) * (1 + 1 / count)
        shares.append(come_true(softmax(-squares / 2, axis=-1), truth))
        print(f"{p:3} {count:6}", *(f"{share:14.3f}" for share in shares))


def come_true(stated, truth):
    near = np.abs(stated.max(axis=-1) - 0.9) < 0.05
    return np.mean((stated.argmax(axis=-1) == truth)[near])


if __name__ == "__main__":
    joint_reach()
    calibration()
