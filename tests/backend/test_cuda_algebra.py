"""The CUDA kernels for stacks of small matrices, against their twins and LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.budget import counted
from tests.support.geometry import normal
from xcanon._backend import backend_of

pytestmark = pytest.mark.only("cupy")

SIZES = [1, 2, 4, 7, 16, 19, 33, 64]


def by_backend(name):
    return lambda stack: getattr(backend_of(stack), name)(stack)


def stack_size(p):
    """Enough matrices for a second block with spare teams, and for each hard case."""
    return max(64 // max(p, 4) + 1, 5)


@pytest.mark.parametrize("p", SIZES)
def test_cholesky_and_the_inverse_match_their_twins(xp, order, portable, p):
    rows, units = normal(stack_size(p), 4 * p, p), np.geomspace(1e-6, 1e6, p)
    gram = xp.stored(rows.mT @ rows / p * units * units[:, None])
    gram[0, -1, -1] = -1
    upper, inverse = xp(by_backend("cholesky"), gram)
    twin = portable(by_backend("cholesky"), gram)
    assert not np.isfinite(inverse[0]).all()
    assert_allclose((upper / units)[1:], (twin[0] / units)[1:], atol=xp.floor)
    for found in inverse, xp(by_backend("invert_upper"), upper):
        assert_array_equal(found[1:], np.triu(found[1:]))
        assert_allclose((found.mT * units)[1:], (twin[1].mT * units)[1:], atol=xp.floor)


@pytest.mark.parametrize(
    "shape", [(1, 1), (7, 3), (5, 40), (6, 6), (700, 9), (40, 32), (63, 70), (130, 64)], ids=str
)
def test_qr_matches_lapack(xp, order, shape):
    matrix = xp.stored(normal(stack_size(min(shape)), *shape))
    matrix[0, :, 0] = 0
    matrix[1, :, -1] *= 2.0 ** (-600 if xp.double else -100)
    matrix[2, :, 0] *= 2.0 ** (600 if xp.double else 100)
    found, expected = xp(by_backend("qr_r"), matrix), np.linalg.qr(matrix[1:], mode="r")
    scale = abs(expected).max(axis=1, keepdims=True)
    assert_array_equal(found, np.triu(found))
    assert_allclose(abs(found[1:]) / scale, abs(expected) / scale, atol=xp.floor)
    gram = matrix[0].T @ matrix[0]
    assert_allclose(found[0].T @ found[0], gram, atol=16 * xp.eps * gram.max())


def hard_matrices(xp, n, p):
    """Zero, of rank one, graded, tiny, and then ordinary; and the size of each."""
    matrix = normal(stack_size(p), n, p)
    matrix[0], matrix[1] = 0, 1
    matrix[2] *= np.geomspace(1, xp.eps, p)
    sizes = np.ones((len(matrix), 1, 1))
    sizes[3] = 2.0 ** (-600 if xp.double else -100)
    return xp.stored(matrix), sizes


@pytest.mark.parametrize("shape", [(p, p) for p in SIZES] + [(90, 5), (5, 30), (3, 70)], ids=str)
def test_the_svd_matches_lapack(xp, order, shape):
    matrix, sizes = hard_matrices(xp, *shape)
    expected = np.linalg.svdvals(matrix)
    bound = 32 * xp.eps * expected[:, :1]
    values, vectors = xp(by_backend("svd"), matrix * sizes)
    for found in values, xp(by_backend("singular_values"), matrix * sizes):
        assert np.all(abs(found / sizes[:, 0] - expected) <= bound)
    assert_allclose(vectors.mT @ vectors - np.eye(min(shape)), 0, atol=32 * xp.eps)
    images = matrix @ vectors
    error = images.mT @ images - expected[:, None] ** 2 * np.eye(min(shape))
    assert np.all(abs(error).max(axis=1) <= bound * expected[:, :1])


@pytest.mark.parametrize("p", SIZES)
def test_eigh_matches_lapack(xp, order, p):
    matrix, sizes = hard_matrices(xp, p, p)
    matrix[:3] = matrix[:3].mT @ matrix[:3]
    matrix = xp.stored(matrix + matrix.mT)
    expected = np.linalg.eigvalsh(matrix)
    bound = 32 * xp.eps * abs(expected).max(axis=1, keepdims=True)
    values, vectors = xp(by_backend("eigh"), np.tril(matrix) * sizes)
    assert np.all(abs(values / sizes[:, 0] - expected) <= bound)
    assert_allclose(vectors.mT @ vectors - np.eye(p), 0, atol=32 * xp.eps)
    assert np.all(abs(matrix @ vectors - vectors * expected[:, None]).max(axis=1) <= bound)


@pytest.mark.parametrize("name", ["cholesky", "invert_upper", "qr_r", "svd", "eigh"])
def test_any_view_takes_one_launch_and_gives_the_bits_of_a_matrix_alone(xp, name):
    rows = normal(12, 20, 6)
    stack = xp.array((rows.mT @ rows).reshape(3, 4, 6, 6))
    stack[0, 0] = np.nan
    view = stack.transpose(1, 0, 3, 2)[::-1, :, 1:, 1:]
    call = by_backend(name)
    found, alone = call(view), call(view[3, 1].copy())
    for ours, expected in zip(*(r if isinstance(r, tuple) else [r] for r in (found, alone))):  # noqa: B905
        assert_array_equal(xp.host(ours[3, 1]), xp.host(expected))
    assert counted(lambda: call(view))[:2] == (1, 0)
