"""Arguments are paired by position. This refuses those whose own labels say otherwise."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .tables import axis_labels, entries_of

Axes: TypeAlias = tuple[Any, ...]
"""The pandas index, or None, of an argument's rows and then of each batch axis before them."""

VECTORS = {"groups", "labels", "row_variances", "sample_weight", "strata", "values", "weights"}
"""The arguments of shape ``(..., n)``. The others are ``(..., n, p)``, or ``(n,)``."""

_REMEDIES = (
    "To pair them by label, put one in the order of the other, as with `.loc[other.index]` in "
    "pandas or `.reindex_like(other)` in xarray. To pair them by position, pass `.to_numpy()`."
)


def row_label_check(
    function: Callable[..., Any], names: str, every_pair: bool
) -> Callable[[tuple[Any, ...], dict[str, Any]], None]:
    """A check of a call's arguments, for the named parameters, which describe the same rows.

    "x+y" stands for the rows of `x` followed by those of `y`. With `every_pair`, each data set of
    one argument meets each of another, so their batch axes do not correspond.
    """
    groups = [name.split("+") for name in names.split()]
    parameters = list(inspect.signature(function).parameters)
    wanted = {name: parameters.index(name) for group in groups for name in group}

    def check(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = {
            name: value
            for name, at in wanted.items()
            if (value := arguments[at] if at < len(arguments) else options.get(name)) is not None
        }
        if sum(type(value) is not np.ndarray for value in given.values()) > 1:
            found = {"` and `".join(group): _stacked(group, given) for group in groups}
            _compare(found, every_pair)

    return check


def require_same_rows(**arguments: Any) -> None:
    """The same check, for values that are not a function's own parameters."""
    _compare({name: _axes(value, name) for name, value in arguments.items()}, every_pair=False)


def require_class_order(value: Any, name: str, classes: Sequence[Hashable]) -> None:
    """Refuse a table with a row for each class, if its index lists them in another order."""
    for axes in _axes(value, name):
        rows = [] if not axes or axes[0] is None else axes[0].tolist()
        if len(rows) == len(classes) and set(rows) == set(classes) and rows != list(classes):
            raise ValueError(
                f"The rows of `{name}` are labelled {rows}, and the classes are {list(classes)}. "
                "To pair them by label, put the rows in the order of the classes, as with "
                "`.loc[classes]`. To pair them by position, pass `.to_numpy()`."
            )


def _axes(value: Any, name: str) -> list[Axes]:
    """The labels of an argument, or of each data set in a list."""
    found = []
    for entry in entries_of(value):
        labels = axis_labels(entry)
        # In a list, a series is one row of a matrix, and its labels name variables.
        if name not in VECTORS and (len(labels) > 1 or entry is not value):
            labels = labels[:-1]
        elif len(labels) == 2 and entry.shape[1] == 1:  # a vector as a table of one column
            labels = labels[:1]
        found.append(labels[::-1])
    return found if any(found) else []


def _stacked(names: list[str], given: dict[str, Any]) -> list[Axes]:
    first, *rest = [_axes(given[name], name) for name in names if name in given] or [[]]
    for more in rest:
        first = [
            (a[0].append(b[0]), *a[1:]) if a and b and a[0] is not None and b[0] is not None else ()
            for a, b in _broadcast(first, more)
        ]
    return first


def _broadcast(first: list[Axes], second: list[Axes]) -> Iterable[tuple[Axes, Axes]]:
    pairs = zip(itertools.cycle(first), itertools.cycle(second))
    return itertools.islice(pairs, max(len(first), len(second)))


def _distinct_rows(data_sets: list[Axes]) -> list[Axes]:
    rows = (axes[0] for axes in data_sets if axes and axes[0] is not None)
    return [(index,) for index in {tuple(index): index for index in rows}.values()]


def _compare(arguments: dict[str, list[Axes]], every_pair: bool) -> None:
    for (name, first), (other, second) in itertools.combinations(arguments.items(), 2):
        pairs = _broadcast(first, second)
        if every_pair:
            pairs = itertools.product(_distinct_rows(first), _distinct_rows(second))
        for ours, theirs in pairs:
            for axis, (a, b) in enumerate(zip(ours, theirs, strict=False)):
                if (at := _misplaced(a, b)) is not None:
                    kind = "data set" if axis else "row"
                    raise ValueError(
                        f"The {kind}s of `{other}` have the same index labels as those of `{name}` "
                        f"in other places, as after one is put in another order or loses a {kind}: "
                        f"position {at} has {a.tolist()[at]!r} in `{name}` and {b.tolist()[at]!r} "
                        f"in `{other}`. {_REMEDIES}"
                    )


def _misplaced(first: Any, second: Any) -> int | None:
    """The first position at which one index has a label that the other has elsewhere."""
    if first is None or second is None or len(first) != len(second) or first.equals(second):
        return None
    # As codes, labels can be compared and sorted whatever their dtypes, missing ones included.
    a, b = np.split(first.to_flat_index().append(second.to_flat_index()).factorize()[0], 2)
    # A default index names no row, unless the other is a shuffle of it.
    if (_is_default(first) or _is_default(second)) and not np.array_equal(np.sort(a), np.sort(b)):
        return None
    misplaced = (a != b) & (np.isin(a, b) | np.isin(b, a))
    return int(misplaced.argmax()) if misplaced.any() else None


def _is_default(index: Any) -> bool:
    """Whether it counts the rows from 0, perhaps starting again where tables were stacked."""
    labels = np.asarray(index)
    if labels.dtype.kind not in "iu":
        return False
    return bool(labels[0] == 0 and ((labels[1:] == 0) | (np.diff(labels) == 1)).all())
