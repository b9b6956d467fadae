"""`Moments` gives the fit of all its rows, whatever way they came."""

import pickle
from functools import reduce

import numpy as np
import pandas as pd
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.exact import Exact, condition
from tests.support.geometry import normal
from tests.support.libraries import UNCOMPILED

X = normal(24, 4)
WHOLE = np.round(64 * X)


def accumulated(x, size=8, **options):
    moments = xc.Moments.empty(x.shape[-1], batch=tuple(x.shape[:-2]), like=x)
    for start in range(0, x.shape[-2], size):
        moments = moments.update(x[..., start : start + size, :], **options)
    return moments


def rank_and_whitened(x):
    fitted = accumulated(x).fit()
    return fitted.rank, fitted.whiten(x)


def described(fitted):
    return fitted.count, fitted.mean, fitted.covariance


def effective(decays, frequencies=1.0):
    """The weights, scaled to sum to Kish's count."""
    weights = frequencies * decays
    return weights * weights.sum() / (weights * decays).sum()


def assert_describes(found, x, weights, tolerance):
    mean = np.average(x, axis=0, weights=weights)
    covariance = (x - mean).T * weights @ (x - mean) / (weights.sum() - 1)
    for ours, expected in zip(found, (weights.sum(), mean, covariance), strict=True):
        assert_close(ours, expected, of_largest=tolerance)


def hard(kind, xp):
    huge, weak = (1e250, 1e-9) if xp.double else (1e30, 1e-3)
    return {
        "plain": X,
        "offset": X + 1e-3 / xp.eps,
        "collinear": X @ (np.diag([1, weak, weak, 1]) + np.eye(4, 1) @ [[0, 1, 1, 0]]),
        "units": X * [huge, 1, 1 / huge, 1],
        "singular": np.c_[WHOLE[:, :2], WHOLE[:, 0] - 3 * WHOLE[:, 1], WHOLE[:, 2]] + 4096,
        "dead": X * [1, 0, 1, 0] + [0, 0.1, 0, 0],
        "dead at first": X * np.where(np.arange(24)[:, None] < 16, [1, 0, 1, 1], 1),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["plain", "offset", "collinear", "units", "singular", "dead", "dead at first"]
)
@pytest.mark.jit_sample("float32")
def test_the_accuracy_is_that_of_fit(xp, kind):
    x = xp.stored(hard(kind, xp))
    exact = Exact(x)
    rank, whitened = xp(rank_and_whitened, x)
    assert rank == exact.rank
    bound = max(xp.floor, 20 * xp.eps * condition(x[:, exact.kept]))
    assert_close(whitened, exact.whitened, of_largest=bound)


def test_decay_and_weights_weigh_the_rows(xp):
    def run(x, weights, decay):
        moments = xc.Moments.empty(4, like=x).update(x[:8, :], decay=0.0)
        moments = moments.update(x[8:16, :], decay=decay, weights=weights)
        return described(moments.update(x[16:, :], decay=0.25).fit())

    weights, x = np.arange(8) / 2, X.copy()
    x[8] = np.nan  # absent
    every = effective(np.repeat([0.75 / 4, 1 / 4, 1], 8), np.r_[np.ones(8), weights, np.ones(8)])
    assert_describes(xp(run, x, weights, np.array(0.75)), X, every, xp.floor)


def test_decayed_single_rows_have_the_covariance_of_pandas(xp):
    def run(x):
        merged = xc.Moments.empty(4, like=x).merge(accumulated(x, 1, decay=0.75))
        return merged.count, merged.fit().covariance

    count, covariance = xp(run, X[:3])
    expected = pd.DataFrame(X[:3]).ewm(alpha=0.25).cov().to_numpy()[-4:]
    assert_close(covariance, expected, of_largest=xp.floor)
    assert count == 1 + 0.75 + 0.75**2


def test_frequencies_stay_frequencies_under_decay():
    counts, start = np.arange(8) % 3, accumulated(X[8:], decay=0.7)
    weighted = start.update(X[:8], weights=counts, decay=0.7).update(X[:2], decay=0.5)
    repeated = start.update(X[:8].repeat(counts, axis=0), decay=0.7).update(X[:2], decay=0.5)
    for found, expected in zip(described(weighted.fit()), described(repeated.fit()), strict=True):
        assert_close(found, expected, of_largest=1e-13)
    assert accumulated(normal(70, 4), 1).fit().count == 70


def test_merging_pools_the_rows_of_each_data_set(xp):
    def run(x, shared):
        empty = xc.Moments.empty(4, batch=2, like=x)
        merged = empty.merge(empty.update(x)).merge(accumulated(shared)).merge(empty)
        return described(merged.fit())

    found = xp(run, X[:16].reshape(2, 8, 4), X[16:] + 5)
    for at in range(2):
        rows = np.r_[X[8 * at : 8 * at + 8], X[16:] + 5]
        assert_describes([each[at] for each in found], rows, np.ones(16), xp.floor)


def test_ridge_and_reg_covar_add_to_the_diagonal(xp):
    def run(x, reg_covar):
        fitted = accumulated(x).fit(ridge=0.5, reg_covar=reg_covar)
        return fitted.rank, fitted.covariance

    x, reg_covar = X * [1, 0, 1, 0], np.array([0, 1e-2, 3, 0])
    rank, covariance = xp(run, x, reg_covar)
    assert rank == 3
    expected = np.cov(x.T) * (1 + np.eye(4) / 2) + np.diag(reg_covar)
    assert_close(covariance, expected, of_largest=xp.floor)


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("decay", [1.0, 0.97])
def test_single_rows_pass_through_the_levels(xp, decay):
    x = normal(70, 4)
    found = xp(lambda x: described(accumulated(x, 1, decay=decay).fit()), x)
    assert_describes(found, x, effective(decay ** np.arange(69.0, -1, -1)), xp.floor)


@pytest.mark.only(*UNCOMPILED)
def test_fewer_rows_than_variables(xp):
    x = xp.stored(normal(8, 11))
    rank, whitened = xp(rank_and_whitened, x)
    assert rank == 7
    assert_close(whitened, Exact(x).whitened, of_largest=20 * xp.floor)


def test_a_long_sorted_batch_keeps_its_rank(xp):
    """Equal rows all round the same way."""

    def run(x):
        return xc.Moments.empty(4, like=x).update(x).fit().rank

    assert xp(run, np.eye(4)[np.repeat(np.arange(4), [30_000, 10_000, 7, 20_000])]) == 3


@pytest.mark.only("jit-float32")
@pytest.mark.parametrize("decay", [1.0, 1 - 1e-4])
def test_a_long_scan_does_not_drift(xp, decay):
    import jax

    steps = 200_000
    x = np.round(64 * normal(steps, 2, 3))
    x = np.concat([x, x[..., :1] - 3 * x[..., 1:2]], axis=-1) + np.array([0, 0, 1e4, 0])
    moments, _ = jax.lax.scan(
        lambda moments, rows: (moments.update(rows, decay=decay), None),
        xc.Moments.empty(4),
        xp.array(x),
    )
    fitted, weights = moments.fit(), np.repeat(decay ** np.arange(steps - 1.0, -1, -1), 2)
    assert fitted.rank == 3
    assert fitted.singular_values[-1] < 16 * xp.eps
    assert_describes(described(fitted), x.reshape(-1, 4), effective(weights), 32 * xp.eps)


@pytest.mark.only("jit-float64")
def test_a_carry_keeps_its_type_and_learns_the_rounding_of_narrower_rows(xp):
    import jax

    @jax.jit
    def rank(x):
        step = lambda moments, rows: (moments.update(rows), None)  # noqa: E731
        return jax.lax.scan(step, xc.Moments.empty(4), x.reshape(3, 8, 4))[0].fit().rank

    assert rank(np.c_[X[:, :3], X[:, 0] / 3 + X[:, 1]].astype(np.float32)) == 3


@pytest.mark.only("jit-float64")
def test_second_derivatives_pass_through_a_scan_and_its_levels(xp):
    import jax

    def loss(x):
        step = lambda moments, row: (moments.update(row[None], decay=0.99), None)  # noqa: E731
        return jax.lax.scan(step, xc.Moments.empty(2), x)[0].fit(reg_covar=0.1).log_det

    def by_hand(x):
        weights = effective(0.99 ** np.arange(34.0, -1, -1))
        y = x - weights @ x / weights.sum()
        covariance = y.T * weights @ y / (weights.sum() - 1)
        return jax.numpy.linalg.slogdet(covariance + 0.1 * np.eye(2))[1]

    x, along = normal(2, 35, 2)
    ours, expected = (
        jax.jit(lambda x, f=f: jax.jvp(jax.grad(f), (x,), (along,)))(x) for f in (loss, by_hand)
    )
    assert_close(np.array(ours), np.array(expected), of_largest=1e-11)


@pytest.mark.only("torch-float64")
def test_two_derivatives_hold_for_a_long_singular_batch_after_a_single_row(xp):
    import torch

    def results(mixing, weight):
        x = xp.array(normal(300, 2)) @ mixing
        weights = 1 + weight * xp.array(normal(300, seed=1) ** 2)
        fitted = xc.Moments.empty(3).update(x[:1]).update(x, weights=weights, decay=0.9).fit()
        return fitted.covariance, fitted.whiten(x[:2] + 1)

    arguments = [xp.array(value).requires_grad_() for value in (normal(2, 3, seed=2), 0.5)]
    assert torch.autograd.gradcheck(results, arguments)
    assert torch.autograd.gradgradcheck(results, arguments)


@pytest.mark.parametrize("updates", [31, 32, 1023, 32 * 1024 - 2, 32 * 1024])
def test_no_level_is_lost_at_any_point_of_the_cycle(updates):
    """Saved moments hold the number of updates within the cycle, and nothing of earlier cycles."""
    x = normal(80, 4)
    start = accumulated(x[:32], 1)
    # The first level is empty exactly when the number of updates is a multiple of 32.
    rest = [x[32:64]] if updates % 32 else np.split(x[32:64], 32)
    arrays = xc.to_dict(reduce(xc.Moments.update, rest, start))
    moments = xc.from_dict({**arrays, "updates": np.array(updates % 32**3, np.int32)})
    assert moments.fit().count == 64
    for row in x[64:]:
        moments = moments.update(row[None])
    assert_describes(described(moments.fit()), x, np.ones(80), 1e-12)


def test_values_that_are_not_finite_follow_the_policy(xp):
    def run(x, nan_policy):
        fitted = accumulated(x, nan_policy=nan_policy).fit()
        return fitted.rank, *described(fitted)

    x = np.stack([X[:8], X[:8], np.full((8, 4), np.nan)])
    x[1, 3, 2] = np.inf
    rank, *found = xp(run, x, "omit")
    assert rank.tolist() == [4, 4, -1]
    assert_describes([each[1] for each in found], X[:8], 1.0 * (np.arange(8) != 3), xp.floor)
    rank, *found = xp(run, x, "raise" if xp.traced else "propagate")
    assert rank.tolist() == [4, -1, -1]
    assert all(np.isnan(each[1:]).all() for each in found)
    assert_describes([each[0] for each in found], X[:8], np.ones(8), xp.floor)


@pytest.mark.only("jit-float32")
def test_a_traced_decay_out_of_range_gives_nan(xp):
    found = xp(lambda x, decay: accumulated(x, decay=decay).count, X[None, :8], np.array([1.5]))
    assert np.isnan(found).all()


def test_invalid_moments_stay_so_until_all_is_forgotten():
    invalid = accumulated(X).update([[np.nan] * 4], nan_policy="propagate")
    assert np.isnan(invalid.update(X, decay=0.5).count)
    assert accumulated(X).merge(invalid).fit().rank == -1
    assert_describes(described(invalid.update(X + 1, decay=0).fit()), X + 1, np.ones(24), 1e-12)


@pytest.mark.only(*UNCOMPILED, "jax")
def test_moments_move_to_the_library_of_the_rows_and_keep_their_digits(xp):
    x = xp.stored(X + 1e-3 / xp.eps)
    moments = accumulated(x[:16]).update(xp.array(x[16:]))
    for twin in (moments, pickle.loads(pickle.dumps(moments))):
        whitened = xp.host(twin.fit().whiten(xp.array(x)))
        assert_close(whitened, Exact(x).whitened, of_largest=xp.floor)


def test_integers_keep_their_differences():
    x = 1_700_000_000_000_000_000 + WHOLE.astype(np.int64)
    assert_close(rank_and_whitened(x)[1], Exact(x).whitened, of_largest=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_rounding_of_narrow_rows_is_no_direction(dtype):
    x = np.c_[X[:, :3], X[:, 0] / 3 + X[:, 1]].astype(dtype)
    assert xc.Moments.empty(4).merge(accumulated(x)).update(x[:0]).fit().rank == 3


def test_no_rows_only_decay():
    assert accumulated(X).update(X[:0], decay=0.5, weights=[]).count == 12


def test_tables_are_matched_by_name():
    table = pd.DataFrame(X, columns=list("abcd"))
    table["b"] = 1_700_000_000_000_000_000 + WHOLE[:, 1].astype(np.int64)
    other, empty = table[list("cadb")], xc.Moments.empty(4)
    fitted = empty.update(table[:8]).update(other[8:16]).merge(empty.update(other[16:])).fit()
    assert fitted.columns == tuple("abcd")
    expected = Exact(np.c_[X[:, 0], WHOLE[:, 1], X[:, 2:]]).whitened
    assert_close(fitted.whiten(other), expected, of_largest=1e-12)


def test_the_fit_scores_outliers_as_that_of_the_rows():
    found, expected = (xc.outliers(each, 2 * X) for each in (accumulated(X).fit(), xc.fit(X)))
    assert_close(found.pvalue, expected.pvalue, rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(ridge="auto"), "`Moments` does not keep them"),
        (lambda m: m.fit(reg_covar=-1), "`reg_covar` must be"),
        (lambda m: m.fit().canonical_form(X), "oriented by the fitted rows"),
        (lambda m: m.update(X[:1], decay=0).fit(), "count of at most 1"),
        (lambda m: m.update(X, decay=1.5), "`decay` must lie from 0 to 1; got 1.5"),
        (lambda m: m.update(X, decay=np.nan), "`decay` must lie"),
        (lambda m: m.update(X, decay=[1, 1]), "`decay` has the batch shape"),
        (lambda m: m.update(X[:, :3]), "must have 4 columns"),
        (lambda m: m.update(X[0]), r"must have shape \(..., n, p\)"),
        (lambda m: m.update(X[None]), "`x` has the batch shape"),
        (lambda m: m.update(X, weights=-np.ones(24)), "`weights` holds -1"),
        (lambda m: m.update(X * np.nan), "NaN .* at row 0, column 0"),
        (lambda m: m.merge(X), "`other` must be Moments"),
        (lambda m: m.merge(m.empty(3)), "`other` has 3 variables"),
        (lambda m: m.merge(m.empty(4, batch=2)), "`other` has the batch shape"),
        (lambda m: m.empty(0), "`p` must be positive"),
        (lambda m: m.empty(2.5), "plain integers"),
        (lambda m: m.empty(2, like="float32"), "`like` must be an array"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(accumulated(X))
