"""JAX: the records and named tuples in the arguments and results of a serialised function."""

import io
import pickle
from collections.abc import Iterator
from typing import Any

from jax import export

_PLAIN = {("builtins", "range"), ("numpy", "dtype")}
_PLAIN |= {("datetime", name) for name in ("date", "datetime", "time", "timedelta", "timezone")}

_tuples: dict[tuple[str, str], type] = {}


def register(record: type) -> None:
    """Name a record class that is a pytree already, and every named tuple that it could hold."""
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
