"""The distance of each row from a fit, its p-value, and the variables that account for it."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit
from .._core.factorization import Factorization, Location, apply, centred, reciprocal
from .._core.marginal import free_axes, in_incomplete_rows, marginal, missing_units
from .._core.redundancy import share_in_relations
from .._core.regression import column_squares, present_rows
from .._core.special.tails import beta_log_tail, chi2_log_tail, f_log_tail
from .._core.tolerances import ROUNDING, precision
from .angles import vanishes
from .arguments import as_count
from .residuals import Tests, with_dropped_directions

_WILD_DEVIATIONS = 10
"""Of the variables that explain a broken relation alike, one alone so far out gets the blame."""


class Fit(NamedTuple):
    """What the tests need of a factorization, with one batch axis."""

    centring: Location
    transform: Array  # (b, p, m)
    rank: Array  # (b,)
    df: Array  # (b, 1, 1), the divisor of the covariance
    singular: Factorization | None
    """All of it, which can be as large as the data; None if every rank is known to be full."""
    inflation: Array | None = None
    """`variance_inflation`, if it is known already. It goes with this `transform`."""

    def without_shift(self) -> "Fit":
        """The fit for rows from which the shift has been subtracted."""
        zero = self.centring.shift * 0
        singular = self.singular and self.singular.with_location(shift=zero)
        return self._replace(centring=self.centring._replace(shift=zero), singular=singular)

    def sizes(self, be: Backend) -> tuple[Array, Array]:
        """The count and the rank, as ``(b, 1)`` floats."""
        return self.centring.count[:, :, 0], be.xp.astype(self.rank, self.df.dtype)[:, None]


def fit_of(be: Backend, whole: Factorization, df: Array, invalid: Array | None = None) -> Fit:
    rank = whole.rank if invalid is None else be.xp.where(invalid, -1, whole.rank)
    full_rank = be.any(rank != whole.mean.shape[-1]) is False
    singular = None if full_rank else whole._replace(rank=rank)
    return Fit(whole.location, whole.transform, rank, df, singular)


@jit
def saturated_fits(be: Backend, fit: Fit, *, new: bool) -> Array:
    """Flags ``(b, 1)`` for the fits that leave no degrees of freedom."""
    count, rank = fit.sizes(be)
    saturated = (rank > 0) & (rank >= count - 1)
    if not new:
        return saturated
    # So few rows leave relations among the variables by chance, which any new row breaks.
    related = as_count(be, fit.centring.length > 0, rank.dtype) > rank
    return saturated & (related | (rank >= count))


@jit
def of_fitted_rows(be: Backend, x: Array, weights: Array | None, fit: Fit) -> Tree:
    """The fields of `Outliers`, by the Beta law of a row's share of the greatest distance."""
    xp = be.xp
    z = present_rows(be, apply(be, x, fit.centring, fit.transform), weights)
    # As plain numbers, the sizes cost no work on a device.
    count = x.shape[1] if weights is None else fit.centring.count[:, :, 0]
    rank = x.shape[2] if fit.singular is None else fit.sizes(be)[1]
    share = be.squares(z) * (count / (count - 1))
    rest = _one_less_share(be, z, weights, share, count)
    log_p = beta_log_tail(be, share, rank / 2, (count - 1 - rank) / 2, rest=rest)
    del rest  # with one variable, each array of this function is as large as the data
    distance = share * ((count - 1) ** 2 / count)
    del share
    z = _roots_of_drops(be, z, fit, _redundant(be, fit))
    drop = z * z
    del z
    return distance, xp.exp(log_p), log_p, xp.zeros_like(distance, dtype=xp.bool), drop


def _one_less_share(
    be: Backend, z: Array, weights: Array | None, share: Array, count: Array
) -> Array:
    """``1 - share``, accurate also for a row that is very far out.

    It is ``(1 - H[i, i]) * count / (count - 1)``, for the hat matrix H.
    """
    xp = be.xp
    n, k = z.shape[1:]
    near = share > 1 - min(0.01, 1 / (k + 2))
    if weights is not None:
        near = near & (weights[:, :, 0] == 1)
    if be.any(near) is False:
        return 1 - share
    # The diagonal sums to k + 1, so at most that many are so near 1. Since H is a projection,
    # H[i, i] * (1 - H[i, i]) is the sum of squares of the rest of column i.
    top = xp.argsort(xp.astype(near, xp.int8), axis=1, stable=False)[:, max(n - k - 1, 0) :]
    own, hat = be.arange(n)[:, None] == top[:, None, :], be.take_rows(z, top).mT
    del top
    hat = z @ hat
    hat += 1 / (count if weights is None else count[:, :, None])
    hat = xp.where(own, 0.0, hat)
    others = column_squares(be, hat, weights)
    del hat
    diagonal = 1 / count + share * (1 - 1 / count)
    exact = xp.sum(xp.where(own, others, 0.0), axis=-1) / diagonal
    if weights is not None:  # adds nothing but the derivative in the row's own weight
        exact = exact + (weights[:, :, 0] - 1) * diagonal
    exact = xp.where(vanishes(be, exact), 0.0, exact * (count / (count - 1)))
    return xp.where(near, exact, 1 - share)


@jit
def of_new_rows(
    be: Backend, rows: Array, stored: Array | None, fit: Fit, *, known: bool, robust: bool = False
) -> Tree:
    """The fields of `Outliers`, for rows that took no part in the fit, which may be `robust`."""
    xp = be.xp
    z = apply(be, rows, fit.centring, fit.transform)
    leverage = be.squares(z)
    careful = robust or be.on_host(rows)  # a plain test on a GPU is spared the work on overflow
    if careful:  # a sum of terms that overflowed is NaN
        leverage = xp.where(xp.isnan(leverage) & (fit.rank[:, None] > 0), math.inf, leverage)
    log_p = _new_log_pvalue(be, leverage, *fit.sizes(be), known=known)
    redundant = _redundant(be, fit)
    z = _roots_of_drops(be, z, fit, redundant)
    drop = z * z
    if careful:
        overflow = xp.isinf(fit.df[:, :, 0] * leverage)
        drop = be.if_any(overflow, drop, _overflowed_drops, z, overflow, rows, fit.centring)
    del z
    distance = fit.df[:, :, 0] * leverage
    if fit.singular is None:
        del leverage
        return distance, xp.exp(log_p), log_p, xp.zeros_like(distance, dtype=xp.bool), drop

    off = fit.singular.off_span(be, rows, leverage, stored)
    log_p = xp.where(saturated_fits(be, fit, new=True), math.nan, xp.where(off, -math.inf, log_p))
    if be.any(off) is not False:
        redundant = xp.zeros_like(fit.centring.length) if redundant is None else redundant
        arrays = be.stop_gradient((rows, fit.singular, leverage, stored))
        blamed = be.if_any(off, be.full(drop.shape, False), _blamed, redundant, *arrays)
        drop = xp.where(off[:, :, None], xp.where(blamed, math.inf, xp.zeros_like(drop)), drop)
    return xp.where(off, math.inf, distance), xp.exp(log_p), log_p, off, drop


def _overflowed_drops(
    be: Backend, roots: Array, overflow: Array, rows: Array, centring: Location
) -> Array:
    """The drops, of which only one is inf in a row with `overflow`: that of its furthest entry.

    So far out, rounding swamps the roots of a singular fit, and any root may be NaN.
    """
    xp, (rows, centring) = be.xp, be.stop_gradient((rows, centring))
    size = xp.log(xp.abs(centred(be, rows, centring))) - xp.log(centring.length)
    size = xp.where(centring.length > 0, size, -math.inf)
    furthest = size == xp.max(size, axis=-1, keepdims=True)
    drop, most = roots * roots, float(xp.finfo(roots.dtype).max) / 8
    capped = xp.where(furthest, math.inf, xp.where(drop < most, drop, most))
    return xp.where(overflow[:, :, None], capped, drop)


def of_any_new_rows(
    be: Backend, rows: Array, stored: Array | None, fit: Fit, *, known: bool, dropped: bool
) -> Tests:
    """`of_new_rows`, which also cover the directions that `rtol` may have `dropped`."""
    tests = Tests(*of_new_rows(be, rows, stored, fit, known=known))
    if not dropped or fit.singular is None:
        return tests
    return with_dropped_directions(be, tests, rows, be.full((1, 1), False), fit.singular)


def of_incomplete_rows(
    be: Backend, usual: Tests, missing: Array, rows: Tree, fit: Fit, **options: bool
) -> Tests:
    """The `usual` tests, with those of the rows that lack variables made on the others.

    `rows` holds the first two arguments of `of_new_rows`.
    """
    cost = 2 * missing.shape[-1] ** 2
    return in_incomplete_rows(be, usual, _on_observed, missing, rows, fit, cost=cost, **options)


def _on_observed(be: Backend, missing: Array, rows: Tree, fit: Fit, **options: bool) -> Tests:
    xp = be.xp
    if fit.singular is None:
        free, _ = free_axes(be, missing_units(be, missing, fit.transform) @ fit.transform)
        transform = fit.transform - (fit.transform @ free.basis) @ free.basis.mT
        transform = xp.where(missing.mT, 0.0, transform)
        fit = fit._replace(transform=transform, rank=fit.rank - free.rank(be))
        fit = fit._replace(inflation=xp.where(missing, 1.0, variance_inflation(be, fit)))
    else:
        own = marginal(be, fit.singular, missing)
        fit = Fit(own.location, own.transform, own.rank, fit.df, own)
    x, stored = rows
    return of_any_new_rows(be, x, stored, fit, **options)


def _new_log_pvalue(be: Backend, leverage: Array, n: Array, rank: Array, *, known: bool) -> Array:
    """By the F law; or by χ² where n is infinite, and `leverage` is the squared distance."""
    xp = be.xp
    if known:
        exact = xp.isinf(n) & (rank > 0)
        by_f = _new_log_pvalue(be, leverage, xp.where(xp.isinf(n), rank + 2, n), rank, known=False)
        return xp.where(exact, chi2_log_tail(be, leverage, xp.where(exact, rank, 1.0)), by_f)
    f = leverage * (n / (n + 1) * (n - rank) * reciprocal(be, rank, rank > 0))
    return f_log_tail(be, f, rank, n - rank)


def _redundant(be: Backend, fit: Fit) -> Array | None:
    """The share ``(b, 1, p)`` of each variable that lies in the relations; None if none does."""
    if fit.singular is None:
        return None
    xp, varies = be.xp, fit.centring.length > 0
    related = fit.rank[:, None, None] < xp.count_nonzero(varies, axis=-1, keepdims=True)
    if be.any(related) is False:
        return None
    none = be.full(varies[:, 0, :].shape, 0.0, fit.df.dtype)
    share = be.if_any(related, none, share_in_relations, be.stop_gradient(fit.singular))
    return xp.where(related & varies, share[:, None, :], 0.0)


def variance_inflation(be: Backend, fit: Factorization | Fit) -> Array:
    """The diagonal ``(..., 1, p)`` of the inverse correlation matrix; 0 for a variable not used."""
    length = (fit.centring if isinstance(fit, Fit) else fit).length
    return be.squares(be.stop_gradient(length).mT * fit.transform)[..., None, :]


def _roots_of_drops(be: Backend, z: Array, fit: Fit, redundant: Array | None) -> Array:
    """The signed roots of the drops, ``(inv(C) @ y)[j] / sqrt(inv(C)[j, j])``."""
    xp = be.xp
    inflation = variance_inflation(be, fit) if fit.inflation is None else fit.inflation
    length = be.stop_gradient(fit.centring.length)
    if fit.singular is not None:
        free = inflation > 0 if redundant is None else (inflation > 0) & (redundant == 0)
        inflation, length = xp.where(free, inflation, 1.0), xp.where(free, length, 0.0)
    gain = xp.sqrt(fit.df / inflation) * length
    if isinstance(z.shape[1], int) and z.shape[1] > z.shape[2]:  # scale the smaller array
        return z @ (fit.transform.mT * gain)
    return (fit.transform @ z.mT).mT * gain  # XLA would copy the matrix to transpose it


def _blamed(
    be: Backend, redundant: Array, rows: Array, fit: Factorization, leverage: Array, stored: Array
) -> Array:
    """Flags ``(b, m, p)``: the constants that moved, and the best single causes of other breaks."""
    xp = be.xp
    y, varies, eps = centred(be, rows, fit), fit.length > 0, precision(be, rows).eps
    rounding = xp.maximum(ROUNDING * eps * xp.abs(rows), stored) * fit.scale
    moved = ~varies & (xp.abs(y) > fit.span.noise + rounding)
    broken = fit.off_span(be, xp.where(moved, fit.shift, rows), leverage, stored)[:, :, None]
    wild = xp.abs(y) * xp.sqrt(fit.count) > _WILD_DEVIATIONS * fit.length
    y = y * reciprocal(be, fit.span.noise, varies)
    for _ in range(2):
        y = y - (y @ fit.span.basis) @ fit.span.basis.mT
    explained = xp.abs(y) * reciprocal(be, xp.sqrt(redundant), redundant > 0)
    best = explained > 0.99 * xp.max(explained, axis=-1, keepdims=True)
    alone = xp.count_nonzero(best & wild, axis=-1, keepdims=True) == 1
    return moved | (broken & best & (wild | ~alone))
