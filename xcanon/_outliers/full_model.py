"""The model with all the variables: each row's distance, its p-value, and the drops.

`_distances`, `_log_pvalue` and `_drops` hold the formulas. The rest is for rows that are
incomplete, off the span, or so far out that the formulas would lose their digits.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit
from .._core.factorization import Factorization
from .._core.location import Location, apply, composed, squared_lengths
from .._core.marginal import free_axes, in_incomplete_rows, marginal, missing_units
from .._core.redundancy import share_in_relations
from .._core.regression import column_squares
from .._core.spans import off_axes
from .._core.special.tails import beta_log_tail, chi2_log_tail, f_log_tail
from .._core.sums import present_rows, reciprocal
from .._inference.angles import vanishes
from .blame import blamed_off_span, overflowed_drops
from .residuals import with_dropped_directions
from .rows import Rows, Tests

_SHORT_ROW = 64
"""The most variables that the engine's kernels take. They need not store the rows."""


class FullModel(NamedTuple):
    """What the tests need of a factorization, with one batch axis."""

    location: Location
    transform: Array  # (b, p, m)
    rank: Array  # (b,)
    singular: Factorization | None
    """The factorization, which can be as large as the data; None if every rank is full."""
    inflation: Array | None = None
    """`variance_inflation`, if it is known already. It goes with this `transform`."""

    def test(self, be: Backend, rows: Rows, *, dropped: bool, known_moments: bool = False) -> Tests:
        """Test the rows, also in any directions that `rtol` has `dropped`.

        With `known_moments`, a count may be infinite.
        """
        if rows.missing is not None:
            whole = rows._replace(missing=None)
            options = {"dropped": dropped, "known_moments": known_moments}
            usual, cost = self.test(be, whole, **options), 2 * rows.x.shape[-1] ** 2
            return in_incomplete_rows(
                be, usual, _on_observed, rows.missing, whole, self, cost=cost, **options
            )
        z, distance, near = _distances(be, self, rows)
        rest = None
        if near is not None and be.any(near) is not False:  # rare, so kept out of compiled steps
            rest = _accurate_rest(be, self, rows, distance, near)
        tests = _tests(be, self, rows, z, distance, rest, known_moments=known_moments)
        if not dropped or self.singular is None:
            return tests
        return with_dropped_directions(be, tests, rows.x, rows.fitted(be), self.singular)

    def saturated(self, be: Backend, *, new: bool) -> Array:
        """Flags ``(b, 1)`` for the fits that leave no degrees of freedom."""
        return _saturated(be, self, new=new)

    def without_shift(self) -> "FullModel":
        """The model for rows from which the shift has been subtracted."""
        zero = self.location.shift * 0
        singular = self.singular and self.singular.with_location(shift=zero)
        return self._replace(location=self.location._replace(shift=zero), singular=singular)

    def sizes(self, be: Backend) -> tuple[Array, Array]:
        """The count and the rank, as ``(b, 1)`` floats."""
        count = self.location.count[:, :, 0]
        return count, be.xp.astype(self.rank, count.dtype)[:, None]


def full_model(be: Backend, whole: Factorization, inflation: Array | None = None) -> FullModel:
    singular = None if be.any(whole.rank != whole.mean.shape[-1]) is False else whole
    return FullModel(whole.location, whole.transform, whole.rank, singular, inflation)


@jit
def _saturated(be: Backend, model: FullModel, *, new: bool) -> Array:
    count, rank = model.sizes(be)
    saturated = (rank > 0) & (rank >= count - 1)
    if not new:
        return saturated
    # So few rows leave relations among the variables by chance, which any new row breaks.
    related = be.xp.count_nonzero(model.location.length > 0, axis=-1) > model.rank[:, None]
    return saturated & (related | (rank >= count))


@jit
def _distances(be: Backend, model: FullModel, rows: Rows) -> Tree:
    """The whitened rows, their squared distances, and flags for those near the greatest possible.

    Many short rows are quicker to multiply again for their drops than to store, and give None.
    """
    xp, df = be.xp, model.location.df(be)[:, :, 0]
    _, n, p = rows.x.shape
    if not be.compiles and isinstance(n, int) and n > (p if p <= _SHORT_ROW else 16 * p):
        z, distance = None, df * squared_lengths(be, rows.x, model.location, model.transform)
    else:
        z = apply(be, rows.x, model.location, model.transform)
        distance = df * be.squares(z)
    if not rows.all_fitted:  # a sum of terms that overflowed is NaN
        distance = xp.where(xp.isnan(distance) & (model.rank[:, None] > 0), math.inf, distance)
    if not rows.own:
        return z, distance, None
    near = _share(be, model, rows, distance) > 1 - min(0.01, 1 / (model.transform.shape[2] + 2))
    return z, distance, near if rows.weights is None else near & (rows.weights[:, :, 0] == 1)


def _share(be: Backend, model: FullModel, rows: Rows, distance: Array) -> Array:
    """A fitted row's share of the greatest possible distance; 0 for any other row."""
    n = model.location.count[:, :, 0]
    own = distance if rows.all_fitted else be.xp.where(rows.fitted(be), distance, 0.0)
    return own * (n / (n - 1) ** 2)


@jit
def _tests(
    be: Backend,
    model: FullModel,
    rows: Rows,
    z: Array | None,
    distance: Array,
    rest: Array | None,
    *,
    known_moments: bool,
) -> Tests:
    xp, x = be.xp, rows.x
    log_p = _log_pvalue(be, model, rows, distance, rest, known_moments=known_moments)
    redundant = _redundant(be, model)
    drop = _drops(be, x, z, model, redundant)
    if not rows.all_fitted:
        overflow = xp.isinf(distance)
        drop = be.if_any(overflow, drop, overflowed_drops, drop, overflow, x, model.location)
    if model.singular is None or rows.all_fitted:
        return Tests(distance, xp.exp(log_p), log_p, xp.zeros_like(log_p, dtype=xp.bool), drop)

    # A new row may break a linear relation of the fitted ones.
    new, leverage = ~rows.fitted(be), distance / model.location.df(be)[:, :, 0]
    off = model.singular.off_span(be, x, leverage, rows.stored) & new
    log_p = xp.where(model.saturated(be, new=True) & new, math.nan, xp.where(off, -math.inf, log_p))
    if be.any(off) is not False:
        redundant = xp.zeros_like(model.location.length) if redundant is None else redundant
        arrays = be.stop_gradient((x, model.singular, leverage, rows.stored))
        blamed = be.if_any(off, be.full(drop.shape, False), blamed_off_span, redundant, *arrays)
        drop = xp.where(off[:, :, None], xp.where(blamed, math.inf, xp.zeros_like(drop)), drop)
    return Tests(xp.where(off, math.inf, distance), xp.exp(log_p), log_p, off, drop)


def _log_pvalue(
    be: Backend,
    model: FullModel,
    rows: Rows,
    distance: Array,
    rest: Array | None,
    *,
    known_moments: bool,
) -> Array:
    """By the Beta law for the fit's own rows, the F law for new ones, or χ² at an infinite count.

    `rest` is 1 less an own row's `_share`, if that is known more exactly.
    """
    xp, (count, rank) = be.xp, model.sizes(be)
    n = xp.where(xp.isinf(count), rank + 2, count) if known_moments else count
    to_odds = n / (n + 1) / model.location.df(be)[:, :, 0]
    if rows.own:
        share, df = _share(be, model, rows, distance), n - 1
        rest = 1 - share if rest is None else rest
        if not rows.all_fitted:  # a row's F law is its Beta law in a fit that took it in
            fitted, odds = rows.fitted(be), distance * to_odds
            rest, df = xp.where(fitted, rest, 1 / (1 + odds)), xp.where(fitted, df, n)
            share = xp.where(fitted, share, xp.where(odds < math.inf, odds * rest, 1.0))
            del odds
        return beta_log_tail(be, share, rank / 2, (df - rank) / 2, rest=rest)
    to_f = to_odds * (n - rank) * reciprocal(be, rank, rank > 0)
    log_p = f_log_tail(be, distance * to_f, rank, n - rank)
    if not known_moments:
        return log_p
    exact = xp.isinf(count) & (rank > 0)
    return xp.where(exact, chi2_log_tail(be, distance, xp.where(exact, rank, 1.0)), log_p)


@jit
def _accurate_rest(
    be: Backend, model: FullModel, rows: Rows, distance: Array, near: Array
) -> Array:
    """1 less the share, accurate also for the rows that are `near` a share of 1."""
    share = _share(be, model, rows, distance)
    arrays = rows.x, rows.weights, model.location, model.transform, share, near
    if not be.is_traced(near):
        return _from_hat_matrix(be, *arrays)
    return be.if_any(near, 1 - share, _from_hat_matrix, *arrays)


def _from_hat_matrix(
    be: Backend,
    x: Array,
    weights: Array | None,
    location: Location,
    transform: Array,
    share: Array,
    near: Array,
) -> Array:
    """``1 - share`` is ``(1 - H[i, i]) * count / (count - 1)``, for the hat matrix H."""
    xp, count = be.xp, location.count[:, :, 0]
    z = present_rows(be, apply(be, present_rows(be, x, weights), location, transform), weights)
    n, k = z.shape[1:]
    # The diagonal sums to k + 1, so at most that many are so near 1. Since H is a projection,
    # H[i, i] * (1 - H[i, i]) is the sum of squares of the rest of column i.
    top = xp.argsort(xp.astype(near, xp.int8), axis=1, stable=False)[:, max(n - k - 1, 0) :]
    own, hat = be.arange(n)[:, None] == top[:, None, :], be.take_rows(z, top).mT
    del top
    hat = z @ hat
    hat += 1 / location.count
    hat = xp.where(own, 0.0, hat)
    others = column_squares(be, hat, weights)
    del hat
    diagonal = 1 / count + share * (1 - 1 / count)
    exact = xp.sum(xp.where(own, others, 0.0), axis=-1) / diagonal
    if weights is not None:  # adds nothing but the derivative in the row's own weight
        exact = exact + (weights[:, :, 0] - 1) * diagonal
    exact = xp.where(vanishes(be, exact), 0.0, exact * (count / (count - 1)))
    return xp.where(near, exact, 1 - share)


def _on_observed(
    be: Backend, missing: Array, rows: Rows, model: FullModel, **options: bool
) -> Tests:
    """The tests of rows that lack the `missing` variables, made on the others."""
    xp, transform = be.xp, model.transform
    if model.singular is None:
        free, _ = free_axes(be, missing_units(be, missing, transform) @ transform)
        transform = xp.where(missing.mT, 0.0, off_axes(transform, free.basis))
        model = model._replace(transform=transform, rank=model.rank - free.rank(be))
        model = model._replace(inflation=xp.where(missing, 1.0, variance_inflation(be, model)))
    else:
        own = marginal(be, model.singular, missing)
        model = FullModel(own.location, own.transform, own.rank, own)
    return model.test(be, rows, **options)


def _redundant(be: Backend, model: FullModel) -> Array | None:
    """The share ``(b, 1, p)`` of each variable that lies in the relations; None if none does."""
    if model.singular is None:
        return None
    xp, varies = be.xp, model.location.length > 0
    related = model.rank[:, None, None] < xp.count_nonzero(varies, axis=-1, keepdims=True)
    if be.any(related) is False:
        return None
    none = be.full(varies[:, 0, :].shape, 0.0, model.transform.dtype)
    share = be.if_any(related, none, share_in_relations, be.stop_gradient(model.singular))
    return xp.where(related & varies, share[:, None, :], 0.0)


def variance_inflation(be: Backend, fit: Factorization | FullModel) -> Array:
    """The diagonal ``(..., 1, p)`` of the inverse correlation matrix; 0 for a variable not used."""
    return be.squares(be.stop_gradient(fit.location.length).mT * fit.transform)[..., None, :]


@jit
def _drops(
    be: Backend, x: Array, z: Array | None, model: FullModel, redundant: Array | None
) -> Array:
    """``(inv(C) @ y)[j] ** 2 / inv(C)[j, j]``, for the covariance C."""
    xp, location, transform = be.xp, model.location, model.transform
    inflation = variance_inflation(be, model) if model.inflation is None else model.inflation
    length = be.stop_gradient(location.length)
    if model.singular is not None:
        free = inflation > 0 if redundant is None else (inflation > 0) & (redundant == 0)
        inflation, length = xp.where(free, inflation, 1.0), xp.where(free, length, 0.0)
    gain = xp.sqrt(location.df(be) / inflation) * length
    if z is None:
        roots = apply(be, x, location, composed(be, transform, transform.mT * gain))
    elif isinstance(z.shape[1], int) and z.shape[1] > z.shape[2]:
        roots = be.product(z, transform.mT * gain)
    else:  # XLA would copy the matrix to transpose it
        roots = be.product(transform, z.mT).mT * gain
    roots **= 2
    return roots
