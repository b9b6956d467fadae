"""Angles between the spans of two bases: the roots from which every linear test is made.

A basis is ``(b, n, ·)``, with columns that are orthonormal under the weights or zero. The squared
cosines are called θ. ``1 - θ`` is never found by subtraction, which would leave no digit of a
strong effect, but from residuals.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, Tree
from .._backend.spectrum import spectrum
from .._core.cholesky import cholesky
from .._core.distances import safe_root
from .._core.moments import tsqr
from .._core.regression import column_squares
from .._core.sums import sum_products
from .._core.tolerances import ROUNDING, precision


def live_columns(be: Backend, basis: Array, weights: Array | None) -> Array:
    """Flags ``(b, m)`` for the columns that are not zero."""
    return column_squares(be, *be.stop_gradient((basis, weights)))[:, 0, :] > 0.5


def vanishes(be: Backend, squared_sine: Array) -> Array:
    """Flags for the angles that are only rounding: there the spans share a direction."""
    return squared_sine <= precision(be, squared_sine).eps ** 1.5


def odds(be: Backend, squared_cosine: Array, squared_sine: Array) -> Array:
    """``θ / (1 - θ)``, a root of ``inv(error) @ hypothesis``."""
    xp, exact = be.xp, vanishes(be, squared_sine)
    return xp.where(exact, xp.inf, squared_cosine / xp.where(exact, 1.0, squared_sine))


class Projection(NamedTuple):
    """One basis, of m columns, as its parts in and out of the span of another."""

    inside: Array  # (b, ·, m): its singular values are the cosines
    outside: Array  # (b, n, m): up to sign; its singular values are the sines
    padding: Array  # (b, m, m): further rows of `outside`, for any zero columns


def weighted(be: Backend, weights: Array | None, *bases: Array) -> tuple[Array, ...]:
    """Bases that are orthonormal without the weights."""
    return bases if weights is None else tuple(one * safe_root(be, weights) for one in bases)


def cross_products(be: Backend, other: Array, z: Array) -> Array:
    """``other.mT @ z``, with no copy of `other` if the batch shares it."""
    return sum_products(be, lambda z, other: [(other, z)], z, other)[0]


def padding_rows(be: Backend, basis: Array, weights: Array | None) -> Array:
    """Rows that give each zero column of a basis a sine of 1, so that its root is 0."""
    zero = be.xp.astype(~live_columns(be, basis, weights), basis.dtype)
    return zero[:, None, :] * be.eye(basis.shape[-1], basis.dtype)


def project_narrower(be: Backend, z: Array, other: Array) -> Projection:
    """Project the narrower of two unweighted bases on the wider. The batch may share `other`."""
    narrow, wide, inside = z, other, cross_products(be, other, z)
    if z.shape[-1] > other.shape[-1]:
        narrow, wide, inside = other, z, inside.mT
    left = wide @ inside
    left -= narrow
    excess = wide.mT @ left  # 0 but for the rounding of the bases
    outside = wide @ excess
    outside -= left  # the derivative of `excess` needs `left` as it is
    del left
    b, _, m = outside.shape
    return Projection(
        inside, outside, be.xp.broadcast_to(padding_rows(be, narrow, None), (b, m, m))
    )


def cosines_and_sines(be: Backend, parts: Projection) -> tuple[Array, Array]:
    """Of the principal angles, from the smallest angle to the largest. Not differentiable."""
    rows = be.xp.concat([tsqr(be, parts.outside, None), parts.padding], axis=1)
    return be.singular_values(parts.inside), be.xp.flip(be.singular_values(rows), axis=-1)


def roots(be: Backend, parts: Projection) -> Array:
    """Every ``θ / (1 - θ)``, descending, ``(b, m)``. Not differentiable."""
    cosines, sines = cosines_and_sines(be, parts)
    return odds(be, cosines * cosines, sines * sines)


class Axes(NamedTuple):
    """The leading terms of a singular value decomposition, zero where there is none."""

    left: Array  # (b, a, m)
    cosines: Array  # (b, m)
    right: Array  # (b, c, m)


def principal_axes(
    be: Backend, cross: Array, m: int, live: Tree = None, *, with_right: bool = True
) -> Axes:
    """The m leading terms of the singular value decomposition of ``(b, a, c)`` matrices.

    `live` holds flags for the rows and for the columns in which axes may lie, and flags ``(b, m)``
    for the axes that are wanted, of which there are no more than either. None stands for all.
    """
    xp, (rows, columns, wanted) = be.xp, live or (None, None, None)
    tall = cross.shape[1] >= cross.shape[2]
    squares, short = spectrum(be, cross if tall else cross.mT)
    squares, short = squares[:, :m], short[:, :, :m]
    # The root of a square that is only rounding would have an arbitrary derivative.
    least = (2 * ROUNDING * precision(be, cross).eps) ** 2
    found = squares > least * (1 + be.stop_gradient(squares[:, :1]))
    found = found if wanted is None else found & wanted
    divisors = xp.sqrt(xp.where(found, squares, 1.0))
    cosines, found, long = xp.where(found, divisors, 0.0), found[:, None, :], None
    if tall or with_right:
        long = be.product(cross if tall else cross.mT, short) / divisors[:, None, :]
        long = _completed(be, long, found, wanted, rows if tall else columns)
    if live is not None and (with_right or not tall):
        short = _completed(be, short, found, wanted, columns if tall else rows)
    return Axes(long, cosines, short) if tall else Axes(short, cosines, long)


def _completed(
    be: Backend, axes: Array, found: Array, wanted: Array | None, live: Array | None
) -> Array:
    """Orthonormal axes, where a cosine of 0 leaves a free choice among the live directions."""
    xp, m = be.xp, axes.shape[-1]
    generic = be.asarray(_generic(*axes.shape[1:]), axes.dtype)
    if wanted is not None and live is not None:
        generic = xp.where(live[:, :, None] & wanted[:, None, :], generic, 0.0)
    axes = xp.where(found, axes, generic)
    gram = be.product(axes.mT, axes)
    if wanted is not None:
        gram = gram + xp.astype(~wanted, axes.dtype)[:, None, :] * be.eye(m, axes.dtype)
    return be.product(axes, cholesky(be, gram)[1])


@lru_cache(maxsize=4)
def _generic(rows: int, columns: int) -> Array:
    return np.random.default_rng(0).standard_normal((rows, columns))


def leading_sign(be: Backend, values: Array) -> Array:
    """The sign ``(b, 1, m)`` of the first entry that is clearly not 0, in each of m rows."""
    xp, values = be.xp, be.stop_gradient(values)
    size, priority = xp.abs(values), be.asarray(np.arange(values.shape[-1], 0, -1), values.dtype)
    clear = size > 1e-3 * xp.max(size, axis=-1, keepdims=True)
    votes = xp.where(clear, xp.copysign(priority, values), 0.0)
    return xp.copysign(priority[-1], xp.max(votes, axis=-1) + xp.min(votes, axis=-1))[:, None, :]
