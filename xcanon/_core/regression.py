"""Least squares on an orthonormal basis, and the centring of its responses."""

from typing import NamedTuple

from .._backend import Array, Backend, RowMap, replayed
from .location import Location, centred, mapped_rows
from .rank_revealing import locate, located_gram, without_constants
from .sums import present_rows, sum_products, weigh
from .tolerances import Tolerance


def products(be: Backend, left: Array, right: Array, weights: Array | None) -> Array:
    """``left.mT @ diag(weights) @ right``."""
    return sum_products(be, lambda a, b, w: [(weigh(a, w), b)], left, right, weights)[0]


def column_squares(be: Backend, rows: Array, weights: Array | None) -> Array:
    """The weighted sum of squares of each column, ``(b, 1, p)``."""
    return sum_products(be, lambda x, w: [(w, x * x)], rows, weights)[0]


@replayed
def at_most_one(be: Backend, share: Array) -> Array:
    """Remove what rounding adds beyond 1, as a constant, so that derivatives are left alone."""
    return share - be.stop_gradient(be.xp.where(share > 1, share - 1, 0.0))


def regress(
    be: Backend, y: Array, z: Array, weights: Array | None, *, passes: int = 2
) -> tuple[Array, Array]:
    """The coefficients ``(b, m, q)`` of y on z, and the residual sums of squares ``(b, 1, q)``.

    The residuals are formed, since a difference of sums of squares cancels for a close fit.
    """
    steps, y = project_off(be, y, z, weights, passes - 1)
    last = products(be, z, y, weights)
    squares = sum_products(be, lambda y, z, w: [(w, (y - z @ last) ** 2)], y, z, weights)[0]
    return sum(steps, last), squares


def residual(be: Backend, y: Array, z: Array, weights: Array | None) -> Array:
    """The part of y outside the span of z."""
    return project_off(be, y, z, weights, 2)[1]


def project_off(
    be: Backend, y: Array, z: Array, weights: Array | None, passes: int
) -> tuple[list[Array], Array]:
    """The coefficients of each pass, and the residuals.

    z is orthonormal only up to rounding, so one pass leaves a trace of what it removes.
    """
    steps = []
    for _ in range(passes):
        steps.append(products(be, z, y, weights))
        y = y - z @ steps[-1]
    return steps, y


class Target(NamedTuple):
    """The responses of a regression."""

    centring: Location
    rows: Array  # (b, n, q): centred, with 0 for a column in which only rounding varies
    to_unit: Array  # (b, 1, q): restores the columns' proportions, at a total sum of squares of 1


def as_target(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> Target:
    """Centre finite data, on a scale at which no square overflows."""
    xp = be.xp
    if x.shape[2] <= min(x.shape[1], 64):  # so few products cost less than more passes
        location, gram = located_gram(be, x, weights)
        squares = be.diagonal(gram)[:, None, :]
    else:
        location = locate(be, x, weights)
        squares = column_squares(be, present_rows(be, centred(be, x, location), weights), weights)
    centring, _ = without_constants(be, location, xp.sqrt(be.stop_gradient(squares)), tolerance)
    varies = centring.length > 0
    scale = xp.ones_like(squares) if location.scale is None else location.scale
    varying = RowMap(
        location.shift, xp.where(varies, scale, 0.0), xp.where(varies, location.mean, 0.0)
    )
    y = present_rows(be, mapped_rows(be, x, varying, lengths=False), weights)
    least = xp.min(xp.where(varies, scale, xp.inf), axis=-1, keepdims=True)
    to_unit = xp.where(varies, least / scale, 0.0)
    whole = xp.sum(squares * to_unit * to_unit, axis=-1, keepdims=True)
    to_unit = to_unit / xp.sqrt(xp.where(whole > 0, whole, 1.0))
    return Target(be.stop_gradient(centring)._replace(scale=scale, mean=centring.mean), y, to_unit)
