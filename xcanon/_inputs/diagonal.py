"""`ridge` and `reg_covar` together: the diagonal that a call adds to a covariance."""

from typing import Any

from .._backend import Array, Backend, DType, backend_of
from .._core.diagonal import DefiniteDiagonal, Diagonal
from .._core.shrinkage import AUTO
from .arrays import as_float, receive
from .checks import Index, either, is_auto, require
from .tables import Columns, index_of


def is_zero(option: Any) -> bool:
    """Whether an option is a plain 0, as its default is."""
    return isinstance(option, (int, float)) and option == 0


def read_diagonal(
    be: Backend,
    ridge: Any,
    reg_covar: Any,
    dtype: DType,
    p: int | None,
    columns: Columns | None = None,
    least: float = 0.0,
) -> tuple[Diagonal | None, Array | None]:
    """The checked options, or None if both are 0; and under a trace, a flag for bad ones.

    Parameters
    ----------
    p, columns
        The number of variables and their names. With None for `p`, `reg_covar` must be one number.
    least
        The smallest ridge that may stand alone.
    """
    variances, positive, bad = _read_reg_covar(be, reg_covar, dtype, p, columns)
    ridge, bad_ridge = _read_ridge(be, ridge, dtype, least if variances is None else 0.0)
    if ridge is None and variances is None:
        return None, None
    ridge = be.full((), 0.0, dtype) if ridge is None else ridge
    kind = DefiniteDiagonal if positive else Diagonal
    return kind(ridge, variances), either(bad, bad_ridge)


def _read_ridge(be: Backend, ridge: Any, dtype: DType, least: float) -> tuple[Any, Array | None]:
    """The ridge as a 0-d array, `AUTO`, or None for 0; and under a trace, a flag for a bad one."""
    if is_auto(ridge):
        return AUTO, None
    if isinstance(ridge, str):
        raise ValueError(f"`ridge` must be a number or 'auto'; got {ridge!r}.")
    if is_zero(ridge):
        return None, None
    received = receive(ridge, "ridge")
    if received.shape:
        raise ValueError(f"`ridge` must be one number; got shape {received.shape}.")
    given = received.parts[0]
    source = backend_of(given)
    if not source.is_differentiated(given) and source.any(given != 0) is False:
        return None, None

    def message(_: Index) -> str:
        value = float(source.to_numpy(given))
        if 0 < value < least:
            return (
                f"`ridge` is {value:g}, which is lost in rounding for data this wide in "
                f"float{be.xp.finfo(dtype).bits}. "
                f"Use at least {least:.1g}, a wider dtype, or no ridge."
            )
        return f"`ridge` must be finite and not negative; got {value:g}."

    value = as_float(source, received, source.float_type(64))
    bad = require(source, ~((value >= least) & source.xp.isfinite(value)), message)
    ridge = as_float(be, received, dtype)
    return (ridge if bad is None else be.xp.where(bad, 1.0, ridge)), bad


def _read_reg_covar(
    be: Backend, value: Any, dtype: DType, p: int | None, columns: Columns | None
) -> tuple[Array | None, bool, Array | None]:
    """``(1, 1 or p)`` variances, or None if all are 0.

    Then whether all are known to be positive; and under a trace, a flag for bad ones.
    """
    if is_zero(value):
        return None, False, None
    if value is None or isinstance(value, str):
        raise ValueError(f"`reg_covar` is a variance, and must be a number; got {value!r}.")
    received = receive(value, "reg_covar")
    if (shape := received.shape) not in ((), (p,)):
        each = "" if p is None else f", or have shape ({p},) with one for each variable"
        raise ValueError(f"`reg_covar` must be one number{each}; got shape {shape}.")
    if columns and shape and index_of(value):  # a series goes by its labels, as a row does
        received = receive([value], "reg_covar", columns)
    source = backend_of(received.parts[0])
    given = source.xp.reshape(as_float(source, received, source.float_type(64)), (1, -1))
    if not source.is_differentiated(given) and source.any(given != 0) is False:
        return None, False, None
    info = be.xp.finfo(dtype)

    def message(at: Index) -> str:
        return (
            f"`reg_covar` must be 0, or positive and within the range of float{info.bits}; got "
            f"{float(source.to_numpy(given[at])):g}."
        )

    in_range = (given >= float(info.smallest_normal)) & (given <= float(info.max) * float(info.eps))
    bad = require(source, ~(in_range | (given == 0)), message)
    variances = be.xp.reshape(as_float(be, received, dtype), (1, -1))
    if bad is None:
        return variances, source.any(given == 0) is False, None
    return be.xp.where(bad, 1.0, variances), False, be.xp.any(bad)
