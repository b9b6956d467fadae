"""Ellison's rule for populations: one product for most rows, and their distances for the rest.

`scores.first_nearest` is the rule itself. This screen gives the same labels, and flags the rows
where two classes are too close to call, which are then recomputed by the rule.

With z the whitened row, class j scores ``w[j] * (|z|² - 2 z·m[j] + |m[j]|²)``. Whitening costs more
than all the rest, but ``|z|²`` matters only as far as the weights w differ. So where they nearly
agree, only its leading terms are computed, and a bound stands for the others.
"""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, RowMap, Tree, has_kernels, jit
from ..._core.location import mapped_rows
from ..._core.parts import Parts, difference
from ..._core.sums import reciprocal
from ..._core.tolerances import precision
from ..manifolds.nearest import recompute_rows
from ..manifolds.prepared import Screen
from .scores import Problem, first_nearest

_MANY = 2**18
"""With this many numbers in the rows, it pays to look for terms of ``|z|²`` to leave out."""

_ROWS_PER_VARIABLE = 32
"""With fewer, the SVD that finds those terms costs more than whitening the rows."""

_WORTH_A_COPY = 128
"""A whitening matrix of up to this many columns is quick to copy in every call."""

_MARGIN = 0.1
"""How far the terms left out may move a difference of two scores. Few rows have closer scores."""


class _Terms(NamedTuple):
    """``0 <= |z|² - |y @ leading|² <= y² @ rest``, for y a row less the centre."""

    leading: Array  # (..., p, k)
    rest: Array | None  # (p,); None if what is left out cannot matter


def nearest_class(be: Backend, x: Parts, problem: Problem) -> Array:
    """The position of the nearest class ``(..., n)``; -1 for a row that is not finite."""
    x, problem = be.stop_gradient((x, problem))
    fit, screen = problem.fit, problem.fit.points.screen
    if not problem.one_metric or not fit.covariance.root.is_dense or fit.null_space is not None:
        return first_nearest(be, x, problem)
    assert screen is not None
    weight = 1 / problem.variances[..., None]
    if (absent := fit.means.undetermined) is not None:
        screen = screen._replace(constant=be.xp.where(absent[..., None], math.inf, screen.constant))
    found = screen_nearest_class(be, x, screen, weight, rounding=16 * precision(be, weight).eps)
    return recompute_rows(be, first_nearest, x, problem, *found)


@has_kernels
def screen_nearest_class(
    be: Backend, x: Parts, screen: Screen, weight: Array, *, rounding: float
) -> Tree:
    """The class of least weighted d², and flags for the rows where another is within rounding."""
    terms, offset_rounding = _Terms(screen.whiten, None), None
    if x[0].ndim == 2 and be.on_host(x[0]) and not be.is_traced(x, weight, screen):
        terms, offset_rounding = _shortcuts(be, x, screen, weight)
    return _screen(be, x, screen, weight, terms, offset_rounding, rounding=rounding)


def _shortcuts(be: Backend, x: Parts, screen: Screen, weight: Array) -> tuple[_Terms, Array | None]:
    """The terms of ``|z|²`` to compute; and, if the rows need no centring, what that costs."""
    xp, whiten, (n, p) = be.xp, screen.whiten, x[0].shape
    assert whiten is not None
    whole, weight_range = (_Terms(whiten, None), None), xp.max(weight) - xp.min(weight)
    if be.any(weight_range == 0):
        linear = _Terms(whiten[:, :0], None)
        if len(x) > 1 or n * p < _MANY:
            return linear, None
        # The scores lose this if the centre is taken out after the product instead of before.
        sizes = xp.abs(weight * screen.stacked) @ xp.abs(screen.centre[0]).mT
        rounding = 16 * precision(be, sizes).eps * xp.max(sizes)
        return linear, rounding if be.any(rounding < _MARGIN / 100) else None
    if n * p < _MANY or n < _ROWS_PER_VARIABLE * p:
        return whole
    squares, sample = be.squares(whiten), tuple(part[:: (n // 64) | 1, :] for part in x)
    typical = xp.mean(difference(be, sample, screen.centre) ** 2 @ squares)
    if not be.any(xp.isfinite(typical)):
        return whole
    values, vectors = be.svd(whiten * reciprocal(be, xp.sqrt(squares), squares > 0)[:, None])
    k = int(xp.count_nonzero(weight_range * typical * values**2 > _MARGIN))
    if k > whiten.shape[1] * 2 // 3:
        return whole
    return _Terms(whiten @ vectors[:, :k], squares * values[k] ** 2), None


@jit
def _screen(
    be: Backend,
    x: Parts,
    screen: Screen,
    weight: Array,
    terms: _Terms,
    offset_rounding: Array | None,
    *,
    rounding: float,
) -> Tree:
    """Positions from the expanded squares, and flags for the rows that need the fallback."""
    xp, c, k = be.xp, weight.shape[-2], terms.leading.shape[-1]
    heaviest = xp.max(weight, axis=-2)
    floor = rounding * heaviest * screen.reach**2
    # A device's kernels centre the rows as they read them, and store only their squared lengths.
    in_place = len(x) == 1 and len(screen.centre) <= 2
    in_place = in_place and not be.on_host(x[0]) and be.has_kernels_for(x[0])
    centring = RowMap(screen.centre[0], None, *screen.centre[1:2])
    # One product with the weights in its matrix saves passes over the rows, but copies that matrix.
    if one_product := not in_place and (k <= _WORTH_A_COPY or terms.rest is not None):
        slopes = xp.concat([terms.leading.mT, -weight * screen.stacked], axis=-2)
        intercepts = weight * screen.constant
    if offset_rounding is not None:
        intercepts, floor = intercepts - slopes @ screen.centre[0].mT, floor + offset_rounding
    rest = None if terms.rest is None else terms.rest * (heaviest - xp.min(weight, axis=-2))
    index = xp.astype(be.arange(c), xp.int8 if c < 2**7 else xp.int32)[:, None]

    def rows(*x: Array) -> Tree:
        y = x[0] if in_place or offset_rounding is not None else difference(be, x, screen.centre)
        if in_place:
            whole = mapped_rows(be, y, centring._replace(matrix=terms.leading), lengths=True)
            along = mapped_rows(be, y, centring._replace(matrix=screen.stacked.mT), lengths=False)
            scores = weight * (screen.constant - along.mT + whole[..., None, :])
        elif one_product:
            product = slopes @ y.mT  # (..., k + c, n)
            scores = product[..., k:, :]
            scores += intercepts
            if k:
                scores += weight * be.squares(product[..., :k, :], axis=-2)[..., None, :]
        else:
            whole = be.squares(y @ terms.leading)[..., None, :]
            scores = weight * (screen.constant - screen.stacked @ y.mT + whole)
        least = xp.min(scores, axis=-2)
        limit = least + (rounding * xp.abs(least) + floor)
        if rest is not None:
            y *= y
            limit += y @ rest
        close = xp.astype(scores <= limit[..., None, :], index.dtype)
        needs_fallback = (xp.sum(close, axis=-2, dtype=index.dtype) != 1) | ~xp.isfinite(limit)
        return xp.max(close * index, axis=-2), needs_fallback

    # The steps are many and short, so threads need large blocks to keep out of each other's way.
    *batch, _, p = x[0].shape
    cost = math.prod(batch) * (p + c) // 3
    best, needs_fallback = be.map_blocks(rows, x, axis=len(batch), cost=cost, at_least=max(256, k))
    return xp.astype(best, be.arange(0).dtype), needs_fallback
