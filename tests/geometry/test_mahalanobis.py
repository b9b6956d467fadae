"""`pairwise_mahalanobis`, against SciPy where SciPy is right."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

import xcanon as xc
from tests.support.exact import Exact, squared_gaps
from tests.support.geometry import close, mixed_batch, normal, uncompiled, uncompiled_and

X, Y = normal(12, 3), normal(5, 3, seed=1)
COVARIANCE = np.array([[4.0, 1, -1], [1, 2, 0.5], [-1, 0.5, 3]])
SINGULAR = np.array([[1.0, 0, 0.3], [0, 1, 1.7]])  # maps two variables to three


def scipy(x, y, covariance):
    return cdist(x, y, "mahalanobis", VI=np.linalg.inv(covariance))


@pytest.mark.jit_sample("float32")
def test_distances_within_x(xp):
    x = mixed_batch()
    expected = np.stack([11 * Exact(one).squared_distances for one in x])
    close(xp(xc.pairwise_mahalanobis, x), np.sqrt(expected), xp.floor)


@uncompiled
@pytest.mark.parametrize("y", [None, Y])
@pytest.mark.parametrize("covariance", [None, COVARIANCE])
@pytest.mark.parametrize("ridge", [0, 0.5])
def test_against_scipy(xp, y, covariance, ridge):
    used = (np.cov(X.T) if covariance is None else covariance) * (1 + ridge * np.eye(3))
    expected = scipy(X, X if y is None else y, used)
    for power in (1, 2):
        options = {"covariance": covariance, "ridge": ridge, "squared": power == 2}
        close(xp(xc.pairwise_mahalanobis, X, y, **options), expected**power, xp.floor)


@uncompiled_and("jit", "jax-float32")
def test_given_covariances_of_any_rank_and_units(xp):
    units = np.array([1e-9, 1, 1e9])
    maps = np.stack([SINGULAR, SINGULAR * units, np.eye(2, 3), np.eye(2, 3)[:, ::-1] * units])
    inner = COVARIANCE[:2, :2]
    x, y = X[:, :2] @ maps, Y[:, :2] @ maps
    y[:, 3] += 0.05 * np.stack([[0, 0, 1], [0, 0, 1e9], [0, 0, 1], [1e-9, 0, 0]])
    expected = np.stack([scipy(X[:, :2], Y[:, :2], inner)] * 4)
    expected[:, :, 3] = np.inf
    close(xp(xc.pairwise_mahalanobis, x, y, covariance=maps.mT @ inner @ maps), expected, xp.floor)


@uncompiled
def test_it_is_the_difference_that_must_stay_in_the_span(xp):
    shifts = np.arange(12) % 2
    for matrix in (SINGULAR, np.eye(2, 3)):
        x = X[:, :2] @ matrix + 100 + shifts[:, None] * [0, 0, 1]
        expected = np.where(shifts[:, None] == shifts, cdist(X[:, :2], X[:, :2]), np.inf)
        found = xp(xc.pairwise_mahalanobis, x, covariance=matrix.T @ matrix)
        close(found, expected, 10 * xp.floor)


@uncompiled
@pytest.mark.parametrize("shape", [(40, 4), (5, 9)])
def test_the_covariance_of_x_itself_puts_no_pair_at_inf(xp, shape):
    x = normal(20, *shape) + 10
    x[..., 3] = 0.3 * x[..., 0] + 1.7 * x[..., 1]
    y = x - x.mean(axis=1, keepdims=True)
    z = np.linalg.svd(y, full_matrices=False).U[..., : min(shape[0], shape[1]) - 1]
    found = xp(xc.pairwise_mahalanobis, x, covariance=y.mT @ y, squared=True)
    close(found, squared_gaps(z, z), 10 * xp.floor)


@uncompiled
@pytest.mark.parametrize("given", [False, True])
def test_equal_rows_are_at_exactly_zero(xp, given):
    x = normal(101, 17) @ (np.eye(17) + normal(17, 17) / 4) + 50
    which = np.random.default_rng(0).integers(0, 101, 37)
    found = xp(xc.pairwise_mahalanobis, x, x[which], covariance=np.cov(x.T) if given else None)
    assert_array_equal(np.sign(found), np.arange(101)[:, None] != which)


@uncompiled
def test_with_a_given_covariance_an_offset_or_a_far_row_costs_nothing(xp):
    x = xp.stored(X + (1e9 if xp.double else 1e4))
    x[0] = 1e15
    found = xp(xc.pairwise_mahalanobis, x, covariance=COVARIANCE)
    close(found[1:, 1:], scipy(x[1:], x[1:], COVARIANCE), xp.floor)
    assert_array_equal(found, found.T)


@uncompiled
def test_one_row_is_enough_with_a_given_covariance(xp):
    found = xp(xc.pairwise_mahalanobis, X[:1], Y, covariance=COVARIANCE)
    close(found, scipy(X[:1], Y, COVARIANCE), xp.floor)
    assert xp(xc.pairwise_mahalanobis, X, Y[:0]).shape == (12, 0)
    assert xp(xc.pairwise_mahalanobis, X, Y[:0], covariance=COVARIANCE).shape == (12, 0)


@uncompiled
def test_batches_broadcast(xp):
    x, y = normal(2, 12, 3), normal(3, 1, 5, 3, seed=1)
    covariance = np.array([1.0, 2, 3, 4]).reshape(4, 1, 1, 1, 1) * COVARIANCE
    fitted = xp(xc.pairwise_mahalanobis, x, y)
    given = xp(xc.pairwise_mahalanobis, x, y, covariance=covariance)
    own = xp(xc.pairwise_mahalanobis, x, covariance=covariance, weights=np.ones(12))
    for k, j, i in np.ndindex(4, 3, 2):
        close(fitted[j, i], scipy(x[i], y[j, 0], np.cov(x[i].T)), xp.floor)
        close(given[k, j, i], scipy(x[i], y[j, 0], covariance[k, 0, 0]), xp.floor)
        close(own[k, 0, i], scipy(x[i], x[i], covariance[k, 0, 0]), xp.floor)


@uncompiled
@pytest.mark.parametrize("covariance", [None, COVARIANCE])
def test_weights(xp, covariance):
    weights, x = np.arange(12) % 4, X.copy()
    x[0] = np.nan
    used = np.cov(X.T, fweights=weights) if covariance is None else covariance
    expected = np.where(weights[:, None] > 0, scipy(X, Y, used), np.inf)
    found = xp(xc.pairwise_mahalanobis, x, Y, covariance=covariance, weights=weights)
    close(found, expected, xp.floor)


@uncompiled
@pytest.mark.parametrize("covariance", [None, COVARIANCE])
@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_missing_values(xp, covariance, nan_policy):
    x, y = np.stack([X, X]), Y.copy()
    x[1, 0, 0] = y[2, 1] = np.nan
    used = [np.cov(X[at:].T) if covariance is None else covariance for at in (0, 1)]
    expected = np.stack([scipy(x[at], y, used[at]) for at in (0, 1)])
    if covariance is None and nan_policy == "propagate":
        expected[1] = np.nan
    found = xp(xc.pairwise_mahalanobis, x, y, covariance=covariance, nan_policy=nan_policy)
    close(found, expected, xp.floor)
    with pytest.raises(ValueError, match=r"`y` holds NaN .* at row 2, column 1"):
        xp(xc.pairwise_mahalanobis, X, y, covariance=covariance)
    with pytest.raises(ValueError, match=r"`x` holds NaN .* in data set 1 at row 0, column 0"):
        xp(xc.pairwise_mahalanobis, x, Y, covariance=covariance)


@pytest.mark.parametrize("given", [False, True])
def test_timestamps_on_both_sides(given):
    x = np.c_[np.arange(12) ** 2, np.arange(12) % 5]
    covariance = np.cov(x[:8].T)
    late = x + np.array([1_700_000_000_000_000_000, 0])
    found = xc.pairwise_mahalanobis(late[:8], late[8:], covariance=covariance if given else None)
    close(found, scipy(x[:8], x[8:], covariance), 1e-12)


@pytest.mark.parametrize("given", [False, True])
def test_rows_of_a_narrower_type_stay_in_the_span(given):
    x = X[:, :2] @ SINGULAR + 100
    covariance = SINGULAR.T @ SINGULAR if given else None
    found = xc.pairwise_mahalanobis(x, x.astype("f4"), covariance=covariance)
    close(found, xc.pairwise_mahalanobis(x, covariance=covariance), 5e-5)


def test_integers_that_differ_in_a_variable_of_no_variance():
    x = np.array([[0, 2**60], [1, 2**60], [1, 2**60 + 1]])
    found = xc.pairwise_mahalanobis(x, covariance=np.diag([1.0, 0]))
    assert_array_equal(found[0], [0, 1, np.inf])


def test_a_variable_of_no_variance_has_no_units():
    x = np.array([[0, 0], [1, 0], [0, 1e-200], [0, 1e200], [1, 1e200]])
    found = xc.pairwise_mahalanobis(x, covariance=np.diag([1.0, 0]))
    assert_array_equal(np.isfinite(found), x[:, 1:] == x[:, 1])


BAD = {
    "holds NaN or infinity": np.diag([1, np.nan, 1]),
    "is not symmetric.*not a triangle": np.triu(COVARIANCE),
    "is not positive semidefinite.*negative": np.array([[1.0, 2, 0], [2, 1, 0], [0, 0, 1]]),
    "is not positive semidefinite": np.diag([1, -1e-9, 1]),
}


@uncompiled
@pytest.mark.parametrize("message", BAD)
def test_bad_covariances(xp, message):
    with pytest.raises(ValueError, match=rf"`covariance\[1\]` {message}"):
        xp(xc.pairwise_mahalanobis, X, covariance=np.stack([COVARIANCE, BAD[message]]))


@pytest.mark.only("jit")
def test_bad_covariances_give_nan_under_a_trace(xp):
    x, y = np.stack([X] * 4), np.stack([Y] * 4)
    for bad in BAD.values():
        found = xp(xc.pairwise_mahalanobis, x, y, covariance=np.stack([bad] + [COVARIANCE] * 3))
        assert np.isnan(found[0]).all()
        close(found[1], scipy(X, Y, COVARIANCE), xp.floor)


def test_shapes_that_do_not_fit():
    with pytest.raises(ValueError, match=r"`covariance` must end in shape \(3, 3\).*got \(3,\)"):
        xc.pairwise_mahalanobis(X, covariance=np.ones(3))
    with pytest.raises(ValueError, match="`y` must have 3 columns"):
        xc.pairwise_mahalanobis(X, Y.T)
    with pytest.raises(ValueError, match=r"`x` has \(2,\), `y` has \(3,\)"):
        xc.pairwise_mahalanobis([X] * 2, [Y] * 3)
