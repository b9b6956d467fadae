"""Distances from new rows to fitted population means, and the posterior that follows.

Rows are ``(n, p)`` with one classifier, or ``(b, n, p)`` with a classifier for each.
"""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree, jit, tree_map
from ..._core.covariance import cholesky
from ..._core.moments import over_rows
from ..._core.parts import Parts, difference, product, total
from ..._core.tolerances import ROUNDING, precision
from ..manifolds import nearest
from ..manifolds.prepared import Manifolds, Screen, centre_of
from .covariance import whitened
from .designs import Means
from .pooled import Scatter, WithinNullSpace

_FAR = 256
"""A squared distance beyond which its rounding starts to show in a probability."""


class Problem(NamedTuple):
    """A classifier, and how the new rows vary about their true mean."""

    scatter: Scatter
    means: Means
    share: Array  # 0-d: 1 / count, which is Ellison's λ
    error: Parts | None  # (..., p, p)


class Space(NamedTuple):
    """The coordinates ``x @ whiten`` in which a problem is solved."""

    x: Parts
    points: Parts  # (..., c, p), the fitted means
    whiten: Array | None  # (..., p, m); None if `x` and `points` are whitened already
    within: Array  # (..., m): an individual's variance, 1 or 0
    row_covariance: Array | None  # (..., m, m); None stands for share * I
    sharp: WithinNullSpace | None  # the directions in which nothing varies, the error included


def space_of(be: Backend, x: Parts, problem: Problem) -> Space:
    (whiten, _, kept, wide, _, sharp, _), means, share, parts = problem
    error = None if parts is None else total(parts)
    xp, points = be.xp, means.fitted
    if error is None and means.error_root is None:
        if wide is not None:
            centre = centre_of(be, points)
            gaps = (difference(be, rows, centre) for rows in (x, points))
            x, points = ((whitened(be, rows, problem.scatter),) for rows in gaps)
            whiten = None
        return Space(x, points, whiten, kept, None, sharp)

    if wide is not None:  # the caller has given a p x p matrix
        assert error is not None
        identity = xp.zeros_like(error) + be.eye(error.shape[-1], error.dtype)
        whiten = whitened(be, identity, problem.scatter)
    assert whiten is not None
    within = used = kept
    if sharp is not None:
        blurred, sharp, noisy = _blurred_by(be, sharp, error)
        whiten = xp.concat([whiten, blurred], axis=-1)
        within, used = (xp.concat([kept, more], axis=-1) for more in (0 * noisy, noisy))
    covariance = diagonal(be, share * within + (1 - used))
    if parts is not None:
        # An error that arrived in a wider dtype has digits that a plain product would lose.
        half = parts[0] @ whiten if len(parts) == 1 else product(be, parts, (whiten,))
        covariance = covariance + whiten.mT @ half
    return Space(x, points, whiten, within, covariance, sharp)


def diagonal(be: Backend, entries: Array) -> Array:
    return entries[..., None, :] * be.eye(entries.shape[-1], entries.dtype)


def _blurred_by(
    be: Backend, sharp: WithinNullSpace, error: Array
) -> tuple[Array, WithinNullSpace, Array]:
    """Split the sharp axes into those that the error gives a variance, and those it leaves."""
    xp = be.xp
    fixed, error = be.stop_gradient((sharp.axes, error))
    variances, rotation = be.eigh(fixed.mT @ error @ fixed)
    terms = xp.sqrt(xp.linalg.diagonal(error))[..., None, :] @ xp.abs(fixed)
    rounding = ROUNDING * precision(be, error).eps * be.squares(terms)
    noisy = xp.astype(variances > rounding + sharp.rounding_bound[..., None] ** 2, error.dtype)
    axes = sharp.axes @ rotation
    blurred = axes * noisy[..., None, :]
    return blurred, WithinNullSpace(axes - blurred, sharp.rounding_bound), noisy


def ruled_out(
    be: Backend, x: Parts, points: Parts, sharp: WithinNullSpace | None, priors: Array | None = None
) -> Array | None:
    """Flags ``(..., n, c)`` for the classes that are not the nearest in the sharp directions."""
    if sharp is None:
        return None
    xp = be.xp
    x, points, (axes, rounding_bound) = be.stop_gradient((x, points, sharp))
    centre = centre_of(be, points)
    places = difference(be, points, centre) @ axes

    def rows(*x: Array) -> Array:
        place = difference(be, x, centre) @ axes
        gaps = be.map_range(
            lambda j: xp.sqrt(be.squares(place - places[..., j, :][..., None, :])), places.shape[-2]
        )
        if priors is not None:
            gaps = xp.where(priors[..., None, :] > 0, gaps, math.inf)
        least = xp.min(gaps, axis=-1, keepdims=True)
        return (
            gaps
            > least * (1 + ROUNDING * precision(be, gaps).eps) + rounding_bound[..., None, None]
        )

    return over_rows(be, rows, *x)


def screen_of(be: Backend, points: Parts, whiten: Array | None) -> Screen:
    xp = be.xp
    points, whiten = be.stop_gradient((points, whiten))
    centre = centre_of(be, points)
    white = difference(be, points, centre)
    white = white if whiten is None else white @ whiten
    squares = be.squares(white)
    stacked = 2 * (white if whiten is None else white @ whiten.mT)
    reach = xp.sqrt(xp.max(squares, axis=-1, keepdims=True))
    return Screen(centre, whiten, stacked, squares[..., None], reach)


def _distances(
    be: Backend, x: Parts, problem: Problem, priors: Array | None = None
) -> tuple[Array, Array, Array | None]:
    """Squared distances, the log determinants ``(..., c)`` of their metrics, and `ruled_out`."""
    xp, means, space = be.xp, problem.means, space_of(be, x, problem)
    excluded = ruled_out(be, x, means.fitted, space.sharp, priors)
    # A mean is a manifold with no axes.
    axes = be.full((*means.leverage.shape, space.within.shape[-1], 0), 0.0, x[0].dtype)
    if space.row_covariance is None:
        whiten = None if space.whiten is None else space.whiten[..., None, :, :]
        screen = screen_of(be, space.points, space.whiten)
        points = Manifolds(space.points, whiten, axes, axes.mT, None, screen)
        variance = problem.share + means.leverage
        log_det = xp.sum(space.within, axis=-1, keepdims=True) * xp.log(variance)
        squares = nearest.squared_distances(be, space.x, points) / variance[..., None, :]
        return squares, log_det, excluded

    if means.error_root is None:
        of_means = diagonal(be, means.leverage[..., None] * space.within[..., None, :])
    else:
        of_means = means.error_root @ means.error_root.mT
    upper, inverse = cholesky(be, space.row_covariance[..., None, :, :] + of_means)
    assert space.whiten is not None
    whiten = space.whiten[..., None, :, :] @ inverse
    points = Manifolds(space.points, whiten, axes, axes.mT, None, None)
    log_det = 2 * xp.sum(xp.log(xp.linalg.diagonal(upper)), axis=-1)
    return nearest.squared_distances(be, space.x, points), log_det, excluded


@jit
def squared_distances(be: Backend, x: Parts, problem: Problem) -> Array:
    """``(..., n, c)``. Differentiable."""
    squares, _, excluded = _distances(be, x, problem)
    return squares if excluded is None else be.xp.where(excluded, math.inf, squares)


def _less_common_part(
    be: Backend, x: Parts, problem: Problem, squares: Array
) -> tuple[Array, Array]:
    """Squared distances up to a constant in each row, and the size of the terms that they sum.

    Far from all the means, the distances are too large to hold their differences. Where the
    classes' metrics are multiples of one, expanding the squares lets the large part cancel exactly.
    """
    if problem.error is not None or problem.means.error_root is not None:
        return squares, squares
    xp = be.xp
    weight = 1 / (problem.share + problem.means.leverage)[..., None, :]
    far = xp.min(squares, axis=-1, keepdims=True) > _FAR
    if be.any(far) is False:
        return squares, squares
    space = space_of(be, x, problem)
    centre = centre_of(be, space.points)

    def placed(rows: Parts) -> Array:
        gaps = difference(be, rows, centre)
        return gaps if space.whiten is None else gaps @ space.whiten

    means = placed(space.points)
    own = be.squares(means)[..., None, :]
    extra = weight - be.stop_gradient(xp.min(weight, axis=-1, keepdims=True))

    def rows(squares: Array, far: Array, x: Parts) -> Tree:
        z = placed(x)
        whole = be.squares(z)[..., None]
        expanded = extra * whole + weight * (own - 2 * (z @ means.mT))
        # Weights that differ may do so only by their rounding.
        terms = weight * (own + xp.where(extra > 0, whole, 0.0))
        terms = be.stop_gradient(terms + 2 * weight * (xp.abs(z) @ xp.abs(means).mT))
        far = far & (whole > 4 * xp.max(own, axis=-1, keepdims=True))
        return xp.where(far, expanded, squares), xp.where(far, terms, squares)

    return over_rows(be, rows, squares, far, space.x)


def _within_range(be: Backend, x: Parts, problem: Problem) -> Parts:
    """Draw in the rows whose squares would overflow. Only their direction matters by then."""
    xp, scatter, points = be.xp, problem.scatter, problem.means.fitted
    if scatter.wide is None:
        per_unit = xp.max(xp.abs(scatter.whiten), axis=-1)[..., None, :]
    else:
        per_unit = xp.where(scatter.wide.frame.length > 0, scatter.wide.frame.scale, 0.0)
        if scatter.whiten is not None:
            per_unit = per_unit + xp.max(xp.abs(scatter.whiten), axis=-1)[..., None, :]
    eps, _, largest = precision(be, x[0])
    centre = centre_of(be, points)
    reach = xp.max(xp.abs(difference(be, points, centre)) * per_unit, axis=(-2, -1), keepdims=True)
    limit = be.stop_gradient((largest**0.4 + reach / eps) / per_unit)

    def rows(*x: Array) -> Parts:
        y = difference(be, x, centre)
        share = xp.min(limit / xp.abs(be.stop_gradient(y)), axis=-1, keepdims=True)
        (first, *rest), far = x, share < 1
        drawn = xp.where(far, centre[0] + xp.where(far, share, 1.0) * y, first)
        return drawn, *(xp.where(far, 0.0, part) for part in rest)

    return over_rows(be, rows, *x)


@jit
def first_nearest(be: Backend, x: Parts, problem: Problem) -> Array:
    """The first of the nearest classes, up to rounding, ``(..., n)``; -1 for a row that is bad."""
    xp, x = be.xp, _within_range(be, x, problem)
    squares, _, excluded = _distances(be, x, problem)

    def rows(scores: Array, terms: Array, excluded: Array | None) -> Array:
        scores = scores if excluded is None else xp.where(excluded, math.inf, scores)
        slack = ROUNDING / 2 * precision(be, scores).eps * terms
        least = xp.min(scores + slack, axis=-1, keepdims=True)
        best = xp.astype(scores - slack <= least, xp.int8)
        return xp.where(xp.isfinite(least[..., 0]), xp.argmax(best, axis=-1), -1)

    return over_rows(be, rows, *_less_common_part(be, x, problem, squares), excluded)


@jit
def probabilities(be: Backend, x: Parts, problem: Problem, priors: Array | None) -> Array:
    """The posterior ``(..., n, c)`` for flat priors on the means. Differentiable."""
    xp, scatter = be.xp, problem.scatter
    found = None if be.is_traced(x, problem) else _distances(be, x, problem, priors)
    if found is None or be.any(~(found[0] < precision(be, x[0]).largest ** 0.9)):
        x = _within_range(be, x, problem)
        found = _distances(be, x, problem, priors)
    squares, log_det, excluded = found
    offset, possible = -log_det / 2, None
    if priors is not None:
        possible = priors[..., None, :] > 0
        offset = offset + xp.log(xp.where(priors > 0, priors, 1.0))
    if scatter.df is None:
        squares, _ = _less_common_part(be, x, problem, squares)
    else:
        df = scatter.df[..., None, None]
        rank = xp.sum(scatter.kept, axis=-1)[..., None, None]
        # Only a ridge can give more dimensions than degrees of freedom; the law must stay proper.
        power = 1 + xp.maximum(df, rank)
        if scatter.shrinkage is not None:
            # The shrunk covariance is the posterior mean under an inverse Wishart prior.
            power = xp.where(scatter.shrinkage[..., None, None] > 0, df + rank + 2, power)

    def rows(squares: Array, excluded: Array | None) -> Array:
        if scatter.df is not None:
            squares = power * xp.log1p(squares / df)
        logs = offset[..., None, :] - squares / 2
        if possible is not None:
            logs = xp.where(possible, logs, -math.inf)
        if excluded is not None:
            logs = xp.where(excluded, -math.inf, logs)
        odds = xp.exp(logs - be.stop_gradient(xp.max(logs, axis=-1, keepdims=True)))
        return odds / xp.sum(odds, axis=-1, keepdims=True)

    return over_rows(be, rows, squares, excluded)


class Joint(NamedTuple):
    """Simultaneous classification, in coordinates where a new row has covariance I.

    The variables fall into g independent blocks, each of e columns of d numbers. The columns of a
    block are independent too, and share one covariance.
    """

    rows: Array  # (..., n, g, d, e)
    means: Array  # (..., c, g, d, e)
    covariance: Array  # (..., g, c, d, c, d), of one column of the means
    excluded: Array | None  # (..., n, c)


@jit
def joint_problem(be: Backend, x: Parts, problem: Problem) -> Joint:
    xp, means, space = be.xp, problem.means, space_of(be, x, problem)
    *batch, c = means.leverage.shape
    centre, m = centre_of(be, space.points), space.within.shape[-1]
    white = tuple(difference(be, rows, centre) for rows in (space.x, space.points))
    if space.whiten is not None:
        white = tree_map(lambda rows: rows @ space.whiten, white)
    hat = diagonal(be, means.leverage)
    if means.hat_root is not None:
        hat = means.hat_root @ means.hat_root.mT

    if space.row_covariance is None:
        white = tree_map(lambda rows: rows / xp.sqrt(problem.share), white)
        layout, covariance = (1, 1, m), hat / problem.share
    else:
        _, inverse = cholesky(be, space.row_covariance)
        if means.error_root is None:  # one rotation makes both covariances diagonal
            sound = xp.where(xp.isfinite(inverse), inverse, 0.0)
            variances, rotation = be.eigh((space.within[..., None] * sound).mT @ sound)
            inverse, layout = inverse @ rotation, (m, 1, 1)
            covariance = xp.abs(variances)[..., None, None] * hat[..., None, :, :]
        else:
            root = inverse.mT[..., None, :, :] @ means.error_root
            if means.hat_root is None:
                root = root[..., :, :, None, :] * be.eye(c, root.dtype)[:, None, :, None]
            root = xp.reshape(root, (*batch, c * m, -1))
            layout, covariance = (1, m, 1), root @ root.mT
        white = tree_map(lambda rows: rows @ inverse, white)
    g, d, _ = layout
    rows, points = tree_map(lambda rows: xp.reshape(rows, (*rows.shape[:-1], *layout)), white)
    excluded = ruled_out(be, x, means.fitted, space.sharp)
    return Joint(rows, points, xp.reshape(covariance, (*batch, g, c, d, c, d)), excluded)
