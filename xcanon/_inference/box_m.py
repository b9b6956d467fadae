"""Box's test that groups have one covariance."""

import math
from typing import Any

from .._backend import Array, Backend, Record, Tree, jit
from .._core.cholesky import cholesky
from .._core.special.tails import chi2_log_tail
from .._core.tolerances import precision
from .._inputs.checks import NanPolicy
from .._inputs.dispatch import entry_point
from .._inputs.labels import read_host_groups, require_several
from .._inputs.paired import read_grouped
from .._inputs.to_table import Library, fields_of, to_table
from .angles import live_columns
from .arguments import cleared, warn_saturated
from .linear.arguments import receive_data
from .linear.design import Factor, Regressors, Terms, model_of
from .linear.group_moments import group_counts, group_covariances, too_small

_STEPS = 4
"""Steps of the digamma function's recurrence before its asymptotic series takes over."""


class BoxM(Record):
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

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each data set.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> xc.box_m([[1], [2], [4], [1], [5], [9]], list("aaabbb")).to_table()["rank"].tolist()
        [1]
        """
        return to_table(library, fields_of(self))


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
    n_groups : int, optional
        The number of classes, if `groups` holds codes.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.

    Returns
    -------
    BoxM
        With NaN for a data set that is constant within its groups, or has lost all groups but one.
        M is infinite if a group is constant in a direction in which another varies.

    Warns
    -----
    SaturatedWarning
        If a group has no more rows than the rank. That data set gets NaN.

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
    n = receive_data(x, "x").shape[-2]
    require_several(read_host_groups(groups, n, n_groups, allow_missing=True))
    data, labels = read_grouped(
        x, groups, n_groups, weights=weights, rtol=rtol, nan_policy=nan_policy
    )
    # The basis of what `x` adds to the groups, where the pooled sums of squares are the identity.
    be, within = data.be, Factor(labels.codes, len(labels.classes))
    terms = Terms(Regressors(data.x, data.tolerance), None, within)
    z = cleared(data, model_of(data, terms, data.weights, with_rounding=False).design.basis)
    *fields, saturated = _box_m(be, z, data.weights, within.codes, groups=within.levels)
    warn_saturated(be, saturated, "a group with no more rows than the rank gives NaN")
    return BoxM(*data.finish(tuple(fields)))


@jit
def _box_m(be: Backend, z: Array, weights: Array | None, codes: Array, *, groups: int) -> Tree:
    """The fields of `BoxM`, and flags for the data sets that have too small a group."""
    xp, k = be.xp, z.shape[-1]
    live = xp.astype(live_columns(be, z, weights), z.dtype)
    counts, rank = group_counts(be, z, weights, codes, groups), xp.sum(live, axis=-1)
    present, saturated = counts[:, :, 0] > 0, too_small(be, counts, rank)
    testable = (xp.count_nonzero(present, axis=1) > 1) & (rank > 0) & ~saturated
    present = present & testable[:, None]
    df = xp.where(present, counts[:, :, 0] - 1, 0.0)
    pooled_df = xp.sum(df, axis=1, keepdims=True)

    # Where S is the identity, Σ v_j (trace(S_j) - rank) is 0. Adding it leaves no term to cancel.
    identity = be.eye(k, z.dtype)
    covariances = group_covariances(be, z, weights, codes, counts) * pooled_df[..., None, None]
    covariances = covariances + (1 - live)[:, None, None, :] * identity
    constant = be.stop_gradient(covariances)
    noise = 4 * precision(be, z).eps * xp.sum(be.diagonal(constant), axis=-1, keepdims=True)
    noise = noise + precision(be, z).eps ** 1.5
    definite = present & xp.all(be.diagonal(be.cholesky(constant)[0]) ** 2 > noise, axis=-1)
    upper = cholesky(be, xp.where(definite[..., None, None], covariances, identity))[0]
    pivots = be.diagonal(upper) ** 2
    terms = be.squares(xp.triu(upper, k=1)) + ((pivots - 1) - xp.log(pivots))
    statistic = xp.sum(df * xp.sum(terms, axis=-1), axis=1)

    mean, variance = (
        xp.where(testable, xp.sum(of_groups, axis=1) - of_pooled[:, 0], 1.0)
        for of_groups, of_pooled in zip(
            _cumulant_terms(be, df, rank, k), _cumulant_terms(be, pooled_df, rank, k), strict=True
        )
    )
    scaled = xp.where(testable, statistic * 2 * mean / variance, 1.0)
    log_p = chi2_log_tail(be, scaled, 2 * mean * mean / variance)
    infinite = xp.any(present & ~definite, axis=1)
    statistic, log_p = xp.where(infinite, math.inf, statistic), xp.where(infinite, -math.inf, log_p)
    fields = (xp.where(testable, one, math.nan) for one in (statistic, xp.exp(log_p), log_p))
    return (*fields, xp.astype(rank, be.arange(0).dtype), saturated)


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
