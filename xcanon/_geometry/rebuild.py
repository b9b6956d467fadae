"""Canonical forms that come without data: from distances, and at saturation."""

import math
from typing import Any

import numpy as np

from .._backend import Array, Backend, Tree, common_backend, jit, public, replayed
from .._core.factor import factor
from .._core.location import apply
from .._core.moments import mean_of
from .._core.orientation import orientation
from .._core.spans import spanning_columns
from .._core.sums import total_weight, weigh
from .._core.tolerances import precision
from .._inputs.arrays import Received, as_float, receive, receive_optional, working_type
from .._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_memory,
    in_data_set,
    require,
    tolerance_for,
)
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.read_data import read_data
from .._inputs.sizes import read_count, read_like


@public
def helmert(n: int, *, like: Any = None) -> Array:
    """The W of every data set of n rows and rank n - 1 (Lemma 3.5): a regular simplex.

    Its columns are Helmert's contrasts, the one that involves every row first (3.11).

    Parameters
    ----------
    n : int
    like : array, optional
        Gives the library, device and dtype: by default NumPy's float64.

    Returns
    -------
    array, shape (n, n - 1)

    Notes
    -----
    With ``m = n - 1 - j``, column j holds m entries of -1, then m, then zeros, all divided by
    ``sqrt(m * (m + 1))``.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, Lemma
    3.5.

    Examples
    --------
    >>> xc.helmert(3).round(3)
    array([[-0.408, -0.707],
           [-0.408,  0.707],
           [ 0.816,  0.   ]])
    """
    n = read_count(n, "n")
    be, empty = read_like(like)
    check_memory(be, empty, (n, n - 1), "Helmert's matrix", "`center` applies its projection.")
    xp = be.xp
    rows, last = be.arange(n)[:, None], n - 1 - be.arange(n - 1)
    size = xp.astype(last, empty.dtype)
    unit = 1 / xp.sqrt(size * (size + 1))
    return xp.where(rows < last, -unit, xp.where(rows == last, size * unit, 0.0))


@entry_point("d2 weights")
def form_from_distances(
    d2: Any,
    rank: int,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Recover W from its squared distances D², by Gower's double centring (Corollary 4.3).

    Parameters
    ----------
    d2 : array, shape (..., n, n)
        As `squared_distances` gives it.
    rank : int
        The rank of the form, in every data set.
    weights : array, shape (..., n), optional
        Those that `d2` was computed with.
    rtol : float, optional
        How far an entry may be from that of the form, over the largest entry. The default is
        ``eps ** (1 / 3)``; raise it for distances that were rounded, as in print.
    nan_policy : {"raise", "propagate", "omit"}
        As for `canonical_form`. An omitted individual is NaN in both its row and its column.

    Returns
    -------
    array, shape (..., n, rank)

    Raises
    ------
    ValueError
        For a matrix that is not the D² of a form of this rank. Under a JAX trace it gives NaN.

    Notes
    -----
    With the centring matrix ``J = I - 1 / n``, the projection is ``P = -J @ d2 @ J / 2``. W is the
    canonical form of any columns that span P. Like D², it is affine invariant.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, Corollary
    4.3.

    Examples
    --------
    >>> xc.form_from_distances(xc.squared_distances([[0], [1], [5]]), 1).round(2).ravel()
    array([-0.53, -0.27,  0.8 ])
    """
    given, rank = receive(d2, "d2"), read_count(rank, "rank", least=0)
    if len(given.shape) < 2 or given.shape[-1] != given.shape[-2]:
        raise ValueError(
            f"`d2` must be square, of shape (..., n, n); got {given.shape}. "
            "Pass the result of `squared_distances`, and not the data or a condensed vector."
        )
    data = read_data(
        _without_absent_columns(given, weights),
        weights=weights,
        rtol=rtol,
        nan_policy=nan_policy,
        fitted=False,
        name="d2",
    )
    be, n = data.be, data.x.shape[1]
    if rank >= n:
        raise ValueError(f"`rank` is {rank}, but a form of {n} rows has rank at most {n - 1}.")
    allowed = max(precision(be, data.x).eps, *given.eps) ** (1 / 3) if rtol is None else rtol
    w, error = _recover(be, data.x, data.weights, rank=rank)
    if data.omitted is not None:  # too few may be left to have any form of this rank
        left = n - be.xp.count_nonzero(data.omitted, axis=1)
        data.invalidate(left <= rank)
    bad = ~(error <= allowed)
    bad = bad if data.invalid is None else bad & ~data.invalid
    if require(be, data.unflatten(bad), lambda at: _diagnosis(data, at, rank, allowed)) is not None:
        data.invalidate(bad)
    data.validate_rank(be.full(bad.shape, rank))
    return data.finish(data.without_absent(w), per="row")


def _without_absent_columns(d2: Received, weights: Any) -> Received:
    """Put 0 in the columns of missing individuals, so that only their own rows count as bad."""
    given = receive_optional(weights, "weights")
    be, n = common_backend(d2=d2.parts, weights=given and given.parts), d2.shape[-1]
    xp, dtype = be.xp, working_type(be, d2)
    shares = None
    if given is not None and given.shape[-1:] == (n,):
        broadcast_batches(d2=d2.shape[:-2], weights=given.shape[:-1])
        shares = as_float(be, given, dtype)
    values = _cleared_columns(be, as_float(be, d2, dtype), shares)
    return Received((values,), (xp.finfo(dtype).bits,))


@replayed
def _cleared_columns(be: Backend, values: Array, weights: Array | None) -> Array:
    xp, n = be.xp, values.shape[-1]
    others = be.arange(n)[:, None] != be.arange(n)
    absent = ~xp.any(xp.isfinite(values) & (others | (n == 1)), axis=-1)
    absent = absent if weights is None else absent | ~(weights > 0)
    return xp.where(~absent[..., None, :] | absent[..., :, None], values, 0.0)


@jit
def _recover(be: Backend, d2: Array, weights: Array | None, *, rank: int) -> Tree:
    """W, and how far its own distances are from `d2`, over the largest."""
    xp = be.xp
    present = None if weights is None else (weights > 0) & (weights > 0).mT

    def among_present(matrix: Array) -> Array:
        return matrix if present is None else xp.where(present, matrix, 0.0)

    def error_of(z: Array) -> Array:
        z, given = be.stop_gradient((z, among_present(d2)))
        leverage = be.squares(z)[:, :, None]
        gap = among_present(leverage + leverage.mT - 2 * (z @ z.mT)) - given
        largest = xp.max(xp.abs(given), axis=(1, 2))
        return xp.max(xp.abs(gap), axis=(1, 2)) / xp.where(largest > 0, largest, 1.0)

    if rank == 0:
        return d2[:, :, :0], error_of(d2[:, :, :0])
    count, projection = total_weight(be, d2, weights), among_present(d2) / -2
    for _ in range(2):
        projection = (projection - mean_of(be, projection, weights, count)).mT
    projection = among_present(projection)
    # Any columns that span P are data whose form is W. The product averages out P's rounding.
    x = projection @ weigh(spanning_columns(be, be.stop_gradient(projection), rank), weights)
    tolerance = tolerance_for(be, x.dtype, None)
    qr = factor(be, x, weights, tolerance=tolerance)
    error = error_of(apply(be, x, qr, qr.transform))

    # Ties among the rows hold only as well as the distances do, so let the columns pass for
    # longer ones, whose rounding is as large as the error that was seen.
    inflation = 2 + xp.minimum(error, xp.ones_like(error)) / precision(be, x).eps
    coarse = qr.with_location(length=qr.length * inflation[:, None, None])
    rotation = orientation(be, x, weights, coarse, tolerance=tolerance)
    w = apply(be, x, qr, qr.transform @ rotation)
    return w, xp.where(qr.rank == rank, error, math.inf)


def _diagnosis(data: DataSets, at: Index, rank: int, allowed: float) -> str:
    """Say why a matrix is not the D² of a form."""
    be = data.be
    d2 = be.to_numpy(data.unflatten(data.x)[(*at, ...)]).astype(np.float64)
    weights = np.ones(len(d2))
    if data.weights is not None:
        weights = be.to_numpy(data.unflatten(data.weights)[(*at, ...)])[:, 0]
    d2, weights = d2[np.ix_(weights > 0, weights > 0)], weights[weights > 0]
    slack, n = allowed * np.abs(d2).max(initial=0), weights.sum()
    implied = weights @ d2 @ weights / (2 * n) if n else 0.0  # (3.16)
    remedy = "Pass the result of `squared_distances`, or raise `rtol` if it was rounded."
    if np.any(np.abs(d2 - d2.T) > slack):
        cause = "it is not symmetric"
    elif np.any(np.abs(np.diag(d2)) > slack):
        cause = "its diagonal is not 0"
    elif np.any(d2 < -slack):
        cause = "it has a negative entry"
    elif n > 2 and rank and abs(implied / (n - 1) - rank) <= allowed * rank:
        cause, remedy = "it is on the scale of a covariance", f"Divide it by n - 1 = {n - 1:g}."
    elif abs(implied - rank) > allowed * rank:
        cause = f"its entries sum to 2 n times {implied:.6g}, and that should be the `rank`"
    else:
        cause = "double centring does not make it a projection of that rank"
    return f"`d2`{in_data_set(at)} is not the D² of a form of rank {rank}: {cause}. {remedy}"
