"""Mahalanobis distances between all pairs of rows."""

import math
from typing import Any

from .._backend import Array, Backend, tree_map
from .._core.covariance import singular_root
from .._core.distances import distances
from .._core.frame import leaves_span, reciprocal
from .._core.metric import coordinates, fit_metric, metric_blur
from .._core.parts import Parts, difference
from .._core.tolerances import ROUNDING, precision
from .._inputs.arrays import Received, as_float, receive
from .._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    flatten_batch,
    require,
    tolerance_for,
)
from .._inputs.covariance import at_index, check_square, read_correlation
from .._inputs.data import DataSets, read_data
from .._inputs.rows import Rows, mark, read_rows
from .form import apart_if_absent, own_basis


def pairwise_mahalanobis(
    x: Any,
    y: Any = None,
    *,
    covariance: Any = None,
    ridge: float = 0.0,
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
        Symmetric and positive semidefinite. By default that of `x`, with divisor n - 1.
    ridge : float
        Multiplies each variance by ``1 + ridge``.
    squared : bool
        Give squared distances: ``(n - 1) * squared_distances(x)`` by default.
    weights, rtol, nan_policy
        As for `canonical_form`. For `y`, and for `x` when the covariance is given, the unit of
        `nan_policy` is the row.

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
    second = None if y is None else receive(y, "y", first.columns)
    given = None if covariance is None else receive(covariance, "covariance", first.columns)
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
        rows = second and read_rows(be, second, "y", data.x.dtype, p, nan_policy)
        if given:
            result = _with_covariance(data, rows, given, batch, rtol, root=not squared)
        elif rows:
            result = _to_new_rows(data, rows, batch, root=not squared)
        else:
            spread = be.xp.sqrt(data.require_spread())
            z, _, blur = own_basis(data, "any", with_blur=True)
            z = z * spread
            result = distances(be, z, z, blur, root=not squared)
        data = data.broadcast(batch)
        if not rows:
            return data.by_pair(apart_if_absent(data, result))
        if data.weights is not None:
            result = mark(be, result, data.weights[:, :, 0] == 0, math.inf)
        if rows.bad is not None:
            result = mark(be, result, flatten_batch(be, rows.bad, batch, 1)[:, None, :])
        return data.by_row(result)


def _from_origin(data: DataSets, rows: Rows, batch: Index) -> Array:
    """New rows, measured from the origin of the data, ``(*batch, m, p)``."""
    y = difference(data.be, rows.parts, tuple(map(data.unflatten, data.origin)))
    return data.be.xp.broadcast_to(y, (*batch, *y.shape[-2:]))


def _to_new_rows(data: DataSets, rows: Rows, batch: Index, *, root: bool) -> Array:
    be = data.be
    spread = be.xp.sqrt(data.require_spread())
    metric = fit_metric(be, data.x, data.weights, data.ridge, data.tolerance)
    data.settle(metric.frame.rank)
    own = data.without_absent(coordinates(be, data.x, metric)) * spread
    blur = metric_blur(be, metric)

    metric, y = tree_map(data.unflatten, metric), _from_origin(data, rows, batch)
    z = coordinates(be, y, metric)
    off = leaves_span(be, *be.constant((y, metric.frame, be.squares(z))))
    result = distances(
        be,
        flatten_batch(be, data.unflatten(own), batch, 2),
        flatten_batch(be, z * data.unflatten(spread), batch, 2),
        flatten_batch(be, data.unflatten(blur), batch, 0),
        root=root,
    )
    return mark(be, result, flatten_batch(be, off, batch, 1)[:, None, :], math.inf)


def _with_covariance(
    data: DataSets, rows: Rows | None, given: Received, batch: Index, rtol: Any, *, root: bool
) -> Array:
    be, xp, p = data.be, data.be.xp, data.x.shape[-1]
    covariance = as_float(be, given, data.x.dtype)
    if data.ridge is not None:
        covariance = covariance * (1 + data.ridge * be.eye(p, covariance.dtype))
    tolerance = tolerance_for(be, covariance.dtype, rtol, given).coarsest()
    parts, bad = read_correlation(be, covariance, "covariance", tolerance)
    factor = singular_root(be, parts.matrix, tolerance)
    indefinite = require(
        be,
        ~(parts.signed & factor.semidefinite),
        lambda at: (
            f"{at_index('covariance', at)} is not positive semidefinite: some combination "
            "of the variables has a negative variance. Check how it was computed."
        ),
    )

    def flat(array: Array, core: int = 2) -> Array:
        return flatten_batch(be, array, batch, core)

    spread, inverse, null, cut = (
        flat(parts.spread),
        flat(factor.inverse),
        flat(factor.null),
        flat(factor.cut, 0),
    )
    per_spread = reciprocal(be, spread, spread > 0)
    x = flat(data.unflatten(data.x))
    sides = (x, flat(_from_origin(data, rows, batch))) if rows else (x,)
    centre = flat(data.unflatten(_median(be, *be.constant((data.x, data.weights)))))
    standard = tuple((side - centre) * per_spread for side in sides)
    growth = be.constant(xp.linalg.matrix_norm(inverse))
    blur = 2 * precision(be, x).eps * p**0.5 * (growth + 1)
    result = _between(be, tuple(side @ inverse for side in standard), blur, root=root)

    if be.any(xp.any(null != 0, axis=(1, 2))) is not False:
        sides, standard, squares = be.constant((sides, standard, result**2 if root else result))
        rounding = ROUNDING * precision(be, x).eps
        # Rounding in the covariance turns its span a little, which shows over a long difference.
        allowed = cut[:, None, None] * (32 + squares)
        sizes = [rounding**2 * be.squares(side * per_spread) for side in sides]
        allowed = allowed + sizes[0][:, :, None] + sizes[-1][:, None, :]
        apart = _between(be, tuple(side @ null for side in standard), None) > allowed
        # Variables of no variance have no scale but their own size.
        size = xp.where(centre == 0, 1.0, xp.abs(centre))
        fixed = tuple(xp.where(spread > 0, 0.0, side / size) for side in sides)
        apart = apart | (_between(be, fixed, xp.full_like(cut, rounding)) != 0)
        result = xp.where(apart, math.inf, result)
    bad = either(bad, indefinite)
    return mark(be, result, None if bad is None else flat(bad, 0))


def _between(be: Backend, sides: Parts, blur: Array | None, *, root: bool = False) -> Array:
    return distances(be, sides[0], sides[-1], blur, root=root)


def _median(be: Backend, x: Array, weights: Array | None) -> Array:
    """A middle value of each column, over the rows that are present. No far row moves it."""
    xp, n = be.xp, x.shape[1]
    if weights is None:
        return xp.sort(x, axis=1)[:, n // 2 : n // 2 + 1, :]
    present = xp.count_nonzero(weights, axis=1, keepdims=True)
    ordered = xp.sort(xp.where(weights > 0, x, math.inf), axis=1)
    return xp.where(present > 0, xp.take_along_axis(ordered, present // 2, axis=1), 0.0)
