"""Rows that are too far from the others, by the exact laws of the Mahalanobis distance."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, Record, Tree, jit, static, tree_map
from .._core.factorization import Centring, Factorization, apply, centred, reciprocal
from .._core.factorize import factorize
from .._core.parts import difference
from .._core.redundancy import share_in_relations
from .._core.regression import column_squares, present_rows
from .._core.special.tails import beta_log_tail, chi2_log_tail, f_log_tail
from .._core.tolerances import ROUNDING, precision
from .._geometry.whitener import Whitener
from .._inputs.arrays import receive
from .._inputs.checks import (
    NanPolicy,
    either,
    flatten_tree,
)
from .._inputs.datasets import read_data
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import Model, NewRows, read_new_rows
from .._inputs.tables import Columns, as_rows
from .._inputs.to_table import Library, as_text, fields_of, on_host, to_table
from .angles import vanishes
from .arguments import as_count, warn_saturated


class Outliers(Record):
    """The outcome of `outliers`, for m rows. A row that was not judged has NaN.

    Attributes
    ----------
    squared_mahalanobis : array, shape (..., m)
        From the fitted mean, with the covariance of divisor n - 1; inf off the span.
    pvalue, log_pvalue : array, shape (..., m)
        The chance of so large a distance in normal data, for one row: divide your level by the
        number of rows to test them all. The natural logarithm does not underflow.
    off_span : array of bool, shape (..., m)
        True for a new row that breaks a linear relation of the fitted data. Its `pvalue` is 0.
    drop : array, shape (..., m, p)
        How far `squared_mahalanobis` falls if that variable is left out: the largest names the
        likely fault. It is 0 for a variable that the others determine. Off the span it is inf
        for the variables that best explain the broken relation, and 0 for the rest.
    columns : tuple or None
        The names of the variables, if `x` is a table.
    """

    squared_mahalanobis: Array
    pvalue: Array
    log_pvalue: Array
    off_span: Array
    drop: Array
    columns: Columns | None = static()

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each row tested.

        In place of `drop`, `variable` names the one with the largest, and `drop` is its value.
        `variable` is null where none is to blame: in a row that was not judged, or with no drop.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> x = np.random.default_rng(0).standard_normal((50, 3))
        >>> xc.outliers(x, [[0, 9, 0]]).to_table()["variable"].tolist()
        [1]
        """
        import narwhals as nw

        drop = on_host(self.drop)
        names, largest = np.asarray(as_text(self.columns) or range(drop.shape[-1])), drop.max(-1)
        worst = {"variable": names[drop.argmax(axis=-1)], "drop": largest}
        table = to_table(library, fields_of(self, without=["drop"]) | worst, row=None)
        blamed = nw.new_series("blamed", largest.ravel() > 0, backend=library)
        variable = nw.when(blamed).then(nw.col("variable")).alias("variable")
        return nw.from_native(table, eager_only=True).with_columns(variable).to_native()


@entry_point("x weights")
def outliers(
    x: Any,
    new: Any = None,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Outliers:
    """Test each row of `x`, or each `new` row, against the mean and covariance of `x`.

    The fit is not robust: outliers that lie together can hide one another.

    Parameters
    ----------
    x : array, shape (..., n, p), or Whitener
        A whitener is used as it is, with no refit. It must have no ridge, and needs `new`.
    new : array, shape (..., m, p), optional
        Rows that took no part in the fit. Leading axes broadcast with those of `x`. A table is
        matched to `x` by column name.
    weights : array, shape (..., n), optional
        Frequencies of the rows of `x`. To test a row of weight 0, pass it in `new`.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.
        In `new`, only its own row gets NaN.

    Returns
    -------
    Outliers
        With NaN p-values where the fit is constant or leaves no degrees of freedom.

    Warns
    -----
    SaturatedWarning
        If it leaves none.

    Notes
    -----
    Let d be the squared Mahalanobis distance and r the rank. A row of `x` pulls the fit towards
    itself, and ``n d / (n - 1)²`` has the law Beta(r/2, (n - 1 - r)/2). For a new row,
    ``n (n - r) d / ((n² - 1) r)`` has the law F(r, n - r). If the moments are known, as in a
    whitener of infinite count, d is χ² on r degrees of freedom. All three are exact for normal
    data. Distances and p-values are affine invariant.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((50, 3))
    >>> found = xc.outliers(x, [[0, 0, 0], [0, 9, 0]])
    >>> found.pvalue < 0.01, int(found.drop[1].argmax())
    (array([False,  True]), 1)
    >>> known = xc.Whitener.from_moments([0.0], [[1.0]])
    >>> xc.outliers(known, [[1.96]]).pvalue.round(3)
    array([0.05])
    """
    if isinstance(x, Whitener):
        _check_whitener(x, new, weights, rtol)
        return _against_whitener(x, new, nan_policy)
    given = receive(x, "x")
    new = None if new is None else receive(as_rows(new), "new", given.columns)
    beside = {"new": new and new.parts}
    data = read_data(given, weights=weights, rtol=rtol, nan_policy=nan_policy, beside=beside)
    be, (_, n, p), df = data.be, data.x.shape, data.require_spread()
    fit = _fit_of(be, factorize(be, data.x, data.weights, None, data.tolerance), df, data.invalid)
    if fit.singular is not None:
        data.validate_rank(fit.rank, saturation=False)
    if data.weights is not None or n <= p + 1:
        warn_saturated(be, _saturated(be, fit, new=new is not None), "the p-values are NaN")
    if new is None:
        fields = _own_rows(be, data.x, data.weights, fit)
        if data.weights is not None:  # a row with no weight is not judged
            data.omitted = either(data.omitted, data.weights[:, :, 0] == 0)
        return Outliers(*data.finish(fields, "row"), data.columns)

    model = Model("x", data.x, data.batch, p, data.columns)
    rows = read_new_rows(
        new, "new", model, nan_policy, result=("The field `drop`", p), on=(be, data.x.dtype)
    )
    origin = data.origin
    if len(rows.parts) > 1 and not origin:  # wider numbers keep their differences from the shift
        origin, fit = (fit.centring.shift,), fit.without_shift()
    if fit.singular is not None:
        rows = rows.invalidate(data.unflatten(fit.rank < 0))
    return _of_new(rows, difference(be, rows.parts, tree_map(data.unflatten, origin)), fit)


def _check_whitener(whitener: Whitener, new: Any, weights: Any, rtol: Any) -> None:
    if new is None:
        raise ValueError("`x` is a Whitener, which holds no rows: pass the rows to test as `new`.")
    if weights is not None or rtol is not None:
        raise ValueError(
            "`x` is a Whitener, and so fitted already. Give `weights` and `rtol` to `fit`."
        )
    if whitener._factorization is None:
        raise TypeError("`x` is the whitener of a Dask array. Pass its `.compute()`.")
    if whitener._has_ridge:
        raise ValueError(
            "`x` was fitted with a `ridge`, under which distances have no known law. Fit without "
            "one, or rank the rows by `x.centered_leverage(new)`."
        )


def _against_whitener(whitener: Whitener, new: Any, nan_policy: NanPolicy) -> Outliers:
    rows, x, whole, _ = whitener._call(new, "new", nan_policy)
    be, batch = rows.be, rows.model.batch
    whole = flatten_tree(be, whole, batch, batch)
    fit = _fit_of(be, whole, whole.df(be))
    warn_saturated(be, _saturated(be, fit, new=True), "the p-values are NaN")
    return _of_new(rows, x, fit, known=whitener._from_moments)


class _Fit(NamedTuple):
    """What the tests need of a factorization, with one batch axis."""

    centring: Centring
    transform: Array  # (b, p, m)
    rank: Array  # (b,)
    df: Array  # (b, 1, 1), the divisor of the covariance
    singular: Factorization | None
    """All of it, which can be as large as the data; None if every rank is known to be full."""

    def without_shift(self) -> "_Fit":
        """The fit for rows from which the shift has been subtracted."""
        zero = self.centring.shift * 0
        singular = self.singular and self.singular._replace(shift=zero)
        return self._replace(centring=self.centring._replace(shift=zero), singular=singular)

    def sizes(self, be: Backend) -> tuple[Array, Array]:
        """The count and the rank, as ``(b, 1)`` floats."""
        return self.centring.count[:, :, 0], be.xp.astype(self.rank, self.df.dtype)[:, None]


def _fit_of(be: Backend, whole: Factorization, df: Array, invalid: Array | None = None) -> _Fit:
    rank = whole.rank if invalid is None else be.xp.where(invalid, -1, whole.rank)
    full_rank = be.any(rank != whole.mean.shape[-1]) is False
    singular = None if full_rank else whole._replace(rank=rank)
    return _Fit(Centring(*whole[:5]), whole.transform, rank, df, singular)


def _of_new(rows: NewRows, x: Array, fit: _Fit, *, known: bool = False) -> Outliers:
    """Test `x`, which holds the `rows` less any origin. With `known`, a count may be infinite."""
    be, p = rows.be, x.shape[-1]
    arrays = (x, None if fit.singular is None else rows.rounding())
    if fit.rank.shape[0] == 1:  # one table of all the rows, so that no matrix is repeated
        x, stored = tree_map(lambda a: be.xp.reshape(a, (1, math.prod(rows.shape), p)), arrays)
    else:
        x, stored = flatten_tree(be, arrays, rows.batch, rows.batch)
        fit = rows.flat_model(
            tree_map(lambda a: be.xp.reshape(a, (*rows.model.batch, *a.shape[1:])), fit)
        )
    fields = _new_rows(be, x, stored, fit, known=known)
    distance, pvalue, log_p, off, drop = (
        rows.finish(
            be.xp.reshape(f, rows.shape + f.shape[2:]), False if f.dtype == be.xp.bool else math.nan
        )
        for f in fields
    )
    return Outliers(distance, pvalue, log_p, off, drop, rows.model.columns)


@jit
def _saturated(be: Backend, fit: _Fit, *, new: bool) -> Array:
    """Flags ``(b, 1)`` for the fits that leave no degrees of freedom."""
    count, rank = fit.sizes(be)
    saturated = (rank > 0) & (rank >= count - 1)
    if not new:
        return saturated
    # So few rows leave relations among the variables by chance, which any new row breaks.
    related = as_count(be, fit.centring.length > 0, rank.dtype) > rank
    return saturated & (related | (rank >= count))


@jit
def _own_rows(be: Backend, x: Array, weights: Array | None, fit: _Fit) -> Tree:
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
    z = z @ _to_drops(be, fit, _redundant(be, fit))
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
def _new_rows(be: Backend, rows: Array, stored: Array | None, fit: _Fit, *, known: bool) -> Tree:
    """The fields of `Outliers`, for rows that took no part in the fit."""
    xp = be.xp
    z = apply(be, rows, fit.centring, fit.transform)
    leverage = be.squares(z)
    log_p = _new_log_pvalue(be, leverage, *fit.sizes(be), known=known)
    redundant = _redundant(be, fit)
    z = z @ _to_drops(be, fit, redundant)
    drop = z * z
    del z
    distance = fit.df[:, :, 0] * leverage
    if fit.singular is None:
        del leverage
        return distance, xp.exp(log_p), log_p, xp.zeros_like(distance, dtype=xp.bool), drop

    off = fit.singular.off_span(be, rows, leverage, stored)
    log_p = xp.where(_saturated(be, fit, new=True), math.nan, xp.where(off, -math.inf, log_p))
    if be.any(off) is not False:
        redundant = xp.zeros_like(fit.centring.length) if redundant is None else redundant
        blamed = _blamed(be, redundant, *be.stop_gradient((rows, fit.singular, leverage, stored)))
        drop = xp.where(off[:, :, None], xp.where(blamed, math.inf, xp.zeros_like(drop)), drop)
    return xp.where(off, math.inf, distance), xp.exp(log_p), log_p, off, drop


def _new_log_pvalue(be: Backend, leverage: Array, n: Array, rank: Array, *, known: bool) -> Array:
    """By the F law; or by χ² where n is infinite, and `leverage` is the squared distance."""
    xp = be.xp
    if known:
        exact = xp.isinf(n) & (rank > 0)
        by_f = _new_log_pvalue(be, leverage, xp.where(xp.isinf(n), rank + 2, n), rank, known=False)
        return xp.where(exact, chi2_log_tail(be, leverage, xp.where(exact, rank, 1.0)), by_f)
    f = leverage * (n / (n + 1) * (n - rank) * reciprocal(be, rank, rank > 0))
    return f_log_tail(be, f, rank, n - rank)


def _redundant(be: Backend, fit: _Fit) -> Array | None:
    """The share ``(b, 1, p)`` of each variable that lies in the relations; None if none does."""
    if fit.singular is None:
        return None
    xp, varies = be.xp, fit.centring.length > 0
    related = fit.rank[:, None, None] < xp.count_nonzero(varies, axis=-1, keepdims=True)
    if be.any(related) is False:
        return None
    share = share_in_relations(be, be.stop_gradient(fit.singular))
    return xp.where(related & varies, share[:, None, :], 0.0)


def _to_drops(be: Backend, fit: _Fit, redundant: Array | None) -> Array:
    """Maps z to the signed roots of the drops, ``(inv(C) @ y)[j] / sqrt(inv(C)[j, j])``."""
    xp = be.xp
    # Any positive factor cancels, and this one keeps the squares in range.
    rows = be.stop_gradient(fit.centring.length).mT * fit.transform
    diagonal = be.squares(rows)[:, None, :]
    if fit.singular is None:
        return rows.mT * xp.sqrt(fit.df / diagonal)
    free = diagonal > 0 if redundant is None else (diagonal > 0) & (redundant == 0)
    scale = xp.sqrt(xp.where(free, fit.df, 1.0) / xp.where(free, diagonal, 1.0))
    return rows.mT * xp.where(free, scale, 0.0)


def _blamed(
    be: Backend, redundant: Array, rows: Array, fit: Factorization, leverage: Array, stored: Array
) -> Array:
    """Flags ``(b, m, p)``: the constants that moved, and the best single causes of other breaks."""
    xp = be.xp
    y, varies, eps = centred(be, rows, fit), fit.length > 0, precision(be, rows).eps
    rounding = xp.maximum(ROUNDING * eps * xp.abs(rows), stored) * fit.scale
    moved = ~varies & (xp.abs(y) > fit.noise + rounding)
    broken = fit.off_span(be, xp.where(moved, fit.shift, rows), leverage, stored)[:, :, None]
    y = y * reciprocal(be, fit.noise, varies)
    for _ in range(2):
        y = y - (y @ fit.span) @ fit.span.mT
    explained = xp.abs(y) * reciprocal(be, xp.sqrt(redundant), redundant > 0)
    best = xp.max(explained, axis=-1, keepdims=True)
    return moved | (broken & (explained > 0.99 * best))
