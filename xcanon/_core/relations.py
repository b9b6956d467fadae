"""How the linear relations of singular data move with the data.

A row that breaks a relation is mapped by its part inside the span of the fitted rows, taken at
right angles once each column is divided by its noise. So its coordinates change as that span turns
and as the noise changes, although those of rows inside the span do not.
"""

from .._backend import Array, Backend, Tree
from .covariance import cholesky
from .factor import factor
from .factorization import Factorization, noise_of, reciprocal
from .rank_revealing import without_constants
from .tolerances import Tolerance


def for_any_rows(be: Backend, frame: Factorization, tolerance: Tolerance) -> Factorization:
    """A frame that follows the variables, with derivatives that hold for rows off its span too."""
    relations = frame.relations
    assert relations is not None
    if not be.differentiable:
        return frame
    transform, span, noise = be.with_derivative_of(_as_found, _moving, frame, tolerance=tolerance)
    return frame._replace(transform=transform, relations=relations._replace(span=span, noise=noise))


def factor_for_any_rows(
    be: Backend, x: Array, weights: Array | None, tolerance: Tolerance, *, centre: bool = True
) -> Factorization:
    """`factor`, for a caller that hands out the transform. Only its derivative needs relations."""
    relations = be.differentiable
    frame = factor(be, x, weights, tolerance=tolerance, by_variable=relations, centre=centre)
    return for_any_rows(be, frame, tolerance) if relations else frame


def _as_found(be: Backend, frame: Factorization, *, tolerance: Tolerance) -> Tree:
    assert frame.relations is not None
    return frame.transform, frame.relations.span, frame.relations.noise


def _moving(be: Backend, frame: Factorization, *, tolerance: Tolerance) -> Tree:
    singular = (frame.rank >= 0) & (frame.rank < frame.length.shape[-1])
    found = _as_found(be, frame, tolerance=tolerance)
    # As corrections, they leave data of full rank no copy to make.
    none = tuple(be.xp.zeros_like(array) for array in found)
    changes = be.if_any(singular, none, _from_loadings, frame, singular, tolerance=tolerance)
    return tuple(array + change for array, change in zip(found, changes, strict=True))


def _from_loadings(
    be: Backend, frame: Factorization, singular: Array, *, tolerance: Tolerance
) -> Tree:
    """Corrections, of value 0, that make the transform, span and noise follow the loadings."""
    xp, found = be.xp, _as_found(be, frame, tolerance=tolerance)
    transform, span, noise = found
    singular = singular[:, None, None]
    live = singular & (frame.length > 0)
    loadings = xp.where(live, frame.loadings, 0.0)
    length = xp.sqrt(xp.where(live, be.squares(loadings, -2)[:, None, :], 1.0))
    largest = be.singular_values(loadings / length)[:, :1, None]
    # A column of zeros has no noise. Moving it off 0 keeps the derivative of its length finite.
    mean = xp.where(singular & (noise > 0), frame.mean, 1.0)
    count, shift = xp.where(frame.count > 0, frame.count, 1.0), xp.where(singular, frame.shift, 0.0)
    moving = frame._replace(shift=shift, mean=mean, count=count, length=xp.where(live, length, 0.0))
    rounding = without_constants(be, moving, moving.length, tolerance)[1]
    level = noise_of(be, moving, rounding, largest, tolerance.rtol)
    noise = noise * (level / be.stop_gradient(level))

    # These combinations of the loadings are the span now, and stay in it as it turns.
    per_noise, fixed = reciprocal(be, noise, live), xp.where(singular, span, 0.0)
    scaled = xp.where(live.mT, noise.mT * transform, 0.0)
    span = (loadings * per_noise).mT @ be.stop_gradient(scaled.mT @ fixed)
    unused = xp.astype(xp.all(fixed == 0, axis=1, keepdims=True), span.dtype)
    span = span @ cholesky(be, span.mT @ span + unused * be.eye(span.shape[-1], span.dtype))[1]
    moved = per_noise.mT * (span @ (span.mT @ scaled)), span, noise
    return tuple(xp.where(singular, new - old, 0.0) for new, old in zip(moved, found, strict=True))
