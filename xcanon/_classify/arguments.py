"""The arguments that describe a set of manifolds, checked and broadcast to one batch shape."""

from typing import Any

from .._backend import Array, Backend, DType, common_backend, tree_map
from .._core.covariance import Root
from .._core.parts import Parts, split, total
from .._core.tolerances import ROUNDING, Tolerance, precision, usable
from .._inputs.arrays import Received, as_float, receive, stored_rounding, working_type
from .._inputs.checks import Index, broadcast_batches, broadcast_tree, require, tolerance_for
from .._inputs.covariance import at_index, at_own_precision, check_square, definite_in
from .._inputs.tables import Columns, entries_of, has_columns

Ragged = Received | list[Received]
"""One array with an axis for the manifolds, or a list of arrays, one for each."""


def receive_ragged(value: Any, name: str, core: int, columns: Columns | None = None) -> Ragged:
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


def shared_columns(**arguments: Any) -> Columns | None:
    """The variables, in the order of the first table. Every other must have the same ones."""
    tables = [
        (name, receive(table, name).columns or ())
        for name, value in arguments.items()
        for table in filter(has_columns, entries_of(value))
    ]
    for name, columns in tables:
        if set(columns) != set(tables[0][1]):
            raise ValueError(
                f"The tables in `{tables[0][0]}` and `{name}` have different columns: "
                f"{list(tables[0][1])} and {list(columns)}. Give every argument the same variables."
            )
    return tables[0][1] if tables else None


class Arguments:
    """Gathers a constructor's arrays on one library, in the widest dtype among them."""

    def __init__(self, columns: Columns | None, **given: Ragged | None) -> None:
        self.columns = columns
        self.given = {name: value for name, value in given.items() if value is not None}
        items = {name: self.items(name) for name in self.given}
        self.be: Backend = common_backend(
            **{name: tuple(item.parts for item in listed) for name, listed in items.items()}
        )
        self.dtype: DType = working_type(self.be, *(item for own in items.values() for item in own))
        self.batches: dict[str, Index] = {}
        self.invalid: list[Array] = []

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
        be, xp = self.be, self.be.xp
        self.batches[name] = tuple(parts[0].shape[:-core])
        bad = require(
            be, ~usable(be, parts[0]), lambda at: f"{at_index(name, at)} is not finite. Mend it."
        )
        if bad is None:
            return parts
        self.invalid.append(xp.any(bad, axis=tuple(range(-core, 0))))
        return tuple(xp.where(bad, 0.0, part) for part in parts)

    def metric(self, c: int, p: int) -> tuple[Root | None, Array | None]:
        """The root and standard deviations of the covariances, with an axis for the manifolds."""
        names = [name for name in ("covariance", "class_covariances") if name in self.given]
        if not names:
            return None, None
        if len(names) == 2:
            raise ValueError("Give `covariance` or `class_covariances`, not both.")
        be, (name,), (value,) = self.be, names, self.items(*names)
        check_square(value, name, p)
        own = name == "class_covariances"
        if own and value.shape[-3:-2] != (c,):
            raise ValueError(
                f"`{name}` must have shape (..., {c}, {p}, {p}), a matrix for each manifold; "
                f"got {value.shape}. For one shared matrix, use `covariance`."
            )
        self.batches[name] = batch = value.shape[: -3 if own else -2]
        matrices = at_own_precision(be, value, self.dtype)
        root, spread, bad = definite_in(be, self.dtype, matrices, name)
        if bad is not None:
            self.invalid.append(be.xp.any(bad, axis=-1) if own else bad)
        if own:
            return root, spread
        return tree_map(lambda array: be.xp.expand_dims(array, axis=len(batch)), (root, spread))

    def broadcast(self, tree: Any, name: str) -> Any:
        """Give arrays with the leading axes of argument `name` those of all the arguments."""
        batch = broadcast_batches(**self.batches)
        return broadcast_tree(self.be, tree, self.batches.get(name, ()), batch)
