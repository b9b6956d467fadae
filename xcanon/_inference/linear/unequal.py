"""The test of equal means in groups that have covariances of their own."""

from functools import partial
from typing import Any

from ..._backend import Array, Backend, Tree, jit
from ..._core.fast_path import with_fallback, with_smooth_fast_path
from ..._core.tolerances import Tolerance
from ..._inputs.arrays import Received
from ..._inputs.checks import mark
from ..._inputs.datasets import SaturatedWarning, warn
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes
from ..angles import live_columns
from ..arguments import as_count, cleared
from ..hypothesis.column_basis import column_basis, flagged_data
from ..hypothesis.criteria import Dimensions
from ..hypothesis.design import Bases, Design
from ..hypothesis.terms import Factor, Terms
from ..hypothesis.untestable import require_effect
from ..hypothesis.wald import WaldStatistic, by_precisions
from ..hypothesis.wald_by_qr import by_qr
from ..hypothesis.wald_law import wald_test
from ..permutation.arrangements import Plan
from ..permutation.wald import prepare_wald
from .arguments import Options, Responses, read_responses
from .column_sets import Piece
from .driver import Observed, run_test
from .result import Fields, LinearTest


def unequal_covariance_test(
    x: Received, groups: Groups, options: Options, labels: Any = None
) -> LinearTest:
    """The Wald test, with its permutations. `labels` are the groups as the user gave them."""
    batch = {"groups": tuple(groups.codes.shape[:-1])}
    responses = read_responses(x, {"groups": labels}, batch, options)
    factor = Factor(group_codes(responses.data, groups), len(groups.classes))
    observe = partial(_observe, responses, factor)
    return run_test("wald", responses, observe, [groups.codes[..., None]])


def _observe(responses: Responses, groups: Factor, piece: Piece, plan: Plan | None) -> Observed:
    data, codes = piece.data, piece.repeat_unless_shared(groups.codes)
    be, arrays = data.be, (data.x, data.weights, codes)
    options: dict[str, Any] = {"groups": groups.levels, "tolerance": data.tolerance}
    found, full_rank = with_smooth_fast_path(be, by_precisions, _by_basis, arrays, **options)
    rank, count = be.xp.astype(found.rank, be.arange(0).dtype), data.count[:, 0, 0]
    data.validate_rank(None if full_rank else rank, saturation=False)
    f, df1, df2, log_p, testable = wald_test(be, found, full_rank=full_rank)
    fields = Fields(found.value, f, df1, df2, be.xp.exp(log_p), log_p, rank, count)

    if data.invalid is not None or be.any(~testable) is not False:
        if responses.one_design and responses.data.weights is not None:
            require_effect(responses.data, Terms(groups, None, None))
        fields, saturated = _blanked(be, fields, found, testable, data.invalid)
        if be.any(saturated):
            warn(
                "A group has too few rows for a covariance of its own, and the test gives NaN. "
                "Each needs more rows than the rank of `x`, and about five times as many to hold "
                "the level.",
                SaturatedWarning,
            )
    if plan is None:
        return Observed(fields, None)
    z, *_, rounding = column_basis(be, *arrays[:2], None, data.tolerance, with_rounding=True)
    bases = Bases(cleared(data, z), rounding, Design(z[:1, :, :0], codes))
    df, testable = _hypothesis_df(be, found), ~be.xp.isnan(fields.statistic)
    size = Dimensions(found.rank, df, count - df - 1)
    return Observed(fields, prepare_wald(data, bases, groups.levels, testable, size, plan))


def _by_basis(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, groups: int, tolerance: Tolerance
) -> WaldStatistic:
    """The fallback. Variables that are only correlated need no more than an orthonormal basis."""
    xp, (b, _, p), data = be.xp, x.shape, flagged_data(be, x, weights, tolerance)
    z, rank, *_ = column_basis(be, data.x, data.weights, None, tolerance, stepwise=True)
    rank = be.full((b,), float(p), x.dtype) if rank is None else xp.astype(rank, x.dtype)
    arrays = (xp.where(rank[:, None, None] < 0, 0.0, z), data.x, data.weights, codes, rank)
    return with_fallback(be, _in_basis, _in_pivots, arrays, groups=groups, tolerance=tolerance)[0]


def _in_basis(be: Backend, z: Array, x: Array, *arrays: Tree, groups: int, **_: Any) -> Tree:
    weights, codes, rank = arrays
    found, flags = by_precisions(be, z, weights, codes, groups=groups, tolerance=Tolerance(0.0))
    return found._replace(rank=rank), flags


def _in_pivots(
    be: Backend, z: Array, x: Array, *arrays: Tree, groups: int, tolerance: Tolerance
) -> WaldStatistic:
    """From the columns of x that add to those before them, which its stepwise basis z shows."""
    xp, (_, n, p), pivots = be.xp, x.shape, live_columns(be, z, arrays[0])[:, None, :]
    x = xp.where(pivots, x, 0.0)
    if p > n:  # there are at most n
        order = xp.argsort(xp.astype(~pivots, x.dtype), axis=-1, stable=True)
        x, tolerance = xp.take_along_axis(x, order[:, :, :n], axis=2), tolerance.coarsest()
    return by_qr(be, x, *arrays, groups=groups, tolerance=tolerance)


def _hypothesis_df(be: Backend, found: WaldStatistic) -> Array:
    return as_count(be, found.counts > 0, found.rank.dtype) - 1


@jit
def _blanked(
    be: Backend, fields: Fields, found: WaldStatistic, testable: Array, invalid: Array | None
) -> tuple[Fields, Array]:
    """The fields with NaN where there is no test, and flags for the data sets with too few rows."""
    wanted = mark(be, (fields.rank > 0) & (_hypothesis_df(be, found) > 0), invalid, False)
    return fields.blanked(be, ~(wanted & testable), invalid), wanted & ~testable
