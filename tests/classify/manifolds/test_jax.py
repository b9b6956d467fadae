"""The manifold classifier under JAX's transformations."""

import re
from functools import partial

import numpy as np
import pytest

import xcanon as xc
from tests.classify.manifolds.test_classifier import as_constraints, methods
from tests.support.compare import assert_close
from tests.support.manifold_problems import (
    C,
    N,
    P,
    assert_measures,
    build,
    measure,
    pick,
    problem,
)

jax = pytest.importorskip("jax")

WEIGHTS = np.random.default_rng(0).standard_normal((N, C + P))
PRIOR = {"spread": np.array([0.5, 3.0, 20.0]), "priors": np.array([2.0, 3.0, 5.0])}


def loss(case):
    """One number that depends on every floating result. It runs on NumPy too."""
    given = {name: case[name] for name in case if name not in ("x", *PRIOR)}
    prior = {name: case[name] for name in PRIOR}
    kind = xc.ManifoldClassifier
    classifier = kind(**given) if "bases" in case else kind.from_constraints(**given)
    squares = classifier.squared_distances(case["x"], nan_policy="omit")
    points = classifier.nearest_points(case["x"], np.arange(N) % C, nan_policy="omit")
    scores = classifier.log_scores(case["x"], **prior, nan_policy="omit")
    return (
        (squares * WEIGHTS[:, :C]).sum()
        + (points * WEIGHTS[:, C:]).sum()
        + (scores * WEIGHTS[:, -C:]).sum()
    )


@jax.jit
def derivatives(case, direction):
    """The gradient, and the Hessian times `direction`."""
    return jax.jvp(jax.grad(loss), (case,), (direction,))


def directions(case, seed):
    """A change to each argument that keeps covariances symmetric and zeros in place."""
    rng = np.random.default_rng(seed)
    changes = {name: rng.standard_normal(a.shape) * (a != 0) for name, a in case.items()}
    return {name: (d + d.mT) / 20 if "covariance" in name else d for name, d in changes.items()}


def assert_derivatives(xp, case):
    """Compare with central differences on NumPy, for each argument and each pair of them."""
    case = case | PRIOR
    first, second = directions(case, 1), directions(case, 2)

    def slope(case, name, step):
        ends = [loss(case | {name: case[name] + h * first[name]}) for h in (step, -step)]
        return (ends[0] - ends[1]) / (2 * step)

    for other in case:
        direction = {name: second[name] * (name == other) for name in case}
        gradient, curvature = jax.device_get(
            derivatives(*jax.tree.map(xp.array, (case, direction)))
        )
        found = np.sum(gradient[other] * first[other])
        np.testing.assert_allclose(found, slope(case, other, 1e-6), rtol=1e-7, atol=1e-6)
        ends = [case | {other: case[other] + h * second[other]} for h in (1e-4, -1e-4)]
        for name in case:
            expected = (slope(ends[0], name, 1e-4) - slope(ends[1], name, 1e-4)) / 2e-4
            found = np.sum(curvature[name] * first[name])
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.only("jit-float64")
def test_derivatives_with_one_covariance(xp):
    assert_derivatives(xp, problem())


@pytest.mark.only("jit-float64")
def test_derivatives_with_padding_repeated_eigenvalues_and_a_row_on_a_manifold(xp):
    case = problem(1) | {"covariance": np.eye(P)}
    case["bases"][0, :, 0] = case["bases"][2] = 0
    case["bases"][1] = np.linalg.qr(case["bases"][1])[0]
    case["x"][0] = case["offsets"][1]
    assert_derivatives(xp, case)


@pytest.mark.only("jit-float64")
def test_derivatives_with_constraints_and_class_covariances(xp):
    case = as_constraints(problem(2, metric="class_covariances"))
    case["constraints"][:, -1], case["values"][:, -1] = 0, 0
    assert_derivatives(xp, case)


@pytest.mark.only("jit-float64")
def test_a_bad_row_puts_no_nan_in_the_gradient(xp):
    case = problem()
    case["x"][3, 1] = np.nan
    gradient, _ = jax.device_get(
        derivatives(*jax.tree.map(xp.array, (case | PRIOR, problem(1) | PRIOR)))
    )
    assert all(np.isfinite(part).all() for part in gradient.values())
    np.testing.assert_array_equal(np.all(gradient["x"] == 0, axis=1), np.arange(N) == 3)


@pytest.mark.only("jax-float32")
def test_the_gradient_outside_jit_is_twice_the_weighted_residual(xp):
    case = problem()
    classifier, x = build(case), xp.array(case["x"])
    gradient = jax.grad(lambda x: classifier.squared_distances(x)[:, 1].sum())(x)
    residuals = case["x"] - classifier.nearest_points(case["x"], 1)
    assert_close(
        xp.host(gradient),
        2 * np.linalg.solve(case["covariance"], residuals.T).T,
        rtol=xp.floor,
        atol=xp.floor,
    )


@pytest.mark.only("jit-float32")
def test_classifiers_pass_out_of_and_into_vmap_and_one_bad_one_harms_no_other(xp):
    case = problem(3, (3,))
    case["covariance"][1] *= -1
    case["bases"][2, 0, :, 1] = 0
    sent = jax.tree.map(xp.array, case)
    classifiers = jax.jit(jax.vmap(build))(sent)
    assert repr(classifiers) == "ManifoldClassifier(c=3, p=6, batch=(3,))"
    for call in (jax.jit(jax.vmap(methods)), methods):
        found = xp.host((classifiers.dims, *call(classifiers, sent["x"])))
        assert_measures(xp, [part[0] for part in found], pick(case, 0))
        assert_measures(xp, [part[2] for part in found], pick(case, 2), dims=[2, 3, 3])
        for part, mark in zip(found, (-1, np.nan, -1, np.nan), strict=True):
            np.testing.assert_array_equal(part[1], mark)


@pytest.mark.only("jit-float32")
def test_a_numpy_classifier_passes_into_jit_and_maps_over_single_rows(xp):
    case = problem(4)
    classifier = build(case)
    found = jax.jit(jax.vmap(methods, (None, 0)))(classifier, xp.array(case["x"]))
    assert_measures(xp, (classifier.dims, *xp.host(found)), case)
    assert "ManifoldClassifier" in str(jax.tree.structure(classifier))
    assert repr(jax.tree.map(lambda _: 0, classifier)) == "ManifoldClassifier(...)"


@pytest.mark.only("jit-float32")
def test_shapes_and_known_values_are_checked_under_a_trace(xp):
    with pytest.raises(ValueError, match="6 columns"):
        xp(build(problem()).predict, np.ones((N, P + 1)))
    nested = xc.ManifoldClassifier([np.zeros((P, 0)), np.ones((P, 1))])
    with pytest.raises(ValueError, match="Manifold 0 lies inside manifold 1"):
        xp(nested.predict, np.ones((N, P)))


@pytest.mark.only("jit-float32")
def test_contradictory_constraints_under_a_trace_give_no_dimension(xp):
    def dims(constraints, values):
        return xc.ManifoldClassifier.from_constraints(constraints, values).dims

    values = np.array([[[1.0, 1.0]], [[1.0, 2.0]]])
    np.testing.assert_array_equal(xp(dims, np.ones((1, 2, 3)), values), [[2], [-1]])


def assert_full_precision(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST, HIGHEST" in product for product in products)


@pytest.mark.only("jit-float32")
def test_every_product_on_cuda_asks_for_full_precision(xp):
    send = partial(jax.tree.map, xp.array)
    assert_full_precision(lambda case: measure(**case), send(problem()))
    own = as_constraints(problem(metric="class_covariances"))
    assert_full_precision(jax.grad(jax.jit(loss)), send(own | PRIOR))
    assert_full_precision(jax.grad(jax.jit(loss)), send(problem() | PRIOR))
