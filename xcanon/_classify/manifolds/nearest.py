"""Ellison's rule: squared distances from rows to manifolds, and the manifold with the least.

`residual_squares` and `least_distance` are the formulas. With one covariance, a screen gives
the same answers from one matrix product, and flags the rows where that product cancels; those
are recomputed by the formulas.

Rows are ``(n, p)`` with one set of manifolds, or ``(b, n, p)`` with a set for each.
"""

from collections.abc import Callable

from ..._backend import Array, Backend, RowMap, Tree, has_kernels, jit
from ..._core.location import mapped_rows
from ..._core.parts import Parts, difference, total
from ..._core.spans import off_axes
from ..._core.sums import over_rows
from ..._core.tolerances import precision
from .prepared import Manifolds, Screen, first_flag, of_manifold, offset_of, screen_of, unit_lengths

_FEW = 8
"""On a GPU, a pass for each of so few manifolds costs less than a screen and its fallback."""


def squared_distances(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    """``(..., n, c)``. Differentiable."""
    if _suits_maps(be, x, manifolds):
        return _by_maps(be, x[0], manifolds._replace(screen=None), None)
    if manifolds.screen is None:
        return _distances_by_residuals(be, x, manifolds)
    return be.shortcut(_screened_distances, _distances_by_way_of_nearest, x, manifolds)


def nearest(be: Backend, x: Parts, manifolds: Manifolds, *, likelihood: bool) -> Array:
    """The index of the best manifold ``(..., n)``: the first of those that tie up to rounding."""
    x, manifolds = be.stop_gradient((x, manifolds))
    manifolds = manifolds if likelihood else manifolds._replace(log_det=None)
    if len(x) == 1 and (fused := be.kernel("nearest", x[0], manifolds)) is not None:
        return fused
    if manifolds.screen is None:
        return least_distance(be, x, manifolds)
    eps, tiny, _ = precision(be, x[0])
    found = screen_nearest(be, x, manifolds.screen, rounding=16 * eps, floor=tiny / eps)
    return recompute_rows(be, least_distance, x, manifolds, *found)


def squares_with_prior(be: Backend, x: Parts, manifolds: Manifolds, share: Array) -> Array:
    """`squared_distances`, plus a `share` ``(..., c)`` of `squares_along`. Differentiable."""
    model = manifolds._replace(screen=None), share
    if _suits_maps(be, x, manifolds):
        return _by_maps(be, x[0], *model)
    if manifolds.screen is None:
        return _with_prior_by_residuals(be, x, model)
    return be.shortcut(_screened_with_prior, _with_prior_by_residuals, x, model)


# The formulas


def residual_squares(
    be: Backend, x: Parts, manifolds: Manifolds, unit: Array | None = None
) -> tuple[Array, Array]:
    """Squared distances ``(..., n, c)``, and the size of the terms that set their rounding.

    Both are in multiples of `unit`, a length ``(..., n, 1)`` for each row, if that is given.
    """

    def to_manifold(j: int) -> tuple[Array, Array]:
        whiten = None if manifolds.whiten is None else of_manifold(manifolds.whiten, j, -3)
        y = difference(be, x, offset_of(manifolds.offsets, j))
        y = y if unit is None else y / unit
        z = y if whiten is None else y @ whiten
        residual = off_axes(z, of_manifold(manifolds.axes, j, -3))
        y, whiten = be.stop_gradient((y, whiten))
        return be.squares(residual), _magnitude(be, y, unit_lengths(be, whiten))

    return be.map_range(to_manifold, manifolds.axes.shape[-3])


@jit
def least_distance(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    """The manifold with the least squared distance plus any log determinant; -1 on overflow."""
    xp, eps = be.xp, precision(be, x[0]).eps
    furthest = xp.max(xp.abs(manifolds.offsets[0]), axis=-2, keepdims=True)
    whitened_units = unit_lengths(be, manifolds.whiten)

    def rows(*x: Array) -> Array:
        # Each row gets a unit of length that keeps its squares in range.
        size = xp.abs(x[0]) + furthest
        if whitened_units is None:
            unit = xp.max(size, axis=-1, keepdims=True)
            unit = xp.where(unit > 0, unit, 1.0)
        else:
            unit = 1 + xp.max(size * xp.max(whitened_units, axis=-3), axis=-1, keepdims=True)
        scores, magnitude = residual_squares(be, x, manifolds, unit)
        rounding = 2 * eps * magnitude * (2 * xp.sqrt(scores) + 2 * eps * magnitude)
        if manifolds.log_det is not None:
            scores = scores + manifolds.log_det[..., None, :] / unit / unit
        return first_least(be, scores, rounding)

    return over_rows(be, rows, *x)


def first_least(be: Backend, scores: Array, rounding: Array) -> Array:
    """The first of the least scores along the last axis, up to rounding; -1 if none is finite."""
    xp = be.xp
    least = xp.min(scores + rounding, axis=-1, keepdims=True)
    return first_flag(be, (scores - rounding <= least) & xp.isfinite(scores))


@jit
def _distances_by_residuals(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    return over_rows(be, lambda *x: residual_squares(be, x, manifolds)[0], *x)


@jit
def _distances_by_way_of_nearest(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    """The same, with one whitening of each row, where the manifolds are a few points.

    Let z run to a row from its nearest point, and g to that point from another. No term of
    ``|z|² + 2 z·g + |g|²`` is over four times the sum, so it does not cancel.
    """
    xp, (offsets, whiten, axes, *_, screen) = be.xp, manifolds
    *batch, c, p = offsets[0].shape
    if axes.shape[-1] or whiten is None or screen is None or c * c > 2 * p:
        return _distances_by_residuals(be, x, manifolds)
    whiten, screen = whiten[..., 0, :, :], be.stop_gradient(screen)
    ends = tuple(part[..., None, :] for part in offsets)
    gaps = difference(be, ends, tuple(part[..., None, :, :] for part in offsets))
    gaps = xp.reshape(gaps, (*batch, c * c, p)) @ whiten
    squares = be.squares(gaps)[..., None, :]

    def rows(*x: Array) -> Array:
        y = difference(be, be.stop_gradient(x), screen.centre)
        nearest = xp.argmax(y @ screen.stacked.mT - screen.constant.mT, axis=-1, keepdims=True)
        chosen = nearest == be.arange(c)
        picks = xp.astype(chosen, whiten.dtype)
        z = difference(be, x, tuple(picks @ part for part in offsets)) @ whiten
        beyond = xp.reshape(2 * (z @ gaps.mT) + squares, (*z.shape[:-1], c, c))
        return be.squares(z)[..., None] + xp.sum(xp.where(chosen[..., None], beyond, 0.0), axis=-2)

    return over_rows(be, rows, *x)


@jit
def squares_along(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    """Squared distances ``(..., n, c)`` from each offset to the rows' nearest points."""
    dual = manifolds.whiten @ manifolds.axes

    def rows(*x: Array) -> Array:
        def along(j: int) -> Array:
            y = difference(be, x, offset_of(manifolds.offsets, j))
            return be.squares(y @ of_manifold(dual, j, -3))

        return be.map_range(along, dual.shape[-3])

    return over_rows(be, rows, *x)


def _with_prior_by_residuals(be: Backend, x: Parts, model: tuple[Manifolds, Array]) -> Array:
    manifolds, share = model
    along = share[..., None, :] * squares_along(be, x, manifolds)
    return _distances_by_residuals(be, x, manifolds) + along


def _magnitude(be: Backend, y: Array, whitened_units: Array | None) -> Array:
    """The size of the terms that whitening adds up for each row, which sets its rounding."""
    return be.xp.sqrt(be.squares(y if whitened_units is None else y * whitened_units))


def _suits_maps(be: Backend, x: Parts, manifolds: Manifolds) -> bool:
    few = manifolds.axes.shape[-3] <= _FEW and len(x) == 1 and len(manifolds.offsets) <= 2
    return (
        few and manifolds.whiten is not None and be.has_kernels_for(x[0]) and not be.on_host(x[0])
    )


@jit
def _by_maps(be: Backend, x: Array, manifolds: Manifolds, share: Array | None) -> Array:
    """The squared length of each row under one map for each manifold, which a kernel fuses.

    The map whitens, and then removes the part along the axes, or all of it but a `share`.
    """
    (offsets, maps, axes, *_), xp = manifolds, be.xp
    if axes.shape[-1]:
        along = be.product(maps, axes)
        along = along if share is None else along * (1 - xp.sqrt(share))[..., None, None]
        maps = maps - be.product(along, axes.mT)

    def to_manifold(j: int) -> Array:
        shift, *rest = offset_of(offsets, j)
        row_map = RowMap(shift, None, rest[0] if rest else None, of_manifold(maps, j, -3))
        return mapped_rows(be, x, row_map, lengths=True)

    return be.map_range(to_manifold, axes.shape[-3])


# The screen


def _gains(be: Backend, y: Array, screen: Screen) -> tuple[Array, Array]:
    """Each manifold's gain and its ``|z Q|²``, both ``(..., c, n)``; see `Screen`."""
    xp, c = be.xp, screen.constant.shape[-2]
    product = screen.stacked @ y.mT
    *batch, rows, n = product.shape
    along = xp.reshape(product[..., : rows - c, :], (*batch, rows // c - 1, c, n))
    captured = be.squares(along, axis=-3)
    return captured + product[..., rows - c :, :] - screen.constant, captured


def _screened_distances(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    assert manifolds.screen is not None
    found = screen_distances(be, x, manifolds.screen, loss=_allowed_loss(be, x))
    return recompute_rows(be, _distances_by_residuals, x, manifolds, *found)


def _screened_with_prior(be: Backend, x: Parts, model: tuple[Manifolds, Array]) -> Array:
    (offsets, whiten, axes, *_), share = model
    screen = screen_of(be, offsets, whiten, axes, axes[..., :0], share)
    found = screen_distances(be, x, screen, loss=_allowed_loss(be, x))
    return recompute_rows(be, _with_prior_by_residuals, x, model, *found)


def _allowed_loss(be: Backend, x: Parts) -> float:
    """Four of float64's digits, or two of float32's."""
    return 1e4 if precision(be, x[0]).eps < 1e-10 else 64.0


@jit
@has_kernels
def screen_distances(be: Backend, x: Parts, screen: Screen, *, loss: float) -> Tree:
    """Squared distances, and flags for the rows where they are `loss` times under their terms."""

    def rows(*x: Array) -> Tree:
        y = difference(be, x, screen.centre)
        whole = be.squares(y if screen.whiten is None else y @ screen.whiten)
        squares = whole[..., None, :] - _gains(be, y, screen)[0]
        return squares.mT, ~(loss * be.xp.min(squares, axis=-2) > whole + screen.reach**2)

    return over_rows(be, rows, *x)


@jit
@has_kernels
def screen_nearest(be: Backend, x: Parts, screen: Screen, *, rounding: float, floor: float) -> Tree:
    """The manifold of largest gain, and flags for the rows where another is within rounding."""
    xp, index = be.xp, be.arange(screen.constant.shape[-2])
    tally = xp.astype(xp.stack([xp.ones_like(index), index]), x[0].dtype)

    def rows(*x: Array) -> Tree:
        y = difference(be, x, screen.centre)
        gains, captured = _gains(be, y, screen)
        size = xp.sqrt(xp.max(captured, axis=-2)) + screen.reach
        error = rounding * (_magnitude(be, y, screen.units) + screen.reach) * size + floor
        close = gains >= (xp.max(gains, axis=-2) - error)[..., None, :]
        found = tally @ xp.astype(close, y.dtype)  # how many are close, and which if only one
        return xp.astype(found[..., 1, :], index.dtype), found[..., 0, :] != 1

    return over_rows(be, rows, *x)


def recompute_rows(
    be: Backend, formula: Callable[..., Array], x: Parts, model: Tree, results: Array, flags: Array
) -> Array:
    """The results of a screen, with ``formula(be, x, model)`` in the flagged rows."""
    if flags.ndim == 1:
        return be.recompute_where(flags, results, formula, (x,), (model,))
    arrays = (x, model, results, flags)
    return be.recompute_where(be.xp.any(flags, axis=-1), results, _in_rows, arrays, formula=formula)


def _in_rows(
    be: Backend,
    x: Parts,
    model: Tree,
    results: Array,
    flags: Array,
    *,
    formula: Callable[..., Tree],
) -> Array:
    """A row that is not flagged keeps its result, whichever rows share its data set."""
    flags = flags if results.ndim == flags.ndim else flags[..., None]
    return be.xp.where(flags, formula(be, x, model), results)


# Nearest points


@jit
def nearest_points(be: Backend, x: Parts, labels: Array, manifolds: Manifolds) -> Array:
    """Each row's nearest point on the manifold that its label names. Differentiable."""
    xp = be.xp
    *batch, c, p, r = manifolds.axes.shape
    dual = manifolds.axes if manifolds.whiten is None else manifolds.whiten @ manifolds.axes
    # One product with the axes of all the manifolds is quicker than a matrix for each row.
    dual, directions = (
        xp.reshape(rows, (*batch, c * r, p)) for rows in (dual.mT, manifolds.directions)
    )
    owner = be.arange(c * r)[:, None] // max(r, 1)

    def rows(x: Parts, labels: Array) -> Array:
        if batch:
            offset = tuple(be.take_rows(part, labels) for part in manifolds.offsets)
        else:
            offset = tuple(xp.take(part, labels, axis=0) for part in manifolds.offsets)
        along = xp.where(owner == labels[..., None, :], dual @ difference(be, x, offset).mT, 0.0)
        return total(offset) + along.mT @ directions

    cost = (p + c * r) * (batch[0] if batch else 1)
    return be.map_blocks(rows, (x, labels), axis=len(batch), cost=cost, at_least=64)
