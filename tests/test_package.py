"""The package's exports, the direction of its imports, and what importing it loads."""

import ast
import inspect
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import xcanon as xc

PACKAGE = Path(xc.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
LAYERS = {"_backend": 0, "_core": 1, "_inputs": 2, "__init__": 4, "estimators": 5, "plot": 5}
SUBJECT = 3
ARRAY_LIBRARIES = {"array_api_compat", "cupy", "cupyx", "dask", "jax", "llvmlite", "numba", "torch"}


def imports(path):
    """The dotted name of everything that a source file imports, anywhere in it."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.relative_to(PACKAGE).as_posix())
def test_imports_run_downwards_and_only_the_back_ends_name_libraries(path):
    layer = LAYERS.get(path.relative_to(PACKAGE).with_suffix("").parts[0], SUBJECT)
    for name in imports(path):
        top, *rest = name.split(".")
        if top == "xcanon":
            assert LAYERS.get(rest[0] if rest else "__init__", SUBJECT) <= layer, name
        assert layer == 0 or top not in ARRAY_LIBRARIES, name
        assert top not in ("tests", "backends", "benchmarks"), name


def test_all_lists_the_public_names():
    public = {name for name in vars(xc) if not name.startswith("_")}
    assert len(set(xc.__all__)) == len(xc.__all__)
    assert public - {"estimators", "plot"} == set(xc.__all__) - {"estimators", "plot"}


@pytest.mark.parametrize("name", xc.__all__)
def test_public_names_are_documented(name):
    value = getattr(xc, name)
    assert value.__doc__
    if inspect.isclass(value):
        members = [item for key, item in vars(value).items() if not key.startswith("_")]
        for member in members:
            assert not (callable(member) or isinstance(member, property)) or inspect.getdoc(member)


def test_importing_and_a_small_job_load_no_extra():
    script = (
        "import sys, xcanon as xc; xc.canonical_form([[0.0], [1.0], [5.0]]); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=PACKAGE.parent)
    extras = ARRAY_LIBRARIES - {"array_api_compat"} | {"matplotlib", "pandas", "polars", "sklearn"}
    assert "xcanon" in loaded.split()
    assert not extras & set(loaded.split())
