"""The law of Roy's largest root: against exact arithmetic, and by simulation."""

import mpmath
import numpy as np
import pytest
from scipy import stats

import xcanon as xc
from tests.support.geometry import normal
from tests.support.inference_cases import (
    assert_level,
    close,
    every_library,
    one_hot,
    run,
    textbook,
)
from xcanon._backend import HOST
from xcanon._inference.hypothesis.largest_root import largest_root_log_tail


def log_tail(root, p, q, v):
    return largest_root_log_tail(HOST, np.asarray(root, float), *np.array([p, q, v], float))


def by_powers(root, p, q, v, digits=120):
    """De Bruijn's determinant for the powers of x, whose entries follow by parts."""
    with mpmath.workdps(digits):
        s, a, b = min(p, q), mpmath.mpf(abs(p - q) + 1) / 2, mpmath.mpf(v - p + 1) / 2

        def determinant(x):
            single = [mpmath.betainc(a + i, b, 0, x) for i in range(s)]
            double = [mpmath.betainc(2 * a + i, 2 * b, 0, x) for i in range(2 * s)]
            skew = mpmath.zeros(s + s % 2)
            for i in range(s):
                for j in range(i, s - 1):
                    edge = x ** (a + j) * (1 - x) ** b * single[i]
                    top = (a + j) * skew[i, j] + 2 * double[i + j] - edge
                    skew[i, j + 1] = top / (a + j + b)
                if s % 2:
                    skew[i, s] = single[i]
            return mpmath.det(skew - skew.T)

        x = mpmath.mpf(root) / (1 + mpmath.mpf(root))
        return float(mpmath.log(1 - mpmath.sqrt(determinant(x) / determinant(mpmath.mpf(1)))))


@pytest.mark.parametrize(
    ("p", "q", "v"), [(2, 2, 2), (5, 2, 57), (3, 3, 3), (3, 40, 4), (4, 7, 20.5), (13, 12, 40)]
)
def test_the_tail_agrees_with_exact_arithmetic(p, q, v):
    roots = [1e-9, 1e-3, 0.1, 0.4, 1, 2, 3, 5, 10, 30, 1e3, 1e6, 1e12]
    expected = [by_powers(root, p, q, v, digits=450) for root in roots]
    np.testing.assert_allclose(log_tail(roots, p, q, v), expected, rtol=1e-8, atol=1e-11)


def test_one_root_and_the_ends_of_the_range():
    np.testing.assert_allclose(log_tail([0.3], 4, 1, 20), stats.f.logsf(0.3 * 17 / 4, 4, 17))
    np.testing.assert_array_equal(log_tail([0, np.inf, np.nan], 3, 2, 9), [0, -np.inf, np.nan])
    assert np.isnan([log_tail([1], 3, 2, 2), log_tail([1], 0, 2, 9)]).all()


@pytest.mark.parametrize(("p", "q", "v"), [(2, 3, 1e7), (5, 20_000, 180_000), (150, 151, 400)])
def test_the_tail_falls_steadily_at_large_sizes(p, q, v):
    bound = stats.f.isf(1e-3, max(p, q), v - max(p, q) + q) * max(p, q) / (v - max(p, q) + q)
    found = log_tail(bound * np.geomspace(1e-2, 1e6, 60), p, q, v)
    assert found[0] > -1e-3 and -np.inf < found[-1] < -1e3
    assert np.all(np.diff(found) < 1e-9)


def simulated_roots(count, p, q, v, seed=0):
    """Of two Wishart matrices, with the error's Cholesky factor drawn as Bartlett does."""
    rng = np.random.default_rng(seed)
    lower = np.tril(rng.standard_normal((count, p, p)), -1)
    lower[:, range(p), range(p)] = np.sqrt(rng.chisquare(v - np.arange(p), (count, p)))
    effect = np.linalg.solve(lower, rng.standard_normal((count, p, q)))
    return np.linalg.eigvalsh(effect.mT @ effect)[:, -1]


@pytest.mark.parametrize(
    ("count", "p", "q", "v"), [(200_000, 3, 2, 8), (20_000, 5, 4, 10**7), (1000, 41, 35, 60)]
)
def test_level_by_simulation(count, p, q, v):
    pvalues = np.exp(log_tail(simulated_roots(count, p, q, v), p, q, v))
    for level in (0.5, 0.05, 20 / count):
        assert_level(pvalues, level)


@pytest.mark.usefixtures("no_kernels")
def test_level_of_the_test():
    assert_level(xc.manova(normal(4000, 60, 5), np.arange(60) % 3, test="roy").pvalue, 0.05)


@every_library
def test_the_pvalue_is_exact_and_f_stays_the_bound(xp):
    groups = np.arange(60) % 3
    x = xp.stored(normal(2, 60, 5) + np.array([0, 10])[:, None, None] * (groups == 0)[:, None])
    result = run(xp, xc.manova, x, groups, n_groups=3, test="roy")
    roots = np.array([textbook(one, one_hot(groups), test="roy") for one in x])
    close(xp, result.log_pvalue, [by_powers(root, 5, 2, 57) for root in roots], 1e-8)
    close(xp, result.f, roots * 54 / 5)
    assert (result.df1.tolist(), result.df2.tolist()) == ([5, 5], [54, 54])


@pytest.mark.parametrize("size", [(4, 2, 34), (7, 5, 12), (3, 1, 10**6)])
def test_a_large_batch_gets_the_tails_that_its_parts_get(size):
    roots = np.exp(np.random.default_rng(0).normal(np.log(5 / size[2]), 2, 5000))
    roots[:4] = 0, np.inf, np.nan, -1
    with np.errstate(all="ignore"):
        whole = log_tail(roots, *size)
        parts = [log_tail(own, *size) for own in np.split(roots, 5)]
    np.testing.assert_allclose(whole, np.concatenate(parts), rtol=1e-10, atol=1e-10)
