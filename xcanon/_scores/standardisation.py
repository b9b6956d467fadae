"""Inner standardisation: the coordinates in which the scores have mean 0 and are spherical.

Each step whitens the rows by the covariance of their scores, as in Tyler's iteration. Ranks have
mean 0 in any coordinates. For signs, the step also moves the centre towards the spatial median.
"""

from typing import NamedTuple

from .._backend import Array, Backend, jit
from .._core.tolerances import precision
from .spatial import Coordinates, Kind, mean_size, polar, shortest, spatial_scores

MOST_STEPS = {"rank": 500, "sign": 5000}
"""Most data sets take 10 to 60. A step for signs is far cheaper, and small samples need more."""


class Iteration(NamedTuple):
    """Each field but the first is ``(b,)``."""

    coordinates: Coordinates
    pinned: Array  # the centre of the signs has been found to be a row, and stays there
    accuracy: Array  # to which the scores must meet their conditions
    converged: Array
    running: Array
    steps: Array


def used_axes(be: Backend, transform: Array) -> Array:
    """``(b, 1, k)``: 1 for each axis within the rank, and 0 beyond it."""
    return be.xp.astype(be.xp.any(transform != 0, axis=1, keepdims=True), transform.dtype)


def shape_error(be: Backend, scores: Array, shares: Array, used: Array) -> Array:
    """The scores' second moments, scaled to a mean eigenvalue of 1, less the identity."""
    xp = be.xp
    moments = (scores * shares).mT @ scores
    trace = xp.sum(be.diagonal(moments), axis=1)[:, None, None]
    rank = xp.sum(used, axis=2, keepdims=True)
    identity = be.eye(scores.shape[2], scores.dtype) * used
    return moments * (rank / xp.where(trace > 0, trace, 1.0)) - identity


@jit
def standardise(be: Backend, x: Array, shares: Array, at: Coordinates, *, kind: Kind) -> Iteration:
    """Iterate from the coordinates `at`. Each data set stops on its own."""
    xp, b = be.xp, x.shape[0]
    running = xp.any(at.transform != 0, axis=(1, 2))
    start = Iteration(
        at,
        pinned=xp.zeros_like(running),
        accuracy=be.full((b,), 0.0, x.dtype),
        converged=~running,
        running=running,
        steps=be.full((b,), 0, at.anchor.dtype),
    )

    def step(state: Iteration) -> Iteration:
        return be.recompute_where(state.running, state, _step, (x, shares, state), kind=kind)

    return be.loop_while(lambda state: state.running, step, start)


def _step(be: Backend, x: Array, shares: Array, state: Iteration, *, kind: Kind) -> Iteration:
    xp, eps = be.xp, precision(be, x).eps
    at, used = state.coordinates, used_axes(be, state.coordinates.transform)
    if kind == "sign":
        at, scores, mean_error, slack = _move_centre(be, x, shares, at, state.pinned)
    else:
        scores = spatial_scores(be, x, shares, at, kind)
        at = at._replace(anchor=shortest(be, scores, shares))
        mean_error = slack = xp.zeros_like(state.accuracy)
    error = shape_error(be, scores, shares, used)
    whitening = be.cholesky(error + be.eye(error.shape[1], x.dtype))[1]

    # Where there is no solution the transform grows singular, until rounding makes up one.
    rounding = _rounding(be, x, shares, at)
    accuracy = xp.where(rounding > eps**0.7, rounding, eps**0.7)
    sound = (rounding < eps**0.25) & be.all_in_each(xp.isfinite(whitening))
    met = sound & (xp.maximum(xp.max(xp.abs(error), axis=(1, 2)), mean_error) <= accuracy)
    pin = met & (slack > accuracy) & ~state.pinned
    converged = met & ~pin
    return Iteration(
        Coordinates(at.transform @ whitening, at.anchor, at.offset @ whitening),
        pinned=state.pinned | pin,
        accuracy=accuracy,
        converged=converged,
        running=sound & ~converged & (state.steps + 1 < MOST_STEPS[kind]),
        steps=state.steps + 1,
    )


def _move_centre(
    be: Backend, x: Array, shares: Array, at: Coordinates, pinned: Array
) -> tuple[Coordinates, Array, Array, Array]:
    """Weiszfeld's step, but with the distance to the nearest row minimised exactly.

    So the centre can land on that row, and leave it. While it is there, the row's sign is the
    vector that balances the others, which makes the step continuous. Returns the new coordinates,
    the signs, the length of their mean, and the slack by which the nearest row outweighs the pull
    of the others. Where that is positive, the centre is that row.
    """
    xp, pinned = be.xp, pinned[:, None, None]
    y = at.of(be, x)
    anchor = shortest(be, y, shares)
    offset = -be.take_rows(y, anchor)
    y = (x - be.take_rows(x, anchor)) @ at.transform
    nearest = mean_size(be, y) == 0
    signs, distances = polar(be, y - offset)

    others = xp.where(nearest, 0.0, shares)
    own_share = xp.sum(shares - others, axis=1, keepdims=True)
    stiffness = xp.sum(others / xp.where(distances > 0, distances, 1.0), axis=1, keepdims=True)
    # Times `stiffness`, this is where Weiszfeld's step would go without the nearest row.
    direction, pull = polar(be, others.mT @ signs + stiffness * offset)
    balance = xp.where(pull < own_share, pull / own_share, 1.0)
    signs = xp.where(nearest, xp.where(pinned, 0.0, -balance * direction), signs)
    # Until the centre is pinned, a trace of the offset keeps the direction of that row's sign.
    reach = xp.maximum(pull - own_share, precision(be, x).eps * own_share) / stiffness
    moved = Coordinates(at.transform, anchor, xp.where(pinned, 0.0, reach * direction))
    mean_error = xp.where(pinned, 0.0, polar(be, shares.mT @ signs)[1])
    return moved, signs, mean_error[:, 0, 0], (own_share - pull)[:, 0, 0]


def _rounding(be: Backend, x: Array, shares: Array, at: Coordinates) -> Array:
    """The mean rounding error of a sign, ``(b,)``, from cancellation in the transform."""
    xp, differences = be.xp, x - be.take_rows(x, at.anchor)
    bound = xp.abs(differences) @ mean_size(be, at.transform)
    size = mean_size(be, differences @ at.transform)
    growth = xp.where((size == 0) | (shares == 0), 0.0, bound / size)
    return precision(be, x).eps * (shares.mT @ growth)[:, 0, 0]
