"""Group labels, as integer codes."""

from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, backend_of
from .checks import in_data_set, require
from .sizes import read_count
from .tables import read_series


class Groups(NamedTuple):
    codes: Array
    """``(n,)``, or ``(..., n)`` with `n_groups`: each row's position in `classes`."""
    classes: Array
    """``(c,)``, sorted, always NumPy."""
    invalid: Array | None
    """``(...)``: under a trace, flags for the data sets with a code out of range."""


def read_groups(
    be: Backend, groups: Any, n: int, n_groups: int | None = None, name: str = "groups"
) -> Groups:
    """Check the labels of `n` rows, and put their codes on `be`."""
    source = backend_of(groups)
    if source is HOST:
        groups = _present(groups, name)
    if tuple(groups.shape[-1:]) != (n,):
        raise ValueError(
            f"`{name}` must hold one label for each of the {n} rows; "
            f"got shape {tuple(groups.shape)}."
        )
    if n_groups is not None:
        return _from_codes(be, groups, n_groups, name)
    if groups.ndim > 1 or source.is_traced(groups):
        raise ValueError(
            f"`{name}` is traced or has a batch axis, so its classes cannot be read off it. Pass "
            "integer codes from 0, with their number as `n_groups`."
        )
    try:
        classes, codes = np.unique(_present(source.to_numpy(groups), name), return_inverse=True)
    except TypeError as error:
        raise TypeError(f"`{name}` mixes labels that cannot be sorted. Use one kind.") from error
    return Groups(be.asarray(codes), classes, None)


def read_host_groups(
    groups: Any, n: int, n_groups: int | None = None, name: str = "groups"
) -> Groups:
    """The same with the codes on the host, where they can be enumerated, unless they are traced."""
    source = backend_of(groups)
    if source is not HOST and not source.is_traced(groups):
        source, groups = HOST, source.to_numpy(groups)
    return read_groups(source, groups, n, n_groups, name)


def require_several(groups: Groups) -> None:
    """Refuse labels that leave nothing to compare."""
    codes = groups.codes
    varied = codes != codes[..., :1]
    if len(groups.classes) == 1 or (
        0 not in codes.shape and backend_of(codes).any(varied) is False
    ):
        raise ValueError(
            "`groups` holds a single group, so there is nothing to compare. "
            "Give labels of at least two groups."
        )


def _present(groups: Any, name: str) -> Array:
    """Host labels as a plain array, none of them missing."""
    if (series := read_series(groups)) is not None:
        groups = series
    labels = np.asarray(groups)
    # NumPy would turn a NaN among strings into the label "nan".
    items = np.asarray(groups, object) if isinstance(groups, list | tuple) else labels
    if items.dtype == object:
        # None, and whatever does not equal itself: NaN, NaT and pandas' NA.
        absent = [item is None or str(item == item) != "True" for item in items.flat]
        missing = np.array(absent, bool).reshape(items.shape)
    else:
        missing = items != items
    require(
        HOST,
        np.atleast_1d(missing | np.ma.getmask(groups)),
        lambda at: (
            f"`{name}` has a missing label{in_data_set(at[:-1])} at row {at[-1]}. "
            "Drop that row, or give it a label."
        ),
    )
    if (
        labels.dtype.kind == "U"
        and items is not labels
        and not all(isinstance(item, str) for item in items.flat)
    ):
        return items  # as text, 1 and "1" would be one label
    return labels


def _from_codes(be: Backend, codes: Array, n_groups: Any, name: str) -> Groups:
    source = backend_of(codes)
    n_groups = read_count(n_groups, "n_groups")
    if not source.xp.isdtype(codes.dtype, ("integral", "bool")):
        raise TypeError(f"With `n_groups`, `{name}` must be integer codes; got {codes.dtype}.")
    codes = source.xp.astype(codes, source.arange(0).dtype)
    bad = require(
        source,
        (codes < 0) | (codes >= n_groups),
        lambda at: (
            f"`{name}` holds {int(source.to_numpy(codes)[at])}{in_data_set(at[:-1])} at row "
            f"{at[-1]}. With n_groups={n_groups}, codes run from 0 to {n_groups - 1}."
        ),
    )
    invalid = None if bad is None else be.xp.any(bad, axis=-1)
    return Groups(be.asarray(codes), np.arange(n_groups), invalid)
