"""The resampling options that the tests share, and their handling of untestable data sets."""

import numbers
from collections.abc import Iterable
from typing import Any

from .._backend import Array, Backend, DType
from .._inputs.checks import Index
from .._inputs.datasets import DataSets, SaturatedWarning, warn
from .._inputs.sizes import read_count

MOST_RESAMPLES = 10**9
"""Counts up to this fit in 32 bits, which is all that JAX has by default."""


def cleared(data: DataSets, array: Array) -> Array:
    """Zeros for the invalid data sets, whose values must not reach a factorization."""
    if data.invalid is None:
        return array
    return data.be.xp.where(data.invalid[:, None, None], 0.0, array)


def check_resampling(n_resamples: Any, progress: Any, **others: Any) -> int:
    """The number of resamples, as a plain integer. `others` are options that need resamples."""
    count = read_count(n_resamples, "n_resamples", least=0)
    if count > MOST_RESAMPLES:
        raise ValueError(
            f"`n_resamples` must be at most {MOST_RESAMPLES:,}; got {count:,}. "
            "A million resamples estimate a p-value of 0.001 to within 3%."
        )
    if progress not in (None, True, False):
        raise TypeError(f"`progress` must be True, False or None; got {progress!r}.")
    for name, value in {**others, "progress": progress or None}.items():
        if value is not None and not count:
            raise ValueError(
                f"`{name}` applies only to resampling, and `n_resamples` is 0. "
                f"Pass, say, n_resamples=9999, or leave `{name}` out."
            )
    return count


def read_axes(axes: Any, batch: Index) -> Index:
    """The positions of the batch axes that `family_axis` names."""
    listed = tuple(axes) if isinstance(axes, Iterable) else (axes,)
    if not all(isinstance(axis, numbers.Integral) for axis in listed):
        raise TypeError(f"`family_axis` must be an integer or a tuple of them; got {axes!r}.")
    if not listed or not all(-len(batch) <= axis < len(batch) for axis in listed):
        raise ValueError(
            f"`family_axis` is {axes!r}, and the batch has shape {batch}. It counts the axes "
            "before (n, p): stack the data sets of a family along one, or pass `column_sets`."
        )
    return tuple(sorted({int(axis) % len(batch) for axis in listed}))


def as_count(be: Backend, flags: Array, dtype: DType) -> Array:
    """The number of flags set along the last axis, as a float."""
    return be.xp.sum(be.xp.astype(flags, dtype), axis=-1)


def warn_saturated(be: Backend, flags: Array, outcome: str = "the test gives NaN") -> None:
    if be.any(flags):
        warn(
            "There are too few rows for data of this rank: no degrees of freedom are left, and "
            f"{outcome}. Use more rows or fewer variables. Any `weights` count as frequencies, so "
            "scale shares to Kish's effective count, as `w * w.sum() / (w**2).sum()`.",
            SaturatedWarning,
        )
