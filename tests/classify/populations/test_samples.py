"""Populations fitted to labelled rows: reference values, hard inputs and calibration."""

import numpy as np
import pytest
from scipy import special
from sklearn import datasets
from threadpoolctl import threadpool_limits

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.libraries import UNCOMPILED
from tests.support.obenchain import with_peak_bytes
from tests.support.population_problems import (
    ADDITIVE,
    definite,
    from_counts,
    general_rule,
    pooled,
    sampled_distances,
    student_posterior,
)

from_samples = xc.PopulationClassifier.from_samples
GROUPS = np.repeat([0, 1, 2], [12, 30, 18])


def sample(seed, p=3, groups=GROUPS):
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(groups.max() + 1, p))
    return rng.normal(size=(2, len(groups), p)) + means[groups]


def results(x, groups, new, **options):
    classifier = from_samples(x, groups, n_groups=3, **options)
    methods = (classifier.squared_distances, classifier.predict, classifier.predict_proba)
    return tuple(method(new, nan_policy="propagate") for method in methods)


def beside(z, column):
    return np.concatenate([z, np.broadcast_to(column, z.shape[:-1])[..., None]], axis=-1)


@pytest.mark.only(*UNCOMPILED, "jit-float64", "jax-float32")
def test_hard_inputs_in_one_batch(xp):
    """Each case holds the fitted and the new rows, and says which columns give the answer."""
    z, full = sample(0), sample(1, 4)
    units, offset = (1e200, 1e9) if xp.double else (1e25, 1e4)
    far = z + 1e3
    cases = {
        "plain": (full, 4, 1),
        "units": (full * [1e-6, 1, 1e6, 1], 4, 1),
        "huge": (full * units, 4, 1),
        "tiny": (full / units, 4, 1),
        "offset": (full + offset, 4, 1),
        "rounded constant": (beside(z, 0.1), 3, 1),
        "zeros": (beside(z, 0.0), 3, 1),
        "hidden singularity": (full + 30 - np.mean(full + 30, axis=-1, keepdims=True), 3, 1),
        # The sum's own rounding, 1e3 eps, is not in the three columns that give the answer.
        "rounded sum": (beside(far, 0.3 * far[..., 0] + 1.7 * far[..., 1]), 3, 10),
        "one-hot": (np.eye(4)[np.arange(120).reshape(2, 60) % 7 % 4], 3, 1),
    }
    data = xp.stored([case[0] for case in cases.values()])
    broken = data[:1].copy()
    broken[0, 0, 7, 2] = np.nan
    data = np.concatenate([data, broken])
    squares, labels, proba = xp(results, data[:, 0], GROUPS, data[:, 1], nan_policy="propagate")
    for at, (_, p, growth) in enumerate(cases.values()):
        x, new = (data[at, :, :, :p] - data[at, 0, 0, :p]) / np.ptp(data[at, 0, :, :p], axis=0)
        expected = sampled_distances(x, GROUPS, new)
        assert_close(squares[at], expected, of_largest=growth * xp.floor)
        assert_close(proba[at], student_posterior(x, GROUPS, new), of_largest=growth * xp.floor)
        np.testing.assert_array_equal(labels[at], expected.argmin(axis=1))
    assert np.isnan([squares[-1], proba[-1]]).all()
    assert (labels[-1] == -1).all()


@pytest.mark.only(*UNCOMPILED, "jit-float64", "jax-float32")
def test_signal_without_spread_decides_first(xp):
    z, rng = sample(2), np.random.default_rng(2)
    flagged = beside(z, GROUPS == 2)
    between = flagged.copy()
    between[1, :, 3] = np.where(GROUPS == 2, 0.8, 0.3)  # new rows at neither value
    mixing = np.eye(4) + 0.3 * rng.normal(size=(4, 4))
    tiny = beside(z, 7e-9 * GROUPS)
    every = [beside(z, GROUPS), beside(z, 0.1 * GROUPS + 100), tiny, beside(z, GROUPS) @ mixing]
    every.append(np.broadcast_to(np.eye(4)[GROUPS], flagged.shape))
    some = [flagged, flagged @ mixing + 5, beside(z, z[..., 0] + (GROUPS == 2))]
    data = np.array([*every, *some, between, between @ mixing, beside(z, 0.0)])
    squares, labels, proba = xp(results, data[:, 0], GROUPS, data[:, 1], nan_policy="propagate")

    plain = sampled_distances(*xp.stored(z[:1]), GROUPS, z[1])
    own = GROUPS[:, None] == np.arange(3)
    assert (labels[:5] == GROUPS).all()
    assert (proba[:5] == own).all()
    for at in range(4):
        assert_close(squares[at], np.where(own, plain, np.inf), of_largest=10 * xp.floor)
    expected = np.where((GROUPS == 2)[:, None] == (np.arange(3) == 2), plain, np.inf)
    for at in range(5, 8):
        assert_close(squares[at], expected, of_largest=10 * xp.floor)
        np.testing.assert_array_equal(labels[at], expected.argmin(axis=1))
    np.testing.assert_array_equal(np.isinf(squares[8]), np.isinf(expected))
    assert_close(squares[9], squares[8], of_largest=10 * xp.floor)  # affine invariance
    assert_close(squares[10], plain, of_largest=xp.floor)


def test_a_class_without_prior_cannot_win_on_a_direction_constant_within_classes():
    x, new = beside(sample(3), GROUPS**2)
    proba = from_samples(x, GROUPS).predict_proba(new, priors=[1, 1, 0])
    np.testing.assert_array_equal(proba, np.eye(3)[np.minimum(GROUPS, 1)])


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("noisy", [False, True])
def test_measurement_error_can_give_a_constant_direction_a_variance(xp, noisy):
    x, new = xp.stored(beside(sample(4), GROUPS))
    error = xp.stored(definite(np.random.default_rng(4), 4))
    if not noisy:
        error[3], error[:, 3] = 0, 0
    squares = xp(from_samples(xp.array(x), GROUPS).squared_distances, new, error_covariance=error)
    means, counts, covariance = pooled(x, GROUPS)
    inverse = np.linalg.pinv(covariance * (1 + 1 / counts)[:, None, None] + error)
    gaps = (new - x[0])[:, None] - means
    expected = np.einsum("ncp,cpq,ncq->nc", gaps, inverse, gaps)
    assert_close(
        squares, np.where(noisy | (gaps[..., 3] == 0), expected, np.inf), of_largest=xp.floor
    )


@pytest.mark.only(*UNCOMPILED)
def test_a_constant_direction_is_ignored_in_new_rows(xp):
    x, new = xp.stored(sample(5))
    squares = xp(results, beside(x, 0.1), GROUPS, beside(new, 1e6))[0]
    assert_close(squares, sampled_distances(x, GROUPS, new), of_largest=xp.floor)


@pytest.mark.only("numpy")
def test_rounding_is_no_dimension_in_a_million_rows(xp):
    groups = np.arange(1_000_000) // 333_334
    z = np.random.default_rng(6).normal(size=(len(groups), 2)) + groups[:, None] + 1e3
    x = xp.stored(beside(z, 0.3 * z[:, 0] + 1.7 * z[:, 1]))
    expected = sampled_distances(x[:, :2], groups, x[::50_000, :2])
    assert_close(xp(results, x, groups, x[::50_000])[0], expected, of_largest=10 * xp.floor)


@pytest.mark.only("numpy", "cupy", "jax-float32")
def test_integers_keep_their_differences(xp):
    small = np.rint(10 * sample(7, 4)).astype(np.int32)
    x, new = (small + 1_700_000_000)[:, None].repeat(11, axis=1)
    squares = from_samples(xp.send(x), GROUPS).squared_distances(xp.send(new))
    expected = sampled_distances(small[0], GROUPS, small[1])
    assert_close(xp.fetch(squares)[0], expected, of_largest=xp.floor)


@pytest.mark.only(*UNCOMPILED)
def test_weights_and_omitted_rows_are_repeats(xp):
    x, new = xp.stored(sample(8))
    weights = np.arange(60) % 3
    padded = np.where(weights[:, None] > 0, x, np.nan)
    padded[1, 0] = np.inf
    squares, _, proba = xp(results, padded, GROUPS, new, weights=weights, nan_policy="omit")
    weights[1] = 0
    repeated = x.repeat(weights, axis=0), GROUPS.repeat(weights), new
    assert_close(squares, sampled_distances(*repeated), of_largest=xp.floor)
    assert_close(proba, student_posterior(*repeated), of_largest=xp.floor)


@pytest.mark.only(*UNCOMPILED)
def test_each_data_set_may_have_its_own_groups(xp):
    x, new = xp.stored(sample(9))
    groups = np.stack([GROUPS, np.arange(60) % 3])
    squares = xp(results, x, groups, new)[0]
    assert_close(
        squares, [sampled_distances(x, codes, new) for codes in groups], of_largest=xp.floor
    )


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("known", [False, True])
def test_a_design_with_an_empty_cell(xp, known):
    present = np.repeat(np.arange(5), [4, 9, 1, 6, 5])
    x, new = xp.stored(sample(10, 2, present) + 100)
    means, counts, covariance = pooled(x, present)
    covariance = xp.stored(np.diag([2.0, 0.5])) if known else covariance
    cells, given = np.array([0, 1, 3, 4, 5])[present], covariance if known else None
    classifier = from_samples(xp.array(x), cells, n_groups=6, design=ADDITIVE, covariance=given)
    means, counts = np.insert(means + x[0], 2, 0, axis=0), np.insert(counts, 2, 0)
    expected, _, fit = general_rule(
        new, covariance, means, from_counts(covariance, counts), ADDITIVE
    )
    assert_close(xp(classifier.squared_distances, new), expected, of_largest=xp.floor)
    members = (classifier.fitted_means, classifier.means, classifier.counts, classifier.covariance)
    for actual, wanted in zip(xp.host(members), (fit, means, counts, covariance), strict=True):
        assert_close(actual, wanted, of_largest=xp.floor)


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("p", [3, 70, 150])
def test_a_ridge_multiplies_the_variances(xp, p):
    x, new = xp.stored(sample(11, p))
    units = np.resize([2.0**-20, 1, 2.0**20], p)
    classifier = from_samples(xp.array(x * units), GROUPS, ridge=0.5)
    expected = sampled_distances(x, GROUPS, new, ridge=0.5)
    assert_close(xp(classifier.squared_distances, new * units), expected, of_largest=xp.floor)
    np.testing.assert_array_equal(xp(classifier.predict, new * units), expected.argmin(axis=1))
    covariance = pooled(x, GROUPS, 0.5)[2]
    assert_close(
        xp.host(classifier.covariance) / np.outer(units, units), covariance, of_largest=xp.floor
    )
    # An error with the covariance of an individual is the same as halving the count.
    error = covariance * np.outer(units, units)
    with_error = xp(classifier.squared_distances, new * units, error_covariance=error)
    assert_close(
        with_error, xp(classifier.squared_distances, new * units, count=0.5), of_largest=xp.floor
    )

    both = beside(beside(np.stack([x, new]), 0.1), GROUPS == 2)
    expected = np.where((GROUPS == 2)[:, None] == (np.arange(3) == 2), expected, np.inf)
    assert_close(xp(results, both[0], GROUPS, both[1], ridge=0.5)[0], expected, of_largest=xp.floor)


def test_a_ridge_applies_to_a_given_covariance_too():
    x, new = sample(12)
    classifier = from_samples(x, GROUPS, covariance=pooled(x, GROUPS)[2], ridge=0.5)
    expected = sampled_distances(x, GROUPS, new, ridge=0.5)
    np.testing.assert_allclose(classifier.squared_distances(new), expected, rtol=1e-12)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("ridge", [0.1, None])
def test_wide_data_take_little_memory(xp, ridge):
    groups = np.arange(10) % 3
    x, new = xp.array(sample(13, 30_000, groups))
    with pytest.warns(xc.SaturatedWarning):
        labels, peak = with_peak_bytes(lambda: from_samples(x, groups, ridge=0).predict(new))
    assert peak < 40 * x.nbytes
    np.testing.assert_array_equal(labels, groups)
    proba, peak = with_peak_bytes(lambda: from_samples(x, groups, ridge=ridge).predict_proba(new))
    assert peak < 40 * x.nbytes
    np.testing.assert_array_equal(proba.argmax(axis=1), groups)


def test_predict_holds_far_less_than_the_rows():
    classifier = from_samples(sample(14, 32)[0], GROUPS)
    new = np.random.default_rng(14).normal(size=(400_000, 32))
    with threadpool_limits(1):
        assert with_peak_bytes(lambda: classifier.predict(new))[1] < new.nbytes / 4


@pytest.mark.only("numpy")
def test_no_effect_gives_equal_chances(xp):
    rows = sample(15)[0, :20]
    _, labels, proba = xp(results, np.tile(rows, (3, 1)), np.arange(60) // 20, rows)
    assert_close(proba, np.full((20, 3), 1 / 3), of_largest=xp.floor)
    np.testing.assert_array_equal(labels, 0)


# From R 4.2.2 and MASS 7.3-58.2: predict(lda(X, g, prior = rep(1/K, K)), X). The data are those of
# E. Anderson (1935) and R. A. Fisher (1936); of M. Forina et al. (PARVUS); and of W. H. Wolberg,
# W. N. Street and O. L. Mangasarian, as scikit-learn ships them.
R_POSTERIORS = {
    "iris": {
        17: [1, 4.22374070046677e-21, 1.2243130725576e-40],
        66: [8.4293281034773e-24, 0.980647108438012, 0.0193528915619882],
        83: [4.24195194474066e-32, 0.143391908078757, 0.856608091921243],
        149: [2.85801160733398e-33, 0.0175422907757853, 0.982457709224215],
    },
    "wine": {
        20: [0.999957820045937, 4.21799540313214e-05, 3.15011292278662e-14],
        118: [9.93466426632526e-07, 0.955344399124665, 0.044654607408909],
    },
    "breast_cancer": {
        126: [0.928303172472936, 0.0716968275270638],
        505: [0.000242455310486892, 0.999757544689513],
    },
}


@pytest.mark.only(*UNCOMPILED)
def test_equal_groups_agree_with_r(xp):
    x, species = datasets.load_iris(return_X_y=True)
    estimated = from_samples(xp.array(x), species)
    expected = species.copy()
    expected[[70, 83, 133]] = [2, 2, 1]
    np.testing.assert_array_equal(xp(estimated.predict, x), expected)
    # R takes the means and the covariance as exact: 1 / count + 1 / 50 = 1 undoes our allowance.
    known = from_samples(xp.array(x), species, covariance=estimated.covariance)
    proba = xp(known.predict_proba, x[list(R_POSTERIORS["iris"])], count=50 / 49)
    assert_close(proba, list(R_POSTERIORS["iris"].values()), of_largest=xp.floor)


@pytest.mark.parametrize("name", R_POSTERIORS)
def test_unequal_groups_differ_from_r_by_the_error_of_the_means(name):
    x, groups = getattr(datasets, f"load_{name}")(return_X_y=True)
    squares = from_samples(x, groups).squared_distances(x[list(R_POSTERIORS[name])])
    plug_in = special.softmax(-squares * (1 + 1 / np.bincount(groups)) / 2, axis=1)
    np.testing.assert_allclose(plug_in, list(R_POSTERIORS[name].values()), rtol=1e-9)


@pytest.mark.only("numpy")
def test_digits_with_their_constant_pixels_agree_with_r(xp):
    """R misclassifies 64 of the digits of E. Alpaydin and C. Kaynak (1998)."""
    x, digits = datasets.load_digits(return_X_y=True)
    squares = xp(from_samples(xp.array(x), digits).squared_distances, x)
    assert np.sum(np.argmin(squares * (1 + 1 / np.bincount(digits)), axis=1) != digits) == 64


def stated_and_true(counts, p, *, known, trials, seed=0):
    """The chance stated for class 0 in each trial, and whether the new row came from it.

    A flat prior puts the true means around the observed ones, wherever those lie. For an estimated
    covariance, Jeffreys's prior puts the true one around the estimate, as an inverse Wishart.
    """
    rng, counts = np.random.default_rng(seed), np.array(counts)
    groups = np.repeat(np.arange(len(counts)), counts)
    x = rng.normal(size=(len(groups), p))
    x[:, 0] += 1.5 * groups
    classifier = from_samples(x, groups, covariance=np.eye(p) if known else None)
    truth = rng.integers(len(counts), size=trials)
    noise = rng.normal(size=(trials, p)) + rng.normal(size=(trials, p)) / counts[truth, None] ** 0.5
    means, _, covariance = pooled(x, groups)
    if not known:
        df = len(x) - len(counts)
        normals = rng.normal(size=(trials, df, p))
        noise = np.linalg.solve(np.linalg.qr(normals, mode="r"), noise[..., None])[..., 0]
        noise = noise @ np.linalg.cholesky(df * covariance).T
    return classifier.predict_proba(x[0] + means[truth] + noise)[:, 0], truth == 0


@pytest.mark.parametrize(("counts", "known"), [((1, 50), True), ((2, 9), False)])
def test_stated_chances_come_true(counts, known):
    stated, true = stated_and_true(counts, 5, known=known, trials=100_000)
    for level in (0.2, 0.4, 0.6, 0.8):
        near = np.abs(stated - level) < 0.05
        assert near.sum() > 2000
        assert abs(true[near].mean() - stated[near].mean()) < 4 * (0.25 / near.sum()) ** 0.5


def test_stated_chances_come_true_over_many_fits():
    """Class sizes 1 and 50, with the true means drawn first, from a wide prior."""
    rng, fits, counts = np.random.default_rng(1), 100_000, np.array([1, 50])
    truth = rng.uniform(-15, 15, size=(fits, 2, 1))
    means = truth + rng.normal(size=truth.shape) / counts[:, None] ** 0.5
    classifier = xc.PopulationClassifier(means, covariance=[[1.0]], counts=counts)
    stated = classifier.predict_proba(truth + rng.normal(size=truth.shape))[..., 0]
    near = np.abs(stated - 0.6) < 0.05
    assert near.sum() > 2000
    assert abs(near[:, 0].sum() / near.sum() - stated[near].mean()) < 4 * (0.25 / near.sum()) ** 0.5


@pytest.mark.parametrize("offset", [0, 5, 50, 5000])
def test_float32_keeps_its_digits_at_any_offset(offset):
    """Only a small offset spares the fit its last pass over the residuals."""
    x, new = (sample(3) + offset * (GROUPS == 1)[:, None]).astype(np.float32)
    found = from_samples(x, GROUPS).squared_distances(new)
    x, new = x.astype(float), new.astype(float)
    means = np.stack([x[code == GROUPS].mean(axis=0) for code in range(3)])
    residuals, gaps = x - means[GROUPS], new[:, None] - means
    squares = np.vecdot(gaps, gaps @ np.linalg.inv(residuals.T @ residuals / (len(x) - 3)))
    np.testing.assert_allclose(found, squares / (1 + 1 / np.bincount(GROUPS)), rtol=2e-5)
