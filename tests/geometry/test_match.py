"""Recognising shapes under unknown affine maps."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import uncompiled, uncompiled_and
from tests.support.obenchain import (
    arrays_of,
    assert_near,
    centred,
    check_derivatives,
    every_library,
    normal,
    projection,
    traced,
    with_peak_bytes,
)

match = arrays_of(xc.match)
METRICS = ["residual", "projection"]


def all_scores(queries, templates, metric, counts=None):
    """Every pair's score by its definition, with landmarks repeated as often as `counts` says."""
    if counts is not None:
        rows = [np.repeat(np.arange(len(own)), own) for own in counts]
        return np.concatenate(
            [all_scores(queries[[i]][:, at], templates[:, at], metric) for i, at in enumerate(rows)]
        )
    if metric == "projection":
        return ((projection(queries)[:, None] - projection(templates)) ** 2).sum((-2, -1)) / 2
    y = centred(queries)[:, None]
    return ((y - projection(templates) @ y) ** 2).sum((-2, -1)) / (y**2).sum((-2, -1))


def assert_best(found, scores, tolerance):
    """The scores are the least, and are those of the templates named, which are distinct."""
    indices, best = found
    assert_near(best, np.sort(scores)[:, : best.shape[1]], tolerance)
    assert_near(best, np.take_along_axis(scores, indices, axis=1), tolerance)
    assert (best >= 0).all() and np.diff(np.sort(indices)).all()


def library(q=6, t=15, n=9, p=2):
    """Templates, one of them flat, and queries that are images of the first q."""
    templates = np.round(normal(t, n, p) * 16) / 16
    templates[-1, :, -1] = 2 * templates[-1, :, 0]
    return templates[:q] @ (normal(q, p, p) / 3 + np.eye(p)) + normal(q, 1, p), templates


@every_library
@pytest.mark.jit_sample("float32")
def test_match_ranks_templates_by_the_residual(xp):
    queries, templates = library()
    found = xp(match, queries, templates, top=3)
    assert found[0][:, 0].tolist() == list(range(6))
    assert found[1][:, 0].max() < xp.floor**2
    assert_best(found, all_scores(queries, templates, "residual"), xp.floor)


@uncompiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("top", [2, 15])
def test_scores_follow_their_definitions_at_any_rank(xp, metric, top):
    queries, templates = library()
    queries[0, :, 1] = 5
    for theirs in (templates, templates[..., :1], library(p=3)[1]):
        found = xp(match, queries, theirs, top=top, metric=metric)
        assert_best(found, all_scores(queries, theirs, metric), xp.floor)


@uncompiled
@pytest.mark.parametrize("weights", [None, np.arange(9) > 0])
def test_an_exact_match_beats_templates_that_are_all_but_equal(xp, weights):
    templates = normal(9, 2) + normal(40, 9, 2) * (1e-10 if xp.double else 1e-4)
    found, _ = xp(match, templates @ [[1, 2], [0, -1]], templates, weights=weights)
    assert found[:, 0].tolist() == list(range(40))


def test_a_query_with_no_landmarks_matches_nothing():
    queries, templates = library()
    found = xc.match(queries, templates, top=2, weights=np.outer(np.arange(6), np.ones(9)))
    assert found.indices[:, 0].tolist() == [-1, 1, 2, 3, 4, 5] and np.isnan(found.scores[0]).all()


def test_the_residual_is_that_of_affine_map():
    queries, templates = normal(4, 8, 2), normal(7, 8, 2)
    found = xc.match(queries, templates, top=7)
    assert_near(
        found.scores, xc.affine_map(templates[found.indices], queries[:, None]).residual, 1e-14
    )


def hidden_landmarks(p=2):
    queries, templates = library(p=p)
    counts = np.random.default_rng(0).permuted([[0, 0, 0, 1, 1, 1, 1, 2, 3]] * 6, axis=1)
    counts[0] = [0, 0, 1, 1, 1, 1, 1, 1, 0]
    # Where the first query is visible, one template is flat and another is a speck.
    templates[7, 2:8, 1] = templates[7, 2:8, 0]
    templates[0, 0, 0] = 2.0**20
    return queries, templates, counts


@uncompiled_and("jit-float32")
def test_hidden_landmarks_may_hold_anything(xp):
    queries, templates, counts = hidden_landmarks()
    spoilt = np.where(counts[..., None] > 0, queries, [np.nan, 1e30])
    found = xp(match, spoilt, templates, weights=counts, top=4)
    assert found[0][:, 0].tolist() == list(range(6))
    assert_best(found, all_scores(queries, templates, "residual", counts), xp.floor)


@uncompiled
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("p", [2, 3])
def test_weights_are_frequencies_in_the_search_too(xp, metric, p):
    queries, templates, counts = hidden_landmarks(p)
    queries = queries + normal(*queries.shape)
    scores = all_scores(queries, templates, metric, counts)
    for top in (1, 5, 10, 14):
        found = xp(match, queries, templates, weights=counts, top=top, metric=metric)
        assert_best(found, scores, xp.floor)


@uncompiled
def test_units_and_offsets_change_nothing(xp):
    queries, templates = np.round(normal(6, 9, 2) * 16), library()[1]
    unit = 2.0 ** (660 if xp.double else 100)
    moved = (queries + 2**16) / unit, (templates + 4096) * [unit, 1 / unit]
    assert_best(xp(match, *moved, top=3), all_scores(queries, templates, "residual"), xp.floor)


@uncompiled
def test_missing_values(xp):
    queries, templates = library()
    scores = all_scores(queries, templates, "residual")
    visible = np.ones((6, 9), int)
    visible[1, 2] = 0
    partial = all_scores(queries, templates, "residual", visible)
    visible[:, 5] = 0
    partial[:, 3] = all_scores(queries, templates[3:4], "residual", visible)[:, 0]
    templates[3, 5, 0] = np.nan
    with pytest.raises(ValueError, match=r"`templates` holds NaN .* data set 3 at row 5"):
        xp(match, queries, templates)
    others = np.arange(6) != 1
    found = xp(match, queries[others], templates, top=4, nan_policy="omit")
    assert_best(found, partial[others], xp.floor)

    queries[1, 2, 1] = np.inf
    assert_best(xp(match, queries, templates, top=4, nan_policy="omit"), partial, xp.floor)
    indices, best = xp(match, queries, templates, top=15, nan_policy="propagate")
    assert (indices[1] == -1).all() and (indices[:, -1] == -1).all()
    assert (np.isnan(best) == (indices == -1)).all()
    scores[:, 3] = np.inf
    assert_best((indices[others, :-1], best[others, :-1]), scores[others], xp.floor)


@pytest.mark.parametrize("weights", [None, np.r_[0, np.ones(8)]])
def test_leading_axes_broadcast(weights):
    queries, templates = normal(3, 1, 4, 9, 2), normal(2, 6, 9, 2)
    found = match(queries, templates, top=2, weights=weights)
    for i, j in np.ndindex(3, 2):
        alone = match(queries[i, 0], templates[j], top=2, weights=weights)
        assert_near(tuple(field[i, j] for field in found), alone, 1e-14)
    shared = match(queries, templates[0], top=2, weights=weights)
    assert_near(shared, tuple(field[:, :1] for field in found), 1e-14)
    one = match(queries[0, 0, 0], templates, top=2, weights=weights)
    assert_near(one, tuple(field[0, :, 0] for field in found), 1e-14)
    assert xc.match(queries[0, 0, :0], templates[0], weights=weights).scores.shape == (0, 1)


@pytest.mark.parametrize("weights", [None, np.arange(12) % 6 > 0])
def test_memory_does_not_grow_with_queries_times_templates(weights):
    templates = normal(4000, 12, 2)
    queries = templates[:3001] @ [[1, 2], [0, -1]]
    found, peak = with_peak_bytes(lambda: xc.match(queries, templates, weights=weights))
    assert found.indices[:, 0].tolist() == list(range(3001))
    assert peak < 3001 * 4000 * 8 / 4


def test_too_few_landmarks_warn():
    queries, templates = library()
    with pytest.warns(xc.SaturatedWarning, match="would fit any query"):
        xc.match(queries[:, :3], templates[:, :3])
    with pytest.warns(xc.SaturatedWarning):
        xc.match(queries, templates, weights=np.arange(9) < 3)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((15, 8, 2), {}, "`queries` has 9 rows and `templates` has 8"),
        ((9, 2), {}, r"Use `templates\[None\]`"),
        ((3, 9, 2), {"top": 4}, "`top` is 4, but there are 3 templates"),
        ((3, 9, 2), {"top": 0}, "`top` must be at least 1"),
        ((3, 9, 2), {"metric": "angle"}, "`metric` must be one of"),
        ((3, 9, 2), {"weights": np.ones(6)}, "one for each row of `queries`"),
        ((3, 9, 2), {"weights": -np.ones(9)}, "not negative"),
    ],
)
def test_bad_input_is_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        xc.match(normal(6, 9, 2), normal(*shape), **options)


@traced
def test_derivatives_of_the_scores_in_both_shapes(xp):
    check_derivatives(lambda x: xc.match(x[:2], x[2:], top=2).scores, normal(6, 6, 2))
