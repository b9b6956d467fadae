"""NVRTC compiles every variant of every kernel, for an old card and a new one. No GPU is needed."""

import importlib
from importlib.resources import files

import pytest

pytestmark = pytest.mark.only("cupy")

FOLDER = files("xcanon._backend") / "cupy" / "cuda"
NAMES = sorted(path.name[:-3] for path in FOLDER.iterdir() if path.name.endswith(".cu"))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", NAMES)
def test_nvrtc_compiles_it(xp, name, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

    from xcanon._backend.cupy.cuda.runtime import OPTIONS

    program = importlib.import_module(f"xcanon._backend.cupy.cuda.{name}").PROGRAM
    options = [option.encode() for option in (*OPTIONS, "-ftz=true", f"-arch={architecture}")]
    for width in program.widths:
        source = program.source(xp.dtype, width).encode()
        _, unit = nvrtc.nvrtcCreateProgram(source, program.file.encode(), 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(unit)[1]
        nvrtc.nvrtcGetProgramLog(unit, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        assert nvrtc.nvrtcGetCUBINSize(unit)[1] > 0
        nvrtc.nvrtcDestroyProgram(unit)
