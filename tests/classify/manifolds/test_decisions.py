"""Tests of fit for nested manifolds, and simulated error rates."""

import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from scipy.stats import chi2, ncx2, norm

import xcanon as xc
from tests.classify.manifolds.test_scores import run
from tests.support.compare import assert_close
from tests.support.manifold_problems import (
    QUICK,
    C,
    N,
    P,
    build,
    least_squares,
    mapped,
    pick,
    problem,
    stored,
)
from tests.support.obenchain import with_peak_bytes

FAULTS = [(), *itertools.combinations(range(10), 1), *itertools.combinations(range(10), 2)]


def decide(classifier, x, alpha=0.01, **options):
    decision = classifier.decide(x, alpha=alpha, **options)
    return decision.label, decision.ambiguous, decision.pvalues


def by_definition(case, dims, alpha):
    """Label, ambiguity and p-values, one row at a time."""
    squares = least_squares(**case)[0]
    pvalues = chi2.sf(squares, case["x"].shape[1] - np.asarray(dims))
    labels, ambiguous = [], []
    for square, pvalue in zip(squares, pvalues, strict=True):
        passing = sorted((dims[j], square[j], j) for j in np.flatnonzero(pvalue >= alpha))
        labels.append(passing[0][2] if passing else -1)
        ambiguous.append(len(passing) > 1 and passing[0][0] == passing[1][0])
    return labels, ambiguous, pvalues


def assert_decisions(xp, found, expected, loss=1):
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])
    assert found[1].dtype == bool
    assert_close(found[2], expected[2], rtol=loss * xp.floor, atol=loss * xp.floor)


def nested(seed, batch=(), metric="covariance"):
    """Manifold 2, of dimension 1, lies inside both of the others."""
    case = problem(seed, batch, metric)
    case["bases"][..., 2, :, :] = 0
    case["offsets"][:] = case["offsets"][..., :1, :]
    case["x"] = case["offsets"][..., :1, :] + case["x"] * np.linspace(0.3, 1.3, N)[:, None]
    return case


@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_decisions_follow_the_definition(xp, metric):
    seen = set()
    for seed, alpha in itertools.product(range(3), (0.001, 0.2)):
        case = stored(xp, nested(seed, metric=metric))
        found = run(xp, decide, case, np.array(alpha))
        assert_decisions(xp, found, by_definition(case, [3, 3, 1], alpha))
        seen |= set(zip(found[0].tolist(), found[1].tolist(), strict=True))
    assert seen == {(-1, 0), (0, 0), (0, 1), (1, 0), (1, 1), (2, 0)}


@pytest.mark.only("jax")
def test_a_classifier_made_on_jax_decides_on_numpy_rows(xp):
    case = stored(xp, nested(0))
    classifier = build({name: xp.array(array) for name, array in case.items()})
    found = xp.host(decide(classifier, case["x"].astype(xp.dtype)))
    assert_decisions(xp, found, by_definition(case, [3, 3, 1], 0.01))


def test_decisions_are_affine_invariant(xp):
    case, rng = nested(3), np.random.default_rng(3)
    matrix = np.array([1e-6, 1, 1e6] * 2)[:, None] * (np.eye(P) + rng.uniform(-0.3, 0.3, (P, P)))
    found = run(xp, decide, mapped(case, matrix, matrix[:, 0]), np.array(0.01))
    assert_decisions(xp, found, by_definition(case, [3, 3, 1], 0.01))


def sensors(rng):
    """Ten sensors that watch four unknowns, with every single and double fault."""
    factor = rng.standard_normal((10, 30)) / 30**0.5
    bases = np.zeros((len(FAULTS), 10, 2))
    for j, fault in enumerate(FAULTS):
        bases[j, fault, range(len(fault))] = 1
    return {
        "bases": bases,
        "nuisance": rng.standard_normal((10, 4)),
        "covariance": factor @ factor.T,
    }


def readings(rng, case, n, size):
    noise = rng.standard_normal((n, 10)) @ np.linalg.cholesky(case["covariance"]).T
    return size * rng.standard_normal((n, 4)) @ case["nuisance"].T + noise


@pytest.mark.only(*QUICK, "jit-float32")
def test_no_fault_is_said_99_times_in_100_however_large_the_nuisance(xp):
    rng, n = np.random.default_rng(4), 6000
    case = stored(xp, sensors(rng))
    x = readings(rng, case, n, 1.0)
    x = np.concatenate([x, x + 1e4 * rng.standard_normal((n, 4)) @ case["nuisance"].T])
    labels, _, pvalues = run(xp, decide, case | {"x": x})
    near, far = labels.reshape(2, n)
    for found in (near, far):
        assert abs(np.mean(found != 0) - 0.01) < 3 * (0.01 * 0.99 / n) ** 0.5
    assert np.mean(near != far) < 0.001
    assert np.abs(pvalues[:n] - pvalues[n:]).max() < 2e5 * xp.eps + xp.floor


@pytest.mark.only("numpy", "cupy")
def test_large_single_and_double_faults_are_isolated(xp):
    rng = np.random.default_rng(5)
    case, truth = sensors(rng), np.repeat(np.arange(1, len(FAULTS)), 100)
    x = readings(rng, case, len(truth), 100.0) + case["bases"][truth] @ [300.0, -200.0]
    labels, ambiguous, _ = run(xp, decide, case | {"x": x})
    assert abs(np.mean(labels == truth) - 0.99) < 0.005
    assert not ambiguous[labels == truth].any()
    with pytest.raises(ValueError, match=r"Manifold 0 lies inside manifold 1,.*`decide`"):
        build(case).predict(x)


def test_a_fault_that_the_nuisance_hides_never_beats_no_fault(xp):
    case = nested(6)
    case["bases"][0], case["bases"][1] = 0, case["nuisance"] * [0.3, -7.1]
    case["x"] = case["offsets"][0] + 0.1 * case["x"] + 1e4 * case["nuisance"].T
    labels, ambiguous, _ = run(xp, decide, case, np.array(0.01))
    assert np.all(labels == 0) and ambiguous.all()


@pytest.mark.only(*QUICK)
def test_ties_go_to_the_first(xp):
    case = {"bases": np.eye(3)[:, :, None], "covariance": np.eye(3) + 0.3}
    case["x"] = np.linspace(0.1, 1, 50)[:, None] * [0.2, 1, 1]
    labels, ambiguous, _ = run(xp, decide, case)
    assert np.all(labels == 1) and ambiguous.all()


@pytest.mark.only(*QUICK, "jit-float32")
def test_a_manifold_that_fills_the_space_always_passes(xp):
    case = problem(7)
    case["bases"] = np.stack([np.zeros((P, P)), np.random.default_rng(7).standard_normal((P, P))])
    case["offsets"] = np.zeros((2, P))
    case["x"] *= np.append(0, np.logspace(2, 300 if xp.double else 36, N - 1))[:, None]
    labels, ambiguous, pvalues = run(xp, decide, case, np.array(0.999))
    assert labels.tolist() == [0] + [1] * (N - 1) and not ambiguous.any()
    np.testing.assert_array_equal(pvalues[:, 1], 1)


@pytest.mark.only(*QUICK)
def test_a_level_too_small_for_float32_still_decides(xp):
    x = chi2.isf(1e-100, 1) ** 0.5 * np.array([[0.999], [1.001]])
    case = {"x": x, "bases": np.zeros((1, 1, 0)), "covariance": np.eye(1)}
    labels, _, pvalues = run(xp, decide, case, 1e-100)
    assert labels.tolist() == [0, -1]
    np.testing.assert_allclose(pvalues, xp.stored(chi2.sf(x**2, 1)), rtol=1e-11)


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_a_batch_of_decisions_equals_a_loop(xp, metric):
    case = stored(xp, nested(8, (2, 2), metric))
    case["bases"][1, 0, 0, :, 1] = 0
    found, single = run(xp, decide, case), run(xp, decide, case | {"x": case["x"][0, 0, 5]})
    for at in np.ndindex(2, 2):
        expected = by_definition(pick(case, at), [2 if at == (1, 0) else 3, 3, 1], 0.01)
        assert_decisions(xp, [part[at] for part in found], expected)
    assert_decisions(xp, [part[0, 0] for part in single], [part[0, 0, 5] for part in found])


def test_a_bad_row_gets_label_minus_two(xp):
    case = stored(xp, nested(9))
    labels, ambiguous, pvalues = by_definition(case, [3, 3, 1], 0.01)
    case["x"][3, 0] = pvalues[3] = np.nan
    labels[3], ambiguous[3] = -2, False
    options = {} if xp.traced else {"nan_policy": "omit"}
    found = run(xp, decide, case, np.array(0.01), **options)
    assert_decisions(xp, found, (labels, ambiguous, pvalues))
    points = build(case).nearest_points(case["x"], found[0], nan_policy="omit")
    np.testing.assert_array_equal(np.isnan(points).all(axis=1), found[0] < 0)


@pytest.mark.parametrize("alpha", [0.0, 5.0, np.nan])
def test_a_bad_level_raises_or_under_a_trace_is_invalid(xp, alpha):
    if not xp.traced:
        with pytest.raises(ValueError, match=r"`alpha` .* between 0 and 1; got"):
            run(xp, decide, nested(0), np.array(alpha))
        return
    labels, ambiguous, pvalues = run(xp, decide, nested(0), np.array(alpha))
    assert np.all(labels == -2) and not ambiguous.any() and np.isnan(pvalues).all()


def confusion(classifier, means, **options):
    result = classifier.confusion(means, **options)
    return result.probabilities, result.standard_errors


def simulate(classifier, means, alpha=None):
    return confusion(classifier, means, n_samples=4000, alpha=alpha, rng=0)


def assert_chances(found, exact, n=4000):
    probabilities, errors = found
    assert probabilities.shape == np.shape(exact)
    assert np.all(np.abs(probabilities - exact) <= 4 * np.sqrt(exact * (1 - exact) / n) + 1 / n)
    np.testing.assert_allclose(probabilities.sum(axis=-1), 1, rtol=1e-6)
    np.testing.assert_allclose(errors**2 * n, probabilities * (1 - probabilities), rtol=1e-5)


def parallel(gap=2.0):
    """Three parallel manifolds in a row, `gap` standard deviations apart, and a mean in each."""
    case = problem(10)
    case["bases"][:] = case["bases"][0]
    step = case["offsets"][1] - case["offsets"][0]
    length = least_squares(**case | {"x": case["offsets"][1:2]})[0][0, 0] ** 0.5
    case["offsets"] = np.arange(C)[:, None] * step * gap / length
    return case | {"x": case["offsets"] + 5 * case["bases"][:, :, 0]}


IN_A_ROW = np.diff(norm.cdf([-np.inf, 1, 3, np.inf], loc=[[0], [2], [4]]))


def test_confusion_by_predict_has_the_normal_chances_and_one_seed_serves_all(xp):
    case = parallel()
    found = run(xp, simulate, case)
    assert_chances(found, IN_A_ROW)
    np.testing.assert_allclose(found[0], simulate(build(case), case["x"])[0], atol=1.1 / 4000)


@pytest.mark.only(*QUICK, "jit-float32")
def test_a_large_offset_does_not_round_the_simulated_noise(xp):
    case = {"bases": np.zeros((2, 1, 0)), "covariance": np.array([[4096.0]])}
    spacing = 128.0  # of the floats at this offset, and two standard deviations
    case["x"] = case["offsets"] = spacing / xp.eps + np.array([[0], [spacing]])
    wide = case | {"offsets": case["offsets"].astype(np.int64)}
    found = xp(simulate, build(wide), case["x"])
    assert_chances(found, norm.cdf([[1, -1], [-1, 1]]))


@pytest.mark.only(*QUICK, "jit-float32")
def test_confusion_by_decide_has_the_noncentral_chances(xp):
    """A point inside the whole space, and a point on its own: each is one χ² test."""
    case = {"covariance": problem()["covariance"], "x": np.outer([0.0, 1.0], np.ones(P))}
    shift = case["x"][1] @ np.linalg.solve(case["covariance"], case["x"][1])
    passes = np.array([0.95, ncx2.cdf(chi2.isf(0.05, P), P, shift)])
    case["bases"] = np.stack([np.zeros((P, P)), np.eye(P)])
    found = run(xp, simulate, case, np.array(0.05))
    assert_chances(found, np.c_[passes, 1 - passes, [0, 0]])
    case["bases"][1] = 0
    found = run(xp, simulate, case, np.array(0.05))
    assert_chances(found, np.c_[passes, [0, 0], 1 - passes])


@pytest.mark.only(*QUICK, "jax-float32")
def test_each_class_is_simulated_with_its_own_covariance(xp):
    case = {"bases": np.zeros((2, 1, 0)), "class_covariances": np.array([[[1.0]], [[4.0]]])}
    case["x"] = np.zeros((2, 1))
    inner = chi2.cdf(4 * np.log(4) / 3 / np.array([1, 4]), 1)
    assert_chances(run(xp, simulate, case), np.c_[inner, 1 - inner])
    found = run(xp, confusion, case, n_samples=4000, rule="distance", rng=1)
    assert_chances(found, np.array([[0.0, 1], [0, 1]]))


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("alpha", [None, 0.1])
@pytest.mark.parametrize("batched", [("x",), ("x", "offsets"), ("covariance",)])
def test_a_batch_of_simulations_equals_a_loop(xp, batched, alpha):
    case = parallel()
    others = {name: 2 * case[name] for name in batched}
    found = run(xp, simulate, case | {k: np.stack([case[k], others[k]]) for k in others}, alpha)
    for at, one in enumerate([case, case | others]):
        np.testing.assert_allclose(found[0][at], run(xp, simulate, one, alpha)[0], atol=1.1 / 4000)


def test_a_long_simulation_runs_in_blocks_that_change_nothing():
    case, n = parallel(), 30_001
    classifier, means = build(case), np.broadcast_to(case["x"], (60, C, P))
    simulate = partial(classifier.confusion, means, n_samples=n, rng=np.random.default_rng(2))
    many, peak = with_peak_bytes(lambda: simulate().probabilities)
    assert peak < 60 * n * P * 8  # one array of the rows about one mean
    one = confusion(classifier, case["x"], n_samples=n, rng=2)
    assert_chances(one, IN_A_ROW, n)
    np.testing.assert_array_equal(many, np.broadcast_to(one[0], many.shape))


def test_a_bad_mean_spoils_only_its_own_row(xp):
    case = parallel()
    expected = run(xp, simulate, case)[0].copy()
    case["x"][1, 0] = expected[1] = np.nan
    if xp.traced:
        found = run(xp, simulate, case)
    else:
        with pytest.raises(ValueError, match=r"`means` holds NaN .* at row 1, column 0"):
            run(xp, simulate, case)
        found = run(xp, confusion, case, n_samples=4000, rng=0, nan_policy="propagate")
    np.testing.assert_array_equal(found[0], expected)
    assert np.isnan(found[1][1]).all()


@pytest.mark.only("jit-float32")
def test_records_pass_out_of_jit_and_vmap_with_a_key_for_each(xp):
    import jax

    case = parallel()
    classifier = build(case)

    def both(x, key):
        return classifier.decide(x), classifier.confusion(x, n_samples=4000, rng=key)

    means, keys = xp.array(np.stack([case["x"]] * 2)), jax.random.split(jax.random.key(0))
    decision, simulated = jax.jit(jax.vmap(both))(means, keys)
    np.testing.assert_array_equal(xp.host(decision.label), [[0, 1, 2]] * 2)
    assert_close(
        xp.host(decision.pvalues)[1],
        by_definition(case, [3] * C, 0.01)[2],
        rtol=xp.floor,
        atol=xp.floor,
    )
    found = xp.host((simulated.probabilities, simulated.standard_errors))
    assert_chances(found, np.stack([IN_A_ROW] * 2))
    assert np.any(found[0][0] != found[0][1])
    with pytest.raises(ValueError, match="`rng` is None under a JAX trace"):
        xp(confusion, classifier, case["x"])


@pytest.mark.only("jit-float32")
def test_labels_are_constant_and_simulated_chances_refuse_a_gradient(xp):
    import jax

    case = parallel()
    classifier = build(case)

    def total(x):
        return sum(part.sum() for part in (x, *decide(classifier, x)[:2]))

    np.testing.assert_array_equal(xp(jax.grad(total), case["x"]), 1)
    with pytest.raises(NotImplementedError, match="simulated chances"):
        xp(jax.grad(lambda x: simulate(classifier, x, 0.1)[0].sum()), case["x"])


@pytest.mark.only("jit-float32")
def test_every_product_on_cuda_asks_for_full_precision(xp):
    """The p-values call back to the host, which only a real device can lower."""
    from tests.classify.manifolds.test_jax import assert_full_precision

    case = parallel()
    assert_full_precision(
        lambda one, x: (simulate(one, x, 0.1), decide(one, x)[0]), build(case), xp.array(case["x"])
    )


@pytest.mark.only(*QUICK)
def test_empty_input(xp):
    for case in (problem(), problem(0, (0,))):
        case["x"] = np.zeros((0, C, P))
        assert [part.shape for part in run(xp, decide, case)] == [(0, C), (0, C), (0, C, C)]
        assert run(xp, simulate, case, 0.1)[0].shape == (0, C, C + 1)
        assert run(xp, lambda one, x: one.log_scores(x, spread=1), case).shape == (0, C, C)


def test_results_are_immutable_print_and_pickle():
    case = parallel()
    decision, simulated = build(case).decide(case["x"]), build(case).confusion(case["x"])
    assert repr(decision).startswith("Decision(label=[0, 1, 2],")
    for record, kind in ((decision, xc.Decision), (simulated, xc.Confusion)):
        again = pickle.loads(pickle.dumps(record))
        assert isinstance(again, kind) and repr(again) == repr(record)
        with pytest.raises(AttributeError):
            record.label = 0


@pytest.mark.parametrize(
    ("method", "options"), [("log_scores", {"spread": 1}), ("decide", {}), ("confusion", {})]
)
def test_rules_that_need_the_scale_refuse_euclidean_distance(method, options):
    with pytest.raises(ValueError, match=f"`{method}` needs the true scale.*`covariance`"):
        getattr(build(problem(metric=None)), method)(np.ones((C, P)), **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"means": np.ones((N, P))}, ValueError, r"`means` must have shape \(\.\.\., 3, 6\)"),
        ({"n_samples": 0}, ValueError, "`n_samples` must be at least 1"),
        ({"n_samples": 1e4}, TypeError, "`n_samples` must be a plain integer"),
        ({"alpha": [0.1, 0.2]}, ValueError, "`alpha` must be one number"),
        ({"alpha": "low"}, TypeError, "`alpha` holds text"),
        ({"alpha": None}, ValueError, "Manifold 2 lies inside manifold 0.*`decide`"),
        ({"rule": "bayes"}, ValueError, "`rule` must be one of"),
        ({"rng": "seed"}, TypeError, "`rng` must be a seed"),
    ],
)
def test_confusion_names_what_is_wrong(options, error, message):
    with pytest.raises(error, match=message):
        build(nested(0)).confusion(**{"means": np.ones((C, P)), "alpha": 0.1, **options})
