"""The canonical form, whitening, fits and streams."""

import numpy as np
from array_api_compat import array_namespace

import xcanon as xc

from . import steps
from .job import Job, given
from .steps import basis, centred, inverse_root, squares

RIDGE = 0.03


def whiten(xp, x):
    return basis(xp, x, x.shape[-2] - 1)


def weighted_fit(xp, x, weights):
    count = weights.sum(-1)[..., None, None]
    mean = weights[..., None, :] @ x / count
    y = x - mean
    return mean, inverse_root(xp, (y * weights[..., None]).mT @ y / (count - 1)), y


def weighted(xp, x, weights):
    _, root, y = weighted_fit(xp, x, weights)
    return y @ root


def omitting(xp, holed):
    kept = ~xp.isnan(holed.sum(-1))[..., None]
    count, x = kept.sum(-2, keepdims=True), xp.where(kept, holed, 0.0)
    y = (x - x.sum(-2, keepdims=True) / count) * kept
    return xp.where(kept, y @ inverse_root(xp, y.mT @ y / (count - 1)), xp.nan)


def with_ridge(xp, x, eye):
    y = centred(x)
    return y @ inverse_root(xp, y.mT @ y * ((1 + RIDGE * eye) / (x.shape[-2] - 1)))


def with_reg_covar(xp, x, eye):
    y = centred(x)
    return y @ inverse_root(xp, y.mT @ y / (x.shape[-2] - 1) + RIDGE * eye)


def shrunk(xp, x, eye):
    y, n = centred(x), x.shape[-2]
    gram = y.mT @ y
    scale = xp.linalg.diagonal(gram)[..., None] ** -0.5
    correlations = scale * gram * scale.mT
    noise = squares(xp, ((y * y) @ scale**2)[..., 0]) - (correlations**2).sum((-2, -1)) / n
    share = xp.clip(noise / ((correlations - eye) ** 2).sum((-2, -1)), 1e-4, 1)[..., None, None]
    return y @ inverse_root(xp, gram * (1 - share * (1 - eye)) / (n - 1))


def symmetric(xp, x):
    y = centred(x)
    covariance = y.mT @ y / (x.shape[-2] - 1)
    scale = xp.linalg.diagonal(covariance)[..., None] ** -0.5
    values, vectors = xp.linalg.eigh(scale * covariance * scale.mT)
    return y @ (scale * (vectors * values[..., None, :] ** -0.5) @ vectors.mT)


def projection(xp, x):
    w = basis(xp, x)
    return w @ w.mT


def squared_distances(xp, x):
    w = basis(xp, x)
    return steps.pairwise_squares(xp, w, w)


def pairwise_mahalanobis(xp, x, new):
    mean, root = steps.fit(xp, x)
    return xp.sqrt(steps.pairwise_squares(xp, (x - mean) @ root, (new - mean) @ root))


def rank(xp, x):
    y = centred(x)
    values = xp.linalg.eigvalsh(y.mT @ y)
    return (values > 1e-6 * values[..., -1:]).sum(-1)


@given
def distances(xp, x):
    return squared_distances(xp, x)


def form_from_distances(xp, distances, shape):
    inner = centred(centred(distances).mT) / -2
    w = steps.descending(xp, inner, shape.p)[1]
    return w @ steps.orientation(xp, w)


@given
def fitted(x):
    return xc.fit(x)


@given
def hand_fit(xp, x):
    return steps.fit(xp, x)


@given
def hand_form(xp, x, hand_fit):
    """The mean, the matrix that gives W, and its inverse."""
    mean, root = hand_fit
    to_form = root @ steps.orientation(xp, (x - mean) @ root) / (x.shape[-2] - 1) ** 0.5
    return mean, to_form, xp.linalg.inv(to_form)


@given
def hand_unfit(xp, hand_fit):
    return hand_fit[0], xp.linalg.inv(hand_fit[1])


@given
def hand_span(xp, hand_fit, eye):
    """The mean, and the projection off the span."""
    return hand_fit[0], eye - xp.linalg.inv(hand_fit[1]) @ hand_fit[1]


@given
def covariance(x):
    y = centred(x)
    return y.mT @ y / (x.shape[-2] - 1)


def mapped(fit, new):
    return (new - fit[0]) @ fit[1]


def as_by_hand(whitener):
    """The mean and the whitening matrix."""
    mean, covariance = whitener.mean, whitener.covariance
    return mean[..., None, :], inverse_root(array_namespace(mean), covariance)


@given
def halves(xp, x):
    middle = x.shape[-2] // 2
    return x[..., :middle, :] + 0, x[..., middle:, :] + 0


def updates(halves, decay=1.0):
    *batch, _, p = halves[0].shape
    moments = xc.Moments.empty(p, batch=tuple(batch), like=halves[0])
    return moments.update(halves[0]).update(halves[1], decay=decay).fit()


def merges(halves):
    *batch, _, p = halves[0].shape
    empty = xc.Moments.empty(p, batch=tuple(batch), like=halves[0])
    return empty.update(halves[0]).merge(empty.update(halves[1])).fit()


def streamed(xp, halves):
    """Chan's update of the count, the mean and the sums of squares and products."""
    count = mean = gram = 0
    for chunk in halves:
        n, own = chunk.shape[-2], chunk.mean(-2, keepdims=True)
        y, step, share = chunk - own, own - mean, n / (count + n)
        gram = gram + y.mT @ y + (count * share) * step.mT * step
        count, mean = count + n, mean + share * step
    return mean, inverse_root(xp, gram / (count - 1))


@given(static=True)
def in_chunks(x):
    import dask.array

    return dask.array.from_array(x, chunks=(-(-len(x) // 4), -1), name=False)


def fit_with_dask(in_chunks):
    import dask

    mean = in_chunks.mean(0, keepdims=True)
    y = in_chunks - mean
    mean, gram = dask.compute(mean, y.T @ y)
    return mean, inverse_root(np, gram / (len(y) - 1))


PAIRS = {"cost": 12, "most_rows": 1_700}

JOBS = [
    Job("canonical_form", lambda x: xc.canonical_form(x), steps.canonical_form),
    Job("whiten", lambda x: xc.whiten(x), whiten),
    Job("whiten, weights", lambda x, weights: xc.whiten(x, weights=weights), weighted),
    Job(
        "whiten, omit",
        lambda holed: xc.whiten(holed, nan_policy="omit"),
        omitting,
        blur=np.nan_to_num,
    ),
    Job("whiten, ridge", lambda x: xc.whiten(x, ridge=RIDGE), with_ridge),
    Job("whiten, reg_covar", lambda x: xc.whiten(x, reg_covar=RIDGE), with_reg_covar),
    Job("whiten, auto", lambda x: xc.whiten(x, ridge="auto"), shrunk),
    Job("whiten, symmetric", lambda x: xc.whiten(x, symmetric=True), symmetric),
    Job(
        "centered_leverage",
        lambda x: xc.centered_leverage(x),
        lambda xp, x: squares(xp, basis(xp, x)),
    ),
    Job("rank", lambda x: xc.rank(x), rank),
    Job("projection", lambda x: xc.projection(x), projection, **PAIRS),
    Job("squared_distances", lambda x: xc.squared_distances(x), squared_distances, **PAIRS),
    Job(
        "pairwise_mahalanobis",
        lambda x, new: xc.pairwise_mahalanobis(x, new),
        pairwise_mahalanobis,
        **PAIRS,
    ),
    Job(
        "form_from_distances",
        lambda distances, shape: xc.form_from_distances(distances, shape.p),
        form_from_distances,
        cost=60,
        most_rows=430,
    ),
    Job("fit", lambda x: xc.fit(x), steps.fit, as_by_hand),
    Job(
        "fit, weights",
        lambda x, weights: xc.fit(x, weights=weights),
        lambda xp, x, weights: weighted_fit(xp, x, weights)[:2],
        as_by_hand,
    ),
    Job(
        "Whitener.from_moments",
        lambda hand_fit, covariance: xc.Whitener.from_moments(hand_fit[0][..., 0, :], covariance),
        lambda xp, hand_fit, covariance: (hand_fit[0], inverse_root(xp, covariance)),
        as_by_hand,
    ),
    Job(
        "Whitener.whiten",
        lambda fitted, new: fitted.whiten(new),
        lambda hand_fit, new: mapped(hand_fit, new),
    ),
    Job(
        "Whitener.canonical_form",
        lambda fitted, new: fitted.canonical_form(new),
        lambda hand_form, new: mapped(hand_form, new),
    ),
    Job(
        "Whitener.centered_leverage",
        lambda fitted, new: fitted.centered_leverage(new),
        lambda xp, hand_form, new: squares(xp, mapped(hand_form, new)),
    ),
    Job(
        "Whitener.unwhiten",
        lambda fitted, new: fitted.unwhiten(new),
        lambda hand_unfit, new: new @ hand_unfit[1] + hand_unfit[0],
    ),
    Job(
        "Whitener.from_canonical",
        lambda fitted, new: fitted.from_canonical(new),
        lambda hand_form, new: new @ hand_form[2] + hand_form[0],
    ),
    Job(
        "Whitener.off_span",
        lambda fitted, new: fitted.off_span(new),
        lambda xp, hand_span, new: squares(xp, mapped(hand_span, new)) > 1e-6,
        blur=lambda flags: 1 - flags,
    ),
    Job("Moments.update + Moments.fit", updates, streamed, as_by_hand),
    Job("Moments.merge + Moments.fit", merges, streamed, as_by_hand),
    Job(
        "fit, Dask",
        lambda in_chunks: xc.fit(in_chunks).compute(),
        fit_with_dask,
        as_by_hand,
        batches=False,
        libraries=("numpy",),
    ),
    Job(
        "fit_chunks",
        lambda halves: xc.fit_chunks(halves),
        streamed,
        as_by_hand,
        batches=False,
        libraries=("numpy", "torch"),
    ),
]
