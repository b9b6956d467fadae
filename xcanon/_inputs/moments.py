"""A mean, a covariance and a count that the user gives."""

import math
from typing import Any

from .._backend import Array, Backend, Tree, common_backend, jit
from .._core.factorization import Factorization
from .._core.location import Location
from .._core.parts import Parts, difference, split, total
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
    shift, mean, count, finite, few, counted = _located(be, parts, count, fitted.location)
    invalid = either(
        invalid,
        require_finite(be, finite, "mean"),
        require(be, few, lambda _: "`count` must be more than 1, or inf for exact moments."),
    )
    fitted = fitted.with_location(shift=shift, mean=mean)
    if be.is_differentiated(count) or be.any(counted) is not False:
        fitted = fitted.with_count(be, xp.broadcast_to(count, batch)[..., None, None])
    rank = fitted.rank if invalid is None else xp.where(invalid, -1, fitted.rank)
    return fitted._replace(rank=rank), covariance.columns


@jit
def _located(be: Backend, parts: Parts, count: Array, location: Location) -> Tree:
    """The shift, mean and count; then flags for finite means, counts too low, and finite counts."""
    xp, finite, enough = be.xp, be.xp.isfinite(parts[0]), count > 1
    parts = tuple(xp.where(finite, part, 0.0)[..., None, :] + location.shift for part in parts)
    shift, count = be.stop_gradient(total(parts)), xp.where(enough, count, math.inf)
    mean = difference(be, parts, (shift,)) * location.scale
    return shift, mean, count, xp.all(finite, axis=-1), ~enough, count < math.inf
