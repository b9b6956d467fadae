"""Canonical correlations: the cosines of the angles between two data sets' canonical forms."""

import math
from typing import Any

import numpy as np

from .._backend import Array, Backend, Tree, jit, static
from .._core.shrinkage import diagonal_to_add
from .._inputs.arrays import Received
from .._inputs.checks import (
    NanPolicy,
    RidgeOption,
    broadcast_batches,
    check_memory,
    is_auto,
    mark,
)
from .._inputs.datasets import DataSets
from .._inputs.diagonal import read_diagonal
from .._inputs.dispatch import entry_point
from .._inputs.paired import aligned, broadcast_sets, may_share, read_second, receive_two
from .._inputs.read_data import read_data
from .._inputs.tables import Columns
from .._inputs.to_table import Tabular
from .._inputs.wider_tables import decorrelated
from .arguments import warn_saturated
from .hypothesis.criteria import Dimensions, Score, log_pvalue
from .hypothesis.terms import side_by_side
from .variates import Tables, Variates, variates


class CanonicalCorrelations(Tabular):
    """The outcome of `canonical_correlations`, with ``m = min(p_x, p_y, n - 1)`` pairs of variates.

    Pairs beyond the smaller rank of the two data sets do not exist, with a ridge either: they have
    correlation 0, weights 0 and p-value NaN.

    Attributes
    ----------
    correlations : array, shape (..., m)
        Descending.
    x_weights, y_weights : array, shapes (..., p_x, m) and (..., p_y, m)
        ``(x - mean) @ x_weights`` has uncorrelated columns of unit variance (divisor n - 1), and
        likewise for `y`. The first variable of `x` that is correlated with a variate is
        positively so. With a ridge, variances and correlations include it.
    pvalues, log_pvalues : array, shape (..., m)
        Entry j tests that the correlations from the j-th on are all 0, by Wilks's Λ and the law
        that `manova` gives it. They are NaN with a ridge, which has no such law.
    x_rank, y_rank : array, shape (...)
        -1 for invalid input. With a ridge, the number of variables that are not constant.
    shrinkage : array, shape (...)
        The share by which ``ridge="auto"`` shrank the correlations; else 0.
    x_columns, y_columns : tuple or None
        The names of a table's columns, one for each row of its weights.
    """

    correlations: Array
    x_weights: Array
    y_weights: Array
    pvalues: Array
    log_pvalues: Array
    x_rank: Array
    y_rank: Array
    shrinkage: Array
    x_columns: Columns | None = static(default=None)
    y_columns: Columns | None = static(default=None)

    def _columns(self) -> dict[str, Array]:
        tests = {"pvalue": self.pvalues, "log_pvalue": self.log_pvalues}
        return {"correlation": self.correlations, **tests}

    def _axes(self) -> dict[str, Any]:
        return {"pair": None}


@entry_point("x y weights", copies=2, matrices=2)
def canonical_correlations(
    x: Any,
    y: Any,
    *,
    ridge: RidgeOption = 0.0,
    reg_covar: float = 0.0,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> CanonicalCorrelations:
    """The most correlated combinations of two sets of variables on the same individuals.

    Parameters
    ----------
    x, y : array, shapes (..., n, p_x) and (..., n, p_y)
    ridge : float or "auto"
        A number multiplies each variance, in both sets, by ``1 + ridge``. "auto" keeps the
        variances, and shrinks all correlations, within and between the sets, by Ledoit and Wolf's
        share for the two side by side. Wide data need a ridge.
    reg_covar : float
        A variance in the units of the data, added to every variance of both sets after any ridge.
        What is said here of a ridge holds for it too.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.
        A row that is missing from either set is missing from both.

    Returns
    -------
    CanonicalCorrelations

    Warns
    -----
    SaturatedWarning
        If the ranks add up to more than n - 1. Some correlations are then 1 whatever the data,
        and the p-values are NaN.

    Notes
    -----
    The correlations are the singular values of ``W_x.mT @ W_y``, for the canonical forms of the two
    sets. Without a ridge they are unchanged by an affine map of either set.

    References
    ----------
    Hotelling (1936). *Biometrika* 28, 321-377.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> y = [[1, 0], [2, 5], [2, 1], [3, 3], [5, 2], [8, 4], [7, 0], [6, 6]]
    >>> xc.canonical_correlations(x, y).correlations.round(2)
    array([0.95, 0.42])
    """
    options: Tree = {"ridge": ridge, "reg_covar": reg_covar, "rtol": rtol}
    be, dtype, first, second = receive_two(weights, x=x, y=y)
    read_diagonal(be, 0.0, reg_covar, dtype, None)  # with two tables, it must be one number
    data = read_data(first, weights=weights, nan_policy=nan_policy, on=(be, dtype), **options)
    batch = broadcast_batches(x=data.batch, y=second.shape[:-2])
    shared = not is_auto(ridge) and may_share(data, batch, weights, second)
    data = broadcast_sets(data, batch, shared=shared)
    n, widths = first.shape[-2], (first.shape[-1], second.shape[-1])
    b, pairs = math.prod(batch), min(*widths, n - 1)
    remedy = "Select fewer variables, or pass a part of the batch at a time."
    check_memory(be, data.x, (*batch, sum(widths), pairs), "The weights", remedy)
    to_new = None
    if data.ridge is None:  # a ridge is not invariant, and has no small directions to lose
        (second,), to_new = decorrelated(data, [second], rtol)
    other = _read_y(data, second, options)
    data.require_two_rows()
    other = broadcast_sets(other, batch, shared=shared)
    tables = Tables(data.x, other.x, data.weights, *_diagonal_of_both(data, other))
    tolerances, share = (data.tolerance, other.tolerance), tables.share
    found, regular = variates(be, tables, tolerances=tolerances, pairs=pairs)
    if not regular:
        data.validate_rank(found.ranks[0], saturation=False)
        other.validate_rank(found.ranks[1], saturation=False)
        data.invalidate(other.invalid)
    ranks = found.ranks

    if found.odds is None:
        tests = [be.full((b, pairs), math.nan, dtype) for _ in range(2)]
    elif regular and data.weights is None:
        tests = _test_at_full_rank(be, found, n=n, p=widths[0], q=widths[1])
    else:
        *tests, saturated = _test(be, found, ranks, data.count[:, 0, :])
        warn_saturated(be, mark(be, saturated, data.invalid, False), "the p-values are NaN")
    share = be.full((b,), 0.0, dtype) if share is None else share[:, 0, 0]
    cosines, x_weights, y_weights, *rest = data.finish((*found[:3], *tests, *ranks, share))
    y_weights = y_weights if to_new is None else to_new @ y_weights
    fields = (cosines, x_weights, y_weights, *rest, data.columns, second.columns)
    return CanonicalCorrelations(*fields)


def _read_y(data: DataSets, y: Received, options: dict[str, Any]) -> DataSets:
    """Unless rows may be left out, its rank shows any value that is not finite, at no cost."""
    if data.weights is not None or data.nan_policy == "omit":
        return aligned(data, read_second(data, y, "y", **options))
    on = data.be, data.x.dtype
    return read_data(y, weights=None, nan_policy=data.nan_policy, name="y", on=on, **options)


def _diagonal_of_both(x: DataSets, y: DataSets) -> tuple[Any, Array | None]:
    """With a share for each set alone, the whole would be no covariance: correlations exceed 1."""
    if x.ridge is None:
        return None, None
    both = x.be.xp.concat([x.x, y.x], axis=2) if is_auto(x.ridge) else None
    tolerance = side_by_side((x.x, x.tolerance), (y.x, y.tolerance))
    return diagonal_to_add(x.be, both, x.weights, x.ridge, tolerance)


def _scores(be: Backend, found: Variates) -> Array:
    """``-log Λ`` for the correlations from each one on."""
    xp, cosines, odds = be.xp, found.correlations, found.odds
    terms = xp.log1p(odds)
    if be.differentiable:  # this is 0, and has the derivatives of -log(1 - cosines²)
        change = cosines * cosines - be.stop_gradient(cosines * cosines)
        terms = terms - xp.log1p(-change * xp.where(xp.isfinite(odds), 1 + odds, 0.0))
    return xp.flip(xp.cumulative_sum(xp.flip(terms, axis=-1), axis=-1), axis=-1)


@jit
def _test_at_full_rank(be: Backend, found: Variates, *, n: int, p: int, q: int) -> Tree:
    """The p-values and their logarithms, where the whole batch shares the degrees of freedom."""
    before = np.arange(min(p, q), dtype=f"float{be.xp.finfo(found.odds.dtype).bits}")
    size = Dimensions(p - before, q - before, np.full_like(before, n - 1 - q))
    log_p = log_pvalue(be, "wilks", Score(_scores(be, found)), size)
    return be.xp.exp(log_p), log_p


@jit
def _test(be: Backend, found: Variates, ranks: Tree, count: Array) -> Tree:
    """The same for any ranks and counts ``(b, 1)``, then flags for where the rows are too few."""
    xp, score = be.xp, _scores(be, found)
    p, q = (xp.astype(rank, count.dtype)[:, None] for rank in ranks)
    saturated = (p + q > count - 1) & (p > 0) & (q > 0)
    before = xp.astype(be.arange(score.shape[-1]), count.dtype)
    exists = (before < xp.minimum(p, q)) & ~saturated
    # A test that does not exist gets harmless numbers, which put no NaN in a gradient.
    size = (xp.where(exists, own, 1.0) for own in (p - before, q - before, count - 1 - q))
    perfect = xp.isinf(score)  # and so does a correlation of 1
    score = xp.where(exists & ~perfect, score, 1.0)
    log_p = xp.where(perfect, -math.inf, log_pvalue(be, "wilks", Score(score), Dimensions(*size)))
    return *(xp.where(exists, own, math.nan) for own in (xp.exp(log_p), log_p)), saturated[:, 0]
