"""`Backend.jit` for CuPy: record a call as it runs, and replay later ones with fewer launches.

Most launches of a statistic are elementwise operations on small arrays. The first call with given
shapes and options runs as usual, on arrays that note what is done to them. From the second on,
fusion.py runs each chain of those operations as one kernel.

A record assumes that `Backend.any` finds no flag. A replay checks the flags at its end, and if one
is set the function runs as usual. So it does if it needs any other value on the host.
"""

import operator
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

import cupy
import numpy as np

from ..base import Backend
from ..trees import Array, Tree, leaves
from .cuda.runtime import passes_probe
from .fusion import C_TYPES, Plan
from .steps import Step, Value, instances, replaced

# Elementwise functions in C, by their names in the standard. Operands have a common type.
_OF_FLOATS = {
    **{name: name + "({0})" for name in ("sqrt", "log", "log1p", "exp", "expm1", "floor", "ceil")},
    **{name: name + "({0})" for name in ("isfinite", "isinf", "isnan")},
    "abs": "fabs({0})",
    "divide": "{0} / {1}",
    "pow": "{1} == 2 ? {0} * {0} : pow({0}, {1})",
}
_OF_FLAGS = {"bitwise_and": "{0} && {1}", "bitwise_or": "{0} || {1}", "bitwise_invert": "!{0}"}
_OF_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
}
_FORMULAS = {"f": _OF_ANY | _OF_FLOATS, "i": _OF_ANY, "b": _OF_ANY | _OF_FLAGS}
_VIEWS = ("broadcast_to", "expand_dims", "flip", "moveaxis", "permute_dims", "diagonal")
_FILLED = {"zeros_like": 0, "ones_like": 1}
_NUMBERS = (bool, int, float, np.generic)
_PLAIN = (*_NUMBERS, str, np.ndarray)

_RECORD_EVERY = 32
"""A record may fail for its data alone, so it is tried again after this many calls."""


class Recorded:
    """An array, and its place in a record."""

    __array_ufunc__ = None  # so that NumPy's and CuPy's operators give way to those here

    def __init__(self, recorder: "Recorder", array: Array, value: Value) -> None:
        self.recorder, self.array, self.value = recorder, array, value
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size
        self.dtype, self.device = array.dtype, array.device
        self.strides, self.itemsize = array.strides, array.itemsize  # a record is kept by strides

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.recorder.xp

    def __len__(self) -> int:
        return len(self.array)

    @property
    def mT(self) -> "Recorded":
        return self.recorder.view(operator.attrgetter("mT"), self)

    def __getitem__(self, key: Any) -> Array:
        parts = key if isinstance(key, tuple) else (key,)
        if all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
            return self.recorder.view(operator.itemgetter(key), self)
        return self.recorder.step(operator.getitem, self, key)

    def __matmul__(self, other: Array) -> Array:
        return self.recorder.step(operator.matmul, self, other)

    def __rmatmul__(self, other: Array) -> Array:
        return self.recorder.step(operator.matmul, other, self)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.array, name)
        self.recorder.spoilt = True
        return found


def _as_operator(name: str, reflected: bool = False) -> Callable[..., Array]:
    def method(self: Recorded, *other: Array) -> Array:
        return getattr(self.recorder.xp, name)(*((*other, self) if reflected else (self, *other)))

    return method


def _in_place(name: str) -> Callable[..., Array]:
    """It saves memory now, and stands in the record as the plain operation."""

    def method(self: Recorded, other: Array) -> Array:
        out = {} if _formula(name, (self, other), {}) is None else {"out": self.array}
        return self.recorder.apply(name, partial(getattr(cupy, name), **out), self, other)

    return method


for _short, _name in {"add": "add", "sub": "subtract", "mul": "multiply"}.items():
    setattr(Recorded, f"__i{_short}__", _in_place(_name))
for _short, _name in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "pow",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "neg": "negative",
    "abs": "abs",
    "invert": "bitwise_invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}.items():
    setattr(Recorded, f"__{_short}__", _as_operator(_name))
    setattr(Recorded, f"__r{_short}__", _as_operator(_name, reflected=True))
for _name in ("__bool__", "__int__", "__float__"):
    setattr(Recorded, _name, lambda self, name=_name: self.__getattr__(name)())


class _Namespace:
    """A namespace whose functions are recorded."""

    def __init__(self, recorder: "Recorder", namespace: Any) -> None:
        self._recorder, self._namespace = recorder, namespace

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._namespace, name)
        if isinstance(found, ModuleType):
            return _Namespace(self._recorder, found)
        if isinstance(found, type) or not callable(found):
            return found
        return partial(self._recorder.apply, name, found)


def _arrays(nest: Any) -> Any:
    return replaced(Recorded, operator.attrgetter("array"), nest)


def _values(nest: Any) -> Any:
    return replaced(np.ndarray, np.copy, replaced(Recorded, operator.attrgetter("value"), nest))


class Recorder(Backend):
    """Does what the back end `real` does, and records it."""

    def __init__(self, real: Backend) -> None:
        super().__init__(_Namespace(self, real.xp), real.device)
        self.real, self.block_size = real, real.block_size
        self.steps: list[Step] = []
        self.flags: list[Array] = []
        self.spoilt = False
        """Whether another call might take another course."""
        for name in ("context", "float_type", "on_host", "has_kernels_for"):
            setattr(self, name, getattr(real, name))
        for name in (
            *("asarray", "special", "squares", "column_sums", "cholesky"),
            *("invert_upper", "qr_r", "svd", "singular_values", "eigh"),
        ):
            setattr(self, name, partial(self.step, getattr(real, name)))
        self.kernels = {name: partial(Recorder._kernel, name=name) for name in real.kernels}  # type: ignore[misc]

    def _kernel(self, *arrays: Tree, name: str, **options: Any) -> Tree:
        return self.step(self.real.kernels[name], self.real, *arrays, **options)

    def product(self, left: Array, right: Array) -> Array:
        return type(self.real).product(self, left, right)

    def recorded(self, array: Array, *operands: Any, **source: Any) -> Recorded:
        value = Value(array.shape, array.dtype, _values(operands), after=len(self.steps), **source)
        return Recorded(self, array, value)

    def step(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call a function that a replay will call too."""
        given = arguments, options
        result = function(*_arrays(arguments), **_arrays(options))
        for same in instances(Recorded, given):
            if same.array is result:
                return same
        result = replaced(cupy.ndarray, self.recorded, result)
        if values := tuple(each.value for each in instances(Recorded, result)):
            self.spoilt |= bool(instances(cupy.ndarray, given))
            memories = [each.array.data.mem.ptr for each in instances(Recorded, (given, result))]
            fresh = all(memories.count(own) == 1 for own in memories[-len(values) :])
            self.steps.append(Step(function, _values(arguments), _values(options), values, fresh))
        return result

    def view(self, view: Callable[[Array], Array], operand: Recorded) -> Recorded:
        return self.recorded(view(operand.array), operand, view=view)

    def apply(self, name: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Call a function of the namespace."""
        first = arguments[0] if arguments else None
        if isinstance(first, Recorded) and (name in _VIEWS or _only_pads(name, *arguments)):
            rest = arguments[1:]  # a record must keep no array alive
            return self.view(lambda array: function(array, *rest, **options), first)
        if (found := _formula(name, arguments, options)) is None:
            self.spoilt |= name == "nonzero"
            return self.step(function, *arguments, **options)
        array = function(*_arrays(arguments), **_arrays(options))
        if name == "astype" and array is arguments[0].array:
            return first
        formula, operands, common = found
        common = array.dtype if common is None else common
        # A replay stores its results in C order, and the order decides how later sums round.
        if common.char not in C_TYPES or (name == "astype" and not array.flags.c_contiguous):
            return self.step(function, *arguments, **options)
        casts = [f"({C_TYPES[common.char]}){{{at}}}" for at in range(len(operands))]
        operands = [each if isinstance(each, Recorded) else common.type(each) for each in operands]
        return self.recorded(array, *operands, formula=formula.format(*casts))

    def jit(self, function: Callable[..., Tree], *arrays: Tree, **options: Any) -> Tree:
        if self.spoilt:  # the parts may still have records of their own
            return self.step(self.real.jit, function, *arrays, **options)
        return function(self, *arrays, **options)

    def any(self, flags: Array) -> bool:
        found = bool(self.real.any(_arrays(flags)))
        self.flags.append(_values(flags))
        self.spoilt |= found or not isinstance(flags, Recorded)
        return found

    def to_numpy(self, array: Array) -> Array:
        self.spoilt = True
        return self.real.to_numpy(_arrays(array))

    def loop_while(self, unfinished: Callable[[Tree], Array], *arguments: Any) -> Tree:
        self.spoilt = True
        return self.real.loop_while(lambda state: _arrays(unfinished(state)), *arguments)

    def recompute_where(self, flags: Array, results: Tree, *arguments: Any, **options: Any) -> Tree:
        if not self.any(flags):
            return results
        return super().recompute_where(flags, results, *arguments, **options)


def _only_pads(name: str, array: Recorded, shape: Any = (), *_: Any) -> bool:
    """Whether this is a reshape that only adds or drops axes of length 1, and so never copies."""
    return name == "reshape" and [n for n in array.shape if n != 1] == [n for n in shape if n != 1]


def _formula(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tree:
    """For an elementwise call: its text, its operands, and their type, or None for the result's."""
    if name in ("full", "full_like", *_FILLED):
        fill = _FILLED[name] if name in _FILLED else options.get("fill_value", arguments[-1])
        return ("{0}", [fill], None) if isinstance(fill, _NUMBERS) else None
    operands = arguments[:1] if name == "astype" else arguments
    if not operands or not all(isinstance(each, (Recorded, *_NUMBERS)) for each in operands):
        return None
    types = [getattr(each, "dtype", each) for each in operands]
    if any(each.char not in C_TYPES for each in types if isinstance(each, np.dtype)):
        return None
    if name in ("astype", "where"):
        return "{0} ? {1} : {2}" if name == "where" else "{0}", operands, None
    common = np.result_type(*types)
    formula = None if options else _FORMULAS[common.kind].get(name)
    return formula and (formula, operands, common)


class _Memory:
    """What is known of the calls with one function, options and set of shapes."""

    record: Tree = None
    plan: Plan | None = None
    misses = 0
    """The calls so far that found no record."""


@lru_cache(maxsize=2048)
def _memory(*key: Any) -> _Memory:
    return _Memory()


def _described(tree: Tree, arrays: list[Array]) -> tuple[Any, ...]:
    """What a record depends on. It takes numbers, text and small arrays on the host, for constants.

    The arrays on the device are added to `arrays`.
    """
    key: list[Any] = [type(tree)]  # named tuples of different classes compare equal
    for node in tree:
        if node is None:
            key += (None,)
        elif isinstance(node, cupy.ndarray):
            arrays += (node,)
            key += node.shape, node.strides, node.dtype, node.data.device_id
        elif isinstance(node, tuple):
            key += (_described(node, arrays),)
        elif isinstance(node, np.ndarray) and node.size <= 2**12:
            key += node.dtype.str, node.shape, node.tobytes()
        elif isinstance(node, (*_NUMBERS, str)):
            key += ((type(node), node),)
        else:
            raise TypeError(f"a record cannot depend on a {type(node)}")
    return tuple(key)


def jit(be: Backend, function: Callable[..., Tree], arrays: Tree, options: dict[str, Any]) -> Tree:
    """``function(be, *arrays, **options)``, by its plan if it has one."""
    given: list[Array] = []
    try:
        memory = _memory(function, be.device.id, _described(arrays, given), *options.items())
    except TypeError:  # an argument or an option that cannot be part of a key
        return function(be, *arrays, **options)
    kind: Any = type(be)
    if memory.record is None:
        memory.misses += 1
        if memory.misses % _RECORD_EVERY == 1:
            memory.record, result = _record(be, function, arrays, options)
            return result
    elif _fusion_works(kind, be.xp, be.device.id):
        memory.plan = memory.plan or Plan(*memory.record)
        found = memory.plan(given)
        if found is not None and not any(map(be.any, found[1])):
            return found[0]
        del found
    return function(be, *arrays, **options)


def _record(be: Backend, function: Callable[..., Tree], arrays: Tree, options: Any) -> Tree:
    """The arguments of a `Plan`, or None; and the result of the call."""
    recorder = Recorder(be)
    given = replaced(cupy.ndarray, recorder.recorded, arrays)
    result = function(recorder, *given, **options)
    if not all(isinstance(leaf, (Recorded, cupy.ndarray, *_PLAIN)) for leaf in leaves(result)):
        return None, function(be, *arrays, **options)  # recorded arrays might hide in it
    if recorder.spoilt or instances(cupy.ndarray, result):
        return None, _arrays(result)
    return (
        instances(Value, _values(given)),
        recorder.steps,
        (_values(result), recorder.flags),
    ), _arrays(result)


def every_formula(be: Backend, x: Array, y: Array) -> Tree:
    """Each elementwise function, of floats x and y, and of integers and flags made from them."""
    xp, results = be.xp, []
    for kind, dtype in ("f", x.dtype), ("i", xp.int32), ("b", xp.bool):
        operands = (x > 1, y > 1) if kind == "b" else (xp.astype(x, dtype), xp.astype(y, dtype))
        for name, formula in (_OF_FLAGS if kind == "b" else _FORMULAS[kind]).items():
            results.append(getattr(xp, name)(*operands[: 1 + ("{1}" in formula)]))
    return *results, xp.where(x > y, x, 0.5) + xp.ones_like(y[:1, ...])


@cache
def _fusion_works(kind: Any, xp: Any, device: int) -> bool:
    def probe() -> Iterator[tuple[Array, Array]]:
        x = np.arange(1, 9, dtype=np.float32) / 3
        arrays = cupy.asarray(x), cupy.asarray(x[::-1])
        record = _record(kind(xp, arrays[0].device), every_formula, arrays, {})[0]
        yield from zip(
            Plan(*record)(arrays)[0], every_formula(Backend(np), x, x[::-1]), strict=True
        )

    return passes_probe("fused kernels", probe, np.dtype(np.float32))
