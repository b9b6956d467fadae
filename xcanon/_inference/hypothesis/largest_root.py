"""The exact law of Roy's largest root under normal errors, computed on the host in float64.

With p responses, q degrees of freedom for the hypothesis and v for the error, the
``s = min(p, q)`` squared canonical correlations have a joint density proportional to
``∏ w(x_i) ∏ |x_i - x_j|``, where w is the density of ``Beta((α + 1) / 2, (β + 1) / 2)``,
``α = |p - q|`` and ``β = v - p``. By de Bruijn's identity, the chance that all are under θ is
``sqrt(det A(θ) / det A(1))`` (Chiani 2016). Here ``A(θ)[i, j]`` is the integral of
``sign(y - x) f_i(x) f_j(y)`` over x and y under θ, and the f span w times the polynomials of
degree under s. For odd s, A is bordered by the integrals of the f.

Powers of x would make A ill-conditioned. So let ``φ_i = w(x) x (1 - x) P_i(x)``, with P the
Jacobi polynomials that make the φ orthonormal in ``t = logit x``, and take for f the function
``φ_0`` and the derivatives in t of ``φ_0, ..., φ_(s-2)``. Then ``A(1) - A(θ)`` has a closed form
that is free of cancellation, and so a far tail keeps its digits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backend import HOST, Array, Backend, backend_of
from ..._core.special.on_host import call_on_vectors
from ..._core.special.tails import beta_log_tail

_SMALL = 1e-5
"""Smaller tails come from two terms of the determinant's series, and others from its value."""

_PANELS, _NODES = 128, 8
"""Many roots of one law are interpolated in their logarithm, in panels of so many nodes."""


def largest_root_log_tail(be: Backend, root: Array, p: Array, q: Array, v: Array) -> Array:
    """``log P(largest root of inv(E) @ H > root)``. NaN unless ``v >= p >= 1`` and ``q >= 1``."""
    if be is not HOST and backend_of(p) is HOST and np.size(p) == 1:  # they need not travel
        shared = np.array([p, q, v], float).ravel()
        return call_on_vectors(be, partial(_of_one_law, shared), root)
    return call_on_vectors(be, _of_any_laws, root, *map(be.asarray, (p, q, v)))


def _of_any_laws(root: Array, *dimensions: Array) -> Array:
    if len(root) > _PANELS and all(own.min() == own.max() for own in dimensions):
        return _of_one_law([own[0] for own in dimensions], root)
    return _log_tail(root, *dimensions)


def _of_one_law(dimensions: Array, root: Array) -> Array:
    def exact(root: Array) -> Array:
        return _log_tail(*np.broadcast_arrays(root, *dimensions))

    if len(root) < 4 * _PANELS * _NODES:
        return exact(root)
    result = np.minimum(_interpolated(lambda t: exact(np.exp(t)), np.log(root)), 0)
    left = np.flatnonzero(np.isnan(result))
    result[left] = exact(root[left])
    return result


def _interpolated(function: Callable[[Array], Array], t: Array) -> Array:
    """``function(t)`` by a polynomial on each panel, or NaN where that is not accurate.

    The nodes are Chebyshev's, so the error is largest at a panel's ends, where it is checked.
    """
    finite = np.isfinite(t)
    low, high = t.min(where=finite, initial=np.inf), t.max(where=finite, initial=-np.inf)
    if not low < high:
        return np.full_like(t, np.nan)
    width = (high - low) / (_PANELS - 1)
    nodes = np.r_[np.polynomial.chebyshev.chebpts1(_NODES), -1, 1] / 2
    points = low + width * (nodes[:, None] + np.arange(_PANELS))
    values, powers = function(points.ravel()).reshape(points.shape), np.vander(nodes, _NODES)
    table = np.linalg.solve(powers[:-2], values[:-2])
    accurate = np.abs(powers[-2:] @ table - values[-2:]) < 1e-12 * (1 - values[-2:])
    table[:, ~accurate.all(axis=0)] = np.nan
    place = (t - low) / width
    panel = np.rint(place)
    place -= panel  # NaN where t is not finite
    panel = panel.astype(int)
    result = np.zeros_like(t)
    for coefficients in table:
        result *= place
        result += coefficients.take(panel, mode="clip")
    return result


def _log_tail(root: Array, p: Array, q: Array, v: Array) -> Array:
    counts = np.minimum(p, q)
    valid = (counts >= 1) & (v >= p) & ~np.isnan(root)
    result = np.where(valid, np.where(root > 0, -np.inf, 0.0), np.nan)
    valid &= (root > 0) & (root < np.inf)
    for s in np.unique(counts[valid]).astype(int).tolist():
        chosen = np.flatnonzero(valid & (counts == s))
        for at in np.array_split(chosen, min(1 + len(chosen) * s * s // 2**18, len(chosen))):
            result[at] = _log_tail_of(s, root[at], np.abs(p[at] - q[at]), v[at] - p[at])
    return result


def _log_tail_of(s: int, root: Array, alpha: Array, beta: Array) -> Array:
    from scipy.special import betaln

    x, rest = root / (1 + root), 1 / (1 + root)
    a, b = (alpha + 1) / 2, (beta + 1) / 2
    log_single = beta_log_tail(HOST, x, a, b, rest=rest)
    if s == 1:
        return log_single
    jacobi = _jacobi(s, x, alpha[:, None], beta[:, None])
    log_norm = betaln(2 * a, 2 * b) / 2
    log_phi = jacobi.log_scale - a * np.log1p(1 / root) - b * np.log1p(root) - log_norm
    log_mass = betaln(a, b) - log_norm  # the integral of φ_0

    # What vanishes in the far tail is held over exp(log_scale), and a product over its square.
    log_scale = np.maximum(log_phi, log_single)
    factor = np.exp(log_phi - log_scale)[:, None]
    jacobi = jacobi._replace(values=jacobi.values * factor, slopes=jacobi.slopes * factor)
    first = np.exp(beta_log_tail(HOST, x, 2 * a, 2 * b, rest=rest) - 2 * log_scale)
    gram = _gram_above(jacobi, first, alpha + beta)
    single, scale = np.exp(log_single - log_scale), np.exp(log_scale)[:, None, None]

    # Upper triangles of A(1), and of the parts of A(1) - A(θ) with one or both points above θ.
    whole, one, both = np.zeros((3, len(x), s + s % 2, s + s % 2))
    phi, c, mass = jacobi.values[:, :-1], jacobi.coupling, np.exp(log_mass)
    i = np.arange(1, s - 1)
    whole[:, 0, 1], whole[:, i, i + 1] = -2 / mass, 2 * c[:, i]
    one[:, 0, 1:s] = -phi
    if s % 2:
        whole[:, 0, s], one[:, 0, s], one[:, 1:s, s] = 1, single, -phi
    both[:, 0, 1:s] = phi * single[:, None] - 2 * gram[:, 0, :-1] / mass[:, None]
    both[:, 1:s, 1:s] = gram[:, :-1, 1:] * -c[:, None, 1:]
    both[:, 1:s, 2:s] += gram[:, :-1, :-2] * c[:, None, 1:-1]
    lost = one + scale * both
    ratio = np.linalg.solve(whole - whole.mT, lost - lost.mT)

    # The tail is 1 - sqrt(det(I - scale * ratio)).
    half = np.trace(ratio, axis1=1, axis2=2) / 2
    series = half - scale[:, 0, 0] * (half**2 / 2 - np.sum(ratio * ratio.mT, axis=(1, 2)) / 4)
    below = np.sqrt(np.abs(np.linalg.det(np.eye(s + s % 2) - scale * ratio)))
    return np.where(below > 1 - _SMALL, log_scale + np.log(series), np.log1p(-below))


class _Jacobi(NamedTuple):
    """The first s orthonormal polynomials for the weight ``x**α * (1 - x)**β``, at one x each."""

    values: Array  # (·, s): P_i / P_0, over exp(log_scale)
    slopes: Array  # (·, s): their derivatives in x, on the same scale
    log_scale: Array
    coupling: Array  # (·, s): c, where the derivative of φ_i in t is c_i φ_(i-1) - c_(i+1) φ_(i+1)


def _jacobi(s: int, x: Array, alpha: Array, beta: Array) -> _Jacobi:
    i, total = np.arange(s), alpha + beta
    h = 2 * i + total
    # The three-term recurrence: x P_i = a_(i+1) P_(i+1) + b_i P_i + a_i P_(i-1).
    a = np.sqrt(i * (i + alpha) * (i + beta) * (i + total) / ((h - 1) * h * h * (h + 1)))
    b = (2 * i * (i + total + 1) + (alpha + 1) * total) / (h * (h + 2))
    a[:, :1], b[:, :1] = 0, (alpha + 1) / (total + 2)
    both, log_scale = np.zeros((2, len(x), s)), np.zeros_like(x)
    both[0, :, 0] = 1
    for j in range(s - 1):
        new = (x - b[:, j]) * both[:, :, j] - a[:, j] * both[:, :, j - 1]
        new[1] += both[0, :, j]
        both[:, :, j + 1] = new / a[:, j + 1]
        growth = np.maximum(np.abs(both[0, :, j + 1]), 1)
        both /= growth[:, None]
        log_scale += np.log(growth)
    return _Jacobi(both[0], both[1], log_scale, a * h / 2)


def _gram_above(jacobi: _Jacobi, first: Array, total: Array) -> Array:
    """The integrals of ``φ_i φ_j`` above θ, given the `first`; all but the very last.

    Off the diagonal they follow from Jacobi's differential equation, and on it from the
    derivative of ``φ_i φ_(i+1)``.
    """
    phi, slopes, _, c = jacobi
    i = np.arange(phi.shape[1])
    eigenvalues = (i * (i + total[:, None] + 1))[:, :, None]
    wronskian = slopes[:, :, None] * phi[:, None, :]
    gram = (wronskian - wronskian.mT) / (eigenvalues - eigenvalues.mT + np.eye(len(i)))
    gram[:, 0, 0] = first
    for j in i[:-2]:
        step = phi[:, j] * phi[:, j + 1] + c[:, j] * gram[:, j - 1, j + 1]
        step -= c[:, j + 2] * gram[:, j, j + 2]
        gram[:, j + 1, j + 1] = gram[:, j, j] + step / c[:, j + 1]
    return gram
