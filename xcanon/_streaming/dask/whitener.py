"""The whitener of a Dask array, which is itself lazy."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import numpy as np

from ..._backend import HOST, Array, backend_of, is_dask, map_record
from ..._backend import dask as graphs
from ..._geometry.whitener import Whitener
from ..._inputs.arrays import working_type
from ..._inputs.checks import Index, NanPolicy, check_nan_policy
from ..._inputs.new_rows import check_width
from ..._inputs.tables import as_rows
from ..._inputs.windows import require_no_step
from .blocks import Blocks, Layout, array_of, blocks_of, receive_lazily, run, shape_stub
from .fit import LazyFit, Metadata, fit_blocks, read_sets, second_pass
from .rows import call_method


def fit(function: Callable[..., Any], arguments: dict[str, Any]) -> "LazyWhitener":
    if arguments["window"] is not None:
        raise TypeError("`window` does not take Dask arrays. Pass their `.compute()`.")
    require_no_step(arguments["step"])
    fitted = fit_blocks(read_sets(arguments, needs_variance=True), needs_variance=True)
    source = arguments["x"].name if is_dask(arguments["x"]) else None
    return LazyWhitener(fitted.whiteners, fitted.sets.meta, {source: fitted})


def _member(name: str, *axes: str, dtype: Any = None) -> Any:
    """A property of each block's whitener, as a Dask array. `axes` follow the batch: "p" or "k"."""

    def get(self: "LazyWhitener") -> Array:
        fits, meta = self._fits, self._meta
        core_shape = tuple(getattr(meta, axis) for axis in axes)
        return array_of(fits.value, fits.batch, core_shape, dtype or meta.dtype, name)

    get.__doc__ = getattr(Whitener, name).__doc__
    return property(get)


class LazyWhitener(graphs.Collection, Whitener):
    """A `Whitener` whose members are Dask arrays.

    ``compute()`` gives the ordinary whitener. ``persist()`` keeps the fit, which is otherwise made
    again for each result that is computed on its own.
    """

    _: KW_ONLY
    _fits: Blocks
    _meta: Metadata
    _sources: dict[str | None, LazyFit]  # until it is persisted, by the name of the fitted array

    def __init__(self, fits: Blocks, meta: Metadata, sources: dict[str | None, LazyFit]) -> None:
        self._fill(_fits=fits, _meta=meta, _sources=sources, _k=meta.k, columns=meta.columns)
        self._fill(_factorization=None, _rotation=() if meta.ridge is None else None, _origin=())

    def _shown(self) -> dict[str, Any]:
        return {"p": self._meta.p, "batch": self._fits.batch_shape}

    rank = _member("rank", dtype=np.intp)
    count = _member("count")
    shrinkage = _member("shrinkage")
    log_det = _member("log_det")
    mean = _member("mean", "p")
    covariance = _member("covariance", "p", "p")
    singular_values = _member("singular_values", "k")

    def canonical_form(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        self._require_no_ridge("canonical_form")
        return self._map("canonical_form", "new", new, nan_policy, (self._k,))

    def from_canonical(self, w: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        self._require_no_ridge("from_canonical")
        return self._map("from_canonical", "w", w, nan_policy, (self._meta.p,))

    def whiten(
        self, new: Any, *, symmetric: bool = False, nan_policy: NanPolicy = "raise"
    ) -> Array:
        return self._map("whiten", "new", new, nan_policy, (self._meta.p,), symmetric=symmetric)

    def unwhiten(
        self, z: Any, *, symmetric: bool = False, nan_policy: NanPolicy = "raise"
    ) -> Array:
        return self._map("unwhiten", "z", z, nan_policy, (self._meta.p,), symmetric=symmetric)

    def squared_mahalanobis(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        return self._map("squared_mahalanobis", "new", new, nan_policy, ())

    def log_prob(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        return self._map("log_prob", "new", new, nan_policy, ())

    def centered_leverage(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        return self._map("centered_leverage", "new", new, nan_policy, ())

    def off_span(self, new: Any, *, nan_policy: NanPolicy = "raise") -> Array:
        return self._map("off_span", "new", new, nan_policy, (), bool)

    def _map(
        self,
        method: str,
        name: str,
        value: Any,
        nan_policy: NanPolicy,
        core_shape: Index,
        dtype: Any = None,
        **options: Any,
    ) -> Array:
        check_nan_policy(nan_policy)
        rows = receive_lazily(as_rows(value), name, self.columns if name == "new" else None)
        outline, width = shape_stub(rows, name), self._k if name == "w" else self._meta.p
        check_width(outline, name, width)
        given = blocks_of(rows, 1, rows=len(rows.shape) > 1)
        if is_dask(rows) and rows.name in self._sources:
            given = second_pass(self._sources[rows.name])
        blocks = {name: given, "Whitener": self._fits}
        task = partial(
            call_method, getattr(Whitener, method), "Whitener", nan_policy=nan_policy, **options
        )
        layout = Layout.of(blocks)
        grid = run(method, task, blocks, layout)
        return array_of(grid, layout.chunks, core_shape, dtype or working_type(HOST, outline))

    def _grid(self) -> Array:
        return self._fits.value

    def _from_grid(self, grid: Array) -> "LazyWhitener":
        return LazyWhitener(self._fits._replace(value=grid), self._meta, {})

    def _joiner(self) -> Callable[[Any], Whitener]:
        return _joined


def _joined(fits: Any, axis: int = 0) -> Whitener:
    """One whitener from nested lists of those of blocks."""
    if isinstance(fits, Whitener):
        return fits
    each = [_joined(inner, axis + 1) for inner in fits]
    if len(each) == 1:
        return each[0]
    return map_record(lambda *arrays: backend_of(arrays[0]).xp.concat(arrays, axis=axis), *each)
