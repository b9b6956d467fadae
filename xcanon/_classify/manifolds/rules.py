"""The rules that need the true scale of the noise: Bayes scores, tests of fit and error rates.

Rows and manifolds are laid out as in `nearest`.
"""

import math
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Record, Tree, backend_of, jit, tree_map
from ..._core.parts import Parts
from ..._core.special.tails import chi2_tail
from ..._core.sums import over_rows
from ..._core.tolerances import precision
from ..._inputs.arrays import Received
from ..._inputs.checks import broadcast_batches, check_memory, either, mark, read_rng
from ..._inputs.new_rows import NewRows
from ..by_class import read_between, read_not_negative, read_priors
from . import marginal, nearest
from .hotelling import Estimate, log_pvalues, require_law
from .prepared import Manifolds, first_flag, of_manifold

_SIMULATED = 2**23
"""Array elements that a block of simulated rows may fill."""


class Decision(Record):
    """The outcome of testing each manifold's fit. Made by `ManifoldClassifier.decide`.

    Attributes
    ----------
    label : array of int, shape (..., n)
        Among the manifolds of lowest dimension that pass, the nearest, and the first on ties.
        It is -1 if none passes, and -2 for invalid input.
    ambiguous : array of bool, shape (..., n)
        Whether another manifold of that dimension passes too.
    pvalues : array, shape (..., n, c)
        For each manifold, the chance of a larger distance if the mean lies in it.
    """

    label: Array
    ambiguous: Array
    pvalues: Array


class Confusion(Record):
    """Simulated chances of each decision. Made by `ManifoldClassifier.confusion`.

    Attributes
    ----------
    probabilities : array, shape (..., c, c), or (..., c, c + 1) with `alpha`
        Row j is for true mean j, and column i for decision i. The extra column is for "none".
    standard_errors : array, of the same shape
        The binomial ``sqrt(q * (1 - q) / n_samples)`` of each probability q.
    """

    probabilities: Array
    standard_errors: Array


class Noise(NamedTuple):
    """What the rules need beside the distances. The axis for manifolds may have length 1."""

    root: Array  # (..., c, p, p); ``root.mT @ root`` is the covariance
    log_det: Array  # (..., c)
    repeats: Array  # (..., c), flags for the manifolds that equal an earlier one in law
    estimate: Estimate | None = None  # None if the covariance is known


class FitTest(NamedTuple):
    """The test of each manifold. The arrays broadcast to ``(..., 1, c)``."""

    dims: Array
    constraints: Array  # as floats; 0 if the manifold fills the space
    limits: Array  # the largest squared distance that passes; with an `estimate`, the least log p
    repeats: Array  # flags for the manifolds that equal an earlier one
    estimate: Estimate | None


def beside(rows: NewRows, tree: Tree) -> Tree:
    """Arrays of a classifier in the library and dtype of flattened rows, and laid out like them."""
    return rows.flat_model(rows.moved(tree)) if rows.model.batch else rows.moved(tree)


def moved_manifolds(rows: NewRows, own: Manifolds) -> Manifolds:
    """The manifolds in the library and dtype of the rows, with every digit of their offsets."""
    if rows.matches_model:
        return own
    manifolds = rows.moved(own._replace(offsets=()))
    screen = own.screen and manifolds.screen._replace(centre=rows.moved_exactly(own.screen.centre))
    return manifolds._replace(offsets=rows.moved_exactly(own.offsets), screen=screen)


# Bayes scores


def log_scores(
    rows: NewRows,
    manifolds: Manifolds,
    dims: Array,
    noise: Noise,
    spread: Received,
    priors: Received | None,
    *,
    about_origin: bool,
) -> Array:
    """The prior is centred on each offset, or on the point nearest the origin if `about_origin`."""
    be, xp, (c, p) = rows.be, rows.be.xp, manifolds.axes.shape[-3:-1]
    if spread.shape[-1:] not in ((), (1,), (c,)):
        raise ValueError(
            f"`spread` must be one number, or have shape (..., {c}) with one for each manifold; "
            f"got {spread.shape}."
        )
    # The distances are computed once, however many priors they are to meet.
    batch = broadcast_batches(
        x=rows.batch, spread=spread.shape[:-1], priors=priors.shape[:-1] if priors else ()
    )
    shape = (*batch, *rows.shape[len(rows.batch) :], c)
    check_memory(be, manifolds.axes, shape, "A result", "Pass fewer rows at a time.")
    spreads, bad_spread = read_not_negative(be, spread, "spread", rows.dtype)
    chances, bad_priors = be.full((c,), 1.0, rows.dtype), None
    if priors is not None:
        chances, bad_priors = read_priors(be, priors, rows.dtype)

    centres = (xp.zeros_like(manifolds.offsets[0]),) if about_origin else manifolds.offsets
    own_dims, log_det = (array[..., None, :] for array in rows.moved((dims, noise.log_det)))
    by_row, share = (*rows.batch, rows.given.shape[-2], c), 1 / (1 + spreads)
    if rows.missing is None and share.ndim == 1 and not about_origin:
        share = xp.broadcast_to(share, manifolds.axes.shape[:-2])
        squares = xp.reshape(nearest.squares_with_prior(be, rows.parts, manifolds, share), by_row)
    else:
        off = nearest.squared_distances(be, rows.parts, manifolds)
        along = nearest.squares_along(be, rows.parts, manifolds._replace(offsets=centres))
        if rows.missing is not None:
            usual = marginal.Terms(off, along, beside(rows, dims)[..., None, :], xp.zeros_like(off))
            seen = marginal.terms(rows, manifolds, usual, about_origin=about_origin)
            lost = xp.sum(xp.astype(rows.missing, rows.dtype), axis=-1, keepdims=True)
            off, along, own_dims = seen.off, seen.along, xp.reshape(seen.dims, by_row)
            log_det = log_det + xp.reshape(seen.log_det - lost * math.log(2 * math.pi), by_row)
        squares = xp.reshape(off, by_row) + xp.reshape(along, by_row) * share[..., None, :]
    terms = squares, own_dims, log_det, spreads[..., None, :], chances[..., None, :]
    scores = _log_density(be, *terms, p=p)
    bad = rows.invalidate(bad_spread, bad_priors).bad
    return xp.reshape(scores if bad is None else xp.where(bad[..., None], math.nan, scores), shape)


@jit
def _log_density(
    be: Backend,
    squares: Array,
    dims: Array,
    log_det: Array,
    spread: Array,
    priors: Array,
    *,
    p: int,
) -> Array:
    """The log of Ellison's (4). The `squares` off and along a manifold count 1 and 1 / (1 + λ).

    His exponent is ``(λ off + whole) / (1 + λ)``, where ``whole = off + along``.
    """
    xp, possible = be.xp, priors > 0
    share = xp.where(possible, priors / xp.sum(priors, axis=-1, keepdims=True), 1.0)
    volume = p * math.log(2 * math.pi) + log_det + xp.astype(dims, squares.dtype) * xp.log1p(spread)
    scores = squares + xp.where(possible, volume - 2 * xp.log(share), math.inf)
    scores *= -0.5
    return scores


# Tests of fit


def decide(
    rows: NewRows, manifolds: Manifolds, dims: Array, noise: Noise, alpha: Received
) -> Decision:
    """Test each manifold's fit to each row, and choose the simplest that passes."""
    be, xp = rows.be, rows.be.xp
    squares = nearest.squared_distances(be, rows.parts, manifolds)
    rows, (dims, repeats, estimate) = _tested(rows, dims, noise)
    if rows.missing is not None:  # each row becomes a data set, with dimensions of its own
        seen = marginal.terms(rows, manifolds, marginal.Terms(squares, squares, dims, squares))
        dims = xp.astype(seen.dims, dims.dtype) + xp.count_nonzero(rows.missing, axis=-1)[..., None]
        dims = xp.clip(dims, max=rows.model.p)  # which only a row with no variable exceeds
        squares, dims, repeats, estimate = _with_row_axis((seen.off, dims, repeats, estimate))
    rows, test = _fit_test(rows, dims, repeats, estimate, alpha)
    label, ambiguous = _choose(be, *be.stop_gradient((squares, test)))
    pvalues = _pvalues(be, squares, test)
    if rows.missing is not None:
        label, ambiguous, pvalues = label[..., 0], ambiguous[..., 0], pvalues[..., 0, :]
    return Decision(rows.finish(label, -2), rows.finish(ambiguous, False), rows.finish(pvalues))


def _with_row_axis(tree: Tree) -> Tree:
    return tree_map(lambda array: array[..., None, :], tree)


def _tested(rows: NewRows, dims: Array, noise: Noise) -> tuple[NewRows, Tree]:
    """The dimensions, the repeats and any estimate, laid out beside rows that can be tested."""
    if noise.estimate is not None:
        own = backend_of(dims)
        with own.context():
            untestable = require_law(own, dims, rows.model.p, noise.estimate)
        rows = rows.invalidate(untestable)
    return rows, _with_row_axis(beside(rows, (dims, noise.repeats, noise.estimate)))


def _fit_test(
    rows: NewRows, dims: Array, repeats: Array, estimate: Estimate | None, alpha: Received
) -> tuple[NewRows, FitTest]:
    """The tests at level `alpha`. Under a trace, a bad level leaves every row without a result."""
    be, xp, p = rows.be, rows.be.xp, rows.model.p
    wanted = "is the chance of rejecting a true manifold, and must lie between 0 and 1"
    level, bad = read_between(alpha, "alpha", 0, 1, wanted)
    rows, source, constraints = (
        rows.invalidate(bad),
        backend_of(level),
        xp.astype(p - dims, rows.dtype),
    )
    if estimate is not None:
        least = be.asarray(source.xp.log(level), rows.dtype)
        return rows, FitTest(dims, constraints, least, repeats, estimate)
    df = source.xp.astype(p - source.arange(p), level.dtype)
    table = be.asarray(2 * source.special("gammainccinv", df / 2, level), rows.dtype)
    table = xp.concat([table, be.full((1,), math.inf, rows.dtype)])
    limits = xp.take(table, xp.reshape(xp.where(dims < 0, 0, dims), (math.prod(dims.shape),)))
    return rows, FitTest(dims, constraints, xp.reshape(limits, dims.shape), repeats, None)


@jit
def _choose(be: Backend, squares: Array, test: FitTest) -> tuple[Array, Array]:
    """The nearest passing manifold of least dimension, or -1; and flags for where it has rivals."""
    xp, eps = be.xp, precision(be, squares).eps
    whole = test.constraints == 0
    dims = xp.astype(test.dims, squares.dtype)

    def rows(squares: Array) -> Tree:
        squares = xp.where(whole, 0.0, squares)
        if test.estimate is None:
            passes = squares <= test.limits
        else:
            tails = log_pvalues(be, squares, xp.where(whole, 1.0, test.constraints), test.estimate)
            passes = whole | (tails >= test.limits)
        # Equal manifolds differ by rounding, which grows along them; only the first may win.
        eligible = passes & ~test.repeats
        least = xp.min(xp.where(eligible, dims, math.inf), axis=-1, keepdims=True)
        rivals = passes & (dims == least)
        squares = xp.where(rivals & eligible, squares, math.inf)
        best = xp.min(squares, axis=-1, keepdims=True)
        nearest_rivals = (squares <= best + eps**0.75 * (1 + best)) & xp.isfinite(best)
        return first_flag(be, nearest_rivals), xp.count_nonzero(rivals, axis=-1) > 1

    return over_rows(be, rows, squares)


def _pvalues(be: Backend, squares: Array, test: FitTest) -> Array:
    """The chance of a larger squared distance."""
    xp = be.xp
    whole = test.constraints == 0
    df = xp.where(whole, 1.0, test.constraints)

    def rows(squares: Array) -> Array:
        if test.estimate is None:
            return xp.where(whole, 1.0, chi2_tail(be, squares, df))
        return xp.where(whole, 1.0, xp.exp(log_pvalues(be, squares, df, test.estimate)))

    return over_rows(be, rows, squares)


# Error rates


def confusion(
    rows: NewRows,
    manifolds: Manifolds,
    dims: Array,
    noise: Noise,
    alpha: Received | None,
    n: int,
    rng: Any,
    rule: str,
) -> Confusion:
    """Simulate `n` observations about each of the `rows`, which are the true means."""
    be, xp, test = rows.be, rows.be.xp, None
    (c, p, r), b = manifolds.axes.shape[-3:], math.prod(rows.batch)
    if alpha is not None:
        rows, (dims, repeats, estimate) = _tested(rows, dims, noise)
        rows, test = _fit_test(rows, dims, repeats, estimate, alpha)
    draws = read_rng(be, rng, rows.parts, manifolds, rows.bad)
    means = tuple(xp.reshape(part, (b, c, p)) for part in rows.parts)
    sources = (means, beside(rows, noise.root), manifolds, test)
    means, *model = be.stop_gradient(sources)

    cost = max(c * p, b * (p + c * (r + 1)))
    blocks = min(-(-n * cost // max(_SIMULATED, be.block_size)), n)
    counts: Array = 0
    for block in range(blocks):
        normal = draws.normal(((n + block) // blocks, c, p), rows.dtype)
        counts += _count_decisions(be, means, normal, *model, likelihood=rule == "likelihood")
    counts = xp.reshape(counts, (*rows.shape, c + 1))
    bad = None if rows.bad is None else xp.broadcast_to(rows.bad, rows.shape)
    if test is None:  # `predict` finds no manifold only where the distances overflow
        counts, bad = counts[..., :c], either(bad, counts[..., c] > 0)
    chances = mark(be, xp.astype(counts, rows.dtype) / n, bad)
    fields = (chances, xp.sqrt(chances * (1 - chances) / n))
    return Confusion(*be.without_derivative(fields, sources, "simulated chances"))


@jit
def _count_decisions(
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
        noise = draws[:, j, :] @ of_manifold(root, j, -3)
        # The noise stays a part of its own, so that a large mean does not round it away.
        x = (*(part[:, j, :][:, None, :] for part in means), noise)
        x = tree_map(lambda part: xp.reshape(xp.broadcast_to(part, (b, n, p)), shape), x)
        if test is None:
            labels = nearest.nearest(be, x, manifolds, likelihood=likelihood)
        else:
            labels, _ = _choose(be, nearest.squared_distances(be, x, manifolds), test)
        labels = xp.reshape(labels % (c + 1), (b, 1, n))
        return xp.count_nonzero(labels == be.arange(c + 1)[:, None], axis=-1)

    return be.map_range(about, c).mT
