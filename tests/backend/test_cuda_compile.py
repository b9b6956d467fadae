"""NVRTC compiles every variant of every kernel, for an old card and a new one. No GPU is needed."""

import importlib
from importlib.resources import files

import pytest

from tests.support.nvrtc import compile_kernels

pytestmark = pytest.mark.only("cupy")

FOLDER = files("xcanon._backend") / "cupy" / "cuda"
NAMES = sorted(path.name[:-3] for path in FOLDER.iterdir() if path.name.endswith(".cu"))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", NAMES)
def test_nvrtc_compiles_it(xp, name, architecture):
    pytest.importorskip("cuda.bindings.nvrtc")
    program = importlib.import_module(f"xcanon._backend.cupy.cuda.{name}").PROGRAM
    for width in program.widths:
        assert compile_kernels(program, xp.dtype, width, architecture) > 0
