"""Numba kernels. The functions here give them work space, and share the work among threads.

Each has the name and the arguments of its twin.
"""

# ruff: noqa: F401  (`kernels.py` looks them up by name)

from .beside import products_with_shared
from .by_rows import (
    basis,
    block_triangles,
    centred_in_groups,
    distances,
    mapped_moments,
    mapped_rows,
    part_moments,
    rows_within,
)
from .by_stacks import (
    cholesky,
    eigh,
    first_pass,
    invert_upper,
    qr_r,
    rotation_by_last_rows,
    singular_values,
    svd,
)
from .pursuit import pursue
from .screen import screen_distances, screen_nearest, screen_nearest_class
from .spatial import spatial_ranks
from .tails import log_tail
from .windows import window_moments
