"""Permutation p-values, and their family-wise correction by single-step min-p."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, staged, tree_map
from .._core.tolerances import precision
from .._inputs.checks import Index
from .._inputs.progress import progress_bar
from .arrangements import Arrangements, Layout
from .criteria import Dimensions, Score, log_pvalue
from .rescoring import SKIPPED, Kernel, Table, cost_per_score, project, rescore, score

_STEP = 256
"""The most arrangements scored at a time, so that memory does not grow with their number."""


class Panel(NamedTuple):
    """Data sets of one width, ready to be rescored."""

    z: Array  # (b, k, n); zero in absent rows, and for a data set that cannot be tested
    table: Table
    testable: Array  # (b,)
    size: Dimensions  # (b,)
    blur: Array  # (b,): the relative rounding of z
    usual: Table | None = None
    """With a table each only because rows are missing, that of the fullest data set."""


class Shape(NamedTuple):
    """What is fixed about a panel."""

    kernel: Kernel
    batch: Index
    family: Index | None  # the axes of `batch` that a family runs along


class _Bar(NamedTuple):
    """What a rearranged data set, or its family, must reach to count as a hit."""

    score: Array  # (b,)
    log_pvalue: Array | None  # (families, members)


class _Tally(NamedTuple):
    hits: Array  # (b,)
    skipped: Array  # (b,)
    family_hits: Array | None  # (families, members)


def resample(
    be: Backend,
    panels: list[Panel],
    shapes: list[Shape],
    arrangements: Arrangements,
    progress: bool | None,
) -> list[tuple[Array, Array | None]]:
    """For each panel the permutation p-values and the family-wise ones, ``(b,)``."""
    xp = be.xp
    layout = arrangements.layout
    pairs = list(zip(panels, shapes, strict=True))
    bars = [_bar(be, panel, layout.identity, shape=shape) for panel, shape in pairs]
    size = min(arrangements.at_once, *(_step_size(be, *pair) for pair in pairs))

    def step(orders: Array, tallies: Tree) -> Tree:
        counts, least = [], None
        for (panel, shape), bar in zip(pairs, bars, strict=True):
            hits, skipped, own = _count(be, panel, bar.score, orders, layout, shape=shape)
            counts.append((hits, skipped))
            least = own if least is None else xp.minimum(least, own)
        least = None if least is None else xp.sort(least, axis=-1)
        return tuple(
            _add(be, tally, *count, least, bar.log_pvalue)
            for tally, count, bar in zip(tallies, counts, bars, strict=True)
        )

    def zeros(like: Array) -> Array:
        return be.full(tuple(like.shape), 0, layout.identity.dtype)

    tallies = tuple(_Tally(*tree_map(zeros, (bar.score, *bar))) for bar in bars)
    blocks = arrangements.in_steps(be, size)
    if be.is_lazy(tuple(panels), layout):
        every = xp.concat(list(blocks))
        tallies = be.loop(every.shape[0], lambda at, state: step(every[at], state), tallies)
    else:
        with progress_bar(arrangements.total, progress, "resamples") as shown:
            for block in blocks:
                for at in range(block.shape[0]):
                    tallies = step(block[at, ...], tallies)
                    shown.update(min(size, arrangements.total - shown.n))

    # Random arrangements are joined by the observed one.
    total = be.asarray(arrangements.total + 1, layout.identity.dtype)
    if layout.listed is not None:
        total = xp.where(layout.listed > 0, xp.astype(layout.listed, total.dtype), total)
    # Those scored beyond that were copies of the identity, and so were hits.
    extra = total - (arrangements.total + -arrangements.total % size)
    return list(_pvalues(be, tuple(panels), tallies, layout, total, extra, shapes=tuple(shapes)))


def _step_size(be: Backend, panel: Panel, shape: Shape) -> int:
    """A power of two. A compiled step holds all its products at once; others only their scores."""
    held = panel.z.shape[0]
    if be.differentiable:
        shared = panel.usual is not None or panel.table.columns.shape[0] == 1
        held *= cost_per_score(panel.z, panel.table, shape.kernel, shared=shared)
    room = max(be.block_size, 2**24 if be.differentiable else 2**23) // max(held, 1)
    return min(_STEP, 2 ** (max(room, 1).bit_length() - 1))


def _by_family(be: Backend, array: Array, shape: Shape) -> Array:
    """``(b, ...)`` as ``(families, members, ...)``."""
    xp, batch, family = be.xp, shape.batch, shape.family or ()
    others = [axis for axis in range(len(batch)) if axis not in family]
    rest = tuple(array.shape[1:])
    order = (*others, *family, *range(len(batch), len(batch) + len(rest)))
    sizes = [math.prod(batch[axis] for axis in axes) for axes in (others, family)]
    return xp.reshape(xp.permute_dims(xp.reshape(array, (*batch, *rest)), order), (*sizes, *rest))


def _from_family(be: Backend, array: Array, shape: Shape) -> Array:
    """``(families, members)`` as ``(b,)``."""
    xp, batch, family = be.xp, shape.batch, shape.family or ()
    order = [*(axis for axis in range(len(batch)) if axis not in family), *family]
    array = xp.reshape(array, tuple(batch[axis] for axis in order))
    return xp.reshape(xp.permute_dims(array, tuple(map(order.index, range(len(batch))))), (-1,))


@staged
def _bar(be: Backend, panel: Panel, identity: Array, *, shape: Shape) -> _Bar:
    """The observed score, lowered by its rounding so that a tie is a hit."""
    xp, kernel = be.xp, shape.kernel
    cross, left = project(be, panel.z, xp.take(panel.table.columns, identity, axis=2), 1, kernel)
    rank, hypothesis, error = panel.size
    # The blur bounds the error of a row in every direction at once; in a score these average out.
    slack = 2 * panel.blur / xp.where(rank > 1, rank, 1.0) + max(
        2 * precision(be, cross).eps ** 0.75, 1e-10
    )
    slack = xp.where(slack < 1e-3, slack, 1e-3)
    if kernel.careful:  # here it is the sine of an angle that is blurred
        found = score(be, cross, left, kernel)[:, 0]
        lowered = 1 / ((1 + slack) / xp.sqrt(found) + slack) ** 2
    else:  # shrinking the products, and not the score, allows for how steep it is near θ = 1
        lowered = score(be, cross * (1 - slack[:, None, None, None]), None, kernel)[:, 0]
    lowered = lowered - slack * rank * hypothesis / (hypothesis + error)
    lowered = xp.where(panel.testable & (lowered > 0), lowered, 0.0)
    if shape.family is None:
        return _Bar(lowered, None)
    log_p = log_pvalue(be, kernel.test, Score(lowered), panel.size)
    return _Bar(lowered, _by_family(be, log_p, shape))


@staged
def _count(
    be: Backend, panel: Panel, bar: Array, orders: Array, layout: Layout, *, shape: Shape
) -> Tree:
    """Each data set's hits and skips among `orders`, and each family's least log p-values."""
    xp, kernel, absent = be.xp, shape.kernel, panel.table.absent
    scores = rescore(be, panel.z, panel.usual or panel.table, orders, layout, kernel=kernel)
    if panel.usual is not None:
        unusual = xp.any(absent != panel.usual.absent, axis=-1) & panel.testable
        own = (panel.z, panel.table)
        scores = be.repair(unusual, scores, rescore, own, (orders, layout), kernel=kernel)
    hits = xp.count_nonzero(scores >= bar[:, None], axis=-1)
    skipped = None
    if kernel.may_enumerate and absent is not None:
        skipped = xp.count_nonzero(scores == SKIPPED, axis=-1)
    return hits, skipped, None if shape.family is None else _least(be, scores, panel, shape)


def _least(be: Backend, scores: Array, panel: Panel, shape: Shape) -> Array:
    """The least log p-value in each family under each arrangement, ``(families, r)``.

    Among members with the same degrees of freedom, only the largest score needs its tail.
    """
    xp = be.xp
    scores, waiting, size = tree_map(
        lambda array: _by_family(be, array, shape), (scores, panel.testable, panel.size)
    )

    def take_alike(state: Tree) -> Tree:
        waiting, least = state
        first = xp.argmax(xp.astype(waiting, xp.int8), axis=1, keepdims=True)
        own = tree_map(lambda array: xp.take_along_axis(array, first, axis=1), size)
        alike = waiting
        for array, value in zip(size, own, strict=True):
            alike = alike & (array == value)
        best = xp.max(xp.where(alike[:, :, None], scores, SKIPPED), axis=1)
        log_p = log_pvalue(be, shape.kernel.test, Score(best), own)
        return waiting & ~alike, xp.where((best >= 0) & (log_p < least), log_p, least)

    start = be.full((scores.shape[0], scores.shape[2]), math.inf, scores.dtype)
    if scores.shape[1] == 0:
        return start
    return be.loop_while(lambda state: state[0], take_alike, (waiting, start))[1]


@staged
def _add(
    be: Backend, tally: _Tally, hits: Array, skipped: Array | None, least: Tree, bar: Tree
) -> _Tally:
    found = _Tally(hits, skipped, None if least is None else _at_most(be, least, bar))
    return _Tally(
        *(
            old if old is None or new is None else old + be.xp.astype(new, old.dtype)
            for old, new in zip(tally, found, strict=True)
        )
    )


def _at_most(be: Backend, ascending: Array, limits: Array) -> Array:
    """How many in each sorted row, whose length is a power of two, are at most each limit."""
    xp, step = be.xp, ascending.shape[1]
    count = be.full(tuple(limits.shape), 0)
    for stride in [*(step >> shift for shift in range(1, step.bit_length())), 1]:
        under = xp.take_along_axis(ascending, count + (stride - 1), axis=1) <= limits
        count = xp.where(under, count + stride, count)
    return count


@staged
def _pvalues(
    be: Backend,
    panels: Tree,
    tallies: Tree,
    layout: Layout,
    total: Array,
    extra: Array,
    *,
    shapes: tuple[Shape, ...],
) -> Tree:
    xp, dtype = be.xp, panels[0].z.dtype
    uneven = _uneven_families(be, panels, shapes)
    results = []
    for panel, tally, shape in zip(panels, tallies, shapes, strict=True):
        used = xp.astype(total - tally.skipped, dtype)
        single, corrected = xp.astype(tally.hits + extra, dtype) / used, None
        if tally.family_hits is not None:
            hits = _from_family(be, tally.family_hits + extra, shape)
            corrected = xp.maximum(xp.astype(hits, dtype) / used, single)
            if uneven is not None:
                members = _from_family(be, xp.broadcast_to(uneven, tally.family_hits.shape), shape)
                bound = xp.where(members * single < 1, members * single, 1.0)
                corrected = xp.where((members > 0) & (layout.listed != 0), bound, corrected)
        results.append(
            tree_map(
                lambda p, kept=panel.testable: xp.where(kept, p, math.nan), (single, corrected)
            )
        )
    return tuple(results)


def _uneven_families(be: Backend, panels: Tree, shapes: tuple[Shape, ...]) -> Array | None:
    """The size ``(families, 1)`` of those whose members lack different rows, and 0 for others.

    Under enumeration such members use different arrangements, which leaves Bonferroni's bound.
    """
    xp = be.xp
    if shapes[0].family is None or not shapes[0].kernel.may_enumerate:
        return None
    if all(panel.table.absent is None for panel in panels):
        return None
    members = lacking = be.asarray(0.0, panels[0].z.dtype)
    for panel, shape in zip(panels, shapes, strict=True):
        testable = xp.astype(_by_family(be, panel.testable, shape), members.dtype)
        members = members + xp.sum(testable, axis=1, keepdims=True)
        if panel.table.absent is not None:
            absent = xp.astype(_by_family(be, panel.table.absent, shape), members.dtype)
            lacking = lacking + (testable[:, None, :] @ absent)[:, 0, :]
    uneven = xp.any((lacking > 0) & (lacking < members), axis=1, keepdims=True)
    return xp.where(uneven, members, 0.0)
