"""Cholesky QR of many small data sets without Numba: the twin of the core's fast path.

LAPACK would be called once for each p x p matrix. Here the batch axis comes last instead, so that
each step of a factorisation is one operation on long vectors. Matrices are ``(p, p, sets)``.
"""

import numpy as np

from ..base import Limits
from ..trees import Array
from .threads import run_tasks

_LEAST_SETS = 256
"""In one thread's task, so that an operation on its vectors takes longer than the call."""

_BLOCK = 2**19
"""Numbers in one thread's task."""

_RUN = 128
"""Rows summed in one product: equal rows all round the same way."""


def suits(x: Array) -> bool:
    """Whether the data sets are many and small enough for this route to be the faster."""
    sets, n, p = x.shape
    return sets >= 8 * p and n <= 1024 and p <= 16 and n * p <= 2**13


def suits_stack(stack: Array) -> bool:
    """The same for square matrices."""
    return stack.ndim == 3 and len(stack) >= 16 * stack.shape[2] and stack.shape[2] <= 32


def cholesky(gram: Array) -> tuple[Array, Array]:
    """`Backend.cholesky`."""
    upper, inverse, p = np.empty_like(gram), np.empty_like(gram), gram.shape[2]
    tasks = -(-len(gram) // max(_BLOCK // (8 * p * p), _LEAST_SETS))

    def task(index: int) -> None:
        span = slice(len(gram) * index // tasks, len(gram) * (index + 1) // tasks)
        own = _batch_last(gram[span])
        inverse[span] = _inverse_factor(own).transpose(2, 0, 1)
        own[np.tri(p, k=-1, dtype=bool)] = 0
        upper[span] = own.transpose(2, 0, 1)

    run_tasks(task, tasks)
    return upper, inverse


def basis(x: Array, limits: Limits, *, orient: bool, gain: float) -> tuple[Array, Array]:
    """The kernel of `_core.basis`, without `same_bits`."""
    sets, n, p = x.shape
    out, needs_fallback = np.empty(x.shape, x.dtype), np.empty(sets, bool)
    tasks = -(-sets // max(_BLOCK // (n * p), _LEAST_SETS))

    def task(index: int) -> None:
        span = slice(sets * index // tasks, sets * (index + 1) // tasks)
        needs_fallback[span] = _block(x[span], out[span], limits, orient, gain)

    run_tasks(task, tasks)
    return out, needs_fallback


def _block(x: Array, out: Array, limits: Limits, orient: bool, gain: float) -> Array:
    _, n, p = x.shape
    shift, y = _centre(x)
    mean, y = _centre(y)
    gram = _gram(y, out)
    squares = gram.diagonal().T.copy()
    whole = squares + n * (shift + mean).T ** 2
    noise = (limits.rtol * np.sqrt(squares) + limits.rounding * np.sqrt(whole)) ** 2
    transform = _inverse_factor(gram)
    sizes = np.einsum("abs,abs->as", transform, transform)
    accepted = (_dot(noise, sizes) < 1) & (squares.min(axis=0) > limits.floor)

    again = accepted & (_dot(squares, sizes) - (p - 2) > limits.one_pass)
    if again.any():  # CholeskyQR2, of the whole block so that no data set changes another's bits
        first = _batch_first(transform)
        gram = _gram(y @ first, out)
        error = gram - np.eye(p, dtype=x.dtype)[:, :, None]
        second = _batch_last(first @ _batch_first(_inverse_factor(gram)))
        transform = np.where(again, second, transform)
        sizes = np.einsum("abs,abs->as", transform, transform)
        orthonormal = np.einsum("abs,abs->s", error, error) < 0.25
        accepted &= ~again | (orthonormal & (_dot(noise, sizes) < 1))

    matrix = _batch_first(transform)
    if orient:
        last = _batch_last((y[:, n - p :] @ matrix)[:, ::-1].mT)
        far = _dot(squares, sizes) / p * np.einsum("cjs,cjs->js", last, last)
        rounding = limits.tie**2 * np.maximum(_dot(whole, sizes) / n, far)
        rotated, ratios = _rotate(last, transform)
        accepted &= (
            np.einsum("ijs,ijs,is->js", ratios, ratios, rounding).max(axis=0) * limits.clear < 1
        )
        matrix = _batch_first(rotated)
    np.matmul(y, matrix if gain == 1 else matrix * gain, out=out)
    return ~accepted


def _dot(left: Array, right: Array) -> Array:
    return np.einsum("as,as->s", left, right)


def _batch_last(stack: Array) -> Array:
    return stack.transpose(1, 2, 0).copy()


def _batch_first(stack: Array) -> Array:
    return stack.transpose(2, 0, 1).copy()


def _runs(n: int) -> list[slice]:
    return [slice(at, at + _RUN) for at in range(0, n, _RUN)]


def _centre(x: Array) -> tuple[Array, Array]:
    """The means ``(sets, p)`` and the centred rows. Broadcasting over short rows would be slow."""
    n = x.shape[1]
    shares = np.full(n, 1 / n, x.dtype)
    mean: Array = sum(shares[run] @ x[:, run] for run in _runs(n))
    return mean, x - np.repeat(mean, n, axis=0).reshape(x.shape)


def _gram(y: Array, work: Array) -> Array:
    """NumPy's route for the product of an array with itself is slow, so one side is a copy."""
    work[...] = y
    return _batch_last(sum(work[:, run].mT @ y[:, run] for run in _runs(y.shape[1])))


def _inverse_factor(gram: Array) -> Array:
    """The inverse of the upper Cholesky factor. `gram` is overwritten."""
    for j in range(len(gram)):
        row = gram[j, j:]
        row -= np.einsum("ks,kjs->js", gram[:j, j], gram[:j, j:])
        row /= np.sqrt(row[0])
    return _invert_upper(gram)


def _invert_upper(upper: Array) -> Array:
    inverse = np.zeros_like(upper)
    for i in reversed(range(len(upper))):
        inverse[i, i] = pivot = 1 / upper[i, i]
        rest = slice(i + 1, None)
        inverse[i, rest] = np.einsum("ks,kjs->js", upper[i, rest], inverse[rest, rest]) * -pivot
    return inverse


def _rotate(pivots: Array, transform: Array) -> tuple[Array, Array]:
    """Householder QR of `pivots`: the transform times Q, and the inverse of R."""
    p = len(pivots)
    table = np.concatenate([pivots, transform.transpose(1, 0, 2)], axis=1)
    for j in range(p):
        vector, rest = table[j:, j], table[j:, j + 1 :]
        norm = np.copysign(np.sqrt(_dot(vector, vector)), vector[0])
        vector[0] += norm
        along = np.einsum("cs,cks->ks", vector, rest) / (norm * vector[0])
        rest -= vector[:, None] * along
        rest[0] *= -np.sign(norm)
        vector[0] = np.abs(norm)
    return table[:, p:].transpose(1, 0, 2), _invert_upper(table[:, :p])
