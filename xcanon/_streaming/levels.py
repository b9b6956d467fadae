"""A running `Sample` of fixed shape, whose rounding does not grow with the number of updates.

Each merge rounds the root, so a long run of merges into one root would drift, and in float32 would
soon give singular data a new direction. So rows are held on several levels, along the axis before a
sample's own. New rows join the first, and now and then a level is emptied into the next.
"""

from .._backend import Array, Backend, DType, jit, tree_map
from .sample import MERGES_PER_LEVEL, Sample, merge_samples

LEVELS = 4


def empty_levels(be: Backend, batch: tuple[int, ...], p: int, dtype: DType) -> Sample:
    shapes = (1, 1), (1, p), (1, p), (p, p), (p, p), (1, 1)
    return Sample(*(be.full((*batch, LEVELS, *shape), 0.0, dtype) for shape in shapes))


def _at(levels: Sample, index: int | slice) -> Sample:
    return tree_map(lambda array: array[..., index, :, :], levels)


@jit
def whole(be: Backend, levels: Sample) -> Sample:
    """The sample of all the levels."""
    return merge_samples(be, [_at(levels, at) for at in range(levels.weight.shape[-3])])


@jit
def add(be: Backend, levels: Sample, updates: Array, new: Sample) -> tuple[Sample, Array]:
    """The levels with a new sample, and the number of updates, which goes round in a cycle."""
    xp, below = be.xp, range(levels.weight.shape[-3] - 1)
    levels = tree_map(
        lambda first, rest: xp.concat([first[..., None, :, :], rest], axis=-3),
        merge_samples(be, [_at(levels, 0), new]),
        _at(levels, slice(1, None)),
    )
    updates = (updates + 1) % MERGES_PER_LEVEL ** len(below)
    # No two levels are due at the same update.
    due = xp.stack([updates % MERGES_PER_LEVEL ** (at + 1) == at for at in below], axis=-1)
    return be.if_any(due, levels, _carry, levels, due), updates


def _carry(be: Backend, levels: Sample, due: Array) -> Sample:
    """Empty each level that is due into the next."""
    xp, due = be.xp, due[..., None, None]

    def carried(old: Array, merged: Array) -> Array:
        old = xp.concat([xp.where(due, 0.0, old[..., :-1, :, :]), old[..., -1:, :, :]], axis=-3)
        return xp.concat([old[..., :1, :, :], xp.where(due, merged, old[..., 1:, :, :])], axis=-3)

    pairs = [_at(levels, slice(1, None)), _at(levels, slice(None, -1))]
    return tree_map(carried, levels, merge_samples(be, pairs))
