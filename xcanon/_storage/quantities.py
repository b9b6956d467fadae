"""Saved quantities on their way to and from the shapes, library and precision of a model."""

from typing import Any

import numpy as np

from .._backend import Array, Backend
from .._core.parts import Parts, split
from .format import Contents, missing_key
from .layouts import LAYOUTS


def stacked(parts: Parts, axes: int) -> Array | None:
    """The terms of a sum, along a new axis before the last `axes`."""
    return np.stack(np.broadcast_arrays(*parts), axis=-1 - axes) if parts else None


def stacked_rows(parts: Parts) -> Array | None:
    """Terms ``(..., 1, p)`` as ``(..., t, p)``."""
    return stacked(tuple(part[..., 0, :] for part in parts), 1)


class Quantities:
    """Hands out checked contents on a back end. A key that is asked for and absent is an error."""

    def __init__(self, be: Backend, contents: Contents) -> None:
        self.be, self._values, self._layout = be, contents.values, LAYOUTS[contents.model]
        reals = [value for key, value in self._values.items() if self._layout[key].kind == "real"]
        self.dtype = be.float_type(max((8 * value.itemsize for value in reals), default=64))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def stored(self, key: str) -> Any:
        """As it was saved: a NumPy array, labels or a setting."""
        if key not in self._values:
            raise missing_key(key)
        return self._values[key]

    def __getitem__(self, key: str) -> Array:
        be, value, kind = self.be, self.stored(key), self._layout[key].kind
        if kind == "flag":
            return be.asarray(value != 0)
        if kind == "integer":
            return be.asarray(value, be.arange(0).dtype)
        return be.asarray(self._in_range(key), self.dtype)

    def get(self, key: str) -> Array | None:
        return self[key] if key in self._values else None

    def row(self, key: str) -> Array:
        """A vector ``(..., p)`` as ``(..., 1, p)``."""
        return self[key][..., None, :]

    def parts(self, key: str) -> Parts:
        """The terms of a sum. In a narrower precision there are more, so that no digit is lost."""
        terms = np.moveaxis(self._in_range(key), -len(self._layout[key].axes.split()), 0)
        return split(self.be, tuple(np.ascontiguousarray(terms)), self.dtype)

    def row_parts(self, key: str) -> Parts:
        return tuple(part[..., None, :] for part in self.parts(key))

    @property
    def columns(self) -> tuple[Any, ...] | None:
        return tuple(self.stored("columns")["values"]) if "columns" in self else None

    def _in_range(self, key: str) -> Array:
        value, limits = self.stored(key), self.be.xp.finfo(self.dtype)
        if 8 * value.itemsize > limits.bits:
            largest = np.max(np.abs(value), where=np.isfinite(value), initial=0)
            if largest > float(limits.max):
                raise ValueError(
                    f"The model is in float64, and its {key!r} exceeds the range of float32, "
                    "which is all that the library of `like` has. Enable its 64-bit types."
                )
        return value
