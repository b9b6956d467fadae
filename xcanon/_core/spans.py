"""Orthonormal bases for spans whose dimension is already known. No rank is decided here."""

from typing import NamedTuple

from .._backend import Array, Backend, Tree
from .cholesky import cholesky
from .echelon import select_pivots
from .moments import gram_of, tsqr


class Orthonormalised(NamedTuple):
    basis: Array  # (b, n, m), 0 in the columns that are not used
    log_det: Array  # (b,), of the Gram matrix of the used columns


def independent_columns(
    be: Backend, columns: Array, used: Array, weights: Array | None = None
) -> Orthonormalised:
    """Gram-Schmidt on the `used` ``(b, 1, m)`` of ``(b, n, m)`` columns. Differentiable.

    QR does the work without squaring anything. It is held constant, and the derivative comes from
    one Cholesky pass after it.
    """
    xp = be.xp
    columns = xp.where(used, columns, 0.0)
    unused = xp.astype(~used, columns.dtype) * be.eye(columns.shape[-1], columns.dtype)
    rows = tsqr(be, *be.stop_gradient((columns, weights)))
    rough = be.qr_r(xp.concat([rows, unused], axis=1))
    rough = xp.where(xp.linalg.diagonal(rough)[:, :, None] < 0, -rough, rough)
    columns = xp.where(used, columns @ be.invert_upper(rough), 0.0)
    upper, inverse = cholesky(be, gram_of(be, columns, weights) + unused)
    pivots = xp.linalg.diagonal(upper) * xp.linalg.diagonal(rough)
    return Orthonormalised(columns @ inverse, 2 * xp.sum(xp.log(pivots), axis=-1))


def complement_map(be: Backend, source: Array, target: Array, rank: Array) -> Array:
    """An isometry ``(b, p, p)`` for rows, from the complement of one span to that of another.

    `source` and `target` are ``(b, p, m)``, with `rank` ``(b,)`` orthonormal columns and then 0.
    The map depends on the spans alone, is 0 on the first, and fixes what is orthogonal to both.
    It is a product of m Householder reflections, so no matrix wider than m is factored.
    """
    xp = be.xp
    source, target = (_echelon_basis(be, basis, rank) for basis in (source, target))

    def reflect(j: int, state: Tree) -> Tree:
        """Take what has become of source axis j to target axis j, up to sign."""
        axes, matrix = state
        a, b = axes[:, :, j][:, None, :], target[:, :, j][:, None, :]
        # Either sign serves unless it cancels. The switch avoids cosines that tidy data have.
        normal = a + xp.where(a @ b.mT > -0.45, b, -b)
        squares = be.squares(normal)[:, :, None]
        scaled = 2 * normal / xp.where(squares > 0, squares, 1.0)
        return axes - normal.mT * (scaled @ axes), matrix - (matrix @ normal.mT) * scaled

    projector = be.eye(source.shape[1], source.dtype) - source @ source.mT
    return be.loop(source.shape[2], reflect, (source, projector))[1]


def _echelon_basis(be: Backend, basis: Array, rank: Array) -> Array:
    """The orthonormal basis of the same span that its first well separated rows determine."""
    _, p, m = basis.shape
    # While a direction is missing, some row has a residual of 1 / sqrt(p) or more.
    clear = be.full(basis.shape[:2], 0.45 / p**0.5, basis.dtype)
    pivots = select_pivots(be, be.stop_gradient(basis), clear, clear[:, 0], rank).pivots
    used = be.arange(m) < rank[:, None, None]
    return basis @ independent_columns(be, be.take_rows(basis, pivots).mT, used).basis


def spanning_columns(be: Backend, gram: Array, rank: int) -> Array:
    """L ``(b, n, rank)`` with ``L @ L.mT = gram``, by Cholesky with the largest pivot first.

    The work is ``n * rank**2``. Columns beyond the true rank of `gram` are 0 or rounding.
    """
    xp = be.xp
    b, n, _ = gram.shape
    diagonal, slots = xp.linalg.diagonal(gram), be.arange(rank)

    def step(j: int, lower: Array) -> Array:
        left = diagonal - be.squares(lower)
        at = xp.argmax(left, axis=1, keepdims=True)
        pivot = xp.max(left, axis=1)[:, None, None]
        column = be.take_rows(gram, at).mT - lower @ be.take_rows(lower, at).mT
        return xp.where((slots == j) & (pivot > 0), column / xp.sqrt(pivot), lower)

    return be.loop(rank, step, be.full((b, n, rank), 0.0, gram.dtype))


def off_axes(rows: Array, axes: Array) -> Array:
    """The part of each row that is perpendicular to orthonormal `axes`."""
    return rows - (rows @ axes) @ axes.mT
