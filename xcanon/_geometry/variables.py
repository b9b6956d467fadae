"""What each variable adds to the form: Lemma 3.1, and sections 5 and 6."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._backend import Array, Backend, Tree, jit, static
from .._core.basis import stepwise_basis
from .._core.blocks import over_data_sets
from .._core.factor import factor
from .._core.factorization import Factorization
from .._core.location import apply, composed
from .._core.redundancy import share_in_relations
from .._core.regression import at_most_one
from .._core.sums import reciprocal
from .._core.tolerances import Tolerance
from .._inputs.arrays import Received, receive
from .._inputs.checks import NanPolicy, check_rows
from .._inputs.columns import column_name, read_columns, read_disjoint_sets, select
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.read_data import read_data
from .._inputs.tables import Columns
from .._inputs.to_table import Tabular, as_text, fields_of
from .form import own_basis


class Contributions(Tabular):
    """What each variable adds to some of the others. Made by `stepwise` and `contributions`.

    Attributes
    ----------
    axes : array, shape (..., n, p)
        Column j is the part of variable j that those others do not explain, scaled to a sum of
        squares of 1 (3.6); or 0 if there is none.
    kept : array of booleans, shape (..., p)
        Whether there is such a part. False in a data set that gets NaN elsewhere.
    share : array, shape (..., p)
        That part's share of the variable's centred sum of squares: 1 - R².
    columns : tuple or None
        The names of a table's columns.
    """

    axes: Array
    kept: Array
    share: Array
    columns: Columns | None = static()

    def _columns(self) -> dict[str, Array]:
        return fields_of(self, without=["axes"])

    def _axes(self) -> dict[str, Any]:
        return {"variable": as_text(self.columns)}


@entry_point("x weights")
def stepwise(
    x: Any,
    order: Any = None,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Contributions:
    """Build the form one variable at a time (Lemma 3.1), each after those that enter before it.

    As many variables are kept as the rank, and ``axes @ axes.mT`` is P in every order. Results
    stand in the columns of `x`, whatever the order.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    order : list or array, shape (p,), optional
        Every column once, by position or by a table's names. By default, left to right. If it is
        traced and is no permutation of 0 to p - 1, the results are NaN.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    Contributions
        With `axes`, `kept` and `share` for each variable.

    Notes
    -----
    This is Gram-Schmidt on the centred columns. If e is the residual of column y from those before
    it, its axis is ``e / |e|`` and its share is ``|e|² / |y|²``. Neither depends on offsets or on
    the size of the units.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, Lemma
    3.1.

    Examples
    --------
    >>> x = [[0, 1, 1], [1, 0, 1], [2, 2, 4], [3, 0, 3]]  # the third column is the sum
    >>> xc.stepwise(x).kept
    array([ True,  True, False])
    >>> xc.stepwise(x, order=[2, 1, 0]).share.round(2)
    array([0.  , 0.73, 1.  ])
    """
    given = receive(x, "x")
    data = read_data(
        given, weights=weights, rtol=rtol, nan_policy=nan_policy, beside={"order": order}
    )
    xp = data.be.xp
    if order is None:
        return _result(data, _in_blocks(data, _after_earlier_ones, data.x, data.tolerance))
    order, tolerance = _read_order(data, order, given)
    *fields, rank = _in_blocks(
        data, _after_earlier_ones, xp.take(data.x, order, axis=-1), tolerance
    )
    back = xp.argsort(order)
    return _result(data, (*(xp.take(field, back, axis=-1) for field in fields), rank))


@entry_point("x weights")
def contributions(
    x: Any, *, weights: Any = None, rtol: float | None = None, nan_policy: NanPolicy = "raise"
) -> Contributions:
    """What each variable adds after all the others (section 5), from one factorisation.

    A variable is kept if the rank would fall without it. Every variable of a linear relation is
    not, though only one of them can go: `stepwise` chooses a set that keeps the rank. `share` is
    one over the variance inflation factor.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Leading axes are independent data sets.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    Contributions
        With `axes`, `kept` and `share` for each variable.

    Notes
    -----
    If e is the residual of centred column y from all the others, its axis is ``e / |e|`` and its
    share is ``|e|² / |y|²``. At full rank that is ``1 / inv(R)[j, j]``, for the correlation matrix
    R. Neither depends on offsets or on the size of the units.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, section
    5.

    Examples
    --------
    >>> x = [[0, 0, 1], [1, 2, 0], [2, 4, 2], [3, 6, 0]]  # the second column is twice the first
    >>> xc.contributions(x).share.round(2)
    array([0.  , 0.  , 0.98])
    """
    data = read_data(x, weights=weights, rtol=rtol, nan_policy=nan_policy)
    return _result(data, _in_blocks(data, _after_the_others, data.x, data.tolerance))


@entry_point("x weights")
def block_form(
    x: Any,
    column_sets: Any,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """The canonical forms of several sets of variables, side by side (section 6).

    It is unchanged by affine maps that mix variables only within a set.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Individuals in rows. Columns in no set are ignored, whatever they hold.
    column_sets : list of lists
        Each holds positions or a table's names, or is a mask. No column may be listed twice.
    weights, rtol, nan_policy
        As for `canonical_form`.

    Returns
    -------
    array, shape (..., n, k)
        Each set takes ``min(len(set), n - 1)`` columns, in the order of the sets.

    Notes
    -----
    It is ``concat([canonical_form(x[..., s]) for s in column_sets], axis=-1)``.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, section
    6.

    Examples
    --------
    >>> xc.block_form([[0, 1], [1, 0], [5, 2]], [[0], [1]]).round(2) + 0
    array([[-0.53,  0.  ],
           [-0.27, -0.71],
           [ 0.8 ,  0.71]])
    """
    given = receive(x, "x")
    check_rows(given, "x")
    sets = read_disjoint_sets(column_sets, given)
    chosen = select(given, [position for positions in sets for position in positions])
    data = read_data(chosen, weights=weights, rtol=rtol, nan_policy=nan_policy, fitted=False)
    forms, start = [], 0
    for positions in sets:
        own = range(start, start := start + len(positions))
        tolerance = _for_columns(data.tolerance, own)
        block = replace(data, x=data.x[:, :, own.start : own.stop], tolerance=tolerance)
        forms.append(own_basis(block, "rows").z[:, :, : min(len(own), data.x.shape[1] - 1)])
    return data.finish(data.be.xp.concat(forms, axis=-1), per="row")


def _for_columns(tolerance: Tolerance, positions: Any) -> Tolerance:
    if len(tolerance.stored) == 1:
        return tolerance
    return tolerance._replace(stored=tuple(tolerance.stored[at] for at in positions))


def _read_order(data: DataSets, order: Any, x: Received) -> tuple[Array, Tolerance]:
    """The order as an array, and the tolerance for the columns in that order."""
    be, xp, p = data.be, data.be.xp, x.shape[-1]
    wanted = f"`order` must be a permutation of the {p} columns of `x`"
    if be.is_traced(order):
        order = be.asarray(order)
        if order.shape != (p,) or not xp.isdtype(order.dtype, "integral"):
            raise ValueError(f"{wanted}; got {order.dtype} of shape {order.shape}.")
        bad = xp.any(xp.sort(order) != be.arange(p))
        be.note_failure(bad)
        data.invalidate(xp.broadcast_to(bad, data.x.shape[:1]))
        return xp.where(bad, be.arange(p), order), data.tolerance.coarsest()
    positions = read_columns(order, "order", x)
    times = Counter(positions)
    for at in range(p):
        if times[at] != 1:
            fault = "is repeated" if times[at] else "is missing"
            raise ValueError(f"{wanted}, but column {column_name(x, at)} {fault}. List each once.")
    return be.asarray(positions), _for_columns(data.tolerance, positions)


def _in_blocks(data: DataSets, fields: Callable[..., Tree], x: Array, tolerance: Tolerance) -> Tree:
    """The fields of `Contributions` and the ranks, for a block of data sets at a time."""
    be = data.be

    def of_block(x: Array, weights: Array | None) -> Tree:
        fitted = factor(be, x, weights, tolerance=tolerance, by_variable=True)
        return (*fields(be, x, fitted), fitted.rank)

    return over_data_sets(be, of_block, x, data.weights)


def _result(data: DataSets, fields: Tree) -> Contributions:
    axes, kept, share, rank = fields
    data.validate_rank(rank)
    axes = data.finish(data.without_absent(axes), per="row")
    kept, share = data.finish((kept, at_most_one(data.be, share)))
    return Contributions(axes, kept, share, data.columns)


def _flags(be: Backend, fitted: Factorization, of_any_rank: Callable[..., Array]) -> Array:
    """Flags ``(b, p)`` for the variables that are kept. At full rank all are."""
    b, _, p = fitted.length.shape
    return be.if_any(fitted.rank < p, be.full((b, p), True), of_any_rank, be.stop_gradient(fitted))


def _adds_something(be: Backend, fitted: Factorization) -> Array:
    """Flags for the variables that those before them do not determine."""
    return be.xp.any(fitted.root.pivot_transform != 0, axis=-1)


def _in_no_relation(be: Backend, fitted: Factorization) -> Array:
    return _adds_something(be, fitted) & (share_in_relations(be, fitted) == 0)


@jit
def _after_earlier_ones(be: Backend, x: Array, fitted: Factorization) -> Tree:
    kept, new = _flags(be, fitted, _adds_something), fitted.root.diagonal(be)[:, 0, :]
    share = new * new * reciprocal(be, be.squares(fitted.loadings, -2), kept)
    return stepwise_basis(be, x, fitted), kept, share


@jit
def _after_the_others(be: Backend, x: Array, fitted: Factorization) -> Tree:
    """Row j of the transform is at right angles to the loadings of every other variable."""
    xp, kept = be.xp, _flags(be, fitted, _in_no_relation)
    rows = fitted.transform * fitted.length.mT
    squares = xp.where(kept, be.squares(rows), 1.0)
    directions = xp.where(kept[:, :, None], rows / xp.sqrt(squares)[:, :, None], 0.0)
    # `fitted.length` has no derivative, and cancels. The true length comes from the loadings.
    lengths = be.squares(fitted.loadings * reciprocal(be, fitted.length, fitted.length > 0), -2)
    share = reciprocal(be, squares * lengths, kept)
    if x.shape[2] > x.shape[1]:  # wide data get no p x p array
        return apply(be, x, fitted, fitted.transform) @ directions.mT, kept, share
    return apply(be, x, fitted, composed(be, fitted.transform, directions.mT)), kept, share
