"""Tail probabilities, and logarithms that stay accurate where the tails underflow.

Each function takes a floating array and parameters that broadcast against it (numbers or arrays),
and returns the library, device and dtype of that array. NaN, or a parameter that is not positive,
gives NaN. Up to 1e7 degrees of freedom, the relative error of a tail and of its logarithm is under
1e-10 in float64 and 1e-4 in float32. Every argument has derivatives.

`incomplete_beta` holds the mathematics. It has two fast paths: a fused kernel, and `scipy_tails`
for NumPy's arrays.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._backend import HOST, Array, Backend
from . import incomplete_beta, scipy_tails
from .on_host import call_on_vectors


def beta_log_tail(be: Backend, x: Array, a: Array, b: Array, *, rest: Array | None = None) -> Array:
    """``log P(B > x)`` for ``B ~ Beta(a, b)``.

    Give `rest` if ``1 - x`` is known more exactly. The smaller of the two gives the value and the
    derivative.
    """
    return _log_tail(be, "beta", x, a, b, 1 - x if rest is None else rest)


def beta_tail(be: Backend, x: Array, a: Array, b: Array, *, rest: Array | None = None) -> Array:
    """``P(B > x)``, with the arguments of `beta_log_tail`."""
    return be.xp.exp(beta_log_tail(be, x, a, b, rest=rest))


def f_log_tail(be: Backend, f: Array, df1: Array, df2: Array) -> Array:
    """``log P(F > f)`` for ``F ~ F(df1, df2)``."""
    return _log_tail(be, "f", f, df1, df2)


def chi2_log_tail(be: Backend, x: Array, df: Array) -> Array:
    """``log P(χ² > x)`` on `df` degrees of freedom."""
    return _log_tail(be, "chi2", x, df)


def chi2_tail(be: Backend, x: Array, df: Array) -> Array:
    """``P(χ² > x)`` on `df` degrees of freedom."""
    if be is HOST and np.all((df > 0) & (df <= scipy_tails.MANY)):  # quicker without the logarithm
        if x.size >= 2**12 and np.ptp(df) == 0 and (one := np.max(df)) in range(1, 65):
            return be.call_on_host(partial(scipy_tails.chi2_by_sum, df=int(one)), x)
        return be.special("gammaincc", np.asarray(df / 2, x.dtype), np.maximum(x, 0) / 2)
    return be.xp.exp(chi2_log_tail(be, x, df))


def chi2_log_cdf(be: Backend, x: Array, df: Array) -> Array:
    """``log P(χ² < x)`` on `df` degrees of freedom."""
    return _log_tail(be, "chi2_below", x, df)


def normal_log_tail(be: Backend, z: Array) -> Array:
    """``log P(Z > z)`` for a standard normal Z."""
    return _log_tail(be, "normal", z)


def _log_tail(be: Backend, law: str, x: Array, *others: Array) -> Array:
    if (fused := be.kernel("log_tail", law, x, *others)) is not None:
        return fused
    arrays = (x, *(be.asarray(value, x.dtype) for value in others))
    if be is HOST:
        return call_on_vectors(be, partial(_by_scipy, law), *arrays)
    with be.context():
        return portable_log_tail(be, law, *be.xp.broadcast_arrays(*arrays))


def portable_log_tail(be: Backend, law: str, *arrays: Array) -> Array:
    """The log of a tail from the Array API alone, for arrays of one shape and dtype."""
    if law == "beta":
        x, a, b, rest = arrays
        arrays = (be.xp.where(rest < x, rest, x), a, b, rest < x)
    return be.elementwise(_LAWS[law][0], *arrays)


def _by_scipy(law: str, *vectors: Array) -> Array:
    result, needs_fallback = _LAWS[law][1](*vectors)
    if needs_fallback.any():
        result[needs_fallback] = portable_log_tail(
            HOST, law, *(vector[needs_fallback] for vector in vectors)
        )
    return result


_LAWS: dict[str, tuple[Callable[..., Array], Callable[..., tuple[Array, Array]]]] = {
    "beta": (incomplete_beta.log_beta, scipy_tails.log_beta),
    "f": (incomplete_beta.log_f, scipy_tails.log_f),
    "chi2": (incomplete_beta.log_chi2, partial(scipy_tails.log_chi2, upper=True)),
    "chi2_below": (incomplete_beta.log_chi2_below, partial(scipy_tails.log_chi2, upper=False)),
    "normal": (incomplete_beta.log_normal, scipy_tails.log_normal),
}
"""Each law's portable function, and SciPy's, which also flags the results to recompute."""
