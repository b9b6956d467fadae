"""`PopulationClassifier.predict` against scikit-learn's linear discriminant analysis.

Run as a module, this prints the reach of `predict_jointly` and the calibration of `predict_proba`.
"""

import time
from functools import partial

import numpy as np
from scipy.special import softmax

import xcanon as xc

from .harness import Race, Workload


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
