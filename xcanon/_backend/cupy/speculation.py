"""One wait for the device in a public call, however many flags it checks.

A check of flags nearly always finds none: no NaN, no singular data set, no bad weight. So if a
function's last call found none, the next assumes the same, and collects the flags on the device.
It looks at them once, at the end. If one is set, its work is thrown away, and the call is made
again with a wait at each check. That is sound because a public function changes no argument and
keeps no state.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import is_dataclass
from typing import Any

import cupy
import numpy as np

from ..trees import Array

_REPEATABLE = (cupy.ndarray, np.ndarray, np.generic, int, float, str, list, tuple, type(None))
"""Arguments that a second call finds as they were, unlike iterators and random generators."""

_note = cupy.ElementwiseKernel("T flag", "raw bool seen", "if (flag) seen[0] = true", "note_flags")
_found_none: set[Callable[..., Any]] = set()


class _WrongGuess(Exception):
    """Ends a call that has assumed that a flag was not set."""


class _Checks:
    """Those of one public call."""

    def __init__(self, assumes_none: bool) -> None:
        self.assumes_none, self.found = assumes_none, False
        self.unread: Array | None = None

    def any(self, flags: Array) -> bool:
        if not self.assumes_none or (
            self.unread is not None and self.unread.device != flags.device
        ):
            found = bool(cupy.any(flags))
            self.found |= found
            return found
        if self.unread is None:
            self.unread = cupy.any(flags)
        elif flags.size:
            _note(flags, self.unread)
        return False

    def guessed_wrongly(self) -> bool:
        if self.unread is not None:
            self.found, self.unread = self.found | bool(self.unread), None
        return self.assumes_none and self.found


_current: ContextVar[_Checks | None] = ContextVar("checks", default=None)


def any_flag(flags: Array) -> bool:
    """`Backend.any`."""
    checks = _current.get()
    return bool(cupy.any(flags)) if checks is None else checks.any(flags)


def confirm() -> None:
    """Look at the flags so far. The host calls this before it acts on any other value."""
    if (checks := _current.get()) is not None and checks.guessed_wrongly():
        raise _WrongGuess


def call(function: Callable[..., Any], run: Callable[[], Any], arguments: list[Any]) -> Any:
    """`run()`, which calls the public `function` with these arguments."""
    if _current.get() is not None:
        return run()
    repeatable = all(isinstance(each, _REPEATABLE) or is_dataclass(each) for each in arguments)
    if repeatable and function in _found_none:
        with suppress(_WrongGuess):
            return _checked(function, run, _Checks(assumes_none=True))
    return _checked(function, run, _Checks(assumes_none=False))


def _checked(function: Callable[..., Any], run: Callable[[], Any], checks: _Checks) -> Any:
    _found_none.discard(function)
    token = _current.set(checks)
    try:
        result = run()
    except Exception:
        confirm()  # the error may come of a wrong guess
        raise
    else:
        confirm()
    finally:
        _current.reset(token)
    if not checks.found:
        _found_none.add(function)
    return result
