"""Group labels, as integer codes."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .._backend import HOST, Array, Backend, backend_of
from .checks import Index, either, in_data_set, require
from .datasets import warn
from .sizes import read_count
from .tables import is_categorical, split_nulls

_SAMPLE = 128
"""The rows of a long column of text that are sorted, to guess its labels."""

_BLOCK = 1024
"""The rows that are then checked at a time."""


class Groups(NamedTuple):
    codes: Array
    """``(n,)``, or ``(..., n)`` with `n_groups`: each row's position in `classes`.

    They may be the user's own array, so whatever keeps them takes a copy.
    """
    classes: Array
    """``(c,)``, sorted, always NumPy."""
    missing: Array | None
    """Flags for the rows with no label, which borrow another's code. `group_codes` applies them."""


def read_groups(
    be: Backend,
    groups: Any,
    n: int,
    n_groups: int | None = None,
    name: str = "groups",
    *,
    allow_missing: bool = False,
) -> Groups:
    """Check the labels of `n` rows, and put their codes on `be`."""
    source = backend_of(groups)
    labels, missing = _unmasked(groups) if source is HOST else (groups, None)
    if tuple(labels.shape[-1:]) != (n,):
        raise ValueError(
            f"`{name}` must hold one label for each of the {n} rows; "
            f"got shape {tuple(labels.shape)}."
        )
    if n_groups is not None:
        codes, classes, missing = _from_codes(labels, missing, n_groups, name)
    elif labels.ndim > 1 or source.is_traced(labels):
        raise ValueError(
            f"`{name}` is traced or has a batch axis, so its classes cannot be read off it. Pass "
            "integer codes from 0, with their number as `n_groups`."
        )
    else:
        codes, classes, missing = _encode(source.to_numpy(labels), missing, name)
        if not is_categorical(groups):
            _warn_if_alike(classes, name)
    if missing is not None and not (allow_missing and len(classes)):
        remedy = "Drop that row, or label it."
        require(backend_of(missing), missing, lambda at: f"{no_label(name, at)} {remedy}")
    return Groups(be.asarray(codes), classes, missing)


def read_host_groups(
    groups: Any,
    n: int,
    n_groups: int | None = None,
    name: str = "groups",
    *,
    allow_missing: bool = False,
) -> Groups:
    """The same with the codes on the host, where they can be enumerated, unless they are traced."""
    source = backend_of(groups)
    if source is not HOST and not source.is_traced(groups):
        source, groups = HOST, source.to_numpy(groups)
    return read_groups(source, groups, n, n_groups, name, allow_missing=allow_missing)


def no_label(name: str, at: Index) -> str:
    """The start of a message about the missing label at this place."""
    return f"`{name}` has a missing label{in_data_set(at[:-1])} at row {at[-1]}."


def require_several(groups: Groups) -> None:
    """Refuse shared labels that leave nothing to compare. A data set's own give it NaN."""
    codes = groups.codes
    if len(groups.classes) == 1 or (
        codes.ndim == 1 and backend_of(codes).any(codes != codes[:1]) is False
    ):
        raise ValueError(
            "`groups` holds a single group, so there is nothing to compare. "
            "Give labels of at least two groups."
        )


def is_missing(label: Any) -> bool:
    """Whether this is None, blank text, or unequal to itself, as NaN, NaT and pandas' NA are."""
    if isinstance(label, str | bytes):
        return not label.strip()
    return label is None or str(label == label) != "True"


def _unmasked(groups: Any) -> tuple[Array, Array | None]:
    """Host labels as a plain array, and flags for any nulls, which repeat another label."""
    if type(groups) is np.ndarray:
        return groups, None
    if isinstance(groups, np.ma.MaskedArray):
        values, nulls = groups.compressed(), np.ma.getmaskarray(groups)
    elif (series := split_nulls(groups)) is not None:
        values, nulls = series
    elif isinstance(groups, list | tuple):
        labels = np.asarray(groups)
        # As text, a NaN would be the label "nan", and 1 and "1" would be one label.
        mixed = labels.dtype.kind in "SU" and len(set(map(type, groups))) > 1
        if mixed and not all(isinstance(label, str) for label in groups):
            labels = np.asarray(groups, object)
        return labels, None
    else:
        return np.asarray(groups), None
    if not nulls.any():
        return values.reshape(nulls.shape), None
    if nulls.all():
        return np.full(nulls.shape, None), nulls
    labels = np.full(nulls.shape, values[0], values.dtype)
    labels[~nulls] = values
    return labels, nulls


def _encode(labels: Array, nulls: Array | None, name: str) -> tuple[Array, Array, Array | None]:
    """The codes, the sorted classes, and flags for the missing labels if there are any."""
    try:
        distinct, codes = _distinct(labels)
        if distinct.dtype.kind in "OSUT":
            absent = np.array([is_missing(label) for label in distinct.tolist()], bool)
        else:
            absent = distinct != distinct
        if distinct.dtype != object and not absent.any():
            return codes, distinct, nulls
        classes, known = np.unique(distinct[~absent], return_inverse=True)
    except TypeError as error:
        raise TypeError(f"`{name}` mixes labels that cannot be sorted. Use one kind.") from error
    position = np.zeros(len(distinct), int)
    position[~absent] = known
    if absent.any():
        nulls = absent[codes] if nulls is None else absent[codes] | nulls
    return position[codes], classes, nulls


def _distinct(labels: Array) -> tuple[Array, Array]:
    """The different labels, sorted unless they are objects, and each row's position among them."""
    if labels.dtype == object:  # missing ones cannot be sorted, and hashing is far faster
        position = {label: at for at, label in enumerate(dict.fromkeys(labels))}
        codes = np.fromiter(map(position.__getitem__, labels), int, len(labels))
        return np.fromiter(position, object, len(position)), codes
    if labels.dtype.kind in "biu" and len(labels):
        largest = labels.max()
        if labels.min() >= 0 and largest < len(labels):
            return _distinct_small(labels, int(largest))
    if labels.dtype.kind in "SU" and len(labels) > 4 * _SAMPLE:
        return _distinct_text(labels)
    return np.unique(labels, return_inverse=True)


def _distinct_small(labels: Array, largest: int) -> tuple[Array, Array]:
    """Small integers are counted, which needs no sort. If none is skipped, they are the codes."""
    codes = labels.astype(int, copy=False)
    seen = np.bincount(codes[:_BLOCK], minlength=largest + 1) > 0
    if len(codes) > _BLOCK and not seen.all():
        seen = np.bincount(codes) > 0
    distinct = np.flatnonzero(seen).astype(labels.dtype)
    is_own_code = len(distinct) == len(seen) and len(codes) > _BLOCK and codes.flags.carray
    return distinct, codes if is_own_code else (seen.cumsum() - 1)[codes]


def _distinct_text(labels: Array) -> tuple[Array, Array]:
    """Text is slow to sort, so each label is looked up among those of a sample."""
    distinct = np.unique(labels[:: (len(labels) // _SAMPLE) | 1])
    codes = _guess_codes(distinct, labels)
    missed = []
    for start in range(0, len(labels), _BLOCK):
        own = labels[start : start + _BLOCK]
        found = distinct.take(codes[start : start + _BLOCK], mode="clip")
        if found.tobytes() != own.tobytes():
            missed.append(own[found != own])
    if missed:
        distinct = np.unique(np.concatenate([distinct, *missed]))
        codes = np.searchsorted(distinct, labels)
    return distinct, codes


def _guess_codes(distinct: Array, labels: Array) -> Array:
    """Right for the labels that are among `distinct`. Often one byte tells those apart."""
    known = distinct[:, None].view(np.uint8)
    telling = np.diff(np.sort(known, axis=0), axis=0).all(axis=0)
    if not telling.any():
        return np.searchsorted(distinct, labels)
    position, at = np.zeros(256, int), telling.argmax()
    position[known[:, at]] = np.arange(len(distinct))
    return position.take(labels[:, None].view(np.uint8)[:, at])


def _warn_if_alike(classes: Array, name: str) -> None:
    if classes.dtype.kind not in "OSUT":
        return
    spellings = defaultdict(list)
    for label in classes.tolist():
        if isinstance(label, str | bytes):
            spellings[label.strip().lower()].append(label)
    if alike := [" and ".join(map(repr, own)) for own in spellings.values() if len(own) > 1]:
        warn(
            f"`{name}` has labels that differ only in case or outer spaces, and are taken as "
            f"different groups: {'; '.join(alike[:10])}. Spell them alike or, if they do differ, "
            "pass them as a categorical.",
            UserWarning,
        )


def _from_codes(
    codes: Array, nulls: Array | None, n_groups: Any, name: str
) -> tuple[Array, Array, Array | None]:
    """As `_encode`, for codes. As in pandas, -1 is a missing label."""
    be, n_groups = backend_of(codes), read_count(n_groups, "n_groups")
    if not be.xp.isdtype(codes.dtype, ("integral", "bool")):
        raise TypeError(f"With `n_groups`, `{name}` must be integer codes; got {codes.dtype}.")
    codes = be.xp.astype(codes, be.arange(0).dtype)
    if be.any((codes < 0) | (codes >= n_groups)) is False:
        return codes, np.arange(n_groups), nulls
    require(
        be,
        (codes < -1) | (codes >= n_groups),
        lambda at: (
            f"`{name}` holds {int(be.to_numpy(codes)[at])}{in_data_set(at[:-1])} at row "
            f"{at[-1]}. With n_groups={n_groups}, codes run from 0 to {n_groups - 1}."
        ),
    )
    missing, largest = codes == -1, be.xp.max(codes, axis=-1, keepdims=True)
    codes = be.xp.where(missing, be.xp.where(largest < 0, 0, largest), codes)
    return codes, np.arange(n_groups), either(missing, nulls)
