"""Hotelling's T² of one sample: the distance of a given point from the sample's mean.

This is the classical test of the intercept of ``x - point``. But a far point would drown the digits
of the rows in that difference, so the sample is fitted about its own mean.
"""

from functools import partial
from typing import Any

from ..._backend import Array, Backend, Tree, jit
from ..._core.factorization import Factorization
from ..._core.factorize import factorize
from ..._core.location import apply, centred
from ..._core.parts import Parts, difference, split
from ..._core.tolerances import ROUNDING, Tolerance
from ..._inputs.arrays import Received, receive
from ..._inputs.checks import flatten_batch, require
from ..._inputs.new_rows import entry_rounding
from ..arguments import cleared
from ..hypothesis.column_basis import rounding_bound
from ..hypothesis.criteria import Dimensions, Score, shared_dimensions
from ..hypothesis.design import Bases
from ..permutation.arrangements import Plan
from ..permutation.panels import prepare
from .arguments import Options, read_responses
from .column_sets import Piece
from .driver import Observed, run_test
from .f_test import f_test
from .result import LinearTest

_CRITERION = "hotelling_lawley"
"""The test has a single root, which is that trace."""


def one_sample_test(x: Received, mean: Any, options: Options) -> LinearTest:
    """Read `mean` beside the data, and test it."""
    p = x.shape[-1]
    if x.columns is not None and hasattr(mean, "keys"):
        if missing := [name for name in x.columns if name not in mean.keys()]:  # noqa: SIM118
            raise ValueError(f"`mean` lacks the columns {missing} of `x`. Give a value for each.")
        mean = [mean[name] for name in x.columns]
    given = receive(0 if mean is None else mean, "mean", x.columns)
    if given.columns is not None and given.shape[0] == 1:  # a table's mean is a table of one row
        given = given._replace(parts=tuple(part[0] for part in given.parts))
    if given.shape[-1:] not in ((), (p,)):
        raise ValueError(
            f"`mean` must be one number or have shape (..., {p}), one for each column of `x`; "
            f"got {given.shape}."
        )

    responses = read_responses(x, {"mean": given}, {"mean": given.shape[:-1]}, options)
    data, be, xp = responses.data, responses.data.be, responses.data.be.xp

    def flat(array: Array) -> Array:
        """``(b, 1, p)``, or ``(1, 1, p)`` if the batch shares it."""
        if array.ndim <= 1 and responses.sets is None:
            return xp.broadcast_to(array, (1, 1, p))
        array = xp.broadcast_to(array, (*data.batch, p))
        return flatten_batch(be, array, data.batch, 1)[:, None, :]

    parts = split(be, given.parts, data.x.dtype)
    bad = ~xp.isfinite(parts[0])
    if be.any(bad) is False:
        bad = None
    else:
        message = "`mean` holds a value that is not finite. Give a number for each column of `x`."
        if data.nan_policy == "raise":
            require(be, bad, lambda _: message)
        parts, bad = tuple(xp.where(bad, 0.0, part) for part in parts), flat(bad)
    point = tuple(map(flat, parts))
    observe = partial(_observe, point, entry_rounding(be, given, point), data.origin, bad)
    return run_test("t2", responses, observe, design=None)


def _observe(
    point: Parts, stored: Array, origin: Parts, bad: Array | None, piece: Piece, plan: Plan | None
) -> Observed:
    """`stored` is the rounding of the point's entries; `bad` flags those that are not finite."""
    data = piece.data
    be, (b, n, p) = data.be, data.x.shape
    point, stored = tuple(map(piece.pick, point)), piece.pick(stored)
    if origin:
        point = (difference(be, point, tuple(map(piece.pick, origin))),)
    fitted = factorize(be, data.x, data.weights, None, data.tolerance)
    root, rank, u, off = _distance(be, point, stored, fitted)
    full_rank = plan is None and be.any(rank != p) is False
    data.validate_rank(None if full_rank else rank, saturation=False)
    if bad is not None:
        data.invalidate(be.xp.broadcast_to(be.xp.any(piece.pick(bad), axis=(1, 2)), (b,)))
    count = data.count[:, 0, 0]
    if full_rank and data.weights is None:
        size = shared_dimensions(be, data.x, p, 1, n - 1)
    else:
        size = Dimensions(be.xp.astype(rank, root.dtype), be.xp.ones_like(count), count - 1)
    fields, testable = f_test(be, _CRITERION, Score(root), size, count, data.invalid, t2=True)
    if plan is None:
        return Observed(fields, None)
    held = be.stop_gradient((data.x, point[0], fitted, u, off, stored))
    z, rounding = _about_point(be, *held, tolerance=data.tolerance)
    bases = Bases(cleared(data, z), rounding)
    return Observed(fields, prepare(data, bases, None, testable, size, _CRITERION, plan))


@jit
def _distance(be: Backend, parts: Parts, stored: Array, fitted: Factorization) -> Tree:
    """The test's root and rank, the point's coordinates u, and whether it is off the span.

    Working about the sample's own mean keeps the rank right however far the point is.
    """
    xp, count = be.xp, fitted.count[:, 0, 0]
    point, stored = (xp.broadcast_to(one, fitted.mean.shape) for one in (parts[0], stored))
    for part in parts[1:]:  # digits of the point that its first float cannot hold go to the mean
        fitted = fitted.with_location(mean=fitted.mean - part * fitted.scale)
    u = apply(be, point, fitted, fitted.transform)
    leverage = be.squares(u)
    off = fitted.off_span(be, point, leverage, stored)[:, 0] & (count > 0)
    rank = fitted.rank + xp.astype(off & (fitted.rank >= 0), fitted.rank.dtype)
    return xp.where(off, xp.inf, count * leverage[:, 0]), rank, u, off


@jit
def _about_point(
    be: Backend,
    x: Array,
    point: Array,
    fitted: Factorization,
    u: Array,
    off: Array,
    stored: Array,
    *,
    tolerance: Tolerance,
) -> Tree:
    """An orthonormal basis of the rows less the point, over the length of a column of signs.

    Also its `rounding_bound`, with the point's own error, which moves all rows alike.
    """
    xp, count = be.xp, fitted.count
    z = apply(be, x, fitted, fitted.transform)
    off = off[:, None, None]
    u = xp.where(off, 0.0, u)
    # The rows z - u have the Gram matrix I + n u u', whose inverse root is known.
    stretch = xp.sqrt(1 + count * be.squares(u)[:, :, None])
    z = z - ((z @ u.mT) * (count / (1 + stretch)) + 1) * (u / stretch)
    constant = xp.astype(off, z.dtype) / xp.sqrt(count)
    below = centred(be, point, fitted)[:, :, :1] > 0  # clusters of one variable need the sign
    constant = xp.broadcast_to(xp.where(below, -constant, constant), (*z.shape[:2], 1))

    # A far point's error is small beside its distance, by which the basis is shrunk.
    error = (stored * fitted.scale / ROUNDING).mT * fitted.transform * (xp.sqrt(count) / stretch)
    rounding = rounding_bound(be, fitted, tolerance) + xp.sqrt(xp.max(be.squares(error), axis=-1))
    return xp.concat([z, constant], axis=-1) / xp.sqrt(count), rounding
