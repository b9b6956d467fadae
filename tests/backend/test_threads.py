"""xcanon's threads and the process-wide limit on BLAS threads."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import xcanon as xc
from xcanon._backend.numpy.threads import borrowed_threads, run_tasks


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_overlapping_calls_agree_and_leave_the_limit_as_it_was():
    x = np.random.default_rng(0).standard_normal((4, 2000, 20, 4))
    expected = [xc.canonical_form(own) for own in x]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = blas_threads()
        np.testing.assert_array_equal(list(pool.map(xc.canonical_form, [*x, *x])), expected * 2)
        assert blas_threads() == before


def test_the_users_limit_is_respected():
    used = set()
    with threadpool_limits(1, "blas"):
        run_tasks(lambda _: used.add((threading.get_ident(), threading.active_count())), 50)
    assert used == {(threading.get_ident(), threading.active_count())}


def test_an_error_in_a_task_reaches_the_caller_and_restores_the_limit():
    before = blas_threads()
    with pytest.raises(ZeroDivisionError):
        run_tasks(lambda index: 1 / (index - 7), 50)
    assert blas_threads() == before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no interval timer")
def test_an_interrupt_at_any_moment_restores_the_limit():
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    numbers, kept = np.ones(1000), []
    with borrowed_threads():  # the first use searches for the libraries, which outlasts any delay
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # its callbacks would swallow interrupts
    try:
        with threadpool_limits(2, "blas"):
            for delay in np.random.default_rng(0).uniform(1e-6, 2e-4, 2000):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    for _ in range(10_000):
                        with borrowed_threads():
                            numbers * numbers  # a signal that comes now waits for the exit
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt as interrupt:
                    kept.append(interrupt)  # as a notebook does, so that no finaliser can help
                assert {library.num_threads for library in libraries} == {2}
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert len(kept) > 1000
