"""The array libraries under test, behind one interface: NumPy arrays in, NumPy arrays out."""

import contextlib
import importlib.util
import os
from functools import partial

import array_api_compat as compat
import numpy as np

REQUESTED = [name for name in os.environ.get("XCANON_TEST_LIBRARIES", "").split(",") if name]
"""Libraries to test instead of all that are present. One that is missing then fails."""


class Library:
    """A library and a precision."""

    name = "numpy"
    traced = False  # if so, checks on values give NaN instead of errors, and nothing warns
    is_jax = False

    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        self.eps = float(np.finfo(dtype).eps)
        self.double = self.dtype == np.float64
        self.floor = 1e-12 if self.double else 5e-5  # of the accuracy promise

    @staticmethod
    def missing():
        """Why this library cannot be tested here, or None."""

    def context(self):
        return contextlib.nullcontext()

    def stored(self, value):
        """What this precision makes of `value`, as float64 for computing the expected answer."""
        return np.asarray(value).astype(self.dtype).astype(np.float64)

    def array(self, value):
        """`value` on the library and device; floats are rounded to this precision."""
        value = np.asarray(value)
        return self.send(value.astype(self.dtype) if value.dtype.kind == "f" else value)

    def send(self, value):
        value = value.copy()
        value.flags.writeable = False  # so that a change to an input fails
        return value

    def fetch(self, array):
        assert isinstance(array, np.ndarray | np.generic)
        return np.asarray(array)

    def host(self, result):
        """Arrays, also within tuples, as NumPy, after checking library, device and precision."""
        if isinstance(result, tuple | list):
            return tuple(self.host(item) for item in result)
        if result is None:
            return None
        value = self.fetch(result)
        assert value.dtype.kind != "f" or value.dtype == self.dtype, value.dtype
        return value

    def prepare(self, function):
        return function

    def __call__(self, function, *arguments, **options):
        """Call `function`. NumPy arrays among the arguments are sent to the library, and traced."""
        given = {**dict(enumerate(arguments)), **options}
        arrays = {str(k): self.array(v) for k, v in given.items() if isinstance(v, np.ndarray)}
        fixed = {str(k): v for k, v in given.items() if not isinstance(v, np.ndarray)}
        return self.host(self.prepare(partial(_call, function, fixed))(arrays))


def _call(function, fixed, arrays):
    given = {**fixed, **arrays}
    positions = sorted((key for key in given if key.isdigit()), key=int)
    return function(*[given.pop(key) for key in positions], **given)


class Strict(Library):
    name = "strict"

    @staticmethod
    def missing():
        return _not_installed("array_api_strict")

    def send(self, value):
        import array_api_strict as strict

        return strict.asarray(value, device=strict.Device("device1"))

    def fetch(self, array):
        import array_api_strict as strict

        assert array.device == strict.Device("device1")
        return np.from_dlpack(array.to_device(strict.Device("CPU_DEVICE")))


class Jax(Library):
    """Float32 runs as JAX does by default, with no 64-bit types at all."""

    name = "jax"
    is_jax = True

    @staticmethod
    def missing():
        return _not_installed("jax")

    @contextlib.contextmanager
    def context(self):
        import jax

        with jax.enable_x64(self.double):
            yield

    def send(self, value):
        import jax

        return jax.numpy.asarray(value)

    def fetch(self, array):
        assert compat.is_jax_array(array)
        return np.asarray(array)


class Jit(Jax):
    """Compiling is slow, so calls with one function, shape and plain options share a program."""

    name = "jit"
    traced = True
    _compiled = {}  # noqa: RUF012

    def prepare(self, function):
        import jax

        inner, fixed = function.args
        if not all(isinstance(value, str | int | float | None) for value in fixed.values()):
            return jax.jit(function)
        return self._compiled.setdefault((inner, repr(sorted(fixed.items()))), jax.jit(function))


class Torch(Library):
    """On a GPU if there is one. PyTorch's default device stays the CPU, as it does for users."""

    name = "torch"

    @staticmethod
    def missing():
        return _not_installed("torch")

    @property
    def device(self):
        import torch

        return "cuda" if torch.cuda.is_available() else "cpu"

    @contextlib.contextmanager
    def context(self):
        import torch

        before = torch.get_default_dtype()
        torch.set_default_dtype(getattr(torch, self.dtype.name))
        yield
        torch.set_default_dtype(before)

    def send(self, value):
        import torch

        return torch.asarray(value.copy(), device=self.device)

    def fetch(self, array):
        assert array.device.type == self.device
        return array.cpu().numpy()


class Cupy(Library):
    """On a GPU, or on the emulator in backends/cupy."""

    name = "cupy"

    @staticmethod
    def missing():
        if reason := _not_installed("cupy"):
            return reason
        import cupy

        try:
            return None if cupy.cuda.is_available() else "there is no GPU"
        except RuntimeError as error:
            return f"CUDA does not work: {error}"

    def send(self, value):
        import cupy

        return cupy.asarray(value)

    def fetch(self, array):
        return array.get()


def _not_installed(module):
    return None if importlib.util.find_spec(module) else f"{module} is not installed"


LIBRARIES = {kind.name: kind for kind in (Library, Strict, Jax, Jit, Torch, Cupy)}

UNCOMPILED = ("numpy", "strict", "torch", "cupy")
"""The libraries on which a new shape costs nothing."""
