"""Tables that several data sets share. Each keeps its own batch, and stands for the whole.

`moments` reads each table once, and broadcasts only the small results. A step that needs the rows
of single data sets gets them from `recompute_rows`, or those of all from `expanded`.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._backend import Array, Backend, DType, Tree, leaves, tree_map
from .sums import sum_products

unexpanded: ContextVar[bool] = ContextVar("unexpanded", default=False)
"""Whether the batch in hand fits in memory only as long as no table is expanded."""


class ExpansionError(Exception):
    """A step has no room to expand a table. `in_batch_blocks` starts again with smaller blocks."""


class Shared(NamedTuple):
    """Stands for rows ``(b, n, p)``: those of the `tables`, broadcast and put side by side."""

    tables: tuple[Array, ...]  # (..., n, ·), each with as many axes as the batch, and two more
    outline: Array  # only its shape counts, which is that of the batch

    @property
    def shape(self) -> tuple[int, int, int]:
        n, p = self.tables[0].shape[-2], sum(table.shape[-1] for table in self.tables)
        return math.prod(self.outline.shape), n, p

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DType:
        return self.tables[0].dtype


class Samples(Shared):
    """The same with the tables one above another. Each holds the rows of one group."""

    @property
    def shape(self) -> tuple[int, int, int]:
        n, p = sum(table.shape[-2] for table in self.tables), self.tables[0].shape[-1]
        return math.prod(self.outline.shape), n, p


def beside_each_other(*rows: Shared | Array) -> Shared:
    """Their columns in turn. Rows that are not `Shared` must be the same for all data sets."""
    outline = next(own.outline for own in rows if isinstance(own, Shared))
    first = (*[None] * outline.ndim, 0, ...)
    tables = (own.tables if isinstance(own, Shared) else (own[first],) for own in rows)
    return Shared(sum(tables, ()), outline)


def flat(be: Backend, table: Array) -> Array:
    return be.xp.reshape(table, (math.prod(table.shape[:-2]), *table.shape[-2:]))


def unflat(be: Backend, arrays: Tree, table: Array) -> Tree:
    """Give arrays that have an entry for each of the data sets of a `table` its batch axes."""
    return tree_map(lambda own: be.xp.reshape(own, (*table.shape[:-2], *own.shape[1:])), arrays)


def for_pairs(be: Backend, arrays: Tree, batch: tuple[int, ...]) -> Tree:
    """Broadcast the leading axes of each array to the `batch`, and make them one."""

    def repeated(array: Array) -> Array:
        rest = array.shape[len(batch) :]
        return be.xp.reshape(be.xp.broadcast_to(array, (*batch, *rest)), (math.prod(batch), *rest))

    return tree_map(repeated, arrays)


def for_tables(be: Backend, weights: Array | None, batch: tuple[int, ...]) -> Array | None:
    """The weights that all data sets share, for those of a `batch`."""
    if weights is None:
        return None
    return be.xp.broadcast_to(weights[:1, ...], (math.prod(batch), *weights.shape[1:]))


def is_shared(arrays: Tree) -> bool:
    """Whether there are `Shared` rows anywhere in a tree."""
    return isinstance(arrays, tuple) and (isinstance(arrays, Shared) or any(map(is_shared, arrays)))


def before_expanding() -> None:
    """Call this before going on with plain rows, which later steps may repeat and copy."""
    if unexpanded.get():
        raise ExpansionError


def expanded(be: Backend, arrays: Tree) -> Tree:
    """The same tree, with an array ``(b, n, p)`` for any `Shared` rows."""
    if not is_shared(arrays):
        return arrays
    before_expanding()
    return _of_chosen(be, arrays, None)


def recompute_rows(
    be: Backend, flags: Array, results: Tree, route: Callable[..., Tree], arrays: Tree, **fixed: Any
) -> Tree:
    """`recompute_where` for `arrays` that may be `Shared`. It expands a block at a time."""
    if not is_shared(arrays):
        return be.recompute_where(flags, results, route, arrays, **fixed)
    places, options = (be.arange(flags.shape[0]),), tuple(fixed.items())
    return be.recompute_where(flags, results, _again, places, (arrays,), route=route, fixed=options)


def _again(be: Backend, places: Array, arrays: Tree, *, route: Any, fixed: Tree) -> Tree:
    def of_block(places: Array) -> Tree:
        return route(be, *_of_chosen(be, arrays, places), **dict(fixed))

    cost = max(math.prod(array.shape[-2:]) for array in leaves(arrays) if array.ndim > 2)
    return be.map_blocks(of_block, (places,), cost=cost // 4 + 8)


def _of_chosen(be: Backend, arrays: Tree, places: Array | None) -> Tree:
    """The arrays of the data sets at some `places`, or of all. One of length 1 serves them all."""
    xp = be.xp
    if not isinstance(arrays, tuple):
        whole = arrays is None or places is None or arrays.shape[0] == 1
        return arrays if whole else xp.take(arrays, places, axis=0)
    if not isinstance(arrays, Shared):
        return tuple.__new__(type(arrays), [_of_chosen(be, own, places) for own in arrays])

    def rows_of(table: Array) -> Array:
        if places is None:
            return for_pairs(be, table, arrays.outline.shape)
        if (rows := flat(be, table)).shape[0] > 1:
            own = unflat(be, be.arange(rows.shape[0]), table)
            own = xp.take(for_pairs(be, own, arrays.outline.shape), places, axis=0)
            rows = xp.take(rows, own, axis=0)
        return xp.broadcast_to(rows, (places.shape[0], *rows.shape[1:]))

    parts = list(map(rows_of, arrays.tables))
    return xp.concat(parts, axis=1 if isinstance(arrays, Samples) else 2) if parts[1:] else parts[0]


def crossed_products(be: Backend, x: Array, y: Array) -> Array:
    """``x.mT @ y`` for two tables with as many batch axes, with neither expanded.

    The data sets that meet the same others are put side by side, so that one large product serves
    them all.
    """
    xp, (*first, n, p), (*second, _, q) = be.xp, x.shape, y.shape
    every = range(len(first))
    both = [at for at in every if first[at] == second[at]]
    of_x = [at for at in every if at not in both and first[at] != 1]
    of_y = [at for at in every if at not in both + of_x]

    def side_by_side(table: Array) -> Array:
        table = xp.permute_dims(table, (*both, len(first), *of_x, *of_y, len(first) + 1))
        return xp.reshape(table, (math.prod(first[at] for at in both), n, -1))

    (found,) = sum_products(be, lambda x, y: [(x, y)], side_by_side(x), side_by_side(y))
    shape = (*(first[at] for at in both + of_x), p, *(second[at] for at in of_y), q)
    axes = [*both, *of_x, len(first), *of_y, len(first) + 1]
    return xp.permute_dims(xp.reshape(found, shape), tuple(map(axes.index, range(len(axes)))))
