"""A pooled covariance with too few rows is shrunk, in each data set that needs it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import xcanon as xc
from tests.core.test_shrinkage import correlated, shrunk
from tests.support.geometry import close, normal, uncompiled, uncompiled_and
from xcanon.estimators import NearestManifoldClassifier, PopulationDiscriminant

from_samples = xc.PopulationClassifier.from_samples
FORTY = np.repeat(np.arange(40), 3)
GROUPS = np.repeat([0, 1, 2], [2, 4, 6])


def forty_classes(p):
    """Rows to fit, and new ones."""
    return normal(40, p)[FORTY] + normal(2, 120, p, seed=1)


def by_hand(x, groups, new):
    """The share, the covariance, and the squared distances."""
    counts = np.bincount(groups)
    means = np.array([x[groups == j].mean(axis=0) for j in range(len(counts))])
    share, covariance = shrunk(x - means[groups], len(x) - len(counts))
    gaps = new[:, None] - means
    squares = np.sum(gaps @ np.linalg.inv(covariance) * gaps, axis=-1) / (1 + 1 / counts)
    return share, covariance, squares


@uncompiled
@pytest.mark.parametrize("p", [70, 80, 81, 118])
def test_forty_classes_of_three_rows(xp, p):
    x, new = forty_classes(p)
    labels = xp(lambda x, new: from_samples(x, FORTY).predict(new), x, new)
    assert np.mean(labels == FORTY) > 0.95


@pytest.mark.parametrize("kind", [PopulationDiscriminant, NearestManifoldClassifier])
@pytest.mark.parametrize("p", [70, 80, 81, 118])
def test_the_estimators_on_forty_classes(kind, p):
    x, new = forty_classes(p)
    assert kind().fit(x, FORTY).score(new, FORTY) > 0.95


@pytest.mark.parametrize("p", [20, 131])
def test_the_estimators_share_one_covariance(p):
    x, new = correlated(12, p), normal(4, p, seed=5)
    share, _, squares = by_hand(x, GROUPS, new)
    assert_allclose(PopulationDiscriminant().fit(x, GROUPS).shrinkage_, share)
    model = NearestManifoldClassifier(0).fit(x, GROUPS)
    assert_allclose(model.squared_distances(new), squares * (1 + 1 / np.bincount(GROUPS)))
    # A feature that is constant within classes outweighs the others.
    labels = np.array([2, 0, 1, 0])
    assert_array_equal(model.fit(np.c_[x, GROUPS], GROUPS).predict(np.c_[new, labels]), labels)


@pytest.mark.parametrize(
    ("df", "rank", "expected"),
    [(5, 5, False), (5, 6, True), (12, 10, False), (12, 11, True), (30, 15, False), (30, 16, True)],
)
def test_the_rule_goes_by_rank_and_counts_weights(df, rank, expected):
    groups = np.arange(df + 3) % 3
    x = normal(df + 3, rank) @ normal(rank, rank + 9, seed=1)
    padded, weights = np.r_[x, x], np.repeat([0.3, 0.7], len(x))
    for model in from_samples(x, groups), from_samples(padded, [*groups] * 2, weights=weights):
        assert (model.shrinkage > 0) == expected
        assert (f"shrinkage={model.shrinkage:.3g}" in repr(model)) == expected


def results(x, new, error=None, **options):
    model = from_samples(x, GROUPS, **options)
    methods = model.squared_distances, model.predict_proba, model.predict
    found = [method(new, error_covariance=error) for method in methods]
    return model.shrinkage, model.covariance, *found


def mixed(p):
    """A data set of full rank, and one of rank 4 with a direction constant within classes."""
    groups, x = np.r_[GROUPS, 0, 1, 2, 1], correlated(16, p)
    low = np.c_[normal(16, 3, seed=3), groups] @ np.round(4 * normal(4, p, seed=4))
    return np.split(np.stack([x + groups[:, None], low]), [12], axis=1)


@uncompiled_and("jit-float64")
@pytest.mark.parametrize("p", [14, 131])
def test_each_data_set_of_a_batch_has_its_own_rule(xp, p):
    x, new = map(xp.stored, mixed(p))
    found = xp(results, x, new)
    for actual, expected in zip(found, by_hand(x[0], GROUPS, new[0]), strict=False):
        close(actual[0], expected, xp.floor)
    plain = results(x[1].astype(xp.dtype), new[1].astype(xp.dtype), ridge=0)
    assert plain[0] == 0
    assert np.isinf(plain[2]).any()
    for actual, expected in zip(found, plain, strict=True):
        close(actual[1], expected, xp.floor)


@pytest.mark.parametrize("p", [14, 131])
def test_a_mixed_batch_in_the_other_methods(p):
    x, new = mixed(p)
    found = results(x, new, np.eye(p))
    model = pickle.loads(pickle.dumps(from_samples(x, GROUPS)))
    shown = " ".join(repr(model).split())
    assert shown.endswith(f"batch=(2,), shrinkage=[{found[0][0]:.3g}, 0.0])")
    for at, ridge in enumerate(["auto", 0]):
        for actual, expected in zip(
            found, results(x[at], new[at], np.eye(p), ridge=ridge), strict=True
        ):
            assert_allclose(actual[at], expected, atol=1e-9)
        alone = from_samples(x[at], GROUPS, ridge=ridge).predict_jointly(new[at])
        assert_allclose(model.predict_jointly(new).objective[at], alone.objective)


@uncompiled_and("jit-float64")
def test_probabilities_are_the_posterior_under_an_inverse_wishart_prior(xp):
    """The prior's mean is the diagonal, and its weight makes the posterior mean the shrunk one."""
    batch = tuple(map(xp.stored, mixed(14)))
    x, new = (rows[0] for rows in batch)
    share, covariance, _ = by_hand(x, GROUPS, new)
    posterior_df = 9 + (9 * share / (1 - share) + 14 + 1)
    scale, df = covariance * (posterior_df - 14 - 1), posterior_df - 14 + 1
    logs = [
        stats.multivariate_t(x[j == GROUPS].mean(axis=0), scale * (1 + 1 / n) / df, df).logpdf(new)
        for j, n in enumerate(np.bincount(GROUPS))
    ]
    close(xp(results, *batch)[3][0], special.softmax(logs, axis=0).T, xp.floor)


@uncompiled
def test_a_ridge_of_zero_warns_when_the_rank_exceeds_the_df(xp):
    assert xp.host(from_samples(xp.array(normal(12, 9)), GROUPS, ridge=0).shrinkage) == 0
    with pytest.warns(xc.SaturatedWarning, match="Leave `ridge` out") as caught:
        model = from_samples(xp.array(normal(12, 10)), GROUPS, ridge=0)
    assert [warning.filename for warning in caught] == [__file__]
    assert np.isinf(xp(model.squared_distances, normal(1, 10, seed=1))).sum() == 2


def test_a_given_covariance_is_not_shrunk():
    model = from_samples(normal(12, 20), GROUPS, covariance=np.eye(20) + 1)
    assert model.shrinkage == 0
    assert_allclose(model.covariance, np.eye(20) + 1)


@uncompiled
def test_a_bad_data_set_spoils_no_other(xp):
    x, new = map(xp.stored, mixed(14))
    x[1, 3, 2] = np.nan
    share, _, squares, *_ = xp(results, x, new, nan_policy="propagate")
    expected = by_hand(x[0], GROUPS, new[0])
    assert_allclose(share, [expected[0], np.nan], rtol=xp.floor)
    close(squares[0], expected[2], xp.floor)


@pytest.mark.only("jit-float64")
def test_the_derivative_in_a_mixed_batch(xp):
    import jax

    p = 131
    maps = np.stack([np.eye(14, p) + normal(14, p, seed=2) / 3] * 2)
    maps[1, 3:] = 0

    def loss(z):
        model = from_samples(z[:, :12] @ maps, GROUPS)
        return (model.predict_proba(z[:, 12:] @ maps) ** 2).sum()

    z, step = np.stack([correlated(15, 14), correlated(15, 14, seed=3)]), normal(2, 15, 14, seed=7)
    gradient = xp.host(jax.jit(jax.grad(loss))(xp.array(z)))
    expected = (loss(z + 1e-6 * step) - loss(z - 1e-6 * step)) / 2e-6
    assert_allclose(np.sum(gradient * step), expected, rtol=1e-6)
