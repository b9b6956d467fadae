"""Affine invariant tests of multivariate normality."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, Record, Tree, jit
from .._core.basis import basis
from .._core.moments import gram_of
from .._core.regression import products
from .._core.special.on_host import call_on_vectors
from .._core.special.tails import chi2_log_tail
from .._core.sums import or_ones, weigh
from .._core.tolerances import precision
from .._inputs.checks import NanPolicy, in_data_set, mark, read_rng, require, tolerance_for
from .._inputs.datasets import DataSets, SaturatedWarning, warn
from .._inputs.dispatch import entry_point
from .._inputs.progress import progress_bar
from .._inputs.read_data import read_data
from .._inputs.to_table import Library, fields_of, to_table
from .arguments import check_resampling, cleared, warn_saturated
from .normality_laws import (
    has_no_power,
    kurtosis_log_pvalue,
    log_normal_fails,
    log_normal_log_pvalue,
    smoothing,
)
from .pair_sums import pair_sum

_SAMPLES = 9999
"""Normal samples that stand for the Henze-Zirkler law where the log-normal one fails."""


class _Outcome(Record):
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
        >>> len(xc.mardia(np.random.default_rng(0).standard_normal((4, 30, 2))).to_table())
        4
        """
        return to_table(library, fields_of(self))


class Mardia(_Outcome):
    """The outcome of `mardia`. Each field has the shape of the batch.

    Attributes
    ----------
    skewness, kurtosis : array
        Mardia's b₁ and b₂, from the covariance with divisor n. For normal data of rank r they
        are near 0 and ``r * (r + 2)``.
    skewness_pvalue, kurtosis_pvalue : array
        The second is two-sided.
    skewness_log_pvalue, kurtosis_log_pvalue : array
        Their natural logarithms, accurate where they underflow.
    rank, count : array
        The dimensions (-1 for invalid input) and the rows that were used.
    """

    skewness: Array
    kurtosis: Array
    skewness_pvalue: Array
    kurtosis_pvalue: Array
    skewness_log_pvalue: Array
    kurtosis_log_pvalue: Array
    rank: Array
    count: Array


class HenzeZirkler(_Outcome):
    """The outcome of `henze_zirkler`. Each field has the shape of the batch.

    Attributes
    ----------
    statistic : array
    pvalue, log_pvalue : array
        The natural logarithm stays accurate where `pvalue` underflows.
    rank, count : array
        The dimensions (-1 for invalid input) and the rows that were used.
    """

    statistic: Array
    pvalue: Array
    log_pvalue: Array
    rank: Array
    count: Array


@entry_point("x weights")
def mardia(
    x: Any,
    *,
    n_resamples: int = 0,
    rng: Any = None,
    progress: bool | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Mardia:
    """Mardia's tests of normality, by multivariate skewness and kurtosis. Affine invariant.

    Parameters
    ----------
    x : array, shape (..., n, p)
    n_resamples : int
        With 0, p-values come from approximate laws. ``n * skewness / 6`` is taken as χ², as in
        R, which rejects too seldom unless n is far above the rank. The kurtosis is taken as normal,
        as in R, at those sizes and ranks where a test at 5% then has a predicted level of 2.5%
        to 9%. Elsewhere its law is a curve with its exact mean, variance and skewness.
        Otherwise p-values come from this many normal samples of the same size and rank, which
        is exact for any n. Data sets that agree in both share one simulation.
    rng : seed, numpy.random.Generator or JAX key, optional
        One seed gives the same draws on every library. Needed under a JAX trace.
    progress : bool, optional
        Whether to show a progress bar. By default long runs show one on a terminal.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says. To be simulated they must sum to a
        whole number; under a trace others give NaN p-values.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.

    Returns
    -------
    Mardia
        With NaN for a data set that is constant or saturated.

    Warns
    -----
    SaturatedWarning
        At rank n - 1, where the statistics do not depend on the data.

    Notes
    -----
    With P the n x n matrix ``W @ W.mT`` of the canonical form, the skewness is ``n * sum(P**3)``
    and the kurtosis is ``n * sum(diag(P)**2)``.

    References
    ----------
    Mardia (1970). Measures of multivariate skewness and kurtosis with applications.
    *Biometrika* 57, 519-530.

    Examples
    --------
    >>> x = np.random.default_rng(0).exponential(size=(100, 2))
    >>> print(xc.mardia(x).skewness_pvalue < 1e-6)
    True
    >>> print(xc.mardia(x, n_resamples=99, rng=0).skewness_pvalue.round(3))
    0.01
    """
    n_resamples = check_resampling(n_resamples, progress, rng=rng)
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy)
    be, xp = data.be, data.be.xp
    sample = _sample(data)
    found = _moments(be, sample.z, data.weights, sample.rows, sample.rank)
    if n_resamples:
        sides = (False, True)
        log_p = _simulated(data, sample, found, _moments, sides, n_resamples, rng, progress)
    else:
        log_p = _moment_tails(be, found, sample.rows, sample.rank)
    fields = [found[:, 0], found[:, 1] + sample.rank**2]
    fields += [array[:, at] for array in (xp.exp(log_p), log_p) for at in (0, 1)]
    return Mardia(*_marked(data, sample, fields))


@entry_point("x weights")
def henze_zirkler(
    x: Any,
    *,
    n_resamples: int = 0,
    rng: Any = None,
    progress: bool | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> HenzeZirkler:
    r"""The Henze-Zirkler test of normality, consistent against any departure. Affine invariant.

    Parameters
    ----------
    x : array, shape (..., n, p)
    n_resamples : int
        The number of normal samples that give the p-value. With 0 it comes from the usual
        log-normal approximation. That fails for ``n < 50`` with ``rank >= 6 + n / 4``, where the
        law is that of a fixed set of 9,999 normal samples, and no p-value is under 1e-4.
    rng : seed, numpy.random.Generator or JAX key, optional
        One seed gives the same draws on every library. Needed under a JAX trace.
    progress : bool, optional
        Whether to show a progress bar. By default long runs show one on a terminal.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says. To be simulated they must sum to a
        whole number; under a trace others give NaN p-values.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.

    Returns
    -------
    HenzeZirkler

    Warns
    -----
    SaturatedWarning
        At rank n - 1, for ``rank >= 5 + log(n) ** 3 / 2``, and in float32 above a rank of about
        240. There the statistic barely depends on the law of the data, and the p-value is NaN.

    Notes
    -----
    The statistic is a distance between the characteristic functions of the whitened data and of
    the normal law. For rank r and the usual smoothing ``b = ((2r + 1) n / 4) ** (2 / (r + 4)) / 2``
    it is

    $$\frac{1}{n} \sum_{i,j} e^{-b D_{ij} / 2}
    - \frac{2}{(1 + b)^{r/2}} \sum_i e^{-b d_i / (2 + 2b)} + \frac{n}{(1 + 2b)^{r/2}}.$$

    D holds the squared Mahalanobis distances between the rows and d those from the mean, with the
    covariance of divisor n. Time is quadratic in n, and memory linear.

    References
    ----------
    Henze (2002). Invariant tests for multivariate normality: a critical review.
    *Statistical Papers* 43, 467-506.

    Examples
    --------
    >>> x = np.random.default_rng(0).exponential(size=(100, 2))
    >>> bool(xc.henze_zirkler(x).pvalue < 1e-6)
    True
    """
    n_resamples = check_resampling(n_resamples, progress, rng=rng)
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy)
    be = data.be
    sample = _sample(data)
    excess = _excess(be, sample.z, data.weights, sample.rows, sample.rank)
    powerless = has_no_power(be, sample.rows, sample.rank) & ~sample.untestable
    if be.any(powerless):
        warn(
            "With so many variables the Henze-Zirkler statistic barely depends on the law of "
            "the data, so its p-value is NaN. Use `mardia`, or fewer variables.",
            SaturatedWarning,
        )
    tested = _as_untestable(be, sample, powerless)
    if n_resamples:
        log_p = _simulated(data, tested, excess, _excess, (False,), n_resamples, rng, progress)
        log_p = log_p[:, 0]
    else:
        log_p = _excess_tail(data, excess[:, 0], tested)
    log_p = mark(be, log_p, powerless)
    return HenzeZirkler(*_marked(data, sample, [1 + excess[:, 0], be.xp.exp(log_p), log_p]))


class _Sample(NamedTuple):
    z: Array
    rows: Array  # (b,): the count, as a float; a harmless stand-in if untestable
    rank: Array  # (b,), likewise
    true_rank: Array
    untestable: Array


def _sample(data: DataSets) -> _Sample:
    be, xp = data.be, data.be.xp
    b, _, p = data.x.shape
    z, rank, _ = basis(be, data.x, data.weights, tolerance=data.tolerance, follow="any")
    data.validate_rank(rank, saturation=False)
    rank = data.marked_rank(be.full((b,), p) if rank is None else rank)
    count, dimensions = data.count[:, 0, 0], xp.astype(rank, z.dtype)
    saturated = (rank > 0) & (dimensions > count - 1.5)
    warn_saturated(be, saturated)
    untestable = saturated | (rank <= 0)
    z = cleared(data, data.without_absent(z))
    return _as_untestable(be, _Sample(z, count, dimensions, rank, untestable), untestable)


def _as_untestable(be: Backend, sample: _Sample, flags: Array) -> _Sample:
    """Mark data sets as untestable, and give them sizes at which every law is finite."""
    rows, rank = be.xp.where(flags, 3.0, sample.rows), be.xp.where(flags, 1.0, sample.rank)
    return sample._replace(rows=rows, rank=rank, untestable=sample.untestable | flags)


def _marked(data: DataSets, sample: _Sample, fields: list[Array]) -> Tree:
    marked = [mark(data.be, field, sample.untestable) for field in fields]
    return data.finish((*marked, sample.true_rank, data.count[:, 0, 0]))


@jit
def _moments(be: Backend, z: Array, weights: Array | None, count: Array, rank: Array) -> Array:
    """The skewness, and the kurtosis less the squared rank, ``(b, 2)``.

    That surplus comes from the variance of the leverages. Near rank n - 1 it is so small that
    adding the squared rank would round it away.
    """
    xp = be.xp
    _, n, k = z.shape

    def moments(z: Array, weights: Array | None, mean_leverage: Array) -> Array:
        w, leverage = or_ones(be, weights, z), be.squares(z)[:, :, None]

        def third_moments(axis: Array) -> Array:
            slab = gram_of(be, z, weigh(z[:, :, axis][:, :, None], weights))
            return xp.sum(be.squares(slab), axis=-1)

        if k * k <= n:
            cubes = xp.sum(be.map_range(third_moments, k), axis=-1)
        else:
            cubes = pair_sum(be, lambda entry: entry * entry * entry, z, z, w)
            cubes = cubes + products(be, w * leverage, leverage * leverage, weights)[:, 0, 0]
        deviation = leverage - mean_leverage[:, None, None]
        return xp.stack([cubes, products(be, deviation, deviation, weights)[:, 0, 0]], axis=-1)

    return count[:, None] * be.map_blocks(moments, (z, weights, rank / count), cost=n * k // 2)


@jit
def _moment_tails(be: Backend, found: Array, count: Array, rank: Array) -> Array:
    skew = chi2_log_tail(be, count * found[:, 0] / 6, rank * (rank + 1) * (rank + 2) / 6)
    kurtosis = kurtosis_log_pvalue(be, found[:, 1], count, rank)
    return be.xp.stack([skew, kurtosis], axis=-1)


@jit
def _excess(be: Backend, z: Array, weights: Array | None, count: Array, rank: Array) -> Array:
    """The Henze-Zirkler statistic less 1, ``(b, 1)``.

    Each row paired with itself gives that 1. In many dimensions the rest is so small that adding
    them would round it away.
    """
    xp = be.xp
    beta = smoothing(count, rank)

    def sums(z: Array, weights: Array | None, beta: Array, count: Array) -> Tree:
        w, beta = or_ones(be, weights, z), beta[:, None, None]
        z = z * xp.sqrt(beta * count[:, None, None])
        half, ones = -be.squares(z)[:, :, None] / 2, xp.ones_like(w)
        # The product of two of these rows is minus half their squared distance.
        left, right = xp.concat([z, half, ones], axis=-1), xp.concat([z, ones, half], axis=-1)
        pairs = pair_sum(be, xp.exp, left, right, w) + products(be, w, w - 1, None)[:, 0, 0]
        return pairs, products(be, w, xp.exp(half / (1 + beta)), None)[:, 0, 0]

    pairs, singles = be.map_blocks(
        sums, (z, weights, beta, count), cost=z.shape[1] * (z.shape[2] + 2) // 2
    )
    singles = 2 * (1 + beta) ** (-rank / 2) * singles
    return (pairs / count - singles + count * (1 + 2 * beta) ** (-rank / 2))[:, None]


def _excess_tail(data: DataSets, excess: Array, sample: _Sample) -> Array:
    """The log p-value without `n_resamples`."""
    be, xp, (n, p) = data.be, data.be.xp, data.x.shape[1:]
    log_p = be.jit(log_normal_log_pvalue, excess, sample.rows, sample.rank)
    # With weights, the count may be as small as a test of this rank allows.
    sizes = ((n if data.weights is None else rank + 2, rank) for rank in range(1, p + 1))
    if not any(log_normal_fails(*size) for size in sizes):
        return log_p  # by the shape alone, so that a traced call has no callback
    rows = xp.floor(sample.rows + 0.5)
    fails = log_normal_fails(rows, sample.rank)
    if be.any(fails) is False:
        return log_p
    return xp.where(fails, call_on_vectors(be, _fixed_tail, excess, rows, sample.rank), log_p)


def _fixed_tail(excess: Array, rows: Array, rank: Array) -> Array:
    """The log p-value by the fixed normal samples, where the log-normal law fails."""
    result, fails = np.zeros_like(excess), log_normal_fails(rows, rank)
    for n, p in np.unique(np.c_[rows[fails], rank[fails]], axis=0).astype(int).tolist():
        mine = (rows == n) & (rank == p)
        result[mine] = np.log(_tail(_fixed_null(n, p), excess[mine], 0.0, two_sided=False))
    return result


@cache
def _fixed_null(n: int, rank: int) -> Array:
    return _null_statistics(HOST, _excess, np.array([n, rank]), _SAMPLES, lambda _: None)[:, 0]


def _simulated(
    data: DataSets,
    sample: _Sample,
    found: Array,
    statistics: Callable[..., Array],
    two_sided: tuple[bool, ...],
    n_resamples: int,
    rng: Any,
    progress: bool | None,
) -> Array:
    """Log p-values for the ``(b, s)`` statistics that were `found`, from normal samples.

    The shape of those samples depends on values, so they are made outside any trace, from a seed
    that `rng` gives. The law of an invariant statistic depends on nothing but that shape.
    """
    be, xp = data.be, data.be.xp
    slack = 256 * precision(be, found).eps
    fractional = xp.abs(sample.rows - xp.round(sample.rows)) > slack * sample.rows
    require(
        be,
        data.unflatten(fractional),
        lambda at: (
            f"`weights` do not sum to a whole number{in_data_set(at)}, so no sample of that size "
            "can be simulated. Use whole frequencies, or n_resamples=0."
        ),
    )
    seed = read_rng(be, rng, found).normal((2,), xp.float32)
    simulator = HOST if be.compiles else be
    shown = False if be.is_traced(found) else progress

    def pvalues(*arrays: Array) -> Array:
        value, which, *keys = np.broadcast_arrays(*arrays)
        table = np.stack([key.ravel() for key in keys], axis=-1)
        laws, law_of = np.unique(table, axis=0, return_inverse=True)
        result, wanted = np.full(value.shape, np.nan), np.flatnonzero(laws[:, 1] > 0)
        with progress_bar(n_resamples * len(wanted), shown, "samples") as bar:
            for law in wanted:
                null = _null_statistics(simulator, statistics, laws[law], n_resamples, bar.update)
                for at, both in enumerate(two_sided):
                    mine = (law_of.reshape(value.shape) == law) & (which == at)
                    result[mine] = _tail(null[:, at], value[mine], slack, two_sided=both)
        return np.log(result)

    rank = xp.where(sample.untestable | fractional, 0.0, sample.rank)[:, None]
    which = xp.astype(be.arange(len(two_sided)), found.dtype)
    return be.call_on_host(
        pvalues, found, which, xp.round(sample.rows)[:, None], rank, seed[0], seed[1]
    )


def _null_statistics(
    be: Backend,
    statistics: Callable[..., Array],
    law: Array,
    n_resamples: int,
    advance: Callable[[int], Any],
) -> Array:
    """The statistics of normal samples, each column sorted. `law` is n, the rank and any seed."""
    n, rank = map(int, law[:2])
    draws = be.draws([n, rank, *law[2:].astype(np.float32).view(np.uint32).tolist()])
    dtype = be.float_type(64)
    at_once = max(min(2**20 // (n * rank), 64 * be.block_size // (n * n)), 1)
    found = []
    with be.context():
        for start in range(0, n_resamples, at_once):
            b = min(at_once, n_resamples - start)
            x = draws.normal((b, n, rank), dtype)
            z = basis(be, x, None, tolerance=tolerance_for(be, dtype, None), follow="any").z
            sizes = (be.full((b,), size, dtype) for size in (n, rank))
            found.append(be.to_numpy(statistics(be, z, None, *sizes)))
            advance(b)
    return np.sort(np.concatenate(found), axis=0)


def _tail(null: Array, values: Array, slack: float, *, two_sided: bool) -> Array:
    """``(1 + hits) / (1 + samples)``, where a tie up to rounding is a hit."""
    margin = slack * np.abs(values)
    hits = 1 + len(null) - np.searchsorted(null, values - margin)
    if two_sided:
        hits = 2 * np.minimum(hits, 1 + np.searchsorted(null, values + margin, side="right"))
    return np.minimum(hits / (1 + len(null)), 1)
