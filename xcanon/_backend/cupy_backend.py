"""CuPy: batched factorisations that report failure."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from . import elimination
from .portable import Backend
from .trees import Array, DType


class CupyBackend(Backend):
    block_size = 2**28

    def context(self) -> AbstractContextManager[Any]:
        return self.device

    def asarray(self, value: Any, dtype: DType = None) -> Array:
        with self.device:
            return self.xp.asarray(value, dtype=dtype)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def float_type(self, bits: int | None = None) -> DType:
        return np.dtype(super().float_type(bits or 64))

    def on_host(self, array: Array) -> bool:
        return False

    def _gather(self, array: Array, chosen: Array) -> Array:
        return array[chosen]

    def _scatter(self, old: Array, chosen: Array, flags: Array, new: Array) -> Array:
        old[chosen] = new
        return old

    def cholesky(self, gram: Array) -> tuple[Array, Array]:
        xp, size = self.xp, gram.shape[-1]
        upper = xp.linalg.cholesky(gram).mT
        # CuPy does not report a failure: it leaves the pivot that was not positive in place.
        # Whatever it leaves, only a true factor gives the diagonal back.
        diagonal = xp.linalg.diagonal(gram)
        error = xp.abs(xp.sum(upper * upper, axis=-2) - diagonal)
        sound = (xp.linalg.diagonal(upper) > 0) & (
            error <= 4 * (size + 1) * xp.finfo(gram.dtype).eps * diagonal
        )
        upper = xp.where(xp.all(sound, axis=-1)[..., None, None], upper, xp.nan)
        return upper, self.invert_upper(upper)

    def invert_upper(self, upper: Array) -> Array:
        xp = self.xp
        pivots = xp.linalg.diagonal(upper)
        sound = xp.all(xp.isfinite(pivots) & (pivots != 0), axis=-1)[..., None, None]
        identity = self.eye(upper.shape[-1], upper.dtype)
        return xp.where(sound, xp.linalg.inv(xp.where(sound, upper, identity)), xp.nan)

    def triangle(self, matrix: Array) -> Array:
        # CuPy's QR takes one matrix at a time; elimination takes one column at a time.
        n, p = matrix.shape[-2:]
        if matrix.size > n * p * min(n, p):
            return elimination.triangle(self, matrix)
        return super().triangle(matrix)

    def special(self, name: str, *arrays: Array) -> Array:
        import cupyx.scipy.special

        function = getattr(cupyx.scipy.special, name)
        return function(*(array.astype(np.float64) for array in arrays)).astype(arrays[0].dtype)
