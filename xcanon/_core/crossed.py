"""Products of each table of one batch with each of another, as far as the two broadcast."""

import math

from .._backend import Array, Backend, Tree
from .sums import sum_products


def crossed_products(be: Backend, x: Array, y: Array, batches: Tree) -> Array:
    """``x.mT @ y`` over the broadcast batch, ``(b, p, q)``, with neither table expanded.

    Each is flat, and `batches` are their own shapes, of equal length. The tables that meet the same
    others are put side by side, so that one large product serves them all.
    """
    xp, (first, second), (_, n, p), q = be.xp, batches, x.shape, y.shape[2]
    every = range(len(first))
    both = [at for at in every if first[at] == second[at]]
    of_x = [at for at in every if at not in both and first[at] != 1]
    of_y = [at for at in every if at not in both + of_x]

    def side_by_side(table: Array, batch: Tree) -> Array:
        table = xp.reshape(table, (*batch, n, table.shape[2]))
        table = xp.permute_dims(table, (*both, len(batch), *of_x, *of_y, len(batch) + 1))
        return xp.reshape(table, (math.prod(batch[at] for at in both), n, -1))

    tables = side_by_side(x, first), side_by_side(y, second)
    (found,) = sum_products(be, lambda x, y: [(x, y)], *tables)
    shape = (*(first[at] for at in both + of_x), p, *(second[at] for at in of_y), q)
    axes = [*both, *of_x, len(first), *of_y, len(first) + 1]
    found = xp.permute_dims(xp.reshape(found, shape), tuple(map(axes.index, range(len(axes)))))
    return xp.reshape(found, (-1, p, q))
