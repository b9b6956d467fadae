"""Invariant coordinates: the axes of the whitened data, in order of kurtosis."""

from functools import partial
from typing import Any

from .._backend import Array, Backend, Record, Tree, jit
from .._backend.spectrum import spectrum
from .._core.blocks import in_blocks
from .._core.distances import safe_root
from .._core.moments import gram_of
from .._core.sums import sum_products, weigh
from .._core.tolerances import Tolerance, limits
from .._geometry.form import check_rows_fit, own_basis
from .._inputs.checks import NanPolicy
from .._inputs.dispatch import entry_point
from .._inputs.read_data import read_data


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
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, in_place=True)
    check_rows_fit(data)
    be, (z, rank, _) = data.be, own_basis(data, "any", unit_variance=True)
    if data.invalid is not None:
        z = be.xp.where(data.invalid[:, None, None], 0.0, z)
    rank = be.full(z.shape[:1], z.shape[2]) if rank is None else rank
    scores, kurtosis = _by_kurtosis(be, z, data.weights, data.count, rank)
    return InvariantCoordinates(
        data.finish(scores, per="row", overwrite=True), data.finish(kurtosis)
    )


@jit
def _by_kurtosis(
    be: Backend, z: Array, weights: Array | None, count: Array, rank: Array
) -> tuple[Array, Array]:
    xp = be.xp
    within_rank = be.arange(z.shape[2]) < rank[:, None]
    values, axes = _principal_axes(be, z, weigh(be.squares(z)[:, :, None], weights), within_rank)
    axes = xp.where(within_rank[:, None, :], axes, 0.0)
    divisor = xp.where(count > 0, count, 1.0)[:, 0, :] * (xp.astype(rank, z.dtype)[:, None] + 2)
    kurtosis = xp.where(within_rank, values / divisor, 0.0)
    if be.compiles:  # a compiler stores no cubes
        scores = z @ axes
        skewness = xp.sum(weigh(scores * scores * scores, weights), axis=1, keepdims=True)
        return xp.where(skewness < 0, -scores, scores), kurtosis
    skewness = in_blocks(be, partial(_sums_of_cubes, be), *be.stop_gradient((z, weights, axes)))
    return be.product(z, xp.where(skewness < 0, -axes, axes)), kurtosis


def _principal_axes(be: Backend, z: Array, weights: Array, within_rank: Array) -> Tree:
    """The eigenvalues, descending, and the eigenvectors of the weighted Gram matrix of z."""
    if be.is_differentiated(z, weights):
        return _from_rows(be, z, weights)
    xp = be.xp
    values, axes = (xp.flip(part, axis=-1) for part in be.eigh(gram_of(be, z, weights)))
    # Beside a gross outlier's kurtosis, the others need the rows themselves.
    lost = within_rank & (values * limits(be, z, Tolerance(0.0)).one_pass < values[:, :1])
    if be.any(lost) is False:
        return values, axes
    return be.recompute_where(xp.any(lost, axis=1), (values, axes), _from_rows, (z, weights))


def _from_rows(be: Backend, z: Array, weights: Array) -> Tree:
    return spectrum(be, z * safe_root(be, weights))


def _sums_of_cubes(be: Backend, z: Array, weights: Array | None, axes: Array) -> Array:
    """``(b, 1, k)``, of the scores, which are never stored whole."""

    def factors(z: Array, weights: Array | None) -> Tree:
        scores = be.product(z, axes)
        return [(weights, scores * scores * scores)]

    return sum_products(be, factors, z, weights)[0]
