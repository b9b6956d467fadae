"""Symmetric whitening: standardised columns times the inverse root of their correlations."""

import pickle

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal
from xcanon._backend import HOST

pytestmark = pytest.mark.usefixtures("no_kernels")


def by_hand(rows, covariance):
    """For centred rows, by the eigenvalues of the correlation matrix."""
    deviations = np.sqrt(np.diag(covariance))
    scale = np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations > 1e-12)
    values, vectors = np.linalg.eigh(covariance * scale * scale[:, None])
    vectors, values = vectors[:, values > 1e-10], values[values > 1e-10]
    return (rows * scale) @ (vectors / np.sqrt(values)) @ vectors.T


def kinds(n, p):
    """Plain data in mixed units, then with a dead column, then with a repeated one."""
    x = np.tile((normal(n, p) + normal(n, 1, seed=1)) * 4.0 ** (np.arange(p) % 4), (3, 1, 1))
    x[1, :, 1], x[2, :, 2] = 0.5, 2 * x[2, :, 0]
    return x


def three_ways(x, weights):
    fitted = xc.fit(x, weights=weights)
    z = fitted.whiten(x, symmetric=True)
    return xc.whiten(x, weights=weights, symmetric=True), z, fitted.unwhiten(z, symmetric=True)


@pytest.mark.only("numpy", "jit-float32", "strict-float64", "torch-float32", "cupy-float32")
@pytest.mark.parametrize(("n", "p"), [(30, 5), (5, 7)])
def test_the_formula_at_any_rank(xp, n, p):
    x, weights = kinds(n, p), 1 + np.arange(n) % 3.0
    for one, own, applied, back in zip(x, *xp(three_ways, x, weights), strict=True):
        rows = one - np.average(one, axis=0, weights=weights)
        expected = by_hand(rows, np.cov(one.T, fweights=weights))
        assert_close(own, expected, of_largest=xp.floor)
        assert_close(applied, expected, of_largest=xp.floor)
        assert_close(back, one, of_largest=xp.floor)


@pytest.mark.parametrize(("n", "p"), [(30, 5), (6, 140)])
@pytest.mark.parametrize("options", [{"ridge": 0.2}, {"ridge": "auto"}, {"reg_covar": 0.3}])
def test_it_uses_the_regularised_covariance(n, p, options):
    x = kinds(n, p)
    fitted = xc.fit(x, **options)
    z = xc.whiten(x, symmetric=True, **options)
    for one, own, covariance in zip(x, z, fitted.covariance, strict=True):
        assert_close(own, by_hand(one - one.mean(axis=0), covariance), atol=1e-10)
    assert_close(fitted.unwhiten(z, symmetric=True), x, of_largest=1e-11)


def test_reordering_the_columns_reorders_the_result():
    x, order = kinds(12, 5), [3, 2, 4, 1, 0]
    z = xc.whiten(x, symmetric=True)
    assert_close(xc.whiten(x[..., order] * 1e3 + 7, symmetric=True), z[..., order], atol=1e-11)
    assert not z[1, :, 1].any()


def test_ill_conditioned_data_come_out_white():
    x = normal(200, 4) @ np.diag([1, 1e-2, 1e-5, 1e-8]) @ np.linalg.qr(normal(4, 4, seed=2)).Q
    assert_close(np.cov(xc.whiten(x, symmetric=True).T), np.eye(4), atol=1e-6)


def test_a_bad_data_set_spoils_no_other():
    x = kinds(12, 5)
    x[0, 0, 0] = np.nan
    z = xc.whiten(x, symmetric=True, nan_policy="propagate")
    assert np.isnan(z[0]).all()
    assert_close(z[1:], xc.whiten(x[1:], symmetric=True), atol=1e-12)


def test_known_moments_and_dask():
    da = pytest.importorskip("dask.array")
    x = kinds(30, 5)[2]
    expected, lazy = by_hand(x - x.mean(axis=0), np.cov(x.T)), da.from_array(x, (10, 5))
    known = xc.Whitener.from_moments(x.mean(axis=0), np.cov(x.T))
    for z in (
        known.whiten(x, symmetric=True),
        known.whiten(lazy, symmetric=True).compute(),
        xc.whiten(lazy, symmetric=True).compute(),
        xc.fit(lazy).whiten(x, symmetric=True).compute(),
    ):
        assert_close(z, expected, atol=1e-9)
    assert_close(xc.fit(lazy).unwhiten(expected, symmetric=True).compute(), x, atol=1e-9)


def test_a_whitener_decomposes_once(monkeypatch):
    x = kinds(30, 5)[0]
    fitted = xc.fit(x)
    size = len(pickle.dumps(fitted))
    z = fitted.whiten(x, symmetric=True)
    monkeypatch.setattr(HOST, "svd", None)
    assert_close(fitted.whiten(x.astype(np.float32), symmetric=True), z, atol=1e-5)
    assert_close(fitted.unwhiten(z, symmetric=True), x, atol=1e-10)
    assert len(pickle.dumps(fitted)) == size


@pytest.mark.only("jit-float64")
def test_two_derivatives_where_all_eigenvalues_are_equal(xp):
    import jax

    x, step, target = xc.whiten(normal(9, 3)), normal(9, 3, seed=1), normal(9, 3, seed=2)

    def ours(t):
        return (xc.whiten(x + t * step, symmetric=True) * target).sum()

    def theirs(t):
        moved = x + t * step
        return (by_hand(moved - moved.mean(axis=0), np.cov(moved.T)) * target).sum()

    first, second = jax.jit(jax.value_and_grad(jax.grad(ours)))(0.0)
    low, middle, high = map(theirs, (-1e-4, 0, 1e-4))
    assert_close(first, (high - low) / 2e-4, rtol=1e-6)
    assert_close(second, (high - 2 * middle + low) / 1e-8, rtol=1e-5)


@pytest.mark.only("torch-float64")
def test_an_evaluation_pass_does_not_cut_later_gradients(xp):
    import torch

    x, new = (xp.array(rows).requires_grad_() for rows in (normal(9, 3), normal(2, 3, seed=1)))
    for fitted in (xc.fit(x), xc.fit(x.detach())):
        with torch.inference_mode():
            fitted.whiten(new, symmetric=True)
        fitted.whiten(new, symmetric=True).square().sum().backward()
    assert x.grad.abs().sum() > 0 and new.grad.abs().sum() > 0


def by_svd(x, reg_covar):
    """The polar factor of the standardised rows above the added diagonal."""
    n, p = x.shape
    root = np.vstack([(x - x.mean(axis=0)) / (n - 1) ** 0.5, reg_covar**0.5 * np.eye(p)])
    left, _, right = np.linalg.svd(root / np.linalg.norm(root, axis=0), full_matrices=False)
    return left[:n] @ right * (n - 1) ** 0.5


@pytest.mark.only("numpy", "jit-float32", "strict-float64", "torch", "cupy-float32")
def test_a_few_wide_rows_keep_their_digits_beside_a_tiny_reg_covar(xp):
    x = xp.stored(kinds(6, 140))
    for one, own in zip(x, xp(xc.whiten, x, reg_covar=1e-5, symmetric=True), strict=True):
        assert_close(own, by_svd(one, 1e-5), of_largest=max(xp.floor, 1e-10))


@pytest.mark.only("jit-float64")
def test_the_derivative_for_a_few_wide_rows(xp):
    import jax

    x, step, target = kinds(4, 140)[1], normal(4, 140, seed=2), normal(4, 140, seed=3)

    def loss(x):
        return (xc.whiten(x, reg_covar=0.3, symmetric=True) * target).sum()

    ahead, behind = (np.sum(by_svd(x + t * step, 0.3) * target) for t in (1e-5, -1e-5))
    assert_close(np.sum(jax.jit(jax.grad(loss))(x) * step), (ahead - behind) / 2e-5, rtol=1e-6)


def test_a_few_wide_rows_need_no_square_matrix():
    x = normal(4, 200_000).astype(np.float32)
    z = xc.whiten(x, reg_covar=1e6, symmetric=True)  # so large that C is nearly I
    assert_close(z, (x - x.mean(axis=0)) / 1e3, of_largest=0.05)
    z = xc.whiten(x, reg_covar=1e-5, symmetric=True).astype(float)
    assert_close(z @ z.T / 3, np.eye(4) - 1 / 4, atol=1e-4)
