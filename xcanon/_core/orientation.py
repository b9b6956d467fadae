"""Obenchain's orientation (2.11): the echelon rotation of the rows, last first."""

from .._backend import Array, Backend, Limits, Tree, copied, jit
from .echelon import Echelon, qr_rotation, select_pivots
from .factor import factor, fused_factorization
from .factorization import (
    Factorization,
    amplification,
    apply,
    centred,
    uncentred_length,
    with_full_rank_relations,
    with_scale,
)
from .jvp import echelon_jvp
from .moments import tree_sum, weigh
from .tolerances import CLEAR, Tolerance, limits


def orientation(
    be: Backend, x: Array, weights: Array | None, frame: Factorization, *, tolerance: Tolerance
) -> Array:
    """The ``(b, m, m)`` rotation of the frame's basis to W. Differentiable while pivots stay."""
    echelon = be.map_entries(_echelon, be.stop_gradient((x, weights, frame)), tolerance=tolerance)
    if not be.is_traced(x, frame):
        return echelon.rotation
    rows = apply(be, be.take_rows(x, echelon.pivots), frame, frame.transform)
    return be.custom_jvp(_already_found, echelon_jvp, rows, echelon.rotation, echelon.inverse)[0]


def oriented_factorization(
    be: Backend, x: Array, weights: Array | None, tolerance: Tolerance
) -> tuple[Factorization, Array]:
    """A frame that follows the variables, and its `orientation`."""
    fused = fused_factorization(be, x, weights, None, tolerance, orient=True)
    if fused is None:
        return _factor_and_orient(be, x, weights, tolerance=tolerance)
    frame, rotation, needs_fallback = fused
    found = with_scale(be, with_full_rank_relations(be, frame)), rotation
    if not be.any(needs_fallback):
        return found
    return be.recompute_where(
        needs_fallback, copied(found), _factor_and_orient, (x, weights), tolerance=tolerance
    )


def _factor_and_orient(
    be: Backend, x: Array, weights: Array | None, *, tolerance: Tolerance
) -> tuple[Factorization, Array]:
    frame = with_scale(be, factor(be, x, weights, tolerance=tolerance, by_variable=True))
    return frame, orientation(be, x, weights, frame, tolerance=tolerance)


def _echelon(be: Backend, *data: Tree, tolerance: Tolerance) -> Echelon:
    echelon, tied = _from_last_rows(be, *data, tolerance=tolerance)
    return be.recompute_where(tied, echelon, _from_all_rows, data, tolerance=tolerance)


def orientation_from_tail(
    be: Backend, tail: Array, frame: Factorization, tolerance: Tolerance
) -> Array:
    """The same for one data set of which only some rows were kept, the last m among them."""
    xp, m = be.xp, frame.transform.shape[-1]
    if tail.shape[1] >= m:
        echelon, tied = _from_last_rows(be, tail, None, frame, tolerance=tolerance)
        if not be.any(tied):
            return echelon.rotation
    # Where a direction is barely above the rounding, every kept row may count as a tie in it.
    # The basis's own axes, which the walk meets last, then complete the rotation.
    axes = xp.where(xp.any(frame.transform != 0, axis=1, keepdims=True), be.eye(m, tail.dtype), 0.0)
    z = xp.concat([axes, centred(be, tail, frame) @ frame.transform], axis=1)
    return _select_last_first(be, z, frame, tolerance).rotation


def _already_found(be: Backend, rows: Array, rotation: Array, inverse: Array) -> Tree:
    return rotation, inverse


def _noise(be: Backend, z: Array, frame: Factorization, bound: Limits) -> Array:
    """The rounding of each row of the basis: that of a typical row, or more if far out."""
    xp = be.xp
    typical = amplification(be, uncentred_length(be, frame), frame.transform) / frame.count[:, 0, 0]
    growth = amplification(be, frame.length, frame.transform) / z.shape[-1]
    return bound.tie * xp.sqrt(xp.maximum(typical[:, None], growth[:, None] * be.squares(z)))


@jit
def _from_last_rows(
    be: Backend, x: Array, weights: Array | None, frame: Factorization, *, tolerance: Tolerance
) -> tuple[Echelon, Array]:
    """Take the last rows as the pivots, and flag the data sets where one might be a tie."""
    xp = be.xp
    b, n, _ = x.shape
    m = frame.transform.shape[-1]
    if weights is None:
        pivots = be.full((b, 1), n - 1) - be.arange(m)
        rows = xp.flip(x[:, n - m :, :], axis=1)
    else:
        absent = xp.astype(xp.flip(weights[:, :, 0], axis=1) == 0, xp.int8)
        pivots = n - 1 - xp.argsort(absent, axis=1, stable=True)[:, :m]
        rows = be.take_rows(x, pivots)
    z = centred(be, rows, frame) @ frame.transform
    noise = _noise(be, z, frame, limits(be, x, tolerance))
    rotation, inverse, ratios = qr_rotation(be, z, noise, frame.rank)
    clear = be.squares(xp.reshape(ratios, (b, m * m))) < CLEAR**-2
    return Echelon(rotation, inverse, pivots), ~clear & (frame.rank >= 0)


def _from_all_rows(
    be: Backend, x: Array, weights: Array | None, frame: Factorization, *, tolerance: Tolerance
) -> Echelon:
    z = apply(be, x, frame, frame.transform)
    # A mean that is good enough for the basis can still move a row off a tie.
    z -= tree_sum(be, weigh(z, weights))[:, None, :] / frame.count
    z = z if weights is None else be.xp.where(weights > 0, z, 0.0)
    return _select_last_first(be, z, frame, tolerance)


def _select_last_first(
    be: Backend, z: Array, frame: Factorization, tolerance: Tolerance
) -> Echelon:
    """The echelon rotation of rows of the frame's basis, last first, skipping ties."""
    xp, bound = be.xp, limits(be, z, tolerance)
    z = xp.flip(z, axis=1)
    noise = _noise(be, z, frame, bound)
    # Each direction has a sum of squares of 1, so rows under the cap cannot hide one.
    found = select_pivots(be, z, noise, bound.tie_cap / xp.sqrt(frame.count[:, 0, 0]), frame.rank)
    return found._replace(pivots=z.shape[1] - 1 - found.pivots)
