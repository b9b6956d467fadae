"""Compiles kernels. Their cache on disk saves time, but no call depends on it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit, typeof, types
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    """Numba's own cache raises for a damaged file or a full disk. Here those are misses."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling damaged bytes can raise anything
            with suppress(OSError):
                self.flush()  # so that the next save starts a sound index
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any]) -> Any:
    """`numba.njit`, with no lock on the interpreter and with NumPy's division by zero."""
    # Kernels allocate nothing, so they need not count references to each view that they take.
    compiled = njit(
        nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, forceinline=True
    )(function)
    with suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        compiled._cache = _OptionalCache(function)
    return compiled


def strided_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` to call from Python, whose first argument is a tuple of arrays to read.

    Those may have any strides, so it is compiled once for each dtype of the first of them.
    """
    compiled, by_dtype = kernel(function), {}

    def call(inputs: tuple[np.ndarray, ...], *others: Any) -> Any:
        if (dtype := inputs[0].dtype) not in by_dtype:
            kinds = [typeof(array).copy(layout="A", readonly=True) for array in inputs]
            signature = types.BaseTuple.from_types(kinds), *map(typeof, others)
            by_dtype[dtype] = compiled.compile(signature)
        return by_dtype[dtype](inputs, *others)

    return call


YES, NO = np.True_, np.False_
"""Numba would compile a function anew for each of Python's own."""

ZERO = np.intp(0)
"""And for a literal integer."""
