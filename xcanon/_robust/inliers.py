"""From a subset that holds no outlier to all the rows but the outliers.

Every row that the fit of the current rows does not reject joins them, until none is added. The fit
gets no consistency factor: it reaches its right size by taking the rows back. The plainly ordinary
rows come first, since a fit of few rows has little power to reject an outlier.

If the subset lies in a hyperplane, the rows off it may be mere ties, such as the other level of an
indicator. They get a trial. Concentration steps pick the half of them that fits best, which gives
the tied directions a variance. For a few more steps any row may leave as well as join, so that a
level ends up wholly in or wholly out.
"""

import math
from typing import NamedTuple

from .._backend import Array, Backend
from .concentration import nearest
from .rows import Rows, View, total

LEVEL = 0.01
"""The chance that the test rejects some row of a normal sample; at first, each row."""

_HALVING_STEPS, _OPEN_STEPS = 3, 4


class Growth(NamedTuple):
    """The state of the inliers. Its first three arrays are ``(b, n)``, and the rest ``(b, 1)``."""

    inliers: Array
    on_trial: Array  # the weights of the rows off the hyperplane
    guests: Array  # the weights with which those join the next fit
    steps: Array  # left in the trial
    tried: Array  # the rank before the last trial
    rank: Array
    cautious: Array  # the plainly ordinary rows are still being added
    going: Array


def first_growth(be: Backend, rows: Rows, subset: Array) -> Growth:
    none, zero = be.xp.zeros_like(rows.weights), be.xp.zeros_like(rows.count)
    return Growth(subset, none, none, zero, zero - 1, zero, zero == 0, zero == 0)


def next_growth(be: Backend, rows: Rows, last: Growth, view: View, repeated: Array) -> Growth:
    """Add rows, given the `view` from the inliers and their guests.

    Rows that are huge, hold a sentinel or are `repeated` get no trial.
    """
    xp, (_, weights, count, huge, sentinel) = be.xp, rows
    level = xp.where(last.cautious & (last.steps == 0), LEVEL, LEVEL / count)
    passed = (weights > 0) & ~view.off_span & ~_rejected(be, view, level)

    settled = huge | sentinel | repeated | last.inliers
    outside = xp.where(view.off_span & ~settled, weights, 0.0)
    opening = (last.steps == 0) & (view.rank > last.tried) & (total(be, outside) >= 2)
    halving = last.steps > _OPEN_STEPS
    inliers = xp.where(last.steps > 0, passed, last.inliers | passed)
    inliers = xp.where(opening | halving, last.inliers, inliers)
    on_trial = xp.where(opening, outside, last.on_trial)
    guests = xp.where(opening, outside, 0.0)
    guests = be.if_any(halving, guests, _better_half, view, on_trial, halving, guests)

    steps = xp.where(last.steps > 0, last.steps - 1, 0.0)
    changed = total(be, xp.where(inliers != last.inliers, weights, 0.0))
    return Growth(
        inliers,
        on_trial,
        guests,
        steps=xp.where(opening, float(_HALVING_STEPS + _OPEN_STEPS), steps),
        tried=xp.where(opening, view.rank, last.tried),
        rank=view.rank,
        cautious=last.cautious & (changed > LEVEL * count),
        going=opening | (last.steps > 0) | (changed > 0) | last.cautious,
    )


def _better_half(be: Backend, view: View, on_trial: Array, wanted: Array, other: Array) -> Array:
    """The nearer half of the rows on trial, at twice their weight so as to stand for them all."""
    distance = be.xp.where(view.off_span, math.inf, view.leverage)
    half = nearest(be, distance, on_trial, total(be, on_trial) / 2)
    return be.xp.where(wanted, 2 * half, other)


def _rejected(be: Backend, view: View, level: Array) -> Array:
    """Flags for the rows whose p-value as a new row, by the F law, is under `level`.

    The tail is the leading term of its saddlepoint expansion, with Stirling's correction. So far
    out it is within about a fifth of the exact tail, and it takes no loop.
    """
    xp = be.xp
    a, b = view.rank / 2, (view.count - view.rank) / 2
    ratio = view.leverage * (view.count / (view.count + 1))  # B / (1 - B), for B ~ Beta(a, b)
    excess = ratio / (1 + ratio) - a / (a + b)
    log_tail = (
        a * xp.log(ratio * b / a)
        - (a + b) * (xp.log1p(ratio) - xp.log1p(a / b))
        - xp.log(excess * xp.sqrt(2 * math.pi * (a + b) ** 3 / (a * b)))
        - (1 / a + 1 / b - 1 / (a + b)) / 12
    )
    return xp.isinf(ratio) | ((excess > 0) & (log_tail < xp.log(level)))
