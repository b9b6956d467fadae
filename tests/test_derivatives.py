"""Second derivatives, and gradients under vmap and without jit, against finite differences.

The gradient of every public result is tested from derivative_table.py.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xcanon as xc
from tests.support.geometry import close, mixed_batch, normal

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.only("jit-float64")

CUBE = np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
KINDS = {
    # The data are ``rows @ z @ mixing @ columns``, which keeps its rank and ties as z and the
    # mixing move. Each kind gives the rows and columns, and how many variables z has.
    "plain": (np.eye(8), np.eye(3), 3),
    "repeated eigenvalues": (np.eye(8), np.eye(3), 3),
    "nearly dependent": (np.eye(8), [[1, 0, 1], [0, 1, 0], [0, 0, 0.02]], 3),
    "dead": (np.eye(8), np.diag([0, 1, 1]), 3),
    "repeated": (np.eye(8), [[1, 2, 0], [0, 0, 0], [0, 0, 1]], 3),
    "turning relation": (np.eye(8), np.eye(3), 2),
    "tied": (np.eye(8)[[0, 1, 2, 3, 4, 5, 7, 7]], np.eye(3), 3),
}
ROWS, COLUMNS, WIDTHS = (np.array(part, float) for part in zip(*KINDS.values(), strict=True))
USED = np.arange(3) < WIDTHS[:, None, None]
Z, MIXING = normal(7, 8, 3), np.eye(3) + normal(7, 3, 3, seed=1) / 4
Z[1], MIXING[1] = CUBE[[0, 1, 2, 4, 7, 3, 5, 6]], np.eye(3)
NEW, WEIGHTS = normal(7, 4, 3, seed=2), np.exp(normal(7, 8, seed=3) / 2)


def in_span(z, mixing):
    return (z * USED) @ mixing @ COLUMNS + 1


def data(z, mixing):
    return in_span(ROWS @ z, mixing)


def check_derivatives(outputs, *arguments, step=2e-4):
    """Compare the gradient, and a product with the Hessian, of a random sum of the outputs."""

    def loss(*arguments):
        found = outputs(*arguments)
        return sum((y * normal(*y.shape, seed=9 + at)).sum() for at, y in enumerate(found))

    def moved(*steps):
        return loss(*(a + sum(t * d[at] for t, d in steps) for at, a in enumerate(arguments)))

    def extrapolated(difference):
        return (4 * difference(step) - difference(2 * step)) / 3

    def dot(left, right):
        return sum(np.sum(np.asarray(a) * b) for a, b in zip(left, right, strict=True))

    rng = np.random.default_rng(0)
    arguments = tuple(map(np.asarray, arguments))
    along = tuple(np.asarray(rng.standard_normal(a.shape) / 4) for a in arguments)
    gradient = jax.grad(loss, tuple(range(len(arguments))))
    first, second = jax.jit(lambda a, v: jax.jvp(gradient, a, v))(arguments, along)
    for at in range(len(arguments)):
        u = [rng.standard_normal(a.shape) / 4 * (i == at) for i, a in enumerate(arguments)]

        def slope(h, u=u):
            return (moved((h, u)) - moved((-h, u))) / (2 * h)

        def curvature(h, u=u):
            signs = itertools.product([1, -1], repeat=2)
            return sum(s * t * moved((s * h, u), (t * h, along)) for s, t in signs) / (4 * h * h)

        assert dot(first, u) == pytest.approx(extrapolated(slope), rel=1e-7, abs=1e-7), at
        assert dot(second, u) == pytest.approx(extrapolated(curvature), rel=1e-5, abs=1e-4), at


@pytest.mark.jit_sample("float64")
def test_the_geometry_of_own_rows(xp):
    def outputs(z, mixing):
        x = data(z, mixing)
        functions = xc.canonical_form, xc.projection, xc.squared_distances, xc.centered_leverage
        return [function(x) for function in (*functions, xc.whiten, xc.pairwise_mahalanobis)]

    check_derivatives(outputs, Z, MIXING)


def test_weights_and_ridge(xp):
    present = np.arange(8) != np.arange(7)[:, None] % 4

    def outputs(z, mixing, weights, ridge):
        x, weights = data(z, mixing), weights * present
        return xc.canonical_form(x, weights=weights), xc.whiten(x, weights=weights, ridge=ridge)

    check_derivatives(outputs, Z, MIXING, WEIGHTS, 0.3)


def test_a_whitener_and_its_new_rows(xp):
    def outputs(z, mixing, weights, new):
        x, y = data(z, mixing), in_span(new, mixing)
        fitted = xc.fit(x, weights=weights)
        forward = fitted.canonical_form(new), fitted.whiten(new), fitted.centered_leverage(y)
        back = fitted.from_canonical(new), fitted.unwhiten(new)
        members = fitted.mean, fitted.count, fitted.covariance, fitted.singular_values
        return *forward, *back, *members, xc.pairwise_mahalanobis(x, y, weights=weights)

    check_derivatives(outputs, Z, MIXING, WEIGHTS, NEW)


def test_a_given_covariance(xp):
    def outputs(z, mixing, new, ridge):
        root = in_span(np.eye(3), mixing) - 1
        x, y, covariance = data(z, mixing), in_span(new, mixing), root.mT @ root
        return (
            xc.pairwise_mahalanobis(x, y, covariance=covariance),
            xc.pairwise_mahalanobis(x, covariance=covariance, ridge=ridge, squared=True),
        )

    check_derivatives(outputs, Z, MIXING, NEW, 0.3)


def test_wide_data_with_a_ridge(xp):
    live = np.arange(130) != 1

    def outputs(x, weights, new, ridge):
        fitted = xc.fit(x * live, weights=weights, ridge=ridge)
        return fitted.whiten(new), fitted.unwhiten(new), fitted.covariance, fitted.singular_values

    check_derivatives(outputs, normal(4, 130), WEIGHTS[0, :4] + 1, normal(2, 130, seed=1), 0.3)


def test_wide_data_of_low_rank(xp):
    def outputs(scores, loadings):
        fitted, x = xc.fit(scores @ loadings), scores @ loadings
        return fitted.canonical_form(x), fitted.whiten(x), fitted.singular_values

    check_derivatives(outputs, normal(5, 2), normal(2, 7, seed=1))


def gradients(x):
    target = normal(*x.shape[-2:], seed=1)
    losses = (
        lambda x: (xc.whiten(x) * target).sum(),
        lambda x: (xc.centered_leverage(x) * target[:, 0]).sum(),
        lambda x: xc.pairwise_mahalanobis(x).sum(),
    )
    return [jax.vmap(jax.grad(loss))(x) for loss in losses]


def numeric_gradient(loss, x):
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    return (loss(x + steps) - loss(x - steps)).reshape(x.shape) / 2e-5


@pytest.mark.only("jit")
def test_dead_and_repeated_features_under_vmap(xp):
    x, target = mixed_batch()[:5], normal(12, 3, seed=1)
    x[0, 3, 1] = np.nan
    found = xp(gradients, x)
    assert np.isfinite(np.stack(found)[:, 1:]).all()  # also at the root of 0, in the tied one
    error = 1e-7 if xp.double else 1e-4
    for at, live, idle in [(2, [0, 2], 1), (3, [1, 2], 0)]:
        expected = numeric_gradient(
            lambda x, live=live: np.sum(xc.whiten(x) * target[:, live], axis=(1, 2)), x[at][:, live]
        )
        close(found[0][at][:, live], expected, error)
        assert_array_equal(found[0][at][:, idle], 0)

        expected = numeric_gradient(
            lambda x: xc.centered_leverage(x) @ target[:, 0], x[at][:, live]
        )
        gradient = found[1][at].copy()
        if at == 2:  # the second column is twice the first, and moves with it
            gradient[:, 0] += 2 * gradient[:, 1]
        close(gradient[:, live], expected, error)


def test_rows_that_take_no_part_spoil_no_gradient(xp):
    def loss(x, weights, ridge):
        z = xc.whiten(x, weights=weights, ridge=ridge, nan_policy="omit")
        return (jax.numpy.nan_to_num(z) * normal(12, 3)).sum()

    x, weights = normal(4, 12, 3, seed=4), np.ones((4, 12))
    x[0, 0], weights[0, 0] = np.inf, 0
    x[1, 0, 1] = np.nan
    x[2] = np.nan
    weights[3, 0] = np.nan
    dx, dweights, dridge = xp(jax.grad(loss, (0, 1, 2)), x, weights, np.array(0.1))
    assert np.isfinite(dweights).all() and np.isfinite(dridge)
    assert not dx[:, 0].any() and not dx[2].any()
    for at in (0, 1, 3):
        expected = numeric_gradient(
            lambda x: np.sum(xc.whiten(x, ridge=0.1) * normal(12, 3)[1:], axis=(1, 2)), x[at, 1:]
        )
        close(dx[at, 1:], expected, 1e-7)


@pytest.mark.only("jax-float64")
def test_derivatives_without_jit(xp):
    x, along = mixed_batch(), np.zeros((6, 12, 3))
    along[0] = normal(12, 3)
    _, change = jax.jvp(xc.canonical_form, (xp.array(x),), (xp.array(along),))
    expected = (xc.canonical_form(x + 1e-6 * along) - xc.canonical_form(x - 1e-6 * along)) / 2e-6
    close(xp.host(change), expected, 1e-7)


def off_span_losses(x):
    new, groups = normal(4, 8, seed=1), np.arange(6) % 3
    fitted = xc.fit(x).whiten(new), xc.discriminant(x, groups, ridge=0).transform(new)
    return [(rows**2).sum() for rows in fitted]


@pytest.mark.only("jax-float64")
@pytest.mark.filterwarnings("ignore::xcanon.SaturatedWarning")
def test_rows_off_the_span_without_jit(xp):
    """Both discriminant axes have an infinite eigenvalue, and the loss treats them alike."""
    x, along = normal(6, 8), normal(6, 8, seed=2)
    _, change = jax.jvp(off_span_losses, (xp.array(x),), (xp.array(along),))
    after, before = (np.array(off_span_losses(x + t * along)) for t in (1e-5, -1e-5))
    np.testing.assert_allclose(change, (after - before) / 2e-5, rtol=1e-6)


@pytest.mark.only("jit")
def test_rows_off_the_span_under_vmap(xp):
    def loss(mixing, z):
        return (xc.fit(z @ mixing).whiten(normal(4, 3, seed=1)) ** 2).sum()

    z, mixing = normal(2, 12, 3), xp.stored(np.eye(3) + normal(3, 3, seed=2) / 4)
    z[1, :, 2] = 0
    gradient = jax.vmap(jax.grad(loss), (None, 0))
    expected = [
        numeric_gradient(lambda many, z=z: np.array([loss(one, z) for one in many]), mixing)
        for z in xp.stored(z)
    ]
    close(xp(gradient, mixing, z), expected, 1e-7 if xp.double else 1e-4)


def test_rows_with_missing_variables(xp):
    """The variables that are left span fewer directions, and those turn with the covariance."""
    rows = np.where(np.eye(4, 3) > 0, np.nan, NEW[0])

    def distances(root):
        known = xc.Whitener.from_moments(np.zeros(3), root.T @ root)
        return [xc.outliers(known, rows, nan_policy="marginalize").squared_mahalanobis]

    check_derivatives(distances, MIXING[0])


def test_principal_components_fitted_in_a_loop(xp):
    check_derivatives(
        lambda x: [xc.outliers(x, normal(2, 4, seed=1), n_components=2).residual_pvalue],
        normal(20, 4),
    )
