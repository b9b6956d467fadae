"""Passes over the rows of data sets, in blocks, with sums that stay accurate for any n."""

import math
from collections.abc import Callable

from .._backend import Array, Backend, Tree, has_kernels, tree_map

SHORT = 1024
"""Data sets of up to this many rows are never split."""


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


@has_kernels
def tree_sum(be: Backend, terms: Array) -> Array:
    """Sum over axis 1 by halves. Libraries add along such an axis one term at a time."""
    while (count := terms.shape[1]) > 8:
        half = count // 2
        folded = terms[:, :half, ...] + terms[:, half : 2 * half, ...]
        terms = be.xp.concat([folded, terms[:, 2 * half :, ...]], axis=1) if count % 2 else folded
    return terms[:, 0, ...] if count == 1 else be.xp.sum(terms, axis=1)


def _product(be: Backend, left: Array | None, right: Array) -> Array:
    return be.column_sums(right) if left is None else left.mT @ right


def _products_by_run(be: Backend, left: Array | None, right: Array) -> Array:
    """``left.mT @ right`` as the sum of short runs of rows, ``(b, 1, ·, p)``."""
    _, n, p = right.shape
    run, factors = _run_length(p), (left, right)
    whole = n - n % run

    def runs(rows: Array) -> Array:
        return be.xp.reshape(rows[:, :whole, :], (rows.shape[0], n // run, run, rows.shape[-1]))

    if n <= run:
        return _product(be, *factors)[:, None, :, :]
    total = tree_sum(be, _product(be, *tree_map(runs, factors)))
    if whole < n:
        total = total + _product(be, *tree_map(lambda rows: rows[:, whole:, :], factors))
    return total[:, None, :, :]


def sum_products(be: Backend, factors: Callable[..., Tree], x: Array, *others: Tree) -> Tree:
    """Sum ``left.mT @ right`` over all rows, for each pair in ``factors(x, *others)``.

    A `left` of None stands for a column of ones.
    """

    def products(*block: Tree) -> Tree:
        return tuple(_products_by_run(be, left, right) for left, right in factors(*block))

    if x.shape[1] <= _run_length(0):
        return tuple([_product(be, left, right) for left, right in factors(x, *others)])
    terms = over_rows(be, products, x, *others, reduces=True)
    return tree_map(lambda own: tree_sum(be, own), terms)


def row_sums(be: Backend, rows: Array) -> Array:
    """Sums along a short last axis, where a product is the quicker."""
    return rows @ be.full(rows.shape[-1:], 1.0, rows.dtype)


def sum_of_squares(be: Backend, matrix: Array) -> Array:
    """Of all the entries of each matrix."""
    *batch, m, p = matrix.shape
    return be.squares(be.xp.reshape(matrix, (*batch, m * p)))


def or_ones(be: Backend, weights: Array | None, rows: Array) -> Array:
    """The weights of `rows` as a column, all 1 if there are none."""
    return be.full((*rows.shape[:-1], 1), 1.0, rows.dtype) if weights is None else weights


def weigh(rows: Array, weights: Array | None) -> Array:
    return rows if weights is None else rows * weights


def total_weight(be: Backend, x: Array, weights: Array | None) -> Array:
    """The number that stands for n, ``(b, 1, 1)``."""
    if weights is None:
        return be.full((x.shape[0], 1, 1), x.shape[1], x.dtype)
    if isinstance(n := weights.shape[1], int) and n <= _run_length(1):
        return be.column_sums(weights)
    return tree_sum(be, weights)[:, None, :]


def present_rows(be: Backend, rows: Array, weights: Array | None) -> Array:
    """Put 0 in the rows that have no weight."""
    return rows if weights is None else be.xp.where(weights != 0, rows, 0.0)


def reciprocal(be: Backend, values: Array, wanted: Array) -> Array:
    """``1 / values`` where `wanted`, else 0, with no NaN in the derivative."""
    return be.xp.where(wanted, 1 / be.xp.where(wanted, values, 1.0), 0.0)
