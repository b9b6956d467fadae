"""The functions of a data set's own rows, on Dask arrays.

A block of whole data sets goes through the function itself. Chunks of rows take two passes: one
to fit, and one to map each chunk by that fit.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array, backend_of, is_dask, public
from ..._backend import dask as graphs
from ..._core.distances import distances
from ..._core.parts import split
from ..._geometry.whitener import Call, Whitener
from ..._inputs import block_position as place
from ..._inputs.arrays import Received, receive, receive_optional
from ..._inputs.checks import NanPolicy, check_rows, flatten_batch, mark
from ..._inputs.covariance import check_square, receive_covariance
from ..._inputs.datasets import DataSets
from ..._inputs.new_rows import check_width
from ..._inputs.tables import as_rows
from ..fit_summary import read_piece
from .blocks import (
    Blocks,
    Interval,
    Layout,
    array_of,
    blocks_of,
    receive_lazily,
    run,
    shape_stub,
    sizes_of,
)
from .fit import LazySets, fit_blocks, read_sets, second_pass

_PAIR_ROWS = 4096
"""The most rows along either side of a block of pairs."""


def _on_blocks(
    function: Callable[..., Any], arguments: dict[str, Any], blocks: dict[str, Blocks]
) -> Callable[..., Any]:
    """The function, with the arguments that are the same for every block."""
    return partial(function, **{key: arguments[key] for key in arguments.keys() - blocks.keys()})


def rank(function: Callable[..., Any], arguments: dict[str, Any]) -> Array:
    blocks, layout, _ = sets = read_sets(arguments, needs_variance=False)
    if not sets.whole:
        return array_of(
            fit_blocks(sets, needs_variance=False).whiteners.value,
            layout.chunks[:-1],
            (),
            np.intp,
            "rank",
        )
    grid = run("rank", _on_blocks(function, arguments, blocks), blocks, layout)
    return array_of(grid, layout.chunks[:-1], (), np.intp)


def by_row(function: Callable[..., Any], arguments: dict[str, Any]) -> Array:
    """`canonical_form`, `whiten` or `centered_leverage`."""
    name = function.__name__
    blocks, layout, meta = sets = read_sets(arguments, needs_variance=name == "whiten")
    if sets.whole:
        task = _on_blocks(function, arguments, blocks)
    else:
        fit = fit_blocks(sets, needs_variance=name == "whiten")
        blocks = {**blocks, "x": second_pass(fit), "whitener": fit.whiteners}
        options = {"symmetric": arguments["symmetric"]} if name == "whiten" else {}
        task = partial(_own_rows, name, arguments["nan_policy"], **options)
    core_shape = {"canonical_form": (meta.k,), "whiten": (meta.p,), "centered_leverage": ()}[name]
    return array_of(run(name, task, blocks, layout), layout.chunks, core_shape, meta.dtype)


def _read_fitted_rows(
    whitener: Whitener, x: Received, weights: Any, nan_policy: NanPolicy
) -> DataSets:
    """Fitted rows, read again to learn which of them are omitted or have no weight."""
    data = read_piece(x, weights, nan_policy=nan_policy)
    failed = flatten_batch(data.be, data.be.asarray(whitener.rank < 0), data.batch, 0)
    data.invalidate(failed)
    return data


@public
def _own_rows(
    name: str,
    nan_policy: NanPolicy,
    whitener: Whitener,
    x: Any,
    weights: Any = None,
    **options: Any,
) -> Array:
    x = receive(x, "x")
    data = _read_fitted_rows(whitener, x, weights, nan_policy)
    be, leverage = data.be, name == "centered_leverage"
    if leverage:  # the whitener's own would look for rows off the span, which these never are
        z, _ = _coordinates(whitener, x, "x", "omit")
    else:
        z = getattr(whitener, name)(x, nan_policy="omit", **options)
    z = data.without_absent(flatten_batch(be, z, data.batch, 2))
    return data.finish(be.squares(z) if leverage else z, per="row")


def _coordinates(
    whitener: Whitener, rows: Received, name: str, nan_policy: NanPolicy
) -> tuple[Array, Call]:
    """Rows in the fit's orthonormal basis, and the call that read them."""
    call = whitener._read(rows, name, nan_policy, allow_vector=False)
    return call.factorization.coordinates(call.be, call.rows), call


def by_pair(function: Callable[..., Any], arguments: dict[str, Any]) -> Array:
    """`projection`, `squared_distances` or `pairwise_mahalanobis`."""
    name, nan_policy = function.__name__, arguments["nan_policy"]
    fitted = arguments.get("covariance") is None
    scaled = name == "pairwise_mahalanobis"
    sets = read_sets(arguments, needs_variance=scaled and fitted, fitted=fitted)
    y, shared = _y_and_covariance(sets, arguments)
    own = {**sets.blocks, **shared}
    batch = Layout.of({**own, **y}).batch
    down = Layout(batch, _short_spans(sets.layout.rows))
    across = Layout(batch, _short_spans(Layout.of(y).rows)) if y else down
    assert down.rows and across.rows
    chunks = (*down.chunks, sizes_of(across.rows))

    if len(down.rows) == len(across.rows) == 1:
        # Each block is a call of its own, in which y is not cut with the rows of x.
        blocks = {**own, **{key: given._replace(rows=None) for key, given in y.items()}}
        grid = run(name, _on_blocks(function, arguments, blocks), blocks, down)
        return array_of(grid, down.chunks, chunks[-1], sets.meta.dtype)

    if fitted:
        shared = {"whitener": fit_blocks(sets, needs_variance=scaled).whiteners}
        left = run(name, partial(_whiten_own_chunk, scaled, nan_policy), {**own, **shared}, down)
        right = y and run(name, partial(_whiten_new_chunk, nan_policy), {**y, **shared}, across)
        root = scaled and not arguments["squared"]
        pair: Callable[..., Array] = partial(_between, name == "projection", root, not y)
    else:
        left = run(name, partial(_raw_chunk, nan_policy), own, down)
        right = y and run(name, _raw_queries, y, across)
        pair = partial(_with_covariance, _on_blocks(function, arguments, {**own, **y}), not y)
    return graphs.each_pair(pair, left, right if y else left, chunks, sets.meta.dtype)


def _y_and_covariance(
    sets: LazySets, arguments: dict[str, Any]
) -> tuple[dict[str, Blocks], dict[str, Blocks]]:
    """The blocks of `y` and of the covariance, each by its name if it was given."""
    meta, columns, y, shared = sets.meta, sets.meta.columns, {}, {}
    if (value := arguments.get("y")) is not None:
        value = receive_lazily(as_rows(value), "y", columns)
        check_rows(outline := shape_stub(value, "y"), "y")
        columns = columns or outline.columns
        check_width(outline, "y", meta.p)
        y["y"] = blocks_of(value, 1, rows=True)
        if y["y"].rows != value.shape[-2:-1] and len(Layout.of(y).rows or ()) == 1:
            y["y"] = blocks_of(graphs.unsplit(y["y"].value, 2), 1, rows=True)  # empty chunks
    if isinstance(value := arguments.get("covariance"), Whitener):
        *batch, _, p = value._as_covariance(
            *(arguments[key] for key in ("ridge", "rtol", "reg_covar"))
        ).mean.shape
        check_square(Received((np.broadcast_to(0.0, (p, p)),), (64,)), "covariance", meta.p)
        shared["covariance"] = Blocks(value, tuple((size,) for size in batch))
    elif value is not None:
        if not is_dask(value):
            value = receive_covariance(value, "covariance", columns)
        check_square(shape_stub(value, "covariance"), "covariance", meta.p)
        shared["covariance"] = blocks_of(value, 2)
    return y, shared


def _short_spans(spans: list[Interval] | None) -> list[Interval]:
    assert spans is not None
    return [
        (at, min(at + _PAIR_ROWS, stop))
        for start, stop in spans
        for at in range(start, max(stop, 1), _PAIR_ROWS)
    ]


class _WhitenedChunk(NamedTuple):
    """A chunk of rows, in the coordinates of the fit, to be paired with any other."""

    start: int
    z: Array  # (..., m, k)
    rounding_bound: Array  # (...)
    apart: Array  # (..., m): rows at distance inf from all others
    unknown: Array  # (..., m)


@public
def _whiten_own_chunk(
    scaled: bool, nan_policy: NanPolicy, whitener: Whitener, x: Any, weights: Any = None
) -> _WhitenedChunk:
    x = receive(x, "x")
    data = _read_fitted_rows(whitener, x, weights, nan_policy)
    be, (z, call) = data.be, _coordinates(whitener, x, "x", "omit")
    rows, fitted = data.x.shape[:2], call.factorization
    absent = be.full(rows, False) if data.weights is None else data.weights[:, :, 0] == 0
    absent, unknown = map(data.unflatten, (absent, be.full(rows, False) | data.unknown_rows()))
    z = mark(be, z * be.xp.sqrt(fitted.count - 1) if scaled else z, absent, 0.0)
    return _WhitenedChunk(place.of_row("x", 0), z, fitted.rounding_bound(be), absent, unknown)


@public
def _whiten_new_chunk(nan_policy: NanPolicy, whitener: Whitener, y: Any) -> _WhitenedChunk:
    y, like = receive(y, "y"), whitener.count
    # In the dtype of x, but with a width for each column, so that its own rounding is not lost.
    bits = y.bits * (y.shape[-1] // len(y.bits))
    y = y._replace(parts=split(backend_of(y.parts[0]), y.parts, like.dtype), bits=bits)
    z, call = _coordinates(whitener, y, "y", nan_policy)
    z = z * call.be.xp.sqrt(call.factorization.count - 1)
    return _WhitenedChunk(0, z, None, whitener.off_span(y, nan_policy="omit"), call.new.bad)


def _between(products: bool, root: bool, same: bool, a: _WhitenedChunk, b: _WhitenedChunk) -> Array:
    if same and a.start > b.start:  # so that the whole is exactly symmetric
        return _between(products, root, same, b, a).mT
    be = backend_of(a.z)
    with be.context():
        if products:
            result = a.z @ (a if a.start == b.start else b).z.mT
        else:
            batch = np.broadcast_shapes(a.z.shape[:-2], b.z.shape[:-2])
            left, right = (flatten_batch(be, side.z, batch, 2) for side in (a, b))
            result = distances(
                be, left, right, flatten_batch(be, a.rounding_bound, batch, 0), root=root
            )
            result = be.xp.reshape(result, (*batch, *result.shape[1:]))
            apart = a.apart[..., :, None] | b.apart[..., None, :]
            if same and a.start == b.start:
                apart = apart & ~be.eye(result.shape[-1], bool)
            result = mark(be, result, apart, math.inf)
        return mark(be, result, a.unknown[..., :, None] | b.unknown[..., None, :])


class _RawChunk(NamedTuple):
    """A chunk of rows as it came, for a metric that was given."""

    corner: place.Corner
    rows: Received
    weights: Received | None = None
    covariance: Any = None


@public
def _raw_chunk(nan_policy: NanPolicy, x: Any, covariance: Any, weights: Any = None) -> _RawChunk:
    x, weights = receive(x, "x"), receive_optional(weights, "weights")
    read_piece(x, weights, nan_policy=nan_policy)
    return _RawChunk(place.corner(), x, weights, covariance)


def _raw_queries(y: Any) -> _RawChunk:
    return _RawChunk(place.corner(), receive(y, "y"))


def _with_covariance(
    function: Callable[..., Array], same: bool, a: _RawChunk, b: _RawChunk
) -> Array:
    if same and a.corner.rows["x"] > b.corner.rows["x"]:
        return _with_covariance(function, same, b, a).mT
    function = partial(function, covariance=a.covariance)
    with place.in_block(a.corner._replace(rows={**a.corner.rows, **b.corner.rows})):
        if not same:
            return function(x=a.rows, y=b.rows, weights=a.weights)
        if a.corner == b.corner:
            return function(x=a.rows, weights=a.weights)
        # As `y`, the second chunk would have no weights, nor so any absent rows.
        weights = a.weights and b.weights and _end_to_end(a.weights, b.weights, -1)
        m = a.rows.shape[-2]
        return function(x=_end_to_end(a.rows, b.rows, -2), weights=weights)[..., :m, m:] * 1


def _end_to_end(a: Received, b: Received, axis: int) -> Received:
    xp = backend_of(a.parts[0]).xp
    pairs = zip(a.parts, b.parts, strict=True)
    return a._replace(parts=tuple(xp.concat(pair, axis=axis) for pair in pairs))
