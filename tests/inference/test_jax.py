"""Inference under JAX's transformations."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import normal
from tests.support.inference_cases import TESTS, close

pytestmark = pytest.mark.only("jax-float64")

X, THREE = normal(18, 3), np.arange(18) % 3


def assert_derivatives(xp, function, arguments, order):
    """Derivatives along a line agree with differences of the values that NumPy gives."""
    import jax

    steps = [normal(*array.shape, seed=9) for array in arguments]

    def along(t):
        return function(*(array + t * step for array, step in zip(arguments, steps, strict=True)))

    before, here, after = (np.array(along(t)) for t in (-1e-4, 0, 1e-4))
    mix = np.cos(np.arange(len(here)))
    slope = jax.grad(lambda t: jax.numpy.stack(along(t)) @ mix)
    expected = [(after - before) @ mix / 2e-4, (after - 2 * here + before) @ mix / 1e-8]
    found = jax.jit(slope if order == 1 else lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    close(xp, found, expected[0] if order == 1 else expected, 1e-5)


def test_criteria_have_two_derivatives(xp):
    def criteria(x, predictors):
        return [xc.linear_test(x, predictors, test=test).f for test in TESTS]

    assert_derivatives(xp, criteria, (X, normal(18, 3, seed=2)), order=2)


def test_sums_of_repeated_roots_have_gradients(xp):
    corners = np.array([[a, b, c] for a in (-1, 1) for b in (-1, 1) for c in (-1, 1)], float)
    x = corners + np.roll(corners, 1, axis=1) * np.roll(corners, 2, axis=1)  # three roots of 1

    def criteria(x):
        return [xc.linear_test(x, corners, test=test).statistic for test in TESTS[:3]]

    assert_derivatives(xp, criteria, (x,), order=1)


def test_vmap_over_data_labels_and_keys_returns_a_record(xp):
    import jax

    x = normal(3, 18, 3)
    x[0] += 9 * (THREE == 0)[:, None]
    codes, keys = np.stack([THREE, THREE[::-1], THREE + 1]), jax.random.split(jax.random.key(0), 3)

    def test(x, codes, key):
        return xc.manova(x, codes, n_groups=3, n_resamples=1999, rng=key)

    result = jax.jit(jax.vmap(test))(xp.array(x), codes, keys)
    expected = xc.manova(x[:2], codes[:2], n_groups=3, n_resamples=9999, rng=0)
    close(xp, result.pvalue, [*expected.pvalue, np.nan])  # a code is out of range in the last
    close(xp, result.permutation_pvalue, [*expected.permutation_pvalue, np.nan], atol=0.04)
    assert result.fwer_pvalue is None


def test_column_sets_of_several_sizes_share_programs(xp):
    x, options = (
        normal(8, 5),
        {"n_resamples": 99, "column_sets": [[0, 1, 2], [4, 1, 2, 3], [3, 0, 4]]},
    )
    result, expected = (xc.manova(one, [0, 1] * 4, **options) for one in (xp.array(x), x))
    close(xp, xp.host(result.pvalue), expected.pvalue)
    close(xp, xp.host(result.fwer_pvalue), expected.fwer_pvalue)


@pytest.mark.parametrize("function", [lambda x, **o: xc.manova(x, THREE, **o), xc.mardia])
def test_a_trace_needs_a_source_of_draws(xp, function):
    import jax

    with pytest.raises(ValueError, match="would freeze the draws"):
        jax.eval_shape(lambda x: function(x, n_resamples=9), xp.array(X))
