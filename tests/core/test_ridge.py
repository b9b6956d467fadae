"""A ridge multiplies each variance by ``1 + ridge``."""

from inspect import signature

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.support.exact import squared_gaps
from tests.support.geometry import close, mixed_batch, normal, uncompiled, uncompiled_and


def by_hand(x, new, ridge, weights=None):
    """The whitened rows of `new`, and the covariance, for one data set."""
    weights = np.ones(len(x)) if weights is None else weights
    mean, live = np.average(x, axis=0, weights=weights), np.ptp(x[weights > 0], axis=0) > 0
    covariance = (x - mean).T * weights @ (x - mean) / (weights.sum() - 1)
    spread = np.sqrt(np.diag(covariance))[live]
    rows = (x - mean)[:, live] / spread * np.sqrt(weights / (weights.sum() - 1))[:, None]
    upper = np.linalg.qr(np.vstack([rows, ridge**0.5 * np.eye(live.sum())]), mode="r")
    upper *= np.sign(np.diag(upper))[:, None]
    z = np.zeros(new.shape)
    z[:, live] = np.linalg.solve(upper.T, ((new - mean)[:, live] / spread).T).T
    return z, covariance + ridge * np.diag(np.diag(covariance))


@uncompiled_and("jit-float32", "jax-float64")
@pytest.mark.parametrize("ridge", [1e-3, 0.5, 1e4])
def test_whiten_on_every_route(xp, ridge):
    x = mixed_batch()
    for one, z in zip(x, xp(xc.whiten, x, ridge=np.array(ridge)), strict=True):
        close(z, by_hand(one, one, ridge)[0], xp.floor)


def members(x, new, ridge, weights):
    fitted = xc.fit(x, ridge=ridge, weights=weights)
    z = fitted.whiten(new)
    return (
        z,
        fitted.unwhiten(z),
        fitted.centered_leverage(new),
        fitted.covariance,
        fitted.singular_values,
        fitted.rank,
    )


@pytest.mark.only("numpy", "strict-float64", "torch-float32", "cupy")
@pytest.mark.parametrize(("n", "p"), [(30, 5), (6, 6), (7, 40), (7, 131), (140, 150)])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_fit_of_any_shape(xp, n, p, weighted):
    units = np.geomspace(1e-4, 1e4, p)
    x, new = xp.stored((normal(n, p) + 3) * units), xp.stored((normal(4, p, seed=1) + 3) * units)
    x[:, 1] = new[:, 1] = 0.5
    x[:, 3] = 2 * x[:, 2]
    weights = np.arange(n) % 3.0 if weighted else None
    z, covariance = by_hand(x, new, 0.1, weights)
    found = xp(members, x, new, 0.1, weights)
    close(found[0], z, xp.floor)
    close(found[1] / units, new / units, xp.floor)
    close(found[2], np.sum(z * z, axis=1) / ((weights.sum() if weighted else n) - 1), xp.floor)
    close(found[3] / np.outer(units, units), covariance / np.outer(units, units), xp.floor)
    live = np.delete(np.delete(covariance, 1, 0), 1, 1)
    values = np.linalg.eigvalsh(live / np.sqrt(np.outer(np.diag(live), np.diag(live))))[::-1]
    close(found[4][: p - 1], np.sqrt(values / values[0])[: n - 1], xp.floor)
    assert found[5] == p - 1

    own = by_hand(x, x, 0.1, weights)[0]
    rows = weights > 0 if weighted else slice(None)
    close(xp(xc.whiten, x, ridge=0.1, weights=weights)[rows], own[rows], xp.floor)
    options = {"ridge": 0.1, "weights": weights, "squared": True}
    close(
        xp(xc.pairwise_mahalanobis, x, new, **options)[rows], squared_gaps(own, z)[rows], xp.floor
    )
    d2 = xp(xc.pairwise_mahalanobis, x, **options)
    close(d2[rows][:, rows], squared_gaps(own[rows], own[rows]), xp.floor)


@pytest.mark.only("jit-float32")
def test_wide_data_under_a_trace(xp):
    x = xp.stored(normal(7, 131))
    close(xp(xc.whiten, x, ridge=0.1), by_hand(x, x, 0.1)[0], xp.floor)


@uncompiled
@pytest.mark.parametrize("p", [20, 200])
def test_a_small_ridge_on_wide_data(xp, p):
    x, ridge = xp.stored(normal(8, p)), 2 * xp.eps**0.6
    x[1] = x[0]
    error = max(xp.floor, 20 * xp.eps * (p / ridge) ** 0.5)
    close(xp(xc.whiten, x, ridge=ridge), by_hand(x, x, ridge)[0], error)
    d2 = xp(xc.pairwise_mahalanobis, x, ridge=ridge)
    assert_array_equal(np.sign(d2), np.sign(squared_gaps(x, x)))


@uncompiled
@pytest.mark.parametrize("p", [3, 200])
def test_a_constant_variable_gains_no_variance(xp, p):
    x = normal(9, p)
    x[:, 1] = 0.1
    new = x[:3].copy()
    new[1, 1], new[2, 0] = 0.11, 1e3
    assert_array_equal(xp(xc.fit(xp.array(x), ridge=1).off_span, new), [False, True, False])


@uncompiled
def test_a_ridge_of_zero_is_no_ridge(xp):
    x = mixed_batch()
    assert_array_equal(xp(xc.whiten, x, ridge=np.array(0.0)), xp(xc.whiten, x))


@pytest.mark.only("jit-float32")
def test_a_traced_ridge_may_be_zero_but_not_negative(xp):
    x = mixed_batch()
    close(xp(xc.whiten, x, ridge=np.array(0.0))[2, :, 1], np.zeros(12), 0)
    assert np.isnan(xp(xc.whiten, x, ridge=np.array(-0.1))).all()


@pytest.mark.parametrize(
    ("ridge", "message"),
    [
        (-1, "`ridge` must be finite and not negative; got -1"),
        (np.nan, "`ridge` must be finite"),
        (np.inf, "`ridge` must be finite"),
        ([1, 2], r"`ridge` must be one number; got shape \(2,\)"),
        (1e-15, "lost in rounding.*Use at least"),
    ],
)
def test_bad_ridges(ridge, message):
    with pytest.raises(ValueError, match=message):
        xc.whiten(normal(5, 200), ridge=ridge)


@pytest.mark.parametrize(
    "function",
    [xc.canonical_form, xc.centered_leverage, xc.whiten, xc.fit, xc.pairwise_mahalanobis],
)
def test_a_warning_advises_a_ridge_only_where_there_is_one(function):
    with pytest.warns(xc.SaturatedWarning) as caught:
        function(normal(4, 3))
    assert ("ridge" in str(caught[0].message)) == ("ridge" in signature(function).parameters)


def test_there_is_no_canonical_form_with_a_ridge():
    fitted = xc.fit(normal(9, 2), ridge=0.1)
    for method in (fitted.canonical_form, fitted.from_canonical):
        with pytest.raises(ValueError, match=r"not defined with a `ridge`.*Use `whiten`"):
            method(normal(3, 2))
