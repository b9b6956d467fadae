"""Tail probabilities and their derivatives against mpmath, on both sides of underflow."""

import re

import mpmath
import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted, emulator
from tests.support.obenchain import every_library
from tests.support.tail_cases import cases
from xcanon._backend import HOST, backend_of
from xcanon._core.special import tails

LAWS = {
    "beta": tails.beta_log_tail,
    "f": tails.f_log_tail,
    "chi2": tails.chi2_log_tail,
    "chi2_below": tails.chi2_log_cdf,
    "normal": tails.normal_log_tail,
}


def log_tail(x, *others, law):
    return LAWS[law](backend_of(x), x, *others)


@pytest.mark.only("numpy", "strict", "jit", "torch", "cupy")
@pytest.mark.parametrize("law", LAWS)
def test_accuracy_up_to_ten_million_degrees_of_freedom(xp, law):
    *arguments, expected = cases(law)
    found, tolerance = xp(log_tail, *arguments, law=law), 1e-10 if xp.double else 1e-4
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-37)
    representable = expected > -87
    assert np.abs(np.expm1(found - expected))[representable].max() < tolerance


def log_beta_tail(x, a, b):
    with mpmath.workdps(40):
        x, a, b = map(mpmath.mpf, (x, a, b))
        width = 1 / abs((a - 1) / x - (b - 1) / (1 - x))
        points = [x + k * width for k in (0, 1, 4, 16, 64, 256) if x + k * width < 1]

        def log_density(u):
            return (a - 1) * mpmath.log(u) + (b - 1) * mpmath.log1p(-u)

        area = mpmath.quad(lambda u: mpmath.exp(log_density(u) - log_density(x)), [*points, 1])
        return float(mpmath.log(area / mpmath.beta(a, b)) + log_density(x))


@pytest.mark.parametrize(
    ("x", "a", "b"),
    [(0.01, 2, 7), (0.009, 2, 5e4), (0.02, 0.5, 5e4), (0.9, 500, 5000), (1e-6, 2.5, 5e8)],
)
def test_beta_and_f(x, a, b):
    expected = pytest.approx(log_beta_tail(x, a, b), rel=1e-11)
    assert tails.beta_log_tail(HOST, np.array(x), a, b) == expected
    assert tails.f_log_tail(HOST, np.array(b * x / (a * (1 - x))), 2 * a, 2 * b) == expected


@pytest.mark.parametrize(("x", "df"), [(5, 7), (2000, 3), (2e5, 1e5), (1e300, 1)])
def test_chi_squared_and_normal(x, df):
    expected = float(mpmath.log(mpmath.gammainc(df / 2, x / 2, mpmath.inf, regularized=True)))
    assert tails.chi2_log_tail(HOST, np.array(float(x)), df) == pytest.approx(expected, rel=1e-11)
    expected = float(mpmath.log(mpmath.ncdf(-mpmath.sqrt(df))))
    assert tails.normal_log_tail(HOST, np.sqrt(df)) == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(("x", "df"), [(5, 7), (1e-200, 7), (100, 1500), (8e4, 1e5)])
def test_chi_squared_from_below(x, df):
    expected = float(mpmath.log(mpmath.gammainc(df / 2, 0, x / 2, regularized=True)))
    assert tails.chi2_log_cdf(HOST, np.array(float(x)), df) == pytest.approx(expected, rel=1e-11)


def all_tails(x, df):
    be = backend_of(x)
    logs = tails.chi2_log_tail(be, x, df), tails.f_log_tail(be, x, df, 2)
    return *map(be.xp.exp, logs), tails.beta_tail(be, x, 1, df)


@every_library
def test_the_ends_and_bad_parameters(xp):
    found = xp(all_tails, np.array([-1, 0, 0.5, np.inf, np.nan]), np.array([[2], [0]]))
    for tail, inside in zip(found, [np.exp(-0.25), 2 / 3, 0.25], strict=True):
        np.testing.assert_allclose(tail, [[1, 1, inside, 0, np.nan], [np.nan] * 5], rtol=xp.floor)


@pytest.mark.only("cupy")
@pytest.mark.parametrize("law", LAWS)
def test_the_kernel_agrees_with_its_portable_twin(xp, law):
    values = [-np.inf, -2, 0, 1e-30, 0.25, 0.75, 1, 9, 1e18, np.inf, np.nan]
    x, a, b = np.ix_(values, [0.01, 3, 0, np.nan], [0.5, 40, -1])
    given = {"beta": (x, a, b, 1 - x), "f": (x, a, b), "normal": (x,)}.get(law, (x, a * b))
    given = [xp.array(value) for value in given]
    be = backend_of(given[0])
    twin = tails.portable_log_tail(be, law, *be.xp.broadcast_arrays(*given))
    for order in emulator().SCHEDULES:
        with emulator().schedule(order), emulator().guarded():
            found = be.kernel("log_tail", law, *given)
        np.testing.assert_allclose(xp.host(found), xp.host(twin), rtol=20 * xp.floor, atol=1e-37)


@pytest.mark.only("cupy")
def test_a_tail_is_one_launch_however_its_arguments_broadcast(xp):
    f, df = np.arange(1.0, 25).reshape(2, 3, 4), np.arange(1.0, 9)
    for shape, launches in [((), 1), ((2, 1, 1), 1), ((3, 1), 1), ((4,), 1), ((2, 1, 4), 2)]:
        df1 = np.resize(df, shape)
        given = xp.array(f), xp.array(df1), 7
        cost = counted(lambda given=given: log_tail(*given, law="f"))
        assert (cost.launches, cost.syncs) == (launches, 0)
        expected = tails.f_log_tail(HOST, f, df1, 7)
        np.testing.assert_allclose(xp.host(log_tail(*given, law="f")), expected, rtol=xp.floor)


def exact_beta(x, a, b):
    return mpmath.log(mpmath.betainc(b, a, 0, 1 - x, regularized=True))


EXACT = {
    "beta": (exact_beta, [(0.25, 1, 2), (0.5, 3, 3), (0.875, 2.5, 9), (0.0625, 4, 1)]),
    "f": (
        lambda f, df1, df2: exact_beta(df1 * f / (df1 * f + df2), df1 / 2, df2 / 2),
        [(1, 4, 20), (2, 2, 2), (0.125, 3, 7), (900, 6, 400)],
    ),
    "chi2": (
        lambda x, df: mpmath.log(mpmath.gammainc(df / 2, x / 2, mpmath.inf, regularized=True)),
        [(1, 1), (9, 2), (3, 16), (4000, 30)],
    ),
    "normal": (lambda z: mpmath.log(mpmath.ncdf(-z)), [(0,), (-2,), (0.5,), (40,)]),
}


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("law", EXACT)
def test_derivatives_in_the_statistic_and_the_degrees_of_freedom(xp, law):
    import jax

    exact, points = EXACT[law]
    gradient = jax.jit(jax.grad(lambda columns: log_tail(*columns, law=law).sum()))
    found = xp.host(gradient([xp.array(column) for column in np.array(points, float).T]))
    with mpmath.workdps(60):
        orders = np.eye(len(found), dtype=int).tolist()
        h = mpmath.mpf(10) ** -20
        expected = [[float(mpmath.diff(exact, at, n, h=h)) for at in points] for n in orders]
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.only("jit-float64")
def test_second_derivatives_and_the_ends(xp):
    import jax

    slope = jax.grad(lambda x: log_tail(x, 4, law="chi2"))
    both = jax.jit(jax.vmap(jax.value_and_grad(slope)))
    x = np.array([0.5, 7, 0, np.inf])
    # The log of the tail is log(1 + x / 2) - x / 2.
    inside = [1 / (2 + x[:2]) - 0.5, -1 / (2 + x[:2]) ** 2]
    np.testing.assert_allclose(both(xp.array(x)), np.c_[inside, np.zeros((2, 2))], rtol=1e-10)


@pytest.mark.only("jit-float32")
def test_manova_exports_for_cuda_with_no_callback(xp):
    import jax

    test = jax.jit(lambda x: xc.manova(x, np.arange(30) % 3))
    exported = jax.export.export(test, platforms=["cuda"])(xp.array(np.ones((4, 30, 5))))
    targets = re.findall(r"custom_call @(\w+)", exported.mlir_module())
    assert not [name for name in targets if "callback" in name or "lapack" in name]


@pytest.mark.only("jax-float32", "jit-float32")
def test_a_result_from_the_host_refuses_a_derivative_only_when_it_is_used(xp):
    import jax

    def both(x):
        return x * x, xc.laws.centered_leverage(20, 3).sf(x)

    both, x = jax.jit(both) if xp.traced else both, xp.array(0.25)
    assert jax.grad(lambda x: both(x)[0])(x) == 0.5
    with pytest.raises(NotImplementedError, match="There is no derivative of a law"):
        jax.grad(lambda x: both(x)[1])(x)
    used, unknown = jax.jacfwd(both)(x)
    assert used == 0.5
    assert np.isnan(unknown)


@pytest.mark.parametrize("df", [1, 2, 3, 8, 45, 64])
def test_many_chi2_tails_on_one_whole_df_come_from_a_finite_sum(df):
    x = np.array([0, 1e-9, 0.3, df, 5 * df, 700, 1400])
    expected = [float(mpmath.gammainc(df / 2, own / 2, mpmath.inf, regularized=True)) for own in x]
    x, expected = [*x, -1, 1e9, np.inf, np.nan], [*expected, 1, 0, 0, np.nan]
    found = tails.chi2_tail(HOST, np.tile(x, (400, 1)), np.full((1, 11), float(df)))
    np.testing.assert_allclose(found[-1], expected, rtol=1e-12)
