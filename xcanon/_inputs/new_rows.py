"""New rows to score against something already fitted. The unit of `nan_policy` is the row.

Nothing here branches on the number of rows, which may be symbolic under a trace.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from .._backend import HOST, Array, Backend, DType, Tree, backend_of, common_backend, tree_map
from .._core.moments import finite_rows
from .._core.parts import Parts, split
from .._core.tolerances import precision
from .arrays import Received, receive, rounding_levels, working_type
from .checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_choice,
    check_memory,
    check_nan_policy,
    check_rows,
    either,
    flatten_tree,
    mark,
    not_finite,
    require,
)
from .tables import Columns, as_rows

RowPolicy: TypeAlias = Literal["raise", "propagate", "omit", "marginalize"]
"""`nan_policy`, where a new row can be scored on the variables that it has."""


class Model(NamedTuple):
    """What the reader needs to know of a fit."""

    name: str  # for messages
    like: Array  # any array of the fit: all the floating ones have its library, device and dtype
    batch: Index
    p: int  # the columns that a row must have
    columns: Columns | None = None


class NewRows(NamedTuple):
    """Checked rows, with what is needed to bring a fit to them and to shape their results."""

    be: Backend
    parts: Parts  # (*batch, m, p) until `flattened`, with zeros in the rows that are not finite
    given: Received  # the rows as they arrived, (..., m, p)
    model: Model
    batch: Index  # of the whole call
    shape: Index  # of a result with one value for each row: the batch, then m unless x was (p,)
    bad: Array | None = None  # broadcasts to (*batch, m): the rows that get no result
    missing: Array | None = None  # like the parts: entries to marginalize over, which hold 0

    @property
    def dtype(self) -> DType:
        return self.parts[0].dtype

    @property
    def matches_model(self) -> bool:
        """Whether the fit already has the library, device and dtype of the rows."""
        be, own = self.be, backend_of(self.model.like)
        return own.xp is be.xp and own.device == be.device and self.model.like.dtype == self.dtype

    def moved(self, tree: Tree) -> Tree:
        """Arrays of the fit in the library and dtype of the rows."""
        return tree if self.matches_model else move(self.be, tree, self.dtype)

    def moved_exactly(self, location: Parts) -> Parts:
        """The same for a location, whose digits beyond a narrower dtype go to further parts."""
        return location if self.matches_model else split(self.be, location, self.dtype)

    def rounding(self) -> Array:
        """How far rounding may have moved each entry, in the dtype in which it arrived."""
        return entry_rounding(self.be, self.given, self.parts)

    def flattened(self, *, together: bool) -> "NewRows":
        """With parts ``(b, m, p)`` or, if one fit is to score them `together`, ``(b * m, p)``."""
        b, (m, p) = math.prod(self.batch), self.given.shape[-2:]
        shape = (b * m, p) if together else (b, m, p)
        parts = tuple(self.be.xp.reshape(part, shape) for part in self.parts)
        if self.missing is None:
            return self._replace(parts=parts)
        return self._replace(parts=parts, missing=self.be.xp.reshape(self.missing, shape))

    def lacking(self, missing: Array | None) -> "NewRows":
        """The same rows, with the flags from `split_missing`. One with no entry gets no result."""
        if missing is None:
            return self
        xp = self.be.xp
        missing = xp.broadcast_to(self.be.asarray(missing), self.parts[0].shape)
        return self._replace(missing=missing, bad=either(self.bad, xp.all(missing, axis=-1)))

    def flat_model(self, tree: Tree) -> Tree:
        """Arrays of the fit with one batch axis, to go with parts ``(b, m, p)``."""
        return flatten_tree(self.be, tree, self.model.batch, self.batch)

    def invalidate(self, *flags: Array | None) -> "NewRows":
        """The same rows, with no results in the data sets that any of the flags ``(...)`` mark."""
        by_row = (self.be.asarray(each)[..., None] for each in flags if each is not None)
        return self._replace(bad=either(self.bad, *by_row))

    def finish(self, result: Array, value: float = math.nan) -> Array:
        """Give a result that is laid out like `parts` the caller's shape, and `value` if bad."""
        xp, tail = self.be.xp, result.shape[self.parts[0].ndim - 1 :]
        if self.bad is not None:
            result = xp.reshape(result, (*self.batch, self.given.shape[-2], *tail))
            bad = self.bad[(*[None] * (len(self.batch) + 1 - self.bad.ndim), ...)]
            result = mark(self.be, result, bad, value)
        return xp.reshape(result, (*self.shape, *tail))


def read_new_rows(
    value: Any,
    name: str,
    model: Model,
    nan_policy: NanPolicy,
    *,
    allow_vector: bool = False,
    beside: Mapping[str, Tree] | None = None,
    batches: Mapping[str, Index] | None = None,
    result: tuple[str, int] | None = None,
    on: tuple[Backend, DType] | None = None,
    check_finite: bool = True,
) -> NewRows:
    """Check rows ``(..., m, p)`` against a fit. Call it from a `public` function.

    Parameters
    ----------
    allow_vector
        Take ``(p,)`` for one row, whose results have no axis for rows.
    beside, batches
        The call's other arrays, which may set its library, and their batch shapes.
    result
        The name and the width of the largest result, to refuse one that cannot fit in memory.
    on
        The library and the dtype to work in, if not those of the rows.
    check_finite
        False spares a pass and a synchronisation, for a caller that finds bad rows by itself.
    """
    check_nan_policy(nan_policy)
    given = receive(value if allow_vector else as_rows(value), name, model.columns)
    if not allow_vector:
        check_rows(given, name)
    check_width(given, name, model.p)
    if on is None:
        be = common_backend(**{name: given.parts, **(beside or {}), model.name: model.like})
        on = be, working_type(be, given)
    be, dtype = on
    batch = broadcast_batches(**{name: given.shape[:-2], model.name: model.batch}, **batches or {})
    shape = (*batch, *given.shape[-2:-1])
    if len(given.shape) == 1:
        given = given._replace(parts=tuple(part[None, :] for part in given.parts))

    parts, bad = split(be, given.parts, dtype), None
    if result is not None:
        check_memory(be, parts[0], (*shape, result[1]), result[0], "Pass fewer rows at a time.")
    if check_finite:
        parts, bad = _without_bad_rows(be, parts, given, name, nan_policy)
    if given.shape[:-2] != batch:
        parts = tuple(be.xp.broadcast_to(part, (*batch, *given.shape[-2:])) for part in parts)
    return NewRows(be, parts, given, model, batch, shape, bad)


def policy_for_fit(nan_policy: RowPolicy) -> NanPolicy:
    """The policy for whole rows: under "marginalize", a fit omits those that are incomplete."""
    if nan_policy != "raise":
        check_choice(nan_policy, "nan_policy", get_args(RowPolicy))
    return "omit" if nan_policy == "marginalize" else nan_policy


def split_missing(rows: Received) -> tuple[Received, Array | None]:
    """The rows with 0 for each entry that is not finite, and flags for those if there are any."""
    be = backend_of(rows.parts[0])
    with be.context():
        floating = [part for part in rows.parts if be.xp.isdtype(part.dtype, "real floating")]
        missing = either(*(~be.xp.isfinite(part) for part in floating))
        if missing is None or be.any(missing) is False:
            return rows, None
        parts = tuple(be.xp.where(missing, be.xp.zeros_like(part), part) for part in rows.parts)
    return rows._replace(parts=parts), missing


def read_incomplete_rows(
    value: Any, name: str, model: Model, nan_policy: RowPolicy, **options: Any
) -> NewRows:
    """`read_new_rows`, for a caller that can marginalize."""
    policy = policy_for_fit(nan_policy)
    if nan_policy != "marginalize":
        return read_new_rows(value, name, model, policy, **options)
    given, missing = split_missing(receive(value, name, model.columns))
    return read_new_rows(given, name, model, policy, **options).lacking(missing)


def check_width(rows: Received, name: str, p: int) -> None:
    if rows.shape[-1:] != (p,):
        raise ValueError(
            f"`{name}` must have {p} columns, one for each variable; got shape {rows.shape}. "
            "Put individuals in rows and variables in columns."
        )


def _without_bad_rows(
    be: Backend, parts: Parts, rows: Received, name: str, nan_policy: NanPolicy
) -> tuple[Parts, Array | None]:
    """Apply the policy: raise, or put zeros in the rows that are not finite and flag them."""
    xp, x = be.xp, be.stop_gradient(parts[0])
    if be is HOST and math.isfinite(xp.sum(x)):  # several times quicker than a look at each row
        return parts, None
    bad = ~finite_rows(be, x)
    found = be.any(bad)
    if found is False:
        return parts, None
    if found and nan_policy == "raise":
        given = rows.parts[0]
        require(be, ~xp.isfinite(x), lambda at: not_finite(be, x, at, name, rows.columns, given))
    elif nan_policy == "raise":
        be.note_failure(bad)
    return tuple(xp.where(bad[..., None], 0.0, part) for part in parts), bad


def entry_rounding(be: Backend, rows: Received, parts: Parts) -> Array:
    """How far rounding may have moved each entry, in the dtype in which it arrived."""
    levels = rounding_levels(rows, precision(be, parts[0]).eps)
    return be.asarray(levels, parts[0].dtype) * be.xp.abs(be.stop_gradient(parts[0]))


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
