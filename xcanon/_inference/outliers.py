"""Rows that are too far from the others, by the exact laws of the Mahalanobis distance."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._backend import Array, Record, static, tree_map
from .._core.factorize import factorize
from .._core.parts import difference
from .._geometry.whitener import Whitener
from .._inputs.arrays import Received, receive
from .._inputs.checks import (
    NanPolicy,
    either,
    flatten_tree,
)
from .._inputs.datasets import DataSets, read_data
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import Model, NewRows, entry_rounding, read_new_rows
from .._inputs.tables import Columns, as_rows
from .._inputs.to_table import Library, as_text, fields_of, on_host, to_table
from .._robust.fit import choose_rows, restricted
from .arguments import warn_saturated
from .row_tests import Fit, fit_of, of_fitted_rows, of_new_rows, saturated_fits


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
        True for a row that breaks a linear relation of the fitted rows. Its `pvalue` is 0.
    drop : array, shape (..., m, p)
        How far `squared_mahalanobis` falls if that variable is left out: the largest names the
        likely fault. It is 0 for a variable that the others determine. Off the span it is inf
        for the variables that best explain the broken relation, and 0 for the rest.
    columns : tuple or None
        The names of the variables, if `x` is a table.
    inliers : array of bool, shape (..., n), or None
        The rows of `x` that were fitted, also when the other fields are for `new`. A robust fit
        leaves out the outliers beyond reasonable doubt. None if `x` is a `Whitener`.
    """

    squared_mahalanobis: Array
    pvalue: Array
    log_pvalue: Array
    off_span: Array
    drop: Array
    columns: Columns | None = static()
    inliers: Array | None = None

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
        table = to_table(library, fields_of(self, without=["drop", "inliers"]) | worst, row=None)
        blamed = nw.new_series("blamed", largest.ravel() > 0, backend=library)
        variable = nw.when(blamed).then(nw.col("variable")).alias("variable")
        return nw.from_native(table, eager_only=True).with_columns(variable).to_native()


@entry_point("x weights")
def outliers(
    x: Any,
    new: Any = None,
    *,
    robust: bool | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Outliers:
    """Test each row of `x`, or each `new` row, against the mean and covariance of `x`.

    By default the rows of `x` are judged by a robust fit, so that outliers cannot hide one another.

    Parameters
    ----------
    x : array, shape (..., n, p), or Whitener
        A whitener is used as it is, with no refit. It must have no ridge, and needs `new`.
    new : array, shape (..., m, p), optional
        Rows that took no part in the fit. Leading axes broadcast with those of `x`. A table is
        matched to `x` by column name.
    robust : bool, optional
        Whether to fit only the inliers of `robust_fit`, or every row. By default the fit is robust
        unless there are `new` rows, for which `x` is taken to be a sound reference.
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
    Let d be the squared Mahalanobis distance and r the rank. Each of the n fitted rows pulls
    the fit towards itself, and ``n d / (n - 1)²`` has the law Beta(r/2, (n - 1 - r)/2). For a new
    row, or one that a robust fit left out, ``n (n - r) d / ((n² - 1) r)`` has the law F(r, n - r).
    If the moments are known, as in a whitener of infinite count, d is χ² on r degrees of freedom.
    All three are exact for normal data under the plain fit, and the robust fit is the plain one for
    about 99% of normal samples. Distances and p-values are affine invariant. Derivatives hold the
    inliers fixed.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((50, 3))
    >>> found = xc.outliers(x, [[0, 0, 0], [0, 9, 0]])
    >>> found.pvalue < 0.01, int(found.drop[1].argmax())
    (array([False,  True]), 1)
    >>> x[:10] = -999
    >>> [int((xc.outliers(x, robust=flag).pvalue[:10] < 0.01).sum()) for flag in (None, False)]
    [10, 0]
    >>> known = xc.Whitener.from_moments([0.0], [[1.0]])
    >>> xc.outliers(known, [[1.96]]).pvalue.round(3)
    array([0.05])
    """
    robust = is_robust(robust, new=new is not None)
    if isinstance(x, Whitener):
        _check_whitener(x, new, robust, weights, rtol)
        return _against_whitener(x, new, nan_policy)
    given = receive(x, "x")
    new = None if new is None else receive(as_rows(new), "new", given.columns)
    options: dict[str, Any] = {"beside": {"new": new and new.parts}, "fitted": not robust}
    every_row = read_data(given, weights=weights, rtol=rtol, nan_policy=nan_policy, **options)
    data = restricted(every_row, choose_rows(every_row)[1]) if robust else every_row
    fit = _fit(data, new=new is not None)
    if new is None:
        return _of_own(every_row, data, given, fit)
    return replace(_of_new_table(data, new, fit), inliers=data.finish(_has_weight(data)))


def is_robust(robust: Any, *, new: bool) -> bool:
    """What the option means, for `new` rows or for those of the fit."""
    if not (robust is None or isinstance(robust, bool | np.bool_)):
        raise TypeError(f"`robust` must be True, False or None; got {robust!r}.")
    return not new if robust is None else bool(robust)


def _fit(data: DataSets, *, new: bool) -> Fit:
    be, (_, n, p), df = data.be, data.x.shape, data.require_spread()
    fit = fit_of(be, factorize(be, data.x, data.weights, None, data.tolerance), df, data.invalid)
    if fit.singular is not None:
        data.validate_rank(fit.rank, saturation=False)
    if data.weights is not None or n <= p + 1:
        warn_saturated(be, saturated_fits(be, fit, new=new), "the p-values are NaN")
    return fit


def _has_weight(data: DataSets) -> Array:
    """Flags ``(b, n)`` for the rows that are not absent."""
    be = data.be
    if data.weights is None:
        return be.full(data.x.shape[:2], True, be.xp.bool)
    return data.weights[:, :, 0] > 0


def _of_own(every_row: DataSets, fitted: DataSets, given: Received, fit: Fit) -> Outliers:
    """Test the rows of `x`. Those that are not among the `fitted` ones are tested as new."""
    be, xp = fitted.be, fitted.be.xp
    fields, inliers = of_fitted_rows(be, fitted.x, fitted.weights, fit), _has_weight(fitted)
    if fitted is not every_row:
        stored = None if fit.singular is None else entry_rounding(be, given, (every_row.x,))
        others = of_new_rows(be, every_row.x, stored, fit, known=False)
        fields = tuple(
            xp.where(inliers if own.ndim == 2 else inliers[:, :, None], own, other)
            for own, other in zip(fields, others, strict=True)
        )
    if every_row.weights is not None:  # a row with no weight is not judged
        fitted.omitted = either(fitted.omitted, ~_has_weight(every_row))
    *fields, inliers = fitted.finish((*fields, inliers), "row")
    distance, pvalue, log_p, off, drop = fields
    return Outliers(distance, pvalue, log_p, off, drop, fitted.columns, inliers)


def _of_new_table(data: DataSets, new: Received, fit: Fit) -> Outliers:
    """Read the `new` rows beside `data`, and test them."""
    be, p, nan_policy = data.be, data.x.shape[2], data.nan_policy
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


def _check_whitener(whitener: Whitener, new: Any, robust: bool, weights: Any, rtol: Any) -> None:
    if new is None:
        raise ValueError("`x` is a Whitener, which holds no rows: pass the rows to test as `new`.")
    if weights is not None or rtol is not None:
        raise ValueError(
            "`x` is a Whitener, and so fitted already. Give `weights` and `rtol` to `fit`."
        )
    if robust:
        raise ValueError(
            "`x` is a Whitener, and so fitted already. For a `robust` fit, pass "
            "`robust_fit(x).whitener`."
        )
    if whitener._factorization is None:
        raise TypeError("`x` is the whitener of a Dask array. Pass its `.compute()`.")
    if whitener._has_ridge:
        raise ValueError(
            "`x` was fitted with a `ridge` or `reg_covar`, under which distances have no known "
            "law. Fit without them, or rank the rows by `x.centered_leverage(new)`."
        )


def _against_whitener(whitener: Whitener, new: Any, nan_policy: NanPolicy) -> Outliers:
    rows, x, whole, _ = whitener._call(new, "new", nan_policy)
    be, batch = rows.be, rows.model.batch
    whole = flatten_tree(be, whole, batch, batch)
    fit = fit_of(be, whole, whole.df(be))
    warn_saturated(be, saturated_fits(be, fit, new=True), "the p-values are NaN")
    return _of_new(rows, x, fit, known=whitener._from_moments)


def _of_new(rows: NewRows, x: Array, fit: Fit, *, known: bool = False) -> Outliers:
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
    fields = of_new_rows(be, x, stored, fit, known=known)
    distance, pvalue, log_p, off, drop = (
        rows.finish(
            be.xp.reshape(f, rows.shape + f.shape[2:]), False if f.dtype == be.xp.bool else math.nan
        )
        for f in fields
    )
    return Outliers(distance, pvalue, log_p, off, drop, rows.model.columns)
