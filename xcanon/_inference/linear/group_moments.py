"""Each group's own mean and covariance, in an orthonormal basis of the responses."""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._core.factorization import reciprocal
from ..._core.grouping import group_sums, of_own_group
from ..._core.moments import weigh
from ..._core.regression import products


class GroupMeans(NamedTuple):
    counts: Array  # (b, c, 1), or (1, c, 1) if the batch shares them
    means: Array  # (b, c, k); 0 for an empty group
    residuals: Array  # (b, n, k)


def group_counts(be: Backend, z: Array, weights: Array | None, codes: Array, c: int) -> Array:
    """The rows of each group, or the sum of their weights: ``(b, c, 1)`` or ``(1, c, 1)``."""
    ones = be.full((*codes.shape, 1), 1.0, z.dtype) if weights is None else weights
    return group_sums(be, ones, codes, c)


def about_group_means(
    be: Backend, z: Array, weights: Array | None, codes: Array, c: int
) -> GroupMeans:
    counts = group_counts(be, z, weights, codes, c)
    means = group_sums(be, weigh(z, weights), codes, c) * reciprocal(be, counts, counts > 0)
    return GroupMeans(counts, means, z - of_own_group(be, means, codes))


def group_covariances(
    be: Backend, residuals: Array, weights: Array | None, codes: Array, counts: Array
) -> Array:
    """``(b, c, k, k)``, with the divisor ``count - 1``; 0 for a group of one row or none."""
    xp, (b, n, k), c = be.xp, residuals.shape, counts.shape[1]
    weighted = weigh(residuals, weights)
    if c <= max(k, 4):  # a pass for each group, or else one over the k² products of each row

        def of_group(j: int) -> Array:
            return products(be, xp.where(codes[:, :, None] == j, weighted, 0.0), residuals, None)

        sums = xp.moveaxis(be.map_range(of_group, c), -1, 1)
    else:
        outer = xp.reshape(weighted[:, :, :, None] * residuals[:, :, None, :], (b, n, k * k))
        sums = xp.reshape(group_sums(be, outer, codes, c), (b, c, k, k))
    return sums * reciprocal(be, counts - 1, counts > 1)[..., None]


def too_small(be: Backend, counts: Array, rank: Array) -> Array:
    """Flags ``(b,)`` for a group that has rows, but too few for a covariance of this rank."""
    return be.xp.any((counts[:, :, 0] > 0) & (counts[:, :, 0] <= rank[:, None]), axis=1)
