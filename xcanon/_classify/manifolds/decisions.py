"""Rules on manifolds that need the true scale of the noise: Bayes scores and tests of fit.

Rows are ``(n, p)`` with one set of manifolds, or ``(b, n, p)`` with a set for each.
"""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.moments import over_rows
from ..._core.parts import Parts, difference
from ..._core.special.tails import chi2_tail
from ..._core.tolerances import precision
from . import nearest
from .prepared import Manifolds, of_manifold


class FitTest(NamedTuple):
    """The χ² test of each manifold. All are ``(..., 1, c)``."""

    dims: Array
    limits: Array  # the largest squared distance that passes; inf if the manifold fills the space
    repeats: Array  # flags for the manifolds that equal an earlier one


@jit
def squares_along(be: Backend, x: Parts, manifolds: Manifolds) -> Array:
    """Squared distances ``(..., n, c)`` from each offset to the rows' nearest points."""
    assert manifolds.whiten is not None
    dual = manifolds.whiten @ manifolds.axes

    def rows(*x: Array) -> Array:
        def along(j: int) -> Array:
            offset = tuple(of_manifold(be, part, j, -2)[..., None, :] for part in manifolds.offsets)
            return be.squares(difference(be, x, offset) @ of_manifold(be, dual, j, -3))

        return be.map_range(along, dual.shape[-3])

    return over_rows(be, rows, *x)


@jit
def log_scores(
    be: Backend,
    off: Array,
    along: Array,
    dims: Array,
    log_det: Array,
    spread: Array,
    priors: Array,
    *,
    p: int,
) -> Array:
    """The log of Ellison's (4), from the squared distances off and along each manifold.

    His exponent is ``(λ off + whole) / (1 + λ)``, where ``whole = off + along``.
    """
    xp, possible = be.xp, priors > 0
    share = xp.where(possible, priors / xp.sum(priors, axis=-1, keepdims=True), 1.0)
    volume = p * math.log(2 * math.pi) + log_det + xp.astype(dims, off.dtype) * xp.log1p(spread)
    constant = xp.where(possible, xp.log(share) - volume / 2, -math.inf)
    return constant - (off + along / (1 + spread)) / 2


@jit
def choose(be: Backend, squares: Array, test: FitTest) -> tuple[Array, Array]:
    """The nearest passing manifold of least dimension, or -1; and flags for where it has rivals."""
    xp, eps = be.xp, precision(be, squares).eps
    whole = xp.isinf(test.limits)
    dims = xp.astype(test.dims, squares.dtype)

    def rows(squares: Array) -> Tree:
        squares = xp.where(whole, 0.0, squares)
        passes = squares <= test.limits
        # Equal manifolds differ by rounding, which grows along them; only the first may win.
        eligible = passes & ~test.repeats
        least = xp.min(xp.where(eligible, dims, math.inf), axis=-1, keepdims=True)
        rivals = passes & (dims == least)
        squares = xp.where(rivals & eligible, squares, math.inf)
        best = xp.min(squares, axis=-1, keepdims=True)
        first = xp.argmax(xp.astype(squares <= best + eps**0.75 * (1 + best), xp.int8), axis=-1)
        return xp.where(xp.isfinite(best[..., 0]), first, -1), xp.count_nonzero(rivals, axis=-1) > 1

    return over_rows(be, rows, squares)


def pvalues(be: Backend, squares: Array, dims: Array, p: int) -> Array:
    """The chance of a larger squared distance, for `dims` of shape ``(..., 1, c)``."""
    xp = be.xp
    whole = dims == p
    df = xp.astype(xp.where(whole, 1, p - dims), squares.dtype)

    def rows(squares: Array) -> Array:
        return xp.where(whole, 1.0, chi2_tail(be, squares, df))

    return over_rows(be, rows, squares)


@jit
def count_decisions(
    be: Backend,
    means: Parts,
    draws: Array,
    root: Array,
    manifolds: Manifolds,
    test: FitTest | None,
    *,
    likelihood: bool,
) -> Array:
    """How often each label, and lastly -1, is chosen about each mean: ``(b, c, c + 1)``.

    `means` is ``(b, c, p)``, and the standard normal `draws` ``(n, c, p)`` serve every data set.
    """
    xp = be.xp
    (b, c, p), n = means[0].shape, draws.shape[0]
    shape = (b * n, p) if root.ndim == 3 else (b, n, p)

    def about(j: int) -> Array:
        noise = draws[:, j, :] @ of_manifold(be, root, j, -3)
        # The noise stays a part of its own, so that a large mean does not round it away.
        x = (*(part[:, j, :][:, None, :] for part in means), noise)
        x = tree_map(lambda part: xp.reshape(xp.broadcast_to(part, (b, n, p)), shape), x)
        if test is None:
            labels = nearest.nearest(be, x, manifolds, likelihood=likelihood)
        else:
            labels, _ = choose(be, nearest.squared_distances(be, x, manifolds), test)
        labels = xp.reshape(labels % (c + 1), (b, 1, n))
        return xp.count_nonzero(labels == be.arange(c + 1)[:, None], axis=-1)

    return be.map_range(about, c).mT
