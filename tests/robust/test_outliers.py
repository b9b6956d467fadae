"""outliers with the robust fit, which is its default."""

import numpy as np
import pytest
from scipy import stats

import xcanon as xc
from benchmarks.outliers import awkward
from tests.robust.test_fit import CLASSIC
from tests.support.geometry import normal, uncompiled, uncompiled_and
from tests.support.inference_cases import close, run, same_records


def squared(x, rows):
    y = rows - x.mean(0)
    return np.sum(y * np.linalg.solve(np.cov(x.T), y.T).T, axis=1)


@uncompiled_and("jit-float32")
@pytest.mark.jit_sample("float32")
def test_inliers_follow_the_beta_law_and_the_others_the_f_law(xp):
    x = xp.stored(normal(3, 50, 3))
    x[0, :10, 1] += 20
    x[1, :10] = 1e30
    result = run(xp, xc.outliers, x)
    assert result.inliers.tolist() == [[False] * 10 + [True] * 40] * 2 + [[True] * 50]
    distance = squared(x[0, 10:], x[0])
    close(xp, result.squared_mahalanobis[0], distance)
    close(xp, result.log_pvalue[0, :10], stats.f.logsf(distance[:10] * 40 * 37 / 1599 / 3, 3, 37))
    close(xp, result.pvalue[0, 10:], stats.beta.sf(distance[10:] * 40 / 39**2, 1.5, 18))
    assert result.drop[0, :10].argmax(axis=1).tolist() == [1] * 10
    assert not result.pvalue[1, :10].any()
    close(xp, result.squared_mahalanobis[1, 10:], squared(x[1, 10:], x[1, 10:]))


def test_clean_data_get_the_plain_result():
    same_records(xc.outliers(normal(40, 3)), xc.outliers(normal(40, 3), robust=False), rtol=0)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("hbk", range(1, 15)),
        ("wood", [4, 6, 8, 19]),
        ("stars", [7, 11, 14, 20, 30, 34]),
        ("bushfire", [*range(7, 12), *range(31, 39)]),
    ],
)
def test_the_known_outliers_of_the_classic_data_are_flagged(name, known):
    flagged = set(np.flatnonzero(xc.outliers(CLASSIC[name]["x"]).pvalue < 0.01) + 1)
    assert set(known) <= flagged and len(flagged) <= len(known) + 1


@uncompiled
def test_new_rows_get_the_plain_fit_unless_asked(xp):
    x, new = xp.stored(normal(50, 3)), np.array([[0, 0, 12.0]])
    x[:10, 2] += 20
    plain, robust = (run(xp, xc.outliers, x, new, robust=flag) for flag in (None, True))
    assert plain.inliers.all() and robust.inliers.tolist() == [False] * 10 + [True] * 40
    close(xp, plain.squared_mahalanobis, squared(x, new))
    close(xp, robust.squared_mahalanobis, squared(x[10:], new))


@uncompiled
def test_outliers_off_the_span_beside_rows_that_are_not_judged(xp):
    x, weights = np.c_[normal(40, 2), np.ones(40)], np.arange(40) != 5
    x[:4], x[4, 0], x[5] = -999, np.nan, 50
    result = run(xp, xc.outliers, x, weights=weights, nan_policy="omit")
    assert result.inliers.tolist() == [False] * 6 + [True] * 34
    assert result.off_span.tolist() == [True] * 4 + [False] * 36
    close(xp, result.pvalue[:6], [0, 0, 0, 0, np.nan, np.nan])
    close(xp, result.squared_mahalanobis[6:], squared(x[6:, :2], x[6:, :2]))


def test_one_bad_data_set_leaves_the_others_alone():
    x = normal(2, 30, 2)
    x[0, 0, 0], x[1, :5] = np.inf, 99
    result = xc.outliers(x, nan_policy="propagate")
    assert np.isnan(result.pvalue[0]).all() and not result.inliers[0].any()
    np.testing.assert_allclose(result.log_pvalue[1], xc.outliers(x[1]).log_pvalue)


def test_a_robust_option_that_cannot_be_met_is_refused():
    x = normal(20, 2)
    with pytest.raises(TypeError, match="`robust` must be True, False or None"):
        xc.outliers(x, robust="mcd")
    with pytest.raises(ValueError, match=r"robust_fit\(x\).whitener"):
        xc.outliers(xc.fit(x), x, robust=True)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), [(20, 4), (25, 5), (50, 10)])
def test_level_and_power_with_five_rows_for_each_variable(n, p):
    x = normal(30_000 // n, 2 * n, p)
    for new in (None, x[:, n:]):
        assert 0.007 < np.mean(xc.outliers(x[:, :n], new, robust=True).pvalue < 0.01) < 0.015
    x[:, : n // 5, 0] += 12
    assert np.mean(xc.outliers(x[:, :n]).pvalue[:, : n // 5] < 0.01) > 0.95


def flagged(x, **options):
    return xc.outliers(x, **options).pvalue < 0.01


def test_good_rows_of_awkward_data_get_about_the_plain_test():
    for name, x, weights in awkward(np.random.default_rng(0)):
        x, weights = (
            (x[:10], weights if weights is None else weights[:10]) if x.ndim > 2 else (x, None)
        )
        plain, robust = (
            xc.outliers(x, weights=weights, robust=flag).pvalue for flag in (False, None)
        )
        assert np.mean(robust < 0.01) <= np.mean(plain < 0.01) + 0.03, name
        assert not np.any((robust == 0) & (plain > 0)), name


@pytest.mark.parametrize(
    ("n", "p", "shifts", "spread"),
    [
        (200, 10, [12] * 40, 0.1),
        (400, 40, [12] * 140, 0.1),
        (400, 20, [12] * 133, 1),
        (200, 5, [12, -12] * 30, 1),
    ],
    ids=["a tight fifth", "a tight 35%", "a third", "opposite clusters"],
)
def test_clusters_that_hide_from_the_plain_test_are_found(n, p, shifts, spread):
    x, count = normal(10, n, p), len(shifts)
    x[:, :count] *= spread
    x[:, :count, 0] += shifts
    assert flagged(x)[:, :count].mean() >= 0.9
    assert flagged(x, robust=False)[:, :count].mean() < 0.05


def test_a_wrong_unit_in_one_term_of_a_total_is_found():
    parts = 10 + normal(200, 4)
    x = np.c_[parts, parts.sum(axis=1)]
    x[:20, 0] *= 1000
    found = xc.outliers(x)
    assert found.inliers.tolist() == [False] * 20 + [True] * 180
    assert found.drop[:20].argmax(axis=1).tolist() == [0] * 20


@pytest.mark.only("jit-float64", "torch-float64")
def test_derivatives_hold_the_inliers_fixed(xp):
    x, weights = normal(24, 2), 1.0 + np.arange(24) % 2
    x[:4] += 30

    def loss(x, weights):
        return xc.outliers(x, weights=weights).log_pvalue.sum()

    if xp.is_jax:
        import jax

        gradients = jax.jit(jax.grad(loss, (0, 1)))(xp.array(x), xp.array(weights))
    else:
        import torch

        given = [xp.array(each).requires_grad_() for each in (x, weights)]
        gradients = torch.autograd.grad(loss(*given), given)
    assert xc.outliers(x, weights=weights).inliers.sum() == 20
    dx, dw = 1e-6 * normal(24, 2, seed=2), 1e-6 * normal(24, seed=3)
    for gradient, step, (a, b) in zip(gradients, (dx, dw), [(dx, 0), (0, dw)], strict=True):
        change = (loss(x + a, weights + b) - loss(x - a, weights - b)) / 2
        assert np.sum(xp.host(gradient) * step) == pytest.approx(change, rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_detector_is_robust_unless_it_is_for_new_rows(dtype):
    from xcanon.estimators import OutlierDetector

    x, new = normal(50, 3).astype(dtype), np.full((1, 3), 12, dtype)
    x[:8] = 30
    weights = np.arange(50) % 5 + 1
    detector = OutlierDetector(1e-4)
    assert detector.fit_predict(x, sample_weight=weights).tolist() == [-1] * 8 + [1] * 42
    assert detector.inliers_.tolist() == [False] * 8 + [True] * 42
    expected = xc.outliers(x, weights=weights).log_pvalue
    np.testing.assert_allclose(detector.log_pvalues_, expected, rtol=1e-4)
    assert OutlierDetector(1e-4, robust=False).fit_predict(x).tolist() == [1] * 50
    for robust, label in [(None, 1), (True, -1)]:
        assert OutlierDetector(1e-4, novelty=True, robust=robust).fit(x).predict(new) == label
    x[:8] = 1e30
    assert OutlierDetector(1e-4).fit_predict(x).tolist() == [-1] * 8 + [1] * 42


@pytest.mark.parametrize(("m", "p"), [(3, 5), (40, 5), (90, 70), (1200, 70)])
def test_distances_and_drops_whether_or_not_the_whitened_rows_are_stored(m, p):
    x, new = normal(200, p), normal(m, p, seed=1)
    precision, y = np.linalg.inv(np.cov(x.T)), new - x.mean(0)
    found = xc.outliers(x, new)
    np.testing.assert_allclose(found.squared_mahalanobis, np.sum(y @ precision * y, axis=1))
    np.testing.assert_allclose(found.drop, (y @ precision) ** 2 / np.diag(precision), atol=1e-10)
