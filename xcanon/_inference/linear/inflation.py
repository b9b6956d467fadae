"""The warning that unequal covariances have moved a classical test far off its level.

With equal means, H has the mean ``Σ (1 - n_j / n) Σ_j`` and E the mean ``Σ (n_j - 1) Σ_j``. Per
degree of freedom they agree if the covariances or the sizes of the groups are equal. The
*inflation* estimates their ratio, from the squared lengths of the residuals in a whitened basis.
"""

from functools import partial

import numpy as np

from ..._backend import HOST, Array, Backend, backend_of, jit
from ..._core.factorization import reciprocal
from ..._core.grouping import group_sums
from ..._core.moments import weigh
from ..._core.tolerances import precision
from ..._inputs.datasets import warn
from ..._inputs.labels import Groups
from ..._inputs.paired import group_codes
from .column_sets import Piece
from .criteria import Dimensions
from .group_moments import group_counts, too_small

_FAR = 1.25
"""An inflation beyond this, either way, moves a level of 5% by about half of itself or more."""

_STANDARD_ERRORS = 3.0

_MOST_INDICATORS = 32


class UnequalCovarianceWarning(UserWarning):
    """Groups differ so in size and spread that a test with one pooled covariance is far off."""


class InflationCheck:
    """Gathers the evidence from the pieces of a call, and then judges them as a whole."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.sums = np.zeros((3, 4))  # see `_sums`
        self.least_trace = 0.0

    def add(self, piece: Piece, z: Array, size: Dimensions) -> None:
        """Look at the basis of some responses, unless the sizes of the groups settle it."""
        data, be, groups, c = piece.data, piece.data.be, self.groups, len(self.groups.classes)
        z, weights, rank = be.stop_gradient((z, data.weights, size.rank))
        if (
            z.shape[0] == 0
            or be.is_traced(z, weights, rank)
            or backend_of(groups.codes) is not HOST
        ):
            return
        counts = None
        if weights is None and groups.codes.ndim == 1:  # on the host, which spares a device
            sizes = np.bincount(groups.codes, minlength=c)
            counts = sizes[None, :].astype(f"float{be.xp.finfo(z.dtype).bits}")
            factors = _factors(HOST, counts)[0][0, sizes > 0]
            if factors.min() > 1 / _FAR and factors.max() < _FAR:
                return
        if piece.columns is not None and groups.codes.ndim > 1:
            groups = Groups(groups.codes[..., None, :], groups.classes, None)
        found = _sums(be, z, weights, group_codes(data, groups), counts, rank, groups=c)
        if not be.is_traced(found):
            self.sums += be.to_numpy(found)
            self.least_trace = precision(be, z).eps ** 0.5

    def warn_if_far_off(self) -> None:
        """Warn if the mean inflation is far from 1, and more so than chance allows."""
        traces, (squared_traces, *means), squares = self.sums[0, 0], self.sums[1], self.sums[2, 1]
        # Under a huge effect in every direction, E is rounding error.
        if not (traces > 0 and squared_traces > self.least_trace * traces):
            return
        inflation, spread, share = np.divide(means, squared_traces)
        if not (0 < inflation <= 1 / _FAR or inflation >= _FAR):
            return
        # Given E's eigenvalues, its eigenvectors among the rows are uniform. The variance that
        # follows has the factor trace(E @ E) / trace(E)**2, which is at most 1 and 1 / trace(E).
        variance = spread * min(traces / squared_traces, 1) - share
        # Data sets may share their noise. What they share is missing from the spread among them.
        among = squares / squared_traces / inflation**2 - 1
        variance = max(variance - among, variance * squared_traces / traces**2) / 9
        # The cube root of such a ratio is nearly normal (Wilson and Hilferty), with that variance.
        if (np.cbrt(inflation) - 1 + variance) ** 2 > _STANDARD_ERRORS**2 * variance:
            more, often = ("more", "often") if inflation > 1 else ("less", "seldom")
            warn(
                f"The smaller groups vary {more} than the larger ones, so this test, which assumes "
                f"one covariance for all, rejects too {often}, with or without permutations: its "
                f"statistic is about {inflation:.2g} times what its law expects. "
                "Use `manova` or `hotelling` with equal_covariance=False.",
                UnequalCovarianceWarning,
            )


def _factors(be: Backend, counts: Array) -> tuple[Array, Array, Array]:
    """How much more each group's residuals count in H than in E; with 1 as the mean over E's rows.

    Also E's degrees of freedom v, and a `spread`: the inflation's variance with one response.
    """
    xp, several = be.xp, counts > 1
    df = xp.where(several, counts - 1, 0.0)
    v, n = xp.sum(df, axis=1, keepdims=True), xp.sum(counts, axis=1, keepdims=True)
    shares = xp.where(several, n - counts, 0.0)
    total = xp.sum(shares, axis=1, keepdims=True) * df
    factors = v * shares * reciprocal(be, total, total > 0)
    spread = xp.sum(df * (factors - 1) ** 2, axis=1, keepdims=True)
    return factors, v, 2 * spread * reciprocal(be, (v - 1) * (v + 2), v > 1)


@jit
def _sums(
    be: Backend,
    z: Array,
    weights: Array | None,
    codes: Array,
    counts: Array | None,
    rank: Array,
    *,
    groups: int,
) -> Array:
    """Sums over the data sets that equal_covariance=False could test, ``(3, 4)``.

    A data set has four terms: the trace t of E, whose eigenvalues in this basis are at most 1, and
    t times each of the inflation, the `spread` of `_factors`, and that over v. The rows of the
    result are the sums of the terms, and of their products with the first and with the second. So
    the means that follow from them are weighted by t². `counts` may be on the host.
    """
    xp = be.xp
    if counts is None:
        counts = group_counts(be, z, weights, codes, groups)[:, :, 0]
    own = backend_of(counts)
    if backend_of(rank) is not own:
        own, counts, rank = be, be.asarray(counts), be.asarray(rank)
    factors, v, spread = _factors(own, counts)
    columns = (own.xp.ones_like(factors), factors, spread, spread * reciprocal(own, v, v > 0))
    columns = own.xp.stack(own.xp.broadcast_arrays(*columns), axis=-1)
    untestable = too_small(own, counts[:, :, None], rank) | own.xp.all(factors == 0, axis=1)
    columns = own.xp.where(untestable[:, None, None], 0.0, columns)

    by_group = partial(group_sums, be, codes=codes, c=groups)
    if groups <= _MOST_INDICATORS and codes.shape[0] == 1:  # the same in fewer steps
        members = xp.take(be.asarray(np.eye(groups), z.dtype), codes[0, :], axis=1)
        by_group = partial(xp.matmul, members)
    totals = by_group(weigh(be.squares(z)[:, :, None], weights))[:, :, 0]
    of_means = be.squares(by_group(weigh(z, weights)))
    within = totals - of_means * be.asarray(reciprocal(own, counts, counts > 0))
    terms = (within[:, None, :] @ be.asarray(columns))[:, 0, :]
    return xp.concat([xp.sum(terms, axis=0, keepdims=True), terms[:, :2].mT @ terms])
