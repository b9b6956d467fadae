"""The family-wise correction by single-step min-p (Westfall and Young)."""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree, tree_map
from ..._inputs.checks import Index
from ..hypothesis.criteria import Dimensions, Score, log_pvalue


class Family(NamedTuple):
    """How a flat batch falls into families."""

    batch: Index
    axes: Index  # those of `batch` that a family runs along
    laws: int | None = None
    """The most distinct dimensions in one family. None leaves a compiled loop to find out."""

    @property
    def members(self) -> int:
        return math.prod(self.batch[axis] for axis in self.axes)

    @property
    def _order(self) -> list[int]:
        return [*(axis for axis in range(len(self.batch)) if axis not in self.axes), *self.axes]

    def gather(self, be: Backend, array: Array) -> Array:
        """``(b, ...)`` as ``(families, members, ...)``."""
        xp, batch, rest = be.xp, self.batch, tuple(array.shape[1:])
        order = (*self._order, *range(len(batch), len(batch) + len(rest)))
        families = math.prod(size for axis, size in enumerate(batch) if axis not in self.axes)
        array = xp.permute_dims(xp.reshape(array, (*batch, *rest)), order)
        return xp.reshape(array, (families, self.members, *rest))

    def scatter(self, be: Backend, array: Array) -> Array:
        """``(families, members)`` as ``(b,)``."""
        xp, order = be.xp, self._order
        array = xp.reshape(array, tuple(self.batch[axis] for axis in order))
        return xp.reshape(xp.permute_dims(array, tuple(map(order.index, range(len(order))))), (-1,))


def log_pvalue_of(be: Backend, test: str, scores: Array, size: Dimensions) -> Array:
    """The law of a Wald statistic depends on the data, so its score is already ``-log p``."""
    return -scores if test == "wald" else log_pvalue(be, test, Score(scores), size)


def with_laws_counted(be: Backend, family: Family, testable: Array, size: Dimensions) -> Family:
    """Look at the dimensions once, so that no block of permutations has to."""
    if be.compiles:
        return family
    waiting, size = tree_map(lambda array: family.gather(be, array), (testable, size))
    laws = 0
    while be.any(waiting):
        waiting, laws = waiting & ~_like_the_first(be, waiting, size)[0], laws + 1
    return family._replace(laws=laws)


def _like_the_first(be: Backend, waiting: Array, size: Dimensions) -> tuple[Array, Dimensions]:
    """The waiting members that have the dimensions of their family's first, and those."""
    xp = be.xp
    first = xp.argmax(xp.astype(waiting, xp.int8), axis=1, keepdims=True)
    own = tree_map(lambda array: xp.take_along_axis(array, first, axis=1), size)
    for array, value in zip(size, own, strict=True):
        waiting = waiting & (array == value)
    return waiting, own


def least_log_pvalue(
    be: Backend, family: Family, test: str, scores: Array, testable: Array, size: Dimensions
) -> Array:
    """That of each family under each arrangement, ``(families, r)``. Negative scores do not count.

    Among members with the same dimensions, only the largest score needs its tail.
    """
    xp = be.xp
    scores, waiting, size = tree_map(lambda a: family.gather(be, a), (scores, testable, size))

    def take_alike(state: Tree) -> Tree:
        waiting, least = state
        alike, own = _like_the_first(be, waiting, size)
        best = xp.max(xp.where(alike[:, :, None], scores, -1.0), axis=1)
        log_p = log_pvalue_of(be, test, best, own)
        return waiting & ~alike, xp.where((best >= 0) & (log_p < least), log_p, least)

    state = waiting, be.full((scores.shape[0], scores.shape[2]), math.inf, scores.dtype)
    if family.laws is None and scores.shape[1]:
        return be.loop_while(lambda state: state[0], take_alike, state)[1]
    return be.loop(family.laws or 0, lambda _, state: take_alike(state), state)[1]


def uneven_sizes(be: Backend, parts: list[tuple[Family, Array, Array | None]]) -> Array:
    """The size ``(families, 1)`` of those whose members lack different rows, and 0 for others.

    `parts` has, for each panel, its members that can be tested as floats, and their absent rows.
    """
    xp = be.xp
    members = lacking = be.asarray(0.0, parts[0][1].dtype)
    for family, testable, absent in parts:
        testable = family.gather(be, testable)
        members = members + xp.sum(testable, axis=1, keepdims=True)
        if absent is not None:
            absent = xp.astype(family.gather(be, absent), members.dtype)
            lacking = lacking + (testable[:, None, :] @ absent)[:, 0, :]
    uneven = xp.any((lacking > 0) & (lacking < members), axis=1, keepdims=True)
    return xp.where(uneven, members, 0.0)
