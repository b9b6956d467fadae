"""NumPy: blocks that stay in cache, threads, and Numba kernels for large inputs."""

import importlib.util
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg as lapack

from ..base import Backend, Limits, RowMap
from ..trees import Array, DType, Tree
from . import batch_last, namespace, small
from .threads import borrowed_threads, map_and_join, run_tasks

_WORTH_A_KERNEL = 2**16
"""Smaller jobs take about a millisecond without Numba, and so never wait for it to load."""


class NumpyBackend(Backend):
    block_size = 2**16

    def __init__(self) -> None:
        super().__init__(namespace, "cpu")
        self.has_numba = importlib.util.find_spec("numba") is not None
        # Freeing one large array teaches glibc to keep the blocks' temporaries, instead of
        # returning their pages to the system after each block.
        np.empty(2**24, np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the one instance, which the rest of the package knows by identity."""
        from .. import backend_of

        return backend_of, (None,)

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        return np.asarray(value, dtype)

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
        with borrowed_threads():
            return map_and_join(function, blocks, axis)

    def blockwise(self, x: Array) -> AbstractContextManager[Any]:
        in_blocks = x.size > max(8 * x.shape[-1] ** 2, 4 * self.block_size)
        return borrowed_threads() if in_blocks else nullcontext()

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
        return upper, self.invert_upper(upper)

    def invert_upper(self, upper: Array) -> Array:
        # NumPy has no triangular inverse, and LU would do eight times the work. By halves, nearly
        # all of it is products.
        half = upper.shape[-1] // 2
        if half < 12:
            return lapack.inv(upper)
        inverse = np.zeros_like(upper)
        first = inverse[..., :half, :half] = self.invert_upper(upper[..., :half, :half])
        second = inverse[..., half:, half:] = self.invert_upper(upper[..., half:, half:])
        inverse[..., :half, half:] = -(first @ upper[..., :half, half:]) @ second
        return inverse

    def qr_r(self, matrix: Array) -> Array:
        n, p = matrix.shape[-2:]
        if matrix.ndim == 3 and 64 <= n <= p and (kernels := self._kernels(matrix.size * n // 256)):
            return kernels.qr_r(matrix)
        reduce = partial(np.linalg.qr, mode="r")
        return (
            self.map_blocks(reduce, (matrix,), cost=matrix[:1].size)
            if matrix.ndim > 2
            else reduce(matrix)
        )

    def _kernels(self, work: int, p: int = 0) -> Any:
        """The Numba kernels, if they are installed and this job is one for them."""
        # With more variables than this, BLAS's products are the faster.
        if not self.has_numba or work < _WORTH_A_KERNEL or p > 768:
            return None
        from . import numba

        return numba

    def _row_kernels(self, x: Array, row_map: RowMap) -> Any:
        *batch, n, p = x.shape
        square = row_map.matrix is None or row_map.matrix.shape[-1] == p
        # A single pass must be long to repay the threads and the copying of its matrix.
        return self._kernels(x.size // 8, p) if len(batch) == 1 and n >= 512 and square else None

    def fused_basis(
        self, x: Array, limits: Limits, *, orient: bool, gain: float, same_bits: bool = False
    ) -> tuple[Array, Array] | None:
        if x.size <= small.MOST_NUMBERS:
            return small.basis(x, limits, orient=orient, gain=gain)
        kernels = self._kernels(x.size, x.shape[-1])
        if kernels is None and not same_bits and batch_last.suits(x):
            kernels = batch_last
        return kernels and kernels.basis(x, limits, orient=orient, gain=gain)

    def fused_moments(self, x: Array, row_map: RowMap) -> tuple[Array, Array] | None:
        kernels = self._row_kernels(x, row_map)
        return kernels and kernels.moments(x, row_map)

    def fused_tsqr(self, x: Array, row_map: RowMap) -> Array | None:
        _, n, p = x.shape
        kernels = self._row_kernels(x, row_map) if 8 <= p < n / 16 else None
        return kernels and kernels.tsqr(x, row_map)

    def fused_apply(self, x: Array, row_map: RowMap) -> Array | None:
        kernels = self._row_kernels(x, row_map)
        return kernels and kernels.apply(x, row_map)

    def fused_concentration(self, z: Array, *arguments: Tree) -> tuple[Array, ...] | None:
        if z.shape[2] > 32 or not self._kernels(16 * z.size):  # each number is read 1,000 times
            return None
        from .numba.concentration import from_starts

        return from_starts(z, *arguments)

    def fused_distances(
        self, a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool
    ) -> Array | None:
        work = a.size * b.shape[1]
        if kernels := self._kernels(work // 16):
            return kernels.distances(a, b, slack_a, slack_b, root=root)
        if work < 16 * _WORTH_A_KERNEL or work < len(a) * 2**12:
            return None
        from scipy.spatial.distance import cdist

        out = np.empty((len(a), a.shape[1], b.shape[1]), a.dtype)
        step = max(1, 2**18 // b.shape[1])
        shares = list(itertools.product(range(len(a)), range(0, a.shape[1], step)))

        def task(index: int) -> None:
            at, top = shares[index]
            rows = slice(top, top + step)
            total = cdist(a[at, rows], b[at], "sqeuclidean")
            bound = np.fmax.reduce(slack_a[at, rows]) + np.fmax.reduce(slack_b[at])
            i, j = np.divmod(np.flatnonzero(total < bound), total.shape[1])
            total[i, j] *= total[i, j] >= slack_a[at, top + i] + slack_b[at, j]
            out[at, rows] = np.sqrt(total) if root else total

        run_tasks(task, len(shares))
        return out
