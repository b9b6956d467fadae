"""The user's own labels, held as hashable metadata and looked up by position."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np

from ..._backend import Array, Backend


class ClassLabels(NamedTuple):
    values: tuple[Hashable, ...]
    dtype: Any

    @classmethod
    def of(cls, classes: Array) -> Self:
        if classes.dtype == object and all(type(item) in (int, float) for item in classes):
            classes = np.array(classes.tolist())
        return cls(tuple(classes.tolist()), classes.dtype)

    def table(self, be: Backend, *, with_none: bool = False) -> tuple[Array, bool]:
        """The labels, then if asked a value that is no class; and whether `be` holds them."""
        labels = np.fromiter(self.values, self.dtype, len(self.values))
        kind = labels.dtype.kind
        if with_none and kind in "biu" and max(-int(labels[0]), int(labels[-1])) < 2**63:
            none = min(int(labels[0]), 0) - 1
            dtype = np.promote_types(labels.dtype, np.min_scalar_type(none))
            labels = np.array([*self.values, none], dtype if dtype.kind == "i" else np.int64)
        elif with_none and kind in "fmM":
            labels = np.append(labels, np.array("nan" if kind == "f" else "NaT").astype(self.dtype))
        elif with_none:
            labels = np.append(labels.astype(object), np.array([None]))
        if labels.dtype.kind not in "biuf" or not _fits(be, labels):
            return labels, False
        return be.asarray(labels), True

    def at(self, be: Backend, positions: Array, *, with_none: bool = True) -> Array:
        """The labels at `positions`. `with_none`, some may be -1, for a row that has no label."""
        xp, c = be.xp, len(self.values)
        if self.dtype == np.dtype(int) and self.values == tuple(range(c)):
            return positions
        with_none = with_none and be.any(positions < 0) is not False
        table, on_device = self.table(be, with_none=with_none)
        if on_device:
            flat = xp.reshape(
                xp.where(positions < 0, c, positions) if with_none else positions, (-1,)
            )
            return xp.reshape(xp.take(table, flat), positions.shape)
        if be.is_traced(positions):
            raise TypeError(
                f"The classes, of dtype {self.dtype}, do not fit an array, so `predict` cannot "
                "give them under a trace. Fit to integer codes, or take the argmin of "
                "`squared_distances` and look it up in `classes` afterwards."
            )
        return table[be.to_numpy(positions)]


def _fits(be: Backend, labels: Array) -> bool:
    """Whether the library can tell these numbers apart. JAX has only 32 bits by default."""
    if labels.dtype.itemsize < 8 or be.xp.finfo(be.float_type(64)).bits == 64:
        return True
    with np.errstate(over="ignore"):
        narrow = labels.astype(f"{labels.dtype.kind}4")
    if labels.dtype.kind == "f":
        return len(np.unique(narrow)) == len(labels)
    return np.array_equal(narrow, labels)
