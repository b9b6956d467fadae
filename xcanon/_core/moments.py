"""The engine's first step: the count, mean and Gram matrix of each group, in one pass.

`weights` are ``(b, n, 1)``, and a row of weight 0 may hold anything. `codes` ``(1 or b, n)`` put
each row in one of `groups` groups. `beside` ``(1 or b, n, q)`` has more columns, after those of x.
`moments` also takes `Shared` rows, whose data sets must all have the same weights and codes.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from .._backend import Array, Backend, RowMap, Tree, copied, has_kernels, tree_map
from .blocks import over_data_sets
from .grouping import group_counts, group_sums, of_own_group
from .shared import (
    Samples,
    Shared,
    beside_each_other,
    crossed_products,
    flat,
    for_pairs,
    for_tables,
    unflat,
)
from .sums import (
    SHORT,
    or_ones,
    over_rows,
    present_rows,
    reciprocal,
    sum_products,
    total_weight,
    tree_sum,
    weigh,
)

AS_THEY_ARE = RowMap()

_SAMPLE = 32
"""The fewest rows averaged for a first guess at the mean. Its error counts once per variable."""


class GroupMoments(NamedTuple):
    """The moments of c groups. Each has the mean ``shift + mean``, or 0 if it is empty."""

    count: Array  # (b, c, 1), the sum of the weights
    shift: Array  # (b, c, p), a point near the mean, with no derivative
    mean: Array  # (b, c, p)
    gram: Array
    """Sums of squares and products about the groups' means: ``(b, p, p)``, or ``(b, c, p, p)``.

    They overflow, and lose ``eps * κ²``. `factor` knows where that matters.
    """

    def of_columns(self, columns: slice) -> "GroupMoments":
        """The moments of some of the variables."""
        shift, mean = self.shift[..., columns], self.mean[..., columns]
        return GroupMoments(self.count, shift, mean, self.gram[..., columns, columns])


def moments(
    be: Backend,
    x: Array,
    weights: Array | None = None,
    codes: Array | None = None,
    groups: int = 1,
    *,
    beside: Array | None = None,
    pooled: bool = True,
) -> GroupMoments:
    """The moments of each group of each data set. If `pooled`, their Gram matrices are summed.

    A negative weight gives NaN.
    """
    if isinstance(x, Shared) or isinstance(beside, Shared):
        x = x if beside is None else beside_each_other(x, beside)
        return _of_shared(be, x, weights, codes, groups, pooled)
    parts = part_moments(be, x, beside, weights, codes, groups=groups, pooled=pooled)
    if parts[0].shape[1] > 1:
        count, shift, mean, gram = merged(be, *parts)
        return GroupMoments(count, shift, mean, gram[:, 0, ...] if pooled else gram)
    count, shift, mean, gram = parts
    gram = gram[:, 0, 0, ...] if pooled else gram[:, 0, ...]
    return GroupMoments(count[:, 0, ...], shift[:, 0, ...], mean[:, 0, ...], gram)


def _of_shared(
    be: Backend, x: Shared, weights: Array | None, codes: Array | None, groups: int, pooled: bool
) -> GroupMoments:
    xp, batch, sizes = be.xp, x.outline.shape, [math.prod(own.shape) for own in x.tables]
    if isinstance(x, Samples):
        each = [_of_tables(be, (table,), None) for table in x.tables]
    elif x.size < max(2 * max(sizes), groups * sum(sizes)):  # a plain pass costs less

        def of_block(last: Array, first: Tree, weights: Array | None) -> GroupMoments:
            rows = xp.concat(first, axis=2) if first[1:] else first[0]
            return moments(be, rows, weights, codes, groups, beside=last, pooled=pooled)

        rows = for_pairs(be, x.tables, batch)
        return over_data_sets(be, of_block, rows[-1], rows[:-1], weights)
    elif codes is None:
        each = [_of_tables(be, x.tables, weights)]
    else:
        present = 1.0 if weights is None else weights[:1, ...]
        members = (xp.astype(codes[:, :, None] == at, x.dtype) * present for at in range(groups))
        each = [_of_tables(be, x.tables, own) for own in members]

    def of_groups(parts: list[Array], axis: int) -> Array:
        parts = xp.broadcast_arrays(*parts)
        return for_pairs(be, xp.concat(parts, axis=axis) if parts[1:] else parts[0], batch)

    count, shift, mean = (of_groups([own[at] for own in each], -2) for at in range(3))
    if not pooled:
        gram = of_groups([own.gram[..., None, :, :] for own in each], -3)
    else:
        gram = for_pairs(be, sum((own.gram for own in each[1:]), each[0].gram), batch)
    return GroupMoments(copied(count), shift, mean, gram)


def _of_tables(be: Backend, tables: tuple[Array, ...], weights: Array | None) -> GroupMoments:
    """The moments of tables side by side, with the batch axes that they broadcast to.

    The largest table's products with all the others are one matrix product.
    """
    xp, at = be.xp, max(range(len(tables)), key=lambda at: math.prod(tables[at].shape))
    table, others = tables[at], tables[:at] + tables[at + 1 :]
    rows, weights = flat(be, table), None if weights is None else weights[:1, ...]
    if not others:
        return unflat(be, moments(be, rows, for_tables(be, weights, rows.shape[:1])), table)

    def centred(rows: Array, known: GroupMoments) -> Array:
        return _by_roots(be, (rows - known.shift) - known.mean, weights)

    def joined(arrays: Any, axis: int = -1) -> Array:
        batch = np.broadcast_shapes(*(array.shape[:-2] for array in arrays))
        return xp.concat([xp.broadcast_to(a, (*batch, *a.shape[-2:])) for a in arrays], axis=axis)

    rest = _of_tables(be, others, weights)
    columns, (n, k) = centred(joined(others), rest), (rows.shape[1], rest.mean.shape[-1])
    longest = SHORT * (64 if xp.finfo(rows.dtype).bits == 64 else 1)  # a longer sum goes in parts
    if math.prod(columns.shape) == n * k and n <= longest:
        count = xp.reshape(rest.count, (1, 1, 1))
        shares = _by_roots(
            be, reciprocal(be, count, count > 0) + be.full((n, 1), 0.0, rows.dtype), weights
        )
        columns = xp.concat([flat(be, columns), shares], axis=2)[0, ...]
        shift, found = unflat(be, products_with_shared(be, rows, weights, columns), table)
        cross, mean = found[..., :k], found[..., k : k + 1].mT
        gram = found[..., k + 1 :] - rest.count * mean.mT * mean
    else:
        _, shift, mean, gram = own = _of_tables(be, (table,), weights)
        cross = crossed_products(be, centred(table, own), columns)
    start = sum(other.shape[-1] for other in others[:at])

    def in_place(of_others: Array, of_table: Array) -> Array:
        return joined([of_others[..., :start], of_table, of_others[..., start:]])

    above = in_place(rest.gram, cross.mT)
    gram = joined([above[..., :start, :], in_place(cross, gram), above[..., start:, :]], -2)
    return GroupMoments(rest.count, in_place(rest.shift, shift), in_place(rest.mean, mean), gram)


@has_kernels
def products_with_shared(be: Backend, x: Array, weights: Array | None, columns: Array) -> Tree:
    """A point near each table's mean, and the products ``(b, q, k + q)`` of its rows less that.

    They are with the k `columns`, which have been multiplied by the roots of the `weights`
    ``(1, n, 1)``, and with themselves.
    """
    xp, (_, n, q) = be.xp, x.shape

    def of_block(x: Array) -> Tree:
        x = present_rows(be, x, weights)
        each = tree_map(lambda array: xp.broadcast_to(array, (x.shape[0], n, 1)), weights)
        shift = be.stop_gradient(guess_mean(be, x, each, total_weight(be, x, each)))
        y = xp.reshape(_by_roots(be, x - shift, weights).mT, (-1, n))
        cross, y = xp.reshape(y @ columns, (-1, q, columns.shape[1])), xp.reshape(y, (-1, q, n))
        return shift, xp.concat([cross, be.squares(y)[..., None] if q == 1 else y @ y.mT], axis=2)

    return be.map_blocks(of_block, (x,), cost=n * q // 2)


def _by_roots(be: Backend, rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else be.xp.where(weights != 0, rows * be.xp.sqrt(weights), 0.0)


@has_kernels
def part_moments(
    be: Backend,
    x: Array,
    beside: Array | None,
    weights: Array | None,
    codes: Array | None,
    *,
    groups: int,
    pooled: bool,
) -> Tree:
    """The `GroupMoments` of each part of the rows, along a new axis 1. A kernel may take several.

    The Gram matrices are ``(b, parts, 1 or c, p, p)``.
    """
    x = present_rows(be, _joined(be, x, beside), weights)
    weights = weights if weights is None else be.xp.where(weights < 0, math.nan, weights)
    if codes is None:
        count = total_weight(be, x, weights)
        shift = be.stop_gradient(guess_mean(be, x, weights, count))
        total, gram = finite_moments(be, x, weights, RowMap(shift))
        mean = total / (count if weights is None else be.xp.where(count > 0, count, 1.0))
        gram = (gram - total.mT * mean)[:, None, :, :]
    else:
        count, shift, mean, gram = _moments_of_groups(be, x, weights, codes, groups, pooled)
    return count[:, None, ...], shift[:, None, ...], mean[:, None, ...], gram[:, None, ...]


def _moments_of_groups(
    be: Backend, x: Array, weights: Array | None, codes: Array, c: int, pooled: bool
) -> Tree:
    """Products are taken about a first guess at each mean, and then moved to the mean itself."""
    count = group_counts(be, weights, codes, c, x.dtype)
    share = reciprocal(be, count, count > 0)
    # Shares of the rows are summed, since the rows' own sum could overflow.
    shares = weigh(of_own_group(be, share, codes), weights)
    shift = be.stop_gradient(group_sums(be, x, codes, c, shares))
    y = x - of_own_group(be, shift, codes)
    total = group_sums(be, y, codes, c, weights)
    mean = total * share
    if pooled:
        gram = finite_moments(be, y, weights, AS_THEY_ARE, "gram")[1] - total.mT @ mean
        gram = gram[:, None, :, :]
    else:
        moved = mean[..., None] * mean[..., None, :] * count[..., None]
        gram = _gram_by_group(be, y, weights, codes, c) - moved
    return be.xp.broadcast_to(count, (x.shape[0], c, 1)), shift, mean, gram


def merged(be: Backend, count: Array, shift: Array, mean: Array, gram: Array) -> Tree:
    """The moments of all the parts along axis 1 together, about the shift of the heaviest."""
    xp, total = be.xp, tree_sum(be, count)
    heaviest = xp.broadcast_to(xp.argmax(count, axis=1, keepdims=True), shift[:, :1, ...].shape)
    origin = xp.take_along_axis(shift, heaviest, axis=1)
    gaps = xp.where(count != 0, (shift - origin) + mean, 0.0)
    centre = tree_sum(be, gaps * (count * reciprocal(be, total, total > 0)[:, None, ...]))
    gaps = gaps - centre[:, None, ...]
    rows = xp.permute_dims(gaps * xp.sqrt(count), (0, 2, 1, 3))
    rows = xp.reshape(rows, (rows.shape[0] * gram.shape[2], -1, rows.shape[-1]))
    between = xp.reshape(gram_of(be, rows, None), gram[:, 0, ...].shape)
    # The shift moves to the mean, and what it cannot hold stays behind.
    origin = origin[:, 0, ...]
    shift = be.stop_gradient(origin + centre)
    return total, shift, (origin - shift) + centre, tree_sum(be, gram) + between


def sums_and_products(
    be: Backend,
    x: Array,
    weights: Array | None,
    row_map: RowMap = AS_THEY_ARE,
    codes: Array | None = None,
    groups: int = 1,
    *,
    beside: Array | None = None,
    pooled: bool = True,
    only: Literal["sums", "gram"] | None = None,
) -> tuple[Array, Array]:
    """Each group's column sums ``(b, c, m)`` and the Gram matrix, of the mapped rows as they stand.

    The map's shift and mean may have a row for each group. With `only`, the other may be None.
    The weights may have either sign.
    """
    options: Any = {"groups": groups, "pooled": pooled, "only": only}
    sums, gram = mapped_moments(be, x, beside, weights, codes, row_map, **options)
    if gram is not None:
        gram = tree_sum(be, gram[:, :, 0, ...] if pooled else gram)
    return sums if sums is None else tree_sum(be, sums), gram


@has_kernels
def mapped_moments(
    be: Backend,
    x: Array,
    beside: Array | None,
    weights: Array | None,
    codes: Array | None,
    row_map: RowMap,
    *,
    groups: int,
    pooled: bool,
    only: str | None,
) -> Tree:
    """`sums_and_products` of each part of the rows, laid out as in `part_moments`."""
    x = _harmless_if_absent(be, _joined(be, x, beside), weights, row_map)
    if codes is None:
        sums, gram = finite_moments(be, x, weights, row_map, only)
    else:
        own = (step if step is None else of_own_group(be, step, codes) for step in row_map[:3])
        y = be.mapped(x, RowMap(*own, row_map.matrix))  # type: ignore[call-arg]
        sums = None if only == "gram" else group_sums(be, weigh(y, weights), codes, groups)
        if not pooled:
            gram = _gram_by_group(be, y, weights, codes, groups)
            return sums if sums is None else sums[:, None, ...], gram[:, None, ...]
        gram = None if only == "sums" else finite_moments(be, y, weights, AS_THEY_ARE, "gram")[1]
    return (
        None if sums is None else sums[:, None, ...],
        None if gram is None else gram[:, None, None, ...],
    )


def _harmless_if_absent(be: Backend, x: Array, weights: Array | None, row_map: RowMap) -> Array:
    """The rows, with 0 for whatever could spoil a sum from a row of weight 0.

    A weight that is computed from the data may pass through 0, and the derivative in it needs the
    row. So finite rows stay, unless a map might make them overflow.
    """
    if weights is None or (be.on_host(weights) and be.any(weights == 0) is False):
        return x
    if row_map is AS_THEY_ARE and be.is_differentiated(weights):
        return be.xp.where((weights != 0) | be.xp.isfinite(x), x, 0.0)
    return present_rows(be, x, weights)


def _joined(be: Backend, x: Array, beside: Array | None) -> Array:
    if beside is None:
        return x
    return be.xp.concat([x, be.xp.broadcast_to(beside, (*x.shape[:2], beside.shape[2]))], axis=-1)


@has_kernels
def finite_moments(
    be: Backend, x: Array, weights: Array | None, row_map: RowMap, only: str | None = None
) -> Tree:
    """The column sums ``(b, 1, m)`` and the Gram matrix ``(b, m, m)`` of finite mapped rows."""

    def factors(x: Array, weights: Array | None) -> Tree:
        y = be.mapped(x, row_map)
        sums = [] if only == "gram" else [(weights, y)]
        return sums if only == "sums" else [*sums, (weigh(y, weights), y)]

    found = sum_products(be, factors, x, weights)
    return None if only == "gram" else found[0], None if only == "sums" else found[-1]


def _gram_by_group(be: Backend, y: Array, weights: Array | None, codes: Array, c: int) -> Array:
    """By whichever takes fewer passes over the rows, and never an array of n outer products."""
    xp, p = be.xp, y.shape[2]
    if c > p:
        weighed = weigh(y, weights)
        return be.map_range(lambda j: group_sums(be, weighed * y[..., j, None], codes, c), p)
    present = or_ones(be, weights, y)

    def of_group(at: Any) -> Array:
        members = xp.where(codes[:, :, None] == at, present, 0.0)
        return finite_moments(be, y, members, AS_THEY_ARE, "gram")[1]

    return xp.moveaxis(be.map_range(of_group, c), -1, 1)


def mean_of(
    be: Backend, x: Array, weights: Array | None, count: Array, row_map: RowMap = AS_THEY_ARE
) -> Array:
    """The weighted mean of the mapped rows, ``(b, 1, p)``; 0 where no row has weight."""
    sums = sums_and_products(be, x, weights, row_map, only="sums")[0]
    return sums / be.xp.where(count > 0, count, 1.0)


def gram_of(be: Backend, x: Array, weights: Array | None, row_map: RowMap = AS_THEY_ARE) -> Array:
    """The weighted sums of squares and products of the mapped rows."""
    return sums_and_products(be, x, weights, row_map, only="gram")[1]


@has_kernels
def guess_mean(be: Backend, x: Array, weights: Array | None, count: Array) -> Array:
    """A point near the mean of finite rows. Differences from it are exact under a large offset."""
    if weights is not None:
        total = finite_moments(be, x, weights, AS_THEY_ARE, "sums")[0]
        return total / be.xp.where(count > 0, count, 1.0)
    # An odd stride does not keep meeting the same phase of data that alternate.
    sample = x[:, :: (x.shape[1] // max(_SAMPLE, x.shape[2])) | 1, :]
    return be.column_sums(sample / sample.shape[1])  # the sum itself could overflow


@has_kernels
def rows_within(be: Backend, x: Array, *, limit: float) -> Array:
    """Flags ``(..., n)`` for the rows in which no entry is NaN, or larger in size than `limit`."""

    def of_block(x: Array) -> Array:
        within = be.xp.abs(x) <= limit
        if be.on_host(x) and be.any(~within) is False:  # far faster than a look at each short row
            return be.full(x.shape[:-1], True)
        return be.xp.all(within, axis=-1)

    return over_rows(be, of_block, x)


def finite_rows(be: Backend, x: Array) -> Array:
    """`rows_within` the range of the dtype: those with no NaN or infinity."""
    if (found := be.kernel("rows_within", x, limit=float(be.xp.finfo(x.dtype).max))) is not None:
        return found
    # A row's mean cannot overflow, and takes one pass with no array of flags. On PyTorch that is
    # 2 to 10 times as fast as the comparisons, but it can test no lower limit.
    share = be.full((x.shape[-1],), 0.5 / max(x.shape[-1], 1), x.dtype)
    return be.xp.isfinite(x @ share if be.is_traced(x) else over_rows(be, lambda x: x @ share, x))


def tsqr(be: Backend, x: Array, weights: Array | None, row_map: RowMap = AS_THEY_ARE) -> Array:
    """At most p rows with the Gram matrix of the mapped rows, by QR, which squares nothing."""

    def reduce(y: Array) -> Array:
        return be.qr_r(y) if y.shape[1] > y.shape[2] else y

    def reduce_block(x: Array, weights: Array | None) -> Array:
        return reduce(
            weigh(be.mapped(x, row_map), None if weights is None else be.xp.sqrt(weights))
        )

    rows = be.kernel("block_triangles", x, row_map) if weights is None else None
    return reduce(over_rows(be, reduce_block, x, weights, reduces=True) if rows is None else rows)
