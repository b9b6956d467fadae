"""nan_policy="marginalize" gives what a refit on each row's observed columns gives."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import xcanon as xc
from tests.support.budget import counted
from tests.support.geometry import normal, uncompiled, uncompiled_and
from tests.support.inference_cases import close, run
from xcanon._backend import HOST

POLICY = {"nan_policy": "marginalize"}
SEEN = (
    np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [1, 1, 1, 1, 0], [0, 1, 0, 1, 1], [0, 0, 1, 0, 0]])
    > 0
)
GROUPS = np.arange(40) % 7 % 3


@pytest.fixture(autouse=True)
def _portable(monkeypatch):
    monkeypatch.setattr(HOST, "has_numba", False)


def with_gaps(rows, seen=SEEN):
    """The rows without the entries that are not `seen`, and then a row with none."""
    gaps = np.where(seen, rows, np.nan)
    return np.concatenate([gaps, np.nan * gaps[..., :1, :]], axis=-2)


def sample(kind):
    x = normal(45, 5) @ (np.eye(5) + 0.4) + 3
    if kind == "related":
        x[:, 4] = x[:, 0] + x[:, 1]
        x[43, 4] += 1  # a row that lacks a variable of the relation does not break it
    if kind == "constant":
        x[:, 1] = 7
    if kind == "noisy":
        x = normal(45, 1) + 0.02 * x
    return x[:40], x[40:]


def check_outliers(xp, found, x, new, at=(), **options):
    for i, seen in enumerate(SEEN):
        refit = xc.outliers(x[:, seen], new[[i]][:, seen], **options)
        close(xp, found.squared_mahalanobis[at][i], refit.squared_mahalanobis[0], 1e-9, 2e-3)
        close(xp, found.pvalue[at][i], refit.pvalue[0], 1e-9, 2e-3)
        close(xp, found.drop[at][i, seen], refit.drop[0], 1e-8, 1e-2, atol=xp.floor)
        assert not found.drop[at][i, ~seen].any() and not found.off_span[at][i]
    assert np.isnan(found.pvalue[at][-1])


@uncompiled_and("jit-float32")
@pytest.mark.parametrize("kinds", [["plain"] * 3, ["plain", "related", "constant"]])
def test_outliers(xp, kinds):
    x, new = map(np.stack, zip(*map(sample, kinds), strict=True))
    found = run(xp, xc.outliers, x, with_gaps(new), **POLICY)
    for at in range(3):
        check_outliers(xp, found, x[at], new[at], at)


@uncompiled
def test_outliers_with_rtol_a_whitener_and_a_robust_fit(xp):
    x, new = sample("noisy")
    check_outliers(
        xp, run(xp, xc.outliers, x, with_gaps(new), rtol=0.1, **POLICY), x, new, rtol=0.1
    )
    x, new = sample("plain")
    check_outliers(
        xp, run(xp, lambda x, new: xc.outliers(xc.fit(x), new, **POLICY), x, with_gaps(new)), x, new
    )
    x[:5, 1], x[5, 0] = -999, np.nan
    found = run(xp, xc.outliers, x, with_gaps(new), robust=True, **POLICY)
    check_outliers(xp, found, x[6:], new)
    assert np.isnan(xc.outliers(x, **POLICY).pvalue).tolist() == [i == 5 for i in range(40)]


def test_a_relation_among_the_observed_variables_can_still_break():
    x, new = sample("related")
    new[:, 2], new[0, 0] = np.nan, 9
    assert xc.outliers(x, new, **POLICY).off_span.tolist() == [True, False, False, True, False]


def manifold_results(bases, offsets, x, nan_policy="raise", **noise):
    classifier, policy = (
        xc.ManifoldClassifier(bases, offsets=offsets, **noise),
        {"nan_policy": nan_policy},
    )
    results = [classifier.squared_distances(x, **policy), classifier.predict(x, **policy)]
    if noise:
        decision = classifier.decide(x, **policy)
        results += [
            classifier.log_scores(x, spread=3.0, **policy),
            decision.label,
            decision.pvalues,
        ]
    return *results, classifier.nearest_points(x, **policy)


@uncompiled_and("jit-float32")
@pytest.mark.parametrize("noise", [None, "covariance", "class_covariances"])
def test_manifolds(xp, noise):
    if xp.traced and noise != "covariance":
        pytest.skip("One program is enough to compile.")
    bases, offsets, x, roots = normal(3, 5, 1), normal(3, 5, seed=1), normal(5, 5), normal(3, 5, 5)
    bases[0, :, 0] = np.eye(5)[1]  # lost with its variable
    covariances = roots @ roots.mT / 5 + np.eye(5)
    given = {noise: covariances[0] if noise == "covariance" else covariances} if noise else {}
    *found, points = xp(manifold_results, bases, offsets, with_gaps(x), **POLICY, **given)
    for i, seen in enumerate(SEEN[:4]):
        part = {name: value[..., seen, :][..., seen] for name, value in given.items()}
        *refit, point = manifold_results(bases[:, seen], offsets[:, seen], x[i, seen], **part)
        for actual, expected in zip(
            [*(f[i] for f in found), points[i, seen]], [*refit, point], strict=True
        ):
            close(xp, actual, expected, single=1e-3, atol=xp.floor)
    assert np.isnan(found[0][-1]).all() and found[1][-1] == -1
    assert found[0][4, 1:].max() < xp.floor  # lines fill the one variable that is left


def population_results(x, new, error=None, *, nan_policy="raise", **options):
    classifier = xc.PopulationClassifier.from_samples(x, GROUPS, nan_policy=nan_policy, **options)
    call = {"nan_policy": nan_policy, "count": 2, "error_covariance": error}
    chances = classifier.predict_proba(new, priors=[1, 2, 3], **call)
    return classifier.squared_distances(new, **call), chances, classifier.predict(new, **call)


@uncompiled_and("jit-float32")
@pytest.mark.parametrize("kind", ["plain", "error", "ridge", "related", "constant", "by class"])
def test_populations(xp, kind):
    if xp.traced and kind != "related":
        pytest.skip("One program is enough to compile.")
    (x, new), options = sample(kind), {"ridge": 0.3} if kind == "ridge" else {}
    if kind == "by class":
        x[:, 1], new[:, 1] = GROUPS > 0, 1
        x[:, 0] += GROUPS
    error = np.eye(5) + 0.5 if kind == "error" else None
    found = xp(population_results, x, with_gaps(new), error, **POLICY, **options)
    for i, seen in enumerate(SEEN):
        own = None if error is None else error[seen][:, seen]
        refit = population_results(x[:, seen], new[i, seen], own, **options)
        for actual, expected in zip(found, refit, strict=True):
            close(xp, actual[i], expected, 1e-8, 2e-3, atol=xp.floor)
    assert np.isnan(found[1][-1]).all() and found[2][-1] == -1


def test_wide_populations_keep_their_shrinkage():
    x, new, seen = normal(40, 1) + normal(40, 140), normal(3, 140, seed=1), normal(3, 140) < 1
    whole = xc.PopulationClassifier.from_samples(x, GROUPS)
    for error in (None, np.eye(140)):
        found = whole.squared_distances(with_gaps(new, seen), error_covariance=error, **POLICY)
        for i, own in enumerate(seen):
            part = xc.PopulationClassifier(
                whole.means[:, own], covariance=whole.covariance[own][:, own], counts=whole.counts
            )
            own_error = None if error is None else np.eye(own.sum())
            expected = part.squared_distances(new[i, own], error_covariance=own_error)
            np.testing.assert_allclose(found[i], expected, rtol=1e-8)


@uncompiled
def test_batches_of_known_populations_with_their_own_mean_covariances(xp):
    means, new, roots = normal(2, 3, 5), normal(5, 5, seed=1), normal(4, 5, 5)
    matrices = roots @ roots.mT / 5 + np.eye(5)

    def distances(means, matrices, new, **policy):
        given = {"covariance": matrices[0, ...], "mean_covariances": matrices[1:, ...]}
        return xc.PopulationClassifier(means, **given).squared_distances(new, **policy)

    found = xp(distances, means, matrices, with_gaps(new), **POLICY)
    for i, seen in enumerate(SEEN):
        refit = distances(means[..., seen], matrices[:, seen][..., seen], new[i, seen])
        close(xp, found[:, i], refit, single=1e-3)


def test_memory_does_not_hold_a_matrix_for_each_row():
    x, new = normal(100, 30), normal(4000, 30)
    new[np.arange(4000), np.arange(4000) % 30] = np.nan
    tracemalloc.start()
    xc.outliers(x, new, **POLICY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * new.nbytes


def test_the_detector():
    estimators = pytest.importorskip("xcanon.estimators")
    x, new = sample("plain")
    x[3, 2] = np.nan
    detector = estimators.OutlierDetector(novelty=True, **POLICY).fit(x)
    expected = xc.outliers(x, with_gaps(new), **POLICY).log_pvalue
    np.testing.assert_allclose(detector.score_samples(with_gaps(new)), expected)
    x[3, 0] = 50
    fitted = estimators.OutlierDetector(0.001, **POLICY)
    assert np.flatnonzero(fitted.fit_predict(x) < 0).tolist() == [3] and not fitted.inliers_[3]


def test_every_other_function_says_where_it_works():
    x = normal(40, 2)
    populations = xc.PopulationClassifier.from_samples(x, GROUPS)
    lines = xc.ManifoldClassifier(np.eye(2)[:, :, None], covariance=np.eye(2))
    for call in (
        *(partial(function, x) for function in (xc.fit, xc.robust_fit, xc.mardia, xc.whiten)),
        partial(xc.manova, x, GROUPS),
        partial(xc.fit(x).whiten, x),
        partial(populations.predict_jointly, x),
        partial(lines.confusion, x[:2]),
    ):
        with pytest.raises(ValueError, match="works only in `outliers`"):
            call(**POLICY)


@pytest.mark.only("cupy-float32")
def test_launches_do_not_grow_with_the_rows(xp):
    def cost(copies):
        x, new = sample("plain")
        x, new = xp.array(x), xp.array(np.tile(with_gaps(new), (copies, 1)))
        found = counted(lambda: xc.outliers(x, new, **POLICY))
        assert not found.loops
        return found.launches, found.syncs

    assert cost(4) == cost(12)
