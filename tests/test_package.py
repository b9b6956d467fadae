"""The package's exports, the direction of its imports, and what importing it loads."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import xcanon as xc
from xcanon._backend import public, traceable

pytestmark = pytest.mark.every_case

PACKAGE = Path(xc.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
SUBJECT = 3  # the layer of everything that is not listed
LAYERS = {"_backend": 0, "_core": 1, "_inputs": 2, "_storage": 4, "__init__": 5}
LAYERS |= {"estimators": 6, "plot": 6, "nn": 6, "migrate": 7}
ARRAY_LIBRARIES = {"array_api_compat", "cupy", "cupyx", "dask", "jax", "llvmlite", "numba", "torch"}
IMPORTERS = ("import_module", "resolve_name", "__import__")


def imports(path):
    """The dotted name of everything that a source file imports, anywhere in it."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTERS):
            # A computed name counts as the package that holds the module.
            name = ast.unparse(node.args[0]).replace("{__package__}", package)
            known = re.fullmatch(r"f?'(\w[\w.]*?)(\.{\w+})?'", name)
            assert known, f"{path} hides an import from these tests: {name}"
            yield known[1]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.relative_to(PACKAGE).as_posix())
def test_imports_run_downwards_and_only_the_back_ends_name_libraries(path):
    layer = LAYERS.get(path.relative_to(PACKAGE).with_suffix("").parts[0], SUBJECT)
    for name in imports(path):
        top, *rest = name.split(".")
        if top == "xcanon":
            assert LAYERS.get(rest[0] if rest else "__init__", SUBJECT) <= layer, name
        assert layer == 0 or top not in ARRAY_LIBRARIES or (path.stem, top) == ("nn", "torch"), name
        assert top not in ("tests", "backends", "benchmarks"), name


def path_of(name):
    """The parts of the path to the source file that a dotted name is, or comes from."""
    place = PACKAGE.parent.joinpath(*name.split("."))
    files = [
        one / "__init__.py" if one.is_dir() else one.with_suffix(".py")
        for one in (place, place.parent)
    ]
    return next(file for file in files if file.is_file()).relative_to(PACKAGE.parent).parts


@cache
def imports_by_folder():
    """For each folder, which of its files and subpackages import from which others."""
    graphs = defaultdict(lambda: defaultdict(set))
    for path in SOURCES:
        own = path.relative_to(PACKAGE.parent).parts
        for other in {path_of(name) for name in imports(path) if name.startswith("xcanon.")} - {
            own
        }:
            depth = next(at for at in range(len(own)) if own[at] != other[at])
            graphs["/".join(own[:depth])][own[depth]].add(other[depth])
    return graphs


@pytest.mark.parametrize(
    "folder", sorted({path.parent.relative_to(PACKAGE.parent).as_posix() for path in SOURCES})
)
def test_there_is_no_cycle_of_imports(folder):
    """A cycle of modules would be one among the entries of the nearest folder that holds them all.

    Imports inside functions, by `import_module` and for a type checker count too.
    """
    graphs = imports_by_folder()
    assert "_core" in graphs["xcanon"]["_geometry"]
    TopologicalSorter(graphs[folder]).prepare()  # raises an error that lists the cycle


def test_all_lists_the_public_names():
    public = {name for name in vars(xc) if not name.startswith("_")}
    assert len(set(xc.__all__)) == len(xc.__all__)
    assert public - {"estimators", "migrate", "nn", "plot"} == set(xc.__all__)


@pytest.mark.parametrize("name", xc.__all__)
def test_public_names_are_documented(name):
    value = getattr(xc, name)
    assert value.__doc__
    if inspect.isclass(value):
        members = [item for key, item in vars(value).items() if not key.startswith("_")]
        for member in members:
            assert not (callable(member) or isinstance(member, property)) or inspect.getdoc(member)


@pytest.mark.parametrize("module", [xc, xc.laws], ids=lambda module: module.__name__)
def test_exported_functions_enter_the_device_and_settings_of_their_call(module):
    functions = [item for item in exported(module) if inspect.isfunction(item)]
    wrapper, traced = (wrap(lambda: None).__code__ for wrap in (public, traceable))
    functions = [item.__wrapped__ if item.__code__ is traced else item for item in functions]
    assert [item.__name__ for item in functions if item.__code__ is not wrapper] == []


def exported(module):
    return [getattr(module, name) for name in module.__all__]


def functions_and_methods(module):
    for item in exported(module):
        if inspect.isfunction(item):
            yield item
        elif inspect.isclass(item):
            for name, method in inspect.getmembers(item, inspect.isroutine):
                if name[0] != "_" and (getattr(method, "__module__", "") or "").startswith(
                    "xcanon"
                ):
                    yield method


@pytest.mark.parametrize("name", ["xcanon", "xcanon.laws", "xcanon.estimators", "xcanon.plot"])
def test_functions_and_methods_have_parameters_returns_and_examples(name):
    lacking = {}
    for function in functions_and_methods(importlib.import_module(name)):
        wanted, signature = {"Examples"}, inspect.signature(function)
        if signature.return_annotation not in (None, "None"):
            wanted.add("Returns")
        if signature.parameters.keys() - {"self"}:
            wanted.add("Parameters")
        if missing := wanted - set(
            re.findall(r"^(\w+)\n-+$", inspect.getdoc(function) or "", re.M)
        ):
            lacking[function.__qualname__] = sorted(missing)
    assert lacking == {}


def test_importing_and_a_small_job_load_no_extra():
    script = (
        "import sys, xcanon as xc; xc.canonical_form([[0.0], [1.0], [5.0]]); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=PACKAGE.parent)
    extras = ARRAY_LIBRARIES - {"array_api_compat"} | {"matplotlib", "pandas", "polars", "sklearn"}
    assert "xcanon" in loaded.split()
    assert not extras & set(loaded.split())


def test_each_subject_that_runs_on_jax_has_a_sample_in_make_test():
    folders = {path.parent for path in Path(__file__).parent.glob("*/test_*.py")}
    folders |= {path.parents[1] for path in Path(__file__).parent.glob("*/*/test_*.py")}
    lacking = {
        folder.name
        for folder in folders
        if not any("mark.jit_sample" in path.read_text("utf-8") for path in folder.rglob("*.py"))
    }
    assert lacking == {"estimators"}
