"""The test of a hypothesis in a multivariate linear model: design, criterion, p-values."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..._backend import Array, backend_of
from ..._core.parts import total
from ..._inputs.arrays import Received
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes, read_second, set_aside_unlabelled
from ..._inputs.wider_tables import decorrelated
from ..permutation.arrangements import permutations, plan_for, read_strata, sign_flips
from .arguments import Options, read_responses, receive_regressors
from .column_sets import Piece
from .criteria import criterion_for
from .design import MOST_INDICATORS, Factor, Regressors, Terms, require_effect
from .inflation import InflationCheck
from .observed import observe
from .result import Fit, LinearTest, with_pvalues


def linear_hypothesis(
    x: Received,
    tested: Groups | Received,
    test: str,
    options: Options,
    *,
    covariates: Any = None,
    other_terms: Any = None,
    strata: Any = None,
    labels: Any = None,
    check: InflationCheck | None = None,
    intercept: bool = True,
    invalid: Array | None = None,
    estimable: bool = False,
) -> LinearTest:
    """Test what groups or columns add to an intercept, the `strata` and the `covariates`.

    The error is that of the full model, which also holds the columns `other_terms`. The hypothesis
    is not adjusted for those, and they may repeat columns of the other arguments. `test` names a
    criterion, or is "t2" for Hotelling's T². `labels` are the groups as the user gave them.
    `check` is given the residuals of its groups, which must be those tested, with no strata.

    With no `intercept`, a single column is tested, and resamples change the signs of the rows.
    `invalid` flags further data sets, ``(b,)``, that get NaN. A hypothesis that the caller knows to
    be `estimable` is never refused, whatever rows the data sets lack.
    """
    n = x.shape[-2]
    name = "groups" if isinstance(tested, Groups) else "predictors"
    given = {"covariates": covariates, name: tested, "other_terms": other_terms}
    tables = _receive_tables(given, n)
    columns = [part for table in tables.values() for part in table.parts]
    batches = {key: table.shape[:-2] for key, table in tables.items()}
    if isinstance(tested, Groups):
        columns.insert(0, tested.codes[..., None])
        batches[name] = tuple(tested.codes.shape[:-1])
    blocks, unlabelled = read_strata(strata, n)
    responses = read_responses(x, {"groups": labels, "strata": strata, **tables}, batches, options)
    data, be, resampled = responses.data, responses.data.be, options.n_resamples > 0
    data.invalidate(invalid)
    set_aside_unlabelled(data, unlabelled, "strata")

    terms = read_terms(data, tables, tested, blocks, options.rtol, intercept)
    by_group = None if check is None else check.wanted_groups(data)
    plan = None
    if resampled:
        arrange = partial(permutations, be, columns, blocks, options.n_resamples)
        arrange = arrange if intercept else partial(sign_flips, be, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, responses.family_axes)

    def fit(piece: Piece) -> Fit:
        sets, own = piece.data, terms.with_arrays(piece.repeat_unless_shared)
        kind = criterion_for(test, roots=min(sets.x.shape[2], terms.full_rank_df[0]))
        groups = by_group and by_group._replace(codes=piece.repeat_unless_shared(by_group.codes))
        found = observe(sets, own, kind, with_bases=resampled, by_group=groups)
        untested = not found.regular and be.any(found.size.hypothesis > 0) is not True
        if untested and responses.one_design and not estimable:
            require_effect(data, terms, name)
        if check is not None and found.residuals is not None:
            check.add(sets, found.residuals, found.size.rank)
        return Fit(sets, kind, found.score, found.size, found.bases, own)

    # The p-values, from the criterion's law and from permutations.
    fits = map(fit, responses.pieces())
    with be.blockwise(data.x):
        result = with_pvalues(responses, fits, plan, options.progress, t2=test == "t2")
    return replace(result, test=test)


def _receive_tables(given: dict[str, Any], n: int) -> dict[str, Received]:
    """Those of the arguments that are numeric columns of the design."""
    tables = {
        name: receive_regressors(value, name, n)
        for name, value in given.items()
        if value is not None and not isinstance(value, Groups)
    }
    return {name: table for name, table in tables.items() if table.shape[-1]}


def read_terms(
    data: DataSets,
    tables: dict[str, Received],
    tested: Groups | Received,
    blocks: Array | None,
    rtol: float | None,
    intercept: bool = True,
) -> Terms:
    """Put the terms on the library of the data. `blocks` are the codes of the strata."""
    (_, n, p), strata = data.x.shape, None
    if blocks is not None:
        levels = n if backend_of(blocks).is_traced(blocks) else int(blocks.max()) + 1
        strata = Factor(data.be.asarray(blocks)[None, :], levels)
    columns, given = {}, list(tables.values())
    if intercept:  # decorrelating shifts the columns
        given = decorrelated(data, given, rtol)[0]
    for name, table in zip(tables, given, strict=True):
        read = read_second(data, table, name, rtol)
        values = read.x if intercept else total((read.x, *read.origin))
        columns[name] = Regressors(values, read.tolerance, read.omitted)
    covariates, others = columns.get("covariates"), columns.get("other_terms")
    if isinstance(tested, Received):
        return Terms(columns["predictors"], covariates, strata, others, intercept)
    groups = Factor(group_codes(data, tested), len(tested.classes))
    many = groups.levels - 1 > max(MOST_INDICATORS, p, strata.levels if strata else 0)
    return Terms(groups, covariates, strata, others, absorbed=many and others is None)
