"""The `Factorization` of a given covariance. It works on correlations, so units do not matter."""

import math
from typing import NamedTuple

from .._backend import Array, Backend, Tree, jit, tree_map
from .cholesky import cholesky
from .factor import factor
from .factorization import Factorization, of_full_rank, with_explicit_scale
from .jvp import factorization_jvp, inverse_root_jvp
from .location import Location
from .rank_revealing import rank_revealing_qr
from .relations import with_derivatives_off_span
from .row_span import RowSpan
from .sums import reciprocal, sum_of_squares
from .tolerances import HALF_PRECISION, ROUNDING, Tolerance, precision
from .triangular import Triangular


class Correlation(NamedTuple):
    matrix: Array  # (..., p, p), symmetric to rounding; the identity where `finite` is false
    deviations: Array  # (..., 1, p), the standard deviations; they have no derivative
    finite: Array  # (...)
    symmetric: Array  # (...)
    signed: Array  # (...): no variance is negative, and none of 0 has a covariance


@jit
def correlation(be: Backend, covariance: Array, *, tolerance: Tolerance) -> Correlation:
    """Take a covariance apart, and say what is wrong with it.

    On the host, a look at the flags costs less than the passes that it spares.
    """
    xp, on_host = be.xp, be.on_host(covariance)

    def surely_all(flags: Array) -> bool:
        return on_host and be.any(~flags) is False

    finite = symmetric = signed = be.full(covariance.shape[:-2], True)
    if not surely_all(entries := xp.isfinite(covariance)):
        finite = xp.all(entries, axis=(-2, -1))
        identity = be.eye(covariance.shape[-1], covariance.dtype)
        covariance = xp.where(finite[..., None, None], covariance, identity)
    variance = xp.linalg.diagonal(covariance)[..., None, :]
    varies = variance > 0
    deviations = be.stop_gradient(xp.sqrt(xp.where(varies, variance, 0.0)))
    scale = reciprocal(be, deviations, varies)
    matrix = covariance * scale * scale.mT
    if not surely_all(varies):
        signed = xp.all((varies & varies.mT) | (covariance == 0), axis=(-2, -1))
    if be.is_differentiated(matrix) or not (on_host and surely_all(covariance == covariance.mT)):
        allowed = _rounding(be, covariance, tolerance) ** 0.5
        symmetric = xp.all(xp.abs(matrix - matrix.mT) <= allowed, axis=(-2, -1))
        matrix = (matrix + matrix.mT) / 2
    return Correlation(matrix, deviations, finite, symmetric, signed)


def _rounding(be: Backend, matrix: Array, tolerance: Tolerance) -> float:
    return max(ROUNDING * precision(be, matrix).eps, *tolerance.stored)


def _is_half(tolerance: Tolerance) -> bool:
    return max(tolerance.stored) > HALF_PRECISION


def _as_it_stands(tolerance: Tolerance) -> Tolerance:
    """Half precision is so coarse that its rounding would cover most real eigenvalues."""
    return Tolerance(tolerance.rtol) if _is_half(tolerance) else tolerance


@jit
def factorize_definite(
    be: Backend, parts: Correlation, *, tolerance: Tolerance
) -> tuple[Factorization, Array]:
    """The Cholesky factor, and flags for the matrices that are definite beyond their rounding.

    The others get the factorisation of the identity.
    """
    xp, p = be.xp, parts.matrix.shape[-1]
    _, inverse = be.cholesky(be.stop_gradient(parts.matrix))
    rounding = _rounding(be, inverse, _as_it_stands(tolerance))
    definite = xp.sum(inverse * inverse, axis=(-2, -1)) * rounding < 1
    usable = definite[..., None, None]
    upper, inverse = cholesky(be, xp.where(usable, parts.matrix, be.eye(p, inverse.dtype)))
    return _from_cholesky(be, upper, inverse, xp.where(usable, parts.deviations, 1.0)), definite


def factorize_if_full_rank(
    be: Backend, parts: Correlation, tolerance: Tolerance
) -> Factorization | None:
    """The Cholesky factor, if `factorize_semidefinite` would surely keep every direction of all.

    A trace gets None, and so compiles only that route.
    """
    if be.is_traced(parts.matrix):
        return None
    found, doubtful = _if_full_rank(be, parts, tolerance=tolerance)
    return None if be.any(doubtful) else found


@jit
def _if_full_rank(be: Backend, parts: Correlation, *, tolerance: Tolerance) -> Tree:
    matrix = parts.matrix
    upper, inverse = cholesky(be, matrix)
    # These bound the largest eigenvalue, and one over the least.
    largest, reach = be.xp.sqrt(sum_of_squares(be, matrix)), sum_of_squares(be, inverse)
    doubtful = ~(largest * reach * _least_share(be, matrix, tolerance) < 1)
    return _from_cholesky(be, upper, inverse, parts.deviations), doubtful


def _from_cholesky(be: Backend, upper: Array, inverse: Array, deviations: Array) -> Factorization:
    *batch, _, p = upper.shape
    zero, count = be.xp.zeros_like(deviations), be.full((*batch, 1, 1), math.inf, upper.dtype)
    location = Location(zero, 1 / deviations, zero, count, zero + 1)
    root = Triangular(inverse, upper)
    return of_full_rank(be, Factorization(location, root, be.full(tuple(batch), p)))


def factorize_semidefinite(
    be: Backend, parts: Correlation, tolerance: Tolerance
) -> tuple[Factorization, Array]:
    """The factorisation at any rank, and flags for the matrices that are positive semidefinite.

    Its columns of z are the principal components, which is enough for distances; `made_stepwise`
    turns them to the variables. Differentiable at constant rank.
    """
    xp, varies = be.xp, parts.deviations > 0
    inverse, span, noise, semidefinite = be.custom_jvp(
        _by_eigenvalues, inverse_root_jvp, parts.matrix, tolerance=tolerance
    )
    inverse, root = xp.where(varies.mT, inverse, 0.0), inverse.mT @ parts.matrix
    length, scale = xp.astype(varies, root.dtype), 1 / xp.where(varies, parts.deviations, 1.0)
    zero, count = xp.zeros_like(scale), xp.full_like(noise, math.inf)
    rank = xp.count_nonzero(xp.any(span != 0, axis=-2), axis=-1)
    found = Factorization(
        Location(zero, scale, zero, count, length),
        Triangular(inverse, root, pivot_transform=inverse, scatter_root=root),
        rank,
        RowSpan(span, noise * length),
    )
    return found, semidefinite & parts.signed


def made_stepwise(be: Backend, found: Factorization, tolerance: Tolerance) -> Factorization:
    """A result of `factorize_semidefinite`, with a column of z for what each variable adds."""
    root = found.root.scatter_root
    noise = found.span.noise if _is_half(tolerance) else None
    stepwise = factorize_root(be, root, Tolerance(_least_share(be, root, tolerance) ** 0.5), noise)
    return stepwise.with_location(scale=stepwise.scale * found.scale)


def factorize_root(
    be: Backend, root: Array, tolerance: Tolerance, noise: Array | None = None
) -> Factorization:
    """The factorisation of the covariance ``root.mT @ root``, which is never formed.

    `noise` ``(..., 1, p)`` stands for `Tolerance.stored`, where each data set has its own.
    """
    xp, (*batch, m, p) = be.xp, root.shape
    root = xp.reshape(root, (math.prod(batch), m, p))
    if noise is None:
        found = factor(be, root, tolerance=tolerance, by_variable=True, centre=False)
    else:
        noise = be.stop_gradient(xp.reshape(noise, (math.prod(batch), 1, p)))
        found = be.custom_jvp(_with_noise, _with_noise_jvp, root, noise, rtol=tolerance.rtol)
    found = with_derivatives_off_span(be, with_explicit_scale(be, found), tolerance)
    found = found.with_location(count=be.full(found.count.shape, math.inf, root.dtype))
    return tree_map(lambda array: xp.reshape(array, (*batch, *array.shape[1:])), found)


@jit
def _with_noise(be: Backend, root: Array, noise: Array, *, rtol: float) -> Factorization:
    options = {"tolerance": Tolerance(rtol, noise), "by_variable": True, "centre": False}
    return rank_revealing_qr(be, root, None, None, **options)


def _with_noise_jvp(
    be: Backend, arrays: Tree, tangents: Tree, found: Factorization, *, rtol: float
) -> Factorization:
    rows, moves = (arrays[0], None, None), (tangents[0], None, None)
    return factorization_jvp(
        be, rows, moves, found, tolerance=Tolerance(rtol), by_variable=True, centre=False
    )


def _least_share(be: Backend, matrix: Array, tolerance: Tolerance) -> float:
    """An eigenvalue under this share of the largest counts as zero."""
    return max(2 * _rounding(be, matrix, _as_it_stands(tolerance)), tolerance.rtol**2)


@jit
def _by_eigenvalues(be: Backend, matrix: Array, *, tolerance: Tolerance) -> Tree:
    xp = be.xp
    values, vectors = be.eigh(matrix)
    least = _least_share(be, matrix, tolerance) * values[..., None, -1:]
    if _is_half(tolerance):
        # Only a negative eigenvalue shows that rounding has moved those that were 0. Independent
        # errors move them by less than eps times the length of the longest row.
        lowest = values[..., None, :1]
        longest = xp.sqrt(xp.max(be.squares(matrix), axis=-1))[..., None, None]
        moved = xp.maximum(max(tolerance.stored) * longest, -2 * lowest)
        least = xp.where(lowest < -least, xp.maximum(least, moved), least)
    kept = values[..., None, :] > least
    inverse = vectors * reciprocal(be, xp.sqrt(xp.abs(values[..., None, :])), kept)
    semidefinite = values[..., 0] >= -(_rounding(be, matrix, tolerance) ** 0.5) * values[..., -1]
    # A matrix knows its span only to the square root of its own rounding.
    return inverse, xp.where(kept, vectors, 0.0), xp.sqrt(xp.abs(least)), semidefinite
