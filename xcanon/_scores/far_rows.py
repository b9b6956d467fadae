"""Rows so far out that they would hide the other rows' dimensions in the rounding."""

import math

from .._backend import Array, Backend, jit
from .._core.median import median
from .._core.tolerances import ROUNDING, precision


@jit
def pull_in_far_rows(be: Backend, x: Array, weights: Array | None) -> Array:
    """The rows, with each far one moved straight towards the most central. The span is the same.

    A row is far if an entry is over ``eps ** -0.25`` median deviations from its column's median.
    """
    xp, eps = be.xp, precision(be, x).eps
    present = xp.ones_like(x, dtype=xp.bool)
    present = present if weights is None else present & (weights > 0)
    middle = median(be, x, present)
    deviation = xp.abs(x - middle)
    typical = median(be, deviation, present & (deviation > ROUNDING * eps * xp.abs(middle)))
    # The inverse of how far out each row is, which cannot overflow.
    nearness = xp.min(xp.where(deviation > 0, typical / deviation, math.inf), axis=2, keepdims=True)
    centre = be.take_rows(x, xp.argmax(xp.where(present[:, :, :1], nearness, -1.0), axis=1))
    factor = nearness * eps**-0.25
    return xp.where(present & (factor < 1), centre + factor * (x - centre), x)
