"""The rearrangements of a resampling test: all the distinct ones, or random ones.

An arrangement is ``(n,)`` integers that give each row of the data a row of a *table*: of the
design or, for sign flips, of the column (+1, -1).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, Draws, backend_of
from .._inputs.checks import require
from .arguments import read_labels
from .enumeration import enumeration, traced_enumeration

_AT_ONCE = 1024
"""Arrangements made at a time. It is fixed, since a JAX key's draws depend on it."""


class Layout(NamedTuple):
    identity: Array  # (n,): the observed arrangement
    strata: Array | None = None  # (n,)
    listed: Array | None = None
    """The number of arrangements if all are used; any after them are the identity. If they are
    random, None, or 0 where a trace had to leave that open."""


@dataclass
class Arrangements:
    total: int
    layout: Layout
    make: Callable[[int, int], Array]  # (start, count) -> (count, n), to be called in order

    @property
    def at_once(self) -> int:
        """A power of two."""
        room = max(2**22 // self.layout.identity.shape[0], 1)
        return min(_AT_ONCE, 2 ** (room.bit_length() - 1), 2 ** (self.total - 1).bit_length())

    def in_steps(self, be: Backend, size: int) -> Iterator[Array]:
        """Blocks ``(·, size, n)``. Copies of the identity fill the last."""
        identity = self.layout.identity
        n = identity.shape[0]
        for start in range(0, self.total, self.at_once):
            block = self.make(start, min(self.at_once, self.total - start))
            if short := -block.shape[0] % size:
                filler = be.xp.broadcast_to(be.xp.astype(identity, block.dtype), (short, n))
                block = be.xp.concat([block, filler])
            yield be.xp.reshape(block, (-1, size, n))


def read_strata(strata: Any, n: int) -> Array | None:
    """Codes under n: on the host, unless the labels are traced."""
    source = backend_of(strata)
    if strata is None:
        return None
    if len(shape := np.shape(strata) if not hasattr(strata, "shape") else strata.shape) != 1:
        raise ValueError(
            f"`strata` must hold one label for each of the {n} rows, shared by the batch; "
            f"got shape {tuple(shape)}."
        )
    if source.is_lazy(strata) and shape == (n,):
        return source.xp.searchsorted(source.xp.sort(strata), strata)
    return read_labels(strata, n, None, "strata").codes


def require_mixing(effect: list[Array], strata: Array | None, name: str) -> None:
    """Refuse strata within which the ``(..., n, ·)`` arrays to be tested never vary."""
    if strata is None or backend_of(strata).is_lazy(strata) or not strata.any():
        return
    first = np.unique(strata, return_index=True)[1][strata]
    for array in effect:
        own = backend_of(array)
        if (
            0 in array.shape
            or own.any(own.xp.take(array, own.asarray(first), axis=-2) != array) is not False
        ):
            return
    raise ValueError(
        f"`{name}` are constant within each of the `strata`, so no permutation changes them. "
        "Use strata in which they vary, or test the means of the strata as the rows."
    )


def repeated_rows(be: Backend, weights: Array | None) -> tuple[Array, Array] | None:
    """For frequencies above 1, the row and the serial number of each copy; else None."""
    if weights is None or be.is_lazy(weights):
        return None
    require(
        be,
        weights != be.xp.round(weights),
        lambda at: (
            f"`weights` holds {float(be.to_numpy(weights[at])):g} at row {at[1]}. Resampling "
            "treats a weight as a number of equal rows: use whole numbers, or n_resamples=0."
        ),
    )
    if not be.any(weights > 1):
        return None
    most = be.to_numpy(be.xp.max(weights[:, :, 0], axis=0)).astype(int)
    rows = np.repeat(np.arange(len(most)), most)
    return rows, np.arange(len(rows)) - (np.cumsum(most) - most)[rows]


def without_padding(be: Backend, weights: Array | None) -> tuple[Array, Array] | None:
    """The same for the rows that some data set has, if there are others; else None."""
    if weights is None or be.is_lazy(weights):
        return None
    rows = np.flatnonzero(be.to_numpy(be.xp.any(weights[:, :, 0] > 0, axis=0)))
    return (rows, np.zeros_like(rows)) if 0 < len(rows) < weights.shape[1] else None


def induced(be: Backend, orders: Array, keys: Array) -> Array:
    """What ``(r, n)`` permutations become when only rows of equal key may trade places.

    The rows of a key keep the order in which a permutation lists them, which is again uniform.
    `keys` is ``(b, n)``, and the result ``(b, r, n)``.
    """
    xp = be.xp
    (b, n), r = keys.shape, orders.shape[0]
    keys = xp.astype(keys, xp.int16 if n < 2**14 else xp.int32)  # short keys sort in linear time
    listed = xp.reshape(xp.take(keys, xp.reshape(orders, (-1,)), axis=1), (b, r, n))
    place = xp.argsort(xp.argsort(keys, axis=-1, stable=True), axis=-1)[:, None, :]
    source = xp.take_along_axis(xp.argsort(listed, axis=-1, stable=True), place, axis=-1)
    return xp.take_along_axis(orders[None, :, :], source, axis=-1)


def permutations(
    be: Backend,
    design: list[Array],
    strata: Array | None,
    rows: Array,
    n_resamples: int,
    draws: Callable[[], Draws],
) -> Arrangements:
    """The arrangements of a design, given as ``(..., n, ·)`` arrays, over these of its rows."""
    xp, identity = be.xp, be.arange(len(rows))
    keys = None if strata is None else xp.take(be.asarray(strata), be.asarray(rows))
    listed = None
    if any(backend_of(array).is_lazy(array) for array in [*design, strata]):
        listed = traced_enumeration(be, design, keys, rows, n_resamples)
    elif every := enumeration(
        design, np.zeros(len(rows), int) if strata is None else strata[rows], rows, n_resamples
    ):
        return Arrangements(
            every.total,
            Layout(identity, keys, be.asarray(every.total)),
            lambda start, count: be.asarray(every.between(start, start + count)),
        )
    source = draws()
    found = None if listed is None else xp.count_nonzero(listed[:, 0] >= 0)

    def draw(start: int, count: int) -> Array:
        orders = source.permutations(count, len(rows))
        orders = orders if keys is None else induced(be, orders, keys[None, :])[0, ...]
        if listed is None:
            return orders
        own = listed[start : start + count]
        return xp.where(found == 0, orders, xp.where(own < 0, identity, own))

    return Arrangements(n_resamples, Layout(identity, keys, found), draw)


def sign_flips(be: Backend, n: int, n_resamples: int, draws: Callable[[], Draws]) -> Arrangements:
    """Arrangements with a 1 for each row whose sign is changed."""
    identity = be.arange(n) * 0
    if n < n_resamples.bit_length():

        def bits(start: int, count: int) -> Array:
            return be.asarray(np.arange(start, start + count)[:, None] >> np.arange(n) & 1)

        return Arrangements(2**n, Layout(identity, listed=be.asarray(2**n)), bits)
    source = draws()

    def draw(_: int, count: int) -> Array:
        return be.xp.astype(source.normal((count, n), be.xp.float32) < 0, identity.dtype)

    return Arrangements(n_resamples, Layout(identity), draw)
