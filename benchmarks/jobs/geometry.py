"""Groups, variables, shapes and scores."""

from functools import partial

import numpy as np
from scipy.special import hyp1f1

import xcanon as xc

from . import steps
from .data import table
from .job import Job, given
from .steps import basis, by_group, centred, inverse_root, squares


def center_in_groups(x, members):
    return x - members.mT @ (members @ x / members.sum(1)[:, None])


def scatter(xp, x, members, rows_of_groups):
    (means, grams), counts = by_group(xp, x, rows_of_groups), members.sum(1)[:, None]
    gaps = means - counts.mT @ means / x.shape[-2]
    within, among = grams.sum(-3), gaps.mT @ (counts * gaps)
    return within + among, within, among, grams, means


def group_distances(xp, x, members):
    w, counts = basis(xp, x), members.sum(1)
    means = members @ w / counts[:, None]
    spread = squares(xp, w) @ members.mT / counts - squares(xp, means)
    between = spread[..., None] + spread[..., None, :] + steps.pairwise_squares(xp, means, means)
    return between * (1 + xp.diag(1 / (counts - 1)))


def stepwise(xp, x):
    y = centred(x)
    gram = y.mT @ y
    root = inverse_root(xp, gram)
    return y @ root, 1 / (xp.linalg.diagonal(root) ** 2 * xp.linalg.diagonal(gram))


def contributions(xp, x):
    y = centred(x)
    gram = y.mT @ y
    inverse = xp.linalg.inv(gram)
    diagonal = xp.linalg.diagonal(inverse)
    return y @ (inverse / xp.sqrt(diagonal)[..., None, :]), 1 / (
        diagonal * xp.linalg.diagonal(gram)
    )


@given(static=True)
def column_sets(shape):
    return [list(range(shape.p // 2)), list(range(shape.p // 2, shape.p))]


def block_form(xp, x, column_sets):
    blocks = [x[..., columns[0] : columns[-1] + 1] for columns in column_sets]
    return xp.concatenate([steps.canonical_form(xp, block) for block in blocks], -1)


def affine_map(xp, x, y):
    x_mean, y_mean = x.mean(-2, keepdims=True), y.mean(-2, keepdims=True)
    x, y = x - x_mean, y - y_mean
    cross = x.mT @ y
    slopes = xp.linalg.solve(x.mT @ x, cross)
    residual = 1 - (slopes * cross).sum((-2, -1)) / xp.einsum("...ij,...ij->...", y, y)
    return slopes.mT, (y_mean - x_mean @ slopes)[..., 0, :], residual


@given
def image(x, eye):
    return x @ (eye + 0.1) + 1


def equivalent(xp, x, image):
    return abs(((basis(xp, x).mT @ basis(xp, image)) ** 2).sum((-2, -1)) - x.shape[-1]) < 1e-3


@given
def queries(shape):
    return table(shape._replace(batch=(7,)), 8)


@given
def templates(shape):
    return table(shape._replace(batch=shape.batch or (3,)), 9)


def match(xp, queries, templates, metric):
    n, p = queries.shape[-2:]
    if metric == "projection":
        left, most = basis(xp, queries), p
    else:
        left, most = centred(queries), 1
        left = left / xp.sqrt((left * left).sum((1, 2)))[:, None, None]
    cross = left.mT.reshape(-1, n) @ basis(xp, templates).mT.reshape(-1, n).mT
    cross = cross.reshape(len(queries), p, -1, p)
    return most - xp.amax(xp.einsum("qatb,qatb->qt", cross, cross), 1)


def invariant_coordinates(xp, x):
    n, p = x.shape[-2:]
    z = basis(xp, x, n - 1)
    kurtosis, axes = steps.descending(xp, (z * squares(xp, z)[..., None]).mT @ z / (n * (p + 2)))
    scores = z @ axes
    skewness = xp.einsum("...ij,...ij->...j", scores * scores, scores)
    return scores * xp.sign(skewness)[..., None, :], kurtosis


def spatial_scores(xp, x, kind):
    """Tyler's iteration, for about as many steps as reach the accuracy of `rank_scores`."""
    z, p = basis(xp, x), x.shape[-1]
    for _ in range(round((8 + 32 / p**0.5) * (1.5 if kind == "sign" else 1))):
        if kind == "sign":
            nearness = squares(xp, z)[..., None] ** -0.5
            scores = z * nearness
            z = z - scores.sum(-2, keepdims=True) / nearness.sum(-2, keepdims=True)
        else:
            others = 1 - xp.eye(x.shape[-2], dtype=x.dtype)
            nearness = others / xp.sqrt(steps.pairwise_squares(xp, z, z) + (1 - others))
            scores = (z * nearness.sum(-1)[..., None] - nearness @ z) / x.shape[-2]
        z = z @ inverse_root(xp, scores.mT @ scores)
        z = z / xp.sqrt(squares(xp, z[..., :1, :]))[..., None]
    return scores @ steps.orientation(xp, scores)


@given
def variances(shape):
    return np.random.default_rng(10).uniform(0.5, 2, shape.n)


def log_ratio_dispersion(xp, x, variances):
    (n, p), u, y = x.shape[-2:], 1 / variances, centred(x)
    sums = (u @ y)[..., None]
    weighted = (y * u[:, None]).mT @ y - sums * sums.mT / u.sum()
    log_det = steps.log_det(xp, weighted) - steps.log_det(xp, y.mT @ y)
    return -p / 2 * (xp.log(u.mean()) - xp.log(u).sum()) - (n - 1) / 2 * log_det


def log_ratio_location(x, members):
    total, among = steps.total_and_among(centred(x), np.stack([members[0], 1 - members[0]]))
    pillai, (n, p) = steps.trace(np, np.linalg.solve(total, among)), x.shape[-2:]
    return np.log(hyp1f1((n - 1) / 2, p / 2, 1.5 * pillai)) - 1.5


def axes_and_share(found):
    return found.axes, found.share


JOBS = [
    Job("center", lambda x: xc.center(x), centred),
    Job("center, groups", lambda x, groups: xc.center(x, groups), center_in_groups),
    Job(
        "scatter",
        lambda x, groups: xc.scatter(x, groups),
        scatter,
        lambda found: (found.total, found.within, found.among, found.by_group, found.means),
    ),
    Job(
        "group_distances",
        lambda x, groups: xc.group_distances(x, groups),
        group_distances,
        lambda found: found.mean_squared,
    ),
    Job("stepwise", lambda x: xc.stepwise(x), stepwise, axes_and_share),
    Job("contributions", lambda x: xc.contributions(x), contributions, axes_and_share),
    Job("block_form", lambda x, column_sets: xc.block_form(x, column_sets), block_form),
    Job(
        "affine_map",
        lambda x, y: xc.affine_map(x, y),
        affine_map,
        lambda found: (found.matrix, found.offset, found.residual),
    ),
    Job("equivalent", lambda x, image: xc.equivalent(x, image), equivalent),
    *(
        Job(
            f"match, {metric}",
            lambda queries, templates, metric=metric: xc.match(queries, templates, metric=metric),
            partial(match, metric=metric),
            lambda found: found.scores[:, 0],
            cost=3,
        )
        for metric in ("residual", "projection")
    ),
    Job(
        "invariant_coordinates",
        lambda x: xc.invariant_coordinates(x),
        invariant_coordinates,
        lambda found: (found.scores, found.kurtosis),
        blur=abs,
    ),
    *(
        Job(
            f"rank_scores, {kind}",
            lambda x, kind=kind: xc.rank_scores(x, kind=kind),
            partial(spatial_scores, kind=kind),
            tolerance=1e-5,
            **size,
        )
        for kind, size in [("sign", {"cost": 40}), ("rank", {"cost": 200, "most_rows": 310})]
    ),
    Job(
        "laws.log_ratio_dispersion",
        lambda x, variances: xc.laws.log_ratio_dispersion(x, variances),
        log_ratio_dispersion,
    ),
    Job(
        "laws.log_ratio_location",
        lambda x, groups: xc.laws.log_ratio_location(x, groups == 0, 3.0),
        log_ratio_location,
        libraries=("numpy",),
    ),
]
