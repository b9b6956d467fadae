"""`fit`, and the `Whitener` on new rows."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import (
    affine_image,
    close,
    mixed_batch,
    normal,
    uncompiled,
    uncompiled_and,
)

METHODS = ("canonical_form", "from_canonical", "whiten", "unwhiten", "centered_leverage")
MIXTURES = np.round(4 * normal(5, 12, seed=3)) / 4
MIXTURES[:, 0] += 1 - MIXTURES.sum(axis=1)  # affine combinations of rows stay in their span


def on_new_rows(x, new):
    fitted = xc.fit(x)
    w, z = fitted.canonical_form(new), fitted.whiten(new)
    back = fitted.from_canonical(w), fitted.unwhiten(z)
    return w, z, back, fitted.centered_leverage(new), fitted.off_span(new)


def attributes(x, **options):
    fitted = xc.fit(x, **options)
    return fitted.mean, fitted.count, fitted.rank, fitted.covariance, fitted.singular_values


@pytest.mark.jit_sample("float32")
def test_new_rows_get_the_fitted_coordinates(xp):
    x = mixed_batch()
    new = MIXTURES @ x
    w, z, back, leverage, off = xp(on_new_rows, x, new)
    assert not off.any()
    for at, one in enumerate(x):
        exact, size = Exact(one), np.abs(one).max(axis=0)
        close(w[at], MIXTURES @ exact.form, xp.floor)
        close(z[at], MIXTURES @ exact.whitened, xp.floor)
        close(leverage[at], np.sum((MIXTURES @ exact.form) ** 2, axis=1), xp.floor)
        for rows in back:
            close(rows[at] / size, new[at] / size, xp.floor)


@uncompiled_and("jit-float64", "jax-float32")
def test_attributes(xp):
    x = mixed_batch()
    x[5] *= 2.0 ** np.array([30, 0, -30])
    mean, count, rank, covariance, values = xp(attributes, x)
    assert_array_equal(count, [12] * 6)
    assert_array_equal(rank, [3, 3, 2, 2, 3, 3])
    for at, one in enumerate(x):
        size, y = np.abs(one).max(axis=0), one - one.mean(axis=0)
        close(mean[at] / size, one.mean(axis=0) / size, xp.floor)
        close(covariance[at] / np.outer(size, size), np.cov(one.T / size[:, None]), xp.floor)
        expected = np.linalg.svdvals(y / np.maximum(np.linalg.norm(y, axis=0), 1e-300))
        close(values[at], expected / expected[0], xp.floor)


@uncompiled
def test_attributes_with_weights_and_omitted_rows(xp):
    x, weights = xp.stored(normal(12, 3) + 5), np.arange(12)
    spoiled = x.copy()
    spoiled[[0, 4], 1] = np.nan
    mean, count, _, covariance, _ = xp(attributes, spoiled, weights=weights, nan_policy="omit")
    weights[4] = 0
    assert count == 62
    close(mean, np.average(x, axis=0, weights=weights), xp.floor)
    close(covariance, np.cov(x.T, fweights=weights), xp.floor)


@uncompiled
def test_the_covariance_is_symmetric_and_overflows_only_if_it_must(xp):
    large = float(np.finfo(xp.dtype).max) ** 0.5
    x = xp.stored(np.c_[normal(12, 2), np.full(12, large**1.5), large * (100 + normal(12) / 10)])
    covariance, units = xp(attributes, x)[3], np.array([1, 1, 1, large / 10])
    assert_array_equal(covariance, covariance.T)
    close(covariance / units / units[:, None], np.cov(((x - x[0]) / units).T), xp.floor)


@uncompiled
def test_one_row_that_counts_three_times(xp):
    x = xp.stored(normal(1, 2))
    fitted = xc.fit(xp.array(x), weights=[3])
    assert repr(fitted) == "Whitener(p=2, count=3.0, rank=0)"
    w = xp(fitted.canonical_form, x)
    assert w.shape == (1, 0)
    close(xp(fitted.from_canonical, w), x, xp.eps)
    assert xp(fitted.off_span, x + np.array([[0], [1]])).tolist() == [False, True]


@uncompiled
def test_singular_values_show_what_rtol_dropped(xp):
    x = normal(50, 3)
    x[:, 2] = x[:, 0] + 1e-3 * x[:, 2]
    kept, dropped = xp(attributes, x), xp(attributes, x, rtol=1e-2)
    assert (kept[2], dropped[2]) == (3, 2)
    assert 1e-4 < kept[4][2] < 1e-3
    close(dropped[4], kept[4], xp.floor)
    close(dropped[3], kept[3], xp.floor)


@uncompiled
def test_wide_data(xp):
    x = np.round(4 * normal(12, 4)) @ np.round(4 * normal(4, 30, seed=1))
    x[:, :3] = x[:, 3:4]
    exact, new = Exact(x), np.vstack([MIXTURES @ x, x[:1] + np.eye(1, 30)])
    w, z, back, _, off = xp(on_new_rows, x, new)
    close(w[:5], MIXTURES @ exact.form, xp.floor)
    close(z[:5], MIXTURES @ exact.whitened, xp.floor)
    close(np.stack(back)[:, :5], np.stack([new[:5]] * 2), xp.floor)
    assert off.tolist() == [False] * 5 + [True]
    close(xp(attributes, x)[3], np.cov(x.T), xp.floor)


@uncompiled
def test_new_rows_are_affine_invariant_too(xp):
    rows = normal(8, 25, 4)
    image = affine_image(rows, np.random.default_rng(1))
    first, second = (xp(on_new_rows, one[:, :20], one[:, 20:]) for one in (rows, image))
    close(second[0], first[0], 10 * xp.floor)
    close(second[3], first[3], xp.floor)


def test_a_broken_relation(xp):
    x = mixed_batch()
    new = MIXTURES @ x
    new[2, 1, 1] += 0.01
    new[3, 2, 0] += 0.01
    w, _, back, leverage, off = xp(on_new_rows, x, new)
    assert np.argwhere(off).tolist() == [[2, 1], [3, 2]]
    assert_array_equal(np.isposinf(leverage), off)
    close(w[3], MIXTURES @ Exact(x[3]).form, xp.floor)
    close(back[0][2, :, 1], 2 * back[0][2, :, 0], xp.floor)
    close(back[1][2], back[0][2], xp.floor)
    close(back[0][2], new[2], 0.01)


@uncompiled
@pytest.mark.parametrize("offset", [0, 1e3])
def test_rounding_breaks_no_relation_however_far_the_row(xp, offset):
    z = normal(20, 300, 3) + offset
    z[:, 100:] = offset + (z[:, 100:] - offset) * np.geomspace(1, 1e6, 200)[:, None]
    z = z.astype(xp.dtype)
    rows = np.concatenate([z, 0.3 * z[..., :1] + 1.7 * z[..., 1:2]], axis=-1)
    fitted = xc.fit(xp.array(rows[:, :100]))
    assert_array_equal(xp.host(fitted.rank), 3)
    assert not xp(fitted.off_span, rows).any()
    rows[..., 3] += 1e3 * (xp.eps**0.75 + xp.eps * offset)
    assert xp(fitted.off_span, rows[:, :100]).all()


@uncompiled
def test_a_break_must_exceed_the_level_that_rtol_set(xp):
    x = normal(100, 2) @ np.array([[1, 1], [0, 1e-3]])
    fitted = xc.fit(xp.array(x), rtol=1e-2)
    assert not xp(fitted.off_span, x).any()
    assert xp(fitted.off_span, np.array([[0, 0.01], [0, 1]])).tolist() == [False, True]


@uncompiled_and("jit-float32")
def test_a_light_row_is_off_the_span_only_if_it_breaks_a_relation(xp):
    """Such a row has a leverage of about 1 / weight, until that cannot be told from inf."""
    z = normal(20, 3).astype(xp.dtype)
    z[1] *= 1e4
    x = np.stack([np.c_[z, 0.3 * z[:, 0] + 1.7 * z[:, 1]] + 3] * 3)
    x[1:, 0, 3] += 1
    weights = np.ones((3, 20))
    weights[:, :2] = [[1e-30, 1e-30], [1e-4, 1e-30], [xp.eps**2, 1e-30]]
    leverage = xp(lambda x, weights: xc.fit(x, weights=weights).centered_leverage(x), x, weights)
    assert np.isfinite(leverage[:2]).all()
    np.testing.assert_allclose(leverage[1:, 0], [1e4, np.inf], rtol=1e-2)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
@pytest.mark.parametrize("rtol", [None, 1e-2, 0.3])
def test_no_fitted_row_is_off_the_span(xp, load, rtol):
    x = load().data
    assert not xp(xc.fit(xp.array(x), rtol=rtol).off_span, x).any()


@uncompiled
def test_batches_of_new_rows_broadcast(xp):
    x, new = mixed_batch()[:2], normal(3, 1, 4, 3)
    together = xc.fit(xp.array(x))
    for method in (*METHODS, "off_span"):
        found = xp(getattr(together, method), new)
        assert xp(getattr(together, method), new[0, 0, :0]).shape[:2] == (2, 0)
        for i, j in np.ndindex(3, 2):
            close(found[i, j] * 1, xp(getattr(xc.fit(xp.array(x[j])), method), new[i, 0]), xp.floor)


@uncompiled
@pytest.mark.parametrize("method", METHODS)
def test_the_unit_of_nan_policy_is_the_row(xp, method):
    score, new = getattr(xc.fit(xp.array(normal(12, 3))), method), normal(2, 4, 3)
    before = xp(score, new)
    new[1, 2, 1] = np.inf
    before = before.copy()
    before[1, 2] = np.nan
    with pytest.raises(ValueError, match="holds inf in data set 1 at row 2, column 1"):
        xp(score, new)
    for nan_policy in ("propagate", "omit"):
        assert_array_equal(xp(score, new, nan_policy=nan_policy), before)


@pytest.mark.only("jit")
def test_bad_values_give_nan_under_a_trace(xp):
    x = mixed_batch()
    new = MIXTURES @ x
    x[0, 0, 0] = new[1, 2, 0] = np.nan
    w, z, back, leverage, off = xp(on_new_rows, x, new)
    bad = np.zeros((6, 5), bool)
    bad[0] = bad[1, 2] = True
    for result in (w, z, *back, leverage[..., None]):
        assert np.isnan(result[bad]).all() and np.isfinite(result[~bad]).all()
    assert not off.any()


@uncompiled
@pytest.mark.parametrize(("p", "ridge"), [(3, 0), (3, 0.1), (200, 0.1)])
def test_a_data_set_that_could_not_be_fitted(xp, p, ridge):
    x = normal(2, 12, p)
    x[0, 5, 1] = np.nan
    mean, count, rank, *others = xp(attributes, x, ridge=ridge, nan_policy="propagate")
    assert rank.tolist() == [-1, p]
    fitted = xc.fit(xp.array(x), ridge=ridge, nan_policy="propagate")
    scored = [xp(getattr(fitted, method), x[1]) for method in METHODS[2 * (ridge > 0) :]]
    for result in (mean, count, *others, *scored):
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


@uncompiled_and("jax-float32")
def test_a_fit_on_the_host_serves_any_library_and_precision(xp):
    x = normal(12, 3) + 1e4
    new = xp.stored(x)
    fitted = xc.fit(x)
    close(xp(fitted.whiten, new), fitted.whiten(new), xp.floor)
    close(xp(fitted.unwhiten, fitted.whiten(x)), x, 2 * xp.eps)


def test_rows_in_float32_meet_a_fit_beyond_its_range():
    x = normal(12, 2) * [1, 1e-30]
    x = np.c_[x, x[:, 0]]
    fitted = xc.fit(x)
    close(fitted.whiten(x.astype("f4")), fitted.whiten(x), 5e-5)
    assert not fitted.off_span(x.astype("f4")).any()


def test_rounding_to_a_narrower_type_breaks_no_relation():
    x = normal(50, 2)
    x = np.c_[x, 0.3 * x[:, 0] + 1.7 * x[:, 1], np.full(50, 0.1)]
    fitted = xc.fit(x)
    for dtype in ("f4", "f2"):
        assert not fitted.off_span(x.astype(dtype)).any()
        assert fitted.off_span((x + np.eye(4)[2] / 2).astype(dtype)).all()


def test_timestamps_keep_their_differences():
    x = np.c_[1_700_000_000_000_000_000 + np.arange(12) ** 2, np.arange(12) % 5]
    fitted = xc.fit(x[:9])
    expected = xc.fit((x - x[0])[:9] * 1.0).whiten((x - x[0]) * 1.0)
    close(fitted.whiten(x), expected, 1e-12)
    close(fitted.mean, x[:9].mean(axis=0), 1e-15)


@pytest.mark.only("numpy", "torch-float32", "cupy", "jax-float32")
def test_pickling(xp):
    x = mixed_batch()
    fitted = xc.fit(xp.array(x))
    for twin in (pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted)):
        assert_array_equal(xp(twin.whiten, MIXTURES @ x), xp(fitted.whiten, MIXTURES @ x))


@pytest.mark.parametrize("dtype", [int, float])
def test_a_whitener_cannot_be_changed(dtype):
    x = (100 * normal(12, 3)).astype(dtype)
    new, fitted = x.copy(), xc.fit(x)
    before = fitted.whiten(new)
    for name in ("mean", "rank", "columns", "anything"):
        with pytest.raises(AttributeError):
            setattr(fitted, name, 0)
    x[:] = fitted.mean[:] = fitted.covariance[:] = 0
    assert_array_equal(fitted.whiten(new), before)


@uncompiled
def test_printing(xp):
    x = xp.array(mixed_batch())
    assert repr(xc.fit(x[2, ...])) == "Whitener(p=3, count=12.0, rank=2)"
    assert repr(xc.fit(x)) == "Whitener(p=3, batch=(6,))"


def test_rows_of_the_wrong_shape():
    fitted = xc.fit(normal(2, 12, 3))
    with pytest.raises(ValueError, match=r"`new` must have 3 columns.*got shape \(3, 4\)"):
        fitted.whiten(normal(3, 4))
    with pytest.raises(ValueError, match=r"`new\[None, :\]` for one individual"):
        xc.outliers(fitted, normal(3))
    with pytest.raises(ValueError, match=r"`w` has \(5,\), `whitener` has \(2,\)"):
        fitted.from_canonical(normal(5, 4, 3))
