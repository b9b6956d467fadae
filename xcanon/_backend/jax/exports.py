"""JAX: records as pytrees, in the arguments and results of traced and serialised functions."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from jax import export, tree_util

_PLAIN = {("builtins", "range"), ("numpy", "dtype")}
_PLAIN |= {("datetime", name) for name in ("date", "datetime", "time", "timedelta", "timezone")}

_tuples: dict[tuple[str, str], type] = {}


def register(record: Any) -> None:
    """Make a record class a pytree, and name it and every named tuple that it could hold."""
    arrays = [item.name for item in fields(record) if not item.metadata]
    static = [item.name for item in fields(record) if item.metadata]

    def flatten(one: Any) -> tuple[tuple[Any, ...], ...]:
        return tuple(tuple(getattr(one, name) for name in names) for names in (arrays, static))

    def unflatten(metadata: tuple[Any, ...], children: Any) -> Any:
        return record._of_fields(**dict(zip(arrays + static, [*children, *metadata], strict=True)))

    tree_util.register_pytree_node(record, flatten, unflatten)
    export.register_pytree_node_serialization(
        record,
        serialized_name=f"{record.__module__}.{record.__qualname__}",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=lambda data: _StaticFields(io.BytesIO(data)).load(),
    )
    for kind in _subclasses(tuple):
        name = kind.__module__, kind.__qualname__
        if name[0].startswith("xcanon.") and name not in _tuples:
            _tuples[name] = export.register_namedtuple_serialization(
                kind, serialized_name=".".join(name)
            )


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


class _StaticFields(pickle.Unpickler):
    """Reads names and labels, and runs no other code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _PLAIN or (module, name) in _tuples:
            return super().find_class(module, name)
        raise TypeError(
            f"A model in this function has names or labels of type {module}.{name}, which cannot "
            "be read back. Use numbers or strings, or close over the model."
        )
