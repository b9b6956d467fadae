"""What the linear tests ask of a device: counts on CuPy, and compiled programs on JAX."""

from functools import partial

import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal
from tests.support.inference_cases import TESTS, close

on_cupy, on_jax = pytest.mark.only("cupy-float32"), pytest.mark.only("jax-float32")
THREE = np.arange(60) % 3


@on_cupy
@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize(("n", "p", "c"), [(60, 5, 3), (60, 1, 10), (200, 2, 3), (100, 32, 4)])
def test_the_budget_of_manova(xp, n, p, c, test):
    costs = []
    for b in (64, 128):
        x, groups = xp.array(normal(b, n, p)), xp.array(np.arange(n) % c)
        costs.append(counted(partial(xc.manova, x, groups, test=test)))
    assert costs[0].launches == costs[1].launches <= 60
    assert not costs[1].loops
    if test != "roy":  # whose law is computed on the host
        assert costs[1].syncs <= 3
        assert costs[0].bytes_to_host == costs[1].bytes_to_host
    # The other criteria factor a copy of the residuals, which may be as large as the data.
    assert costs[1].peak <= (3 if test == "pillai" or p >= c else 3.5) * x.nbytes


@on_cupy
@pytest.mark.parametrize(
    "options",
    [{}, {"family_axis": 0, "test": "wilks"}, {"covariates": normal(60), "strata": THREE // 9}],
)
def test_a_block_of_permutations_has_a_fixed_cost(xp, options):
    def cost(b, blocks):
        x, count = xp.array(normal(b, 60, 5)), 1024 * blocks - 1
        return counted(partial(xc.manova, x, THREE, n_resamples=count, rng=0, **options))

    two, three, larger = cost(4, 2), cost(4, 3), cost(16, 3)
    assert two.syncs == three.syncs == larger.syncs
    assert two.bytes_to_host == three.bytes_to_host
    assert three.launches == larger.launches
    assert options or three.launches - two.launches <= 4 * 8  # in four blocks of 256
    assert three.peak <= 1.05 * two.peak


@on_cupy
def test_a_large_batch_takes_fewer_permutations_at_a_time(xp, monkeypatch):
    from xcanon._backend.cupy.backend import CupyBackend

    monkeypatch.setattr(CupyBackend, "block_size", 2**15)
    monkeypatch.setattr("xcanon._inference.permutation.pvalues._LEAST_ROOM", 0)
    peaks = []
    for b in (16, 64):
        x = xp.array(normal(b, 12, 5))
        peaks.append(counted(partial(xc.manova, x, THREE[:12], n_resamples=255, rng=0)).peak)
    assert peaks[1] < 1.5 * peaks[0]


@on_cupy
@pytest.mark.parametrize("test", TESTS[1:])
def test_many_variables_take_no_loop_over_the_batch(xp, test):
    x = xp.array(normal(3, 90, 40))
    call = partial(xc.manova, x, np.arange(90) % 4, test=test, n_resamples=7, rng=0)
    assert not counted(call).loops


@on_jax
@pytest.mark.parametrize("case", ["groups", "traced groups", "signs"])
def test_compiled_memory_does_not_grow_with_the_resamples_of_a_key(xp, case):
    import jax

    def memory(count):
        def pvalue(x, codes, key):
            options = {"n_resamples": count, "rng": key}
            if case == "signs":
                return xc.hotelling(x, **options).permutation_pvalue
            groups = THREE[:30] if case == "groups" else codes
            return xc.manova(x, groups, n_groups=3, **options).permutation_pvalue

        arguments = xp.array(normal(4, 30, 2)), xp.array(THREE[:30]), jax.random.key(0)
        found = jax.jit(pvalue).lower(*arguments).compile().memory_analysis()
        return found.temp_size_in_bytes

    assert memory(10**6) <= 1.05 * memory(4000)


@on_jax
def test_a_key_gives_one_answer_with_and_without_jit(xp):
    import jax

    def pvalues(x, key):
        result = xc.manova(x, THREE, n_resamples=2500, rng=key, family_axis=0)
        return result.permutation_pvalue, result.fwer_pvalue

    x, key = normal(4, 60, 2), jax.random.key(0)
    found = xp.host(jax.jit(pvalues)(xp.array(x), key))
    close(xp, found, xp.host(pvalues(xp.array(x), key)))
    close(xp, found, pvalues(x, 0), atol=0.05)


@on_jax
def test_a_traced_design_is_enumerated_block_by_block(xp):
    import jax

    x, groups = normal(2, 9, 2), THREE[:9]
    call = partial(xc.manova, n_groups=3, n_resamples=3000)
    found = jax.jit(call)(xp.array(x), xp.array(groups), rng=jax.random.key(0))
    close(xp, xp.host(found.permutation_pvalue), call(x, groups).permutation_pvalue)


@on_jax
@pytest.mark.parametrize("field", ["pvalue", "permutation_pvalue", "fwer_pvalue"])
def test_a_pvalue_with_no_derivative_says_so(xp, field):
    import jax

    def loss(x, field):
        result = xc.manova(x, THREE[:12], test="roy", n_resamples=9, rng=0, family_axis=0)
        return getattr(result, field).sum()

    x = xp.array(normal(2, 12, 2))
    with pytest.raises(NotImplementedError, match="derivative"):
        jax.eval_shape(jax.grad(partial(loss, field=field)), x)
    assert jax.eval_shape(jax.grad(partial(loss, field="statistic")), x).shape == x.shape


@on_cupy
def test_omitted_rows_make_no_block_of_permutations_synchronise(xp):
    x = normal(4, 30, 2)
    x[1, 3] = np.nan
    call = partial(xc.manova, xp.array(x), THREE[:30], nan_policy="omit", rng=0)
    one, two = (counted(partial(call, n_resamples=count)) for count in (255, 511))
    assert one.syncs == two.syncs
