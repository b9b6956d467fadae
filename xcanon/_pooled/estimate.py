"""The pooled covariance, and when it is shrunk."""

import math
from typing import NamedTuple

from .._backend import Array, Backend
from .._core.basis import ranks
from .._core.diagonal import Diagonal, keeps_every_direction, reg_covar_of
from .._core.factorization import Factorization
from .._core.shrinkage import (
    AUTO,
    Shrinkage,
    diagonal_to_add,
    has_too_few_rows,
    ledoit_wolf,
    pooled_diagonal,
    short_of_rows,
)
from .._core.sums import or_ones
from .._core.tolerances import Tolerance, precision
from .._inputs.datasets import DataSets, SaturatedWarning, warn
from .classes import Classes, among, factor_residuals, residuals
from .mixed import merged
from .null_space import WithinNullSpace, null_space_of, uncorrelated, with_derivative


class Pooled(NamedTuple):
    """An estimate of the covariance of one individual."""

    covariance: Factorization  # its mean is 0, so that it whitens differences of rows
    df: Array | None  # (...), more if it is shrunk; None or inf if it is known instead
    null_space: WithinNullSpace | None


class Estimate(NamedTuple):
    pooled: Pooled
    divisor: Array  # (b,): the count less that of the classes with rows; 1 if that is not positive
    rank: Array | None
    """``(b,)``, of the rows. None if that is surely p, or if only the ridged fit was made."""
    no_df: Array | None  # (b,): flags for the data sets that leave nothing to pool; None for none


def estimate(data: DataSets, classes: Classes, *, default: bool) -> Estimate:
    """The pooled covariance. By `default`, it is shrunk in the data sets that have too few rows."""
    be, xp, (_, n, p), c = data.be, data.be.xp, data.x.shape, classes.counts.shape[-1]
    df, known, no_df = _degrees_of_freedom(data, classes.counts)
    ridge, tolerance = data.ridge, data.tolerance

    def too_few_rows(rank: Array | None) -> Array:
        free = df if no_df is None else xp.where(no_df, 0.0, df)
        short = short_of_rows(
            be, p if rank is None else data.marked_rank(rank), free, default=default
        )
        return short if known is None else short & ~known

    # Often the shape alone rules out too few rows, and a trace then compiles only one fit.
    enough_rows = data.weights is None and not has_too_few_rows(min(p, n - 1), n - c)
    if ridge is not None and ridge.reg_covar is not None and default and not enough_rows:
        # A `reg_covar` hides the rank, which still decides.
        short = too_few_rows(ranks(be, data.x, data.weights, tolerance))
        if be.any(short) is not False:
            share = xp.where(short[:, None, None], _share(be, classes, tolerance), 0.0)
            ridge = ridge._replace(ridge=Shrinkage(share))
    pooled, rank = _pool(be, classes, df, ridge, tolerance)
    data.validate_rank(rank, saturation=False)
    if ridge is None and not enough_rows:
        short = too_few_rows(rank)
        found = be.any(short)
        if default and found is not False:
            shrunk, _ = _pool(be, classes, df, Diagonal(AUTO), tolerance)
            pooled = shrunk if be.any(~short) is False else merged(be, short, shrunk, pooled)
        elif found and be.any(short if no_df is None else short & ~no_df):
            warn_separable("Leave `ridge` out or set it to 'auto', or use")
    if known is not None:
        pooled = pooled._replace(df=xp.where(known, math.inf, pooled.df))
    return Estimate(pooled, df, rank if ridge is None else None, no_df)


def warn_separable(remedy: str) -> None:
    warn(
        "The rank of `x` exceeds its number of rows less the number of groups, so some direction "
        f"separates any groups perfectly, by chance. {remedy} more rows or fewer variables.",
        SaturatedWarning,
    )


def _degrees_of_freedom(data: DataSets, counts: Array) -> tuple[Array, Array | None, Array | None]:
    """The divisor; and where it stands in for none, flags for the data sets of two kinds.

    The first have one row in each class and a `reg_covar`, which is then the whole covariance.
    """
    be, xp, n = data.be, data.be.xp, data.x.shape[1]
    classes = xp.astype(xp.count_nonzero(counts, axis=-1), counts.dtype)
    if data.weights is None and n > counts.shape[-1]:
        return n - classes, None, None
    whole, known = xp.sum(counts, axis=-1), None
    few = whole - classes <= 16 * precision(be, whole).eps * whole
    df = xp.where(few, 1.0, whole - classes)
    if (reg_covar := reg_covar_of(data.ridge)) is not None:
        rows = xp.count_nonzero(or_ones(be, data.weights, data.x), axis=(1, 2))
        known = few & (xp.astype(rows, df.dtype) == classes) & xp.all(reg_covar > 0)
    return df, known, few if known is None else few & ~known


def _share(be: Backend, classes: Classes, tolerance: Tolerance) -> Array:
    """Ledoit and Wolf's, ``(b, 1, 1)``, for the residuals."""
    rows, _ = residuals(be, classes, tolerance=tolerance)
    return ledoit_wolf(be, rows, classes.weights, tolerance=tolerance, centre=False)


def _pool(
    be: Backend, classes: Classes, df: Array, diagonal: Diagonal | None, tolerance: Tolerance
) -> tuple[Pooled, Array | None]:
    """The sums of squares and products of the residuals, over `df`; and the rank, or None for p."""
    xp, share = be.xp, None
    if diagonal is not None:
        if isinstance(diagonal.ridge, Shrinkage) and diagonal.ridge.share is None:
            diagonal = diagonal._replace(ridge=Shrinkage(_share(be, classes, tolerance)))
        diagonal, share = diagonal_to_add(be, classes.x, classes.weights, diagonal, tolerance)
        count = xp.sum(classes.moments.count, axis=1, keepdims=True)
        diagonal, df = pooled_diagonal(be, diagonal, share, count, df[:, None, None])
        df, share = df[:, 0, 0], None if share is None else share[:, 0, 0]
    within = factor_residuals(be, classes, diagonal, tolerance)
    null_space, rank = None, None if within.scale is None else within.rank
    known = keeps_every_direction(be, classes.x, diagonal, tolerance)
    if rank is not None and not known and be.any(rank < classes.x.shape[-1]) is not False:
        means, _ = among(be, classes.means, classes.counts)
        null_space, extra = null_space_of(be, *be.stop_gradient((means, within)))
        rank = xp.where(rank < 0, rank, rank + extra)
        if be.any(extra > 0) is False:
            null_space = None
        else:
            null_space = with_derivative(be, null_space, means, within)
            within = within if diagonal is not None else uncorrelated(be, within, null_space, means)
    zero = xp.zeros_like(within.mean)
    location = within.location._replace(shift=zero, mean=zero, count=df[:, None, None] + 1)
    root = within.root
    if root.is_dense:  # the covariance leaves out the directions that were dropped
        root = root._replace(scatter_root=root.loadings)
    return Pooled(
        Factorization(location, root, within.rank, within.span, share), df, null_space
    ), rank
