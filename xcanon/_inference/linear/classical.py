"""The classical test of a linear hypothesis, which assumes one covariance for all rows."""

from functools import partial
from typing import Any

from ..._backend import tree_map
from ..._inputs.arrays import Received
from ..._inputs.labels import Groups
from ..._inputs.paired import set_aside_unlabelled
from ..hypothesis.criteria import criterion_for
from ..hypothesis.inflation import InflationCheck, inflation_check
from ..hypothesis.observed import score_terms
from ..hypothesis.terms import Terms, read_terms
from ..hypothesis.untestable import require_effect
from ..permutation.arrangements import Plan, read_strata
from ..permutation.panels import prepare
from .arguments import Options, Responses, read_responses, receive_regressors
from .column_sets import Piece
from .driver import Observed, run_test
from .f_test import f_test
from .result import LinearTest

_MOST_SHARED_GROUPS = 4


def classical_test(
    x: Received,
    tested: Groups | Received,
    test: str,
    options: Options,
    covariates: Any,
    strata: Any,
    labels: Any = None,
) -> LinearTest:
    """Test what groups or predictors add to an intercept, the `strata` and the `covariates`.

    `test` names a criterion, or is "t2" for Hotelling's T². `labels` are the groups as given.
    """
    n, tables, groups = x.shape[-2], {}, None
    if (
        covariates is not None
        and (given := receive_regressors(covariates, "covariates", n)).shape[-1]
    ):
        tables["covariates"] = given
    if isinstance(tested, Groups):
        groups = tested
    else:
        tables["predictors"] = tested
    design = [part for table in tables.values() for part in table.parts]
    batches = {name: table.shape[:-2] for name, table in tables.items()}
    if groups is not None:
        design.insert(0, groups.codes[..., None])
        batches["groups"] = tuple(groups.codes.shape[:-1])
    blocks, unlabelled = read_strata(strata, n)
    # Labels that differ among the data sets, or have many levels, need the rows of each.
    few = groups is None or (groups.codes.ndim == 1 and len(groups.classes) <= _MOST_SHARED_GROUPS)
    shared = list(tables.values()) if few and strata is None else []
    others = {"groups": labels, "strata": strata, **tables}
    responses = read_responses(x, others, batches, options, shared)
    set_aside_unlabelled(responses.data, unlabelled, "strata")
    terms = read_terms(responses.data, tables, options.rtol, groups, blocks)

    # Strata take more degrees of freedom from some groups than from others, which would mislead it.
    check = inflation_check(responses.data, groups) if groups and strata is None else None
    observe = partial(observe_terms, responses, terms, test, check)
    result = run_test(test, responses, observe, design, blocks)
    if check is not None:
        check.warn_if_far_off()
    return result


def observe_terms(
    responses: Responses,
    terms: Terms,
    test: str,
    check: InflationCheck | None,
    piece: Piece,
    plan: Plan | None,
) -> Observed:
    """The classical test of one piece. Any `check` is given the residuals of its groups."""
    data, be, own = piece.data, piece.data.be, terms
    if piece.columns is not None:
        own = terms.with_arrays(tree_map(piece.repeat_unless_shared, terms.arrays))
    criterion = criterion_for(test, roots=min(data.x.shape[2], terms.full_rank_df[0]))
    score, size, full_rank, residuals, bases = score_terms(
        data, own, criterion, with_bases=plan is not None, with_residuals=check is not None
    )
    if not full_rank and be.any(size.hypothesis > 0) is not True and responses.one_design:
        require_effect(responses.data, terms)
    if check is not None and residuals is not None:
        check.add(data, residuals, size.rank)
    count = data.count[:, 0, 0]
    fields, testable = f_test(be, criterion, score, size, count, data.invalid, t2=test == "t2")
    if plan is None or bases is None:
        return Observed(fields, None)
    return Observed(fields, prepare(data, bases, own, testable, size, criterion, plan))
