"""NumPy: blocks that stay in cache, threads, and Numba kernels for large inputs."""

import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

# The ufuncs under `numpy.linalg` give NaN for a bad matrix, where its functions raise for the whole
# stack. Calling those on each matrix takes 2 times as long at 40 x 40, and 27 times at 4 x 4.
from numpy.linalg import _umath_linalg as lapack

from ..base import Backend, RowMap
from ..elimination import invert_by_halves
from ..trees import Array, DType, Tree
from . import batch_last, namespace
from .kernels import KERNELS, MOST_VARIABLES
from .threads import borrowed_threads, map_and_join

_FEW = 2**8
"""A product of so few numbers takes less time than the choice of a kernel."""


class NumpyBackend(Backend):
    block_size = 2**16
    kernels = KERNELS

    def __init__(self) -> None:
        super().__init__(namespace, "cpu")
        self.has_numba = importlib.util.find_spec("numba") is not None
        # Freeing one large array teaches glibc to keep the blocks' temporaries, instead of
        # returning their pages to the system after each block. Without Numba, W of 10,000 data
        # sets of 32 x 4 otherwise takes 1.7 times as long. The array's pages are never touched.
        np.empty(2**24, np.uint8)

    def __reduce__(self) -> str:
        """Unpickle as the one instance, which the rest of the package knows by identity."""
        return "HOST"

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        return np.asarray(value, dtype)

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def overwrite(self, array: Array, flags: Array, value: float) -> Array:
        while flags.ndim > 1 and flags.shape[-1] == 1:  # whole rows are far quicker to index
            flags = flags[..., 0]
        if flags.any():
            shape = array.shape[: flags.ndim]
            array[np.unravel_index(np.flatnonzero(np.broadcast_to(flags, shape)), shape)] = value
        return array

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        array = np.empty(shape, type(value) if dtype is None else dtype)
        array.fill(value)  # in half the time of `np.full`, which a small call feels
        return array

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
        with borrowed_threads():
            return map_and_join(function, blocks, axis)

    def has_kernels_for(self, x: Array) -> bool:
        return self.has_numba and x.shape[-1] <= MOST_VARIABLES

    def blockwise(self, x: Array) -> AbstractContextManager[Any]:
        in_blocks = x.size > max(8 * x.shape[-1] ** 2, 4 * self.block_size)
        return borrowed_threads() if in_blocks else nullcontext()

    def take_rows(self, rows: Array, indices: Array) -> Array:
        return rows[np.arange(len(rows))[:, None], indices]

    def _gather(self, array: Array, chosen: Array) -> Array:
        return array[chosen]

    def _scatter(self, old: Array, chosen: Array, flags: Array, new: Array) -> Array:
        old[chosen] = new
        return old

    def squares(self, array: Array, axis: int = -1) -> Array:
        after = "ijk"[: -1 - axis]
        return np.einsum(f"...a{after},...a{after}->...{after}", array, array)

    def product(self, left: Array, right: Array) -> Array:
        if (
            left.size <= _FEW
            or left.ndim < 3
            or right.ndim < 2
            or left.dtype != right.dtype
            or left.dtype.kind != "f"
        ):
            return left @ right
        found = self.kernel("mapped_rows", left, RowMap(matrix=right), lengths=False)
        return left @ right if found is None else found

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        if found := self.kernel("cholesky", gram):
            return found
        if batch_last.suits_stack(gram):
            return batch_last.cholesky(gram)
        upper = lapack.cholesky_up(gram)
        return upper, self.invert_upper(upper)

    def invert_upper(self, upper: Array) -> Array:
        if (found := self.kernel("invert_upper", upper)) is not None:
            return found
        # NumPy has no triangular inverse, and LU would do eight times the work.
        return lapack.inv(upper) if upper.shape[-1] < 24 else invert_by_halves(self, upper)

    def qr_r(self, matrix: Array) -> Array:
        found = self.kernel("qr_r", matrix)
        return self._each(partial(np.linalg.qr, mode="r"), matrix) if found is None else found

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        return self.kernel("svd", matrix) or self._each(super().svd, matrix)

    def singular_values(self, matrix: Array) -> Array:
        found = self.kernel("singular_values", matrix)
        return self._each(super().singular_values, matrix) if found is None else found

    def eigh(self, symmetric: Array) -> tuple[Array, Array]:
        return self.kernel("eigh", symmetric) or self._each(super().eigh, symmetric)

    def _each(self, function: Callable[[Array], Tree], stack: Array) -> Tree:
        """LAPACK's factorisation of each matrix, with a large stack shared among threads."""
        if stack.ndim == 2 or stack.size <= self.block_size:
            return function(stack)
        return self.map_blocks(function, (stack,), cost=stack[:1].size)


HOST = NumpyBackend()
