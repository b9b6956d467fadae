"""Invariant coordinates: the axes of the whitened data, in order of kurtosis."""

from typing import Any

from .._backend import Array, Backend, Record, jit
from .._backend.spectrum import spectrum
from .._core.distances import safe_root
from .._geometry.form import check_rows_fit, own_basis
from .._inputs.checks import NanPolicy
from .._inputs.datasets import read_data
from .._inputs.dispatch import entry_point


class InvariantCoordinates(Record):
    """The outcome of `invariant_coordinates`. Beyond the rank, both fields are 0.

    Attributes
    ----------
    scores : array, shape (..., n, k)
        Uncorrelated columns of mean 0, unit variance (divisor n - 1) and positive skewness.
    kurtosis : array, shape (..., k)
        That of each axis, descending. It is near 1 for normal data.
    """

    scores: Array
    kurtosis: Array


@entry_point("x weights")
def invariant_coordinates(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> InvariantCoordinates:
    """Axes that depend on neither the coordinates nor the order of the rows, by kurtosis.

    Small clusters and outliers show on the first axes, and groups of like size on the last.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights : array, shape (..., n), optional
        Frequencies, not negative. A row of weight 0 is absent, whatever it holds.
    rtol : float, optional
        The relative singular value under which a direction is dropped; by default ``eps ** 0.75``.
    nan_policy : {"raise", "propagate", "omit"}
        For NaN and infinity: raise, give that data set NaN, or fit without those rows.

    Returns
    -------
    InvariantCoordinates
        `scores` and `kurtosis`, for ``k = min(p, n - 1)`` axes.

    Warns
    -----
    SaturatedWarning
        At rank n - 1, where all axes have the same kurtosis.

    Notes
    -----
    Let z be a row of ``whiten(x)``, and r its length. `kurtosis` holds the eigenvalues of the mean
    of ``r**2 * outer(z, z) / (rank + 2)``, and `scores` is z times the eigenvectors. Both are
    affine invariant, except that axes of equal kurtosis are fixed only up to a rotation, and an
    axis with no skewness only up to sign.

    References
    ----------
    D. E. Tyler, F. Critchley, L. Dümbgen and H. Oja (2009), Invariant co-ordinate selection,
    *Journal of the Royal Statistical Society B* 71.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((200, 4))
    >>> x[:5, 0] += 10
    >>> found = xc.invariant_coordinates(x @ np.tri(4))
    >>> np.flatnonzero(found.scores[:, 0] > 3)
    array([0, 1, 2, 3, 4])
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy)
    check_rows_fit(data)
    z = own_basis(data, "any", unit_variance=True).z
    scores, kurtosis = _by_kurtosis(data.be, z, data.weights, data.count)
    return InvariantCoordinates(data.finish(scores, per="row"), data.finish(kurtosis))


@jit
def _by_kurtosis(be: Backend, z: Array, weights: Array | None, count: Array) -> tuple[Array, Array]:
    xp = be.xp
    z = xp.where(be.all_in_each(xp.isfinite(z))[:, None, None], z, 0.0)
    used = xp.any(z != 0, axis=1)
    rank = xp.sum(xp.astype(used, z.dtype), axis=1, keepdims=True)
    shares = (1.0 if weights is None else weights) / xp.where(count > 0, count, 1.0)
    # The Gram matrix of these rows is the mean of r² z z'.
    values, axes = spectrum(be, z * safe_root(be, shares * be.squares(z)[:, :, None]))
    within_rank = xp.astype(be.arange(z.shape[2]), z.dtype) < rank
    scores = xp.where(within_rank[:, None, :], z @ axes, 0.0)
    skewness = xp.sum(shares * scores * scores * scores, axis=1, keepdims=True)
    return xp.where(skewness < 0, -scores, scores), xp.where(within_rank, values / (rank + 2), 0.0)
