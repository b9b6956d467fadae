"""The directions in which the classes differ and do not vary.

`among` is ``(b, c, p)``: rows whose Gram matrix is the covariance of the class means.
"""

from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit
from .._core.cholesky import cholesky
from .._core.distances import safe_root
from .._core.factorization import Factorization, scalings
from .._core.spans import off_axes
from .._core.sums import reciprocal


class WithinNullSpace(NamedTuple):
    """The directions that vary between classes and not within them."""

    axes: Array  # (..., p, k): maps to coordinates of unit variance over the fitted rows, or to 0
    rounding_bound: Array  # (...): the rounding of those coordinates


@jit
def null_space_of(
    be: Backend, among: Array, within: Factorization
) -> tuple[WithinNullSpace, Array]:
    """What the class means hold beyond the span of the residuals, and its rank."""
    xp = be.xp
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


def with_derivative(
    be: Backend, null_space: WithinNullSpace, among: Array, within: Factorization
) -> WithinNullSpace:
    """The same values, with axes that follow the means and the residuals."""
    axes = be.with_derivative_of(_first, _moving_axes, null_space.axes, among, within)
    return null_space._replace(axes=axes)


def uncorrelated(
    be: Backend, within: Factorization, null_space: WithinNullSpace, among: Array
) -> Factorization:
    """Make the whitened coordinates uncorrelated, over all the rows, with those of the null space.

    Adding the second to the first changes no residual, and this choice is the affine invariant one.
    """
    slopes = (among @ null_space.axes).mT @ (among @ scalings(within))
    moved = within.transform - null_space.axes / within.scale.mT @ slopes
    return within.with_root(transform=moved)
