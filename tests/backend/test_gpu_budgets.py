"""Each job's launches, synchronisations and memory on CuPy, and the results of those same calls."""

import numpy as np
import pytest

from tests.backend.test_environment import arrays_of
from tests.support.budget import counted
from tests.support.gpu_budgets import JOBS, SHAPES, arguments

pytestmark = pytest.mark.only("cupy-float32")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", JOBS)
def test_a_job_keeps_its_budget(xp, name, shape):
    (budget, call, tables), given = JOBS[name], arguments(xp.array, *shape)
    cost = counted(lambda: call(given))
    assert cost.launches <= budget.launches, cost.kernels
    assert cost.syncs <= budget.syncs
    assert cost.bytes_to_host <= 8 * budget.syncs
    assert cost.peak <= budget.memory * tables * given.x.nbytes
    assert not cost.loops


@pytest.mark.parametrize("name", JOBS)
def test_a_repeated_call_gives_what_numpy_gives(xp, name):
    """Only from the second call on are operations fused, and flags read at the end."""
    call, given = JOBS[name].call, arguments(xp.array, *SHAPES[1])
    call(given)
    expected = call(arguments(lambda array: array.astype(float), *SHAPES[1]))
    for found, right in zip(arrays_of(call(given)), arrays_of(expected), strict=True):
        found = found if isinstance(found, np.ndarray | np.generic) else found.get()
        size = np.max(np.abs(right * 1.0), initial=0, where=np.isfinite(right))
        np.testing.assert_allclose(found * 1.0, right * 1.0, rtol=0, atol=20 * xp.floor * size)
