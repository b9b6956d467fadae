"""Covariance matrices that the user gives."""

from typing import Any

from .._backend import Array, Backend
from .._core.covariance import Correlation, Root, correlation, definite_root
from .._core.tolerances import Tolerance
from . import place
from .arrays import Received, receive
from .checks import Index, either, require
from .tables import Columns, is_table, match_columns


def receive_covariance(value: Any, name: str, columns: Columns | None) -> Received:
    """A table's rows follow its columns, so both axes are put in the order of `columns`."""
    given = receive(value, name, columns)
    if columns is None or not is_table(value) or given.shape[0] != len(value.columns):
        return given
    order = match_columns(tuple(value.columns), columns, name)
    return given._replace(parts=tuple(part[order] for part in given.parts))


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


def read_correlation(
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


def read_definite(
    be: Backend, covariance: Array, name: str, tolerance: Tolerance
) -> tuple[Root, Array, Array | None]:
    """Require positive definite matrices: their roots, standard deviations, and flags as above."""
    parts, bad = read_correlation(be, covariance, name, tolerance)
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
