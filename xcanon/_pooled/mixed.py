"""Batches in which the pooled covariance is shrunk for only some of the data sets."""

from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit, tree_map
from .._core.factorization import Factorization, with_explicit_scale
from .._core.location import Location
from .._core.triangular import Triangular
from .._core.wide_ridge import LowRankPlusDiagonal


class MixedRoot(NamedTuple):
    """The root of a batch in which only some wide data sets are shrunk.

    In each data set one of the two is 0. It has the methods that a pooled covariance needs.
    """

    dense: Triangular
    wide: LowRankPlusDiagonal

    @property
    def is_dense(self) -> bool:
        return False

    @property
    def transform(self) -> Array:
        return self.dense.transform

    def whiten_differences(self, be: Backend, gaps: Array, location: Location) -> Array:
        z = self.wide.whiten_differences(be, gaps, location)
        return z + _padded(be, self.dense.whiten_differences(be, gaps, location), z.shape)

    def to_variables(self, be: Backend, axes: Array, location: Location) -> Array:
        dense = self.dense.to_variables(be, axes[..., : self.transform.shape[-1], :], location)
        return dense + self.wide.to_variables(be, axes, location)

    def used_columns(self, be: Backend) -> Array:
        wide = self.wide.used_columns(be)
        return wide | _padded(be, self.dense.used_columns(be), wide.shape)

    def scatter(self, be: Backend) -> Array:
        return self.dense.scatter(be) + self.wide.scatter(be)

    def unit_lengths(self, be: Backend, location: Location) -> Array:
        return self.dense.unit_lengths(be, location) + self.wide.unit_lengths(be, location)


@jit
def merged(be: Backend, chosen: Array, shrunk: Tree, plain: Tree) -> Tree:
    """Of two `Pooled`: `shrunk` for the chosen data sets, and `plain` for the others."""
    shrunk, plain = (
        own._replace(covariance=with_explicit_scale(be, own.covariance)) for own in (shrunk, plain)
    )

    def where(first: Array, second: Array) -> Array:
        shape = tuple(map(max, first.shape, second.shape))
        flags = chosen[(..., *[None] * (len(shape) - 1))]
        return be.xp.where(flags, _padded(be, first, shape), _padded(be, second, shape))

    def pick(first: Tree, second: Tree) -> Tree:
        """Either may be None, which stands for zeros."""
        first = tree_map(be.xp.zeros_like, second) if first is None else first
        second = tree_map(be.xp.zeros_like, first) if second is None else second
        return tree_map(where, first, second)

    ours, theirs = shrunk.covariance.root, plain.covariance.root
    root: Triangular | MixedRoot
    if ours.is_dense:
        root = Triangular._make(map(pick, ours, theirs))
    else:
        root = MixedRoot(pick(None, theirs), ours._replace(length=pick(ours.length, None)))
    rest = (pooled.covariance._replace(root=None) for pooled in (shrunk, plain))
    covariance = Factorization._make(map(pick, *rest))._replace(root=root)
    return shrunk._make([covariance, *map(pick, shrunk[1:], plain[1:])])


def _padded(be: Backend, array: Array, shape: tuple[int, ...]) -> Array:
    """The array with zeros added at the end of each axis, up to `shape`."""
    for axis, length in enumerate(shape):
        if missing := length - array.shape[axis]:
            zeros = be.xp.astype(
                be.full((*array.shape[:axis], missing, *array.shape[axis + 1 :]), 0), array.dtype
            )
            array = be.xp.concat([array, zeros], axis=axis)
    return array
