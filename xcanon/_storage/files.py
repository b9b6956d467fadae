"""A flat dictionary of arrays as one ``.npz`` file."""

import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from .._backend import Array
from .format import VERSION_KEY

FilePath = str | os.PathLike[str]

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
"""What zipfile and NumPy raise for bytes that have changed."""


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` in one step once all of it is on the disk."""
    target = Path(path).resolve()  # a link keeps pointing at the model
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    temporary = target.with_name(f".xcanon-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def write_arrays(path: FilePath, arrays: dict[str, Array]) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)


class StoredArray:
    """An array in an archive, whose shape and dtype are known before it is unpacked."""

    def __init__(self, archive: zipfile.ZipFile, name: str, path: FilePath) -> None:
        self.archive, self.name, self.path = archive, name, path
        with _reading(path), archive.open(name) as member:
            short = npy.read_magic(member) == (1, 0)
            read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            self.shape, _, self.dtype = read_header(member)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        with _reading(self.path), self.archive.open(self.name) as member:
            return npy.read_array(member, allow_pickle=False)


@contextmanager
def _reading(path: FilePath) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated or damaged, and cannot be read as a saved xcanon model. "
            "Copy or save it again."
        ) from error


@contextmanager
def stored_arrays(path: FilePath) -> Iterator[dict[str, StoredArray]]:
    """The arrays of a saved model, while its file is open."""
    with Path(path).open("rb") as file:
        start = file.read(len(_ZIP))
        if start.startswith(_PICKLE):
            raise ValueError(
                f"{path} is a pickle, not a saved xcanon model. If it holds a model of xcanon "
                "0.2.0, convert it with `python -m xcanon.migrate old.pkl new.npz`."
            )
        if not _ZIP.startswith(start):
            raise ValueError(f"{path} is not a saved xcanon model: it is no .npz file.")
        with _reading(path):
            archive = zipfile.ZipFile(file)
        names = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
        if VERSION_KEY not in names:
            raise ValueError(
                f"{path} is not a saved xcanon model: the key {VERSION_KEY!r} is missing. "
                f"Its first keys are {list(names)[:5]}."
            )
        yield {key: StoredArray(archive, name, path) for key, name in names.items()}
