"""Covariances that the user gives: matrices, tables, or a `Whitener`."""

from typing import Any, NamedTuple

from .._backend import HOST, Array, Backend, DType, backend_of, common_backend
from .._core.covariance import (
    Correlation,
    correlation,
    factorize_definite,
    factorize_if_full_rank,
    factorize_root,
    factorize_semidefinite,
    made_stepwise,
)
from .._core.diagonal import Diagonal
from .._core.distances import safe_root
from .._core.factorization import Factorization
from .._core.tolerances import Tolerance, precision
from . import block_position as place
from .arrays import Received, as_float, receive, working_type
from .checks import Index, either, narrower, refuse_auto, require, tolerance_for
from .diagonal import read_diagonal
from .new_rows import move
from .tables import (
    Columns,
    columns_of,
    entries_of,
    has_columns,
    index_of,
    is_table,
    match_columns,
    take_rows,
)


class ReceivedRoot(Received):
    """A `Whitener`, as an R whose ``R.mT @ R`` is its covariance. R keeps more digits."""


class Given(NamedTuple):
    """A covariance in the library and dtype in which it is factored."""

    be: Backend
    matrices: Array
    tolerance: Tolerance


class GivenRoot(Given):
    """The same for a `ReceivedRoot`: `matrices` holds R."""


def receive_covariance(value: Any, name: str, columns: Columns | None) -> Received:
    """Both axes of each table are put in the order of `columns`, or else of the first table."""
    if hasattr(value, "_covariance_root"):
        return _receive_whitener(value, name, columns)
    first = next(filter(has_columns, entries_of(value)), None)
    if first is None:
        return receive(value, name)
    columns = columns or receive(first, name).columns
    return receive(_rows_in_order(value, name, columns), name, columns)


def _receive_whitener(whitener: Any, name: str, columns: Columns | None) -> ReceivedRoot:
    if name != "covariance":
        raise TypeError(f"`{name}` takes matrices. Pass the whitener's `.covariance`.")
    root, own = whitener._covariance_root(), whitener.columns
    if own and columns and own != columns:
        be = backend_of(root)
        root = be.xp.take(root, be.asarray(match_columns(own, columns, name)), axis=-1)
    return ReceivedRoot(*receive(root, name)._replace(columns=own and (columns or own)))


def df_for_tests(be: Backend, df: Array, shrinkage: Array | None) -> Array:
    """The degrees of freedom ``(...)`` on which a test may take a covariance as a Wishart matrix.

    A ridge only shortens distances, so the test stays valid. Shrinkage lengthens some, and gives 0.
    """
    return df if shrinkage is None else be.xp.where(shrinkage > 0, 0.0, df)


def whitener_df(be: Backend, dtype: DType, covariance: Any) -> Array | None:
    """`df_for_tests` of a `Whitener`; None for a matrix or for exact moments."""
    if not hasattr(covariance, "_covariance_root"):
        return None
    fitted = covariance._as_covariance()
    own = backend_of(fitted.count)
    with own.context():
        df = df_for_tests(own, fitted.count[..., 0, 0] - 1, fitted.shrinkage)
        known = own.any(own.xp.isfinite(df)) is False
    return None if known else move(be, df, dtype)


def _rows_in_order(value: Any, name: str, columns: Any) -> Any:
    """A table's rows go by labels that name the variables, or else follow its columns."""
    if isinstance(value, list | tuple):
        return [_rows_in_order(item, name, columns) for item in value]
    if not has_columns(value):
        return value
    import narwhals as nw

    n, names = receive(value, name, columns).shape[-2], index_of(value) or ()
    table = nw.from_native(value, eager_only=True) if is_table(value) else None
    if not set(columns) <= set(names):
        names = tuple(columns_of(value) or () if table is None else table.columns)
    if len(names) != n:
        return value
    positions = match_columns(names, columns, name)
    return take_rows(value, positions) if table is None else table[positions].to_native()


def check_square(covariance: Received, name: str, p: int) -> None:
    if covariance.shape[-2:] != (p, p):
        raise ValueError(
            f"`{name}` must end in shape ({p}, {p}), a row and a column for each variable; "
            f"got {covariance.shape}."
        )


def at_index(name: str, index: Index) -> str:
    """Words for one matrix of a stack."""
    index = place.of_data_set(index)
    return f"`{name}[{', '.join(map(str, index))}]`" if index else f"`{name}`"


def at_own_precision(
    be: Backend,
    given: Received,
    dtype: DType,
    *,
    ridge: Any = 0.0,
    reg_covar: Any = 0.0,
    rtol: Any = None,
) -> Given:
    """A covariance for a call in `dtype`, with the `ridge` and `reg_covar` that the user passed.

    One that arrived in a wider dtype stays in it, on the host if `be` has no such dtype. Its
    rounding counts with the square of the condition number, and that of its factors only once.
    """
    ridge, reg_covar = _on_host_if_constant(ridge), _on_host_if_constant(reg_covar)
    refuse_auto(ridge, "`covariance` is given", "Leave that out, or give `ridge` as a number.")
    source = common_backend(covariance=given.parts, ridge=ridge, reg_covar=reg_covar)
    own = working_type(source, given)
    if source.xp.finfo(own).bits > be.xp.finfo(dtype).bits:
        be, dtype = source, own
    tolerance = tolerance_for(be, dtype, rtol, given).coarsest()
    with be.context():
        matrices = as_float(be, given, dtype)
        ridge = read_diagonal(be, ridge, reg_covar, dtype, given.shape[-1], given.columns)[0]
        if not isinstance(given, ReceivedRoot):
            return Given(be, _with_diagonal(be, matrices, ridge), tolerance)
        if ridge is not None:  # it acts as p more rows
            squares, two = be.squares(matrices, -2)[..., None, :], be.full((), 2.0, dtype)
            lengths = safe_root(be, ridge.added(be, squares, count=two))
            matrices = be.xp.concat([matrices, be.eye(given.shape[-1], dtype) * lengths], axis=-2)
        return GivenRoot(be, matrices, Tolerance(0.0))  # the fit has decided the rank


def _with_diagonal(be: Backend, covariance: Array, diagonal: Diagonal | None) -> Array:
    """Multiply each variance by ``1 + ridge``, and then add any `reg_covar`."""
    if diagonal is None:
        return covariance
    identity = be.eye(covariance.shape[-1], covariance.dtype)
    covariance = covariance * (1 + identity * diagonal.ridge)
    return covariance if diagonal.reg_covar is None else covariance + identity * diagonal.reg_covar


def _on_host_if_constant(option: Any) -> Any:
    source = backend_of(option)
    return option if source is HOST or source.is_differentiated(option) else source.to_numpy(option)


def read_definite(
    be: Backend, dtype: DType, given: Given, name: str
) -> tuple[Factorization, Array | None]:
    """Require positive definite covariances, and factor them for a call on `be` in `dtype`.

    Like every check here, this raises if it can, and under a trace returns flags ``(...)``.
    """
    own, matrices, tolerance = given
    with own.context():
        if isinstance(given, GivenRoot):
            found = factorize_root(own, matrices, tolerance)
            bad = require_finite(own, found.rank >= 0, name)
            definite = found.rank == matrices.shape[-1]
        else:
            parts, bad = _read_correlation(own, matrices, name, tolerance)
            found, definite = factorize_definite(own, parts, tolerance=tolerance)
        singular = require(
            own,
            ~definite,
            lambda at: (
                f"{at_index(name, at)} is not positive definite: some combination of "
                "the variables has no variance beyond rounding, or a negative one. Drop constant "
                "or redundant variables, or add to the diagonal."
            ),
        )
        bad = either(bad, singular, require_in_range(be, dtype, found, name))
    return move(be, found, dtype), move(be, bad, dtype)


def read_any_rank(
    given: Given, name: str, *, stepwise: bool = False
) -> tuple[Factorization, Array | None]:
    """Require positive semidefinite matrices, and factor them in their own library and dtype."""
    be, matrices, tolerance = given
    with be.context():
        parts, bad = _read_correlation(be, matrices, name, tolerance)
        if (found := factorize_if_full_rank(be, parts, tolerance)) is not None:
            return found, bad
        found, semidefinite = factorize_semidefinite(be, parts, tolerance)
        indefinite = require(
            be,
            ~semidefinite,
            lambda at: (
                f"{at_index(name, at)} is not positive semidefinite: some combination of the "
                "variables has a negative variance. Check how it was computed."
            ),
        )
        found = made_stepwise(be, found, tolerance) if stepwise else found
    return found, either(bad, indefinite)


def require_in_range(
    be: Backend, dtype: DType, factorization: Factorization, name: str
) -> Array | None:
    """Refuse standard deviations that a call on `be` in the narrower `dtype` cannot work with."""
    own = backend_of(factorization.mean)
    if own.xp.finfo(factorization.mean.dtype).bits <= be.xp.finfo(dtype).bits:
        return None
    like = be.full((), 0.0, dtype)
    deviations, (eps, tiny, _) = factorization.deviations(own), precision(be, like)
    outside = (deviations > 0) & (deviations < tiny / eps) | (deviations > eps / tiny)
    return require(
        own,
        own.xp.any(outside, axis=(-2, -1)),
        lambda at: f"{at_index(name, at)} has a variance beyond the range of {narrower(be, like)}",
    )


def _read_correlation(
    be: Backend, covariance: Array, name: str, tolerance: Tolerance
) -> tuple[Correlation, Array | None]:
    """Require finite, symmetric matrices."""
    parts = correlation(be, covariance, tolerance=tolerance)
    return parts, either(
        require_finite(be, parts.finite, name),
        require(
            be,
            ~parts.symmetric,
            lambda at: (
                f"{at_index(name, at)} is not symmetric. Pass the whole covariance matrix, "
                "not a triangle or a factor of it."
            ),
        ),
    )


def require_finite(be: Backend, finite: Array, name: str) -> Array | None:
    return require(
        be, ~finite, lambda at: f"{at_index(name, at)} holds NaN or infinity. Make it finite."
    )
