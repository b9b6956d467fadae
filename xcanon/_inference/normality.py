"""Affine invariant tests of multivariate normality."""

from typing import Any, NamedTuple

from .._backend import Array, Backend, Tree, jit, replayed
from .._core.basis import basis
from .._core.special.on_host import call_on_vectors
from .._core.special.tails import chi2_log_tail
from .._inputs.checks import NanPolicy, mark
from .._inputs.datasets import DataSets, SaturatedWarning, warn
from .._inputs.dispatch import entry_point
from .._inputs.read_data import read_data
from .._inputs.to_table import Tabular
from .arguments import check_resampling, cleared, warn_saturated
from .normality_laws import (
    has_no_power,
    kurtosis_log_pvalue,
    log_normal_fails,
    log_normal_log_pvalue,
)
from .normality_simulation import fixed_log_pvalue, simulated_log_pvalues
from .normality_statistics import henze_zirkler_excess, skewness_and_kurtosis


class Mardia(Tabular):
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


class HenzeZirkler(Tabular):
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
    found = skewness_and_kurtosis(be, sample.z, data.weights, sample.rows, sample.rank)
    if n_resamples:
        observed = data, *sample.sizes(be), found, skewness_and_kurtosis, (False, True)
        log_p = simulated_log_pvalues(*observed, n_resamples, rng, progress)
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
    rng, progress, weights, rtol, nan_policy
        As for `mardia`.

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
    excess = henze_zirkler_excess(be, sample.z, data.weights, sample.rows, sample.rank)
    powerless = has_no_power(be, sample.rows, sample.rank) & ~sample.untestable
    if be.any(powerless):
        warn(
            "With so many variables the Henze-Zirkler statistic barely depends on the law of "
            "the data, so its p-value is NaN. Use `mardia`, or fewer variables.",
            SaturatedWarning,
        )
    tested = _as_untestable(be, sample, powerless)
    if n_resamples:
        observed = data, *tested.sizes(be), excess, henze_zirkler_excess, (False,)
        log_p = simulated_log_pvalues(*observed, n_resamples, rng, progress)[:, 0]
    else:
        log_p = _excess_tail(data, excess[:, 0], tested)
    log_p = mark(be, log_p, powerless)
    return HenzeZirkler(*_marked(data, sample, [1 + excess[:, 0], be.xp.exp(log_p), log_p]))


class _Sample(NamedTuple):
    z: Array  # (b, n, k): an orthonormal basis of the centred data
    rows: Array  # (b,): the count, as a float; a harmless stand-in if untestable
    rank: Array  # (b,), likewise
    true_rank: Array
    untestable: Array

    def sizes(self, be: Backend) -> tuple[Array, Array]:
        """The rows and the rank to simulate, which is 0 where there is no test."""
        return self.rows, be.xp.where(self.untestable, 0.0, self.rank)


def _sample(data: DataSets) -> _Sample:
    be, (b, _, p) = data.be, data.x.shape
    z, rank, _ = basis(be, data.x, data.weights, tolerance=data.tolerance, follow="any")
    data.validate_rank(rank, saturation=False)
    rank = data.marked_rank(be.full((b,), p) if rank is None else rank)
    sample, saturated = _with_sizes(be, cleared(data, data.without_absent(z)), data.count, rank)
    warn_saturated(be, saturated)
    return sample


@replayed
def _with_sizes(be: Backend, z: Array, count: Array, rank: Array) -> tuple[_Sample, Array]:
    """The sample, and flags for the data sets that are saturated."""
    count, dimensions = count[:, 0, 0], be.xp.astype(rank, z.dtype)
    saturated = (rank > 0) & (dimensions > count - 1.5)
    untestable = saturated | (rank <= 0)
    sample = _Sample(z, count, dimensions, rank, untestable)
    return _as_untestable(be, sample, untestable), saturated


@replayed
def _as_untestable(be: Backend, sample: _Sample, flags: Array) -> _Sample:
    """Mark data sets as untestable, and give them sizes at which every law is finite."""
    rows, rank = be.xp.where(flags, 3.0, sample.rows), be.xp.where(flags, 1.0, sample.rank)
    return sample._replace(rows=rows, rank=rank, untestable=sample.untestable | flags)


def _marked(data: DataSets, sample: _Sample, fields: list[Array]) -> Tree:
    marked = mark(data.be, tuple(fields), sample.untestable)
    return data.finish((*marked, sample.true_rank, data.count[:, 0, 0]))


@jit
def _moment_tails(be: Backend, found: Array, count: Array, rank: Array) -> Array:
    skew = chi2_log_tail(be, count * found[:, 0] / 6, rank * (rank + 1) * (rank + 2) / 6)
    kurtosis = kurtosis_log_pvalue(be, found[:, 1], count, rank)
    return be.xp.stack([skew, kurtosis], axis=-1)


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
    return xp.where(fails, call_on_vectors(be, fixed_log_pvalue, excess, rows, sample.rank), log_p)
