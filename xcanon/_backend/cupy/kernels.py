"""CuPy's kernels, by the names of their twins."""

from collections.abc import Callable
from typing import Any

from ..trees import Array, Tree
from .cuda import (
    along_axis,
    basis,
    cholesky_qr,
    distances,
    mapping,
    moments,
    nearest,
    pursuit,
    rotation,
    tails,
)


def _rows_within(x: Array, *, limit: float) -> Array | None:
    return along_axis.reduce("within", x, -1, limit=limit)


def _tree_sum(terms: Array) -> Array | None:
    return along_axis.reduce("sum", terms, 1) if terms.shape[1] > 1 else None


def _without_backend(kernel: Callable[..., Tree]) -> Callable[..., Tree]:
    def call(be: Any, *arrays: Tree, **options: Any) -> Tree:
        return kernel(*arrays, **options)

    return call


KERNELS = {
    kernel.__name__.lstrip("_"): _without_backend(kernel)
    for kernel in (
        moments.part_moments,
        moments.mapped_moments,
        cholesky_qr.first_pass,
        cholesky_qr.second_pass,
        rotation.rotation_by_last_rows,
        mapping.mapped_rows,
        basis.basis,
        _rows_within,
        _tree_sum,
        tails.log_tail,
        distances.distances,
        nearest.nearest,
        pursuit.pursue,
    )
}
