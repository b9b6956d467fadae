"""The median, with weights or over some of the entries."""

import math

from .._backend import Array, Backend


def median(
    be: Backend, values: Array, weights: Array | None = None, *, axis: int = 1, more: int = 0
) -> Array:
    """The lower median along `axis`, which is kept. `weights` broadcast to the values.

    They may be flags for the entries that count, which is the quicker case, and gives inf where
    none does. Or they are frequencies, and then `more` further entries may be taken to lie at inf.
    """
    xp, before = be.xp, (slice(None),) * (axis % values.ndim)
    if weights is None:
        middle = (*before, (values.shape[axis] - 1) // 2, None, ...)
        return xp.sort(values, axis=axis, stable=False)[middle]
    if weights.dtype == xp.bool:
        ordered = xp.sort(xp.where(weights, values, math.inf), axis=axis, stable=False)
        count = xp.count_nonzero(weights, axis=axis, keepdims=True)
        return xp.take_along_axis(ordered, xp.where(count > 0, (count - 1) // 2, 0), axis=axis)
    weights = xp.broadcast_to(weights, values.shape)
    order = xp.argsort(xp.where(weights > 0, values, math.inf), axis=axis, stable=False)
    totals = xp.cumulative_sum(xp.take_along_axis(weights, order, axis=axis), axis=axis)
    below = 2 * totals[(*before, slice(-1), ...)] < totals[(*before, slice(-1, None), ...)] + more
    middle = xp.count_nonzero(below, axis=axis, keepdims=True)
    return xp.take_along_axis(values, xp.take_along_axis(order, middle, axis=axis), axis=axis)
