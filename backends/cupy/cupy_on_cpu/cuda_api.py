"""The CUDA runtime and driver, on the host.

CuPy's Cython modules call them through the C pointers that two modules export in `__pyx_capi__`.
Those are replaced before any other module has read them.
"""

import ctypes
import os
from ctypes import c_int, c_ssize_t, c_void_p, py_object

from cuda import pathfinder
from cupy_backends.cuda.api import driver, runtime

from . import counts, kernels
from .toolchain import native

CUDA_VERSION = 12090
COMPUTE_CAPABILITY_MAJOR = 75  # an attribute that CuPy gives no public name
DEVICES = 2
MEMORY = 2**33
ATTRIBUTES = {  # of an H100
    "MaxThreadsPerBlock": 1024,
    "MaxBlockDimX": 1024,
    "MaxBlockDimY": 1024,
    "MaxBlockDimZ": 64,
    "MaxGridDimX": 2**31 - 1,
    "MaxGridDimY": 65535,
    "MaxGridDimZ": 65535,
    "MaxSharedMemoryPerBlock": kernels.SHARED_MEMORY,
    "MaxSharedMemoryPerBlockOptin": kernels.SHARED_MEMORY,
    "WarpSize": 32,
    "MultiProcessorCount": 132,
    "MaxThreadsPerMultiProcessor": 2048,
}
PROPERTIES = {
    "name": b"CPU emulator",
    "totalGlobalMem": MEMORY,
    "warpSize": 32,
    "multiProcessorCount": 132,
    "major": 9,
    "minor": 0,
}

_python = ctypes.PyDLL(None)
_python.PyCapsule_GetName.restype, _python.PyCapsule_GetName.argtypes = c_void_p, [py_object]
_python.PyCapsule_New.restype, _python.PyCapsule_New.argtypes = py_object, [c_void_p] * 3


def _immortal(value):
    """CuPy still calls CUDA while the interpreter shuts down."""
    _python.Py_IncRef(py_object(value))
    return value


def _export(module, name, pointer):
    signature = _python.PyCapsule_GetName(_immortal(module.__pyx_capi__[name]))
    module.__pyx_capi__[name] = _python.PyCapsule_New(pointer, signature, None)


def _by_python(module, name, result, arguments, function):
    callback = _immortal(ctypes.PYFUNCTYPE(result, *arguments)(function))
    _export(module, name, ctypes.cast(callback, c_void_p))
    setattr(module, name, function)


def _by_native(module, names, symbol, result, arguments=()):
    function = ctypes.PYFUNCTYPE(result, *arguments)((symbol, native))
    for name in names.split():
        _export(module, name, ctypes.cast(function, c_void_p))
        setattr(module, name, lambda *given: function(*given[: len(arguments)]))


def _copy(target, source, size, kind, blocking=False):
    ctypes.memmove(target, source, size)
    direction = {runtime.memcpyHostToDevice: "h2d", runtime.memcpyDeviceToHost: "d2h"}
    counts.copied(direction.get(kind, "d2d"), size, blocking)


def _copy_to_peer(target, _target_device, source, _source_device, size, _stream=0):
    _copy(target, source, size, runtime.memcpyDeviceToDevice)


def _fill(target, byte, size, _stream=0):
    ctypes.memset(target, byte, size)
    counts.launched()


def _constant(value):
    return lambda *_: value


def _install_runtime():
    size = pointer = c_ssize_t
    attributes = {getattr(runtime, f"cudaDevAttr{name}"): v for name, v in ATTRIBUTES.items()}
    attributes[COMPUTE_CAPABILITY_MAJOR] = PROPERTIES["major"]
    copy, peer = [pointer, pointer, size, c_int], [pointer, c_int, pointer, c_int, size]
    for row in [
        ("getDeviceCount", c_int, [], _constant(DEVICES)),
        ("getDeviceProperties", py_object, [], lambda *_: dict(PROPERTIES)),
        ("deviceGetAttribute", c_int, [c_int], lambda which, *_: attributes.get(which, 0)),
        ("runtimeGetVersion", c_int, [], _constant(CUDA_VERSION)),
        ("driverGetVersion", c_int, [], _constant(CUDA_VERSION)),
        ("memGetInfo", py_object, [], _constant((MEMORY, MEMORY))),
        ("eventQuery", py_object, [], _constant(0)),
        ("streamQuery", py_object, [], _constant(0)),
        ("memcpy", py_object, copy, lambda *given: _copy(*given, blocking=True)),
        ("memcpyAsync", py_object, copy, lambda *given: _copy(*given[:4])),
        ("memcpyPeer", py_object, peer, _copy_to_peer),
        ("memcpyPeerAsync", py_object, peer, _copy_to_peer),
        ("memset", py_object, [pointer, c_int, size], _fill),
        ("memsetAsync", py_object, [pointer, c_int, size], _fill),
    ]:
        _by_python(runtime, *row)
    for name in ("deviceSynchronize", "streamSynchronize", "eventSynchronize"):
        _by_python(runtime, name, py_object, [], lambda *_: counts.synchronised())
    for row in [
        ("getDevice", "emu_get_device", c_int),
        ("setDevice", "emu_set_device", py_object, [c_int]),
        ("malloc hostAlloc", "emu_malloc", pointer, [size]),
        ("free freeHost", "emu_free", py_object, [pointer]),
        ("deviceCanAccessPeer streamIsCapturing pointerGetMemoryType", "emu_zero", c_int),
        ("eventCreate eventCreateWithFlags", "emu_handle", pointer),
        ("streamCreate streamCreateWithFlags streamCreateWithPriority", "emu_handle", pointer),
        ("eventRecord eventDestroy streamWaitEvent streamDestroy", "emu_none", py_object),
        ("_ensure_context", "emu_none", py_object),
    ]:
        _by_native(runtime, *row)


def _install_driver():
    _by_python(driver, "moduleLoadData", c_ssize_t, [py_object], int)  # see kernels.load
    _by_native(driver, "moduleUnload", "emu_none", py_object)
    # These two can fail, and an exception cannot leave a ctypes callback.
    native.emu_set_handlers(py_object(kernels.find), py_object(kernels.launch))
    _export(driver, "moduleGetFunction", ctypes.cast(native.emu_get_function, c_void_p))
    _export(driver, "launchKernel", ctypes.cast(native.emu_launch_kernel, c_void_p))


def install():
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB needs a real device
    _install_runtime()
    _install_driver()
    # NVRTC needs no device, so it stays available to those who call it themselves.
    load = pathfinder.load_nvidia_dynamic_lib
    pathfinder.load_nvidia_dynamic_lib = lambda name: load(name) if name == "nvrtc" else None
