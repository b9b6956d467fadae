"""A fit, made of parts: a location, a root of the scatter, and the span of the rows.

The location takes rows x to centred rows y. S is the matrix of sums of squares and products of y,
and the root takes y to coordinates z in which S is I. Arrays have batch axes before the shapes
given here. The functions that fit take one batch axis; those here take any that broadcast.
"""

import math
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from .._backend import Array, Backend, jit
from .location import Location, unscaled
from .row_span import RowSpan, off_span
from .sums import reciprocal
from .triangular import Triangular

Root: TypeAlias = Any
"""A `Triangular` or a `LowRankPlusDiagonal`, which have the same methods.

A batch of pooled covariances that needs both has a `MixedRoot`.
"""


class _Parts(NamedTuple):
    location: Location
    root: Root
    rank: Array  # (); -1 for a data set that is not finite
    span: RowSpan = RowSpan()
    shrinkage: Array | None = None  # (): Ledoit and Wolf's share, if it shrank the correlations


def _field_of_a_part(path: str) -> Array:
    return property(attrgetter(path))  # reading it costs no Python call


class Factorization(_Parts):
    """What every fit holds. With a span and a stepwise root, it serves any rows.

    If the count is inf, the moments are known exactly and S is their covariance.
    """

    __slots__ = ()

    shift = _field_of_a_part("location.shift")
    scale = _field_of_a_part("location.scale")
    mean = _field_of_a_part("location.mean")
    count = _field_of_a_part("location.count")
    length = _field_of_a_part("location.length")
    # Only a root that `is_dense` has these two, and `whitening` and `coloring`.
    transform = _field_of_a_part("root.transform")
    loadings = _field_of_a_part("root.loadings")

    def with_location(self, **fields: Array) -> "Factorization":
        """The same, with these fields of the location replaced."""
        return self._replace(location=self.location._replace(**fields))

    def with_root(self, **fields: Array) -> "Factorization":
        """The same, with these fields of the root replaced."""
        return self._replace(root=self.root._replace(**fields))

    def df(self, be: Backend) -> Array:
        """The divisor ``(1, 1)`` that turns S into the covariance."""
        return self.location.df(be)

    def coordinates(self, be: Backend, x: Array) -> Array:
        """The rows z of `x`. Their squared lengths are the centred leverages."""
        return self.root.whiten(be, x, self.location)

    def leverage(self, be: Backend, x: Array) -> Array:
        """The squared lengths ``(n,)`` of the `coordinates`."""
        return self.root.leverage(be, x, self.location)

    def whiten(self, be: Backend, x: Array) -> Array:
        """The rows of `x` in p coordinates where the mean is 0 and the covariance is I."""
        return self.root.place(self.root.whiten(be, x, self.location, be.xp.sqrt(self.df(be))))

    def whiten_differences(self, be: Backend, gaps: Array) -> Array:
        """Differences of rows, in coordinates where the covariance is I."""
        return self.root.whiten_differences(be, gaps, self.location)

    def unwhiten(self, be: Backend, whitened: Array) -> Array:
        """The rows in the span that `whiten` takes to these."""
        return self.root.unwhiten(be, whitened, self.location, be.xp.sqrt(self.df(be)))

    def log_det(self, be: Backend) -> Array:
        """The log determinant ``()`` of the covariance; -inf if that is singular."""
        xp, full = be.xp, self.rank == self.mean.shape[-1]
        diagonal = xp.where(full[..., None, None], self.root.diagonal(be), 1.0)
        logs = 2 * xp.log(diagonal) - xp.log(self.df(be))
        logs = logs if self.scale is None else logs - 2 * xp.log(self.scale)
        return xp.where(full, xp.sum(logs, axis=(-2, -1)), -math.inf)

    def off_span(
        self, be: Backend, x: Array, leverage: Array, stored: Array | None = None
    ) -> Array:
        """Flags ``(n,)`` for the rows of `x` that break a linear relation of the fitted rows.

        `leverage` holds the squared lengths of their `coordinates`, and `stored` the rounding
        that their entries had when they arrived. At full rank there is nothing to compute.
        """
        arrays = be.stop_gradient((x, self.location, self.span, self.rank, leverage, stored))
        singular = self.rank < x.shape[-1]
        return be.if_any(singular, be.full(leverage.shape, False), off_span, *arrays)

    def with_count(self, be: Backend, count: Array) -> "Factorization":
        """The same covariance as that of `count` rows, if it was exact."""
        location = self.location._replace(count=count)
        gain = be.xp.sqrt(location.df(be))
        fixed = be.stop_gradient(gain)
        return self._replace(
            location=location._replace(length=self.length * fixed),
            root=self.root.divided(1 / gain),
            span=self.span._replace(noise=self.span.noise * fixed),
        )

    def deviations(self, be: Backend) -> Array:
        """The standard deviations ``(1, p)`` without any ridge, to use as units: no derivative."""
        return be.stop_gradient(unscaled(self.length / be.xp.sqrt(self.df(be)), self))

    def covariance(self, be: Backend) -> Array:
        """The covariance ``(p, p)`` with any ridge, exactly symmetric."""
        products = _scatter(be, self.root) / self.df(be)
        # The product of two scales may leave the range, so they must be divided out in turn.
        products = unscaled(be.optimization_barrier(unscaled(products, self)).mT, self).mT
        index = be.arange(products.shape[-1])
        return be.xp.where(index[:, None] < index, products, products.mT)

    def whitening(self, be: Backend) -> Array:
        """The matrix ``(p, m)`` that whitens differences of rows."""
        return self.root.whitening(be, self.location)

    def coloring(self, be: Backend) -> Array:
        """The matrix ``(m, p)`` that undoes `whitening`: a root of the covariance."""
        return unscaled(self.loadings / be.xp.sqrt(self.df(be)), self)

    def rounding_bound(self, be: Backend) -> Array:
        """How far apart rounding can set the `coordinates` of equal rows, over their length."""
        root, length = be.stop_gradient((self.root, self.length))
        return root.rounding_bound(be, length)

    def singular_values(self, be: Backend) -> Array:
        """Those of the centred columns scaled to unit length, with any ridge, over the largest."""
        return _singular_values(be, self)


def of_full_rank(be: Backend, qr: Factorization) -> Factorization:
    """A triangular QR of rank p is stepwise already, and spans everything. Nothing is copied."""
    transform, loadings, length = qr.transform, qr.loadings, qr.length
    basis = be.xp.broadcast_to(be.eye(length.shape[-1], qr.mean.dtype), transform.shape)
    root = Triangular(transform, loadings, pivot_transform=transform, scatter_root=loadings)
    return Factorization(qr.location, root, qr.rank, RowSpan(basis, length))


def with_explicit_scale(be: Backend, qr: Factorization) -> Factorization:
    """The same, with a scale of 1 written out, so that it can be merged with any other."""
    return qr.with_location(scale=be.xp.ones_like(qr.mean)) if qr.scale is None else qr


def scalings(qr: Factorization) -> Array:
    """The matrix ``(p, m)`` that takes differences of rows x to differences of z."""
    return qr.root.scalings(qr.location)


@jit
def _scatter(be: Backend, root: Root) -> Array:
    return root.scatter(be)


@jit
def _singular_values(be: Backend, fitted: Factorization) -> Array:
    values = fitted.root.singular_values(be, fitted.length, (fitted.rank >= 0)[..., None, None])
    return values * reciprocal(be, values[..., :1], values[..., :1] > 0)
