"""Random numbers. They are drawn on the host, so that one seed serves every library alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .trees import Array, DType

if TYPE_CHECKING:
    from .base import Backend


class Draws:
    """Successive draws from a NumPy generator. Drawing in blocks gives what one draw would."""

    def __init__(self, be: Backend, source: Any) -> None:
        self.be = be
        self.source = source

    @property
    def traceable(self) -> bool:
        """Whether the source is an array, such as a JAX key, that a compiled loop can carry."""
        return not isinstance(self.source, np.random.Generator)

    def normal(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.be.asarray(self.source.standard_normal(shape), dtype)

    def permutations(self, count: int, n: int) -> Array:
        """`count` independent orderings of ``range(n)``, one in each row."""
        rows = np.broadcast_to(np.arange(n), (count, n))
        return self.be.asarray(self.source.permuted(rows, axis=1))
