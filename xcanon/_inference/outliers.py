"""Rows that are too far from the others, by the exact laws of the distance (section 4)."""

import math
from typing import Any

import numpy as np

from .._backend import Array, Backend, Record, Tree, jit, static, tree_map
from .._core.factorization import Factorization, apply, centred, leaves_span, reciprocal
from .._core.metric import fit_metric
from .._core.parts import difference
from .._core.redundancy import share_in_relations
from .._core.regression import column_squares, present_rows
from .._core.special.tails import beta_log_tail, f_log_tail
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
from .._inputs.datasets import DataSets, read_data
from .._inputs.dispatch import entry_point
from .._inputs.new_rows import entry_rounding, mark, read_rows
from .._inputs.tables import Columns, as_rows
from .._inputs.to_table import Library, as_text, fields_of, on_host, to_table
from .angles import vanishes
from .arguments import as_count, warn_saturated


class Outliers(Record):
    """The outcome of `outliers`, for m rows. A row that was not judged has NaN.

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
        `variable` is null where none is to blame: in a row that was not judged, or with no drop.
        """
        import narwhals as nw

        drop = on_host(self.drop)
        names, largest = np.asarray(as_text(self.columns) or range(drop.shape[-1])), drop.max(-1)
        worst = {"variable": names[drop.argmax(axis=-1)], "drop": largest}
        table = to_table(library, fields_of(self, without=["drop"]) | worst, row=None)
        blamed = nw.new_series("blamed", largest.ravel() > 0, backend=library)
        variable = nw.when(blamed).then(nw.col("variable")).alias("variable")
        return nw.from_native(table, eager_only=True).with_columns(variable).to_native()


@entry_point("x weights")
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
        As for `canonical_form`. For `new`, the unit of `nan_policy` is the row. A row of `x`
        with weight 0 is not judged: pass it in `new` for that.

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
    data.require_spread()
    frame = _fit(data)
    if given is None:
        fields, bad = _own_rows(be, data.x, data.weights, frame), data.unknown_rows()
        if data.weights is not None:
            bad = either(bad, data.weights[:, :, 0] == 0)
        shape = (*data.batch, data.x.shape[1])
    else:
        shape = (*broadcast_batches(x=data.batch, new=given.shape[:-2]), given.shape[-2])
        rows, stored, frame, bad = _read_new(data, frame, given, shape[:-1])
        fields = _new_rows(be, rows, stored, frame)
    if data.weights is not None or data.x.shape[1] <= data.x.shape[2] + 1:
        saturated = _saturated(be, frame, new=given is not None)
        warn_saturated(be, saturated, "the p-values are NaN")
    blanks = (math.nan, math.nan, math.nan, False, math.nan)
    fields = [mark(be, field, bad, blank) for field, blank in zip(fields, blanks, strict=True)]
    distance, pvalue, log_p, off, drop = (be.xp.reshape(f, shape + f.shape[2:]) for f in fields)
    return Outliers(distance, pvalue, log_p, off, drop, data.columns)


def _fit(data: DataSets) -> Factorization:
    """The frame. It has no `relations` if every data set is known to have full rank."""
    be = data.be
    frame = fit_metric(be, data.x, data.weights, None, data.tolerance).frame
    frame = frame._replace(loadings=None)  # not needed, and as large as a short data set
    if be.any(data.marked_rank(frame.rank) != data.x.shape[2]) is False:
        return frame._replace(relations=None)
    data.validate_rank(frame.rank, saturation=False)
    return frame._replace(rank=data.marked_rank(frame.rank))


def _read_new(
    data: DataSets, frame: Factorization, given: Received, batch: tuple[int, ...]
) -> Tree:
    """The rows, their rounding, the frame and flags for NaN results, on one flat batch axis.

    One fit takes all the rows as one table, so that its matrices are not repeated.
    """
    be, (fits, _, p) = data.be, data.x.shape
    parts, bad = read_rows(be, given, "new", data.x.dtype, p, data.nan_policy)
    shape = (*batch, *given.shape[-2:])
    check_memory(be, data.x, shape, "The field `drop`", "Pass fewer rows at a time.")

    def by_fit(array: Array, core: int) -> Array:
        array = flatten_batch(be, array, batch, core)
        together = (1, math.prod(shape[:-1]), *array.shape[2:])
        return be.xp.reshape(array, together) if fits == 1 else array

    origin, parts = data.origin, tuple(by_fit(part, 2) for part in parts)
    if fits != 1:
        frame, origin = tree_map(
            lambda array: flatten_batch(be, data.unflatten(array), batch, array.ndim - 1),
            (frame, origin),
        )
    if len(parts) > 1 and not origin:  # wider numbers keep their differences from the shift
        origin, frame = (frame.shift,), frame._replace(shift=frame.shift * 0)
    bad, stored = None if bad is None else by_fit(bad, 1), None
    if frame.relations is not None:
        bad, stored = either(bad, frame.rank[:, None] < 0), entry_rounding(be, given, parts)
    return difference(be, parts, origin), stored, frame, bad


def _sizes(be: Backend, frame: Factorization) -> tuple[Array, Array]:
    """The count and the rank, as ``(b, 1)`` floats."""
    return frame.count[:, :, 0], be.xp.astype(frame.rank, frame.count.dtype)[:, None]


@jit
def _saturated(be: Backend, frame: Factorization, *, new: bool) -> Array:
    """Flags ``(b, 1)`` for the fits that leave no degrees of freedom."""
    count, rank = _sizes(be, frame)
    saturated = (rank > 0) & (rank >= count - 1)
    if not new:
        return saturated
    # So few rows leave relations among the variables by chance, which any new row breaks.
    return saturated & (as_count(be, frame.length > 0, rank.dtype) > rank)


@jit
def _own_rows(be: Backend, x: Array, weights: Array | None, frame: Factorization) -> Tree:
    xp = be.xp
    z = present_rows(be, apply(be, x, frame, frame.transform), weights)
    # As plain numbers, the sizes cost no work on a device.
    count = x.shape[1] if weights is None else frame.count[:, :, 0]
    rank = x.shape[2] if frame.relations is None else _sizes(be, frame)[1]
    share = be.squares(z) * (count / (count - 1))
    rest = _one_less_share(be, z, weights, share, count)
    log_p = beta_log_tail(be, share, rank / 2, (count - 1 - rank) / 2, rest=rest)
    del rest  # with one variable, each array of this function is as large as the data
    distance = share * ((count - 1) ** 2 / count)
    del share
    z = z @ _to_pulls(be, frame, _redundant(be, be.stop_gradient(frame)))
    drop = z * z
    del z
    return distance, xp.exp(log_p), log_p, xp.zeros_like(distance, dtype=xp.bool), drop


def _one_less_share(
    be: Backend, z: Array, weights: Array | None, share: Array, count: Array
) -> Array:
    """``1 - share``, accurate also for a row that is very far out.

    It is ``(1 - H[i, i]) * count / (count - 1)``, for the hat matrix H.
    """
    xp = be.xp
    n, k = z.shape[1:]
    near = share > 1 - min(0.01, 1 / (k + 2))
    if weights is not None:
        near = near & (weights[:, :, 0] == 1)
    if be.any(near) is False:
        return 1 - share
    # The diagonal sums to k + 1, so at most that many are so near 1. Since H is a projection,
    # H[i, i] * (1 - H[i, i]) is the sum of squares of the rest of column i.
    top = xp.argsort(xp.astype(near, xp.int8), axis=1, stable=False)[:, max(n - k - 1, 0) :]
    own, hat = be.arange(n)[:, None] == top[:, None, :], be.take_rows(z, top).mT
    del top
    hat = z @ hat
    hat += 1 / (count if weights is None else count[:, :, None])
    hat = xp.where(own, 0.0, hat)
    others = column_squares(be, hat, weights)
    del hat
    diagonal = 1 / count + share * (1 - 1 / count)
    exact = xp.sum(xp.where(own, others, 0.0), axis=-1) / diagonal
    if weights is not None:  # adds nothing but the derivative in the row's own weight
        exact = exact + (weights[:, :, 0] - 1) * diagonal
    exact = xp.where(vanishes(be, exact), 0.0, exact * (count / (count - 1)))
    return xp.where(near, exact, 1 - share)


@jit
def _new_rows(be: Backend, rows: Array, stored: Array | None, frame: Factorization) -> Tree:
    xp = be.xp
    z = apply(be, rows, frame, frame.transform)
    count, rank = _sizes(be, frame)
    leverage = be.squares(z)
    f = leverage * (count / (count + 1) * (count - rank) * reciprocal(be, rank, rank > 0))
    log_p = f_log_tail(be, f, rank, count - rank)
    del f
    redundant = _redundant(be, be.stop_gradient(frame))
    z = z @ _to_pulls(be, frame, redundant)
    drop = z * z
    del z
    if frame.relations is None:
        distance = (count - 1) * leverage
        del leverage
        return distance, xp.exp(log_p), log_p, xp.zeros_like(distance, dtype=xp.bool), drop

    still = be.stop_gradient((rows, frame, leverage, stored))
    off = leaves_span(be, *still)
    log_p = xp.where(_saturated(be, frame, new=True), math.nan, xp.where(off, -math.inf, log_p))
    if be.any(off) is not False:
        blamed = _blamed(
            be, xp.zeros_like(frame.length) if redundant is None else redundant, *still
        )
        drop = xp.where(off[:, :, None], xp.where(blamed, math.inf, xp.zeros_like(drop)), drop)
    return xp.where(off, math.inf, (count - 1) * leverage), xp.exp(log_p), log_p, off, drop


def _redundant(be: Backend, frame: Factorization) -> Array | None:
    """The share ``(b, 1, p)`` of each variable that lies in the relations; None if none does."""
    if frame.relations is None:
        return None
    xp, live = be.xp, frame.length > 0
    related = frame.rank[:, None, None] < xp.count_nonzero(live, axis=-1, keepdims=True)
    if be.any(related) is False:
        return None
    return xp.where(related & live, share_in_relations(be, frame)[:, None, :], 0.0)


def _to_pulls(be: Backend, frame: Factorization, redundant: Array | None) -> Array:
    """Takes z to the signed roots of the drops, ``(inv(S) @ y)[j] / sqrt(inv(S)[j, j])``."""
    xp = be.xp
    # Any positive factor cancels, and this one keeps the squares in range.
    rows = be.stop_gradient(frame.length).mT * frame.transform
    diagonal = be.squares(rows)[:, None, :]
    if frame.relations is None:
        return rows.mT * xp.sqrt((frame.count - 1) / diagonal)
    free = diagonal > 0 if redundant is None else (diagonal > 0) & (redundant == 0)
    scale = xp.sqrt(xp.where(free, frame.count - 1, 1.0) / xp.where(free, diagonal, 1.0))
    return rows.mT * xp.where(free, scale, 0.0)


def _blamed(
    be: Backend, redundant: Array, rows: Array, frame: Factorization, leverage: Array, stored: Array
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
