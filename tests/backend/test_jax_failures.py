"""What would be an error outside a trace gives a gradient of NaN inside one, and never of 0."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.only("jit-float32")

X, NEW = normal(3, 8, 2), normal(3, 4, 2, seed=1)
CODES, ONES, IDENTITY = np.arange(8) % 2, np.ones((3, 8)), np.tile(np.eye(2), (3, 1, 1))


def spoilt(array, value=np.nan):
    """With one bad entry, in the second data set."""
    array = array.copy()
    array[(1,) * array.ndim] = value
    return array


def known(covariance):
    return xc.Whitener.from_moments(np.zeros(2), covariance)


def running(x):
    return xc.Moments.empty(2, batch=(3,), like=x).update(x).fit()


FAILURES = {
    # Each is a function, the argument to differentiate, and a good and a bad second argument.
    "NaN in the data": (lambda a, b: xc.whiten(a + b), X, 0 * X, spoilt(0 * X)),
    "NaN beside the weights": (lambda w, x: xc.whiten(x, weights=w), ONES, X, spoilt(X)),
    "a negative weight": (
        lambda x, w: xc.fit(x, weights=w, nan_policy="propagate").log_det,
        *(X, ONES, spoilt(ONES, -1)),
    ),
    "rows scored against a failed fit": (lambda new, x: running(x).whiten(new), NEW, X, spoilt(X)),
    "NaN in new rows": (lambda c, new: known(c).whiten(new), IDENTITY, NEW, spoilt(NEW)),
    "an indefinite covariance": (
        lambda means, c: xc.PopulationClassifier(means, covariance=c).squared_distances(NEW),
        *(X[:, :2], IDENTITY, spoilt(IDENTITY, -1)),
    ),
    "a code out of range": (
        lambda x, codes: xc.center(x, codes, n_groups=2),
        *(X, np.tile(CODES, (3, 1)), spoilt(np.tile(CODES, (3, 1)), 2)),
    ),
}


def loss_of(function):
    """A linear loss, through which no NaN comes back by itself."""

    def loss(*arguments):
        result = function(*arguments)
        return (result * normal(*result.shape, seed=2).astype(result.dtype)).sum()

    return loss


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_gives_nan_in_its_own_gradient_only(xp, name):
    function, moving, good, bad = FAILURES[name]
    moving, good, bad = map(xp.array, (moving, good, bad))
    with pytest.raises(ValueError, match="`"):
        function(moving, bad)
    step = jax.jit(jax.value_and_grad(loss_of(function)))
    (value, gradient), expected = step(moving, bad), np.asarray(step(moving, good)[1])
    assert np.isnan(value) and np.isnan(gradient[1]).any() and np.isfinite(expected).all()
    assert_close(np.asarray(gradient)[::2], expected[::2], atol=1e-5)


@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_what_the_policy_passes_over_has_a_gradient_of_zero(xp, policy):
    def scores(x, new):
        return xc.fit(x, nan_policy=policy).whiten(new)

    x = X.copy()
    x[1] = np.nan
    gradients = jax.jit(jax.grad(loss_of(scores), (0, 1)))(xp.array(x), xp.array(NEW))
    for gradient in map(np.asarray, gradients):
        assert (gradient[1] == 0).all() and np.isfinite(gradient).all() and gradient[0].any()


def test_a_shared_parameter_sees_it_under_vmap_and_past_an_inner_jit(xp):
    def loss(mixing, x):
        return jax.vmap(lambda x: jax.jit(xc.fit)(x + mixing).mean.sum())(x).sum()

    step = jax.jit(jax.grad(loss))
    assert np.isnan(step(xp.array([0.0, 0.0]), xp.array(spoilt(X)))).all()
    assert_close(step(xp.array([0.0, 0.0]), xp.array(X)), [3, 3], atol=1e-5)


def test_forward_mode(xp):
    slope = jax.jit(lambda x: jax.jvp(xc.whiten, (x,), (xp.array(X[::-1]),))[1])
    found = np.asarray(slope(xp.array(spoilt(X))))
    assert np.isnan(found[1]).all() and np.isfinite(found[::2]).all()
