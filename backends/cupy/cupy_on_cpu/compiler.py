"""g++ in place of NVRTC."""

import ctypes
import re
from functools import cache
from pathlib import Path

import cupy
from cupy.cuda import compiler, function

from . import kernels
from .counts import count
from .toolchain import CACHE, NATIVE, CompilerError, cached, digest, gxx

_HEADERS = Path(cupy.__file__).parent / "_core" / "include"
_COMMON = (
    *("-std=c++17", "-w", "-pipe", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-strict-aliasing"),
    "-fno-zero-initialized-in-bss",  # leaves .bss to the shared memory: see native/cuda.h
)
# CuPy generates thousands of kernels and runs each briefly, so compiling is what takes the time.
_GENERATED = (
    *_COMMON,
    *("-O0", "-fpermissive", f"-I{_HEADERS}"),
    *(f"-I{_HEADERS}/cupy/_cccl/{name}" for name in ("thrust", "libcudacxx", "cub")),
)
# Raw kernels are the code under test. They fuse multiplications and additions as NVRTC's do.
_FMA = ("-mfma",) if " fma " in Path("/proc/cpuinfo").read_text() else ()
_RAW = (
    *_COMMON,
    *("-O1", "-fexpensive-optimizations", "-ffp-contract=fast", "-fno-math-errno", *_FMA),
    *("-fsanitize=bounds,alignment", "-fno-sanitize-recover=all"),
)
_NVRTC_MACROS = ("-D__CUDACC__", "-D__CUDACC_RTC__", "-D__CUDA_ARCH__=900")
_PRECOMPILED = r"#include [<\"]cupy/(complex.cuh|carray.cuh|atomics.cuh|math_constants.h)[>\"]"


@cache
def _prelude(header, flags):
    """The options that include a header of native/, precompiled."""
    name = f"{digest(flags)}-{header}"
    cached(f"{name}.gch", *flags, "-x", "c++-header", NATIVE / header)
    return "-include", CACHE / name


def _preprocess(source, options):
    """Expand macros, which may hide the kernels' names, and includes, which the cache must see."""
    flags = [option for option in options if option.startswith(("-D", "-U", "-I"))]
    flags += [*_NVRTC_MACROS, "-D__launch_bounds__(...)=", "-nostdinc"]
    return gxx("-E", "-P", "-std=c++17", *flags, "-x", "c++", "-", source=source)


def _flushes(source):
    """CuPy's kernels flush subnormal float32 numbers to zero. A CPU flushes both types or none."""
    uses = lambda name: re.search(rf"typedef {name} |using \w+ = {name};|<{name},", source)  # noqa: E731
    return bool(uses("float") and not uses("double"))


def _build(source, options, templates):
    raw = not re.search(_PRECOMPILED, source)
    source = _preprocess(source, options) if raw else re.sub(_PRECOMPILED, "", source)
    source = re.sub(
        r"extern\s+__shared__\s+(?:\w+\(\w+\)\s+)?([\w\s:]+?)\s+(\w+)\s*\[\s*\]",
        r"\1* const \2 = (\1*)emu_dynamic_shared",
        source,
    )
    names = set(re.findall(r"__global__\s+void\s+(\w+)\s*\(", source))
    names -= {"__launch_bounds__", *re.findall(r">\s*__global__\s+void\s+(\w+)", source)}
    entries = {name: name for name in sorted(names)} | templates
    source += "".join(f"\nEMU_ENTRY({name}, {kernel})" for kernel, name in entries.items())
    header, flags = ("cuda.h", _RAW) if raw else ("cupy.h", _GENERATED)
    path = cached(
        f"{digest(source, flags)}.so",
        *(*flags, *_prelude(header, flags), "-shared", "-nostdlib", "-x", "c++", "-"),
        source=source,
    )
    has_barriers = b"emu_sync" in path.read_bytes()
    return kernels.Module(ctypes.CDLL(str(path)), raw, has_barriers, _flushes(source))


def _compile_module(source, options=(), *, name_expressions=None, **_):
    count["compile"] += 1
    templates = {kernel: f"instance{i}" for i, kernel in enumerate(name_expressions or ())}
    try:
        built = _build(source, options, templates)
    except CompilerError as error:
        raise compiler.CompileException(str(error)[:4000], source, "kernel", options) from None
    module = function.Module()
    module.load(kernels.load(built))
    module._set_mapping(templates)
    return module


def install():
    compiler._compile_module_with_cache = _compile_module
