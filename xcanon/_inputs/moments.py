"""A mean, a covariance and a count that the user gives."""

import math
from typing import Any

from .._backend import common_backend
from .._core.factorization import Factorization
from .._core.parts import difference, split, total
from .arrays import as_float, receive, working_type
from .checks import broadcast_batches, broadcast_tree, either, require
from .covariance import (
    ReceivedRoot,
    at_own_precision,
    check_square,
    read_any_rank,
    receive_covariance,
    require_finite,
    require_in_range,
)
from .new_rows import move
from .tables import Columns


def read_moments(
    mean: Any, covariance: Any, count: Any, rtol: Any
) -> tuple[Factorization, Columns | None]:
    """The factorisation of known moments, and the names of the variables.

    Under a trace, moments that would be refused get rank -1.
    """
    covariance = receive_covariance(covariance, "covariance", None)
    if isinstance(covariance, ReceivedRoot):
        raise TypeError("`covariance` must be a matrix. Pass the whitener's `.covariance`.")
    mean, count = receive(mean, "mean", covariance.columns), receive(count, "count")
    if mean.shape[-1:] in ((), (0,)):
        raise ValueError(f"`mean` must have shape (..., p), with p > 0; got {mean.shape}.")
    p, own_batch = mean.shape[-1], covariance.shape[:-2]
    check_square(covariance, "covariance", p)
    batch = broadcast_batches(mean=mean.shape[:-1], covariance=own_batch, count=count.shape)
    be = common_backend(mean=mean.parts, covariance=covariance.parts, count=count.parts)
    xp, dtype = be.xp, working_type(be, mean, covariance)

    given = at_own_precision(be, covariance, dtype, rtol=rtol)
    fitted, invalid = read_any_rank(given, "covariance", stepwise=True)
    invalid = either(invalid, require_in_range(be, dtype, fitted, "covariance"))
    fitted, invalid = move(be, (fitted, invalid), dtype)
    fitted = broadcast_tree(be, fitted, own_batch, batch)

    parts, count = split(be, mean.parts, dtype), as_float(be, count, dtype)
    finite, enough = xp.isfinite(parts[0]), count > 1
    invalid = either(
        invalid,
        require_finite(be, xp.all(finite, axis=-1), "mean"),
        require(be, ~enough, lambda _: "`count` must be more than 1, or inf for exact moments."),
    )
    parts = tuple(xp.where(finite, part, 0.0)[..., None, :] + fitted.shift for part in parts)
    count = xp.broadcast_to(xp.where(enough, count, math.inf), batch)[..., None, None]
    if be.is_differentiated(count) or be.any(count < math.inf) is not False:
        fitted = fitted.with_count(be, count)
    shift = be.stop_gradient(total(parts))
    fitted = fitted.with_location(shift=shift, mean=difference(be, parts, (shift,)) * fitted.scale)
    rank = fitted.rank if invalid is None else xp.where(invalid, -1, fitted.rank)
    return fitted._replace(rank=rank), covariance.columns
