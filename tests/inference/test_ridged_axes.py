"""canonical_correlations and discriminant with a ridge, and at sizes that need linear memory."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from sklearn.covariance import ledoit_wolf_shrinkage

import xcanon as xc
from tests.support.geometry import close, normal, uncompiled, uncompiled_and
from tests.support.inference_cases import one_hot, residuals, run

THREE = np.arange(24) % 3


def correlated(n, p, seed=0):
    """Columns with a common factor, in mixed units."""
    return (normal(n, p, seed=seed) + normal(n, 1, seed=7) + 3) * 2.0 ** (np.arange(p) % 9)


def with_ridge(rows, ridge):
    """The sums of products of centred rows with a ridge, and scikit-learn's share for "auto"."""
    products = rows.T @ rows
    if ridge != "auto":
        return products + ridge * np.diag(np.diag(products)), 0
    share = ledoit_wolf_shrinkage(rows / rows.std(axis=0))
    return (1 - share) * products + share * np.diag(np.diag(products)), share


def peak_bytes(function):
    function()  # imports and compiles
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@uncompiled
@pytest.mark.parametrize("p", [4, 30, 150])
def test_auto_shrinks_the_joint_covariance(xp, p):
    x, y = xp.stored(correlated(24, p)), xp.stored(correlated(24, 3, seed=1))
    result = run(xp, xc.canonical_correlations, x, y, ridge="auto")
    joint, share = with_ridge(residuals(np.c_[x, y], np.ones((24, 1))) / 23**0.5, "auto")
    sx, sy, sxy = joint[:p, :p], joint[p:, p:], joint[:p, p:]
    squares = scipy.linalg.eigvalsh(sxy.T @ np.linalg.solve(sx, sxy), sy)[::-1]
    error = 100 * xp.floor
    close(result.shrinkage, share, error)
    close(result.correlations, np.sqrt(squares), error)
    close(result.x_weights.T @ sx @ result.x_weights, np.eye(3), error)
    close(result.x_weights.T @ sxy @ result.y_weights, np.diag(np.sqrt(squares)), error)


@uncompiled_and("jit-float32")
@pytest.mark.parametrize("p", [6, 150])
def test_a_ridge_adds_no_pair_beyond_the_rank(xp, p):
    x = np.stack([normal(24, 2) @ normal(2, p) + 100, normal(24, p)])
    result = run(xp, xc.canonical_correlations, x, normal(24, 4, seed=1), ridge=0.01)
    exists = [[True, True, False, False], [True] * 4]
    assert (result.correlations > 0).tolist() == exists
    assert result.x_weights.any(axis=1).tolist() == result.y_weights.any(axis=1).tolist() == exists
    assert result.shrinkage.tolist() == [0, 0]


def test_wide_correlations_need_no_square_of_the_variables():
    x, y = normal(2, 30, 20_000)
    result, peak = peak_bytes(lambda: xc.canonical_correlations(x, y, ridge=0.1))
    assert result.x_weights.shape == result.y_weights.shape == (20_000, 29)
    assert peak < 30 * x.nbytes
    units = [(a - a.mean(axis=0)) / (30**0.5 * a.std(axis=0)) for a in (x, y)]
    hats = [np.linalg.solve(a @ a.T + 0.1 * np.eye(30), a @ a.T) for a in units]
    squares = np.sort(np.linalg.eigvals(hats[0] @ hats[1]).real)[:0:-1]
    close(result.correlations, np.sqrt(squares), 1e-10)


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("shape", [(32, 64), (10, 13)])
def test_the_sum_of_ridged_correlations_has_its_gradient(xp, shape):
    import jax

    x, along = normal(*shape), normal(*shape, seed=2)
    y = x + normal(*shape, seed=1)

    def loss(y):
        return xc.canonical_correlations(x, y, ridge=0.1).correlations.sum()

    expected = (loss(y + 1e-5 * along) - loss(y - 1e-5 * along)) / 2e-5
    assert np.sum(xp(jax.grad(loss), y) * along) == pytest.approx(expected, rel=1e-6)


@uncompiled
@pytest.mark.parametrize("ridge", [0.3, "auto"])
@pytest.mark.parametrize("p", [4, 30, 150])
def test_a_ridge_acts_on_the_scatter_within_groups(xp, p, ridge):
    x = xp.stored(correlated(24, p) + 3 * normal(3, p, seed=1)[THREE])
    result = run(xp, xc.discriminant, x, THREE, ridge=ridge)
    inside, centred = residuals(x, one_hot(THREE)), x - x.mean(axis=0)
    within, share = with_ridge(inside, ridge)
    values, vectors = scipy.linalg.eigh((centred - inside).T @ (centred - inside), within)
    scores = centred @ vectors[:, :-3:-1] * 21**0.5
    error = 100 * xp.floor
    close(result.eigenvalues, values[:-3:-1], error)
    close(result.scores, scores * -np.sign(scores[THREE == 0].mean(axis=0)), error)
    close(centred @ result.scalings, result.scores, error)
    fitted = xc.discriminant(xp.array(x), THREE, ridge=ridge)
    close(xp.host(fitted.shrinkage), share, error)


@pytest.mark.parametrize("ridge", [0.3, "auto"])
@pytest.mark.parametrize("p", [4, 150])
def test_a_ridged_discriminant_of_awkward_columns_weights_and_bad_data(p, ridge):
    x, counts = correlated(24, p), np.arange(24) % 4
    rows = np.repeat(np.arange(24), counts)
    batch = np.stack([np.c_[x, np.full(24, 0.1)], np.c_[x, THREE == 0], np.c_[x, x[:, 0] * np.nan]])
    found = xc.discriminant(batch, THREE, ridge=ridge, weights=counts, nan_policy="propagate")
    plain = xc.discriminant(x[rows], THREE[rows], ridge=ridge)
    close(found.eigenvalues[0], plain.eigenvalues, 1e-10)
    close(found.scores[0, rows], plain.scores, 1e-10)
    close(found.shrinkage, [plain.shrinkage, plain.shrinkage, np.nan], 1e-10)
    indicator = (THREE[rows] > 0) - np.mean(THREE[rows] > 0)
    assert found.eigenvalues[1, 0] == np.inf
    close(found.scores[1, rows, 0], indicator / indicator.std(ddof=1), 1e-10)
    assert np.isnan(found.scores[2]).all()


@pytest.mark.parametrize("c", [2_000, 20_000])
def test_a_discriminant_of_many_groups_takes_linear_memory(c):
    groups = np.arange(10 * c) % c
    x = normal(10 * c, 5) + normal(c, 5, seed=1)[groups] * np.arange(1, 6)
    result, peak = peak_bytes(lambda: xc.discriminant(x, groups))
    assert peak < 20 * x.nbytes
    means = x.reshape(10, c, 5).mean(axis=0)[groups]
    expected = scipy.linalg.eigvalsh(np.cov(means.T), np.cov((x - means).T))
    close(result.eigenvalues, expected[::-1], 1e-10)


def test_a_discriminant_stored_without_a_shrinkage_reports_0():
    fitted = xc.discriminant(normal(24, 2), THREE)
    del vars(fitted)["_shrinkage"]
    assert fitted.shrinkage == 0
