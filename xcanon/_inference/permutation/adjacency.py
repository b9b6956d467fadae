"""The options of a cluster test: which members of a family are neighbours, and which count."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ..._inputs.checks import Index

CLUSTER_ALPHA = 0.05


class Clustering(NamedTuple):
    """How the members of a family form clusters. Members are in C order."""

    neighbours: Any
    """A SciPy CSR array with each pair of neighbours once, in the row of the earlier member."""
    alpha: float
    order: Any
    """For each member, its place when those of all the panels are put side by side."""


def read_clustering(
    adjacency: Any, alpha: Any, batch: Index, axes: Index | None, panels: list[list[int]] | None
) -> Clustering | None:
    """Check the options. `axes` are those of the family, with the one for any column sets.

    `panels` lists the positions of the column sets that are tested together.
    """
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real):
        raise TypeError(f"`cluster_alpha` must be a number between 0 and 1; got {alpha!r}.")
    if not 0 < float(alpha) < 1:
        raise ValueError(f"`cluster_alpha` must lie between 0 and 1; got {alpha!r}.")
    if adjacency is None:
        if alpha != CLUSTER_ALPHA:
            raise ValueError(
                "`cluster_alpha` applies only to a cluster test. Pass `adjacency`, or leave it out."
            )
        return None
    if axes is None:
        raise ValueError(
            "`adjacency` joins the members of a family, and there is none. Name the batch axes "
            "that it runs along as `family_axis`, or pass `column_sets`."
        )
    sizes = batch if panels is None else (*batch, sum(map(len, panels)))
    shape = tuple(sizes[axis] for axis in axes)
    members = np.arange(math.prod(shape)).reshape(shape)
    parts = [members] if panels is None else [members[..., at] for at in panels]
    side_by_side = np.concatenate([part.ravel() for part in parts])
    return Clustering(_neighbours(adjacency, members), float(alpha), np.argsort(side_by_side))


def _neighbours(adjacency: Any, members: Any) -> Any:
    from scipy import sparse

    size, wanted = members.size, '`adjacency` must be "grid" or a SciPy sparse matrix'
    if isinstance(adjacency, str):
        if adjacency != "grid":
            raise ValueError(f"{wanted}; got {adjacency!r}.")
        lines = [np.moveaxis(members, axis, 0) for axis in range(members.ndim)]
        one = np.concatenate([line[:-1].ravel() for line in lines])
        other = np.concatenate([line[1:].ravel() for line in lines])
    elif not sparse.issparse(adjacency):
        raise TypeError(
            f"{wanted}; got {type(adjacency).__name__}. "
            "Wrap a dense matrix in `scipy.sparse.csr_array`."
        )
    elif adjacency.shape != (size, size):
        raise ValueError(
            f"`adjacency` must have shape {(size, size)}, with a row for each member of a family "
            f"of shape {members.shape}, in C order; got {adjacency.shape}."
        )
    else:
        one, other = adjacency.nonzero()
    pairs = np.sort([one, other], axis=0)[:, one != other]
    return sparse.csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(size, size))
