"""The column-major matrices of cuBLAS and cuSOLVER, seen from NumPy."""

import numpy as np

from .memory import view

quietly = np.errstate(all="ignore")
"""A decorator: no GPU warns of overflow or NaN."""


def strided(address, shape, dtype, leading, step=0, transposed=False):
    """A stack of matrices, `step` elements apart."""
    return view(address, shape, dtype, (step, leading, 1) if transposed else (step, 1, leading))


class Scattered:
    """A stack of matrices given by a table of their addresses."""

    def __init__(self, table, shape, dtype, leading, transposed=False):
        addresses = view(table, shape[:1], np.intp)
        lowest = int(addresses.min())
        self._offsets = (addresses - lowest) // np.dtype(dtype).itemsize
        reach = int(self._offsets.max()) + 1
        self._at_offset = strided(lowest, (reach, *shape[1:]), dtype, leading, 1, transposed)

    def read(self):
        return self._at_offset[self._offsets]

    def write(self, values):
        self._at_offset[self._offsets] = values
