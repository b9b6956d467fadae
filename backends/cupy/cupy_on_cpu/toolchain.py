"""g++, and a cache of its output that processes share."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

from .requirements import CUPY_VERSION

NATIVE = Path(__file__).parent / "native"


class CompilerError(Exception):
    """What g++ printed when it failed."""


def gxx(*arguments, source=None):
    done = subprocess.run(["g++", *arguments], input=source, text=True, capture_output=True)
    if done.returncode:
        raise CompilerError(done.stderr)
    return done.stdout


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _cache_folder():
    """One folder for each version of the compiler, of CuPy and of the files in native/."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    sources = [path.read_text() for path in sorted(NATIVE.iterdir())]
    folder = home / "cupy-on-cpu" / digest(gxx("--version"), CUPY_VERSION, sources)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


CACHE = _cache_folder()


def cached(name, *arguments, source=None):
    """The cache's file `name`, made by g++ if it is not there yet."""
    path = CACHE / name
    if not path.exists():
        # The lock saves a second process the work; the rename hides a half-written file.
        draft = CACHE / f"{name}.draft"
        with open(CACHE / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                gxx(*arguments, "-o", draft, source=source)
                draft.rename(path)
            Path(lock.name).unlink(missing_ok=True)
    return path


def _load_native():
    flags = ["-std=c++17", "-O2", "-fPIC", "-shared", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
    path = cached("native.so", *flags, "-Wl,-Bsymbolic-functions", *NATIVE.glob("*.cpp"))
    # Kernels are linked against nothing, and find their symbols in these.
    for library in ("libm.so.6", "libstdc++.so.6", "libgcc_s.so.1"):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    # PyDLL keeps the GIL, so that only one kernel runs at a time.
    return ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)


native = _load_native()
