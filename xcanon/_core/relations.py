"""How the linear relations of singular data move with the data.

A row that breaks a relation is mapped by its part inside the span of the fitted rows, taken at
right angles once each column is divided by its noise. So its coordinates change as that span turns
and as the noise changes, although those of rows inside the span do not.
"""

from .._backend import Array, Backend, Tree
from .cholesky import cholesky
from .factor import factor
from .factorization import Factorization
from .location import column_rounding
from .rank_revealing import noise_of
from .row_span import RowSpan
from .sums import reciprocal
from .tolerances import Tolerance


def with_derivatives_off_span(
    be: Backend, fitted: Factorization, tolerance: Tolerance
) -> Factorization:
    """The same values, with derivatives that hold for rows off the span too."""
    if not be.differentiable:
        return fitted
    transform, span, noise = be.with_derivative_of(_as_found, _moving, fitted, tolerance=tolerance)
    return fitted.with_root(transform=transform)._replace(span=RowSpan(span, noise))


def factor_for_any_rows(
    be: Backend, x: Array, weights: Array | None, tolerance: Tolerance
) -> Factorization:
    """`factor`, for a caller that hands out the transform. Only its derivative needs the span."""
    qr = factor(be, x, weights, tolerance=tolerance, by_variable=be.differentiable)
    return with_derivatives_off_span(be, qr, tolerance)


def _as_found(be: Backend, fitted: Factorization, *, tolerance: Tolerance) -> Tree:
    return fitted.transform, *fitted.span


def _moving(be: Backend, fitted: Factorization, *, tolerance: Tolerance) -> Tree:
    singular = (fitted.rank >= 0) & (fitted.rank < fitted.length.shape[-1])
    found = _as_found(be, fitted, tolerance=tolerance)
    # Adding corrections spares data of full rank a copy.
    zeros = tuple(be.xp.zeros_like(array) for array in found)
    changes = be.if_any(singular, zeros, _from_loadings, fitted, singular, tolerance=tolerance)
    return tuple(array + change for array, change in zip(found, changes, strict=True))


def _from_loadings(
    be: Backend, fitted: Factorization, singular: Array, *, tolerance: Tolerance
) -> Tree:
    """Corrections, of value 0, that make the transform, span and noise follow the loadings."""
    xp, found = be.xp, _as_found(be, fitted, tolerance=tolerance)
    transform, span, noise = found
    singular = singular[:, None, None]
    varies = singular & (fitted.length > 0)
    loadings = xp.where(varies, fitted.loadings, 0.0)
    length = xp.sqrt(xp.where(varies, be.squares(loadings, -2)[:, None, :], 1.0))
    largest = be.singular_values(loadings / length)[:, :1, None]
    # A column of zeros has no noise. Moving it off 0 keeps the derivative of its length finite.
    mean = xp.where(singular & (noise > 0), fitted.mean, 1.0)
    count, shift = (
        xp.where(fitted.count > 0, fitted.count, 1.0),
        xp.where(singular, fitted.shift, 0.0),
    )
    moving = fitted.location._replace(
        shift=shift, mean=mean, count=count, length=xp.where(varies, length, 0.0)
    )
    level = noise_of(be, moving, column_rounding(be, moving, tolerance), largest, tolerance.rtol)
    noise = noise * (level / be.stop_gradient(level))

    # These combinations of the loadings are the span now, and stay in it as it turns.
    per_noise, fixed = reciprocal(be, noise, varies), xp.where(singular, span, 0.0)
    scaled = xp.where(varies.mT, noise.mT * transform, 0.0)
    span = (loadings * per_noise).mT @ be.stop_gradient(scaled.mT @ fixed)
    unused = xp.astype(xp.all(fixed == 0, axis=1, keepdims=True), span.dtype)
    span = span @ cholesky(be, span.mT @ span + unused * be.eye(span.shape[-1], span.dtype))[1]
    moved = per_noise.mT * (span @ (span.mT @ scaled)), span, noise
    return tuple(xp.where(singular, new - old, 0.0) for new, old in zip(moved, found, strict=True))
