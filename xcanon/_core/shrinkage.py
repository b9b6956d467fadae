"""Ledoit and Wolf's (2004) shrinkage of the correlations, as a ridge that keeps the variances.

With share s, S becomes ``(1 - s) * S + s * diag(S)``. That is S with the ridge ``s / (1 - s)``,
divided by ``1 + ridge``, so any code that takes a ridge serves.
"""

from typing import Any, NamedTuple

from .._backend import Array, Backend, RowMap, jit
from .diagonal import Diagonal, divisor
from .distances import safe_root
from .factorization import Factorization
from .location import centred, mapped_rows
from .rank_revealing import locate, located_gram, without_constants
from .regression import products
from .sums import or_ones, present_rows, reciprocal, weigh
from .tolerances import Tolerance, precision

LEAST_SHARE = 1e-4
"""The formula can give 0, as it does for two rows. Wide float32 data need about this much."""

_FEW_DIMENSIONS = 10
"""Up to this rank, the default keeps any pooled covariance that has enough rows to be regular."""


def has_too_few_rows(rank: Array, df: Array) -> Array:
    """Whether the default is to shrink a pooled covariance. It takes numbers or arrays."""
    return (rank > df) | ((rank > _FEW_DIMENSIONS) & (2 * rank > df))


def short_of_rows(be: Backend, rank: Array | int, df: Array, *, default: bool) -> Array:
    """`has_too_few_rows` for computed arrays. Unless shrinking by `default`, ``rank > df``."""
    rank = rank if isinstance(rank, int) else be.xp.astype(rank, df.dtype)
    # Weights that sum to a whole number do so only up to rounding.
    df = be.stop_gradient(df) * (1 + 16 * precision(be, df).eps)
    return has_too_few_rows(rank, df) if default else rank > df


class Shrinkage(NamedTuple):
    """What stands in the place of a ridge for ``ridge="auto"``."""

    share: Array
    """``(b, 1, 1)``; None in `AUTO`, which asks for it to be estimated from the rows."""

    def ridge(self, be: Backend) -> Array:
        """The ridge that gives the same correlations. A share of 1 leaves eps of them."""
        rest, eps = 1 - self.share, precision(be, self.share).eps
        return self.share / be.xp.where(rest > eps, rest, eps)


AUTO = Shrinkage(None)


def diagonal_to_add(
    be: Backend, x: Array, weights: Array | None, diagonal: Diagonal | None, tolerance: Tolerance
) -> tuple[Any, Array | None]:
    """The `Diagonal` to add, or None; and the share, if the ridge was a `Shrinkage`.

    With a share, the caller divides the sum by ``1 + ridge``. `reg_covar` allows for that.
    """
    if diagonal is None or not isinstance(diagonal.ridge, Shrinkage):
        return diagonal, None
    shrinkage, reg_covar = diagonal.ridge, diagonal.reg_covar
    if shrinkage.share is None:
        shrinkage = Shrinkage(ledoit_wolf(be, x, weights, tolerance=tolerance))
    ridge = shrinkage.ridge(be)
    reg_covar = None if reg_covar is None else reg_covar * (1 + ridge)
    return diagonal._replace(ridge=ridge, reg_covar=reg_covar), shrinkage.share


def pooled_diagonal(
    be: Backend, diagonal: Diagonal, share: Array | None, count: Array, df: Array
) -> tuple[Diagonal, Array]:
    """The results of `diagonal_to_add`, for a covariance on `df` ``(b, 1, 1)`` degrees of freedom.

    Returns the diagonal, and the divisor that turns the regularised sums into that covariance.
    """
    if diagonal.reg_covar is not None:  # a fit multiplies it by count - 1
        diagonal = diagonal._replace(reg_covar=diagonal.reg_covar * (df / divisor(be, count)))
    # The ridge acts as further rows. Shrinkage keeps the variances by counting them.
    return diagonal, df if share is None else df * (1 + diagonal.ridge)


@jit
def ledoit_wolf(
    be: Backend, x: Array, weights: Array | None, *, tolerance: Tolerance, centre: bool = True
) -> Array:
    """The share: the variance of the correlation matrix over its squared distance from I, up to 1.

    Constant columns take no part. Wide data need only the products of their rows. Residuals, whose
    mean is 0, may go without `centre`.
    """
    xp, (_, n, p) = be.xp, x.shape
    if p <= n:
        location, gram = located_gram(be, x, weights, centre=centre)
        squares = be.diagonal(gram)[:, None, :]
    else:
        x = present_rows(be, x, weights)
        location = locate(be, x, weights, centre=centre)
        y = centred(be, x, location)
        squares = be.column_sums(weigh(y * y, weights))
    varies = without_constants(be, location, safe_root(be, squares), tolerance)[0].length > 0
    per_square = reciprocal(be, squares, varies)
    variables = xp.sum(xp.astype(varies, x.dtype), axis=-1, keepdims=True)

    if p <= n:
        terms = (gram * per_square) * (gram * per_square.mT) * (1 - be.eye(p, x.dtype))
        distance = xp.sum(xp.reshape(terms, (x.shape[0], 1, p * p)), axis=-1, keepdims=True)
    else:
        inner, column = (y * per_square) @ y.mT, or_ones(be, weights, x)
        distance = xp.sum((inner * column) * (inner * column.mT), axis=(1, 2), keepdims=True)
        distance = distance - variables

    unit = safe_root(be, per_square)
    scale = unit if location.scale is None else location.scale * unit
    lengths = mapped_rows(be, x, RowMap(location.shift, scale, location.mean * unit), lengths=True)
    lengths = present_rows(be, lengths[:, :, None], weights)
    variance = products(be, lengths, lengths, weights)
    per_row = reciprocal(be, location.count, location.count > 0)
    variance = variance - (distance + variables) * per_row
    partial = (variance < distance) & (distance > 0)
    share = xp.where(partial, variance * reciprocal(be, distance, partial), 1.0)
    return xp.where((share > LEAST_SHARE) & (variables > 1), share, LEAST_SHARE)


@jit
def with_variances_kept(be: Backend, fitted: Factorization, ridge: Array) -> Factorization:
    """From the factorisation of S with a ridge, that of the same over ``1 + ridge``."""
    return fitted._replace(root=fitted.root.divided(be.xp.sqrt(1 + ridge)))
