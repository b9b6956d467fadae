"""A computation on whole data sets, shared out in the way that suits their number and size."""

from collections.abc import Callable

from .._backend import Array, Backend, Tree
from .sums import SHORT


def over_data_sets(be: Backend, function: Callable[..., Tree], x: Array, *others: Tree) -> Tree:
    """``function(x, *others)``, built from the engine's steps, whose results run along the batch.

    Kernels take the whole batch, unless its p x p matrices would outweigh it.
    """
    b, n, p = x.shape
    if not be.has_kernels_for(x):
        return in_blocks(be, function, x, *others)
    with be.blockwise(x):
        if b < 8 or n >= 4 * p:
            return function(x, *others)
        return be.map_blocks(function, (x, *others), cost=n * p // 8 + 50)


def in_blocks(be: Backend, function: Callable[..., Tree], x: Array, *others: Tree) -> Tree:
    """The same for any function, a block of the batch at a time."""
    b, n, p = x.shape
    if b < 8 or n > max(SHORT, be.block_size // (2 * p)):  # threads are better shared by rows
        with be.blockwise(x):
            return function(x, *others)
    # A block of data sets passes through many small steps, so it should be a large one.
    return be.map_blocks(function, (x, *others), cost=n * p // 4 + 100)
