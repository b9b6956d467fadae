"""Labelled rows ``(b, n, p)``: their class means, and the factor of their residuals."""

from typing import NamedTuple

from .._backend import Array, Backend, RowMap, jit
from .._core.cholesky_qr import typical_mean
from .._core.diagonal import Diagonal
from .._core.distances import safe_root
from .._core.factor import factor_within
from .._core.factorization import Factorization, with_explicit_scale
from .._core.factorize import factorize
from .._core.grouping import centre_groups, of_own_group
from .._core.location import Location
from .._core.moments import GroupMoments, moments, sums_and_products
from .._core.parts import Parts, difference
from .._core.rank_revealing import locate, without_constants
from .._core.regression import column_squares
from .._core.relations import with_derivatives_off_span
from .._core.sums import present_rows, reciprocal
from .._core.tolerances import Tolerance
from .._core.wide_ridge import is_wide

_FEW_VARIABLES = 64
"""Up to this many, `moments` is the quickest way to the means even if nothing else is wanted."""


class Classes(NamedTuple):
    x: Array
    weights: Array | None
    codes: Array  # (1 or b, n)
    moments: GroupMoments  # with no Gram matrix if that would be larger than x, or of no use

    @property
    def means(self) -> Parts:
        """``(b, c, p)``; 0 for a class with no rows."""
        return self.moments.shift, self.moments.mean

    @property
    def counts(self) -> Array:
        """``(b, c)``."""
        return self.moments.count[:, :, 0]


def by_class(
    be: Backend, x: Array, weights: Array | None, codes: Array, c: int, *, to_pool: bool = True
) -> Classes:
    """The one pass over the rows that most data need."""
    _, n, p = x.shape
    with_gram = p < n and (to_pool or p <= _FEW_VARIABLES)
    return Classes(x, weights, codes, _moments(be, x, weights, codes, c=c, with_gram=with_gram))


@jit
def _moments(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, c: int, with_gram: bool
) -> GroupMoments:
    if with_gram:
        return moments(be, x, weights, codes, c)
    _, shift, mean, counts = centre_groups(be, present_rows(be, x, weights), weights, codes, c)
    return GroupMoments(counts, shift, mean, None)


def among(be: Backend, means: Parts, counts: Array) -> tuple[Array, Parts]:
    """Rows ``(b, c, p)`` whose Gram matrix is the covariance of the class means; and their mean."""
    shares = _shares(be, counts)
    shift = be.stop_gradient(be.product(shares, means[0]))
    gaps = difference(be, means, (shift,))
    mean = be.product(shares, gaps)
    return safe_root(be, shares).mT * (gaps - mean), (shift, mean)


def _shares(be: Backend, counts: Array) -> Array:
    whole = be.xp.sum(counts, axis=-1, keepdims=True)
    return (counts * reciprocal(be, whole, whole > 0))[:, None, :]


def factor_residuals(
    be: Backend, classes: Classes, diagonal: Diagonal | None, tolerance: Tolerance
) -> Factorization:
    """`factorize` of the rows less their class's mean. Their rank allows for the stored rounding.

    If the fit has no `scale`, every data set is finite and of full rank.
    """
    x, weights, codes, known = classes
    if diagonal is not None and is_wide(x.shape[1], x.shape[2], diagonal):
        rows, rounding = residuals(be, classes, tolerance=tolerance)
        found = factorize(be, rows, weights, diagonal, tolerance)
        return found._replace(span=found.span._replace(noise=rounding * found.scale))
    if known.gram is None and diagonal is not None:
        about_means, c = RowMap(known.shift, None, known.mean), known.count.shape[1]
        gram = sums_and_products(be, x, weights, about_means, codes, c, only="gram")[1]
        known = known._replace(gram=gram)
    found = factor_within(be, x, weights, codes, known, diagonal, tolerance=tolerance)
    if found.scale is None and not be.is_traced(found):
        return found
    found = with_explicit_scale(be, found)
    if diagonal is not None or not be.is_differentiated(x, weights):
        return found
    # The noise of a column, and so the span's metric, moves with the size of its class means.
    means = (known.shift + known.mean) * found.scale
    size = safe_root(be, _shares(be, classes.counts) @ (means * means))
    return with_derivatives_off_span(
        be, found.with_location(mean=size - be.stop_gradient(size)), tolerance
    )


@jit
def residuals(be: Backend, classes: Classes, *, tolerance: Tolerance) -> tuple[Array, Array]:
    """The rows less their class's mean, and the length ``(b, 1, p)`` of each column's rounding.

    A column that is no longer than that is 0.
    """
    x, weights, codes, (counts, shift, mean, _) = classes
    x = present_rows(be, x, weights)
    rows = be.optimization_barrier(x - of_own_group(be, shift, codes))
    rows = present_rows(be, rows - of_own_group(be, mean, codes), weights)
    fixed, counts, weights = be.stop_gradient((rows, counts, weights))
    scale = locate(be, be.stop_gradient(x), weights, centre=False).scale
    count, offset = typical_mean(be, counts, shift * scale)
    length = be.xp.sqrt(column_squares(be, fixed * scale, weights))
    _, rounding = without_constants(be, Location(offset, None, 0.0, count), length, tolerance)
    return be.xp.where(length <= rounding, 0.0, rows), rounding / scale
