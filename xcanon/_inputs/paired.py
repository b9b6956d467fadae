"""Arguments that describe the same rows as the data: group labels, or a second table."""

import math
from dataclasses import replace
from typing import Any

from .._backend import Array, Backend, DType, Tree, backend_of, common_backend, tree_map
from .._core.parts import split
from .._core.shared import Shared, before_expanding, for_tables
from .._core.sums import or_ones
from .._core.tolerances import usable
from .arrays import Received, receive, working_type
from .checks import (
    Index,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    flatten_batch,
    flatten_tree,
    not_finite,
    require,
    tolerance_for,
)
from .datasets import DataSets
from .labels import Groups, no_label, read_groups
from .read_data import read_data, require_range


def may_share(data: DataSets, batch: Index, weights: Any, *others: Received) -> bool:
    """Whether `data` and the `others` on its rows can stay `Shared`, and would gain by it."""
    if not batch:
        return False
    shapes = [(*data.batch, *data.x.shape[1:]), *(table.shape for table in others)]
    if not all(isinstance(size, int) and size for shape in shapes for size in shape):
        return False
    b, sizes = math.prod(batch), [math.prod(shape) // shape[-2] for shape in shapes]
    width = sum(shape[-1] for shape in shapes)
    if b * width == sum(sizes) or (weights is None and b * width < 2 * max(sizes)):
        return False
    return same_weights(data, weights) and not data.be.is_sharded(
        data.x, *(table.parts for table in others if backend_of(table.parts[0]) is data.be)
    )


def same_weights(data: DataSets, weights: Any) -> bool:
    """Whether all data sets surely have the same weights. A missing value may change its own."""
    if weights is None:
        return data.nan_policy != "omit"
    one = len(receive(weights, "weights").shape) == 1
    return one and data.nan_policy == "raise" and not data.be.is_traced(data.weights)


def broadcast_sets(data: DataSets, batch: Index, *, shared: bool = False) -> DataSets:
    """Broadcast the data sets, with their weights and flags, to a larger batch.

    If they `may_share`, the rows can be `shared` in place of being expanded.
    """
    if isinstance(data.x, Shared):
        return data
    if shared:
        be, own = data.be, (1,) * (len(batch) - len(data.batch)) + data.batch
        x = Shared((be.xp.reshape(data.x, (*own, *data.x.shape[1:])),), be.full(batch, False))
        origin = flatten_tree(be, tree_map(data.unflatten, data.origin), data.batch, batch)
        marks = replace(data, weights=None, omitted=None).broadcast(batch)
        return replace(marks, x=x, origin=origin, weights=for_tables(be, data.weights, x.shape[:1]))
    before_expanding()
    if batch == data.batch:
        return data
    shape = (*batch, *data.x.shape[1:])
    check_memory(
        data.be, data.x, shape, f"The broadcast `{data.name}`", "Pass a part of the batch."
    )
    arrays = tree_map(data.unflatten, (data.x, data.origin))
    x, origin = flatten_tree(data.be, arrays, data.batch, batch)
    return replace(data.broadcast(batch), x=x, origin=origin)


def read_grouped(
    x: Any,
    groups: Any,
    n_groups: int | None,
    *,
    beside: dict[str, Tree] | None = None,
    fitted: bool = False,
    **options: Any,
) -> tuple[DataSets, Groups]:
    """Checked data, and its labels with the codes of `group_codes`."""
    data = read_data(x, beside={"groups": groups, **(beside or {})}, fitted=fitted, **options)
    labels = read_groups(data.be, groups, data.x.shape[1], n_groups, allow_missing=True)
    batch = broadcast_batches(**{data.name: data.batch}, groups=tuple(labels.codes.shape[:-1]))
    data = broadcast_sets(data, batch)
    return data, Groups(group_codes(data, labels), labels.classes, None)


def group_codes(data: DataSets, groups: Groups) -> Array:
    """The codes on the library of the data: ``(1, n)`` if the batch shares them, else ``(b, n)``.

    A data set with a traced code that is out of range is marked as invalid, and rows with no label
    are set aside, which may give `data` weights.
    """
    set_aside_unlabelled(data, groups.missing, "groups")
    be, codes = data.be, data.be.asarray(groups.codes)
    if backend_of(groups.codes).is_traced(groups.missing):  # only then was the range not checked
        bad = be.xp.any((codes < 0) | (codes >= len(groups.classes)), axis=-1)
        be.note_failure(bad)
        data.invalidate(flatten_batch(be, bad, data.batch, 0))
        codes = be.xp.where(bad[..., None], 0, codes)
    return codes[None, :] if codes.ndim == 1 else flatten_batch(be, codes, data.batch, 1)


def set_aside_unlabelled(data: DataSets, missing: Array | None, name: str) -> None:
    """Apply `nan_policy` to the rows, flagged ``(..., n)``, whose label is missing."""
    if missing is None:
        return
    be = data.be
    if data.nan_policy == "raise":
        counted = missing
        if data.weights is not None:
            counted = be.asarray(missing) & data.unflatten(data.weights[:, :, 0] > 0)
        remedy = "Label it, or pass nan_policy='omit' to leave such rows out."
        require(backend_of(counted), counted, lambda at: f"{no_label(name, at)} {remedy}")
    set_aside(data, flatten_batch(be, be.asarray(missing), data.batch, 1))


def receive_two(weights: Any, **arguments: Any) -> tuple[Backend, DType, Received, Received]:
    """Two ``(..., n, ·)`` arguments with as many rows, and the library and dtype of the call."""
    given = {name: receive(value, name) for name, value in arguments.items()}
    for name, argument in given.items():
        check_rows(argument, name)
    (name, first), (other, second) = given.items()
    if first.shape[-2] != second.shape[-2]:
        raise ValueError(
            f"`{name}` has {first.shape[-2]} rows and `{other}` has {second.shape[-2]}. "
            "They must hold the same individuals, in the same order."
        )
    be = common_backend(**{name: first.parts, other: second.parts}, weights=weights)
    return be, working_type(be, first), first, second


def read_pair(
    arguments: dict[str, Any], *, widest: bool = False, searched: bool = True, **options: Any
) -> tuple[DataSets, DataSets]:
    """Two named arguments over one batch. A row or data set that is bad in one is so in both.

    Both get the dtype of the first. With `widest` they get the wider dtype of the two, and each
    has its rank judged at the precision in which it arrived. Unless they must be `searched` for
    NaN, plain tables are left `unchecked`, for a caller that reads them again if it meets any.
    Only such a caller may get `Shared` rows.
    """
    be, dtype, *given = receive_two(options["weights"], **arguments)
    if widest:
        dtype = be.xp.result_type(dtype, working_type(be, *given))
    name, other = arguments
    unchecked = not (
        searched
        or options["weights"] is not None
        or options["nan_policy"] == "omit"
        or any(set(one.bits) != {be.xp.finfo(dtype).bits} for one in given)
        or any(backend_of(one.parts[0]).is_differentiated(one.parts) for one in given)
    )
    first = read_data(given[0], name=name, fitted=unchecked, on=(be, dtype), **options)
    batch = broadcast_batches(**{name: first.batch, other: given[1].shape[:-2]})
    shared = not searched and may_share(first, batch, options["weights"], given[1])
    shared = shared and not be.is_differentiated(first.x, first.weights, given[1].parts)
    first = broadcast_sets(first, batch, shared=shared)
    if unchecked:
        second = read_data(given[1], name=other, on=(be, dtype), **options)
        second = broadcast_sets(second, batch, shared=shared)
        first.unchecked = True
    else:
        second = aligned(first, read_second(first, given[1], other, options["rtol"]))
    for data, x in zip((first, second), given, strict=True) if widest else ():
        data.tolerance = tolerance_for(be, working_type(be, x), options["rtol"], x)
    return first, second


def read_second(data: DataSets, given: Received, name: str, rtol: Any, **options: Any) -> DataSets:
    """A second table on the rows of `data`, which takes the consequences of its missing values.

    The result has zeros in the rows that lack a value. A table that the batch shares stays one.
    """
    be, xp, dtype = data.be, data.be.xp, data.x.dtype
    shared, parts = math.prod(given.shape[:-2]) == 1, split(be, given.parts, dtype)
    require_range(data, given, name)
    unexpanded, shape = isinstance(data.x, Shared), given.shape
    if unexpanded and not shared:
        shape = (1,) * (len(data.batch) + 2 - len(shape)) + shape
    elif not shared:
        shape = (*data.batch, *shape[-2:])
    parts = tuple(xp.broadcast_to(part, shape) for part in parts)
    present = None
    if data.weights is not None and unexpanded:
        present = data.weights[0, :, 0] > 0
    elif data.weights is not None:
        present = data.weights[:, :, 0] > 0
        present = xp.any(present, axis=0) if shared else data.unflatten(present)
    table = Received(parts, tuple(bits and xp.finfo(dtype).bits for bits in given.bits))
    second = read_data(table, weights=present, rtol=rtol, nan_policy="omit", name=name, **options)
    if second.omitted is not None:
        if data.nan_policy == "raise":
            refuse_missing(be, parts[0], second.unflatten(second.omitted)[..., None], name, given)
        set_aside(data, second.omitted if shared else second.broadcast(data.batch).omitted)
    if unexpanded and not shared:
        second = broadcast_sets(second, data.batch, shared=True)
    return replace(second, tolerance=tolerance_for(be, dtype, rtol, given), columns=given.columns)


def aligned(data: DataSets, second: DataSets) -> DataSets:
    """A second table for each of the data sets, with their weights and flags."""
    shared, second = isinstance(data.x, Shared), replace(second, weights=None, omitted=None)
    second = broadcast_sets(second, data.batch, shared=shared)
    x = second.x if shared else data.without_absent(second.x)
    return replace(second, x=x, weights=data.weights, omitted=data.omitted, invalid=data.invalid)


def refuse_missing(be: Backend, values: Array, counted: Array, name: str, given: Received) -> None:
    """Raise for the first entry that cannot be used, among those flagged as `counted`."""
    bad = ~usable(be, values) & counted
    values = be.xp.broadcast_to(values, bad.shape)
    require(be, bad, lambda at: not_finite(be, values, at, name, given.columns, given.parts[0]))


def set_aside(data: DataSets, bad: Array) -> None:
    """Apply `nan_policy` to further rows that lack a value, flagged ``(b, n)`` or ``(1, n)``."""
    be, xp = data.be, data.be.xp
    bad = xp.broadcast_to(bad, data.x.shape[:2])
    if data.weights is not None:
        bad = bad & (data.weights[:, :, 0] > 0)
    if be.any(bad) is False:
        return
    if data.nan_policy != "omit":
        data.invalidate(xp.any(bad, axis=1))
        return
    data.omitted = either(data.omitted, bad)
    data.weights = xp.where(bad[:, :, None], 0.0, or_ones(be, data.weights, data.x))
    data.x = data.without_absent(data.x)
