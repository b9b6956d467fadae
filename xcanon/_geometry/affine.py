"""Whether one data set is an affine image of another, and the map between them (Theorem 2.1)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._backend import Array, Backend, Record, Tree, jit, static
from .._core.factor import factor
from .._core.factorization import Factorization, with_explicit_scale
from .._core.location import Located, apply, centred, column_rounding, unscaled
from .._core.moments import GroupMoments
from .._core.parts import total
from .._core.regression import as_target, at_most_one, regress
from .._core.regression_by_moments import Regression, joint_moments, regress_by_moments, swapped
from .._core.shared import is_shared
from .._core.spans import complement_map, independent_columns
from .._core.sums import present_rows, reciprocal
from .._core.tolerances import ROUNDING, Tolerance, precision
from .._inputs.arrays import receive
from .._inputs.checks import NanPolicy, check_memory
from .._inputs.datasets import DataSets
from .._inputs.dispatch import entry_point
from .._inputs.paired import read_pair
from .._inputs.tables import Columns


class AffineMap(Record):
    """The fit ``target ≈ source @ matrix.mT + offset``. Made by `affine_map`.

    Attributes
    ----------
    matrix : array, shape (..., q, p)
    offset : array, shape (..., q)
        For a batch, add ``offset[..., None, :]`` to the rows.
    residual : array, shape (...)
        The share of the target's centred sum of squares that is left, from 0 to 1. It is 0 for a
        constant target.
    unique : array of booleans, shape (...)
        Whether the source has rank p, so that no other matrix fits as well. False in a data set
        that gets NaN elsewhere.
    source_columns, target_columns : tuple or None
        The names of a table's columns: those of the columns and of the rows of `matrix`.
    """

    matrix: Array
    offset: Array
    residual: Array
    unique: Array
    source_columns: Columns | None = static(default=None)
    target_columns: Columns | None = static(default=None)


@entry_point("source target weights", matrices=4)
def affine_map(
    source: Any,
    target: Any,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> AffineMap:
    """The affine map that takes the rows of `source` nearest to those of `target`.

    For equivalent data with as many columns, the matrix is nonsingular at any rank: the
    directions that the source lacks go to those that the target lacks, as in (2.16). In other
    cases of a source of low rank, it is the shortest solution in columns of unit length.

    Parameters
    ----------
    source : array, shape (..., n, p)
    target : array, shape (..., n, q)
    weights, rtol, nan_policy
        As for `canonical_form`. A row that is left out of either data set is left out of both.

    Returns
    -------
    AffineMap
        With ``target ≈ source @ matrix.mT + offset``.

    Notes
    -----
    This is least squares with an intercept. For centred data X and Y, and X of full rank,
    ``matrix.mT = inv(X.mT @ X) @ X.mT @ Y``. The fitted rows and `residual` do not change under a
    nonsingular affine map of `source`.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, (2.12) to
    (2.17).

    Examples
    --------
    >>> fit = xc.affine_map([[0, 0], [1, 0], [0, 1], [1, 1]], [[5, 1], [7, 1], [6, 4], [8, 4]])
    >>> fit.matrix.round(6) + 0, fit.offset.round(6)
    (array([[2., 1.],
           [0., 3.]]), array([5., 1.]))
    """
    read = _reader(source=source, target=target, weights=weights, rtol=rtol, nan_policy=nan_policy)
    data, target_sets = read(searched=False)
    be, xp, p, q = data.be, data.be.xp, data.x.shape[2], target_sets.x.shape[2]
    check_memory(be, data.x, (*data.batch, q, p), "The matrix", "Fit a few columns at a time.")
    known = joint_moments(be, data.x, target_sets.x, data.weights)
    if found := known and _regress(data, target_sets, known):
        qr, centre = found.predictors, found.responses
        matrix, residual = _matrix_and_residual(be, found)
        return _affine_map(data, target_sets, matrix, residual, qr, centre)

    # Moments do not serve singular or wide data, or derivatives. These take a basis of the rows.
    data, target_sets = read() if data.unchecked or is_shared(data.x) else (data, target_sets)
    qr = _factorize(data)
    matrix, residual, centre = _least_squares(
        be, data.x, target_sets.x, data.weights, qr, tolerance=target_sets.tolerance
    )
    unique = qr.rank == p
    if be.any(~unique) is not False:
        chosen = _choose_solution(be, matrix, qr, _factorize(target_sets) if p == q else None)
        matrix = xp.where(unique[:, None, None], matrix, chosen)
    data.invalidate(data.count[:, 0, 0] == 0)
    return _affine_map(data, target_sets, matrix, residual, qr, centre)


def _affine_map(
    data: DataSets,
    target_sets: DataSets,
    matrix: Array,
    residual: Array,
    qr: Factorization,
    centre: Located,
) -> AffineMap:
    offset = _mean(centre, target_sets.origin) - data.be.product(_mean(qr, data.origin), matrix)
    fields = data.finish((matrix.mT, offset[:, 0, :], residual, qr.rank == data.x.shape[2]))
    fields = (*fields, data.columns, target_sets.columns)
    return AffineMap(*fields)


@entry_point("x y weights", matrices=6)
def equivalent(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> Array:
    """Whether two data sets have the same canonical form, up to rounding (Theorem 2.1).

    They do when they have the same rank, and each variable of either is an affine function of the
    other's, within the rounding of the stored numbers and `rtol` of the variables' lengths.

    Parameters
    ----------
    x : array, shape (..., n, p)
    y : array, shape (..., n, q)
    weights, rtol, nan_policy
        As for `canonical_form`. A row that is left out of either data set is left out of both.

    Returns
    -------
    array of booleans, shape (...)
        False for a data set that would get NaN elsewhere.

    Notes
    -----
    In exact arithmetic the answer is ``projection(x) == projection(y)``: the centred columns span
    the same space. No nonsingular affine map of either data set changes it.

    References
    ----------
    R. L. Obenchain (1969), *A linearly invariant canonical form for multivariate data*, Theorem
    2.1.

    Examples
    --------
    >>> square = [[0, 0], [1, 0], [0, 1], [1, 1]]
    >>> xc.equivalent(square, [[[5, 1], [7, 1], [6, 4], [8, 4]], [[5, 1], [7, 1], [6, 4], [9, 4]]])
    array([ True, False])
    """
    read = _reader(x=x, y=y, weights=weights, rtol=rtol, nan_policy=nan_policy)
    first, second = read(widest=True, searched=False)
    be, p, q = first.be, first.x.shape[2], second.x.shape[2]
    known = joint_moments(be, first.x, second.x, first.weights) if p == q else None
    forward = known and _regress(first, second, known)
    if known and forward and (back := _regress(second, first, swapped(be, known, p))):
        first.validate_rank(None)
        one, other = _noise(first, forward.predictors, rtol), _noise(second, back.predictors, rtol)
        same = _explains(be, one, other, *forward[2:]) & _explains(be, other, one, *back[2:])
        return first.finish(same)

    first, second = read(widest=True) if first.unchecked or is_shared(first.x) else (first, second)
    sides = []
    for data in (first, second):
        rows, qr = be.stop_gradient((data.x, _factorize(data)))
        data.validate_rank(qr.rank, saturation=data is first)
        sides.append((rows, qr, _noise(data, qr, rtol)))
    return first.finish(_same_span(be, sides[0], sides[1], be.stop_gradient(first.weights)))


def _reader(*, weights: Any, rtol: Any, nan_policy: NanPolicy, **tables: Any) -> Callable[..., Any]:
    """`read_pair`, with the tables converted once.

    The fast path needs no search for NaN. If it fails, a second call makes that search.
    """
    given = {name: receive(table, name) for name, table in tables.items()}
    return partial(read_pair, given, weights=weights, rtol=rtol, nan_policy=nan_policy)


def _regress(source: DataSets, target: DataSets, known: GroupMoments) -> Regression | None:
    tolerances = source.tolerance, target.tolerance
    return regress_by_moments(source.be, source.x, target.x, source.weights, known, tolerances)


@jit
def _matrix_and_residual(be: Backend, found: Regression) -> tuple[Array, Array]:
    left = be.column_sums(found.squares.mT)[:, 0, 0] / be.squares(found.responses.length)[:, 0]
    return be.product(found.predictors.transform, found.coefficients), at_most_one(be, left)


def _factorize(data: DataSets) -> Factorization:
    qr = factor(data.be, data.x, data.weights, tolerance=data.tolerance)
    return with_explicit_scale(data.be, qr)


def _mean(location: Located, origin: Tree) -> Array:
    return total((unscaled(location.mean, location), location.shift, *reversed(origin)))


@jit
def _least_squares(
    be: Backend,
    x: Array,
    y: Array,
    weights: Array | None,
    qr: Factorization,
    *,
    tolerance: Tolerance,
) -> Tree:
    """A least-squares matrix ``(b, p, q)``, the residual, and the target's centring."""
    target = as_target(be, y, weights, tolerance)
    z = present_rows(be, apply(be, x, qr, qr.transform), weights)
    coefficients, squares = regress(be, target.rows, z, weights)
    matrix = (qr.transform @ coefficients) * (qr.scale.mT / target.centring.scale)
    residual = be.xp.sum(squares * target.to_unit**2, axis=(1, 2))
    return matrix, at_most_one(be, residual), target.centring


@jit
def _choose_solution(
    be: Backend, matrix: Array, source: Factorization, target: Factorization | None
) -> Array:
    """Of the matrices that fit alike, the shortest; completed to (2.16) where the ranks agree."""
    unit, span = _span_of_rows(be, source)
    chosen = span @ (span.mT @ (unit.mT * matrix))
    if target is not None:
        its_unit, its_span = _span_of_rows(be, target)
        pairing = (
            complement_map(be, span, its_span, be.xp.minimum(source.rank, target.rank)) * its_unit
        )
        chosen = chosen + be.xp.where((source.rank == target.rank)[:, None, None], pairing, 0.0)
    return chosen / unit.mT


def _span_of_rows(be: Backend, qr: Factorization) -> tuple[Array, Array]:
    """A unit ``(b, 1, p)`` for each variable, and in those units a basis of the centred rows.

    The unit is the standard deviation. A constant has none, and takes the geometric mean of the
    others' or its own size, whichever is more.
    """
    xp, varies = be.xp, qr.length > 0
    length = xp.sqrt(xp.where(varies, be.squares(qr.loadings, -2)[:, None, :], 1.0))
    count = xp.where(qr.count > 0, qr.count, 1.0)
    unit = xp.where(varies, length / xp.sqrt(count) / qr.scale, 1.0)
    varying = xp.sum(xp.astype(varies, unit.dtype), axis=-1, keepdims=True)
    logs = xp.sum(xp.log(unit), axis=-1, keepdims=True)
    typical = xp.exp(logs * reciprocal(be, varying, varying > 0))
    unit = xp.where(varies, unit, xp.maximum(typical, xp.abs(_mean(qr, ()))))
    rows = xp.where(varies, qr.loadings / length, 0.0)
    kept = be.arange(rows.shape[1]) < qr.rank[:, None, None]
    return unit, independent_columns(be, rows.mT, kept).basis


def _rtol(data: DataSets, given: float | None) -> float:
    """By default, allow for earlier steps in the precision in which the data were stored."""
    stored = max(data.tolerance.stored) / ROUNDING
    return max(data.tolerance.rtol, stored**0.75) if given is None else data.tolerance.rtol


class _Columns(NamedTuple):
    transform: Array  # (b, p, m)
    length: Array  # (b, 1, p)
    noise: Array  # (b, 1, p): how long a change to each column could be rounding


def _noise(data: DataSets, qr: Factorization, rtol: float | None) -> _Columns:
    # The largest singular value of unit columns is at most sqrt(p).
    relative = _rtol(data, rtol) * math.sqrt(min(data.x.shape[1:]))
    noise = _column_noise(data.be, qr.location, tolerance=data.tolerance, relative=relative)
    return _Columns(qr.transform, qr.length, noise)


@jit
def _column_noise(
    be: Backend, location: Located, *, tolerance: Tolerance, relative: float
) -> Array:
    return column_rounding(be, location, tolerance) + relative * location.length


@jit
def _same_span(be: Backend, first: Tree, second: Tree, weights: Array | None) -> Array:
    """Each side is the rows, their factorization and their `_Columns`."""

    def explains(source: Tree, target: Tree) -> Array:
        z = present_rows(be, apply(be, source[0], source[1], source[1].transform), weights)
        y = present_rows(be, centred(be, *target[:2]), weights)
        # At the default `rtol`, z may be as far as eps ** 0.25 from orthonormal.
        return _explains(be, source[2], target[2], *regress(be, y, z, weights, passes=4))

    return (first[1].rank == second[1].rank) & explains(first, second) & explains(second, first)


@jit
def _explains(
    be: Backend, source: _Columns, target: _Columns, coefficients: Array, squares: Array
) -> Array:
    """Judge variable by variable, so that one ill-determined direction loosens no other test."""
    xp, (_, p, m) = be.xp, source.transform.shape
    # The source's noise reaches the target through the coefficients. For wide data, R of its QR has
    # the same lengths without a p x q array.
    carried = source.noise.mT * source.transform
    carried = be.product(be.qr_r(carried) if p > m else carried, coefficients)
    # Each column of z has its own rounding too, which does not cancel between columns.
    rounding = ROUNDING * precision(be, squares).eps * source.length.mT * source.transform
    computed = be.product(be.squares(rounding, -2)[:, None, :], coefficients**2)
    allowed = target.noise**2 + be.squares(carried, -2)[:, None, :] + computed
    close = squares <= xp.minimum(allowed, target.length**2 / 4)
    return xp.all(close | (target.length == 0), axis=(1, 2))
