"""A plug-in that lets the suite run without its optional packages, as on a GPU machine.

A test module may import them at its top. If one is missing, that import gives a placeholder, and
only the tests that use it are skipped. `sys.modules` is untouched, so xcanon sees what is there.
"""

import builtins
import importlib.util
import os
import sys
from importlib.machinery import PathFinder

import pytest

PACKAGES = {
    *("array_api_strict", "dask", "distributed", "formulaic", "jax", "matplotlib", "mpmath"),
    *("numba", "pandas", "polars", "pyarrow", "safetensors", "sklearn", "torch", "xarray"),
}


class Missing:
    """Stands for a package that is not installed, and for all that a module's top makes from it."""

    __all__ = ()

    def __init__(self, package):
        self._package = package

    def _skip(self, *_, **__):
        __tracebackhide__ = True
        pytest.skip(f"needs {self._package}, which is not installed", allow_module_level=True)

    def _derive(self, *_, **__):
        __tracebackhide__ = True
        return self._skip() if "PYTEST_CURRENT_TEST" in os.environ else self

    def __getattr__(self, name):
        __tracebackhide__ = True
        # pytest looks for marks and fixtures on every object of a test module.
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return self._derive()

    __call__ = __getitem__ = _derive
    __array__ = __float__ = __iter__ = __enter__ = __exit__ = _skip
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _skip


def hide(*packages):
    """Make this process behave as if these packages were not installed."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in packages else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def _package_behind(error):
    """The optional package whose absence caused this error, or None."""
    while isinstance(error, ImportError):
        if (package := (error.name or "").partition(".")[0]) in PACKAGES:
            return None if importlib.util.find_spec(package) else package
        error = error.__cause__
    return None


def pytest_configure():
    real_import = builtins.__import__

    def lenient_import(name, globals=None, locals=None, fromlist=(), level=0):
        try:
            return real_import(name, globals, locals, fromlist, level)
        except ImportError as error:
            by_a_test = (globals or {}).get("__name__", "").startswith("tests.")
            if by_a_test and (package := _package_behind(error)):
                return Missing(package)
            raise

    builtins.__import__ = lenient_import


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test in which xcanon itself asks for a missing package."""
    try:
        return (yield)
    except ImportError as error:
        if package := _package_behind(error):
            Missing(package)._skip()
        raise
