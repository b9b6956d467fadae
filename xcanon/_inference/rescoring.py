"""The scores of many data sets under many arrangements: one matrix product, and a few passes.

With W the basis of the responses after the covariates and Q that of the rearranged design, all
that Freedman and Lane's refit needs is ``A = W.mT @ Q``. Arrays here end with the axis of the
arrangements, so that the small algebra on A is elementwise over long runs.
"""

from typing import NamedTuple

from .._backend import Array, Backend
from .._core.tolerances import precision
from .arrangements import Layout, induced

SKIPPED = -1.0
"""The score under an arrangement that a data set does not use."""


class Kernel(NamedTuple):
    """What is fixed about a computation of scores."""

    test: str
    nuisance: int  # leading columns of the table that are covariates
    may_enumerate: bool
    careful: bool = False
    """Whether ``1 - θ`` comes from residuals, and so keeps its digits under a huge effect."""

    @property
    def one_pass(self) -> bool:
        """Whether the score is just the sum of the squared products."""
        return self.test == "pillai" and not self.nuisance


class Table(NamedTuple):
    """The rows that arrangements choose among: one table, or one for each data set."""

    columns: Array  # (d, q, ·)
    absent: Array | None = None  # (d, n)


def rescore(
    be: Backend, z: Array, table: Table, orders: Array, layout: Layout, *, kernel: Kernel
) -> Array:
    """The scores ``(b, r)`` of ``(b, k, n)`` bases under ``(r, n)`` arrangements."""
    xp, k, r = be.xp, z.shape[1], orders.shape[0]

    def scores(z: Array, moved: Array, used: Array | None) -> Array:
        found = score(be, *project(be, z, moved, r, kernel), kernel)
        return found if used is None else xp.where(used, found, SKIPPED)

    def with_own_table(z: Array, table: Table) -> Array:
        return scores(z, *_rearranged(be, table, orders, layout, kernel))

    shared = table.columns.shape[0] == 1
    cost = r * cost_per_score(z, table, kernel, shared=shared)
    if not shared:
        return be.map_blocks(with_own_table, (z, table), cost=cost // 4)
    moved, used = _rearranged(be, table, orders, layout, kernel)
    # A product wants hundreds of rows, and many passes over its result want few.
    least = -(-(512 if kernel.one_pass else 128) // k)
    return be.map_blocks(lambda z: scores(z, moved, used), (z,), cost=cost, at_least=least)


def cost_per_score(z: Array, table: Table, kernel: Kernel, *, shared: bool) -> int:
    """The array elements held for one data set under one arrangement."""
    (_, k, n), q = z.shape, table.columns.shape[1]
    own = 0 if shared else 4 * n * (q + 3)
    return own + 4 * n * q * kernel.careful + k * q * (1 if kernel.one_pass else 2)


def _rearranged(
    be: Backend, table: Table, orders: Array, layout: Layout, kernel: Kernel
) -> tuple[Array, Array | None]:
    """The table's columns under each arrangement, ``(d, q * r, n)``, and flags for those used."""
    xp = be.xp
    (d, q, size), (r, n) = table.columns.shape, orders.shape
    used = None
    if table.absent is None:
        moved = xp.take(table.columns, xp.reshape(orders, (-1,)), axis=2)
    else:
        if kernel.may_enumerate:
            # Of all arrangements, those that leave the absent rows alone are all of the others'.
            dtype = table.columns.dtype
            touched = (
                xp.astype(table.absent, dtype) @ xp.astype(orders != layout.identity, dtype).mT
            )
            used = (touched == 0) | (layout.listed == 0)
        keys = xp.astype(table.absent, orders.dtype)
        if layout.strata is not None:
            keys = keys + 2 * xp.astype(layout.strata, orders.dtype)
        own = xp.reshape(induced(be, orders, keys), (d, 1, r * n))
        start = size * xp.reshape(be.arange(d * q), (d, q, 1))
        moved = xp.take(xp.reshape(table.columns, (-1,)), xp.reshape(start + own, (-1,)))
    return xp.reshape(moved, (d, q * r, n)), used


def project(
    be: Backend, z: Array, moved: Array, r: int, kernel: Kernel
) -> tuple[Array, Array | None]:
    """The products ``(b, k, q, r)`` of the bases with ``(d, q * r, n)`` columns of the design.

    For a careful kernel, also what the bases leave of those columns, ``(b, n, q, r)``.
    """
    xp, (b, k, n), q = be.xp, z.shape, moved.shape[1] // r
    if moved.shape[0] == 1:
        cross = xp.reshape(xp.reshape(z, (b * k, n)) @ moved[0, ...].mT, (b, k, q * r))
    else:
        cross = z @ moved.mT
    left = None
    if kernel.careful:
        left = moved.mT - z.mT @ cross
        left = xp.reshape(left - z.mT @ (z @ left), (b, n, q, r))
    return xp.reshape(cross, (b, k, q, r)), left


def score(be: Backend, cross: Array, left: Array | None, kernel: Kernel) -> Array:
    """The score ``(b, r)`` from what `project` gives."""
    xp = be.xp
    # Permuted residuals are not orthogonal to the covariates, so each takes its share again.
    for _ in range(kernel.nuisance):
        cross = _regress_out(be, cross[:, :, :1, :], cross[:, :, 1:, :])[0]
    b, k, q, r = cross.shape
    if left is not None:
        cross = _over_residuals(be, cross, left)
    if kernel.test == "roy":
        largest = _largest_square(be, cross)
        return largest / _complement(be, largest) if left is None else largest
    if kernel.test == "wilks":
        total = be.full((b, 1, 1, r), 0.0, cross.dtype)
        for _ in range(q):
            cross, share = _regress_out(be, cross[:, :, :1, :], cross[:, :, 1:, :])
            total = total + xp.log1p(share / _complement(be, share))
        return total[:, 0, 0, :]
    if kernel.test == "hotelling_lawley" and left is None:
        for j in range(q):
            cross = _regress_out(be, cross[:, :, j : j + 1, :], cross)[0]
    return be.squares(xp.reshape(cross, (b, k * q, r)), axis=-2)


def _complement(be: Backend, share: Array) -> Array:
    """``1 - share``, kept from the zero at which only rounding is left."""
    return be.xp.maximum(1 - share, be.asarray(precision(be, share).eps, share.dtype))


def _regress_out(be: Backend, column: Array, others: Array) -> tuple[Array, Array]:
    """Make W orthonormal again after a design column a is removed from it.

    That multiplies `others` by ``(I - a @ a.mT) ** -0.5``. Returns them, and ``a.mT @ a``.
    """
    xp = be.xp
    share = be.squares(column, axis=-3)[:, None, :, :]
    if others.shape[2] == 0:
        return others, share
    root = xp.sqrt(_complement(be, share))
    along = xp.sum(column * others, axis=1, keepdims=True) / (root * (1 + root))
    return others + column * along, share


def _over_residuals(be: Backend, cross: Array, left: Array) -> Array:
    """Products whose squared singular values are ``θ / (1 - θ)``.

    They follow the steps that make `left` orthonormal, after those for its leading covariates.
    """
    xp, done = be.xp, []
    least = be.asarray(precision(be, left).eps ** 2, left.dtype)
    while left.shape[2]:
        column, left = left[:, :, :1, :], left[:, :, 1:, :]
        length = xp.sqrt(xp.maximum(be.squares(column, axis=-3), least))[:, None, :, :]
        column = column / length
        along = xp.sum(column * left, axis=1, keepdims=True)
        left = left - column * along
        if left.shape[2] < cross.shape[2]:
            done.append(cross[:, :, :1, :] / length)
            cross = cross[:, :, 1:, :] - done[-1] * along
    return xp.concat(done, axis=2)


def _largest_square(be: Backend, cross: Array) -> Array:
    """The square of the largest singular value of each ``(k, q)`` matrix."""
    xp = be.xp
    if cross.shape[1] < cross.shape[2]:
        cross = xp.permute_dims(cross, (0, 2, 1, 3))
    if cross.shape[2] > 2:
        return be.singular_values(xp.permute_dims(cross, (0, 3, 1, 2)))[..., 0] ** 2
    one, other = cross[:, :, 0, :], cross[:, :, 1, :]
    a, d, c = be.squares(one, axis=-2), be.squares(other, axis=-2), xp.sum(one * other, axis=1)
    return (a + d) / 2 + xp.sqrt((a - d) ** 2 / 4 + c * c)
