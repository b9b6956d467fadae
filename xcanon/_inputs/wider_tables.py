"""Tables that arrive in a wider dtype than the data, such as powers of a year beside float32."""

import math
from typing import Any

import numpy as np

from .._backend import HOST, Array, Backend, DType, Tree, backend_of, common_backend
from .._core.factorization import scalings
from .._core.factorize import factorize
from .._core.tolerances import usable
from .arrays import Received, as_float, working_type
from .datasets import DataSets
from .new_rows import move
from .read_data import read_data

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
    # JAX without float64 cannot hold a wider table, which must then be worked on the host.
    holds = data.be.xp.finfo(data.be.float_type(64)).bits == 64
    if len({(t.shape[:-2], holds or backend_of(t.parts[0]) is HOST) for t in tables}) != 1:
        return [decorrelated(data, [table], rtol)[0][0] for table in tables], None
    be, weights = common_backend(tables=tuple(table.parts for table in tables)), data.weights
    be = data.be if holds and data.be.is_differentiated(weights) else be
    own, dtype = working_type(be, *tables), data.x.dtype
    bits = data.be.xp.finfo(dtype).bits
    (*batch, n, _), widths = tables[0].shape, [table.shape[-1] for table in tables]
    if be.xp.finfo(own).bits <= bits or not 1 < sum(widths) < n or 0 in batch:
        return tables, None

    values = be.xp.concat([as_float(be, table, own) for table in tables], axis=-1)
    stored = np.concat([np.broadcast_to(t.bits, t.shape[-1:]) for t in tables]).tolist()
    joined = Received((values,), tuple(stored))
    present = None if weights is None else _present(data, tuple(batch))
    if be is HOST and data.be.is_traced(present):
        z, matrix = _on_host(data.be, joined, present, rtol, dtype)
    else:
        present = data.be.to_numpy(present) if be is HOST and present is not None else present
        z, matrix, harmful = _orthogonalized(joined, present, rtol)
        if be.any(harmful) is False:
            return tables, None
    z, matrix = move(data.be, (z, matrix), dtype)
    ends = np.cumsum(widths).tolist()
    return [
        Received((z[..., end - width : end],), (bits,), table.columns)
        for table, width, end in zip(tables, widths, ends, strict=True)
    ], matrix


def _orthogonalized(table: Received, present: Array | None, rtol: Any) -> Tree:
    """The new columns, the map to them, and flags that are set if narrowing would do harm."""
    read = read_data(table, weights=present, rtol=rtol, nan_policy="omit")
    be, xp, values = read.be, read.be.xp, table.parts[0]
    fitted = factorize(be, read.x, read.weights, None, read.tolerance)
    matrix = read.unflatten(fitted.root.place(scalings(fitted)))
    z = read.without_absent(fitted.root.place(fitted.coordinates(be, read.x)))
    # Rounding to the offset hides the noise in entries that should be 0, which could be taken for
    # a dimension in a data set that has only such rows.
    z = z + 1 / math.sqrt(values.shape[-2])
    z = xp.where(usable(be, values), read.unflatten(z), values)
    return z, matrix, xp.abs(fitted.length.mT * fitted.transform) > _HARMLESS


def _on_host(be: Backend, table: Received, present: Array, rtol: Any, dtype: DType) -> Tree:
    """The new columns and the map, by a callback that learns which rows are present.

    A callback returns the shape that it is given, so the map travels below the columns.
    """
    xp, (*batch, n, q) = be.xp, table.shape

    def stacked(flags: Array) -> Array:
        return np.concat(_orthogonalized(table, flags[..., :n, 0], rtol)[:2], axis=-2)

    flags = xp.astype(xp.concat([present, present[..., :q]], axis=-1), dtype)
    both = be.call_on_host(stacked, xp.broadcast_to(flags[..., None], (*batch, n + q, q)))
    return both[..., :n, :], both[..., n:, :]


def _present(data: DataSets, batch: tuple[int, ...]) -> Array:
    """Flags ``(*batch, n)`` for the rows that count in any data set that shares them."""
    assert data.weights is not None
    xp, present = data.be.xp, data.unflatten(data.weights[:, :, 0] > 0)
    lengths = (1,) * (len(data.batch) - len(batch)) + batch
    shared = tuple(axis for axis, length in enumerate(lengths) if length == 1)
    return xp.reshape(xp.any(present, axis=shared), (*batch, present.shape[-1]))
