"""Whether enough inliers vary in a row's direction to show that the row is none of theirs.

A row's distance is in units of the inliers' standard deviation in its direction. In a sparse column
a few values make all of that, and the next is often several times as large by chance.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend
from .._core.location import mapped_rows
from .._core.moments import gram_of
from .ellipsoid import fit_subset, least_variance
from .sample import SearchSample

_LEAST_EVIDENCE = 75.0
"""What a row needs to stay out. Simulations of sparse and of contaminated data chose it."""

_LEAST_WITH_TIES = 15.0
"""The same where ties count. It is less, since an outlier may hold a rare level too."""

_MANY = 25.0
"""If so many inliers vary in a row's direction with ties ignored, two suffice where ties count."""

_FOR_ZERO = 10.0
"""A row needs so many times more where that could leave it, or an inlier, a p-value of 0."""


class Evidence(NamedTuple):
    """That each row is none of the inliers'. Both are ``(b, n)``."""

    weight: Array
    varying: Array  # about how many inliers make their variance in the row's direction


def unproven(
    be: Backend, sample: SearchSample, inliers: Array, ties: Array, distances: Array
) -> Array:
    """Flags for the rows that are left out on too little evidence.

    Only those within twice the distance of the nearest are flagged. Once they are back in the fit,
    it may show that the others are outliers.
    """
    xp, found = be.xp, _evidence(be, sample, inliers, ties)
    # To ignore a tie mixes it into the other directions, which can hide how few rows vary in one.
    with_ties = be.if_any(be.diagonal(ties) > 0, found, _evidence, sample, inliers, None)
    ample = (found.varying > _MANY) & (with_ties.varying > 1.5)
    proven = (found.weight > _LEAST_EVIDENCE) & ((with_ties.weight > _LEAST_WITH_TIES) | ample)
    flags = sample.present & ~inliers & ~proven
    nearest = xp.min(xp.where(flags, distances, math.inf), axis=1, keepdims=True)
    return flags & ~(distances > 4 * nearest)


def _evidence(be: Backend, sample: SearchSample, inliers: Array, ignored: Array | None) -> Evidence:
    """``k (k - 1) log(1 + (d - rank) / n)``, for each row's squared distance d, is the weight.

    If the n inliers have an excess kurtosis g in the row's direction, then about
    ``k = n / (1 + g)`` of them make their variance in it.
    """
    xp, z, inside = be.xp, sample.z, be.xp.astype(inliers, sample.z.dtype)
    weights = inside * (sample.distinct if sample.weights is None else sample.weights)
    fit = fit_subset(be, z, weights, ignored, ddof=0)
    d = fit.distances(be, z)
    leverage = weights * d / fit.count
    rank = xp.sum(leverage, axis=1, keepdims=True)
    # Copies of a row add to n only if they lie near the mean, as rows of zeros do.
    n = xp.sum(inside * sample.distinct * d, axis=1, keepdims=True) / rank

    # This matrix of fourth moments takes a unit vector to about rank + 2 + g.
    fourth = gram_of(be, z, leverage[:, :, None], fit.whitening)
    root = be.cholesky(fourth + least_variance(be, z) * be.eye(z.shape[2], z.dtype))[0]
    to_fourth = fit.whitening._replace(matrix=be.product(fit.whitening.matrix, root.mT))
    excess = mapped_rows(be, z, to_fourth, lengths=True) / d - (rank + 2) * n / (n + 1)
    k = n / (1 + xp.where(excess > 0, excess, 0.0))
    weight = k * (k - 1) * xp.log1p((d - rank) / n)

    # The p-value is 0 for a row that is alone in varying in some direction, in the fit or outside.
    none_varies = z.shape[2] - xp.sum(fit.nullity, axis=1, keepdims=True) < sample.rank - 0.5
    one_varies = xp.any(leverage + weights / fit.count > 0.999, axis=1, keepdims=True)
    return Evidence(xp.where(none_varies | one_varies, weight / _FOR_ZERO, weight), k)
