"""The rows of a call with a `window`. Each window is a data set of its own."""

from dataclasses import replace
from typing import Any

from .._backend import Array
from .._core.parts import split
from .._core.tolerances import at_most_one_row, usable
from .._core.windows import Series, Windows
from .arrays import Received
from .checks import NanPolicy, check_nan_policy, check_rows, either, flatten_batch
from .datasets import DataSets
from .read_data import read_data
from .sizes import read_count


def read_windowed(
    x: Received, window: Any, step: Any, *, followed: bool, nan_policy: NanPolicy, **options: Any
) -> tuple[DataSets, Series, Windows]:
    """The data, its finite rows, and their windows. If `followed`, each has a row after it.

    A missing value is omitted unless it is an error. `windows_without_fit` applies "propagate".
    """
    check_nan_policy(nan_policy)
    check_rows(x, "x")
    length, step = read_count(window, "window", least=2), read_count(step, "step")
    n = x.shape[-2]
    if length + followed > n:
        most = f"less than {n}, to leave a row to test" if followed else f"at most {n}"
        raise ValueError(f"`window` is {length}, and `x` has {n} rows. It must be {most}.")
    policy: NanPolicy = "raise" if nan_policy == "raise" else "omit"
    data = read_data(x, nan_policy=policy, fitted=False, **options)
    windows = Windows(length, step, (n - length - followed) // step + 1)
    return replace(data, nan_policy=nan_policy), _series(data, x), windows


def _series(data: DataSets, x: Received) -> Series:
    """Exact columns are read again as they came, since one origin cannot serve every window."""
    if not data.origin:
        return Series((data.x,), data.weights, None)
    be = data.be
    parts = (flatten_batch(be, part, data.batch, 2) for part in split(be, x.parts, data.x.dtype))
    finite = tuple(be.xp.where(usable(be, part), part, 0.0) for part in parts)
    exact = [width == 0 or 0 not in x.bits for width in x.bits]
    return Series(finite, data.weights, be.asarray(exact))


def windows_without_fit(data: DataSets, windows: Windows, count: Array) -> Array:
    """Flags ``(b, windows)`` for those that get no result, from the `count` of each."""
    be, xp, (length, step, number) = data.be, data.be.xp, windows
    flags = at_most_one_row(be, count)
    if data.nan_policy == "propagate" and data.omitted is not None:
        seen = xp.cumulative_sum(xp.astype(data.omitted, xp.int32), axis=1, include_initial=True)
        starts = step * be.arange(number)
        flags = flags | (xp.take(seen, starts + length, axis=1) > xp.take(seen, starts, axis=1))
    return either(flags, None if data.invalid is None else data.invalid[:, None])


def require_no_step(step: Any) -> None:
    """For a call with no `window`."""
    if read_count(step, "step") != 1:
        raise ValueError("`step` applies only to windows. Pass a `window`, or leave `step` out.")
