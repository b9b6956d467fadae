"""Distances from rows to manifolds: one product for all, and residuals where that cancels.

Rows are ``(n, p)`` with one set of manifolds, or ``(b, n, p)`` with a set for each.
"""

from collections.abc import Callable

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.moments import over_rows
from ..._core.parts import Parts, difference, total
from ..._core.tolerances import precision
from .prepared import Manifolds, Screen, of_manifold, off_axes


def _per_unit(be: Backend, whiten: Array | None) -> Array | None:
    """The length that a unit of each variable has after whitening, ``(..., 1, p)``."""
    if whiten is None:
        return None
    peak = be.xp.max(be.xp.abs(whiten), axis=-1, keepdims=True)  # its square may be out of range
    return peak.mT * be.xp.sqrt(be.squares(whiten / peak))[..., None, :]


def _magnitude(be: Backend, y: Array, per_unit: Array | None) -> Array:
    """The size of the terms that whitening adds up for each row, which sets its rounding."""
    return be.xp.sqrt(be.squares(y if per_unit is None else y * per_unit))


def _over_rows(be: Backend, function: Callable[[Parts], Tree], x: Parts) -> Tree:
    return over_rows(be, lambda *block: function(block), *x)


def _gains(be: Backend, y: Array, screen: Screen) -> tuple[Array, Array]:
    """Each manifold's gain and its ``|z Q|²``, both ``(..., c, n)``."""
    xp, c = be.xp, screen.constant.shape[-2]
    product = screen.stacked @ y.mT
    *batch, rows, n = product.shape
    along = xp.reshape(product[..., : rows - c, :], (*batch, rows // c - 1, c, n))
    captured = be.squares(along, axis=-3)
    return captured + product[..., rows - c :, :] - screen.constant, captured


def _residual_squares(
    be: Backend, x: Parts, manifolds: Manifolds, unit: Array | None = None
) -> tuple[Array, Array]:
    """Squared distances ``(..., n, c)`` from the residuals themselves, and their magnitudes."""

    def to_manifold(j: int) -> tuple[Array, Array]:
        offset = tree_map(
            lambda part: of_manifold(be, part, j, -2)[..., None, :], manifolds.offsets
        )
        y = difference(be, x, offset)
        y = y if unit is None else y / unit
        whiten = None if manifolds.whiten is None else of_manifold(be, manifolds.whiten, j, -3)
        z = y if whiten is None else y @ whiten
        residual = off_axes(z, of_manifold(be, manifolds.axes, j, -3))
        y, whiten = be.stop_gradient((y, whiten))
        return be.squares(residual), _magnitude(be, y, _per_unit(be, whiten))

    return be.map_range(to_manifold, manifolds.axes.shape[-3])


def _repaired(
    be: Backend,
    mend: Callable[..., Array],
    x: Parts,
    quick: Array,
    doubt: Array,
    manifolds: Manifolds,
) -> Array:
    if doubt.ndim == 1:
        return be.recompute_where(doubt, quick, mend, (x, quick, doubt), (manifolds,))
    return be.recompute_where(be.xp.any(doubt, axis=-1), quick, mend, (x, quick, doubt, manifolds))


def squared_distances(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    """``(..., n, c)``. Differentiable."""
    if manifolds.screen is None:
        return _exact_distances(be, x, manifolds)
    return be.with_derivative_of(_screened_distances, _exact_distances, x, manifolds)


@jit
def _exact_distances(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    return _over_rows(be, lambda x: _residual_squares(be, x, manifolds)[0], x)


def _screened_distances(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    assert manifolds.screen is not None
    quick, doubt = _quick_distances(be, x, manifolds.screen)
    return _repaired(be, _mend_distances, x, quick, doubt, manifolds)


@jit
def _quick_distances(be: Backend, x: Parts, screen: Screen) -> Tree:
    xp = be.xp
    # Lose at most four digits of float64's, or two of float32's.
    loss = 1e4 if precision(be, x[0]).eps < 1e-10 else 64.0

    def rows(x: Parts) -> Tree:
        y = difference(be, x, screen.centre)
        whole = be.squares(y if screen.whiten is None else y @ screen.whiten)
        squares = whole[..., None, :] - _gains(be, y, screen)[0]
        return squares.mT, ~(loss * xp.min(squares, axis=-2) > whole + screen.reach**2)

    return _over_rows(be, rows, x)


def _mend_distances(
    be: Backend, x: Parts, quick: Array, doubt: Array, manifolds: Manifolds
) -> Array:
    return be.xp.where(doubt[..., None], _exact_distances(be, x, manifolds), quick)


def nearest(be: Backend, x: Parts, manifolds: Manifolds, *, likelihood: bool) -> Array:
    """The index of the best manifold ``(..., n)``: the first of those that tie up to rounding."""
    x, manifolds = be.stop_gradient((x, manifolds))
    manifolds = manifolds if likelihood else manifolds._replace(log_det=None)
    if len(x) == 1 and (fused := be.fused_nearest(x[0], manifolds)) is not None:
        return fused
    if manifolds.screen is None:
        return _exact_nearest(be, x, manifolds)
    quick, doubt = _quick_nearest(be, x, manifolds)
    return _repaired(be, _mend_nearest, x, quick, doubt, manifolds)


@jit
def _quick_nearest(be: Backend, x: Parts, manifolds: Manifolds) -> Tree:
    xp, screen = be.xp, manifolds.screen
    assert screen is not None
    eps, tiny, _ = precision(be, x[0])
    per_unit = _per_unit(be, None if manifolds.whiten is None else manifolds.whiten[..., 0, :, :])
    index = be.arange(screen.constant.shape[-2])
    tally = xp.astype(xp.stack([xp.ones_like(index), index]), x[0].dtype)

    def rows(x: Parts) -> Tree:
        y = difference(be, x, screen.centre)
        gains, captured = _gains(be, y, screen)
        size = xp.sqrt(xp.max(captured, axis=-2)) + screen.reach
        error = 16 * eps * (_magnitude(be, y, per_unit) + screen.reach) * size + tiny / eps
        close = gains >= (xp.max(gains, axis=-2) - error)[..., None, :]
        found = tally @ xp.astype(close, y.dtype)  # how many are close, and which if only one
        return xp.astype(found[..., 1, :], index.dtype), found[..., 0, :] != 1

    return _over_rows(be, rows, x)


@jit
def _exact_nearest(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    xp, eps = be.xp, precision(be, x[0]).eps

    furthest = xp.max(xp.abs(manifolds.offsets[0]), axis=-2, keepdims=True)
    per_unit = _per_unit(be, manifolds.whiten)

    def rows(x: Parts) -> Array:
        # Each row gets a unit of length that keeps its squares in range.
        size = xp.abs(x[0]) + furthest
        if per_unit is None:
            unit = xp.max(size, axis=-1, keepdims=True)
            unit = xp.where(unit > 0, unit, 1.0)
        else:
            unit = 1 + xp.max(size * xp.max(per_unit, axis=-3), axis=-1, keepdims=True)
        scores, magnitude = _residual_squares(be, x, manifolds, unit)
        slack = 2 * eps * magnitude * (2 * xp.sqrt(scores) + 2 * eps * magnitude)
        if manifolds.log_det is not None:
            scores = scores + manifolds.log_det[..., None, :] / unit / unit
        least = xp.min(scores + slack, axis=-1, keepdims=True)
        best = (scores - slack <= least) & xp.isfinite(scores)
        return xp.where(xp.any(best, axis=-1), xp.argmax(xp.astype(best, xp.int8), axis=-1), -1)

    return _over_rows(be, rows, x)


def _mend_nearest(be: Backend, x: Parts, quick: Array, doubt: Array, manifolds: Manifolds) -> Array:
    return be.xp.where(doubt, _exact_nearest(be, x, manifolds), quick)


@jit
def nearest_points(be: Backend, x: Parts, labels: Array, manifolds: Manifolds) -> Array:
    """Each row's nearest point on the manifold that its label names. Differentiable."""
    xp = be.xp
    *batch, c, p, r = manifolds.axes.shape
    dual = manifolds.axes if manifolds.whiten is None else manifolds.whiten @ manifolds.axes

    def rows(x: Parts, labels: Array) -> Array:
        def chosen(array: Array, *shape: int) -> Array:
            flat = xp.reshape(array, (*batch, c, shape[0] * shape[1]))
            return xp.reshape(
                xp.take_along_axis(flat, labels[..., None], axis=-2), (*labels.shape, *shape)
            )

        offset = tuple(chosen(part, 1, p)[..., 0, :] for part in manifolds.offsets)
        along = difference(be, x, offset)[..., None, :] @ chosen(dual, p, r)
        return total(offset) + (along @ chosen(manifolds.directions, r, p))[..., 0, :]

    cost = p * (r + 1) * (batch[0] if batch else 1)
    return be.map_blocks(rows, (x, labels), axis=len(batch), cost=cost, at_least=64)
