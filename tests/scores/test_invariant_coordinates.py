"""Invariant coordinates, against the generalised eigenproblem of two scatter matrices."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal, uncompiled_and
from tests.support.libraries import UNCOMPILED

pytestmark = pytest.mark.usefixtures("no_kernels")

X = np.random.default_rng(0).exponential(size=(30, 3))


def fields(x, **options):
    found = xc.invariant_coordinates(x, **options)
    return found.scores, found.kurtosis


def by_definition(x):
    y, covariance = x - x.mean(axis=0), np.cov(x.T)
    squares = np.sum(y @ np.linalg.inv(covariance) * y, axis=1)
    values, vectors = linalg.eigh((y.T * squares) @ y / (len(x) * (x.shape[1] + 2)), covariance)
    scores = y @ vectors[:, ::-1]
    return scores * np.sign(np.sum(scores**3, axis=0)), values[::-1]


@uncompiled_and("jit")
@pytest.mark.jit_sample("float32")
def test_each_data_set_of_a_batch_meets_the_definition(xp):
    flat = np.c_[X[:, 0], 2 * X[:, 0], X[:, 1]]
    batch = np.stack([X, X[::-1] @ np.tri(3) * [1e-8, -1, 1e8], flat, 0 * X, X * np.nan])
    scores, kurtosis = xp(fields, batch, nan_policy="propagate")
    (s, k), (planar, two) = by_definition(X), by_definition(X[:, :2])
    expected = [s, s[::-1], np.c_[planar, np.zeros(30)], 0 * s, s * np.nan]
    assert_close(scores, expected, atol=20 * xp.floor)
    assert_close(kurtosis, [k, k, [*two, 0], 0 * k, k * np.nan], atol=20 * xp.floor)


@uncompiled_and("jit-float64")
def test_weights_repeat_rows_and_omitted_rows_are_left_out(xp):
    x, weights = X.copy(), (1 + np.arange(30.0)) % 3
    x[[2, 6], 0] = np.nan  # the first has no weight
    scores, kurtosis = xp(fields, x, weights=weights, nan_policy="omit")
    counts = np.where(np.arange(30) == 6, 0, weights).astype(int)
    expected = by_definition(np.repeat(X, counts, axis=0))
    assert_close(np.repeat(scores, counts, axis=0), expected[0], atol=20 * xp.floor)
    assert_close(kurtosis, expected[1], atol=20 * xp.floor)
    assert np.isnan(scores[6]).all() and not scores[weights == 0].any()


def test_rtol_drops_noise_and_tables_are_read():
    _, kurtosis = fields(pd.DataFrame(np.c_[X, X[:, 0] + 1e-7 * normal(30)]), rtol=1e-4)
    assert_close(kurtosis, [*by_definition(X)[1], 0], atol=1e-6)


def test_a_small_cluster_that_no_variable_shows_is_on_the_first_axis():
    x = normal(500, 6)
    x[:10, 0] += 8
    x = x * [1, 30, 30, 30, 30, 30] @ normal(6, 6, seed=1)
    assert np.abs((x - x.mean(axis=0)) / x.std(axis=0))[:10].mean(axis=0).max() < 1.5
    scores, kurtosis = fields(x)
    assert scores[:10, 0].min() > scores[10:, 0].max() + 1
    assert kurtosis[0] > 2 and np.all(np.abs(kurtosis[1:] - 1) < 0.2)


@pytest.mark.only(*UNCOMPILED, "jit", "float32")
def test_a_gross_outlier_costs_the_other_axes_few_digits(xp):
    """The definition loses six digits here, so it can judge only float32."""
    x = np.random.default_rng(0).exponential(size=(20_000, 3))
    x[0] = [900, -700, 800]
    x = xp.stored(x)
    assert_close(xp(fields, x)[1], by_definition(x)[1], rtol=2 * xp.floor)
