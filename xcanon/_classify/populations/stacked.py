"""A population classifier as the general rule of Ellison's section 2, on all the observations."""

from ..._backend import Array, Backend
from ..._core.parts import total
from ..._inputs.checks import Index, check_memory
from ..manifolds.classifier import ManifoldClassifier, invalidate, set_estimate
from ..manifolds.hotelling import estimate_of
from .designs import Means


def stacked_manifolds(
    be: Backend,
    covariance: Array,
    df: Array | None,
    means: Means,
    share: Array,
    error: Array | None,
    invalid: Array,
    batch: Index,
) -> ManifoldClassifier:
    """The manifolds for the vector ``(new, mean_1, ..., mean_c)``."""
    xp, dtype, counts = be.xp, covariance.dtype, means.counts
    c, p = counts.shape[-1], covariance.shape[-1]
    size = (c + 1) * p
    check_memory(be, covariance, (*batch, c, size, c * p), "The bases", "Use `predict` instead.")

    def joined(new: Array, old: Array, tail: Index, axis: int) -> Array:
        shapes = [(*batch, *tail[:axis], length, *tail[axis:][1:]) for length in (1, c)]
        return xp.concat(list(map(xp.broadcast_to, (new, old), shapes)), axis=axis)

    def by_variable(matrix: Array) -> Array:
        """The Kronecker product with the identity."""
        blocks = matrix[..., :, None, :, None] * be.eye(p, dtype)[:, None, :]
        return xp.reshape(blocks, (*matrix.shape[:-2], size, matrix.shape[-1] * p))

    of_new = covariance * share if error is None else covariance * share + error
    of_means, exact = means.covariances, xp.isinf(counts)
    ignored = exact | (counts == 0)
    if of_means is None:
        of_means = covariance[..., None, :, :] / xp.where(ignored, 1.0, counts)[..., None, None]
    blocks = joined(of_new[..., None, :, :], of_means, (c, p, p), -3)
    stacked = blocks[..., :, :, None, :] * be.eye(c + 1, dtype)[:, None, :, None]
    stacked = xp.reshape(stacked, (*batch, size, size))
    stacked = xp.where(invalid[..., None, None], be.eye(size, dtype), stacked)

    design = means.hat_root
    if design is None:
        design = xp.where(exact[..., None], 0.0, be.eye(c, dtype))
    bases = joined(design[..., :, None, :], design[..., None, :, :], (c, c, design.shape[-1]), -2)
    nuisance = offsets = None
    if be.any(exact) is not False:
        fitted = xp.where(xp.any(exact, axis=-1)[..., None, None], total(means.fitted), 0.0)
        offsets = joined(fitted[..., :, None, :], fitted[..., None, :, :], (c, c, p), -2)
        offsets = xp.reshape(offsets, (*batch, c, size))
    if be.any(ignored) is not False:
        empty = xp.astype(ignored, dtype)[..., None, :]
        nuisance = by_variable(be.eye(c + 1, dtype)[:, 1:] * empty)
    classifier = ManifoldClassifier(
        by_variable(bases), offsets=offsets, covariance=stacked, nuisance=nuisance
    )
    invalidate(classifier, invalid)
    set_estimate(classifier, estimate_of(be, df, p, batch))
    return classifier
