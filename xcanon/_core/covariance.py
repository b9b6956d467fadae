"""Maps that whiten a given covariance matrix. They work on correlations, so units do not matter."""

from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit
from .distances import distances
from .factorization import reciprocal
from .jvp import cholesky_jvp, inverse_root_jvp
from .tolerances import ROUNDING, Tolerance, precision


def _plain_cholesky(be: Backend, gram: Array) -> Tree:
    return be.cholesky(gram)


def cholesky(be: Backend, gram: Array) -> tuple[Array, Array]:
    """Differentiable R and inverse of R, with ``R.mT @ R = gram``; not finite on failure."""
    return be.custom_jvp(_plain_cholesky, cholesky_jvp, gram)


class Correlation(NamedTuple):
    matrix: Array  # (..., p, p), symmetric; the identity where `finite` is false
    spread: Array  # (..., 1, p), standard deviations
    finite: Array  # (...)
    symmetric: Array  # (...)
    signed: Array  # (...): no variance is negative, and none of 0 has a covariance


@jit
def correlation(be: Backend, covariance: Array, *, tolerance: Tolerance) -> Correlation:
    """Take a covariance apart, and say what is wrong with it."""
    xp = be.xp
    finite = xp.all(xp.isfinite(covariance), axis=(-2, -1))
    identity = be.eye(covariance.shape[-1], covariance.dtype)
    covariance = xp.where(finite[..., None, None], covariance, identity)
    variance = xp.linalg.diagonal(covariance)[..., None, :]
    live = variance > 0
    spread = be.stop_gradient(xp.sqrt(xp.where(live, variance, 0.0)))
    scale = reciprocal(be, spread, live)
    matrix = covariance * scale * scale.mT
    allowed = _rounding(be, covariance, tolerance) ** 0.5
    symmetric = xp.all(xp.abs(matrix - matrix.mT) <= allowed, axis=(-2, -1))
    signed = xp.all((live & live.mT) | (covariance == 0), axis=(-2, -1))
    return Correlation((matrix + matrix.mT) / 2, spread, finite, symmetric, signed)


def _rounding(be: Backend, matrix: Array, tolerance: Tolerance) -> float:
    return max(ROUNDING * precision(be, matrix).eps, *tolerance.stored)


class Root(NamedTuple):
    """``root.mT @ root`` is the covariance, and ``rows @ inverse`` whitens."""

    root: Array
    inverse: Array
    log_det: Array
    definite: Array  # (...); where false, the rest is that of the identity


@jit
def definite_root(be: Backend, parts: Correlation, *, tolerance: Tolerance) -> Root:
    """Factor a covariance that should be positive definite by more than its rounding."""
    xp, p = be.xp, parts.matrix.shape[-1]
    _, trial = be.cholesky(be.stop_gradient(parts.matrix))
    definite = xp.sum(trial * trial, axis=(-2, -1)) * _rounding(be, trial, tolerance) < 1
    usable = definite[..., None, None]
    upper, inverse = cholesky(be, xp.where(usable, parts.matrix, be.eye(p, trial.dtype)))
    spread = xp.where(usable, parts.spread, 1.0)
    root = upper * spread
    log_det = 2 * xp.sum(xp.log(xp.linalg.diagonal(root)), axis=-1)
    return Root(root, inverse / spread.mT, log_det, definite)


class SingularRoot(NamedTuple):
    """For rows already divided by the standard deviations."""

    inverse: Array  # (..., p, p), whitens the part inside the span
    null: Array  # (..., p, p), orthonormal basis of the dropped directions, or zeros
    cut: Array  # (...), the variance under which a direction is dropped
    semidefinite: Array  # (...)


def singular_root(be: Backend, matrix: Array, tolerance: Tolerance) -> SingularRoot:
    """Factor a correlation matrix of any rank. Differentiable at constant rank."""
    return SingularRoot(
        *be.custom_jvp(_by_eigenvalues, inverse_root_jvp, matrix, tolerance=tolerance)
    )


@jit
def _by_eigenvalues(be: Backend, matrix: Array, *, tolerance: Tolerance) -> Tree:
    xp = be.xp
    values, vectors = be.eigh(matrix)
    rounding = _rounding(be, matrix, tolerance)
    cut = max(2 * rounding, tolerance.rtol**2) * values[..., -1]
    kept = (values > cut[..., None])[..., None, :]
    inverse = vectors * reciprocal(be, xp.sqrt(xp.abs(values[..., None, :])), kept)
    semidefinite = values[..., 0] >= -(rounding**0.5) * values[..., -1]
    return inverse, xp.where(kept, 0.0, vectors), cut, semidefinite


class Side(NamedTuple):
    """Rows on one side of a table of distances. Each field is ``(b, ·, p)``."""

    rows: Array
    standard: Array  # less a common centre, over the standard deviations
    rounding: Array  # of the rows


def differences_leave_span(
    be: Backend, left: Side, right: Side, squares: Array, spread: Array, null: Array, cut: Array
) -> Array:
    """Flags ``(b, n, m)`` for the pairs that differ in a direction of no variance.

    `squares` holds their squared distances within the span; `null` and `cut` are those of a
    `SingularRoot`.
    """
    xp, live = be.xp, spread > 0
    # Rounding in the covariance turns its span a little, which shows over a long difference.
    allowed = cut[:, None, None] * (32 + squares)
    per_spread, eps = reciprocal(be, spread, live), precision(be, spread).eps
    first, second = (
        be.squares(side.rounding * per_spread + ROUNDING * eps * xp.abs(side.standard))
        for side in (left, right)
    )
    outside = distances(be, left.standard @ null, right.standard @ null, None)
    apart = outside > allowed + first[:, :, None] + second[:, None, :]

    # A variable of no variance has no scale, so only its own rounding can excuse a difference.
    def compare_one(state: Tree) -> Tree:
        waiting, apart = state
        at = xp.argmax(xp.astype(waiting, xp.int8), axis=-1, keepdims=True)
        a, b, slack_a, slack_b, wanted = (
            xp.take_along_axis(array, at, axis=-1)
            for array in (left.rows, right.rows, left.rounding, right.rounding, waiting)
        )
        differs = wanted & (xp.abs(a - b.mT) > slack_a + slack_b.mT)
        return waiting & (be.arange(live.shape[-1]) != at), apart | differs

    return be.loop_while(lambda state: state[0], compare_one, (~live, apart))[1]
