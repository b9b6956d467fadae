"""The format: a model's named quantities as a flat dictionary of arrays, and the checks on one.

Nothing here knows how a model is held in memory. docs/format.md says what each key means.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, backend_of
from .labels import labels_from_json, labels_to_json
from .layouts import LAYOUTS

VERSION = 2
VERSION_KEY = "xcanon_format_version"

_STORED_TYPES = {"integer": np.int32, "flag": np.uint8}
_LONGEST_TEXT = 2**20
"""The bytes that the header may take, and a label on average."""


class Contents(NamedTuple):
    """A model's name, and its quantities by key: NumPy arrays, `Labels` and settings."""

    model: str
    values: dict[str, Any]


def pack(contents: Contents, *, any_labels: bool = False) -> dict[str, Any]:
    """The flat dictionary. With `any_labels`, for a pickle, the labels stay Python objects."""
    layout, arrays, shapes, settings = LAYOUTS[contents.model], {}, {}, {}
    for key, value in contents.values.items():
        kind = layout[key].kind
        if value is None:
            continue
        if kind == "setting":
            settings[key] = int(value)
        elif kind == "labels":
            shapes[key] = [len(value["values"])]
            arrays[key] = value if any_labels else _as_bytes(labels_to_json(value, key))
        else:
            shapes[key] = list(value.shape)
            # Checkpoint libraries take no empty arrays, and safetensors only contiguous ones.
            if value.size:
                arrays[key] = np.array(value, _STORED_TYPES.get(kind), order="C")
    floats = [contents.values[key].dtype for key in shapes if layout[key].kind == "real"]
    header = {
        "model": contents.model,
        "dtype": np.result_type(*floats).name,
        "shapes": shapes,
        "settings": settings,
    }
    # The oldest version that has all these keys, so that older readers open what they can.
    version = np.array(max(layout[key].since for key in shapes), np.int32)
    return {VERSION_KEY: version, "header": _as_bytes(json.dumps(header)), **arrays}


def _as_bytes(text: str) -> Array:
    return np.frombuffer(text.encode(), np.uint8).copy()


def unpack(arrays: Mapping[str, Any]) -> Contents:
    """The checked contents of a flat dictionary. A key that it lacks is absent from them.

    No array is read until all shapes agree, since a small compressed file can hold a huge one.
    """
    _check_version(arrays)
    model, dtype, shapes, settings = _read_header(arrays)
    layout = LAYOUTS[model]
    _check_shapes(model, shapes)
    for key, shape in shapes.items():
        if layout[key].kind != "labels" and 0 not in shape:
            _require_shape(model, key, _shape(arrays, key), shape)
    values: dict[str, Any] = dict(settings)
    for key, shape in shapes.items():
        kind = layout[key].kind
        if kind == "labels":
            values[key] = _read_labels(arrays, key, shape[-1])
            _require_shape(model, key, (len(values[key]["values"]),), shape)
        else:
            empty = np.zeros(0, _STORED_TYPES.get(kind, dtype))
            values[key] = _read(arrays, key, kind) if math.prod(shape) else empty.reshape(shape)
    return Contents(model, values)


def _require_shape(model: str, key: str, found: tuple[int, ...], saved: tuple[int, ...]) -> None:
    if found != saved:
        raise ValueError(
            f"The shapes of the saved {model} disagree: {key!r} has shape {found}, and was "
            f"saved with shape {saved}."
        )


def missing_key(key: str) -> ValueError:
    return ValueError(f"The saved model is incomplete: the key {key!r} is missing.")


def _shape(arrays: Mapping[str, Any], key: str) -> tuple[int, ...]:
    if key not in arrays:
        raise missing_key(key)
    return tuple(np.shape(arrays[key]))


def _read(arrays: Mapping[str, Any], key: str, kind: str) -> Array:
    value = arrays[key]
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        value = np.asarray(backend_of(value).to_numpy(value))
    dtype = value.dtype.newbyteorder("=")
    if not (dtype in (np.float32, np.float64) if kind == "real" else dtype.kind in "biu"):
        wanted = "float32 or float64" if kind == "real" else "integers"
        raise ValueError(f"The saved model is damaged: {key!r} holds {dtype}, not {wanted}.")
    return np.asarray(backend_of(value).to_numpy(value)).astype(dtype)


def _read_text(arrays: Mapping[str, Any], key: str, items: int = 1) -> bytes:
    if math.prod(_shape(arrays, key)) > _LONGEST_TEXT * max(items, 1):
        raise _unreadable(key)
    return _read(arrays, key, "integer").astype(np.uint8).tobytes()


def _unreadable(key: str) -> ValueError:
    return ValueError(
        f"The saved model is damaged: the text in {key!r} cannot be read. Its shape or its "
        "entries have changed since it was saved."
    )


def _check_version(arrays: Mapping[str, Any]) -> None:
    if VERSION_KEY not in arrays:
        raise ValueError(
            f"This is not a saved xcanon model: the key {VERSION_KEY!r} is missing. "
            f"Its first keys are {list(arrays)[:5]}."
        )
    shape = _shape(arrays, VERSION_KEY)
    version = _read(arrays, VERSION_KEY, "integer").item() if math.prod(shape) == 1 else None
    if version is None or version < 1:
        raise ValueError(
            f"The saved model is damaged: {VERSION_KEY!r} must be one positive integer; "
            f"got {'an array' if version is None else version}, of shape {shape}."
        )
    if version > VERSION:
        raise ValueError(
            f"The model was saved in format version {version}, which is newer than this "
            f"xcanon can read (version {VERSION}). Upgrade xcanon."
        )


def _read_header(
    arrays: Mapping[str, Any],
) -> tuple[str, Any, dict[str, tuple[int, ...]], dict[str, int]]:
    """The model's name, its floating dtype, the shape under each key, and its settings."""
    text = _read_text(arrays, "header")
    try:
        header = json.loads(text)
        model, dtype = str(header["model"]), np.dtype(header["dtype"])
        shapes = {key: tuple(map(int, shape)) for key, shape in header["shapes"].items()}
        settings = {key: int(value) for key, value in header["settings"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _unreadable("header") from error
    unknown = sorted({*shapes, *settings} - set(LAYOUTS[model])) if model in LAYOUTS else [model]
    if unknown:
        raise ValueError(
            f"The saved model holds {unknown[0]!r}, which this xcanon does not know. It may come "
            "from a newer version: upgrade xcanon."
        )
    return model, dtype, shapes, settings


def _read_labels(arrays: Mapping[str, Any], key: str, count: int) -> Any:
    if isinstance(arrays.get(key), dict):  # from a pickle
        return arrays[key]
    text = _read_text(arrays, key, count)
    try:
        return labels_from_json(text)
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise _unreadable(key) from error


def _check_shapes(model: str, shapes: dict[str, tuple[int, ...]]) -> None:
    """Every array has the same batch axes, and each letter of the layout stands for one length."""
    first: dict[str, tuple[Any, str]] = {}
    for key, shape in shapes.items():
        entry = LAYOUTS[model][key]
        letters = entry.axes.split()
        leading = len(shape) - len(letters)
        if leading < 0:
            raise ValueError(
                f"The shapes of the saved {model} disagree: {key!r} has shape {shape}, and needs "
                f"the axes (..., {', '.join(letters)})."
            )
        lengths: dict[str, Any] = {} if entry.kind == "labels" else {"batch": shape[:leading]}
        for letter, length in [*lengths.items(), *zip(letters, shape[leading:], strict=True)]:
            expected, other = first.setdefault(letter, (length, key))
            if length != expected:
                raise ValueError(
                    f"The shapes of the saved {model} disagree: {key!r} has shape {shape} and "
                    f"{other!r} has shape {shapes[other]}, which differ in the axis {letter}."
                )
