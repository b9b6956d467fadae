"""From the score of a classical criterion to its statistic, F ratio and p-value."""

from typing import Any

import numpy as np

from ..._backend import Array, Backend, Tree, backend_of, jit, tree_map
from ..angles import vanishes
from ..arguments import warn_saturated
from ..hypothesis.criteria import Dimensions, Score, cached, degrees_of_freedom, f_ratio, log_pvalue
from .result import Fields


def f_test(
    be: Backend,
    test: str,
    score: Score,
    size: Dimensions,
    count: Array,
    invalid: Array | None,
    *,
    t2: bool = False,
) -> tuple[Fields, Array]:
    """The fields, and flags for the data sets that have a test.

    With `t2`, the statistic is Hotelling's T².
    """
    own = backend_of(size.rank) if invalid is None else be
    testable, untested, saturated = own.jit(_flags, size, invalid, test=test)
    if own.any(untested) is False:
        untested = None
    else:
        untested = be.asarray(untested)
        warn_saturated(own, saturated)
    return _fields(be, score, size, count, invalid, untested, test=test, t2=t2), testable


def _flags(be: Backend, size: Dimensions, invalid: Array | None, *, test: str) -> Tree:
    """For the data sets that can be tested, for the others, and for those with too few rows."""
    testable, saturated = _testable(test, size)
    if invalid is not None:
        testable, saturated = be.asarray(testable) & ~invalid, be.asarray(saturated) & ~invalid
    return testable, ~testable, saturated


@cached
def _testable(test: str, size: Dimensions) -> Tree:
    (df1, df2), has_hypothesis = degrees_of_freedom(test, size), size.hypothesis > 0
    saturated = has_hypothesis & (
        (size.error < size.rank) | (size.error <= 0) | ((df1 > 0) & (df2 <= 0))
    )
    return has_hypothesis & (size.rank > 0) & ~saturated, saturated


@jit
def _fields(
    be: Backend,
    score: Score,
    size: Dimensions,
    count: Array,
    invalid: Array | None,
    untested: Array | None,
    *,
    test: str,
    t2: bool,
) -> Fields:
    xp = be.xp

    def for_each(value: Array, dtype: Any = count.dtype) -> Array:
        if isinstance(value, np.ndarray) and value.size == 1:
            return be.full(count.shape, value.item(), dtype)
        return xp.astype(xp.broadcast_to(be.asarray(value), count.shape), dtype)

    df1, df2 = map(for_each, degrees_of_freedom(test, size))
    if be.differentiable:
        score, size = _with_finite_derivatives(be, score, size, untested)
    statistic = xp.exp(-score.value) if test == "wilks" else score.value
    statistic = be.asarray(size.error) * statistic if t2 else statistic
    f = f_ratio(be, test, score, size)
    log_p, rank = log_pvalue(be, test, score, size, f), for_each(size.rank, be.arange(0).dtype)
    fields = Fields(statistic, f, df1, df2, xp.exp(log_p), log_p, rank, count)
    return fields.blanked(be, untested, invalid)


def _with_finite_derivatives(
    be: Backend, score: Score, size: Dimensions, untested: Array | None
) -> Tree:
    """NaN must not flow back from a result that is infinite or missing."""
    undefined = be.xp.isinf(score.value) if score.rest is None else vanishes(be, score.rest)
    undefined = undefined if untested is None else undefined | untested

    def held(array: Array) -> Array:
        if not be.is_differentiated(array):
            return array
        return be.xp.where(undefined, be.stop_gradient(array), array)

    return tree_map(held, (score, size))
