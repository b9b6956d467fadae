"""The orthonormal basis of each data set's own centred columns: W, and its rotations."""

from typing import Literal, NamedTuple

from .._backend import Array, Backend, Limits, Tree
from .blocks import over_data_sets
from .cholesky_qr import suits_kernels
from .factor import factor
from .factorization import Factorization, apply
from .orientation import orientation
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
    ridge: Array | None = None,
    *,
    tolerance: Tolerance,
    follow: Orientation,
    with_rounding_bound: bool = False,
    gain: float = 1.0,
) -> Basis:
    """Orthonormalise the centred columns: to W if `follow` is "rows", stepwise if "variables".

    The result is multiplied by `gain`, at no cost. With "leverage", only the sum of squares of
    each row is returned, and the basis itself need not be stored.
    """

    def formula(x: Array, weights: Array | None) -> Basis:
        qr = factor(be, x, weights, ridge, tolerance=tolerance, by_variable=follow == "variables")
        if follow == "rows":  # W is Q, rotated so that its last rows are triangular
            rotation = orientation(be, x, weights, qr, tolerance=tolerance)
            z = apply(be, x, qr, qr.transform @ rotation * gain)
        elif follow == "variables":
            z = stepwise_basis(be, x, qr, gain)
        else:
            z = apply(be, x, qr, qr.transform * gain)
        z = be.squares(z)[:, :, None] if follow == "leverage" else z
        bound = qr.rounding_bound(be) if with_rounding_bound else None
        return Basis(z, qr.rank, bound)

    # A kernel does all of that at once, and flags the data sets that it leaves to the formula.
    fused = None
    if suits_kernels(x, weights, ridge):
        fused = _fused(be, x, limits(be, x, tolerance), follow, gain, with_rounding_bound)
    if fused is None:
        return over_data_sets(be, formula, x, weights)
    z, needs_fallback = fused
    if not be.any(needs_fallback):
        return Basis(z, None, None)
    b, _, p = x.shape
    start = Basis(z, be.full((b,), p), be.full((b,), 0.0, x.dtype) if with_rounding_bound else None)
    with be.blockwise(x):
        return be.recompute_where(
            needs_fallback, start, lambda be, x: over_data_sets(be, formula, x, None), (x,)
        )


def _fused(
    be: Backend, x: Array, bound: Limits, follow: Orientation, gain: float, same_bits: bool
) -> Tree:
    if follow != "leverage":
        return be.fused_basis(x, bound, orient=follow == "rows", gain=gain, same_bits=same_bits)
    if fused := be.fused_leverage(x, bound):
        return fused
    fused = be.fused_basis(x, bound, orient=False, gain=gain)
    return fused and (be.squares(fused[0])[:, :, None], fused[1])


def ranks(be: Backend, x: Array, weights: Array | None, tolerance: Tolerance) -> Array | None:
    """`Basis.rank` alone."""
    fused = suits_kernels(x, weights) and be.fused_leverage(x, limits(be, x, tolerance))
    if fused and not be.any(fused[1]):
        return None
    return factor(be, *be.stop_gradient((x, weights)), tolerance=tolerance).rank


def stepwise_basis(be: Backend, x: Array, factorization: Factorization, gain: float = 1.0) -> Array:
    """What each variable of the fitted rows adds to those before it, ``(b, n, p)``."""
    return be.with_derivative_of(_stepwise, _stepwise_from_pivots, x, factorization, gain=gain)


def _stepwise(be: Backend, x: Array, factorization: Factorization, *, gain: float) -> Tree:
    return factorization.root.place(apply(be, x, factorization, factorization.transform * gain))


def _stepwise_from_pivots(
    be: Backend, x: Array, factorization: Factorization, *, gain: float
) -> Tree:
    """The same from the variables that add something, so that no other gets a gradient."""
    # The mean is small. Mapped on its own, it spares a gradient one array the size of x.
    matrix, mean = factorization.root.response * gain, factorization.mean
    shifted = apply(be, x, factorization.location._replace(mean=be.xp.zeros_like(mean)), matrix)
    return factorization.root.place(shifted - be.product(mean, matrix))
