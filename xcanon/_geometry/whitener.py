"""A fitted data set's coordinates, for new rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._backend import Array, Backend, Record, backend_of, common_backend, static, tree_map
from .._core.factorization import apply, leaves_span
from .._core.metric import (
    Metric,
    by_variable,
    coordinates,
    fit_metric,
    from_variables,
    relative_singular_values,
    sums_of_products,
)
from .._core.orientation import oriented_factorization
from .._core.parts import Parts, difference, split, total
from .._core.relations import for_any_rows
from .._inputs.arrays import receive, working_type
from .._inputs.checks import (
    NanPolicy,
    RidgeOption,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    is_auto,
)
from .._inputs.datasets import DataSets, read_data
from .._inputs.dispatch import dispatch_dask, is_mapped_data_set, takes_dask_rows
from .._inputs.new_rows import entry_rounding, mark, move, read_rows
from .._inputs.pairing import same_rows
from .._inputs.tables import Columns, as_rows, is_labelled_by


@same_rows("x weights")
@dispatch_dask("whitener", "fit")
def fit(
    x: Any,
    *,
    ridge: RidgeOption = 0.0,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> "Whitener":
    """Fit the coordinates of `x` once, to apply them to new rows.

    Takes the arguments of `whiten`. A large memory-mapped array is read in blocks.

    Examples
    --------
    >>> whitener = xc.fit([[0.0, 7.0], [1.0, 7.0], [2.0, 7.0]])
    >>> whitener
    Whitener(p=2, count=3.0, rank=1)
    >>> whitener.off_span([[3.0, 7.0], [3.0, 8.0]])
    array([False,  True])
    """
    if not is_auto(ridge) and is_mapped_data_set(x, weights, ridge):
        from .._streaming.fit_chunks import fit_mapped

        return fit_mapped(x, ridge, weights, rtol, nan_policy)
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy, ridge=ridge)
    with data.be.context():
        data.require_spread()
    return whitener_of(data)


def whitener_of(data: DataSets) -> "Whitener":
    """The fit of checked data."""
    be, k = data.be, min(data.x.shape[2], data.x.shape[1] - 1)
    with be.context():
        if data.ridge is None:
            frame, rotation = oriented_factorization(be, data.x, data.weights, data.tolerance)
            metric, rotation = Metric(for_any_rows(be, frame, data.tolerance)), rotation[:, :, :k]
        else:
            metric = fit_metric(be, data.x, data.weights, data.ridge, data.tolerance)
            rotation = None
        frame = metric.frame
        data.validate_rank(frame.rank)
        metric = metric._replace(frame=frame._replace(rank=data.marked_rank(frame.rank)))
        # A copy of the origin, which is a view of the caller's array or keeps a large one alive.
        origin = tuple(part * 1 for part in data.origin)
        metric, rotation, origin = tree_map(data.unflatten, (metric, rotation, origin))
    return Whitener(metric, rotation, origin, k, data.columns)


class _Call(NamedTuple):
    """A whitener and some rows, in the library and dtype of the rows."""

    be: Backend
    rows: Array
    metric: Metric
    rotation: Array | None
    origin: Parts
    bad: Array | None
    rounding: Callable[[], Array]  # of the rows as they arrived


@takes_dask_rows(
    "canonical_form from_canonical whiten unwhiten centered_leverage off_span",
    batch=lambda self: self.rank.shape,
)
class Whitener(Record):
    """The affine map from a fitted data set's variables to its invariant coordinates.

    Made by `fit`. Each method takes rows ``(..., m, p)``, whose leading axes broadcast with the
    fitted batch, and a `nan_policy` whose unit is the row. A row that breaks a linear relation of
    the fitted data (see `off_span`) gets the coordinates of its part inside their span.

    Attributes
    ----------
    columns : tuple or None
        The names of a fitted table. Later tables are matched to them.
    """

    _metric: Metric
    _rotation: Array | None
    _origin: Parts
    _k: int = static()
    columns: Columns | None = static()

    def __repr__(self) -> str:
        frame = self._metric.frame
        if not hasattr(frame.mean, "shape"):  # JAX prints trees of placeholders
            return "Whitener(...)"
        be, p, batch = backend_of(frame.mean), frame.mean.shape[-1], tuple(frame.rank.shape)
        if batch or be.is_traced(frame):
            return f"Whitener(p={p}, batch={batch})"
        words = f"p={p}, count={be.to_numpy(self.count)}, rank={be.to_numpy(self.rank)}"
        if self._metric.shrinkage is not None:
            words += f", shrinkage={be.to_numpy(self.shrinkage):.3g}"
        return f"Whitener({words})"

    @property
    def rank(self) -> Array:
        """Dimensions kept, ``(...)``; -1 for a data set that could not be fitted.

        With a ridge, that is the number of variables that are not constant.
        """
        with backend_of(self._metric.frame.mean).context():
            return self._metric.frame.rank + 0

    @property
    def count(self) -> Array:
        """The number of rows, or the sum of their weights, ``(...)``."""
        with backend_of(self._metric.frame.mean).context():
            return self._marked(self._metric.frame.count[..., 0, 0] + 0)

    @property
    def shrinkage(self) -> Array:
        """The share by which ``ridge="auto"`` shrank the correlations, ``(...)``; else 0."""
        share = self._metric.shrinkage
        with backend_of(self._metric.frame.mean).context():
            return self.count * 0 if share is None else self._marked(share + 0)

    @property
    def mean(self) -> Array:
        """The mean of each variable, ``(..., p)``."""
        frame = self._metric.frame
        with backend_of(frame.mean).context():
            mean = total((frame.mean / frame.scale, frame.shift, *reversed(self._origin)))
            return self._marked(mean[..., 0, :])

    @property
    def covariance(self) -> Array:
        """The covariance with divisor ``count - 1`` and any ridge, ``(..., p, p)``."""
        frame = self._metric.frame
        be, p = backend_of(frame.mean), frame.mean.shape[-1]
        remedy = "The other members work without it."
        check_memory(be, frame.mean, (*frame.rank.shape, p, p), "The covariance", remedy)
        with be.context():
            assert frame.scale is not None
            products = sums_of_products(be, self._metric) / (frame.count - 1)
            # The product of two scales may leave the range, and their order affects rounding.
            products, index = (
                be.optimization_barrier(products / frame.scale) / frame.scale.mT,
                be.arange(p),
            )
            return self._marked(be.xp.where(index[:, None] < index, products, products.mT))

    @property
    def singular_values(self) -> Array:
        """Singular values on the scale of `rtol`, ``(..., k)``, descending from 1.

        Those of dropped directions are there too. A gap shows noise that passes for a dimension.
        """
        be = backend_of(self._metric.frame.mean)
        with be.context():
            return self._marked(relative_singular_values(be, self._metric)[..., : self._k])

    def canonical_form(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Coordinates on the axes of the fitted W, ``(..., m, k)``. Not with a ridge."""
        self._require_no_ridge("canonical_form")
        be, x, (frame, *_), rotation, _, bad, _ = self._call(new, "new", nan_policy)
        with be.context():
            return mark(be, apply(be, x, frame, frame.transform @ rotation), bad)

    def from_canonical(self, w: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The rows ``(..., m, p)`` in the fitted span that have these canonical coordinates."""
        self._require_no_ridge("from_canonical")
        call = self._call(w, "w", nan_policy, width=self._k)
        assert call.rotation is not None
        with call.be.context():
            return _uncentred(call, call.rows @ (call.rotation.mT @ call.metric.frame.loadings))

    def whiten(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The coordinates that `xcanon.whiten` gives the fitted rows, ``(..., m, p)``."""
        be, x, metric, _, _, bad, _ = self._call(new, "new", nan_policy)
        with be.context():
            return mark(be, by_variable(be, x, metric) * _spread(be, metric), bad)

    def unwhiten(self, z: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """The rows ``(..., m, p)`` in the fitted span that have these whitened coordinates."""
        call = self._call(z, "z", nan_policy, width=self._metric.frame.mean.shape[-1])
        be, metric = call.be, call.metric
        with be.context():
            return _uncentred(call, from_variables(be, call.rows / _spread(be, metric), metric))

    def centered_leverage(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Squared distances from the mean in the metric of S, ``(..., m)``; inf off the span."""
        call = self._call(new, "new", nan_policy)
        with call.be.context():
            leverage, off = _leverage(call)
            return mark(call.be, call.be.xp.where(off, math.inf, leverage), call.bad)

    def off_span(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        """Flags ``(..., m)`` for the rows that break a linear relation of the fitted data.

        The break must exceed the level at which that direction was dropped. A row that would get
        NaN elsewhere gets False.
        """
        call = self._call(new, "new", nan_policy)
        with call.be.context():
            return mark(call.be, _leverage(call)[1], call.bad, False)

    def _marked(self, result: Array) -> Array:
        return mark(backend_of(result), result, self._metric.frame.rank < 0)

    def _require_no_ridge(self, method: str) -> None:
        if self._rotation is None:
            raise ValueError(
                f"`{method}` is not defined with a `ridge`, which gives up affine invariance. "
                "Use `whiten` and `unwhiten`, or fit without a ridge."
            )

    def _call(
        self, value: Any, name: str, nan_policy: NanPolicy, width: int | None = None
    ) -> _Call:
        """Read rows of the variables or, given their `width`, of coordinates."""
        fitted = self._metric.frame
        named = width is None or (name == "z" and is_labelled_by(value, self.columns))
        given = receive(as_rows(value), name, self.columns if named else None)
        check_rows(given, name)
        be = common_backend(**{name: given.parts, "whitener": fitted.mean})
        batch = broadcast_batches(**{name: given.shape[:-2], "whitener": tuple(fitted.rank.shape)})
        dtype, p = working_type(be, given), fitted.mean.shape[-1]
        with be.context():
            shape, like = (*batch, *given.shape[-2:]), be.full((), 0.0, dtype)
            check_memory(be, like, (*shape[:-1], p), "The result", "Pass fewer rows at a time.")
            parts, bad = read_rows(
                be, given, name, dtype, p if width is None else width, nan_policy
            )
            metric, rotation = move(be, (self._metric, self._rotation), dtype)
            origin = split(be, self._origin, dtype)
            # Digits of the shift that a narrower dtype cannot hold go to the mean.
            shift, *rest = split(be, (fitted.shift,), dtype)
            frame = metric.frame._replace(shift=shift)
            if rest:
                frame = frame._replace(mean=frame.mean + rest[0] * frame.scale)
            if width is not None:
                rows = total(parts)
            elif len(parts) > 1 and not origin:  # integers keep their differences from the shift
                rows, origin = difference(be, parts, (shift,)), (shift,)
                frame = frame._replace(shift=shift * 0)
            else:
                rows = difference(be, parts, origin)
            bad = either(bad, (frame.rank < 0)[..., None])
            assert bad is not None
            bad = be.xp.broadcast_to(bad, shape[:-1])
            return _Call(
                be,
                be.xp.broadcast_to(rows, shape),
                metric._replace(frame=frame),
                rotation,
                origin,
                bad,
                partial(entry_rounding, be, given, parts),
            )


def _spread(be: Backend, metric: Metric) -> Array:
    """The length of a column of unit variance."""
    count = metric.frame.count
    return be.xp.sqrt(be.xp.where(count > 1, count - 1, 1.0))


def _leverage(call: _Call) -> tuple[Array, Array]:
    be = call.be
    leverage = be.squares(coordinates(be, call.rows, call.metric))
    arrays = be.stop_gradient((call.rows, call.metric.frame, leverage, call.rounding()))
    return leverage, leaves_span(be, *arrays)


def _uncentred(call: _Call, y: Array) -> Array:
    frame = call.metric.frame
    rows = total(((y + frame.mean) / frame.scale, frame.shift, *reversed(call.origin)))
    return mark(call.be, rows, call.bad)
