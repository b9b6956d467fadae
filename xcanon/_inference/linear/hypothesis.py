"""The test of a hypothesis in a multivariate linear model: design, bases, statistic, p-values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._backend import Array, backend_of, tree_map
from ..._core.parts import total
from ..._inputs.arrays import Received
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes, read_second, set_aside_unlabelled
from ..._inputs.wider_tables import decorrelated
from ..arguments import cleared
from ..permutation.arrangements import permutations, plan_for, read_strata, sign_flips
from ..permutation.panels import Bases
from .arguments import Options, read_responses, receive_regressors
from .column_sets import Piece
from .criteria import Dimensions
from .design import (
    MOST_INDICATORS,
    Factor,
    Model,
    Regressors,
    Terms,
    indicators,
    model_of,
    require_effect,
    response_basis,
)
from .one_way import one_way_model
from .result import Fit, LinearTest, with_pvalues
from .statistic import criterion, has_one_root, in_blocks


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
    inspect: Callable[[Piece, Array, Dimensions], None] | None = None,
    intercept: bool = True,
    invalid: Array | None = None,
) -> LinearTest:
    """Test what groups or columns add to an intercept, the `strata` and the `covariates`.

    The error is that of the full model, which also holds the columns `other_terms`. The hypothesis
    is not adjusted for those, and they may repeat columns of the other arguments. `test` names a
    criterion, or is "t2" for Hotelling's T². `labels` are the groups as the user gave them.
    `inspect` is shown each piece, with the basis of its responses.

    With no `intercept`, a single column is tested, and resamples change the signs of the rows.
    `invalid` flags further data sets, ``(b,)``, that get NaN.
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

    # The design. Without weights its bases serve all the column sets.
    terms = read_terms(data, tables, tested, blocks, options.rtol, intercept)
    # Indicators are exact, and the covariates' rounding is counted with that of the responses.
    model_for = partial(model_of, with_rounding=resampled and name == "predictors")
    common = None
    if data.weights is None:
        common = one_way_model(data, tested, terms) or model_for(data, terms, None)
    if responses.one_design:
        require_effect(data, terms, common, name)
    plan = None
    if resampled:
        arrange = partial(permutations, be, columns, blocks, options.n_resamples)
        arrange = arrange if intercept else partial(sign_flips, be, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, responses.family_axes)

    def fit(piece: Piece) -> Fit:
        # The bases: of the design, and of the responses after all that is not tested.
        sets, own_terms = piece.data, terms.with_arrays(piece.repeat_unless_shared)
        if sets.weights is None:
            model = tree_map(piece.repeat_unless_shared, common)
        else:
            model = model_for(sets, own_terms, sets.weights)
        z, rank, _, rounding = response_basis(sets, own_terms, model, with_rounding=resampled)
        sets.validate_rank(rank, saturation=False)
        z, size = cleared(sets, z), _dimensions(sets, model, rank)
        if inspect is not None:
            inspect(piece, z, size)

        # The statistic. With one root, Roy's is the Hotelling-Lawley trace, whose F law is exact.
        one_root = has_one_root(z.shape[-1], model.design, terms.nuisance)
        kind = "hotelling_lawley" if test == "t2" or (test == "roy" and one_root) else test
        score = in_blocks(
            be,
            partial(criterion, test=kind, nuisance=terms.nuisance, groups=terms.absorbed_groups),
            (z, model.design, sets.weights, None if _full_rank(sets, model, rank) else size),
        )
        if not resampled:
            return Fit(sets, kind, score, size, None)
        rounding = rounding if model.rounding is None else rounding + model.rounding
        return Fit(sets, kind, score, size, Bases(z, rounding, model.design), own_terms)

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
    absorbed = many and others is None
    return Terms(groups if absorbed else indicators(data, groups), covariates, strata, others)


def _full_rank(data: DataSets, model: Model, rank: Array | None) -> bool:
    """Whether it is known, with no look at a device, that no basis has a zero column."""
    plain = isinstance(model.nuisance_df + model.hypothesis_df, int)
    return plain and rank is None and data.invalid is None


def _dimensions(data: DataSets, model: Model, rank: Array | None) -> Dimensions:
    be, (b, n, p), dtype = data.be, data.x.shape, data.x.dtype
    tested, fitted = model.hypothesis_df, model.nuisance_df + model.hypothesis_df
    if _full_rank(data, model, rank):  # on the host, which spares a device many small steps
        on_host = f"float{be.xp.finfo(dtype).bits}"
        return Dimensions(*np.array([[p], [tested], [n - fitted]], on_host))
    sizes = (p if rank is None else rank, tested, data.count[:, 0, 0] - fitted)
    return Dimensions(
        *(be.xp.broadcast_to(be.xp.astype(be.asarray(s), dtype), (b,)) for s in sizes)
    )
