"""One wait for the device in a public call, however many flags it checks.

A check of flags nearly always finds none: no NaN, no singular data set, no bad weight. So if a
function's last call found none, the next assumes the same, and collects the flags on the device.
It looks at them once, at the end. If one is set, its work is thrown away, and the call is made
again with a wait at each check. That is sound because a public function changes no argument, and a
record calls `confirm` before it keeps anything. CuPy's back end does this.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from array_api_compat import is_array_api_obj

from .trees import Array

Note = Callable[[Array, Array | None], Array]
"""Whether any flag is set, as a 0-d flag on the device. It adds to one that it is given."""

_found_none: set[Callable[..., Any]] = set()


class _WrongGuess(Exception):
    """Ends a call that has assumed that a flag was not set."""


class _Checks:
    """Those of one public call."""

    def __init__(self, assumes_none: bool) -> None:
        self.assumes_none, self.found = assumes_none, False
        self.unread: Array | None = None

    def any(self, flags: Array, note: Note) -> bool:
        if not self.assumes_none or (
            self.unread is not None and self.unread.device != flags.device
        ):
            found = bool(note(flags, None))
            self.found |= found
            return found
        self.unread = note(flags, self.unread)
        return False

    def guessed_wrongly(self) -> bool:
        if self.unread is not None:
            self.found, self.unread = self.found | bool(self.unread), None
        return self.assumes_none and self.found


_current: ContextVar[_Checks | None] = ContextVar("checks", default=None)


def any_flag(flags: Array, note: Note) -> bool:
    """`Backend.any`."""
    checks = _current.get()
    return bool(note(flags, None)) if checks is None else checks.any(flags, note)


def confirm() -> None:
    """Look at the flags so far, as the host must before it acts on any value or keeps one."""
    if (checks := _current.get()) is not None and checks.guessed_wrongly():
        raise _WrongGuess


def call(function: Callable[..., Any], run: Callable[[], Any], arguments: list[Any]) -> Any:
    """`run()`, which calls the public `function` with these arguments."""
    if _current.get() is not None:
        return run()
    if function in _found_none and all(map(_is_repeatable, arguments)):
        with suppress(_WrongGuess):
            return _checked(function, run, _Checks(assumes_none=True))
    return _checked(function, run, _Checks(assumes_none=False))


def _is_repeatable(argument: Any) -> bool:
    """Whether a second call finds it as it was, unlike an iterator or a random generator."""
    is_record = getattr(getattr(argument, "__dataclass_params__", None), "frozen", False)
    is_plain = isinstance(argument, int | float | str | list | tuple | None)
    return is_record or is_plain or is_array_api_obj(argument)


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
