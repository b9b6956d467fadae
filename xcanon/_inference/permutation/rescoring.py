"""The scores of many data sets under many arrangements: one matrix product, and a few passes.

With W the basis of the responses after the covariates and Q that of the rearranged design, all
that Freedman and Lane's refit needs is ``A = W.mT @ Q``. Arrays here end with the axis of the
arrangements, so that the small algebra on A is elementwise over long runs.
"""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._core.tolerances import precision
from ..hypothesis.criteria import pillai_trace
from .arrangements import Layout, among_present_rows

DIRECTION = "direction"
"""A score with the sign of the effect, for one variable and one degree of freedom."""


class DesignRows(NamedTuple):
    """The rows that arrangements choose among: one table, or one for each data set."""

    columns: Array  # (d, q, ·): the covariates, and then the tested columns
    absent: Array | None = None  # (d, n)


def rescore(
    be: Backend,
    z: Array,
    table: DesignRows,
    orders: Array,
    layout: Layout,
    *,
    test: str,
    nuisance: int,
) -> Array:
    """The scores ``(b, r)`` of ``(b, k, n)`` bases under ``(r, n)`` arrangements."""
    k, r = z.shape[1], orders.shape[0]

    def scores(z: Array, moved: Array) -> Array:
        return score(be, project(be, z, moved, r), test, nuisance)

    def with_own_table(z: Array, table: DesignRows) -> Array:
        return scores(z, _rearranged(be, table, orders, layout))

    shared, one_pass = table.columns.shape[0] == 1, test == "pillai" and not nuisance
    cost = r * cost_per_score(z, table, shared=shared, one_pass=one_pass)
    if not shared:
        return be.map_blocks(with_own_table, (z, table), cost=cost // 4)
    moved = _rearranged(be, table, orders, layout)
    # A product wants hundreds of rows, and many passes over its result want few.
    least = -(-(512 if one_pass else 128) // k)
    return be.map_blocks(lambda z: scores(z, moved), (z,), cost=cost, at_least=least)


def cost_per_score(z: Array, table: DesignRows, *, shared: bool, one_pass: bool) -> int:
    """The array elements held for one data set under one arrangement."""
    (_, k, n), q = z.shape, table.columns.shape[1]
    return (0 if shared else 4 * n * (q + 3)) + k * q * (1 if one_pass else 2)


def _rearranged(be: Backend, table: DesignRows, orders: Array, layout: Layout) -> Array:
    """The table's columns under each arrangement, ``(d, q * r, n)``."""
    xp = be.xp
    (d, q, size), (r, n) = table.columns.shape, orders.shape
    if table.absent is None:
        moved = xp.take(table.columns, xp.reshape(orders, (-1,)), axis=2)
    else:
        own = among_present_rows(be, orders[None, :, :], table.absent[:, None, :], layout)
        places = size * xp.reshape(be.arange(d * q), (d, q, 1)) + xp.reshape(own, (d, 1, r * n))
        moved = xp.take(xp.reshape(table.columns, (-1,)), xp.reshape(places, (-1,)))
    return xp.reshape(moved, (d, q * r, n))


def project(be: Backend, z: Array, moved: Array, r: int) -> Array:
    """The products ``(b, k, q, r)`` of the bases with ``(d, q * r, n)`` columns of the design."""
    xp, (b, k, n), q = be.xp, z.shape, moved.shape[1] // r
    cross = xp.reshape(z, (b * k, n)) @ moved[0, ...].mT if moved.shape[0] == 1 else z @ moved.mT
    return xp.reshape(cross, (b, k, q, r))


def score(be: Backend, cross: Array, test: str, nuisance: int) -> Array:
    """The score ``(b, r)`` from what `project` gives: the fast path of `criteria.from_roots`.

    Wilks's determinant and the Hotelling-Lawley trace come by elimination, with no eigenvalues.
    ``1 - θ`` is found by subtraction, so a huge effect needs the fallback in `refitting`.
    """
    xp = be.xp
    if test == DIRECTION:
        return xp.sum(cross[:, :, nuisance:, :], axis=(1, 2))
    # Permuted residuals are not orthogonal to the covariates, so each takes its share again.
    for _ in range(nuisance):
        cross = _regress_out(be, cross[:, :, :1, :], cross[:, :, 1:, :])[0]
    b, k, q, r = cross.shape
    if test == "roy":
        largest = _largest_square(be, cross)
        return largest / _complement(be, largest)
    if test == "wilks":
        total = be.full((b, 1, 1, r), 0.0, cross.dtype)
        for _ in range(q):
            cross, share = _regress_out(be, cross[:, :, :1, :], cross[:, :, 1:, :])
            total = total + xp.log1p(share / _complement(be, share))
        return total[:, 0, 0, :]
    if test == "hotelling_lawley" and min(k, q) > 1:
        for j in range(q):
            cross = _regress_out(be, cross[:, :, j : j + 1, :], cross)[0]
    trace = pillai_trace(be, cross)
    return trace / _complement(be, trace) if test != "pillai" and min(k, q) == 1 else trace


def _complement(be: Backend, share: Array) -> Array:
    """``1 - share``, but at least eps, under which it is only rounding error."""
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


def _largest_square(be: Backend, cross: Array) -> Array:
    """The square of the largest singular value of each ``(k, q)`` matrix."""
    xp = be.xp
    if cross.shape[1] < cross.shape[2]:
        cross = xp.permute_dims(cross, (0, 2, 1, 3))
    if cross.shape[2] > 2:  # the small square keeps the largest value's digits
        tall = xp.permute_dims(cross, (0, 3, 1, 2))
        return be.singular_values(tall.mT @ tall)[..., 0]
    one, other = cross[:, :, 0, :], cross[:, :, 1, :]
    a, d, c = be.squares(one, axis=-2), be.squares(other, axis=-2), xp.sum(one * other, axis=1)
    return (a + d) / 2 + xp.sqrt((a - d) ** 2 / 4 + c * c)
