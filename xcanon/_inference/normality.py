"""Affine invariant tests of multivariate normality."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, Record, Tree, staged
from .._core.basis import basis
from .._core.moments import or_ones
from .._core.tails import chi2_log_tail, normal_log_tail
from .._core.tolerances import precision
from .._inputs.checks import NanPolicy, in_data_set, read_rng, require, tolerance_for
from .._inputs.data import DataSets, read_data
from .._inputs.progress import progress_bar
from .._inputs.rows import mark
from .._inputs.to_table import Library, fields_of, to_table
from .angles import products
from .arguments import check_resampling, cleared, warn_saturated
from .pair_sums import pair_sum


class Mardia(Record):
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

    def to_table(self, library: Library = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table, with a row for each data set."""
        return to_table(library, fields_of(self))


class HenzeZirkler(Record):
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

    def to_table(self, library: Library = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table, with a row for each data set."""
        return to_table(library, fields_of(self))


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
        With 0, p-values come from the laws for large n: χ² for ``n * skewness / 6``, and normal
        for the kurtosis, which rejects far too often unless n is well above p². Otherwise they
        come from this many normal samples of the same size and rank, which is exact for any n.
        Data sets that agree in both share one simulation.
    rng, progress
        As for `manova`.
    weights, rtol, nan_policy
        As for `canonical_form`. To be simulated, weights must sum to a whole number; under a
        trace others give NaN p-values.

    Returns
    -------
    Mardia
        With NaN for a data set that is constant or saturated.

    Warns
    -----
    SaturatedWarning
        At rank n - 1, where the statistics do not depend on the data.

    Examples
    --------
    >>> x = np.random.default_rng(0).exponential(size=(100, 2))
    >>> print(xc.mardia(x).skewness_pvalue < 1e-6)
    True
    >>> print(xc.mardia(x, n_resamples=99, rng=0).skewness_pvalue.round(3))
    0.01
    """
    n_resamples = check_resampling(n_resamples, progress)
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy)
    be, xp = data.be, data.be.xp
    with be.context():
        sample = _sample(data)
        found = _moments(be, sample.z, data.weights, sample.rows, sample.rank)
        if n_resamples:
            sides = (False, True)
            log_p = _simulated(data, sample, found, _moments, sides, n_resamples, rng, progress)
        else:
            log_p = _moment_tails(be, found, sample.rows, sample.rank)
        fields = [array[:, at] for array in (found, xp.exp(log_p), log_p) for at in (0, 1)]
        return Mardia(*_marked(data, sample, fields))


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
    """The Henze-Zirkler test of normality, consistent against any departure. Affine invariant.

    The statistic is a distance between the characteristic functions of the whitened data and of
    the normal law, with the usual smoothing ``β = ((2 * rank + 1) * n / 4) ** (1 / (rank + 4)) /
    √2``. It takes time quadratic in n, and memory linear in n. Without `n_resamples` the p-value
    comes from a log-normal approximation. Arguments and warnings are as for `mardia`.

    Returns
    -------
    HenzeZirkler

    Examples
    --------
    >>> x = np.random.default_rng(0).exponential(size=(100, 2))
    >>> bool(xc.henze_zirkler(x).pvalue < 1e-6)
    True
    """
    n_resamples = check_resampling(n_resamples, progress)
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy)
    be = data.be
    with be.context():
        sample = _sample(data)
        excess = _excess(be, sample.z, data.weights, sample.rows, sample.rank)
        if n_resamples:
            log_p = _simulated(data, sample, excess, _excess, (False,), n_resamples, rng, progress)
        else:
            sizes = (sample.rows[:, None], sample.rank[:, None])
            log_p = normal_log_tail(be, be.call_on_host(_log_normal_deviate, excess, *sizes))
        fields = [1 + excess[:, 0], be.xp.exp(log_p[:, 0]), log_p[:, 0]]
        return HenzeZirkler(*_marked(data, sample, fields))


class _Sample(NamedTuple):
    z: Array
    rows: Array  # (b,); these two are floats, and safe to divide by
    rank: Array
    true_rank: Array
    untestable: Array


def _sample(data: DataSets) -> _Sample:
    be, xp = data.be, data.be.xp
    b, _, p = data.x.shape
    z, rank, _ = basis(be, data.x, data.weights, tolerance=data.tolerance, follow="any")
    data.settle(rank, saturation=False)
    rank = data.marked_rank(be.full((b,), p) if rank is None else rank)
    count, dimensions = data.count[:, 0, 0], xp.astype(rank, z.dtype)
    saturated = (rank > 0) & (dimensions > count - 1.5)
    warn_saturated(be, saturated)
    untestable = saturated | (rank <= 0)
    count, dimensions = (xp.where(untestable, 1.0, value) for value in (count, dimensions))
    return _Sample(cleared(data, data.without_absent(z)), count, dimensions, rank, untestable)


def _marked(data: DataSets, sample: _Sample, fields: list[Array]) -> list[Array]:
    count = mark(data.be, data.count[:, 0, 0], data.invalid)
    marked = [mark(data.be, field, sample.untestable) for field in fields]
    return [data.unflatten(field) for field in (*marked, sample.true_rank, count)]


@staged
def _moments(be: Backend, z: Array, weights: Array | None, count: Array, rank: Array) -> Array:
    """Skewness and kurtosis, ``(b, 2)``."""
    xp = be.xp
    _, n, k = z.shape

    def moments(z: Array, weights: Array | None) -> Array:
        w, leverage = or_ones(be, weights, z), be.squares(z)[:, :, None]

        def third_moments(axis: Array) -> Array:
            slab = products(be, z * z[:, :, axis][:, :, None], z, weights)
            return xp.sum(be.squares(slab), axis=-1)

        if k * k <= n:
            cubes = xp.sum(be.map_range(third_moments, k), axis=-1)
        else:
            cubes = pair_sum(be, lambda entry: entry * entry * entry, z, z, w)
            cubes = cubes + products(be, w * leverage, leverage * leverage, weights)[:, 0, 0]
        return xp.stack([cubes, products(be, leverage, leverage, weights)[:, 0, 0]], axis=-1)

    return count[:, None] * be.map_blocks(moments, (z, weights), cost=n * k // 2)


@staged
def _moment_tails(be: Backend, found: Array, count: Array, rank: Array) -> Array:
    xp = be.xp
    skew = chi2_log_tail(be, count * found[:, 0] / 6, rank * (rank + 1) * (rank + 2) / 6)
    expected = rank * (rank + 2)
    deviate = xp.abs(found[:, 1] - expected) / xp.sqrt(8 * expected / count)
    return xp.stack([skew, normal_log_tail(be, deviate) + math.log(2)], axis=-1)


def _smoothing(count: Array, rank: Array) -> Array:
    """β²."""
    return ((2 * rank + 1) * count / 4) ** (2 / (rank + 4)) / 2


@staged
def _excess(be: Backend, z: Array, weights: Array | None, count: Array, rank: Array) -> Array:
    """The Henze-Zirkler statistic less 1, ``(b, 1)``.

    Each row paired with itself gives that 1. In many dimensions the rest is so small that adding
    them would round it away.
    """
    xp = be.xp
    beta = _smoothing(count, rank)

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


def _log_normal_deviate(excess: Array, count: Array, p: Array) -> Array:
    """The normal deviate under the log-normal law with Henze and Zirkler's mean and variance."""
    xp, b = HOST.xp, _smoothing(count, p)
    a, w = 1 + 2 * b, (1 + b) * (1 + 3 * b)
    with HOST.context():
        shortfall = a ** (-p / 2) * (1 + p * b / a + p * (p + 2) * b**2 / (2 * a**2))
        variance = (
            2 * (1 + 4 * b) ** (-p / 2)
            + 2 * a**-p * (1 + 2 * p * b**2 / a**2 + 3 * p * (p + 2) * b**4 / (4 * a**4))
            - 4 * w ** (-p / 2) * (1 + 3 * p * b**2 / (2 * w) + p * (p + 2) * b**4 / (2 * w**2))
        )
        spread = xp.log1p(variance / (1 - shortfall) ** 2)
        centre = xp.log1p(-shortfall) - spread / 2
        return (xp.log1p(xp.maximum(excess, -1)) - centre) / xp.sqrt(spread)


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
    broken = xp.abs(sample.rows - xp.round(sample.rows)) > slack * sample.rows
    require(
        be,
        data.unflatten(broken),
        lambda at: (
            f"`weights` do not sum to a whole number{in_data_set(at)}, so no sample of that size "
            "can be simulated. Use whole frequencies, or n_resamples=0."
        ),
    )
    seed = read_rng(be, rng, found).normal((2,), xp.float32)
    simulator = HOST if be.differentiable else be
    shown = False if be.is_lazy(found) else progress

    def pvalues(*arrays: Array) -> Array:
        value, which, *keys = np.broadcast_arrays(*arrays)
        table = np.stack([key.ravel() for key in keys], axis=-1)
        laws, law_of = np.unique(table, axis=0, return_inverse=True)
        result, wanted = np.full(value.shape, np.nan), np.flatnonzero(laws[:, 1] > 0)
        with progress_bar(n_resamples * len(wanted), shown, "samples") as bar:
            for law in wanted:
                null = _null(simulator, statistics, laws[law], n_resamples, bar)
                for at, both in enumerate(two_sided):
                    mine = (law_of.reshape(value.shape) == law) & (which == at)
                    result[mine] = _tail(null[:, at], value[mine], slack, two_sided=both)
        return np.log(result)

    rank = xp.where(sample.untestable | broken, 0.0, sample.rank)[:, None]
    which = xp.astype(be.arange(len(two_sided)), found.dtype)
    return be.call_on_host(
        pvalues, found, which, xp.round(sample.rows)[:, None], rank, seed[0], seed[1]
    )


def _null(
    be: Backend, statistics: Callable[..., Array], law: Array, n_resamples: int, bar: Any
) -> Array:
    """The statistics of normal samples, each column sorted. `law` is n, the rank and a seed."""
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
            bar.update(b)
    return np.sort(np.concatenate(found), axis=0)


def _tail(null: Array, values: Array, slack: float, *, two_sided: bool) -> Array:
    """``(1 + hits) / (1 + samples)``, where a tie up to rounding is a hit."""
    margin = slack * np.abs(values)
    hits = 1 + len(null) - np.searchsorted(null, values - margin)
    if two_sided:
        hits = 2 * np.minimum(hits, 1 + np.searchsorted(null, values + margin, side="right"))
    return np.minimum(hits / (1 + len(null)), 1)
