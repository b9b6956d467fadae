"""A fitted record's methods on Dask rows: the method itself runs on each block."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from ..._backend import Record
from ..._inputs import block_position as place
from ..._inputs.arrays import Received, receive
from ..._inputs.checks import Index
from .blocks import (
    Blocks,
    Layout,
    array_of,
    as_array,
    blocks_of,
    first_of,
    receive_lazily,
    run,
    shape_stub,
)

_CORE_AXES = {"spread": 1, "priors": 1, "error_covariance": 2}
"""The options that may have batch axes, and the number of axes that follow those."""


def by_rows(
    method: Callable[..., Any], arguments: dict[str, Any], batch: Callable[[Any], Index]
) -> Any:
    """The lazy result of ``method(self, rows, **options)``: an array, or a record of them."""
    record = arguments.pop("self")
    kind = type(record).__name__
    name = next(iter(arguments))
    rows = receive_lazily(arguments.pop(name), name, record.columns)
    labels = arguments.get("labels")
    single = len(rows.shape) == 1
    blocks = {
        name: blocks_of(rows, 1, rows=not single),
        kind: Blocks(record, tuple((size,) for size in batch(record))),
    }
    if labels is not None:
        labels = receive_lazily(arguments.pop("labels"), "labels")
        if not single and tuple(labels.shape[-1:]) not in ((), (1,), tuple(rows.shape[-2:-1])):
            method(
                record, shape_stub(rows, name), shape_stub(labels, "labels")
            )  # to raise its error
        blocks["labels"] = blocks_of(labels, 0, rows=not single)
    for option, core in _CORE_AXES.items():
        if (value := arguments.get(option)) is None:
            continue
        if len((given := receive(value, option)).shape) > core:
            blocks[option] = blocks_of(given, core)
            del arguments[option]

    function = partial(call_method, method, kind, **arguments)
    layout = Layout.of(blocks)
    grid = run(method.__name__, function, blocks, layout)
    example = _for_one_row(function, blocks, name, tuple(rows.shape), arguments["nan_policy"])

    def lazy(value: Any, field: str | None = None) -> Any:
        value = as_array(value)
        return array_of(grid, layout.chunks, value.shape[len(layout.axes) :], value.dtype, field)

    if not isinstance(example, Record):
        return lazy(example)
    names = [item.name for item in fields(example)]
    return type(example)(**{field: lazy(getattr(example, field), field) for field in names})


def call_method(method: Callable[..., Any], kind: str, /, **arguments: Any) -> Any:
    """Call a method on the argument named `kind`, which is how messages name the record."""
    return method(arguments.pop(kind), **arguments)


def _for_one_row(
    function: Callable[..., Any], blocks: dict[str, Blocks], name: str, shape: Index, policy: Any
) -> Any:
    """The result for one row of one data set, which checks the options and shows the dtypes."""
    small = {key: first_of(given, key) for key, given in blocks.items()}
    rows: Received = small[name]
    if policy != "raise" and rows.parts[0].dtype.kind == "f":
        # The value that marks a bad row may need a wider dtype than the labels have.
        nan = np.broadcast_to(np.array(math.nan, rows.parts[0].dtype), rows.shape)
        small[name] = rows._replace(parts=(nan,))
    try:
        with place.in_block(place.Corner((), {})):
            return function(**small)
    except ValueError as error:
        raise ValueError(str(error).replace(f"shape {rows.shape}", f"shape {shape}")) from None
