"""`PopulationClassifier.predict` against scikit-learn's linear discriminant analysis."""

from functools import partial

import numpy as np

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
    Workload("populations, 1,000,000 x 32, 10 classes", partial(predict, 10**6, 32, 10), 1.0),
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
