"""Box's test that groups have one covariance."""

import math
from typing import Any

import numpy as np

from .._backend import HOST, Array, Backend, Tree, jit
from .._core.cholesky import cholesky
from .._core.factor import factor
from .._core.fast_path import with_fallback
from .._core.group_roots import group_roots
from .._core.grouping import centre_groups, of_own_group
from .._core.moments import gram_of, moments, tsqr
from .._core.special.tails import chi2_log_tail
from .._core.sums import or_ones
from .._core.tolerances import Tolerance, precision
from .._inputs.checks import NanPolicy, broadcast_batches
from .._inputs.datasets import SaturatedWarning, warn
from .._inputs.dispatch import entry_point
from .._inputs.labels import read_host_groups, require_several
from .._inputs.paired import broadcast_sets, group_codes
from .._inputs.read_data import read_data
from .._inputs.to_table import Tabular
from .angles import live_columns
from .hypothesis.column_basis import column_basis, flagged_data
from .hypothesis.terms import Factor, shared_counts
from .hypothesis.untestable import too_small

_STEPS = 4
"""Steps of the digamma function's recurrence before its asymptotic series takes over."""


class BoxM(Tabular):
    """The outcome of `box_m`. Each field has the shape of the batch.

    Attributes
    ----------
    statistic : array
        Box's M, without any correction factor.
    pvalue, log_pvalue : array
        The natural logarithm stays accurate where `pvalue` underflows.
    rank : array
        That of the pooled covariance; -1 for invalid input.
    """

    statistic: Array
    pvalue: Array
    log_pvalue: Array
    rank: Array


@entry_point("x groups weights")
def box_m(
    x: Any,
    groups: Any,
    *,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> BoxM:
    r"""Test whether normal groups have one covariance, in each of many data sets.

    The test also rejects for heavy tails, so do not use it to choose a test of the means:
    ``manova(..., equal_covariance=False)`` is valid either way.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Leading axes are independent data sets.
    groups : labels, shape (n,)
        Of any sortable kind. With `n_groups`, integer codes ``(..., n)``, which may be traced.
    n_groups, weights, rtol, nan_policy
        As for `manova`.

    Returns
    -------
    BoxM
        With NaN for a data set that is constant within its groups, or has lost all groups but one.

    Warns
    -----
    SaturatedWarning
        If a group has no more rows than the rank, or is constant in a direction in which another
        varies, as a rare 0/1 column makes it by chance. That data set gets NaN.

    Notes
    -----
    Let group j have the covariance $S_j$ on $v_j = n_j - 1$ degrees of freedom, and let S be the
    pooled covariance. Within the span of S,

    $$M = \sum_j v_j (\log\det S - \log\det S_j).$$

    It is unchanged by an affine map of `x`, and by moving any group. The p-value is from the
    multiple of a χ² law that has the exact mean and variance of M. For large groups that is Box's
    χ² law, which rejects too often for small ones.

    References
    ----------
    Box (1949). A general distribution theory for a class of likelihood criteria. *Biometrika* 36,
    317-346.

    Examples
    --------
    >>> x, groups = np.random.default_rng(0).standard_normal((40, 3)), np.arange(40) % 2
    >>> x[groups == 1] *= 3
    >>> bool(xc.box_m(x, groups).pvalue < 0.001)
    True
    """
    options: dict[str, Any] = {"weights": weights, "rtol": rtol, "nan_policy": nan_policy}
    data = read_data(x, beside={"groups": groups}, in_place=True, **options)
    be, (_, n, p) = data.be, data.x.shape
    labels = read_host_groups(groups, n, n_groups, allow_missing=True)
    require_several(labels)
    data = broadcast_sets(
        data, broadcast_batches(x=data.batch, groups=tuple(labels.codes.shape[:-1]))
    )
    codes = group_codes(data, labels)
    arrays = (data.x, data.weights, codes)
    options = {"groups": len(labels.classes), "tolerance": data.tolerance}
    found, full_rank = with_fallback(be, _by_moments, _by_basis, arrays, **options)
    statistic, rank, counts = found
    data.validate_rank(None if full_rank else rank, saturation=False)

    if full_rank and (sizes := shared_counts(data, labels)) is not None:
        scale, df = _law(HOST, sizes - 1, np.full(1, p, sizes.dtype), p)  # once for the batch
        log_p = chi2_log_tail(be, statistic * float(scale[0]), float(df[0]))
        return BoxM(*data.finish((statistic, be.xp.exp(log_p), log_p, rank)))
    *fields, saturated = _with_pvalues(be, statistic, rank, counts, k=min(p, n))
    saturated = saturated if data.invalid is None else saturated & ~data.invalid
    if be.any(saturated):
        warn(
            "A group's covariance is singular, and the test gives NaN: the group has no more rows "
            "than the rank of `x`, or is constant in a direction in which another varies. Use more "
            "rows, or leave out such columns as rare 0/1 ones.",
            SaturatedWarning,
        )
    return BoxM(*data.finish((*fields, rank)))


@jit
def _by_moments(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, groups: int, tolerance: Tolerance
) -> Tree:
    """The fast path: M, the rank and the counts, and flags where a group is ill-conditioned."""
    xp, known = be.xp, moments(be, x, weights, codes, groups, pooled=False)
    (roots, flags), (b, c, p) = group_roots(be, known, tolerance)[::2], known.shift.shape
    whitening, counts = be.cholesky(xp.sum(known.gram, axis=1))[1], known.count[:, :, 0]
    whitened = be.product(xp.reshape(roots, (b, c * p, p)), whitening)
    whitened, df = xp.reshape(whitened, (b, c, p, p)), counts - 1
    statistic = _statistic(be, whitened, xp.sum(df, axis=1, keepdims=True) / df, df)
    return (statistic, be.full((b,), p), counts), flags | ~xp.isfinite(statistic)


def _by_basis(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, groups: int, tolerance: Tolerance
) -> Tree:
    """The fallback, in a basis of the rows about their groups' means."""
    data = flagged_data(be, x, weights, tolerance)
    z, rank, *_ = column_basis(be, data.x, data.weights, Factor(codes, groups), tolerance)
    rank = be.full(x.shape[:1], x.shape[2]) if rank is None else rank
    arrays = z, data.x, data.weights, codes, rank
    return _of_basis(be, *arrays, groups=groups, tolerance=tolerance)


@jit
def _of_basis(
    be: Backend,
    z: Array,
    x: Array,
    weights: Array | None,
    codes: Array,
    rank: Array,
    *,
    groups: int,
    tolerance: Tolerance,
) -> Tree:
    xp, k, root_eps = be.xp, z.shape[-1], precision(be, z).eps ** 0.5
    z, identity = xp.where(rank[:, None, None] < 0, 0.0, z), be.eye(k, z.dtype)
    known = moments(be, z, weights, codes, groups, pooled=False)
    counts, live = known.count[:, :, 0], live_columns(be, z, weights)
    several, padding = counts > 1, xp.astype(~live, z.dtype)[:, None, :] * identity
    df = xp.where(several, counts - 1, 0.0)
    gain = xp.sum(df, axis=1, keepdims=True) / xp.where(several, df, 1.0)
    covariances = known.gram * gain[..., None, None] + padding[:, None, ...]

    # A covariance is trusted if its root keeps half the digits.
    constant = be.stop_gradient(covariances)
    size = xp.sum(be.diagonal(constant), axis=-1) / k + root_eps
    condition = size * xp.sum(be.squares(be.cholesky(constant)[1]), axis=-1)
    definite = several & (condition < 1 / root_eps)
    roots = cholesky(be, xp.where(definite[..., None, None], covariances, identity))[0]
    doubtful = xp.any(several & ~definite, axis=1) & (rank > 0)
    doubtful = doubtful & ~too_small(be, counts, xp.astype(rank, counts.dtype))
    arrays = doubtful[:, None] & several, roots, definite, z, x, weights, codes, gain, padding, rank
    roots, definite = be.if_any(doubtful, (roots, definite), _by_qr, *arrays, tolerance=tolerance)
    infinite = xp.any(several & ~definite, axis=1)
    return xp.where(infinite, math.inf, _statistic(be, roots, xp.ones_like(df), df)), rank, counts


def _by_qr(
    be: Backend, chosen: Array, roots: Array, definite: Array, *arrays: Array, tolerance: Tolerance
) -> Tree:
    """The roots and their flags, with those of the `chosen` groups found from their own rows.

    A group is singular if its rank, judged like that of any data set, is under the pooled one.
    """
    (z, x, weights, codes, gain, padding, rank), xp, c = arrays, be.xp, chosen.shape[1]
    identity, floor = be.eye(z.shape[-1], z.dtype), precision(be, z).eps ** 2
    y = centre_groups(be, z, weights, codes, c).rows
    y = y * of_own_group(be, xp.sqrt(xp.where(chosen, gain, 1.0))[:, :, None], codes)

    def of_group(at: Any) -> Tree:
        members = xp.where(codes[:, :, None] == at, or_ones(be, weights, y), 0.0)
        held_x, held_y, held = be.stop_gradient((x, y, members))
        full = factor(be, held_x, held, tolerance=tolerance).rank >= rank
        upper = be.qr_r(xp.concat([tsqr(be, held_y, held), padding + floor * identity], axis=1))
        # In these coordinates the covariance is near the identity. Only it is differentiated.
        gram = gram_of(be, be.product(y, be.invert_upper(upper)), members) + padding
        near = cholesky(be, xp.where(full[:, None, None], gram, identity))[0]
        return xp.where(full[:, None, None], be.product(near, upper), identity), full

    again, full = (xp.moveaxis(each, -1, 1) for each in be.map_range(of_group, c, has_rules=True))
    return xp.where(chosen[..., None, None], again, roots), xp.where(chosen, full, definite)


def _statistic(be: Backend, roots: Array, gain: Array, df: Array) -> Array:
    """M, where S is the identity and S_j is `gain` times the square of its triangular root.

    There ``Σ v_j (trace(S_j) - k)`` is 0. Adding it leaves no term to cancel.
    """
    xp, (b, c, k, _) = be.xp, roots.shape
    pivots = be.diagonal(roots) ** 2 * gain[:, :, None]
    # In rows of k + 1 entries, those of the diagonal come last.
    others = xp.reshape(xp.reshape(roots, (b, c, k * k))[:, :, 1:], (b, c, k - 1, k + 1))[..., :k]
    terms = xp.sum((pivots - 1) - xp.log(pivots), axis=-1)
    return xp.vecdot(df, gain * xp.sum(be.squares(others), axis=-1) + terms)


@jit
def _with_pvalues(be: Backend, statistic: Array, rank: Array, counts: Array, *, k: int) -> Tree:
    """M and its p-values, or NaN; and flags for the data sets that have a singular group."""
    xp, rank = be.xp, be.xp.astype(rank, counts.dtype)
    present, saturated = counts > 0, too_small(be, counts, rank) | xp.isinf(statistic)
    testable = (xp.count_nonzero(present, axis=1) > 1) & (rank > 0) & ~saturated
    df = xp.where(testable[:, None], xp.where(present, counts - 1, 0.0), float(k))
    scale, df = _law(be, df, xp.where(testable, rank, 1.0), k)
    log_p = chi2_log_tail(be, xp.where(testable, statistic, 1.0) * scale, df)
    fields = (xp.where(testable, one, math.nan) for one in (statistic, xp.exp(log_p), log_p))
    return (*fields, saturated)


def _law(be: Backend, df: Array, rank: Array, k: int) -> tuple[Array, Array]:
    """The factor that gives M the mean and variance of a χ² law, and its degrees of freedom."""
    xp = be.xp
    each_and_pooled = xp.concat([df, xp.sum(df, axis=1, keepdims=True)], axis=1)
    mean, variance = (
        xp.sum(terms[:, :-1], axis=1) - terms[:, -1]
        for terms in _cumulant_terms(be, each_and_pooled, rank, k)
    )
    scale = 2 * mean / variance
    return scale, scale * mean


def _cumulant_terms(be: Backend, df: Array, rank: Array, k: int) -> tuple[Array, Array]:
    """What a covariance on `df` degrees of freedom, ``(b, ·)``, adds to M's mean and variance.

    With ``y = (v - i) / 2`` for i under the rank, they are the sums of ``v (log(v / 2) - ψ(y))``
    and ``v² ψ'(y) - 2 v``. Those of the pooled covariance are subtracted.
    """
    xp, i = be.xp, be.xp.astype(be.arange(k), df.dtype)
    counted = (i < rank[:, None, None]) & (df[:, :, None] > 0)
    v, i = xp.where(counted, df[:, :, None], 1.0), xp.where(counted, i, 0.0)
    y = (v - i) / 2
    steps, far = 1 / (y[..., None] + xp.astype(be.arange(_STEPS), y.dtype)), 1 / (y + _STEPS)
    # log(y) - ψ(y) and ψ'(y) - 1 / y, which are small
    first = xp.sum(steps, axis=-1) - xp.log1p(_STEPS / y) + far / 2 + far**2 / 12 - far**4 / 120
    second = be.squares(steps) - _STEPS * far / y + far**2 / 2 + far**3 / 6 - far**5 / 30
    mean, variance = v * (first - xp.log1p(-i / v)), v * (v * second + i / y)
    return tuple(xp.sum(xp.where(counted, one, 0.0), axis=-1) for one in (mean, variance))
