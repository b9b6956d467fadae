"""The warning that unequal covariances have moved a classical test far off its level.

With equal means, H has the mean ``Σ (1 - n_j / n) Σ_j`` and E the mean ``Σ (n_j - 1) Σ_j``. Per
degree of freedom they agree if the covariances or the sizes of the groups are equal. The
*inflation* estimates their ratio, from the squared lengths of the residuals in a whitened basis.
"""

from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from ..._backend import HOST, Array, Backend, backend_of, jit
from ..._core.grouping import group_sums
from ..._core.moments import GroupMoments
from ..._core.sums import or_ones, reciprocal, weigh
from ..._core.tolerances import precision
from ..._inputs.block_position import corner
from ..._inputs.datasets import DataSets, warn
from ..._inputs.labels import Groups
from .terms import shared_counts
from .untestable import too_small

_FAR = 1.25
"""An inflation beyond this, either way, moves a level of 5% by about half of itself or more."""

_STANDARD_ERRORS = 3.0


class UnequalCovarianceWarning(UserWarning):
    """Groups differ so in size and covariance that a test with one pooled covariance is far off."""


class Residuals(NamedTuple):
    """Each group's rows about its mean, in coordinates where no eigenvalue of E is over 1."""

    counts: Array  # (b, c)
    squares: Array  # (b, c): the sum of their squared lengths


def residuals_of_moments(be: Backend, known: GroupMoments, whitening: Array) -> Residuals:
    """From each group's own Gram matrix, and the inverse root of their sum."""
    xp, (b, c, p) = be.xp, known.shift.shape
    inverse = xp.reshape(be.product(whitening, whitening.mT), (b, p * p, 1))
    squares = be.product(xp.reshape(known.gram, (b, c, p * p)), inverse)
    return Residuals(known.count[:, :, 0], squares[:, :, 0])


@jit
def residuals_of_basis(
    be: Backend, z: Array, weights: Array | None, codes: Array, *, groups: int
) -> Residuals:
    """From an orthonormal basis of the responses."""
    z, weights = be.stop_gradient((z, weights))
    lengths = be.squares(z)[:, :, None]
    counts, totals = (
        group_sums(be, column, codes, groups)[:, :, 0]
        for column in (or_ones(be, weights, z), weigh(lengths, weights))
    )
    of_means = be.squares(group_sums(be, weigh(z, weights), codes, groups))
    return Residuals(counts, totals - of_means * reciprocal(be, counts, counts > 0))


def inflation_check(data: DataSets, groups: Groups) -> "InflationCheck | None":
    """None if the sizes of the groups already settle that the level holds, or in a trace."""
    traced = data.be.is_traced(data.x, data.weights)
    if data.x.shape[0] == 0 or traced or backend_of(groups.codes) is not HOST:
        return None
    counts = shared_counts(data, groups)
    if counts is not None and nearly_balanced(tuple(counts[0].tolist())):
        return None
    if (checks := corner().checks) is None:
        return InflationCheck(groups)
    checks[:] = checks or [InflationCheck(groups)]  # one for all the blocks of the batch
    return cast(InflationCheck, checks[0])


class InflationCheck:
    """Gathers the evidence from the pieces of a call, and then judges them as a whole."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.sums = np.zeros((3, 4))  # see `_sums`
        self.least_trace = 0.0

    def add(self, data: DataSets, residuals: Residuals, rank: Array) -> None:
        """Count the evidence of some data sets."""
        be, counts = data.be, shared_counts(data, self.groups)
        residuals, rank = be.stop_gradient((residuals, rank))
        if counts is None or backend_of(rank) is not HOST:
            counts, rank = residuals.counts, be.asarray(rank)
        found = _sums(be, residuals.squares, counts, rank)
        if not be.is_traced(found):
            self.sums += be.to_numpy(found)
            self.least_trace = precision(be, found).eps ** 0.5

    def warn_if_far_off(self) -> None:
        """Warn if the mean inflation is far from 1, and more so than chance allows."""
        if corner().checks:  # more blocks may follow
            return
        traces, (squared_traces, *means), squares = self.sums[0, 0], self.sums[1], self.sums[2, 1]
        # Under a huge effect in every direction, E is rounding error.
        if not (traces > 0 and squared_traces > self.least_trace * traces):
            return
        inflation, for_one, per_df = np.divide(means, squared_traces)
        if not (0 < inflation <= 1 / _FAR or inflation >= _FAR):
            return
        # Given E's eigenvalues, its eigenvectors among the rows are uniform. The variance that
        # follows has the factor trace(E @ E) / trace(E)**2, which is at most 1 and 1 / trace(E).
        variance = for_one * min(traces / squared_traces, 1) - per_df
        # Data sets may share their noise. What they share is missing from the variance among them.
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


@lru_cache(maxsize=64)
def nearly_balanced(sizes: tuple[float, ...]) -> bool:
    """Whether no covariances could give groups of these sizes an inflation that is far from 1."""
    counts = np.array([sizes])
    factors = _factors(HOST, counts)[0][counts > 0]
    return bool(factors.min() > 1 / _FAR and factors.max() < _FAR)


def _factors(be: Backend, counts: Array) -> tuple[Array, Array, Array]:
    """How much more each group's residuals count in H than in E; with 1 as the mean over E's rows.

    Also E's degrees of freedom v, and the inflation's variance with one response.
    """
    xp, several = be.xp, counts > 1
    df = xp.where(several, counts - 1, 0.0)
    v, n = xp.sum(df, axis=1, keepdims=True), xp.sum(counts, axis=1, keepdims=True)
    shares = xp.where(several, n - counts, 0.0)
    total = xp.sum(shares, axis=1, keepdims=True) * df
    factors = v * shares * reciprocal(be, total, total > 0)
    squares = xp.sum(df * (factors - 1) ** 2, axis=1, keepdims=True)
    return factors, v, 2 * squares * reciprocal(be, (v - 1) * (v + 2), v > 1)


@jit
def _sums(be: Backend, squares: Array, counts: Array, rank: Array) -> Array:
    """Sums over the data sets that equal_covariance=False could test, ``(3, 4)``.

    A data set has four terms: the trace t of E, whose eigenvalues in this basis are at most 1, and
    t times each of the inflation, the variance of `_factors`, and that over v. The rows of the
    result are the sums of the terms, and of their products with the first and with the second. So
    the means that follow from them are weighted by t². `counts` and `rank` may be on the host.
    """
    xp, own = be.xp, backend_of(counts)
    factors, v, variance = _factors(own, counts)
    untestable = too_small(own, counts, rank) | own.xp.all(factors == 0, axis=1)
    squares = xp.where(be.asarray(untestable[:, None]), 0.0, squares)
    trace = xp.sum(squares, axis=1, keepdims=True)
    both = be.asarray(own.xp.concat([variance, variance * reciprocal(own, v, v > 0)], axis=1))
    terms = xp.concat(
        [trace, xp.vecdot(squares, be.asarray(factors))[:, None], trace * both], axis=1
    )
    return xp.concat([xp.sum(terms, axis=0, keepdims=True), terms[:, :2].mT @ terms])
