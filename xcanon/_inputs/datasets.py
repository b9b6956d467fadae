"""Data sets to fit: weights, missing values, and the marks that they leave on results."""

import math
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from .._backend import Array, Backend, DType, Tree, jit, tree_map
from .._backend.torch.entry import is_internal
from .._core.moments import rows_within
from .._core.parts import Parts
from .._core.shrinkage import Ridge
from .._core.sums import total_weight
from .._core.tolerances import Tolerance, precision, usable
from .._core.wide_ridge import LOST, least_ridge
from . import block_position as place
from .checks import (
    Index,
    NanPolicy,
    either,
    flatten_tree,
    in_data_set,
    not_finite,
    require,
)
from .tables import Columns

Unit: TypeAlias = Literal["data set", "row", "pair"]


class SaturatedWarning(UserWarning):
    """The rank is n - 1, where every data set has the same form (Obenchain's Lemma 3.5).

    For a pooled covariance, it exceeds n - c, the degrees of freedom within classes.
    """


def warn(message: str, category: type[Warning]) -> None:
    """Warn from the nearest frame outside this package."""
    if place.is_block() and not place.corner().warns:  # Dask input never warns
        return
    level, frame = 1, sys._getframe()
    while frame.f_back and is_internal(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


@dataclass
class DataSets:
    """A call's data as the core takes them, with what is needed to shape and blank its results.

    The core finds entries that are not finite at no cost, so unless something else forces a look
    at them first, `validate_rank` is where they are reported.
    """

    be: Backend
    x: Array  # (b, n, p), less the origin
    weights: Array | None  # (b, n, 1); 0 for rows that are absent or omitted
    ridge: Ridge
    tolerance: Tolerance
    batch: Index
    origin: Parts  # (b, 1, p); empty for floating data
    columns: Columns | None
    nan_policy: NanPolicy
    omitted: Array | None = None  # (b, n)
    invalid: Array | None = None  # (b,): data sets whose results are NaN
    name: str = "x"  # of the argument, for messages
    takes_ridge: bool = False  # whether the call has that option, for messages
    unchecked: bool = False  # whether the weights, and the rows that have none, may hold anything
    needs_variance: bool = False

    @property
    def count(self) -> Array:
        """The number that stands for n, ``(b, 1, 1)``."""
        return total_weight(self.be, self.x, self.weights)

    def unflatten(self, array: Array) -> Array:
        return self.be.xp.reshape(array, (*self.batch, *array.shape[1:]))

    def broadcast(self, batch: Index) -> "DataSets":
        """The same marks, for a result with a larger batch shape."""

        marks = tree_map(self.unflatten, (self.weights, self.omitted, self.invalid))
        weights, omitted, invalid = flatten_tree(self.be, marks, self.batch, batch)
        return replace(self, batch=batch, weights=weights, omitted=omitted, invalid=invalid)

    def validate_rank(self, rank: Array | None, *, saturation: bool = True) -> None:
        """Apply `nan_policy` where the core found a rank of -1, and warn of a rank of n - 1.

        None means that every data set is finite and of rank p.
        """
        be, p = self.be, self.x.shape[2]
        weighted = self.weights is not None and not be.is_traced(rank, self.weights)
        # Data sets of full rank with rows to spare need none of the checks below.
        if weighted and not be.any(_short_of_rows_or_rank(be, self.weights, rank, p=p)):
            return
        if self.unchecked and rank is not None and be.any(rank < 0):
            self.x, self.unchecked = apply_nan_policy(self, (self.x,), self.x)[0], False
        if self.needs_variance:
            self.require_two_rows()
        if rank is not None and be.any(rank < 0) is not False:
            if self.nan_policy == "raise" and not be.is_traced(rank):
                _require_finite(self, self.x, None)
            self._require_diagonal(rank)
            self.propagate(rank < 0)
        if saturation and self.ridge is None:
            self._warn_if_saturated(rank)

    def _require_diagonal(self, rank: Array) -> None:
        least = least_ridge(self.be, self.x.dtype)
        require(
            self.be,
            self.unflatten(rank == LOST),
            lambda at: (
                f"`reg_covar` is under {least:.1g} times the variance of a column{in_data_set(at)}"
                f", and is lost in rounding for data this wide in {self.x.dtype}. Use a larger "
                "one, a `ridge` of that size with it, or a wider dtype."
            ),
        )

    def _warn_if_saturated(self, rank: Array | None) -> None:
        be, xp = self.be, self.be.xp
        b, n, p = self.x.shape
        if self.weights is None and not 2 < n <= p + 1:
            return
        rows = be.full((b,), n)
        if self.weights is not None:
            rows = xp.count_nonzero(self.weights[:, :, 0], axis=1)
        saturated = (rows - 1 == (p if rank is None else rank)) & (rows > 2)
        saturated = saturated & (self.count[:, 0, 0] < xp.astype(rows, self.x.dtype) + 0.5)
        if be.any(saturated if self.invalid is None else saturated & ~self.invalid):
            advice = ", or give a `ridge`" if self.takes_ridge else ""
            warn(
                f"`{self.name}` has rank n - 1, where every data set has the same form: the result "
                f"says nothing about the data. Use more rows or fewer variables{advice}.",
                SaturatedWarning,
            )

    def expect_variance(self) -> None:
        """`require_two_rows`, left to `validate_rank` if that is to check the weights."""
        self.needs_variance = self.unchecked
        if not self.unchecked:
            self.require_two_rows()

    def require_two_rows(self) -> Array:
        """The divisor ``count - 1``, ``(b, 1, 1)``. Too few rows are an error, unless omitted."""
        be, xp = self.be, self.be.xp
        count = self.count
        if self.weights is None:
            if self.x.shape[1] == 1:
                raise ValueError(
                    f"`{self.name}` has 1 row, and a variance needs at least 2. Add rows."
                )
            return count - 1
        # Weights that were scaled to sum to 1 do so only up to rounding.
        few = count[:, 0, 0] <= 1 + 16 * precision(be, count).eps
        incomplete = self.incomplete()
        require(
            be,
            self.unflatten(few if incomplete is None else few & ~incomplete),
            lambda index: (
                f"The rows' `weights` sum to at most 1{in_data_set(index)}, and a variance "
                "divides by their sum less 1. Weights are frequencies: scale them to sum "
                "to Kish's effective count, as `w * w.sum() / (w**2).sum()`."
            ),
        )
        self.invalidate(few)
        return xp.where(few[:, None, None], 1.0, count - 1)

    def incomplete(self) -> Array | None:
        """Flags ``(b,)`` for the data sets that had missing values, or have no results already.

        If one of these is short of rows it gets NaN. In any other data set that is an error.
        """
        omitted = None if self.omitted is None else self.be.xp.any(self.omitted, axis=1)
        return either(self.invalid, omitted)

    def unknown_rows(self) -> Array | None:
        """Flags for the rows whose results are NaN, broadcastable to ``(b, n)``."""
        return either(self.omitted, None if self.invalid is None else self.invalid[:, None])

    def without_absent(self, z: Array) -> Array:
        """Set to 0 the coordinates of rows that have no weight."""
        return z if self.weights is None else self.be.xp.where(self.weights > 0, z, 0.0)

    def clear_absent(self, z: Array) -> Array:
        """The same for a new array, which may be overwritten."""
        return z if self.weights is None else self.be.overwrite(z, self.weights == 0, 0.0)

    def invalidate(self, *flags: Array | None) -> None:
        """Give no results to the data sets that any of the flags ``(b,)`` mark."""
        self.invalid = either(self.invalid, *flags)

    def propagate(self, flags: Array) -> None:
        """The same for missing values, which under a trace may be an error that cannot raise."""
        if self.nan_policy == "raise":
            self.be.note_failure(self.unflatten(flags))
        self.invalidate(flags)

    def finish(self, results: Tree, per: Unit = "data set", invalid: Array | None = None) -> Tree:
        """The way out for results ``(b, ...)``: blank what is unknown, and restore the batch axes.

        A blank is NaN, -1 or False, according to the dtype. `per` says whether the axes after the
        first are one for rows or two for pairs of rows. `invalid` flags further data sets.
        """
        self.invalidate(invalid)
        xp, unknown = self.be.xp, self.invalid if per == "data set" else self.unknown_rows()
        if unknown is None or self.be.any(unknown) is False:
            return tree_map(self.unflatten, results)
        if per == "pair":
            unknown = unknown[:, :, None] | unknown[:, None, :]

        def blanked(result: Array) -> Array:
            blank = -1 if xp.isdtype(result.dtype, "integral") else math.nan
            flags = unknown[(..., *[None] * (result.ndim - unknown.ndim))]
            return xp.where(flags, False if result.dtype == xp.bool else blank, result)

        return tree_map(self.unflatten, tree_map(blanked, results))

    def finish_rows(self, rows: Array) -> Array:
        """`finish` for one new floating array ``(b, n, ...)``, which may be overwritten."""
        if (unknown := self.unknown_rows()) is not None:
            rows = self.be.overwrite(rows, unknown[(..., *[None] * (rows.ndim - 2))], math.nan)
        return self.unflatten(rows)

    def marked_rank(self, rank: Array) -> Array:
        """The ranks, with -1 for data sets that have none."""
        return rank if self.invalid is None else self.be.xp.where(self.invalid, -1, rank)


def _require_finite(sets: DataSets, x: Array, present: Array | None, given: Array = None) -> None:
    be, x = sets.be, sets.unflatten(x)
    bad = ~usable(be, x)
    require(
        be,
        bad if present is None else bad & sets.unflatten(present),
        lambda at: not_finite(be, x, at, sets.name, sets.columns, given),
    )


def omit_rows(sets: DataSets) -> None:
    """Give no weight to the rows that cannot be used. A negative weight stays, to be refused."""
    be, x, weights, largest = sets.be, sets.x, sets.weights, precision(sets.be, sets.x).largest
    kept = rows_within(be, x, limit=largest)
    # On a device, waiting to learn that every row is kept would cost more than weights do.
    if weights is not None or not be.on_host(x) or be.any(~kept):
        sets.omitted, sets.weights = _weights_of_kept(be, weights, kept, dtype=x.dtype)


@jit
def _weights_of_kept(be: Backend, weights: Array | None, kept: Array, *, dtype: DType) -> Tree:
    """Flags for the rows that are omitted, and the weights with 0 in those."""
    if weights is None:
        return ~kept, be.xp.astype(kept, dtype)[:, :, None]
    own, limit = weights[:, :, 0], precision(be, weights).largest / weights.shape[1]
    kept = (be.xp.abs(own) <= limit) & (kept | (own <= 0))
    return ~kept, be.xp.where(kept, own, 0.0)[:, :, None]


@jit
def _short_of_rows_or_rank(be: Backend, weights: Array, rank: Array | None, *, p: int) -> Array:
    few = be.column_sums(weights)[:, 0, 0] < p + 2
    return few if rank is None else few | (rank < p)


def apply_nan_policy(sets: DataSets, parts: Parts, given: Array) -> Parts:
    """Apply the policy, and put zeros in the rows that take no part."""
    be, xp, weights = sets.be, sets.be.xp, sets.weights
    if weights is None and sets.nan_policy != "omit" and be.is_traced(parts[0]):
        whole = be.all_in_each(usable(be, parts[0]))
        sets.propagate(~whole)
        return tuple(xp.where(whole[:, None, None], part, 0.0) for part in parts)
    finite = rows_within(be, be.stop_gradient(parts[0]), limit=precision(be, parts[0]).largest)
    unused = bad = ~finite[:, :, None]
    if weights is None and be.any(bad) is False:
        return parts
    if weights is not None:
        shaped = sets.unflatten(weights[:, :, 0])

        def bad_weight(index: Index) -> str:
            return (
                f"`weights` holds {float(be.to_numpy(shaped[index])):g}{in_data_set(index[:-1])} "
                f"at row {place.of_row(sets.name, index[-1])}. Weights are frequencies: make them "
                "finite, not negative, and not too large to sum."
            )

        unknown = ~usable(be, weights * weights.shape[1])
        refused = (
            (weights < 0) | unknown if sets.nan_policy == "raise" else (weights < 0) & ~unknown
        )
        if require(be, sets.unflatten(refused[:, :, 0]), bad_weight) is not None:
            sets.invalidate(xp.any(refused, axis=(1, 2)))
        bad = (bad & (weights != 0)) | unknown
        unused = bad | (weights <= 0)
        sets.weights = xp.where(unused, 0.0, weights)

    found = be.any(bad)
    if found and sets.nan_policy == "raise":
        _require_finite(sets, parts[0], bad, given)
    if found is not False and sets.nan_policy == "omit":
        sets.omitted = bad[:, :, 0]
        if weights is None:
            sets.weights = xp.astype(~bad, parts[0].dtype)
    elif found is not False:
        sets.propagate(xp.any(bad, axis=(1, 2)))
    if be.any(unused) is False:
        return parts
    return tuple(xp.where(unused, 0.0, part) for part in parts)
