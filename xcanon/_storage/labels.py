"""Column names and class labels as JSON. Each comes back with its own type."""

import datetime
import json
import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

Labels = dict[str, Any]
"""``{"dtype": ..., "values": [...]}``: the labels, and the dtype of a NumPy array of them."""


def labels_of(values: Iterable[Any] | None, dtype: Any = object) -> Labels | None:
    return None if values is None else {"dtype": np.dtype(dtype), "values": list(values)}


def labels_to_json(labels: Labels, name: str) -> str:
    dtype = labels["dtype"]
    values = [_encode(value, name) for value in labels["values"]]
    return json.dumps({"dtype": "T" if dtype.kind == "T" else dtype.str, "values": values})


def labels_from_json(text: bytes) -> Labels:
    saved = json.loads(text)
    return {"dtype": np.dtype(saved["dtype"]), "values": list(map(_decode, saved["values"]))}


def _encode(label: Any, name: str) -> Any:
    kind = type(label)
    if kind in (bool, int, str) or (kind is float and math.isfinite(label)):
        return label
    if isinstance(label, np.generic) and label.dtype.kind in "biufcmMSU":
        value = label.astype(np.int64) if label.dtype.kind in "mM" else label
        return ["numpy", label.dtype.str, _encode(_as_python(value), name)]
    # The exact type: a subclass, such as an enumeration, would come back as its base.
    tag = f"pandas.{kind.__name__}" if kind.__module__.startswith("pandas") else _TAGS.get(kind)
    if tag not in _CODECS:
        raise ValueError(
            f"The {name} hold {label!r}, of type {kind.__name__}, which cannot be saved: labels "
            "must be numbers, booleans, text or times. Relabel them, or pickle the model, which "
            "keeps labels of any kind."
        )
    return [tag, *_CODECS[tag].write(label)]


def _decode(saved: Any) -> Any:
    if isinstance(saved, bool | int | float | str):
        return saved
    tag, *fields = saved
    if tag == "numpy":
        return np.asarray(_decode(fields[1])).astype(fields[0])[()]
    return _CODECS[tag].read(*fields)


def _as_python(value: np.generic) -> Any:
    """A long double has no Python type, and is written as text."""
    return str(value) if isinstance(item := value.item(), np.generic) else item


def _zone_name(moment: Any) -> str | None:
    """The IANA name of the time zone. Any other zone is saved as its offset from UTC."""
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)


def _in_zone(moment: Any, zone: str | None) -> Any:
    return moment if zone is None else moment.astimezone(ZoneInfo(zone))


def _pandas() -> Any:
    return import_module("pandas")


class _Codec(NamedTuple):
    write: Callable[[Any], list[Any]]  # a label's fields, as JSON values
    read: Callable[..., Any]  # the label that has those fields


_CODECS: dict[str | None, _Codec] = {
    "float": _Codec(lambda x: [repr(x)], float),
    "complex": _Codec(lambda x: [repr(x)], complex),
    "decimal": _Codec(lambda x: [str(x)], Decimal),
    "fraction": _Codec(lambda x: [x.numerator, x.denominator], Fraction),
    "bytes": _Codec(lambda x: [x.hex()], bytes.fromhex),
    "date": _Codec(lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": _Codec(lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "datetime": _Codec(
        lambda x: [x.isoformat(), _zone_name(x)],
        lambda text, zone: _in_zone(datetime.datetime.fromisoformat(text), zone),
    ),
    "timedelta": _Codec(lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
    "pandas.Timestamp": _Codec(
        lambda x: [x.isoformat(), _zone_name(x), x.unit],
        lambda text, zone, unit: _in_zone(_pandas().Timestamp(text).as_unit(unit), zone),
    ),
    "pandas.Timedelta": _Codec(
        lambda x: [int(x.to_timedelta64().astype(np.int64)), x.unit],
        lambda count, unit: _pandas().Timedelta(np.timedelta64(count, unit)),
    ),
    "pandas.Period": _Codec(
        lambda x: [x.ordinal, x.freqstr],
        lambda ordinal, frequency: _pandas().Period(ordinal=ordinal, freq=frequency),
    ),
}

_TIMES = datetime.date, datetime.time, datetime.datetime, datetime.timedelta
_TAGS = {
    kind: kind.__name__.lower() for kind in (float, complex, Decimal, Fraction, bytes, *_TIMES)
}
