"""W, P, D² and their relatives, for a data set's own rows."""

import math
from typing import Any

from .._backend import Array
from .._core.basis import Basis, Orientation, basis, ranks
from .._core.distances import distances
from .._core.factorize import factorize
from .._core.symmetric import symmetric_maps, with_maps
from .._core.wide_ridge import is_wide
from .._core.wide_symmetric import suits, whiten_wide
from .._inputs.checks import NanPolicy, RidgeOption, check_memory
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.read_data import SMALLER_BATCH, read_data


def own_basis(
    data: DataSets,
    follow: Orientation,
    *,
    with_rounding_bound: bool = False,
    unit_variance: bool = False,
) -> Basis:
    """The basis of checked data, with zeros in the rows that have no weight."""
    be, arrays = data.be, (data.x, data.weights, data.ridge)
    n, p = data.x.shape[1:]
    gain: float | None = 1.0
    if unit_variance:
        gain = math.sqrt(n - 1) if data.weights is None else None
    if data.ridge is not None and is_wide(n, p, data.ridge):
        fitted = factorize(be, *arrays, data.tolerance)
        z = fitted.whiten(be, data.x) if unit_variance else fitted.coordinates(be, data.x)
        found = Basis(z, fitted.rank, fitted.rounding_bound(be))
    else:
        found = basis(
            be,
            *arrays,
            tolerance=data.tolerance,
            follow=follow,
            with_rounding_bound=with_rounding_bound,
            gain=gain,
        )
    data.validate_rank(found.rank, needs_variance=unit_variance)
    return found._replace(z=data.without_absent(found.z, overwrite=True))


def check_rows_fit(data: DataSets) -> None:
    """Refuse coordinates that cannot fit in memory, as those of a mapped file may not."""
    shape = (*data.batch, *data.x.shape[1:])
    check_memory(data.be, data.x, shape, "The coordinates", SMALLER_BATCH)


def check_pairs(data: DataSets, what: str) -> None:
    """Refuse an n x n result that cannot fit in memory."""
    n = data.x.shape[1]
    remedy = "Work from the n x k array `canonical_form(x)`, a block of rows at a time."
    check_memory(data.be, data.x, (*data.batch, n, n), what, remedy)


def apart_if_absent(data: DataSets, result: Array) -> Array:
    """Put each row that has no weight at distance inf from the others."""
    be = data.be
    if data.weights is None or be.any(absent := data.weights == 0) is False:
        return result
    index = be.arange(result.shape[-1])
    return be.xp.where((absent | absent.mT) & (index[:, None] != index), math.inf, result)


@entry_point("x weights", dask="form.by_row")
def canonical_form(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> Array:
    """Obenchain's canonical form W: all that is left of the data without units or coordinates.

    W is the same for ``x @ B + a`` as for `x`, whatever the nonsingular B. It is oriented by his
    (2.11): the last row lies on the first axis, the one before it in the plane of the first two,
    and so on. A row that adds no direction is skipped, so W is unique for tied data too, though
    it jumps there. For features and losses use `whiten`, which does not jump.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights : array, shape (..., n), optional
        Frequencies, not negative. A row of weight 0 is absent, whatever it holds.
    rtol : float, optional
        Directions whose singular value, with the centred columns scaled to unit length, is under
        `rtol` times the largest are dropped. The default is ``eps ** 0.75``.
    nan_policy : {"raise", "propagate", "omit"}
        For NaN and infinity: raise, give that data set NaN, or fit without those rows and give
        them NaN. Under a JAX trace, "raise" acts as "propagate".

    Returns
    -------
    array, shape (..., n, min(p, n - 1))
        ``W.mT @ W`` is the identity on the first `rank` columns; the rest are 0.

    Warns
    -----
    SaturatedWarning
        At rank n - 1, where every data set has the same form.

    Notes
    -----
    For untied data of full rank, W is Q from the QR factorisation of the centred data, rotated by
    a second QR factorisation, of Q's last p rows in reverse order.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*.

    Examples
    --------
    >>> x = np.array([[-2.0, 1.0], [-3.0, -1.0], [1.0, 1.0], [2.0, -1.0], [3.0, 2.0]])
    >>> y = x - x.mean(axis=0)
    >>> xc.canonical_form(x)[:4].round(3)
    array([[-0.076, -0.601],
           [-0.672, -0.139],
           [ 0.23 , -0.046],
           [-0.163,  0.786]])
    >>> q = np.linalg.qr(y).Q
    >>> rotation, r = np.linalg.qr(q[::-1][:2].T)
    >>> np.allclose(xc.canonical_form(x), q @ rotation * np.sign(np.diag(r)))
    True
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, in_place=True)
    check_rows_fit(data)
    w = own_basis(data, "rows").z
    return data.finish(w[:, :, :0] if w.shape[1] == 1 else w, per="row", overwrite=True)


@entry_point("x weights", dask="form.by_pair")
def projection(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> Array:
    """The projection ``P = W @ W.mT`` onto the centred columns (2.3). Affine invariant.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    array, shape (..., n, n)

    Notes
    -----
    With y the centred data and ``S = y.T @ y``, P is ``y @ pinv(S) @ y.T``.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*.

    Examples
    --------
    >>> xc.projection([[0], [1], [5]]).round(2)
    array([[ 0.29,  0.14, -0.43],
           [ 0.14,  0.07, -0.21],
           [-0.43, -0.21,  0.64]])
    >>> x = np.array([[-2.0, 1.0], [-3.0, -1.0], [1.0, 1.0], [2.0, -1.0], [3.0, 2.0]])
    >>> y = x - x.mean(axis=0)
    >>> np.allclose(xc.projection(x), y @ np.linalg.inv(y.T @ y) @ y.T)
    True
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, in_place=True)
    check_pairs(data, "The projection")
    z = own_basis(data, "any").z
    return data.finish(z @ z.mT, per="pair")


@entry_point("x weights", dask="form.by_pair")
def squared_distances(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> Array:
    """D²: squared distances between rows, in the metric of their sums of squares and products.

    These are Obenchain's (3.8), and are affine invariant. They are exactly symmetric, never
    negative, and exactly 0 between equal rows. A row of weight 0 is at ``inf`` from the others.
    For the usual scale, which is ``n - 1`` times this, see `pairwise_mahalanobis`.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    array, shape (..., n, n)

    Notes
    -----
    With S the centred sums of squares and products, entry (i, j) is
    ``(x[i] - x[j]) @ pinv(S) @ (x[i] - x[j])``: the squared Euclidean distance between rows i and
    j of W, which is how it is computed.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*.

    Examples
    --------
    >>> xc.squared_distances([[0], [1], [5]]).round(2)
    array([[0.  , 0.07, 1.79],
           [0.07, 0.  , 1.14],
           [1.79, 1.14, 0.  ]])
    >>> x = np.array([[-2.0, 1.0], [-3.0, -1.0], [1.0, 1.0], [2.0, -1.0], [3.0, 2.0]])
    >>> y = x - x.mean(axis=0)
    >>> gaps = x[:, None] - x
    >>> np.allclose(xc.squared_distances(x), np.sum(gaps @ np.linalg.inv(y.T @ y) * gaps, axis=-1))
    True
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, in_place=True)
    check_pairs(data, "The distances")
    z, _, rounding_bound = own_basis(data, "any", with_rounding_bound=True)
    return data.finish(apart_if_absent(data, distances(data.be, z, z, rounding_bound)), per="pair")


@entry_point("x weights", dask="form.by_row")
def centered_leverage(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> Array:
    """The diagonal of P: each row's squared distance from the mean (3.10). Affine invariant.

    A regression's hat value is this plus ``1 / n``.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    array, shape (..., n)

    Notes
    -----
    With y the centred data and ``S = y.T @ y``, entry i is ``y[i] @ pinv(S) @ y[i]``: the squared
    length of row i of W.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*.

    Examples
    --------
    >>> xc.centered_leverage([[0], [1], [5]]).round(2)
    array([0.29, 0.07, 0.64])
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, in_place=True)
    return data.finish(own_basis(data, "leverage").z[:, :, 0], per="row", overwrite=True)


@entry_point("x weights", dask="form.rank")
def rank(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> Array:
    """The number of dimensions that the centred data span. It depends on neither units nor n.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights, rtol
        As for `canonical_form`.
    nan_policy : {"raise", "propagate", "omit"}
        For NaN and infinity: raise, give that data set -1, or fit without those rows.

    Returns
    -------
    array of int, shape (...)

    Notes
    -----
    This counts the singular values of the centred columns, scaled to unit length, that exceed both
    `rtol` times the largest and the rounding of the stored numbers.

    Examples
    --------
    >>> int(xc.rank([[1.0, 0.1, 2.0], [2.0, 0.1, 4.0], [4.0, 0.1, 8.0], [0.0, 0.1, 0.0]]))
    1
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, in_place=True)
    be = data.be
    found = ranks(be, data.x, data.weights, data.tolerance)
    data.validate_rank(found, saturation=False)
    return data.unflatten(data.marked_rank(found))


@entry_point("x weights", dask="form.by_row")
def whiten(
    x: Any,
    *,
    ridge: RidgeOption = 0.0,
    reg_covar: Any = 0.0,
    symmetric: bool = False,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Uncorrelated columns of unit variance (divisor n - 1), one for each variable.

    Column j is variable j made uncorrelated with those before it, or 0 if it adds nothing; such
    a variable gets a gradient of 0. The result is affine invariant only up to a rotation, but it
    is free of the jumps of `canonical_form`, which makes it the choice for features and losses.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    ridge : float or "auto"
        A number multiplies each variance by ``1 + ridge``. "auto" keeps the variances, and shrinks
        the correlations towards 0 by Ledoit and Wolf's share. Units still do not matter.
    reg_covar : float or array, shape (p,)
        A variance in the units of the data, added to the diagonal of the covariance after any
        ridge. It tames constant and nearly constant columns, which a ridge does not.
    symmetric : bool
        Give the symmetric (ZCA-cor) coordinates, which favour no order of the variables.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    array, shape (..., n, p)

    Notes
    -----
    At full rank this is Cholesky whitening: ``(x - mean) @ inv(L).T``, where ``L @ L.T`` is the
    covariance. With `symmetric` it is ``(x - mean) / sd @ inv(sqrtm(C))``, for the standard
    deviations and the correlation matrix C of that covariance, with a pseudo-inverse if C is
    singular. Reordering the columns then reorders the result.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*.

    Examples
    --------
    >>> xc.whiten([[0, 0], [1, 2], [2, 4]]).round(2) + 0
    array([[-1.,  0.],
           [ 0.,  0.],
           [ 1.,  0.]])
    >>> x = np.array([[-2.0, 1.0], [-3.0, -1.0], [1.0, 1.0], [2.0, -1.0], [3.0, 2.0]])
    >>> y = x - x.mean(axis=0)
    >>> np.allclose(xc.whiten(x), y @ np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T)
    True
    """
    data = read_data(
        x,
        weights=weights,
        rtol=rtol,
        nan_policy=nan_policy,
        ridge=ridge,
        reg_covar=reg_covar,
        in_place=True,
    )
    check_rows_fit(data)
    z = _symmetric(data) if symmetric else own_basis(data, "variables", unit_variance=True).z
    return data.finish(z, per="row", overwrite=True)


def _symmetric(data: DataSets) -> Array:
    be, p = data.be, data.x.shape[2]
    if data.weights is None and data.ridge and suits(be, data.x, data.ridge, data.tolerance):
        z, rank = whiten_wide(be, data.x, data.ridge, tolerance=data.tolerance)
        data.validate_rank(rank, needs_variance=True)
        return z
    check_memory(be, data.x, (*data.batch, p, p), "The symmetric root", "Use `symmetric=False`.")
    fitted = factorize(be, data.x, data.weights, data.ridge, data.tolerance)
    data.validate_rank(fitted.rank, needs_variance=True)
    return data.without_absent(
        with_maps(fitted, symmetric_maps(be, fitted)).whiten(be, data.x), overwrite=True
    )
