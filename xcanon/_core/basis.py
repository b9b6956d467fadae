"""The orthonormal basis of each data set's own centred columns: W, and its rotations."""

from typing import Literal, NamedTuple

from .._backend import Array, Backend, Tree
from .blocks import over_data_sets
from .factor import factor
from .factorization import Factorization
from .location import apply, squared_lengths
from .orientation import orientation
from .shrinkage import Ridge
from .tolerances import Tolerance, limits

Orientation = Literal["any", "rows", "variables", "leverage"]


class Basis(NamedTuple):
    z: Array
    """``(b, n, k)``; ``(b, n, p)`` if it follows the variables; ``(b, n, 1)`` for leverages."""
    rank: Array | None
    """``(b,)``; None when every data set is known to be finite and of rank p."""
    rounding_bound: Array | None
    """``(b,)``: how far apart equal rows may be, over their length; None when they are equal."""


def basis(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Ridge = None,
    *,
    tolerance: Tolerance,
    follow: Orientation,
    with_rounding_bound: bool = False,
    gain: float | None = 1.0,
) -> Basis:
    """Orthonormalise the centred columns: to W if `follow` is "rows", stepwise if "variables".

    A basis other than W is multiplied by `gain`, or with None given unit variance.
    With "leverage", only the sum of squares of
    each row is returned, and the basis itself need not be stored.
    """

    def formula(x: Array, weights: Array | None) -> Basis:
        qr = factor(be, x, weights, ridge, tolerance=tolerance, by_variable=follow == "variables")
        if follow == "rows":  # W is Q, rotated so that its last rows are triangular
            rotation = orientation(be, x, weights, qr, tolerance=tolerance)
            z = apply(be, x, qr, be.product(qr.transform, rotation))
        elif follow == "variables":
            z = stepwise_basis(be, x, qr, gain)
        elif follow == "leverage":
            z = squared_lengths(be, x, qr, qr.transform)[:, :, None]
        else:
            z = apply(be, x, qr, _times(be, qr.transform, qr, gain))
        return Basis(z, qr.rank, qr.rounding_bound(be) if with_rounding_bound else None)

    fused = _in_one_kernel(be, x, weights, ridge, tolerance, follow, gain, with_rounding_bound)
    if fused is None:
        return over_data_sets(be, formula, x, weights)
    z, needs_fallback = fused
    if not be.any(needs_fallback):
        return Basis(z, None, None)
    b, _, p = x.shape
    start = Basis(z, be.full((b,), p), be.full((b,), 0.0, x.dtype) if with_rounding_bound else None)
    with be.blockwise(x):
        return be.recompute_where(
            needs_fallback,
            start,
            lambda be, *data: over_data_sets(be, formula, *data),
            (x, weights),
        )


def _in_one_kernel(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Ridge,
    tolerance: Tolerance,
    follow: Orientation,
    gain: float | None = 1.0,
    same_bits: bool = False,
) -> Tree:
    """`Basis.z` by a kernel that fuses the steps, and flags for the data sets that it leaves.

    With `same_bits`, equal rows must get equal bits. None if no kernel serves.
    """
    b, n, p = x.shape
    if n <= p or b == 0:
        return None
    wanted = {"orient": follow == "rows", "lengths": follow == "leverage", "same_bits": same_bits}
    return be.kernel(
        "basis", x, weights, ridge, limits=limits(be, x, tolerance), gain=gain, **wanted
    )


def ranks(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> Array:
    """`Basis.rank` alone."""

    def of_block(x: Array, weights: Array | None) -> Array:
        return factor(be, x, weights, tolerance=tolerance).rank

    return over_data_sets(be, of_block, *be.stop_gradient((x, weights)))


def _times(be: Backend, matrix: Array, qr: Factorization, gain: float | None) -> Array:
    return matrix if gain == 1 else matrix * (be.xp.sqrt(qr.df(be)) if gain is None else gain)


def stepwise_basis(
    be: Backend, x: Array, factorization: Factorization, gain: float | None = 1.0
) -> Array:
    """What each variable of the fitted rows adds to those before it, ``(b, n, p)``."""
    return be.with_derivative_of(_stepwise, _stepwise_from_pivots, x, factorization, gain=gain)


def _stepwise(be: Backend, x: Array, factorization: Factorization, *, gain: float | None) -> Tree:
    return factorization.root.place(
        apply(be, x, factorization, _times(be, factorization.transform, factorization, gain))
    )


def _stepwise_from_pivots(
    be: Backend, x: Array, factorization: Factorization, *, gain: float | None
) -> Tree:
    """The same from the variables that add something, so that no other gets a gradient."""
    # The mean is small. Mapped on its own, it spares a gradient one array the size of x.
    matrix, mean = _times(be, factorization.root.response, factorization, gain), factorization.mean
    shifted = apply(be, x, factorization.location._replace(mean=be.xp.zeros_like(mean)), matrix)
    return factorization.root.place(shifted - be.product(mean, matrix))
