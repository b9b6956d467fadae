"""A location and a scatter, held as the triangular factor of the scatter.

Rows x are first centred and brought into range: ``y = (x - shift) * scale - mean``. The shift is
a point near the mean, so subtracting it is exact where an offset is large, and `mean` is what is
left. S is the matrix of sums of squares and products of y.

`Factorization` is what every fit holds. `Location`, `Centring` and `QR` are the results of the
steps towards it, and each holds its first few fields. Arrays have batch axes before the shapes
given here. The functions that fit take one batch axis; those here take any that broadcast.
"""

import math
from typing import NamedTuple, TypeAlias, TypeVar

from .._backend import Array, Backend, RowMap, jit
from .moments import over_rows
from .tolerances import ROUNDING, Tolerance, precision
from .wide_ridge import WideRidge, multiply, solve


class Location(NamedTuple):
    """The map from rows x to centred rows y."""

    shift: Array  # (1, p)
    scale: Array  # (1, p); as in a `RowMap`, None stands for 1 and saves a pass over the rows
    mean: Array  # (1, p)
    count: Array  # (1, 1), the sum of the weights


class Centring(NamedTuple):
    """A `Location`, and the lengths of the centred columns."""

    shift: Array
    scale: Array
    mean: Array
    count: Array
    length: Array  # (1, p); 0 for a constant


class QR(NamedTuple):
    """A `Centring`, and the thin QR factorisation ``y = z @ loadings``, ``z = y @ transform``.

    The m columns of z are orthonormal under the weights, or zero. For singular data they have no
    particular orientation, and `loadings` is not triangular.
    """

    shift: Array
    scale: Array
    mean: Array
    count: Array
    length: Array
    transform: Array  # (p, m)
    loadings: Array  # (m, p)
    rank: Array  # (); -1 for a data set that is not finite


class Factorization(NamedTuple):
    """A `QR` that is stepwise, and that knows the span of its rows, so that it serves any rows.

    Stepwise means that each column of z is what one variable adds to those before it. Then
    `loadings` is the Cholesky factor of S, in echelon form if S is singular. `whiten`, `pivots` and
    `log_det` rely on that. Only `factorize_semidefinite` leaves the step to its caller.
    """

    shift: Array
    scale: Array
    mean: Array
    count: Array  # inf for moments that are known exactly, and then S is their covariance
    length: Array
    transform: Array
    loadings: Array
    rank: Array
    response: Array
    """``(p, m)``: gives the fitted rows the same z, from only the variables that add something."""
    placement: Array | None
    """``(p, m)``: 1 where a column of z belongs to a variable. None stands for the identity."""
    root: Array
    """``(·, p)``: ``root.mT @ root`` is S, with the directions that were dropped."""
    span: Array
    """``(p, m)``: an orthonormal basis of the rows of ``y / noise``."""
    noise: Array
    """``(1, p)``: the length under which a column of y counts as zero."""
    wide: WideRidge | None = None
    """The factor in blocks, where a ridge fills a p x p matrix too large to form. Then m is 0."""
    shrinkage: Array | None = None
    """``()``: Ledoit and Wolf's share, if the correlations were shrunk by it."""

    def df(self, be: Backend) -> Array:
        """The divisor ``(1, 1)`` that turns S into the covariance."""
        return be.xp.where((self.count > 1) & (self.count < math.inf), self.count - 1, 1.0)

    def coordinates(self, be: Backend, x: Array) -> Array:
        """The rows z of `x`. Their squared lengths are the centred leverages."""
        if self.wide is None:
            return apply(be, x, self, self.transform)
        return _wide_coordinates(be, x, Centring(*self[:5]), self.wide)

    def place(self, z: Array) -> Array:
        """Put each column of z in the place of its variable, with zeros for the other variables."""
        return z if self.placement is None else z @ self.placement.mT

    def whiten(self, be: Backend, x: Array) -> Array:
        """The rows of `x` in p coordinates where the mean is 0 and the covariance is I."""
        return self.place(self.coordinates(be, x)) * be.xp.sqrt(self.df(be))

    def unwhiten(self, be: Backend, whitened: Array) -> Array:
        """The rows in the span that `whiten` takes to these."""
        z = whitened / be.xp.sqrt(self.df(be))
        if self.wide is not None:
            return uncentred(multiply(be, z, self.wide) * self.length, self)
        z = z if self.placement is None else z @ self.placement
        return uncentred(z @ self.loadings, self)

    def log_det(self, be: Backend) -> Array:
        """The log determinant ``()`` of the covariance; -inf if that is singular."""
        xp, full = be.xp, self.rank == self.mean.shape[-1]
        pivots = xp.where(full[..., None, None], self.pivots(be), 1.0)
        logs = 2 * xp.log(pivots) - xp.log(self.df(be))
        logs = logs if self.scale is None else logs - 2 * xp.log(self.scale)
        return xp.where(full, xp.sum(logs, axis=(-2, -1)), -math.inf)

    def off_span(
        self, be: Backend, x: Array, leverage: Array, stored: Array | None = None
    ) -> Array:
        """Flags ``(n,)`` for the rows of `x` that break a linear relation of the fitted rows.

        `leverage` holds the squared lengths of their `coordinates`, and `stored` the rounding
        that their entries had when they arrived. At full rank there is nothing to compute.
        """
        arrays = be.stop_gradient((x, self, leverage, stored))
        singular = self.rank < x.shape[-1]
        return be.if_any(singular, be.full(leverage.shape, False), _off_span, *arrays)

    def with_count(self, be: Backend, count: Array) -> "Factorization":
        """The same covariance as that of `count` rows, if it was exact. Not if `wide`."""
        gain = be.xp.sqrt(self._replace(count=count).df(be))
        return self._replace(
            count=count,
            length=self.length * be.stop_gradient(gain),
            transform=self.transform / gain,
            loadings=self.loadings * gain,
            response=self.response / gain,
            root=self.root * gain,
            noise=self.noise * be.stop_gradient(gain),
        )

    def location(self) -> Array:
        """The mean ``(1, p)``, in the units of x."""
        return _unscaled(self.mean, self) + self.shift

    def deviations(self, be: Backend) -> Array:
        """The standard deviations ``(1, p)`` without any ridge, to use as units: no derivative."""
        return be.stop_gradient(_unscaled(self.length / be.xp.sqrt(self.df(be)), self))

    def covariance(self, be: Backend) -> Array:
        """The covariance ``(p, p)`` with any ridge, exactly symmetric."""
        products = _sums_of_products(be, self) / self.df(be)
        # The product of two scales may leave the range, so they must be divided out in turn.
        products = _unscaled(be.optimization_barrier(_unscaled(products, self)).mT, self).mT
        index = be.arange(products.shape[-1])
        return be.xp.where(index[:, None] < index, products, products.mT)

    def whitening(self, be: Backend) -> Array:
        """The matrix ``(p, m)`` that whitens differences of rows. Not if `wide`."""
        return scalings(self) * be.xp.sqrt(self.df(be))

    def coloring(self, be: Backend) -> Array:
        """The matrix ``(m, p)`` that undoes `whitening`: a root of the covariance."""
        return _unscaled(self.loadings / be.xp.sqrt(self.df(be)), self)

    def pivots(self, be: Backend) -> Array:
        """The length ``(1, p)`` of what each variable adds: the diagonal of the factor."""
        if self.wide is not None:
            return self.wide.diagonal(be, self.length.shape[-1]) * self.length
        if self.placement is None:
            return be.diagonal(self.loadings)[..., None, :]
        return be.xp.sum(self.placement.mT * self.loadings, axis=-2, keepdims=True)

    def rounding_bound(self, be: Backend) -> Array:
        """How far apart rounding can set the `coordinates` of equal rows, over their length."""
        if self.wide is None:
            return rounding_bound(be, be.stop_gradient(self))
        return be.stop_gradient(self.wide).rounding_bound(be)

    def singular_values(self, be: Backend) -> Array:
        """Those of the centred columns scaled to unit length, with any ridge, over the largest."""
        return _singular_values(be, self)


AnyQR: TypeAlias = QR | Factorization
AnyCentring: TypeAlias = Centring | AnyQR
AnyLocation: TypeAlias = Location | AnyCentring
_Factors = TypeVar("_Factors", QR, Factorization)


def of_full_rank(be: Backend, qr: AnyQR) -> Factorization:
    """A triangular QR of rank p is stepwise already, and spans everything. Nothing is copied."""
    span = be.xp.broadcast_to(be.eye(qr.length.shape[-1], qr.mean.dtype), qr.transform.shape)
    return Factorization(*qr[:8], qr.transform, None, qr.loadings, span, qr.length)


def with_scale(be: Backend, qr: _Factors) -> _Factors:
    """The same, with a scale of 1 written out, so that it can be merged with any other."""
    return qr._replace(scale=be.xp.ones_like(qr.mean)) if qr.scale is None else qr


def reciprocal(be: Backend, values: Array, wanted: Array) -> Array:
    """``1 / values`` where `wanted`, else 0, with no NaN in the derivative."""
    return be.xp.where(wanted, 1 / be.xp.where(wanted, values, 1.0), 0.0)


def row_map(location: AnyLocation, matrix: Array | None = None) -> RowMap:
    """The map from rows to y, or to ``y @ matrix``."""
    return RowMap(location.shift, location.scale, location.mean, matrix)


def centred(be: Backend, x: Array, location: AnyLocation) -> Array:
    """The rows y of `x`."""
    return be.mapped(x, row_map(location))


def uncentred(y: Array, location: AnyLocation) -> Array:
    """The rows x of `y`."""
    return _unscaled(y + location.mean, location) + location.shift


def _unscaled(y: Array, location: AnyLocation) -> Array:
    return y if location.scale is None else y / location.scale


def scalings(qr: AnyQR) -> Array:
    """The matrix ``(p, m)`` that takes differences of rows x to differences of z."""
    return qr.transform if qr.scale is None else qr.scale.mT * qr.transform


@jit
def apply(be: Backend, x: Array, location: AnyLocation, matrix: Array) -> Array:
    """``y @ matrix`` for the rows of `x`."""
    to_result = row_map(location, matrix)
    fused = be.fused_apply(x, to_result)
    return over_rows(be, lambda x: be.mapped(x, to_result), x) if fused is None else fused


def uncentred_length(be: Backend, centring: AnyCentring) -> Array:
    """Column lengths before centring, on the scale of y. They set the size of its rounding."""
    shift, scale, mean, count, length = centring[:5]
    location = (shift if scale is None else shift * scale) + mean
    return be.xp.sqrt(length * length + count * (location * location))


def column_rounding(be: Backend, centring: AnyCentring, tolerance: Tolerance) -> Array:
    """The length ``(1, p)`` that rounding of the stored numbers alone could give a column of y."""
    least = ROUNDING * precision(be, centring.length).eps
    levels = be.asarray(tolerance.stored, centring.length.dtype)  # `Moments` keeps them in an array
    return be.xp.where(levels > least, levels, least) * uncentred_length(be, centring)


def amplification(be: Backend, length: Array, transform: Array) -> Array:
    """The squared Frobenius norm ``()`` of the map to z from columns divided by `length`."""
    *batch, p, m = transform.shape
    return be.squares(be.xp.reshape(length.mT * transform, (*batch, p * m)))


def rounding_bound(be: Backend, qr: AnyQR) -> Array:
    """How far apart rounding in ``y @ transform`` can set equal rows, over their length, ``()``."""
    growth = be.xp.sqrt(amplification(be, qr.length, qr.transform)) + 1
    return 2 * precision(be, growth).eps * qr.length.shape[-1] ** 0.5 * growth


def _off_span(
    be: Backend, x: Array, factorization: Factorization, leverage: Array, stored: Array | None
) -> Array:
    xp, scale, noise, span = be.xp, factorization.scale, factorization.noise, factorization.span
    y, varies = centred(be, x, factorization), factorization.length > 0
    rounding = ROUNDING * precision(be, x).eps * xp.abs(x)
    rounding = rounding if stored is None else xp.maximum(rounding, stored)
    rounding = rounding if scale is None else rounding * scale
    constant_moved = xp.any(~varies & (xp.abs(y) > noise + rounding), axis=-1)
    if factorization.wide is not None:  # the ridge leaves no other relation
        return constant_moved

    per_noise = reciprocal(be, noise, varies)
    y = y * per_noise
    residual = xp.linalg.vector_norm(y - (y @ span) @ span.mT, axis=-1)
    # A relation that is known to within the noise is less certain far from the data.
    allowed = xp.sqrt(xp.where(leverage > 1, leverage, 1.0))
    allowed = allowed + xp.linalg.vector_norm(rounding * per_noise, axis=-1)
    related = factorization.rank[..., None] < xp.count_nonzero(varies, axis=-1)
    return constant_moved | (related & (residual > allowed))


@jit
def _wide_coordinates(be: Backend, x: Array, centring: Centring, wide: WideRidge) -> Array:
    per_length = reciprocal(be, centring.length, centring.length > 0)
    return solve(be, centred(be, x, centring) * per_length, wide)


@jit
def _sums_of_products(be: Backend, factorization: Factorization) -> Array:
    wide, root, length = factorization.wide, factorization.root, factorization.length
    if wide is None:
        return root.mT @ root
    p = length.shape[-1]
    rows = wide.rows(be, p)
    return (rows.mT @ rows + wide.ridge * be.eye(p, rows.dtype)) * length * length.mT


@jit
def _singular_values(be: Backend, factorization: Factorization) -> Array:
    xp, wide, length = be.xp, factorization.wide, factorization.length
    finite = (factorization.rank >= 0)[..., None, None]
    if wide is None:
        varies = (length > 0) & finite
        root = xp.where(varies, factorization.root, 0.0)
        squares = xp.where(varies, xp.sum(root * root, axis=-2, keepdims=True), 1.0)
        values = be.singular_values(root / xp.sqrt(squares))
    else:
        values = be.singular_values(xp.where(finite, wide.rows(be, length.shape[-1]), 0.0))
        values = xp.sqrt(values * values + wide.ridge[..., 0])
    return values * reciprocal(be, values[..., :1], values[..., :1] > 0)
