"""Launches cholesky_qr.cu, which gives a basis, its leverages or its factors."""

from collections.abc import Iterator

import cupy
import numpy as np

from ...base import Limits
from ...trees import Array, DType
from .runtime import Kernels, Program, blocks_for

FACTORS = ("shift", "mean", "length", "transform", "loadings")
_RESULTS = ("basis", "leverage", *FACTORS, "rotation")

_THREADS = 64
_LANES = 2**18
"""Enough threads to fill a card."""
_SHORTEST_SHARE, _LONGEST_SHARE = 2**11, 2**15
"""Rows for one team: enough to dwarf its p x p sums, and few enough to sum in the data's dtype."""


def cholesky_qr(
    x: Array, limits: Limits, wanted: tuple[str, ...], *, orient: bool, gain: float = 1.0
) -> tuple[Array, ...] | None:
    """The `wanted` results, then flags for the data sets that need the fallback.

    It takes one launch, or five for long data sets, and no synchronisation.
    """
    width = next((width for width in PROGRAM.widths if width >= x.shape[-1]), None)
    kernels = None if width is None else PROGRAM.load(x.dtype, width)
    if width is None or kernels is None:
        return None
    sets, n, _ = x.shape
    slots = min(blocks_for(_LANES, width * sets), n // _SHORTEST_SHARE)
    slots = max(slots, blocks_for(n, _LONGEST_SHARE))
    return _run(kernels, width, slots, cupy.ascontiguousarray(x), limits, wanted, orient, gain)


def _run(
    kernels: Kernels,
    width: int,
    slots: int,
    x: Array,
    limits: Limits,
    wanted: tuple[str, ...],
    orient: bool,
    gain: float,
) -> tuple[Array, ...]:
    sets, n, p = x.shape
    shapes = {"basis": (n, p), "leverage": (n, 1)} | dict.fromkeys(FACTORS[:3], (1, p))
    results = {name: cupy.empty((sets, *shapes.get(name, (p, p))), x.dtype) for name in wanted}
    needs_fallback = cupy.empty(sets, bool)
    # CuPy passes a host array of one element by value, here as the kernel's `Limits`.
    rules = np.array([(*limits, gain)], [(name, x.dtype) for name in (*limits._fields, "gain")])
    moments: list[Array | None] = [None, None]

    def launch(slots: int, partial: Array | None, results: dict[str, Array]) -> None:
        blocks = blocks_for(sets * slots * width, _THREADS)
        arrays = (*moments, partial, needs_fallback, *map(results.get, _RESULTS))
        kernels.launch("cholesky_qr", blocks, _THREADS, x, *x.shape, slots, rules, orient, *arrays)

    if slots > 1:
        partial = cupy.empty((sets, slots, p + 1, p), np.float64)
        for which in range(2):
            launch(slots, partial, {})
            moments[which] = partial.sum(axis=1)
    launch(1 if "transform" in wanted else slots, None, results)
    return (*results.values(), needs_fallback)


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """Two data sets, of which one has a tie, by one pass and by two, whole and in shares."""
    p = width - 1
    x = np.random.default_rng(0).standard_normal((2, 2 * p + 9, p)).astype(dtype) + 1
    x[1, -2] = x[1, -1]
    y = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    q, r = np.linalg.qr(y)
    pivots = np.stack([q[0, ::-1][:p], q[1, ::-1][1 : p + 1]])
    rotation, triangle = np.linalg.qr(pivots.mT)
    w = q @ rotation * np.sign(triangle.diagonal(0, 1, 2))[:, None]
    eps = float(np.finfo(dtype).eps)
    for slots, one_pass in ((1, np.inf), (1, 0.0), (2, 0.0)):
        limits = Limits(one_pass, 16.0, 0.0, eps, eps, 16 * eps, 0.25, 1024.0)
        job = (kernels, width, slots, cupy.asarray(x), limits)
        basis, needs_fallback = _run(*job, ("basis",), True, 1.0)
        yield from ((basis, w), (needs_fallback, False))
    yield _run(*job, ("leverage",), False, 1.0)[0], np.sum(q * q, axis=2, keepdims=True)
    *_, transform, loadings, rotation, _ = _run(*job, (*FACTORS, "rotation"), True, 1.0)
    yield loadings, r * np.sign(r.diagonal(0, 1, 2))[:, :, None]
    yield transform @ rotation, np.linalg.pinv(y) @ w


PROGRAM = Program("cholesky_qr.cu", _probe, widths=(4, 8, 16, 32))
