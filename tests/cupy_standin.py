"""A stand-in for CuPy on the CPU, to drive `CupyBackend` where there is no GPU.

It computes with NumPy and fails as CuPy does: its arrays neither become nor meet NumPy arrays
unasked, a failed factorisation gives finite garbage in silence, and `solve` does not broadcast.
"""

import contextlib
import operator
from functools import partial
from types import ModuleType
from unittest import mock

import array_api_compat as compat
import array_api_compat.numpy as host
import numpy as np


class Device(contextlib.nullcontext):
    def __repr__(self):
        return "<CUDA Device 0>"


DEVICE = Device()


class Array:
    __array_ufunc__ = None
    __hash__ = None
    device = DEVICE

    def __init__(self, values):
        self._values = np.asarray(values)

    def __array_namespace__(self, api_version=None):
        return namespace

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def get(self):
        return self._values.copy()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._values, name)
        return partial(_on_device, member) if callable(member) else _wrap(member)

    def __getitem__(self, index):
        return Array(self._values[_unwrap(index, from_host=True)])

    def __setitem__(self, index, value):
        self._values[_unwrap(index, from_host=True)] = _unwrap(value)

    def __iter__(self):
        return map(Array, self._values)

    def __repr__(self):
        return repr(self._values)


def _wrap(value):
    if isinstance(value, np.ndarray | np.generic):  # CuPy has no scalars
        return Array(value)
    if isinstance(value, tuple | list):
        items = [_wrap(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _unwrap(value, from_host=False):
    if isinstance(value, np.ndarray) and not from_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        items = [_unwrap(item, from_host) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if value is DEVICE:
        return "cpu"
    return value._values if isinstance(value, Array) else value


def _on_device(function, *arguments, **options):
    options = {name: _unwrap(value) for name, value in options.items()}
    with np.errstate(all="ignore"):
        return _wrap(function(*_unwrap(arguments), **options))


def _define(name, function):
    setattr(Array, f"__{name}__", lambda *operands: _on_device(function, *operands))


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
):
    _function = getattr(operator, f"__{_name}__")
    _define(_name, _function)
    _define(f"r{_name}", lambda left, right, function=_function: function(right, left))
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"))
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert", "index"):
    _define(_name, getattr(operator, _name))
for _function in (bool, int, float, len):
    _define(_function.__name__, _function)


def _asarray(value, /, *, dtype=None, device=None, copy=None):
    values = _unwrap(value, from_host=True)
    if np.asarray(values).dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {np.asarray(values).dtype}")
    return Array(np.array(values, dtype, copy=copy if isinstance(value, Array) else True))


def _finite(array):
    return np.nan_to_num(array, nan=1.0, posinf=1.0, neginf=1.0)


def _cholesky(gram):
    """In the matrix's own precision. From a failed pivot on, the entries stay as they were."""
    work = np.tril(gram)
    going = np.ones(gram.shape[:-2], bool)
    for j in range(gram.shape[-1]):
        column = work[..., j:, j] - (work[..., j:, :j] @ work[..., j, :j, None])[..., 0]
        going = going & (column[..., 0] > 0)
        column = column / np.sqrt(column[..., :1])
        work[..., j:, j] = np.where(going[..., None], column, work[..., j:, j])
    return _finite(work)


def _inv(matrix):
    return _finite(np.linalg._umath_linalg.inv(matrix))


def _solve(matrix, right):
    if matrix.shape[:-2] != right.shape[:-2]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    return _inv(matrix) @ right


def _unchecked(function):
    return lambda matrix, **options: function(_finite(matrix), **options)


class Namespace(ModuleType):
    """The functions of `source`, or those that replace them, on arrays of the stand-in."""

    def __init__(self, name, source, **replaced):
        super().__init__(name)
        self._source, self._replaced = source, replaced

    def __getattr__(self, name):
        member = self._replaced.get(name) or getattr(self._source, name)
        if callable(member) and not isinstance(member, type):
            member = partial(_on_device, member)
        setattr(self, name, member)
        return member


namespace = Namespace("cupy", host)
namespace.asarray = _asarray
namespace.finfo, namespace.iinfo = np.finfo, np.iinfo
namespace.linalg = Namespace(
    "cupy.linalg",
    host.linalg,
    cholesky=_cholesky,
    inv=_inv,
    solve=_solve,
    **{name: _unchecked(getattr(host.linalg, name)) for name in ("svd", "svdvals", "eigh")},
)


@contextlib.contextmanager
def taken_for_cupy():
    """Have xcanon give these arrays its CuPy back end, with SciPy in place of CuPy's copy of it."""
    from xcanon._backend import Backend
    from xcanon._backend.cupy_backend import CupyBackend

    with (
        mock.patch.object(compat, "is_cupy_array", lambda value: isinstance(value, Array)),
        mock.patch.object(CupyBackend, "special", Backend.special),
    ):
        yield
