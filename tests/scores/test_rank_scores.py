"""Spatial ranks and signs, against their definitions and the classical rank tests."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal, uncompiled, uncompiled_and
from xcanon._scores import standardisation

pytestmark = pytest.mark.usefixtures("no_kernels")
both_kinds = pytest.mark.parametrize("kind", ["rank", "sign"])

X = np.random.default_rng(0).standard_t(2, (30, 3))
MAP = np.array([[2.0, 1, 0], [0, -1, 3], [1, 1, 1]])
MOSTLY_IN_A_PLANE = np.c_[X[:, :2], np.arange(30) == 4] @ MAP


def error(xp):
    return 1e-8 if xp.double else 1e-3


def by_definition(x, kind):
    """Solve the defining equations with SciPy, and orient the result by its last rows."""
    p = x.shape[1]

    def scores(unknowns):
        transform = np.eye(p)
        transform[np.triu_indices(p)] = [1, *unknowns[p:]]
        v = (x[:, None] - (x if kind == "rank" else unknowns[None, :p])) @ transform
        length = np.linalg.norm(v, axis=-1, keepdims=True)
        return np.mean(v / np.where(length > 0, length, 1), axis=1)

    def equations(unknowns):
        s = scores(unknowns)
        shape = s.T @ s / np.sum(s[:, 0] ** 2) - np.eye(p)
        return np.r_[s.mean(0) if kind == "sign" else unknowns[:p], shape[np.triu_indices(p)][1:]]

    start = np.r_[np.zeros(p), np.eye(p)[np.triu_indices(p)][1:]]
    s = scores(optimize.root(equations, start, tol=1e-13).x)
    rotation, triangle = np.linalg.qr(s[::-1][:p].T)
    return s @ rotation * np.sign(np.diag(triangle))


@both_kinds
@uncompiled_and("jit", "jax-float64")
def test_each_data_set_of_a_batch_meets_the_definition(xp, kind):
    flat = np.c_[X[:, :2], X[:, 0] - X[:, 1]]
    batch = np.stack([X, X @ MAP * [1e-8, 1, 1e8] + [0, 5, 0], flat, 0 * X + 1, X * np.nan])
    found = xp(xc.rank_scores, batch, kind=kind, nan_policy="propagate")
    expected, planar = by_definition(X, kind), np.c_[by_definition(X[:, :2], kind), np.zeros(30)]
    assert_close(found, [expected, expected, planar, 0 * X, X * np.nan], atol=error(xp))


@uncompiled
def test_ranks_of_one_variable_give_kruskal_and_wallis(xp):
    x, groups = np.round(2 * X[:, :1]), np.arange(30) % 3
    x[0] = 1e30
    ranks = xp(xc.rank_scores, x)
    expected = (2 * stats.rankdata(x, axis=0) - 31) / 30
    assert_close(ranks, expected * np.sign(expected[-1]), atol=10 * xp.eps)
    statistic = stats.kruskal(*(x[groups == at, 0] for at in range(3))).statistic
    assert_close(29 * xc.manova(ranks, groups, test="pillai").statistic, statistic, rtol=error(xp))


@uncompiled
@pytest.mark.parametrize("x", [X[:, :1], X[:29, :1], np.round(X[:, :1]) + 0.0])
def test_signs_of_one_variable_are_about_the_median(xp, x):
    expected = np.sign(x - np.median(x))
    expected *= expected[expected != 0][-1]
    assert_close(xp(xc.rank_scores, x, kind="sign"), expected, atol=error(xp))


def test_a_row_at_the_centre_has_sign_zero_and_the_rest_are_spherical():
    signs = xc.rank_scores(normal(200, 12, 2), kind="sign")
    lengths = np.linalg.norm(signs, axis=-1)
    central = np.sum(lengths == 0, axis=1)
    assert set(central) == {0, 1}
    assert_close(lengths, lengths > 0.5, atol=1e-12)
    assert_close(signs.mT @ signs, (12 - central)[:, None, None] / 2 * np.eye(2), atol=1e-8)
    assert np.all(np.linalg.norm(signs.sum(axis=1), axis=1) < 1e-8 + 1.5 * central)


@both_kinds
@uncompiled_and("jit-float64")
def test_weights_repeat_rows_and_omitted_rows_are_left_out(xp, kind):
    x, weights = X.copy(), (1 + np.arange(30.0)) % 3
    x[[2, 6], 0] = np.nan  # the first has no weight
    found = xp(xc.rank_scores, x, kind=kind, weights=weights, nan_policy="omit")
    counts = np.where(np.arange(30) == 6, 0, weights).astype(int)
    expected = xc.rank_scores(np.repeat(X, counts, axis=0), kind=kind)
    assert_close(np.repeat(found, counts, axis=0), expected, atol=error(xp))
    assert np.isnan(found[6]).all() and not found[weights == 0].any()


@both_kinds
def test_last_rows_that_add_no_direction_are_skipped(kind):
    x = np.r_[X, -X, [X[0], -X[0], [0, 0, 0]]]
    found = xc.rank_scores(x @ MAP, kind=kind)
    assert_close(found / np.linalg.norm(found[:, 0]), xc.canonical_form(found), atol=1e-8)
    assert_close(found, xc.rank_scores(x, kind=kind), atol=1e-8)


@both_kinds
@uncompiled
@pytest.mark.parametrize("entries", [(0, 1), slice(3)], ids=["one entry", "three rows"])
def test_sentinels_count_by_their_direction_and_hide_no_dimension(xp, kind, entries):
    near, far = X.copy(), X.copy()
    near[entries], far[entries] = 1e10, 1e30
    assert_close(xp(xc.rank_scores, far, kind=kind), by_definition(near, kind), atol=error(xp))


def test_rtol_drops_noise_and_tables_are_read():
    x = np.c_[X, X[:, 0] + 1e-7 * normal(30)]
    found = xc.rank_scores(pd.DataFrame(x), rtol=1e-4)
    assert_close(found, np.c_[by_definition(X, "rank"), np.zeros(30)], atol=1e-5)


@both_kinds
@uncompiled
def test_data_with_no_solution_say_so_and_spare_the_batch(xp, kind):
    with pytest.warns(RuntimeWarning, match="did not converge in data set 1,"):
        found = xp(xc.rank_scores, np.stack([X, MOSTLY_IN_A_PLANE]), kind=kind)
    assert_close(found, [by_definition(X, kind), X * np.nan], atol=error(xp))


def test_running_out_of_steps_says_so(monkeypatch):
    monkeypatch.setitem(standardisation.MOST_STEPS, "rank", 3)
    with pytest.warns(RuntimeWarning, match="did not converge, so"):
        assert np.isnan(xc.rank_scores(X)).all()


@both_kinds
@pytest.mark.only("jit-float64")
def test_under_vmap_no_solution_is_nan_and_spares_other_gradients(xp, kind):
    import jax

    def loss(x):
        scores = xc.rank_scores(x, kind=kind)
        return scores[0, 0], scores

    gradient, found = xp(jax.vmap(jax.grad(loss, has_aux=True)), np.stack([X, MOSTLY_IN_A_PLANE]))
    assert_close(found, [by_definition(X, kind), X * np.nan], atol=1e-8)
    assert np.isfinite(gradient).all() and gradient[0].any()


@both_kinds
@pytest.mark.only("torch-float64")
def test_first_and_second_derivatives_also_with_the_centre_at_a_row(xp, kind):
    import torch

    x = normal(40, 7, 2)
    central = np.any(np.all(xc.rank_scores(x, kind="sign") == 0, axis=2), axis=1)
    x = xp.array(x[[central.argmin(), central.argmax()]]).requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: xc.rank_scores(x, kind=kind), x, eps=1e-5, fast_mode=True)


@both_kinds
def test_manova_of_the_scores_holds_its_level_and_gains_power_on_heavy_tails(kind):
    rng, groups = np.random.default_rng(1), np.arange(30) % 2
    x = rng.standard_normal((1000, 30, 2)) / np.abs(rng.standard_normal((1000, 30, 1)))  # Cauchy

    def rejected(x):
        return np.mean(xc.manova(x, groups).pvalue <= 0.05)

    assert 0.03 < rejected(xc.rank_scores(x, kind=kind)) < 0.07
    shifted = x[:200] + groups[:, None]
    assert rejected(xc.rank_scores(shifted, kind=kind)) > rejected(shifted) + 0.2


def test_memory_is_linear_in_the_rows():
    x = normal(3001, 1)
    tracemalloc.start()
    found = xc.rank_scores(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) ** 2  # a byte for each pair
    assert_close(np.abs(found), np.abs(2 * stats.rankdata(x, axis=0) - 3002) / 3001, atol=1e-12)


def test_bad_input_and_few_rows():
    with pytest.raises(ValueError, match="`kind`"):
        xc.rank_scores(X, kind="signed")
    with pytest.raises(ValueError, match="row 0"):
        xc.rank_scores(X * np.nan)
    assert xc.rank_scores(X[:1]).shape == (1, 0)
    with pytest.warns(xc.SaturatedWarning):
        assert_close(xc.rank_scores(X[:3], kind="sign"), xc.helmert(3) * 1.5**0.5, atol=1e-9)


def test_a_batch_of_several_blocks_gives_what_its_parts_do():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((500, 60, 5)), rng.integers(0, 3, (500, 60))
    x[-1, :, 4], x[-2, :, 0] = x[-1, :, 0], 7
    found = xc.rank_scores(x, kind="sign", weights=weights)[-3:]
    alone = xc.rank_scores(x[-3:], kind="sign", weights=weights[-3:])
    np.testing.assert_allclose(found, alone, atol=1e-9)
