"""Section 4, corrected: each density by formula, by quadrature and against seeded simulation."""

import pickle

import mpmath
import numpy as np
import pytest
from scipy import integrate, special, stats

import xcanon as xc
from tests.support.geometry import uncompiled
from tests.support.obenchain import (
    TABLE_2_1_W,
    assert_near,
    centred,
    check_derivatives,
    every_library,
    form,
    normal,
    projection,
    squared_distances,
    traced,
)
from xcanon import laws

EDGE = (2 / 3) ** 0.5
LAWS = {
    laws.centered_leverage: lambda n, p: stats.beta(p / 2, (n - 1 - p) / 2, scale=(n - 1) / n),
    laws.squared_distance: lambda n, p: stats.beta(p / 2, (n - 1 - p) / 2, scale=2),
    laws.new_centered_leverage: lambda n, p: stats.f(p, n - p, scale=(n + 1) * p / n / (n - p)),
}
METHODS = ["pdf", "logpdf", "cdf", "sf", "logsf", "ppf", "isf"]


def assert_relative(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=0)


def assert_mean(values, expected):
    """A simulated mean is within four standard errors."""
    assert abs(np.mean(values) - expected) < 4 * np.std(values) / len(values) ** 0.5


def quad(function, low, high):
    return integrate.quad(function, low, high, epsabs=1e-11, epsrel=1e-11)[0]


def every_method(x, n, p):
    return tuple(getattr(law(n, p), method)(x) for law in LAWS for method in METHODS)


@every_library
@pytest.mark.jit_sample("float32")
def test_the_beta_and_f_laws(xp):
    x, n, p = np.array([0.015625, 0.25, 0.5, np.nan]), np.array([[4], [20], [90]]), np.array(2)
    expected = [getattr(law(n, p), method)(x) for law in LAWS.values() for method in METHODS]
    assert_relative(xp(every_method, x, n, p), expected, xp.floor)


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("n", "p"), [(3, 1), (12, 3), (7, 4)])
def test_each_law_has_mass_1_and_the_right_ends(law, n, p):
    ours, theirs = law(n, p), LAWS[law](n, p)
    middle, end = theirs.median(), theirs.support()[1]
    assert quad(ours.pdf, 0, middle) == pytest.approx(0.5, abs=1e-8)
    assert quad(ours.pdf, middle, end) == pytest.approx(0.5, abs=1e-8)
    outside = [-np.inf, -5, -0.1, end + 0.1, np.inf]
    assert ours.pdf(outside).tolist() == [0] * 5
    assert ours.cdf(outside).tolist() == [0, 0, 0, 1, 1]
    assert ours.sf([0, *outside]).tolist() == [1, 1, 1, 1, 0, 0]
    assert ours.ppf([0, 1]).tolist() == ours.isf([1, 0]).tolist() == [0, end]


@pytest.mark.parametrize(("n", "p"), [(3, 1), (9, 1), (9, 4)])
def test_the_laws_match_simulation(n, p):
    x = normal(8000, n + 1, p) @ normal(p, p) + 3
    fitted, gap = x[:, :n], x[:, n:] - x[:, :n].mean(axis=1, keepdims=True)
    total = centred(fitted).mT @ centred(fitted)
    samples = {
        laws.centered_leverage: projection(fitted)[:, 0, 0],
        laws.squared_distance: squared_distances(fitted)[:, 0, 1],
        laws.new_centered_leverage: (gap @ np.linalg.solve(total, gap.mT)).ravel(),
    }
    for law, sample in samples.items():
        assert stats.kstest(sample, law(n, p).cdf).pvalue > 1e-3


def test_log_tails_stay_accurate_where_the_tails_underflow():
    n, x = 100_000, np.array([1e-5, 1e-3, 0.1, 0.9])
    # With p = 2 the tails are powers.
    expected = (n - 3) / 2 * np.log1p(-x * n / (n - 1))
    assert_relative(laws.centered_leverage(n, 2).logsf(x), expected, 1e-11)
    assert_relative(laws.squared_distance(n, 2).logsf(x), (n - 3) / 2 * np.log1p(-x / 2), 1e-11)
    far = np.r_[x, 1e200]
    expected = -(n - 2) / 2 * np.log1p(far * n / (n + 1))
    assert_relative(laws.new_centered_leverage(n, 2).logsf(far), expected, 1e-11)
    for law in LAWS:
        assert np.isfinite(law(n, 7).logpdf(x)).all()
        assert law(n, 7).sf(law(n, 7).isf(1e-100)) == pytest.approx(1e-100, rel=1e-8, abs=0)


@pytest.mark.parametrize("function", [*LAWS, laws.log_uniform_density, laws.sample_forms])
def test_a_law_needs_more_rows_than_p_plus_1(function):
    with pytest.raises(ValueError, match=r"n > p \+ 1; got n = 4 and p = 3"):
        function(4, 3)
    with pytest.raises(ValueError, match=r"`p` must be .*at least 1; got 0"):
        function(4, 0)


def test_bad_arguments_are_named():
    w = TABLE_2_1_W
    for call, message in [
        (lambda: laws.squared_distance(9, 1.5), "`p` must be a whole number"),
        (lambda: laws.squared_distance(np.inf, 1), "`n` must be"),
        (lambda: laws.squared_distance(9, 2).ppf([0.5, 95]), r"`q` .* \[0, 1\]; got 95"),
        (lambda: laws.squared_distance([8, 9], 2).sf([1, 1, 1]), "do not broadcast"),
        (lambda: laws.ThreePoints(variance=0), "`variance` must be finite and positive"),
        (lambda: laws.ThreePoints(shift=np.nan), "`shift` must be finite"),
        (lambda: laws.sample_forms(5, 2, size=-1), "`size` must be at least 0"),
        (lambda: laws.log_ratio_location(w, [0, 0, 1, 1, 2], 1), "two groups.* it has 3"),
        (lambda: laws.log_ratio_location(w, [0, 0, 1, 1, 1], -1), "`noncentrality` must be"),
        (lambda: laws.log_ratio_location(w[:3], [0, 0, 1], 1), r"n > p \+ 1"),
        (lambda: laws.log_ratio_dispersion(w, [1, 1, 0, 1, 1]), "`row_variances` holds 0 at row 2"),
        (lambda: laws.log_ratio_dispersion(w, [1, 1]), "one for each row of `w`"),
        (lambda: laws.log_ratio_dispersion(w, [1] * 5, weights=[1, 1, 1, 0, 0]), "got n = 3"),
        (lambda: laws.log_ratio_dispersion(w * np.nan, [1] * 5), "`w` holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@traced
def test_laws_pass_through_jit_and_vmap(xp):
    import jax

    law, three = pickle.loads(pickle.dumps((laws.centered_leverage(9, 2), laws.ThreePoints(1.5))))
    x = np.array([0.25, 0.5])
    found = jax.jit(jax.vmap(lambda a, b, x: (a.sf(x), b.pdf_w(x)), (None, None, 0)))(law, three, x)
    assert_near(found, (law.sf(x), three.pdf_w(x)), 1e-14)
    made = jax.jit(jax.vmap(lambda n: laws.centered_leverage(n, 2)))(np.array([9, 3]))
    assert_near(made.sf(0.25), [law.sf(0.25), np.nan], 1e-14)
    with pytest.raises(ValueError, match="`rng` is None under a JAX trace"):
        jax.jit(lambda like: laws.sample_forms(5, 2, like=like))(x)


@every_library
def test_one_seed_gives_the_same_forms_on_every_library(xp):
    expected = [form(x) for x in np.random.default_rng(5).standard_normal((4, 5, 2))]
    assert_near(xp(laws.sample_forms, 5, 2, size=4, rng=5, like=np.zeros(1)), expected, xp.floor)


@pytest.mark.only("jax-float64")
def test_a_key_gives_jax_forms(xp):
    import jax

    one, other = (xp.host(laws.sample_forms(5, 2, size=4, rng=jax.random.key(k))) for k in (0, 1))
    assert_near(one, [form(w) for w in one], 1e-12)
    assert not np.allclose(one, other)


def test_theorem_4_1_the_form_is_uniform_and_independent_of_the_moments():
    n, p = 7, 3
    mixing = normal(p, p) * [1, 10, 100]
    x = normal(8000, n, p) @ mixing + [5, -2, 0]
    w, drawn = xc.canonical_form(x), laws.sample_forms(n, p, size=8000, rng=1)
    for sample in (w, drawn):
        for k in range(p):  # the pivots of the uniform law are roots of Beta variables
            pivots = sample[:, n - 1 - k, k] ** 2 * (n - k) / (n - k - 1)
            assert stats.kstest(pivots, stats.beta((p - k) / 2, (n - 1 - p) / 2).cdf).pvalue > 1e-3
    moments = xc.scatter(x, [0] * n)
    mean, total, variance = moments.means[:, 0, 0], moments.total, mixing[:, 0] @ mixing[:, 0]
    assert stats.kstest(mean, stats.norm(5, (variance / n) ** 0.5).cdf).pvalue > 1e-3  # (4.10)
    assert stats.kstest(total[:, 0, 0] / variance, stats.chi2(n - 1).cdf).pvalue > 1e-3  # (4.11)
    rotation = w.mT @ centred(x) @ np.linalg.inv(np.linalg.cholesky(total)).mT
    assert stats.kstest(rotation[:, 1, 2], stats.uniform(-1, 2).cdf).pvalue > 1e-3  # (4.13)
    parts = [mean, total[:, 0, 1], w[:, 0, 0], rotation[:, 0, 0]]
    for power in (1, 2):  # (4.9)
        correlations = stats.spearmanr(np.transpose(parts) ** power).statistic
        assert_near(correlations, np.eye(4), 4 / 8000**0.5)


def test_the_beta_law_of_a_coordinate_holds_for_unoriented_axes():
    x, law = normal(8000, 7, 3), laws.centered_leverage(7, 1)
    assert stats.kstest(xc.stepwise(x).axes[:, -1, 2] ** 2, law.cdf).pvalue > 1e-3
    assert stats.kstest(xc.canonical_form(x[..., :1])[:, 2, 0] ** 2, law.cdf).pvalue > 1e-3
    assert stats.kstest(xc.canonical_form(x)[:, -1, 0] ** 2, law.cdf).pvalue < 1e-9


def test_corollary_4_2_turning_the_rows_leaves_the_law_alone():
    n, x = 6, normal(2, 8000, 6, 2) + 1
    turn = xc.helmert(n) @ stats.ortho_group.rvs(n - 1, random_state=0) @ xc.helmert(n).T  # (4.15)
    plain, turned = xc.canonical_form([x[0], x[1].mean(axis=1, keepdims=True) + turn @ x[1]])
    for row, column in [(0, 0), (3, 1), (5, 0)]:
        assert stats.ks_2samp(plain[:, row, column], turned[:, row, column]).pvalue > 1e-3
    printed = xc.helmert(n)[:, ::-1]  # (4.16) takes Q with its columns as printed
    swap = np.eye(n)[[1, 0, 2, 3, 4, 5]] - 1 / n
    assert_near(printed @ np.diag([-1, 1, 1, 1, 1]) @ printed.T, swap, 1e-14)


def test_4_12_the_constant_is_one_over_the_volume():
    assert np.exp(laws.log_uniform_density(5, 2)) == pytest.approx(0.0506605918212, rel=1e-11)
    n = np.array([3, 4, 9, 100_000])
    half_sphere = (n - 1) / 2 * np.log(np.pi) - special.gammaln((n - 1) / 2)
    assert_relative(laws.log_uniform_density(n, 1), -half_sphere, 1e-13)
    both = laws.log_uniform_density(12, [3, 8])  # a plane and its complement
    assert both[0] == pytest.approx(both[1], rel=1e-13)
    # In the chart of the planes [I, A], the volume element is det(I + A'A)^(-(n-1)/2).
    a = stats.multivariate_t(np.zeros(4), df=1, seed=0)
    points = a.rvs(100_000)
    chart = points.reshape(-1, 2, 2)
    volumes = np.linalg.det(np.eye(2) + chart.mT @ chart) ** -2 / a.pdf(points)
    assert_mean(volumes, np.exp(-laws.log_uniform_density(5, 2)))
    assert np.isfinite(laws.log_uniform_density(100_000, 300))


def log_location(n, p, strength, trace):
    kummer = mpmath.hyp1f1((n - 1) / 2, p / 2, strength * trace / 2, maxterms=10**6)
    return float(mpmath.log(kummer) - strength / 2)


def with_trace(n, p, trace):
    """Data whose two alternating groups have this Pillai trace."""
    groups = np.arange(n) % 2
    axes = np.linalg.qr(centred(np.c_[groups, normal(n, p)]))[0]
    return np.c_[axes[:, :2] @ np.sqrt([trace, 1 - trace]), axes[:, 2:]], groups


def test_check_values_of_the_densities_for_several_populations():
    for n, p, strength, trace, ratio in [
        (20, 3, 5, 0.3, 1.98420951888),
        (100, 5, 30, 0.25, 2085.24484083),
    ]:
        found = laws.log_ratio_location(*with_trace(n, p, trace), strength)
        assert np.exp(found) == pytest.approx(ratio, rel=1e-11)
    found = laws.log_ratio_dispersion(TABLE_2_1_W, [1, 1, 1, 4, 4])
    assert np.exp(found) == pytest.approx(1.35151641062, rel=1e-11)


def log_dispersion(w, variances):
    n, p = w.shape
    u = 1 / variances
    products = w.T @ (w * u[:, None]) - np.outer(u @ w, u @ w) / u.sum()
    scale = np.log(variances).sum() + np.log(u.mean())
    return -(p * scale + (n - 1) * np.linalg.slogdet(products)[1]) / 2


@every_library
def test_log_ratios_take_their_degrees_of_freedom_from_the_rank(xp):
    x, groups = with_trace(12, 2, 0.4)
    batch, variances = np.stack([x @ [[2, 1], [0, 3]], x * [1, 0]]), np.exp(normal(12))
    found = xp(laws.log_ratio_location, batch, groups, np.array([[0.0], [6]]), n_groups=2)
    assert_near(found, [[0, 0], [log_location(12, p, 6, 0.4) for p in (2, 1)]], xp.floor)
    expected = [log_dispersion(x[:, :p], variances) for p in (2, 1)]
    assert_near(xp(laws.log_ratio_dispersion, batch, variances), expected, xp.floor)


@pytest.mark.parametrize("n", [4, 1000, 100_000])
def test_log_ratios_stay_finite_and_right_for_large_n(n):
    x, groups = with_trace(n, 2, 0.3)
    strengths = [1e-9, 0.1, 3, 40, 700, 20_000]
    expected = [log_location(n, 2, strength, 0.3) for strength in strengths]
    found = laws.log_ratio_location(x, groups, strengths)
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10)
    assert np.isfinite(laws.log_ratio_location(x, groups, 1e15))
    variances = np.exp(3 * normal(n))
    found = laws.log_ratio_dispersion(x, variances * [[1], [1e250]])
    assert_relative(found, [log_dispersion(x, variances)] * 2, 1e-10)


@uncompiled
def test_n_does_not_multiply_the_rounding_of_the_dispersion_ratio(xp):
    x = xp.stored(normal(100_000, 3))
    variances = xp.stored(3 * np.exp(normal(100_000) * [[0], [0.01]]))
    expected = [0, log_dispersion(np.linalg.qr(centred(x))[0], variances[1])]
    assert_near(xp(laws.log_ratio_dispersion, x, variances), expected, 1e-9 if xp.double else 3e-4)


@pytest.mark.parametrize(("n", "p"), [(5, 1), (8, 2), (9, 4)])
def test_log_ratios_reweigh_the_uniform_law_into_the_simulated_one(n, p):
    groups, size = np.arange(n) < 3, 20_000
    uniform = laws.sample_forms(n, p, size=size, rng=2)
    variances, gap = 1 + 0.8 * groups, np.full(p, p**-0.5)
    for log_ratio, x in [
        (
            laws.log_ratio_location(uniform, groups, 3 * (n - 3) / n),
            normal(size, n, p) + np.outer(groups, gap),
        ),
        (
            laws.log_ratio_dispersion(uniform, variances),
            normal(size, n, p) * np.sqrt(variances)[:, None],
        ),
    ]:
        assert_mean(np.exp(log_ratio), 1)
        simulated, drawn = projection(x @ normal(p, p) + 7), uniform @ uniform.mT
        for row, column in [(0, 0), (0, 1), (0, -1), (-1, -1)]:
            assert_mean(np.exp(log_ratio) * drawn[:, row, column] - simulated[:, row, column], 0)


def test_the_location_ratio_has_mass_1_by_quadrature():
    n, p = 10, 3
    traces, weights = special.roots_sh_jacobi(40, (n - 3) / 2, p / 2)  # those of the null Beta law
    forms = [with_trace(n, p, trace)[0] for trace in traces]
    ratios = np.exp(laws.log_ratio_location(forms, np.arange(n) % 2, 12))
    assert ratios @ weights / weights.sum() == pytest.approx(1, abs=1e-11)


def test_log_ratios_with_weights_and_missing_rows():
    x, groups, variances = normal(8, 2), np.arange(8) % 2, np.exp(normal(8))
    counts = np.array([2, 1, 0, 1, 3, 1, 1, 2])
    spoilt = np.stack([x, x])
    spoilt[0, 2] = np.nan
    for function, by_row, rest in [
        (laws.log_ratio_location, groups, [4.0]),
        (laws.log_ratio_dispersion, variances, []),
    ]:
        repeated, omitted, whole = (
            function(np.repeat(x, k, axis=0), np.repeat(by_row, k), *rest)
            for k in (counts, np.sign(counts), 1)
        )
        assert_near(function(spoilt, by_row, *rest, weights=counts), [repeated] * 2, 1e-12)
        assert_near(function(spoilt, by_row, *rest, nan_policy="omit"), [omitted, whole], 1e-12)
        assert_near(function(spoilt, by_row, *rest, nan_policy="propagate"), [np.nan, whole], 1e-12)
        assert np.isnan(function(0 * x, by_row, *rest))


@traced
@pytest.mark.parametrize("spread", [0, 1, 4], ids=["equal", "moderate", "far apart"])
def test_derivatives_of_the_dispersion_ratio(xp, spread):
    x = normal(6, 3) * [1, 1, spread]
    check_derivatives(lambda x: laws.log_ratio_dispersion(x[:, :2], 2.0 ** x[:, 2]), x)


def three_point_densities(s2, w):
    shifted, spread = laws.ThreePoints(shift=1.5), laws.ThreePoints(variance=4)
    both = [(law.pdf_joint(s2, w), law.pdf_s2(s2), law.pdf_w(w)) for law in (shifted, spread)]
    return laws.ThreePoints().pdf_w(w), *both[0], *both[1]


@every_library
def test_check_values_of_4_17_to_4_26(xp):
    expected = [
        [0.986247110498, 1.97249422100],  # (4.17), both branches
        [0.138585610689, 0.483801542568],  # (4.19)
        [0.165338078202, 0.220079153932],  # (4.20)
        [0.783057938435, 2.76076765903],  # (4.21)
        [0.134485127602, 0.510415856335],  # (4.24)
        [0.152356399815, 0.244782643060],  # (4.25)
        [0.759213379645, 2.60301730164],  # (4.26)
    ]
    found = xp(three_point_densities, np.array([2, 0.5]), np.array([0.5, 0.75]))
    assert_relative(found, expected, 10 * xp.floor)


PARAMETERS = [(0, 1), (1.5, 1), (0, 4), (-2, 0.3)]


def over_w(density):
    """The integral over W₃, in the angle that removes the pole at the end."""
    angle, weights = special.roots_sh_legendre(80)
    angle = angle * np.pi / 2
    return density(EDGE * np.sin(angle)) * EDGE * np.cos(angle) @ weights * np.pi / 2


@pytest.mark.parametrize(("shift", "variance"), PARAMETERS)
def test_three_point_densities_have_mass_1_and_the_right_margins(shift, variance):
    law = laws.ThreePoints(shift, variance)
    assert over_w(law.pdf_w) == pytest.approx(1, abs=1e-10)
    assert quad(law.pdf_s2, 0, np.inf) == pytest.approx(1, abs=1e-10)
    assert over_w(lambda w: law.pdf_joint(3.0, w)) == pytest.approx(law.pdf_s2(3.0), abs=1e-10)
    assert quad(lambda s2: law.pdf_joint(s2, 0.6), 0, np.inf) == pytest.approx(law.pdf_w(0.6))
    assert not law.pdf_w([-0.1, 0.9, np.inf]).any() and not law.pdf_s2([-1, np.inf]).any()
    assert not law.pdf_joint([-1, 1, 1], [0.5, -0.1, 0.9]).any()
    assert np.isnan([law.pdf_w(np.nan), law.pdf_s2(np.nan), law.pdf_joint(1, np.nan)]).all()


@pytest.mark.parametrize(("shift", "variance"), PARAMETERS)
def test_three_point_densities_match_simulation(shift, variance):
    law = laws.ThreePoints(shift, variance)
    y = centred(normal(40_000, 3, 1) * np.sqrt([[1], [1], [variance]]) + [[0], [0], [shift]])
    s2, w = (y**2).sum(axis=(1, 2)), xc.canonical_form(y)[..., 0]
    assert_mean(w[:, 0] > w[:, 1], 0.5)  # the two branches of (4.17)
    for limit, reach in [(0.3, 1.0), (0.7, 4.0)]:
        assert_mean(w[:, 2] < limit, quad(law.pdf_w, 0, limit))
        assert_mean(s2 < reach, quad(law.pdf_s2, 0, reach))
        nodes, weights = special.roots_sh_legendre(40)
        joint = weights @ law.pdf_joint(reach * nodes[:, None], limit * nodes) @ weights
        assert_mean((s2 < reach) & (w[:, 2] < limit), joint * reach * limit)


def test_three_point_densities_far_from_the_null():
    for shift in (10, 100, 1e4):
        s2 = (shift * EDGE + np.array([-7, 0, 0.5, 25])) ** 2
        expected = np.exp(-((s2**0.5 - shift * EDGE) ** 2) / 2) * special.i0e(
            shift * EDGE * s2**0.5
        )
        assert_relative(laws.ThreePoints(shift).pdf_s2(s2), expected / 2, 1e-9)  # (4.20)
    for variance in (1e-6, 1e8):
        s2, kappa = np.array([1e-3, 500, 1e9]), (1 - variance) / (1 + 2 * variance)
        rate = min(1, 3 / (1 + 2 * variance))
        expected = np.exp(-rate * s2 / 2) * special.i0e(kappa * s2 / 2) / 2
        expected *= (3 / (1 + 2 * variance)) ** 0.5
        assert_relative(laws.ThreePoints(0, variance).pdf_s2(s2), expected, 1e-9)  # (4.25)
    assert 0 < laws.ThreePoints(100).pdf_w(0.816) < np.inf


def test_the_general_ratios_reduce_to_the_three_point_densities():
    w = xc.canonical_form(normal(5, 3, 1))
    last, null = w[:, 2, 0], laws.ThreePoints().pdf_w(w[:, 2, 0])
    location = np.exp(laws.log_ratio_location(w, [0, 0, 1], 2 * 1.5**2 / 3))
    assert_relative(location * null, laws.ThreePoints(shift=1.5).pdf_w(last), 1e-12)
    dispersion = np.exp(laws.log_ratio_dispersion(w, [1, 1, 4]))
    assert_relative(dispersion * null, laws.ThreePoints(variance=4).pdf_w(last), 1e-12)
