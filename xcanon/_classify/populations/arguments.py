"""The arguments of `PopulationClassifier`, checked and turned into a fit."""

import math
from typing import Any, TypeAlias

import numpy as np

from ..._backend import Array, Backend, DType, Tree, backend_of, common_backend, tree_map
from ..._core.factorization import Factorization
from ..._core.parts import Parts, split
from ..._core.tolerances import Tolerance, usable
from ..._inputs.arrays import Received, as_float, receive, receive_optional, working_type
from ..._inputs.checks import (
    Index,
    broadcast_batches,
    broadcast_tree,
    check_rows,
    either,
    in_data_set,
    require,
    tolerance_for,
)
from ..._inputs.columns import column_name
from ..._inputs.covariance import (
    Given,
    at_own_precision,
    check_square,
    read_any_rank,
    read_definite,
    receive_covariance,
    whitener_df,
)
from ..._inputs.datasets import DataSets
from ..._inputs.new_rows import move
from ..._inputs.paired import read_grouped
from ..._inputs.pairing import require_class_order
from ..._inputs.tables import Columns, index_of
from ..._pooled.classes import by_class
from ..._pooled.estimate import Pooled, estimate
from ..by_class import parts_of, read_between, read_finite, read_not_negative, receive_by_class
from .class_labels import ClassLabels
from .designs import Design, design_span, factor_design, fit_means
from .fit import Populations, prepare_fit

Fields: TypeAlias = tuple[Populations, Array, ClassLabels, Columns | None, Array | None]
"""The fields of a `PopulationClassifier`, in order."""

_NO_DF = (
    "`x` has no more rows than classes{where}, counting any `weights` as frequencies, and the "
    "pooled covariance divides by the difference. Add rows, or give `covariance`. With one row for "
    "each class, a `reg_covar` will do."
)
_NO_WEIGHT = "`weights` is all 0{where}. Make at least one positive."


def receive_square(value: Any, name: str, p: int, columns: Columns | None) -> Received | None:
    """Covariances ``(..., p, p)``. Tables are matched to any `columns`."""
    if value is None:
        return None
    given = receive_covariance(value, name, columns)
    check_square(given, name, p)
    return given


def _check_design(design: Received | None, c: int, remedy: str = "") -> None:
    if design is not None and (design.shape[-2:-1] != (c,) or design.shape[-1] == 0):
        raise ValueError(
            f"`design` must have shape ({c}, q), a row for each of the {c} classes and at least "
            f"one column; got {design.shape}.{remedy}"
        )


def _check_rtol(rtol: Any, design: Any) -> None:
    if rtol is not None and design is None:
        raise ValueError(
            "`rtol` decides the rank of a `design` or of an estimated covariance, and this call "
            "has neither. Leave it out."
        )


def batch_of(given: Received | None, core: int) -> Index:
    return () if given is None else given.shape[:-core]


def read_share(be: Backend, count: Any, dtype: DType) -> tuple[Array, Array | None]:
    """``1 / count``; under a trace, also a flag for a bad count."""
    if type(count) is int and 0 < count < 2**53:
        return be.asarray(1 / count, dtype), None
    limit = float(be.xp.finfo(dtype).max) / 8
    wanted = "must be positive and finite: the size of the sample that every row is the mean of"
    value, bad = read_between(receive(count, "count"), "count", 1 / limit, limit, wanted)
    return be.asarray(1 / value, dtype), bad


def read_error(be: Backend, given: Received, dtype: DType) -> tuple[Parts, Array | None]:
    """A covariance that may be singular; under a trace, also flags for those that are invalid."""
    own, matrices, tolerance = at_own_precision(be, given, dtype)
    _, bad = read_any_rank(Given(own, own.stop_gradient(matrices), tolerance), "error_covariance")
    error = split(be, (matrices,), dtype)
    if bad is None:
        return error, None
    return tuple(be.xp.where(bad[..., None, None], 0.0, part) for part in error), bad


def _read_covariance(
    be: Backend, given: Received, name: str, dtype: DType, batch: Index, **diagonal: Any
) -> tuple[Factorization, Array | None]:
    """Definite covariances, broadcast to `batch`; under a trace, also flags for the others."""
    matrices = at_own_precision(be, given, dtype, **diagonal)
    covariance, bad = read_definite(be, dtype, matrices, name)
    return broadcast_tree(be, covariance, batch_of(given, 2), batch), bad


def _given_df(be: Backend, dtype: DType, covariance: Any, batch: Index) -> Array | None:
    df = whitener_df(be, dtype, covariance)
    return None if df is None else be.xp.broadcast_to(df, batch)


def _design_matrix(
    be: Backend, given: Received, dtype: DType, rtol: Any
) -> tuple[Array, Tolerance, Array | None]:
    """Columns in `dtype` that span the design, their tolerance, and under a trace flags ``(...)``.

    Rounding a design of years or timestamps to float32 would change its span. So one that is
    stored more finely than the data is first made orthonormal, where it is.
    """
    source = backend_of(given.parts[0])
    with source.context():
        own = working_type(source, given)
        finer = source.xp.finfo(own).bits > be.xp.finfo(dtype).bits
        if not finer:
            source, own = be, dtype
        (matrix,), bad = read_finite(source, (as_float(source, given, own),), "design", 2)
        if finer:
            matrix = design_span(source, matrix, tolerance_for(source, own, rtol, given).coarsest())
    return move(be, matrix, dtype), tolerance_for(be, dtype, rtol, given).coarsest(), bad


def _read_design(
    be: Backend,
    given: Received | None,
    counts: Array,
    rtol: Any,
    exact: Array | None = None,
    *,
    complete: bool,
) -> tuple[Design | None, Array | None, Array | None]:
    """The design; flags for any undetermined means; and under a trace, flags for bad designs.

    `complete` says that no count can be 0, which a trace would not know.
    """
    if given is None:
        return None, None if complete else _if_any(be, counts == 0), None
    matrix, tolerance, bad = _design_matrix(be, given, counts.dtype, rtol)
    matrix = be.xp.broadcast_to(matrix, (*counts.shape, matrix.shape[-1]))
    design = factor_design(be, matrix, counts, tolerance, exact)
    return design, None if complete else _if_any(be, design.undetermined), bad


def _if_any(be: Backend, flags: Array) -> Array | None:
    return None if be.any(flags) is False else flags


def _all_zero(be: Backend, counts: Array) -> Array:
    return be.xp.all(counts == 0, axis=-1)


def from_means(
    means: Any, covariance: Any, counts: Any, mean_covariances: Any, design: Any, rtol: Any
) -> Fields:
    index, means = index_of(means), receive(means, "means")
    if len(means.shape) < 2 or 0 in means.shape[-2:]:
        raise ValueError(
            f"`means` must have shape (..., c, p), a row for each class and a column for each "
            f"variable; got {means.shape}. Use `means[:, None]` for one variable."
        )
    if covariance is None:
        raise ValueError("`covariance` is None. Give it, or estimate it with `from_samples`.")
    if counts is not None and mean_covariances is not None:
        raise ValueError("Give `counts` or `mean_covariances`, not both.")
    _check_rtol(rtol, design)
    c, p = means.shape[-2:]
    passed, covariance = covariance, receive_square(covariance, "covariance", p, means.columns)
    columns = means.columns or covariance.columns
    separate = receive_square(mean_covariances, "mean_covariances", p, columns)
    if separate is not None and separate.shape[-3:-2] != (c,):
        raise ValueError(
            f"`mean_covariances` must have shape (..., {c}, {p}, {p}), a matrix for each class; "
            f"got {separate.shape}."
        )
    counts = receive_by_class(counts, "counts", index or range(c))
    design = receive_optional(design, "design")
    _check_design(design, c)
    given = {"means": means, "covariance": covariance, "mean_covariances": separate}
    be = common_backend(**parts_of(**given, counts=counts, design=design))
    xp, dtype = be.xp, working_type(be, *(value for value in given.values() if value))
    batch = broadcast_batches(
        means=batch_of(means, 2),
        covariance=batch_of(covariance, 2),
        mean_covariances=batch_of(separate, 3),
        counts=batch_of(counts, 1),
        design=batch_of(design, 2),
    )
    labels, bad_counts = ClassLabels.of(np.arange(c)), None
    sizes = be.full((c,), math.inf if separate is None else 1.0, dtype)
    if counts is not None:
        sizes, bad_counts = read_not_negative(be, counts, "counts", dtype, infinite=True)
    observed, bad_means = _read_means(be, means, sizes, batch)
    sizes = xp.broadcast_to(sizes, (*batch, c)) * 1  # not a view of the caller's array
    known, bad_known = _read_covariance(be, covariance, "covariance", dtype, batch)
    own = bad_own = None
    if separate is not None:
        own, bad_own = _read_covariance(be, separate, "mean_covariances", dtype, (*batch, c))
        bad_own = None if bad_own is None else xp.any(bad_own, axis=-1)
    empty = _all_zero(be, sizes)
    require(
        be, empty, lambda at: f"`counts` is all 0{in_data_set(at)}. Make at least one positive."
    )
    exact = None if design is None or own is not None else _if_any(be, xp.isinf(sizes))
    design, undetermined, bad_design = _read_design(
        be, design, sizes, rtol, exact, complete=counts is None
    )
    fitted = fit_means(be, observed, sizes, own, design, undetermined, known)
    fit = prepare_fit(be, known, None, None, fitted)
    invalid = either(empty, bad_counts, bad_means, bad_known, bad_own, bad_design)
    columns = columns or (separate and separate.columns)
    return fit, invalid, labels, columns, _given_df(be, dtype, passed, batch)


def _read_means(
    be: Backend, means: Received, counts: Array, batch: Index
) -> tuple[Parts, Array | None]:
    """The mean of a class with no count is absent, whatever it holds."""
    xp, present = be.xp, counts[..., None] > 0
    parts = broadcast_tree(be, split(be, means.parts, counts.dtype), batch_of(means, 2), batch)
    finite = usable(be, parts[0])
    bad = require(
        be,
        present & ~finite,
        lambda at: (
            f"`means` is not finite{in_data_set(at[:-2])} at row {at[-2]}, column "
            f"{column_name(means, at[-1])}. Correct it, or give that class a count of 0."
        ),
    )
    parts = tuple(xp.where(present & finite, part, 0.0) for part in parts)
    return parts, None if bad is None else xp.any(bad, axis=(-2, -1))


def from_rows(
    x: Any,
    groups: Any,
    covariance: Any,
    design: Any,
    ridge: Any,
    n_groups: int | None,
    rtol: Any,
    **options: Any,
) -> Fields:
    x = receive(x, "x")
    check_rows(x, "x")
    passed = covariance
    covariance = receive_square(covariance, "covariance", x.shape[-1], x.columns)
    if covariance is not None:
        _check_rtol(rtol, design)
    table, design = design, receive_optional(design, "design")
    beside = parts_of(covariance=covariance, design=design)
    options["ridge"] = 0.0 if ridge is None else ridge
    options["fitted"] = options["in_place"] = covariance is None
    data, (codes, classes, _) = read_grouped(
        x, groups, n_groups, beside=beside, rtol=rtol, **options
    )
    c, labels = len(classes), ClassLabels.of(classes)
    require_class_order(table, "design", labels.values)
    _check_design(design, c, " For empty cells, pass `groups` as codes from 0, with `n_groups`.")
    be, dtype = data.be, data.x.dtype
    batch = broadcast_batches(
        x=data.batch, covariance=batch_of(covariance, 2), design=batch_of(design, 2)
    )

    def unflattened(tree: Tree) -> Tree:
        return broadcast_tree(be, tree_map(data.unflatten, tree), data.batch, batch)

    samples = by_class(be, data.x, data.weights, codes, c, to_pool=covariance is None)
    origin = tuple(part + be.xp.zeros_like(samples.means[0]) for part in data.origin)
    observed, sizes = unflattened(((*origin, *samples.means), samples.counts))
    if covariance is None:
        found = estimate(data, samples, default=ridge is None)
        _refuse(data, found.no_df, _NO_DF)
        pooled, bad = unflattened(found.pooled), None
    else:
        _refuse(data, None if data.weights is None else _all_zero(be, samples.counts), _NO_WEIGHT)
        diagonal = {name: options[name] for name in ("ridge", "reg_covar")}
        known, bad = _read_covariance(be, covariance, "covariance", dtype, batch, **diagonal)
        pooled = Pooled(known, None, None)
    complete = n_groups is None and data.weights is None
    design, undetermined, bad_design = _read_design(be, design, sizes, rtol, complete=complete)
    fitted = fit_means(be, observed, sizes, None, design, undetermined, pooled.covariance)
    fit = prepare_fit(be, pooled.covariance, pooled.df, pooled.null_space, fitted)
    invalid = either(be.full(batch, False), unflattened(data.invalid), bad, bad_design)
    columns = data.columns or (covariance and covariance.columns)
    return fit, invalid, labels, columns, _given_df(be, dtype, passed, batch)


def _refuse(data: DataSets, flags: Array | None, message: str) -> None:
    if flags is not None and data.be.any(flags) is not False:
        data.refuse(flags, lambda at: message.format(where=in_data_set(at)))
