"""Immutable records of arrays that pickle and that JAX sees as pytrees."""

import copy
import sys
import threading
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from types import FunctionType
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from array_api_compat import is_array_api_obj

from .after_import import AfterImport
from .calls import public
from .printing import format_record
from .speculation import confirm
from .trees import BaseRecord, leaves, tree_map

_unregistered: list[type["Record"]] = []
_lock = threading.Lock()


def static(**options: Any) -> Any:
    """Declare a field that holds hashable metadata instead of arrays."""
    return field(metadata={"static": True}, **options)


def register_records() -> None:
    """Tell JAX of every record class: now if the user has imported JAX, or else when they do."""
    if not _unregistered:
        return
    if "jax" not in sys.modules:
        _jax_import.watch()
        return
    from .jax import exports

    with _lock:
        while _unregistered:
            exports.register(_unregistered.pop())


# A model may be fitted or loaded before JAX is imported, and then passed straight to a jitted
# function, so that no code of ours runs in between. The other way is to import JAX wherever it is
# installed, which would make `import xcanon` over three times as slow (0.8 s for 0.24 s).
_jax_import = AfterImport("jax", register_records)


def _as_public(member: Any) -> Any:
    if isinstance(member, property) and member.fget:
        return property(public(member.fget))
    if isinstance(member, classmethod):
        return classmethod(public(member.__func__))
    return public(member) if isinstance(member, FunctionType) else member


@dataclass_transform(frozen_default=True, field_specifiers=(field, static))
class Record(BaseRecord):
    """Base of frozen dataclasses whose fields are trees of arrays, or `static`.

    A subclass may write its own ``__init__``, and fill its fields with `_fill`.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        for name, member in list(own.items()):
            if name == "__init__" or not name.startswith("_"):
                setattr(cls, name, _as_public(member))
        dataclass(frozen=True, eq=False, init="__init__" not in own, repr=False)(cls)
        _unregistered.append(cls)
        register_records()  # a serialised function may be read before any model is made

    @public
    def __repr__(self) -> str:
        # JAX prints trees of placeholders, on which a record's properties do not work.
        has_arrays = any(map(is_array_api_obj, leaves(tuple(vars(self).values()))))
        return format_record(
            type(self).__name__, self._shown() if has_arrays else Record._shown(self)
        )

    # Models are pickled in the format of saved files, which a traced one could not go through.
    def __copy__(self) -> Self:
        return self._of_fields(**vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._of_fields(**copy.deepcopy(vars(self), memo))

    @classmethod
    def _of_fields(cls, **values: Any) -> Self:
        """A record with these fields, whatever its ``__init__`` takes."""
        record = object.__new__(cls)
        record._fill(**values)
        return record

    def _shown(self) -> dict[str, Any]:
        """What the repr shows, by name: unless a subclass chooses, its public fields."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name[0] != "_"}

    def _fill(self, **values: Any) -> None:
        confirm()  # nothing that rests on a wrong guess may be kept
        vars(self).update(values)


AnyRecord = TypeVar("AnyRecord", bound=Record)


def map_record(function: Callable[..., Any], record: AnyRecord, *others: AnyRecord) -> AnyRecord:
    """`tree_map` for records, and those that they hold. The static fields are the first's."""

    def enter(*nodes: Any) -> Any:
        return map_record(function, *nodes) if isinstance(nodes[0], Record) else function(*nodes)

    mapped = {}
    for item in fields(record):
        values = [getattr(each, item.name) for each in (record, *others)]
        mapped[item.name] = values[0] if item.metadata else tree_map(enter, *values)
    return record._of_fields(**mapped)
