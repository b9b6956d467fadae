"""Permutations of the Wald test. Its law depends on the labels, so a score is ``-log p``."""

from typing import Any

from ..._backend import Array, Backend, jit
from ..._core.fast_path import with_fallback
from ..._core.tolerances import Tolerance
from ..._inputs.datasets import DataSets
from ..hypothesis.criteria import Dimensions
from ..hypothesis.design import Bases
from ..hypothesis.wald import RIDGE, by_pooling, by_precisions
from ..hypothesis.wald_law import wald_test
from .arrangements import Layout, Plan, among_present_rows
from .families import Family, with_laws_counted
from .panels import Panel, Prepared, Scoring, Threshold, lay_out, slack_of


def prepare_wald(
    data: DataSets, bases: Bases, groups: int, testable: Array, size: Dimensions, plan: Plan
) -> Prepared:
    """The counterpart of `panels.prepare`. The design of `bases` holds the codes of the groups."""
    be, layout = data.be, plan.arrangements.layout
    assert bases.design is not None and bases.design.groups is not None
    codes, one_variable = bases.design.groups, data.x.shape[-1] == 1
    if one_variable:  # a response's product with the codes of two groups has the effect's sign
        column = be.xp.astype(codes, bases.z.dtype)[:, :, None]
        bases = bases._replace(design=bases.design._replace(basis=column))
    panel = lay_out(data, bases, testable, size, plan, shared=codes.shape[0] == 1)
    score = _threshold(be, panel, be.stop_gradient(bases.rounding), layout, groups=groups)
    family = log_pvalue = None
    if plan.family_axes is not None:
        family = Family(data.batch, plan.family_axes)
        family = with_laws_counted(be, family, panel.testable, panel.size)
        log_pvalue = family.gather(be, -score)
    scoring = Scoring(
        "wald", 0, groups, False, layout.n_enumerated is not None, family, one_variable
    )
    return Prepared(panel, scoring, Threshold(score, log_pvalue, None))


def wald_scores(
    be: Backend, panel: Panel, orders: Array, layout: Layout, groups: int, *, lowered: bool = False
) -> Array:
    """The scores ``(b, r)`` under ``(r, n)`` arrangements; 0 where the law fails.

    `lowered` scores have a larger ridge, which outweighs the rounding of the covariances however
    nearly singular they are.
    """
    xp, z, absent = be.xp, panel.z, panel.table.absent
    (b, _, n), r = z.shape, orders.shape[0]
    assert panel.design is not None and panel.design.groups is not None
    labels = panel.design.groups
    options: dict[str, Any] = {"groups": groups, "tolerance": Tolerance(0.0)}

    def scores(places: Array) -> Array:
        sets, order, weights = places // r, xp.take(orders, places % r, axis=0), None
        if absent is not None:
            lacking = xp.take(absent, sets, axis=0)
            order = among_present_rows(be, order, lacking, layout)
            weights = xp.astype(~lacking, z.dtype)[:, :, None]
        entries = order if labels.shape[0] == 1 else order + n * sets[:, None]
        codes = xp.reshape(xp.take(xp.reshape(labels, (-1,)), xp.reshape(entries, (-1,))), (-1, n))
        arrays = (xp.take(z, sets, axis=0).mT, weights, codes)
        if lowered:
            statistic, full_rank = by_pooling(be, *arrays, groups=groups, ridge=4 * RIDGE), False
        else:
            statistic, full_rank = with_fallback(be, by_precisions, by_pooling, arrays, **options)
        found = wald_test(be, statistic, full_rank=full_rank)
        return xp.where(found.testable & (found.log_pvalue < 0), -found.log_pvalue, 0.0)

    if b == 0:
        return be.full((0, r), 0.0, z.dtype)
    cost = cost_per_wald_score(z, groups) // 8
    return xp.reshape(be.map_blocks(scores, (be.arange(b * r),), cost=cost), (b, r))


def cost_per_wald_score(z: Array, groups: int) -> int:
    """The array elements held for one data set under one arrangement."""
    _, k, n = z.shape
    return n * (4 * k + min(groups, 32) + (k * k if groups > k else 0)) + 8 * groups * k * k


@jit
def _threshold(be: Backend, panel: Panel, rounding: Array, layout: Layout, *, groups: int) -> Array:
    """The observed score, lowered by its rounding and that of the data, so that a tie is a hit."""
    xp, n = be.xp, panel.z.shape[-1]
    score = wald_scores(be, panel, layout.identity[None, :], layout, groups, lowered=True)[:, 0]
    # A score is about n θ / 2, and the errors are those of a correlation √θ.
    score = score - (slack_of(be, score) + rounding) * (2 * score + xp.sqrt(2 * n * (1 + score)))
    return xp.where(panel.testable & (score > 0), score, 0.0)
