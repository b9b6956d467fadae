"""Symmetric whitening (ZCA-cor), as a rotation of stepwise whitening.

Let A be the loadings with columns of unit length, so that ``A.mT @ A`` is the correlation matrix C.
Its polar decomposition is ``A = U @ sqrt(C)``, and ``z @ U`` is the standardised data times the
inverse of ``sqrt(C)``. C is never formed, so its condition number is not squared.
"""

import math

from .._backend import Array, Backend, Tree, jit
from .distances import safe_root
from .factorization import Factorization
from .second_order import to_second_order
from .sums import reciprocal
from .triangular import Triangular


@jit
def symmetric_maps(be: Backend, fitted: Factorization) -> tuple[Array, Array]:
    """The ``(..., p, p)`` transform and loadings that give the symmetric coordinates."""
    xp, (transform, loadings) = be.xp, fitted.root.matrices(be)
    *batch, m, p = loadings.shape
    loadings = xp.where((fitted.rank >= 0)[..., None, None], loadings, 0.0)
    length = safe_root(be, be.squares(loadings, -2))[..., None, :]
    unit = loadings * reciprocal(be, length, (length > 0) & (fitted.length > 0))
    rotation = be.custom_jvp(_polar, _polar_jvp, xp.reshape(unit, (math.prod(batch), m, p)))[0]
    rotation = xp.reshape(to_second_order(be, rotation, "symmetric whitening"), (*batch, m, p))
    return transform @ rotation, rotation.mT @ loadings


def with_maps(fitted: Factorization, maps: tuple[Array, Array]) -> Factorization:
    """A factorisation whose `whiten` and `unwhiten` use these maps. It serves nothing else."""
    return fitted._replace(root=Triangular(*maps))


def _unused(be: Backend, rows: Array) -> Array:
    """A diagonal matrix with 1 for each row of zeros."""
    zero = be.xp.astype(be.xp.all(rows == 0, axis=-1, keepdims=True), rows.dtype)
    return zero * be.eye(rows.shape[-2], rows.dtype)


def _polar(be: Backend, a: Array) -> Tree:
    """U of ``A = H @ U``, for rows that are independent or zero; and the eigenpairs of H.

    H is symmetric, with 1 on the diagonal for each row of zeros. U's other rows are orthonormal.
    """
    xp, unused = be.xp, _unused(be, a)
    values, vectors = be.svd(xp.concat([a.mT, unused], axis=-2))
    u = vectors @ ((vectors.mT @ a) / values[:, :, None])
    u = xp.where(xp.any(a != 0, axis=-1, keepdims=True), u, 0.0)
    # One Newton-Schulz step makes the rows orthonormal to working precision.
    return 1.5 * u - 0.5 * (u @ u.mT) @ u, values, vectors


@jit
def _polar_jvp(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    """``dU = Ω @ U + inv(H) @ dA @ (I - U.mT @ U)``, where ``H @ Ω + Ω @ H`` is skew ``dA @ U.mT``.

    Only sums of eigenvalues divide, never gaps. The eigenpairs are held constant, and each solve
    is refined once against H itself, which makes second derivatives exact too.
    """
    (a,), (da,), (u, values, vectors) = arrays, tangents, result
    h = a @ u.mT + _unused(be, a)
    moved = h - be.stop_gradient(h)  # 0, with the derivative of H

    def sylvester(right: Array) -> Array:
        sums = values[:, :, None] + values[:, None, :]
        return vectors @ ((vectors.mT @ right @ vectors) / sums) @ vectors.mT

    along = da @ u.mT
    omega = sylvester(along - along.mT)
    omega = omega - sylvester(moved @ omega + omega @ moved)
    inverse = (vectors / values[:, None, :]) @ vectors.mT
    inverse = inverse - inverse @ moved @ inverse
    return omega @ u + inverse @ (da - along @ u), None, None
