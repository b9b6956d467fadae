"""A hypothesis tested against the error of a larger model, as in a table of type 2."""

from functools import partial

import numpy as np
import pytest

from tests.support.geometry import normal
from tests.support.inference_cases import TESTS, close, one_hot, residuals, run, uncompiled_double
from xcanon._backend import public
from xcanon._inference.hypothesis.terms import read_terms
from xcanon._inference.linear.arguments import Options, Resampling, read_responses
from xcanon._inference.linear.classical import observe_terms
from xcanon._inference.linear.driver import run_test
from xcanon._inputs.arrays import receive

LEVELS = np.random.default_rng(0).integers(0, [3, 2], (40, 2))  # unbalanced
A, B = (one_hot(column)[:, 1:] for column in LEVELS.T)
CELLS = one_hot(LEVELS @ [2, 1])  # spans the intercept, A and B too


@public
def a_after_b(x, test="pillai", weights=None, n_resamples=0):
    options = Options(Resampling(n_resamples, rng=n_resamples or None), weights=weights)
    responses = read_responses(receive(x, "x"), {}, {}, options)
    tables = {"covariates": B, "predictors": A, "other_terms": CELLS}
    terms = read_terms(responses.data, {k: receive(v, k) for k, v in tables.items()}, None)
    observe = partial(observe_terms, responses, terms, test, None)
    return run_test(test, responses, observe, [B, A, CELLS])


@uncompiled_double
@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("weighted", [False, True])
def test_the_error_is_that_of_the_full_model(xp, test, weighted):
    x = normal(40, 3) + A[:, :1] + 5 * A[:, 1:] * B
    weights = np.arange(40) % 3 if weighted else None
    rows = np.repeat(np.arange(40), 1 if weights is None else weights)
    reduced, both, full = (residuals(x[rows], d[rows]) for d in (B, np.c_[A, B], CELLS))
    roots = np.linalg.eigvals(
        np.linalg.solve(full.T @ full, reduced.T @ reduced - both.T @ both)
    ).real
    expected = [np.sum(roots / (1 + roots)), np.prod(1 / (1 + roots)), roots.sum(), roots.max()]
    found = run(xp, a_after_b, x, test=test, weights=weights)
    close(xp, found.statistic, expected[TESTS.index(test)])
    if test == "pillai":
        assert (found.df1, found.df2) == (6, 2 * (len(rows) - 6 - 3 + 2))


def test_permutations_ignore_a_large_effect_of_the_other_terms():
    x, interaction = normal(20, 40, 2), residuals(A[:, :1] * B, A, B)
    plain, moved = (a_after_b(y, n_resamples=199) for y in (x, x + 100 * (interaction + B)))
    np.testing.assert_array_equal(plain.permutation_pvalue, moved.permutation_pvalue)
    assert np.abs(plain.permutation_pvalue - plain.pvalue).max() < 0.15
