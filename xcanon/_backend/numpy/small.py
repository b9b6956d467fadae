"""The fast path for a few small NumPy data sets, where the number of calls sets the time.

A twin of `_core.factor` and `_core.orientation` in thirty calls. Householder QR needs no second
pass, and one bound serves both the rank and the ties, at the price of a few more fallbacks.
"""

import numpy as np

# With the public `qr` and `inv`, which check and convert, W of 37 x 4 takes 1.5 times as long.
from numpy.linalg import _umath_linalg as lapack

from ..base import Limits
from ..trees import Array

MOST_NUMBERS = 2**12


def _reduce(matrix: Array) -> Array:
    """R of the QR, with a positive diagonal. Under it lie LAPACK's reflectors, and not zeros."""
    lapack.qr_r_raw(matrix)  # in place
    top = matrix[:, : matrix.shape[2]]
    return top * np.sign(top.diagonal(axis1=1, axis2=2))[:, :, None]


def basis(x: Array, limits: Limits, *, orient: bool, gain: float) -> tuple[Array, Array]:
    """The kernel of `_core.basis`."""
    sets, n, p = x.shape
    y = x.astype(np.float64, order="C")
    whole = np.vecdot(y.mT, y.mT)
    y -= np.add.reduce(y, 1, keepdims=True) / n
    y -= np.add.reduce(y, 1, keepdims=True) / n
    index = np.arange(p)
    transform = lapack.inv(_reduce(y.copy()) * (index[:, None] <= index))

    noise = np.vecdot(whole, np.vecdot(transform, transform))
    risk = noise * (limits.rtol + limits.rounding) ** 2
    if orient:
        last = (y[:, : -p - 1 : -1] @ transform).mT
        inverse = lapack.inv(last).reshape(sets, p * p)
        risk += noise * np.vecdot(inverse, inverse) * (limits.clear * limits.tie**2)
        transform = _reduce(np.concatenate((last, transform.mT), axis=2))[:, :, p:].mT
    # Unlike BLAS, einsum takes every row through the same instructions.
    z = np.einsum("snp,spk->snk", y, np.multiply(transform, gain, order="C"))
    accepted = (risk < 1) & (np.minimum.reduce(whole, 1) > limits.floor)
    return z.astype(x.dtype, copy=False), ~accepted
