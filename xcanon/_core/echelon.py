"""The rotation that makes a list of vectors triangular, skipping those that add no direction."""

from typing import NamedTuple

from .._backend import Array, Backend
from .tolerances import CLEAR


class Echelon(NamedTuple):
    """``vectors[pivots] @ rotation`` is lower triangular with a positive diagonal.

    Beyond the rank, `rotation` and `inverse` are zero and `pivots` means nothing.
    """

    rotation: Array  # (b, m, m)
    inverse: Array  # (b, m, m), of that triangle
    pivots: Array  # (b, m)


class _Search(NamedTuple):
    echelon: Echelon
    noise: Array  # (b, m), of the pivots
    found: Array  # (b,), pivots so far
    position: Array  # (b,), of the next vector to look at


def qr_rotation(
    be: Backend, vectors: Array, noise: Array, rank: Array
) -> tuple[Array, Array, Array]:
    """The rotation and inverse of `Echelon`, if the first `rank` of m vectors are its pivots.

    Also ``(b, m, m)`` ratios: those in row j are the terms of pivot j's noise, counted as in
    `select_pivots`, over its residual.
    """
    xp, m = be.xp, vectors.shape[-1]
    identity = xp.broadcast_to(be.eye(m, vectors.dtype), vectors.shape)
    reduced = be.qr_r(xp.concat([vectors.mT, identity], axis=-1))  # [R, Q.mT]
    used = be.arange(m)[:, None] < rank[:, None, None]
    negative = be.diagonal(reduced[:, :, :m])[:, :, None] < 0
    reduced = xp.where(used, xp.where(negative, -reduced, reduced), 0.0)
    inverse = be.invert_upper(xp.where(used.mT, reduced[:, :, :m], identity))
    inverse = xp.where(used, inverse.mT, 0.0)
    return reduced[:, :, m:].mT, inverse, inverse * noise[:, None, :]


def _head_start(be: Backend, vectors: Array, noise: Array, rank: Array) -> _Search:
    """Take the leading vectors as pivots by one QR, up to the first that might be a tie."""
    xp, m = be.xp, vectors.shape[-1]
    vectors, noise, slots = vectors[:, :m, :], noise[:, :m], be.arange(m)
    rotation, inverse, ratios = qr_rotation(be, vectors, noise, rank)
    clear = (be.squares(ratios) < CLEAR**-2) & (slots < rank[:, None])
    found = xp.min(xp.where(clear, m, slots), axis=1)
    taken = slots < found[:, None]
    rotation = xp.where(taken[:, None, :], rotation, 0.0)
    inverse = xp.where(taken[:, :, None], inverse, 0.0)
    echelon = Echelon(rotation, inverse, xp.where(taken, slots, 0))
    return _Search(echelon, xp.where(taken, noise, 0.0), found, found)


def select_pivots(be: Backend, vectors: Array, noise: Array, cap: Array, rank: Array) -> Echelon:
    """Take `rank` pivots from ``(b, n, m)`` vectors, first to last.

    A vector is skipped when its residual from the pivots so far is within the noise of that
    residual, and under `cap`. The noise counts its own `noise` ``(b, n)``, and that of each pivot
    times its coefficient. Each step looks at a window of vectors and accepts at most one.
    """
    xp = be.xp
    b, n, m = vectors.shape
    size = min(n, max(8, min(n // 4, be.block_size) // m))
    window, slots = be.arange(size), be.arange(m)

    def unfinished(state: _Search) -> Array:
        return (state.found < rank) & (state.position < n)

    def step(state: _Search) -> _Search:
        rotation, inverse, pivots = state.echelon
        at = state.position[:, None] + window
        inside = (at < n) & unfinished(state)[:, None]
        at = xp.where(inside, at, 0)
        own_noise = be.take_rows(noise[:, :, None], at)[:, :, 0]
        residual = be.take_rows(vectors, at)
        along = residual @ rotation
        residual = residual - along @ rotation.mT
        residual = residual - (residual @ rotation) @ rotation.mT
        coefficients = along @ inverse
        inherited = coefficients * state.noise[:, None, :]
        allowed = xp.minimum(own_noise**2 + be.squares(inherited), cap[:, None] ** 2)
        squares = be.squares(residual)
        first = xp.min(xp.where(inside & (squares > allowed), window, size), axis=1)
        accepted, place = first < size, state.position + first

        # One gather for all that is known of the vector, since each is a kernel to compile.
        known = [residual, coefficients, own_noise[:, :, None], squares[:, :, None]]
        known = be.take_rows(xp.concat(known, axis=-1), xp.where(accepted, first, 0)[:, None])
        axis, norm = known[:, :, :m], xp.sqrt(known[:, :, 2 * m + 1 :])
        slot = (slots == state.found[:, None]) & accepted[:, None]
        row = xp.astype(slot, vectors.dtype)[:, None, :] - known[:, :, m : 2 * m]
        echelon = Echelon(
            xp.where(slot[:, None, :], (axis / norm).mT, rotation),
            xp.where(slot[:, :, None], row / norm, inverse),
            xp.where(slot, place[:, None], pivots),
        )
        return _Search(
            echelon,
            xp.where(slot, known[:, :, 2 * m], state.noise),
            xp.where(accepted, state.found + 1, state.found),
            xp.where(accepted, place + 1, place),
        )

    # A tie by chance comes late. In a compiled loop the steps up to it cost little.
    if 8 < m <= n and not be.is_traced(vectors):
        start = _head_start(be, vectors, noise, rank)
    else:
        zeros, none = be.full((b, m, m), 0.0, vectors.dtype), be.full((b,), 0, window.dtype)
        empty = Echelon(zeros, zeros, be.full((b, m), 0, window.dtype))
        start = _Search(empty, zeros[:, 0, :], none, none)
    return be.loop_while(unfinished, step, start).echelon
