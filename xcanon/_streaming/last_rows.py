"""The few rows of a data set that can orient W, whatever rows are later put before or after them.

W's pivots are the rows that add a direction, last first, and which those are depends on a mean and
a metric that are not known until every row has been seen. But a row that is an affine combination
of later rows adds no direction about any mean. If the coefficients are small, that still holds, to
a small multiple of the rounding, in any metric. So only the other rows are kept.

Each row kept multiplies the volume that the kept rows span, so their number depends on p and on the
range of the floats, and not on n: about 2p for most data.
"""

from .._backend import Array, Backend
from .._core.location import Location, apply, centred, squared_lengths
from .._core.sums import reciprocal
from .._core.tolerances import precision

_MOST_SQUARES = 16.0
"""The largest sum of squared coefficients at which later rows stand in for a row."""

_AT_ONCE = 64
"""The most rows kept in one step."""


def last_rows_of(be: Backend, x: Array, location: Location) -> Array:
    """Those of the ``(1, n, p)`` rows, in order."""
    xp, (_, n, p) = be.xp, x.shape
    first = 2 * p + 8
    stop, size = max(n - first, 0), 8 * first
    kept = [x[:, stop:, :]]
    among = xp.mean(centred(be, kept[0], location), axis=1, keepdims=True)
    location = location._replace(mean=location.mean + among)
    per_deviation = reciprocal(be, location.length, location.length > 0) * xp.sqrt(location.count)
    # Rows at the level of the rounding stand in for what is only rounding.
    upper = 4 * p**0.5 * precision(be, x).eps * be.eye(p, x.dtype)[None, :, :]
    transform = None
    while stop > 0:
        if transform is None:  # it gives a row the length of its least coefficients on those kept
            upper = be.qr_r(
                xp.concat([centred(be, kept[0], location) * per_deviation, upper], axis=1)
            )
            transform = per_deviation.mT * be.invert_upper(upper)
        start = max(stop - size, 0)
        squares = squared_lengths(be, x[:, start:stop, :], location, transform)
        far = xp.nonzero(squares[0, :] > _MOST_SQUARES)[0] + start
        if far.shape[0] == 0:
            stop, size = start, 8 * size
            continue
        far = far[-min(_AT_ONCE, far.shape[0]) :]
        z = apply(be, xp.take(x, xp.flip(far), axis=1), location, transform)
        far = far[-_still_far(be, z) :]
        kept.insert(0, xp.take(x, far, axis=1))
        stop, size, transform = int(far[0]), first, None
    return xp.concat(kept, axis=1)


def _still_far(be: Backend, z: Array) -> int:
    """How many far rows, from the first, stay far when those before them have been kept."""
    xp, m = be.xp, z.shape[1]
    # The square of diagonal entry j is 1 more than row j's sum of squared coefficients by then.
    upper = be.qr_r(xp.concat([z.mT, be.eye(m, z.dtype)[None, :, :]], axis=1))
    near = xp.nonzero(xp.abs(xp.linalg.diagonal(upper))[0, :] < (1 + _MOST_SQUARES) ** 0.5)[0]
    return max(int(near[0]), 1) if near.shape[0] else m
