"""The Cholesky factorisation, with its derivative in closed form."""

from .._backend import Array, Backend, Tree, jit


def cholesky(be: Backend, gram: Array) -> tuple[Array, Array]:
    """R with ``R.mT @ R = gram``, and its inverse. They are not finite on failure."""
    return be.custom_jvp(_cholesky, _cholesky_jvp, gram)


def upper_half(be: Backend, symmetric: Array) -> Array:
    """The upper triangular Ω with ``Ω + Ω.mT = symmetric``."""
    index = be.xp.astype(be.arange(symmetric.shape[-1]), symmetric.dtype)
    return symmetric * ((be.xp.sign(index - index[:, None]) + 1) / 2)


def _cholesky(be: Backend, gram: Array) -> Tree:
    return be.cholesky(gram)


@jit
def _cholesky_jvp(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    """The derivative of R and its inverse, for ``R.mT @ R`` the symmetric part of the input."""
    upper, inverse = result
    change = inverse.mT @ tangents[0] @ inverse
    omega = upper_half(be, (change + change.mT) / 2)
    return omega @ upper, -inverse @ omega
