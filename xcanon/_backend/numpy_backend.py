"""NumPy: blocks that stay in cache, threads, and Numba kernels for large inputs."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.linalg import _umath_linalg as lapack

from .portable import Backend
from .threads import run_tasks
from .trees import Array, Tree, leaves, tree_map


class NumpyBackend(Backend):
    block_size = 2**16

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def any(self, flags: Array) -> bool:
        return bool(np.count_nonzero(flags))

    def map_blocks(
        self,
        function: Callable[..., Tree],
        arrays: tuple[Tree, ...],
        *,
        axis: int = 0,
        cost: int,
        at_least: int = 1,
    ) -> Tree:
        blocks = self._blocks(arrays, axis, cost, at_least)
        if len(blocks) <= 1:
            return function(*arrays)
        # Each result is copied into place while it is still in cache. The last block may be short,
        # so it sets the total length, with whichever full block finishes first.
        last = function(*blocks.pop())
        before = (slice(None),) * axis
        lock = threading.Lock()
        joined = None

        def allocate(full: Array, short: Array) -> Array:
            start = full.shape[axis] * len(blocks)
            shape = (*full.shape[:axis], start + short.shape[axis], *full.shape[axis + 1 :])
            whole = np.empty(shape, full.dtype)
            whole[(*before, slice(start, None))] = short
            return whole

        def run_block(index: int) -> None:
            nonlocal joined
            result = function(*blocks[index])
            with lock:
                if joined is None:
                    joined = tree_map(allocate, result, last)
            for whole, part in zip(leaves(joined), leaves(result), strict=True):
                size = part.shape[axis]
                whole[(*before, slice(index * size, (index + 1) * size))] = part

        run_tasks(run_block, len(blocks))
        return joined

    def _gather(self, array: Array, chosen: Array) -> Array:
        return array[chosen]

    def _scatter(self, old: Array, chosen: Array, flags: Array, new: Array) -> Array:
        old[chosen] = new
        return old

    def squares(self, array: Array, axis: int = -1) -> Array:
        after = "ijk"[: -1 - axis]
        return np.einsum(f"...a{after},...a{after}->...{after}", array, array)

    # The generalised ufuncs under numpy.linalg give NaN for a bad matrix; the wrappers raise.

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        upper = lapack.cholesky_up(gram)
        return upper, lapack.inv(upper)

    def invert_upper(self, upper: Array) -> Array:
        return lapack.inv(upper)

    def triangle(self, matrix: Array) -> Array:
        return np.linalg.qr(matrix, mode="r")
