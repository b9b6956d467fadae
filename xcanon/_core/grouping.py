"""Sums and means within groups, in memory that is linear in n for any number of groups.

`codes` is ``(1, n)`` when the batch shares them, and otherwise ``(b, n)``.
"""

from typing import NamedTuple

from .._backend import Array, Backend, DType, Tree, has_kernels
from .sums import present_rows, reciprocal, sum_products, weigh

_FEW, _MOST = 32, 256
"""Groups are summed by a product with their indicators if they are few, or if they are no more
than the variables and at most `_MOST`."""

_CHOSEN = 6
"""Among so few groups a row's own is chosen by comparisons, which fuse with what follows."""


def group_sums(
    be: Backend, rows: Array, codes: Array, c: int, weights: Array | None = None
) -> Array:
    """The weighted sum of the finite ``(b, n, p)`` rows in each of c groups, ``(b, c, p)``."""
    if c > max(_FEW, min(rows.shape[-1], _MOST)):
        return _sums_by_sorting(be, weigh(rows, weights), codes, c)

    def factors(rows: Array, codes: Array, weights: Array | None) -> Tree:
        # With the rows along the last axis, the comparison's inner loop is the long one.
        members = weigh(be.xp.astype(codes.mT == be.arange(c)[:, None], rows.dtype).mT, weights)
        return [(be.xp.broadcast_to(members, (*rows.shape[:2], c)), rows)]

    return sum_products(be, factors, rows, codes[:, :, None], weights)[0]


def group_counts(be: Backend, weights: Array | None, codes: Array, c: int, dtype: DType) -> Array:
    """The weight of each group, ``(1 or b, c, 1)``."""
    if weights is None and be.compiles and c <= _FEW:  # one kernel, where a sum takes several
        members = codes[:, None, :] == be.arange(c)[:, None]
        return be.xp.astype(be.xp.count_nonzero(members, axis=-1, keepdims=True), dtype)
    each = be.full((*codes.shape, 1), 1.0, dtype) if weights is None else weights
    return group_sums(be, each, codes, c)


def _sums_by_sorting(be: Backend, rows: Array, codes: Array, c: int) -> Array:
    """Bring each group together, then add rows 1, 2, 4, ... apart while they are in one group."""
    xp = be.xp
    sets, n = codes.shape
    order = xp.argsort(codes, axis=1, stable=True)
    codes, sums = xp.take_along_axis(codes, order, axis=1), be.take_rows(rows, order)
    for gap in (2**step for step in range((n - 1).bit_length())):
        together = codes[:, gap:] == codes[:, : n - gap]
        if be.any(together) is False:
            break
        earlier = xp.where(together[:, :, None], sums[:, : n - gap, :], 0.0)
        sums = xp.concat([sums[:, :gap, :], sums[:, gap:, :] + earlier], axis=1)
    # The last row of each group now holds its sum. One search finds them in every data set.
    start = be.arange(sets)[:, None]
    ends = xp.searchsorted(xp.reshape(codes + c * start, (-1,)), be.arange(sets * c), side="right")
    last = xp.reshape(ends, (sets, c)) - 1 - n * start
    last = xp.where(last < 0, 0, last)
    found = xp.take_along_axis(codes, last, axis=1) == be.arange(c)
    return xp.where(found[:, :, None], be.take_rows(sums, last), 0.0)


def of_own_group(be: Backend, values: Array, codes: Array) -> Array:
    """For each row, its group's entry of the ``(b, c, p)`` values; it broadcasts to the rows."""
    if values.shape[1] == 1:
        return values
    if codes.shape[0] == 1:
        return be.xp.take(values, codes[0, :], axis=1)
    return be.take_rows(values, codes)


def group_means(be: Backend, rows: Array, weights: Array | None, codes: Array, c: int) -> Array:
    """For each row, the mean of its group. For rows with no large offset, such as a basis."""
    counts = group_counts(be, weights, codes, c, rows.dtype)
    means = group_sums(be, weigh(rows, weights), codes, c) * reciprocal(be, counts, counts > 0)
    return of_own_group(be, means, codes)


class Centred(NamedTuple):
    """Rows about their own group's mean, which is ``shift + mean``, or 0 for an empty group."""

    rows: Array  # (b, n, p), 0 where there is no weight
    shift: Array  # (b, c, p)
    mean: Array  # (b, c, p)
    counts: Array  # (b, c, 1)


def centre_groups(be: Backend, x: Array, weights: Array | None, codes: Array, c: int) -> Centred:
    """Centre each group from a point near its own mean, so that no offset costs digits."""
    return Centred(*centred_in_groups(be, x, weights, codes, c))


@has_kernels
def centred_in_groups(be: Backend, x: Array, weights: Array | None, codes: Array, c: int) -> Tree:
    """The fields of `Centred`."""
    if not be.on_host(x) and (found := _centred_on_device(be, x, weights, codes, c)):
        return found
    counts = be.xp.broadcast_to(group_counts(be, weights, codes, c, x.dtype), (x.shape[0], c, 1))
    # Shares, since a sum of the rows themselves could overflow.
    share = of_own_group(be, reciprocal(be, counts, counts > 0), codes)
    share = weigh(share, weights)
    shift = group_sums(be, x * share, codes, c)
    # Once corrected, the shift is the nearest float to the mean: a constant column's own value.
    shift = shift + group_sums(be, (x - of_own_group(be, shift, codes)) * share, codes, c)
    shift = be.stop_gradient(shift)
    y = x - of_own_group(be, shift, codes)
    mean = group_sums(be, y * share, codes, c)
    y = y - of_own_group(be, be.optimization_barrier(mean), codes)
    return present_rows(be, y, weights), shift, mean, counts


def _centred_on_device(be: Backend, x: Array, weights: Array | None, codes: Array, c: int) -> Tree:
    """In two passes, by a kernel for the moments, whose shift is a constant column's own value."""
    found = be.kernel("part_moments", x, None, weights, codes, groups=c, pooled=True)
    if found is None or found[0].shape[1] > 1:
        return None
    counts, shift, mean = (part[:, 0, ...] for part in found[:3])

    def of_own(values: Array) -> Array:
        if c > _CHOSEN:
            return of_own_group(be, values, codes)
        own = values[:, :1, :]
        for at in range(1, c):
            own = be.xp.where(codes[:, :, None] == at, values[:, at : at + 1, :], own)
        return own

    return present_rows(be, (x - of_own(shift)) - of_own(mean), weights), shift, mean, counts
