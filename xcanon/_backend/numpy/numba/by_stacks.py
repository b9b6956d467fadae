"""Runs the kernels of the small algebra on stacks of matrices."""

import numpy as np

from ...base import Limits, RowMap
from ...trees import Array, DType, Tree
from . import jacobi, triangles
from .lanes import LINE
from .work import as_input, in_threads, padded, padded_size, vectors


def _flat(stack: Array) -> Array:
    return stack.reshape(-1, *stack.shape[-2:])


def _part(arrays: tuple[Array, ...], own: slice) -> tuple[Array, ...]:
    return tuple(array[own] for array in arrays)


def _table(p: int, dtype: DType) -> Array:
    """Two squares side by side."""
    return padded(padded_size(p, dtype), 2 * padded_size(p, dtype), dtype)


def _cost(p: int) -> int:
    """Of a factorisation, in numbers that a pass over rows would read in that time."""
    return (p + 8) ** 2 * (1 + p // 32)


def _invert(matrix: Array, factorise: bool) -> tuple[Array, Array]:
    stack, p = _flat(matrix), matrix.shape[-1]
    inverse = np.empty(stack.shape, stack.dtype)
    upper = np.empty_like(inverse) if factorise else inverse

    def task(own: slice) -> None:
        triangles.invert((stack[own],), upper[own], inverse[own], factorise, _table(p, stack.dtype))

    in_threads(task, len(stack), _cost(p))
    return upper.reshape(matrix.shape), inverse.reshape(matrix.shape)


def cholesky(gram: Array) -> tuple[Array, Array]:
    return _invert(gram, True)


def invert_upper(upper: Array) -> Array:
    return _invert(upper, False)[1]


def first_pass(
    gram: Array, count: Array, shift: Array, mean: Array, diagonal: Tree, *, limits: Limits
) -> Tree:
    (b, p, _), dtype, (ridge, reg_covar) = gram.shape, gram.dtype, diagonal or (None, None)
    given = [(count, 1), (shift, p), (mean, p), (ridge, 1), (reg_covar, p)]
    inputs = gram, *(as_input(array, (b, 1, size), dtype) for array, size in given)
    factors = (np.empty((b, rows, p), dtype) for rows in (p, p, 1))
    results = *factors, np.empty(b, bool), np.empty(b, bool)

    def task(own: slice) -> None:
        small = p if p <= triangles.MOST_IN_LANES else 1
        lanes = vectors(small, small, dtype), vectors(small, small + 1, dtype)
        work = _table(p, dtype), padded(3, p, dtype), padded(p, p, dtype), *lanes
        triangles.first_pass(_part(inputs, own), _part(results, own), limits, work)

    in_threads(task, b, _cost(p))
    return results


def rotation_by_last_rows(
    x: Array,
    weights: Array | None,
    row_map: RowMap,
    count: Array,
    length: Array,
    rank: Array,
    *,
    limits: Limits,
) -> Tree:
    shift, scale, mean, transform, _ = row_map
    assert transform is not None
    (b, n, p), m, dtype = x.shape, transform.shape[-1], x.dtype
    columns = shift, as_input(scale, (b, 1, p), dtype, 1), mean, count, length
    weights = as_input(weights, (b, n, 1), dtype, 1)[:, :, 0]
    inputs = x, weights, *columns, transform, as_input(rank, (b,), np.intp)
    results = np.empty((b, m, m), dtype), np.empty(b, bool)

    def task(own: slice) -> None:
        y, z, t = (padded(*shape, dtype) for shape in [(m + 3, p), (m + 3, m), (p, m)])
        work = _table(m, dtype), np.empty(m), y, z, t, np.zeros((m + 1, m), dtype)
        triangles.rotation_by_last_rows(_part(inputs, own), _part(results, own), limits, work)

    in_threads(task, b, 3 * _cost(p))
    return results


def qr_r(matrix: Array) -> Array:
    """Like NumPy's, it works in float64."""
    stack, (n, p) = _flat(matrix), matrix.shape[-2:]
    out = np.empty((len(stack), min(n, p), p), stack.dtype)

    def task(own: slice) -> None:
        work = padded(n, p, np.float64, spare=1), np.zeros((min(n, p) + 1, n))
        triangles.qr_r((stack[own],), out[own], *work)

    in_threads(task, len(stack), (n + 8) * (p + 8) * (1 + min(n, p) // 16))
    return out.reshape(*matrix.shape[:-2], *out.shape[1:])


def _spectra(matrix: Array, *, symmetric: bool, with_vectors: bool) -> tuple[Array, Array]:
    """Like NumPy's, it works in float64, but stops at the precision of the results."""
    stack, (n, p), dtype = _flat(matrix), matrix.shape[-2:], matrix.dtype
    extra, eps = p if with_vectors else 0, min(float(np.finfo(dtype).eps), 1e-9)
    results = np.empty((len(stack), p), dtype), np.empty((len(stack), p, extra), dtype)

    def task(own: slice) -> None:
        work = vectors(p, n + extra, np.float64), vectors(1, p, np.float64), np.empty(LINE // 8)
        jacobi.spectra((stack[own],), _part(results, own), symmetric, eps, work)

    in_threads(task, len(stack), (n + extra + 16) * p * p, LINE // 8)
    values, axes = (own.reshape(*matrix.shape[:-2], *own.shape[1:]) for own in results)
    return values, axes


def eigh(symmetric: Array) -> tuple[Array, Array]:
    return _spectra(symmetric, symmetric=True, with_vectors=True)


def svd(matrix: Array) -> tuple[Array, Array] | None:
    if matrix.shape[-2] < matrix.shape[-1]:
        return None
    return _spectra(matrix, symmetric=False, with_vectors=True)


def singular_values(matrix: Array) -> Array:
    tall = matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT
    return _spectra(tall, symmetric=False, with_vectors=False)[0]
