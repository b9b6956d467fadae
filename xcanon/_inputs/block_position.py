"""Where the block in hand lies in the user's array, so that a message names the place in that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Corner(NamedTuple):
    batch: tuple[int, ...]
    rows: Mapping[str, int]
    """The first row of each argument, by name."""
    warns: bool = False
    checks: list[Any] | None = None
    """Where the blocks leave a check that judges the whole batch, to warn after the last."""


_corner: ContextVar[Corner | None] = ContextVar("corner", default=None)


@contextmanager
def in_block(start: Corner) -> Iterator[None]:
    token = _corner.set(start)
    try:
        yield
    finally:
        _corner.reset(token)


def corner() -> Corner:
    return _corner.get() or Corner((), {})


def is_block() -> bool:
    return _corner.get() is not None


def of_data_set(index: tuple[int, ...]) -> tuple[int, ...]:
    """An index into the block's batch, as one into the whole batch. Axes line up at the end."""
    starts = (0,) * len(index) + corner().batch
    return tuple(at + starts[axis - len(index)] for axis, at in enumerate(index))


def of_row(name: str, row: int) -> int:
    return row + corner().rows.get(name, 0)
