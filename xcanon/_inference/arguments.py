"""Arguments that describe the same rows as the data: a second table, labels, resample counts."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._backend import HOST, Array, Backend, DType, Tree, backend_of, common_backend
from .._core.moments import or_ones
from .._core.parts import split
from .._core.tolerances import Tolerance, usable
from .._inputs.arrays import Received, receive
from .._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_rows,
    either,
    flatten_batch,
    not_finite,
    require,
    tolerance_for,
)
from .._inputs.datasets import DataSets, SaturatedWarning, read_data, require_range, warn
from .._inputs.labels import Groups, read_groups

MOST_RESAMPLES = 10**9
"""Counts up to this fit in 32 bits, which is all that JAX has by default."""


class Side(NamedTuple):
    """Further variables measured on the rows of the data."""

    values: Array  # (b, n, q), or (1, n, q) if the batch shares them; finite
    tolerance: Tolerance
    missing: Array | None = None  # (b, n) or (1, n): rows that hold zeros in place of values


def receive_data(value: Any, name: str) -> Received:
    """Require ``(..., n, p)``, with at least one row and one column."""
    data = value if isinstance(value, Received) else receive(value, name)
    check_rows(data, name)
    if 0 in data.shape[-2:]:
        raise ValueError(f"`{name}` needs at least one row and one column; got shape {data.shape}.")
    return data


def receive_side(value: Any, name: str, n: int) -> Received:
    """Require ``(..., n, q)``. One variable may come as ``(n,)``."""
    side = receive(value, name)
    given = side.shape
    if len(given) == 1:
        side = side._replace(parts=tuple(part[:, None] for part in side.parts))
    if side.shape[-2:-1] != (n,):
        raise ValueError(
            f"`{name}` must have shape (..., {n}, q), one row for each row of `x`; got {given}."
        )
    return side


def spread_over(received: Received, batch: Index) -> Received:
    """The same table for each data set of a batch."""
    shape = (*batch, *received.shape[-2:])
    if shape == received.shape:
        return received
    xp = backend_of(received.parts[0]).xp
    return received._replace(parts=tuple(xp.broadcast_to(part, shape) for part in received.parts))


def backend_for(arguments: dict[str, Any], weights: Any) -> Backend:
    """The back end of a call. `arguments` holds arrays, raw labels and received tables."""
    return common_backend(**_trees(arguments), weights=weights)


def _trees(arguments: dict[str, Any]) -> dict[str, Tree]:
    return {
        name: value.parts if isinstance(value, Received) else value
        for name, value in arguments.items()
    }


def read_beside(
    x: Received,
    others: dict[str, Any],
    batches: dict[str, Index],
    *,
    weights: Any,
    rtol: Any,
    nan_policy: NanPolicy,
    ridge: Any = 0.0,
) -> DataSets:
    """Read `x` in the library of `others`, and for each entry of their `batches`."""
    x = spread_over(x, broadcast_batches(x=x.shape[:-2], **batches))
    return read_data(
        x, weights=weights, rtol=rtol, nan_policy=nan_policy, ridge=ridge, beside=_trees(others)
    )


def read_side(data: DataSets, given: Received, name: str, rtol: Any, ridge: Any = 0.0) -> Side:
    """Put a second table beside `data`, to which its missing values are charged."""
    be, xp, dtype = data.be, data.be.xp, data.x.dtype
    shared = math.prod(given.shape[:-2]) == 1
    parts = split(be, given.parts, dtype)
    require_range(data, given, name)
    batch = given.shape[:-2] if shared else data.batch
    table = spread_over(Received(parts, tuple(width and 64 for width in given.bits)), batch)
    present = None
    if data.weights is not None:
        present = data.weights[:, :, 0] > 0
        present = xp.any(present, axis=0) if shared else data.unflatten(present)
    if data.nan_policy == "raise":
        counted = None if present is None else present[..., None]
        refuse_missing(be, table.parts[0], counted, name, given)
    side = read_data(table, weights=present, rtol=rtol, nan_policy="omit", ridge=ridge)
    if side.omitted is not None:
        set_aside(data, side.omitted)
    return Side(side.x, tolerance_for(be, dtype, rtol, given), side.omitted)


def refuse_missing(
    be: Backend, values: Array, counted: Array | None, name: str, given: Received
) -> None:
    """Raise for the first entry that cannot be used, among those flagged as `counted`."""
    bad = ~usable(be, values)
    if counted is not None:
        bad = bad & counted
        values = be.xp.broadcast_to(values, bad.shape)
    require(be, bad, lambda at: not_finite(be, values, at, name, given.columns, given.parts[0]))


def set_aside(data: DataSets, bad: Array) -> None:
    """Apply the policy to further rows that lack a value, flagged ``(b, n)`` or ``(1, n)``."""
    be, xp = data.be, data.be.xp
    bad = xp.broadcast_to(bad, data.x.shape[:2])
    if data.weights is not None:
        bad = bad & (data.weights[:, :, 0] > 0)
    if be.any(bad) is False:
        return
    if data.nan_policy != "omit":
        data.invalid = either(data.invalid, xp.any(bad, axis=1))
        return
    data.omitted = either(data.omitted, bad)
    data.weights = xp.where(bad[:, :, None], 0.0, or_ones(be, data.weights, data.x))
    data.x = data.without_absent(data.x)


def for_each(data: DataSets, values: Array) -> Array:
    """A side table for each data set, with zeros in its absent rows."""
    shape = (data.x.shape[0], *values.shape[1:])
    return data.without_absent(data.be.xp.broadcast_to(values, shape))


def cleared(data: DataSets, array: Array) -> Array:
    """Zeros for the invalid data sets, since no factorisation may meet what they hold."""
    if data.invalid is None:
        return array
    return data.be.xp.where(data.invalid[:, None, None], 0.0, array)


def read_labels(labels: Any, n: int, n_groups: int | None, name: str = "groups") -> Groups:
    """Labels as codes: on the host, unless they are traced."""
    source = backend_of(labels)
    if source.is_traced(labels):
        return read_groups(source, labels, n, n_groups, name)
    return read_groups(
        HOST, labels if source is HOST else source.to_numpy(labels), n, n_groups, name
    )


def read_classes(groups: Any, n: int, n_groups: int | None) -> Groups:
    """Labels that are to be compared."""
    found = read_labels(groups, n, n_groups)
    source = backend_of(found.codes)
    varied = found.codes != found.codes[..., :1]
    if len(found.classes) == 1 or (math.prod(varied.shape) and source.any(varied) is False):
        raise ValueError(
            "`groups` holds a single group, so there is nothing to compare. "
            "Give labels of at least two groups."
        )
    return found


def group_codes(data: DataSets, groups: Groups) -> Array:
    """The codes on the library of the data, ``(b, n)`` or ``(1, n)``."""
    be, codes = data.be, data.be.asarray(groups.codes)
    if groups.invalid is not None:
        data.invalid = either(data.invalid, flatten_batch(be, groups.invalid, data.batch, 0))
    shared = math.prod(codes.shape[:-1]) == 1
    return flatten_batch(be, codes, tuple(codes.shape[:-1]) if shared else data.batch, 1)


def check_resampling(n_resamples: Any, progress: Any, **others: Any) -> int:
    """The number of resamples, as a plain integer. `others` are options that need resamples."""
    if isinstance(n_resamples, bool) or not isinstance(n_resamples, numbers.Integral):
        raise TypeError(f"`n_resamples` must be a plain integer, such as 999; got {n_resamples!r}.")
    if int(n_resamples) < 0:
        raise ValueError(f"`n_resamples` must not be negative; got {n_resamples}. Use 0 for none.")
    if int(n_resamples) > MOST_RESAMPLES:
        raise ValueError(
            f"`n_resamples` must be at most {MOST_RESAMPLES:,}; got {int(n_resamples):,}. "
            "A million resamples estimate a p-value of 0.001 to within 3%."
        )
    if progress not in (None, True, False):
        raise TypeError(f"`progress` must be True, False or None; got {progress!r}.")
    for name, value in {**others, "progress": progress or None}.items():
        if value is not None and not n_resamples:
            raise ValueError(
                f"`{name}` applies only to resampling, and `n_resamples` is 0. "
                f"Pass, say, n_resamples=9999, or leave `{name}` out."
            )
    return int(n_resamples)


def read_axes(axes: Any, batch: Index) -> Index:
    """The positions of the batch axes that `family_axis` names."""
    listed = tuple(axes) if isinstance(axes, Iterable) else (axes,)
    if not all(isinstance(axis, numbers.Integral) for axis in listed):
        raise TypeError(f"`family_axis` must be an integer or a tuple of them; got {axes!r}.")
    if not listed or not all(-len(batch) <= axis < len(batch) for axis in listed):
        raise ValueError(
            f"`family_axis` is {axes!r}, and the batch has shape {batch}. It counts the axes "
            "before (n, p): stack the data sets of a family along one, or pass `column_sets`."
        )
    return tuple(sorted({int(axis) % len(batch) for axis in listed}))


def as_count(be: Backend, flags: Array, dtype: DType) -> Array:
    """The number of flags set along the last axis, as a float."""
    return be.xp.sum(be.xp.astype(flags, dtype), axis=-1)


def warn_saturated(be: Backend, flags: Array, outcome: str = "the test gives NaN") -> None:
    if be.any(flags):
        warn(
            "There are too few rows for data of this rank: no degrees of freedom are left, and "
            f"{outcome}. Use more rows or fewer variables.",
            SaturatedWarning,
        )
