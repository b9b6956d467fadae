"""Mahalanobis distances between all pairs of rows."""

import math
from typing import Any, NamedTuple

from .._backend import Array, Backend, Tree, backend_of, replayed, tree_map
from .._core.distances import distances
from .._core.factorization import Factorization
from .._core.factorize import factorize
from .._core.median import median
from .._core.parts import difference, exact_difference, product, product_rounding, split
from .._core.spans import off_axes
from .._core.sums import reciprocal
from .._core.tolerances import ROUNDING, precision
from .._core.triangular import amplification
from .._inputs.arrays import receive, receive_optional
from .._inputs.checks import (
    Index,
    NanPolicy,
    RidgeOption,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    flatten_batch,
    flatten_tree,
    mark,
)
from .._inputs.covariance import (
    at_own_precision,
    check_square,
    read_any_rank,
    receive_covariance,
    require_in_range,
)
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import Model, check_width, move, read_new_rows
from .._inputs.read_data import read_data
from .._inputs.tables import as_rows
from .form import apart_if_absent, own_basis
from .whitener import Whitener


@entry_point("x weights", copies=5, dask="form.by_pair")
def pairwise_mahalanobis(
    x: Any,
    y: Any = None,
    *,
    covariance: Any = None,
    ridge: RidgeOption = 0.0,
    reg_covar: Any = 0.0,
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
    covariance : array, shape (..., p, p), or Whitener, optional
        Symmetric and positive semidefinite. By default that of `x`, with divisor n - 1. Its rank
        is judged in its own dtype, if that is wider than the dtype of `x`. A `Whitener` keeps the
        digits that a matrix loses and is not factored again; it brings its own `ridge` and `rtol`.
    ridge : float or "auto"
        A number multiplies each variance by ``1 + ridge``. "auto" shrinks the correlations towards
        0 by Ledoit and Wolf's share; it needs the rows, and so no `covariance`.
    reg_covar : float or array, shape (p,)
        A variance in the units of the data, added to the diagonal of the covariance after any
        ridge. It tames constant and nearly constant columns, which a ridge does not.
    squared : bool
        Give squared distances: ``(n - 1) * squared_distances(x)`` by default.
    weights : array, shape (..., n), optional
        Frequencies of the rows of `x`. With a `covariance`, they only say which rows are absent.
    rtol : float, optional
        The relative singular value under which a direction is dropped; by default ``eps ** 0.75``.
    nan_policy : {"raise", "propagate", "omit"}
        For NaN and infinity: raise, give that data set NaN, or fit without those rows. For `y`,
        and for `x` when the covariance is given, only the row itself gets NaN.

    Returns
    -------
    array, shape (..., n, m)

    Notes
    -----
    The squared distance is ``(x[i] - y[j]) @ inv(covariance) @ (x[i] - y[j])``. It is computed
    as the Euclidean distance between whitened rows. Unless regularised, it is unchanged by an
    affine map of the rows, if a given covariance is mapped with them.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, (3.8).

    Examples
    --------
    >>> xc.pairwise_mahalanobis([[0.0, 5.0], [1.0, 5.0], [2.0, 5.0]], [[4.0, 5.0], [4.0, 6.0]])
    array([[ 4., inf],
           [ 3., inf],
           [ 2., inf]])
    """
    fitted = None
    if isinstance(covariance, Whitener):
        fitted = covariance._as_covariance(ridge, rtol, reg_covar)
    first = receive(x, "x", covariance.columns if fitted else None)
    columns = first.columns or (covariance.columns if fitted else None)
    second = receive_optional(as_rows(y), "y", columns)
    given = None
    if covariance is not None and not fitted:
        given = receive_covariance(
            covariance, "covariance", columns or (second.columns if second else None)
        )
    data = read_data(
        first,
        weights=weights,
        rtol=rtol,
        # With nothing to fit, a bad row spoils no other.
        nan_policy="omit" if covariance is not None and nan_policy == "propagate" else nan_policy,
        ridge=ridge,
        reg_covar=reg_covar,
        beside={
            "y": second and second.parts,
            "covariance": fitted.mean if fitted else given and given.parts,
        },
        fitted=covariance is None,
    )
    be, dtype, (_, n, p) = data.be, data.x.dtype, data.x.shape
    shapes = {"x": data.batch}
    if second:
        check_rows(second, "y")
        shapes["y"] = second.shape[:-2]
    if given:
        check_square(given, "covariance", p)
        shapes["covariance"] = given.shape[:-2]
    elif fitted:
        check_width(first, "x", fitted.mean.shape[-1])
        shapes["covariance"] = tuple(fitted.rank.shape)
    batch, m = broadcast_batches(**shapes), second.shape[-2] if second else n
    check_memory(be, data.x, (*batch, n, m), "The distances", "Pass blocks of the rows as `y`.")

    new, invalid = None, fitted and fitted.rank < 0
    if second:
        model = Model("x", data.x, batch, p, columns)
        rows = read_new_rows(second, "y", model, data.nan_policy, on=(be, dtype))
        new = _Rows(
            difference(be, rows.parts, tree_map(data.unflatten, data.origin)), rows.rounding()
        )
    if given:
        matrices = at_own_precision(be, given, dtype, ridge=ridge, reg_covar=reg_covar, rtol=rtol)
        fitted, invalid = read_any_rank(matrices, "covariance")
    if fitted:
        result = _with_covariance(data, new, fitted, invalid, batch, root=not squared)
    elif new:
        result = _to_new_rows(data, new, batch, root=not squared)
    else:
        z, _, bound = own_basis(data, "any", with_rounding_bound=True, unit_variance=True)
        result = distances(be, z, z, bound, root=not squared)

    data = data.broadcast(batch)
    if not second:
        return data.finish(apart_if_absent(data, result), "pair")
    if data.weights is not None:
        result = mark(be, result, data.weights[:, :, 0] == 0, math.inf)
    if rows.bad is not None:
        result = mark(be, result, flatten_batch(be, rows.bad, batch, 1)[:, None, :])
    return data.finish(result, "row")


class _Rows(NamedTuple):
    """One side of a table of distances."""

    x: Array  # measured from the origin of the data
    rounding: Array  # of each entry


def _to_new_rows(data: DataSets, new: _Rows, batch: Index, *, root: bool) -> Array:
    """Distances ``(b, n, m)`` in the covariance of the data."""
    be = data.be
    gain = data.unflatten(be.xp.sqrt(data.require_two_rows()))
    fitted = factorize(be, data.x, data.weights, data.ridge, data.tolerance)
    data.validate_rank(fitted.rank)
    own = data.unflatten(data.without_absent(fitted.coordinates(be, data.x)))
    fitted = tree_map(data.unflatten, fitted)
    return _from_own_rows(
        be, fitted, own, gain, new.x, new.rounding, batches=(data.batch, batch), root=root
    )


@replayed
def _from_own_rows(
    be: Backend,
    fitted: Factorization,
    own: Array,
    gain: Array,
    new: Array,
    rounding: Array,
    *,
    batches: tuple[Index, Index],
    root: bool,
) -> Array:
    """Distances from the fit's `own` coordinates. The batches are the fit's and the result's."""
    z, batch = fitted.coordinates(be, new), batches[1]
    off = fitted.off_span(be, new, be.squares(z), rounding)
    own, bound = flatten_tree(be, (own * gain, fitted.rounding_bound(be)), *batches)
    result = distances(be, own, flatten_batch(be, z * gain, batch, 2), bound, root=root)
    return mark(be, result, flatten_batch(be, off, batch, 1)[:, None, :], math.inf)


def _with_covariance(
    data: DataSets,
    new: _Rows | None,
    exact: Factorization,
    invalid: Array | None,
    batch: Index,
    *,
    root: bool,
) -> Array:
    """Distances ``(b, n, m)`` in a given covariance, whose factors may have a wider dtype."""
    be, xp, p, dtype = data.be, data.be.xp, data.x.shape[-1], data.x.dtype
    with (own := backend_of(exact.mean)).context():
        invalid = either(invalid, require_in_range(be, dtype, exact, "covariance"))
        whitening = split(be, (exact.whitening(own),), dtype) if exact.root.is_dense else ()
    fitted, invalid = move(be, (exact, invalid), dtype)

    def flat(array: Array, core: int = 2) -> Array:
        return flatten_batch(be, array, batch, core)

    middle = median(
        be, be.stop_gradient(data.x), None if data.weights is None else data.weights > 0
    )
    own_rows = tree_map(data.unflatten, (data.x, data.weights, middle))
    x, weights, middle = flatten_tree(be, own_rows, data.batch, batch)
    sides = [x, flat(new.x)] if new else [x]
    per_deviation = flat(reciprocal(be, fitted.deviations(be), fitted.length > 0))
    # The median itself may lie far out along a direction of little variance. A row does not.
    centre = _nearest_row(be, *be.stop_gradient((x, weights, middle, per_deviation)))
    eps, bound = precision(be, x).eps, fitted.rounding_bound(be)
    if not whitening:
        gaps = [xp.reshape(side - centre, (*batch, *side.shape[1:])) for side in sides]
        whitened = [flat(fitted.whiten_differences(be, gap)) for gap in gaps]
    elif len(whitening) == 1:
        whitened = [(side - centre) @ flat(whitening[0]) for side in sides]
    else:  # a wider covariance can hold directions that a plain product would lose
        whitening = tree_map(flat, whitening)
        whitened = [product(be, exact_difference(be, side, centre), whitening) for side in sides]
        growth = xp.sqrt(amplification(be, *be.stop_gradient((fitted.length, fitted.transform))))
        bound = 2 * p**0.5 * (product_rounding(be, x) * growth + eps)
    result = distances(be, whitened[0], whitened[-1], flat(bound, 0), root=root)

    singular = flat(fitted.rank < p, 0)
    if be.any(singular) is not False:
        levels = be.asarray([max(level, ROUNDING * eps) for level in data.tolerance.stored], dtype)
        left = right = _Rows(x, levels * xp.abs(x))
        if new:
            right = _Rows(sides[1], ROUNDING * eps * xp.abs(sides[1]) + flat(new.rounding))
        span = tree_map(flat, _relations_of(be, be.stop_gradient(fitted), data.tolerance.rtol))
        squares = (result**2 if root else result) / flat(fitted.df(be))
        arrays = be.stop_gradient((left, right, centre, squares, span))
        apart = be.recompute_where(singular, be.full(result.shape, False), _leave_span, arrays)
        result = xp.where(apart, math.inf, result)
    return mark(be, result, None if invalid is None else flat(invalid, 0))


class _Relations(NamedTuple):
    """The span of a singular covariance, for differences of rows."""

    basis: Array  # (b, p, m), orthonormal once the variables are divided by their noise
    per_noise: Array  # (b, 1, p); 0 for a constant, and where the others are in no relation
    margin: Array  # (b, 1, 1): the square of how much noisier the rows are than the covariance
    constant: Array  # (b, 1, p), flags
    noise: Array  # (b, 1, p), in the units of the rows


def _relations_of(be: Backend, fitted: Factorization, rtol: float) -> _Relations:
    xp, varies = be.xp, fitted.length > 0
    related = fitted.rank[..., None, None] < xp.count_nonzero(varies, axis=-1, keepdims=True)
    per_noise = reciprocal(be, fitted.span.noise, varies & related)
    margin = xp.max(rtol * fitted.length * per_noise, axis=-1, keepdims=True)
    margin, noise = xp.clip(margin, min=1.0) ** 2, fitted.span.noise / fitted.scale
    return _Relations(fitted.span.basis, per_noise * fitted.scale, margin, ~varies, noise)


def _leave_span(
    be: Backend, left: _Rows, right: _Rows, centre: Array, squares: Array, span: _Relations
) -> Array:
    """Flags ``(b, n, m)`` for the pairs that differ in a direction of no variance.

    `squares` holds their squared distances within the span, on the scale of S.
    """
    xp, eps = be.xp, precision(be, centre).eps

    def off_span(rows: _Rows) -> tuple[Array, Array]:
        y = (rows.x - centre) * span.per_noise
        rounding = be.squares(rows.rounding * span.per_noise + ROUNDING * eps * xp.abs(y))
        return off_axes(y, span.basis), rounding

    (a, a_rounding), (b, b_rounding) = off_span(left), off_span(right)
    # Rounding in the covariance turns its span a little, which shows over a long difference.
    allowed = span.margin * (32 + squares) + a_rounding[:, :, None] + b_rounding[:, None, :]

    # A constant has no scale, so only rounding can explain a difference in it.
    def compare_one(state: Tree) -> Tree:
        waiting, apart = state
        at = xp.argmax(xp.astype(waiting, xp.int8), axis=-1, keepdims=True)
        a, a_rounding, b, b_rounding, noise, wanted = (
            xp.take_along_axis(array, at, axis=-1) for array in (*left, *right, span.noise, waiting)
        )
        differs = wanted & (xp.abs(a - b.mT) > a_rounding + b_rounding.mT + noise)
        return waiting & (be.arange(waiting.shape[-1]) != at), apart | differs

    start = span.constant, distances(be, a, b, None) > allowed
    return be.loop_while(lambda state: state[0], compare_one, start)[1]


def _nearest_row(be: Backend, x: Array, weights: Array | None, point: Array, scale: Array) -> Array:
    """The row ``(b, 1, p)`` that is nearest to a point, among those that are present."""
    xp = be.xp
    gaps = be.squares((x - point) * scale)
    gaps = gaps if weights is None else xp.where(weights[:, :, 0] > 0, gaps, math.inf)
    return be.take_rows(x, xp.argmin(gaps, axis=1, keepdims=True))
