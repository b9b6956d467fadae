"""`divergence`, against the formulas of pyRiemann and FID, and against mpmath."""

import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal

pytestmark = pytest.mark.only("numpy", "strict", "torch", "cupy", "jit-float32")

KINDS = ["kl", "bhattacharyya", "riemann", "frechet"]
X, Y = normal(3, 20, 4) @ normal(4, 4, seed=1), normal(3, 20, 4, seed=2) + 0.5


def between(x, y, **options):
    a, b = xc.fit(x, **options), xc.fit(y, **options)
    return tuple(xc.divergence(a, b, kind=kind) for kind in KINDS)


def by_formulas(x, y, added=0.0):
    """The four kinds for one pair of tables, from the covariances."""
    a, b = (np.cov(rows.T) + added * np.eye(x.shape[1]) for rows in (x, y))
    gap, values = x.mean(0) - y.mean(0), scipy.linalg.eigvalsh(a, b)
    logs = [np.linalg.slogdet(matrix)[1] for matrix in (a, b, (a + b) / 2)]
    return (
        (gap @ np.linalg.solve(b, gap) + np.sum(values - 1 - np.log(values))) / 2,
        gap @ np.linalg.solve((a + b) / 2, gap) / 8 + logs[2] / 2 - (logs[0] + logs[1]) / 4,
        np.linalg.norm(np.log(values)),
        gap @ gap + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real),
    )


def exact_moments(rows):
    rows, n = mpmath.matrix(rows.tolist()), len(rows)
    mean = mpmath.ones(1, n) * rows / n
    centred = rows - mpmath.ones(n, 1) * mean
    return mean, centred.T * centred / (n - 1)


def by_mpmath(x, y, kinds=KINDS):
    with mpmath.workdps(80):
        (first, a), (second, b) = exact_moments(x), exact_moments(y)
        gap = first - second

        def eigenvalues(matrix):
            return [abs(value) for value in mpmath.eig(matrix, right=False)]

        traces = sum((a + b)[j, j] for j in range(a.rows)) + (gap * gap.T)[0]
        found = {"frechet": traces - 2 * sum(map(mpmath.sqrt, eigenvalues(a * b)))}
        if kinds != ["frechet"]:
            values, log = eigenvalues(b**-1 * a), mpmath.log
            found["kl"] = ((gap * b**-1 * gap.T)[0] + sum(v - 1 - log(v) for v in values)) / 2
            found["bhattacharyya"] = (gap * (a + b) ** -1 * gap.T)[0] / 4 + sum(
                log((1 + v) / (2 * mpmath.sqrt(v))) / 2 for v in values
            )
            found["riemann"] = mpmath.sqrt(sum(log(v) ** 2 for v in values))
        return [float(found[kind]) for kind in kinds]


def test_each_kind_is_its_formula(xp):
    expected = [by_formulas(x, y) for x, y in zip(xp.stored(X), xp.stored(Y), strict=True)]
    assert_close(np.stack(xp(between, X, Y), 1), expected, rtol=20 * xp.floor)


def test_ill_conditioned_fits_keep_their_digits(xp):
    """The covariances have a condition number beyond 1 / eps, before their units."""
    mixing = np.eye(4) * xp.eps**0.55 + np.eye(4, 1) @ np.ones((1, 4))
    x, y = (xp.stored((normal(3, 20, 4, seed=at) @ mixing) * [1, 1e-4, 1e4, 1]) for at in (3, 4))
    expected = [by_mpmath(*pair) for pair in zip(x, y, strict=True)]
    assert_close(np.stack(xp(between, x, y), 1), expected, rtol=10 * xp.eps**0.45)


@pytest.mark.parametrize("far", [1e8, 1e20])
def test_one_far_entry_costs_no_digits_in_either_order(xp, far):
    x, y = Y.copy(), normal(3, 20, 4, seed=3)
    x[0, 0, 0] = x[1, 0, 2] = far
    x, y = xp.stored(x), xp.stored(y)
    expected = np.array([by_mpmath(*pair)[:2] for pair in zip(y, x, strict=True)])
    assert_close(np.stack(xp(between, y, x)[:2], 1), expected, rtol=20 * xp.floor)
    assert_close(xp(between, x, y)[1], expected[:, 1], rtol=20 * xp.floor)


def test_equal_fits_are_at_zero_and_never_under_it(xp):
    found = np.stack(xp(between, X, X))
    assert (found >= 0).all() and (found < 100 * xp.floor).all()


def test_the_kl_divergence_of_close_fits_keeps_its_digits():
    x, y = (rows.astype(np.float32) for rows in (X, X + 1e-3 * Y))
    expected = [by_mpmath(*pair)[0] for pair in zip(x, y, strict=True)]
    np.testing.assert_allclose(xc.divergence(xc.fit(x), xc.fit(y)), expected, rtol=2e-3)


def test_singular_fits_that_share_a_span_are_compared_within_it(xp):
    embedding = np.array([[1, 2, 0, 0], [0, 0, 0, 1.0]]), np.array([[1, 0, 1, 1], [0, 1, 1, -2.0]])
    embedding = np.stack([*embedding, np.eye(2, 4)])
    x, y = X[..., :2] @ embedding + 3, Y[..., :2] @ embedding + 3
    expected = [by_formulas(a[:, :2], b[:, :2])[:3] for a, b in zip(X, Y, strict=True)]
    assert_close(np.stack(xp(between, x, y)[:3], 1), expected, rtol=20 * xp.floor)


def test_fits_whose_spans_differ_are_infinitely_far_apart(xp):
    plane, turned = (
        np.array([[1, 0, 1, 0], [0, 1, 1, 0.0]]),
        np.array([[1, 0, 1.01, 0], [0, 1, 1, 0]]),
    )
    x, y = X.copy(), Y.copy()
    x[0], y[0] = x[0, :, :2] @ plane, y[0, :, :2] @ turned
    x[1, :, 0] = 0  # its span lies inside the other's
    x[2], y[2] = x[2, :, :2] @ plane, y[2, :, :2] @ plane + [0, 0, 0.01, 0]  # parallel planes
    for first, second in [(x, y), (y, x)]:
        kl, bhattacharyya, riemann, frechet = xp(between, first, second)
        assert np.isposinf([kl, bhattacharyya]).all() and np.isposinf(riemann[:2]).all()
        assert_close(riemann[2], by_formulas(x[2, :, :2], y[2, :, :2])[2], rtol=20 * xp.floor)
        pairs = zip(xp.stored(x), xp.stored(y), strict=True)
        expected = [by_mpmath(*pair, ["frechet"])[0] for pair in pairs]
        assert_close(frechet, expected, rtol=20 * xp.floor)


@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_a_constant_is_not_taken_for_a_relation(xp):
    """From 32 variables on, constants have a route of their own."""
    x, y = normal(60, 33), normal(60, 33, seed=1)
    x[:, 0], y[:, 0] = 0, y[:, 1]
    assert np.isposinf([xp(between, x, y)[:3], xp(between, y, x)[:3]]).all()
    y[:, 0] = 0
    assert_close(xp(between, x, y), by_formulas(x[:, 1:], y[:, 1:]), rtol=20 * xp.floor)
    assert np.isposinf(xp(between, x, y + 0.01)[:2]).all()


@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_fewer_rows_than_variables(xp):
    x, y = xp.stored(normal(4, 7)), xp.stored(normal(6, 7, seed=1))
    *invariant, frechet = xp(between, x, y)
    assert np.isposinf(invariant).all()
    assert_close(frechet, by_mpmath(x, y, ["frechet"])[0], rtol=20 * xp.floor)
    mixing = normal(2, 7, seed=2)
    found = xp(between, x[:, :2] @ mixing, Y[0, :, :2] @ mixing)[:3]
    assert_close(found, by_formulas(x[:, :2], Y[0, :, :2])[:3], rtol=20 * xp.floor)


@pytest.mark.only("numpy-float64", "strict-float64", "torch-float64", "cupy-float64")
def test_wide_fits_with_a_ridge(xp):
    x, y = (rows / rows.std(0, ddof=1) for rows in normal(2, 6, 130))
    assert_close(xp(between, x, y, ridge=0.5), by_formulas(x, y, 0.5), rtol=1e-10)


@pytest.mark.only("numpy", "strict", "torch", "cupy")
def test_batches_broadcast_and_a_failed_fit_gives_nan(xp):
    x = X.copy()
    x[1, 0, 0] = np.nan
    found = np.stack(xp(between, x[:, None], Y[:2], nan_policy="propagate"), -1)
    expected = np.array([[by_formulas(a, b) for b in Y[:2]] for a in X])
    expected[1] = np.nan
    assert_close(found, expected, rtol=20 * xp.floor)


@pytest.mark.only("float32")
def test_a_numpy_fit_serves_beside_any_other(xp):
    known = xc.Whitener.from_moments(Y[0].mean(0), np.cov(Y[0].T))
    found = xp(lambda x: xc.divergence(xc.fit(x), known), X)
    assert_close(found, [by_formulas(x, Y[0])[0] for x in X], rtol=20 * xp.floor)


def test_a_large_offset_costs_no_digits():
    x, y = np.rint(100 * X[0]).astype(np.int64), np.rint(100 * Y[0]).astype(np.int64)
    assert_close(between(x + 2**60, y + 2**60), by_formulas(x, y), rtol=1e-10)


def test_variables_are_matched_by_name():
    x, y = (pd.DataFrame(rows[0], columns=list("abcd")) for rows in (X, Y))
    assert_close(between(x[list("cadb")], y), by_formulas(X[0], Y[0]), rtol=1e-10)
    with pytest.raises(ValueError, match=r"`a` lacks the columns \['d'\] of `b`"):
        between(x.rename(columns={"d": "e"}), y)


@pytest.mark.only("jit-float64")
def test_derivatives_for_equal_fits(xp):
    """All the eigenvalues are 1. The second derivative of KL is Fisher's information."""
    jax, standard = pytest.importorskip("jax"), xc.Whitener.from_moments(np.zeros(2), np.eye(2))

    def at(log_variance, kinds):
        fitted = xc.Whitener.from_moments(np.zeros(2), jax.numpy.exp(log_variance) * np.eye(2))
        return jax.numpy.stack([xc.divergence(fitted, standard, kind=kind) for kind in kinds])

    slopes = jax.jit(jax.jacrev(lambda value: at(value, KINDS)))
    assert np.isfinite(slopes(0.0)).all()
    expected = [np.e - 1, np.tanh(0.5) / 2, 2**0.5, 2 * np.e - 2 * np.e**0.5]
    assert_close(np.asarray(slopes(1.0)), expected, rtol=1e-10)
    curvature = jax.jit(jax.hessian(lambda value: at(value, KINDS[:2])))(0.0)
    assert_close(np.asarray(curvature), [1, 0.25], rtol=1e-10)


@pytest.mark.parametrize(
    ("arguments", "kind", "error", "message"),
    [
        (lambda a: (a, a), "KL", ValueError, "`kind` must be one of 'kl'"),
        (lambda a: (a, X), "kl", TypeError, "`b` must be a Whitener; got ndarray"),
        (lambda a: (a, xc.fit(X[..., :3])), "kl", ValueError, "`a` has 4 variables and `b` has 3"),
        (lambda a: (a, xc.fit(X[:2])), "kl", ValueError, "broadcast"),
    ],
)
def test_mistakes_are_named(arguments, kind, error, message):
    with pytest.raises(error, match=message):
        xc.divergence(*arguments(xc.fit(X)), kind=kind)
