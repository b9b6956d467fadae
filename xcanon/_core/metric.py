"""A fitted data set's metric, applied to any rows. Leading axes broadcast here."""

from typing import NamedTuple

from .._backend import Array, Backend, jit
from .basis import place
from .factor import factor
from .factorization import Factorization, apply, reciprocal, rounding_bound, with_scale
from .relations import for_any_rows
from .shrinkage import Ridge, Shrinkage, estimated, with_variances_kept
from .tolerances import Tolerance, precision
from .wide_ridge import WideRidge, fit_wide, is_wide, unit_columns, unwhiten_wide, whiten_wide


class Metric(NamedTuple):
    """A frame that follows the variables; for wide data with a ridge, `wide` holds its maps."""

    frame: Factorization
    wide: WideRidge | None = None
    shrinkage: Array | None = None  # (b,): the share that was estimated, if one was


def fit_metric(
    be: Backend, x: Array, weights: Array | None, ridge: Ridge, tolerance: Tolerance
) -> Metric:
    if isinstance(ridge, Shrinkage):
        return _shrunk(be, x, weights, estimated(be, x, weights, ridge, tolerance), tolerance)
    if ridge is not None and is_wide(*x.shape[1:]):
        return Metric(*fit_wide(be, x, weights, ridge, tolerance=tolerance))
    frame = factor(be, x, weights, ridge, tolerance=tolerance, by_variable=True)
    frame = with_scale(be, frame)
    return Metric(for_any_rows(be, frame, tolerance) if ridge is None else frame)


def _shrunk(
    be: Backend, x: Array, weights: Array | None, shrinkage: Shrinkage, tolerance: Tolerance
) -> Metric:
    ridge = shrinkage.ridge(be)
    frame, wide, _ = fit_metric(be, x, weights, ridge, tolerance)
    if wide is None:
        frame = with_variances_kept(be, frame, ridge)
    else:  # its maps act on the columns over these lengths
        frame = frame._replace(length=frame.length / be.xp.sqrt(1 + ridge))
    assert shrinkage.share is not None
    return Metric(frame, wide, shrinkage.share[:, 0, 0])


def coordinates(be: Backend, x: Array, metric: Metric) -> Array:
    """The rows of `x` in the orthonormal basis, in as few columns as hold it."""
    if metric.wide is not None:
        return whiten_wide(be, x, metric.frame, metric.wide)
    return apply(be, x, metric.frame, metric.frame.transform)


def by_variable(be: Backend, x: Array, metric: Metric) -> Array:
    """The same, with one column for each variable."""
    return place(coordinates(be, x, metric), metric.frame)


def from_variables(be: Backend, z: Array, metric: Metric) -> Array:
    """The centred rows y whose `by_variable` is `z`."""
    frame = metric.frame
    if metric.wide is not None:
        return unwhiten_wide(be, z, frame, metric.wide)
    assert frame.relations is not None
    placement = frame.relations.placement
    return (z if placement is None else z @ placement) @ frame.loadings


def metric_rounding_bound(be: Backend, metric: Metric) -> Array:
    """How far apart `coordinates` can set equal rows, over their length."""
    frame, wide, _ = be.stop_gradient(metric)
    if wide is None:
        return rounding_bound(be, frame)
    growth = be.xp.sqrt(wide.upper.shape[-1] / wide.ridge[:, 0, 0] + 1)
    return 8 * precision(be, growth).eps * growth


@jit
def sums_of_products(be: Backend, metric: Metric) -> Array:
    """S on the scale of y, with any ridge, ``(..., p, p)``."""
    frame, wide, _ = metric
    if wide is None:
        assert frame.relations is not None
        return frame.relations.root.mT @ frame.relations.root
    unit = unit_columns(be, frame, wide)
    ridge = wide.ridge * be.eye(unit.shape[-1], unit.dtype)
    return (unit.mT @ unit + ridge) * frame.length * frame.length.mT


@jit
def relative_singular_values(be: Backend, metric: Metric) -> Array:
    """Those of the centred data in unit columns, with any ridge, over the largest."""
    xp = be.xp
    frame, wide, _ = metric
    usable = (frame.rank >= 0)[..., None, None]
    if wide is None:
        assert frame.relations is not None
        live = (frame.length > 0) & usable
        root = xp.where(live, frame.relations.root, 0.0)
        squares = xp.where(live, xp.sum(root * root, axis=-2, keepdims=True), 1.0)
        values = be.singular_values(root / xp.sqrt(squares))
    else:
        values = be.singular_values(xp.where(usable, unit_columns(be, frame, wide), 0.0))
        values = xp.sqrt(values * values + wide.ridge[..., 0])
    return values * reciprocal(be, values[..., :1], values[..., :1] > 0)
