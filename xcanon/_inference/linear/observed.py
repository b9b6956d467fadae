"""The observed criterion of each data set: from its moments, or else from orthonormal bases.

The fast path reads the rows once, or twice if they are ill-conditioned. It answers where the design
and the responses together surely have full rank, and the effect is not huge.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.fast_path import Rows, fallback_alone, pooled_root, with_fallback
from ..._core.moments import GroupMoments, moments
from ..._core.tolerances import Tolerance
from ..._inputs.datasets import DataSets
from ..arguments import cleared
from ..permutation.panels import Bases
from .criteria import Dimensions, Score, shared_dimensions
from .design import (
    Factor,
    Terms,
    as_data_sets,
    indicators,
    join,
    model_of,
    response_basis,
    width,
)
from .group_moments import mean_gaps
from .inflation import Residuals, residuals_of_basis, residuals_of_moments
from .statistic import Criterion, of_bases, of_effect


class Observed(NamedTuple):
    score: Score
    size: Dimensions
    regular: bool
    """Whether it is known that no data set has lost a dimension of its responses or its design."""
    residuals: Residuals | None
    bases: Bases | None


class _Found(NamedTuple):
    criterion: Criterion
    rank: Array  # (b,): of the responses; -1 for data that are not finite
    tested: Array  # (b,): the hypothesis's degrees of freedom
    fitted: Array  # (b,): those of the whole model
    residuals: Residuals | None


def observe(
    data: DataSets, terms: Terms, test: str, *, with_bases: bool, by_group: Factor | None
) -> Observed:
    """Test each data set. `by_group` asks for the `Residuals` of those groups."""
    be, (_, n, p), regular, bases = data.be, data.x.shape, False, None
    tested, fitted = terms.full_rank_df
    arrays = (data.x, data.weights, data.invalid, terms.arrays, by_group and by_group.codes)
    options: dict[str, Any] = {"terms": terms.layout, "tolerance": data.tolerance, "test": test}
    options["groups"] = by_group.levels if by_group else 0
    if with_bases:
        found, bases = _with_bases(be, *arrays, **options, with_rounding=True)
    elif terms.intercept and n - fitted >= p and (terms.groups_alone or not terms.absorbed):
        found, regular = with_fallback(be, _by_moments, _by_bases, arrays, **options)
    else:
        found = fallback_alone(be, _by_bases, arrays, **options)

    if regular and data.weights is None:  # on the host, once for the whole batch
        size = shared_dimensions(be, data.x, p, tested, n - fitted)
    else:
        data.validate_rank(None if regular else found.rank, saturation=False)
        rank = be.xp.astype(found.rank, data.x.dtype)
        size = Dimensions(rank, found.tested, data.count[:, 0, 0] - found.fitted)
    return Observed(found.criterion.score(be), size, regular, found.residuals, bases)


@jit
def _by_moments(
    be: Backend,
    x: Array,
    weights: Array | None,
    invalid: Array | None,
    arrays: Tree,
    codes: Array | None,
    *,
    terms: Terms,
    tolerance: Tolerance,
    test: str,
    groups: int,
) -> tuple[_Found, Array]:
    xp, (b, n, p), terms = be.xp, x.shape, terms.holding(arrays)
    # Where some group must have too few rows for a covariance, the residuals are not wanted.
    apart = bool(groups) and (weights is not None or groups * p < n)
    if terms.groups_alone:
        own = moments(be, x, weights, *terms.tested, pooled=not apart)
        known = own._replace(gram=xp.sum(own.gram, axis=1)) if apart else own
        _, whitening, flags = pooled_root(be, known, tolerance, Rows(x, weights, terms.tested[0]))
        effect = be.product(_contrasts(be, known), whitening)
    else:
        predictors = indicators(be, x, terms.tested)
        columns = join(be, terms.covariates, predictors, terms.others)
        k, start = width(columns), width(terms.covariates)
        design = xp.broadcast_to(columns.values, (b, n, k))
        known = moments(be, design, weights, *terms.strata or (), beside=x)
        stored = max(*tolerance.stored, *columns.tolerance.stored)
        rows = Rows(design, weights, terms.strata and terms.strata.codes, x)
        upper, inverse, flags = pooled_root(be, known, tolerance._replace(stored=(stored,)), rows)
        # In R, the rows of the tested columns hold a root of H, and the last ones a root of E.
        whitening = inverse[:, :, k:]  # from the design and the responses to the residuals
        effect = be.product(upper[:, start : start + width(predictors), k:], whitening[:, k:, :])
        if apart:
            own = moments(be, design, weights, codes, groups, beside=x, pooled=False)
    criterion, strong = of_effect(be, effect, test)
    if known.count.shape[1] > 1:  # a level with no rows takes a degree of freedom away
        flags = flags | xp.any(known.count[:, :, 0] == 0, axis=1)
    residuals = None
    if apart:
        # These had no second pass. Their sum, which is p, tells whether they needed one.
        residuals = residuals_of_moments(be, own, whitening)
        flags = flags | (xp.abs(xp.sum(residuals.squares, axis=1) - p) > 0.002)
    elif groups:
        residuals = Residuals(*(be.full((b, groups), 0.0, x.dtype) for _ in Residuals._fields))
    tested, fitted = (be.full((b,), float(df), x.dtype) for df in terms.full_rank_df)
    return _Found(criterion, be.full((b,), p), tested, fitted, residuals), flags | strong


def _contrasts(be: Backend, known: GroupMoments) -> Array:
    """A root ``(b, c - 1, p)`` of the sums of squares and products among the groups' means.

    The rows ``sqrt(n_j) (m_j - m)`` of all c groups are one. A reflection makes the first zero.
    """
    xp, gaps, roots = be.xp, mean_gaps(known)[:, 1:, :], be.xp.sqrt(known.count)
    whole = xp.sqrt(be.column_sums(known.count))
    shares = known.count[:, 1:, :] / (whole * (whole + roots[:, :1, :]))
    return roots[:, 1:, :] * (gaps - be.product(shares.mT, gaps))


def _by_bases(be: Backend, *arrays: Tree, **options: Any) -> _Found:
    return _with_bases(be, *arrays, **options, with_rounding=False)[0]


def _with_bases(
    be: Backend,
    x: Array,
    weights: Array | None,
    invalid: Array | None,
    arrays: Tree,
    codes: Array | None,
    *,
    terms: Terms,
    tolerance: Tolerance,
    test: str,
    groups: int,
    with_rounding: bool,
) -> tuple[_Found, Bases]:
    xp, (b, _, p) = be.xp, x.shape
    # Indicators are exact, and the covariates' rounding is counted with that of the responses.
    inexact = with_rounding and not isinstance(terms.tested, Factor)
    data = as_data_sets(be, x, weights, tolerance)
    terms, weights = terms.holding(arrays), data.weights
    model = model_of(data, terms, weights, with_rounding=inexact)
    z, rank, _, rounding = response_basis(data, terms, model, with_rounding=with_rounding)
    data = replace(data, invalid=invalid)
    if rank is not None and be.any(rank < 0) is not False:
        data.invalidate(rank < 0)
    z, rank = cleared(data, z), be.full((b,), p) if rank is None else rank

    for_each = be.full((b,), 0.0, x.dtype)
    tested = for_each + model.hypothesis_df
    s = be.stop_gradient(xp.minimum(xp.astype(rank, x.dtype), tested))
    options = {"test": test, "nuisance": terms.nuisance, "groups": terms.absorbed_groups}
    criterion = of_bases(be, z, model.design, weights, s, **options)
    residuals = residuals_of_basis(be, z, weights, codes, groups=groups) if groups else None
    found = _Found(criterion, rank, tested, tested + model.nuisance_df, residuals)
    rounding = rounding if model.rounding is None else rounding + model.rounding
    return found, Bases(z, rounding, model.design)
