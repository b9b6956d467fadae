"""Scores under chosen arrangements, by fitting the model again to the permuted residuals.

This is the fallback of `rescoring`, whose products cannot take absorbed groups, and lose the
digits of ``1 - θ`` under a huge effect.
"""

from typing import Any

from ..._backend import Array, Backend, tree_map
from ..._core.regression import products, residual
from ..._core.tolerances import precision
from ..angles import Projection, cosines_and_sines, padding_rows
from ..hypothesis.criteria import from_roots, pillai_trace
from ..hypothesis.design import Design
from ..hypothesis.statistic import split
from .arrangements import Layout, among_present_rows


def refit_where(
    be: Backend,
    flags: Array,
    scores: Array,
    z: Array,
    design: Design,
    absent: Array | None,
    orders: Array,
    layout: Layout,
    **options: Any,
) -> Array:
    """Replace the flagged scores ``(b, r)`` of ``(b, k, n)`` bases under ``(r, n)`` orders."""
    xp, (b, r) = be.xp, scores.shape
    flags, scores = xp.reshape(flags, (b * r,)), xp.reshape(scores, (b * r,))
    shared = (z, design, absent, orders, layout)
    scores = be.recompute_where(flags, scores, _refit, (be.arange(b * r),), shared, **options)
    return xp.reshape(scores, (b, r))


def _refit(
    be: Backend,
    places: Array,
    z: Array,
    design: Design,
    absent: Array | None,
    orders: Array,
    layout: Layout,
    *,
    test: str,
    nuisance: int,
    groups: int,
) -> Array:
    xp, r = be.xp, orders.shape[0]

    def scores(places: Array) -> Array:
        own, lacking = tree_map(
            lambda array: array if array.shape[0] == 1 else xp.take(array, places // r, axis=0),
            (design, absent),
        )
        order = xp.take(orders, places % r, axis=0)
        order = order if lacking is None else among_present_rows(be, order, lacking, layout)
        # An order moves the rows of the design, so its inverse moves those of the data.
        moved = be.take_rows(xp.take(z, places // r, axis=0).mT, xp.argsort(order, axis=-1))
        return score_of(be, refitted(be, moved, own, lacking, nuisance, groups), test)

    return be.map_blocks(scores, (places,), cost=cost_per_refit(z, design))


def cost_per_refit(z: Array, design: Design) -> int:
    """The array elements held for one data set under one arrangement."""
    (_, k, n), bases = z.shape, (design.basis, design.within_groups)
    return n * (4 * k + sum(basis.shape[-1] for basis in bases if basis is not None))


def refitted(
    be: Backend, z: Array, design: Design, absent: Array | None, nuisance: int, groups: int
) -> Projection:
    """Take the covariates out of a ``(b, n, k)`` basis, make it orthonormal, and split it."""
    xp, (b, n, k) = be.xp, z.shape
    if nuisance:
        # The ridge is for a permutation that moves a response into the covariates' span.
        ridge = padding_rows(be, z, None) + k * precision(be, z).eps * be.eye(k, z.dtype)
        z = residual(be, z, xp.broadcast_to(design.basis[:, :, :nuisance], (b, n, nuisance)), None)
        z = z @ be.cholesky(products(be, z, z, None) + ridge)[1]
        z = xp.where(xp.isfinite(z), z, 0.0)
    present = None
    if absent is not None and groups:
        present = xp.broadcast_to(xp.astype(~absent, z.dtype)[:, :, None], (b, n, 1))
    return split(be, z, design, present, nuisance, groups)


def score_of(be: Backend, parts: Projection, test: str, widen: Array | None = None) -> Array:
    """The score, with `widen` ``(b,)`` added to every sine. It is finite, so that all compare."""
    if test == "pillai":
        return pillai_trace(be, parts.inside)
    cosines, sines = cosines_and_sines(be, parts)
    sines = sines if widen is None else sines + widen[:, None]
    least = be.asarray(precision(be, sines).eps, sines.dtype)
    return from_roots(be, test, (cosines / be.xp.maximum(sines, least)) ** 2)
