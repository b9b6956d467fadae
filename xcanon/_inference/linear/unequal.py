"""The test of equal means in groups that have covariances of their own."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from ..._backend import Array, Backend, Tree, jit
from ..._core.fast_path import fallback_alone, with_fallback
from ..._core.tolerances import Tolerance
from ..._inputs.arrays import Received
from ..._inputs.datasets import SaturatedWarning, warn
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes
from ..arguments import as_count, cleared
from ..permutation.arrangements import permutations, plan_for
from ..permutation.panels import Bases
from ..permutation.wald import prepare_wald
from .arguments import Options, read_responses
from .criteria import Dimensions
from .design import Design, Factor, Terms, as_data_sets, plain_basis, require_effect
from .result import LinearTest, as_record
from .wald import WaldStatistic, by_pooling, by_precisions
from .wald_law import WaldTest, wald_test


def unequal_covariance_test(
    x: Received, groups: Groups, options: Options, labels: Any = None
) -> LinearTest:
    """The Wald test, with its permutations. `labels` are the groups as the user gave them."""
    batch = {"groups": tuple(groups.codes.shape[:-1])}
    responses = read_responses(x, {"groups": labels}, batch, options)
    data, be, c = responses.data, responses.data.be, len(groups.classes)
    codes, plan = group_codes(data, groups), None
    if options.n_resamples:
        arrange = partial(permutations, be, [groups.codes[..., None]], None, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, responses.family_axes)

    batches, fields, prepared, saturated = [], [], [], False
    for piece in responses.pieces():
        sets, own = piece.data, piece.repeat_unless_shared(codes)
        arrays, (_, n, p) = (sets.x, sets.weights, own), sets.x.shape
        settings: dict[str, Any] = {"groups": c, "tolerance": sets.tolerance}
        if p < n:
            found, regular = with_fallback(be, by_precisions, _by_basis, arrays, **settings)
        else:
            found, regular = fallback_alone(be, _by_basis, arrays, **settings), False
        rank, count = be.xp.astype(found.rank, be.arange(0).dtype), sets.count[:, 0, 0]
        sets.validate_rank(None if regular else rank, saturation=False)
        test = wald_test(be, found, regular=regular)
        pvalues = be.xp.exp(test.log_pvalue), test.log_pvalue
        own_fields: Tree = (found.value, test.f, test.df1, test.df2, *pvalues, rank, count)
        if sets.invalid is not None or be.any(~test.testable) is not False:
            if responses.one_design and data.weights is not None:
                require_effect(data, Terms(Factor(codes, c), None, None), "groups")
            own_fields, too_few = _blanked(be, own_fields, found, test, sets.invalid)
            saturated = saturated or bool(be.any(too_few))
        batches.append(sets.batch)
        fields.append(own_fields)
        if plan is not None:
            z, _, _, rounding = plain_basis(sets, with_rounding=True)
            bases = Bases(cleared(sets, z), rounding, Design(z[:1, :, :0], own))
            tested = _hypothesis_df(be, found)
            size = Dimensions(found.rank, tested, count - tested - 1)
            prepared.append(prepare_wald(sets, bases, c, ~be.xp.isnan(own_fields[0]), size, plan))
    if saturated:
        warn(
            "A group has too few rows for a covariance of its own, and the test gives NaN. Each "
            "needs more rows than the rank of `x`, and about five times as many to hold the level.",
            SaturatedWarning,
        )
    result = as_record(responses, batches, fields, prepared, plan, options.progress)
    return replace(result, test="wald")


def _by_basis(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, groups: int, tolerance: Tolerance
) -> WaldStatistic:
    """The fallback, in an orthonormal basis of the responses."""
    data = as_data_sets(be, x, weights, tolerance)
    z, rank, *_ = plain_basis(data, with_rounding=False)
    z = z if rank is None else be.xp.where(rank[:, None, None] < 0, 0.0, z)
    # Variables that were only correlated are well-conditioned now.
    options: dict[str, Any] = {"groups": groups, "tolerance": Tolerance(0.0)}
    found = with_fallback(be, by_precisions, _rewhitened, (z, data.weights, codes), **options)[0]
    return found if rank is None else found._replace(rank=be.xp.astype(rank, x.dtype))


def _rewhitened(be: Backend, *arrays: Tree, groups: int, **_: Any) -> WaldStatistic:
    return by_pooling(be, *arrays, groups=groups, rewhiten=True)


def _hypothesis_df(be: Backend, found: WaldStatistic) -> Array:
    return as_count(be, found.counts > 0, found.rank.dtype) - 1


@jit
def _blanked(
    be: Backend, fields: Tree, found: WaldStatistic, test: WaldTest, invalid: Array | None
) -> Tree:
    """The fields with NaN where there is no test, and flags for the data sets with too few rows."""
    xp, (*fields, rank, count) = be.xp, fields
    posed = (rank > 0) & (_hypothesis_df(be, found) > 0)
    if invalid is not None:
        posed = posed & ~invalid
        rank, count = xp.where(invalid, -1, rank), xp.where(invalid, math.nan, count)
    blanked = (xp.where(posed & test.testable, field, math.nan) for field in fields)
    return (*blanked, rank, count), posed & ~test.testable
