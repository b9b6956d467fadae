"""`fit`: from rows in memory, on disk or in a Dask array to a `Whitener`."""

from typing import Any

from .._inputs.checks import NanPolicy, RidgeOption, is_auto
from .._inputs.datasets import read_data
from .._inputs.dispatch import entry_point, is_mapped_data_set
from .._streaming.fit_chunks import fit_mapped
from .whitener import Whitener, whitener_of


@entry_point("x weights", dask="whitener.fit")
def fit(
    x: Any,
    *,
    ridge: RidgeOption = 0.0,
    reg_covar: Any = 0.0,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Whitener:
    """Fit the mean and covariance of `x` once, to apply them to new rows.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. A large memory-mapped array is read in blocks.
    ridge : float or "auto"
        A number multiplies each variance by ``1 + ridge``. "auto" keeps the variances, and shrinks
        the correlations towards 0 by Ledoit and Wolf's share.
    reg_covar : float or array, shape (p,)
        A variance in the units of the data, added to the diagonal of the covariance after any
        ridge. It tames constant and nearly constant columns, which a ridge does not.
    weights : array, shape (..., n), optional
        Frequencies, not negative. A row of weight 0 is absent, whatever it holds.
    rtol : float, optional
        The relative singular value under which a direction is dropped; by default ``eps ** 0.75``.
    nan_policy : {"raise", "propagate", "omit"}
        For NaN and infinity: raise, give that data set rank -1, or fit without those rows.

    Returns
    -------
    Whitener

    Notes
    -----
    The fit is the QR factorisation ``x - mean = Q @ R``, of which R is kept. The covariance is
    ``R.T @ R / (n - 1)``. Unless regularised, the canonical coordinates and the leverage of a new
    row are unchanged when one affine map is applied to it and to `x`.

    Examples
    --------
    >>> whitener = xc.fit([[0.0, 7.0], [1.0, 7.0], [2.0, 7.0]])
    >>> whitener
    Whitener(p=2, count=3.0, rank=1)
    >>> whitener.off_span([[3.0, 7.0], [3.0, 8.0]])
    array([False,  True])
    """
    if not is_auto(ridge) and is_mapped_data_set(x, weights, (ridge, reg_covar)):
        return fit_mapped(x, ridge, reg_covar, weights, rtol, nan_policy)
    data = read_data(
        x,
        weights=weights,
        rtol=rtol,
        nan_policy=nan_policy,
        ridge=ridge,
        reg_covar=reg_covar,
        in_place=True,
    )
    data.expect_variance()
    return whitener_of(data)
