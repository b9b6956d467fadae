"""A fit of all the rows but the outliers."""

from dataclasses import replace
from numbers import Real
from typing import Any

from .._backend import Array, Backend, Record, public
from .._core.parts import total
from .._core.sums import or_ones, present_rows
from .._geometry.whitener import Whitener, whitener_of
from .._inputs.checks import NanPolicy
from .._inputs.datasets import DataSets, warn
from .._inputs.dispatch import entry_point
from .._inputs.read_data import read_data
from .search import Choice, search

FOR_WIDE_DATA = "fewer variables, or model wide data by a few `n_components`"


class RobustFit(Record):
    """The outcome of `robust_fit`.

    A row that is absent or omitted is in neither set, nor is any row of a data set that could not
    be fitted.

    Attributes
    ----------
    support : array of bool, shape (..., n)
        The half of the rows from which the inliers grew.
    inliers : array of bool, shape (..., n)
        All the rows but those that a gap separates from the rest. For about 99% of normal samples
        that is every row.
    whitener : Whitener
        The plain fit of the inliers, under their weights. Derivatives hold the inliers fixed.
    """

    support: Array
    inliers: Array
    whitener: Whitener


@entry_point("x weights")
def robust_fit(
    x: Any,
    *,
    support_fraction: float | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> RobustFit:
    """Fit the mean and covariance of `x` without its outliers, even if they hide one another.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Rows are individuals and columns are variables. Leading axes are independent data sets.
    support_fraction : float, optional
        The share of the distinct rows in the support, from 0.5 to 1. A gap is sought only beyond
        so many. By default there are ``(n + rank + 1) // 2``. With 1, the fit is the plain one.
    weights : array, shape (..., n), optional
        Frequencies. A row of weight 0 is absent.
    rtol : float, optional
        Directions whose singular value is under this share of the largest are dropped. The rank is
        that of the inliers.
    nan_policy : {"raise", "propagate", "omit"}
        What NaN and infinity cause: an error, no fit for their data set, or a fit without the row.

    Returns
    -------
    RobustFit

    Warns
    -----
    UserWarning
        If a data set has fewer than ``2 * rank + 4`` distinct rows. Then only its columns are
        searched, one at a time.

    See Also
    --------
    outliers : A p-value for each row, from this fit.
    fit : The plain fit.

    Notes
    -----
    A row leaves the fit only if a gap separates it from the rest. A smooth tail, however heavy,
    stays in. Each column is searched for a wide gap first. Then projection pursuit sets clusters
    aside, concentration steps [1]_ find the nearest half of the other rows, and that half grows
    until the sorted distances from it show a gap.

    There is no seed, and the order of the rows does not matter. Nor does an affine map, unless it
    hides a gap that only a column showed. Equal rows count once in the search. A row never leaves
    just for holding a rare level of an indicator.

    References
    ----------
    .. [1] Rousseeuw, P. J. and Van Driessen, K. (1999). A fast algorithm for the minimum
       covariance determinant estimator. Technometrics 41, 212-223.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((200, 5))
    >>> x[:20] = -999
    >>> found = xc.robust_fit(x)
    >>> int(found.support.sum()), bool(found.inliers[:20].any()), found.whitener
    (93, False, Whitener(p=5, count=180.0, rank=5))
    """
    fraction = _check_fraction(support_fraction)
    options = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy}
    return fit_inliers(x, warns=True, fraction=fraction, **options)


@public
def fit_inliers(x: Any, *, warns: bool, fraction: float | None = None, **options: Any) -> RobustFit:
    """`robust_fit`, which `warns` of too few rows, or does not if the search is only a default."""
    defaults: dict[str, Any] = {"weights": None, "rtol": None, "nan_policy": "raise"}
    data = read_data(x, robust=True, **defaults | options)
    data.require_two_rows()
    inliers, support, _ = choose_rows(data, warns=warns, fraction=fraction, with_support=True)
    whitener = whitener_of(only_inliers(data, inliers))
    return RobustFit(data.unflatten(support), data.unflatten(inliers), whitener)


def choose_rows(data: DataSets, *, warns: bool, **options: Any) -> Choice:
    """Search data that were read with ``robust=True``."""
    be, weights = data.be, None if data.weights is None else data.weights[:, :, 0]
    if data.invalid is not None:
        weights = be.xp.where(
            data.invalid[:, None], 0.0, or_ones(be, data.weights, data.x)[:, :, 0]
        )
    origin = total(data.origin) if data.origin else None
    choice = search(be, data.x, weights, origin, tolerance=data.tolerance, **options)
    if warns:
        warn_of_too_few(be, choice)
    return choice


def only_inliers(data: DataSets, inliers: Array) -> DataSets:
    """`data` with the outliers absent. On the host, it is `data` itself if there are none."""
    be, inliers = data.be, inliers[:, :, None]
    if be.on_host(data.x):
        left_out = ~inliers if data.weights is None else ~inliers & (data.weights > 0)
        if be.any(left_out) is False:
            return data
    weights = be.xp.where(inliers, or_ones(be, data.weights, data.x), 0.0)
    # The engine skips absent rows, but a derivative would meet their squares.
    x = present_rows(be, data.x, weights) if be.is_differentiated(data.x, weights) else data.x
    return replace(data, x=x, weights=weights)


def warn_of_too_few(be: Backend, choice: Choice) -> None:
    if choice.too_few is not None and be.any(choice.too_few):
        warn(
            "There are too few rows to search for outliers, which takes 2 distinct rows for each "
            "dimension and 4 more. So outliers may hide one another: the fit leaves out only rows "
            f"with an entry that is far out in its column. Use more rows or {FOR_WIDE_DATA}.",
            UserWarning,
        )


def _check_fraction(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`support_fraction` must be a plain number or None; got {value!r}.")
    if not 0.5 <= float(value) <= 1:
        raise ValueError(
            f"`support_fraction` must be from 0.5 to 1; got {value!r}. A smaller subset could "
            "consist of the outliers."
        )
    return float(value)
