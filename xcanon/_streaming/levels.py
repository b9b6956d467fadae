"""A running `Sample` of fixed shape, whose rounding does not grow with the number of updates.

Each merge rounds the root, so a long run of merges into one root would drift, and in float32 would
soon give singular data a new direction. So rows are held on several levels. New rows join the
first, and now and then a level is emptied into the next.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import Array, Backend, DType, backend_of, jit, tree_map
from .sample import MERGES_PER_LEVEL, Sample, merge_samples, zeros

LEVELS = 4


class Levels(NamedTuple):
    """An update replaces only the first level, so the others are held apart and not copied."""

    latest: Sample
    earlier: Sample  # the other levels, along the axis before a sample's own
    updates: Array
    """``(...)``, int32. It counts to twice the `cycle`, and then goes back by one cycle.

    So it tells which levels are still empty. It stays on the host, where it is free to read, until
    a trace takes it in. Until then it is one number, broadcast, since the batch may be huge.
    """

    @classmethod
    def empty(cls, be: Backend, batch: tuple[int, ...], p: int, dtype: DType) -> "Levels":
        shapes = (1, 1), (1, p), (1, p), (p, p), (p, p), (1, 1)
        zero = zeros(be, (), dtype)  # one for all, since each is a launch on a GPU
        latest, earlier = (
            Sample(*(be.xp.broadcast_to(zero, (*leading, *shape)) for shape in shapes))
            for leading in (batch, (*batch, LEVELS - 1))
        )
        return cls(latest, earlier, np.broadcast_to(np.int32(0), batch))

    @classmethod
    def of_stack(cls, stack: Sample, updates: Array, counts: Array) -> "Levels":
        """From all the levels along one axis, and the updates in this cycle and the levels' counts.

        The last two are on the host.
        """
        levels = cls(_at(stack, 0), _at(stack, slice(1, None)), None)
        updates = updates % levels.cycle + levels.cycle * np.any(counts[..., 1:] != 0, axis=-1)
        return levels._replace(updates=np.asarray(updates, np.int32))

    def stack(self, be: Backend) -> Sample:
        """All the levels along one axis."""
        return _stacked(be, self.latest, self.earlier)

    @property
    def cycle(self) -> int:
        """The updates after which the last level but one has been emptied."""
        return MERGES_PER_LEVEL ** self.earlier.weight.shape[-3]

    def map_samples(self, function: Callable[[Sample], Sample]) -> "Levels":
        return Levels(function(self.latest), function(self.earlier), self.updates)

    def whole(self, be: Backend) -> Sample:
        """The sample of all the levels."""
        if backend_of(self.updates).any(_once(self.updates) >= MERGES_PER_LEVEL) is False:
            return self.latest
        return _whole(be, self.latest, self.earlier)

    def add(self, be: Backend, new: Sample) -> "Levels":
        """The levels with one more sample, which has their batch shape."""
        source, (latest, earlier, _), updates = backend_of(self.updates), self, _once(self.updates)
        just_emptied = source.any(updates % MERGES_PER_LEVEL != 0) is False
        if just_emptied and new.root.shape == latest.root.shape:
            latest = new
        else:
            latest = _merged(be, (latest, new))
        updates, due = _advance(source, updates, below=earlier.weight.shape[-3])
        if source.any(due) is not False:
            due = be.xp.broadcast_to(be.asarray(due), earlier.weight.shape[:-2])
            latest, earlier = be.if_any(due, (latest, earlier), _carry, latest, earlier, due)
        if updates.shape != self.updates.shape:
            updates = np.broadcast_to(updates, self.updates.shape)
        return Levels(latest, earlier, updates)


_merged = jit(merge_samples)


def _once(updates: Array) -> Array:
    """The counts, or just one if they are known to be one and the same."""
    repeats = isinstance(updates, np.ndarray) and updates.size > 1 and not any(updates.strides)
    return np.asarray(updates.flat[0]) if repeats else updates


@jit
def _advance(be: Backend, updates: Array, *, below: int) -> tuple[Array, Array]:
    """The next count, and flags for the levels that are due. No two are due at once."""
    xp, cycle = be.xp, MERGES_PER_LEVEL**below
    updates = xp.where(updates == 2 * cycle, updates - cycle, updates) + 1
    levels = xp.astype(be.arange(below), xp.int32)
    return updates, (updates[..., None] + levels) % MERGES_PER_LEVEL ** (levels + 1) == 0


def _at(levels: Sample, index: int | slice) -> Sample:
    return tree_map(lambda array: array[..., index, :, :], levels)


def _stacked(be: Backend, first: Sample, rest: Sample) -> Sample:
    return tree_map(lambda a, b: be.xp.concat([a[..., None, :, :], b], axis=-3), first, rest)


@jit
def _whole(be: Backend, latest: Sample, earlier: Sample) -> Sample:
    return merge_samples(
        be, [latest, *(_at(earlier, at) for at in range(earlier.weight.shape[-3]))]
    )


def _carry(be: Backend, latest: Sample, earlier: Sample, due: Array) -> tuple[Sample, Sample]:
    """Empty each level that is due into the next."""
    xp, due = be.xp, due[..., None, None]
    lower = _stacked(be, latest, _at(earlier, slice(None, -1)))
    left = tree_map(lambda array: xp.where(due, 0.0, array), lower)

    def carried(left: Array, old: Array, merged: Array) -> Array:
        return xp.where(due, merged, xp.concat([left[..., 1:, :, :], old[..., -1:, :, :]], axis=-3))

    return _at(left, 0), tree_map(carried, left, earlier, merge_samples(be, [earlier, lower]))
