"""The law of the whole of W: uniform for one normal population, and its density for several."""

import math
from typing import Any

import numpy as np

from .._backend import HOST, Array, Backend, jit, public
from .._core.basis import basis
from .._core.cholesky import cholesky
from .._core.grouping import group_sums
from .._core.moments import mean_of, sums_and_products
from .._core.spans import independent_columns
from .._core.sums import or_ones, present_rows, total_weight, weigh
from .._inference.hypothesis.criteria import pillai_trace
from .._inputs.arrays import as_float, receive
from .._inputs.checks import (
    NanPolicy,
    broadcast_batches,
    check_memory,
    flatten_batch,
    in_data_set,
    mark,
    read_rng,
    require,
    tolerance_for,
)
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.paired import broadcast_sets, read_grouped
from .._inputs.read_data import read_data
from .._inputs.sizes import read_count, read_like
from .arguments import evaluate, read_parameter, read_sizes, too_few_rows

_TERMS = 129
"""Terms taken from Kummer's series: ten standard deviations or more on each side of its peak."""

_MODERATE = 2.0
"""Precisions within this many e-folds of their geometric mean keep G well conditioned."""


@public
def sample_forms(
    n: int, p: int, *, size: int | tuple[int, ...] = (), rng: Any = None, like: Any = None
) -> Array:
    """Draw W from the uniform law (4.12), which it has in any one normal population.

    Parameters
    ----------
    n, p : int
        The numbers of rows and variables, with ``n > p + 1``.
    size : int or tuple of ints
        The batch shape.
    rng : seed, numpy.random.Generator or JAX key, optional
        A seed gives the same draws on every library.
    like : array, optional
        Gives the library, device and dtype: by default NumPy's float64, or JAX's for a key.

    Returns
    -------
    array, shape ``(*size, n, p)``

    Notes
    -----
    Each draw is the canonical form of an n x p matrix of standard normal numbers.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> w = xc.laws.sample_forms(6, 2, size=1000, rng=0)
    >>> w.shape, np.allclose(w.mT @ w, np.eye(2))
    ((1000, 6, 2), True)
    """
    n, p = read_sizes(read_count(n, "n"), read_count(p, "p"))
    lengths = size if isinstance(size, tuple | list) else (size,)
    batch = tuple(read_count(length, "size", least=0) for length in lengths)
    be, empty = read_like(like, rng=rng)
    draws = read_rng(be, rng, like, empty)
    check_memory(be, empty, (*batch, n, p), "The sample", "Draw fewer at a time.")
    x = draws.normal((math.prod(batch), n, p), empty.dtype)
    w = basis(be, x, None, tolerance=tolerance_for(be, x.dtype, 0.0), follow="rows").z
    return be.xp.reshape(w, (*batch, n, p))


@public
def log_uniform_density(n: Any, p: Any) -> Array:
    """log K of (4.12): the constant density of W in one normal population.

    Parameters
    ----------
    n, p : numbers, or arrays that broadcast
        The number of rows and their rank, with ``n > p + 1``. Under a trace, other values give NaN.

    Returns
    -------
    array
        Of the shape to which `n` and `p` broadcast.

    Notes
    -----
    K is one over the volume of the set of p-planes in n - 1 dimensions.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> round(float(np.exp(-xc.laws.log_uniform_density(3, 1))), 5)
    3.14159
    """

    def on_host(n: Array, p: Array) -> Array:
        from scipy.special import gammaln

        result = -p * (n - p - 1) / 2 * math.log(math.pi)
        for i in range(1, int(np.nanmax(p, initial=0)) + 1):
            result += np.where(i <= p, gammaln((n - i) / 2) - gammaln(i / 2), 0.0)
        return result

    n, p = read_sizes(n, p)
    return evaluate(on_host, n=n, p=p)


@entry_point("w groups weights")
def log_ratio_location(
    w: Any,
    groups: Any,
    noncentrality: Any,
    *,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Log density of W over the uniform law, for two normal groups that differ in mean.

    Parameters
    ----------
    w : array, shape (..., n, p)
        The canonical form, or any data that have it, with ``n > p + 1``.
    groups : labels, shape (n,)
        Of two groups. With `n_groups`, integer codes ``(..., n)``, which may be traced.
    noncentrality : number or array, shape (...)
        δ²: ``n₁ n₂ / n`` times the squared Mahalanobis distance between the true means.
    n_groups : int, optional
        2, if `groups` holds codes.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.

    Returns
    -------
    array, shape (...)
        NaN for a data set of rank 0, or one with no rows left in a group.

    Notes
    -----
    It is ``log 1F1((n - 1)/2; p/2; δ² V/2) - δ²/2``, for Pillai's trace V and rank p, and so is
    unchanged by an affine map of `w`.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> w = xc.canonical_form([[0.0], [1.0], [5.0]])
    >>> xc.laws.log_ratio_location(w, [0, 0, 1], [0.0, 1.5]).round(3)
    array([0.   , 0.472])
    """
    delta_squared = receive(
        read_parameter(noncentrality, "noncentrality", lambda d: d >= 0, "finite and not negative"),
        "noncentrality",
    )
    options = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy, "name": "w"}
    data, labels = read_grouped(
        w, groups, n_groups, beside={"noncentrality": delta_squared.parts}, fitted=True, **options
    )
    if len(labels.classes) != 2:
        raise ValueError(
            f"`groups` must name two groups, which `noncentrality` sets apart; it has "
            f"{len(labels.classes)}. Keep the rows of two groups."
        )
    be = data.be
    broadcast_batches(w=data.batch, noncentrality=delta_squared.shape)
    z, rank = _basis_and_rank(data, by_shape=weights is None)
    trace = mark(be, _two_group_trace(be, z, labels.codes, data.weights), data.invalid)
    arrays = map(data.unflatten, (trace, data.count[:, 0, 0], rank))
    sizes = dict(zip(("trace", "n", "p"), arrays, strict=True))
    return evaluate(_log_location, **sizes, delta_squared=delta_squared.parts[0])


@entry_point("w row_variances weights")
def log_ratio_dispersion(
    w: Any,
    row_variances: Any,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Log density of W over the uniform law, for normal rows of one mean that differ in scale.

    Row i has covariance ``row_variances[i]`` times a common matrix, so only their ratios matter.

    Parameters
    ----------
    w : array, shape (..., n, p)
        The canonical form, or any data that have it, with ``n > p + 1``.
    row_variances : array, shape (..., n)
        Finite and positive.
    weights, rtol, nan_policy
        As for `log_ratio_location`.

    Returns
    -------
    array, shape (...)
        NaN for a data set of rank 0.

    Notes
    -----
    It is ``-(p/2) (log mean(u) - sum(log u)) - ((n - 1)/2) log det G``, where u holds the
    reciprocals of `row_variances`, and G the sums of squares and products of W about its mean, both
    weighted by u. It is unchanged by an affine map of `w`.

    References
    ----------
    Obenchain (1969). *A linearly invariant canonical form for multivariate data*, section 4.

    Examples
    --------
    >>> w = xc.canonical_form([[-2, 1], [-3, -1], [1, 1], [2, -1], [3, 2]])
    >>> round(float(np.exp(xc.laws.log_ratio_dispersion(w, [1, 1, 1, 4, 4]))), 5)
    1.35152
    """
    given = receive(row_variances, "row_variances")
    options = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy, "name": "w"}
    data = read_data(w, beside={"row_variances": given.parts}, **options)
    be, xp, n = data.be, data.be.xp, data.x.shape[1]
    if given.shape[-1:] != (n,):
        raise ValueError(
            f"`row_variances` must have shape (..., {n}), one for each row of `w`; "
            f"got {given.shape}."
        )
    data = broadcast_sets(data, broadcast_batches(w=data.batch, row_variances=given.shape[:-1]))
    shaped = as_float(be, given, data.x.dtype)
    if data.weights is not None:
        shaped = xp.where(data.unflatten(data.weights[:, :, 0] > 0), shaped, 1.0)
    # Variances that the batch shares stay one row.
    batch = () if shaped.ndim == 1 else data.batch
    variances = flatten_batch(be, shaped, batch, 1)
    bad = require(
        be,
        ~(xp.isfinite(shaped) & (shaped > 0)),
        lambda at: (
            f"`row_variances` holds {float(be.to_numpy(shaped)[at]):g}{in_data_set(at[:-1])} "
            f"at row {at[-1]}. Make each variance finite and positive."
        ),
    )
    if bad is not None:
        bad = flatten_batch(be, bad, batch, 1)
        data.invalidate(xp.broadcast_to(xp.any(bad, axis=1), data.x.shape[:1]))
        variances = xp.where(bad, 1.0, variances)
    z, rank = _basis_and_rank(data, by_shape=weights is None)
    result = _log_dispersion(be, z, rank, variances[:, :, None], data.weights)
    return data.finish(result)


def _basis_and_rank(data: DataSets, *, by_shape: bool) -> tuple[Array, Array]:
    """An orthonormal basis of each form and its rank. Those that have no law are marked."""
    be, xp = data.be, data.be.xp
    b, n, p = data.x.shape
    if by_shape and n <= p + 1:
        raise ValueError(too_few_rows(n, p))
    z, rank, _ = basis(be, data.x, data.weights, tolerance=data.tolerance, follow="any")
    data.validate_rank(rank, saturation=False)
    rank = xp.astype(be.full((b,), p) if rank is None else rank, z.dtype)
    count = data.count[:, 0, 0]
    data.refuse(
        count <= rank + 1,
        lambda at: too_few_rows(*(be.to_numpy(data.unflatten(one))[at] for one in (count, rank))),
    )
    data.invalidate(rank == 0)
    return data.without_absent(z), rank


@jit
def _two_group_trace(be: Backend, z: Array, codes: Array, weights: Array | None) -> Array:
    counts = group_sums(be, or_ones(be, weights, z), codes, 2)
    sums = group_sums(be, weigh(z, weights), codes, 2)
    return pillai_trace(be, sums / be.xp.sqrt(counts))


def _log_location(trace: Array, n: Array, p: Array, delta_squared: Array) -> Array:
    from scipy.special import hyp1f1

    x = delta_squared * np.minimum(trace, 1) / 2
    a, b = (n - 1) / 2, p / 2
    large = ~(_peak(a, b, x) < _TERMS / 4)
    logs = np.log(hyp1f1(a, b, np.where(large, 0.0, x)))
    if large.any():
        logs[large] = HOST.map_blocks(_log_kummer, (a[large], b[large], x[large]), cost=_TERMS)
    return logs - delta_squared / 2


def _peak(a: Array, b: Array, x: Array) -> Array:
    """The index of the largest term in the series of ``1F1(a; b; x)``."""
    return (x - b + np.sqrt((x - b) ** 2 + 4 * a * x)) / 2


def _log_kummer(a: Array, b: Array, x: Array) -> Array:
    """``log 1F1(a; b; x)`` for a > b > 0 and x >= 0, where the function itself overflows.

    The terms of its series are positive, and form a bell with a variance near the index of its
    peak. Far from index 0, every few terms stand for the rest, as in the trapezoid rule.
    """
    from scipy.special import gammaln, logsumexp, xlogy

    peak = _peak(a, b, x)
    stride = np.maximum(np.floor(np.sqrt(peak) / 3), 1)
    k = np.maximum(np.floor(peak) - _TERMS // 2 * stride, 0) + stride * np.arange(_TERMS)[:, None]
    rising = (gammaln(a + k) - gammaln(a)) - (gammaln(b + k) - gammaln(b))
    return logsumexp(rising + xlogy(k, x) - gammaln(k + 1), axis=0) + np.log(stride)


@jit
def _log_dispersion(
    be: Backend, z: Array, rank: Array, variances: Array, weights: Array | None
) -> Array:
    """``-(p/2) (log mean(u) - sum(log u)) - ((n - 1)/2) log det G``, for the rows' precisions u.

    G holds the sums of squares and products of z about its mean, both weighted by u.
    """
    xp = be.xp
    count = total_weight(be, variances, weights)
    logs = xp.log(variances)
    logs = be.stop_gradient(mean_of(be, logs, weights, count)) - logs
    precisions = weigh(xp.exp(logs), weights)
    total = total_weight(be, logs, precisions)

    # For large n, G is near the identity, and n multiplies its rounding. So work from G - I.
    surplus = xp.broadcast_to(weigh(xp.expm1(logs), weights), (*z.shape[:2], 1))
    sums, gram = sums_and_products(be, z, surplus)
    excess = gram - sums.mT * (sums / total)
    moderate = be.all_in_each(present_rows(be, xp.abs(logs), weights) < _MODERATE)
    near = moderate | (be.squares(xp.reshape(excess, (z.shape[0], z.shape[2] ** 2))) < 0.25)
    excess = xp.where(near[:, None, None], excess, 0.0)
    upper, _ = cholesky(be, be.eye(z.shape[2], z.dtype) + excess)
    pivots = be.diagonal(excess) - be.squares(xp.triu(upper, k=1), -2)
    log_det = xp.sum(xp.log1p(pivots), axis=-1)
    log_det = xp.where(near, log_det, be.if_any(~near, log_det, _log_det_by_qr, z, precisions))

    scale = xp.log(total / count) - total_weight(be, logs, weigh(logs, weights))
    return -(rank * scale[:, 0, 0] + (count[:, 0, 0] - 1) * log_det) / 2


def _log_det_by_qr(be: Backend, z: Array, precisions: Array) -> Array:
    precisions = be.xp.broadcast_to(precisions, (*z.shape[:2], 1))
    total = total_weight(be, z, precisions)
    y = z - mean_of(be, z, precisions, total)
    y = y - mean_of(be, y, precisions, total)
    return independent_columns(be, y, be.xp.any(z != 0, axis=1, keepdims=True), precisions).log_det
