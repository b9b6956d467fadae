"""NumPy's kernels, and which jobs each is worth. Numba is loaded by the first that needs it."""

import itertools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from ..base import Limits, RowMap
from ..trees import Array, Tree
from . import batch_last, small
from .threads import run_tasks

_WORTH_A_KERNEL = 2**16
"""Smaller jobs take about a millisecond without Numba, and so never wait for it to load."""

MOST_VARIABLES = 768
"""With more, BLAS's products are the faster."""

KERNELS: dict[str, Callable[..., Tree]] = {}


def _in_numba(module: str, name: str, work: Callable[..., int]) -> Callable[..., Tree]:
    """Register a Numba kernel. `work` gives the size of a job, or 0 for one to leave."""

    def kernel(be: Any, *arrays: Tree, **options: Any) -> Tree:
        if not be.has_numba or work(*arrays, **options) < _WORTH_A_KERNEL:
            return None
        return getattr(import_module(f"{__package__}.numba.{module}"), name)(*arrays, **options)

    KERNELS[name] = kernel
    return kernel


def _work_of_rows(x: Array, *others: Tree, **options: Any) -> int:
    return x.size if x.shape[-1] <= MOST_VARIABLES else 0


def _work_of_groups(x: Array, weights: Array | None, codes: Array, c: int) -> int:
    shared = len(x) < max(len(codes), 1 if weights is None else len(weights))
    return 0 if shared else _work_of_rows(x)


def _work_of_moments(x: Array, beside: Array | None, *others: Tree, **_: Any) -> int:
    p = x.shape[-1] + (0 if beside is None else beside.shape[-1])
    return 0 if p > MOST_VARIABLES else math.prod(x.shape[:2]) * p


def _work_of_product(x: Array, row_map: RowMap, **options: Any) -> int:
    (n, p), matrix = x.shape[-2:], row_map.matrix
    if matrix is None:
        return _work_of_rows(x)
    if x.size == 0 or not 0 < max(p, matrix.shape[-1]) <= MOST_VARIABLES or matrix.size == 0:
        return 0
    if matrix.size == p * matrix.shape[-1] and x.size < 4 * p * p:
        return 0  # too few rows to repay the copy of one large matrix
    return max(x.size, matrix.size // p * min(n, p))


def _work_of_triangle(x: Array, row_map: RowMap) -> int:
    (_, n, p), matrix = x.shape, row_map.matrix
    square = matrix is None or matrix.shape[-1] == p
    return _work_of_rows(x) // 8 if square and 8 <= p < n / 16 and n >= 512 else 0


def _work_of_stack(largest: int) -> Callable[..., int]:
    """The work on several matrices, none with a side over `largest`."""

    def work(stack: Array, *others: Tree, **options: Any) -> int:
        *batch, n, p = stack.shape
        count = math.prod(batch)
        return (
            count * (n + 8) * (p + 8) if count > 1 and 0 < min(n, p) <= max(n, p) <= largest else 0
        )

    return work


def _work_of_spectra(stack: Array) -> int:
    """Jacobi's method takes more steps than LAPACK's, but on several matrices at once."""
    return 4 * _work_of_stack(256)(stack) if min(stack.shape[-2:]) <= 32 and stack.ndim > 2 else 0


def _work_of_qr(stack: Array) -> int:
    n, p = stack.shape[-2:]
    return stack.size * n // 256 if 64 <= n <= p else _work_of_stack(256)(stack)


def _work_of_rotation(
    x: Array, weights: Array | None, row_map: RowMap, *others: Tree, **_: Any
) -> int:
    return _work_of_stack(MOST_VARIABLES)(row_map.matrix)


def _work_of_screen(x: tuple[Array, ...], screen: Any, *others: Tree, **options: Any) -> int:
    """With more variables, BLAS's products are the faster. A vector holds up to 16 rows."""
    n, p = x[0].shape[-2:]
    return x[0].size if len(x) == 1 and len(screen.centre) <= 2 and n >= 16 and p <= 96 else 0


def _work_of_tail(law: str, x: Array, *others: Tree) -> int:
    """With both parameters large, the kernel's density would lose digits."""
    if law not in ("beta", "f") or 8 * np.size(x) < _WORTH_A_KERNEL:
        return 0
    return 8 * x.size if not np.any(np.minimum(*others[:2]) > 500) else 0


_in_numba("tails", "log_tail", _work_of_tail)
_in_numba("pursuit", "pursue", lambda z, *_, **__: 16 * z.size)
_in_numba("by_rows", "part_moments", _work_of_moments)
_in_numba("by_rows", "mapped_moments", _work_of_moments)
_in_numba(
    "beside", "products_with_shared", lambda x, _, columns: x.size if columns.shape[1] <= 16 else 0
)
_in_numba("by_rows", "mapped_rows", _work_of_product)
_in_numba("by_rows", "centred_in_groups", _work_of_groups)
_in_numba("by_rows", "rows_within", _work_of_rows)
_in_numba("windows", "window_moments", lambda x, weights: _work_of_rows(x) * x.shape[-1])
_in_numba("by_rows", "block_triangles", _work_of_triangle)
_in_numba("by_stacks", "first_pass", _work_of_stack(MOST_VARIABLES))
_in_numba("by_stacks", "rotation_by_last_rows", _work_of_rotation)
_in_numba("by_stacks", "cholesky", _work_of_stack(MOST_VARIABLES))
_in_numba("by_stacks", "invert_upper", _work_of_stack(MOST_VARIABLES))
_in_numba("by_stacks", "qr_r", _work_of_qr)
for _name in ("eigh", "svd", "singular_values"):
    _in_numba("by_stacks", _name, _work_of_spectra)
for _name in ("screen_distances", "screen_nearest", "screen_nearest_class"):
    _in_numba("screen", _name, _work_of_screen)
# An iteration calls it tens of times.
_in_numba("spatial", "spatial_ranks", lambda x, *_: x.size * x.shape[1])
_numba_basis = _in_numba("by_rows", "basis", _work_of_rows)
_numba_distances = _in_numba(
    "by_rows", "distances", lambda a, b, *_, **__: a.size * b.shape[1] // 16
)


def _basis(
    be: Any, x: Array, weights: Any, ridge: Any, *, limits: Limits, same_bits: bool, **options: Any
) -> Tree:
    """All steps at once, where that is well ahead of taking them in turn."""
    if weights is not None or ridge is not None:
        return None
    lengths = options.pop("lengths")
    found: Tree
    if x.size <= small.MOST_NUMBERS:
        found = small.basis(x, limits, **options)
    elif be.has_numba and x.size >= _WORTH_A_KERNEL:
        found = None if lengths else _numba_basis(be, x, limits, **options)
    else:
        found = not same_bits and batch_last.suits(x) and batch_last.basis(x, limits, **options)
    return (be.squares(found[0])[:, :, None], found[1]) if found and lengths else found or None


def _distances(be: Any, a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool) -> Array:
    """Numba's, or else SciPy's."""
    if (found := _numba_distances(be, a, b, slack_a, slack_b, root=root)) is not None:
        return found
    work = a.size * b.shape[1]
    if work < 16 * _WORTH_A_KERNEL or work < len(a) * 2**12:
        return None
    from scipy.spatial.distance import cdist

    out = np.empty((len(a), a.shape[1], b.shape[1]), a.dtype)
    step = max(1, 2**18 // b.shape[1])
    shares = list(itertools.product(range(len(a)), range(0, a.shape[1], step)))

    def task(index: int) -> None:
        at, top = shares[index]
        rows = slice(top, top + step)
        total = cdist(a[at, rows], b[at], "sqeuclidean")
        bound = np.fmax.reduce(slack_a[at, rows]) + np.fmax.reduce(slack_b[at])
        i, j = np.divmod(np.flatnonzero(total < bound), total.shape[1])
        total[i, j] *= total[i, j] >= slack_a[at, top + i] + slack_b[at, j]
        out[at, rows] = np.sqrt(total) if root else total

    run_tasks(task, len(shares))
    return out


KERNELS.update(basis=_basis, distances=_distances)
