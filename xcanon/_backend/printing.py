"""The repr of every record: small values in full, and shapes in place of large arrays."""

import math
import reprlib
from typing import Any

from array_api_compat import is_array_api_obj

from .lookup import backend_of, is_dask

_MOST_ENTRIES = 6
_LINE_WIDTH = 88


def format_record(name: str, values: dict[str, Any]) -> str:
    """``name(field=value, ...)``, with a line for each field if one line would be too long."""
    items = [f"{key}={_format(value)}" for key, value in values.items() if value is not None]
    line = f"{name}({', '.join(items) or '...'})"
    if len(line) <= _LINE_WIDTH:
        return line
    return f"{name}(" + (",\n" + " " * (len(name) + 1)).join(items) + ")"


def _format(value: Any) -> str:
    if not hasattr(value, "shape"):
        return reprlib.repr(value)
    if math.prod(value.shape) in range(_MOST_ENTRIES + 1) and _has_values(value):
        return _format_entries(backend_of(value).to_numpy(value).tolist())
    return f"<{str(value.dtype).rpartition('.')[2]} array of shape {tuple(value.shape)}>"


def _has_values(array: Any) -> bool:
    return is_array_api_obj(array) and not is_dask(array) and not backend_of(array).is_traced(array)


def _format_entries(entries: Any) -> str:
    if isinstance(entries, list):
        return f"[{', '.join(map(_format_entries, entries))}]"
    if not isinstance(entries, float):
        return repr(entries)
    # Counts and degrees of freedom keep all their digits.
    in_full = abs(entries) < 1e15 and (entries.is_integer() or abs(entries) >= 100)
    return f"{entries:.1f}" if in_full else f"{entries:.3g}"
