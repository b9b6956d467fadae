"""The fast path of every classical test: least squares from one Gram matrix.

Take the columns of the design and then the responses, about their means, and factor their Gram
matrix as ``R.mT @ R``. The design's rows of R hold the responses' coordinates in an orthonormal
basis of the design, and so a root of any H. The other rows are a root of E.

The rows are read once, or twice if they are ill-conditioned. There is no derivative.
"""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._core.group_roots import MomentInput, pooled_root
from ..._core.moments import GroupMoments, moments
from ..._core.tolerances import Tolerance
from .terms import Factor, for_batch


class MomentFit(NamedTuple):
    """The fit of p responses to a design of k columns."""

    moments: GroupMoments  # of all k + p columns
    coordinates: Array  # (b, k, p)
    error_root: Array  # (b, p, p), triangular
    whitening: Array  # its inverse
    to_residuals: Array  # (b, k + p, p): from centred rows to whitened residuals
    flags: Array  # (b,): for the data sets whose k + p columns may not have full rank


def fit_by_moments(
    be: Backend,
    x: Array,
    weights: Array | None,
    tolerance: Tolerance,
    design: Array | None = None,
    within: Factor | None = None,
    *,
    pooled: bool = True,
) -> MomentFit:
    """Fit a mean, or one `within` each level, and any `design` ``(1 or b, n, k)``.

    Unless they are `pooled`, the `moments` keep a Gram matrix for each level.
    """
    k = 0 if design is None else design.shape[2]
    codes, levels = within or (None, 1)
    rows = MomentInput(x, weights, codes)
    if k:
        rows = MomentInput(for_batch(be, design, x.shape[0]), weights, codes, beside=x)
    known = moments(be, rows.x, weights, codes, levels, beside=rows.beside, pooled=pooled)
    summed = known if pooled else known._replace(gram=be.xp.sum(known.gram, axis=1))
    upper, inverse, flags = pooled_root(be, summed, tolerance, rows)
    blocks = upper[:, :k, k:], upper[:, k:, k:], inverse[:, k:, k:], inverse[:, :, k:]
    return MomentFit(known, *blocks, flags)


def mean_gaps(known: GroupMoments) -> Array:
    """Each later group's mean less the first's, ``(b, c - 1, p)``. An offset costs no digits."""
    shift, mean = known.shift, known.mean
    return (shift[:, 1:, :] - shift[:, :1, :]) + (mean[:, 1:, :] - mean[:, :1, :])


def among_groups(be: Backend, known: GroupMoments) -> Array:
    """A root ``(b, c - 1, p)`` of the sums of squares and products among the groups' means.

    The rows ``sqrt(n_j) (m_j - m)`` of all c groups are one. A reflection makes the first zero.
    """
    xp, gaps, roots = be.xp, mean_gaps(known), be.xp.sqrt(known.count)
    whole = xp.sqrt(be.column_sums(known.count))
    shares = known.count[:, 1:, :] / (whole * (whole + roots[:, :1, :]))
    return roots[:, 1:, :] * (gaps - be.product(shares.mT, gaps))
