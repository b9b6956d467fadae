"""CuPy: CUDA kernels, and factorisations that take a whole stack at once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np

from .. import cusolver, elimination, speculation
from ..base import Backend, RowMap
from ..trees import Array, DType, Tree
from . import namespace, recording
from .cuda import along_axis, cholesky, householder, jacobi
from .cuda.teams import LARGEST
from .kernels import KERNELS

_note = cupy.ElementwiseKernel("T flag", "raw bool seen", "if (flag) seen[0] = true", "note_flags")


def _noted(flags: Array, seen: Array | None) -> Array:
    """`speculation.Note`."""
    if seen is None:
        return namespace.any(flags if flags.ndim else flags[None])
    if flags.size:
        _note(flags, seen)
    return seen


class CupyBackend(Backend):
    block_size = 2**28
    kernels = KERNELS

    def context(self) -> AbstractContextManager[Any]:
        return self.device if cupyx.geterr()["linalg"] == "ignore" else self._quiet()

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        with self.device, cupyx.errstate(linalg="ignore"):
            yield

    def call(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        run = partial(super().call, function, arguments, options)
        return speculation.call(function, run, [*arguments, *options.values()])

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        with self.device:
            return cupy.asarray(value, dtype)

    def overwrite(self, array: Array, flags: Array, value: float) -> Array:
        cupy.copyto(array, array.dtype.type(value), where=flags)
        return array

    def to_numpy(self, array: Array) -> Array:
        speculation.confirm()
        return array.get()

    def float_type(self, bits: int | None = None) -> DType:
        return np.dtype(super().float_type(bits or 64))

    def on_host(self, array: Array) -> bool:
        return False

    def has_kernels_for(self, x: Array) -> bool:
        return x.shape[-1] <= LARGEST

    def jit(self, function: Callable[..., Tree], *arrays: Tree, **options: Any) -> Tree:
        return recording.jit(self, function, arrays, options)

    def kernel(self, name: str, *arrays: Tree, **options: Any) -> Tree:
        # A replay spares the host the launcher's work.
        return self.jit(Backend.kernel, name, *arrays, **options) if name in self.kernels else None

    def any(self, flags: Array) -> bool:
        return speculation.any_flag(flags, _noted)

    def loop_while(
        self, unfinished: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree
    ) -> Tree:
        while self.to_numpy(self.xp.any(unfinished(state))):  # here a flag is no surprise
            state = step(state)
        return state

    def recompute_where(self, flags: Array, results: Tree, *arguments: Any, **options: Any) -> Tree:
        if not self.any(flags):
            return results
        return super().recompute_where(flags, results, *arguments, **options)

    def _gather(self, array: Array, chosen: Array) -> Array:
        return array[chosen]

    def _scatter(self, old: Array, chosen: Array, flags: Array, new: Array) -> Array:
        old[chosen] = new
        return old

    def squares(self, array: Array, axis: int = -1) -> Array:
        found = along_axis.reduce("squares", array, axis)
        return super().squares(array, axis) if found is None else found

    def column_sums(self, rows: Array) -> Array:
        return self.xp.sum(rows, axis=-2, keepdims=True)

    def product(self, left: Array, right: Array) -> Array:
        # CuPy's own copies each operand that is a view, and cuBLAS pads small ones to large tiles.
        found = self.kernel("mapped_rows", left, RowMap(matrix=right), lengths=False)
        return left @ right if found is None else found

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        if kernels := cholesky.PROGRAM.load_for(gram, gram.shape[-1]):
            return cholesky.cholesky(kernels, gram)
        xp, size = self.xp, gram.shape[-1]
        upper = xp.linalg.cholesky(gram).mT
        # CuPy does not report a failure: it leaves the pivot that was not positive in place.
        # Whatever it leaves, only a true factor gives the diagonal back.
        diagonal = xp.linalg.diagonal(gram)
        error = xp.abs(self.squares(upper, -2) - diagonal)
        sound = (xp.linalg.diagonal(upper) > 0) & (
            error <= 4 * (size + 1) * xp.finfo(gram.dtype).eps * diagonal
        )
        upper = xp.where(xp.all(sound, axis=-1)[..., None, None], upper, xp.nan)
        return upper, self.invert_upper(upper)

    def invert_upper(self, upper: Array) -> Array:
        # CuPy's inverse of a stack pivots on the transpose, so that the units choose the pivots.
        if upper.shape[-1] > LARGEST:
            return elimination.invert_by_halves(self, upper)
        if kernels := cholesky.PROGRAM.load_for(upper, upper.shape[-1]):
            return cholesky.invert_upper(kernels, upper)
        return super().invert_upper(upper)

    def qr_r(self, matrix: Array) -> Array:
        n, p = matrix.shape[-2:]
        if kernels := householder.PROGRAM.load_for(matrix, min(n, p)):
            return householder.qr_r(kernels, matrix)
        # CuPy's QR takes one matrix at a time; elimination takes one column at a time.
        if min(n, p) <= LARGEST or matrix.size > n * p * min(n, p):
            return elimination.qr_r(self, matrix)
        return super().qr_r(matrix)

    def svd(self, matrix: Array) -> tuple[Array, Array]:
        n, p = matrix.shape[-2:]
        if kernels := jacobi.PROGRAM.load_for(matrix, p):
            return jacobi.decompose(kernels, "svd", self.qr_r(matrix) if n > p else matrix)
        if 0 < n <= LARGEST < p and matrix.size > n * p:
            return cusolver.svd_of_small_square(self, matrix, self.svd)
        return super().svd(matrix)

    def singular_values(self, matrix: Array) -> Array:
        if kernels := jacobi.PROGRAM.load_for(matrix, min(matrix.shape[-2:])):
            square = cusolver.small_square(self, matrix)
            return jacobi.decompose(kernels, "svd", square, with_vectors=False)[0]
        return super().singular_values(matrix)

    def eigh(self, symmetric: Array) -> tuple[Array, Array]:
        if kernels := jacobi.PROGRAM.load_for(symmetric, symmetric.shape[-1]):
            return jacobi.decompose(kernels, "eigh", symmetric)
        return cusolver.eigh_in_parts(self, symmetric)

    def special(self, name: str, *arrays: Array) -> Array:
        import cupyx.scipy.special

        function = getattr(cupyx.scipy.special, name)
        return function(*(array.astype(np.float64) for array in arrays)).astype(arrays[0].dtype)
