"""PyTorch: large symmetric and triangular products on a CPU, for which it calls no BLAS routine.

They are taken in panels of columns, which skips over a third of the arithmetic.
"""

from itertools import pairwise

import torch

from ..trees import Array

LARGE = 256
"""The shortest side from which panels pay."""

_PANELS = 4


def product(left: Array, right: Array) -> Array:
    """``left @ right`` for tensors that have values, and that autograd does not record."""
    if min(left.ndim, right.ndim) < 2 or not left.is_cpu:
        return left @ right
    (n, k), m = left.shape[-2:], right.shape[-1]
    if min(n, k, m) < LARGE:
        return left @ right
    panels = list(pairwise(m * at // _PANELS for at in range(_PANELS + 1)))
    if left.mT.is_set_to(right):
        gram = left.new_empty((*left.shape[:-2], m, m))
        for start, stop in panels:
            gram[..., :stop, start:stop] = part = left[..., :stop, :] @ right[..., start:stop]
            gram[..., start:stop, :start] = part[..., :start, :].mT
        return gram
    if k == m and _is_upper(right, panels):
        return torch.cat([left[..., :j] @ right[..., :j, i:j] for i, j in panels], dim=-1)
    if k == m and _is_upper(right.mT, panels):
        return torch.cat([left[..., i:] @ right[..., i:, i:j] for i, j in panels], dim=-1)
    return left @ right


def _is_upper(square: Array, panels: list[tuple[int, int]]) -> bool:
    """Whether each panel is 0 below its block of the diagonal. One corner refutes most matrices."""
    below = [square[..., stop:, start:stop] for start, stop in panels[:-1]]
    return all(part.abs().sum() == 0 for part in (square[..., -1, 0], *below))
