"""Numbers held as a sum of floating arrays, so that a large offset costs no digits.

Timestamps, and float64 parameters that meet float32 data, do not fit one float. Their
differences from nearby values do, provided the parts are subtracted largest first.
"""

import math
from typing import TypeAlias

from .._backend import HOST, Array, Backend, DType, backend_of

Parts: TypeAlias = tuple[Array, ...]


def split(be: Backend, arrays: Parts, dtype: DType) -> Parts:
    """The same sum in floats of `dtype` on `be`, from its own or NumPy's real arrays."""
    if (
        len(arrays) == 1
        and (be is HOST or be is backend_of(arrays[0]))
        and arrays[0].dtype == dtype
    ):
        return (be.asarray(arrays[0], dtype),)  # small calls feel the rest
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
    right = be.optimization_barrier(right) if len(right) > 1 else right
    result = left[0]
    for level in range(max(len(left), len(right))):
        if 0 < level < len(left):
            result = result + left[level]
        if level < len(right):
            result = result - right[level]
    return result


def exact_difference(be: Backend, left: Array, right: Array) -> Parts:
    """``left - right`` and its rounding error, by Knuth's two-sum."""
    left, right = be.optimization_barrier((left, right))
    rounded = left - right
    taken = left - rounded
    return rounded, (left - (rounded + taken)) + (taken - right)


def product(be: Backend, left: Parts, right: Parts) -> Array:
    """``total(left) @ total(right)``, with errors of `product_rounding` times the largest terms.

    This needs no wider dtype, which JAX may lack. By the splitting of Ozaki, Ogita, Oishi and Rump
    (2012), the leading digits of each factor are cut into slices whose products are exact.
    """
    bits = _slice_bits(be, left[0])
    balance = _power_of_two(be, right[0], axis=-1)  # so that units do not matter
    a1, a2, a3 = _slices(be, tuple(part * balance.mT for part in left), -1, bits)
    b1, b2, b3 = _slices(be, tuple(part / balance for part in right), -2, bits)
    rest = a1 @ b3 + a2 @ (b2 + b3) + a3 @ (b1 + b2 + b3)
    first, second, third = be.optimization_barrier((a1 @ b1, a1 @ b2, a2 @ b1))
    return first + (second + third) + rest


def product_rounding(be: Backend, left: Array) -> float:
    """What takes the place of eps in `product`."""
    return 4 * float(be.xp.finfo(left.dtype).eps) / 4 ** _slice_bits(be, left)


def _slice_bits(be: Backend, left: Array) -> int:
    """The most digits that two factors may have if a row's sum of their products is to be exact."""
    return int(-math.log2(float(be.xp.finfo(left.dtype).eps) * left.shape[-1]) / 2)


def _power_of_two(be: Backend, array: Array, axis: int) -> Array:
    """One within a factor of two of the largest entry along `axis`, or 1 if that is negligible."""
    xp, info = be.xp, be.xp.finfo(array.dtype)
    peak = xp.max(xp.abs(be.stop_gradient(array)), axis=axis, keepdims=True)
    peak = xp.where(peak > float(info.smallest_normal) / float(info.eps), peak, 1.0)
    return (xp.nextafter(peak, 2 * peak) - peak) / float(info.eps)


def _slices(be: Backend, parts: Parts, axis: int, bits: int) -> tuple[Array, Array, Array]:
    """Two arrays of at most `bits` digits, on a grid that is common along `axis`, and the rest."""
    rest, unit, leading = parts[0], 2 * _power_of_two(be, parts[0], axis), []
    for _ in range(2):
        unit = unit / 2**bits
        leading.append(be.xp.round(be.stop_gradient(rest) / unit) * unit)
        rest = rest - leading[-1]
    return leading[0], leading[1], total((rest, *parts[1:]))
