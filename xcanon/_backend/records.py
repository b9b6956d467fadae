"""Immutable records of arrays that pickle and that JAX sees as pytrees."""

import sys
import threading
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from types import FunctionType
from typing import Any, ClassVar, TypeVar, dataclass_transform

from array_api_compat import is_array_api_obj

from .after_import import AfterImport
from .calls import public
from .printing import format_record
from .speculation import confirm
from .trees import BaseRecord, Tree, leaves, tree_map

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
    import jax

    from .jax import exports

    with _lock:
        while _unregistered:
            jax.tree_util.register_pytree_node(_unregistered[-1], *_as_pytree(_unregistered[-1]))
            exports.register(_unregistered.pop())


_jax_import = AfterImport("jax", register_records)


def _as_pytree(kind: type["Record"]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The functions by which instances pass through jit and vmap."""
    arrays = [item.name for item in fields(kind) if not item.metadata]
    others = [item.name for item in fields(kind) if item.metadata]

    def flatten(record: Any) -> tuple[list[Tree], tuple[Any, ...]]:
        # Not from its dictionary: a record from an older pickle lacks the fields added since.
        children = [getattr(record, name) for name in arrays]
        return children, tuple(getattr(record, name) for name in others)

    def unflatten(metadata: tuple[Any, ...], children: Any) -> Any:
        record: Any = object.__new__(kind)
        vars(record).update(zip([*arrays, *others], [*children, *metadata], strict=True))
        return record

    return flatten, unflatten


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

    def _shown(self) -> dict[str, Any]:
        """What the repr shows, by name: unless a subclass chooses, its public fields."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name[0] != "_"}

    def _fill(self, **values: Any) -> None:
        confirm()  # nothing that rests on a wrong guess may be kept
        vars(self).update(values)


AnyRecord = TypeVar("AnyRecord", bound=Record)


def map_record(function: Callable[..., Any], record: AnyRecord, *others: AnyRecord) -> AnyRecord:
    """`tree_map` for records. The static fields are those of the first."""
    mapped = type(record).__new__(type(record))
    for item in fields(record):
        values = [getattr(each, item.name) for each in (record, *others)]
        mapped._fill(**{item.name: values[0] if item.metadata else tree_map(function, *values)})
    return mapped
