"""The laws that replace R's F laws where few degrees of freedom are left."""

import numpy as np
import pytest
from scipy import special, stats

import xcanon as xc
from tests.support.geometry import normal
from tests.support.inference_cases import TESTS, close, every_library, run
from xcanon._backend import HOST
from xcanon._inference.hypothesis import closer_laws
from xcanon._inference.hypothesis.criteria import Dimensions, Score, degrees_of_freedom, log_pvalue


def dimensions(p, q, v, dtype=float):
    return Dimensions(*np.array([[p], [q], [v]], dtype))


def null_scores(test, p, q, v, count):
    rng = np.random.default_rng(0)
    if test == "wilks":
        return -np.log(rng.beta((v - np.arange(p)) / 2, q / 2, (count, p))).sum(axis=1)
    effect, error = (one @ one.mT for one in (rng.standard_normal((count, p, df)) for df in (q, v)))
    return np.linalg.trace(np.linalg.solve(error + effect if test == "pillai" else error, effect))


@pytest.mark.parametrize(
    ("test", "p", "q", "v"),
    [
        *(("pillai", *size) for size in [(2, 2, 3), (4, 5, 6), (12, 12, 17)]),
        *(("wilks", *size) for size in [(5, 4, 5), (12, 12, 12), (10, 1000, 15), (100, 100, 110)]),
        *(
            ("hotelling_lawley", *size)
            for size in [(4, 4, 5), (10, 9, 12), (12, 12, 17), (5, 4, 15)]
        ),
    ],
)
def test_level_where_that_of_r_is_off(test, p, q, v):
    scores = null_scores(test, p, q, v, 10_000).astype(np.float32)
    with HOST.context():
        pvalues = np.exp(log_pvalue(HOST, test, Score(scores), dimensions(p, q, v, np.float32)))
    assert 0.03 < np.mean(pvalues <= 0.05) < 0.062
    assert 0.004 < np.mean(pvalues <= 0.01) < 0.015


@pytest.mark.parametrize(("p", "q", "v"), [(5, 4, 5), (9, 40, 11.5), (300, 200, 400)])
def test_the_law_for_wilks_has_its_cumulants(p, q, v):
    size, a = dimensions(p, q, v), (v - np.arange(p)) / 2
    law = closer_laws.wilks(HOST, *size, degrees_of_freedom("wilks", size)[1])
    found = [law.shift + law.scale, 2 * law.scale**2 / law.df1, 8 * law.scale**3 / law.df1**2]
    expected = [
        abs(np.sum(special.polygamma(k, a + q / 2) - special.polygamma(k, a))) for k in range(3)
    ]
    assert law.needed
    np.testing.assert_allclose(np.ravel(found), expected, rtol=5e-3)


@every_library
@pytest.mark.parametrize("test", TESTS[:3])
def test_each_data_set_gets_the_law_of_its_own_size(xp, test):
    x, predictors = xp.stored(normal(2, 22, 10)), xp.stored(normal(22, 9, seed=1))
    x[1, :, 2:] = 0
    result = run(xp, xc.linear_test, x, predictors, test=test)
    as_in_r = stats.f.sf(result.f, result.df1, result.df2)
    close(xp, result.pvalue[1], as_in_r[1])
    assert abs(result.pvalue[0] - as_in_r[0]) > 0.003
    close(xp, result.pvalue[0], xc.linear_test(x[0], predictors, test=test).pvalue, 1e-8, 1e-3)


@pytest.mark.only("jax-float64")
@pytest.mark.parametrize("test", TESTS[:3])
def test_derivatives_in_the_score_and_the_degrees_of_freedom(xp, test):
    import jax

    from xcanon._backend import backend_of

    def along(t):
        v = np.array([12.0, 14.5, 200]) + t
        size = Dimensions(10 + 0 * v, 9 + 0 * v, v)
        value = {"pillai": [4.5, 4, 0.5], "wilks": [12, 9, 0.5]}.get(test, [150, 40, 0.5])
        with HOST.context():
            return log_pvalue(backend_of(v), test, Score(np.array(value) + t), size).sum()

    close(xp, jax.jit(jax.grad(along))(0.0), (along(1e-5) - along(-1e-5)) / 2e-5, 1e-5)
