"""The Numba kernel of the classifiers' screen, against the formulas and its twins."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import close
from tests.support.population_problems import definite
from xcanon._backend import HOST

numba_screen = pytest.importorskip("xcanon._backend.numpy.numba.screen", exc_type=ImportError)
pytestmark = pytest.mark.only("numpy")

SHAPES = [(1200, 19, 3), (3, 2500, 9), (1, 1700, 41)]


@pytest.fixture(autouse=True)
def _the_kernel_is_used(monkeypatch):
    calls, run = [], numba_screen._run
    monkeypatch.setattr(numba_screen, "_run", lambda *a: calls.append(1) or run(*a))
    yield
    assert calls


def rows(xp, shape, offset):
    """In reversed order of memory."""
    return xp.stored(np.random.default_rng(1).normal(size=shape) + offset)[:, ::-1, ::-1]


def assert_least(xp, labels, squares):
    chosen = np.take_along_axis(squares, labels[..., None], axis=-1)[..., 0]
    close(chosen, squares.min(axis=-1), xp.floor)


@pytest.mark.parametrize("metric", ["none", "diagonal", "full"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_manifolds(xp, shape, metric):
    """The model is in float64, so beside float32 rows its centre has two parts."""
    rng, p = np.random.default_rng(0), shape[-1]
    bases, offsets, x = (
        rng.normal(size=(5, p, 2)),
        rng.normal(size=(5, p)) + 100,
        rows(xp, shape, 100),
    )
    covariance = {"none": np.eye(p), "diagonal": np.diag(1 + rng.random(p))}.get(
        metric, definite(rng, p)
    )
    given = None if metric == "none" else covariance
    classifier = xc.ManifoldClassifier(bases, offsets=offsets, covariance=given)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance)).T
    z, axes = (x[:, None] - offsets[:, None]) @ whiten, np.linalg.qr(whiten.T @ bases)[0]
    along = np.sum((z @ axes) ** 2, axis=-1).mT
    expected = np.sum(z * z, axis=-1).mT - along
    x = x.astype(xp.dtype, copy=False)
    close(classifier.squared_distances(x), expected, xp.floor)
    assert_least(xp, classifier.predict(x), expected)
    if given is not None:
        spread = np.array([0, 1, 9, 100, 1e6])
        volume = np.linalg.slogdet(2 * np.pi * covariance)[1] + 2 * np.log1p(spread)
        scores = -np.log(5) - (volume + expected + along / (1 + spread)) / 2
        close(classifier.log_scores(x, spread=spread), scores, xp.floor)


@pytest.mark.parametrize("counts", [[4, 4, 4, 4], [1, 9, 0, 2]], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_batch_of_populations(xp, shape, counts):
    rng, (b, _, p), counts = np.random.default_rng(0), shape, np.array(counts)
    means, covariance = xp.stored(rng.normal(size=(b, 4, p))), xp.stored(definite(rng, b, p))
    x = rows(xp, shape, 0)
    gaps = x[:, None] - means[:, :, None]
    expected = np.vecdot(gaps, gaps @ np.linalg.inv(covariance)[:, None]).mT * counts / (counts + 1)
    expected[..., counts == 0] = np.inf
    classifier = xc.PopulationClassifier(
        xp.array(means), covariance=xp.array(covariance), counts=counts
    )
    close(xp(classifier.squared_distances, x), expected, xp.floor)
    assert_least(xp, xp(classifier.predict, x), expected)


@pytest.mark.parametrize("counts", [[2, 2, 2], [2, 2, 5]], ids=str)
def test_ties_and_bad_rows_are_left_to_the_rule(xp, counts, monkeypatch):
    """The last variable is constant, so no product reads it."""
    corners = np.array([[-1, 0, 0], [1, 0, 0], [0, 3, 0]]).repeat(counts, axis=0)
    noise = np.array([[1, 1, 0], [-1, -1, 0], [1, -1, 0], [-1, 1, 0]] * 3)[: len(corners)]
    classifier = xc.PopulationClassifier.from_samples(
        xp.array(corners + noise / 4), np.repeat(range(3), counts)
    )
    x = xp.array(np.random.default_rng(0).integers(-2, 3, (22_000, 3)) * 1.0).copy()
    x[5, 2], x[6, 0], x[7] = np.nan, np.inf, np.finfo(xp.dtype).max / 1e3
    found = classifier.predict(x, nan_policy="propagate")
    monkeypatch.setattr(HOST, "has_numba", False)
    np.testing.assert_array_equal(found, classifier.predict(x, nan_policy="propagate"))
    assert found[5] == found[6] == -1
    assert (found[8:][(x[8:, 0] == 0) & (x[8:, 1] == 0)] == 0).all()
