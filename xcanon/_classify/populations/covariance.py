"""A population classifier's covariance as the plain matrices that are stored, and back."""

import math

from ..._backend import Array, Backend, Tree
from ..._core.factorization import Factorization
from ..._core.location import Location
from ..._core.row_span import RowSpan
from ..._core.triangular import Triangular
from ..._core.wide_ridge import LowRankPlusDiagonal
from ..._pooled.mixed import MixedRoot


def to_maps(be: Backend, covariance: Factorization) -> tuple[Array | None, Array | None, Tree]:
    """All that a classifier stores of a covariance.

    That is a whitening matrix, a root, and a wide root with the scale that gives it unit variances.
    """
    root = covariance.root
    if root.is_dense:
        return covariance.whitening(be), covariance.coloring(be), None
    scale = covariance.scale * be.xp.sqrt(covariance.df(be))
    if isinstance(root, LowRankPlusDiagonal):
        return None, None, (scale, root)
    dense = covariance._replace(root=root.dense)
    return dense.whitening(be), dense.coloring(be), (scale, root.wide)


def from_maps(
    be: Backend, whiten: Array | None, color: Array | None, wide: Tree, shrinkage: Array | None
) -> Factorization:
    """The covariance that has these `to_maps`. It knows nothing of the span of its rows."""
    xp = be.xp
    root: Tree = None
    if whiten is None:
        whiten = wide[0].mT[..., :0]
    else:
        root = Triangular(whiten, color, pivot_transform=whiten, scatter_root=color)
    zero = scale = length = be.full((*whiten.shape[:-2], 1, whiten.shape[-2]), 0.0, whiten.dtype)
    if wide is not None:
        scale, blocks = wide
        root, length = blocks if root is None else MixedRoot(root, blocks), blocks.length
    scale = xp.where(xp.any(length > 0, axis=-1, keepdims=True), scale, 1.0)
    rank = xp.count_nonzero(xp.any(whiten != 0, axis=-2), axis=-1)
    rank = rank + xp.count_nonzero(length[..., 0, :], axis=-1)
    location = Location(zero, scale, zero, zero[..., :1] + math.inf, length)
    return Factorization(location, root, rank, RowSpan(xp.zeros_like(whiten), zero), shrinkage)
