"""The leading principal components of standardised columns, and each row's tests against them.

A row is judged twice: by its Mahalanobis distance within the components, and by its squared
distance Q from them. The rows of a fit lie nearer to it than new ones do, the more so the wider the
data. So the law of Q is taken from cross-validation.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend, RowMap, jit
from .._core.distances import safe_root
from .._core.location import Location, centred, mapped_rows, row_map
from .._core.rank_revealing import locate, without_constants
from .._core.special.tails import f_log_tail
from .._core.sums import reciprocal
from .._core.tolerances import Tolerance, precision
from .blame import overflowed_drops
from .principal_axes import Axes, held_out, linear_map, principal_axes
from .residuals import either_test, f_statistic, t_log_tail
from .rows import Rows, Tests


class ComponentModel(NamedTuple):
    """All that the tests need of a fit, with one batch axis."""

    location: Location
    rounding: Array  # (b, 1, p), the length under which a centred column is constant
    axes: Axes  # of the centred rows over their standard deviations
    rank: Array  # (b,), the number of components kept
    floor: Array  # (b, 1), the Q of rounding alone
    exact: Array  # (b, 1), flags for where the fitted rows have no more than that
    mean_square: Array  # (b, 1), of the held-out Q
    centre: Array  # (b, 1), the mean of the held-out Q, `symmetrised`
    squares: Array  # (b, 1), and its sum of squares

    def test(self, be: Backend, rows: Rows, *, dropped: bool) -> Tests:
        """Test the rows. The residuals cover whatever `rtol` has `dropped`."""
        return _tests(be, self, rows)

    def without_shift(self) -> "ComponentModel":
        """The fit for rows from which the shift has been subtracted."""
        return self._replace(location=self.location._replace(shift=self.location.shift * 0))

    def sizes(self, be: Backend) -> tuple[Array, Array]:
        """The count and the rank, as ``(b, 1)`` floats."""
        return self.location.count[:, :, 0], be.xp.astype(self.rank, self.floor.dtype)[:, None]

    def saturated(self, be: Backend) -> Array:
        """Flags ``(b, 1)`` for the fits with too few rows to hold one out and leave a residual."""
        count, rank = self.sizes(be)
        return (rank > 0) & (count < rank + 2.5)


def symmetrised(be: Backend, squares: Array, floor: Array) -> Array:
    """A power of Q that is about normal.

    The cube root suits a χ² law, but flags up to 3% at 1% where the residuals' variances differ.
    The logarithm holds its level, but misses gross faults where few directions are left.
    """
    return (squares + floor) ** (1 / 8)


def mean_and_squares(be: Backend, values: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted mean ``(b, 1)`` of `values` ``(b, n)``, and their sum of squares about it."""
    xp, values = be.xp, be.xp.where(weights > 0, values, 0.0)
    count = xp.sum(weights, axis=1, keepdims=True)
    mean = xp.sum(weights * values, axis=1, keepdims=True) * reciprocal(be, count, count > 0)
    return mean, xp.sum(weights * (values - mean) ** 2, axis=1, keepdims=True)


def _in_deviations(be: Backend, location: Location) -> Array:
    """The factors ``(b, 1, p)`` that give the centred columns a mean square of 1."""
    count = be.stop_gradient(location.count)
    return be.xp.sqrt(count) * reciprocal(be, location.length, location.length > 0)


@jit
def fit_components(
    be: Backend, x: Array, weights: Array, *, k: int, tolerance: Tolerance
) -> tuple[ComponentModel, Array]:
    """The fit of finite rows under `weights` ``(b, n)``, and their `held_out` Q."""
    xp, eps, rtol = be.xp, precision(be, x).eps, tolerance.rtol
    location = locate(be, x, weights[:, :, None])
    y = mapped_rows(be, x, row_map(location), lengths=False)
    length = be.stop_gradient(safe_root(be, weights[:, None, :] @ (y * y)))
    location, rounding = without_constants(be, location, length, tolerance)
    rounding = be.stop_gradient(rounding)
    y = y * _in_deviations(be, location)
    relative = rounding * reciprocal(be, length, location.length > 0)
    floor = be.squares(relative + eps**0.75)

    axes = principal_axes(be, y, weights, floor, k, rtol)
    rank = xp.count_nonzero(axes.precisions[:, 0, :], axis=-1)
    own, squares = held_out(be, y, weights, axes, floor, k, rtol)[1:]
    exact = mean_and_squares(be, own, weights)[0] <= floor
    mean_square = xp.where(exact, floor, mean_and_squares(be, squares, weights)[0])
    law = mean_and_squares(be, symmetrised(be, squares, floor), weights)
    return ComponentModel(location, rounding, axes, rank, floor, exact, mean_square, *law), squares


@jit
def _tests(be: Backend, fit: ComponentModel, given: Rows) -> Tests:
    xp, axes, location, (count, rank) = be.xp, fit.axes, fit.location, fit.sizes(be)
    rows, fitted, unit = given.x, given.fitted(be), _in_deviations(be, location)
    # This takes the rows to differences from their mean, in standard deviations.
    scale = unit if location.scale is None else location.scale * unit
    centring = RowMap(location.shift, scale, location.mean * unit + axes.mean)
    roots = safe_root(be, axes.precisions)
    distance = linear_map(be, rows, centring, lambda y: axes.scores(y) * roots, lengths=True)
    squares = linear_map(be, rows, centring, axes.residuals, lengths=True)
    overflow = ~xp.isfinite(distance + squares)  # a sum of terms that overflowed is NaN
    distance, squares = (xp.where(xp.isnan(each), math.inf, each) for each in (distance, squares))
    testable = (rank > 0) & ~fit.saturated(be)
    n, k = xp.where(testable, count, 4.0), xp.where(testable, rank, 1.0)
    variance = xp.where(fitted, 1 - 1 / n, 1 + 1 / n)  # of a row less the mean

    # Within the components, the F law.
    f, df = f_statistic(be, distance / ((n - 1) * variance), fitted, n - k)
    within = f_log_tail(be, f / k, k, df)

    # From them, a t test of Q among the held-out ones.
    tested = squares if given.held_out is None else xp.where(fitted, given.held_out, squares)
    excess = xp.where(fit.exact, 1.0, symmetrised(be, tested, fit.floor) - fit.centre)
    mean_square = xp.where(fit.exact | ~(fit.squares > 0), 4.0, fit.squares)
    t_square, df = f_statistic(be, excess * excess / (variance * mean_square), fitted, n - 1)
    outside = xp.where(fit.exact, 0.0, t_log_tail(be, t_square, excess > 0, df))
    log_p = xp.where(fit.exact, within, either_test(be, within, outside))

    # A new row may break an exact relation, or move a constant.
    varies, off = location.length > 0, xp.zeros_like(overflow)
    off = (
        be.if_any(fit.exact, off, _breaks_relation, fit, given.stored, distance, squares) & ~fitted
    )
    moved = None
    if be.any(~varies) is not False:
        allowed = fit.rounding + given.stored * location.scale
        moved = ~varies & (xp.abs(centred(be, rows, location)) > allowed) & ~fitted[:, :, None]
        off = off | xp.any(moved, axis=-1)
    log_p, outside = (
        xp.where(testable, xp.where(off, -math.inf, each), math.nan) for each in (log_p, outside)
    )

    # The drops are of the distance in which the other directions share their mean variance.
    others = xp.sum(xp.astype(varies, rows.dtype), axis=-1) - rank

    # Where the fitted rows have no residual, only a row that is off the span has one to explain.
    weight = (others / fit.mean_square)[:, :, None]
    drop = _drops(be, rows, centring, axes, varies, xp.where(fit.exact[:, :, None], 0.0, weight))
    if be.any(off & fit.exact) is not False:
        of_those = be.if_any(off & fit.exact, drop, _drops, rows, centring, axes, varies, weight)
        drop = xp.where(off[:, :, None], of_those, drop)
    overflow = overflow | ~xp.isfinite((distance + squares) * (1 + weight[:, :, 0]))
    drop = be.if_any(overflow, drop, overflowed_drops, drop, overflow, rows, location)
    drop = drop if moved is None else xp.where(moved, math.inf, drop)
    return Tests(distance, xp.exp(log_p), log_p, off, drop, squares, xp.exp(outside))


def _breaks_relation(
    be: Backend, fit: ComponentModel, stored: Array, distance: Array, squares: Array
) -> Array:
    """Flags for the rows with more residual than rounding, where the fitted rows have none."""
    rounding = be.squares(stored * (fit.location.scale * _in_deviations(be, fit.location)))
    allowed = 16 * (fit.floor * (1 + distance) + rounding)
    return fit.exact & ((squares > allowed) | be.xp.isinf(squares))


def _drops(
    be: Backend, rows: Array, centring: RowMap, axes: Axes, varies: Array, weight: Array
) -> Array:
    """The drops of the distance within the components, plus `weight` times Q."""
    shares = (axes.axes * axes.axes).mT
    diagonal = axes.precisions @ shares + weight * (1 - be.xp.sum(shares, axis=1, keepdims=True))
    gain = safe_root(be, reciprocal(be, diagonal, varies & (diagonal > 0)))

    def root_of_drop(y: Array) -> Array:
        within = (axes.scores(y) * axes.precisions) @ axes.axes.mT
        return (within + weight * axes.residuals(y)) * gain

    return linear_map(be, rows, centring, root_of_drop, lengths=False) ** 2
