"""xcanon's threads and the process-wide limit on BLAS threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import xcanon as xc
from xcanon._backend.threads import run_tasks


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
