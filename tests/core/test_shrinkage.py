"""``ridge="auto"`` shrinks the correlations by Ledoit and Wolf's share, and keeps the variances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import ledoit_wolf_shrinkage

import xcanon as xc
from tests.support.exact import squared_gaps
from tests.support.geometry import close, normal, uncompiled, uncompiled_and
from xcanon.estimators import CanonicalTransformer


def correlated(n, p, seed=0):
    return normal(n, p, seed=seed) + normal(n, 2, seed=seed + 1) @ normal(2, p, seed=seed + 2)


def shrunk(rows, freedom):
    """scikit-learn's share for centred rows, and the covariance that it gives."""
    live = np.ptp(rows, axis=0) > 0
    share = ledoit_wolf_shrinkage(rows[:, live] / rows[:, live].std(axis=0))
    covariance = rows.T @ rows / freedom
    return share, (1 - share) * covariance + share * np.diag(np.diag(covariance))


def whitened(rows, covariance):
    live, z = np.diag(covariance) > 0, np.zeros(rows.shape)
    z[:, live] = np.linalg.solve(np.linalg.cholesky(covariance[live][:, live]), rows[:, live].T).T
    return z


def members(x, new, weights):
    fitted = xc.fit(x, ridge="auto", weights=weights)
    z = fitted.whiten(new)
    return fitted.shrinkage, fitted.covariance, z, fitted.unwhiten(z), fitted.off_span(new + 0.01)


def check_a_batch(xp, n, p, weighted):
    """Correlated data, the same with a constant, and data whose share is 1 or near it."""
    units = np.geomspace(1e-4, 1e4, p)
    x = np.stack([correlated(n, p), correlated(n, p, seed=3), normal(n, p, seed=6) ** 3])
    x, new = xp.stored((x + 3) * units), xp.stored((normal(3, 4, p, seed=9) + 3) * units)
    x[1, :, 1] = new[1, :, 1] = 0.5
    weights = np.arange(n) % 3.0 if weighted else None
    share, covariance, z, back, off = xp(members, x, new, weights)
    assert_array_equal(off.all(axis=1), [False, True, False])
    close(back / units, new / units, xp.floor)
    for at, rows in enumerate(x):
        rows = np.repeat(rows, weights.astype(int), axis=0) if weighted else rows
        mean = rows.mean(axis=0)
        expected_share, expected = shrunk(rows - mean, len(rows) - 1)
        assert_allclose(share[at], expected_share, rtol=xp.floor)
        close(covariance[at] / np.outer(units, units), expected / np.outer(units, units), xp.floor)
        close(z[at], whitened(new[at] - mean, expected), xp.floor)
    return share


@uncompiled
@pytest.mark.parametrize(("n", "p"), [(30, 5), (1500, 4), (9, 9), (9, 40), (9, 131)])
@pytest.mark.parametrize("weighted", [False, True])
def test_each_data_set_gets_scikit_learns_share(xp, n, p, weighted):
    assert len(set(check_a_batch(xp, n, p, weighted))) == 3


@pytest.mark.only("jit-float32", "jax-float64")
@pytest.mark.jit_sample("float32")
def test_the_share_on_jax(xp):
    assert check_a_batch(xp, 30, 5, True)[2] == 1


@uncompiled
@pytest.mark.parametrize(("n", "p"), [(30, 5), (9, 131)])
def test_own_rows_and_distances(xp, n, p):
    x = xp.stored(correlated(n, p))
    x[1] = x[0]
    z = whitened(x - x.mean(axis=0), shrunk(x - x.mean(axis=0), n - 1)[1])
    close(xp(xc.whiten, x, ridge="auto"), z, xp.floor)
    for others in [(), (x,)]:
        found = xp(xc.pairwise_mahalanobis, x, *others, ridge="auto", squared=True)
        close(found, squared_gaps(z, z), xp.floor)
        assert found[0, 1] == 0


@pytest.mark.only("numpy-float64")
def test_a_batch_that_is_taken_in_blocks(xp):
    x = normal(3000, 12, 3) @ normal(3000, 3, 3, seed=1)
    x[::7, :, 1] = 2.0
    z = xp(xc.whiten, x, ridge="auto")
    for at in (0, 1, 1500, 2996, 2999):
        rows = x[at] - x[at].mean(axis=0)
        close(z[at], whitened(rows, shrunk(rows, 11)[1]), xp.floor)


@uncompiled
@pytest.mark.parametrize("power", [-0.45, 0, 0.48, 0.8])
def test_a_share_of_one_only_standardises(xp, power):
    x = xp.stored(normal(30, 5, seed=6) ** 3)
    expected = (x - x.mean(axis=0)) / x.std(axis=0, ddof=1)
    size = 2.0 ** int(power * np.finfo(xp.dtype).maxexp)
    close(xp(xc.whiten, x * size, ridge="auto"), expected, xp.floor)


@pytest.mark.parametrize("seed", range(4))
def test_dead_columns_add_no_rank_under_a_share_of_one(seed):
    x = np.linalg.qr(np.c_[np.ones(60), normal(60, 11, seed=seed)]).Q + 1e-3 * normal(60, 12)
    x[:, [0, 1, 2, 8]] = 0
    fitted, sd = xc.fit(x, ridge="auto"), x.std(axis=0, ddof=1)
    assert (fitted.shrinkage, fitted.rank) == (1, 8)
    close(fitted.whiten(x), (x - x.mean(axis=0)) / np.where(sd > 0, sd, 1), 1e-12)


@uncompiled
@pytest.mark.parametrize("ridge", ["auto", 1e6])
def test_rounding_is_no_variable_at_any_ridge(xp, ridge):
    x = normal(30, 5, seed=6) ** 3
    x[:, 2] = 1 + xp.eps * (np.arange(30) % 2)
    fitted = xc.fit(xp.array(x), ridge=ridge)
    assert xp.host(fitted.rank) == 4
    x[0, 2] = 1 + 1000 * xp.eps
    assert_array_equal(xp(fitted.off_span, x[:2]), [True, False])


@uncompiled
@pytest.mark.parametrize("p", [1, 3, 200])
def test_the_share_has_a_floor(xp, p):
    x = normal(2, p)
    assert_allclose(xp.host(xc.fit(xp.array(x), ridge="auto").shrinkage), 1e-4, rtol=1e-6)
    assert np.isfinite(xp(xc.whiten, x, ridge="auto")).all()


@uncompiled_and("jit-float32")
def test_a_bad_data_set_spoils_no_other(xp):
    x = xp.stored(np.stack([correlated(30, 5)] * 2))
    x[1, 3, 2] = np.nan
    share = xp(lambda x: xc.fit(x, ridge="auto", nan_policy="propagate").shrinkage, x)
    assert_allclose(share, [shrunk(x[0] - x[0].mean(axis=0), 29)[0], np.nan], rtol=xp.floor)


@pytest.mark.only("jit-float64")
@pytest.mark.parametrize(("n", "p"), [(20, 4), (7, 131)])
def test_the_derivative_includes_that_of_the_share(xp, n, p):
    import jax

    def loss(x, weights):
        fitted = xc.fit(x, ridge="auto", weights=weights)
        return (fitted.whiten(normal(3, p, seed=4)) ** 3).sum() + fitted.shrinkage.sum()

    given = np.stack([correlated(n, p), normal(n, p, seed=6) ** 3]), 1 + np.arange(n) % 3.0
    steps = normal(2, n, p, seed=7), normal(n, seed=8)
    gradients = xp.host(jax.jit(jax.grad(loss, (0, 1)))(*map(xp.array, given)))
    for at, (gradient, step) in enumerate(zip(gradients, steps, strict=True)):
        ends = [[*given[:at], given[at] + h * step, *given[at + 1 :]] for h in (1e-6, -1e-6)]
        assert_allclose(np.sum(gradient * step), (loss(*ends[0]) - loss(*ends[1])) / 2e-6, 1e-6)


def test_a_model_reports_the_share():
    x = correlated(30, 5)
    share = shrunk(x - x.mean(axis=0), 29)[0]
    assert repr(xc.fit(x, ridge="auto")).endswith(f"rank=5, shrinkage={share:.3g})")
    assert xc.fit(x).shrinkage == xc.fit(x, ridge=0.5).shrinkage == 0


def test_a_mapped_file_is_read_again(tmp_path):
    x = correlated(2**18 + 1, 4) * [1, 1e3, 1, 1] + 30 * normal(2**18 + 1, 4, seed=5)
    np.save(tmp_path / "x.npy", x)
    fitted = xc.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), ridge="auto")
    assert_allclose(fitted.shrinkage, shrunk(x - x.mean(axis=0), len(x) - 1)[0], rtol=1e-9)


def test_dask_needs_whole_data_sets():
    da = pytest.importorskip("dask.array")
    x = np.stack([correlated(30, 5), correlated(30, 5, seed=3)])
    lazy = da.from_array(x, chunks=(1, 30, 5))
    shares = [shrunk(rows - rows.mean(axis=0), 29)[0] for rows in x]
    assert_allclose(xc.fit(lazy, ridge="auto").shrinkage.compute(), shares)
    assert_allclose(xc.fit(lazy, ridge="auto").compute().shrinkage, shares)
    assert_allclose(xc.whiten(lazy, ridge="auto").compute(), xc.whiten(x, ridge="auto"))
    for function in (xc.fit, xc.whiten, xc.pairwise_mahalanobis):
        with pytest.raises(ValueError, match=r"chunked by row\. Rechunk"):
            function(da.from_array(x[0], chunks=(10, 5)), ridge="auto")


def test_the_transformer_takes_it_in_fit_alone():
    x = correlated(30, 5)
    model = CanonicalTransformer(ridge="auto").fit(x)
    rows = x - x.mean(axis=0)
    assert_allclose(model.transform(x), whitened(rows, shrunk(rows, 29)[1]))
    with pytest.raises(ValueError, match="`partial_fit` does not keep them"):
        model.partial_fit(x)
    with pytest.raises(ValueError, match="was 'auto' for the rows so far"):
        model.set_params(ridge=0.1).partial_fit(x)


def test_calls_without_the_rows_refuse_it():
    x = correlated(30, 5)
    with pytest.raises(ValueError, match="a stream does not keep them"):
        xc.fit_chunks([x], ridge="auto")
    with pytest.raises(ValueError, match="`covariance` is given"):
        xc.PopulationClassifier.from_samples(
            x, np.arange(30) % 2, covariance=np.eye(5), ridge="auto"
        )
    with pytest.raises(ValueError, match="must be a number or 'auto'; got 'Auto'"):
        xc.whiten(x, ridge="Auto")
