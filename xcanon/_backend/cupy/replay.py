"""Runs the steps of a plan once, and writes a function that repeats them with little Python.

Calls that share a plan differ only in their pointers. So shapes, strides, views and the arguments
of raw kernels are worked out here, and the function only allocates and launches.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ..trees import Array, DType
from .cuda.runtime import Launch, Struct, taping
from .steps import Fused, Step, Value, Views, instances, replaced


class _Held(NamedTuple):
    """An array of this run, and how the function finds its like."""

    array: Array
    text: str
    """A variable (v), a constant (k), or an expression for a view of a variable."""
    base: "_Held | None" = None
    """That variable, for a view."""

    @property
    def root(self) -> "_Held":
        return self.base or self

    def pointer_to(self, array: Array) -> str:
        """An expression for the address of an array in the same memory."""
        offset = array.data.ptr - self.array.data.ptr
        return f"{self.text}.data.ptr" + (f" + {offset}" if offset else "")


class Script:
    """The function as it is written. Its text holds only names that are made here, and sizes."""

    def __init__(self, inputs: dict[Value, Array], constants: dict[Value, Array]) -> None:
        self.scope = {"empty": cupy.ndarray, "array": np.array, "int64": np.int64}
        self.lines: list[str] = []
        self.variables = 0
        self.held = {value: _Held(each, self._constant(each)) for value, each in constants.items()}
        self.held |= {value: self._variable(each) for value, each in inputs.items()}
        self.head = f"def replay({', '.join(self.held[value].text for value in inputs)}):"

    def run(self, step: Step) -> bool:
        """Run a step and write it down. False if it did not do as it was recorded to."""
        if isinstance(step.function, Fused):
            found = self._fused(step.function, step.arguments, step.results)
        elif step.results[0].view:
            found = [self._view(self.held[step.arguments[0]], step.function)]
        else:
            found = self._call(step)
        self.held.update(zip(step.results, found, strict=False))
        return [each.array.shape for each in found] == [value.shape for value in step.results]

    def finish(self, outputs: Any) -> tuple[Callable[..., Any], Any]:
        """The function, which drops each variable after its last use, and this run's outputs."""
        body, later = [f"return {self._text(outputs, copies=True)}"], set[str]()
        later.update(re.findall(r"\bv\d+", body[0]))
        for line in reversed(self.lines):
            if last := set(re.findall(r"\bv\d+", line)) - later:
                body.append(f"del {', '.join(last)}")
            body.append(line)
            later |= last
        exec(compile("\n ".join([self.head, *body[::-1]]), "<replay>", "exec"), self.scope)
        return self.scope["replay"], self._arrays(replaced(np.ndarray, np.copy, outputs))

    def _constant(self, item: Any) -> str:
        self.scope[name := f"k{len(self.scope)}"] = item
        return name

    def _variable(self, array: Array, text: str | None = None) -> _Held:
        self.variables += 1
        if text:
            self.lines.append(f"v{self.variables} = {text}")
        return _Held(array, f"v{self.variables}")

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> str:
        return f"empty({shape}, {self._constant(dtype)})"

    def _arrays(self, nest: Any) -> Any:
        return replaced(Value, lambda value: self.held[value].array, nest)

    def _text(self, nest: Any, copies: bool = False) -> str:
        """An expression for nested values. With `copies` it shares nothing with another call."""
        if isinstance(nest, Value):
            return self.held[nest].text
        if copies and isinstance(nest, np.ndarray):
            return f"{self._constant(nest)}.copy('K')"
        if not isinstance(nest, tuple | list | dict) or not (copies or instances(Value, nest)):
            return self._constant(nest)
        if isinstance(nest, dict):
            pairs = (f"{self._constant(key)}: {self._text(nest[key], copies)}" for key in nest)
            return f"{{{', '.join(pairs)}}}"
        items = "".join(f"{self._text(item, copies)}, " for item in nest)
        if hasattr(nest, "_fields"):
            return f"{self._constant(type(nest))}({items})"
        return f"[{items}]" if isinstance(nest, list) else f"({items})"

    def _view(self, held: _Held, view: Callable[[Array], Array]) -> _Held:
        array = view(held.array)
        if held.text[0] == "k" and held.base is None:
            return _Held(array, self._constant(array))
        root = held.root
        if (
            _is_reshape(array, root.array)
            and root.array.reshape(array.shape).strides == array.strides
        ):
            return _Held(array, _reshaped(root, array.shape), root)
        return _Held(array, f"{self._constant(view)}({held.text})", root)

    def _seen_through(self, held: _Held, views: Views) -> _Held:
        for each in views:
            if held.array.shape != (shape := each.operands[0].shape):
                held = self._view(held, lambda array, to=shape: cupy.broadcast_to(array, to))  # type: ignore[misc]
            held = self._view(held, each.view)  # type: ignore[arg-type]
        return held

    def _fused(self, fused: Fused, arguments: Any, results: tuple[Value, ...]) -> list[_Held]:
        seen = [
            self._seen_through(self.held[each], views)
            if isinstance(each, Value)
            else _Held(each, self._constant(each))
            for each, views in zip(arguments, fused.views, strict=True)
        ]
        spare = [seen[at] for at in fused.spare if seen[at].array.shape == fused.shape]
        spare, out = [each for each in spare if each.array.flags.c_contiguous], []
        for value in results:
            fits = [at for at, each in enumerate(spare) if each.array.dtype == value.dtype]
            made = (fused.shape, value.dtype)
            given = spare.pop(fits[0])[:2] if fits else (cupy.empty(*made), self._empty(*made))
            out.append(self._variable(*given))
        fused.kernel(*(each.array for each in seen + out))
        texts = [*map(_as_operand, seen), *(each.text for each in out)]
        self.lines.append(f"{self._constant(fused.kernel)}({', '.join(texts)})")
        return [
            _Held(each.array.reshape(value.shape), _reshaped(each, value.shape), each)
            for each, value in zip(out, results, strict=True)
        ]

    def _call(self, step: Step) -> list[_Held]:
        with taping() as tape:
            result = step.function(*self._arrays(step.arguments), **self._arrays(step.options))
        arrays, lines = instances(cupy.ndarray, result), len(self.lines)
        if tape:
            try:
                return self._from_tape(tape, [self.held[value] for value in step.reads], arrays)
            except LookupError:
                del self.lines[lines:]
        found = [self._variable(array) for array in arrays]
        names = "".join(f"{each.text}, " for each in found)
        given = "".join(f"{self._text(each)}, " for each in step.arguments)
        call = f"{self._constant(step.function)}({given}**{self._text(step.options)})"
        if isinstance(result, cupy.ndarray):
            self.lines.append(f"{found[0].text} = {call}")
        else:
            self.lines.append(f"[{names}] = {self._constant(_arrays_in)}({call})")
        for each in found:
            self.lines.append(f"if {each.text}.shape != {each.array.shape}: return None")
        return found

    def _from_tape(self, tape: list[Any], known: list[_Held], results: list[Array]) -> list[_Held]:
        """Write a launcher's allocations and launches. LookupError if it made other arrays."""

        def argument(value: Any) -> str:
            if isinstance(value, cupy.ndarray):
                owner = _owner(value, known)
                starts = owner.array.data.ptr == value.data.ptr
                return owner.text if starts else f"int64({owner.pointer_to(value)})"
            if not isinstance(value, Struct):
                return self._constant(value)
            if not instances(cupy.ndarray, value):
                return self._constant(value.packed())
            words = (
                _owner(word, known).pointer_to(word)
                if isinstance(word, cupy.ndarray)
                else int(word)
                for word in value
            )
            layout = self._constant(value.packed().dtype)
            return f"array([{', '.join(map(str, words))}], int64).view({layout})"

        for entry in tape:
            if isinstance(entry, Launch):
                given = "".join(f"{argument(value)}, " for value in entry.arguments)
                grid = f"({entry.blocks},), ({entry.threads},)"
                self.lines.append(f"{self._constant(entry.kernel)}({grid}, ({given}))")
            else:
                known.append(self._variable(entry, self._empty(entry.shape, entry.dtype)))
        return [_only(each for each in known if each.array is array) for array in results]


def _arrays_in(nest: Any) -> list[Array]:
    return instances(cupy.ndarray, nest)


def _only(candidates: Iterable[_Held]) -> _Held:
    if len(found := {each.text: each for each in candidates}) != 1:
        raise LookupError
    return found.popitem()[1]


def _owner(array: Array, known: list[_Held]) -> _Held:
    """The variable that an array came from. Two may share memory in this call and not the next."""
    same = [each for each in known if each.array is array]
    return _only(each.root for each in same or known if each.array.data.mem is array.data.mem)


def _is_reshape(view: Array, base: Array) -> bool:
    in_order = view.flags.c_contiguous and base.flags.c_contiguous
    return in_order and view.size == base.size and view.data.ptr == base.data.ptr


def _reshaped(held: _Held, shape: tuple[int, ...]) -> str:
    return held.text if shape == held.array.shape else f"{held.text}.reshape({shape})"


def _as_operand(held: _Held) -> str:
    """An elementwise kernel broadcasts for itself, so most views need not be taken."""
    if held.base is None or not held.array.size:
        return held.text
    spans = [slice(None if step else 1) for step in held.array.strides]
    distinct, base = held.array[(*spans, ...)], held.base.array
    if not _is_reshape(distinct, base):
        return held.text
    padded = (1,) * (distinct.ndim - base.ndim) + base.shape
    return _reshaped(held.base, base.shape if padded == distinct.shape else distinct.shape)
