"""Multivariate analysis of variance, and its counterpart for numeric predictors."""

from functools import partial
from typing import Any

import numpy as np

from ..._backend import Array, backend_of, public, tree_map
from ..._inputs.arrays import Received
from ..._inputs.checks import NanPolicy, check_choice
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups, read_host_groups, require_several
from ..._inputs.paired import group_codes, read_second
from ..._inputs.pairing import same_rows
from ..._inputs.wider_tables import decorrelated
from ..arguments import cleared
from ..permutation.arrangements import permutations, plan_for, read_strata
from ..permutation.panels import Bases
from .column_sets import Piece
from .criteria import TESTS, Dimensions, Test
from .design import (
    MOST_INDICATORS,
    Factor,
    Model,
    Regressors,
    Terms,
    indicators,
    model_of,
    require_effect,
    responses,
)
from .hypothesis import (
    Fit,
    LinearTest,
    Options,
    conclude,
    read_responses,
    receive_data,
    receive_regressors,
)
from .statistic import has_one_root, observed_score


@public
@same_rows("x groups covariates strata weights")
def manova(
    x: Any,
    groups: Any,
    *,
    covariates: Any = None,
    test: Test = "pillai",
    column_sets: Any = None,
    n_resamples: int = 0,
    strata: Any = None,
    family_axis: int | tuple[int, ...] | None = None,
    rng: Any = None,
    progress: bool | None = None,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> LinearTest:
    """Test whether groups differ in their means, in each of many data sets.

    Affine invariant. Degrees of freedom come from ranks, so a redundant column changes nothing.
    Statistics and F approximations are those of R's ``summary.manova``. So are the p-values,
    except where R's miss their level: for Roy's root, and for several roots with few rows.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Responses. Leading axes are independent data sets.
    groups : labels, shape (n,)
        Of any sortable kind. With `n_groups`, integer codes ``(..., n)``, which may be traced.
    covariates : array, shape (..., n, q) or (n,), optional
        Numeric variables to adjust for, with common slopes. An intercept is always fitted.
        Permutations then move the residuals of `x` on them (Freedman and Lane).
    test : {"pillai", "wilks", "hotelling_lawley", "roy"}
    column_sets : list of lists, optional
        Sets of columns, of any sizes, as positions, names or masks. Each is tested as a data set
        of its own, and the results get a last axis for them.
    n_resamples : int
        Random permutations, shared by the batch: p is ``(1 + hits) / (1 + n_resamples)``, and a
        tie up to rounding is a hit. If the rows of the design have no more distinct arrangements
        than that, all are used once and p is exact (for a traced design, up to 32 rows). At most
        ``10**9``. `family_axis`, `rng` and ``progress=True`` need it.
    strata : labels, shape (n,), optional
        Blocks, such as subjects or sites. The test is adjusted for them, as with their indicators
        as covariates, and rows are permuted only within a stratum.
    family_axis : int or tuple of int, optional
        Batch axes along which data sets form one family for `fwer_pvalue`. The `column_sets` of
        a table always belong to one family.
    rng : seed, numpy.random.Generator or JAX key, optional
        One seed gives the same permutations on every library. Needed under a JAX trace.
    progress : bool, optional
        Whether to show a progress bar. By default long runs show one on a terminal.
    n_groups : int, optional
        The number of classes, if `groups` holds codes.
    weights, rtol, nan_policy
        As for `canonical_form`; `nan_policy` covers the covariates too. To be resampled, weights
        must be whole numbers, and under a trace 0 or 1: others give a NaN p-value there.

    Returns
    -------
    LinearTest
        With NaN for a data set that is constant, has lost all groups but one, or leaves no
        degrees of freedom. Such a data set stays out of the family-wise correction.

    Raises
    ------
    ValueError
        For a single group, groups that the covariates or strata determine, or the wrong number
        of labels.

    Warns
    -----
    SaturatedWarning
        If a data set leaves no degrees of freedom.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> result = xc.manova(x, list("aaaabbbb"), n_resamples=999)
    >>> print(f"{result.statistic:.3f} {result.pvalue:.4f} {70 * result.permutation_pvalue:.0f}")
    0.951 0.0005 2
    """
    check_choice(test, "test", TESTS)
    data = receive_data(x, "x")
    classes = read_host_groups(groups, data.shape[-2], n_groups)
    require_several(classes)
    options = Options(
        column_sets, n_resamples, family_axis, rng, progress, weights, rtol, nan_policy
    )
    return fit_and_test(data, classes, groups, covariates, strata, test, options)


@public
@same_rows("x predictors covariates strata weights")
def linear_test(
    x: Any,
    predictors: Any,
    *,
    covariates: Any = None,
    test: Test = "pillai",
    column_sets: Any = None,
    n_resamples: int = 0,
    strata: Any = None,
    family_axis: int | tuple[int, ...] | None = None,
    rng: Any = None,
    progress: bool | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> LinearTest:
    """Test whether numeric predictors, taken together, explain any of the responses `x`.

    `predictors` has shape ``(..., n, q)``, or ``(n,)`` for one, and its rank after the covariates
    gives the hypothesis its degrees of freedom. All else is as for `manova`.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> result = xc.linear_test(x, np.arange(8))
    >>> print(f"F({result.df1:.0f}, {result.df2:.0f}) = {result.f:.1f}")
    F(2, 5) = 15.3
    """
    check_choice(test, "test", TESTS)
    data = receive_data(x, "x")
    given = receive_regressors(predictors, "predictors", data.shape[-2])
    if given.shape[-1] == 0:
        raise ValueError("`predictors` has no columns, so there is nothing to test. Give it one.")
    options = Options(
        column_sets, n_resamples, family_axis, rng, progress, weights, rtol, nan_policy
    )
    return fit_and_test(data, given, None, covariates, strata, test, options)


def fit_and_test(
    x: Received,
    effect: Groups | Received,
    labels: Any,
    covariates: Any,
    strata: Any,
    test: str,
    options: Options,
) -> LinearTest:
    """Test groups, read from `labels`, or numeric predictors. `test` may also be "t2"."""
    n = x.shape[-2]
    if isinstance(effect, Groups):
        name, given, columns = "groups", labels, [effect.codes[..., None]]
    else:
        name, given, columns = "predictors", effect, list(effect.parts)
    others, batches = {name: given, "strata": strata}, {name: tuple(columns[0].shape[:-2])}
    nuisance = None if covariates is None else receive_regressors(covariates, "covariates", n)
    if nuisance is not None and nuisance.shape[-1]:
        others["covariates"], batches["covariates"] = nuisance, nuisance.shape[:-2]
        columns.extend(nuisance.parts)
    codes = read_strata(strata, n)
    call = read_responses(x, others, batches, options)
    data, be, resampled = call.data, call.data.be, options.n_resamples > 0

    terms = _read_terms(data, effect, others.get("covariates"), codes, options.rtol)
    # Indicators are exact, and the covariates' rounding is counted with the responses'.
    with_rounding = resampled and name == "predictors"
    model_for = partial(model_of, with_rounding=with_rounding)
    common = model_for(data, terms, None) if data.weights is None else None
    require_effect(data, terms, common, name)
    plan = None
    if resampled:
        arrange = partial(permutations, be, columns, codes, options.n_resamples)
        plan = plan_for(data, arrange, options.rng, call.family_axes)

    def fit(piece: Piece) -> Fit:
        own = partial(_for_piece, piece)
        spread = terms.with_arrays(own)
        if piece.data.weights is None:
            model = tree_map(own, common)
        else:
            model = model_for(piece.data, spread, piece.data.weights)
        return _observe(piece, spread, model, test, resampled)

    return conclude(call, map(fit, call.pieces()), plan, options.progress, t2=test == "t2")


def _read_terms(
    data: DataSets,
    effect: Groups | Received,
    covariates: Received | None,
    codes: Array | None,
    rtol: float | None,
) -> Terms:
    """Put the terms beside the data. `codes` are those of the strata."""
    (_, n, p), strata = data.x.shape, None
    if codes is not None:
        levels = n if backend_of(codes).is_traced(codes) else int(codes.max()) + 1
        strata = Factor(data.be.asarray(codes)[None, :], levels)
    given = {"covariates": covariates, "predictors": effect}
    tables = {name: table for name, table in given.items() if isinstance(table, Received)}
    narrowed = decorrelated(data, list(tables.values()), rtol)[0]
    sides = {}
    for name, table in zip(tables, narrowed, strict=True):
        read = read_second(data, table, name, rtol)
        sides[name] = Regressors(read.x, read.tolerance, read.omitted)
    if isinstance(effect, Received):
        return Terms(sides["predictors"], sides.get("covariates"), strata)
    groups = Factor(group_codes(data, effect), len(effect.classes))
    many = groups.levels - 1 > max(MOST_INDICATORS, p, strata.levels if strata else 0)
    return Terms(groups if many else indicators(data, groups), sides.get("covariates"), strata)


def _for_piece(piece: Piece, value: Any) -> Any:
    """Repeat for each column set what belongs to one table and not to the whole batch."""
    return value if isinstance(value, int) or value.shape[0] == 1 else piece.spread(value)


def _observe(piece: Piece, terms: Terms, model: Model, test: str, resampled: bool) -> Fit:
    """The observed test of a piece."""
    data = piece.data
    be, (b, n, p) = data.be, data.x.shape
    z, rank, _, rounding = responses(data, terms, with_rounding=resampled)
    data.validate_rank(rank, saturation=False)
    z = cleared(data, z)

    taken, tested = model.nuisance_df, model.hypothesis_df
    known = rank is None and isinstance(taken + tested, int) and data.invalid is None
    if known:  # from the shapes, which spares a device many small steps
        dtype = f"float{be.xp.finfo(z.dtype).bits}"
        size = Dimensions(*np.array([[p], [tested], [n - taken - tested]], dtype))
    else:
        counts: list[Array] = [p if rank is None else rank, tested]
        counts.append(data.count[:, 0, 0] - taken - tested)
        size = Dimensions(
            *(be.xp.broadcast_to(be.xp.astype(be.asarray(c), z.dtype), (b,)) for c in counts)
        )

    # With one root, Roy's is the Hotelling-Lawley trace, and its F law is exact.
    if test == "t2" or (test == "roy" and has_one_root(z.shape[-1], model.design, terms.nuisance)):
        test = "hotelling_lawley"
    options = {"test": test, "nuisance": terms.nuisance, "groups": terms.absorbed_groups}
    score = observed_score(be, z, model.design, data.weights, None if known else size, **options)
    if not resampled:
        return Fit(data, test, score, size, None)
    rounding = rounding if model.rounding is None else rounding + model.rounding
    return Fit(data, test, score, size, Bases(z, rounding, model.design), terms)
