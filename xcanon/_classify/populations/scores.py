"""Distances from new rows to fitted population means, and the posterior that follows.

Class j is at squared distance ``(x - m[j])' inv(R + C[j]) (x - m[j])``, with R the covariance of a
new row and C[j] that of the fitted mean m[j]. Usually both are multiples of one covariance, and
the means are then manifolds with no axes, at distances that are divided by those multiples.

Rows are ``(n, p)`` with one classifier, or ``(b, n, p)`` with a classifier for each.
"""

import math
from typing import NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.cholesky import cholesky
from ..._core.parts import Parts, difference, product, total
from ..._core.sums import over_rows
from ..._core.tolerances import ROUNDING, precision
from ..._inputs.checks import either
from ..._pooled.null_space import WithinNullSpace
from ..manifolds import nearest
from ..manifolds.prepared import Manifolds, centre_of
from .designs import Means
from .fit import Populations, whitened_if_wide

_FAR = 256
"""A squared distance beyond which its rounding starts to show in a probability."""


class Problem(NamedTuple):
    """A classifier, and how the new rows vary about their true mean."""

    fit: Populations
    share: Array  # 1 / count, which is Ellison's λ: 0-d, or (b, 1) with a batch
    error: Parts | None  # (..., p, p)

    @property
    def one_metric(self) -> bool:
        """Whether the covariances of all the rows and means are multiples of one."""
        return self.error is None and self.fit.means.error_root is None

    @property
    def variances(self) -> Array:
        """With `one_metric`, the multiple ``(..., c)`` for a row less each fitted mean."""
        return self.share + self.fit.means.leverage


class _Space(NamedTuple):
    """The coordinates ``x @ whiten`` in which a problem with several metrics is solved."""

    whiten: Array  # (..., p, m)
    within: Array  # (..., m): an individual's variance, 1 or 0
    row_covariance: Array  # (..., m, m)
    null_space: WithinNullSpace | None  # the directions in which nothing varies, not even the error


def _space(be: Backend, problem: Problem) -> _Space:
    xp, (fit, share, parts) = be.xp, problem
    error, null_space = None if parts is None else total(parts), fit.null_space
    if fit.points.whiten is None:  # wide; but the caller has given a p x p matrix
        assert error is not None
        identity = xp.zeros_like(error) + be.eye(error.shape[-1], error.dtype)
        whiten = fit.covariance.whiten_differences(be, identity)
    else:
        whiten = fit.points.whiten[..., 0, :, :]
    within = used = xp.astype(xp.any(whiten != 0, axis=-2), whiten.dtype)
    if null_space is not None:
        axes, null_space, noisy = _split_by_error(be, null_space, error)
        whiten = xp.concat([whiten, axes], axis=-1)
        within, used = (xp.concat([used, more], axis=-1) for more in (0 * noisy, noisy))
    covariance = diagonal(be, share * within + (1 - used))
    if parts is not None:
        # An error that arrived in a wider dtype has digits that a plain product would lose.
        half = parts[0] @ whiten if len(parts) == 1 else product(be, parts, (whiten,))
        covariance = covariance + whiten.mT @ half
    return _Space(whiten, within, covariance, null_space)


def _white(be: Backend, rows: Parts, points: Manifolds) -> Array:
    """Rows from `whitened_if_wide`, whitened about a centre among the means."""
    assert points.screen is not None
    gaps = difference(be, rows, points.screen.centre)
    return gaps if points.whiten is None else gaps @ points.whiten[..., 0, :, :]


def diagonal(be: Backend, entries: Array) -> Array:
    return entries[..., None, :] * be.eye(entries.shape[-1], entries.dtype)


def _split_by_error(
    be: Backend, null_space: WithinNullSpace, error: Array
) -> tuple[Array, WithinNullSpace, Array]:
    """Split the null space into the axes that the error gives a variance, and those it leaves."""
    xp = be.xp
    fixed, error = be.stop_gradient((null_space.axes, error))
    variances, rotation = be.eigh(fixed.mT @ error @ fixed)
    terms = xp.sqrt(xp.linalg.diagonal(error))[..., None, :] @ xp.abs(fixed)
    rounding = ROUNDING * precision(be, error).eps * be.squares(terms)
    noisy = xp.astype(variances > rounding + null_space.rounding_bound[..., None] ** 2, error.dtype)
    axes = null_space.axes @ rotation
    with_error = axes * noisy[..., None, :]
    return with_error, WithinNullSpace(axes - with_error, null_space.rounding_bound), noisy


def ruled_out(
    be: Backend,
    x: Parts,
    means: Means,
    null_space: WithinNullSpace | None,
    priors: Array | None = None,
) -> Array | None:
    """Flags ``(..., n, c)`` for the classes with no mean, or not the nearest in the null space."""
    xp, absent = be.xp, means.undetermined
    if null_space is None:
        shape = (*x[0].shape[:-1], means.leverage.shape[-1])
        return None if absent is None else xp.broadcast_to(absent[..., None, :], shape)
    absent = either(absent, None if priors is None else priors <= 0)
    x, points, (axes, rounding_bound) = be.stop_gradient((x, means.fitted, null_space))
    centre = centre_of(be, points)
    places = difference(be, points, centre) @ axes

    def rows(*x: Array) -> Array:
        place = difference(be, x, centre) @ axes
        gaps = be.map_range(
            lambda j: xp.sqrt(be.squares(place - places[..., j, :][..., None, :])), places.shape[-2]
        )
        if absent is not None:
            gaps = xp.where(absent[..., None, :], math.inf, gaps)
        least = xp.min(gaps, axis=-1, keepdims=True)
        limit = least * (1 + ROUNDING * precision(be, gaps).eps) + rounding_bound[..., None, None]
        return either(gaps > limit, None if absent is None else absent[..., None, :])

    return over_rows(be, rows, *x)


def _distances(
    be: Backend, x: Parts, problem: Problem, priors: Array | None = None
) -> tuple[Array, Array, Array | None]:
    """Squared distances, the log determinants ``(..., c)`` of their metrics, and `ruled_out`."""
    xp, (covariance, _, null_space, means, points) = be.xp, problem.fit
    if problem.one_metric:
        variances, rows = problem.variances, whitened_if_wide(be, x, covariance, means)
        squares = nearest.squared_distances(be, rows, points) / variances[..., None, :]
        log_det = xp.astype(covariance.rank, squares.dtype)[..., None] * xp.log(variances)
        return squares, log_det, ruled_out(be, x, means, null_space, priors)

    space = _space(be, problem)
    if means.error_root is None:
        of_means = diagonal(be, means.leverage[..., None] * space.within[..., None, :])
    else:
        of_means = means.error_root @ means.error_root.mT
    upper, inverse = cholesky(be, space.row_covariance[..., None, :, :] + of_means)
    axes = be.full((*inverse.shape[:-1], 0), 0.0, inverse.dtype)
    whiten = space.whiten[..., None, :, :] @ inverse
    squares = nearest.squared_distances(be, x, Manifolds(means.fitted, whiten, axes, axes.mT))
    log_det = 2 * xp.sum(xp.log(xp.linalg.diagonal(upper)), axis=-1)
    return squares, log_det, ruled_out(be, x, means, space.null_space, priors)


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
    if not problem.one_metric:
        return squares, squares
    xp, fit, weight = be.xp, problem.fit, 1 / problem.variances[..., None, :]
    far = xp.min(squares, axis=-1, keepdims=True) > _FAR
    if be.any(far) is False:
        return squares, squares
    means = _white(be, fit.points.offsets, fit.points)
    own = be.squares(means)[..., None, :]
    extra = weight - be.stop_gradient(xp.min(weight, axis=-1, keepdims=True))

    def rows(squares: Array, far: Array, x: Parts) -> Tree:
        z = _white(be, x, fit.points)
        whole = be.squares(z)[..., None]
        expanded = extra * whole + weight * (own - 2 * (z @ means.mT))
        # Weights that differ may do so only by their rounding.
        terms = weight * (own + xp.where(extra > 0, whole, 0.0))
        terms = be.stop_gradient(terms + 2 * weight * (xp.abs(z) @ xp.abs(means).mT))
        far = far & (whole > 4 * xp.max(own, axis=-1, keepdims=True))
        return xp.where(far, expanded, squares), xp.where(far, terms, squares)

    return over_rows(be, rows, squares, far, whitened_if_wide(be, x, fit.covariance, fit.means))


def _within_range(be: Backend, x: Parts, problem: Problem) -> Parts:
    """Draw in the rows whose squares would overflow. Only their direction matters by then."""
    xp, covariance, points = be.xp, problem.fit.covariance, problem.fit.means.fitted
    per_unit = covariance.root.unit_lengths(be, covariance.location)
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
        return nearest.first_least(be, scores, ROUNDING / 2 * precision(be, scores).eps * terms)

    return over_rows(be, rows, *_less_common_part(be, x, problem, squares), excluded)


@jit
def probabilities(be: Backend, x: Parts, problem: Problem, priors: Array | None) -> Array:
    """The posterior ``(..., n, c)`` for flat priors on the means. Differentiable."""
    xp, (covariance, estimated_df, *_) = be.xp, problem.fit
    found = None if be.is_traced(x, problem) else _distances(be, x, problem, priors)
    if found is None or be.any(~(found[0] < precision(be, x[0]).largest ** 0.9)):
        x = _within_range(be, x, problem)
        found = _distances(be, x, problem, priors)
    squares, log_det, excluded = found
    offset, impossible, df, power = log_det[..., None, :] / -2, None, None, None
    if priors is not None:
        impossible = priors[..., None, :] <= 0
        offset = offset + xp.log(xp.where(impossible, 1.0, priors[..., None, :]))
    if estimated_df is None:
        squares, _ = _less_common_part(be, x, problem, squares)
    else:
        # With this many degrees of freedom, the law is the normal one to the last digit.
        df, most = estimated_df[..., None, None], precision(be, squares).largest ** 0.5
        df = xp.where(df < most, df, most)
        rank = xp.astype(covariance.rank, df.dtype)[..., None, None]
        # Only a ridge can give more dimensions than degrees of freedom; the law must stay proper.
        power = 1 + xp.maximum(df, rank)
        if covariance.shrinkage is not None:
            # The shrunk covariance is the posterior mean under an inverse Wishart prior.
            power = xp.where(covariance.shrinkage[..., None, None] > 0, df + rank + 2, power)

    def rows(
        squares: Array, excluded: Array | None, law: Tree = (offset, impossible, df, power)
    ) -> Array:
        offset, impossible, df, power = law
        logs = squares * -0.5 if df is None else xp.log1p(squares * (1 / df)) * (power / -2)
        logs, excluded = logs + offset, either(excluded, impossible)
        logs = logs if excluded is None else xp.where(excluded, -math.inf, logs)
        odds = xp.exp(logs - be.stop_gradient(xp.max(logs, axis=-1, keepdims=True)))
        chances = odds / xp.sum(odds, axis=-1, keepdims=True)
        # These are 0 already. Made constant, they keep the derivative of their log from the rest.
        return chances if excluded is None else xp.where(excluded & (odds == 0), 0.0, chances)

    if squares.ndim == 2:
        return over_rows(be, rows, squares, excluded)
    arrays = squares, excluded, (offset, impossible, df, power)
    return be.map_blocks(rows, arrays, cost=math.prod(squares.shape[1:]))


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
    xp, (fit, share, _), means = be.xp, problem, problem.fit.means
    (*batch, c), null_space = means.leverage.shape, fit.null_space
    hat = diagonal(be, means.leverage)
    if means.hat_root is not None:
        hat = means.hat_root @ means.hat_root.mT

    if problem.one_metric:
        both = whitened_if_wide(be, x, fit.covariance, means), fit.points.offsets
        white = [_white(be, rows, fit.points) / xp.sqrt(share)[..., None] for rows in both]
        layout, covariance = (1, 1, white[0].shape[-1]), hat / share[..., None]
    else:
        space, centre = _space(be, problem), centre_of(be, means.fitted)
        m, null_space = space.within.shape[-1], space.null_space
        _, inverse = cholesky(be, space.row_covariance)
        if means.error_root is None:  # one rotation makes both covariances diagonal
            finite = xp.where(xp.isfinite(inverse), inverse, 0.0)
            variances, rotation = be.eigh((space.within[..., None] * finite).mT @ finite)
            inverse, layout = inverse @ rotation, (m, 1, 1)
            covariance = xp.abs(variances)[..., None, None] * hat[..., None, :, :]
        else:
            root = inverse.mT[..., None, :, :] @ means.error_root
            if means.hat_root is None:
                root = root[..., :, :, None, :] * be.eye(c, root.dtype)[:, None, :, None]
            root = xp.reshape(root, (*batch, c * m, -1))
            layout, covariance = (1, m, 1), root @ root.mT
        white = [
            difference(be, rows, centre) @ space.whiten @ inverse for rows in (x, means.fitted)
        ]
    g, d, _ = layout
    rows, points = (xp.reshape(rows, (*rows.shape[:-1], *layout)) for rows in white)
    excluded = ruled_out(be, x, means, null_space)
    return Joint(rows, points, xp.reshape(covariance, (*batch, g, c, d, c, d)), excluded)
