"""A root of the covariance of some rows, from one or two passes of products and no QR.

Rounding in a Gram matrix is relative to the lengths of its columns. So once the rows are turned to
the axes that a first pass finds, a second holds even the directions that are only rounding.
"""

import numpy as np

from .._backend import HOST, Array, Backend, RowMap, tree_map
from .._core.moments import sums_and_products
from .._core.tolerances import Tolerance, limits, precision


def gram_root(
    be: Backend, x: Array, weights: Array | None, shift: Array, count: float
) -> tuple[Array, Array] | None:
    """The mean less `shift` and R with ``R.mT @ R = S / count``, on the host; None if inaccurate.

    `x` is one finite data set ``(1, n, p)``.
    """
    bound, eps, p = limits(be, x, Tolerance(0.0)), precision(be, x).eps, x.shape[2]
    mean, squares, gram = _moments(be, x, weights, RowMap(shift), count)
    flat = be.asarray(np.flatnonzero(squares < bound.floor))
    if not np.isfinite(gram).all() or (  # some squares are out of range
        flat.shape[0] and be.any(be.xp.take(x, flat, axis=2) != be.xp.take(shift, flat, axis=2))
    ):
        return None
    length = np.sqrt(squares)
    root, inverse = HOST.cholesky(gram)
    if np.sum((length.mT * inverse) ** 2) - (p - 2) <= bound.one_pass:
        return mean, root

    unit = np.where(length > 0, length, 1.0)
    axes = np.flip(HOST.eigh(gram / unit / unit.mT)[1], axis=-1)
    turned = RowMap(shift, None, be.asarray(mean), be.asarray(axes / unit.mT))
    left, squares, gram = _moments(be, x, weights, turned, count)
    # What is added is far under the rounding of the data, and makes any rank factor.
    root, inverse = HOST.cholesky(gram + (eps / 16) ** 2 * np.eye(p))
    # A weak direction need be no more accurate than the data are.
    allowed = np.maximum(bound.one_pass, 1 / (24 * np.linalg.diagonal(root)))
    if not np.all(squares @ inverse**2 <= allowed):
        return None
    back = axes.mT * length
    return mean + left @ back, root @ back


def _moments(
    be: Backend, x: Array, weights: Array | None, row_map: RowMap, count: float
) -> tuple[Array, Array, Array]:
    """The mean of the mapped rows, that of their squares, and their covariance."""
    sums = sums_and_products(be, x, weights, row_map)
    first, second = tree_map(lambda total: be.to_numpy(total) / count, sums)
    return first, np.linalg.diagonal(second)[:, None, :], second - first.mT * first
