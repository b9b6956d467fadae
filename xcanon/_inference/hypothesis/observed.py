"""The criterion of each data set: from its moments, or else from orthonormal bases.

Moments answer where the design and the responses together surely have full rank, and the effect is
not huge. Bases cost several passes over the rows, but they also give the ranks of singular data,
the digits of a huge effect and derivatives, and they are what permutations rearrange.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.fast_path import fallback_alone, with_fallback
from ..._core.moments import moments
from ..._core.tolerances import Tolerance
from ..._inputs.datasets import DataSets
from ..arguments import cleared
from .by_moments import among_groups, fit_by_moments
from .column_basis import flagged_data
from .criteria import Dimensions, Score, shared_dimensions
from .design import Bases, design_of, response_basis
from .inflation import Residuals, residuals_of_basis, residuals_of_moments
from .statistic import of_bases, of_effect
from .terms import Factor, Terms, for_batch, indicators, join, width


class Scored(NamedTuple):
    score: Score
    size: Dimensions
    full_rank: bool
    """Whether it is known that no data set has lost a dimension of its responses or its design."""
    residuals: Residuals | None
    bases: Bases | None


class _Found(NamedTuple):
    """What either route finds for each data set."""

    score: Score
    rank: Array  # (b,): of the responses; -1 for data that are not finite
    hypothesis_df: Array  # (b,)
    model_df: Array  # (b,)
    residuals: Residuals | None


def score_terms(
    data: DataSets, terms: Terms, test: str, *, with_bases: bool, with_residuals: bool
) -> Scored:
    """The criterion `test` of each data set, with its degrees of freedom.

    Permutations need the `Bases`, and the check of equal covariances the groups' `Residuals`.
    """
    be, (_, n, p), full_rank, bases = data.be, data.x.shape, False, None
    hypothesis_df, model_df = terms.full_rank_df
    arrays = (data.x, data.weights, data.invalid, terms.arrays)
    options: dict[str, Any] = {"terms": terms.without_arrays(), "tolerance": data.tolerance}
    options |= {"test": test, "with_residuals": with_residuals}
    if with_bases:
        found, bases = _by_bases(be, *arrays, **options, with_rounding=True)
    elif terms.intercept and n - model_df >= p and (not terms.absorbed or terms.groups_alone):
        found, full_rank = with_fallback(be, _by_moments, _fallback, arrays, **options)
    else:
        found = fallback_alone(be, _fallback, arrays, **options)

    if full_rank and data.weights is None:  # on the host, once for the whole batch
        size = shared_dimensions(be, data.x, p, hypothesis_df, n - model_df)
    else:
        data.validate_rank(None if full_rank else found.rank, saturation=False)
        rank = be.xp.astype(found.rank, data.x.dtype)
        size = Dimensions(rank, found.hypothesis_df, data.count[:, 0, 0] - found.model_df)
    return Scored(found.score, size, full_rank, found.residuals, bases)


@jit
def _by_moments(
    be: Backend,
    x: Array,
    weights: Array | None,
    invalid: Array | None,
    arrays: Tree,
    *,
    terms: Terms,
    tolerance: Tolerance,
    test: str,
    with_residuals: bool,
) -> tuple[_Found, Array]:
    """The fast path, and its flags. Only the fallback needs to know which sets are `invalid`."""
    xp, (b, n, p), terms = be.xp, x.shape, terms.with_arrays(arrays)
    groups: Any = terms.tested if with_residuals else None
    # Where some group must have too few rows for a covariance, its residuals would not be used.
    by_group = with_residuals and (weights is not None or groups.levels * p < n)
    if isinstance(terms.tested, Factor) and terms.groups_alone:
        fit = fit_by_moments(be, x, weights, tolerance, None, terms.tested, pooled=not by_group)
        hypothesis_root, of_groups = among_groups(be, fit.moments), fit.moments
    else:
        tested, start = indicators(be, x, terms.tested), width(terms.covariates)
        design = join(be, terms.covariates, tested, terms.others)
        tolerance = tolerance._replace(stored=(max(*tolerance.stored, *design.tolerance.stored),))
        fit = fit_by_moments(be, x, weights, tolerance, design.values, terms.strata)
        hypothesis_root = fit.coordinates[:, start : start + width(tested), :]
        if by_group:
            columns = for_batch(be, design.values, b)
            of_groups = moments(be, columns, weights, *groups, beside=x, pooled=False)
    score, huge = of_effect(be, be.product(hypothesis_root, fit.whitening), test)

    flags, counts, residuals = fit.flags | huge, fit.moments.count[:, :, 0], None
    if counts.shape[1] > 1:  # a level with no rows takes a degree of freedom away
        flags = flags | xp.any(counts == 0, axis=1)
    if by_group:
        # These had no second pass. Their sum, which is p, tells whether they needed one.
        residuals = residuals_of_moments(be, of_groups, fit.to_residuals)
        flags = flags | (xp.abs(xp.sum(residuals.squares, axis=1) - p) > 0.002)
    elif with_residuals:
        residuals = Residuals(*(be.full((b, groups.levels), 0.0, x.dtype) for _ in range(2)))
    hypothesis_df, model_df = (be.full((b,), float(df), x.dtype) for df in terms.full_rank_df)
    return _Found(score, be.full((b,), p), hypothesis_df, model_df, residuals), flags


def _fallback(be: Backend, *arrays: Tree, **options: Any) -> _Found:
    return _by_bases(be, *arrays, **options, with_rounding=False)[0]


def _by_bases(
    be: Backend,
    x: Array,
    weights: Array | None,
    invalid: Array | None,
    arrays: Tree,
    *,
    terms: Terms,
    tolerance: Tolerance,
    test: str,
    with_residuals: bool,
    with_rounding: bool,
) -> tuple[_Found, Bases]:
    """From the angles between orthonormal bases of the responses and of the design."""
    xp, (b, _, p) = be.xp, x.shape
    data, terms = flagged_data(be, x, weights, tolerance), terms.with_arrays(arrays)
    # Indicators are exact, and the covariates' rounding is counted with that of the responses.
    inexact, weights = with_rounding and not isinstance(terms.tested, Factor), data.weights
    model = design_of(data, terms, weights, with_rounding=inexact)
    z, rank, _, rounding = response_basis(data, terms, model.design, with_rounding=with_rounding)
    data = replace(data, invalid=invalid)
    if rank is not None and be.any(rank < 0) is not False:
        data.invalidate(rank < 0)
    z, rank = cleared(data, z), be.full((b,), p) if rank is None else rank

    hypothesis_df = be.full((b,), 0.0, x.dtype) + model.hypothesis_df
    roots = be.stop_gradient(xp.minimum(xp.astype(rank, x.dtype), hypothesis_df))
    options = {"test": test, "nuisance": terms.nuisance, "groups": terms.absorbed_groups}
    score, residuals = of_bases(be, z, model.design, weights, roots, **options), None
    if with_residuals and isinstance(groups := terms.tested, Factor):
        residuals = residuals_of_basis(be, z, weights, groups.codes, groups=groups.levels)
    found = _Found(score, rank, hypothesis_df, hypothesis_df + model.nuisance_df, residuals)
    rounding = rounding if model.rounding is None else rounding + model.rounding
    return found, Bases(z, rounding, model.design)
