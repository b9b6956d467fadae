"""Covariance matrices that the user gives."""

from typing import Any, NamedTuple, cast

from .._backend import Array, Backend, DType, backend_of, common_backend
from .._core.covariance import (
    Correlation,
    Root,
    SingularRoot,
    correlation,
    definite_root,
    singular_root,
)
from .._core.tolerances import Tolerance, precision
from . import block_position as place
from .arrays import Received, as_float, receive, working_type
from .checks import Index, check_ridge, either, narrower, require, tolerance_for, with_ridge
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


def receive_covariance(value: Any, name: str, columns: Columns | None) -> Received:
    """Both axes of each table are put in the order of `columns`, or else of the first table."""
    first = next(filter(has_columns, entries_of(value)), None)
    if first is None:
        return receive(value, name)
    columns = columns or receive(first, name).columns
    return receive(_rows_in_order(value, name, columns), name, columns)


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


def _read_correlation(
    be: Backend, covariance: Array, name: str, tolerance: Tolerance
) -> tuple[Correlation, Array | None]:
    """Require finite, symmetric matrices. Under a trace, also returns flags for the others."""
    parts = correlation(be, covariance, tolerance=tolerance)
    return parts, either(
        require(
            be, ~parts.finite, lambda at: f"{at_index(name, at)} holds NaN or infinity. Mend it."
        ),
        require(
            be,
            ~parts.symmetric,
            lambda at: (
                f"{at_index(name, at)} is not symmetric. Pass the whole covariance matrix, "
                "not a triangle or a factor of it."
            ),
        ),
    )


def read_semidefinite(
    be: Backend, covariance: Array, name: str, tolerance: Tolerance
) -> tuple[SingularRoot, Array, Array | None]:
    """Require covariances of any rank: their roots, standard deviations, and flags as above."""
    parts, bad = _read_correlation(be, covariance, name, tolerance)
    root = singular_root(be, parts.matrix, tolerance)
    indefinite = require(
        be,
        ~(parts.signed & root.semidefinite),
        lambda at: (
            f"{at_index(name, at)} is not positive semidefinite: some combination of the variables "
            "has a negative variance. Check how it was computed."
        ),
    )
    return root, parts.spread, either(bad, indefinite)


def read_definite(
    be: Backend, covariance: Array, name: str, tolerance: Tolerance
) -> tuple[Root, Array, Array | None]:
    """Require positive definite matrices: their roots, standard deviations, and flags as above."""
    parts, bad = _read_correlation(be, covariance, name, tolerance)
    root = definite_root(be, parts, tolerance=tolerance)
    indefinite = require(
        be,
        ~root.definite,
        lambda at: (
            f"{at_index(name, at)} is not positive definite: some combination of "
            "the variables has no variance beyond rounding, or a negative one. Drop constant or "
            "redundant variables, or add to the diagonal."
        ),
    )
    return (
        root,
        be.xp.where(root.definite[..., None, None], parts.spread, 1.0),
        either(bad, indefinite),
    )


class Given(NamedTuple):
    """A covariance in the library and dtype in which it is factored."""

    be: Backend
    matrices: Array
    tolerance: Tolerance


def at_own_precision(
    be: Backend, given: Received, dtype: DType, *, ridge: Any = 0.0, rtol: Any = None
) -> Given:
    """A covariance for a call in `dtype`, with the `ridge` that the user passed.

    One that arrived in a wider dtype stays in it, on the host if `be` has no such dtype. Its
    rounding counts with the square of the condition number, and that of its factors only once.
    """
    if hasattr(ridge, "shape") and not backend_of(ridge).is_traced(ridge):
        ridge = backend_of(ridge).to_numpy(ridge)
    source = common_backend(covariance=given.parts, ridge=ridge)
    own = working_type(source, given)
    if source.xp.finfo(own).bits > be.xp.finfo(dtype).bits:
        be, dtype = source, own
    with be.context():
        matrices = with_ridge(be, as_float(be, given, dtype), check_ridge(be, ridge, dtype)[0])
    return Given(be, matrices, tolerance_for(be, dtype, rtol, given).coarsest())


def definite_in(
    be: Backend, dtype: DType, given: Given, name: str
) -> tuple[Root, Array, Array | None]:
    """`read_definite`, with its results in the library and dtype of a call."""
    with given.be.context():
        root, spread, bad = read_definite(given.be, given.matrices, name, given.tolerance)
        bad = either(bad, require_in_range(be, dtype, given, name))
    return cast("tuple[Root, Array, Array | None]", move(be, (root, spread, bad), dtype))


def require_in_range(be: Backend, dtype: DType, given: Given, name: str) -> Array | None:
    """Refuse variances whose roots `dtype` cannot work with. Under a trace, give flags instead."""
    xp, like = given.be.xp, be.full((), 0.0, dtype)
    if xp.finfo(given.matrices.dtype).bits <= be.xp.finfo(dtype).bits:
        return None
    variance, (eps, tiny, _) = xp.linalg.diagonal(given.matrices), precision(be, like)
    outside = (variance > 0) & (variance < (tiny / eps) ** 2) | (variance > (eps / tiny) ** 2)
    return require(
        given.be,
        xp.any(outside, axis=-1),
        lambda at: f"{at_index(name, at)} has a variance beyond the range of {narrower(be, like)}",
    )
