"""R and its inverse from the moments of groups: for the pooled Gram matrix, or for each group's."""

from typing import NamedTuple

from .._backend import Array, Backend, Tree
from .cholesky_qr import FactorInput, first_pass, second_pass, typical_mean
from .factorization import Factorization
from .location import Location
from .moments import GroupMoments
from .shared import is_shared, recompute_rows
from .tolerances import Tolerance, limits
from .triangular import Triangular

_GROUP_SLACK = 8.0
"""How much larger κ² may be for one group's covariance than for the data as a whole.

A small group is ill-conditioned by chance. Its covariance only enters traces, in which rounding
averages out, while `Limits.one_pass` allows for the worst single row.
"""


class MomentInput(NamedTuple):
    """The arguments that gave some `moments`."""

    x: Array
    weights: Array | None
    codes: Array | None = None
    beside: Array | None = None


def pooled_root(
    be: Backend, known: GroupMoments, tolerance: Tolerance, rows: MomentInput | None = None
) -> tuple[Array, Array, Array]:
    """R of the pooled Gram matrix and its inverse, and flags where those are not accurate.

    Given the `rows`, data that are only ill-conditioned get a second pass in place of a flag.
    """
    xp, (count, shift, mean, gram), bound = be.xp, known, limits(be, known.gram, tolerance)
    if shift.shape[1] > 1:
        count, shift = typical_mean(be, count, shift)
        mean = xp.zeros_like(shift)
    upper, inverse, length, second, fallback = first_pass(
        be, gram, count, shift, mean, None, limits=bound
    )
    if rows is None or be.is_traced(second) or (be.on_host(gram) and not be.any(second)):
        return upper, inverse, second | fallback
    x, weights, codes, beside = rows
    if is_shared(rows):
        if not be.any(second):
            return upper, inverse, fallback
        found = upper, inverse, fallback
        return recompute_rows(be, second, found, _from_rows, (known, rows), tolerance=tolerance)
    if beside is not None:
        if not be.any(second):  # which spares the copy
            return upper, inverse, fallback
        x = xp.concat([x, beside], axis=-1)
    codes = None if shift is known.shift or codes is None else xp.broadcast_to(codes, x.shape[:2])
    location, rank = Location(shift, None, mean, count, length), be.full(x.shape[:1], x.shape[2])
    arrays = (
        FactorInput(x, weights, None, known, codes),
        Factorization(location, Triangular(inverse, upper), rank),
    )
    inverse, upper, flags = second_pass(be, *arrays, second, fallback, limits=bound, mask=False)
    return upper, inverse, fallback if flags is None else flags


def _from_rows(
    be: Backend, known: GroupMoments, rows: MomentInput, *, tolerance: Tolerance
) -> Tree:
    return pooled_root(be, known, tolerance, rows)


def group_roots(
    be: Backend, known: GroupMoments, tolerance: Tolerance
) -> tuple[Array, Array, Array]:
    """One pass for each group's own Gram matrix, ``(b, c, p, p)``, with flags for any group."""
    xp, (b, c, p) = be.xp, known.shift.shape
    rows = known.count, known.shift, known.mean
    count, shift, mean = (xp.reshape(row, (b * c, 1, row.shape[2])) for row in rows)
    gram, bound = xp.reshape(known.gram, (b * c, p, p)), limits(be, known.gram, tolerance)
    bound = bound._replace(one_pass=_GROUP_SLACK * bound.one_pass)
    upper, inverse, _, second, fallback = first_pass(
        be, gram, count, shift, mean, None, limits=bound
    )
    flags = xp.any(xp.reshape(second | fallback, (b, c)), axis=1)
    return xp.reshape(upper, (b, c, p, p)), xp.reshape(inverse, (b, c, p, p)), flags
