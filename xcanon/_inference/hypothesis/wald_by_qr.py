"""The Wald statistic of wald.py, with each group whitened by a QR factorisation of its own rows.

T is then the residual sum of squares when one common mean is fitted to the whitened means. No
coordinates suit all groups if one has an entry that is far out, so the columns are never mixed.
"""

import math
from typing import Any

from ..._backend import Array, Backend, Tree, jit
from ..._core.cholesky import cholesky
from ..._core.grouping import Centred, centre_groups
from ..._core.moments import gram_of, tsqr
from ..._core.sums import or_ones, reciprocal
from ..._core.tolerances import ROUNDING, Tolerance, precision
from .wald import WaldStatistic, traces_of


@jit
def by_qr(
    be: Backend,
    x: Array,
    weights: Array | None,
    codes: Array,
    rank: Array,
    *,
    groups: int,
    tolerance: Tolerance,
) -> WaldStatistic:
    """For finite rows with `rank` independent columns, and zeros. Any group may be singular."""
    xp, (b, _, p) = be.xp, x.shape
    centred, identity = centre_groups(be, x, weights, codes, groups), be.eye(p, x.dtype)
    counts, weights = centred.counts[..., None], or_ones(be, weights, x)
    per_df = reciprocal(be, counts - 1, counts > 1)

    def rows_of(group: Any) -> tuple[Array, Array]:
        members = codes[:, :, None] == group
        return xp.where(members, centred.rows, 0.0), xp.where(members, weights, 0.0)

    roots = _each_group(be, lambda at: _root(be, *be.stop_gradient(rows_of(at))), groups)
    roots = roots * xp.sqrt(be.stop_gradient(per_df))
    whitening, constant = _whitening(be, roots, be.stop_gradient(centred), tolerance)

    # In these coordinates a covariance is near the identity. Only it is differentiated.
    def whitened_gram(group: Any) -> Array:
        rows, members = rows_of(group)
        own = xp.take(whitening, be.arange(1) + group, axis=1)[:, 0, ...]
        return gram_of(be, be.product(rows, own), members)

    ridge = xp.where(constant | (counts <= 1), identity, 0.0)
    inverse = cholesky(be, _each_group(be, whitened_gram, groups) * per_df + ridge)[1]
    gain = xp.where(counts > 0, xp.sqrt(xp.where(counts > 0, counts, 1.0)), 0.0)
    design = be.product(whitening, inverse).mT * gain
    basis, to_mean = _basis(be, xp.reshape(design, (b, groups * p, p)))

    def whitened(means: Array) -> Array:
        return xp.reshape(be.product(design, means[..., None]), (b, groups * p, 1))

    # Two steps take off the common mean, and with it any offset, before the gaps are whitened.
    gaps = centred.shift
    for rest in centred.mean, 0.0:
        common = be.product(to_mean, be.product(basis.mT, whitened(gaps)))
        gaps = (gaps - be.stop_gradient(common.mT)) + rest
    residuals = whitened(gaps)
    residuals = residuals - be.product(basis, be.product(basis.mT, residuals))

    blocks = xp.reshape(basis, (b, groups, p, p))
    parts = xp.where(counts > 0, identity - be.product(blocks, blocks.mT), 0.0)
    # Groups that are constant in a direction test nothing among themselves there.
    restricted = traces_of(be, parts - parts @ (inverse.mT @ ridge @ inverse))
    some_vary, share = xp.sum(restricted[0], axis=1, keepdims=True) > 0.5, rank[:, None] / p
    traces = (
        xp.where(some_vary, own, whole * share)
        for own, whole in zip(restricted, traces_of(be, parts), strict=True)
    )
    return WaldStatistic(be.squares(residuals[:, :, 0]), rank, counts[:, :, 0, 0], *traces)


def _each_group(be: Backend, function: Any, groups: int) -> Array:
    return be.xp.moveaxis(be.map_range(function, groups, has_rules=True), -1, 1)


def _largest(be: Backend, rows: Array) -> Array:
    """The largest magnitude in each column, or 1 in a column of zeros."""
    largest = be.xp.max(be.xp.abs(rows), axis=-2, keepdims=True)
    return be.xp.where(largest >= precision(be, rows).tiny, largest, 1.0)


def _root(be: Backend, rows: Array, weights: Array) -> Array:
    """R of at least as many rows as columns, in any units."""
    scale = _largest(be, rows)
    return be.qr_r(tsqr(be, rows / scale, weights)) * scale


def _whitening(be: Backend, roots: Array, centred: Centred, tolerance: Tolerance) -> Tree:
    """Each group's whitening matrix ``(b, c, p, p)``, and flags for its constant directions.

    Such a direction is given a standard deviation that is large beside its rounding, and small
    beside the least real one of any group: the geometric mean of the two.
    """
    xp, (b, c, p, _), (eps, tiny, _) = be.xp, roots.shape, precision(be, roots)
    means, margin = (centred.shift + centred.mean)[:, :, None, :], 2 * ROUNDING * p**0.5
    spread = xp.max(xp.abs(roots), axis=-2, keepdims=True)
    spacing = be.asarray([max(eps, 2 * level / margin) for level in tolerance.stored], roots.dtype)
    rounding = spacing * (xp.abs(means) + spread)

    # A column's unit is the group's own spread; or else the least of any group; or else the range
    # of the means.
    present, limit = centred.counts[..., None] > 0, margin * rounding + tiny
    highest = xp.max(xp.where(present, means, -math.inf), axis=1, keepdims=True)
    among = highest - xp.min(xp.where(present, means, math.inf), axis=1, keepdims=True)
    least = xp.min(xp.where(spread > limit, spread, math.inf), axis=1, keepdims=True)
    least = xp.where(xp.isfinite(least), least, xp.where(among > tiny, among, 1.0))
    unit = xp.where(spread > limit, spread, xp.maximum(least, rounding))

    values, vectors = be.svd(xp.reshape(roots / unit, (b * c, p, p)))
    values, vectors = xp.reshape(values, (b, c, 1, p)), xp.reshape(vectors, (b, c, p, p))
    noise = xp.sqrt(be.squares(vectors.mT * (rounding / unit)))[:, :, None, :] + eps
    constant = values <= xp.maximum(margin * noise, tolerance.rtol * values[..., :1])
    signal = xp.min(xp.where(constant | (values > 1), 1.0, values), axis=(1, 3), keepdims=True)
    deviations = xp.where(constant, xp.sqrt((noise + values) * signal), values)
    return vectors / unit.mT / deviations, constant


def _basis(be: Backend, design: Array) -> tuple[Array, Array]:
    """Orthonormal columns ``design @ M``, and M. Each row keeps its digits, however small it is."""
    scale = _largest(be, be.stop_gradient(design))
    floor = precision(be, design).eps ** 2 * be.eye(design.shape[-1], design.dtype)
    floor = be.xp.broadcast_to(floor, (design.shape[0], *floor.shape))
    first = be.invert_upper(
        be.qr_r(be.xp.concat([be.stop_gradient(design) / scale, floor], axis=1))
    )
    near = be.product(design / scale, first)
    second = cholesky(be, be.product(near.mT, near) + floor)[1]
    return be.product(near, second), be.product(first, second) / scale.mT
