"""Threads for blocks of NumPy work, within the user's own limit on BLAS threads."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_in_worker = contextvars.ContextVar("in_worker", default=False)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasLoan:
    """Borrows BLAS's threads. Its limit is process-wide, so overlapping calls share one loan."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._borrowers = 0
        self._threads = 1
        self._limiter: Any = None

    @contextmanager
    def threads(self) -> Iterator[int]:
        with self._lock:
            if self._borrowers == 0:
                limits = [library.num_threads for library in _blas().lib_controllers]
                self._threads = min(limits, default=os.cpu_count() or 1)
                self._limiter = _blas().limit(limits=1)
            self._borrowers += 1
        try:
            yield self._threads
        finally:
            with self._lock:
                self._borrowers -= 1
                if self._borrowers == 0:
                    self._limiter.restore_original_limits()


_loan = _BlasLoan()


def run_tasks(task: Callable[[int], None], count: int) -> None:
    """Call ``task(index)`` for every index under `count`, in any order, on several threads."""
    if count <= 1 or _in_worker.get():
        for index in range(count):
            task(index)
        return
    pending = iter(range(count))

    def work() -> None:
        _in_worker.set(True)
        try:
            for index in pending:
                task(index)
        finally:
            for _ in pending:  # after an error or an interrupt, leave the others nothing to do
                pass

    with _loan.threads() as threads, ThreadPoolExecutor(threads) as pool:
        # Each thread gets a copy of the context, which holds NumPy's error state.
        others = [
            pool.submit(contextvars.copy_context().run, work)
            for _ in range(min(threads, count) - 1)
        ]
        contextvars.copy_context().run(work)
        for other in others:
            other.result()
