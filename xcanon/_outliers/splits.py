"""Clusters that hyperplanes split off better than normal data would allow.

A cluster hides from distances by inflating the variance along its own direction, so that direction
is sought by projection pursuit. Each step turns the projections into soft labels, and moves to the
discriminant axis of the labels. Only products with the whitened rows are needed.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, has_kernels
from .._core.moments import gram_of
from .sample import SearchSample

STEPS = 12

_SLACK = 3.0
"""The log of the number of splits so good that normal data may be expected to give."""


class Direction(NamedTuple):
    """Where a search starts, and what it looks for. `pursue` explains the last six numbers."""

    place: float  # of the first row, from 0 to 1 in order of leverage; or `_SKEWNESS`
    turned: bool  # whether the start is turned towards the axes of least kurtosis
    centre: float
    width: float
    bend: float
    damping: float
    low: float
    high: float


def _one_side(place: float, turned: bool, cut: float) -> Direction:
    """For a cluster beyond `cut` standard deviations."""
    return Direction(place, turned, cut, 1.2, 1.0, 0.75, -math.inf, cut)


def _both_sides(place: float) -> Direction:
    """For two opposite clusters."""
    return Direction(place, False, 0.0, 2.0, 9.0, 0.4, -0.9, 0.9)


_SKEWNESS = -1.0
"""The place that stands for a start from the skewness vector."""

DIRECTIONS = (
    _one_side(_SKEWNESS, False, 0.7),
    _one_side(_SKEWNESS, True, 0.5),
    _one_side(_SKEWNESS, False, 1.0),
    _both_sides(0.8),
    _one_side(0.5, True, 0.7),
    _one_side(0.7, False, 1.0),
    _both_sides(0.65),
    _both_sides(0.9),
    _one_side(0.4, False, 0.5),
    _one_side(0.1, False, 0.7),
    _one_side(0.05, True, 0.5),
    _one_side(0.99, False, 1.3),
    *map(_both_sides, (0.55, 0.73, 0.85, 0.95)),
)
"""Data of rank r take the first 4 r."""


def set_aside(be: Backend, sample: SearchSample) -> Array:
    """Flags ``(b, n)`` for the rows on the smaller sides of the splits.

    The sample's distinct rows must be whitened, with divisor n.
    """
    xp, z, used, order = be.xp, sample.z, sample.distinct, sample.order
    n, rank, half = sample.count[:, :, None], sample.rank, sample.half
    table = be.asarray([list(each) for each in DIRECTIONS[: 4 * z.shape[2]]], z.dtype)
    starts = _starts(be, sample, table)
    axes, above, below = pursue(be, z, used, starts, table[:, 2:], steps=STEPS)

    explained = be.squares(axes)[:, :, None] / (above + below - (above - below) ** 2)
    significant = _evidence(be, explained, above, below, n, rank[:, :, None]) > -_SLACK
    # What is set aside is the smaller side, or else the two tails.
    swapped = above + below > 0.5
    size = xp.where(swapped, 1 - above, above + below)
    significant = significant & (size * n < n - half[:, :, None] + 0.5)
    significant = (
        significant & (xp.astype(be.arange(table.shape[0]), z.dtype) < 4 * rank)[:, :, None]
    )
    if be.on_host(z) and be.any(significant) is False:
        return be.full(used.shape, False)
    low, high = table[:, 6:7], table[:, 7:]
    low, high = xp.where(swapped, high, low), xp.where(swapped, math.inf, high)
    # Real data have lumps that split off too. Small, clean sides go first, while enough rows stay.
    priority = xp.where(significant, 1 / (size * size * (1 - explained)), 0.0)

    def of_rows(z: Array, axes: Array, low: Array, high: Array, priority: Array) -> Array:
        t = be.product(axes / xp.sqrt(be.squares(axes))[:, :, None], z.mT)
        return xp.max(xp.astype((t > high) | (t < low), z.dtype) * priority, axis=1)

    priority = be.map_blocks(
        of_rows, (z, axes, low, high, priority), cost=z.shape[1] * len(DIRECTIONS)
    )
    ascending = xp.sort(xp.where(used > 0, priority, math.inf), stable=False)
    place = xp.maximum(xp.minimum(half, n[:, :, 0]), xp.ones_like(half)) - 1
    return priority > xp.take_along_axis(ascending, xp.astype(place, order.dtype), axis=1)


def _starts(be: Backend, sample: SearchSample, table: Array) -> Array:
    """The first directions ``(b, directions, k)``, none of which depends on the coordinates."""
    xp, z, order, place = be.xp, sample.z, sample.order, table[:, :1]
    n, rank = sample.count[:, :, None], sample.rank
    weights = sample.distinct * (be.squares(z) - rank)
    places = xp.astype(xp.where(place > 0, place * n, 0.0)[:, :, 0], order.dtype)
    rows = be.take_rows(z, xp.take_along_axis(order, places, axis=1))
    starts = xp.where(place < 0, be.product(weights[:, None, :], z), rows)

    # Two like clusters have no skewness, and a low kurtosis. This power of the kurtosis matrix,
    # standardised and less 1, favours the axes of its least eigenvalues.
    kurtosis = gram_of(be, z, weights[:, :, None])
    rank, live = rank[:, :, None], be.diagonal(kurtosis)[:, None, :] != 0
    identity = xp.where(live, be.eye(z.shape[2], z.dtype), 0.0)
    kurtosis = kurtosis - xp.sum(be.diagonal(kurtosis), axis=-1)[:, None, None] / rank * identity
    size = xp.sqrt(xp.sum(be.squares(kurtosis), axis=-1)[:, None, None] / rank)
    kurtosis = kurtosis / (size + n / 100) - identity
    for _ in range(2):
        kurtosis = be.product(kurtosis, kurtosis)
    return xp.where(table[:, 1:2] > 0, be.product(starts, kurtosis), starts)


@has_kernels
def pursue(be: Backend, z: Array, used: Array, starts: Array, table: Array, *, steps: int) -> Tree:
    """Take `steps` of projection pursuit from `starts`, and then label the rows 1, 0 or -1.

    Returns the mean ``(b, directions, k)`` of label times row, and the shares with 1 and with -1.
    A row of `table` holds a centre, width, bend, damping, low and high. The soft label of a
    projection is a polynomial in u, its distance from the centre in widths, clipped to ±1. Its
    slope is ``(1 - u²)(1 - bend u²)``: a smooth step for a bend of 1, and a wave for a larger one.
    The hard label is 1 above high, and -1 below low.
    """
    xp = be.xp
    centre, width, bend, damping, low, high = (table[:, at : at + 1] for at in range(6))
    count, one = xp.sum(used, axis=1, keepdims=True), xp.ones_like(centre[:1, :])
    share = used / count
    z = z * used[:, :, None]
    leverage, averaged = (be.squares(z) * share)[:, None, :], z * share[:, :, None]

    def mean(values: Array) -> Array:
        return be.product(values, share[:, :, None])

    def standardised(t: Array) -> Array:
        return t * xp.sqrt(count / be.squares(t))[:, :, None]

    def step(_: Array, t: Array) -> Array:
        u = (t - centre) / width
        u = xp.maximum(xp.minimum(u, one), -one)
        square = u * u
        slope = mean((1 - square) * (1 - bend * square)) / width
        label = u * (1 - square * ((1 + bend) / 3 - bend / 5 * square))
        del u, square
        # Normal data would give back t times the mean slope, so Newton's method takes that off.
        label = label - mean(label) - damping * slope * t
        # A row does not vote for itself.
        return standardised(be.product(be.product(label, averaged), z.mT) - leverage * label)

    t = be.loop(steps, step, standardised(be.product(starts, z.mT)))
    above, below = xp.astype(t > high, z.dtype), xp.astype(t < low, z.dtype)
    return be.product(above - below, averaged), mean(above), mean(below)


def _evidence(
    be: Backend, explained: Array, above: Array, below: Array, n: Array, rank: Array
) -> Array:
    """Minus the log of the number of labellings so well `explained` that normal data would give.

    For labels fixed beforehand, the share of their variance that is explained has a Beta law. This
    is Chernoff's bound on its tail, times the number of labellings with these shares. It is -inf
    for an exact split, which is that of an indicator.
    """
    xp, usual = be.xp, rank / (n - 1)
    divergence = usual * xp.log(usual / explained)
    divergence = divergence + (1 - usual) * xp.log((1 - usual) / (1 - explained))
    entropy = -sum(
        share * xp.log(xp.where(share > 0, share, 1.0))
        for share in (above, below, 1 - above - below)
    )
    inexact = explained < 1 - float(xp.finfo(explained.dtype).eps) ** (2 / 3)
    return xp.where(
        (explained > usual) & inexact, (n - 1) / 2 * divergence - n * entropy, -math.inf
    )
