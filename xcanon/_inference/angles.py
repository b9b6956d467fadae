"""Angles between the spans of two bases: the roots from which every linear test is made.

A basis is ``(b, n, ·)``, with columns that are orthonormal under the weights or zero. The squared
cosines are called θ. ``1 - θ`` is never found by subtraction, which would leave no digit of a
strong effect, but from residuals.
"""

from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, Tree, jit
from .._backend.spectrum import spectrum
from .._core.covariance import cholesky
from .._core.distances import safe_root
from .._core.factorization import reciprocal
from .._core.moments import tsqr
from .._core.regression import column_squares, products, residual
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


def _narrow_first(one: Array, other: Array) -> tuple[Array, Array]:
    return (one, other) if one.shape[-1] <= other.shape[-1] else (other, one)


def _with_dead_rows(be: Backend, narrow: Array, wide: Array, weights: Array | None) -> Tree:
    """The residual of the narrow basis, and rows that put its zero columns at a right angle."""
    dead = be.xp.astype(~live_columns(be, narrow, weights), narrow.dtype)
    return residual(be, narrow, wide, weights), dead[:, None, :] * be.eye(dead.shape[1], dead.dtype)


@jit
def roots(be: Backend, one: Array, other: Array, weights: Array | None) -> Array:
    """Every ``θ / (1 - θ)``, descending, ``(b, m)`` for the narrower basis. Values only."""
    xp = be.xp
    narrow, wide = _narrow_first(one, other)
    outside, dead = _with_dead_rows(be, narrow, wide, weights)
    triangle = xp.concat([tsqr(be, outside, weights), dead], axis=1)
    sines = xp.flip(be.singular_values(triangle), axis=-1)
    cosines = be.singular_values(products(be, wide, narrow, weights))
    return odds(be, cosines * cosines, sines * sines)


class Axes(NamedTuple):
    """The leading terms of a singular value decomposition, zero where there is none."""

    left: Array  # (b, a, m)
    cosines: Array  # (b, m)
    right: Array  # (b, c, m)


def principal_axes(
    be: Backend, cross: Array, live_rows: Array, live_columns: Array, wanted: Array
) -> Axes:
    """Decompose the ``(b, a, c)`` products of two bases, with axes only in their live columns.

    `wanted` ``(b, m)`` flags the leading axes, of which there are no more than live columns.
    """
    xp, m = be.xp, wanted.shape[-1]
    if cross.shape[1] < cross.shape[2]:
        return Axes(*reversed(principal_axes(be, cross.mT, live_columns, live_rows, wanted)))
    squares, right = spectrum(be, cross)
    squares, right = squares[:, :m], right[:, :, :m]
    # The root of a square that is only rounding would have an arbitrary derivative.
    found = wanted & (squares > (2 * ROUNDING * precision(be, cross).eps) ** 2)
    cosines, found = safe_root(be, xp.where(found, squares, 0.0)), found[:, None, :]
    left = (cross @ right) * reciprocal(be, cosines[:, None, :], found)
    return Axes(
        _completed(be, left, found, wanted, live_rows),
        cosines,
        _completed(be, right, found, wanted, live_columns),
    )


def _completed(be: Backend, axes: Array, found: Array, wanted: Array, live: Array) -> Array:
    """Orthonormal axes, where a cosine of 0 leaves a free choice among the live directions."""
    xp, m = be.xp, axes.shape[-1]
    generic = be.asarray(np.random.default_rng(0).standard_normal(axes.shape[1:]), axes.dtype)
    axes = xp.where(found, axes, xp.where(live[:, :, None] & wanted[:, None, :], generic, 0.0))
    unwanted = xp.astype(~wanted, axes.dtype)[:, None, :] * be.eye(m, axes.dtype)
    return axes @ cholesky(be, axes.mT @ axes + unwanted)[1]


def leading_sign(be: Backend, values: Array) -> Array:
    """For each column of ``(b, ·, m)``, the sign of its first entry that is clearly not 0."""
    xp = be.xp
    size = xp.abs(be.stop_gradient(values))
    clear = size > 1e-3 * xp.max(size, axis=1, keepdims=True)
    first = xp.argmax(xp.astype(clear, xp.int8), axis=1, keepdims=True)
    return 1 - 2 * xp.astype(xp.take_along_axis(values, first, axis=1) < 0, values.dtype)
