"""The fit by which `outliers` judges rows, and the way from its arguments to the tests."""

import math
from typing import Any, NamedTuple

from .._backend import Array, Backend, backend_of, tree_map
from .._core.factorize import factorize
from .._core.parts import Parts, difference
from .._geometry.whitener import Whitener
from .._inputs.arrays import Received, receive
from .._inputs.checks import either, flatten_tree
from .._inputs.datasets import DataSets, SaturatedWarning, read_data, warn
from .._inputs.new_rows import (
    Model,
    NewRows,
    RowPolicy,
    entry_rounding,
    policy_for_fit,
    read_incomplete_rows,
    split_missing,
)
from .._inputs.sizes import read_count
from .._inputs.tables import as_rows
from .._robust.fit import choose_rows, restricted
from .component_inliers import component_inliers
from .components import Components, against_components, fit_components
from .residuals import Tests, with_dropped_directions
from .row_tests import (
    Fit,
    fit_of,
    of_any_new_rows,
    of_fitted_rows,
    of_incomplete_rows,
    of_new_rows,
    saturated_fits,
    variance_inflation,
)


class Reference(NamedTuple):
    """What new rows are tested against. It holds none of the fitted rows."""

    fit: Fit | Components
    model: Model
    origin: Parts  # (*batch, 1, p)
    dropped: bool  # whether `rtol` may have dropped more than rounding


class Fitted(NamedTuple):
    """The rows of `x`, and their fit."""

    every_row: DataSets
    data: DataSets  # with only the inliers present
    fit: Fit | Components
    dropped: bool
    held_out: Array | None = None  # (b, n), with components

    def reference(self) -> Reference:
        data = self.data
        model = Model("x", self.fit.centring.mean, data.batch, data.x.shape[2], data.columns)
        return Reference(self.fit, model, tree_map(data.unflatten, data.origin), self.dropped)

    def inliers(self) -> Array:
        return self.data.finish(_has_weight(self.data))


def fit_rows(
    given: Received,
    new: Received | None,
    *,
    robust: bool,
    n_components: Any,
    **options: Any,
) -> Fitted:
    """Fit `x`, for its own rows or for `new` ones."""
    for_new, plain = new is not None, n_components is None
    beside = {"new": new and new.parts}
    every_row = read_data(given, beside=beside, fitted=plain, robust=robust, **options)
    if not plain:
        return _fit_components(every_row, n_components, robust=robust)
    data = restricted(every_row, choose_rows(every_row)[1]) if robust else every_row
    be, (_, n, p), df = data.be, data.x.shape, data.require_spread()
    fit = fit_of(be, factorize(be, data.x, data.weights, None, data.tolerance), df, data.invalid)
    if fit.singular is not None:
        data.validate_rank(fit.rank, saturation=False)
    if data.weights is not None or n <= p + 1:
        _warn_saturated(be, saturated_fits(be, fit, new=for_new), _FOR_WIDE_DATA)
    return Fitted(every_row, data, fit, dropped=options["rtol"] is not None)


_FOR_WIDE_DATA = "fewer variables, or model wide data by a few `n_components`"


def _warn_saturated(be: Backend, flags: Array, remedy: str) -> None:
    if be.any(flags):
        warn(
            "There are too few rows for data of this rank: no degrees of freedom are left, and "
            f"the p-values are NaN. Use more rows or {remedy}.",
            SaturatedWarning,
        )


def _fit_components(every_row: DataSets, n_components: Any, *, robust: bool) -> Fitted:
    be, (_, n, p), tolerance = every_row.be, every_row.x.shape, every_row.tolerance
    k = read_count(n_components, "n_components")
    if k > min(p, n - 3):
        raise ValueError(
            f"`n_components` is {k}, and `x` has {n} rows and {p} columns. It can be at most the "
            "number of columns, and at most 3 less than the number of rows."
        )
    every_row.require_spread()
    data = every_row
    if robust:
        x, weights = be.stop_gradient(_usable(data))
        data = restricted(every_row, component_inliers(be, x, weights, k, tolerance))
    fit, held_out = fit_components(be, *_usable(data), k=k, tolerance=tolerance)
    _warn_saturated(be, fit.saturated(be), "fewer `n_components`")
    fit = fit._replace(rank=data.marked_rank(fit.rank))
    return Fitted(every_row, data, fit, dropped=False, held_out=held_out)


def _usable(data: DataSets) -> tuple[Array, Array]:
    """The rows, and weights ``(b, n)``. A data set that gets no result is a constant."""
    xp, x = data.be.xp, data.x
    weights = xp.ones_like(x[:, :, 0]) if data.weights is None else data.weights[:, :, 0]
    if data.invalid is None:
        return x, weights
    return xp.where(data.invalid[:, None, None], 0.0, x), xp.where(
        data.invalid[:, None], 1.0, weights
    )


def _has_weight(data: DataSets) -> Array:
    """Flags ``(b, n)`` for the rows that are not absent."""
    be = data.be
    if data.weights is None:
        return be.full(data.x.shape[:2], True, be.xp.bool)
    return data.weights[:, :, 0] > 0


def of_own_rows(fitted: Fitted, given: Received) -> tuple[Tests, Array]:
    """The tests of the rows of `x`, and the inliers. The other rows are tested as new."""
    every_row, data, fit, dropped, held_out = fitted
    be, xp, x = data.be, data.be.xp, every_row.x
    if isinstance(fit, Components):
        inliers = _has_weight(data)
        tests = against_components(be, x, entry_rounding(be, given, (x,)), fit, inliers, held_out)
    else:
        fields, inliers = of_fitted_rows(be, data.x, data.weights, fit), _has_weight(data)
        if data is not every_row:
            stored = None if fit.singular is None else entry_rounding(be, given, (x,))
            others = of_new_rows(be, x, stored, fit, known=False, robust=True)
            fields = tuple(
                xp.where(inliers if own.ndim == 2 else inliers[:, :, None], own, other)
                for own, other in zip(fields, others, strict=True)
            )
        tests = Tests(*fields)
        if dropped and fit.singular is not None:
            tests = with_dropped_directions(be, tests, x, inliers, fit.singular)
    if every_row.weights is not None:  # a row with no weight is not judged
        data.omitted = either(data.omitted, ~_has_weight(every_row))
    return data.finish((tests, inliers), "row")


def against_reference(reference: Reference, new: Received, nan_policy: RowPolicy) -> Tests:
    """Read the `new` rows beside a fit, and test them."""
    fit, model, origin, dropped = reference
    be = backend_of(model.like)
    rows = read_incomplete_rows(
        new,
        "new",
        model,
        nan_policy,
        result=("The field `drop`", model.p),
        on=(be, model.like.dtype),
    )
    if len(rows.parts) > 1 and not origin:  # wider numbers keep their differences from the shift
        origin = (be.xp.reshape(fit.centring.shift, (*model.batch, 1, model.p)),)
        fit = fit.without_shift()
    if isinstance(fit, Components) or fit.singular is not None:
        rows = rows.invalidate(be.xp.reshape(fit.rank < 0, model.batch))
    return _of_new(rows, difference(be, rows.parts, origin), fit, known=False, dropped=dropped)


def against_whitener(whitener: Whitener, new: Any, nan_policy: RowPolicy) -> Tests:
    missing = None
    if nan_policy == "marginalize":
        new, missing = split_missing(receive(as_rows(new), "new", whitener.columns))
    rows, x, whole, _ = call = whitener._call(new, "new", policy_for_fit(nan_policy))
    be, batch = rows.be, rows.model.batch
    inflation = whitener._once(variance_inflation, call)
    whole, inflation = flatten_tree(be, (whole, inflation), batch, batch)
    fit = fit_of(be, whole, whole.df(be))._replace(inflation=inflation)
    _warn_saturated(be, saturated_fits(be, fit, new=True), _FOR_WIDE_DATA)
    return _of_new(rows.lacking(missing), x, fit, known=whitener._from_moments, dropped=True)


def _of_new(rows: NewRows, x: Array, fit: Fit | Components, **options: bool) -> Tests:
    """Test `x`, which holds the `rows` less any origin. With `known`, a count may be infinite."""
    be, p = rows.be, x.shape[-1]
    regular = isinstance(fit, Fit) and fit.singular is None
    arrays = (x, None if regular else rows.rounding(), rows.missing)
    if fit.rank.shape[0] == 1:  # one table of all the rows, so that no matrix is repeated
        arrays = tree_map(lambda a: be.xp.reshape(a, (1, math.prod(rows.shape), p)), arrays)
    else:
        arrays = flatten_tree(be, arrays, rows.batch, rows.batch)
        fit = rows.flat_model(
            tree_map(lambda a: be.xp.reshape(a, (*rows.model.batch, *a.shape[1:])), fit)
        )
    x, stored, missing = arrays
    if isinstance(fit, Components):
        tests = against_components(be, x, stored, fit, be.full((1, 1), False), None)
    else:
        tests = of_any_new_rows(be, x, stored, fit, **options)
        if missing is not None:
            tests = of_incomplete_rows(be, tests, missing, (x, stored), fit, **options)

    def finished(field: Array) -> Array:
        blank = False if field.dtype == be.xp.bool else math.nan
        return rows.finish(be.xp.reshape(field, rows.shape + field.shape[2:]), blank)

    return tree_map(finished, tests)
