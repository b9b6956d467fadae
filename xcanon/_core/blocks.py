"""A computation on whole data sets, shared out in the way that suits their number and size."""

from collections.abc import Callable

from .._backend import Array, Backend, Tree
from .sums import SHORT


def over_data_sets(
    be: Backend, function: Callable[[Array, Array | None], Tree], x: Array, weights: Array | None
) -> Tree:
    """``function(x, weights)``, whose results run along the batch, for a block of it at a time."""
    b, n, p = x.shape
    if b < 8 or n > max(SHORT, be.block_size // (2 * p)):  # threads are better shared by rows
        with be.blockwise(x):
            return function(x, weights)
    # A block of data sets passes through many small steps, so it should be a large one.
    return be.map_blocks(function, (x, weights), cost=n * p // 4 + 100)
