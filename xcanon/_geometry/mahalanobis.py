"""Mahalanobis distances between all pairs of rows."""

import math
from typing import Any, NamedTuple

from .._backend import Array, Backend, tree_map
from .._core.covariance import Side, differences_leave_span
from .._core.distances import distances
from .._core.factorization import leaves_span, reciprocal
from .._core.metric import coordinates, fit_metric, metric_rounding_bound
from .._core.parts import difference, exact_difference, product, product_rounding, split
from .._core.tolerances import ROUNDING, precision
from .._inputs.arrays import Received, receive, receive_optional
from .._inputs.checks import (
    Index,
    NanPolicy,
    RidgeOption,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    flatten_batch,
)
from .._inputs.covariance import (
    Given,
    at_own_precision,
    check_square,
    read_semidefinite,
    receive_covariance,
    require_in_range,
)
from .._inputs.datasets import DataSets, read_data
from .._inputs.dispatch import dispatch_dask
from .._inputs.new_rows import entry_rounding, mark, move, read_rows
from .._inputs.pairing import same_rows
from .._inputs.tables import as_rows
from .form import apart_if_absent, own_basis


@same_rows("x weights")
@dispatch_dask("form", "by_pair")
def pairwise_mahalanobis(
    x: Any,
    y: Any = None,
    *,
    covariance: Any = None,
    ridge: RidgeOption = 0.0,
    squared: bool = False,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Mahalanobis distances from each row of `x` to each row of `y`.

    The covariance comes from `x` alone, so no row of `y` changes another's distances. A
    difference that leaves the span of a singular covariance is at distance ``inf``. Equal rows
    are at exactly 0, where the gradient is 0.

    Parameters
    ----------
    x : array, shape (..., n, p)
    y : array, shape (..., m, p), optional
        By default `x` itself.
    covariance : array, shape (..., p, p), optional
        Symmetric and positive semidefinite. By default that of `x`, with divisor n - 1. Its rank
        is judged in its own dtype, if that is wider than the dtype of `x`.
    ridge : float or "auto"
        As for `whiten`. With a `covariance` it must be a number.
    squared : bool
        Give squared distances: ``(n - 1) * squared_distances(x)`` by default.
    weights, rtol, nan_policy
        As for `canonical_form`. For `y`, and for `x` when the covariance is given, the unit of
        `nan_policy` is the row. With a `covariance`, weights only say which rows are absent.

    Returns
    -------
    array, shape (..., n, m)

    Examples
    --------
    >>> xc.pairwise_mahalanobis([[0.0, 5.0], [1.0, 5.0], [2.0, 5.0]], [[4.0, 5.0], [4.0, 6.0]])
    array([[ 4., inf],
           [ 3., inf],
           [ 2., inf]])
    """
    first = receive(x, "x")
    second = receive_optional(as_rows(y), "y", first.columns)
    given = None
    if covariance is not None:
        columns = first.columns or (second.columns if second else None)
        given = receive_covariance(covariance, "covariance", columns)
    data = read_data(
        first,
        weights=weights,
        rtol=rtol,
        # With nothing to fit, a bad row spoils no other.
        nan_policy="omit" if given and nan_policy == "propagate" else nan_policy,
        ridge=ridge,
        beside={"y": second and second.parts, "covariance": given and given.parts},
        fitted=given is None,
    )
    be, (_, n, p) = data.be, data.x.shape
    shapes = {"x": data.batch}
    if second:
        check_rows(second, "y")
        shapes["y"] = second.shape[:-2]
    if given:
        check_square(given, "covariance", p)
        shapes["covariance"] = given.shape[:-2]
    batch, m = broadcast_batches(**shapes), second.shape[-2] if second else n
    check_memory(be, data.x, (*batch, n, m), "The distances", "Pass blocks of the rows as `y`.")

    with be.context():
        rows = second and _read_queries(data, second, batch)
        if given:
            matrices = at_own_precision(be, given, data.x.dtype, ridge=ridge, rtol=rtol)
            result = _with_covariance(data, rows, matrices, batch, root=not squared)
        elif rows:
            result = _to_new_rows(data, rows, batch, root=not squared)
        else:
            z, _, rounding_bound = own_basis(
                data, "any", with_rounding_bound=True, unit_variance=True
            )
            result = distances(be, z, z, rounding_bound, root=not squared)
        data = data.broadcast(batch)
        if not rows:
            return data.by_pair(apart_if_absent(data, result))
        if data.weights is not None:
            result = mark(be, result, data.weights[:, :, 0] == 0, math.inf)
        if rows.bad is not None:
            result = mark(be, result, flatten_batch(be, rows.bad, batch, 1)[:, None, :])
        return data.by_row(result)


class _Queries(NamedTuple):
    y: Array  # (*batch, m, p), measured from the origin of the data
    rounding: Array  # (..., m, p)
    bad: Array | None  # (..., m)


def _read_queries(data: DataSets, given: Received, batch: Index) -> _Queries:
    be = data.be
    parts, bad = read_rows(be, given, "y", data.x.dtype, data.x.shape[-1], data.nan_policy)
    y = difference(be, parts, tuple(map(data.unflatten, data.origin)))
    y = be.xp.broadcast_to(y, (*batch, *y.shape[-2:]))
    return _Queries(y, entry_rounding(be, given, parts), bad)


def _to_new_rows(data: DataSets, rows: _Queries, batch: Index, *, root: bool) -> Array:
    be = data.be
    spread = be.xp.sqrt(data.require_spread())
    metric = fit_metric(be, data.x, data.weights, data.ridge, data.tolerance)
    data.validate_rank(metric.frame.rank)
    own = data.without_absent(coordinates(be, data.x, metric)) * spread
    rounding_bound = metric_rounding_bound(be, metric)

    metric, y = tree_map(data.unflatten, metric), rows.y
    z = coordinates(be, y, metric)
    off = leaves_span(be, *be.stop_gradient((y, metric.frame, be.squares(z), rows.rounding)))
    result = distances(
        be,
        flatten_batch(be, data.unflatten(own), batch, 2),
        flatten_batch(be, z * data.unflatten(spread), batch, 2),
        flatten_batch(be, data.unflatten(rounding_bound), batch, 0),
        root=root,
    )
    return mark(be, result, flatten_batch(be, off, batch, 1)[:, None, :], math.inf)


def _with_covariance(
    data: DataSets, rows: _Queries | None, given: Given, batch: Index, *, root: bool
) -> Array:
    be, xp, p, dtype = data.be, data.be.xp, data.x.shape[-1], data.x.dtype
    with given.be.context():
        factor, spread, bad = read_semidefinite(
            given.be, given.matrices, "covariance", given.tolerance
        )
        bad = either(bad, require_in_range(be, dtype, given, "covariance"))
        whiten = reciprocal(given.be, spread, spread > 0).mT * factor.inverse
    factor, spread, bad = move(be, (factor, spread, bad), dtype)

    def flat(array: Array, core: int = 2) -> Array:
        return flatten_batch(be, array, batch, core)

    spread, whiten = flat(spread), tuple(map(flat, split(be, (whiten,), dtype)))
    sides = [flat(data.unflatten(data.x))]
    if rows:
        sides.append(flat(rows.y))
    per_spread = reciprocal(be, spread, spread > 0)
    median = flat(data.unflatten(_median(be, *be.stop_gradient((data.x, data.weights)))))
    weights = None if data.weights is None else flat(data.unflatten(data.weights))
    # The median itself may lie far out along a direction of little variance. A row does not.
    centre = _nearest_row(be, *be.stop_gradient((sides[0], weights, median, per_spread)))
    eps = rounding = precision(be, spread).eps
    if len(whiten) == 1:
        whitened = [(side - centre) @ whiten[0] for side in sides]
    else:  # a wider covariance can hold directions that a plain product would lose
        whitened = [product(be, exact_difference(be, side, centre), whiten) for side in sides]
        rounding = product_rounding(be, centre)
    magnified = flat(be.stop_gradient(xp.linalg.matrix_norm(factor.inverse)), 0)
    rounding_bound = 2 * p**0.5 * (rounding * magnified + eps)
    result = distances(be, whitened[0], whitened[-1], rounding_bound, root=root)

    null = flat(factor.null)
    singular = xp.any(null != 0, axis=(1, 2))
    if be.any(singular) is not False:
        levels = [max(level, ROUNDING * eps) for level in data.tolerance.stored]
        standard = [(side - centre) * per_spread for side in sides]
        # Narrower rows answer for their own rounding, which the covariance's cut does not cover.
        cut = xp.clip(flat(factor.cut, 0), min=data.tolerance.rtol**2)
        left = right = Side(
            sides[0], standard[0], be.asarray(levels, null.dtype) * xp.abs(sides[0])
        )
        if rows:
            stored = ROUNDING * eps * xp.abs(sides[1]) + flat(rows.rounding)
            right = Side(sides[1], standard[1], stored)
        arrays = (left, right, result**2 if root else result, spread, null, cut)
        apart = be.full(result.shape, False)
        apart = be.recompute_where(
            singular, apart, differences_leave_span, be.stop_gradient(arrays)
        )
        result = xp.where(apart, math.inf, result)
    return mark(be, result, None if bad is None else flat(bad, 0))


def _nearest_row(be: Backend, x: Array, weights: Array | None, point: Array, scale: Array) -> Array:
    """The row ``(b, 1, p)`` that is nearest to a point, among those that are present."""
    xp = be.xp
    gaps = be.squares((x - point) * scale)
    gaps = gaps if weights is None else xp.where(weights[:, :, 0] > 0, gaps, math.inf)
    return be.take_rows(x, xp.argmin(gaps, axis=1, keepdims=True))


def _median(be: Backend, x: Array, weights: Array | None) -> Array:
    """A middle value of each column, over the rows that are present. No far row moves it."""
    xp, n = be.xp, x.shape[1]
    if weights is None:
        return xp.sort(x, axis=1)[:, n // 2 : n // 2 + 1, :]
    present = xp.count_nonzero(weights, axis=1, keepdims=True)
    ordered = xp.sort(xp.where(weights > 0, x, math.inf), axis=1)
    return xp.where(present > 0, xp.take_along_axis(ordered, present // 2, axis=1), 0.0)
