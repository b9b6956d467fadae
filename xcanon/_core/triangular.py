"""The root of a scatter S as two matrices: R of the thin QR factorisation, and its inverse."""

from typing import NamedTuple

from .._backend import Array, Backend
from .location import Location, apply, squared_lengths, unapply, uncentred
from .sums import sum_of_squares
from .tolerances import precision


class Triangular(NamedTuple):
    """``y = z @ loadings`` and ``z = y @ transform``, for the centred rows y that were fitted.

    The m columns of z are orthonormal under the weights, or zero. The root is stepwise if each is
    what one variable adds to those before it. Then `loadings` is the Cholesky factor of S, in
    echelon form if S is singular. `place`, `unwhiten` and `diagonal` rely on that.

    A function of a data set's own rows needs only the first two fields. For singular data z then
    has no particular orientation.
    """

    transform: Array  # (p, m)
    loadings: Array  # (m, p)
    pivot_transform: Array = None
    """``(p, m)``: gives the fitted rows the same z, from only the variables that add something."""
    placement: Array = None
    """``(p, m)``: 1 where a column of z belongs to a variable. None stands for the identity."""
    scatter_root: Array = None
    """``(·, p)``: its Gram matrix is S, with the directions that were dropped."""

    @property
    def is_dense(self) -> bool:
        """Whether `transform` and `loadings` are the whole root."""
        return True

    def whiten(self, be: Backend, x: Array, location: Location, gain: Array = None) -> Array:
        """The rows z of `x`, times any `gain`."""
        if gain is not None and not are_few(x, self.transform):
            return apply(be, x, location, self.transform * gain)
        z = apply(be, x, location, self.transform)
        return z if gain is None else z * gain

    def leverage(self, be: Backend, x: Array, location: Location) -> Array:
        """The squared length of each row of z."""
        return squared_lengths(be, x, location, self.transform)

    def whiten_differences(self, be: Backend, gaps: Array, location: Location) -> Array:
        """Differences of rows x, in coordinates where the covariance is I."""
        return gaps @ self.whitening(be, location)

    def to_variables(self, be: Backend, axes: Array, location: Location) -> Array:
        """Columns of coefficients for the results of `whiten_differences`, as ones for x."""
        return be.product(self.whitening(be, location), axes)

    def used_columns(self, be: Backend) -> Array:
        """Flags ``(m,)`` for the columns of z that are not zero."""
        return be.xp.any(self.transform != 0, axis=-2)

    def place(self, z: Array) -> Array:
        """Put each column of z in the place of its variable, with zeros for the other variables."""
        return z if self.placement is None else z @ self.placement.mT

    def unwhiten(self, be: Backend, z: Array, location: Location, gain: Array) -> Array:
        """The rows x, from rows z whose columns are in place, and were multiplied by `gain`."""
        z = z if self.placement is None else z @ self.placement
        if are_few(z, self.loadings):
            return uncentred(z / gain @ self.loadings, location)
        return unapply(be, z, location, self.loadings / gain)

    def diagonal(self, be: Backend) -> Array:
        """The length ``(1, p)`` of what each variable adds."""
        if self.placement is None:
            return be.diagonal(self.loadings)[..., None, :]
        return be.xp.sum(self.placement.mT * self.loadings, axis=-2, keepdims=True)

    def scatter(self, be: Backend) -> Array:
        """S, ``(p, p)``."""
        return self.scatter_root.mT @ self.scatter_root

    def matrices(self, be: Backend) -> tuple[Array, Array]:
        """The transform and the loadings."""
        return self.transform, self.loadings

    def scalings(self, location: Location) -> Array:
        """The matrix ``(p, m)`` that takes differences of rows x to differences of z."""
        return self.transform if location.scale is None else location.scale.mT * self.transform

    def whitening(self, be: Backend, location: Location) -> Array:
        """The matrix ``(p, m)`` of `whiten_differences`."""
        return self.scalings(location) * be.xp.sqrt(location.df(be))

    def unit_lengths(self, be: Backend, location: Location) -> Array:
        """About how long a unit of each variable is once whitened, ``(1, p)``."""
        if self.transform.shape[-1] == 0:
            return 0.0
        return be.xp.max(be.xp.abs(self.whitening(be, location)), axis=-1)[..., None, :]

    def divided(self, gain: Array) -> "Triangular":
        """The root of ``S / gain**2``."""
        transform, loadings = self.transform * gain, self.loadings / gain
        if self.pivot_transform is None:
            return Triangular(transform, loadings)
        pivot_transform, scatter_root = self.pivot_transform * gain, self.scatter_root / gain
        return Triangular(transform, loadings, pivot_transform, self.placement, scatter_root)

    def rounding_bound(self, be: Backend, length: Array) -> Array:
        """How far apart rounding in `whiten` can set equal rows, over their length, ``()``."""
        growth = be.xp.sqrt(amplification(be, length, self.transform)) + 1
        return 2 * precision(be, growth).eps * length.shape[-1] ** 0.5 * growth

    def singular_values(self, be: Backend, length: Array, finite: Array) -> Array:
        """Those of the root with columns of unit length; 0 for a data set that is not `finite`."""
        xp, varies = be.xp, (length > 0) & finite
        root = xp.where(varies, self.scatter_root, 0.0)
        squares = xp.where(varies, xp.sum(root * root, axis=-2, keepdims=True), 1.0)
        return be.singular_values(root / xp.sqrt(squares))


def right_inverse(be: Backend, upper: Array) -> Array:
    """The inverse of a QR's triangle, such that ``y @ inverse`` is as orthonormal as κ allows.

    That takes a small ``upper @ inverse - I``, which `invert_upper` does not promise: it can be
    ``eps * κ²``. One Newton step brings it down to ``eps * κ``.
    """
    inverse = be.invert_upper(upper)
    residual = be.eye(upper.shape[-1], upper.dtype) - be.product(upper, inverse)
    return inverse + be.product(inverse, residual)


def are_few(rows: Array, matrix: Array) -> bool:
    """Whether a step is cheaper on the rows than on the matrix that they are multiplied by."""
    return not isinstance(rows.shape[-2], int) or rows.shape[-2] < min(matrix.shape[-2:])


def amplification(be: Backend, length: Array, transform: Array) -> Array:
    """The squared Frobenius norm ``()`` of the map to z from columns divided by `length`."""
    return sum_of_squares(be, length.mT * transform)
