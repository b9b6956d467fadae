"""Numbers held as a sum of floating arrays, so that a large offset costs no digits.

Timestamps, and float64 parameters that meet float32 data, do not fit one float. Their
differences from nearby values do, provided the parts are subtracted largest first.
"""

import math
from typing import TypeAlias

from .._backend import Array, Backend, DType, backend_of

Parts: TypeAlias = tuple[Array, ...]


def split(be: Backend, arrays: Parts, dtype: DType) -> Parts:
    """The same sum in floats of `dtype` on `be`, from its own or NumPy's real arrays."""
    info = be.xp.finfo(dtype)
    digits = 1 - round(math.log2(float(info.eps)))
    parts = []
    for array in arrays:
        source = backend_of(array)
        with source.context():
            parts += _split(source, array, info.bits, digits)
    return tuple(be.asarray(part, dtype) for part in parts)


def _split(source: Backend, array: Array, bits: int, digits: int) -> list[Array]:
    xp, narrow = source.xp, source.float_type(bits)
    if xp.isdtype(array.dtype, "real floating") and xp.finfo(array.dtype).bits > bits:
        high = xp.astype(array, narrow)
        return [high, xp.astype(array - xp.astype(high, array.dtype), narrow)]
    parts = []
    if xp.isdtype(array.dtype, "integral"):
        signed = xp.isdtype(array.dtype, "signed integer")
        for low_bits in range(xp.iinfo(array.dtype).bits - digits, 0, -digits):
            low = array & (2**low_bits - 1)  # PyTorch has no arithmetic on wide unsigned types
            if signed:  # towards zero, so that a small negative number stays in one part
                low = xp.where((array < 0) & (low > 0), low - 2**low_bits, low)
            parts.append(array - low if signed else array ^ low)
            array = low
    return [xp.astype(part, narrow, copy=False) for part in [*parts, array]]


def total(parts: Parts) -> Array:
    """The nearest single float."""
    return sum(parts[1:], parts[0])


def difference(be: Backend, left: Parts, right: Parts) -> Array:
    """``total(left) - total(right)``, rounded as the difference and not as its terms."""
    right = be.keep_apart(right) if len(right) > 1 else right
    result = left[0]
    for level in range(max(len(left), len(right))):
        if 0 < level < len(left):
            result = result + left[level]
        if level < len(right):
            result = result - right[level]
    return result
