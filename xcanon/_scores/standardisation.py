"""Inner standardisation: the coordinates in which the scores have mean 0 and are spherical.

Each step whitens the rows by the covariance of their scores, as in Tyler's iteration. Ranks have
mean 0 in any coordinates. For signs, the step also moves the centre towards the spatial median.
"""

from typing import NamedTuple

from .._backend import Array, Backend, jit, tree_map
from .._core.location import composed
from .._core.tolerances import precision
from .spatial import Coordinates, Kind, mean_size, polar, shortest, spatial_scores

MOST_STEPS = {"rank": 500, "sign": 5000}
"""Most data sets take 10 to 40. A step for signs is far cheaper, and small samples need more."""

_SMALL_BATCH = 2**20
"""On a GPU, a step on so few numbers costs no more than its launches."""


class Iteration(NamedTuple):
    """Each field but the first is ``(b,)``."""

    coordinates: Coordinates
    pinned: Array  # the centre of the signs has been found to be a row, and stays there
    accuracy: Array  # to which the scores must meet their conditions
    converged: Array
    running: Array
    steps: Array


class _Anchored(NamedTuple):
    """Rows less the anchor."""

    y: Array  # (b, n, k), transformed, and stored by column
    size: Array  # (b, n, 1), the `mean_size` of y
    bound: Array  # (b, n, 1), what that would be if nothing cancelled


def _anchored(be: Backend, x: Array, at: Coordinates) -> _Anchored:
    differences = x - be.take_rows(x, at.anchor)
    y = (at.transform.mT @ differences.mT).mT
    return _Anchored(y, mean_size(be, y), be.xp.abs(differences) @ mean_size(be, at.transform))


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
    if not (be.compiles or be.on_host(x)):
        return _in_step(be, x, shares, start, kind=kind)

    def step(state: Iteration) -> Iteration:
        return be.recompute_where(state.running, state, _step, (x, shares, state), kind=kind)

    return be.loop_while(lambda state: state.running, step, start)


def _in_step(be: Backend, x: Array, shares: Array, state: Iteration, *, kind: Kind) -> Iteration:
    """For a GPU: the batch keeps its shape, so that a step can be replayed, until few are left."""
    b, n, p = x.shape
    few = b // 4 if b * n * p * (n if kind == "rank" else 1) > _SMALL_BATCH else 0
    state = be.loop_while(
        lambda state: be.xp.count_nonzero(state.running) > few if few else state.running,
        lambda state: _step_where_running(be, x, shares, state, kind=kind),
        state,
    )
    return be.recompute_where(state.running, state, _in_step, (x, shares, state), kind=kind)


@jit
def _step_where_running(
    be: Backend, x: Array, shares: Array, state: Iteration, *, kind: Kind
) -> Iteration:
    def chosen(new: Array, old: Array) -> Array:
        return be.xp.where(state.running[(..., *[None] * (new.ndim - 1))], new, old)

    return tree_map(chosen, _step(be, x, shares, state, kind=kind), state)


def _step(be: Backend, x: Array, shares: Array, state: Iteration, *, kind: Kind) -> Iteration:
    xp, eps = be.xp, precision(be, x).eps
    at, used = state.coordinates, used_axes(be, state.coordinates.transform)
    if kind == "sign":
        rows = _anchored(be, x, at)
        anchor = shortest(be, rows.y - at.offset, shares)
        changed = anchor != at.anchor
        at = Coordinates(at.transform, anchor, at.offset - be.take_rows(rows.y, anchor))
        if be.compiles or be.on_host(x):
            rows = be.if_any(changed, rows, _anchored, x, at)
        else:  # a look at the flags would cost a wait
            rows = _anchored(be, x, at)
        at, scores, mean_error, slack = _move_centre(be, rows, shares, at, state.pinned)
    else:
        scores = spatial_scores(be, x, shares, at, kind)
        at = at._replace(anchor=shortest(be, scores, shares))
        rows = _anchored(be, x, at)
        mean_error = slack = xp.zeros_like(state.accuracy)
    error = shape_error(be, scores, shares, used)
    whitening = be.cholesky(_lengthened(be, error, used) + be.eye(error.shape[1], x.dtype))[1]

    # Where there is no solution the transform grows singular, until rounding makes up one.
    growth = xp.where((rows.size == 0) | (shares == 0), 0.0, rows.bound / rows.size)
    rounding = eps * (shares.mT @ growth)[:, 0, 0]  # the mean error of a sign
    accuracy = xp.where(rounding > eps**0.7, rounding, eps**0.7)
    sound = (rounding < eps**0.25) & be.all_in_each(xp.isfinite(whitening))
    met = sound & (xp.maximum(xp.max(xp.abs(error), axis=(1, 2)), mean_error) <= accuracy)
    pin = met & (slack > accuracy) & ~state.pinned
    converged = met & ~pin
    return Iteration(
        Coordinates(
            composed(be, at.transform, whitening), at.anchor, composed(be, at.offset, whitening)
        ),
        pinned=state.pinned | pin,
        accuracy=accuracy,
        converged=converged,
        running=sound & ~converged & (state.steps + 1 < MOST_STEPS[kind]),
        steps=state.steps + 1,
    )


def _lengthened(be: Backend, error: Array, used: Array) -> Array:
    """Near the solution, a step of Tyler's removes only r / (r + 2) of the error, at rank r."""
    xp, rank = be.xp, be.xp.sum(used, axis=2, keepdims=True)
    near = xp.sum(be.squares(error), axis=1)[:, None, None] < 0.1
    return xp.where(near, error * (1 + 2 / xp.where(rank > 3, rank, 3.0)), error)


def _move_centre(
    be: Backend, rows: _Anchored, shares: Array, at: Coordinates, pinned: Array
) -> tuple[Coordinates, Array, Array, Array]:
    """Weiszfeld's step, but with the distance to the nearest row, the anchor, minimised exactly.

    So the centre can land on that row, and leave it. While it is there, the row's sign is the
    vector that balances the others, which makes the step continuous. Returns the new coordinates,
    the signs, the length of their mean, and the slack by which the nearest row outweighs the pull
    of the others. Where that is positive, the centre is that row.
    """
    xp, pinned, nearest = be.xp, pinned[:, None, None], rows.size == 0
    signs, distances = polar(be, rows.y - at.offset)

    others = xp.where(nearest, 0.0, shares)
    own_share = be.column_sums(shares - others)
    stiffness = be.column_sums(others / xp.where(distances > 0, distances, 1.0))
    # Times `stiffness`, this is where Weiszfeld's step would go without the nearest row.
    direction, pull = polar(be, others.mT @ signs + stiffness * at.offset)
    balance = xp.where(pull < own_share, pull / own_share, 1.0)
    signs = xp.where(nearest, xp.where(pinned, 0.0, -balance * direction), signs)
    # Until the centre is pinned, a trace of the offset keeps the direction of that row's sign.
    reach = xp.maximum(pull - own_share, precision(be, signs).eps * own_share) / stiffness
    moved = at._replace(offset=xp.where(pinned, 0.0, reach * direction))
    mean_error = xp.where(pinned, 0.0, xp.sqrt(be.squares(shares.mT @ signs))[:, :, None])
    return moved, signs, mean_error[:, 0, 0], (own_share - pull)[:, 0, 0]
