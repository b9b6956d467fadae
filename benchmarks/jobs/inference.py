"""Tests, of which the code by hand gives only the statistic, and the axes that go with them."""

from functools import partial

import numpy as np

import xcanon as xc

from . import steps
from .data import GROUPS
from .job import Job, given
from .steps import basis, by_group, centred, inverse_root, log_det, squares, total_and_among, trace

RESAMPLES = 99


def criterion(xp, total, among, test):
    if test == "pillai":
        return trace(xp, xp.linalg.solve(total, among))
    if test == "wilks":
        return xp.exp(log_det(xp, total - among) - log_det(xp, total))
    if test == "hotelling_lawley":
        return trace(xp, xp.linalg.solve(total - among, among))
    root = inverse_root(xp, total - among)
    return xp.linalg.eigvalsh(root.mT @ among @ root)[..., -1]


def manova(xp, x, members, test="pillai"):
    return criterion(xp, *total_and_among(centred(x), members), test)


def weighted_manova(xp, x, members, weights):
    shares = members * weights[..., None, :]
    counts = shares.sum(-1)[..., None]
    y = x - weights[..., None, :] @ x / counts.sum(-2, keepdims=True)
    sums = shares @ y
    return criterion(xp, (y * weights[..., None]).mT @ y, sums.mT @ (sums / counts), "pillai")


def adjusted_manova(xp, x, members, covariates):
    y = centred(x)
    effects = basis(xp, xp.concatenate([covariates, members[1:].mT], -1)).mT @ y
    known, tested = effects[..., :2, :], effects[..., 2:, :]
    return criterion(xp, y.mT @ y - known.mT @ known, tested.mT @ tested, "pillai")


def manova_of_sets(xp, x, members, column_sets):
    total, among = total_and_among(centred(x), members)
    blocks = [(..., *[slice(columns[0], columns[-1] + 1)] * 2) for columns in column_sets]
    return xp.stack([criterion(xp, total[block], among[block], "pillai") for block in blocks], -1)


def permuted_manova(xp, x, members):
    """The statistic's p-value from as many permutations, though not the same ones."""
    n, w = x.shape[-2], basis(xp, x)
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(n), (RESAMPLES, 1)), axis=1)
    scaled = members / xp.sqrt(members.sum(1))[:, None]
    observed = squares(xp, scaled @ w).sum(-1)
    sums = (w.mT.reshape(-1, n) @ scaled[:, orders].reshape(-1, n).mT).reshape(
        *w.mT.shape[:-1], -1, RESAMPLES
    )
    permuted = xp.einsum("...pcr,...pcr->...r", sums, sums)
    return observed, (1 + (permuted >= observed[..., None]).sum(-1)) / (1 + RESAMPLES)


def wald(xp, x, members, rows_of_groups):
    (means, grams), counts = by_group(xp, x, rows_of_groups), members.sum(1)[:, None, None]
    precisions, means = xp.linalg.inv(grams / (counts * (counts - 1))), centred(means)[..., None]
    pulls = precisions @ means
    pull = pulls.sum(-3)
    pooled = (pull * xp.linalg.solve(precisions.sum(-3), pull)).sum((-2, -1))
    return (means * pulls).sum((-3, -2, -1)) - pooled


def mean_and_gram(x):
    mean = x.mean(-2, keepdims=True)
    y = x - mean
    return mean.mT, y.mT @ y


def one_sample(xp, x):
    (mean, gram), n = mean_and_gram(x), x.shape[-2]
    return n * (n - 1) * (mean * xp.linalg.solve(gram, mean)).sum((-2, -1))


def two_samples(xp, x, new):
    """For samples of one size, T² is the same with either model of the covariances."""
    (first, a), (second, b), n = mean_and_gram(x), mean_and_gram(new), x.shape[-2]
    return n * (n - 1) * ((first - second) * xp.linalg.solve(a + b, first - second)).sum((-2, -1))


def linear_test(xp, x, y):
    x, y = centred(x), centred(y)
    cross = y.mT @ x
    return criterion(xp, x.mT @ x, cross.mT @ xp.linalg.solve(y.mT @ y, cross), "pillai")


def box_m(xp, x, members, rows_of_groups):
    grams, df = by_group(xp, x, rows_of_groups)[1], members.sum(1) - 1
    own = log_det(xp, grams / df[:, None, None]) @ df
    return df.sum() * log_det(xp, grams.sum(-3) / df.sum()) - own


@given(static=True)
def factors(groups):
    return {"a": groups.astype(str), "b": (np.arange(len(groups)) % 2).astype(str)}


@given
def design(groups):
    """The columns of "a + b", without the intercept."""
    return np.c_[groups[:, None] == [1, 2], np.arange(len(groups)) % 2].astype(float)


def model(x, factors):
    return xc.linear_model(x, "a + b", factors)


def hypotheses(xp, x, design, contrasts):
    """The error's sums of squares and products, and those of each matrix of contrasts."""
    y, design = centred(x), centred(design)
    inverse, cross = xp.linalg.inv(design.mT @ design), design.mT @ y
    slopes, among = inverse @ cross, []
    for rows in contrasts:
        rows = xp.asarray(rows, dtype=x.dtype)
        effect = inverse_root(xp, rows @ inverse @ rows.mT).mT @ rows @ slopes
        among.append(effect.mT @ effect)
    return y.mT @ y - cross.mT @ slopes, among


TERMS = [[[1, 0, 0], [0, 1, 0]], [[0, 0, 1]]]
PAIRS_OF_LEVELS = [[[1, 0, 0]], [[0, 1, 0]], [[1, -1, 0]]]


def anova(xp, x, design, contrasts):
    error, among = hypotheses(xp, x, design, contrasts)
    return xp.stack([criterion(xp, error + own, own, "pillai") for own in among], -1)


def univariate(xp, x, design):
    y, design = centred(x), centred(design)
    inverse, cross = xp.linalg.inv(design.mT @ design), design.mT @ y
    slopes, tests = inverse @ cross, []
    error = (squares(xp, y.mT) - (cross * slopes).sum(-2)) / (x.shape[-2] - 4)
    for term in (slice(0, 2), slice(2, 3)):
        effect = inverse_root(xp, inverse[term, term]).mT @ slopes[..., term, :]
        tests.append((effect * effect).mean(-2) / error)
    return xp.stack(tests, -2)


def canonical_correlations(xp, x, y, ridge=0.0):
    x, y, scale = centred(x), centred(y), (x.shape[-2] - 1) ** 0.5
    x_root, y_root = (
        inverse_root(xp, one.mT @ one * (1 + ridge * xp.eye(one.shape[-1], dtype=x.dtype)))
        for one in (x, y)
    )
    u, values, vt = xp.linalg.svd(x_root.mT @ (x.mT @ y) @ y_root, full_matrices=False)
    return values, scale * x_root @ u, scale * y_root @ vt.mT


def discriminant(xp, x, members):
    y, counts = centred(x), members.sum(1)[:, None]
    effects = members @ y / xp.sqrt(counts)
    root = inverse_root(xp, y.mT @ y - effects.mT @ effects)
    _, values, axes = xp.linalg.svd(effects @ root, full_matrices=False)
    scalings = root @ axes[..., : GROUPS - 1, :].mT * (x.shape[-2] - GROUPS) ** 0.5
    return values[..., : GROUPS - 1] ** 2, y @ scalings, scalings


@given
def axes(x, groups):
    return xc.discriminant(x, groups)


@given
def hand_axes(xp, x, members):
    return x.mean(-2, keepdims=True), discriminant(xp, x, members)[2]


def mardia(xp, x):
    """The skewness from the products of all pairs of rows, or from the third moments if fewer."""
    n, p = x.shape[-2:]
    z = basis(xp, x, n)
    if n < p * p:
        inner = z @ z.mT
        skewness = xp.einsum("...ij,...ij->...", inner * inner, inner)
    else:
        thirds = ((z * z[..., j : j + 1]).mT @ z for j in range(p))
        skewness = sum((third * third).sum((-2, -1)) for third in thirds)
    return skewness / n**2, squares(xp, squares(xp, z)) / n


def henze_zirkler(xp, x):
    n, p = x.shape[-2:]
    z, b = basis(xp, x, n), (n * (2 * p + 1) / 4) ** (2 / (p + 4)) / 2
    pairs = xp.exp(-b / 2 * steps.pairwise_squares(xp, z, z)).sum((-2, -1)) / n
    single = xp.exp(-b / (2 + 2 * b) * squares(xp, z)).sum(-1)
    return pairs - 2 * (1 + b) ** (-p / 2) * single + n * (1 + 2 * b) ** (-p / 2)


def statistic(test):
    return test.statistic


def of_a_test(name, ours, hand, **options):
    return Job(name, ours, hand, statistic, **options)


JOBS = [
    *(
        of_a_test(
            f"manova, {test}",
            lambda x, groups, test=test: xc.manova(x, groups, test=test),
            partial(manova, test=test),
        )
        for test in ("pillai", "wilks", "hotelling_lawley", "roy")
    ),
    of_a_test(
        "manova, weights",
        lambda x, groups, weights: xc.manova(x, groups, weights=weights),
        weighted_manova,
    ),
    of_a_test(
        "manova, covariates",
        lambda x, groups, covariates: xc.manova(x, groups, covariates=covariates),
        adjusted_manova,
    ),
    of_a_test(
        "manova, column_sets",
        lambda x, groups, column_sets: xc.manova(x, groups, column_sets=column_sets),
        manova_of_sets,
    ),
    Job(
        "manova, n_resamples",
        lambda x, groups: xc.manova(x, groups, n_resamples=RESAMPLES, rng=0),
        permuted_manova,
        lambda test: (test.statistic, test.permutation_pvalue),
        tolerance=(0, 0.5),
        cost=4,
    ),
    of_a_test(
        "manova, unequal covariances",
        lambda x, groups: xc.manova(x, groups, equal_covariance=False),
        wald,
    ),
    of_a_test("hotelling, one sample", lambda x: xc.hotelling(x), one_sample),
    of_a_test("hotelling, two samples", lambda x, new: xc.hotelling(x, new), two_samples),
    of_a_test(
        "hotelling, unequal covariances",
        lambda x, new: xc.hotelling(x, new, equal_covariance=False),
        two_samples,
    ),
    of_a_test("linear_test", lambda x, y: xc.linear_test(x, y), linear_test),
    of_a_test("box_m", lambda x, groups: xc.box_m(x, groups), box_m),
    of_a_test(
        "linear_model + LinearModel.anova",
        lambda x, factors: model(x, factors).anova(),
        partial(anova, contrasts=TERMS),
    ),
    of_a_test(
        "linear_model + LinearModel.pairwise",
        lambda x, factors: model(x, factors).pairwise("a"),
        partial(anova, contrasts=PAIRS_OF_LEVELS),
    ),
    Job(
        "linear_model + LinearModel.univariate",
        lambda x, factors: model(x, factors).univariate(),
        univariate,
        lambda test: test.f,
    ),
    *(
        Job(
            "canonical_correlations" + ", ridge" * bool(ridge),
            lambda x, y, ridge=ridge: xc.canonical_correlations(x, y, ridge=ridge),
            partial(canonical_correlations, ridge=ridge),
            lambda found: (found.correlations, found.x_weights, found.y_weights),
            blur=abs,
        )
        for ridge in (0.0, 0.03)
    ),
    Job(
        "discriminant",
        lambda x, groups: xc.discriminant(x, groups),
        discriminant,
        lambda found: (found.eigenvalues, found.scores, found.scalings),
        blur=abs,
    ),
    Job(
        "Discriminant.transform",
        lambda axes, new: axes.transform(new),
        lambda hand_axes, new: (new - hand_axes[0]) @ hand_axes[1],
        blur=abs,
    ),
    Job("mardia", lambda x: xc.mardia(x), mardia, lambda m: (m.skewness, m.kurtosis), cost=4),
    of_a_test(
        "henze_zirkler", lambda x: xc.henze_zirkler(x), henze_zirkler, cost=12, most_rows=1_700
    ),
]
