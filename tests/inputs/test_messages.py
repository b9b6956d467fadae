"""The remedy that a message gives must be a right one."""

import re

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import normal
from tests.support.libraries import UNCOMPILED


@pytest.mark.only(*UNCOMPILED, "jax")
def test_the_advice_for_weights_that_sum_to_one_holds_the_level(xp):
    w = np.random.default_rng(0).exponential(size=200)
    w /= w.sum()
    with pytest.raises(ValueError, match="Kish") as caught:
        xp(xc.whiten, normal(200, 2), weights=w)
    advised = eval(re.findall(r"`(.*?)`", str(caught.value))[-1], {"w": w})
    pvalues = xc.hotelling(normal(1000, 200, 2), weights=advised).pvalue
    assert 0.03 < np.mean(pvalues < 0.05) < 0.07


def test_a_test_that_such_weights_leave_no_rows_gives_that_advice_too():
    with pytest.warns(xc.SaturatedWarning, match="Kish"):
        xc.manova(normal(50, 2), np.arange(50) % 2, weights=np.full(50, 0.02))


def test_complex_data_are_refused_with_the_cost_of_splitting_them(xp):
    with pytest.raises(TypeError, match=r"not supported.*twice the rows"):
        xp(xc.whiten, np.ones((3, 2), np.complex64))
