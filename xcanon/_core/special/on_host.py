"""Apply a function of NumPy vectors to the arrays of any library."""

from collections.abc import Callable

import numpy as np

from ..._backend import HOST, Array, Backend


def call_on_vectors(be: Backend, function: Callable[..., Array], *arrays: Array) -> Array:
    """`Backend.call_on_host` for a function of float64 vectors of one length, without warnings."""

    def flat(*arrays: Array) -> Array:
        arrays = np.broadcast_arrays(*arrays)
        with HOST.context():
            return function(*(array.ravel() for array in arrays)).reshape(arrays[0].shape)

    with np.errstate(all="ignore"):  # a logarithm may be too large for float32
        return be.call_on_host(flat, *arrays)
