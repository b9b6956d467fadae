"""Launches cholesky_qr.cu."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from ...base import Limits, RowMap
from ...trees import Array, DType, Tree
from . import moments
from .runtime import Kernels, empty
from .teams import TeamProgram, by_value, launch, stack, struct

HEADERS = ("triangles.cuh", "passes.cuh")


def diagonal_of(ridge: Any, dtype: DType) -> Any:
    """The kernels' `Diagonal`, for the core's or None."""
    terms = ridge or (None, None)
    return struct(*(stack(term if term is None else cupy.asarray(term, dtype)) for term in terms))


def probe_limits(dtype: DType, one_pass: float) -> Limits:
    """Thresholds for a probe, whose data are far from all of them but `one_pass`."""
    eps = float(np.finfo(dtype).eps)
    return Limits(one_pass, 16.0, 0.0, eps, eps, 16 * eps, 0.25, 1024.0, eps, 32)


def first_pass(gram: Array, *others: Tree, limits: Limits) -> Tree:
    """The twin of `first_pass`, in one launch."""
    kernels = PROGRAM.load_for(gram, gram.shape[-1])
    return kernels and _first_pass(kernels, gram, others[:3], others[3], limits)


def _first_pass(kernels: Kernels, gram: Array, location: Tree, ridge: Any, limits: Limits) -> Tree:
    sets, p, _ = gram.shape
    results = [empty((sets, rows, p), gram.dtype) for rows in (p, p, 1)]
    results += [empty(sets, bool) for _ in range(2)]
    _launch(kernels, "first_pass", gram, location, ridge, limits, results)
    return tuple(results)


def second_pass(sample: Any, first: Any, *flags: Array, limits: Limits, mask: bool) -> Tree:
    """The twin of `second_pass`. The device reads the flags, so the host need not wait for them."""
    x, weights, ridge, known, codes = sample
    results = first.loadings, first.transform, first.length, *flags
    kernels = PROGRAM.load_for(x, x.shape[2])
    if mask or kernels is None or not all(result.flags.c_contiguous for result in results):
        return None
    centre = first if codes is None else known
    to_basis = RowMap(centre.shift, None, centre.mean, first.transform)
    options = {"groups": centre.shift.shape[1], "pooled": True, "only": "gram", "wanted": flags[0]}
    if (found := moments.mapped_moments(x, None, weights, codes, to_basis, **options)) is None:
        return None
    location = first.count, first.shift, first.mean
    _launch(kernels, "second_pass", found[1][:, 0, 0], location, ridge, limits, results)
    return first.transform, first.loadings, flags[1]


def _launch(
    kernels: Kernels, name: str, gram: Array, location: Tree, ridge: Any, limits: Limits, out: Tree
) -> None:
    sets, p, _ = gram.shape
    given = stack(gram), struct(*map(stack, location)), diagonal_of(ridge, gram.dtype)
    launch(kernels, name, sets, *given, sets, p, by_value(limits, gram.dtype), *out)


def _probe(kernels: Kernels, dtype: DType, width: int) -> Iterator[tuple[Array, Array]]:
    """The second pass is handed a Gram matrix that is well off I, so that its effect shows."""
    p = width - 1
    rows = np.random.default_rng(0).standard_normal((2, 4 * width, p)).astype(dtype)
    gram, nearly_identity = rows.mT @ rows, (np.eye(p) + 0.25 / p).astype(dtype)
    upper = np.linalg.cholesky(gram).mT
    zeros = cupy.asarray(np.zeros((1, 1, 1), dtype))
    job = (zeros, zeros, zeros), None, probe_limits(dtype, 0.0)

    results = _first_pass(kernels, cupy.asarray(gram), *job)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    yield from zip(results, (upper, np.linalg.inv(upper), lengths, True, False), strict=True)
    _launch(kernels, "second_pass", cupy.asarray(np.stack([nearly_identity] * 2)), *job, results)
    upper = np.linalg.cholesky(nearly_identity).mT @ upper
    yield from zip(results, (upper, np.linalg.inv(upper), lengths, True, False), strict=True)


PROGRAM = TeamProgram("cholesky_qr.cu", _probe, uses=HEADERS)
