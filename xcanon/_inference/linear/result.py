"""The last steps of every linear test: its p-values, and the record that holds them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._backend import (
    HOST,
    Array,
    Backend,
    Record,
    Tree,
    backend_of,
    static,
    tree_map,
)
from ..._inputs.datasets import DataSets
from ..._inputs.to_table import Library, fields_of, to_table
from ..arguments import warn_saturated
from ..permutation.arrangements import Plan
from ..permutation.clusters import ClusterTally
from ..permutation.panels import Bases, prepare
from ..permutation.pvalues import resample
from .arguments import Responses
from .criteria import Dimensions, Score, degrees_of_freedom, f_ratio, log_pvalue, remembered
from .design import Terms
from .summary import explained_share, format_table, term_labels


class LinearTest(Record):
    """The outcome of `manova`, `linear_test`, `hotelling`, or of the tests of a `LinearModel`.

    Each field has the shape of the batch, with a last axis for the `column_sets` or the `terms` if
    there are any. A data set that cannot be tested has NaN in all but `rank` and `count`.
    ``print`` shows up to 100 tests as a table.

    Attributes
    ----------
    statistic : array
        The criterion that `test` names, or Hotelling's T².
    f, df1, df2 : array
        Its F statistic and degrees of freedom. For normal errors the F law is exact if the rank or
        the hypothesis has one dimension. Otherwise it is an approximation, or Roy's upper bound.
    pvalue, log_pvalue : array
        From that law, or from a closer one if too few degrees of freedom are left for it; for
        Roy's test, from the exact law. The logarithm stays accurate where `pvalue` underflows.
    rank : array
        Dimensions of the responses that are left after the covariates; -1 for invalid input.
    count : array
        The number of rows used, or the sum of their weights.
    permutation_pvalue : array or None
        With `n_resamples`, the share of resamples whose statistic is at least as extreme.
    fwer_pvalue : array or None
        With `n_resamples` and a family, the share in which any member has as small a p-value.
    cluster : array or None
        With `adjacency`, the number of the member's cluster, from 0 in each family, or -1.
    cluster_pvalue : array or None
        The share of resamples in which any cluster has as great a mass; 1 outside clusters.
    adjusted_pvalue : array or None
        From `LinearModel.pairwise`, Holm's adjustment for the number of pairs.
    test : str
        The name of the criterion; "t2" for Hotelling's T².
    terms : tuple or None
        The names of a model's terms, or the pairs of levels that were compared.
    """

    statistic: Array
    f: Array
    df1: Array
    df2: Array
    pvalue: Array
    log_pvalue: Array
    rank: Array
    count: Array
    permutation_pvalue: Array | None
    fwer_pvalue: Array | None
    cluster: Array | None = None
    cluster_pvalue: Array | None = None
    adjusted_pvalue: Array | None = None
    test: str = static(default="t2")
    terms: tuple[Any, ...] | None = static(default=None)
    _sets: range | tuple[str, ...] | None = static(default=None, repr=False)

    @property
    def partial_eta_squared(self) -> Array:
        """The effect size, from 0 to 1.

        With s roots it is ``V / s`` for Pillai's trace, ``1 - Λ ** (1 / s)`` for Wilks's Λ,
        ``T / (T + s)`` for the Hotelling-Lawley trace, and ``θ / (1 + θ)`` for Roy's root. The
        Wald statistic of n rows in c groups stands for the trace ``T = statistic / (n - c)``.
        """
        be = backend_of(self.f)
        if self.test == "wald":
            rank = be.xp.astype(self.rank, self.f.dtype)
            hypothesis = self.df1 / be.xp.where(rank > 0, rank, 1.0)
            s, error = be.xp.minimum(rank, hypothesis), self.count - hypothesis - 1
            return explained_share(be, self.statistic, 1 / s, error)
        if self.test != "wilks":
            return explained_share(be, self.f, self.df1, self.df2)
        xp, regular = be.xp, self.statistic > 0
        rank = xp.astype(self.rank, self.f.dtype)
        s = xp.where(regular, xp.minimum(rank, self.df1 / rank), 1.0)
        share = -xp.expm1(xp.log(xp.where(regular, self.statistic, 1.0)) / s)
        return xp.where(regular, share, 1 - be.stop_gradient(self.statistic))

    def to_table(self, library: Library = "pandas") -> Any:
        """A table with a row for each data set, and each column set or term.

        A set is given by the names of a table's columns, or else by its position.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}

        Returns
        -------
        table
            Of that library, on the host.

        Examples
        --------
        >>> xc.manova([[1], [2], [6], [8]], list("aabb")).to_table()["df2"].tolist()
        [2.0]
        """
        return to_table(library, self._columns(), **self._axes())

    def _columns(self) -> dict[str, Array]:
        return fields_of(self) | {"partial_eta_squared": self.partial_eta_squared}

    def _axes(self) -> dict[str, Any]:
        axes = {"column_set": self._sets, "term": self.terms and term_labels(self.terms)}
        return {name: labels for name, labels in axes.items() if labels is not None}

    def __str__(self) -> str:
        return format_table(self, self.test) or super().__repr__()

    def __repr__(self) -> str:
        return super().__repr__() if self.terms is None else str(self)


class Fit(NamedTuple):
    """The observed test of one piece of the data."""

    data: DataSets
    test: str  # the criterion of `score`
    score: Score
    size: Dimensions
    bases: Bases | None  # only for resampling
    terms: Terms | None = None  # None for one sample


def with_pvalues(
    responses: Responses, fits: Iterable[Fit], plan: Plan | None, progress: bool | None, *, t2: bool
) -> LinearTest:
    """Add the p-values to the observed tests. With `t2`, the statistic is Hotelling's."""
    be = responses.data.be
    batches, fields, prepared, saturated = [], [], [], False
    for data, test, score, size, bases, terms in fits:
        own = backend_of(size.rank) if data.invalid is None else be
        testable, untested, too_few = own.jit(_flags, size, data.invalid, test=test)
        if own.any(untested) is False:
            untested = None
        else:
            untested, saturated = be.asarray(untested), saturated or bool(own.any(too_few))
        arrays = (score, size, data.count[:, 0, 0], data.invalid, untested)
        batches.append(data.batch)
        fields.append(be.jit(_parametric_fields, *arrays, test=test, t2=t2))
        if plan is not None and bases is not None:
            prepared.append(prepare(data, bases, terms, testable, size, test, plan))
    if saturated:
        warn_saturated(HOST, HOST.asarray(True))
    return as_record(responses, batches, fields, prepared, plan, progress)


def as_record(
    responses: Responses,
    batches: list[tuple[int, ...]],
    fields: list[Tree],
    prepared: list[Tree],
    plan: Plan | None,
    progress: bool | None,
) -> LinearTest:
    """Resample the `prepared` pieces, and join them. Their `fields` are `statistic` to `count`."""
    be, sets = responses.data.be, responses.sets
    resampled: list[Tree] = [(None, None)] * len(fields)
    if plan is not None:
        with be.blockwise(prepared[0][0].z):
            clusters = None
            if responses.clustering is not None:
                clusters = ClusterTally(be, responses.clustering, prepared, [f[5] for f in fields])
            resampled = resample(be, prepared, plan.arrangements, progress, clusters)
    results = [
        tree_map(lambda array, batch=batch: be.xp.reshape(array, batch), (*found, *more))
        for batch, found, more in zip(batches, fields, resampled, strict=True)
    ]
    found = results[0] if sets is None else tree_map(sets.join, *results)
    counted = tree_map(
        lambda p: be.without_derivative(p, found[0], "a permutation p-value"), found[8:]
    )
    result = LinearTest(*found[:8], *counted)
    return result if sets is None else replace(result, _sets=sets.labels())


def _flags(be: Backend, size: Dimensions, invalid: Array | None, *, test: str) -> Tree:
    """For the data sets that can be tested, for the others, and for those with too few rows."""
    testable, too_few = _testable(test, size)
    if invalid is not None:
        testable, too_few = be.asarray(testable) & ~invalid, be.asarray(too_few) & ~invalid
    return testable, ~testable, too_few


@remembered
def _testable(test: str, size: Dimensions) -> Tree:
    (df1, df2), posed = degrees_of_freedom(test, size), size.hypothesis > 0
    saturated = posed & ((size.error < size.rank) | (size.error <= 0) | ((df1 > 0) & (df2 <= 0)))
    return posed & (size.rank > 0) & ~saturated, saturated


def _parametric_fields(
    be: Backend,
    score: Score,
    size: Dimensions,
    count: Array,
    invalid: Array | None,
    untested: Array | None,
    *,
    test: str,
    t2: bool,
) -> Tree:
    xp = be.xp

    def for_each(value: Array, dtype: Any = count.dtype) -> Array:
        if isinstance(value, np.ndarray) and value.size == 1:
            return be.full(count.shape, value.item(), dtype)
        return xp.astype(xp.broadcast_to(be.asarray(value), count.shape), dtype)

    df1, df2 = map(for_each, degrees_of_freedom(test, size))
    if be.differentiable:  # NaN must not flow back from a result that is infinite or missing
        undefined = xp.isinf(score.value) if score.ratio is None else xp.isinf(score.ratio)
        undefined = undefined if untested is None else undefined | untested

        def without_gradient(array: Array) -> Array:
            return (
                xp.where(undefined, be.stop_gradient(array), array)
                if be.is_differentiated(array)
                else array
            )

        score, size = tree_map(without_gradient, (score, size))
    statistic = xp.exp(-score.value) if test == "wilks" else score.value
    statistic = be.asarray(size.error) * statistic if t2 else statistic
    f = f_ratio(be, test, score, size)
    log_p = log_pvalue(be, test, score, size, f)
    fields = [statistic, f, df1, df2, xp.exp(log_p), log_p]
    if untested is not None:
        fields = [xp.where(untested, math.nan, field) for field in fields]
    rank = for_each(size.rank, be.arange(0).dtype)
    if invalid is None:
        return (*fields, rank, count)
    return (*fields, xp.where(invalid, -1, rank), xp.where(invalid, math.nan, count))
