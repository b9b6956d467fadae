"""Trace the gradient of every entry of the table, and compile nothing.

`make trace-jax` runs this on each version of JAX. The suite does not collect it, since
test_derivative_table.py compiles the same gradients.
"""

import jax
import pytest

from tests.support.derivative_table import TABLE, Case, arguments_of
from tests.test_derivative_table import floating_results


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("entry", TABLE, ids=str)
def test_gradient_can_be_traced(xp, entry):
    def total(given):
        results = floating_results(entry, Case(entry.shape, given, entry.ridge))
        return sum(result.sum() for result in results.values())

    arguments = arguments_of(entry.shape)
    gradient = jax.eval_shape(jax.grad(total), arguments)
    assert all(gradient[name].shape == array.shape for name, array in arguments.items())
