"""The rearrangements of a resampling test: all the distinct ones, or random ones.

An arrangement is ``(n,)`` integers that give each row of the data a row of a *table*: of the
design or, for sign flips, of the design followed by its negative.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, Backend, Draws, Tree, backend_of
from ..._inputs.checks import Index, check_memory, read_rng, require
from ..._inputs.datasets import DataSets
from ..._inputs.labels import read_host_groups
from ..._inputs.progress import progress_bar
from .enumeration import enumeration, traced_enumeration

_AT_ONCE = 1024
"""Arrangements made at a time. It is fixed, since a JAX key's draws depend on it."""


class Layout(NamedTuple):
    """What all the arrangements of a call have in common."""

    identity: Array  # (n,): the observed arrangement
    strata: Array | None = None  # (n,)
    n_enumerated: Array | None = None
    """The number of arrangements if all are used; any after them are the identity. If they are
    random, None, or 0 where a trace had to leave that open."""


@dataclass
class Arrangements:
    """A source of `total` arrangements, which makes them a block at a time."""

    total: int
    layout: Layout
    make: Callable[[Any, Any, int], Array]  # (draws, start, count) -> (count, n), called in order
    draws: Draws | None = None

    @property
    def at_once(self) -> int:
        """A power of two."""
        room = max(2**22 // self.layout.identity.shape[0], 1)
        return min(_AT_ONCE, 2 ** (room.bit_length() - 1), 2 ** (self.total - 1).bit_length())

    def _block(self, be: Backend, draws: Draws | None, start: Any, size: int) -> Array:
        """The next arrangements, ``(·, size, n)``. Copies of the identity fill the last block."""
        xp, identity = be.xp, self.layout.identity
        n = identity.shape[0]
        if draws is not None and draws.traceable:  # one shape for all, so that a loop compiles
            block = self.make(draws, start, self.at_once)
            block = xp.where(be.arange(self.at_once)[:, None] < self.total - start, block, identity)
        else:
            block = self.make(draws, start, min(self.at_once, self.total - start))
        if short := -block.shape[0] % size:
            block = xp.concat(
                [block, xp.broadcast_to(xp.astype(identity, block.dtype), (short, n))]
            )
        return xp.reshape(block, (-1, size, n))

    def run(
        self,
        be: Backend,
        step: Callable[[Array, Tree], Tree],
        state: Tree,
        size: int,
        progress: bool | None,
        scored_arrays: Tree,
    ) -> tuple[Tree, Array, int]:
        """Run ``state = step(orders, state)`` on all of them, as a loop if the arrays are traced.

        Returns the state, the number that a p-value divides by, and the number that were scored.
        """
        xp, layout, scored = be.xp, self.layout, 0
        if be.is_traced(scored_arrays, layout):
            state, scored = self._fold(be, step, state, size)
        else:
            with progress_bar(self.total, progress, "resamples") as shown:
                for start in range(0, self.total, self.at_once):
                    block = self._block(be, self.draws, start, size)
                    for at in range(-(-min(self.at_once, self.total - start) // size)):
                        state, scored = step(block[at, ...], state), scored + size
                        shown.update(min(size, self.total - shown.n))
        # Random arrangements are joined by the observed one.
        total = be.asarray(self.total + 1, layout.identity.dtype)
        if layout.n_enumerated is not None:
            total = xp.where(
                layout.n_enumerated > 0, xp.astype(layout.n_enumerated, total.dtype), total
            )
        return state, total, scored

    def _fold(
        self, be: Backend, step: Callable[[Array, Tree], Tree], state: Tree, size: int
    ) -> tuple[Tree, int]:
        """Run ``state = step(orders, state)`` as a compiled loop, and count the arrangements.

        A key draws inside the loop. Other arrangements are all constants of the program.
        """
        starts = range(0, self.total, self.at_once)

        def over(block: Array, state: Tree) -> Tree:
            return be.loop(block.shape[0], lambda at, state: step(block[at], state), state)

        if self.draws is None or not self.draws.traceable:
            every = be.xp.concat([self._block(be, self.draws, start, size) for start in starts])
            return over(every, state), every.shape[0] * size

        def draw_and_step(at: Any, carried: Tree) -> Tree:
            draws = be.draws(carried[0])
            block = self._block(be, draws, at * self.at_once, size)
            return draws.source, over(block, carried[1])

        state = be.loop(len(starts), draw_and_step, (self.draws.source, state))[1]
        return state, len(starts) * self.at_once


class Plan(NamedTuple):
    """How a call is resampled."""

    arrangements: Arrangements
    copies: tuple[Array, Array] | None  # see `_repeated_rows`
    family_axes: Index | None


def plan_for(
    data: DataSets,
    arrange: Callable[[Array, Callable[[], Draws]], Arrangements],
    rng: Any,
    family_axes: Index | None,
) -> Plan:
    """Choose the rows to rearrange. `arrange` is `permutations` or `sign_flips` for them."""
    be = data.be

    def draws() -> Draws:
        # Under jit even a new constant is traced, whichever argument brought the trace.
        return read_rng(be, rng, data.x, data.weights, be.arange(1) + 0)

    source = None if rng is None else draws()  # a bad `rng` fails even if it is not needed

    def over(copies: tuple[Array, Array] | None) -> Plan:
        rows = np.arange(data.x.shape[1]) if copies is None else copies[0]
        return Plan(arrange(rows, lambda: source or draws()), copies, family_axes)

    copies = _repeated_rows(data)
    # Padding must not stop an enumeration. Random draws keep it, so as not to depend on the batch.
    if copies is None and (used := _without_padding(be, data.weights)) is not None:
        plan = over(used)
        if plan.arrangements.layout.n_enumerated is not None:
            return plan
    return over(copies)


def read_strata(strata: Any, n: int) -> tuple[Array | None, Array | None]:
    """Codes under n, on the host unless the labels are traced; and flags for missing labels."""
    source = backend_of(strata)
    if strata is None:
        return None, None
    if len(shape := np.shape(strata) if not hasattr(strata, "shape") else strata.shape) != 1:
        raise ValueError(
            f"`strata` must hold one label for each of the {n} rows, shared by the batch; "
            f"got shape {tuple(shape)}."
        )
    if source.is_traced(strata) and shape == (n,):
        missing = strata != strata if source.xp.isdtype(strata.dtype, "real floating") else None
        return source.xp.searchsorted(source.xp.sort(strata), strata), missing
    labels = read_host_groups(strata, n, None, "strata", allow_missing=True)
    return labels.codes, labels.missing


def _repeated_rows(data: DataSets) -> tuple[Array, Array] | None:
    """For frequencies above 1, the row and the serial number of each copy; else None."""
    be, weights, (b, _, p) = data.be, data.weights, data.x.shape
    if weights is None or be.is_traced(weights):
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
    most = be.to_numpy(be.xp.max(weights[:, :, 0], axis=0))
    remedy = "Resampling repeats each row as often as its weight says: use n_resamples=0."
    check_memory(be, data.x, (b, int(most.sum(dtype=float)), p), "The repeated rows", remedy)
    most = most.astype(int)
    rows = np.repeat(np.arange(len(most)), most)
    return rows, np.arange(len(rows)) - (np.cumsum(most) - most)[rows]


def _without_padding(be: Backend, weights: Array | None) -> tuple[Array, Array] | None:
    """The same for the rows that some data set has, if there are others; else None."""
    if weights is None or be.is_traced(weights):
        return None
    rows = np.flatnonzero(be.to_numpy(be.xp.any(weights[:, :, 0] > 0, axis=0)))
    return (rows, np.zeros_like(rows)) if 0 < len(rows) < weights.shape[1] else None


def among_present_rows(be: Backend, orders: Array, absent: Array, layout: Layout) -> Array:
    """The permutations ``(..., n)`` that `orders` induce on the rows that are not absent."""
    keys = be.xp.astype(absent, orders.dtype)
    if layout.strata is not None:
        keys = keys + 2 * be.xp.astype(layout.strata, orders.dtype)
    return _induced(be, orders, keys)


def _induced(be: Backend, orders: Array, keys: Array) -> Array:
    """What permutations become when only rows of equal key may trade places. The two broadcast.

    The rows of a key keep the order in which a permutation lists them, which is again uniform.
    """
    xp, n = be.xp, keys.shape[-1]
    keys = xp.astype(keys, xp.int16 if n < 2**14 else xp.int32)  # short keys sort in linear time
    listed = xp.take_along_axis(keys, orders, axis=-1)
    place = xp.argsort(xp.argsort(keys, axis=-1, stable=True), axis=-1)
    source = xp.take_along_axis(xp.argsort(listed, axis=-1, stable=True), place, axis=-1)
    return xp.take_along_axis(orders, source, axis=-1)


def permutations(
    be: Backend,
    design: list[Array],
    strata: Array | None,
    n_resamples: int,
    rows: Array,
    draws: Callable[[], Draws],
) -> Arrangements:
    """The arrangements of a design, given as ``(..., n, ·)`` arrays, over these of its rows."""
    xp, identity = be.xp, be.arange(len(rows))
    keys = None if strata is None else xp.take(be.asarray(strata), be.asarray(rows))
    traced = None
    if any(backend_of(array).is_traced(array) for array in [*design, strata]):
        traced = traced_enumeration(be, design, keys, rows, n_resamples)
    elif every := enumeration(
        design, np.zeros(len(rows), int) if strata is None else strata[rows], rows, n_resamples
    ):
        return Arrangements(
            every.total,
            Layout(identity, keys, be.asarray(every.total)),
            lambda _, start, count: be.asarray(every.between(start, start + count)),
        )

    def draw(draws: Draws, start: Any, count: int) -> Array:
        orders = draws.permutations(count, len(rows))
        orders = orders if keys is None else _induced(be, orders, keys[None, :])
        if traced is None:
            return orders
        return xp.where(traced.total == 0, orders, traced.block(start, count))

    return Arrangements(n_resamples, Layout(identity, keys, traced and traced.total), draw, draws())


def sign_flips(
    be: Backend, n_resamples: int, rows: Array, draws: Callable[[], Draws]
) -> Arrangements:
    """Arrangements that add n to the position of each row whose sign is changed."""
    n = len(rows)
    identity = be.arange(n)
    if n < n_resamples.bit_length():

        def bits(_: None, start: int, count: int) -> Array:
            flipped = np.arange(start, start + count)[:, None] >> np.arange(n) & 1
            return be.asarray(np.arange(n) + n * flipped)

        return Arrangements(2**n, Layout(identity, n_enumerated=be.asarray(2**n)), bits)

    def draw(draws: Draws, _: Any, count: int) -> Array:
        return be.xp.where(draws.normal((count, n), be.xp.float32) < 0, identity + n, identity)

    return Arrangements(n_resamples, Layout(identity), draw, draws())
