"""The test of equal means in groups that have covariances of their own."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from ..._backend import Array, Backend, Tree, jit
from ..._inputs.arrays import Received
from ..._inputs.datasets import DataSets, SaturatedWarning, warn
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes
from ..arguments import cleared
from ..permutation.arrangements import permutations, plan_for
from ..permutation.panels import Bases
from ..permutation.wald import cost_per_wald_score, prepare_wald
from .arguments import Options, read_responses
from .criteria import Dimensions
from .design import Factor, Terms, model_of, require_effect, response_basis
from .result import LinearTest, as_record
from .wald import Wald, wald_test


def unequal_covariance_test(
    x: Received, groups: Groups, options: Options, labels: Any = None
) -> LinearTest:
    """The Wald test, with its permutations. `labels` are the groups as the user gave them."""
    batch = {"groups": tuple(groups.codes.shape[:-1])}
    responses = read_responses(x, {"groups": labels}, batch, options)
    data, be, c = responses.data, responses.data.be, len(groups.classes)
    terms, plan = Terms(Factor(group_codes(data, groups), c), None, None), None
    if data.weights is not None and responses.one_design:
        require_effect(data, terms, None, "groups")
    if options.n_resamples:
        arrange = partial(permutations, be, [groups.codes[..., None]], None, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, responses.family_axes)

    batches, fields, prepared, saturated = [], [], [], False
    for piece in responses.pieces():
        sets, own = piece.data, terms.with_arrays(piece.repeat_unless_shared)
        model = model_of(sets, own, sets.weights, with_rounding=False)
        z, rank, _, rounding = response_basis(sets, own, model, with_rounding=plan is not None)
        sets.validate_rank(rank, saturation=False)
        z, size = cleared(sets, z), _dimensions(sets, rank, model.hypothesis_df)
        wald = _in_blocks(be, z, sets.weights, own.tested[0], c)
        found, too_few = _fields(be, wald, size, sets.count[:, 0, 0], sets.invalid)
        saturated = saturated or bool(be.any(too_few))
        batches.append(sets.batch)
        fields.append(found)
        if plan is not None:
            bases, testable = Bases(z, rounding, model.design), ~be.xp.isnan(found[0])
            prepared.append(prepare_wald(sets, bases, c, testable, size, plan))
    if saturated:
        warn(
            "A group has too few rows for a covariance of its own, and the test gives NaN. Each "
            "needs more rows than the rank of `x`, and about five times as many to hold the level.",
            SaturatedWarning,
        )
    result = as_record(responses, batches, fields, prepared, plan, options.progress)
    return replace(result, test="wald")


def _dimensions(data: DataSets, rank: Array | None, hypothesis: Array) -> Dimensions:
    be, (b, _, p) = data.be, data.x.shape
    sizes = (p if rank is None else rank, hypothesis, data.count[:, 0, 0] - hypothesis - 1)
    return Dimensions(
        *(be.xp.broadcast_to(be.xp.astype(be.asarray(s), data.x.dtype), (b,)) for s in sizes)
    )


def _in_blocks(be: Backend, z: Array, weights: Array | None, codes: Array, groups: int) -> Wald:
    def of_block(z: Array, weights: Array | None, own: Array | None) -> Wald:
        return wald_test(be, z, weights, codes if own is None else own, groups=groups)

    arrays = (z, weights, None if codes.shape[0] == 1 else codes)
    return be.map_blocks(of_block, arrays, cost=cost_per_wald_score(z.mT, groups) // 8)


@jit
def _fields(be: Backend, wald: Wald, size: Dimensions, count: Array, invalid: Array | None) -> Tree:
    """Those of `LinearTest` up to `count`, and flags for the data sets with too few rows."""
    xp, posed = be.xp, (size.rank > 0) & (size.hypothesis > 0)
    rank = xp.astype(size.rank, be.arange(0).dtype)
    if invalid is not None:
        posed = posed & ~invalid
        rank, count = xp.where(invalid, -1, rank), xp.where(invalid, math.nan, count)
    fields = (*wald[:4], xp.exp(wald.log_pvalue), wald.log_pvalue)
    blanked = (xp.where(posed & wald.testable, field, math.nan) for field in fields)
    return (*blanked, rank, count), posed & ~wald.testable
