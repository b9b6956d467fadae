"""The values and steps that records and plans are made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..trees import Array, DType

MOST_INPUTS, _MOST_DEPTH = 12, 64
"""A formula is stored once it is this large, since a kernel's arguments must fit in 4 KB."""


@dataclass(eq=False)
class Value:
    """An array in a record: a formula, a view, or else an argument or the result of a `Step`."""

    shape: tuple[int, ...]
    dtype: DType
    operands: tuple[Any, ...] = ()
    """Values, and NumPy scalars."""
    formula: str | None = None
    """In C, with a field for each operand."""
    view: Callable[[Array], Array] | None = None
    after: int = 0
    """The number of steps that were recorded before it."""
    inputs: frozenset[Any] = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        values = [operand for operand in self.operands if isinstance(operand, Value)]
        reads = [value.inputs if value.is_inlined else {value} for value in values]
        self.inputs = frozenset(
            (self, each) if self.view else each for own in reads for each in own
        )
        self.depth = 1 + max((value.depth for value in values if value.is_inlined), default=0)

    @property
    def is_inlined(self) -> bool:
        """Whether the kernels that need it may work it out for themselves."""
        if self.formula is None:
            return self.view is not None
        return len(self.inputs) <= MOST_INPUTS and self.depth <= _MOST_DEPTH

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> "Value":
        """What it is a view of, or itself."""
        return self.operands[0].base if self.view else self


class Step(NamedTuple):
    """``function(*arguments, **options)``, where values stand for arrays."""

    function: Any  # a callable, or a `Fused`
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    results: tuple[Value, ...]
    fresh: bool = False
    """Whether the results share no memory with the arguments."""

    @property
    def reads(self) -> list[Value]:
        return instances(Value, (self.arguments, self.options))


def replaced(kind: Any, function: Callable[[Any], Any], nest: Any) -> Any:
    """Nested tuples, lists and dictionaries, with `function` applied to each item of this kind."""
    if isinstance(nest, kind):
        return function(nest)
    if isinstance(nest, dict):
        return {key: replaced(kind, function, item) for key, item in nest.items()}
    if not isinstance(nest, tuple | list):
        return nest
    items = [replaced(kind, function, item) for item in nest]
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)


def instances(kind: Any, nest: Any) -> list[Any]:
    """The items that `replaced` would replace, in order."""
    found: list[Any] = []
    replaced(kind, found.append, nest)
    return found


Views = tuple[Value, ...]
"""The views through which a kernel sees a value, the first to be taken first."""


@dataclass
class Fused:
    """In a step, an elementwise kernel. It fills results of this shape."""

    kernel: Any
    shape: tuple[int, ...]
    views: tuple[Views, ...]
    spare: list[int] = field(default_factory=list)
    """The places of the arguments that it may write over."""
