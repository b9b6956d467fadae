"""Eager calls under JAX's strictest settings, on valid data with a dead column."""

import pytest

from tests.backend.test_devices import TABLE, Inputs, arrays_in

jax = pytest.importorskip("jax")

# Its distances must be those of rank 3.
WITHOUT_DEAD_COLUMN = {"form_from_distances"}


@pytest.mark.only("jax-float32")
@pytest.mark.parametrize("name", TABLE)
def test_checks_on_promotion_and_nan_find_nothing_inside(xp, name):
    inputs = Inputs(xp.array)
    if name not in WITHOUT_DEAD_COLUMN:
        inputs.x = inputs.x.at[:, 1].set(5)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.debug_infs(True),
    ):
        jax.block_until_ready(arrays_in(TABLE[name](inputs)))
        assert jax.config.jax_debug_nans
        assert jax.config.jax_numpy_rank_promotion == "raise"
