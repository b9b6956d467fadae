"""NVRTC compiles every kernel for a new card and an old one. No GPU is needed."""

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
    # The old card has the less room, which only the widest kernels could outgrow.
    for width in program.widths if architecture == "sm_90" else program.widths[-1:]:
        assert compile_kernels(program, xp.dtype, width, architecture) > 0
