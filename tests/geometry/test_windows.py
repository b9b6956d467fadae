"""`fit` with a `window`, against a fit to each window's own rows."""

import numpy as np
import pytest
from array_api_compat import array_namespace
from numpy.lib.stride_tricks import sliding_window_view

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal

N, P, W = 70, 3, 20


def views(x, window=W, step=1):
    return sliding_window_view(x, window, axis=-2).mT[..., ::step, :, :]


def moments(x, **options):
    fitted = xc.fit(x, **options)
    return fitted.mean, fitted.covariance, fitted.rank, fitted.count


def covariances(windows):
    y = windows - windows[..., :1, :]
    y = y - y.mean(-2, keepdims=True)
    return y.mT @ y / (y.shape[-2] - 1)


def assert_covariances(found, expected, tolerance):
    """Each entry on the scale of its own variables."""
    deviations = np.sqrt(np.diagonal(expected, 0, -2, -1))[..., None]
    assert (np.abs(found - expected) <= tolerance * deviations * deviations.mT).all()


@pytest.mark.parametrize(("window", "step"), [(W, 1), (25, 2), (W, 7), (N, 1), (66, 3)])
def test_each_window_is_a_data_set(xp, window, step):
    x = xp.stored(normal(2, N, P) * [1, 1e-3, 50] + [0, 1, -7])
    mean, covariance, rank, count = xp(moments, x, window=window, step=step)
    assert_close(mean, views(x, window, step).mean(-2), of_largest=8 * xp.eps)
    assert_covariances(covariance, covariances(views(x, window, step)), xp.floor)
    assert (rank == P).all()
    assert (count == window).all()


def test_what_has_passed_leaves_no_trace(xp):
    x = normal(2, N, P)
    x[0, 19, 0], x[0, 40, :] = 1e20 if xp.double else 1e15, 1e4
    x[1, 10:, 0] += 1e12 if xp.double else 1e3
    x[1, 25:55, 1] = 0.1
    x = xp.stored(x)
    _, covariance, rank, _ = xp(moments, x, window=W, step=1)
    assert_covariances(covariance, covariances(views(x)), xp.floor)
    starts = np.arange(N - W + 1)
    assert (rank[1] == P - ((starts >= 25) & (starts <= 55 - W))).all()


def whitened(x, new, **options):
    fitted = xc.fit(x, **options)
    return fitted.whiten(new), fitted.log_det


@pytest.mark.parametrize("options", [{}, {"ridge": 0.1, "reg_covar": 0.5}])
def test_weights_ridges_and_omitted_rows(xp, options):
    x, weights = normal(2, N, P), np.random.default_rng(0).integers(0, 4, N) / 2
    x[0, [19, 20, 39], 1], x[1, :, 2] = np.nan, x[1, :, 0] + 0.01 * x[1, :, 2]
    x, new, options = (
        xp.stored(x),
        xp.stored(normal(4, P, seed=1)),
        options | {"nan_policy": "omit"},
    )
    expected = whitened(views(x), new, weights=sliding_window_view(weights, W), **options)
    found = xp(whitened, x, new, window=W, weights=weights, **options)
    for own, plain in zip(found, expected, strict=True):
        assert_close(own, plain, of_largest=max(xp.floor, 4000 * xp.eps))


@pytest.mark.parametrize("step", [1, 2])
def test_collinear_windows_keep_the_accuracy_promise(xp, step):
    x, gap = normal(2, N, P), 1e-6 if xp.double else 1e-2
    x[..., 2] = x[..., 0] + gap * x[..., 2]
    x[1, 30, 0] = 1e9
    x = xp.stored(x)
    found = xp(leverages, x, views(x, W, step), step=step)
    basis = np.linalg.qr(views(x, W, step) - views(x, W, step).mean(-2, keepdims=True))[0]
    assert_close(found, (basis**2).sum(-1), atol=20 * xp.eps / gap)


def test_a_relation_is_not_mistaken_for_a_small_direction(xp):
    x = normal(2, N, P) + 50
    x[..., 2] = x[..., 0] - 2 * x[..., 1]
    assert (xp(moments, x, window=W, step=1)[2] == P - 1).all()


def leverages(x, new, step):
    return xc.fit(x, window=W, step=step).centered_leverage(new)


def test_a_missing_value_spoils_only_its_windows(xp):
    x = normal(2, N, P)
    x[0, 30, 1] = np.nan
    _, covariance, rank, _ = xp(moments, x, window=W, nan_policy="propagate")
    spoilt = np.isnan(views(x)).any((-2, -1))
    assert (rank == np.where(spoilt, -1, P)).all()
    assert np.isnan(covariance[spoilt]).all()
    assert_covariances(covariance[~spoilt], covariances(views(xp.stored(x)))[~spoilt], xp.floor)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("with_numba", [False, True])
def test_long_windows_with_and_without_the_kernel(dtype, weighted, with_numba, monkeypatch):
    from xcanon._backend import HOST

    monkeypatch.setattr(HOST, "has_numba", HOST.has_numba and with_numba)
    x, window = normal(2500, 11) + 100, 700
    x[699, 3], x[1500:, 0] = 1e9, x[1500:, 0] + 1e3
    x = x.astype(dtype)
    weights = np.random.default_rng(0).integers(0, 3, len(x)) * (np.arange(len(x)) // 400 != 3)
    weights = weights if weighted else np.ones(len(x), int)
    found = xc.fit(x, window=window, weights=weights if weighted else None).covariance
    for start in range(0, len(found), 50):
        rows = np.repeat(x[start : start + window], weights[start : start + window], axis=0)
        floor = 1e-12 if dtype == np.float64 else 5e-5
        assert_covariances(found[start], covariances(rows.astype(float)), floor)


def test_a_window_with_no_weight_has_no_fit():
    rank = xc.fit(normal(N, P), window=W, weights=np.arange(N) >= 30).rank
    assert rank[:16].tolist() == [-1] * 12 + [1, 2, 3, 3]


def of_integers(x, like, **options):
    """The library chooses their precision, so the result is cast to that under test."""
    fitted = xc.fit(x, window=W, **options)
    return array_namespace(x).astype(fitted.covariance, like.dtype), fitted.rank


@pytest.mark.parametrize(("step", "weighted"), [(1, False), (1, True), (7, True)])
def test_integers_keep_their_differences_at_every_level(xp, step, weighted):
    small, rows = np.random.default_rng(0).integers(0, 9, (N, P)), np.arange(N)
    levels = np.where(rows < 38, -1, 1)[:, None] * [2**60 if xp.double else 2**30, 0, 1000]
    x = (small + levels).astype(np.int64 if xp.double else np.int32)
    # The jump lies in a gap, which covers the end of a block of W rows.
    weights = (rows < 36) | (rows > 42) if weighted else rows >= 0
    given = {"weights": xp.stored(weights * 1.0)} if weighted else {}
    covariance, rank = xp(of_integers, x, np.ones(1), step=step, **given)
    for at, start in enumerate(range(0, N - W + 1, step)):
        own = x[start : start + W][weights[start : start + W]].astype(np.int64)
        assert_covariances(covariance[at], covariances((own - own[0]) * 1.0), 5e-5)
        assert rank[at] == P


@pytest.mark.parametrize("window", [9, 37, 300])
@pytest.mark.parametrize("ridge", [0, 1e-9])
def test_singular_windows_of_any_length(window, ridge):
    """A relation that holds for a while, and sensors that stick beside two that nearly agree."""
    x, weights = normal(1500, 5) + 1e3, np.random.default_rng(0).integers(1, 3, 1500)
    x[:700, 2], x[400:1100, 0], x[900:, 4] = x[:700, 1] - x[:700, 3], 0.1, 0
    x[800:, 1], weights[40::50] = x[800:, 3] + 1e-4 * normal(700, seed=1), 0
    found = xc.fit(x, window=window, weights=weights, ridge=ridge)
    expected = xc.fit(views(x, window), weights=sliding_window_view(weights, window), ridge=ridge)
    assert (found.rank == expected.rank).all()
    assert_covariances(found.covariance, expected.covariance, 1e-10)  # 20 eps κ
    own = views(x, window)[:, :9]
    assert_close(found.centered_leverage(own), expected.centered_leverage(own), atol=1e-7)


@pytest.mark.only("jit-float64", "torch-float64")
def test_derivatives_through_a_stuck_sensor_a_relation_and_a_huge_column(xp):
    x, direction, new = (normal(n, P, seed=seed) for seed, n in enumerate((N, N, 2)))
    x, direction, new = (np.stack([own, own * [1e200, 1, 1]]) for own in (x, direction, new[None]))
    for array in x, direction:  # the direction keeps every window's rank
        array[:, 5:30, 1], array[:, 40:, 2] = 0.5, 2 * array[:, 40:, 1]

    def loss(x, new):
        return (xc.fit(x, window=W).whiten(new) ** 2).sum()

    ahead, behind = (loss(x + step * direction, new) for step in (1e-6, -1e-6))
    if xp.is_jax:
        import jax

        gradient = xp(jax.grad(loss), x, new)
    else:
        loss(given := xp.array(x).requires_grad_(), xp.array(new)).backward()
        gradient = xp.host(given.grad)
    assert_close((gradient * direction).sum(), (ahead - behind) / 2e-6, rtol=1e-6)


def test_a_tiny_column_is_not_taken_for_a_constant():
    assert (xc.fit(normal(N, P) * [1, 1e-200, 1], window=W).rank == P).all()


def test_it_is_saved_and_serves_as_a_reference(tmp_path):
    x, new = normal(N, P), normal(2, P, seed=1)
    xc.save(tmp_path / "windows.npz", xc.fit(x, window=W))
    fitted = xc.load(tmp_path / "windows.npz")
    assert_close(xc.outliers(fitted, new).pvalue, xc.outliers(views(x), new).pvalue, atol=1e-12)
    with pytest.raises(ValueError, match="or windows"):
        fitted.canonical_form(new)


def test_short_windows_warn():
    with pytest.warns(xc.SaturatedWarning, match="window"):
        assert (xc.fit(normal(N, 12), window=10).rank == 9).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 1}, "`window`"),
        ({"window": 2.5}, "`window`"),
        ({"window": N + 1}, "at most 70"),
        ({"window": W, "step": 0}, "`step`"),
        ({"step": 2}, "only to windows"),
        ({"window": W, "ridge": "auto"}, "as a number"),
        ({"window": W, "weights": np.r_[-1, np.ones(N - 1)]}, "not negative"),
        ({"window": W, "x": np.where(np.eye(N, P, -33), np.nan, 1)}, "row 33"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xc.fit(**{"x": normal(N, P)} | options)
