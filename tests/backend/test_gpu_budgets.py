"""Each job's launches, synchronisations and memory on CuPy, and the results of those same calls."""

import numpy as np
import pytest

import xcanon as xc
from tests.backend.test_environment import arrays_of
from tests.support.budget import counted
from tests.support.gpu_budgets import JOBS, SHAPES, arguments
from xcanon._inputs import batch_blocks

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


@pytest.mark.parametrize("folds", [5, "loo"])
def test_a_block_of_permutations_has_fixed_launches_and_never_waits(xp, folds):
    def cost(shape, blocks):
        given, options = arguments(xp.array, *shape), {"n_resamples": 128 * blocks, "rng": 0}
        return counted(lambda: xc.cross_validate(given.x, given.groups, folds=folds, **options))

    launches = set()
    for shape in (2, 30, 3), (5, 45, 4):
        few, more = cost(shape, 1), cost(shape, 2)
        assert (more.syncs, more.bytes_to_host) == (few.syncs, few.bytes_to_host)
        launches.add(more.launches - few.launches)
    assert len(launches) == 1
    assert launches.pop() <= 60


@pytest.mark.parametrize("name", ["hotelling", "linear_test", "canonical_correlations"])
def test_broadcast_tables_keep_the_bound_on_memory(xp, name, monkeypatch):
    """Expanded, they would take twice the bytes allowed."""
    monkeypatch.setattr(batch_blocks, "ROOM", 2**16)
    given = arguments(xp.array, 16, 128, 4)
    cost = counted(lambda: getattr(xc, name)(given.x[:, None], given.y))
    assert cost.peak <= 8 * batch_blocks.ROOM
