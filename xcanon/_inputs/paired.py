"""Data sets that come with labels, or with a second data set on the same rows."""

from dataclasses import replace
from typing import Any

from .._backend import Backend, DType, Tree, common_backend, tree_map
from .arrays import Received, receive, working_type
from .checks import (
    Index,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    flatten_batch,
    flatten_tree,
    tolerance_for,
)
from .datasets import DataSets, read_data
from .labels import Groups, read_groups


def spread_to(data: DataSets, batch: Index) -> DataSets:
    """The data sets themselves, and not only their marks, repeated over a larger batch."""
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
    """Checked data, and codes that are ``(1, n)`` if the batch shares them, else ``(b, n)``."""
    data = read_data(x, beside={"groups": groups, **(beside or {})}, fitted=fitted, **options)
    be, n = data.be, data.x.shape[1]
    with be.context():
        codes, classes, invalid = read_groups(be, groups, n, n_groups)
        batch = broadcast_batches(**{data.name: data.batch}, groups=tuple(codes.shape[:-1]))
        data = spread_to(data, batch)
        if invalid is not None:
            data.invalid = either(data.invalid, flatten_batch(be, invalid, batch, 0))
            codes = be.xp.where(invalid[..., None], 0, codes)
        codes = codes[None, :] if codes.ndim == 1 else flatten_batch(be, codes, batch, 1)
    return data, Groups(codes, classes, None)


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
    arguments: dict[str, Any], *, widest: bool = False, **options: Any
) -> tuple[DataSets, DataSets]:
    """Two named arguments over one batch. A row or data set that is bad in one is so in both.

    They come in the dtype of the first, or in the `widest` of the two with the ranks of their own.
    """
    be, dtype, *given = receive_two(options["weights"], **arguments)
    if widest:
        dtype = be.xp.result_type(dtype, working_type(be, *given))
    sets = [
        read_data(x, name=name, fitted=False, on=(be, dtype), **options)
        for name, x in zip(arguments, given, strict=True)
    ]
    for data, x in zip(sets, given, strict=True) if widest else ():
        data.tolerance = tolerance_for(be, working_type(be, x), options["rtol"], x)
    batch = broadcast_batches(**{data.name: data.batch for data in sets})
    with be.context():
        first, second = (spread_to(data, batch) for data in sets)
        omitted, weights = either(first.omitted, second.omitted), first.weights
        if omitted is not None:
            weights = second.weights if weights is None else weights
            weights = be.xp.where(omitted[:, :, None], 0.0, weights)
        invalid = either(first.invalid, second.invalid)
        for data in (first, second):
            data.omitted, data.weights, data.invalid = omitted, weights, invalid
            if omitted is not None:
                data.x = data.without_absent(data.x)
    return first, second
