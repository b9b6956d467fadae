"""Rows that are too far from the others, by the exact laws of the Mahalanobis distance."""

from functools import partial
from typing import Any

import numpy as np

from .._backend import Array, Record, static, traceable
from .._geometry.whitener import Whitener
from .._inputs.arrays import receive
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import RowPolicy, policy_for_fit
from .._inputs.tables import Columns, as_rows
from .._inputs.to_table import Library, RowIndex, as_text, fields_of, on_host, row_index, to_table
from .reference import against_reference, against_whitener, fit_rows, of_own_rows
from .windows import against_windows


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
        leaves out those that a gap separates from the rest. None if `x` is a `Whitener`, or with a
        `window`.
    squared_residual, residual_pvalue : array, shape (..., m), or None
        With `n_components`: the standardised row's squared distance from the components (the Q
        statistic), and its p-value. `squared_mahalanobis` is then within the components, and
        `pvalue` and `drop` cover both distances.
    """

    squared_mahalanobis: Array
    pvalue: Array
    log_pvalue: Array
    off_span: Array
    drop: Array
    columns: Columns | None = static()
    inliers: Array | None = None
    squared_residual: Array | None = None
    residual_pvalue: Array | None = None
    _index: RowIndex | None = static(default=None)

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each row tested.

        In place of `drop`, `variable` names the one with the largest, and `drop` is its value.
        `variable` is null where none is to blame: in a row that was not judged, or with no drop.
        A pandas table has the index of the rows that were tested; `row` is their position.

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
        table = nw.from_native(table, eager_only=True).with_columns(variable).to_native()
        return self._index.given_to(table) if self._index and library == "pandas" else table


@partial(traceable, model=Whitener)
@entry_point("x weights")
def outliers(
    x: Any,
    new: Any = None,
    *,
    window: int | None = None,
    robust: bool | None = None,
    n_components: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: RowPolicy = "raise",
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
    window : int, optional
        Judge each row of `x` as new, against a plain fit of so many rows before it. The first rows
        get NaN. Not with `new`, ``robust=True`` or `n_components`.
    robust : bool, optional
        Whether to fit only the inliers of `robust_fit`, or every row. By default the fit is robust
        unless there are `new` rows, for which `x` is taken to be a sound reference.
    n_components : int, optional
        Model `x` by so many leading principal components of its standardised columns, and test
        each row's distance both within them and from them. This works for wide and noisy data.
    weights : array, shape (..., n), optional
        Frequencies of the rows of `x`. To test a row of weight 0, pass it in `new`.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero. If more than rounding
        is dropped, `pvalue` and `drop` cover a row's distance in those directions too.
    nan_policy : {"raise", "propagate", "omit", "marginalize"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.
        In `new`, only its own row gets NaN. "marginalize" is "omit" for `x`, and scores each new
        row on the variables that it has, as a fit of those columns would. Not with `n_components`.

    Returns
    -------
    Outliers
        With NaN p-values where the fit is constant or leaves no degrees of freedom.

    Warns
    -----
    SaturatedWarning
        If it leaves none.
    UserWarning
        With ``robust=True``, if there are too few rows for the search of `robust_fit`.

    Notes
    -----
    Let d be the squared Mahalanobis distance and r the rank. Each of the n fitted rows pulls
    the fit towards itself, and ``n d / (n - 1)²`` has the law Beta(r/2, (n - 1 - r)/2). For a new
    row, or one that a robust fit left out, ``n (n - r) d / ((n² - 1) r)`` has the law F(r, n - r).
    If the moments are known, as in a whitener of infinite count, d is χ² on r degrees of freedom.
    All three are exact for normal data under the plain fit, and the robust fit is the plain one for
    about 99% of normal samples. Distances and p-values are affine invariant. Derivatives hold the
    inliers fixed.

    With `n_components`, the same laws judge the scores, and a t interval on the Q of rows held out
    in ten folds judges the residuals. The smaller p-value q gives ``1 - (1 - q)²``. These laws are
    approximate. They do not depend on the units of the columns, but do on other coordinates.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Hubert, Rousseeuw and Vanden Branden (2005). ROBPCA: a new approach to robust principal
    components analysis. *Technometrics* 47, 64-79.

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

    Thirty spectra of 100 wavelengths, and a new one with a spike:

    >>> rng = np.random.default_rng(0)
    >>> wide = rng.standard_normal((31, 1)) + 0.1 * rng.standard_normal((31, 100))
    >>> wide[30, 42] += 3
    >>> found = xc.outliers(wide[:30], wide[30:], n_components=1)
    >>> found.residual_pvalue < 1e-6, int(found.drop.argmax())
    (array([ True]), 42)
    """
    explicit = robust is not None
    robust, policy = is_robust(robust, new=new is not None), policy_for_fit(nan_policy)
    check_options(n_components, nan_policy)
    index = row_index(x if new is None else new)
    if window is not None:
        _check_window(x, new, explicit and robust, n_components)
        given = receive(x, "x")
        tests = against_windows(given, window, weights, rtol, nan_policy)
        return Outliers(columns=given.columns, _index=index, **tests._asdict())
    if isinstance(x, Whitener):
        _check_whitener(x, new, robust, weights, rtol, n_components)
        tests = against_whitener(x, new, nan_policy)
        return Outliers(columns=x.columns, _index=index, **tests._asdict())
    given = receive(x, "x")
    new = None if new is None else receive(as_rows(new), "new", given.columns)
    options = {"weights": weights, "rtol": rtol, "nan_policy": policy}
    fitted = fit_rows(
        given, new, robust=robust, warns=explicit, n_components=n_components, **options
    )
    if new is None:
        tests, inliers = of_own_rows(fitted, given)
    else:
        tests, inliers = against_reference(fitted.reference(), new, nan_policy), fitted.inliers()
    return Outliers(columns=given.columns, inliers=inliers, _index=index, **tests._asdict())


def is_robust(robust: Any, *, new: bool) -> bool:
    """What the option means, for `new` rows or for those of the fit."""
    if not (robust is None or isinstance(robust, bool | np.bool_)):
        raise TypeError(f"`robust` must be True, False or None; got {robust!r}.")
    return not new if robust is None else bool(robust)


def check_options(n_components: Any, nan_policy: RowPolicy) -> None:
    if n_components is not None and nan_policy == "marginalize":
        raise ValueError(
            "nan_policy='marginalize' does not work with `n_components`, since the components of "
            "the observed variables are other components. Use 'omit', or leave `n_components` out."
        )


def _check_window(x: Any, new: Any, robust: Any, n_components: Any) -> None:
    if isinstance(x, Whitener):
        raise ValueError("`x` is a Whitener, which holds no rows for a `window`. Pass the rows.")
    given = {"`new`": new, "robust=True": robust or None, "`n_components`": n_components}
    for name, value in given.items():
        if value is not None:
            raise ValueError(
                f"{name} does not work with a `window`, which judges each row of `x` against a "
                "plain fit of the rows before it. Leave one of the two out."
            )


def _check_whitener(
    whitener: Whitener, new: Any, robust: bool, weights: Any, rtol: Any, n_components: Any
) -> None:
    if new is None:
        raise ValueError("`x` is a Whitener, which holds no rows: pass the rows to test as `new`.")
    if weights is not None or rtol is not None:
        raise ValueError(
            "`x` is a Whitener, and so fitted already. Give `weights` and `rtol` to `fit`."
        )
    if n_components is not None:
        raise ValueError(
            "`x` is a Whitener, and `n_components` needs the rows of the fit, from which it learns "
            "the law of the residuals. Pass those as `x`."
        )
    if robust:
        raise ValueError(
            "`x` is a Whitener, and so fitted already. For a `robust` fit, pass "
            "`robust_fit(x).whitener`."
        )
    whitener._as_argument("x")
    if whitener._has_ridge:
        raise ValueError(
            "`x` was fitted with a `ridge` or `reg_covar`, under which distances have no known "
            "law. Fit without them, or rank the rows by `x.squared_mahalanobis(new)`."
        )
