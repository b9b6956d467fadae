"""outliers, mostly with the plain fit. The robust one has tests in tests/robust."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal, uncompiled
from tests.support.inference_cases import (
    assert_level,
    close,
    every_library,
    run,
    same_records,
    uncompiled_double,
)

X = normal(40, 3) @ normal(3, 3, seed=5)


def squared(x, rows):
    y = rows - x.mean(0)
    return np.sum(y * np.linalg.solve(np.atleast_2d(np.cov(x.T)), y.T).T, axis=1)


def drops(x, rows):
    without = [squared(*(np.delete(a, j, 1) for a in (x, rows))) for j in range(x.shape[1])]
    return (squared(x, rows) - without).T


@every_library
def test_fitted_rows_follow_the_beta_law(xp):
    x = xp.stored(normal(40, 3))
    result = run(xp, xc.outliers, np.stack([x, x * [1e-6, 1, 1e6]]), robust=False)
    for at in range(2):
        close(xp, result.squared_mahalanobis[at], squared(x, x))
        close(xp, result.pvalue[at], stats.beta.sf(squared(x, x) * 40 / 39**2, 1.5, 18))
        close(xp, result.drop[at], drops(x, x), atol=1e4 * xp.eps)
    assert not result.off_span.any()


@every_library
def test_new_rows_follow_the_f_law_or_leave_the_span(xp):
    def with_relations(x):
        return np.c_[x, 0.3 * x[:, 0] + 1.7 * x[:, 1], np.full(len(x), 0.1)]

    x, rows = xp.stored(normal(40, 3)), xp.stored(2 * normal(5, 3, seed=1))
    new = with_relations(rows)
    new[2, 4], new[3, 0], new[4, 1] = 0.2, 9, np.nan
    result = run(xp, xc.outliers, with_relations(x), new, nan_policy="propagate")
    distance = squared(x, rows[:2])
    close(xp, result.squared_mahalanobis, [*distance, np.inf, np.inf, np.nan])
    close(xp, result.pvalue, [*stats.f.sf(distance / 39 * 40 * 37 / (41 * 3), 3, 37), 0, 0, np.nan])
    assert result.off_span.tolist() == [False, False, True, True, False]
    # Each of three variables in a relation is determined by the other two.
    close(xp, result.drop[:2], np.c_[drops(x, rows[:2]) * [0, 0, 1], np.zeros((2, 2))], single=1e-3)
    assert result.drop[2:4].tolist() == [[0, 0, 0, 0, np.inf], [np.inf, np.inf, 0, np.inf, 0]]
    assert np.isnan(result.drop[4]).all()


@pytest.mark.only("numpy")
def test_level_for_fitted_and_for_new_rows(xp):
    x = normal(1000, 142, 13) @ normal(13, 13, seed=1)
    assert_level(run(xp, xc.outliers, x[:, :71], robust=False).pvalue, 0.01)
    assert_level(run(xp, xc.outliers, x[:, :71], x[:, 71:81]).pvalue, 0.01)


@uncompiled
def test_drop_names_the_faulty_variable(xp):
    x = normal(306, 1) + 0.1 * normal(306, 6, seed=1)  # the fault is well inside each range
    result = run(xp, xc.outliers, x[:300], x[300:] + 0.8 * np.eye(6))
    assert np.all(result.pvalue < 1e-3)
    assert result.drop.argmax(axis=1).tolist() == list(range(6))


def test_a_break_of_several_relations_names_their_common_variable():
    x = np.c_[X, X[:, 0] + X[:, 1], X[:, 0] - X[:, 2]]
    for copies in (1, 30):  # wide too
        result = xc.outliers(np.tile(x, copies), np.tile(x[:1], copies) + np.eye(5 * copies)[0])
        assert np.flatnonzero(result.drop[0]).tolist() == [0]


@uncompiled
def test_a_wild_row_keeps_its_logarithm(xp):
    x = xp.stored(normal(40, 3))
    x[0, 1] = 1e10 if xp.double else 1e4
    # A fitted row has the p-value that it would have as a new row of the others.
    ratio = squared(x[1:], x[:1])[0] / 38 * 39 / 40
    expected = mpmath.log(mpmath.betainc(18, 1.5, 0, 1 / (1 + ratio), regularized=True))
    close(xp, run(xp, xc.outliers, x, robust=False).log_pvalue[0], float(expected), 1e-6, 1e-4)
    close(xp, run(xp, xc.outliers, x[1:], x[:1]).log_pvalue, float(expected), 1e-6, 1e-4)
    alone = run(xp, xc.outliers, np.c_[X, np.arange(40) == 7], robust=False)
    assert alone.pvalue[7] == 0


@uncompiled_double
def test_weights_and_missing_rows(xp):
    counts = np.arange(40) % 3
    rows = np.repeat(np.arange(40), counts)
    result, expected = run(xp, xc.outliers, X, weights=counts), xc.outliers(X[rows])
    close(xp, result.pvalue[rows], expected.pvalue)
    close(xp, result.drop[rows], expected.drop, atol=1e-10)
    result = run(xp, xc.outliers, X, X[:3], weights=counts)
    assert vars(result).pop("inliers").tolist() == (counts > 0).tolist()
    same_records(result, xc.outliers(X[rows], X[:3]))
    holed = np.r_[[[np.nan, 0, 0]], X]
    omitted = run(xp, xc.outliers, holed, nan_policy="omit")
    close(xp, omitted.pvalue, [np.nan, *xc.outliers(X).pvalue])
    batch = run(xp, xc.outliers, np.stack([holed[:40], X]), X[:3], nan_policy="propagate")
    close(xp, batch.pvalue, [[np.nan] * 3, xc.outliers(X, X[:3]).pvalue])


def test_tables_integers_and_batches_of_new_rows():
    counts = np.random.default_rng(0).integers(0, 99, (40, 3))
    frame = pd.DataFrame(counts + 2**60, columns=list("abc"))
    result = xc.outliers(frame[:30], frame[["c", "b", "a"]][30:])
    same_records(result, xc.outliers(counts[:30] * 1.0, counts[30:] * 1.0))
    assert result.columns == ("a", "b", "c")
    stacked = xc.outliers(X, X.reshape(4, 10, 3))
    np.testing.assert_allclose(stacked.pvalue.ravel(), xc.outliers(X, X).pvalue)


def test_new_rows_are_allowed_the_rounding_of_their_own_dtype():
    x = np.c_[X + 1e3, (X + 1e3) @ [0.3, 1.7, 0]]
    assert not xc.outliers(x, x.astype(np.float32)).off_span.any()


def test_too_few_rows_give_nan():
    wide = normal(12, 300)
    for new in (None, wide[10:]):
        with pytest.warns(xc.SaturatedWarning):
            assert np.isnan(xc.outliers(wide[:10], new).pvalue).all()
    assert np.all(xc.outliers(wide[:10, :9], wide[10:, :9]).pvalue > 0)  # one degree is left
    assert np.isnan(xc.outliers(np.ones((5, 2))).pvalue).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, X[:, :2]), "`new` must have 3 columns"),
        ((X, X[0]), r"new\[None, :\]"),
        ((X, X * np.nan), "`new` holds NaN"),
        ((X[:1],), "has 1 row"),
        ((normal(2, 9, 3), normal(3, 9, 3)), "do not broadcast"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        xc.outliers(*arguments)


@every_library
def test_a_row_of_weight_0_is_not_judged(xp):
    x, mask = xp.stored(X), np.arange(40) > 0
    x[0] = 50
    result = run(xp, xc.outliers, x, weights=mask * 1.0, robust=False)
    close(xp, result.squared_mahalanobis, [np.nan, *squared(x[1:], x[1:])])
    assert np.isnan([result.pvalue[0], result.log_pvalue[0], *result.drop[0]]).all()
    assert not result.off_span.any()


@uncompiled_double
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_no_variable_is_blamed_without_a_drop(xp, library):
    import narwhals as nw

    def blamed(*tables):
        table = xc.outliers(*tables, nan_policy="omit").to_table(library)
        variable = nw.from_native(table)["variable"]
        return [None if null else v for v, null in zip(variable, variable.is_null(), strict=True)]

    x, new = normal(40, 3), np.array([[0, 9, 0], [0, 0, np.nan]])
    assert blamed(xp.array(x), xp.array(new)) == [1, None]
    assert blamed(*(pd.DataFrame(rows, columns=list("abc")) for rows in (x, new))) == ["b", None]
    shares = np.c_[x, 1 - x.sum(axis=1)]  # the others determine each variable
    assert blamed(xp.array(shares)) == [None] * 40


def test_the_detector_judges_a_row_of_weight_0_as_new():
    from xcanon.estimators import OutlierDetector

    x, detector = np.r_[[[50, 50, 50], X.mean(0)], X], OutlierDetector()
    assert detector.fit_predict(x, sample_weight=np.arange(42) > 1)[:2].tolist() == [-1, 1]
    f = squared(X, x[:2]) / 39 * 40 * 37 / (41 * 3)
    np.testing.assert_allclose(detector.log_pvalues_[:2], stats.f.logsf(f, 3, 37), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_detector_scores_a_broken_relation_finitely_and_lowest(dtype):
    from sklearn.metrics import roc_auc_score

    from xcanon.estimators import OutlierDetector

    x = np.c_[X, np.zeros(40)].astype(dtype)
    new = np.array([[0, 0, 0, 0], [np.finfo(dtype).max ** 0.48, 0, 0, 0], [0, 0, 0, 1]], dtype)
    detector = OutlierDetector(novelty=True).fit(x)
    for scores in (detector.score_samples(new), detector.decision_function(new)):
        assert roc_auc_score([1, 1, 0], scores) == 1
    alone = OutlierDetector().fit(np.c_[X, np.arange(40) == 7].astype(dtype)).log_pvalues_
    assert roc_auc_score(np.arange(40) != 7, alone) == 1


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize("new", [None, 3 * X[:4]], ids=["fitted", "new"])
def test_log_pvalues_have_derivatives_in_the_data_and_the_weights(xp, new):
    import jax

    def loss(x, weights):
        return xc.outliers(x, new, weights=weights, robust=False).log_pvalue.sum()

    x, weights = X[:12] * np.where(np.arange(12) == 0, 300, 1)[:, None], 1.0 + np.arange(12) % 2
    gradients = jax.jit(jax.grad(loss, (0, 1)))(xp.array(x), xp.array(weights))
    dx, dw = 1e-6 * normal(12, 3, seed=2), 1e-9 * normal(12, seed=3)
    for gradient, step, (a, b) in zip(gradients, (dx, dw), [(dx, 0), (0, dw)], strict=True):
        change = (loss(x + a, weights + b) - loss(x - a, weights - b)) / 2
        assert np.sum(xp.host(gradient) * step) == pytest.approx(change, rel=1e-4)


@pytest.mark.only("cupy-float32")
@pytest.mark.parametrize(("n", "p"), [(200, 1), (60, 5), (64, 32)])
@pytest.mark.parametrize("job", ["fitted rows", "new rows", "one fit"])
def test_the_budget_on_a_gpu(xp, job, n, p):
    def cost(b):
        x = normal(b, n, p)
        x[1, 0, 0] = 1e3 if p > 1 else 0  # a row so far out takes a longer route
        x = xp.array(x)
        given = {"fitted rows": (x,), "new rows": (x, x), "one fit": (x[0], x)}[job]
        found = counted(lambda: xc.outliers(*given, robust=False))
        assert found.launches <= 60
        assert found.syncs <= 3
        assert found.peak <= 5 * x.nbytes
        assert not found.loops
        return found.launches, found.syncs, found.bytes_to_host

    # A reduction of over 4,096 entries takes a second launch, so both batches have more rows.
    assert cost(96) == cost(288)


@every_library
def test_a_whitener_of_known_moments_gives_the_chi2_law(xp):
    x, new = xp.stored(normal(40, 3)), xp.stored(2 * normal(5, 3, seed=1))

    def test(mean, covariance, new, count):
        return xc.outliers(xc.Whitener.from_moments(mean, covariance, count=count), new)

    result = run(xp, test, x.mean(0), np.cov(x.T), new, np.array([np.inf, 40]))
    distance = squared(x, new)
    close(xp, result.squared_mahalanobis, [distance] * 2)
    close(xp, result.pvalue[0], stats.chi2.sf(distance, 3))
    close(xp, result.pvalue[1], stats.f.sf(distance / 39 * 40 * 37 / (41 * 3), 3, 37))
    close(xp, result.drop, [drops(x, new)] * 2, atol=1e4 * xp.eps)


@pytest.mark.parametrize("batch", [(), (2, 1)])
@pytest.mark.parametrize("singular", [False, True])
def test_a_whitener_scores_as_the_rows_that_it_was_fitted_to(batch, singular):
    x, new, weights = normal(*batch, 30, 4), normal(3, 5, 4, seed=1), np.arange(30) % 3
    if singular:
        x[..., 3], new[:, 1:, 3] = x[..., 0], new[:, 1:, 0]
    new[0, 2, 1] = np.nan
    found = xc.outliers(xc.fit(x, weights=weights), new, nan_policy="propagate")
    same_records(found, xc.outliers(x, new, weights=weights, nan_policy="propagate"))
    assert found.off_span[..., 0].all() == singular


def test_singular_known_moments_take_their_rank_as_degrees_of_freedom():
    whitener = xc.Whitener.from_moments([0, 0, 1], [[4, 4, 0], [4, 4, 0], [0, 0, 1]])
    found = xc.outliers(whitener, [[2, 2, 3], [2, 3, 1]])
    np.testing.assert_allclose(found.pvalue, [stats.chi2.sf(5, 2), 0])
    constant = xc.outliers(xc.Whitener.from_moments([1], [[0]]), [[1], [2]])
    np.testing.assert_array_equal(constant.pvalue, [np.nan, 0])


def test_a_whitener_matches_columns_and_keeps_large_offsets():
    table = pd.DataFrame(np.int64(100 * X) + 2**60, columns=list("abc"))
    found = xc.outliers(xc.fit(table), table[["c", "a", "b"]][:4])
    plain = (table - 2**60).to_numpy(float)
    assert found.columns == ("a", "b", "c")
    np.testing.assert_allclose(found.squared_mahalanobis, squared(plain, plain[:4]))


def test_a_whitener_refuses_what_it_cannot_honour():
    with pytest.raises(ValueError, match="pass the rows to test as `new`"):
        xc.outliers(xc.fit(X))
    for option in ({"weights": np.ones(40)}, {"rtol": 0.1}):
        with pytest.raises(ValueError, match="fitted already"):
            xc.outliers(xc.fit(X), X, **option)
    with pytest.raises(ValueError, match="`ridge`"):
        xc.outliers(xc.fit(X, ridge=0.1), X)
    with pytest.warns(xc.SaturatedWarning):
        found = xc.outliers(xc.Whitener.from_moments([0, 0], np.eye(2), count=2), [[1, 1]])
    assert np.isnan(found.pvalue).all()


@uncompiled
@pytest.mark.parametrize("n_components", [None, 1])
def test_a_sentinel_whose_square_overflows_is_blamed(xp, n_components):
    x = normal(40, 1) + 0.3 * normal(40, 4, seed=1)
    x[3, 2] = 1e200 if xp.double else 1e30
    found = run(xp, xc.outliers, x, n_components=n_components)
    assert found.pvalue[3] == 0 and found.drop[3].argmax() == 2
