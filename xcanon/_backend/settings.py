"""Process-wide settings that a call overrides while it runs, and always puts back."""

import io
import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any


class SharedSetting:
    """Overlapping calls share one override: the first sets it, and the last restores the user's."""

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], None], wanted: Callable[[Any], Any]
    ) -> None:
        """``wanted(original)`` is the value to write in place of the one that was read."""
        self._read, self._write, self._wanted = read, write, wanted
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._original: Any = None

    def overridden(self) -> AbstractContextManager[Any]:
        """A context that gives the original value, and restores it after Ctrl-C at any point."""
        return _GeneratorContext(self._hold())

    def _hold(self) -> Generator[Any, None, None]:
        holder = object()
        try:
            try:
                with self._lock:
                    self._holders.add(holder)
                    if self._original is None:
                        self._original = self._read()
                        self._write(self._wanted(self._original))
                yield self._original
            finally:
                self._release(holder)
        except KeyboardInterrupt:  # which may have cut the release itself short
            self._release(holder)
            raise

    def _release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders and self._original is not None:
                self._write(self._original)
                self._original = None


class _GeneratorContext(io.IOBase):
    """Like `contextlib.contextmanager`, but no interrupt can skip the generator's `finally`.

    Python delivers a pending signal on entry to any Python function, an ``__exit__`` included.
    That of `io.IOBase` is written in C, and only calls ``close``, which here is the generator's.
    With `contextmanager`, 9% of the interrupts in `test_threads.py` left BLAS with one thread for
    as long as their traceback was kept, as a notebook keeps it.
    """

    def __init__(self, steps: Generator[Any, None, None]) -> None:
        self._steps = steps
        vars(self)["close"] = steps.close

    def __enter__(self) -> Any:
        try:
            return next(self._steps)
        except BaseException:
            self.close()
            raise
