"""The F law of the Wald statistic, whose degrees of freedom depend on the groups' covariances."""

from typing import NamedTuple

from ..._backend import Array, Backend, jit
from ..._core.special.tails import f_log_tail
from ..._core.sums import reciprocal
from .untestable import too_small
from .wald import WaldStatistic


class WaldTest(NamedTuple):
    """Each is ``(b,)``. Only those of `testable` data sets mean anything."""

    f: Array
    df1: Array
    df2: Array
    log_pvalue: Array
    testable: Array


@jit
def wald_test(be: Backend, found: WaldStatistic, *, full_rank: bool) -> WaldTest:
    """With `full_rank`, every statistic is from the fast path, so no group is empty."""
    xp, (value, rank, counts, dimensions, squares) = be.xp, found
    groups = counts.shape[1]
    # Each group carries some of the hypothesis's dimensions, and adds some noise to their variance.
    noise, testable = squares + dimensions * dimensions, ~too_small(be, counts, rank)
    if full_rank:
        c, df1, noise = groups, rank * (groups - 1), noise / (counts - 1)
    else:
        c = xp.sum(xp.astype(counts > 0, rank.dtype), axis=1)
        noise = noise * reciprocal(be, counts - 1, counts > 1)
        testable = testable & (xp.sum(noise, axis=1) > 0)
        df1 = xp.where(testable, xp.round(xp.sum(be.stop_gradient(dimensions), axis=1)), 1.0)
        noise, dimensions = (xp.where(testable[:, None], one, 0.1) for one in (noise, dimensions))
    if groups == 2:
        scale, df2 = _law_of_two_groups(be, df1, noise)
    else:
        scale, df2 = _law_of_more_groups(be, df1, noise, dimensions, rank, c / (c + 10))
    if groups > 2 and not full_rank:
        of_two = _law_of_two_groups(be, df1, noise)
        scale, df2 = xp.where(c > 2, scale, of_two[0]), xp.where(c > 2, df2, of_two[1])
    f, testable = value * scale, testable & (df2 > 0)
    if not full_rank:
        f, df2 = xp.where(testable, f, 1.0), xp.where(testable, df2, 1.0)
    return WaldTest(f, df1, df2, f_log_tail(be, f, df1, df2), testable)


def _law_of_two_groups(be: Backend, q: Array, noise: Array) -> tuple[Array, Array]:
    """The factor that turns T into F, and that F's second degrees of freedom. The first are q.

    Krishnamoorthy and Yu (2004) take the estimated covariance of the gap for a Wishart matrix
    with the same total variance, on d degrees of freedom. Then T has the law of Hotelling's T².
    """
    d = q * (q + 1) / be.xp.sum(noise, axis=1)
    return (d - q + 1) / (q * d), d - q + 1


def _law_of_more_groups(
    be: Backend, q: Array, noise: Array, dimensions: Array, p: Array, damping: Array
) -> tuple[Array, Array]:
    """The same for three groups or more, where averaging their noise would reject too often.

    T is nearly a sum of independent terms, one for each group, with the law of a T² in its own
    dimensions. This F law has the mean and variance of that sum. The variance of a small group's
    term comes from a far tail that reaches the level of the sum only as the groups multiply, and so
    it is damped. For c groups `damping` is ``c / (c + 10)``, which was chosen by simulation.
    """
    xp = be.xp
    # This is (p + 1) / (n_j - 1) in the limit. The term of a tiny group has no mean or variance.
    x = noise * reciprocal(be, dimensions, dimensions > 0)
    x = xp.where(x < 0.9, x, 0.9)
    y, means = x * ((p + 2) / (p + 1))[:, None], 1 / (1 - x)
    y = xp.where(y < 1, y, 1.0)
    damping = damping if isinstance(damping, float) else damping[:, None]
    total = xp.vecdot(dimensions, means)
    mean = total / q
    excess = (means - mean[:, None]) ** 2 + means**2 * y / (1 - y * damping)
    less_two = 2 + (q + 2) * total * mean / xp.vecdot(dimensions, excess)
    df2 = less_two + 2
    return df2 / (less_two * total), df2
