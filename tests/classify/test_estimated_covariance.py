"""`decide` with an estimated covariance. benchmarks/levels.py simulates its levels."""

import pickle

import numpy as np
import pytest
from scipy import stats

import xcanon as xc

RNG = np.random.default_rng(0)
ROWS, NEW = RNG.normal(size=(2, 9, 3)), 3 * RNG.normal(size=(40, 3))
GROUPS = np.arange(9) % 2


def on_origin(covariance, p=3):
    return xc.ManifoldClassifier(np.zeros((1, p, 0)), covariance=covariance)


def squares(rows, new):
    return np.vecdot(new, new @ np.linalg.inv(np.cov(rows.T)))


def hotelling_tail(t2, q, df):
    return stats.f.sf(t2 * (df - q + 1) / (q * df), q, df - q + 1)


@pytest.mark.only("numpy-float64", "numpy-float32", "strict-float64", "jit-float64")
def test_a_batch_of_whiteners_gives_hotellings_law(xp):
    def decided(rows, new):
        decision = on_origin(xc.fit(rows)).decide(new, alpha=0.05)
        return decision.pvalues[..., 0], decision.label

    pvalues, labels = xp(decided, ROWS, NEW)
    expected = np.array([hotelling_tail(squares(rows, NEW), 3, 8) for rows in ROWS])
    np.testing.assert_allclose(pvalues, expected, rtol=1e-9 if xp.double else 1e-3)
    np.testing.assert_array_equal(labels, np.where(expected >= 0.05, 0, -1))


def test_each_row_and_data_set_has_its_own_degrees_of_freedom():
    whiteners = xc.Whitener.from_moments(np.zeros(3), np.eye(3), count=[9, np.inf])
    new = [[1.0, 2.0, 2.0], [3.0, np.nan, 0.0]]
    found = on_origin(whiteners).decide(new, nan_policy="marginalize").pvalues[..., 0]
    q = np.array([3, 2])
    np.testing.assert_allclose(found, [hotelling_tail(9, q, 8), stats.chi2.sf(9, q)])


def test_a_manifold_that_fills_the_space_passes():
    classifier = xc.ManifoldClassifier([np.zeros((3, 0)), np.eye(3)], covariance=xc.fit(ROWS[0]))
    decision = classifier.decide([1e3, 0, 0])
    assert (decision.label, decision.pvalues[1]) == (1, 1)


def test_confusion_counts_the_decisions_of_the_same_test():
    found = on_origin(xc.fit(ROWS)).confusion(np.zeros((1, 3)), alpha=0.3, rng=0)
    expected = stats.chi2.sf(stats.f.isf(0.3, 3, 6) * 3 * 8 / 6, 3)
    np.testing.assert_allclose(found.probabilities[:, 0, 1], expected, atol=0.012)


@pytest.mark.parametrize("given", [None, xc.fit(ROWS[1])])
@pytest.mark.parametrize(
    "copy", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_as_manifolds_and_stored_models_keep_the_degrees_of_freedom(given, copy):
    fitted = copy(xc.PopulationClassifier.from_samples(ROWS[0], GROUPS, covariance=given))
    found = copy(fitted.as_manifolds()).decide(np.r_[NEW[0], fitted.means.ravel()]).pvalues
    expected = hotelling_tail(fitted.squared_distances(NEW[0]), 3, 7 if given is None else 8)
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: on_origin(xc.fit(ROWS[0], ridge="auto")),
        lambda: on_origin(xc.fit(ROWS[0, :3], ridge=0.1)),
        lambda: xc.PopulationClassifier.from_samples(ROWS[0, :4], GROUPS[:4]).as_manifolds(),
    ],
)
def test_an_estimate_that_has_no_law_is_refused(make):
    classifier = xc.from_dict(xc.to_dict(make()))
    p = xc.to_dict(classifier)["offsets"].shape[-1]
    assert np.isfinite(classifier.squared_distances(np.ones(p))).all()
    with pytest.raises(ValueError, match="`ridge=0`"):
        classifier.decide(np.ones(p))


@pytest.mark.only("jit-float64")
def test_a_trace_has_gradients_and_marks_what_it_cannot_refuse(xp):
    import jax

    def traced(rows, new):
        def total(rows):
            return on_origin(xc.fit(rows)).decide(new).pvalues.sum()

        return jax.grad(total)(rows), on_origin(xc.fit(rows, ridge="auto")).decide(new).label

    gradient, labels = xp(traced, ROWS[0], NEW)
    step = 1e-6 * ROWS[1]
    up, down = (hotelling_tail(squares(ROWS[0] + s, NEW), 3, 8).sum() for s in (step, -step))
    np.testing.assert_allclose(np.sum(gradient * step), (up - down) / 2, rtol=1e-6)
    np.testing.assert_array_equal(labels, -2)
