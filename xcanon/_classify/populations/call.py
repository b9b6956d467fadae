"""The arguments of a call to a method of `PopulationClassifier`, beside the fit they meet."""

import math
from typing import Any, NamedTuple

from ..._backend import Array, Backend, common_backend
from ..._core.parts import Parts, split
from ..._inputs.arrays import Received, receive, working_type
from ..._inputs.checks import (
    Index,
    NanPolicy,
    broadcast_batches,
    check_memory,
    check_nan_policy,
    either,
    flatten_batch,
    flatten_tree,
)
from ..._inputs.new_rows import flatten_rows, mark, move, read_rows, with_row_axis
from ..by_class import read_priors, receive_by_class
from . import arguments, scores
from .arguments import batch_of, parts_of


class Call(NamedTuple):
    """A call's arrays in the library and dtype of its rows, flattened for the core."""

    be: Backend
    given: Received  # the rows as they came, with an axis for them
    x: Parts
    problem: scores.Problem
    priors: Array | None
    batch: Index
    shape: Index  # of a result with one value for each row
    bad: Array | None  # (..., n): rows that are not finite
    invalid: Array  # (...): data sets whose classifier or options are invalid

    def finish(self, result: Array, value: float = math.nan) -> Array:
        xp, tail = self.be.xp, result.shape[self.x[0].ndim - 1 :]
        result = xp.reshape(result, (*self.batch, self.given.shape[-2], *tail))
        for flags in (self.bad, self.invalid[..., None]):
            if flags is not None:
                flags = xp.broadcast_to(flags, (*self.batch, flags.shape[-1]))
                result = mark(self.be, result, flags, value)
        return xp.reshape(result, (*self.shape, *tail))


def read_call(
    fit: arguments.Fit,
    x: Any,
    count: Any,
    error: Any,
    nan_policy: NanPolicy,
    result: str | None = None,
    priors: Any = None,
    *,
    screen: bool = True,
) -> Call:
    """Read a method's arguments. `result` names an array with an entry for each class."""
    check_nan_policy(nan_policy)
    fitted, (c, p) = tuple(fit.invalid.shape), fit.means.fitted[0].shape[-2:]
    given, count = receive(x, "x", fit.columns), receive(count, "count")
    error = arguments.receive_square(error, "error_covariance", p, fit.columns)
    priors = receive_by_class(priors, "priors", fit.labels.values)
    be = common_backend(
        **parts_of(x=given, count=count, error_covariance=error, priors=priors),
        classifier=fit.means.counts,
    )
    dtype, single = working_type(be, given), len(given.shape) == 1
    given = with_row_axis(given, p)
    others = {
        "classifier": fitted,
        "error_covariance": batch_of(error, 2),
        "priors": batch_of(priors, 1),
    }
    batch = broadcast_batches(x=given.shape[:-2], **others)

    with be.context():
        if screen or given.shape[-1:] != (p,):
            parts, bad = read_rows(be, given, "x", dtype, p, nan_policy)
        else:
            parts, bad = split(be, given.parts, dtype), None
        shape = batch if single else (*batch, given.shape[-2])
        if result:
            check_memory(be, parts[0], (*shape, c), result, "Use `predict`, or fewer rows.")
        share, bad_count = arguments.read_share(be, count, dtype)
        error, bad_error = arguments.read_error(be, error, dtype) if error else (None, None)
        priors, bad_priors = read_priors(be, priors, dtype) if priors else (None, None)
        invalid = either(be.asarray(fit.invalid), bad_count, bad_error, bad_priors)
        means = fit.means._replace(observed=(), fitted=(), covariances=None)
        scatter, means = move(be, (fit.scatter._replace(root=None), means), dtype)
        model = (scatter, means._replace(fitted=split(be, fit.means.fitted, dtype)))

        parts = flatten_rows(be, parts, batch, together=not any(others.values()))
        if any(others.values()):
            model = flatten_tree(be, model, fitted, batch)
            error = error and tuple(flatten_batch(be, part, batch, 2) for part in error)
            priors = None if priors is None else flatten_batch(be, priors, batch, 1)
    problem = scores.Problem(*model, share, error)
    return Call(be, given, parts, problem, priors, batch, shape, bad, invalid)
