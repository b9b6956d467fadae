"""A covariance in half precision keeps the directions that it has, and gains none."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.geometry import normal

pytestmark = pytest.mark.only(
    *[f"{name}-float32" for name in ("numpy", "torch", "cupy", "jax", "jit")]
)  # the Array API has no half precision


def halved(xp, matrix):
    """In bfloat16 where the library has it, and else in float16."""
    if xp.name in ("numpy", "cupy"):
        return xp.send(matrix.astype("f2"))
    return xp.array(matrix).astype("bfloat16") if xp.is_jax else xp.array(matrix).bfloat16()


def run(xp, function, covariance, rows):
    arguments = halved(xp, covariance), xp.array(rows)
    if xp.traced:
        function = pytest.importorskip("jax").jit(function)
    return xp.host(function(*arguments))


def by_each_route(covariance, rows):
    zero = 0 * rows[:1]
    fitted = xc.Whitener.from_moments(zero[0], covariance)
    classifier = xc.PopulationClassifier(zero, covariance=covariance)
    return (
        fitted.rank,
        (fitted.whiten(rows) ** 2).sum(-1),
        xc.pairwise_mahalanobis(zero, rows, covariance=covariance, squared=True)[0],
        classifier.squared_distances(rows)[:, 0],
    )


@pytest.mark.jit_sample("float32")
def test_a_definite_matrix_keeps_its_rank(xp):
    covariance, rows = 0.9375 + 0.0625 * np.eye(128), normal(3, 128)
    rank, *distances = run(xp, by_each_route, covariance, rows)
    assert rank == 128
    for found in distances:
        assert_close(found, (np.linalg.solve(covariance, rows.T).T * rows).sum(1), rtol=1e-3)


def rank_and_span(covariance, rows):
    fitted = xc.Whitener.from_moments(0 * rows[0], covariance)
    return fitted.rank, fitted.off_span(rows), fitted.whiten(rows)


def test_a_singular_matrix_loses_only_its_rounding(xp):
    """One direction is a hundred times the others, and the third variable adds nothing."""
    root = np.r_[np.ones((1, 128)), normal(19, 128) / 10]
    root[:, 2] = 0.3 * root[:, 0] + 0.7 * root[:, 1]
    scores = normal(2, 20, seed=1)
    rows = np.r_[scores @ root, 3 * normal(1, 128, seed=2)]
    rank, off, z = run(xp, rank_and_span, root.T @ root, rows)
    assert rank == 20 and off.tolist() == [False, False, True]
    assert not z[:, 2].any()
    assert_close((z[:2] ** 2).sum(1), (scores**2).sum(1), rtol=0.05)


def test_an_exact_repeat_costs_one_direction(xp):
    order = np.r_[:127, 0]
    covariance = (0.9375 + 0.0625 * np.eye(127))[order][:, order]
    rows = normal(3, 128)
    rows[:2, -1] = rows[:2, 0]
    rows[2, -1] = rows[2, 0] + 1
    rank, off, _ = run(xp, rank_and_span, covariance, rows)
    assert rank == 127 and off.tolist() == [False, False, True]


@pytest.mark.only("jit-float32")
def test_gradient_of_the_log_determinant(xp):
    jax, covariance = pytest.importorskip("jax"), 0.5 + 0.5 * np.eye(4)
    gradient = jax.jit(jax.grad(lambda c: xc.Whitener.from_moments(np.zeros(4), c).log_det))
    found = gradient(halved(xp, covariance)).astype("float32")
    assert_close(xp.host(found), np.linalg.inv(covariance), rtol=2**-7)
