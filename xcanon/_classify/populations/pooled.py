"""Class means and the covariance within classes, from rows ``(b, n, p)`` and their codes."""

from typing import NamedTuple

from ..._backend import Array, Backend, RowMap, Tree, jit
from ..._core.cholesky import cholesky
from ..._core.diagonal import Diagonal, divisor
from ..._core.distances import safe_root
from ..._core.factorization import Factorization, reciprocal, scalings
from ..._core.factorize import factorize
from ..._core.grouping import centre_groups
from ..._core.moments import gram_of, or_ones, sum_products, weigh
from ..._core.parts import Parts, difference
from ..._core.shrinkage import Ridge, numeric
from ..._core.tolerances import Tolerance
from ..manifolds.prepared import off_axes

_NEAR = 8
"""An offset of up to this many standard deviations rounds the residuals too little to matter."""


class Classes(NamedTuple):
    """Labelled rows, as class means and residuals.

    Residuals carry the rounding of the stored numbers without their size. So their rank is decided
    on `rows`, which has that size put back as one offset.
    """

    means: Parts  # (b, c, p)
    counts: Array  # (b, c)
    rows: Array  # (b, n, p)
    residuals: Array | None  # None where the offset is small, so that `rows` has all their digits


class WithinNullSpace(NamedTuple):
    """The directions that vary between classes and not within them."""

    axes: Array  # (..., p, k): maps to coordinates of unit variance over the fitted rows, or to 0
    rounding_bound: Array  # (...): the rounding of those coordinates


class Pooled(NamedTuple):
    """An estimate of the covariance of one individual."""

    covariance: Factorization  # its mean is 0, so that it whitens differences of rows
    df: Array | None  # (...), more if it is shrunk; None for a covariance that is known instead
    null_space: WithinNullSpace | None


def by_class(be: Backend, x: Array, weights: Array | None, codes: Array, c: int) -> Classes:
    """Take each row's class mean from it."""
    residuals, means, counts, offset = _centred(be, x, weights, codes, c=c)
    near = False
    if be.on_host(x) and not be.is_traced(residuals, weights):
        squares = be.squares(weigh(residuals, None if weights is None else weights**0.5), -2)
        deviations = be.xp.sqrt(squares / be.xp.sum(counts, axis=-1, keepdims=True))
        near = not be.any(~((offset[:, 0, :] <= _NEAR * deviations) & be.xp.isfinite(squares)))
    return Classes(means, counts, residuals + offset, None if near else residuals)


@jit
def _centred(be: Backend, x: Array, weights: Array | None, codes: Array, *, c: int) -> Tree:
    """The residuals, the means, the counts, and the root mean square ``(b, 1, p)`` of the means."""
    residuals, shift, mean, counts = centre_groups(be, x, weights, codes, c)
    means, counts = shift + mean, counts[:, :, 0]
    peak = be.xp.max(be.xp.abs(be.stop_gradient(means)), axis=1, keepdims=True)
    relative = means * reciprocal(be, peak, peak > 0)
    offset = peak * safe_root(be, _shares(be, counts).mT @ (relative * relative))
    return residuals, (shift, mean), counts, offset


def _shares(be: Backend, counts: Array) -> Array:
    whole = be.xp.sum(counts, axis=-1, keepdims=True)
    return (counts * reciprocal(be, whole, whole > 0))[..., None]


def pool(
    be: Backend,
    classes: Classes,
    weights: Array | None,
    df: Array,
    ridge: Ridge,
    tolerance: Tolerance,
) -> tuple[Pooled, Array]:
    """The sums of squares and products of the residuals, over `df`; and the rank of the data."""
    xp, (means, counts, rows, residuals) = be.xp, classes
    diagonal, share = numeric(be, rows, weights, ridge, tolerance)
    if diagonal is not None and diagonal.reg_covar is not None:  # the core's divisor is n - 1
        to_df = df / divisor(be, xp.sum(counts, axis=-1))
        diagonal = diagonal._replace(reg_covar=diagonal.reg_covar * to_df[:, None, None])
    if share is not None:
        # The ridge acts as further rows. Counting them in the divisor keeps the variances.
        df = df * (1 + diagonal.ridge[:, 0, 0])
    found = within = factorize(be, rows, weights, diagonal, tolerance)
    if residuals is not None and found.root.is_dense:
        # This pass only removes the rounding that the offset brought, so it has no derivative.
        gram = _gram_with_ridge(be, *be.stop_gradient((found, residuals, weights, diagonal)))
        within = refactored(be, found, gram)
    elif residuals is not None:
        within = factorize(
            be, xp.where(found.length > 0, residuals, 0.0), weights, diagonal, tolerance
        )

    null_space, rank = None, found.rank
    if be.any(rank < rows.shape[-1]) is not False:
        null_space, extra = null_space_of(be, *be.stop_gradient((means, counts, found)))
        rank = xp.where(rank < 0, rank, rank + extra)
        null_space = None if be.any(extra > 0) is False else null_space
    if null_space is not None and ridge is None:
        within, null_space = uncorrelated(be, within, null_space, means, counts, found)
    zero = xp.zeros_like(within.mean)
    within = within.with_location(shift=zero, mean=zero, count=df[:, None, None] + 1)
    if within.root.is_dense:  # the covariance leaves out the directions that were dropped
        within = within.with_root(scatter_root=within.loadings)
    within = within._replace(shrinkage=None if share is None else share[:, 0, 0])
    return Pooled(within, df, null_space), rank


def uncorrelated(
    be: Backend,
    within: Factorization,
    null_space: WithinNullSpace,
    means: Parts,
    counts: Array,
    found: Factorization,
) -> tuple[Factorization, WithinNullSpace]:
    """Make the whitened coordinates uncorrelated, over all the rows, with those of the null space.

    Adding the second to the first changes no residual, and this choice is the affine invariant one.
    """
    among = _among(be, means, counts)
    axes = be.with_derivative_of(_first, _moving_axes, null_space.axes, among, found)
    slopes = (among @ axes).mT @ (among @ scalings(within))
    within = within.with_root(transform=within.transform - axes / within.scale.mT @ slopes)
    return within, null_space._replace(axes=axes)


@jit
def _gram_with_ridge(
    be: Backend,
    found: Factorization,
    residuals: Array,
    weights: Array | None,
    diagonal: Diagonal | None,
) -> Array:
    if diagonal is None:
        return gram_within(be, found, residuals, weights, None)

    def squares(rows: Array, weights: Array | None) -> Tree:
        return [((rows * found.scale) ** 2, or_ones(be, weights, rows))]

    sums = sum_products(be, squares, residuals, weights)[0].mT
    added = diagonal.added(be, sums, found.count, found.scale).mT
    return gram_within(be, found, residuals, weights, added)


def gram_within(
    be: Backend, found: Factorization, residuals: Array, weights: Array | None, added: Array | None
) -> Array:
    """The Gram matrix of the residuals in the coordinates of `found`, with 1 for those not in use.

    `added` ``(b, p, 1)`` is first added to the sums of squares of the scaled variables.
    """
    xp, transform = be.xp, found.transform
    gram = gram_of(be, residuals, weights, RowMap(scale=found.scale, matrix=transform))
    gram = gram if added is None else gram + (added * transform).mT @ transform
    unused = xp.astype(xp.all(transform == 0, axis=1, keepdims=True), gram.dtype)
    return gram + unused * be.eye(gram.shape[-1], gram.dtype)


@jit
def refactored(be: Backend, found: Factorization, gram: Array) -> Factorization:
    """The factorisation of rows whose Gram matrix in the coordinates of `found` is `gram`."""
    upper, inverse = cholesky(be, gram)
    loadings = upper @ found.loadings
    transform = found.transform @ inverse
    return found.with_root(transform=transform, loadings=loadings, scatter_root=loadings)


def _among(be: Backend, means: Parts, counts: Array) -> Array:
    """Rows ``(b, c, p)`` whose Gram matrix is the covariance of the class means."""
    shares = _shares(be, counts)
    gaps = difference(be, means, (be.stop_gradient(shares.mT @ means[0]),))
    return safe_root(be, shares) * (gaps - shares.mT @ gaps)


@jit
def null_space_of(
    be: Backend, means: Parts, counts: Array, within: Factorization
) -> tuple[WithinNullSpace, Array]:
    """What the class means hold beyond the span of the residuals, and its rank."""
    xp, among = be.xp, _among(be, means, counts)
    per_noise, fitted = _per_noise(be, among, within), (within.rank >= 0)[:, None, None]
    values, vectors = be.svd(xp.where(fitted, off_axes(among * per_noise, within.span.basis), 0.0))
    inverse = reciprocal(be, values, values > 1)
    axes = (off_axes(vectors.mT, within.span.basis) * per_noise).mT * inverse[:, None, :]
    bound = xp.max(inverse, axis=-1)
    null_space = WithinNullSpace(xp.where(fitted, axes, 0.0), xp.where(bound < 0.25, bound, 0.25))
    return null_space, xp.count_nonzero(values > 1, axis=-1)


def _per_noise(be: Backend, among: Array, within: Factorization) -> Array:
    """One over the noise of each variable's means, or 0 if it has no part in the null space."""
    xp, varies = be.xp, within.length > 0
    scale = within.scale * xp.sqrt(within.count)  # from standard deviations to column lengths
    per_noise = scale * reciprocal(be, within.span.noise, within.span.noise > 0)
    wanted = (be.squares(among * per_noise, axis=-2)[:, None, :] > 1) & ~varies
    if not within.span.is_everything:
        # A relation known to within the noise is less certain as far out as the means lie.
        reach = safe_root(be, xp.sum(((among * scale) @ within.transform) ** 2, axis=(1, 2)))
        per_noise = xp.where(varies, per_noise / (1 + reach[:, None, None]), per_noise)
        related = within.rank < xp.count_nonzero(varies[:, 0, :], axis=-1)
        wanted = wanted | (varies & related[:, None, None])
    return xp.where(wanted, per_noise, 0.0)


def _first(be: Backend, value: Array, *others: Tree) -> Array:
    return value


def _moving_axes(be: Backend, axes: Array, among: Array, within: Factorization) -> Array:
    """The null space's axes as a smooth function of the means' parts off the residuals' span."""
    unused = be.xp.astype(be.xp.all(axes == 0, axis=1, keepdims=True), axes.dtype)
    per_noise = _per_noise(be, among, within)
    outside = off_axes(
        be.stop_gradient(among @ axes).mT @ (among * per_noise), within.span.basis
    ).mT
    axes = per_noise.mT * (outside / be.stop_gradient(be.squares(outside, -2)[:, None, :] + unused))
    places = among @ axes
    return axes @ cholesky(be, places.mT @ places + unused * be.eye(axes.shape[2], axes.dtype))[1]
