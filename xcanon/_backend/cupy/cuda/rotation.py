"""Launches rotation.cu."""

from collections.abc import Iterator

import cupy
import numpy as np

from ...base import Limits, RowMap
from ...trees import Array, DType, Tree
from . import cholesky_qr
from .runtime import Kernels, empty
from .teams import TeamProgram, by_value, launch, stack, struct

HEADERS = ("tiles.cuh", *cholesky_qr.HEADERS, "reflections.cuh", "orientation.cuh")


def rotation_by_last_rows(
    x: Array, weights: Array | None, to_basis: RowMap, *others: Array, limits: Limits
) -> Tree:
    """The twin of `rotation_by_last_rows`, in one launch."""
    p, m = to_basis.matrix.shape[-2:]  # type: ignore[union-attr]
    kernels = PROGRAM.load_for(x, p) if p == m else None
    return kernels and _run(kernels, x, weights, to_basis, *others, limits=limits)


def _run(
    kernels: Kernels,
    x: Array,
    weights: Array | None,
    to_basis: RowMap,
    count: Array,
    length: Array,
    rank: Array,
    *,
    limits: Limits,
) -> Tree:
    sets, _, p = x.shape
    results = empty((sets, p, p), x.dtype), empty(sets, bool)
    ranks = stack(rank.astype(np.int64, copy=False)[:, None, None])
    given = stack(x), stack(weights), struct(*map(stack, to_basis)), stack(count), stack(length)
    thresholds = by_value(limits, x.dtype)
    launch(kernels, "rotation_by_last_rows", sets, *given, ranks, *x.shape, thresholds, *results)
    return results


def with_a_tie(dtype: DType, p: int) -> tuple[Array, Array, Array]:
    """For a probe: two data sets, of which the second has a tie; their Q and their W."""
    x = np.random.default_rng(0).standard_normal((2, 2 * p + 9, p)).astype(dtype) + 1
    x[1, -2] = x[1, -1]
    q = np.linalg.qr(x - x.mean(axis=1, keepdims=True, dtype=np.float64)).Q
    pivots = np.stack([q[0, ::-1][:p], q[1, ::-1][1 : p + 1]])
    rotation, triangle = np.linalg.qr(pivots.mT)
    return x, q, q @ rotation * np.sign(triangle.diagonal(0, 1, 2))[:, None]


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    p = width - 1
    _, q, w = with_a_tie(dtype, p)
    arrays = q, np.eye(p), np.full((1, 1), q.shape[1]), np.ones((1, p))
    rows, identity, count, length = (cupy.asarray(array.astype(dtype)) for array in arrays)
    given = rows, None, RowMap(matrix=identity), count, length, cupy.asarray([p, p])
    found = _run(kernels, *given, limits=cholesky_qr.probe_limits(dtype, 0.0))
    yield from zip(found, (q.mT @ w, False), strict=True)


PROGRAM = TeamProgram("rotation.cu", _probe, uses=HEADERS)
