"""The rearrangements of a resampling test: all the distinct ones, or random ones.

An arrangement is ``(n,)`` integers that give each row of the data a row of a *table*. For random
permutations the table is the design. Otherwise it has one row for each class of equal design
rows or, for sign flips, for +1 and -1.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backend import Array, Backend, Draws, backend_of
from .._inputs.checks import require
from .arguments import read_labels

_AT_ONCE = 1024
"""Arrangements made at a time. It is fixed, since a JAX key's draws depend on it."""


@dataclass
class Arrangements:
    total: int
    exhaustive: bool
    identity: Array  # (n,): the observed arrangement
    make: Callable[[int, int], Array]  # (start, count) -> (count, n), to be called in order
    strata: Array | None = None  # (n,)
    classes: int | None = None  # their number, if the table has a row for each

    @property
    def at_once(self) -> int:
        """A power of two."""
        room = max(2**22 // self.identity.shape[0], 1)
        return min(_AT_ONCE, 2 ** (room.bit_length() - 1), 2 ** (self.total - 1).bit_length())

    def in_steps(self, be: Backend, size: int) -> Iterator[Array]:
        """Blocks ``(·, size, n)``. Copies of the identity fill the last."""
        n = self.identity.shape[0]
        for start in range(0, self.total, self.at_once):
            block = self.make(start, min(self.at_once, self.total - start))
            if short := -block.shape[0] % size:
                filler = be.xp.broadcast_to(be.xp.astype(self.identity, block.dtype), (short, n))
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
    known = not any(backend_of(array).is_lazy(array) for array in [*design, strata])
    if known:
        codes = np.zeros(len(rows), int) if strata is None else strata[rows]
        classes = _few_classes(design, codes, rows, n_resamples)
        if classes is not None:
            every = _Enumeration(classes, codes)
            return Arrangements(
                every.total,
                True,
                be.asarray(classes),
                lambda start, count: be.asarray(every.between(start, start + count)),
                classes=int(classes.max()) + 1,
            )
    source = draws()
    keys = None if strata is None else be.xp.take(be.asarray(strata), be.asarray(rows))

    def draw(_: int, count: int) -> Array:
        orders = source.permutations(count, len(rows))
        return orders if keys is None else induced(be, orders, keys[None, :])[0, ...]

    return Arrangements(n_resamples, False, be.arange(len(rows)), draw, keys)


def sign_flips(be: Backend, n: int, n_resamples: int, draws: Callable[[], Draws]) -> Arrangements:
    """Arrangements with a 1 for each row whose sign is changed."""
    identity = be.arange(n) * 0
    if n < n_resamples.bit_length():

        def bits(start: int, count: int) -> Array:
            return be.asarray(np.arange(start, start + count)[:, None] >> np.arange(n) & 1)

        return Arrangements(2**n, True, identity, bits)
    source = draws()

    def draw(_: int, count: int) -> Array:
        return be.xp.astype(source.normal((count, n), be.xp.float32) < 0, identity.dtype)

    return Arrangements(n_resamples, False, identity, draw)


def _few_classes(design: list[Array], strata: Array, rows: Array, limit: int) -> Array | None:
    """Number the distinct rows of each stratum, if they have at most `limit` arrangements."""
    from scipy.special import gammaln

    classes = strata
    shuffles = gammaln(np.bincount(strata) + 1).sum()
    # The first data set of a batched design usually settles it, and spares copying the rest.
    firsts = [array[(*[slice(0, 1)] * (array.ndim - 2), ...)] for array in design]
    for array in [*firsts, *(array for array in design if array.ndim > 2)]:
        values = np.moveaxis(backend_of(array).to_numpy(array), -2, 0)[rows]
        codes = np.unique(values.ravel(), return_inverse=True)[1].reshape(len(rows), -1)
        for column in np.unique(codes, axis=1).T if array.ndim > 2 else codes.T:
            pairs = classes * (column.max() + 1) + column
            classes = np.unique(pairs, return_inverse=True)[1]
            if shuffles - gammaln(np.bincount(classes) + 1).sum() > math.log(limit + 0.5):
                return None
    return classes


class _Enumeration:
    """The arrangements of classes within strata, each found from its number in a fixed list."""

    def __init__(self, classes: Array, strata: Array) -> None:
        self.classes = classes
        self.strata = []
        by_stratum = np.argsort(strata, kind="stable")
        for rows in np.split(by_stratum, np.cumsum(np.bincount(strata))[:-1]):
            names, counts = np.unique(classes[rows], return_counts=True)
            if len(names) > 1:
                ways = math.prod(map(math.comb, np.cumsum(counts).tolist(), counts.tolist()))
                self.strata.append((rows, names, counts, ways))
        self.total = math.prod(ways for *_, ways in self.strata)

    def between(self, start: int, stop: int) -> Array:
        numbers, each = np.arange(start, stop), np.arange(stop - start)
        result = np.tile(self.classes, (stop - start, 1))
        for rows, names, counts, ways in self.strata:
            numbers, number = np.divmod(numbers, ways)
            left, completions = np.tile(counts, (len(each), 1)), np.full(len(each), ways)
            for done, row in enumerate(rows):
                # The completions fall into runs, one for each class that could come next.
                runs = completions[:, None] * left // (len(rows) - done)
                ends = np.cumsum(runs, axis=1)
                chosen = np.argmax(ends > number[:, None], axis=1)
                completions = runs[each, chosen]
                number = number - ends[each, chosen] + completions
                left[each, chosen] -= 1
                result[:, row] = names[chosen]
        return result
