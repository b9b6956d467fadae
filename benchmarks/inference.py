"""Tests over many data sets, beside SciPy, statsmodels and pingouin."""

from functools import partial

import numpy as np
from scipy import stats

import xcanon as xc

from .harness import Race, Workload, same_values

GROUPS = np.arange(60) % 3


def data_sets(count):
    return np.random.default_rng(0).standard_normal((count, 60, 5))


def permutation_manova(*, covariates=0):
    x, part = data_sets(2000), 200
    z = np.random.default_rng(1).standard_normal((60, covariates))
    reduced = np.c_[np.ones(60), z]
    outside = np.eye(60) - reduced @ np.linalg.pinv(reduced)
    effect = np.linalg.qr(outside @ (GROUPS[:, None] == [0, 1]))[0]

    def by_scipy():
        residuals = outside @ x[:part]

        def pillai(rows, axis):
            """For many orders of the rows and all data sets at once."""
            y = residuals[:, rows]
            y = outside @ y if covariates else y
            among = effect.T @ y
            return np.sum(among.mT * np.linalg.solve(y.mT @ y, among.mT), axis=(-2, -1)).T

        return stats.permutation_test(
            (np.arange(60),),
            pillai,
            permutation_type="pairings",
            vectorized=True,
            n_resamples=999,
            batch=50,
            alternative="greater",
            rng=0,
        )

    def agree(ours, theirs):
        same_values(ours.statistic[:part], theirs.statistic, 1e-10)
        same_values(ours.permutation_pvalue[:part], theirs.pvalue, 0.1)  # other permutations

    ours = partial(xc.manova, x, GROUPS, covariates=z, n_resamples=999, rng=0)
    name = "SciPy permutation_test"
    return Race(ours, {name: by_scipy}, agree, {name: part / len(x)})


def parametric_manova(test, row):
    from statsmodels.multivariate.manova import MANOVA

    x, part = data_sets(2000), 40
    design = np.c_[np.ones(60), GROUPS[:, None] == [1, 2]]
    hypothesis = [("groups", np.eye(3)[1:])]

    def loop():
        tables = (MANOVA(one, design).mv_test(hypothesis)["groups"]["stat"] for one in x[:part])
        return [table.loc[row, "Pr > F"] for table in tables]

    return Race(
        lambda: xc.manova(x, GROUPS, test=test).pvalue,
        {"statsmodels loop": loop},
        lambda ours, theirs: same_values(ours[:part], theirs, 1e-8),
        {"statsmodels loop": part / len(x)},
    )


def factorial_table():
    import pandas as pd
    from statsmodels.multivariate.manova import MANOVA

    x, part = data_sets(2000), 20
    a, b = np.random.default_rng(1).integers(0, [[3], [2]], (2, 60))
    data = pd.DataFrame({"a": a, "b": b}).astype(str)
    of_a, of_b = a[:, None] == [1, 2], b[:, None] == 1
    design = np.c_[np.ones(60), of_a, of_b, of_a * of_b]

    def type_2(before, own):
        """statsmodels has no type 2, so it gets the hypothesis as a matrix, made once."""
        basis = np.linalg.qr(design[:, before + own])[0]
        return basis[:, len(before) :].T @ design

    terms = {"a": ([0, 3], [1, 2]), "b": ([0, 1, 2], [3]), "a:b": ([0, 1, 2, 3], [4, 5])}
    hypotheses = [(name, type_2(*columns)) for name, columns in terms.items()]

    def loop():
        tables = (MANOVA(one, design).mv_test(hypotheses) for one in x[:part])
        return [[one[t]["stat"].loc["Pillai's trace", "Pr > F"] for t in terms] for one in tables]

    return Race(
        lambda: xc.linear_model(x, "a * b", data).anova().pvalue,
        {"statsmodels loop": loop},
        lambda ours, theirs: same_values(ours[:part], theirs, 1e-8),
        {"statsmodels loop": part / len(x)},
    )


def henze_zirkler():
    import pingouin

    x = np.random.default_rng(0).standard_normal((5000, 3))
    return Race(
        lambda: xc.henze_zirkler(x).pvalue,
        {"pingouin": lambda: pingouin.multivariate_normality(x).pval},
        partial(same_values, tolerance=1e-8),
    )


WORKLOADS = [
    Workload("MANOVA, 2,000 x (60 x 5), 999 permutations", permutation_manova, headline=True),
    Workload(
        "MANOVA, 2,000 x (60 x 5), 999 permutations, 3 covariates",
        partial(permutation_manova, covariates=3),
    ),
    Workload(
        "MANOVA, 2,000 x (60 x 5), Pillai's F",
        partial(parametric_manova, "pillai", "Pillai's trace"),
        headline=True,
    ),
    Workload(
        "MANOVA, 2,000 x (60 x 5), Wilks's F", partial(parametric_manova, "wilks", "Wilks' lambda")
    ),
    Workload("Type 2 table of a * b, 2,000 x (60 x 5)", factorial_table, headline=True),
    Workload("Henze-Zirkler, 5,000 x 3", henze_zirkler, headline=True),
]
