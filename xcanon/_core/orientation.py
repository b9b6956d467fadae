"""Obenchain's orientation (2.11): the rotation of Q that makes its last rows triangular.

Without ties, that is one QR of the last m rows, last first. A tie is a row that adds no direction
to those after it. It is skipped, and then the pivots are selected from all the rows.
"""

from .._backend import Array, Backend, Limits, RowMap, Tree, has_kernels, jit
from .echelon import Echelon, qr_rotation, select_pivots
from .factorization import Factorization
from .jvp import echelon_jvp
from .location import Location, apply, centred, row_map, uncentred_length
from .sums import present_rows, tree_sum, weigh
from .tolerances import CLEAR, Tolerance, limits
from .triangular import Triangular, amplification


def orientation(
    be: Backend, x: Array, weights: Array | None, qr: Factorization, *, tolerance: Tolerance
) -> Array:
    """The ``(b, m, m)`` rotation of Q to W. Differentiable while the pivots stay the same."""
    if not be.is_differentiated(x, weights, qr):
        return be.map_entries(_rotation, (x, weights, qr), tolerance=tolerance)
    echelon = be.map_entries(_echelon, be.stop_gradient((x, weights, qr)), tolerance=tolerance)
    rows = apply(be, be.take_rows(x, echelon.pivots), qr, qr.transform)
    return be.custom_jvp(_already_found, echelon_jvp, rows, echelon.rotation, echelon.inverse)[0]


def _rotation(
    be: Backend, x: Array, weights: Array | None, qr: Factorization, *, tolerance: Tolerance
) -> Array:
    """Take the last rows as the pivots, and select them anew where one of those may be a tie."""
    parts = row_map(qr, qr.transform), qr.count, qr.length, qr.rank
    rotation, tied = rotation_by_last_rows(be, x, weights, *parts, limits=limits(be, x, tolerance))
    if tied is None:  # the kernel has skipped the ties itself
        return rotation
    return be.recompute_where(tied, rotation, _despite_ties, (x, weights, qr), tolerance=tolerance)


@has_kernels
def rotation_by_last_rows(
    be: Backend,
    x: Array,
    weights: Array | None,
    to_basis: RowMap,
    count: Array,
    length: Array,
    rank: Array,
    *,
    limits: Limits,
) -> tuple[Array, Array]:
    """The rotation whose pivots are the last rows with weight, and flags for a possible tie."""
    shift, scale, mean, transform, _ = to_basis
    qr = Factorization(
        Location(shift, scale, mean, count, length), Triangular(transform, None), rank
    )
    echelon, tied = _from_last_rows(be, x, weights, qr, bound=limits)
    return echelon.rotation, tied


def _despite_ties(be: Backend, *data: Tree, tolerance: Tolerance) -> Array:
    return _from_all_rows(be, *data, tolerance=tolerance).rotation


def _echelon(be: Backend, *data: Tree, tolerance: Tolerance) -> Echelon:
    """`_rotation` with its pivots and their triangle, which the derivative needs."""
    echelon, tied = _from_last_rows(be, *data, bound=limits(be, data[0], tolerance))
    return be.recompute_where(tied, echelon, _from_all_rows, data, tolerance=tolerance)


def orientation_from_tail(
    be: Backend, tail: Array, qr: Factorization, tolerance: Tolerance
) -> Array:
    """`orientation` for one data set of which only some rows were kept, the last m among them."""
    xp, m = be.xp, qr.transform.shape[-1]
    if tail.shape[1] >= m:
        echelon, tied = _from_last_rows(be, tail, None, qr, bound=limits(be, tail, tolerance))
        if not be.any(tied):
            return echelon.rotation
    # Where a direction is barely above the rounding, every kept row may count as a tie in it.
    # The axes of Q, which pivot selection meets last, then complete the rotation.
    axes = xp.where(xp.any(qr.transform != 0, axis=1, keepdims=True), be.eye(m, tail.dtype), 0.0)
    z = xp.concat([axes, centred(be, tail, qr) @ qr.transform], axis=1)
    return _select_last_first(be, z, qr, tolerance).rotation


def _already_found(be: Backend, rows: Array, rotation: Array, inverse: Array) -> Tree:
    return rotation, inverse


def _noise(be: Backend, z: Array, qr: Factorization, bound: Limits) -> Array:
    """The rounding of each row of Q: that of a typical row, or more if far out."""
    xp = be.xp
    typical = amplification(be, uncentred_length(be, qr), qr.transform) / qr.count[:, 0, 0]
    growth = amplification(be, qr.length, qr.transform) / z.shape[-1]
    return bound.tie * xp.sqrt(xp.maximum(typical[:, None], growth[:, None] * be.squares(z)))


@jit
def _from_last_rows(
    be: Backend, x: Array, weights: Array | None, qr: Factorization, *, bound: Limits
) -> tuple[Echelon, Array]:
    """Take the last rows as the pivots, and flag the data sets where one might be a tie."""
    xp = be.xp
    b, n, _ = x.shape
    m = qr.transform.shape[-1]
    if weights is None:
        pivots = be.full((b, 1), n - 1) - be.arange(m)
        rows = xp.flip(x[:, n - m :, :], axis=1)
    else:
        absent = xp.astype(xp.flip(weights[:, :, 0], axis=1) == 0, xp.int8)
        pivots = n - 1 - xp.argsort(absent, axis=1, stable=True)[:, :m]
        rows = present_rows(be, be.take_rows(x, pivots), be.take_rows(weights, pivots))
    z = centred(be, rows, qr) @ qr.transform
    noise = _noise(be, z, qr, bound)
    rotation, inverse, ratios = qr_rotation(be, z, noise, qr.rank)
    clear = be.squares(xp.reshape(ratios, (b, m * m))) < CLEAR**-2
    return Echelon(rotation, inverse, pivots), ~clear & (qr.rank >= 0)


def _from_all_rows(
    be: Backend, x: Array, weights: Array | None, qr: Factorization, *, tolerance: Tolerance
) -> Echelon:
    z = present_rows(be, apply(be, x, qr, qr.transform), weights)
    # A mean that is good enough for the basis can still move a row off a tie.
    z -= tree_sum(be, weigh(z, weights))[:, None, :] / qr.count
    return _select_last_first(be, present_rows(be, z, weights), qr, tolerance)


def _select_last_first(be: Backend, z: Array, qr: Factorization, tolerance: Tolerance) -> Echelon:
    """The echelon rotation of rows of Q, last first, skipping ties."""
    xp, bound = be.xp, limits(be, z, tolerance)
    z = xp.flip(z, axis=1)
    noise = _noise(be, z, qr, bound)
    # Each direction has a sum of squares of 1, so some row exceeds this cap in it and is a pivot.
    found = select_pivots(be, z, noise, bound.tie_cap / xp.sqrt(qr.count[:, 0, 0]), qr.rank)
    return found._replace(pivots=z.shape[1] - 1 - found.pivots)
