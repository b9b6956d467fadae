"""The diagonal that regularises a scatter matrix S: ``ridge * diag(S) + reg_covar * (count - 1)``.

The ridge has no units, and adds nothing to a constant column. `reg_covar` is a variance. A column
that has one is never constant, and the rounding of its stored numbers decides no rank.
"""

from typing import Any, NamedTuple

from .._backend import Array, Backend, tree_map
from .tolerances import Tolerance, precision


class Diagonal(NamedTuple):
    """Both terms. A call with neither has None in its place.

    Methods take the `count` and the `scale` of a `Location`, and work on the scale of its rows y.
    """

    ridge: Any
    """0-d, or ``(b, 1, 1)``. Before `diagonal_to_add`, it may be a `Shrinkage`."""
    reg_covar: Array | None = None
    """``(1, 1 or p)``, or ``(b, 1, 1 or p)``, in the squared units of x."""

    def for_each(self, be: Backend, b: int) -> "Diagonal":
        """With terms ``(b, 1, ·)``, which can be cut into blocks along with the data sets."""
        return tree_map(
            lambda term: be.xp.broadcast_to(term, (b, 1, *(term.shape[-1:] or (1,)))), self
        )

    def added(self, be: Backend, squares: Array, count: Array, scale: Array | None = None) -> Array:
        """What is added to the sums of squares ``(b, 1, p)``."""
        if self.reg_covar is None:
            return self.ridge * squares
        variance = self.reg_covar if scale is None else self.reg_covar * scale * scale
        return self.ridge * squares + variance * divisor(be, count)

    def length(self, be: Backend, length: Array, count: Array, scale: Array | None = None) -> Array:
        """Column lengths with `reg_covar`: their squares times ``1 + ridge`` are the diagonal."""
        if self.reg_covar is None:
            return length
        return be.xp.sqrt(length * length + self._of_constant(be, count, scale))

    def added_length(self, be: Backend, centring: Any) -> Array:
        """The root of `added`, for a `Location` that holds the result of `length`."""
        if self.reg_covar is None:
            return be.xp.sqrt(self.ridge) * centring.length
        least = self._of_constant(be, centring.count, centring.scale)
        return be.xp.sqrt(self.ridge * centring.length * centring.length + least)

    def _of_constant(self, be: Backend, count: Array, scale: Array | None) -> Array:
        """The squared `length` of a constant column. No derivative."""
        variance = self.reg_covar if scale is None else self.reg_covar * scale * scale
        return be.stop_gradient(variance * divisor(be, count)) / (1 + self.ridge)

    def unless_reg_covar(self, be: Backend, values: Array, otherwise: Array | float = 0.0) -> Array:
        """`values` ``(b, 1, p)``, with `otherwise` in the columns that have a `reg_covar`."""
        if self.reg_covar is None:
            return values
        return be.xp.where(self.reg_covar > 0, otherwise, values)


class DefiniteDiagonal(Diagonal):
    """One whose `reg_covar` is known to be positive in every column, so that the rank is known.

    That is a fact of its type, which a trace keeps where it has no values.
    """

    __slots__ = ()

    def unless_reg_covar(self, be: Backend, values: Array, otherwise: Array | float = 0.0) -> Array:
        return otherwise if hasattr(otherwise, "shape") else be.xp.full_like(values, otherwise)


def may_be_raised(be: Backend, x: Array, ridge: Diagonal | None, tolerance: Tolerance) -> bool:
    """Whether a `reg_covar` under the noise of `x` is raised above it. A large `rtol` drops it."""
    return reg_covar_of(ridge) is not None and tolerance.rtol <= precision(be, x).eps ** 0.75


def keeps_every_direction(
    be: Backend, x: Array, ridge: Diagonal | None, tolerance: Tolerance
) -> bool:
    """Whether any finite data like `x` have rank p under this ridge. A trace knows that too."""
    return isinstance(ridge, DefiniteDiagonal) and may_be_raised(be, x, ridge, tolerance)


def reg_covar_of(ridge: Diagonal | None) -> Array | None:
    return None if ridge is None else ridge.reg_covar


def divisor(be: Backend, count: Array) -> Array:
    """What turns S into the covariance; 1 where there is none."""
    return be.xp.where(count > 1, count - 1, 1.0)
