"""A derivative rule that is exact only to the second order refuses a third derivative."""

from functools import partial

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import normal

CALLS = {"symmetric whitening": partial(xc.whiten, symmetric=True), "rank_scores": xc.rank_scores}


def along_a_line(xp, name):
    x, direction, weights = (xp.array(normal(8, 2, seed=seed)) for seed in range(3))
    return lambda t: (CALLS[name](x + t * direction) * weights).sum()


@pytest.mark.only("torch-float64")
@pytest.mark.parametrize("name", CALLS)
def test_pytorch_refuses(xp, name):
    import torch

    t = xp.array(np.zeros(())).requires_grad_()
    value = along_a_line(xp, name)(t)
    for _ in range(2):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"second derivative of .?{name}"):
        torch.autograd.grad(value, t)


@pytest.mark.slow
@pytest.mark.only("jit-float64")
def test_jax_refuses(xp):
    import jax

    second = jax.grad(jax.grad(along_a_line(xp, "symmetric whitening")))
    with pytest.raises(NotImplementedError, match="second derivative of symmetric whitening"):
        jax.eval_shape(jax.grad(second), 0.0)
