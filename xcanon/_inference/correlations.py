"""Canonical correlations: the cosines of the angles between two data sets' canonical forms."""

import math
from typing import Any, NamedTuple

from .._backend import Array, Backend, Record, Tree, jit, static
from .._core.cholesky import cholesky
from .._core.diagonal import Diagonal
from .._core.factor import factor, orthonormal
from .._core.factorization import (
    Factorization,
    Triangular,
    amplification,
    apply,
    column_rounding,
    reciprocal,
    scalings,
)
from .._core.factorize import standardised_wide
from .._core.regression import at_most_one, products
from .._core.relations import factor_for_any_rows
from .._core.shrinkage import numeric, with_variances_kept
from .._core.tolerances import Tolerance
from .._core.wide_ridge import is_wide
from .._inputs.checks import NanPolicy, RidgeOption, broadcast_batches, check_memory, is_auto
from .._inputs.datasets import DataSets, read_data
from .._inputs.diagonal import read_diagonal
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import mark
from .._inputs.paired import aligned, read_second, receive_two, spread_to
from .._inputs.tables import Columns
from .._inputs.to_table import Library, to_table
from .._inputs.wider_tables import decorrelated
from .angles import Axes, leading_sign, principal_axes, project_narrower, roots, weighted
from .arguments import as_count, cleared, warn_saturated
from .linear.criteria import Dimensions, Score, log_pvalue
from .linear.design import side_by_side


class CanonicalCorrelations(Record):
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

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each pair of variates.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> x = np.random.default_rng(0).standard_normal((20, 5))
        >>> len(xc.canonical_correlations(x[:, :2], x[:, 2:]).to_table())
        2
        """
        tests = {"pvalue": self.pvalues, "log_pvalue": self.log_pvalues}
        return to_table(library, {"correlation": self.correlations, **tests}, pair=None)


@entry_point("x y weights")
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
    be, dtype, first, second = receive_two(weights, x=x, y=y)
    options: dict[str, Any] = {"rtol": rtol, "ridge": ridge, "reg_covar": reg_covar}
    read_diagonal(be, 0.0, reg_covar, dtype, None)  # with two tables, it must be one number
    data = read_data(first, weights=weights, nan_policy=nan_policy, on=(be, dtype), **options)
    data = spread_to(data, broadcast_batches(x=data.batch, y=second.shape[:-2]))
    n, widths = first.shape[-2], (first.shape[-1], second.shape[-1])
    pairs = min(*widths, n - 1)
    remedy = "Select fewer variables, or pass a part of the batch at a time."
    check_memory(be, data.x, (*data.batch, sum(widths), pairs), "The weights", remedy)
    to_new = None
    if data.ridge is None:  # a ridge is not invariant, and has no small directions to lose
        (second,), to_new = decorrelated(data, [second], rtol)
    other = aligned(data, read_second(data, second, "y", **options))
    count = data.require_spread()[:, 0, 0] + 1
    tables = (data.x, other.x)
    tolerances = (data.tolerance, other.tolerance)
    chosen, share = _diagonal_of_both(data, tables, tolerances)
    factors = [_factor(data, x, chosen, own) for x, own in zip(tables, tolerances, strict=True)]
    if share is not None:
        factors = [with_variances_kept(be, qr, chosen.ridge) for qr in factors]
    share = count * 0 if share is None else share[:, 0, 0]
    for qr in factors[: 1 if chosen is None else 2]:  # a `reg_covar` may be too small for either
        data.validate_rank(qr.rank, saturation=False)
    sets = tuple(_variables(data, *own) for own in zip(tables, factors, tolerances, strict=True))

    axes = _pairs(be, sets, data.weights, pairs=pairs)
    if chosen is None:
        *tests, saturated = _test(be, sets, data.weights, count, axes.cosines)
        warn_saturated(be, mark(be, saturated, data.invalid, False), "the p-values are NaN")
    else:
        tests = [be.full(axes.cosines.shape, math.nan, count.dtype) for _ in range(2)]
        axes = _within_ranks(be, axes, sets, tables, data.weights, tolerances=tolerances)
    cosines, x_weights, y_weights, *rest = data.finish(
        (*_variates(be, axes, sets, count, share), *tests, *(f.rank for f in factors), share)
    )
    y_weights = y_weights if to_new is None else to_new @ y_weights
    fields = (cosines, x_weights, y_weights, *rest, data.columns, second.columns)
    return CanonicalCorrelations(*fields)


def _diagonal_of_both(data: DataSets, tables: Tree, tolerances: Tree) -> tuple[Any, Array | None]:
    """With a share for each set alone, the whole would be no covariance: correlations exceed 1."""
    both = data.be.xp.concat(tables, axis=2) if is_auto(data.ridge) else None
    tolerance = side_by_side(*zip(tables, tolerances, strict=True))
    return numeric(data.be, both, data.weights, data.ridge, tolerance)


def _factor(
    data: DataSets, x: Array, diagonal: Diagonal | None, tolerance: Tolerance
) -> Factorization:
    be = data.be
    if diagonal is None:
        return factor_for_any_rows(be, x, data.weights, tolerance)
    if is_wide(x.shape[1], x.shape[2], diagonal):
        return _factor_wide(be, x, data.weights, diagonal, tolerance=tolerance)
    return factor(be, x, data.weights, diagonal, tolerance=tolerance)


@jit
def _factor_wide(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal, *, tolerance: Tolerance
) -> Factorization:
    """With a ridge the best weights are combinations of the rows, so n directions hold them."""
    centring, y, ridge, _, rank = standardised_wide(be, x, weights, diagonal, tolerance)
    span = orthonormal(be, y.mT, Tolerance(tolerance.rtol))[0]
    reduced, length = y @ span, centring.length
    upper, inverse = cholesky(be, reduced.mT @ reduced + ridge * be.eye(span.shape[-1], y.dtype))
    transform = (span @ inverse) * reciprocal(be, length, length > 0).mT
    return Factorization(centring, Triangular(transform, upper @ span.mT * length), rank)


class _Variables(NamedTuple):
    """One set of variables."""

    z: Array  # (b, n, k), its basis
    scalings: Array  # (b, p, k), the map to that from the variables
    structure: Array  # (b, p, k), their correlations with it
    live: Array  # (b, k), flags for the columns that are not 0
    noise: Array | None  # (b,), with a ridge: how long `z` can be in a direction that the data lack


def _variables(data: DataSets, x: Array, qr: Factorization, tolerance: Tolerance) -> _Variables:
    be = data.be
    to_basis = cleared(data, scalings(qr))
    structure = (qr.loadings * reciprocal(be, qr.length, qr.length > 0)).mT
    z = cleared(data, data.without_absent(apply(be, x, qr, qr.transform)))
    noise = None if data.ridge is None else _noise(be, be.stop_gradient(qr), tolerance=tolerance)
    return _Variables(z, to_basis, structure, be.xp.any(to_basis != 0, axis=1), noise)


@jit
def _noise(be: Backend, qr: Factorization, *, tolerance: Tolerance) -> Array:
    noise = tolerance.rtol * qr.length + column_rounding(be, qr, tolerance.coarsest())
    return be.xp.sqrt(amplification(be, noise, qr.transform))


@jit
def _pairs(be: Backend, sets: Tree, weights: Array | None, *, pairs: int) -> Axes:
    xp, (x, y) = be.xp, sets
    most = xp.minimum(xp.count_nonzero(x.live, axis=-1), xp.count_nonzero(y.live, axis=-1))
    wanted = be.arange(pairs) < most[:, None]
    return principal_axes(be, products(be, x.z, y.z, weights), x.live, y.live, wanted)


def _within_ranks(
    be: Backend, axes: Axes, sets: Tree, tables: Tree, weights: Array | None, *, tolerances: Tree
) -> Axes:
    """Drop the pairs that are only rounding. A ridge hides the ranks, so find them if needed."""
    xp, (b, m) = be.xp, axes.cosines.shape
    cosines, exists = be.stop_gradient(axes.cosines), xp.any(axes.left != 0, axis=1)
    noise = (sets[0].noise + sets[1].noise)[:, None] * (1 + cosines[:, :1])
    needs_fallback = xp.any(exists & (cosines <= noise), axis=1)
    if be.any(needs_fallback) is False:
        return axes
    arrays = be.stop_gradient((*tables, weights))
    most = be.recompute_where(
        needs_fallback, be.full((b,), m), _smaller_rank, arrays, tolerances=tolerances
    )
    kept = (be.arange(m) < most[:, None])[:, None, :]
    left, right = (xp.where(kept, one, 0.0) for one in (axes.left, axes.right))
    return Axes(left, xp.where(kept[:, 0, :], axes.cosines, 0.0), right)


def _smaller_rank(
    be: Backend, x: Array, y: Array, weights: Array | None, *, tolerances: Tree
) -> Array:
    first, second = tolerances
    return be.xp.minimum(
        factor(be, x, weights, tolerance=first).rank, factor(be, y, weights, tolerance=second).rank
    )


@jit
def _variates(be: Backend, axes: Axes, sets: Tree, count: Array, share: Array) -> Tree:
    """The correlations, and the weights of each set."""
    x, y = sets
    scale = leading_sign(be, x.structure @ axes.left) * be.xp.sqrt(count - 1)[:, None, None]
    cosines = axes.cosines * (1 - share[:, None])
    return at_most_one(be, cosines), x.scalings @ axes.left * scale, y.scalings @ axes.right * scale


@jit
def _test(be: Backend, sets: Tree, weights: Array | None, count: Array, cosines: Array) -> Tree:
    """The p-values, their logarithms, and flags for the data sets that have too few rows."""
    xp = be.xp
    p, q = (as_count(be, one.live, count.dtype)[:, None] for one in sets)
    saturated = (p + q > count[:, None] - 1)[:, 0] & (p * q > 0)[:, 0]
    bases = weighted(be, *be.stop_gradient((weights, sets[0].z, sets[1].z)))
    odds = roots(be, project_narrower(be, *bases))
    terms = xp.log1p(odds)
    if be.differentiable:  # this is 0, and has the derivatives of -log(1 - cosines²)
        change = cosines * cosines - be.stop_gradient(cosines * cosines)
        terms = terms - xp.log1p(-change * xp.where(xp.isfinite(odds), 1 + odds, 0.0))
    score = xp.flip(xp.cumulative_sum(xp.flip(terms, axis=-1), axis=-1), axis=-1)
    before = xp.astype(be.arange(cosines.shape[-1]), count.dtype)
    exists = (before < xp.minimum(p, q)) & ~saturated[:, None]
    # A test that does not exist gets harmless numbers, which put no NaN in a gradient.
    size = (xp.where(exists, own, 1.0) for own in (p - before, q - before, count[:, None] - 1 - q))
    perfect = xp.isinf(score)  # and so does a correlation of 1
    score = xp.where(exists & ~perfect, score, 1.0)
    log_p = xp.where(perfect, -math.inf, log_pvalue(be, "wilks", Score(score), Dimensions(*size)))
    return xp.where(exists, xp.exp(log_p), math.nan), xp.where(exists, log_p, math.nan), saturated
