"""Data sets to fit: weights, missing values, and the marks that they leave on results."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from .._backend import Array, Backend, DType, Tree, jit, tree_map
from .._backend.torch.entry import is_internal
from .._core.diagonal import Diagonal
from .._core.moments import rows_within
from .._core.parts import Parts
from .._core.shared import expanded
from .._core.sums import total_weight
from .._core.tolerances import Tolerance, at_most_one_row, precision, usable
from .._core.wide_ridge import LOST
from . import block_position as place
from .checks import Index, NanPolicy, either, flatten_tree, in_data_set, mark, not_finite, require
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

    A fit finds entries that are not finite at no cost, and gives their data set the rank -1. So
    they are usually reported after it, by `validate_rank`.
    """

    be: Backend
    x: Array  # (b, n, p), less the origin
    weights: Array | None  # (b, n, 1); 0 for rows that are absent or omitted
    ridge: Diagonal | None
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

    def validate_rank(
        self, rank: Array | None, *, saturation: bool = True, needs_variance: bool = False
    ) -> None:
        """Apply `nan_policy` where the core found a rank of -1, and warn of a rank of n - 1.

        None means that every data set is finite and of rank p. If the result `needs_variance`,
        a single row is refused too.
        """
        be, p = self.be, self.x.shape[2]
        weighted = self.weights is not None and not be.is_traced(rank, self.weights)
        # Data sets of full rank with rows to spare need none of the checks below.
        if weighted and not be.any(_short_of_rows_or_rank(be, self.weights, rank, p=p)):
            return
        if self.unchecked and rank is not None and be.any(rank < 0):
            self.x = expanded(be, self.x)
            self.x, self.unchecked = self.apply_nan_policy((self.x,), None)[0], False
        if needs_variance and (self.weights is not None or self.x.shape[1] == 1):
            self.require_two_rows()
        if rank is not None and be.any(rank < 0) is not False:
            if self.nan_policy == "raise" and not be.is_traced(rank):
                self._require_finite(expanded(be, self.x), None)
            self._require_diagonal(rank)
            self.propagate(rank < 0)
        if saturation and self.ridge is None:
            self._warn_if_saturated(rank)

    def _require_diagonal(self, rank: Array) -> None:
        require(
            self.be,
            self.unflatten(rank == LOST),
            lambda at: (
                f"`reg_covar` adds nothing to a column that varies{in_data_set(at)}. Data this "
                "wide need some in every column: make it positive, or give a `ridge` with it."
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
        few = at_most_one_row(be, count[:, 0, 0])
        self.refuse(
            few,
            lambda index: (
                f"The rows' `weights` sum to at most 1{in_data_set(index)}, and a variance "
                "divides by their sum less 1. Weights are frequencies: scale them to sum "
                "to Kish's effective count, as `w * w.sum() / (w**2).sum()`."
            ),
        )
        return xp.where(few[:, None, None], 1.0, count - 1)

    def refuse(self, flags: Array, message: Callable[[Index], str]) -> None:
        """Raise for the flagged data sets ``(b,)``. Those that are `incomplete` get NaN instead."""
        refused = flags if (incomplete := self.incomplete()) is None else flags & ~incomplete
        require(self.be, self.unflatten(refused), message)
        self.invalidate(flags)

    def incomplete(self) -> Array | None:
        """Flags ``(b,)`` for the data sets that had missing values, or have no results already."""
        omitted = None if self.omitted is None else self.be.xp.any(self.omitted, axis=1)
        return either(self.invalid, omitted)

    def unknown_rows(self) -> Array | None:
        """Flags for the rows whose results are NaN, broadcastable to ``(b, n)``."""
        return either(self.omitted, None if self.invalid is None else self.invalid[:, None])

    def without_absent(self, z: Array, *, overwrite: bool = False) -> Array:
        """Set to 0 the coordinates of rows that have no weight. `overwrite` is as in `mark`."""
        if self.weights is None:
            return z
        be, absent = self.be, self.weights == 0
        return be.overwrite(z, absent, 0.0) if overwrite else be.xp.where(absent, 0.0, z)

    def invalidate(self, *flags: Array | None) -> None:
        """Give no results to the data sets that any of the flags ``(b,)`` mark."""
        self.invalid = either(self.invalid, *flags)

    def propagate(self, flags: Array) -> None:
        """The same for missing values, which under a trace may be an error that cannot raise."""
        if self.nan_policy == "raise":
            self.be.note_failure(self.unflatten(flags))
        self.invalidate(flags)

    def finish(
        self,
        results: Tree,
        per: Unit = "data set",
        invalid: Array | None = None,
        *,
        overwrite: bool = False,
    ) -> Tree:
        """The way out for results ``(b, ...)``: `mark` what is unknown, and restore the batch axes.

        `per` says whether the axes after the first are one for rows or two for pairs of rows.
        `invalid` flags further data sets.
        """
        self.invalidate(invalid)
        unknown = self.invalid if per == "data set" else self.unknown_rows()
        if per == "pair" and unknown is not None and self.be.any(unknown) is not False:
            unknown = unknown[:, :, None] | unknown[:, None, :]
        return tree_map(self.unflatten, mark(self.be, results, unknown, overwrite=overwrite))

    def marked_rank(self, rank: Array) -> Array:
        """The ranks, with -1 for data sets that have none."""
        return rank if self.invalid is None else self.be.xp.where(self.invalid, -1, rank)

    def omit_bad_rows(self) -> None:
        """Give no weight to the rows that cannot be used, and leave them as they are."""
        be, x = self.be, self.x
        finite = rows_within(be, x, limit=precision(be, x).largest)
        # On a device, waiting to learn that every row is kept would cost more than weights do.
        if self.weights is not None or not be.on_host(x) or be.any(~finite):
            self.omitted, self.weights = _bad_rows(be, self.weights, finite, dtype=x.dtype)

    def apply_nan_policy(self, parts: Parts, given: Array, *, in_place: bool = False) -> Parts:
        """Apply the policy now, and return the data with zeros in the rows that take no part.

        For data that are read `in_place`, a trace makes that copy only under a derivative.
        """
        be, xp, x = self.be, self.be.xp, self.be.stop_gradient(parts[0])
        if self.weights is None and self.nan_policy != "omit" and be.is_traced(parts[0]):
            self.propagate(~be.all_in_each(usable(be, x)))
            if in_place:
                return be.shortcut(_as_given, _cleared, parts)
            return _cleared(be, parts)
        finite = rows_within(be, x, limit=precision(be, x).largest)
        if self.weights is None and be.any(~finite) is False:
            return parts

        bad, weights = _bad_rows(be, self.weights, finite, dtype=x.dtype)
        unused = weights <= 0
        if self.weights is not None:
            self._require_weights(self.weights)
            self.weights = xp.where(unused, 0.0, weights)
        if (found := be.any(bad)) is not False:
            if found and self.nan_policy == "raise":
                self._require_finite(parts[0], bad[:, :, None], given)
            if self.nan_policy == "omit":
                self.omitted, self.weights = bad, weights if self.weights is None else self.weights
            else:
                self.propagate(xp.any(bad, axis=1))
        if be.any(unused) is False:
            return parts
        return tuple(xp.where(unused, 0.0, part) for part in parts)

    def _require_weights(self, weights: Array) -> None:
        """Refuse a negative weight. One that is not finite is a missing value."""
        be, weights = self.be, self.unflatten(weights[:, :, 0])
        negative, missing = weights < 0, ~usable(be, weights * weights.shape[-1])
        refused = negative | missing if self.nan_policy == "raise" else negative & ~missing

        def message(index: Index) -> str:
            return (
                f"`weights` holds {float(be.to_numpy(weights[index])):g}{in_data_set(index[:-1])} "
                f"at row {place.of_row(self.name, index[-1])}. Weights are frequencies: make them "
                "finite, not negative, and not too large to sum."
            )

        if require(be, refused, message) is not None:
            self.invalidate(be.xp.reshape(be.xp.any(refused, axis=-1), self.x.shape[:1]))

    def _require_finite(self, x: Array, counted: Array | None, given: Array = None) -> None:
        be, x = self.be, self.unflatten(x)
        bad = ~usable(be, x)
        require(
            be,
            bad if counted is None else bad & self.unflatten(counted),
            lambda at: not_finite(be, x, at, self.name, self.columns, given),
        )


def _as_given(be: Backend, parts: Parts) -> Parts:
    return parts


def _cleared(be: Backend, parts: Parts) -> Parts:
    """Zeros for the data sets that are not finite, which would put NaN in a gradient."""
    whole = be.all_in_each(usable(be, be.stop_gradient(parts[0])))
    return tuple(be.xp.where(whole[:, None, None], part, 0.0) for part in parts)


@jit
def _bad_rows(be: Backend, weights: Array | None, finite: Array, *, dtype: DType) -> Tree:
    """Flags ``(b, n)`` for the rows that lack a value, and the weights with 0 in those.

    A row with no weight may hold anything. A negative weight stays, to be refused.
    """
    if weights is None:
        return ~finite, be.xp.astype(finite, dtype)[:, :, None]
    own, limit = weights[:, :, 0], precision(be, weights).largest / weights.shape[1]
    kept = (be.xp.abs(own) <= limit) & (finite | (own <= 0))
    return ~kept, be.xp.where(kept, own, 0.0)[:, :, None]


@jit
def _short_of_rows_or_rank(be: Backend, weights: Array, rank: Array | None, *, p: int) -> Array:
    few = be.column_sums(weights)[:, 0, 0] < p + 2
    return few if rank is None else few | (rank < p)
