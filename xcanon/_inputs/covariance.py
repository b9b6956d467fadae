"""Covariance matrices that the user gives."""

from typing import Any

from .._backend import Array, Backend
from .._core.covariance import (
    Correlation,
    Root,
    SingularRoot,
    correlation,
    definite_root,
    singular_root,
)
from .._core.tolerances import Tolerance
from . import place
from .arrays import Received, receive
from .checks import Index, either, require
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
