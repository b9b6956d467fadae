"""The singular value decomposition, with a derivative that repeated values do not spoil."""

from .base import Backend
from .trees import Array, Tree

_ROUNDING = 8
"""Singular values within this many eps of the largest cannot be told apart."""


def spectrum(be: Backend, tall: Array) -> tuple[Array, Array]:
    """Squared singular values, descending, and right singular vectors as columns.

    The vectors of a repeated value do not turn among themselves, which is the right derivative
    for whatever depends only on their span.
    """
    return be.custom_jvp(_spectrum, _spectrum_tangent, tall)


def smooth_singular_values(be: Backend, matrix: Array) -> Array:
    """The singular values by way of `spectrum`. One that is only rounding has derivative 0."""
    xp = be.xp
    squares, _ = spectrum(be, matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT)
    clear = squares > _resolution(be, squares) ** 2
    return xp.where(clear, xp.sqrt(xp.where(clear, squares, 1.0)), 0.0)


def _resolution(be: Backend, squares: Array) -> Array:
    largest = be.xp.sqrt(be.stop_gradient(squares[..., :1]))
    return _ROUNDING * float(be.xp.finfo(squares.dtype).eps) * largest


def _spectrum(be: Backend, tall: Array) -> Tree:
    values, vectors = be.svd(tall)
    return values * values, vectors


def _spectrum_tangent(be: Backend, arrays: Tree, tangents: Tree, result: Tree) -> Tree:
    xp = be.xp
    squares, vectors = result
    values = xp.sqrt(be.stop_gradient(squares))[..., None, :]
    # Rounding in the vector of a small value mixes in much of the larger ones' images.
    images, larger = arrays[0] @ vectors, values.mT > 2 * values
    mixed = be.stop_gradient(images.mT @ images) / xp.where(larger, values.mT**2, 1.0)
    larger = larger & (values.mT > _resolution(be, squares)[..., None])
    change = (images - images @ xp.where(larger, mixed, 0.0)).mT @ (tangents[0] @ vectors)
    change = change + change.mT
    apart = xp.abs(values - values.mT) > _resolution(be, squares)[..., None]
    gaps = xp.where(apart, squares[..., None, :] - squares[..., :, None], 1.0)
    return be.diagonal(change), vectors @ xp.where(apart, change / gaps, 0.0)
