"""Frequency weights, absent rows and `nan_policy`."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.support.exact import Exact
from tests.support.geometry import (
    FUNCTIONS,
    Results,
    agree,
    close,
    mixed_batch,
    normal,
    results,
    uncompiled,
    uncompiled_and,
)

COUNTS = np.random.default_rng(0).integers(1, 5, (6, 12))
ALL = (*FUNCTIONS, xc.fit, xc.pairwise_mahalanobis)


def expected(x, counts, omitted=()):
    """The results for the rows that are present, among those for the absent and omitted."""
    n, present = len(x), counts > 0
    present[list(omitted)] = False
    exact = Exact(x[present], counts[present])
    form, z = np.zeros((n, min(x.shape[1], n - 1))), np.zeros(x.shape)
    form[present, : exact.form.shape[1]], z[present] = exact.form, exact.whitened
    d2 = np.where(np.eye(n), 0, np.inf)
    d2[np.ix_(present, present)] = exact.squared_distances
    for row in omitted:
        form[row] = z[row] = d2[row] = d2[:, row] = np.nan
    return Results(form, form @ form.T, d2, np.sum(form**2, axis=1), exact.rank, z)


@uncompiled
def test_whole_weights_give_what_repeated_rows_give(xp):
    x = mixed_batch()
    found = results(xp, x, weights=COUNTS)
    for at, counts in enumerate(COUNTS):
        first = np.cumsum(counts) - counts
        w, p, d2, leverage, rank, z = results(xp, np.repeat(x[at], counts, axis=0))
        pairs = np.ix_(first, first)
        repeated = Results(w[first], p[pairs], d2[pairs], leverage[first], rank, z[first])
        agree(found.of(at), repeated, xp.floor)


@uncompiled_and("jit-float64")
def test_weighted_absent_and_omitted_rows(xp):
    x, counts = mixed_batch(), COUNTS.copy()
    for at, filler in enumerate([np.nan, np.inf, 1e30, 0, -np.inf, 7]):
        rows = [0, 11 - at] if at else [9, 10, 11]
        counts[at, rows], x[at, rows] = 0, filler
    x[::2, 3, 1] = np.nan
    weights = counts.astype(float)
    weights[1, 3] = np.nan
    found = results(xp, x, weights=weights, nan_policy="omit")
    for at in range(6):
        agree(found.of(at), expected(x[at], counts[at], [3] * (at not in (3, 5))), xp.floor)


@uncompiled
@pytest.mark.parametrize("p", [3, 15])
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
def test_ragged_data_sets_batch_by_padding(xp, p):
    present = np.arange(12) < np.arange(2, 13)[:, None]
    x = np.where(present[:, :, None], xp.stored(np.eye(12, p) + normal(11, 12, p) / 4), np.nan)
    found = results(xp, x, weights=present)
    for at in range(11):
        agree(found.of(at), expected(x[at], present[at] * 1), 10 * xp.floor)


@uncompiled
@pytest.mark.parametrize("size", [1e-20, 1e-3, 1, 1e6, 1e20])
def test_weights_of_any_size_make_the_form_orthonormal(xp, size):
    x, weights = mixed_batch(), size * COUNTS / 7
    w = xp(xc.canonical_form, x, weights=weights)
    for at in range(6):
        close(w[at] * (size / 7) ** 0.5, Exact(x[at], COUNTS[at]).form, xp.floor)


@uncompiled
def test_weights_that_differ_widely(xp):
    x = mixed_batch()
    counts = 10 ** np.random.default_rng(1).integers(0, 7, (6, 12))
    w = xp(xc.canonical_form, x, weights=counts)
    for at in range(6):
        close(w[at], Exact(x[at], counts[at]).form, 20 * xp.floor)


@uncompiled
def test_weights_broadcast_with_the_data(xp):
    x = mixed_batch()
    found = results(xp, x[:2, None], weights=COUNTS[:3])
    for i, j in np.ndindex(2, 3):
        agree(found.of((i, j)), Exact(x[i], COUNTS[j]), xp.floor)


@uncompiled
def test_weights_that_sum_to_one_serve_only_where_nothing_divides(xp):
    x, weights = normal(2, 10, 2), np.array([[1.0], [0.1]]) * np.ones(10)
    leverage = xp(xc.centered_leverage, x, weights=weights)
    close(np.sum(weights * leverage, axis=1), [2, 2], xp.floor)
    for function in (xc.whiten, xc.fit, xc.pairwise_mahalanobis):
        with pytest.raises(ValueError, match=r"sum to at most 1 in data set 1.*scale them"):
            xp(function, x, weights=weights)


@uncompiled
def test_a_data_set_with_no_rows_present_has_rank_zero(xp):
    x, weights = mixed_batch()[:2], np.array([[0.0], [1.0]]) * np.ones(12)
    assert_array_equal(xp(xc.rank, x, weights=weights), [0, 3])
    assert not xp(xc.canonical_form, x, weights=weights)[0].any()


@uncompiled
def test_saturation_counts_the_rows_that_are_present(xp):
    x = normal(6, 3)
    with pytest.warns(xc.SaturatedWarning):
        xp(xc.projection, x, weights=np.array([1, 1, 0, 1, 1, 0]))
    assert xp(xc.projection, x, weights=np.array([1, 2, 0, 1, 1, 0])).any()


@uncompiled_and("jax-float64")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_raise_names_the_first_bad_entry(xp, value):
    x = mixed_batch().reshape(2, 3, 12, 3)  # flattened, so JAX reuses its programs
    x[1, 0, 7, 2] = x[1, 0, 8, 0] = x[1, 2, 0, 0] = value
    what = "NaN" if np.isnan(value) else f"{value}"
    for function in ALL:
        message = rf"`x` holds {what}.* in data set \(1, 0\) at row 7, column 2.*nan_policy='omit'"
        with pytest.raises(ValueError, match=message):
            xp(function, x)


@uncompiled
@pytest.mark.parametrize("shape", [(12, 3), (3, 12), (3, 200), (3000, 2)])
@pytest.mark.parametrize("options", [{}, {"ridge": 0.5}, {"weights": 2}])
def test_every_route_finds_a_missing_value(xp, shape, options):
    x = normal(2, *shape)
    x[1, 1, 1] = np.nan
    if "weights" in options:
        options = {"weights": np.full(shape[0], 2.0)}
    with pytest.raises(ValueError, match="in data set 1 at row 1, column 1"):
        xp(xc.whiten, x, **options)
    x[0, 0] = x[0, 1]  # not saturated
    z = xp(xc.whiten, x, nan_policy="propagate", **options)
    assert np.isfinite(z[0]).all() and np.isnan(z[1]).all()


def test_propagate_marks_the_whole_data_set(xp):
    x = mixed_batch()
    x[0, 3, 1], x[2, 0, 0], x[4, 11, 2] = np.nan, np.inf, -np.inf
    found = results(xp, x, **({} if xp.traced else {"nan_policy": "propagate"}))
    assert_array_equal(found.rank, [-1, 3, -1, 2, -1, 3])
    for result in found._replace(rank=found.form):
        assert np.isnan(result[::2]).all() and np.isfinite(result[1::2]).all()


@uncompiled
def test_omit_fits_without_the_bad_rows(xp):
    x, omitted = mixed_batch(), [[], [0], [11], [10, 11], [1, 5, 9], [0, 1]]
    for at, rows in enumerate(omitted):
        x[at, rows, at % 3] = np.inf if at % 2 else np.nan
    found = results(xp, x, nan_policy="omit")
    for at, rows in enumerate(omitted):
        agree(found.of(at), expected(x[at], np.ones(12, int), rows), xp.floor)


@uncompiled
def test_omit_that_leaves_too_few_rows_spoils_only_that_data_set(xp):
    x = mixed_batch()[:3]
    x[0], x[1, 1:] = np.nan, np.nan
    for function in (xc.whiten, xc.pairwise_mahalanobis):
        result = xp(function, x, nan_policy="omit")
        assert np.isnan(result[:2]).all() and np.isfinite(result[2]).all()
    assert_array_equal(xp.host(xc.fit(xp.array(x), nan_policy="omit").rank), [-1, -1, 2])


@uncompiled
@pytest.mark.parametrize("nan_policy", ["raise", "propagate", "omit"])
def test_negative_weights_are_always_an_error(xp, nan_policy):
    weights = np.ones((6, 12))
    weights[4, 2] = -1
    with pytest.raises(ValueError, match=r"`weights` holds -1 in data set 4 at row 2.*negative"):
        xp(xc.rank, mixed_batch(), weights=weights, nan_policy=nan_policy)


@uncompiled
def test_missing_weights_follow_the_policy(xp):
    weights = np.ones((2, 12))
    weights[1, 2] = np.nan
    call = partial(xp, xc.rank, mixed_batch()[0], weights=weights)
    with pytest.raises(ValueError, match="`weights` holds nan in data set 1 at row 2"):
        call()
    assert_array_equal(call(nan_policy="propagate"), [3, -1])
    assert_array_equal(call(nan_policy="omit"), [3, 3])


@pytest.mark.only("jit-float64")
def test_bad_weights_give_nan_under_a_trace(xp):
    weights = np.ones((6, 12))
    weights[0, 1], weights[1] = -1, 1 / 12
    found = results(xp, mixed_batch(), weights=weights, nan_policy="omit")
    assert_array_equal(found.rank, [-1, 3, 2, 2, 3, 3])
    assert np.isnan(found.form[0]).all() and np.isfinite(found.form[1:]).all()
    assert np.isnan(found.whitened[:2]).all() and np.isfinite(found.whitened[2:]).all()
