"""The orthonormal basis of each data set's own rows, by the fastest route that is right."""

from typing import Any, Literal, NamedTuple

from .._backend import Array, Backend, Tree
from .blocks import over_data_sets
from .factor import factor, suits_kernels
from .factorization import Factorization, apply, rounding_bound
from .orientation import orientation
from .tolerances import Tolerance, limits

Orientation = Literal["any", "rows", "variables", "leverage"]


class Basis(NamedTuple):
    z: Array
    """``(b, n, k)``, or ``(b, n, p)`` when it follows the variables; ``(b, n, 1)`` leverages."""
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
    options: dict[str, Any] = {
        "tolerance": tolerance,
        "follow": follow,
        "with_rounding_bound": with_rounding_bound,
        "gain": gain,
    }
    b, _, p = x.shape
    fused = _fused(be, x, tolerance, follow, gain) if suits_kernels(x, weights, ridge) else None
    if fused is None:
        return _in_blocks(be, x, weights, ridge, **options)
    z, needs_fallback = fused
    if not be.any(needs_fallback):
        return Basis(z, None, None)
    start = Basis(z, be.full((b,), p), be.full((b,), 0.0, x.dtype) if with_rounding_bound else None)
    with be.blockwise(x):
        return be.recompute_where(needs_fallback, start, _in_blocks, (x, None), (None,), **options)


def _fused(be: Backend, x: Array, tolerance: Tolerance, follow: Orientation, gain: float) -> Tree:
    bound = limits(be, x, tolerance)
    if follow != "leverage":
        return be.fused_basis(x, bound, orient=follow == "rows", gain=gain)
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


def _in_blocks(
    be: Backend,
    x: Array,
    weights: Array | None,
    ridge: Array | None,
    *,
    tolerance: Tolerance,
    follow: Orientation,
    with_rounding_bound: bool,
    gain: float,
) -> Basis:
    def portable(x: Array, weights: Array | None) -> Basis:
        frame = factor(
            be, x, weights, ridge, tolerance=tolerance, by_variable=follow == "variables"
        )
        if follow == "variables":
            z = stepwise_basis(be, x, frame, gain)
        elif follow == "rows":
            rotation = orientation(be, x, weights, frame, tolerance=tolerance)
            z = apply(be, x, frame, frame.transform @ rotation * gain)
        else:
            z = apply(be, x, frame, frame.transform * gain)
        z = be.squares(z)[:, :, None] if follow == "leverage" else z
        return Basis(
            z,
            frame.rank,
            rounding_bound(be, be.stop_gradient(frame)) if with_rounding_bound else None,
        )

    return over_data_sets(be, portable, x, weights)


def place(z: Array, frame: Factorization) -> Array:
    """Put each column of a basis that follows the variables in its variable's place."""
    assert frame.relations is not None
    placement = frame.relations.placement
    return z if placement is None else z @ placement.mT


def stepwise_basis(be: Backend, x: Array, frame: Factorization, gain: float = 1.0) -> Array:
    """What each variable adds to those before it, ``(b, n, p)``, for a frame that follows them."""
    return be.with_derivative_of(_stepwise, _stepwise_from_pivots, x, frame, gain=gain)


def _stepwise(be: Backend, x: Array, frame: Factorization, *, gain: float) -> Tree:
    return place(apply(be, x, frame, frame.transform * gain), frame)


def _stepwise_from_pivots(be: Backend, x: Array, frame: Factorization, *, gain: float) -> Tree:
    """The same from the variables that add something, so that no other gets a gradient."""
    assert frame.relations is not None
    # The mean is small. Mapped on its own, it spares a gradient one array the size of x.
    matrix = frame.relations.response * gain
    shifted = apply(be, x, frame._replace(mean=be.xp.zeros_like(frame.mean)), matrix)
    return place(shifted - be.product(frame.mean, matrix), frame)
