"""Permutation p-values: score each block of arrangements, and count the hits."""

import math
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit, tree_map
from .arrangements import Arrangements, Layout
from .clusters import ClusterTally
from .families import least_log_pvalue, uneven_sizes
from .panels import Panel, Prepared, Scoring, Threshold
from .refitting import cost_per_refit, refit_where
from .rescoring import DIRECTION, DesignRows, cost_per_score, rescore
from .wald import cost_per_wald_score, wald_scores

_STEP = 256
"""The most arrangements scored at a time, so that memory does not grow with their number."""

_LEAST_ROOM = 2**23
"""Array elements that a step may hold on any library."""

_SKIPPED = -1.0
"""The score under an arrangement that a data set does not use."""


class _Tally(NamedTuple):
    hits: Array  # (b,)
    skipped: Array  # (b,)
    family_hits: Array | None  # (families, members)


class _Incomplete(NamedTuple):
    """The data sets of a panel that lack other rows than its fullest does."""

    z: Array
    table: DesignRows
    places: Array  # (b,): where each data set's scores are, once theirs follow the panel's


def resample(
    be: Backend,
    prepared: list[Prepared],
    arrangements: Arrangements,
    progress: bool | None,
    clusters: ClusterTally | None = None,
) -> list[Tree]:
    """For each panel the permutation p-values and the family-wise ones, ``(b,)``.

    With `clusters`, each data set's cluster and its p-value follow.
    """
    xp, layout = be.xp, arrangements.layout
    panels, scorings, thresholds = zip(*prepared, strict=True)
    size = min(arrangements.at_once, *(_step_size(be, *one[:2]) for one in prepared))
    size = size if be.compiles else min(size, arrangements.total)  # else a few shapes serve all
    incomplete = [_set_apart(be, panel) for panel in panels]

    def step(orders: Array, tallies: Tree) -> Tree:
        counts, scores, directions, least = [], [], [], None
        kept = clusters is not None
        for (panel, scoring, threshold), apart in zip(prepared, incomplete, strict=True):
            hits, skipped, own, found = _count(
                be, panel, apart, threshold, orders, layout, scoring=scoring, with_scores=kept
            )
            counts.append((hits, skipped))
            scores.append(found)
            if clusters is not None and clusters.signed:
                directions.append(_directions(be, panel, apart, orders, layout, scoring=scoring))
            least = own if least is None else xp.minimum(least, own)
        if clusters is not None:
            clusters.add(scores, directions)
        return tuple(
            _add(be, tally, *count, least, threshold.log_pvalue)
            for tally, count, threshold in zip(tallies, counts, thresholds, strict=True)
        )

    def zeros(like: Array) -> Array:
        return be.full(tuple(like.shape), 0, layout.identity.dtype)

    tallies = tuple(
        _Tally(*tree_map(zeros, (threshold.score, threshold.score, threshold.log_pvalue)))
        for threshold in thresholds
    )
    tallies, total, scored = arrangements.run(be, step, tallies, size, progress, panels)
    # Those scored beyond that were copies of the identity, and so were hits.
    results = list(_pvalues(be, panels, tallies, layout, total, total - scored, scorings=scorings))
    for at, found in enumerate([] if clusters is None else clusters.results(int(total) - scored)):
        (number, hits), dtype = (be.asarray(one, total.dtype) for one in found), panels[at].z.dtype
        share = xp.astype(hits, dtype) / xp.astype(total - tallies[at].skipped, dtype)
        pvalue = xp.where(panels[at].testable, xp.where(number < 0, 1.0, share), math.nan)
        results[at] = (*results[at], number, pvalue)
    return results


def _is_incomplete(be: Backend, panel: Panel) -> Array:
    assert panel.fullest is not None
    return be.xp.any(panel.table.absent != panel.fullest.absent, axis=-1) & panel.testable


def _set_apart(be: Backend, panel: Panel) -> _Incomplete | None:
    """Look for those data sets once, so that no block has to. A compiled block does it itself."""
    if panel.fullest is None or be.compiles or be.is_traced(panel):
        return None
    xp, flags, b = be.xp, _is_incomplete(be, panel), panel.z.shape[0]
    chosen, every = xp.nonzero(flags)[0], be.arange(b)
    z, table = tree_map(lambda array: xp.take(array, chosen, axis=0), (panel.z, panel.table))
    later = xp.cumulative_sum(xp.astype(flags, every.dtype)) + (b - 1)
    return _Incomplete(z, table, xp.where(flags, later, every))


def _step_size(be: Backend, panel: Panel, scoring: Scoring) -> int:
    """A power of two. NumPy takes a step in blocks of the batch, and others all at once."""
    held = 1
    at_once = be.compiles or not be.on_host(panel.z)
    if at_once and scoring.test == "wald":
        held = cost_per_wald_score(panel.z, scoring.groups)
    elif at_once:
        shared = panel.fullest is not None or panel.table.columns.shape[0] == 1
        one_pass = scoring.test == "pillai" and not scoring.nuisance
        held = cost_per_score(panel.z, panel.table, shared=shared, one_pass=one_pass)
        if (
            scoring.refits and panel.design is not None
        ):  # a compiled fallback takes a 64th at a time
            held += cost_per_refit(panel.z, panel.design) // 64
    room = max(be.block_size, _LEAST_ROOM * (2 if be.compiles else 1))
    room //= max(held * panel.z.shape[0], 1)
    return min(_STEP, 2 ** (max(room, 1).bit_length() - 1))


@jit
def _count(
    be: Backend,
    panel: Panel,
    apart: _Incomplete | None,
    threshold: Threshold,
    orders: Array,
    layout: Layout,
    *,
    scoring: Scoring,
    with_scores: bool,
) -> Tree:
    """Each data set's hits and skips, each family's least log p-values, and perhaps the scores."""
    xp, absent, skipped, least = be.xp, panel.table.absent, None, None
    scores = _scores(be, panel, apart, threshold, orders, layout, scoring)
    if scoring.may_enumerate and absent is not None:
        # Of all arrangements, those that leave the absent rows alone are all of the others'.
        moved = xp.astype(orders != layout.identity, scores.dtype)
        unused = (xp.astype(absent, scores.dtype) @ moved.mT > 0) & (layout.n_enumerated != 0)
        scores, skipped = xp.where(unused, _SKIPPED, scores), xp.count_nonzero(unused, axis=-1)
    if scoring.family is not None:
        least = least_log_pvalue(
            be, scoring.family, scoring.test, scores, panel.testable, panel.size
        )
    hits = xp.count_nonzero(scores >= threshold.score[:, None], axis=-1)
    return hits, skipped, least, scores if with_scores else None


def _scores(
    be: Backend,
    panel: Panel,
    apart: _Incomplete | None,
    threshold: Threshold,
    orders: Array,
    layout: Layout,
    scoring: Scoring,
) -> Array:
    if scoring.test == "wald":
        return wald_scores(be, panel, orders, layout, scoring.groups)
    z, table, design, *_ = panel
    options: Tree = {"test": scoring.test, "nuisance": scoring.nuisance}
    if scoring.groups:
        scores = be.full((z.shape[0], orders.shape[0]), 0.0, z.dtype)
    else:
        scores = _by_products(be, panel, apart, orders, layout, **options)
    if threshold.refit_from is None or design is None:
        return scores
    arrays = (z, design, table.absent, orders, layout)
    flags = scores >= threshold.refit_from[:, None]
    return refit_where(be, flags, scores, *arrays, groups=scoring.groups, **options)


def _by_products(
    be: Backend,
    panel: Panel,
    apart: _Incomplete | None,
    orders: Array,
    layout: Layout,
    **options: Any,
) -> Array:
    z, table, *_, fullest = panel
    scores = rescore(be, z, fullest or table, orders, layout, **options)
    if apart is not None and apart.z.shape[0]:
        own = rescore(be, apart.z, apart.table, orders, layout, **options)
        return be.xp.take(be.xp.concat([scores, own]), apart.places, axis=0)
    if apart is None and fullest is not None:
        return be.recompute_where(
            _is_incomplete(be, panel), scores, rescore, (z, table), (orders, layout), **options
        )
    return scores


@jit
def _directions(
    be: Backend,
    panel: Panel,
    apart: _Incomplete | None,
    orders: Array,
    layout: Layout,
    *,
    scoring: Scoring,
) -> Array:
    """Flags ``(b, r)`` for the effects that are positive."""
    options = {"test": DIRECTION, "nuisance": scoring.nuisance}
    return _by_products(be, panel, apart, orders, layout, **options) > 0


@jit
def _add(
    be: Backend, tally: _Tally, hits: Array, skipped: Array | None, least: Tree, threshold: Tree
) -> _Tally:
    found = _Tally(hits, skipped, None)
    if least is not None:
        reached = least[:, None, :] <= threshold[:, :, None]
        found = found._replace(family_hits=be.xp.count_nonzero(reached, axis=-1))
    return _Tally(
        *(
            old if old is None or new is None else old + be.xp.astype(new, old.dtype)
            for old, new in zip(tally, found, strict=True)
        )
    )


@jit
def _pvalues(
    be: Backend,
    panels: Tree,
    tallies: Tree,
    layout: Layout,
    total: Array,
    extra: Array,
    *,
    scorings: tuple[Scoring, ...],
) -> Tree:
    xp, dtype, uneven = be.xp, panels[0].z.dtype, None
    # Enumerated members that lack different rows share no arrangements: use Bonferroni's bound.
    if scorings[0].may_enumerate and any(panel.table.absent is not None for panel in panels):
        parts = [
            (scoring.family, xp.astype(panel.testable, dtype), panel.table.absent)
            for panel, scoring in zip(panels, scorings, strict=True)
            if scoring.family is not None
        ]
        uneven = uneven_sizes(be, parts) if parts else None
    results = []
    for panel, tally, scoring in zip(panels, tallies, scorings, strict=True):
        used = xp.astype(total - tally.skipped, dtype)
        single, corrected = xp.astype(tally.hits + extra, dtype) / used, None
        if (family := scoring.family) is not None:
            hits = family.scatter(be, tally.family_hits + extra)
            corrected = xp.maximum(xp.astype(hits, dtype) / used, single)
            if uneven is not None:
                members = family.scatter(be, xp.broadcast_to(uneven, tally.family_hits.shape))
                bound = xp.where(members * single < 1, members * single, 1.0)
                corrected = xp.where((members > 0) & (layout.n_enumerated != 0), bound, corrected)
        results.append(
            tree_map(
                lambda p, kept=panel.testable: xp.where(kept, p, math.nan), (single, corrected)
            )
        )
    return tuple(results)
