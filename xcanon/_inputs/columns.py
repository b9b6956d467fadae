"""Lists of columns: by position, by a mask, or for a table by name."""

import numbers
from collections.abc import Iterable
from typing import Any

from .._backend import backend_of
from .arrays import Received


def _as_list(value: Any, name: str, wanted: str) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    if any(backend_of(item).is_traced(item) for item in items if hasattr(item, "shape")):
        raise TypeError(
            f"`{name}` sets the shape of the result, so it cannot be traced. "
            "Close over it, or make it a static argument."
        )
    if hasattr(value, "shape"):
        value = backend_of(value).to_numpy(value).tolist()
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise TypeError(f"`{name}` must be a list of {wanted}; got {value!r}.")
    return list(value)


def read_columns(value: Any, name: str, x: Received) -> list[int]:
    """The positions of the columns in a list or a mask. An integer is a position, never a name."""
    return _positions(value, name, x.shape[-1], _names(x))


def _names(x: Received) -> dict[Any, int]:
    return {column: at for at, column in enumerate(x.columns or ())}


def _positions(value: Any, name: str, p: int, names: dict[Any, int]) -> list[int]:
    items = _as_list(value, name, "columns")
    if all(type(item) is int and 0 <= item < p for item in items):  # the usual case, and quick
        return items
    items = [
        backend_of(item).to_numpy(item).item() if getattr(item, "shape", None) == () else item
        for item in items
    ]
    if len(items) == p and all(isinstance(item, bool) for item in items):
        return [at for at, wanted in enumerate(items) if wanted]
    positions = []
    for item in items:
        if isinstance(item, numbers.Integral) and not isinstance(item, bool):
            if not -p <= int(item) < p:
                raise ValueError(f"`{name}` holds {item}, but `x` has only columns 0 to {p - 1}.")
            positions.append(int(item) % p)
        elif not isinstance(item, bool | list) and item in names:
            positions.append(names[item])
        else:
            known = f", or the names {list(names)}" if names else ""
            raise ValueError(
                f"`{name}` holds {item!r}, which is no column of `x`. Use integer positions{known}."
            )
    return positions


def column_name(x: Received, position: int) -> str:
    return repr(x.columns[position] if x.columns else position)


def read_sets(column_sets: Any, x: Received) -> list[list[int]]:
    """At least one list of columns, none of them empty."""
    lists, names = _as_list(column_sets, "column_sets", "lists of columns"), _names(x)
    sets = [
        _positions(item, f"column_sets[{at}]", x.shape[-1], names) for at, item in enumerate(lists)
    ]
    if not sets or not all(sets):
        empty = f"column_sets[{sets.index([])}]" if sets else "column_sets"
        raise ValueError(f"`{empty}` is empty. List at least one column in at least one set.")
    return sets


def read_disjoint_sets(column_sets: Any, x: Received) -> list[list[int]]:
    """The same, with no column in two places."""
    sets = read_sets(column_sets, x)
    owners: dict[int, int] = {}
    for at, positions in enumerate(sets):
        for position in positions:
            if position in owners:
                raise ValueError(
                    f"`column_sets` overlap: column {column_name(x, position)} is in set "
                    f"{owners[position]} and again in set {at}. List each column once."
                )
            owners[position] = at
    return sets


def select(x: Received, positions: list[int]) -> Received:
    """Those columns of `x`. They keep their names or positions for messages."""
    be = backend_of(x.parts[0])
    if positions and positions == list(range(positions[0], positions[-1] + 1)):  # needs no copy
        parts = tuple(part[..., positions[0] : positions[-1] + 1] for part in x.parts)
    else:
        parts = tuple(be.xp.take(part, be.asarray(positions), axis=-1) for part in x.parts)
    bits = x.bits if len(x.bits) == 1 else tuple(x.bits[at] for at in positions)
    return Received(parts, bits, tuple(x.columns[at] if x.columns else at for at in positions))
