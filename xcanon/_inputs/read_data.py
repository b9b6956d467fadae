"""From the arguments of a fit to `DataSets`."""

import math
from typing import Any

from .._backend import Array, Backend, DType, Tree, backend_of, common_backend
from .._core.median import median
from .._core.parts import Parts, difference, split, total
from .._core.shared import before_expanding
from .._core.tolerances import precision
from .._core.wide_ridge import is_wide, least_ridge
from .arrays import Received, as_float, receive, working_type
from .checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_memory,
    check_nan_policy,
    check_rows,
    flatten_batch,
    in_data_set,
    narrower,
    require,
    tolerance_for,
)
from .columns import column_name
from .datasets import DataSets
from .diagonal import is_zero, read_diagonal

SMALLER_BATCH = "Pass a part of the batch at a time, or `fit` once and map blocks of rows."

_NO_OPTION = object()


def receive_data(value: Any, name: str) -> Received:
    """Require ``(..., n, p)``, with at least one row and one column."""
    data = receive(value, name)
    check_rows(data, name)
    if 0 in data.shape[-2:]:
        raise ValueError(f"`{name}` needs at least one row and one column; got shape {data.shape}.")
    return data


def read_data(
    x: Any,
    *,
    weights: Any,
    rtol: Any,
    nan_policy: NanPolicy,
    ridge: Any = _NO_OPTION,
    reg_covar: Any = 0.0,
    beside: dict[str, Tree] | None = None,
    fitted: bool = True,
    robust: bool = False,
    in_place: bool = False,
    name: str = "x",
    on: tuple[Backend, DType] | None = None,
) -> DataSets:
    """Check the arguments of a fit, and bring the data to one floating array ``(b, n, p)``.

    Parameters
    ----------
    beside
        The call's other arrays, by name. They may set its library.
    fitted
        Whether the caller will fit the data and then call `validate_rank`, which reports NaN.
        Otherwise the data are searched for NaN here.
    robust
        Whether the fit must resist outliers. It needs finite data, and a central origin.
    in_place
        Whether only the engine's steps will read the rows. They skip those that have no weight,
        which then need not be set to 0 in a copy.
    on
        The library and the dtype to work in, if another argument has set them.
    """
    check_nan_policy(nan_policy)
    data = receive_data(x, name)
    shape = data.shape
    batch, (n, p) = shape[:-2], shape[-2:]
    arrays: dict[str, Tree] = {name: data.parts}
    if weights is not None:
        weights = receive(weights, "weights")
        if weights.shape[-1:] != (n,):
            raise ValueError(
                f"`weights` must have shape (..., {n}), one for each row of `{name}`; "
                f"got {weights.shape}."
            )
        batch = broadcast_batches(**{name: batch}, weights=weights.shape[:-1])
        arrays["weights"] = weights.parts
    takes_ridge = ridge is not _NO_OPTION
    ridge = ridge if takes_ridge else 0.0
    if regularised := not (is_zero(ridge) and is_zero(reg_covar)):
        arrays |= {"ridge": ridge, "reg_covar": reg_covar}
    be = common_backend(**arrays, **beside or {})
    be, dtype = on or (be, working_type(be, data))
    diagonal = bad_ridge = None
    if regularised:
        least = least_ridge(be, dtype) if fitted and is_wide(n, p) else 0.0
        diagonal, bad_ridge = read_diagonal(be, ridge, reg_covar, dtype, p, data.columns, least)
    tolerance = tolerance_for(be, dtype, rtol, data)

    with be.context():
        parts = split(be, data.parts, dtype)
        if weights is not None:
            if math.prod(batch) > math.prod(shape[:-2]):
                before_expanding()
            check_memory(be, parts[0], (*batch, n, p), "The weighted data", SMALLER_BATCH)
        parts = tuple(flatten_batch(be, part, batch, 2) for part in parts)
        sets = DataSets(
            be, parts[0], None, diagonal, tolerance, batch, (), data.columns, nan_policy
        )
        sets.name, sets.takes_ridge = name, takes_ridge
        if bad_ridge is not None:
            sets.invalid = be.xp.broadcast_to(bad_ridge, parts[0].shape[:1])
        if weights is not None:
            sets.weights = flatten_batch(be, as_float(be, weights, dtype), batch, 1)[:, :, None]
        exact = len(parts) > 1 or 0 in data.bits  # integers, or more digits than `dtype` has

        # Missing values are looked for now, unless the fit can find them at no cost.
        weighted = weights is not None or nan_policy == "omit"
        in_place = in_place and not exact
        if in_place and weighted and not be.is_differentiated(parts, sets.weights, diagonal):
            if nan_policy == "omit":
                sets.omit_bad_rows()
            sets.unchecked = sets.weights is not None
        elif weighted or exact or robust or not fitted or be.is_differentiated(parts):
            alone = not (regularised or beside)  # NaN would reach another argument's derivative
            parts = sets.apply_nan_policy(parts, data.parts[0], in_place=in_place and alone)
        if len(parts) > len(data.parts):
            require_range(sets, data, name)
        sets.x = parts[0]
        if exact:
            _move_origin(sets, parts, data.bits, robust=robust)
    return sets


def require_range(sets: DataSets, given: Received, name: str) -> None:
    """Apply the policy to an argument's columns that the dtype of `sets` would turn into zeros."""
    if max(given.bits) <= sets.be.xp.finfo(sets.x.dtype).bits:
        return
    source, (eps, tiny, _) = backend_of(given.parts[0]), precision(sets.be, sets.x)
    with source.context():
        size = source.xp.abs(given.parts[0])
        lost = source.xp.any(size > 0, axis=-2) & ~source.xp.any(size > tiny / eps, axis=-2)

    def message(at: Index) -> str:
        return (
            f"Column {column_name(given, at[-1])} of `{name}`{in_data_set(at[:-1])} "
            f"is too small for {narrower(sets.be, sets.x)}"
        )

    if sets.nan_policy == "raise":
        require(source, lost, message)
    if source.any(lost) is not False:
        lost = sets.be.asarray(source.xp.any(lost, axis=-1))
        sets.invalidate(flatten_batch(sets.be, lost, sets.batch, 0))


def _move_origin(sets: DataSets, parts: Parts, bits: tuple[int, ...], *, robust: bool) -> None:
    """Measure exact numbers from one of their rows, so that an offset is not taken for rounding."""
    be, xp, weights = sets.be, sets.be.xp, sets.weights
    if weights is None:
        origin = tuple(part[:, :1, :] for part in parts)
    else:
        first = xp.argmax(xp.astype(weights > 0, xp.int8), axis=1, keepdims=True)
        origin = tuple(xp.take_along_axis(part, first, axis=1) for part in parts)
    # A large first row may be a sentinel, and differences from it would lose the others' digits.
    large = xp.abs(total(origin)) > precision(be, parts[0]).eps ** -0.5
    if robust or be.any(large) is not False:
        step = 1 if robust or weights is not None else (parts[0].shape[1] // 256) | 1
        origin = _column_medians(be, tuple(part[:, ::step, :] for part in parts), weights)
    if 0 in bits and any(bits):  # floating columns keep their offset, which sets their rounding
        exact = be.asarray([width == 0 for width in bits])
        origin = tuple(xp.where(exact, part, 0.0) for part in origin)
    sets.origin = be.stop_gradient(origin)
    sets.x = sets.without_absent(difference(be, parts, sets.origin))


def _column_medians(be: Backend, parts: Parts, weights: Array | None) -> Parts:
    """The parts of each column's middle entry ``(b, 1, p)``, over the rows that are present."""
    xp, values = be.xp, be.stop_gradient(total(parts))
    present = None if weights is None else weights > 0
    is_middle = values == median(be, values, present)
    is_middle = is_middle if present is None else is_middle & present
    row = xp.argmax(xp.astype(is_middle, xp.int8), axis=1, keepdims=True)
    return tuple(xp.take_along_axis(part, row, axis=1) for part in parts)
