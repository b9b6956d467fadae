"""Compiles CUDA kernels for a named architecture. No GPU is needed."""


def compile_kernels(program, dtype, width, architecture):
    return compile_source(program.source(dtype, width), architecture)


def compile_source(source, architecture):
    """The size of the machine code. Fails with the compiler's log."""
    from cuda.bindings import nvrtc

    from xcanon._backend.cupy.cuda.runtime import OPTIONS

    options = [option.encode() for option in (*OPTIONS, "-ftz=true", f"-arch={architecture}")]
    _, unit = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(unit)[1]
    nvrtc.nvrtcGetProgramLog(unit, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    size = nvrtc.nvrtcGetCUBINSize(unit)[1]
    nvrtc.nvrtcDestroyProgram(unit)
    return size
