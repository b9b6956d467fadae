"""Ellison's rule for populations: one product for most rows, and their distances for the rest.

With z the whitened row, class j scores ``w[j] * (|z|² - 2 z·m[j] + |m[j]|²)``. Whitening costs more
than all the rest, but ``|z|²`` matters only as far as the weights w differ. So where they nearly
agree, only its leading terms are computed, and a bound stands for the others.
"""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.factorization import reciprocal
from ..._core.parts import Parts, difference
from ..._core.tolerances import precision
from ..manifolds.prepared import centre_of
from .scores import Problem, first_nearest, screen_of

_MANY = 2**18
"""Entries from which it pays to look for terms to leave out."""

_MARGIN = 0.1
"""What the terms left out may change between two scores of a typical row. Few rows are so close."""


class _Terms(NamedTuple):
    """``0 <= |z|² - |y @ leading|² <= y² @ rest``, for y a row less the centre."""

    leading: Array  # (..., p, k)
    rest: Array | None  # (p,); None if what is left out cannot matter


def nearest_class(be: Backend, x: Parts, problem: Problem) -> Array:
    """The position of the nearest class ``(..., n)``; -1 for a row that is not finite."""
    x, problem = be.stop_gradient((x, problem))
    scatter = problem.scatter
    extras = (problem.error, problem.means.error_root, scatter.wide, scatter.sharp)
    if any(extra is not None for extra in extras):
        return first_nearest(be, x, problem)
    terms = _terms(be, x, problem)
    linear = len(x) == 1 and terms.leading.shape[-1] == 0 and terms.rest is None
    centred = not (linear and be.any(_rounding_of_offset(be, problem) < _MARGIN / 100))
    quick, doubt = _by_one_product(be, x, problem, terms, centred=centred)
    if doubt.ndim == 1:
        return be.recompute_where(doubt, quick, first_nearest, (x,), (problem,))
    own = (x, problem._replace(share=None))
    return be.recompute_where(be.xp.any(doubt, axis=-1), quick, _by_data_set, own, (problem.share,))


def _by_data_set(be: Backend, x: Parts, problem: Problem, share: Array) -> Array:
    return first_nearest(be, x, problem._replace(share=share))


def _weights(problem: Problem) -> Array:
    return 1 / (problem.share + problem.means.leverage)[..., None]


def _terms(be: Backend, x: Parts, problem: Problem) -> _Terms:
    xp, whiten = be.xp, problem.scatter.whiten
    assert whiten is not None
    few = x[0].ndim > 2 or math.prod(x[0].shape) < _MANY
    if few or be.is_traced(x, problem) or not be.on_host(x[0]):
        return _Terms(whiten, None)
    weight = _weights(problem)
    spread = xp.max(weight) - xp.min(weight)
    if be.any(spread == 0):
        return _Terms(whiten[:, :0], None)
    squares = be.squares(whiten)
    sample = tuple(part[:: (part.shape[0] // 64) | 1, :] for part in x)
    typical = xp.mean(difference(be, sample, centre_of(be, problem.means.fitted)) ** 2 @ squares)
    if not be.any(xp.isfinite(typical)):
        return _Terms(whiten, None)
    values, vectors = be.svd(whiten * reciprocal(be, xp.sqrt(squares), squares > 0)[:, None])
    k = int(xp.count_nonzero(spread * typical * values**2 > _MARGIN))
    if k > whiten.shape[1] * 2 // 3:
        return _Terms(whiten, None)
    return _Terms(whiten @ vectors[:, :k], squares * values[k] ** 2)


@jit
def _by_one_product(
    be: Backend, x: Parts, problem: Problem, terms: _Terms, *, centred: bool
) -> Tree:
    """Positions from the expanded squares, and flags for the rows where they leave a doubt."""
    xp, k = be.xp, terms.leading.shape[-1]
    screen, weight = screen_of(be, problem.means.fitted, problem.scatter.whiten), _weights(problem)
    stacked = xp.concat([terms.leading.mT, -weight * screen.stacked], axis=-2)
    constant, heaviest = weight * screen.constant, xp.max(weight, axis=-2)
    rounding = 16 * precision(be, weight).eps
    floor = rounding * heaviest * screen.reach**2
    if not centred:
        constant = constant - stacked @ screen.centre[0].mT
        floor = floor + _rounding_of_offset(be, problem)
    rest = None if terms.rest is None else terms.rest * (heaviest - xp.min(weight, axis=-2))
    c = weight.shape[-2]
    index = xp.astype(be.arange(c), xp.int8 if c < 2**7 else xp.int32)[:, None]

    def rows(*x: Array) -> Tree:
        y = difference(be, x, screen.centre) if centred else x[0]
        product = stacked @ y.mT  # (..., k + c, n)
        scores = product[..., k:, :]
        scores += constant
        if k:
            scores += weight * be.squares(product[..., :k, :], axis=-2)[..., None, :]
        least = xp.min(scores, axis=-2)
        limit = least + (rounding * xp.abs(least) + floor)
        if rest is not None:
            y *= y
            limit += y @ rest
        close = xp.astype(scores <= limit[..., None, :], index.dtype)
        doubt = (xp.sum(close, axis=-2, dtype=index.dtype) != 1) | ~xp.isfinite(limit)
        return xp.max(close * index, axis=-2), doubt

    # The steps are many and short, so threads need large blocks to keep out of each other's way.
    *batch, _, p = x[0].shape
    cost = math.prod(batch) * (p + c) // 3
    best, doubt = be.map_blocks(rows, x, axis=len(batch), cost=cost, at_least=256)
    return xp.astype(best, be.arange(0).dtype), doubt


def _rounding_of_offset(be: Backend, problem: Problem) -> Array:
    """What the scores lose if the centre is taken out after the product instead of before."""
    xp, screen = be.xp, screen_of(be, problem.means.fitted, problem.scatter.whiten)
    terms = xp.abs(_weights(problem) * screen.stacked) @ xp.abs(screen.centre[0]).mT
    return 16 * precision(be, terms).eps * xp.max(terms)
