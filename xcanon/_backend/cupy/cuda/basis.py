"""Launches basis.cu, which fuses the steps for short data sets.

Taken in turn, the steps read the rows twice and pass ten p x p matrices through memory: at 32 x 4
and at 100 x 16, over twice the traffic. They also hold up to four such matrices for each data set.
"""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from ...base import Limits
from ...trees import Array, DType, Tree
from . import cholesky_qr, rotation
from .moments import SHORT
from .runtime import Kernels, empty
from .teams import TeamProgram, by_value, launch, stack


def basis(x: Array, weights: Array | None, ridge: Any, *, same_bits: bool, **options: Any) -> Tree:
    """The fused steps of `basis`. Equal rows get equal bits, and rows of no weight get 0."""
    shrinks = ridge is not None and isinstance(ridge[0], tuple)
    if x.shape[1] > SHORT or shrinks:
        return None
    kernels = PROGRAM.load_for(x, x.shape[2])
    return kernels and _run(kernels, x, weights, ridge, **options)


def _run(
    kernels: Kernels,
    x: Array,
    weights: Array | None,
    ridge: Any,
    *,
    limits: Limits,
    gain: float | None = 1.0,
    orient: bool = False,
    lengths: bool = False,
) -> Tree:
    sets, n, p = x.shape
    results = empty((sets, n, 1 if lengths else p), x.dtype), empty(sets, bool)
    given = stack(x), stack(weights), cholesky_qr.diagonal_of(ridge, x.dtype)
    options = by_value(limits, x.dtype), orient, lengths, x.dtype.type(gain or 0)
    launch(kernels, "basis", sets, *given, sets, n, p, *options, *results)
    return results


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """By one pass and by two."""
    x, q, w = rotation.with_a_tie(dtype, width - 1)
    given = kernels, cupy.asarray(x), None, None
    for one_pass in (np.inf, 0.0):
        limits = cholesky_qr.probe_limits(dtype, one_pass)
        yield from zip(_run(*given, limits=limits, orient=True), (w, False), strict=True)
    yield _run(*given, limits=limits, lengths=True)[0], np.vecdot(q, q)[:, :, None]


PROGRAM = TeamProgram("basis.cu", _probe, uses=rotation.HEADERS)
