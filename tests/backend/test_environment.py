"""Results that must not depend on the process: precision settings, caches, the order of imports."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xcanon as xc
from tests.inputs.test_tables import CALLS, GROUPS, arguments

ROOT = Path(xc.__file__).parent.parent


def on_library(xp):
    given = vars(arguments())
    sent = {k: xp.array(v) for k, v in given.items() if k not in ("g", "sets")}
    return SimpleNamespace(**given | sent)


RECORDS = {
    "whitener": lambda a: xc.fit(a.x),
    "unwhiten": lambda a: xc.fit(a.x).unwhiten(a.new),
    "populations": lambda a: xc.PopulationClassifier.from_samples(a.x, GROUPS, design=a.y[:3]),
    "permutations": lambda a: xc.manova(a.x, a.g, n_resamples=19, rng=0),
    "rebuilt": lambda a: xc.form_from_distances(xc.squared_distances(a.x), 4),
    "sample_forms": lambda a: xc.laws.sample_forms(6, 2, rng=0, like=a.x),
}


def arrays_of(result):
    """The result itself, or its public fields and properties."""
    if hasattr(result, "shape"):
        return [result]
    members = (getattr(result, name) for name in dir(result) if not name.startswith("_"))
    return [member for member in members if hasattr(member, "shape")]


def on_host(array):
    return array.numpy(force=True) if hasattr(array, "numpy") else np.asarray(array)


@contextmanager
def mixed_precision(device):
    import torch

    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device):
            yield
            assert torch.is_autocast_enabled(device)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.only("torch-float32")
@pytest.mark.parametrize("name", CALLS | RECORDS)
def test_mixed_precision_in_pytorch_changes_no_bit(xp, name):
    call, given = (CALLS | RECORDS)[name], on_library(xp)
    with mixed_precision(xp.device):
        found = arrays_of(call(given))
    for ours, expected in zip(found, arrays_of(call(given)), strict=True):
        assert_array_equal(on_host(ours), on_host(expected), strict=True)


@pytest.mark.only("torch-float32")
def test_large_products_keep_full_precision_in_pytorch(xp):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 64)) @ (np.eye(64) + rng.normal(size=(64, 64)) / 16)
    with mixed_precision(xp.device):
        z = xp(xc.whiten, x)
    assert_allclose(np.cov(z.T), np.eye(64), atol=xp.floor)


@pytest.mark.only("torch-float32")
def test_integers_are_not_read_in_a_default_of_half_precision(xp):
    import torch

    torch.set_default_dtype(torch.bfloat16)
    assert_array_equal(xp(xc.center, np.array([[0], [1001], [2002]])), [[-1001], [0], [1001]])


@pytest.mark.only("jit-float32")
@pytest.mark.jit_sample("float32")
def test_no_product_takes_a_lowered_precision_from_jax(xp):
    import jax

    def fit_and_apply(x):
        whitener = xc.fit(x)
        return whitener.unwhiten(whitener.whiten(x)).sum() + whitener.covariance.sum()

    with jax.default_matmul_precision("bfloat16"):
        program = jax.jit(jax.grad(fit_and_apply)).lower(np.ones((40, 9), np.float32)).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST, HIGHEST" in line for line in products)


def test_records_from_before_jax_was_imported_pass_into_jit():
    pytest.importorskip("jax")
    script = """
import importlib.util, pickle, sys
import xcanon as xc
records = pickle.load(sys.stdin.buffer), xc.fit([[0.0], [4.0]])
assert importlib.util.find_spec("jax").loader.is_package("jax") and "jax" not in sys.modules
import jax
print(*jax.jit(lambda a, b: a.mean + b.mean)(*records), type(jax.__spec__.loader).__name__)
"""
    stored = pickle.dumps(xc.fit([[0.0], [2.0]]))
    printed = subprocess.check_output([sys.executable, "-c", script], input=stored, cwd=ROOT)
    assert printed.split() == [b"3.0", b"SourceFileLoader"]


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Defines a small kernel afresh, as a new process would, with its cache under `tmp_path`."""
    numba = pytest.importorskip("numba")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    source = tmp_path / "doubling.py"
    source.write_text(
        "from xcanon._backend.numpy.numba.compiling import kernel\n"
        "@kernel\ndef double(x):\n    return 2 * x\n"
    )

    def define():
        spec = spec_from_file_location("doubling", source)
        monkeypatch.setitem(sys.modules, "doubling", module := module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.double

    return define


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_cache_file_is_replaced(new_kernel, tmp_path, suffix, share):
    assert new_kernel()(4) == 8
    (cached,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(cached, int(share * cached.stat().st_size))
    for hits in (0, 1):
        double = new_kernel()
        assert double(4) == 8 and sum(double.stats.cache_hits.values()) == hits


@pytest.mark.parametrize("from_the_start", [True, False])
def test_kernels_need_no_writable_folder(new_kernel, tmp_path, monkeypatch, from_the_start):
    # A file in the place of a folder stops even a superuser.
    blocked, double = tmp_path / "__pycache__", None if from_the_start else new_kernel()
    if blocked.exists():
        blocked.rename(tmp_path / "moved")
    blocked.touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(blocked))
    assert (double or new_kernel())(4) == 8
