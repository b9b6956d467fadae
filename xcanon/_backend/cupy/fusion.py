"""Turns the record of a call into a plan, in which elementwise operations share their kernels."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import cupy

from ..trees import Array
from .replay import Script
from .steps import MOST_INPUTS, Fused, Step, Value, Views, instances, replaced

C_TYPES = {"?": "bool", "b": "signed char", "h": "short", "i": "int", "l": "long long"}
C_TYPES |= {"q": "long long", "f": "float", "d": "double"}

_CHEAP = 16
"""Operations that may be repeated for each entry of a larger array, since memory is the slower."""
_SMALL = 2**13
"""Entries of an array of constants that a plan keeps."""


class Plan:
    """The steps that give `outputs`. Nothing that they do not need is computed."""

    def __init__(self, inputs: list[Value], steps: list[Step], outputs: Any) -> None:
        self.inputs, self.steps = inputs, list[Step]()
        self.constants: dict[Value, Array] = {}
        self._replay: Callable[..., Any] | None = None
        needed = _needed(steps, instances(Value, outputs))
        for step in needed.values():
            if not step.reads and all(value.size <= _SMALL for value in step.results):
                arrays = instances(cupy.ndarray, step.function(*step.arguments, **step.options))
                self.constants.update(zip(step.results, arrays, strict=True))
        if self.constants:  # a later call may come on another stream
            cupy.cuda.get_current_stream().synchronize()
        self.outputs = replaced(Value, partial(self._own, after=len(steps)), outputs)

        results = instances(Value, self.outputs)
        wanted = [value.base for step in needed.values() for value in step.reads]
        wanted += [value.base for value in results]
        self._wanted = list(dict.fromkeys(value for value in wanted if value.formula))
        self._stored = {*inputs, *self.constants}
        # A large formula is not put off, since it may keep several arrays of its size alive.
        largest = max((value.size for value in inputs), default=0)
        large = [value for value in self._wanted if 4 * value.size > largest]
        for at, step in needed.items():
            for value in large:
                if value.after <= at:
                    self._store(value, at)
            if step.results[0] not in self.constants:
                self._add(step, at)
        for value in results:
            self._store(value, len(steps))
        self._last_uses = _last_uses(self.steps, results)
        _reuse_memory(self.steps, self._last_uses)

    def __call__(self, arrays: Iterable[Array]) -> Any:
        """The outputs for these inputs, or None if a step did not do as it was recorded to."""
        if self._replay:
            return self._replay(*arrays)
        script = Script(dict(zip(self.inputs, arrays, strict=True)), self.constants)
        for step, done_with in zip(self.steps, self._last_uses, strict=True):
            if not script.run(step):
                return None
            for value in done_with:
                del script.held[value]
        self._replay, outputs = script.finish(self.outputs)
        return outputs

    def _own(self, value: Value, after: int) -> Value:
        """The caller may write to a result, so it gets a copy of a constant."""
        if value.base not in self.constants:
            return value
        if value.view:
            operands = (self._own(value.operands[0], after),)
            return Value(value.shape, value.dtype, operands, view=value.view)
        return Value(value.shape, value.dtype, (value,), "{0}", after=after)

    def _add(self, step: Step, now: int) -> None:
        for value in step.reads:
            self._store(value, now)
        self.steps.append(step)
        self._stored.update(step.results)

    def _store(self, value: Value, now: int) -> None:
        """Add the steps that put a value in memory, and with it others of its size that wait."""
        if value in self._stored:
            return
        if value.view:
            self._add(Step(value.view, value.operands, {}, (value,)), now)
            return
        together, inputs = [value], value.inputs
        for other in self._wanted:
            waits = other.after <= now and other is not value and other not in self._stored
            fits = len(inputs | other.inputs) + len(together) <= 3 * MOST_INPUTS
            if waits and fits and _long_axes(other.shape) == _long_axes(value.shape):
                together.append(other)
                inputs |= other.inputs
        source = _Source(value.shape, self._stored)
        names = [source.result(each) for each in together]
        for read in source.values:
            self._store(read, -1)
        pairs = zip(together, names, strict=True)
        if results := {each: name for each, name in pairs if each not in self._stored}:
            self._add(source.step(results), now)


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _needed(steps: list[Step], outputs: list[Value]) -> dict[int, Step]:
    """The steps on which the outputs depend, by their places in the record."""
    makers = {value: at for at, step in enumerate(steps) for value in step.results}
    seen, waiting = set(), list(outputs)
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            made = value in makers
            waiting += steps[makers[value]].reads if made else instances(Value, value.operands)
    return {at: steps[at] for at in sorted({makers[value] for value in seen & makers.keys()})}


def _last_uses(steps: list[Step], results: list[Value]) -> list[list[Value]]:
    """For each step, the values whose memory can go after it."""
    last = {value: at for at, step in enumerate(steps) for value in (*step.reads, *step.results)}
    done_with: list[list[Value]] = [[] for _ in steps]
    for value in last.keys() - set(results):
        done_with[last[value]].append(value)
    return done_with


def _reuse_memory(steps: list[Step], last_uses: list[list[Value]]) -> None:
    """Let a fused kernel write over an operand that nothing else will read."""
    spare = {value for step in steps if step.fresh for value in step.results}
    spare -= {value for step in steps if not step.fresh for value in step.reads}
    for step, done_with in zip(steps, last_uses, strict=True):
        if not isinstance(launch := step.function, Fused):
            continue
        for at, value in enumerate(step.arguments):
            last = isinstance(value, Value) and value in done_with and step.reads.count(value) == 1
            if last and value in spare and value.size == math.prod(launch.shape):
                launch.spare.append(at)


class _Source:
    """The text of one kernel. A view of a formula is that formula of views."""

    def __init__(self, shape: tuple[int, ...], stored: set[Value]) -> None:
        self.shape, self.stored = shape, stored
        self.lines: list[str] = []
        self.names: dict[tuple[Value, Views], str] = {}
        self.parameters: list[tuple[Any, Views]] = []

    @property
    def values(self) -> list[Value]:
        return [value for value, _ in self.parameters if isinstance(value, Value)]

    def result(self, value: Value) -> str:
        shape = self.shape
        reshaped = Value(shape, value.dtype, (value,), view=lambda array: array.reshape(shape))
        return self._work_out(value, () if value.shape == shape else (reshaped,))

    def _name(self, value: Any, views: Views) -> str:
        if not isinstance(value, Value):
            return self._parameter(value, ())
        if (value, views) in self.names:
            return self.names[value, views]
        costly = value.depth > _CHEAP and 4 * value.size <= math.prod(self.shape)
        if value in self.stored or not value.is_inlined or costly:
            return self.names.setdefault((value, views), self._parameter(value, views))
        if value.view:
            return self._name(value.operands[0], (value, *views))
        return self._work_out(value, views)

    def _parameter(self, value: Any, views: Views) -> str:
        self.parameters.append((value, views))
        return f"in{len(self.parameters) - 1}"

    def _work_out(self, value: Value, views: Views) -> str:
        if (value, views) not in self.names:
            text = str(value.formula).format(*[self._name(each, views) for each in value.operands])
            name = self.names[value, views] = f"term{len(self.lines)}"
            self.lines.append(f"const {C_TYPES[value.dtype.char]} {name} = {text};")
        return self.names[value, views]

    def step(self, results: dict[Value, str]) -> Step:
        lines = self.lines + [f"out{at} = {name};" for at, name in enumerate(results.values())]
        arguments, views = zip(*self.parameters, strict=True)
        inputs, outputs = (
            ", ".join(f"{value.dtype} {prefix}{at}" for at, value in enumerate(values))
            for prefix, values in (("in", arguments), ("out", results))
        )
        launch = Fused(compiled(inputs, outputs, "\n".join(lines)), self.shape, views)
        return Step(launch, arguments, {}, tuple(results), fresh=True)


@cache
def compiled(inputs: str, outputs: str, operation: str) -> Any:
    """Each operation rounds as it would alone, which compensated sums rely on."""
    return cupy.ElementwiseKernel(inputs, outputs, operation, "fused", options=("--fmad=false",))
