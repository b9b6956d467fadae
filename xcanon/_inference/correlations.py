"""Canonical correlations: the cosines of the angles between two data sets' canonical forms."""

import math
from dataclasses import replace
from typing import Any

from .._backend import Array, Backend, Record, Tree, staged, static
from .._core.covariance import cholesky
from .._core.factor import factor, orthonormal
from .._core.frame import Frame, apply, centred, reciprocal
from .._core.regression import at_most_one, products
from .._core.tolerances import Tolerance
from .._core.wide_ridge import fit_wide, is_wide
from .._inputs.checks import NanPolicy, check_memory
from .._inputs.data import DataSets
from .._inputs.rows import mark
from .._inputs.tables import Columns
from .._inputs.to_table import Library, to_table
from .angles import leading_sign, principal_axes, roots
from .arguments import (
    as_count,
    cleared,
    for_each,
    read_beside,
    read_side,
    receive_data,
    warn_saturated,
)
from .criteria import Dimensions, Score, log_pvalue


class CanonicalCorrelations(Record):
    """The outcome of `canonical_correlations`, with ``m = min(p_x, p_y)`` pairs of variates.

    Pairs beyond the smaller rank do not exist: they have correlation 0, weights 0 and p-value NaN.

    Attributes
    ----------
    correlations : array, shape (..., m)
        Descending.
    x_weights, y_weights : array, shapes (..., p_x, m) and (..., p_y, m)
        ``(x - mean) @ x_weights`` has uncorrelated columns of unit variance (divisor n - 1), and
        likewise for `y`. The first variable of `x` that is correlated with a variate is
        positively so. With a ridge, variances and correlations include it.
    pvalues, log_pvalues : array, shape (..., m)
        Entry j tests that the correlations from the j-th on are all 0, by Wilks's Λ and Rao's F.
        They are NaN with a ridge, which has no such law.
    x_rank, y_rank : array, shape (...)
        -1 for invalid input. With a ridge, the number of variables that are not constant.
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
    x_columns: Columns | None = static(default=None)
    y_columns: Columns | None = static(default=None)

    def to_table(self, library: Library = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table, with a row for each pair of variates."""
        tests = {"pvalue": self.pvalues, "log_pvalue": self.log_pvalues}
        return to_table(library, {"correlation": self.correlations, **tests}, pair=None)


def canonical_correlations(
    x: Any,
    y: Any,
    *,
    ridge: float = 0.0,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> CanonicalCorrelations:
    """The most correlated combinations of two sets of variables on the same individuals.

    The correlations are the singular values of ``W_x.mT @ W_y``, and so are unchanged by an
    affine map of either set.

    Parameters
    ----------
    x, y : array, shapes (..., n, p_x) and (..., n, p_y)
    ridge : float
        Multiplies each variance, in both sets, by ``1 + ridge``. Wide data need one.
    weights, rtol, nan_policy
        As for `canonical_form`. A row that is missing from either set is missing from both.

    Returns
    -------
    CanonicalCorrelations

    Warns
    -----
    SaturatedWarning
        If the ranks add up to more than n - 1. Some correlations are then 1 whatever the data,
        and the p-values are NaN.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> y = [[1, 0], [2, 5], [2, 1], [3, 3], [5, 2], [8, 4], [7, 0], [6, 6]]
    >>> xc.canonical_correlations(x, y).correlations.round(2)
    array([0.95, 0.42])
    """
    first, second = receive_data(x, "x"), receive_data(y, "y")
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(
            f"`x` and `y` must hold the same individuals, and have {first.shape[-2]} and "
            f"{second.shape[-2]} rows. Put individuals in rows and variables in columns."
        )
    data = read_beside(
        first,
        {"y": second},
        {"y": second.shape[:-2]},
        weights=weights,
        rtol=rtol,
        nan_policy=nan_policy,
        ridge=ridge,
    )
    be = data.be
    fewer, more = sorted((first.shape[-1], second.shape[-1]))
    remedy = "Select fewer variables in one of the two sets."
    check_memory(be, data.x, (*data.batch, more, fewer), "The weights", remedy)
    with be.context():
        other = read_side(data, second, "y", rtol, ridge)
        count = data.require_spread()[:, 0, 0] + 1
        tables = ((data.x, data.tolerance), (for_each(data, other.values), other.tolerance))
        frames = [_frame(data, *table) for table in tables]
        data.settle(frames[0].rank, saturation=False)
        sides = [_side(data, table[0], frame) for table, frame in zip(tables, frames, strict=True)]
        *fields, saturated = _correlate(
            be, sides[0], sides[1], data.weights, count, pairs=fewer, tested=data.ridge is None
        )
        warn_saturated(be, mark(be, saturated, data.invalid, False), "the p-values are NaN")
        found = CanonicalCorrelations(
            *(data.unflatten(mark(be, field, data.invalid)) for field in fields),
            *(data.unflatten(data.marked_rank(frame.rank)) for frame in frames),
        )
        return replace(found, x_columns=data.columns, y_columns=second.columns)


def _frame(data: DataSets, x: Array, tolerance: Tolerance) -> Frame:
    be = data.be
    if data.ridge is None or not is_wide(*x.shape[1:]):
        return factor(be, x, data.weights, data.ridge, tolerance=tolerance)
    frame, _ = fit_wide(be, x, data.weights, data.ridge, tolerance=tolerance)
    per_length = reciprocal(be, frame.length, frame.length > 0)
    unit = data.without_absent(cleared(data, centred(be, x, frame) * per_length))
    # With a ridge the best weights are combinations of the rows, so n directions hold them.
    span = orthonormal(be, be.xp.where(be.xp.isfinite(unit), unit, 0.0).mT, Tolerance(0.0))[0]
    reduced = unit @ span
    gram = products(be, reduced, reduced, data.weights)
    upper, inverse = cholesky(be, gram + data.ridge * be.eye(gram.shape[-1], gram.dtype))
    return frame._replace(
        transform=per_length.mT * (span @ inverse), loadings=upper @ span.mT * frame.length
    )


def _side(data: DataSets, x: Array, frame: Frame) -> Tree:
    """One set's basis, the map to it from the variables, and their correlations with it."""
    be = data.be
    scalings = frame.transform if frame.scale is None else frame.scale.mT * frame.transform
    structure = (frame.loadings * reciprocal(be, frame.length, frame.length > 0)).mT
    z = data.without_absent(apply(be, x, frame, frame.transform))
    return cleared(data, z), cleared(data, scalings), structure


@staged
def _correlate(
    be: Backend, x: Tree, y: Tree, weights: Array | None, count: Array, *, pairs: int, tested: bool
) -> Tree:
    xp = be.xp
    (zx, x_scalings, structure), (zy, y_scalings, _) = x, y
    live = [xp.any(scalings != 0, axis=1) for scalings in (x_scalings, y_scalings)]
    left, cosines, right = principal_axes(be, products(be, zx, zy, weights), *live)
    scale = leading_sign(be, structure @ left) * xp.sqrt(count - 1)[:, None, None]

    log_p, saturated = xp.full_like(cosines, math.nan), xp.zeros_like(count, dtype=xp.bool)
    if tested:
        p, q = (as_count(be, flags, count.dtype)[:, None] for flags in live)
        saturated = (p + q > count[:, None] - 1)[:, 0] & (p * q > 0)[:, 0]
        terms = xp.flip(xp.log1p(roots(be, *be.constant((zx, zy, weights)))), axis=-1)
        score = Score(xp.flip(xp.cumulative_sum(terms, axis=-1), axis=-1))
        before = xp.astype(be.arange(cosines.shape[-1]), count.dtype)
        size = Dimensions(p - before, q - before, count[:, None] - 1 - q)
        exists = (before < xp.minimum(p, q)) & ~saturated[:, None]
        log_p = xp.where(exists, log_pvalue(be, "wilks", score, size), math.nan)

    def padded(array: Array, value: float) -> Array:
        filler = be.full((*array.shape[:-1], pairs - array.shape[-1]), value, array.dtype)
        return xp.concat([array, filler], axis=-1)

    return (
        padded(at_most_one(be, cosines), 0.0),
        padded(x_scalings @ left * scale, 0.0),
        padded(y_scalings @ right * scale, 0.0),
        padded(xp.exp(log_p), math.nan),
        padded(log_p, math.nan),
        saturated,
    )
