"""`fit`: from rows in memory, on disk or in a Dask array to a `Whitener`."""

from typing import Any

from ._backend import tree_map
from ._geometry.whitener import Whitener, whitener_of
from ._inputs.arrays import receive
from ._inputs.checks import NanPolicy, RidgeOption, check_memory, is_auto
from ._inputs.datasets import SaturatedWarning, warn
from ._inputs.dispatch import entry_point, is_mapped_data_set
from ._inputs.read_data import read_data
from ._inputs.windows import read_windowed, require_no_step, windows_without_fit
from ._streaming.fit_chunks import Stream
from ._streaming.windows import over_windows


@entry_point("x weights", dask="whitener.fit")
def fit(
    x: Any,
    *,
    window: int | None = None,
    step: int = 1,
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
    window : int, optional
        Fit each run of so many rows, as a data set of its own on a new last batch axis. Such a fit
        has no `canonical_form`, and takes no ``ridge="auto"``.
    step : int
        With a `window`, fit only the runs that start at every `step`-th row.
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
    >>> xc.fit([[0.0], [2.0], [1e20], [4.0], [8.0]], window=2, step=3).covariance[:, 0, 0].round(9)
    array([2., 8.])
    """
    if window is not None:
        options = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy}
        return _fit_windows(x, window, step, ridge, reg_covar=reg_covar, **options)
    require_no_step(step)
    if is_mapped_data_set(x, weights, (ridge, reg_covar)) and not is_auto(ridge):
        stream = Stream(nan_policy, ridge, rtol, "x", reg_covar)
        stream.read_all("x", x, weights)
        return stream.finish()
    data = read_data(
        x,
        weights=weights,
        rtol=rtol,
        nan_policy=nan_policy,
        ridge=ridge,
        reg_covar=reg_covar,
        in_place=True,
    )
    return whitener_of(data, needs_variance=True)


def _fit_windows(x: Any, window: Any, step: Any, ridge: RidgeOption, **options: Any) -> Whitener:
    if is_auto(ridge):
        raise ValueError("ridge='auto' does not work with a `window`. Give `ridge` as a number.")
    data, series, windows = read_windowed(
        receive(x, "x"), window, step, followed=False, ridge=ridge, **options
    )
    be, xp, (b, _, p), (length, _, count) = data.be, data.be.xp, data.x.shape, windows
    check_memory(be, data.x, (b, count, 2 * min(p, length), p), "The fits", "Use a larger `step`.")
    fits, origin = over_windows(be, series, data.ridge, data.tolerance, windows)
    data.validate_rank(xp.min(fits.rank, axis=1), saturation=False)
    rank = xp.where(windows_without_fit(data, windows, fits.count[:, :, 0, 0]), -1, fits.rank)
    if data.ridge is None and 2 < length <= p + 1 and be.any(rank == length - 1):
        warn(
            f"A `window` of {length} rows has rank n - 1, where every data set has the same form. "
            "Use a longer one or fewer variables, or give a `ridge`.",
            SaturatedWarning,
        )
    fits, origin = tree_map(data.unflatten, (fits._replace(rank=rank), origin))
    # No rows are kept to orient W, so without a ridge this is a fit that was made from moments.
    return Whitener(fits, None, origin, min(p, length - 1), data.columns, data.ridge is None)
