"""On CuPy a call assumes that it finds no flag if the last found none. No result may show it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal

pytestmark = pytest.mark.only("cupy-float64")

CLEAN, GROUPS = normal(3, 20, 3), np.arange(20) % 2


def spoilt(value, at=(1, slice(None), 2)):
    x = CLEAN.copy()
    x[at] = value
    return x


@pytest.mark.parametrize("function", [xc.canonical_form, xc.rank, lambda x: xc.fit(x).whiten(x)])
def test_singular_data_after_clean_data_take_the_fallback(xp, function):
    for x in CLEAN, CLEAN, spoilt(7), spoilt(7), CLEAN, CLEAN:
        assert_allclose(xp(function, x), function(x), atol=xp.floor)


def test_a_record_keeps_nothing_from_a_wrong_guess(xp):
    """A whitener keeps its determinant, which takes another route for variables in a relation."""

    def log_prob(x):
        return xc.fit(x).log_prob(x)

    for x in CLEAN, CLEAN, spoilt(2 * CLEAN[1, :, 0]):
        assert_allclose(xp(log_prob, x), log_prob(x), rtol=xp.floor)


def test_an_error_after_clean_data_names_its_cause(xp):
    for _ in range(2):
        xp(xc.whiten, CLEAN)
    with pytest.raises(ValueError, match=r"data set 1") as caught:
        xp(xc.whiten, spoilt(np.nan, (1, 4, 2)))
    assert caught.value.__context__ is None


def test_a_warning_after_clean_data_is_given_once(xp):
    xp(xc.whiten, CLEAN, weights=np.ones(20))
    with pytest.warns(xc.SaturatedWarning) as caught:
        xp(xc.whiten, CLEAN, weights=1.0 * (np.arange(20) < 4))
    assert len(caught) == 1


def test_a_generator_is_drawn_from_once(xp):
    def pvalues(x, rng):
        return xc.manova(x, GROUPS, n_resamples=19, rng=rng).permutation_pvalue

    xp(pvalues, CLEAN, 0)
    assert_array_equal(xp(pvalues, spoilt(7), np.random.default_rng(1)), xp(pvalues, spoilt(7), 1))


def test_data_that_keep_raising_flags_are_read_once(xp):
    clean, singular = xp.array(CLEAN), xp.array(spoilt(7))
    assert counted(lambda: xc.fit(clean)).syncs == 1
    assert counted(lambda: xc.canonical_form(singular)).kernels["basis"] == 1
