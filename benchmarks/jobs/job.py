"""A row of the table, and how it is bound to data.

Both sides of a job name the inputs that they need as their parameters, as tests name fixtures.
An input is a function marked `@given`, which names its own inputs likewise.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

LIBRARIES = {
    "numpy": "numpy",
    "jax": "jax.numpy",
    "torch": "torch",
    "cupy": "array_api_compat.cupy",
}
TOLERANCE = {"float64": 1e-7, "float32": 2e-2}
"""Of the whole result's length. The code by hand squares the condition number."""


class Shape(NamedTuple):
    batch: tuple[int, ...]
    n: int
    p: int

    def __str__(self):
        table = f"{self.n:,} x {self.p}"
        return f"{self.batch[0]:,} x ({table})" if self.batch else table

    def times(self, scale):
        """With `scale` times as many data sets or, if there is one, rows."""
        if self.batch:
            return self._replace(batch=(max(2, round(self.batch[0] * scale)),))
        return self._replace(n=round(self.n * scale))


SHAPES = {
    "short": Shape((8_900,), 37, 4),
    "medium": Shape((1_030,), 113, 13),
    "wide": Shape((83,), 410, 47),
    "long": Shape((), 123_000, 19),
    "small": Shape((), 41, 4),
}


@dataclass(frozen=True)
class Job:
    name: str
    """The public names that it runs, joined by " + ", and then any options after a comma."""
    ours: Callable
    hand: Callable
    view: Callable = lambda result: result
    """Picks from our result what `hand` returns. It is not timed."""
    blur: Callable = lambda array: array
    """Removes from both answers what the code by hand leaves open, such as signs."""
    tolerance: float | tuple[float, ...] = 0.0
    """Where the answers differ by more than rounding: for all their parts, or for each."""
    cost: int = 1
    """A job that is so many times dearer than most gets that many times fewer data."""
    most_rows: int | None = None
    """For a job whose time or result is of order n²."""
    batches: bool = True
    libraries: tuple[str, ...] = tuple(LIBRARIES)
    same_work: bool = True

    @property
    def functions(self):
        return self.name.partition(",")[0].split(" + ")

    def exists(self):
        """False for a job that is newer than the version being timed."""
        package = sys.modules["xcanon"]
        find = partial(reduce, lambda owner, name: getattr(owner, name, None))
        return all(find(name.split("."), package) for name in self.functions)

    def runs_on(self, shape, library):
        return library in self.libraries and (self.batches or not shape.batch)

    def reduced(self, shape):
        batch, n, p = shape
        if batch:
            return Shape((max(2, batch[0] // self.cost),), n, p)
        return Shape((), min(n, self.most_rows or max(n // self.cost, 1000)), p)


_MAKERS = {}
_STATIC = {"xp", "shape", "dtype"}


def given(maker=None, *, static=False):
    """Offer `maker`'s result as an input. A `static` one stays on the host, and is not traced."""
    if maker is None:
        return partial(given, static=static)
    _MAKERS[maker.__name__] = maker
    if static:
        _STATIC.add(maker.__name__)
    return maker


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.default is one.empty]


@lru_cache(maxsize=2 * len(SHAPES))
def _inputs(shape, library, dtype):
    """A function from an input's name to its value."""
    xp = importlib.import_module(LIBRARIES[library])
    known = {"xp": xp, "shape": shape, "dtype": getattr(xp, dtype)}

    @cache
    def value(name):
        if name in known:
            return known[name]
        made = _MAKERS[name](*map(value, _parameters(_MAKERS[name])))
        if isinstance(made, np.ndarray) and name not in _STATIC:
            return xp.asarray(made.astype(dtype, order="C") if made.dtype.kind == "f" else made)
        return made

    return value


def _parts(value):
    return value if isinstance(value, tuple) else (value,)


def _arrays(result, library):
    """In float64. Those of a GPU stay there, since they are large."""
    xp = sys.modules["cupy"] if library == "cupy" else np
    return [xp.asarray(part, np.float64) for part in _parts(result)]


def finished(function, *arguments):
    """The call, waiting for the GPU."""
    import cupy

    def call():
        result = function(*arguments)
        cupy.cuda.runtime.deviceSynchronize()
        return result

    return call


class Pair:
    """Both sides of a job as calls with no arguments, which return when their result is ready."""

    def __init__(self, job, shape, library, dtype):
        self.job, self.shape, self.library, self.dtype = job, job.reduced(shape), library, dtype
        self.ours, self.hand = self._bind(job.ours), self._bind(job.hand)

    def _arguments(self, function):
        value = _inputs(self.shape, self.library, self.dtype)
        return {name: value(name) for name in _parameters(function)}

    def _bind(self, function):
        arguments = self._arguments(function)
        if self.library == "cupy":
            return finished(partial(function, **arguments))
        if self.library != "jax":
            return partial(function, **arguments)
        import jax

        static = {name: arguments.pop(name) for name in _STATIC & set(arguments)}
        compiled = jax.jit(partial(function, **static))
        return lambda: jax.block_until_ready(compiled(**arguments))

    @property
    def input_bytes(self):
        arguments = self._arguments(self.job.ours).values()
        return sum(getattr(part, "nbytes", 0) for one in arguments for part in _parts(one))

    def check(self):
        """Raise unless the two sides give one answer."""
        job = self.job
        answers = [_arrays(own, self.library) for own in (job.view(self.ours()), self.hand())]
        tolerances = np.maximum(job.tolerance, [TOLERANCE[self.dtype]] * len(answers[0]))
        for ours, hand, tolerance in zip(*answers, tolerances, strict=True):
            where = f"{job.name} on {self.shape}"
            assert ours.shape == hand.shape, f"{where}: shapes {ours.shape} and {hand.shape}"
            ours, hand = job.blur(ours), job.blur(hand)
            error = np.linalg.norm(ours - hand) / np.linalg.norm(hand)
            assert error <= tolerance, f"{where}: the answers differ by {error:.1e}"
