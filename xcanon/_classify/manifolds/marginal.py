"""Rows that lack some variables, against the manifolds as the other variables show them.

A missing variable is one more direction of every manifold. So the whitened row and each manifold's
axes lose their parts along those directions, and the row is regressed on what is left of the axes.
"""

from typing import NamedTuple

from ..._backend import Array, Backend, Tree
from ..._core.marginal import Directions, free_axes, in_incomplete_rows, missing_units, span_of
from ..._core.parts import Parts, difference, total
from ..._core.spans import off_axes
from ..._core.tolerances import ROUNDING, precision
from ..._inputs.new_rows import NewRows
from .nearest import first_least
from .prepared import Manifolds


class Terms(NamedTuple):
    """What the rules need of each row and manifold. All are ``(..., n, c)``."""

    off: Array  # the squared distance
    along: Array  # the squared distance from the centre of the prior to the nearest point
    dims: Array  # of the manifold in the observed variables, as floats
    log_det: Array  # what the missing variables add to that of the covariance


class _Observed(NamedTuple):
    """The manifolds in the observed variables of each of b rows."""

    missing: Array  # (b, 1, 1, p)
    whiten: Array | None  # (b, 1 or c, p, p)
    free: Array | None  # (b, 1 or c, p, q), the whitened directions of the missing variables
    log_det: Array | float  # (b, 1 or c), as in `Terms`
    axes: Directions | None = None  # (b, c, p, r)

    def whitened(self, be: Backend, gaps: Array) -> Array:
        """Differences ``(b, c, p)`` as whitened rows ``(b, c, 1, p)``, with 0 for missing ones."""
        y = be.xp.where(self.missing, 0.0, gaps[:, :, None, :])
        return y if self.whiten is None else y @ self.whiten

    def observed(self, be: Backend, z: Array) -> Array:
        """The part of whitened rows that the missing variables cannot change."""
        if self.free is None:
            return be.xp.where(self.missing, 0.0, z)
        return off_axes(off_axes(z, self.free), self.free)

    def split(self, be: Backend, z: Array) -> tuple[Array, Array]:
        """The coordinates of whitened rows on the axes, and their squared residuals ``(b, c)``."""
        z = self.observed(be, z)
        if self.axes is None:
            return z[..., :0], be.squares(z)[..., 0]
        along = z @ self.axes.basis
        return along, be.squares(z - along @ self.axes.basis.mT)[..., 0]


def _seen(be: Backend, missing: Array, manifolds: Manifolds) -> _Observed:
    axes, whiten = manifolds.axes, manifolds.whiten
    seen = _Observed(missing[:, None, :, :], None, None, 0.0)
    if whiten is not None:
        free, log_det = free_axes(be, missing_units(be, missing, axes)[:, None, :, :] @ whiten)
        seen = _Observed(seen.missing, whiten, free.basis, log_det)
    if axes.shape[-1] == 0:
        return seen
    # The axes have length 1, so a direction of which only rounding is left has been lost.
    least = precision(be, axes).eps ** 0.5
    return seen._replace(axes=span_of(be, seen.observed(be, axes.mT).mT, least))


def on_observed(
    rows: NewRows, manifolds: Manifolds, usual: Tree, rule: Tree, *more: Array, **options: bool
) -> Tree:
    """The `usual` results, with those of incomplete rows recomputed by one of the rules below."""
    if rows.missing is None:
        return usual
    (c, p, r), whiten = manifolds.axes.shape[-3:], manifolds.whiten
    cost = c * p * (r + 1) + (0 if whiten is None else whiten.shape[-3] * p * p)
    arrays = rows.missing, (rows.parts, *more), manifolds._replace(screen=None)
    return in_incomplete_rows(rows.be, usual, rule, *arrays, cost=cost, **options)


def terms(
    rows: NewRows, manifolds: Manifolds, usual: Terms, *, about_origin: bool = False
) -> Terms:
    """The `usual` terms, which may need broadcasting, with those of incomplete rows recomputed."""
    xp, off = rows.be.xp, usual.off
    usual = Terms(*(xp.astype(term, off.dtype) + xp.zeros_like(off) for term in usual))
    return on_observed(rows, manifolds, usual, _terms, about_origin=about_origin)


def _terms(
    be: Backend, missing: Array, rows: tuple[Parts], manifolds: Manifolds, *, about_origin: bool
) -> Terms:
    xp, seen = be.xp, _seen(be, missing, manifolds)
    gaps = difference(be, rows[0], manifolds.offsets)
    along, off = seen.split(be, seen.whitened(be, gaps))
    if about_origin:
        along, _ = seen.split(be, seen.whitened(be, total(rows[0])))
    zero = xp.zeros_like(off)
    dims = zero if seen.axes is None else xp.astype(seen.axes.rank(be), off.dtype)
    found = off, xp.sum(along * along, axis=(-2, -1)), dims, seen.log_det
    return Terms(*((term + zero)[:, None, :] for term in found))


def squared_distances(be: Backend, missing: Array, rows: Tree, manifolds: Manifolds) -> Array:
    return _terms(be, missing, rows, manifolds, about_origin=False).off


def nearest(
    be: Backend, missing: Array, rows: Tree, manifolds: Manifolds, *, likelihood: bool
) -> Array:
    xp, (rows, manifolds) = be.xp, be.stop_gradient((rows, manifolds))
    seen, eps = _seen(be, missing, manifolds), precision(be, manifolds.axes).eps
    z = seen.whitened(be, difference(be, rows[0], manifolds.offsets))
    scores, error = seen.split(be, z)[1], ROUNDING * eps * xp.sqrt(be.squares(z)[..., 0])
    rounding = error * (2 * xp.sqrt(scores) + error)
    if likelihood and manifolds.log_det is not None:
        scores = scores + manifolds.log_det + seen.log_det
        rounding = rounding + ROUNDING * eps * (xp.abs(manifolds.log_det) + xp.abs(seen.log_det))
    return first_least(be, scores, rounding)[:, None]


def nearest_points(be: Backend, missing: Array, rows: Tree, manifolds: Manifolds) -> Array:
    (x, labels), seen, points = rows, _seen(be, missing, manifolds), total(manifolds.offsets)
    if seen.axes is not None:
        along, _ = seen.split(be, seen.whitened(be, difference(be, x, manifolds.offsets)))
        coefficients = along @ (seen.axes.rotation @ seen.axes.inverse).mT
        points = points + (coefficients @ manifolds.directions)[:, :, 0, :]
    return be.take_rows(points, labels)
