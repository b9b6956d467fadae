"""All the distinct arrangements of a design's rows, where they are few."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, Backend, backend_of

_MOST_TRACED_ROWS = 32
"""A longer traced design is not looked at: it seldom has few arrangements, and each look costs."""


def _few_classes(design: list[Array], strata: Array, rows: Array, limit: int) -> Array | None:
    """Number the distinct rows of each stratum, if they have at most `limit` arrangements."""
    from scipy.special import gammaln

    classes = strata
    shuffles = gammaln(np.bincount(strata) + 1).sum()
    # The first data set of a batched design usually settles it, and spares copying the rest.
    firsts = [array[(*[slice(0, 1)] * (array.ndim - 2), ...)] for array in design]
    for array in [*firsts, *(array for array in design if array.ndim > 2)]:
        if 0 in array.shape:
            continue
        values = np.moveaxis(backend_of(array).to_numpy(array), -2, 0)[rows]
        codes = np.unique(values.ravel(), return_inverse=True)[1].reshape(len(rows), -1)
        for column in np.unique(codes, axis=1).T if array.ndim > 2 else codes.T:
            pairs = classes * (column.max() + 1) + column
            classes = np.unique(pairs, return_inverse=True)[1]
            if shuffles - gammaln(np.bincount(classes) + 1).sum() > math.log(limit + 0.5):
                return None
    return classes


class Enumeration:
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
        """Permutations that give those arrangements, and move no row whose class stays."""
        arranged = self._classes_between(start, stop)
        stays, last = arranged == self.classes, len(self.classes)
        places, sources = (
            np.argsort(np.where(stays, last, classes), axis=1, kind="stable")
            for classes in (arranged, self.classes)
        )
        return np.take_along_axis(sources, np.argsort(places, axis=1), axis=1)

    def _classes_between(self, start: int, stop: int) -> Array:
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


def enumeration(design: list[Array], strata: Array, rows: Array, limit: int) -> Enumeration | None:
    """The arrangements of these rows of ``(..., n, ·)`` arrays, if there are at most `limit`."""
    classes = _few_classes(design, strata, rows, limit)
    return None if classes is None else Enumeration(classes, strata)


class TracedEnumeration(NamedTuple):
    total: Array  # 0 if there are too many
    block: Callable[[Any, int], Array]
    """``(start, count)`` to ``(count, n)`` permutations, with the identity past the last."""


def traced_enumeration(
    be: Backend, design: list[Array], strata: Array | None, rows: Array, limit: int
) -> TracedEnumeration | None:
    """The same for a traced design, by calls to the host."""
    xp, n = be.xp, len(rows)
    if n > _MOST_TRACED_ROWS:
        return None
    same = be.full((n, n), True) if strata is None else strata[:, None] == strata
    first_in_stratum = xp.argmax(xp.astype(same, xp.int8), axis=1)
    for array in design:
        values = xp.moveaxis(xp.take(be.asarray(array), be.asarray(rows), axis=-2), -2, 0)
        values = xp.reshape(values, (n, math.prod(values.shape[1:])))
        same = same & xp.all(values[:, None, :] == values, axis=-1)
    first_in_class = xp.argmax(xp.astype(same | (be.eye(n, xp.int8) > 0), xp.int8), axis=1)

    def on_host(fill: Callable[..., None], start: Any, count: int) -> Array:
        def filled(classes: Array, strata: Array, start: Array) -> Array:
            result = np.empty(classes.shape)
            for at in np.ndindex(classes.shape[:-2]):  # the axes of any vmap
                own = [classes[at][0, :, None]], strata[at][0].astype(int)
                fill(result[at], enumeration(*own, np.arange(n), limit), int(start[at][0, 0]))
            return result

        arrays = (first_in_class, first_in_stratum, be.asarray(start))
        return be.call_on_host(filled, *(xp.broadcast_to(own, (count, n)) for own in arrays))

    def total(out: Array, every: Enumeration | None, _: int) -> None:
        out[:] = 0 if every is None else every.total

    def block(out: Array, every: Enumeration | None, start: int) -> None:
        out[:] = np.arange(n)
        if every is not None and start < every.total:
            out[: every.total - start] = every.between(start, min(start + len(out), every.total))

    return TracedEnumeration(on_host(total, 0, 1)[0, 0], partial(on_host, block))
