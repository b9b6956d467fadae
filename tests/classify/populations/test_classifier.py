"""Populations with given means: every closed form against the general rule."""

import numpy as np
import pytest
from scipy import linalg, special, stats

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.libraries import UNCOMPILED
from tests.support.population_problems import (
    ADDITIVE,
    definite,
    from_counts,
    general_rule,
)

DESIGNS = {
    "free": None,
    "additive": ADDITIVE,
    "trend": np.c_[np.ones(6), np.arange(2000.0, 2006)],
    "through the origin": np.arange(6.0)[:, None],
    "more columns than classes": np.c_[ADDITIVE, ADDITIVE, np.zeros(6)],
}


def problem(seed, batch=()):
    rng = np.random.default_rng(seed)
    means, x = (3 + rng.normal(size=(*batch, n, 3)) for n in (6, 5))
    error = rng.normal(size=(*batch, 3, 1))  # singular
    covariances = definite(rng, *batch, 3), definite(rng, *batch, 6, 3), error @ error.mT
    return means, x, *covariances


def results(x, means, *, count=1, error_covariance=None, **given):
    classifier = xc.PopulationClassifier(means, **given)
    options = {"count": count, "error_covariance": error_covariance}
    methods = (classifier.squared_distances, classifier.predict, classifier.predict_proba)
    return *(method(x, **options) for method in methods), classifier.fitted_means


def stacked(x, means):
    return np.c_[x, np.tile(means.ravel(), (len(x), 1))]


@pytest.mark.only(*UNCOMPILED, "jit-float32", "jax-float64")
@pytest.mark.jit_sample("float32")
def test_a_batch_with_unequal_and_empty_cells(xp):
    means, x, covariance, *_ = map(xp.stored, problem(0, (3,)))
    counts = np.array([[1, 1, 1, 1, 1, 1], [1, 50, 2, 3, 9, 4], [0, 2, 5, 1, 7, 0]])
    given = np.where(counts[..., None] > 0, means, np.nan)
    options = {"covariance": covariance, "counts": counts, "design": ADDITIVE}
    squares, labels, proba, fitted = xp(results, x, given, count=2.5, **options)
    for at in range(3):
        of_means = from_counts(covariance[at], counts[at])
        expected, _, fit = general_rule(x[at], covariance[at] / 2.5, means[at], of_means, ADDITIVE)
        assert_close(squares[at], expected, of_largest=xp.floor)
        assert_close(fitted[at], fit, of_largest=xp.floor)
        np.testing.assert_array_equal(labels[at], expected.argmin(axis=1))
        hat = ADDITIVE @ np.linalg.pinv(ADDITIVE.T * counts[at] @ ADDITIVE) @ ADDITIVE.T
        laws = map(
            stats.multivariate_normal, fit, covariance[at] * (0.4 + np.diag(hat))[:, None, None]
        )
        assert_close(
            proba[at],
            special.softmax([law.logpdf(x[at]) for law in laws], axis=0).T,
            of_largest=xp.floor,
        )


@pytest.mark.only(*UNCOMPILED, "jit-float32")
def test_a_batch_with_every_covariance_its_own(xp):
    means, x, covariance, own, error = map(xp.stored, problem(1, (2,)))
    options = {"covariance": covariance[0], "mean_covariances": own, "design": ADDITIVE}
    squares, labels, _, fitted = xp(results, x[0], means, error_covariance=error, **options)
    for at in range(2):
        expected, _, fit = general_rule(
            x[0], covariance[0] + error[at], means[at], own[at], ADDITIVE
        )
        assert_close(squares[at], expected, of_largest=xp.floor)
        assert_close(fitted[at], fit, of_largest=xp.floor)
        np.testing.assert_array_equal(labels[at], expected.argmin(axis=1))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(("count", "measured"), [(1, False), (0.3, False), (4, True)])
def test_closed_forms_are_the_general_rule(design, separate, count, measured):
    means, x, covariance, own, error = problem(2)
    design = DESIGNS[design]
    counts = [3, 1, 0.5, 40, 2, 6 if design is None else 0]
    given = {"mean_covariances": own} if separate else {"counts": counts}
    classifier = xc.PopulationClassifier(means, covariance=covariance, design=design, **given)
    options = {"count": count, "error_covariance": error if measured else None}
    of_means = own if separate else from_counts(covariance, counts)
    expected, common, fitted = general_rule(
        x, covariance / count + measured * error, means, of_means, design
    )
    np.testing.assert_allclose(classifier.squared_distances(x, **options), expected, rtol=1e-8)
    np.testing.assert_allclose(classifier.fitted_means, fitted, atol=1e-9)
    manifolds = classifier.as_manifolds(**options)
    np.testing.assert_allclose(
        manifolds.squared_distances(stacked(x, means)), expected + common, rtol=1e-8
    )
    for labels in (classifier.predict(x, **options), manifolds.predict(stacked(x, means))):
        np.testing.assert_array_equal(labels, expected.argmin(axis=1))


def through_manifolds(vectors, means, **given):
    return xc.PopulationClassifier(means, **given).as_manifolds().squared_distances(vectors)


@pytest.mark.only(*UNCOMPILED, "jit-float64")
def test_as_manifolds_of_a_batch(xp):
    means, x, covariance, *_ = map(xp.stored, problem(3, (2,)))
    means, x, covariance = means[:, :2], x, covariance[0]
    vectors = np.stack(list(map(stacked, x, means)))
    counts = np.array([[1, 4], [9, 2]])
    squares = xp(through_manifolds, vectors, means, covariance=covariance, counts=counts)
    for at in range(2):
        of_means = from_counts(covariance, counts[at])
        assert_close(
            squares[at],
            general_rule(x[at], covariance, means[at], of_means, None)[0],
            of_largest=xp.floor,
        )


def test_first_example_of_the_paper():
    means, x, covariance, own, _ = problem(4)
    classifier = xc.PopulationClassifier(means, covariance=covariance, mean_covariances=own)
    gaps = means - x[:, None]
    expected = np.einsum("ncp,cpq,ncq->nc", gaps, np.linalg.inv(own + covariance), gaps)
    np.testing.assert_allclose(classifier.squared_distances(x), expected, rtol=1e-12)
    laws = map(stats.multivariate_normal, means, own + covariance)
    priors = np.array([1, 2, 0, 4, 1, 1])
    joint = np.array([law.pdf(x) for law in laws]).T * priors
    np.testing.assert_allclose(
        classifier.predict_proba(x, priors=priors), joint / joint.sum(axis=1)[:, None], rtol=1e-11
    )


@pytest.mark.parametrize(("variance", "count"), [(1.0, 1), (1e-6, 20), (300.0, 0.01)])
def test_second_example_needs_neither_variance_nor_count(variance, count):
    rng = np.random.default_rng(5)
    table, new = rng.normal(size=(3, 4)), rng.normal(size=(200, 1))
    additive = table.mean(axis=1)[:, None] + table.mean(axis=0) - table.mean()
    classifier = xc.PopulationClassifier(
        table.reshape(12, 1), covariance=[[variance]], design=xc.two_way_design(3, 4)
    )
    np.testing.assert_allclose(classifier.fitted_means.reshape(3, 4), additive, atol=1e-14)
    expected = np.abs(new - additive.ravel()).argmin(axis=1)
    np.testing.assert_array_equal(classifier.predict(new, count=count), expected)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 3), (4, 1), (2, 3)])
def test_two_way_design_spans_the_additive_tables(rows, columns):
    design = xc.two_way_design(rows, columns)
    assert design.shape == (rows * columns, np.linalg.matrix_rank(design))
    assert design.shape[1] == rows + columns - 1
    table = (np.arange(rows)[:, None] ** 2 + np.cos(np.arange(columns))).ravel()
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, table)[0], table, atol=1e-12)


@pytest.mark.only(*UNCOMPILED)
@pytest.mark.parametrize("design", [None, ADDITIVE])
def test_an_offset_costs_no_digits(xp, design):
    means, x, covariance, *_ = problem(6)
    offset = 1e12 if xp.double else 1e5
    means, x, covariance = xp.stored(means + offset), xp.stored(x + offset), xp.stored(covariance)
    squares = xp(results, x, means, covariance=covariance, design=design, counts=[1] * 6)[0]
    expected = general_rule(x - offset, covariance, means - offset, [covariance] * 6, design)[0]
    assert_close(squares, expected, of_largest=xp.floor)


@pytest.mark.only(*UNCOMPILED)
def test_a_far_class_costs_the_near_ones_no_digits(xp):
    far = 1e9 if xp.double else 1e4
    means = np.array([[0.0], [1.0], [2.0], [far], [far + 1]])
    x = far + np.array([[0.25], [0.5], [0.75]])
    squares, labels, *_ = xp(results, x, means, covariance=np.eye(1))
    assert_close(squares[:, 3:], (x - means[3:].T) ** 2, of_largest=xp.floor)
    np.testing.assert_array_equal(labels, [3, 3, 4])  # the first on a tie


@pytest.mark.only("numpy", "cupy", "jax-float32")
@pytest.mark.parametrize("counts", ["equal", "nearly equal", "unequal"])
def test_many_rows_get_the_nearest_class(xp, counts):
    """Large inputs take short cuts, which depend on the counts, the offset and the condition."""
    rng = np.random.default_rng(7)
    n, p, c = 24_000, 12, 4
    counts = {"equal": [9] * c, "nearly equal": [300, 310, 290, 305]}.get(counts, [1, 2, 50, 9])
    for smallest, offset in [(1.0, 0.0), (0.05, 3.0), (1.0, 1e13 if xp.double else 1e4)]:
        mixing = np.geomspace(smallest, 1, p)[:, None] * stats.ortho_group.rvs(p, random_state=rng)
        means, x = (xp.stored(rng.normal(size=(m, p)) @ mixing + offset) for m in (c, n))
        x[7::1000] = xp.stored((x[7::1000] - offset) * 100 + offset)
        # Far out at right angles to the means, the least difference of counts decides.
        aside = linalg.null_space((means[1:] - means[0]) @ np.linalg.inv(mixing))[:, 0]
        x[1::375] = xp.stored(x[1::375] + 300 * aside @ mixing)
        x[5, 3], x[-1, 0] = np.nan, np.inf
        covariance = xp.stored(mixing.T @ mixing)
        classifier = xc.PopulationClassifier(xp.array(means), covariance=covariance, counts=counts)
        labels = xp(classifier.predict, x, nan_policy="propagate")
        np.testing.assert_array_equal(labels[[5, -1]], -1)
        labels, x = np.delete(labels, [5, -1]), np.delete(x, [5, -1], axis=0)
        gaps = x[:, None] - means
        expected = np.sum(gaps @ np.linalg.inv(covariance) * gaps, axis=-1) / (
            1 + 1 / np.array(counts)
        )
        assert labels.min() == 0
        chosen = expected[np.arange(len(x)), labels]
        assert np.all(chosen <= expected.min(axis=1) * (1 + xp.floor))


def test_more_classes_than_a_byte_can_count():
    means = np.arange(300.0)[:, None]
    classifier = xc.PopulationClassifier(means, covariance=[[1.0]])
    np.testing.assert_array_equal(classifier.predict(means + 0.2), np.arange(300))


def test_shapes_of_one_row_no_rows_and_one_class():
    means, x, covariance, _, error = problem(8)
    classifier = xc.PopulationClassifier(means, covariance=covariance)
    for method, tail in [
        (classifier.predict, ()),
        (classifier.squared_distances, (6,)),
        (classifier.predict_proba, (6,)),
    ]:
        np.testing.assert_allclose(method(x[1]), method(x)[1], rtol=1e-13, strict=True)
        assert method(x[:0]).shape == (0, *tail)
        assert method(np.zeros((0, 4, 3))).shape == (0, 4, *tail)
        assert method(np.zeros((2, 1, 4, 3)), error_covariance=[error] * 3).shape == (
            2,
            3,
            4,
            *tail,
        )
    assert classifier.predict_proba(x[0], priors=np.ones((2, 6))).shape == (2, 6)
    alone = xc.PopulationClassifier(means[:1], covariance=covariance)
    np.testing.assert_array_equal(alone.predict_proba(x), np.ones((5, 1)))
    np.testing.assert_array_equal(alone.predict(x), np.zeros(5))


@pytest.mark.only("numpy", "strict-float64", "cupy")
@pytest.mark.parametrize("counts", [[1, 1, 1], [1, 1, 50]])
def test_rows_far_from_every_mean(xp, counts):
    """Their squared distances round to one number, or overflow. The log odds are linear."""
    classifier = xc.PopulationClassifier(
        [[0, 0], [1, 0], [0, -1]], covariance=np.eye(2), counts=counts
    )
    far, beyond = (1e4, 1e30) if np.dtype(xp.dtype) == np.float32 else (1e9, 1e200)
    x = xp.stored([[0.375, far], [0.5, far], [0.625, far], [-beyond, beyond], [beyond, beyond]])
    np.testing.assert_array_equal(xp(classifier.predict, x), [0, 0, 1, 0, 1])
    second = special.expit((x[:3, 0] - 0.5) / 2)
    second = np.r_[second, 0, 1]
    assert_close(
        xp(classifier.predict_proba, x), np.c_[1 - second, second, 0 * second], of_largest=xp.floor
    )


@pytest.mark.only("numpy")
def test_student_probabilities_reach_their_limit_where_the_squares_overflow(xp):
    """Far out, a class's density goes as its variance to the power (df + 1 - p) / 2."""
    x, counts = np.random.default_rng(0).normal(size=(9, 2)), np.array([2, 3, 4])
    classifier = xc.PopulationClassifier.from_samples(xp.array(x), np.repeat(range(3), counts))
    odds = (1 + 1 / counts) ** ((6 + 1 - 2) / 2)
    found = xp(classifier.predict_proba, x[:2] * (1e200 if xp.double else 1e30))
    assert_close(found, np.tile(odds / odds.sum(), (2, 1)), of_largest=xp.floor)


@pytest.mark.only("numpy-float32", "jit-float32")
def test_a_design_keeps_its_span_beside_float32_data(xp):
    means, x, covariance = map(xp.stored, problem(0)[:3])
    steps, counts = np.arange(6), np.array([3.0, 0, 2, 7, 1, 4])
    # Rounded to float32, these timestamps would all be equal.
    design = np.vander(1_700_000_000 + steps, 2)
    expected, *_ = general_rule(
        x, covariance, means, from_counts(covariance, counts), np.vander(steps, 2)
    )

    def distances(x, means, covariance):
        given = {"covariance": covariance, "counts": counts, "design": design}
        return xc.PopulationClassifier(means, **given).squared_distances(x)

    assert_close(xp(distances, x, means, covariance), expected, of_largest=xp.floor)


@pytest.mark.parametrize("seed", range(3))
def test_a_finer_design_still_leaves_a_mean_undetermined(seed):
    design = ADDITIVE @ np.random.default_rng(seed).normal(size=(5, 5)) if seed else ADDITIVE
    given = {"covariance": np.eye(1, dtype="f4"), "counts": [1, 1, 0, 1, 1, 0], "design": design}
    fitted = xc.PopulationClassifier(np.ones((6, 1), "f4"), **given).fitted_means
    np.testing.assert_allclose(fitted[:, 0], [1, 1, np.nan] * 2, rtol=1e-5)


def test_a_tiny_column_of_the_design_can_leave_a_mean_undetermined():
    design, counts = np.c_[np.ones(4), [0, 0, 0, 1e-9]], [[1] * 4, [1, 0, 1, 0]]
    classifier = xc.PopulationClassifier(
        np.ones((4, 1)), covariance=[[1]], counts=counts, design=design
    )
    np.testing.assert_allclose(
        classifier.squared_distances([1.0]), [[0] * 4, [0, 0, 0, np.inf]], atol=1e-20
    )


def test_many_variables_give_the_labels_of_the_formula():
    """The screen does not copy a whitening matrix of this size into its one product."""
    rng, counts = np.random.default_rng(0), np.array([20, 21, 22])
    means, x = 0.2 * rng.normal(size=(3, 150)), rng.normal(size=(40, 150))
    expected = np.argmin(np.sum((x[:, None] - means) ** 2, axis=-1) / (1 + 1 / counts), axis=1)
    classifier = xc.PopulationClassifier(means, covariance=np.eye(150), counts=counts)
    np.testing.assert_array_equal(classifier.predict(x), expected)
