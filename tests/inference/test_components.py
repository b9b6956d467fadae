"""outliers with n_components, and the residual test of the directions that rtol drops."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import xcanon as xc
from tests.support.geometry import normal, uncompiled, uncompiled_and
from tests.support.inference_cases import close, run, same_records
from xcanon._backend import HOST


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.setattr(HOST, "has_numba", False)


def factors(*shape, k=2, seed=0):
    """Rows of k factors, and noise of 0.1."""
    *batch, n, p = shape
    signal = normal(*batch, n, k, seed=seed) @ normal(*batch, k, p, seed=seed + 1)
    return signal + 0.1 * normal(*shape, seed=seed + 2)


def distances(x, rows, k):
    mean, deviation = x.mean(0), x.std(0, ddof=1)
    variances, axes = np.linalg.eigh(np.corrcoef(x.T))
    scores = (rows - mean) / deviation @ axes
    return np.sum(scores[:, -k:] ** 2 / variances[-k:], 1), np.sum(scores[:, :-k] ** 2, 1)


@uncompiled
@pytest.mark.parametrize("p", [6, 15])
def test_new_rows_against_plain_numpy(xp, p):
    """With ten rows, each fold is one row."""
    data = xp.stored(factors(2, 13, p))
    found = run(xp, xc.outliers, data[:, :10], data[:, 10:], n_components=2)
    x, new = data[1, :10], data[1, 10:]
    within, squares = distances(x, new, 2)
    held = np.ravel([distances(np.delete(x, i, 0), x[[i]], 2)[1] for i in range(10)]) ** 0.125
    residual = stats.t.sf((squares**0.125 - held.mean()) / held.std(ddof=1) / 1.1**0.5, 9)
    least = np.minimum(residual, stats.f.sf(within * 10 * 8 / 99 / 2, 2, 8))
    close(xp, found.squared_mahalanobis[1], within, single=1e-3)
    close(xp, found.squared_residual[1], squares, single=1e-3)
    close(xp, found.residual_pvalue[1], residual, single=1e-3)
    close(xp, found.pvalue[1], 1 - (1 - least) ** 2, single=1e-3)


@uncompiled_and("jit-float32")
def test_octane_gives_its_six_known_samples(xp):
    x = np.loadtxt(Path(__file__).with_name("octane.csv"), delimiter=",")
    found = run(xp, xc.outliers, x, n_components=2)
    for flags in (found.pvalue < 0.01, ~found.inliers):
        assert (np.flatnonzero(flags) + 1).tolist() == [25, 26, 36, 37, 38, 39]


@uncompiled
@pytest.mark.parametrize("p", [3, 60])
def test_outliers_in_scores_and_in_residuals_cannot_hide(xp, p):
    loadings = np.cos(np.arange(p) * [[2.1], [0.9]])
    x = np.stack([normal(50, 2) @ loadings + 0.1 * normal(50, p, seed=1)] * 4)
    x[0, :10] += 15 * loadings[0]
    x[1, :10] += 4 * np.linalg.svd(loadings)[2][-1]
    x[2, :10], x[3, :10, 1] = 1e30, -999
    found = run(xp, xc.outliers, x, n_components=2)
    assert found.inliers.tolist() == [[False] * 10 + [True] * 40] * 4
    assert np.all(found.pvalue[:, :10] < 1e-3)
    assert np.all(found.drop[3, :10].argmax(-1) == 1)


def test_an_indicator_makes_no_outliers():
    x = np.c_[factors(60, 8), np.arange(60) % 5 < 2, np.full(60, 3.0)]
    assert xc.outliers(x, n_components=3).inliers.all()


@pytest.mark.parametrize("shape", [(20, 60), (60, 6)])
def test_good_new_rows_are_seldom_flagged(shape):
    n, p = shape
    x = factors(60, n + 100, p)
    found = xc.outliers(x[:, :n], x[:, n:], n_components=2)
    assert 0.003 < np.mean(found.pvalue < 0.01) < 0.03
    assert np.mean(found.residual_pvalue < 0.01) < 0.03


def test_units_row_order_weights_and_missing_rows():
    x, new, counts = factors(30, 8), factors(5, 8), np.arange(30) % 3
    options = {"n_components": 2, "robust": True}
    expected = xc.outliers(np.repeat(x, counts, 0), new, **options)
    units = 10.0 ** np.arange(-60, 100, 20)
    spoiled = np.where(counts[:, None] > 0, x, np.nan)
    for found in (
        xc.outliers(x[::-1] * units, new * units, weights=counts[::-1], **options),
        xc.outliers(spoiled, new, weights=np.maximum(counts, 1), nan_policy="omit", **options),
    ):
        np.testing.assert_allclose(found.pvalue, expected.pvalue, rtol=1e-8)
        np.testing.assert_allclose(found.drop, expected.drop, rtol=1e-7)
    both = xc.outliers(np.stack([x, spoiled]), n_components=2, nan_policy="propagate")
    np.testing.assert_allclose(both.pvalue[0], xc.outliers(x, n_components=2).pvalue)
    assert np.isnan(both.residual_pvalue[1]).all() and not both.inliers[1].any()


def test_components_that_leave_nothing_give_the_plain_test():
    x = normal(45, 2) @ normal(2, 5, seed=1)
    x[-1, 3] += 0.01
    plain = xc.outliers(x[:40], x[40:])
    for k in (2, 3):
        found = xc.outliers(x[:40], x[40:], n_components=k)
        np.testing.assert_allclose(found.pvalue, plain.pvalue, rtol=1e-8)
        assert found.off_span.tolist() == [False] * 4 + [True] and found.drop[-1].argmax() == 3
    np.testing.assert_allclose(
        xc.outliers(x[:40], n_components=2).pvalue, xc.outliers(x[:40]).pvalue, rtol=1e-8
    )
    assert plain.squared_residual is None and plain.residual_pvalue is None


@uncompiled_and("jit-float32")
def test_a_fault_in_a_direction_that_rtol_drops(xp):
    x = normal(202, 1) + 0.05 * normal(202, 5, seed=1)
    x[200, 2] += 3
    found = run(xp, xc.outliers, x[:200], x[200:], rtol=0.1)
    assert found.pvalue[0] < 1e-20 and found.pvalue[1] > 0.01 and found.drop[0].argmax() == 2


def test_dropped_directions_hold_their_level_and_serve_a_whitener():
    x = normal(300, 60, 1) + 0.05 * normal(300, 60, 5, seed=1)
    new = xc.outliers(x[:, :30], x[:, 30:], rtol=0.1)
    for found in (new, xc.outliers(x[:, :30], rtol=0.1, robust=False)):
        assert 0.007 < np.mean(found.pvalue < 0.01) < 0.015
    fitted = xc.outliers(xc.fit(x[:, :30], rtol=0.1), x[:, 30:])
    np.testing.assert_allclose(fitted.pvalue, new.pvalue, rtol=1e-8)
    x[0, 7, 2] += 1
    assert xc.outliers(x[0], rtol=0.1).pvalue[7] < 1e-10


def test_refusals_and_the_warning_about_wide_data():
    x = factors(8, 20)
    with pytest.warns(xc.SaturatedWarning, match="n_components"):
        xc.outliers(x)
    with pytest.warns(xc.SaturatedWarning, match="fewer `n_components`"):
        found = xc.outliers(x, n_components=3, weights=np.arange(8) < 4)
    assert np.isnan(found.pvalue).all()
    for k in (0, 6, 1.5, True):
        with pytest.raises((ValueError, TypeError), match="n_components"):
            xc.outliers(x, n_components=k)
    with pytest.raises(ValueError, match="does not work with `n_components`"):
        xc.outliers(x, x, n_components=2, nan_policy="marginalize")
    with pytest.raises(ValueError, match="needs the rows"):
        xc.outliers(xc.fit(x[:, :2]), x[:, :2], n_components=1)


def test_the_detector_agrees():
    estimators = pytest.importorskip("xcanon.estimators")
    x, new = factors(40, 50), factors(6, 50)
    x[:5] += 3
    fitted = estimators.OutlierDetector(n_components=2).fit(x)
    np.testing.assert_allclose(fitted.log_pvalues_, xc.outliers(x, n_components=2).log_pvalue)
    novel = estimators.OutlierDetector(n_components=2, novelty=True, robust=True).fit(x)
    expected = xc.outliers(x, new, n_components=2, robust=True)
    same_records(expected, xc.outliers(x, new, n_components=2, weights=fitted.inliers_))
    scores = pickle.loads(pickle.dumps(novel)).score_samples(new)
    np.testing.assert_allclose(scores, expected.log_pvalue)


def test_tables_keep_a_pandas_index():
    pd = pytest.importorskip("pandas")
    x = pd.DataFrame(factors(20, 4), pd.date_range("2020", periods=20, name="day"), list("abcd"))
    table = xc.outliers(x, n_components=2).to_table()
    assert table.index.equals(x.index) and table["row"].tolist() == list(range(20))
    assert {"squared_residual", "residual_pvalue"} < set(table)
    assert xc.outliers(xc.fit(x), x[5:8]).to_table().index.equals(x.index[5:8])
    assert xc.outliers(x, x.iloc[4]).to_table().index.tolist() == [x.index[4]]
    twice = xc.outliers(x, weights=np.ones((2, 20))).to_table()
    assert twice.index.equals(x.index.append(x.index))
