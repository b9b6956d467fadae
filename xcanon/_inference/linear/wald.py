"""The Wald statistic for equal means, with each group's own covariance, and its F law.

Group j has the mean m_j, whose estimated covariance is ``V_j = S_j / n_j``. The best common mean is
``m = Σ A_j m_j``, with the weights ``A_j = inv(Σ inv(V_i)) @ inv(V_j)``, and the statistic is
``T = Σ (m_j - m) @ inv(V_j) @ (m_j - m)``.
"""

from typing import NamedTuple

from ..._backend import Array, Backend, jit
from ..._core.cholesky import cholesky
from ..._core.factorization import reciprocal
from ..._core.moments import tsqr
from ..._core.special.tails import f_log_tail
from ..._core.tolerances import precision
from ..angles import live_columns
from .group_moments import about_group_means, group_covariances, too_small

RIDGE = 4.0
"""Units of rounding added to each covariance, so that a group may be constant in a direction."""

_CONSTANT = 32.0
"""A group is constant in a direction whose variance is under this many units of rounding."""


class Wald(NamedTuple):
    """Each is ``(b,)``. Only those of `testable` data sets mean anything."""

    statistic: Array
    f: Array
    df1: Array
    df2: Array
    log_pvalue: Array
    testable: Array


@jit
def wald_test(
    be: Backend,
    z: Array,
    weights: Array | None,
    codes: Array,
    *,
    groups: int,
    rewhiten: bool = True,
    ridge: float = RIDGE,
) -> Wald:
    """Test a ``(b, n, k)`` basis of the responses.

    With `rewhiten`, the work is in coordinates that whiten the residuals. Without, a huge effect
    leaves the covariances nearly singular, and the statistic too small.
    """
    xp, (b, n, k), eps = be.xp, z.shape, precision(be, z).eps
    counts, means, residuals = about_group_means(be, z, weights, codes, groups)
    live, identity = xp.astype(live_columns(be, z, weights), z.dtype), be.eye(k, z.dtype)
    padding, unit = (1 - live)[:, None, :] * identity, identity[None, ...]
    if rewhiten:  # the test is invariant, so this map needs no derivative
        rows = [tsqr(be, *be.stop_gradient((residuals, weights))), padding + eps * identity]
        transform = be.invert_upper(be.qr_r(xp.concat(rows, axis=1)))
        means, residuals, unit = means @ transform, residuals @ transform, transform.mT @ transform

    variances = group_covariances(be, residuals, weights, codes, counts)
    variances = variances * reciprocal(be, counts, counts > 0)[..., None]
    rank, present = xp.sum(live, axis=-1), xp.broadcast_to(counts > 0, (b, groups, 1))[..., None]
    enough = ~too_small(be, counts, rank)
    # A group that is constant throughout has only the rounding of its mean to go by.
    least = (eps**1.5 / n * unit)[:, None, ...]
    size, floor = (_trace(be, be.stop_gradient(v))[..., None, None] for v in (variances, least))
    size, least = size + xp.where(size <= floor, floor, 0.0), xp.where(size <= floor, least, 0.0)
    variances = variances + size * padding[:, None, ...]
    variances = xp.where(enough[:, None, None, None], variances, identity)
    values, vectors = be.eigh(
        be.stop_gradient(variances) - least - _CONSTANT * eps * size * identity
    )
    constant = xp.where(values[..., None, :] < 0, vectors * size, 0.0) @ vectors.mT
    rounding = least + eps * (ridge * size * identity + _CONSTANT * constant)
    statistic, shares = _pool(be, means[..., None], variances + rounding, present)

    left = xp.where(present, (identity - shares) * live[:, None, None, :], 0.0)
    left = _where_groups_vary(be, left, variances, constant)
    c = xp.sum(xp.astype(present, z.dtype), axis=(1, 2, 3))

    # Each group carries some of the hypothesis's dimensions, and adds some noise to their variance.
    dimensions = _trace(be, left)
    noise = xp.sum(left * left.mT, axis=(-2, -1)) + dimensions**2
    noise = noise * reciprocal(be, counts - 1, counts > 1)[..., 0]
    posed = enough & (rank > 0) & (c > 1) & (xp.sum(noise, axis=1) > 0)
    df1 = xp.where(posed, xp.round(xp.sum(be.stop_gradient(dimensions), axis=1)), 1.0)
    noise, dimensions = (xp.where(posed[:, None], one, 0.1) for one in (noise, dimensions))
    scale, df2 = _law_of_two_groups(be, df1, noise)
    if groups > 2:
        closer = _law_of_more_groups(be, df1, noise, dimensions, rank, c)
        scale, df2 = xp.where(c > 2, closer[0], scale), xp.where(c > 2, closer[1], df2)
    testable = posed & (df2 > 0)
    f, df2 = xp.where(testable, statistic * scale, 1.0), xp.where(testable, df2, 1.0)
    return Wald(statistic, f, df1, df2, f_log_tail(be, f, df1, df2), testable)


def _where_groups_vary(be: Backend, left: Array, variances: Array, constant: Array) -> Array:
    """Restrict each group's ``I - A`` to the directions in which that group varies.

    Groups that are constant in a direction test nothing among themselves there, so the traces then
    add up to the rank of the contrasts' covariance. If no group varies at all, nothing is changed.
    """
    xp = be.xp
    # This projects on a covariance's span even as that turns, and so has the right derivative.
    root = cholesky(be, variances + constant)[1]
    restricted = left - (left @ constant @ root) @ root.mT
    some_vary = xp.sum(_trace(be, restricted), axis=1) > 0.5
    return xp.where(some_vary[:, None, None, None], restricted, left)


def _law_of_two_groups(be: Backend, q: Array, noise: Array) -> tuple[Array, Array]:
    """The factor that turns T into F, and that F's second degrees of freedom. The first are q.

    Krishnamoorthy and Yu (2004) take the estimated covariance of the gap for a Wishart matrix
    with the same total variance, on d degrees of freedom. Then T has the law of Hotelling's T².
    """
    d = q * (q + 1) / be.xp.sum(noise, axis=1)
    return (d - q + 1) / (q * d), d - q + 1


def _law_of_more_groups(
    be: Backend, q: Array, noise: Array, dimensions: Array, p: Array, c: Array
) -> tuple[Array, Array]:
    """The same for three groups or more, where averaging their noise would reject too often.

    T is nearly a sum of independent terms, one for each group, with the law of a T² in its own
    dimensions. This F law has the mean and variance of that sum. The variance of a small group's
    term comes from a far tail that reaches the level of the sum only as the groups multiply, and so
    it is damped by ``c / (c + 10)``, a factor chosen by simulation.
    """
    xp, p, c = be.xp, p[:, None], c[:, None]
    x = noise * reciprocal(be, dimensions, dimensions > 0)  # (p + 1) / (n_j - 1) in the limit
    x = xp.where(x < 0.9, x, 0.9)  # the term of a tiny group has no mean, and no variance
    y, growth = x * (p + 2) / (p + 1), x / (1 - x)
    y = xp.where(y < 1, y, 1.0)
    mean_growth = xp.sum(dimensions * growth, axis=1) / q
    excess = (growth - mean_growth[:, None]) ** 2 + (1 + growth) ** 2 * y / (1 - y * c / (c + 10))
    df2 = 4 + (q + 2) * q * (1 + mean_growth) ** 2 / xp.sum(dimensions * excess, axis=1)
    return df2 / ((df2 - 2) * q * (1 + mean_growth)), df2


def _trace(be: Backend, matrices: Array) -> Array:
    return be.xp.sum(be.diagonal(matrices), axis=-1)


def _pool(be: Backend, means: Array, variances: Array, present: Array) -> tuple[Array, Array]:
    """T, and the weights A ``(b, c, k, k)``, from means ``(b, c, k, 1)`` and their covariances.

    Groups are pooled two at a time, and each pooling adds the Wald statistic of its pair. That
    inverts only sums of covariances, so one group's may be singular. `present` flags the groups
    that have rows.
    """
    xp, (b, c, k, _) = be.xp, variances.shape
    identity = be.eye(k, variances.dtype)
    half = -(-c // 2)

    def in_pairs(array: Array) -> tuple[Array, Array]:
        array = xp.concat([array, xp.zeros_like(array[:, :1, ...])], axis=1) if c % 2 else array
        return array[:, :half, ...], array[:, half:, ...]

    (m1, m2), (v1, v2), (has1, has2) = map(in_pairs, (means, variances, present))
    both = has1 & has2
    root = cholesky(be, xp.where(both, v1 + v2, identity))[1]
    gaps = xp.reshape(xp.where(both, root.mT @ (m1 - m2), 0.0), (b, half * k))
    first = xp.where(both, (v2 @ root) @ root.mT, xp.where(has1, identity, 0.0))
    second = xp.where(both, (v1 @ root) @ root.mT, xp.where(has2, identity, 0.0))
    statistic, shares = be.squares(gaps), xp.concat([first, second], axis=1)
    if half > 1:
        variance = first @ v1 @ first.mT + second @ v2 @ second.mT
        # Where both are constant the weights are rounding error, and must meet only the gap.
        mean = xp.where(has1, m1 + second @ (m2 - m1), m2)
        rest, later = _pool(be, mean, variance, has1 | has2)
        statistic, shares = statistic + rest, xp.concat([later, later], axis=1) @ shares
    return statistic, shares[:, :c, ...]
