"""The p-values of the tests of normality that come from simulated normal samples."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._backend import HOST, Array, Backend
from .._core.basis import basis
from .._core.tolerances import precision
from .._inputs.checks import in_data_set, read_rng, require, tolerance_for
from .._inputs.datasets import DataSets
from .._inputs.progress import progress_bar
from .normality_laws import log_normal_fails
from .normality_statistics import henze_zirkler_excess

_SAMPLES = 9999
"""Normal samples that stand for the Henze-Zirkler law where the log-normal one fails."""


def fixed_log_pvalue(excess: Array, rows: Array, rank: Array) -> Array:
    """The log p-value by the fixed normal samples, where the log-normal law fails."""
    result, fails = np.zeros_like(excess), log_normal_fails(rows, rank)
    for n, p in np.unique(np.c_[rows[fails], rank[fails]], axis=0).astype(int).tolist():
        mine = (rows == n) & (rank == p)
        result[mine] = np.log(_tail(_fixed_null(n, p), excess[mine], 0.0, two_sided=False))
    return result


@cache
def _fixed_null(n: int, rank: int) -> Array:
    return _null_statistics(
        HOST, henze_zirkler_excess, np.array([n, rank]), _SAMPLES, lambda _: None
    )[:, 0]


def simulated_log_pvalues(
    data: DataSets,
    rows: Array,
    rank: Array,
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
    A data set of `rank` 0 gets NaN.
    """
    be, xp = data.be, data.be.xp
    slack = 256 * precision(be, found).eps
    fractional = xp.abs(rows - xp.round(rows)) > slack * rows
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

    rank = xp.where(fractional, 0.0, rank)[:, None]
    which = xp.astype(be.arange(len(two_sided)), found.dtype)
    return be.call_on_host(pvalues, found, which, xp.round(rows)[:, None], rank, seed[0], seed[1])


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
