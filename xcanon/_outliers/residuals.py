"""A second test for each row: its squared distance Q from the directions that a fit keeps."""

import math

from .._backend import Array, Backend
from .._core.distances import safe_root
from .._core.factorization import Factorization
from .._core.location import centred, uncentred_length
from .._core.spans import off_axes
from .._core.special.tails import f_log_tail
from .._core.sums import reciprocal
from .._core.tolerances import ROUNDING, precision
from .rows import Tests

_LEAST_DEVIATION = 1e-5
"""In standard deviations. A direction under this may be the rounding of a float32 column."""


def either_test(be: Backend, first: Array, second: Array) -> Array:
    """The log p-value of two independent tests from theirs: ``1 - (1 - min(p, q))²``."""
    least = be.xp.minimum(first, second)
    return least + be.xp.log(2 - be.xp.exp(least))


def f_statistic(be: Backend, share: Array, fitted: Array, df: Array) -> tuple[Array, Array]:
    """A row's squared error over the mean square of the other rows, and their degrees of freedom.

    `share` is its squared error over the sum of squares of the fit, which has `df` degrees of
    freedom and includes the rows that are flagged as `fitted`.
    """
    xp, eps = be.xp, precision(be, share).eps
    df = xp.where(fitted, df - 1, df)
    return df * share / xp.where(fitted, xp.where(share < 1 - eps, 1 - share, eps), 1.0), df


def with_dropped_directions(
    be: Backend, tests: Tests, rows: Array, fitted: Array, fit: Factorization
) -> Tests:
    """Let the p-values and drops cover the directions that `rtol` dropped, unless only rounding.

    With h the effective number of those directions, and v their degrees of freedom, Q over its
    mean is about F(h, h v), by Box's approximation. h is Huynh and Feldt's estimate.
    """
    related = fit.rank < be.xp.count_nonzero(fit.length, axis=(1, 2))
    return be.if_any(related, tests, _with_dropped, tests, rows, fitted, fit)


def _with_dropped(
    be: Backend, tests: Tests, rows: Array, fitted: Array, fit: Factorization
) -> Tests:
    xp, eps, p = be.xp, precision(be, rows).eps, rows.shape[-1]
    varies = fit.length > 0
    per_noise = reciprocal(be, fit.span.noise, varies)
    root = off_axes(fit.root.scatter_root * per_noise, fit.span.basis)
    residual = off_axes(centred(be, rows, fit) * per_noise, fit.span.basis)
    count, rank = fit.count[:, :, 0], xp.astype(fit.rank, rows.dtype)[:, None]
    directions = xp.sum(xp.astype(varies, rows.dtype), axis=-1) - rank
    rounding = ROUNDING * eps * uncentred_length(be, fit) + eps**0.75 * fit.length
    rounding = (2 * p**0.5 * rounding + _LEAST_DEVIATION * fit.length) * per_noise
    real = xp.any(be.squares(root, -2)[:, None, :] > rounding**2, axis=-1)
    real = real & (directions > 0) & (rank > 0) & (count > rank + 2)
    if be.any(real) is False:
        return tests

    count, directions = xp.where(real, count, rank + 4), xp.where(real, directions, 1.0)
    df, trace = count - 1 - rank, xp.where(real, xp.sum(root * root, axis=(1, 2))[:, None], 1.0)
    square = xp.sum((root @ root.mT / trace[:, :, None]) ** 2, axis=(1, 2))[:, None]
    h = (df + 1 - 2 * square) * reciprocal(be, df * square - 1, df * square > 1)
    h = xp.where((h > 0) & (h < directions), h, directions)
    judged = real & xp.isfinite(tests.squared_mahalanobis)  # the others have a p-value of 0
    leverage = 1 / count + xp.where(judged, tests.squared_mahalanobis, 0.0) / (count - 1)
    variance = xp.where(fitted, xp.where(leverage < 1 - eps, 1 - leverage, eps), 1 + leverage)
    share = xp.where(judged, be.squares(residual) / (variance * trace), 0.5)
    f, rest = f_statistic(be, share, fitted, df)
    both = either_test(be, tests.log_pvalue, f_log_tail(be, f, h, h * rest))
    log_p = xp.where(judged, both, tests.log_pvalue)

    # The drops are of the distance in which the dropped directions share their mean variance.
    transform, weight = fit.span.noise.mT * fit.transform, (df * directions / trace)[:, :, None]
    gradient = (fit.count - 1) * (fit.coordinates(be, rows) @ transform.mT) + weight * residual
    diagonal = (fit.count - 1) * be.squares(transform)[:, None, :]
    diagonal = diagonal + weight * (1 - be.squares(fit.span.basis)[:, None, :])
    roots = xp.abs(gradient) * safe_root(be, reciprocal(be, diagonal, varies & (diagonal > 0)))
    # If several in a row overflow, only the largest is inf, and is blamed.
    lesser = xp.isinf(roots * roots) & (roots < xp.max(roots, axis=-1, keepdims=True))
    drop = xp.where(lesser, precision(be, roots).largest, roots * roots)
    drop = xp.where(judged[:, :, None], drop, tests.drop)
    return tests._replace(pvalue=xp.exp(log_p), log_pvalue=log_p, drop=drop)


def t_log_tail(be: Backend, square: Array, above: Array, df: Array) -> Array:
    """``log P(T > t)`` for Student's T, from t² and flags for where t is `above` 0."""
    half = f_log_tail(be, square, be.xp.ones_like(df), df) - math.log(2)
    return be.xp.where(above, half, be.xp.log1p(-be.xp.exp(half)))
