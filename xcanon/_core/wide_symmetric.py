"""Symmetric whitening of a few rows of many variables, with no p x p matrix.

For the standardised rows A, the correlation matrix is ``C = A.mT @ A + Δ`` with a diagonal Δ. Its
inverse root is the integral of ``inv(C + t²)`` over ``t > 0``, times 2 / π. With
``E = inv(Δ + t²)``, each ``A @ inv(C + t²)`` is ``inv(I + A @ E @ A.mT) @ A @ E``, whose inverse
is only n x n. The quadrature is method 3 of Hale, Higham and Trefethen (2008).
"""

import math
from functools import lru_cache

import numpy as np

from .._backend import Array, Backend, jit
from .diagonal import DefiniteDiagonal, Diagonal, keeps_every_direction
from .factor import factor
from .factorization import scalings
from .factorize import standardised_wide
from .shrinkage import Shrinkage
from .tolerances import ROUNDING, Tolerance, precision


def suits(be: Backend, x: Array, ridge: Diagonal, tolerance: Tolerance) -> bool:
    """Whether `whiten_wide` serves unweighted rows, and costs less than the p x p root."""
    n, p = x.shape[-2:]
    if not isinstance(n, int) or p <= 128 or be.is_sharded(x):
        return False
    known = keeps_every_direction(be, x, ridge, tolerance)
    nodes, _ = _quadrature(p, precision(be, x).eps)
    return known and not isinstance(ridge.ridge, Shrinkage) and len(nodes) * n * n < p * p


@jit
def whiten_wide(
    be: Backend, x: Array, diagonal: Diagonal, *, tolerance: Tolerance
) -> tuple[Array, Array]:
    """The symmetric coordinates of the ``(b, n, p)`` rows, and the ranks."""
    xp, (b, n, p) = be.xp, x.shape
    _, y, ridge, _, rank = standardised_wide(be, x, None, diagonal, tolerance=tolerance)
    squares = (be.squares(y, -2)[:, None, :] + ridge)[:, None, :, :]
    nodes, shares = (
        be.asarray(own[:, None, None], x.dtype) for own in _quadrature(p, precision(be, x).eps)
    )
    root = 1 / xp.sqrt(ridge[:, None, :, :] / squares + nodes * nodes)  # of E, for each node
    rows = xp.reshape(y[:, None, :, :] * (root / xp.sqrt(squares)), (-1, n, p))
    identity = DefiniteDiagonal(be.full((), 0.0, x.dtype), be.full((1, 1), 1 / (p - 1), x.dtype))
    inverse = scalings(factor(be, rows.mT, None, identity, tolerance=tolerance, centre=False))
    solved = xp.reshape(inverse @ (inverse.mT @ rows), (b, nodes.shape[0], n, p))
    z = xp.sum(solved * (root * shares), axis=1) * math.sqrt(n - 1)
    # The solves damp rounding only within the span of the columns, which lacks the constants.
    return z - xp.mean(z, axis=1, keepdims=True), rank


@lru_cache(maxsize=16)
def _quadrature(p: int, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes t and shares w, with ``sum(w / (λ + t²)) = λ ** -0.5`` for any eigenvalue λ of C."""
    from scipy.special import ellipj, ellipkm1

    least = (5 * ROUNDING * eps) ** 2  # `as_plain_ridge` adds no less
    half = math.ceil(math.log(1 / (4 * eps)) * math.log(16 * p / least) / (4 * math.pi**2))
    step = ellipkm1(least / p) / (2 * half)
    sn, cn, dn, _ = ellipj((np.arange(half) + 0.5) * step, 1 - least / p)
    nodes, shares = least**0.5 * sn / cn, least**0.5 * dn / cn**2 * step * 2 / math.pi
    # The upper half mirrors the lower. There `ellipj` would lose its digits.
    mirrored = (least * p) ** 0.5 / nodes
    return np.concatenate([nodes, mirrored]), np.concatenate([shares, shares * mirrored / nodes])
