"""The mean and covariance of a subset of whitened rows, by which the search measures distances.

A *tie* is a direction in which a subset is constant. Distances ignore it from then on, so that no
row leaves the fit for holding a rare level.
"""

from typing import NamedTuple

from .._backend import Array, Backend, RowMap, Tree
from .._core.location import mapped_rows
from .._core.moments import moments
from .._core.tolerances import precision


class Ellipsoid(NamedTuple):
    """The fit of a subset."""

    count: Array  # (b, 1)
    whitening: RowMap
    ties: Array  # (b, k, k), the projector on the ties of this subset and of earlier ones
    nullity: Array  # (b, k), which sums to the number of this subset's own ties

    def mean(self) -> Array:
        steps: Tree = self.whitening
        return steps.shift + steps.mean

    def distances(self, be: Backend, z: Array) -> Array:
        """The squared distances ``(b, n)`` of rows from the mean."""
        return mapped_rows(be, z, self.whitening, lengths=True)


def least_variance(be: Backend, z: Array) -> float:
    """A variance of whitened rows under this is rounding."""
    return precision(be, z).eps ** (2 / 3)


def fit_subset(
    be: Backend, z: Array, weights: Array, ties: Array | None, *, ddof: int = 1
) -> Ellipsoid:
    """Fit the rows that have `weights` ``(b, n)``, and keep any earlier `ties`."""
    xp, floor = be.xp, least_variance(be, z)
    count, shift, mean, gram = moments(be, z, weights[:, :, None])
    covariance = gram / (count - ddof) + floor * be.eye(z.shape[2], z.dtype)
    matrix = be.cholesky(covariance)[1]
    ties = xp.zeros_like(matrix) if ties is None else ties
    nullity = be.squares(matrix) * floor
    tied = nullity + be.diagonal(ties) > 0.1 / z.shape[2]
    matrix, ties = be.if_any(tied, (matrix, ties), _without_ties, covariance, matrix, ties)
    return Ellipsoid(count[:, :, 0], RowMap(shift, None, mean, matrix), ties, nullity)


def _without_ties(be: Backend, covariance: Array, whitening: Array, ties: Array) -> Tree:
    """The matrix that whitens the directions with no tie, old or new; and all the ties."""
    identity, floor = be.eye(ties.shape[2], ties.dtype), least_variance(be, ties)
    both = ties + _null_projector(be, whitening, floor) + floor**0.5 * identity
    free = _null_projector(be, be.cholesky(both)[1], floor**0.5)
    whitening = be.cholesky(be.product(be.product(free, covariance), free) + (identity - free))[1]
    return be.product(free, whitening), identity - free


def _null_projector(be: Backend, whitening: Array, floor: float) -> Array:
    """The projector on the directions with a variance under the `floor` that was added to each."""

    def sharpened(_: Array, matrix: Array) -> Array:  # McWeeny's step takes eigenvalues to 0 and 1
        square = be.product(matrix, matrix)
        return 3 * square - 2 * be.product(square, matrix)

    return be.loop(4, sharpened, floor * be.product(whitening, whitening.mT))
