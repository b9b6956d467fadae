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


class _Walk(NamedTuple):
    echelon: Echelon
    noise: Array  # (b, m), of the pivots
    found: Array  # (b,), pivots so far
    position: Array  # (b,), of the next vector to look at


def untied(be: Backend, vectors: Array, noise: Array, rank: Array) -> tuple[Array, Array, Array]:
    """The rotation and inverse of `Echelon`, if the first `rank` of m vectors are its pivots.

    Also flags ``(b, m)`` for those whose residual is clear of its noise, counted as in `walk`.
    """
    xp, m = be.xp, vectors.shape[-1]
    identity = xp.broadcast_to(be.eye(m, vectors.dtype), vectors.shape)
    reduced = be.triangle(xp.concat([vectors.mT, identity], axis=-1))  # [R, Q.mT]
    used = be.arange(m)[:, None] < rank[:, None, None]
    signs = xp.sign(be.diagonal(reduced[:, :, :m]))[:, :, None]
    reduced = reduced * xp.where(used, signs, 0.0)
    inverse = be.invert_upper(xp.where(used.mT, reduced[:, :, :m], identity))
    inverse = xp.where(used, inverse.mT, 0.0)
    # Row j of the inverse holds pivot j's coefficients over its residual.
    return reduced[:, :, m:].mT, inverse, be.squares(inverse * noise[:, None, :]) < 1


def _head_start(be: Backend, vectors: Array, noise: Array, rank: Array) -> _Walk:
    """Take at once the first vectors, as far as each is surely a pivot."""
    xp, m = be.xp, vectors.shape[-1]
    vectors, noise, slots = vectors[:, :m, :], noise[:, :m], be.arange(m)
    rotation, inverse, clear = untied(be, vectors, noise * CLEAR, rank)
    found = xp.min(xp.where(clear & (slots < rank[:, None]), m, slots), axis=1)
    taken = slots < found[:, None]
    rotation = xp.where(taken[:, None, :], rotation, 0.0)
    inverse = xp.where(taken[:, :, None], inverse, 0.0)
    echelon = Echelon(rotation, inverse, xp.where(taken, slots, 0))
    return _Walk(echelon, xp.where(taken, noise, 0.0), found, found)


def walk(be: Backend, vectors: Array, noise: Array, cap: Array, rank: Array) -> Echelon:
    """Take `rank` pivots from ``(b, n, m)`` vectors, first to last.

    A vector is skipped when its residual from the pivots so far is within the noise of that
    residual, and under `cap`. The noise counts its own `noise` ``(b, n)``, and that of each pivot
    times its coefficient. Each step looks at a window of vectors and accepts at most one.
    """
    xp = be.xp
    b, n, m = vectors.shape
    size = min(n, max(8, n // (4 * m)))
    window, slots = be.arange(size), be.arange(m)

    def unfinished(state: _Walk) -> Array:
        return (state.found < rank) & (state.position < n)

    def step(state: _Walk) -> _Walk:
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
        new = inside & (be.squares(residual) > allowed)

        accepted = xp.any(new, axis=1)
        first = xp.argmax(xp.astype(new, xp.int8), axis=1, keepdims=True)
        # One gather for all that is known of the vector, since each is a kernel to compile.
        known = xp.concat([residual, coefficients, own_noise[:, :, None]], axis=-1)
        known = be.take_rows(known, first)
        axis, place = known[:, :, :m], state.position[:, None] + first
        axis = axis - (axis @ rotation) @ rotation.mT
        norm = xp.linalg.vector_norm(axis, axis=-1, keepdims=True)
        slot = (slots == state.found[:, None]) & accepted[:, None]
        row = xp.astype(slot, vectors.dtype)[:, None, :] - known[:, :, m : 2 * m]
        echelon = Echelon(
            xp.where(slot[:, None, :], (axis / norm).mT, rotation),
            xp.where(slot[:, :, None], row / norm, inverse),
            xp.where(slot, place, pivots),
        )
        return _Walk(
            echelon,
            xp.where(slot, known[:, :, 2 * m], state.noise),
            xp.where(accepted, state.found + 1, state.found),
            xp.where(accepted, place[:, 0] + 1, state.position + size),
        )

    # A tie by chance comes late. In a compiled loop the steps up to it cost little.
    if 8 < m <= n and not be.is_lazy(vectors):
        start = _head_start(be, vectors, noise, rank)
    else:
        zeros, none = be.full((b, m, m), 0.0, vectors.dtype), be.full((b,), 0, window.dtype)
        empty = Echelon(zeros, zeros, be.full((b, m), 0, window.dtype))
        start = _Walk(empty, zeros[:, 0, :], none, none)
    return be.loop_while(unfinished, step, start).echelon
