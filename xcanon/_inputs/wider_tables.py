"""Tables that arrive in a wider dtype than the data, such as powers of a year beside float32."""

import math
from typing import Any

import numpy as np

from .._backend import HOST, Array, Backend, common_backend
from .._core.basis import place
from .._core.metric import by_variable, fit_metric
from .._core.tolerances import usable
from .arrays import Received, as_float, working_type
from .datasets import DataSets, read_data
from .new_rows import move

_HARMLESS = 100.0
"""The condition number up to which narrowing a table stays within the accuracy promise."""


def decorrelated(
    data: DataSets, tables: list[Received], rtol: Any
) -> tuple[list[Received], Array | None]:
    """Tables ``(..., n, q)`` on the rows of `data` that keep their rank in its dtype.

    Nearly collinear columns are replaced, at their own precision, by what each adds to those
    before it. That changes no test. Also returns the map ``(..., q, q)`` from the old columns to
    the new, if all were replaced together. Missing values stay where they are.
    """
    if len({table.shape[:-2] for table in tables}) != 1:
        return [decorrelated(data, [table], rtol)[0][0] for table in tables], None
    parts, weights = tuple(table.parts for table in tables), data.weights
    be = data.be if data.be.is_differentiated(weights) else common_backend(tables=parts)
    own, dtype = working_type(be, *tables), data.x.dtype
    bits = data.be.xp.finfo(dtype).bits
    (*batch, n, _), widths = tables[0].shape, [table.shape[-1] for table in tables]
    if be.xp.finfo(own).bits <= bits or not 1 < sum(widths) < n or 0 in batch:
        return tables, None

    xp = be.xp
    with be.context():
        values = xp.concat([as_float(be, table, own) for table in tables], axis=-1)
        stored = np.concat([np.broadcast_to(t.bits, t.shape[-1:]) for t in tables]).tolist()
        joined = Received((values,), tuple(stored))
        present = None if weights is None else _present(data, be, tuple(batch))
        side = read_data(joined, weights=present, rtol=rtol, nan_policy="omit")
        metric = fit_metric(be, side.x, side.weights, None, side.tolerance)
        frame = metric.frame
        if be.any(xp.abs(frame.length.mT * frame.transform) > _HARMLESS) is False:
            return tables, None
        assert frame.scale is not None
        matrix = side.unflatten(place(frame.scale.mT * frame.transform, frame))
        # Rounding to the offset hides the noise in entries that should be 0, which could pass for
        # a dimension in a data set that has only such rows.
        z = side.without_absent(by_variable(be, side.x, metric)) + 1 / math.sqrt(n)
        z = xp.where(usable(be, values), side.unflatten(z), values)
    z, matrix = move(data.be, (z, matrix), dtype)
    ends = np.cumsum(widths).tolist()
    return [
        Received((z[..., end - width : end],), (bits,), table.columns)
        for table, width, end in zip(tables, widths, ends, strict=True)
    ], matrix


def _present(data: DataSets, be: Backend, batch: tuple[int, ...]) -> Array:
    """Flags ``(*batch, n)`` on `be` for the rows that count in any data set that shares them."""
    assert data.weights is not None
    xp, present = data.be.xp, data.unflatten(data.weights[:, :, 0] > 0)
    lengths = (1,) * (len(data.batch) - len(batch)) + batch
    shared = tuple(axis for axis, length in enumerate(lengths) if length == 1)
    present = xp.reshape(xp.any(present, axis=shared), (*batch, present.shape[-1]))
    return data.be.to_numpy(present) if be is HOST else present
