"""canonical_correlations and discriminant."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import xcanon as xc
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import (
    R,
    close,
    every_library,
    load,
    one_hot,
    residuals,
    run,
    same_records,
    uncompiled_double,
)

NAMES = ["iris", "wine", "breast_cancer", "digits"]
THREE = np.arange(60) % 3


def halves(name):
    x, expected = load(name)[0], R[name]["cancor"]
    return x[:, expected["x_columns"]], x[:, expected["y_columns"]], expected["correlations"]


def variates(x, y, result):
    return np.c_[(x - x.mean(0)) @ result.x_weights, (y - y.mean(0)) @ result.y_weights]


@uncompiled
@pytest.mark.parametrize("name", [*NAMES, "linnerud"])
def test_correlations_agree_with_r(xp, name):
    x, y, expected = halves(name)
    result = run(xp, xc.canonical_correlations, x, y)
    m = len(expected)
    assert result.correlations.shape == (min(x.shape[1], y.shape[1]),)
    close(xp, result.correlations[:m], expected, 1e-8, 1e-3)
    assert not result.correlations[m:].any()
    assert np.isnan(result.pvalues[m:]).all()
    exists = np.diag(result.correlations > 0)
    covariance = np.block([[exists, np.diag(result.correlations)]] * 2)
    covariance[len(exists) :] = np.roll(covariance[len(exists) :], len(exists), axis=1)
    close(xp, np.cov(variates(x, y, result).T), covariance, atol=1e-9 if xp.double else 1e-3)


@every_library
@pytest.mark.jit_sample("float64")
def test_sequential_tests_are_raos(xp):
    x, y, expected = halves("linnerud")
    batch = np.stack([np.c_[x, x @ [1, 2, 3]] * scale for scale in (1, [1e-6, 1, 1e6, 1], np.nan)])
    result = run(xp, xc.canonical_correlations, batch, y, nan_policy="propagate")
    pvalues = []
    for j in range(3):
        p = 3 - j
        t = np.sqrt((p**4 - 4) / (2 * p * p - 5)) if p > 1 else 1
        df2 = (20 - 1.5 - 3) * t - p * p / 2 + 1
        wilks = np.prod(1 - np.square(expected[j:]))
        pvalues.append(stats.f.sf((wilks ** (-1 / t) - 1) * df2 / p**2, p * p, df2))
    close(xp, result.correlations, [expected, expected, [np.nan] * 3], 1e-8)
    close(xp, result.pvalues, [pvalues, pvalues, [np.nan] * 3], 1e-8)
    assert result.x_rank.tolist() == result.y_rank.tolist() == [3, 3, -1]
    first = (x - x.mean(0)) @ (
        result.x_weights[0, :3] + np.outer([1, 2, 3], result.x_weights[0, 3])
    )
    assert np.all((x - x.mean(0))[:, 0] @ first > 0)


@uncompiled
def test_uncorrelated_sets_still_get_variates(xp):
    corners = np.array([[a, b, c] for a in (-1, 1) for b in (-1, 1) for c in (-1, 1)], float)
    x, y = np.c_[np.ones(8), corners[:, :2]], np.c_[corners[:, 0] + corners[:, 2], corners.prod(1)]
    result = run(xp, xc.canonical_correlations, x, y)
    close(xp, result.correlations, [0.5**0.5, 0], atol=1e-6)
    close(xp, np.diag(np.cov(variates(x, y, result).T)), 1)
    close(xp, np.cov(variates(x, y, result).T)[[0, 2], [1, 3]], 0, atol=1e-5)


@uncompiled_double
@pytest.mark.parametrize("p", [4, 300])
def test_a_ridge_inflates_the_variances(xp, p):
    x, y = normal(20, p) * np.arange(1, p + 1), normal(20, 3, seed=1)
    result = run(xp, xc.canonical_correlations, x, y, ridge=0.3)
    joint = np.cov(np.c_[x, y].T)
    joint += 0.3 * np.diag(np.diag(joint))
    sx, sy, sxy = joint[:p, :p], joint[p:, p:], joint[:p, p:]
    squares = np.linalg.eigvals(np.linalg.solve(sy, sxy.T @ np.linalg.solve(sx, sxy))).real
    close(xp, result.correlations, np.sqrt(np.sort(squares)[::-1]))
    close(xp, result.x_weights.T @ sx @ result.x_weights, np.eye(3), atol=1e-10)
    close(xp, result.x_weights.T @ sxy @ result.y_weights, np.diag(result.correlations), atol=1e-10)
    assert np.isnan(result.pvalues).all()


def test_too_many_dimensions_warn():
    with pytest.warns(xc.SaturatedWarning):
        result = xc.canonical_correlations(normal(6, 50), normal(6, 8, seed=1))
    np.testing.assert_allclose(result.correlations, [1] * 5)
    assert result.correlations.max() <= 1
    assert np.isnan(result.pvalues).all()
    with pytest.warns(xc.SaturatedWarning, match="`ridge`"):
        assert np.isinf(xc.discriminant(normal(9, 50), THREE[:9], ridge=0).eigenvalues).all()


def test_weights_and_missing_rows():
    x, y, counts = normal(60, 3), normal(60, 2, seed=1), np.arange(60) % 4
    rows = np.repeat(np.arange(60), counts)
    expected = xc.canonical_correlations(x[rows], y[rows])
    same_records(xc.canonical_correlations(x, y, weights=counts), expected)
    weighted, plain = (
        xc.discriminant(x, THREE, weights=counts),
        xc.discriminant(x[rows], THREE[rows]),
    )
    np.testing.assert_allclose(weighted.eigenvalues, plain.eigenvalues)
    np.testing.assert_allclose(weighted.scores[rows], plain.scores)
    assert not weighted.scores[counts == 0].any()

    x[0, 0], y[1, 1] = np.nan, np.inf
    expected = xc.canonical_correlations(x[2:], y[2:])
    same_records(xc.canonical_correlations(x, y, nan_policy="omit"), expected)
    omitted = xc.discriminant(x, THREE, nan_policy="omit").scores
    np.testing.assert_allclose(
        omitted, np.r_[[[np.nan] * 2], xc.discriminant(x[1:], THREE[1:]).scores]
    )


@uncompiled
@pytest.mark.parametrize("name", NAMES)
def test_eigenvalues_agree_with_r(xp, name):
    x, groups = load(name)
    result = run(xp, xc.discriminant, x, groups)
    close(xp, result.eigenvalues, R[name]["eigenvalues"], 1e-8, 3e-4)
    within = residuals(result.scores, one_hot(groups))
    pooled = within.T @ within / (len(x) - len(set(groups)))
    close(xp, pooled, np.eye(len(pooled)), atol=1e-9 if xp.double else 1e-3)


def fit_and_transform(x, groups, new):
    fitted = xc.discriminant(x, groups, n_groups=3, nan_policy="propagate")
    return fitted.scores, fitted.transform(new), fitted.eigenvalues, fitted.rank


@every_library
def test_scores_are_those_of_scikit_learn(xp):
    x, groups = load("iris")
    lda = LinearDiscriminantAnalysis(solver="eigen").fit(x, groups)
    expected = lda.transform(x) - lda.transform(x).mean(0)
    expected /= np.sqrt(np.sum(residuals(expected, one_hot(groups)) ** 2, axis=0) / 147)
    expected *= -np.sign(expected[groups == 0].mean(0))
    batch = np.stack([x, x @ normal(4, 4) + 5, x * np.nan])
    scores, new, eigenvalues, rank = xp(
        fit_and_transform, batch, groups, np.stack([x[:5], batch[1, :5], x[:5]])
    )
    tolerance = 1e-9 if xp.double else 2e-3
    close(xp, scores, [expected, expected, expected * np.nan], atol=tolerance)
    close(xp, new, scores[:, :5], atol=tolerance)
    assert np.isnan(eigenvalues[2]).all()
    assert rank.tolist() == [4, 4, -1]


@uncompiled
def test_an_axis_without_spread_comes_first(xp):
    x = normal(60, 2)
    result = run(xp, xc.discriminant, np.c_[x, THREE == 0, np.full(60, 0.1)], THREE)
    assert result.eigenvalues[0] == np.inf
    indicator = (THREE > 0) - 2 / 3
    close(xp, result.scores[:, 0], indicator / indicator.std(ddof=1), single=1e-3)
    full, reduced = residuals(x, one_hot(THREE)), residuals(x, THREE == 0)
    second = np.trace(np.linalg.solve(full.T @ full, reduced.T @ reduced)) - 2
    close(xp, result.eigenvalues[1], second, single=1e-3)


def test_a_fitted_discriminant_is_a_record():
    counts = np.random.default_rng(0).integers(0, 99, (60, 3))
    frame = pd.DataFrame(counts + 2**60, columns=list("abc"))
    fitted = pickle.loads(pickle.dumps(xc.discriminant(frame, np.array(list("zyx"))[THREE])))
    assert fitted.classes.tolist() == ["x", "y", "z"]
    assert repr(fitted).startswith("Discriminant(classes=['x', 'y', 'z']")
    np.testing.assert_allclose(fitted.scores, xc.discriminant(counts * 1.0, 2 - THREE).scores)
    np.testing.assert_allclose(fitted.transform(frame[["c", "a", "b"]]), fitted.scores)
    np.testing.assert_allclose((counts - counts.mean(0)) @ fitted.scalings, fitted.scores)
    assert np.isnan(fitted.transform([[np.nan, 0, 0]], nan_policy="omit")).all()


X = normal(60, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xc.canonical_correlations(X, X[:9]), "has 60 rows and `y` has 9"),
        (lambda: xc.canonical_correlations(X, X[:, 0]), r"y\[:, None\]"),
        (lambda: xc.canonical_correlations(X, X * np.inf), "`y` holds inf at row 0"),
        (lambda: xc.canonical_correlations(X * np.inf, X), "`x` holds inf at row 0"),
        (lambda: xc.canonical_correlations(X, X, ridge=-1), "`ridge` must be"),
        (lambda: xc.discriminant(X, THREE * 0), "single group"),
        (lambda: xc.discriminant(X, THREE, weights=THREE == 0), "single group"),
        (lambda: xc.discriminant(X, THREE, weights=np.full(60, 1 / 60)), "sum to at most 1"),
        (lambda: xc.discriminant(X, THREE[:9]), "one label for each of the 60 rows"),
        (lambda: xc.discriminant(X, THREE).transform(X[:, :2]), "must have 3 columns"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_weights_too_large_to_hold_are_refused():
    with pytest.raises(MemoryError, match="Select fewer variables"):
        huge = np.broadcast_to(0.0, (10**6, 10**6))
        xc.canonical_correlations(huge, huge, ridge=0.1)


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_a_second_data_set_beyond_the_range_of_the_first_is_refused(unit):
    x = np.random.default_rng(0).standard_normal((20, 2))
    with pytest.raises(ValueError, match="float32"):
        xc.canonical_correlations(x.astype(np.float32), x * unit)


@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_each_pair_of_tables_takes_the_route_that_keeps_its_digits(xp):
    """Weak correlations, nearly perfect ones, and a table that is ill conditioned."""
    tiny, narrow = (2.0**-20, 2.0**-18) if xp.double else (2.0**-8, 2.0**-6)
    u, v = np.round(16 * normal(2, 40, 2))
    x = np.stack([u, u, u @ [[1, 1], [0, narrow]]])  # all exact
    y = np.stack([v, u + tiny * v, v])
    result = run(xp, xc.canonical_correlations, x, y)
    off = residuals(v, np.c_[np.ones(40), u])
    for at, gain in enumerate([1, tiny, 1]):
        total = y[at] - y[at].mean(axis=0)
        sines = np.sort(np.linalg.eigvals(np.linalg.solve(total.T @ total, off.T @ off))) * gain**2
        close(xp, result.correlations[at], np.sqrt(1 - sines), 1e-9, 1e-4)
        root = sines.prod() ** 0.5  # of Wilks's Λ, which has the law Beta(36, 2)
        close(xp, result.log_pvalues[at, 0], 36 * np.log(root) + np.log(37 - 36 * root), 1e-8, 1e-3)


@uncompiled
def test_a_single_group_gives_nan_whatever_its_neighbours(xp):
    weights = np.stack([THREE == 0] * 2) * 1.0
    assert np.isnan(run(xp, xc.discriminant, X, THREE, weights=weights).eigenvalues).all()


@every_library
def test_with_one_row_in_each_group_the_axes_are_those_of_reg_covar(xp):
    x = xp.stored(X[:3])
    result = run(xp, xc.discriminant, x, [0, 1, 2], reg_covar=0.25)
    left, values, _ = np.linalg.svd(2 * (x - x.mean(axis=0)))
    close(xp, result.eigenvalues, values[:2] ** 2)
    close(xp, result.scores, (left * values * -np.sign(left[0]))[:, :2], atol=20 * xp.floor)
