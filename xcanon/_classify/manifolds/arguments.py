"""The arguments of `ManifoldClassifier`, checked and broadcast to one batch shape."""

from typing import Any, NamedTuple

from ..._backend import Array, Backend, DType, Record, common_backend, tree_map
from ..._core.factorization import Factorization
from ..._core.parts import Parts, split, total
from ..._core.tolerances import ROUNDING, Tolerance, precision
from ..._inputs.arrays import (
    Received,
    as_float,
    receive,
    receive_optional,
    stored_rounding,
    working_type,
)
from ..._inputs.checks import (
    Index,
    broadcast_batches,
    broadcast_tree,
    either,
    in_data_set,
    require,
    tolerance_for,
)
from ..._inputs.covariance import (
    at_own_precision,
    check_square,
    read_definite,
    receive_covariance,
    whitener_df,
)
from ..._inputs.tables import Columns, entries_of, has_columns, rows_by_name
from ..by_class import read_finite
from .prepared import solve_constraints

Ragged = Received | list[Received]
"""One array with an axis for the manifolds, or a list of arrays, one for each."""


class Description(NamedTuple):
    """Manifolds as the user described them. Every array has the whole batch shape."""

    be: Backend
    bases: Array  # (..., c, p, r)
    offsets: Parts  # (..., c, p)
    rounding_bound: Array  # (..., c, p), of the offsets
    nuisance: Array  # (..., 1, p, q)
    covariance: Factorization | None  # with leading axes (..., 1), or (..., c) if `own_covariances`
    own_covariances: bool
    tolerance: Tolerance
    invalid: Array | None  # (...), under a trace
    columns: Columns | None
    df: Array | None  # of an estimated covariance; it broadcasts to (...)


def read_spans(
    bases: Any, offsets: Any, nuisance: Any, rtol: Any, **covariances: Any
) -> Description:
    """Manifolds given by a point and some directions."""
    columns = _shared_columns(offsets=offsets, **covariances)
    bases = _receive_ragged(rows_by_name(bases, columns), "bases", 2)
    offsets = receive_optional(offsets, "offsets", columns)
    given = _Arguments(columns, nuisance, covariances, bases=bases, offsets=offsets)
    tolerance = given.tolerance(rtol, "bases", "nuisance")
    bases = given.stacked("bases", ("p", "r"), ragged=1)
    c, p = bases.shape[-3:-1]
    points = (given.be.full((c, p), 0.0, given.dtype),)
    if offsets is not None:
        points = given.shaped("offsets", c, p)
    shared = given.nuisance_and_covariance(c, p)
    bases, points = given.broadcast(bases, "bases"), given.broadcast(points, "offsets")
    return given.described(tolerance, bases, points, given.rounding("offsets", points), *shared)


def read_constraints(
    constraints: Any, values: Any, nuisance: Any, rtol: Any, **covariances: Any
) -> Description:
    """Manifolds given as the solutions of linear equations."""
    columns = _shared_columns(constraints=constraints, **covariances)
    constraints = _receive_ragged(constraints, "constraints", 2, columns)
    values = None if values is None else _receive_ragged(values, "values", 1)
    given = _Arguments(columns, nuisance, covariances, constraints=constraints, values=values)
    be, tolerance = given.be, given.tolerance(rtol, "constraints", "nuisance")
    constraints = given.stacked("constraints", ("m", "p"), ragged=0)
    c, m, p = constraints.shape[-3:]
    targets = be.full((c, m), 0.0, given.dtype)
    if values is not None:
        targets = given.stacked("values", ("m",), ragged=0)
        rows = given.sizes("constraints", -2, c)
        if rows != (counts := given.sizes("values", -1, targets.shape[-2])):
            raise ValueError(
                f"`values` must hold one number for each row of `constraints`: the "
                f"manifolds have {rows} rows, and {counts} values."
            )
    nuisance, covariance = given.nuisance_and_covariance(c, p)
    equations = given.broadcast(constraints, "constraints"), given.broadcast(targets, "values")
    deviations = covariance and covariance.deviations(be)
    bases, points, rounding, solvable = solve_constraints(be, *equations, deviations, tolerance)
    empty = require(
        be,
        ~solvable,
        lambda at: (
            f"The `constraints` of manifold {at[-1]}{in_data_set(at[:-1])} "
            "contradict each other: no mean gives those `values`. Check the dependent rows."
        ),
    )
    if empty is not None:
        given.invalid.append(be.xp.any(empty, axis=-1))
    return given.described(tolerance, bases, (points,), rounding, nuisance, covariance)


def _receive_ragged(value: Any, name: str, core: int, columns: Columns | None = None) -> Ragged:
    """Receive an array, or a list of arrays of `core` axes that differ in size."""
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError(f"`{name}` is empty. Give at least one manifold.")
        items = [receive(item, f"{name}[{at}]", columns) for at, item in enumerate(value)]
        if all(len(item.shape) <= core for item in items):
            return items
        if len({item.shape for item in items}) > 1:
            raise ValueError(
                f"The entries of `{name}` differ in shape, and have more than {core} axes. A list "
                "cannot hold batches: pass one array, padded with zeros."
            )
    return receive(value, name, columns)


def _names_in(value: Any, name: str) -> Columns | None:
    if isinstance(value, Record):  # a whitener
        return getattr(value, "columns", None)
    return receive(value, name).columns if has_columns(value) else None


def _shared_columns(**arguments: Any) -> Columns | None:
    """The variables, in the order of the first table. Every other must have the same ones."""
    tables = [
        (name, columns)
        for name, value in arguments.items()
        for entry in entries_of(value)
        if (columns := _names_in(entry, name))
    ]
    for name, columns in tables:
        if set(columns) != set(tables[0][1]):
            raise ValueError(
                f"The tables in `{tables[0][0]}` and `{name}` have different columns: "
                f"{list(tables[0][1])} and {list(columns)}. Give every argument the same variables."
            )
    return tables[0][1] if tables else None


class _Arguments:
    """Gathers a constructor's arrays on one library, in the widest dtype among them."""

    def __init__(
        self, columns: Columns | None, nuisance: Any, covariances: dict[str, Any], **given: Any
    ) -> None:
        given["nuisance"] = receive_optional(rows_by_name(nuisance, columns), "nuisance")
        for name, value in covariances.items():
            given[name] = None if value is None else receive_covariance(value, name, columns)
        self.columns = columns
        self.given = {name: value for name, value in given.items() if value is not None}
        items = {name: self.items(name) for name in self.given}
        self.be: Backend = common_backend(
            **{name: tuple(item.parts for item in listed) for name, listed in items.items()}
        )
        self.dtype: DType = working_type(self.be, *(item for own in items.values() for item in own))
        self.df = whitener_df(self.be, self.dtype, covariances["covariance"])
        self.batches: dict[str, Index] = {}
        self.invalid: list[Array | None] = []

    def items(self, *names: str) -> list[Received]:
        values = [self.given[name] for name in names if name in self.given]
        return [
            item for value in values for item in (value if isinstance(value, list) else [value])
        ]

    def tolerance(self, rtol: Any, *names: str) -> Tolerance:
        return tolerance_for(self.be, self.dtype, rtol, *self.items(*names)).coarsest()

    def rounding(self, name: str, parts: Parts) -> Array:
        """How far rounding may have moved each entry of argument `name`, held as `parts`."""
        held = ROUNDING * precision(self.be, parts[0]).eps ** min(len(parts), 2)
        stored = [level for item in self.items(name) for level in stored_rounding(item)]
        return max([held, *stored]) * self.be.xp.abs(total(parts))

    def stacked(self, name: str, layout: tuple[str, ...], ragged: int) -> Array:
        """An argument of shape ``(..., c, *layout)``; a list is padded along axis `ragged`."""
        be, value, core = self.be, self.given[name], len(layout)
        words = f"(..., c, {', '.join(layout)})"
        if not isinstance(value, list):
            if len(value.shape) <= core or value.shape[-core - 1] == 0:
                raise ValueError(
                    f"`{name}` must have shape {words} with c >= 1 manifolds, or be a list with "
                    f"one array for each manifold; got shape {value.shape}."
                )
            return self._finite(name, (as_float(be, value, self.dtype),), core + 1)[0]
        for at, item in enumerate(value):
            fixed = [
                [n for axis, n in enumerate(one.shape) if axis != ragged]
                for one in (item, value[0])
            ]
            if len(item.shape) != core or fixed[0] != fixed[1]:
                raise ValueError(
                    f"`{name}[{at}]` has shape {item.shape}; each entry must have shape "
                    f"({', '.join(layout)}), and only {layout[ragged]} may differ between them."
                )
        longest = max(item.shape[ragged] for item in value)

        def padded(item: Received) -> Array:
            shape = tuple(longest - n if axis == ragged else n for axis, n in enumerate(item.shape))
            zeros = be.full(shape, 0.0, self.dtype)
            return be.xp.concat([as_float(be, item, self.dtype), zeros], axis=ragged)

        return self._finite(name, (be.xp.stack([padded(item) for item in value]),), core + 1)[0]

    def sizes(self, name: str, axis: int, c: int) -> list[int]:
        """The length of `axis` for each of the c manifolds, before any padding."""
        value = self.given[name]
        return [item.shape[axis] for item in (value if isinstance(value, list) else [value] * c)]

    def shaped(self, name: str, *layout: int | str) -> Parts:
        """An argument that ends in the shape `layout`, where a name stands for any length."""
        (value,) = self.items(name)
        tail = value.shape[-len(layout) :]
        if len(tail) < len(layout) or any(
            isinstance(wanted, int) and n != wanted for n, wanted in zip(tail, layout, strict=True)
        ):
            raise ValueError(
                f"`{name}` must have shape (..., {', '.join(map(str, layout))}) to go with the "
                f"manifolds; got {value.shape}."
            )
        return self._finite(name, split(self.be, value.parts, self.dtype), len(layout))

    def _finite(self, name: str, parts: Parts, core: int) -> Parts:
        self.batches[name] = tuple(parts[0].shape[:-core])
        parts, bad = read_finite(self.be, parts, name, core)
        self.invalid.append(bad)
        return parts

    def nuisance_and_covariance(self, c: int, p: int) -> tuple[Array, Factorization | None]:
        """Both get an axis for the manifolds. Read them last: they get the whole batch shape."""
        if p == 0:
            raise ValueError("The manifolds must have at least one variable; got p = 0.")
        nuisance = self.be.full((p, 0), 0.0, self.dtype)
        if "nuisance" in self.given:
            nuisance = total(self.shaped("nuisance", p, "q"))
        if "covariance" in self.given and "class_covariances" in self.given:
            raise ValueError("Give `covariance` or `class_covariances`, not both.")
        name = "covariance" if "covariance" in self.given else "class_covariances"
        covariance = self._covariance(name, c, p) if name in self.given else None
        nuisance = self.broadcast(nuisance[..., None, :, :], "nuisance")
        return nuisance, self.broadcast(covariance, name)

    def _covariance(self, name: str, c: int, p: int) -> Factorization:
        be, value, own = self.be, self.given[name], name == "class_covariances"
        check_square(value, name, p)
        if own and value.shape[-3:-2] != (c,):
            raise ValueError(
                f"`{name}` must have shape (..., {c}, {p}, {p}), a matrix for each manifold; "
                f"got {value.shape}. For one shared matrix, use `covariance`."
            )
        self.batches[name] = batch = value.shape[: -3 if own else -2]
        covariance, bad = read_definite(
            be, self.dtype, at_own_precision(be, value, self.dtype), name
        )
        if bad is not None:
            self.invalid.append(be.xp.any(bad, axis=-1) if own else bad)
        if own:
            return covariance
        return tree_map(lambda array: be.xp.expand_dims(array, axis=len(batch)), covariance)

    def described(self, tolerance: Tolerance, *manifolds: Any) -> Description:
        own, invalid = "class_covariances" in self.given, either(*self.invalid)
        fields = self.be, *manifolds, own, tolerance, invalid, self.columns, self.df
        return Description._make(fields)

    def broadcast(self, tree: Any, name: str) -> Any:
        """Give arrays with the leading axes of argument `name` those of all the arguments."""
        batch = broadcast_batches(**self.batches)
        return broadcast_tree(self.be, tree, self.batches.get(name, ()), batch)
