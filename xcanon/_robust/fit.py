"""A fit of all the rows but the outliers."""

from dataclasses import replace
from numbers import Real
from typing import Any

from .._backend import Array, Record
from .._geometry.whitener import Whitener, whitener_of
from .._inputs.checks import NanPolicy
from .._inputs.datasets import DataSets, read_data
from .._inputs.dispatch import entry_point
from .choice import support_and_inliers


class RobustFit(Record):
    """The outcome of `robust_fit`.

    A row that is absent or omitted is in neither set, nor is any row of a data set that could not
    be fitted.

    Attributes
    ----------
    support : array of bool, shape (..., n)
        The minimum covariance determinant (MCD) subset.
    inliers : array of bool, shape (..., n)
        All the rows but the outliers beyond reasonable doubt. For about 99% of normal samples that
        is every row.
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
        The share of the rows in the MCD subset, from 0.5 to 1. The outliers must be fewer than the
        rows that it leaves out. By default it has ``(n + rank + 1) // 2`` rows.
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
        With fewer than three distinct rows for each dimension, the fit is the plain one, and every
        row is in both `support` and `inliers`.

    See Also
    --------
    outliers : A p-value for each row, from this fit.
    fit : The plain fit.

    Notes
    -----
    The support is the subset of its size whose covariance has the least determinant, as far as
    FastMCD [1]_ finds it. Starting from it, every row is added whose p-value against the rows so
    far, by the F law, exceeds ``0.01 / n``, until none is left to add. Those are the inliers.

    The starts are fixed places in the order of the rows' leverages. So there is no seed, and the
    same rows are chosen after any affine map of the data and, ties aside, in any order of the rows.
    The exception is a repeated code such as -999, which is also looked for in each column.
    Rows that share a value, such as a level of an indicator, do not make outliers of the others.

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
    (103, False, Whitener(p=5, count=180.0, rank=5))
    """
    fraction = _check_fraction(support_fraction)
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, robust=True)
    data.require_spread()
    support, inliers = choose_rows(data, fraction)
    whitener = whitener_of(restricted(data, inliers))
    return RobustFit(data.unflatten(support), data.unflatten(inliers), whitener)


def choose_rows(data: DataSets, fraction: float | None = None) -> tuple[Array, Array]:
    """The support and the inliers, ``(b, n)``, of data that were read with ``robust=True``."""
    be, xp = data.be, data.be.xp
    x, weights = be.stop_gradient((data.x, data.weights))
    weights = xp.ones_like(x[:, :, 0]) if weights is None else weights[:, :, 0]
    if data.invalid is not None:
        weights = xp.where(data.invalid[:, None], 0.0, weights)
    return support_and_inliers(be, x, weights, tolerance=data.tolerance, fraction=fraction)


def restricted(data: DataSets, inliers: Array) -> DataSets:
    """`data` with the other rows absent, or `data` itself if there are none."""
    be, xp, inliers = data.be, data.be.xp, inliers[:, :, None]
    if be.any(~inliers if data.weights is None else ~inliers & (data.weights > 0)) is False:
        return data
    weights = xp.ones_like(data.x[:, :, :1]) if data.weights is None else data.weights
    return replace(data, x=xp.where(inliers, data.x, 0.0), weights=xp.where(inliers, weights, 0.0))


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
