"""The product of the eigenvalues of a covariance that are not 0, which scales a normal density.

Let the pivots be the variables that add something to those before them, and B the slopes of the
others on them. The product is the determinant of the pivots' covariance times
``det(I + B @ B.mT)``. The first factor is accurate whatever the units, and the second is 1 unless
some variables are in a linear relation.
"""

import math

from .._backend import Array, Backend, jit
from .factorization import Factorization, with_explicit_scale
from .spans import independent_columns
from .sums import row_sums


def log_pseudo_det(be: Backend, fitted: Factorization) -> Array:
    """Its logarithm ``()``, for a stepwise fit. At full rank that is `log_det`."""
    if be.any(fitted.rank < fitted.mean.shape[-1]) is False:
        return _summed_logs(be, fitted, fitted.root.diagonal(be))
    of_pivots, related = _of_pivots(be, fitted)
    if fitted.span.is_everything:
        return of_pivots
    zero = be.xp.zeros_like(of_pivots)
    return of_pivots + be.if_any(related, zero, _of_relations, fitted, related)


@jit
def _of_pivots(be: Backend, fitted: Factorization) -> tuple[Array, Array]:
    """The log determinant of the pivots' covariance, and flags for the fits with a relation."""
    xp, diagonal = be.xp, fitted.root.diagonal(be)
    is_pivot = diagonal > 0
    others = xp.astype((fitted.length > 0) & ~is_pivot, diagonal.dtype)
    related = (fitted.rank >= 0) & (row_sums(be, others[..., 0, :]) > 0)
    return _summed_logs(be, fitted, xp.where(is_pivot, diagonal, 1.0), is_pivot), related


@jit
def _summed_logs(
    be: Backend, fitted: Factorization, diagonal: Array, counted: Array = None
) -> Array:
    """Those of the variances that the root's `diagonal` gives, for the `counted` variables."""
    xp = be.xp
    logs = xp.log(diagonal) - xp.log(fitted.df(be)) / 2
    logs = logs if fitted.scale is None else logs - xp.log(fitted.scale)
    return 2 * row_sums(be, (logs if counted is None else xp.where(counted, logs, 0.0))[..., 0, :])


def _of_relations(be: Backend, fitted: Factorization, related: Array) -> Array:
    xp, root = be.xp, fitted.root
    *batch, m, p = root.loadings.shape
    scale = with_explicit_scale(be, fitted).scale
    from_pivots, pivot_scale = root.pivot_transform, scale.mT
    if root.placement is not None:
        from_pivots, pivot_scale = (
            root.placement.mT @ from_pivots,
            root.placement.mT @ pivot_scale,
        )
    dependent = related[..., None, None] & (fitted.length > 0) & ~(root.diagonal(be) > 0)
    slopes = xp.where(dependent, from_pivots @ root.loadings, 0.0)
    # A slope that is only noise would count for much, on a pivot in far smaller units.
    noise = slopes * slopes <= be.squares(from_pivots)[..., None] * fitted.span.noise**2
    slopes = (slopes - be.stop_gradient(xp.where(noise, slopes, 0.0))) * pivot_scale / scale
    b = math.prod(batch)
    identity = xp.broadcast_to(be.eye(m, slopes.dtype), (b, m, m))
    columns = xp.concat([xp.reshape(slopes, (b, m, p)).mT, identity], axis=1)
    log_det = independent_columns(be, columns, be.full((b, 1, m), True)).log_det
    return xp.reshape(log_det, tuple(batch))
