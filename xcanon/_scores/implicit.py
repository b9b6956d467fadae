"""Derivatives of standardised scores, by the implicit function theorem.

The coordinates solve ``F(coordinates, data) = 0``. Newton's steps from that solution, with its
Jacobian held fixed, leave the value as it is, and each makes one more order of derivative exact.
So no derivative passes through the iteration.

A step takes coordinates y to ``y + y @ E - m``. The unknowns are the k * k entries of E and then
the k of m. The equations are the k * k of `shape_error`, and then the k of the scores' mean.
"""

from .._backend import Array, Backend, jit
from .._core.second_order import to_second_order
from .._core.tolerances import precision
from .spatial import Coordinates, Kind, over_pairs, polar, spatial_scores
from .standardisation import shape_error, used_axes

_ORDERS = 2


def standardised_scores(
    be: Backend, x: Array, shares: Array, solution: Coordinates, *, kind: Kind
) -> Array:
    """`spatial_scores` at a solution, with the derivatives that its moving with the data gives."""
    scores = be.with_derivative_of(
        _at_solution, _after_newton_steps, x, shares, solution, kind=kind
    )
    return to_second_order(be, scores, "`rank_scores`")


@jit
def _at_solution(be: Backend, x: Array, shares: Array, at: Coordinates, *, kind: Kind) -> Array:
    return spatial_scores(be, x, shares, at, kind)


def _after_newton_steps(
    be: Backend, x: Array, shares: Array, solution: Coordinates, *, kind: Kind
) -> Array:
    xp, (b, _, k) = be.xp, solution.transform.shape
    used = used_axes(be, solution.transform)
    inverse = _inverse_jacobian(be, *be.stop_gradient((x, shares, solution)), kind=kind)

    def newton_step(_: int, at: Coordinates) -> Coordinates:
        scores = spatial_scores(be, x, shares, at, kind)
        shape = xp.reshape(shape_error(be, scores, shares, used), (b, 1, k * k))
        errors = xp.concat([shape, shares.mT @ scores], axis=2)
        step = xp.reshape(-errors @ inverse, (b, k + 1, k))
        change = be.eye(k, x.dtype) + step[:, :k, :]
        return Coordinates(at.transform @ change, at.anchor, at.offset @ change + step[:, k:, :])

    return spatial_scores(be, x, shares, be.loop(_ORDERS, newton_step, solution), kind)


def _inverse_jacobian(
    be: Backend, x: Array, shares: Array, at: Coordinates, *, kind: Kind
) -> Array:
    """The matrix that takes a row of errors to the row of unknowns that would cause them."""
    xp, (b, n, _), k = be.xp, x.shape, at.transform.shape[2]
    identity, used, size = be.eye(k, x.dtype), used_axes(be, at.transform), k * k + k
    rank = xp.sum(used, axis=2, keepdims=True)
    scores = spatial_scores(be, x, shares, at, kind)

    # A sign u of a vector of length r moves by u E - (u E u') u, and by ((m u') u - m) / r.
    if kind == "sign":
        cubes = _mean_cube(be, scores[:, :, :, None], be.full((1, 1), 1.0, x.dtype))
        lengths = polar(be, at.of(be, x))[1]
        nearness = xp.where((lengths > 0) & (shares > 0), 1 / lengths, 0.0)
        # On a line, or pinned to a row, the centre does not answer to the mean.
        free = (rank > 1) & xp.any(at.offset != 0, axis=2, keepdims=True)
        unit = xp.where(free, 1 / (shares.mT @ nearness), 0.0)  # of m, to balance the Jacobian
    else:
        cubes = over_pairs(be, _mean_cube, x, shares, at.transform, width=k * k)
        nearness, unit = xp.zeros_like(shares), xp.zeros_like(rank)
    by_shape = xp.reshape(scores[:, :, :, None, None] * identity, (b, n, k**3)) - cubes
    by_centre = xp.reshape(scores[:, :, :, None] * scores[:, :, None, :] - identity, (b, n, k * k))
    slopes = xp.concat([by_shape, by_centre * (nearness * unit)], axis=2)  # (b, n, size * k)

    half = xp.reshape(slopes.mT @ (scores * shares), (b, size, k * k))
    trace = shares.mT @ be.squares(scores)[:, :, None]
    of_shape = half * (2 * rank / xp.where(trace > 0, trace, 1.0))
    of_mean = xp.reshape(shares.mT @ slopes, (b, size, k))
    active = _active_part(be, used, unit > 0)
    jacobian = active @ xp.concat([of_shape, of_mean], axis=2) @ active
    jacobian = jacobian + be.eye(size, x.dtype) - active
    # By least squares with a tiny ridge: at rank n - 1, many centres give the same signs.
    ridge = precision(be, x).eps ** 0.375 * be.eye(size, x.dtype)
    stacked = xp.concat([jacobian, xp.broadcast_to(ridge, jacobian.shape)], axis=1)
    root = be.invert_upper(be.qr_r(stacked))
    units = xp.where(be.arange(size) < k * k, xp.ones_like(unit), unit)
    return active @ root @ (jacobian @ root).mT * units


def _mean_cube(be: Backend, signs: Array, shares: Array) -> Array:
    """The third moments of each row's signs, ``(b, rows, k**3)``."""
    b, rows, k, n = signs.shape
    squares = be.xp.reshape(signs[:, :, :, None, :] * signs[:, :, None, :, :], (b, rows, k * k, n))
    return be.xp.reshape(squares @ (signs.mT * shares), (b, rows, k**3))


def _active_part(be: Backend, used: Array, centre_is_free: Array) -> Array:
    """The projection onto the unknowns that matter, which are also the independent equations.

    Those are the symmetric E of trace 0, and a free m, both on the axes within the rank.
    """
    xp, (b, _, k) = be.xp, used.shape
    index = be.arange(k * k + k)
    is_shape, row, column = index < k * k, index // k, index % k
    transposed = xp.where(is_shape, column * k + row, index)
    symmetric = (
        be.eye(k * k + k, used.dtype) + xp.astype(index[:, None] == transposed, used.dtype)
    ) / 2
    pairs = xp.reshape(used.mT * used, (b, 1, k * k))
    kept = xp.concat([pairs, xp.where(centre_is_free, used, 0.0)], axis=2)
    diagonal = xp.where(row == column, kept, 0.0)
    rank = xp.sum(used, axis=2, keepdims=True)
    return symmetric * kept - diagonal.mT * diagonal / xp.where(rank > 0, rank, 1.0)
