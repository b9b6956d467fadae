"""Ellison's Bayes family, and the two rules for a covariance in each class."""

import numpy as np
import pytest
from scipy.linalg import orth
from scipy.special import softmax
from scipy.stats import multivariate_normal

import xcanon as xc
from tests.classify.manifolds.test_classifier import as_constraints
from tests.support.compare import assert_close
from tests.support.manifold_problems import (
    QUICK,
    C,
    N,
    P,
    build,
    least_squares,
    mapped,
    pick,
    problem,
    stored,
)

SPREAD, PRIORS = np.array([0.0, 3.0, 50.0]), np.array([0.2, 0.3, 0.5])


def score(classifier, x, spread, priors=None):
    return classifier.log_scores(x, spread=spread, priors=priors)


def run(xp, function, case, *arguments, **options):
    """Call with the classifier as an argument of the compiled program, which can then be shared."""
    classifier = build(case if xp.is_jax else {name: xp.array(a) for name, a in case.items()})
    if not xp.traced:
        return xp(function, classifier, case["x"], *arguments, **options)
    import jax

    sent = [xp.array(array) for array in (case["x"], *arguments)]
    return xp.host(jax.jit(function)(classifier, *sent, **options))


def marginal_covariance(case, j, spread):
    """That of x in class j: the noise plus the prior's ``λ B inv(B' inv(Φ) B) B'``."""
    noise = case["covariance"] if "covariance" in case else case["class_covariances"][j]
    span = orth(np.hstack([case["bases"][j], case["nuisance"]]))
    return noise + spread * span @ np.linalg.solve(span.T @ np.linalg.solve(noise, span), span.T)


def log_densities(case, spread, priors):
    """Ellison's (3): a normal density for each class."""
    laws = [
        multivariate_normal(case["offsets"][j], marginal_covariance(case, j, one))
        for j, one in enumerate(np.broadcast_to(spread, C))
    ]
    return np.log(priors) + np.stack([law.logpdf(case["x"]) for law in laws], axis=-1)


@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_scores_are_the_normal_densities_of_equation_3(xp, metric):
    case = stored(xp, problem(0, metric=metric))
    case["bases"][1, :, 0] = 0
    assert_close(
        run(xp, score, case, SPREAD, PRIORS),
        log_densities(case, SPREAD, PRIORS),
        rtol=xp.floor,
        atol=xp.floor,
    )


@pytest.mark.only(*QUICK)
def test_priors_are_equal_by_default_and_scaled_to_sum_to_one(xp):
    case = stored(xp, problem(1))
    assert_close(
        run(xp, score, case, 2), log_densities(case, 2, 1 / C), rtol=xp.floor, atol=xp.floor
    )
    found = run(xp, score, case, 2.0, [0, 1, 3])
    assert_close(
        found,
        log_densities(case, 2, 1) + np.r_[-np.inf, np.log([0.25, 0.75])],
        rtol=xp.floor,
        atol=xp.floor,
    )


def test_the_theorem_makes_least_distance_a_bayes_rule(xp):
    """For subspaces, one λ, and ξ proportional to (1 + λ)^(r/2), at any scale of the covariance."""
    for seed, spread, scale in [(2, 0.1, 1.0), (3, 5.0, 100.0), (4, 1e4, 0.01)]:
        case = stored(xp, problem(seed) | {"offsets": np.zeros((C, P))})
        case["bases"][0, :, 0] = 0
        squares = least_squares(**case)[0]
        case["covariance"] = scale * case["covariance"]
        priors = (1 + spread) ** (np.array([2, 3, 3]) / 2)
        scores = run(xp, score, case, np.full(C, spread), priors).astype(float)
        np.testing.assert_array_equal(scores.argmax(axis=1), squares.argmin(axis=1))
        np.testing.assert_array_equal(run(xp, by_both_rules, case)[0], squares.argmin(axis=1))
        posterior = softmax(-spread / (1 + spread) * squares / scale / 2, axis=1)
        assert_close(
            softmax(scores, axis=1),
            posterior,
            rtol=max(1, 1 / scale) * xp.floor,
            atol=max(1, 1 / scale) * xp.floor,
        )


def test_scores_change_by_the_jacobian_under_an_affine_map(xp):
    case, rng = problem(5), np.random.default_rng(5)
    expected = log_densities(case, SPREAD, PRIORS)
    for units in (1.0, np.array([1e-6, 1, 1e6] * 2)[:, None], 1e12):
        matrix = units * (np.eye(P) + rng.uniform(-0.3, 0.3, (P, P)))
        found = run(xp, score, mapped(case, matrix, matrix[:, 0]), SPREAD, PRIORS)
        assert_close(found, expected - np.linalg.slogdet(matrix)[1], rtol=xp.floor, atol=xp.floor)


def test_offsets_far_from_the_origin_and_from_each_other_cost_no_accuracy(xp):
    far = 1e9 if xp.double else 1e4
    case = mapped(problem(6), np.eye(P), far)
    case["offsets"][1:] *= [[2], [3]]
    case = stored(xp, case)
    assert_close(
        run(xp, score, case, SPREAD, PRIORS),
        log_densities(case, SPREAD, PRIORS),
        rtol=4 * xp.floor,
        atol=4 * xp.floor,
    )


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_after_constraints_the_prior_is_about_the_point_nearest_the_origin(xp, metric):
    case = problem(7, metric=metric)
    given = as_constraints(case)
    x = given.pop("x")
    classifier = xc.ManifoldClassifier.from_constraints(**{k: xp.array(given[k]) for k in given})
    case["offsets"] = least_squares(**case | {"x": np.zeros((1, P))})[1][0]
    assert_close(
        xp(score, classifier, x, SPREAD),
        log_densities(case, SPREAD, 1 / C),
        rtol=4 * xp.floor,
        atol=4 * xp.floor,
    )


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("rows", [slice(None), 0])
def test_spread_and_priors_broadcast_with_the_batch(xp, rows):
    case = stored(xp, problem(8, (2,)))
    case["x"] = case["x"][0, rows]
    spread, priors = np.array([1.0, 4.0, 9.0]).reshape(3, 1, 1), np.stack([PRIORS, PRIORS[::-1]])
    found = run(xp, score, case, spread, priors)
    assert found.shape == (3, 2, *case["x"].shape[:-1], C)
    for i, j in np.ndindex(3, 2):
        one = pick(case, j) | {"x": case["x"]}
        assert_close(
            found[i, j], log_densities(one, spread[i, 0], priors[j]), rtol=xp.floor, atol=xp.floor
        )


def test_the_posterior_is_calibrated_under_its_own_prior_for_nested_manifolds():
    rng, case = np.random.default_rng(9), problem(9)
    case["offsets"][:], case["bases"][0], case["bases"][1] = 0, 0, case["bases"][2] * [1, 0]
    truth = rng.choice(C, 100_000, p=PRIORS)
    roots = np.linalg.cholesky([marginal_covariance(case, j, 20.0) for j in range(C)])
    x = np.einsum("nij,nj->ni", roots[truth], rng.standard_normal((len(truth), P)))
    stated = softmax(score(build(case), x, 20.0, PRIORS), axis=1)
    came_true = truth[:, None] == np.arange(C)
    for low in np.arange(0, 1, 0.2):
        band = (stated >= low) & (stated < low + 0.2)
        if band.any():
            assert abs(came_true[band].mean() - stated[band].mean()) < 2 / band.sum() ** 0.5


@pytest.mark.parametrize(
    ("spread", "priors", "message"),
    [
        ([1.0, -2.0, 1.0], PRIORS, r"`spread\[1\]` must be finite and not negative; got -2"),
        ([np.inf] * C, PRIORS, r"`spread\[0\]` must be finite"),
        (SPREAD, [1.0, 1.0, np.nan], r"`priors\[2\]` must be finite"),
        (SPREAD, [0.0] * C, "`priors` is all 0"),
    ],
)
def test_a_bad_prior_raises_or_under_a_trace_gives_nan(xp, spread, priors, message):
    arguments = xp, score, problem(), np.array(spread), np.array(priors)
    if xp.traced:
        assert np.isnan(run(*arguments)).all()
    else:
        with pytest.raises(ValueError, match=message):
            run(*arguments)


@pytest.mark.parametrize(
    ("spread", "priors", "message"),
    [
        (-1, None, "`spread` must be finite and not negative; got -1"),
        ([1, 2], None, r"`spread` must be one number, or have shape \(\.\.\., 3\)"),
        (1, 0.5, r"`priors` must have shape \(\.\.\., 3\)"),
        (np.ones((2, C)), np.ones((4, C)), r"`spread` has \(2,\), `priors` has \(4,\)"),
    ],
)
def test_the_shape_of_a_prior_is_checked(spread, priors, message):
    with pytest.raises(ValueError, match=message):
        score(build(problem()), np.ones((N, P)), spread, priors)


@pytest.mark.only("jit-float32")
def test_under_vmap_one_bad_spread_harms_no_other(xp):
    import jax

    case, spreads = problem(), np.array([2.0, -1.0])
    found = xp(jax.vmap(lambda spread: score(build(case), case["x"], spread)), spreads)
    assert_close(found[0], log_densities(case, 2, 1 / C), rtol=xp.floor, atol=xp.floor)
    assert np.isnan(found[1]).all()


def by_both_rules(classifier, x):
    return classifier.predict(x), classifier.predict(x, rule="distance")


def test_class_covariances_under_both_rules(xp):
    case = stored(xp, problem(10, metric="class_covariances"))
    case["class_covariances"] *= np.array([1, 4, 16])[:, None, None]
    squares, points = least_squares(**case)
    greatest = [
        [multivariate_normal(mean, noise).logpdf(row) for mean, noise in zip(*law, strict=True)]
        for row, *law in zip(case["x"], points, [case["class_covariances"]] * N, strict=True)
    ]
    likelihood, distance = run(xp, by_both_rules, case)
    np.testing.assert_array_equal(likelihood, np.argmax(greatest, axis=1))
    np.testing.assert_array_equal(distance, squares.argmin(axis=1))
    assert np.any(likelihood != distance)


@pytest.mark.only(*QUICK)
def test_classes_may_differ_in_covariance_alone(xp):
    """N(0, 1) against N(0, 4): the densities cross where x² = 4 log(4) / 3."""
    case = {"bases": np.zeros((2, 1, 0)), "class_covariances": np.array([[[1.0]], [[4.0]]])}
    x = (4 * np.log(4) / 3) ** 0.5 * np.array([[0], [0.999], [1.001], [-1.001]])
    likelihood, distance = run(xp, by_both_rules, case | {"x": x})
    assert (likelihood.tolist(), distance.tolist()) == ([0, 0, 1, 1], [0, 1, 1, 1])


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("seed", [0, 1, 11, 12, 13, 18, 19, 51])
def test_both_rules_are_affine_invariant_and_take_the_first_on_ties(xp, seed):
    case = problem(seed, metric="class_covariances")
    case["x"] += case["x"][:, ::-1]
    case["nuisance"] += case["nuisance"][::-1]
    mirror = mapped(case, np.eye(P)[::-1])
    for name in ("bases", "offsets", "class_covariances"):
        case[name][2] = mirror[name][1]
    expected = run(xp, by_both_rules, case)
    assert all({1} <= set(labels) <= {0, 1} for labels in expected)
    assert seed != 11 or all(0 in labels for labels in expected)  # not every seed has a row for it
    units = np.diag(2.0 ** np.array([40, -3, 25, 30, 11, 20]))
    np.testing.assert_array_equal(run(xp, by_both_rules, mapped(case, units)), expected)
