"""The steps that all linear tests share: observe, resample, and join the column sets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..._backend import Array, Tree, tree_map
from ..permutation.arrangements import Plan, permutations, plan_for, sign_flips
from ..permutation.clusters import ClusterTally
from ..permutation.panels import Prepared
from ..permutation.pvalues import resample
from .arguments import Responses
from .column_sets import Piece
from .result import Fields, LinearTest


class Observed(NamedTuple):
    """The test of one piece of the responses, with the rows in their own order."""

    fields: Fields
    to_resample: Prepared | None  # if there is a plan


def run_test(
    test: str,
    responses: Responses,
    observe: Callable[[Piece, Plan | None], Observed],
    design: list[Array] | None,
    strata: Array | None = None,
) -> LinearTest:
    """Run the test that `observe` computes, and that the result is to name as `test`.

    Resamples permute the rows of the `design`, given as ``(..., n, ·)`` arrays, within any
    `strata`. With no design, they change the signs of the responses' rows.
    """
    data, sets, options, plan = responses.data, responses.sets, responses.resampling, None
    be, batches, observed = data.be, [], []
    if options.n_resamples:
        arrange = partial(sign_flips, be, options.n_resamples)
        if design is not None:
            arrange = partial(permutations, be, design, strata, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, responses.family_axes)

    with be.blockwise(data.x):
        for piece in responses.pieces():
            batches.append(piece.data.batch)
            observed.append(observe(piece, plan))
        resampled = [()] * len(observed) if plan is None else _resampled(responses, observed, plan)

    pieces = [
        tree_map(partial(be.xp.reshape, shape=batch), (one.fields, pvalues))
        for batch, one, pvalues in zip(batches, observed, resampled, strict=True)
    ]
    fields, of_resamples = pieces[0] if sets is None else tree_map(sets.join, *pieces)
    of_resamples = tree_map(
        lambda p: be.without_derivative(p, fields.statistic, "a permutation p-value"), of_resamples
    )
    return fields.record(*of_resamples, test=test, _sets=sets and sets.labels())


def _resampled(responses: Responses, observed: list[Observed], plan: Plan) -> list[Tree]:
    """For each piece, the fields from `permutation_pvalue` on."""
    be, prepared = responses.data.be, [one.to_resample for one in observed if one.to_resample]
    with be.blockwise(prepared[0].panel.z):
        clusters = None
        if responses.clustering is not None:
            log_pvalues = [one.fields.log_pvalue for one in observed]
            clusters = ClusterTally(be, responses.clustering, prepared, log_pvalues)
        return resample(be, prepared, plan.arrangements, responses.resampling.progress, clusters)
