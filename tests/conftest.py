"""The `xp` fixture, which is every array library in both precisions, and which tests run when."""

import gc
import hashlib
import itertools
import os
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

from tests.support import optional
from tests.support.libraries import LIBRARIES, REQUESTED
from xcanon._backend import HOST

# Compiling dominates the tests on JAX, and their arrays are too small to repay optimised code.
# `make gpu` overrides this, so that it runs the programs that users get.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

QUICK_CASES = 2
"""The cases of each test function that `--quick` runs."""


def pytest_addoption(parser, pluginmanager):
    parser.addoption(
        "--quick", action="store_true", help="a few cases of each test, on NumPy alone"
    )
    if not pluginmanager.hasplugin("timeout"):
        parser.addini("timeout", "has no effect without pytest-timeout")


def pytest_configure(config):
    config.pluginmanager.register(optional)
    if config.getoption("quick"):
        optional.hide("array_api_strict", "cupy", "dask", "distributed", "jax", "numba", "torch")
        HOST.has_numba = False
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")
    config.addinivalue_line(
        "markers",
        "only(*names): narrow `xp` to these libraries, precisions or 'library-precision's",
    )
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")
    config.addinivalue_line(
        "markers",
        "jit_sample(precision): `make test` runs this test under `jit`, in that precision",
    )
    config.addinivalue_line("markers", "every_case: `make test-quick` leaves out none of its cases")


@cache
def _offered():
    """A missing library is skipped once, in backend/test_libraries.py, unless it was requested."""
    return [name for name, kind in LIBRARIES.items() if name in REQUESTED or not kind.missing()]


def pytest_generate_tests(metafunc):
    if "xp" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("only")
    wanted = set(marker.args if marker else ())
    precisions = wanted & {"float32", "float64"}
    cases = [
        f"{name}-{dtype}"
        for name in _offered()
        for dtype in sorted(precisions or ("float32", "float64"))
        if wanted == precisions or wanted & {name, f"{name}-{dtype}"}
    ]
    metafunc.parametrize("xp", cases, indirect=True)


def _is_wanted(item):
    if "xp" not in getattr(item, "fixturenames", ()):
        return not REQUESTED
    case = item.callspec.params["xp"]  # no string if none of the test's libraries is here
    return isinstance(case, str) and (not REQUESTED or case.partition("-")[0] in REQUESTED)


def _waits_for_jax(item):
    """JAX spends its time compiling, so `make test` takes only the tests marked as its sample."""
    case = item.callspec.params["xp"] if "xp" in getattr(item, "fixturenames", ()) else ""
    sample = item.get_closest_marker("jit_sample")
    return case.startswith(("jax", "jit")) and not (sample and case == f"jit-{sample.args[0]}")


def _few_cases_of_each(items):
    """Cases are chosen by a hash of their names, so that their order does not matter."""
    by_function, chosen = defaultdict(list), set()
    for item in items:
        if not item.get_closest_marker("slow"):
            by_function[item.nodeid.partition("[")[0]].append(item)
    for cases in by_function.values():
        cases.sort(key=lambda item: hashlib.sha256(item.nodeid.encode()).digest())
        chosen.update(cases if cases[0].get_closest_marker("every_case") else cases[:QUICK_CASES])
    return [item for item in items if item in chosen]


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    """With libraries requested, run only what tests them. `make gpu` asks for shares of those."""
    items[:] = filter(_is_wanted, items)
    for item in filter(_waits_for_jax, items):
        item.add_marker(pytest.mark.slow)
    if config.getoption("quick"):
        items[:] = _few_cases_of_each(items)
    share, shares = map(int, os.environ.get("XCANON_TEST_SHARE", "0/1").split("/"))
    # Neighbours differ in precision, so a plain stride would give a share only one of the two.
    items[:] = [item for at, item in enumerate(items) if at // 2 % shares == share]


@pytest.fixture
def xp(request):
    name, dtype = request.param.split("-")
    if reason := LIBRARIES[name].missing():
        pytest.fail(reason)
    library = LIBRARIES[name](dtype)
    with library.context():
        yield library


@pytest.fixture
def no_kernels(monkeypatch):
    """Numba takes seconds to compile, and its kernels have tests of their own."""
    monkeypatch.setattr(HOST, "has_numba", False)


_tests_run = itertools.count(1)


@pytest.fixture(autouse=True)
def _bounded_jax_caches():
    """Each compiled program holds memory maps, of which Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    due = next(_tests_run) % 10 == 0 and "jax" in sys.modules and maps.exists()
    if due and maps.read_bytes().count(b"\n") > 30_000:
        sys.modules["jax"].clear_caches()
        gc.collect()
