"""The leading principal components of standardised columns, with and without each fold."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, Backend, RowMap, Tree
from .._backend.spectrum import spectrum
from .._core.distances import safe_root
from .._core.location import mapped_rows
from .._core.moments import AS_THEY_ARE, sums_and_products, tsqr
from .._core.sums import reciprocal
from .._core.tolerances import ROUNDING, precision

FOLDS = 10


class Axes(NamedTuple):
    """Principal components of rows y. The axis and precision of one that is not kept are 0."""

    mean: Array  # (b, 1, p)
    per_deviation: Array  # (b, 1, p)
    axes: Array  # (b, p, k), orthonormal
    precisions: Array  # (b, 1, k): one over the variance of each score

    def scores(self, centred: Array) -> Array:
        """Those ``(b, n, k)`` of rows y less the mean."""
        return (centred * self.per_deviation) @ self.axes

    def residuals(self, centred: Array) -> Array:
        """What the components leave of the same rows, once they are standardised."""
        return centred * self.per_deviation - self.scores(centred) @ self.axes.mT


def linear_map(
    be: Backend, x: Array, first: RowMap, linear: Callable[[Array], Array], *, lengths: bool
) -> Array:
    """A `linear` function of the rows under a map with no matrix, or its squared `lengths`.

    The function's own matrix is formed if it is smaller than the rows.
    """
    _, n, p = x.shape
    if isinstance(n, int) and n > p:
        matrix = linear(be.eye(p, x.dtype)[None, :, :])
        return mapped_rows(be, x, first._replace(matrix=matrix), lengths=lengths)
    found = linear(mapped_rows(be, x, first, lengths=False))
    return be.squares(found) if lengths else found


def principal_axes(
    be: Backend, y: Array, weights: Array, floor: Array, k: int, rtol: float
) -> Axes:
    """Standardise rows of about unit size under `weights` ``(b, n)``, and keep k components."""
    xp, weights, wide = be.xp, weights[:, :, None], y.shape[1] < y.shape[2]
    count = xp.sum(weights, axis=1, keepdims=True)
    mean = (weights * reciprocal(be, count, count > 0)).mT @ y
    rows = mapped_rows(be, y, RowMap(mean), lengths=False)
    rows = rows * safe_root(be, weights / xp.where(count > 1, count - 1, 1.0))
    if not (wide or be.is_differentiated(rows)):  # fewer rows with the same products
        rows = tsqr(be, rows, None)
    per_deviation = _per_deviation(be, be.squares(rows, -2)[:, None, :])
    rows = rows * per_deviation
    variances, axes = spectrum(be, rows.mT if wide else rows)
    precisions, axes = _precisions(be, variances[:, None, :k], floor, rtol**2), axes[:, :, :k]
    if wide:
        return Axes(mean, per_deviation, (rows.mT @ axes) * safe_root(be, precisions), precisions)
    return Axes(mean, per_deviation, xp.where(precisions > 0, axes, 0.0), precisions)


def _per_deviation(be: Backend, variances: Array) -> Array:
    return be.xp.where(variances > precision(be, variances).eps, variances, 1.0) ** -0.5


def _precisions(be: Backend, variances: Array, floor: Array, least_share: float) -> Array:
    kept = (variances > least_share * variances[..., :1]) & (variances > floor[:, :, None])
    return reciprocal(be, variances, kept)


def held_out(
    be: Backend, y: Array, weights: Array, whole: Axes, floor: Array, k: int, rtol: float
) -> tuple[Array, Array, Array]:
    """The scores and the Q ``(b, n)`` in the `whole` fit, and each Q from a fit that lacks its row.

    That is the fit without the row's fold, or the whole fit for a row with no weight.
    """
    xp, centre = be.xp, RowMap(whole.mean)
    scores = linear_map(be, y, centre, whole.scores, lengths=False)
    squares = linear_map(be, y, centre, whole.residuals, lengths=True)
    distance = (scores * scores) @ (1 + whole.precisions).mT
    folds = _folds(be, be.stop_gradient(distance[:, :, 0] + squares), weights > 0)
    # Eigenvalues of a Gram matrix are known only to the rounding of the largest.
    least_share = max(rtol**2, ROUNDING * precision(be, y).eps)
    of_fold = (_by_rows if y.shape[1] < y.shape[2] else _by_moments)(
        be, y, weights, folds, floor, k, least_share
    )

    def replaced(at: Array, found: Array) -> Array:
        return xp.where(folds == at, of_fold(at), found)

    if be.is_differentiated(y, weights):  # second derivatives need the rules, which a loop loses
        by_fold = be.map_range(
            lambda at: replaced(at, xp.zeros_like(squares)), FOLDS, has_rules=True
        )
        found = xp.sum(by_fold, axis=-1)
    else:
        found = be.loop(FOLDS, replaced, squares)
    return scores, squares, xp.where(weights > 0, found, squares)


def _by_moments(
    be: Backend, y: Array, weights: Array, folds: Array, floor: Array, k: int, least_share: float
) -> Tree:
    """A function that gives every Q in the fit without a fold. One pass serves all those fits."""
    xp, (b, _, p), weights = be.xp, y.shape, weights[:, :, None]
    sums, grams = sums_and_products(be, y, weights, AS_THEY_ARE, folds, FOLDS, pooled=False)
    counts = sums_and_products(be, xp.ones_like(weights), weights, AS_THEY_ARE, folds, FOLDS)[0]
    # Adding the other folds, unlike subtracting one, loses nothing to an outlier in it.
    others = 1 - be.eye(FOLDS, y.dtype)
    counts, sums = (others @ counts)[..., None], (others @ sums)[:, :, None, :]
    grams = xp.reshape(others @ xp.reshape(grams, (b, FOLDS, p * p)), grams.shape)
    mean = sums * reciprocal(be, counts, counts > 0)
    grams = (grams - sums.mT * mean) / xp.where(counts > 1, counts - 1, 1.0)
    per_deviation = _per_deviation(be, be.diagonal(grams)[:, :, None, :])
    variances, axes = _leading(be, grams * per_deviation * per_deviation.mT, k)
    axes = xp.where(_precisions(be, variances, floor, least_share)[:, :, None, :] > 0, axes, 0.0)
    to_residuals = per_deviation.mT * (be.eye(p, y.dtype) - be.product(axes, axes.mT))

    def of_fold(at: Array) -> Array:
        own = RowMap(mean[:, at, ...], matrix=to_residuals[:, at, ...])
        return mapped_rows(be, y, own, lengths=True)

    return of_fold


def _by_rows(
    be: Backend, y: Array, weights: Array, folds: Array, floor: Array, k: int, least_share: float
) -> Tree:
    """The same for wide data. Each fit has its own scales, and so its own n x n Gram matrix."""
    xp = be.xp
    weights = xp.where(folds[:, None, :] == be.arange(FOLDS)[:, None], 0.0, weights[:, None, :])
    counts = xp.sum(weights, axis=-1, keepdims=True)
    means = (weights * reciprocal(be, counts, counts > 0)) @ y
    weights = weights / xp.where(counts > 1, counts - 1, 1.0)
    variances = weights @ (y * y) - xp.sum(weights, axis=-1, keepdims=True) * means * means
    per_deviation, roots = _per_deviation(be, variances), safe_root(be, weights)

    def of_fold(at: Array) -> Array:
        rows = (y - means[:, at, None, :]) * per_deviation[:, at, None, :]
        products = (rows @ rows.mT) * roots[:, at, None, :]
        variances, vectors = _leading(be, products * roots[:, at, :, None], k)
        precisions = _precisions(be, variances[:, None, :], floor, least_share)
        axes = (vectors.mT * roots[:, at, None, :]) @ rows
        return be.squares(rows - ((products @ vectors) * precisions) @ axes)

    return of_fold


def _leading(be: Backend, gram: Array, k: int) -> Tree:
    """The k largest eigenvalues of each semidefinite matrix, descending, and their vectors."""
    xp, stack = be.xp, be.xp.reshape(gram, (-1, *gram.shape[-2:]))
    if be.is_differentiated(stack):  # that of `eigh` divides by the gaps of repeated values
        squares, axes = spectrum(be, stack)
        found = safe_root(be, squares), axes
    else:
        found = tuple(xp.flip(each, axis=-1) for each in be.eigh(stack))
    return tuple(
        xp.reshape(each[..., :k], (*gram.shape[:-2], *each.shape[1:-1], k)) for each in found
    )


def _folds(be: Backend, key: Array, present: Array) -> Array:
    """Deal the rows out in the order of `key`, so that their own order does not matter.

    Copies of a row stay together, as a row with a weight does.
    """
    xp, key = be.xp, be.xp.where(present, key, math.inf)
    order = xp.argsort(key, axis=1, stable=False)
    key = xp.take_along_axis(key, order, axis=1)
    differs = key[:, 1:] > key[:, :-1] * (1 + 8 * ROUNDING * precision(be, key).eps)
    place = xp.cumulative_sum(xp.astype(differs, order.dtype), axis=1, include_initial=True)
    return xp.take_along_axis(place % FOLDS, xp.argsort(order, axis=1, stable=False), axis=1)
