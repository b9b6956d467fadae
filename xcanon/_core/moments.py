"""Passes over the rows of data sets, in blocks, with sums that stay accurate for any n."""

import math
from collections.abc import Callable

from .._backend import Array, Backend, RowMap, Tree, tree_map

SHORT = 1024
"""Data sets of up to this many rows are never split."""

AS_THEY_ARE = RowMap()

_SAMPLE = 32
"""The fewest rows averaged for a first guess at the mean. Its error counts once per variable."""


def _run_length(p: int) -> int:
    """Rows summed in one product: few enough to round little, enough to dwarf a p x p result.

    Equal rows all round the same way, so on sorted data the error grows with the run itself.
    """
    return max(128, 8 * p)


def over_rows(
    be: Backend, function: Callable[..., Tree], x: Array, *others: Tree, reduces: bool = False
) -> Tree:
    """Apply `function` to blocks of the rows of `x` and `others`, and join the results.

    If it `reduces` each block to about p x p numbers, the blocks are long enough to dwarf those.
    """
    *batch, n, p = x.shape
    if isinstance(n, int) and n <= SHORT:  # it is symbolic in an exported program
        return function(x, *others)
    cost, least = math.prod(batch) * p, max(SHORT, 16 * p if reduces else 0)
    return be.map_blocks(function, (x, *others), axis=len(batch), cost=cost, at_least=least)


def tree_sum(be: Backend, terms: Array) -> Array:
    """Sum over axis 1 by halves. Libraries add along such an axis one term at a time."""
    while (count := terms.shape[1]) > 8:
        half = count // 2
        folded = terms[:, :half, ...] + terms[:, half : 2 * half, ...]
        terms = be.xp.concat([folded, terms[:, 2 * half :, ...]], axis=1) if count % 2 else folded
    return terms[:, 0, ...] if count == 1 else be.xp.sum(terms, axis=1)


def _products_by_run(be: Backend, left: Array | None, right: Array) -> Array:
    """``left.mT @ right`` as the sum of short runs of rows, ``(b, 1, ·, p)``."""
    _, n, p = right.shape
    run = _run_length(p)
    whole = n - n % run

    def product(part: Callable[[Array], Array]) -> Array:
        return be.column_sums(part(right)) if left is None else part(left).mT @ part(right)

    def runs(rows: Array) -> Array:
        return be.xp.reshape(rows[:, :whole, :], (rows.shape[0], n // run, run, rows.shape[-1]))

    if n <= run:
        return product(lambda rows: rows)[:, None, :, :]
    total = tree_sum(be, product(runs))
    if whole < n:
        total = total + product(lambda rows: rows[:, whole:, :])
    return total[:, None, :, :]


def sum_products(be: Backend, factors: Callable[..., Tree], x: Array, *others: Tree) -> Tree:
    """Sum ``left.mT @ right`` over all rows, for each pair in ``factors(x, *others)``.

    A `left` of None stands for a column of ones.
    """

    def products(*block: Tree) -> Tree:
        return tuple(_products_by_run(be, left, right) for left, right in factors(*block))

    terms = over_rows(be, products, x, *others, reduces=True)
    return tree_map(lambda own: tree_sum(be, own), terms)


def sums_and_products(be: Backend, x: Array, weights: Array | None, row_map: RowMap) -> Tree:
    """`Backend.fused_moments`, with weights, on any library."""

    def factors(x: Array, weights: Array | None) -> Tree:
        y = be.mapped(x, row_map)
        return [(weights, y), (weigh(y, weights), y)]

    fused = be.fused_moments(x, row_map) if weights is None else None
    return fused or sum_products(be, factors, x, weights)


def or_ones(be: Backend, weights: Array | None, rows: Array) -> Array:
    """The weights of `rows` as a column, all 1 if there are none."""
    return be.full((*rows.shape[:-1], 1), 1.0, rows.dtype) if weights is None else weights


def weigh(rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else rows * weights


def total_weight(be: Backend, x: Array, weights: Array | None) -> Array:
    """The number that stands for n, ``(b, 1, 1)``."""
    if weights is None:
        return be.full((x.shape[0], 1, 1), x.shape[1], x.dtype)
    return tree_sum(be, weights)[:, None, :]


def _fused_if_long(be: Backend, x: Array, weights: Array | None, row_map: RowMap) -> Tree:
    """A kernel's sums and products, where that is quicker even if only one of them is wanted."""
    return be.fused_moments(x, row_map) if weights is None and x.shape[1] > SHORT else None


def mean_of(
    be: Backend, x: Array, weights: Array | None, count: Array, row_map: RowMap = AS_THEY_ARE
) -> Array:
    """The weighted mean of the mapped rows, ``(b, 1, p)``; 0 where no row has weight."""
    sums = _fused_if_long(be, x, weights, row_map)
    sums = sums or sum_products(be, lambda x, w: [(w, be.mapped(x, row_map))], x, weights)
    return sums[0] / be.xp.where(count > 0, count, 1.0)


def guess_mean(be: Backend, x: Array, weights: Array | None, count: Array) -> Array:
    """A point near the mean. Differences from it are exact where an offset is large."""
    if weights is not None:
        return mean_of(be, x, weights, count)
    # An odd stride does not keep meeting the same phase of data that alternate.
    sample = x[:, :: (x.shape[1] // max(_SAMPLE, x.shape[2])) | 1, :]
    return be.column_sums(sample / sample.shape[1])  # the sum itself could overflow


def gram_of(be: Backend, x: Array, weights: Array | None, row_map: RowMap = AS_THEY_ARE) -> Array:
    """The weighted sums of squares and products of the mapped rows."""

    def factors(x: Array, weights: Array | None) -> Tree:
        y = be.mapped(x, row_map)
        return [(weigh(y, weights), y)]

    return (_fused_if_long(be, x, weights, row_map) or sum_products(be, factors, x, weights))[-1]


def tsqr(be: Backend, x: Array, weights: Array | None, row_map: RowMap = AS_THEY_ARE) -> Array:
    """At most p rows with the Gram matrix of the mapped rows, by QR, which squares nothing."""

    def reduce(y: Array) -> Array:
        return be.qr_r(y) if y.shape[1] > y.shape[2] else y

    def reduce_block(x: Array, weights: Array | None) -> Array:
        return reduce(
            weigh(be.mapped(x, row_map), None if weights is None else be.xp.sqrt(weights))
        )

    rows = be.fused_tsqr(x, row_map) if weights is None else None
    return reduce(over_rows(be, reduce_block, x, weights, reduces=True) if rows is None else rows)
