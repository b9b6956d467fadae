"""New rows to score against something already fitted. The unit of `nan_policy` is the row."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, DType, Tree, backend_of, tree_map
from .._core.moments import over_rows
from .._core.parts import Parts, split
from .._core.tolerances import ROUNDING, precision
from .arrays import Received, stored_rounding
from .checks import Index, NanPolicy, check_nan_policy, flatten_batch, not_finite, require


class Rows(NamedTuple):
    parts: Parts  # (..., m, p), with zeros in the bad rows
    bad: Array | None  # (..., m)


def read_rows(
    be: Backend, rows: Received, name: str, dtype: DType, p: int, nan_policy: NanPolicy
) -> Rows:
    """Move ``(..., m, p)`` rows to `be`, and apply the policy."""
    check_nan_policy(nan_policy)
    if rows.shape[-1:] != (p,):
        raise ValueError(
            f"`{name}` must have {p} columns, one for each variable; got shape {rows.shape}. "
            "Put individuals in rows and variables in columns."
        )
    xp, parts = be.xp, split(be, rows.parts, dtype)
    x = be.stop_gradient(parts[0])
    # A row's mean cannot overflow, and takes one pass with no array of flags.
    share = be.full((p,), 0.5 / max(p, 1), dtype)
    bad = ~xp.isfinite(over_rows(be, lambda x: x @ share, x))
    found = be.any(bad)
    if found is False:
        return Rows(parts, None)
    if found and nan_policy == "raise":
        given = rows.parts[0]
        require(be, ~xp.isfinite(x), lambda at: not_finite(be, x, at, name, rows.columns, given))
    return Rows(tuple(xp.where(bad[..., None], 0.0, part) for part in parts), bad)


def with_row_axis(rows: Received, p: int) -> Received:
    """One observation as one row. Any other vector keeps its shape, for `read_rows` to refuse."""
    if rows.shape != (p,):
        return rows
    return rows._replace(parts=tuple(part[None, :] for part in rows.parts))


def flatten_rows(be: Backend, parts: Parts, batch: Index, *, together: bool) -> Parts:
    """Rows ``(b, n, p)`` or, if one fit is to score them `together`, ``(b * n, p)``."""
    parts = tuple(flatten_batch(be, part, batch, 2) for part in parts)
    b, n, p = parts[0].shape
    return tuple(be.xp.reshape(part, (b * n, p)) for part in parts) if together else parts


def entry_rounding(be: Backend, rows: Received, parts: Parts) -> Array:
    """How far rounding may have moved each entry, in the dtype in which it arrived."""
    levels = [
        max(level, ROUNDING * precision(be, parts[0]).eps) if bits else 0.0
        for level, bits in zip(stored_rounding(rows), rows.bits, strict=True)
    ]
    return be.asarray(levels, parts[0].dtype) * be.xp.abs(be.stop_gradient(parts[0]))


def mark(be: Backend, result: Array, bad: Array | None, value: float = math.nan) -> Array:
    """Overwrite the flagged entries; flags line up with the leading axes of `result`."""
    if bad is None or be.any(bad) is False:
        return result
    return be.xp.where(bad[(..., *[None] * (result.ndim - bad.ndim))], value, result)


def move(be: Backend, tree: Tree, dtype: DType) -> Tree:
    """A record's arrays on the library of a call, with the floating ones in `dtype`."""

    def move_one(array: Array) -> Array:
        source = backend_of(array)
        if not source.xp.isdtype(array.dtype, "real floating"):
            return be.asarray(array)
        with source.context():
            narrowed = source.xp.astype(
                array, source.float_type(be.xp.finfo(dtype).bits), copy=False
            )
        return be.asarray(narrowed, dtype)

    return tree_map(move_one, tree)
