"""Launches nearest.cu."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for, contiguous, empty

_THREADS = 128
_WARPS = 4096
"""Enough to fill a card."""


def nearest(x: Array, manifolds: Any) -> Array | None:
    """The twin of `nearest`, in at most three launches and with no synchronisation."""
    points = [manifolds.offsets] + ([manifolds.screen.centre] if manifolds.screen else [])
    if not x.size or max(map(len, points)) > 2:
        return None
    kernels = PROGRAM.load(x.dtype)
    return kernels and _run(kernels, cupy.ascontiguousarray(x), manifolds)


def _two_parts(parts: tuple[Array, ...]) -> list[Array | None]:
    return contiguous(*(*parts, None)[:2])


def _run(kernels: Kernels, x: Array, manifolds: Any) -> Array:
    (c, p, r), n, screen = manifolds.axes.shape[-3:], x.shape[-2], manifolds.screen
    sets, info = x.size // (n * p), np.finfo(x.dtype)
    whiten, axes, log_det = contiguous(manifolds.whiten, manifolds.axes, manifolds.log_det)
    labels, per_unit, metrics = empty(x.shape[:-1], np.int64), None, 0
    if whiten is not None:
        per_unit, metrics = empty(whiten.shape[:-1], x.dtype), whiten.shape[-3]
        blocks = blocks_for(per_unit.size, _THREADS)
        kernels.launch("row_lengths", blocks, _THREADS, whiten, per_unit.size, p, per_unit)
    if screen is not None:
        model = _two_parts(screen.centre) + contiguous(
            screen.stacked, screen.constant, screen.reach
        )
        rest = (per_unit, info.eps, info.smallest_normal, labels)
        blocks = sets * blocks_for(n, _THREADS)
        kernels.launch("by_one_product", blocks, _THREADS, x, n, p, c, r, *model, *rest)

    each = 2 * p + r + c
    warps = max(1, min(_WARPS, blocks_for(sets * n, 32), x.size // (4 * each)))
    sizes = (sets, n, p, c, r, metrics, screen is not None)
    model = [*_two_parts(manifolds.offsets), whiten, per_unit, axes, log_det]
    scratch = empty((warps, each), x.dtype)
    kernels.launch("by_residuals", warps, 32, x, *sizes, *model, info.eps, scratch, labels)
    return labels


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """Three lines in five dimensions, with and without the screen."""
    rng = np.random.default_rng(0)
    x, offsets, axes = (rng.standard_normal((rows, 5)) for rows in (12, 3, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    gaps = x[:, None] - offsets
    expected = np.argmin(np.vecdot(gaps, gaps) - np.vecdot(gaps, axes) ** 2, axis=1)
    feet = offsets - np.vecdot(offsets, axes)[:, None] * axes

    def send(array: Array) -> Array:
        return cupy.asarray(np.asarray(array, dtype))

    manifolds = SimpleNamespace(
        offsets=(send(offsets),), whiten=send([np.eye(5)]), axes=send(axes[..., None]), log_det=None
    )
    screen = SimpleNamespace(
        centre=(send(np.zeros((1, 5))),),
        stacked=send(np.concat([axes, 2 * feet])),
        constant=send(np.vecdot(feet, feet)),
        reach=send([np.linalg.norm(offsets, axis=1).max()]),
    )
    for manifolds.screen in (screen, None):
        yield _run(kernels, send(x), manifolds), expected


PROGRAM = Program("nearest.cu", _probe)
