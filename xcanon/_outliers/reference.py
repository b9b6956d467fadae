"""The model by which `outliers` judges rows, and the way from its arguments to the tests.

`fit_rows` reads `x`, chooses the inliers and fits them. `of_own_rows` then tests the rows of `x`,
or `against_reference` new ones. `against_whitener` needs no fit.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from .._backend import Array, Backend, backend_of, tree_map
from .._core.factorization import Factorization
from .._core.factorize import factorize
from .._core.parts import Parts, difference
from .._core.sums import or_ones, present_rows
from .._core.tolerances import Tolerance
from .._geometry.whitener import Whitener
from .._inputs.arrays import Received, receive
from .._inputs.checks import either, flatten_tree
from .._inputs.datasets import DataSets, SaturatedWarning, warn
from .._inputs.new_rows import (
    Model,
    NewRows,
    RowPolicy,
    entry_rounding,
    policy_for_fit,
    read_incomplete_rows,
    split_missing,
)
from .._inputs.read_data import read_data
from .._inputs.sizes import read_count
from .._inputs.tables import as_rows
from .component_inliers import component_inliers
from .component_model import ComponentModel, fit_components
from .full_model import FullModel, full_model, variance_inflation
from .robust_fit import FOR_WIDE_DATA, choose_rows, only_inliers, warn_of_too_few
from .rows import OwnRows, Rows, Tests


class Reference(NamedTuple):
    """What new rows are tested against. It holds none of the fitted rows."""

    model: FullModel | ComponentModel
    layout: Model
    origin: Parts  # (*batch, 1, p)
    dropped: bool  # whether `rtol` may have dropped more than rounding


class FittedRows(NamedTuple):
    """The rows of `x`, and their model."""

    data: DataSets
    weights: Array | None  # (b, n, 1), in the fit: 0 for an outlier
    model: FullModel | ComponentModel
    dropped: bool
    held_out: Array | None = None  # (b, n), with components

    def reference(self) -> Reference:
        data = self.data
        layout = Model("x", self.model.location.mean, data.batch, data.x.shape[2], data.columns)
        return Reference(self.model, layout, tree_map(data.unflatten, data.origin), self.dropped)

    def inliers(self) -> Array:
        return self.data.finish(self.has_weight())

    def has_weight(self) -> Array:
        be, shape = self.data.be, self.data.x.shape[:2]
        return be.full(shape, True) if self.weights is None else self.weights[:, :, 0] > 0


def fit_rows(
    given: Received,
    new: Received | None,
    *,
    robust: bool,
    warns: bool = False,
    n_components: Any,
    **options: Any,
) -> FittedRows:
    """Fit `x`, for its own rows or `new` ones. Only a search that was asked for `warns`."""
    full = n_components is None
    data = read_data(
        given, beside={"new": new and new.parts}, fitted=full, robust=robust, **options
    )
    if not full:
        return _fit_components(data, n_components, robust=robust, warns=warns)
    be, (_, n, p) = data.be, data.x.shape
    if data.weights is not None or n == 1:
        data.require_two_rows()
    kept = only_inliers(data, choose_rows(data, warns=warns).inliers) if robust else data
    arrays = kept.x, kept.weights, data.invalid
    if be.compiles:  # its parts are compiled, and an eager call may look at the rank between them
        model = _fit_full(be, *arrays, tolerance=data.tolerance)
    else:
        model = be.jit(_fit_full, *arrays, tolerance=data.tolerance)
    if model.singular is not None:
        data.validate_rank(model.rank, saturation=False)
    if data.weights is not None or n <= p + 1 or model.singular is not None:
        _warn_saturated(be, model.saturated(be, new=new is not None), FOR_WIDE_DATA)
    return FittedRows(data, kept.weights, model, dropped=options["rtol"] is not None)


def _fit_full(
    be: Backend, x: Array, weights: Array | None, invalid: Array | None, *, tolerance: Tolerance
) -> FullModel:
    whole = factorize(be, x, weights, None, tolerance)
    if invalid is not None:
        whole = whole._replace(rank=be.xp.where(invalid, -1, whole.rank))
    return full_model(be, whole)


def _warn_saturated(be: Backend, flags: Array, remedy: str) -> None:
    if be.any(flags):
        warn(
            "There are too few rows for data of this rank: no degrees of freedom are left, and "
            f"the p-values are NaN. Use more rows or {remedy}.",
            SaturatedWarning,
        )


def _fit_components(data: DataSets, n_components: Any, *, robust: bool, warns: bool) -> FittedRows:
    be, (_, n, p), tolerance = data.be, data.x.shape, data.tolerance
    k = read_count(n_components, "n_components")
    if k > min(p, n - 3):
        raise ValueError(
            f"`n_components` is {k}, and `x` has {n} rows and {p} columns. It can be at most the "
            "number of columns, and at most 3 less than the number of rows."
        )
    data.require_two_rows()
    kept = data
    if robust:
        x, weights = be.stop_gradient(_rows_and_weights(data))
        choice = component_inliers(be, x, weights, k, tolerance)
        if warns:
            warn_of_too_few(be, choice)
        kept = only_inliers(data, choice.inliers)
        kept = replace(kept, x=present_rows(be, kept.x, kept.weights))
    model, held_out = fit_components(be, *_rows_and_weights(kept), k=k, tolerance=tolerance)
    _warn_saturated(be, model.saturated(be), "fewer `n_components`")
    model = model._replace(rank=data.marked_rank(model.rank))
    return FittedRows(data, kept.weights, model, dropped=False, held_out=held_out)


def _rows_and_weights(data: DataSets) -> tuple[Array, Array]:
    """The rows, and weights ``(b, n)``. A data set that gets no result is a constant."""
    xp, x, weights = data.be.xp, data.x, or_ones(data.be, data.weights, data.x)[:, :, 0]
    if (invalid := data.invalid) is None:
        return x, weights
    return xp.where(invalid[:, None, None], 0.0, x), xp.where(invalid[:, None], 1.0, weights)


def _needs_rounding(model: FullModel | ComponentModel) -> bool:
    """Whether a row may be off the model's span."""
    return not isinstance(model, FullModel) or model.singular is not None


def of_own_rows(fitted: FittedRows, given: Received) -> tuple[Tests, Array]:
    """The tests of the rows of `x`, and the inliers. The other rows are tested as new."""
    data, weights, model, dropped, held_out = fitted
    be, x = data.be, data.x
    stored = entry_rounding(be, given, (x,)) if _needs_rounding(model) else None
    tests = model.test(be, OwnRows(x, stored, weights, held_out), dropped=dropped)
    if data.weights is not None:  # a row with no weight is not judged
        data.omitted = either(data.omitted, data.weights[:, :, 0] <= 0)
    return data.finish((tests, fitted.has_weight()), "row")


def against_reference(reference: Reference, new: Received, nan_policy: RowPolicy) -> Tests:
    """Read the `new` rows beside a model, and test them."""
    model, layout, origin, dropped = reference
    be = backend_of(layout.like)
    result, on = ("The field `drop`", layout.p), (be, layout.like.dtype)
    rows = read_incomplete_rows(new, "new", layout, nan_policy, result=result, on=on)
    if len(rows.parts) > 1 and not origin:  # wider numbers keep their differences from the shift
        origin = (be.xp.reshape(model.location.shift, (*layout.batch, 1, layout.p)),)
        model = model.without_shift()
    if _needs_rounding(model):
        rows = rows.invalidate(be.xp.reshape(model.rank < 0, layout.batch))
    return _of_new(rows, difference(be, rows.parts, origin), model, dropped=dropped)


def against_whitener(whitener: Whitener, new: Any, nan_policy: RowPolicy) -> Tests:
    missing = None
    if nan_policy == "marginalize":
        new, missing = split_missing(receive(as_rows(new), "new", whitener.columns))
    call = whitener._read(new, "new", policy_for_fit(nan_policy), allow_vector=False)
    rows, x, whole, _ = call
    be, batch = rows.be, rows.model.batch
    if_regular, otherwise = whitener._once(_inflation, call)
    if if_regular is not None:
        model = FullModel(whole.location, whole.transform, whole.rank, None, if_regular)
        model = flatten_tree(be, model, batch, batch)
    else:
        model = full_model(be, *flatten_tree(be, (whole, otherwise), batch, batch))
        _warn_saturated(be, model.saturated(be, new=True), FOR_WIDE_DATA)
    return _of_new(
        rows.lacking(missing), x, model, known_moments=whitener._from_moments, dropped=True
    )


def _inflation(be: Backend, whole: Factorization) -> tuple[Array | None, Array | None]:
    """`variance_inflation`: first if all fits have full rank and rows to spare, or else second.

    A whitener keeps this, so that later calls need not look at the ranks on a device.
    """
    p, inflation = whole.mean.shape[-1], variance_inflation(be, whole)
    regular = be.any((whole.rank != p) | (whole.count[..., 0, 0] <= p)) is False
    return (inflation, None) if regular else (None, inflation)


def _of_new(rows: NewRows, x: Array, model: FullModel | ComponentModel, **options: bool) -> Tests:
    """Test `x`, which holds the `rows` less any origin."""
    be, p = rows.be, x.shape[-1]
    given = Rows(x, rows.rounding() if _needs_rounding(model) else None, missing=rows.missing)
    if model.rank.shape[0] == 1:  # one table of all the rows, so that no matrix is repeated
        given = tree_map(lambda a: be.xp.reshape(a, (1, math.prod(rows.shape), p)), given)
    else:
        given = flatten_tree(be, given, rows.batch, rows.batch)
        model = rows.flat_model(
            tree_map(lambda a: be.xp.reshape(a, (*rows.model.batch, *a.shape[1:])), model)
        )

    def finished(field: Array) -> Array:
        blank = False if field.dtype == be.xp.bool else math.nan
        return rows.finish(be.xp.reshape(field, rows.shape + field.shape[2:]), blank)

    return tree_map(finished, model.test(be, given, **options))
