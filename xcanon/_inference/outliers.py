"""Rows that are too far from the others, by the exact laws of the distance (section 4)."""

import math
from typing import Any

import numpy as np

from .._backend import Array, Backend, Record, Tree, staged, static, tree_map
from .._core.frame import Frame, apply, centred, leaves_span, reciprocal
from .._core.metric import fit_metric
from .._core.parts import difference
from .._core.redundancy import share_in_relations
from .._core.regression import column_squares, present_rows
from .._core.tails import beta_log_tail
from .._core.tolerances import ROUNDING, precision
from .._inputs.arrays import Received, receive
from .._inputs.checks import (
    NanPolicy,
    broadcast_batches,
    check_memory,
    check_rows,
    either,
    flatten_batch,
)
from .._inputs.data import DataSets, read_data
from .._inputs.pairing import same_rows
from .._inputs.rows import entry_rounding, mark, read_rows
from .._inputs.tables import Columns, as_rows
from .._inputs.to_table import Library, as_text, fields_of, on_host, to_table
from .angles import vanishes
from .arguments import as_count, warn_saturated


class Outliers(Record):
    """The outcome of `outliers`, for m rows.

    Attributes
    ----------
    squared_mahalanobis : array, shape (..., m)
        From the fitted mean, with the covariance of divisor n - 1; inf off the span.
    pvalue, log_pvalue : array, shape (..., m)
        The chance of so large a distance in normal data, for one row: divide your level by the
        number of rows to test them all. The natural logarithm does not underflow.
    off_span : array of bool, shape (..., m)
        True for a new row that breaks a linear relation of the fitted data. Its `pvalue` is 0.
    drop : array, shape (..., m, p)
        How far `squared_mahalanobis` falls if that variable is left out: the largest names the
        likely fault. It is 0 for a variable that the others determine. Off the span it is inf
        for the variables that best explain the broken relation, and 0 for the rest.
    columns : tuple or None
        The names of the variables, if `x` is a table.
    """

    squared_mahalanobis: Array
    pvalue: Array
    log_pvalue: Array
    off_span: Array
    drop: Array
    columns: Columns | None = static()

    def to_table(self, library: Library = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table, with a row for each row tested.

        In place of `drop`, `variable` names the one with the largest, and `drop` is its value.
        """
        drop = on_host(self.drop)
        names = np.asarray(as_text(self.columns) or range(drop.shape[-1]))
        worst = {"variable": names[drop.argmax(axis=-1)], "drop": drop.max(axis=-1)}
        return to_table(library, fields_of(self, without=["drop"]) | worst, row=None)


@same_rows("x weights")
def outliers(
    x: Any,
    new: Any = None,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Outliers:
    """Test each row of `x`, or each `new` row, against the mean and covariance of `x`.

    A row of `x` pulls the fit towards itself and a new row does not, so their distances have
    different laws, Beta and F. Both are exact for normal data; the usual χ² is neither.
    Distances and p-values are affine invariant. The fit is not robust: outliers that lie
    together can hide one another.

    Parameters
    ----------
    x : array, shape (..., n, p)
    new : array, shape (..., m, p), optional
        Leading axes broadcast with those of `x`. Two tables are matched by column name.
    weights, rtol, nan_policy
        As for `canonical_form`. For `new`, the unit of `nan_policy` is the row.

    Returns
    -------
    Outliers
        With NaN p-values where the fit is constant or leaves no degrees of freedom.

    Warns
    -----
    SaturatedWarning
        If it leaves none.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((50, 3))
    >>> found = xc.outliers(x, [[0, 0, 0], [0, 9, 0]])
    >>> found.pvalue < 0.01, int(found.drop[1].argmax())
    (array([False,  True]), 1)
    """
    fitted = receive(x, "x")
    given = None if new is None else receive(as_rows(new), "new", fitted.columns)
    beside = None
    if given is not None:
        check_rows(given, "new")
        beside = {"new": given.parts}
    data = read_data(fitted, weights=weights, rtol=rtol, nan_policy=nan_policy, beside=beside)
    be = data.be
    with be.context():
        data.require_spread()
        frame = fit_metric(be, data.x, data.weights, None, data.tolerance).frame
        data.settle(frame.rank, saturation=False)
        frame = frame._replace(rank=data.marked_rank(frame.rank))
        if given is None:
            *fields, saturated = _own_rows(be, data.x, data.weights, frame)
            bad, batch = data.unknown_rows(), data.batch
        else:
            batch = broadcast_batches(x=data.batch, new=given.shape[:-2])
            rows, stored, frame, bad = _read_new(data, frame, given, batch)
            *fields, saturated = _new_rows(be, rows, stored, frame)
        warn_saturated(be, saturated, "the p-values are NaN")
        blanks = (math.nan, math.nan, math.nan, False, math.nan)
        fields = [mark(be, field, bad, blank) for field, blank in zip(fields, blanks, strict=True)]
        distance, pvalue, log_p, off, drop = (be.xp.reshape(f, batch + f.shape[1:]) for f in fields)
        return Outliers(distance, pvalue, log_p, off, drop, data.columns)


def _read_new(data: DataSets, frame: Frame, given: Received, batch: tuple[int, ...]) -> Tree:
    """The rows, their rounding, the frame and flags for NaN results, on one flat batch axis."""
    be, p = data.be, data.x.shape[2]
    parts, bad = read_rows(be, given, "new", data.x.dtype, p, data.nan_policy)
    shape = (*batch, *given.shape[-2:])
    check_memory(be, data.x, shape, "The field `drop`", "Pass fewer rows at a time.")
    frame, origin = tree_map(
        lambda array: flatten_batch(be, data.unflatten(array), batch, array.ndim - 1),
        (frame, data.origin),
    )
    parts = tuple(flatten_batch(be, part, batch, 2) for part in parts)
    if len(parts) > 1 and not origin:  # wider numbers keep their differences from the shift
        origin, frame = (frame.shift,), frame._replace(shift=frame.shift * 0)
    bad = either(bad if bad is None else flatten_batch(be, bad, batch, 1), frame.rank[:, None] < 0)
    return difference(be, parts, origin), entry_rounding(be, given, parts), frame, bad


def _sizes(be: Backend, frame: Frame) -> tuple[Array, Array]:
    """The count and the rank, as ``(b, 1)`` floats."""
    return frame.count[:, :, 0], be.xp.astype(frame.rank, frame.count.dtype)[:, None]


@staged
def _own_rows(be: Backend, x: Array, weights: Array | None, frame: Frame) -> Tree:
    xp = be.xp
    z = present_rows(be, apply(be, x, frame, frame.transform), weights)
    count, rank = _sizes(be, frame)
    leverage = be.squares(z)
    rest = _one_less_hat(be, *be.constant((z, weights, leverage, count))) * count / (count - 1)
    share = leverage * count / (count - 1)
    log_p = beta_log_tail(be, share, rank / 2, (count - 1 - rank) / 2, rest=rest)
    saturated = (rank > 0) & (rank >= count - 1)
    off = xp.zeros_like(leverage, dtype=xp.bool)
    drop = _drop(be, z, frame, _redundant(be, be.constant(frame)))
    return (count - 1) * leverage, xp.exp(log_p), log_p, off, drop, saturated


def _one_less_hat(
    be: Backend, z: Array, weights: Array | None, leverage: Array, count: Array
) -> Array:
    """``1 - H[i, i]`` for the hat matrix H, accurate also for a row that is very far out."""
    xp = be.xp
    n, k = z.shape[1:]
    rest = 1 - 1 / count - leverage
    near = rest < min(0.01, 1 / (k + 2))
    if be.any(near) is False:
        return rest
    # The diagonal sums to k + 1, so at most that many are so near 1. Since H is a projection,
    # H[i, i] * (1 - H[i, i]) is the sum of squares of the rest of column i.
    top = xp.argsort(rest, axis=1, stable=False)[:, : min(k + 1, n)]
    hat = z @ xp.take_along_axis(z, top[:, :, None], axis=1).mT + 1 / count[:, :, None]
    own = be.arange(n)[:, None] == top[:, None, :]
    others = column_squares(be, xp.where(own, 0.0, hat), weights)
    exact = xp.sum(xp.where(own, others, 0.0), axis=-1) / (1 - rest)
    if weights is not None:
        near = near & (weights[:, :, 0] == 1)
    return xp.where(near & xp.any(own, axis=-1), xp.where(vanishes(be, exact), 0.0, exact), rest)


@staged
def _new_rows(be: Backend, rows: Array, stored: Array, frame: Frame) -> Tree:
    xp = be.xp
    z = apply(be, rows, frame, frame.transform)
    count, rank = _sizes(be, frame)
    leverage = be.squares(z)
    still = be.constant((rows, frame, leverage, stored))
    off = leaves_span(be, *still)
    ratio = leverage * count / (count + 1)
    share = xp.where(ratio < math.inf, ratio / (1 + ratio), 1.0)
    log_p = beta_log_tail(be, share, rank / 2, (count - rank) / 2, rest=1 / (1 + ratio))
    # So few rows leave relations among the variables by chance, which any new row breaks.
    varying = as_count(be, frame.length > 0, rank.dtype)
    saturated = (rank > 0) & (rank >= count - 1) & (varying > rank)
    log_p = xp.where(saturated, math.nan, xp.where(off, -math.inf, log_p))

    redundant = _redundant(be, still[1])
    drop = _drop(be, z, frame, redundant)
    if be.any(off) is not False:
        blamed = _blamed(be, redundant, *still)
        drop = xp.where(off[:, :, None], xp.where(blamed, math.inf, xp.zeros_like(drop)), drop)
    distance = xp.where(off, math.inf, (count - 1) * leverage)
    return distance, xp.exp(log_p), log_p, off, drop, saturated


def _redundant(be: Backend, frame: Frame) -> Array:
    """The share ``(b, 1, p)`` of each variable that lies in the relations; 0 if it is in none."""
    xp, live = be.xp, frame.length > 0
    related = frame.rank[:, None, None] < xp.count_nonzero(live, axis=-1, keepdims=True)
    if be.any(related) is False:
        return xp.zeros_like(frame.length)
    return xp.where(related & live, share_in_relations(be, frame)[:, None, :], 0.0)


def _drop(be: Backend, z: Array, frame: Frame, redundant: Array) -> Array:
    """``(inv(S) @ y)[j] ** 2 / inv(S)[j, j]``, on the scale of the covariance."""
    # Any positive factor cancels, and this one keeps the squares in range.
    rows = be.constant(frame.length).mT * frame.transform
    diagonal = be.squares(rows)[:, None, :]
    scale = reciprocal(be, diagonal, (diagonal > 0) & (redundant == 0)) * (frame.count - 1)
    pull = z @ rows.mT
    return pull * pull * scale


def _blamed(
    be: Backend, redundant: Array, rows: Array, frame: Frame, leverage: Array, stored: Array
) -> Array:
    """Flags ``(b, m, p)``: the constants that moved, and the best single causes of other breaks."""
    xp, relations = be.xp, frame.relations
    assert relations is not None and relations.span is not None
    y, live, eps = centred(be, rows, frame), frame.length > 0, precision(be, rows).eps
    rounding = xp.maximum(ROUNDING * eps * xp.abs(rows), stored) * frame.scale
    moved = ~live & (xp.abs(y) > relations.noise + rounding)
    broken = leaves_span(be, xp.where(moved, frame.shift, rows), frame, leverage, stored)[
        :, :, None
    ]
    y = y * reciprocal(be, relations.noise, live)
    for _ in range(2):
        y = y - (y @ relations.span) @ relations.span.mT
    explained = xp.abs(y) * reciprocal(be, xp.sqrt(redundant), redundant > 0)
    best = xp.max(explained, axis=-1, keepdims=True)
    return moved | (broken & (explained > 0.99 * best))
