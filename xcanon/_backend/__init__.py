"""The only layer that names array libraries."""

from .base import Backend, Draws, Limits, RowMap
from .calls import has_kernels, jit, public, replayed, traceable
from .lookup import HOST, backend_of, common_backend, is_dask
from .records import Record, map_record, static
from .trees import Array, DType, Tree, copied, leaves, tree_map

__all__ = [
    "HOST",
    "Array",
    "Backend",
    "DType",
    "Draws",
    "Limits",
    "Record",
    "RowMap",
    "Tree",
    "backend_of",
    "common_backend",
    "copied",
    "has_kernels",
    "is_dask",
    "jit",
    "leaves",
    "map_record",
    "public",
    "replayed",
    "static",
    "traceable",
    "tree_map",
]
