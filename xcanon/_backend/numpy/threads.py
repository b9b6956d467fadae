"""Threads for blocks of NumPy work, within the user's own limit on BLAS threads."""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ..settings import SharedSetting
from ..trees import Array, Tree, leaves, tree_map

_in_worker = contextvars.ContextVar("in_worker", default=False)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _read_limits() -> list[int]:
    return [library.num_threads for library in _blas().lib_controllers]


def _write_limits(limits: list[int]) -> None:
    for library, limit in zip(_blas().lib_controllers, limits, strict=True):
        library.set_num_threads(limit)


borrowed_threads = SharedSetting(_read_limits, _write_limits, lambda own: [1] * len(own)).overridden
"""Within this context BLAS wakes no thread, which would spin on a core long after its job.

It gives the user's limit for each BLAS library.
"""


def thread_count(limits: list[int]) -> int:
    """How many threads a call may use, given what `borrowed_threads` found."""
    return min(limits) if limits else os.cpu_count() or 1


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

    with borrowed_threads() as limits, ThreadPoolExecutor(threads := thread_count(limits)) as pool:
        # Each thread gets a copy of the context, which holds NumPy's error state.
        others = [
            pool.submit(contextvars.copy_context().run, work)
            for _ in range(min(threads, count) - 1)
        ]
        contextvars.copy_context().run(work)
        for other in others:
            other.result()


def map_and_join(function: Callable[..., Tree], blocks: list[Tree], axis: int) -> Tree:
    """Join ``function(*block)`` along `axis`. All results but the last have one shape."""
    if len(blocks) <= 8:
        results: dict[int, Tree] = {}
        run_tasks(lambda index: results.update({index: function(*blocks[index])}), len(blocks))
        ordered = [results[index] for index in range(len(blocks))]
        return tree_map(lambda *parts: np.concatenate(parts, axis=axis), *ordered)

    # Each result is copied into place while it is still in cache, and none is kept.
    count, before = len(blocks) - 1, (slice(None),) * axis
    last, joined, lock = function(*blocks[count]), None, threading.Lock()

    def allocate(full: Array, short: Array) -> Array:
        start = full.shape[axis] * count
        shape = (*full.shape[:axis], start + short.shape[axis], *full.shape[axis + 1 :])
        whole = np.empty(shape, full.dtype)
        whole[(*before, slice(start, None))] = short
        return whole

    def run_blocks(task: int) -> None:
        nonlocal joined
        for index in range(task * run, min((task + 1) * run, count)):
            result = function(*blocks[index])
            with lock:
                joined = tree_map(allocate, result, last) if joined is None else joined
            for whole, part in zip(leaves(joined), leaves(result), strict=True):
                size = part.shape[axis]
                whole[(*before, slice(index * size, (index + 1) * size))] = part

    # Threads take runs of blocks, so that they seldom wait for the same fresh page.
    run = min(16, max(1, count // 16))
    run_tasks(run_blocks, -(-count // run))
    return joined
