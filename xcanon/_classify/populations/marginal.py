"""Rows that lack some variables, against the populations as the other variables show them.

Each such row gets a classifier of its own, to which the usual rules are applied.
"""

from collections.abc import Callable

from ..._backend import Array, Backend, Tree
from ..._core.factorization import Factorization
from ..._core.location import Location
from ..._core.marginal import column_lengths, free_axes, in_incomplete_rows, marginal, missing_units
from ..._core.parts import Parts, difference, total
from ..._core.row_span import RowSpan
from ..._core.spans import off_axes
from ..._core.tolerances import ROUNDING, precision
from ..._core.triangular import Triangular
from ..._inputs.new_rows import NewRows
from ..._pooled.classes import among
from ..._pooled.null_space import null_space_of, uncorrelated, with_derivative
from ..manifolds.prepared import assemble, centre_of
from .covariance import from_maps
from .fit import Populations, prepare_fit
from .scores import Problem


def on_observed(
    rows: NewRows, problem: Problem, usual: Array, rule: Callable[..., Array], *priors: Array | None
) -> Array:
    """The `usual` results of ``rule(be, x, problem, *priors)``, with incomplete rows recomputed."""
    if rows.missing is None:
        return usual
    be, fit, covariance = rows.be, problem.fit, problem.fit.covariance
    c, p = fit.means.fitted[0].shape[-2:]
    no_relation = (
        fit.df is None or covariance.span.is_everything or be.any(covariance.rank < p) is False
    )
    regular = problem.one_metric and fit.null_space is None and no_relation
    cost = p * (p + c) * (1 if problem.one_metric else c)
    share = problem.share if rows.missing.ndim == 3 else problem.share[None]
    whole = Populations._make((*fit[:4], None))  # the screen is of no use here
    model = Problem(whole, share, problem.error), priors
    arrays = rows.missing, rows.parts, model
    return in_incomplete_rows(be, usual, _by_rule, *arrays, cost=cost, rule=rule, regular=regular)


def _by_rule(
    be: Backend, missing: Array, x: Parts, model: Tree, *, rule: Tree, regular: bool
) -> Array:
    problem, priors = model
    return rule(be, *(_projected if regular else _refitted)(be, missing, x, problem), *priors)


def _projected(be: Backend, missing: Array, x: Parts, problem: Problem) -> tuple[Parts, Problem]:
    """The row and the means, whitened, less their parts along the missing variables."""
    xp, (covariance, df, _, means, _) = be.xp, problem.fit
    free, _ = free_axes(be, covariance.whiten_differences(be, missing_units(be, missing, x[0])))
    centre = centre_of(be, means.fitted)
    gaps = xp.concat([difference(be, rows, centre) for rows in (x, means.fitted)], axis=1)
    z = off_axes(covariance.whiten_differences(be, xp.where(missing, 0.0, gaps)), free.basis)
    offsets, none = (z[:, 1:, :],), z[:, 1:, :, None][..., :0]
    points = assemble(be, offsets, None, None, none, none[:, :1, ...], own_covariances=False)
    # Nothing is left to whiten, so the rules need only the rank and the shrinkage.
    white = from_maps(be, none[:, 0, ...], none[:, 0, ...].mT, None, covariance.shrinkage)
    white = white._replace(rank=covariance.rank - free.rank(be))
    fit = Populations(white, df, None, means._replace(fitted=offsets), points)
    return (z[:, :1, :],), Problem(fit, problem.share, None)


def _refitted(be: Backend, missing: Array, x: Parts, problem: Problem) -> tuple[Parts, Problem]:
    """The row and the problem with 0 in the missing variables, and the covariance refactored."""
    xp, (covariance, df, null_space, means, _) = be.xp, problem.fit

    def masked(parts: Parts) -> Parts:
        return tuple(xp.where(missing, 0.0, part) for part in parts)

    whole = _with_noise(be, covariance, total(means.observed))
    within = marginal(be, whole, missing).with_location(scale=whole.scale)
    error_root = means.error_root
    if error_root is not None:
        error_root = (whole.loadings @ within.transform).mT[:, None, :, :] @ error_root
    means = means._replace(
        observed=masked(means.observed), fitted=masked(means.fitted), error_root=error_root
    )
    if null_space is not None:
        rows, _ = among(be, means.observed, means.counts)
        null_space, _ = null_space_of(be, *be.stop_gradient((rows, within)))
        null_space = with_derivative(be, null_space, rows, within)
        moved = uncorrelated(be, within, null_space, rows)
        transform = xp.where(
            _has_no_ridge(be, covariance, whole), moved.transform, within.transform
        )
        within = within.with_root(transform=transform)
    error = problem.error and tuple(xp.where(missing.mT, 0.0, e) for e in masked(problem.error))
    fit = prepare_fit(be, within, df, null_space, means)
    return masked(x), Problem(fit, problem.share, error)


def _has_no_ridge(be: Backend, covariance: Factorization, whole: Factorization) -> Array:
    """Flags ``(b, 1, 1)``. A ridge leaves no relation, and whitens no constant."""
    xp, varies = be.xp, whole.length > 0
    related = (covariance.rank < xp.count_nonzero(varies, axis=(1, 2)))[:, None, None]
    if covariance.span.is_everything:
        return related
    return related | xp.any(~varies.mT & (covariance.transform != 0), axis=(1, 2), keepdims=True)


def _with_noise(be: Backend, covariance: Factorization, means: Array) -> Factorization:
    """The covariance by its root, with the noise that the default `rtol` gives each variable."""
    xp, p, eps = be.xp, means.shape[-1], precision(be, means).eps
    if covariance.root.is_dense:
        root = covariance.coloring(be)
    else:
        root = covariance.whiten_differences(be, covariance.covariance(be)).mT
    length, one = column_lengths(be, root), xp.ones_like(root[:, :1, :])
    offset = xp.max(xp.abs(be.stop_gradient(means)), axis=1, keepdims=True)
    noise = xp.maximum(eps**0.75 * length, ROUNDING * eps * offset) * p**0.5
    return covariance._replace(
        location=Location(0 * one, one, 0 * one, one[:, :, :1], length),
        root=Triangular(root.mT, root, pivot_transform=root.mT, scatter_root=root),
        span=RowSpan(root.mT, noise),
    )
