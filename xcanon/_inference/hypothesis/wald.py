"""The Wald statistic for equal means, with each group's own covariance.

Group j has the mean m_j, whose estimated covariance is ``V_j = S_j / n_j``. The best common mean is
``m = Σ A_j m_j``, with the weights ``A_j = inv(Σ inv(V_i)) @ inv(V_j)``, and the statistic is
``T = Σ (m_j - m) @ inv(V_j) @ (m_j - m)``.
"""

from typing import NamedTuple

from ..._backend import Array, Backend, jit
from ..._core.cholesky import cholesky
from ..._core.group_roots import group_roots, pooled_root
from ..._core.moments import moments
from ..._core.sums import reciprocal
from ..._core.tolerances import Tolerance, precision
from ..angles import live_columns
from .by_moments import mean_gaps
from .untestable import too_small

RIDGE = 4.0
"""Units of rounding added to each covariance, so that a group may be constant in a direction."""

_CONSTANT = 32.0
"""A group is constant in a direction whose variance is under this many units of rounding."""


class WaldStatistic(NamedTuple):
    """T, and what its law needs. ``I - A_j`` is group j's part in the contrasts' covariance."""

    value: Array  # (b,)
    rank: Array  # (b,), as floats; -1 for data that are not finite
    counts: Array  # (b, c)
    dimensions: Array  # (b, c): the trace of each part
    squares: Array  # (b, c): the trace of its square


@jit
def by_precisions(
    be: Backend, x: Array, weights: Array | None, codes: Array, *, groups: int, tolerance: Tolerance
) -> tuple[WaldStatistic, Array]:
    """The fast path, and flags where a covariance that it inverts is not well-conditioned."""
    xp, (b, _, p) = be.xp, x.shape
    known = moments(be, x, weights, codes, groups, pooled=False)
    counts, shift, mean = known.count, known.shift, known.mean
    divisors = (counts * (counts - 1))[..., None]
    if groups == 2:  # T needs only the inverse of V_1 + V_2, and A_2 is I - A_1
        first, second = (known.gram[:, j, ...] / divisors[:, j, ...] for j in (0, 1))
        known = known._replace(count=1 / (counts - 1), gram=first + second)
        root, flags = pooled_root(be, known, tolerance)[1:]
        value = be.squares(be.product(mean_gaps(known), root))[:, 0]
        part = traces_of(be, be.product(first, be.product(root, root.mT))[:, None, ...])
        traces = [xp.concat(pair, axis=1) for pair in zip(part, _of_rest(p, *part), strict=True)]
        flags = flags | xp.any(counts[:, :, 0] <= 1, axis=1)
    else:
        precisions, flags = group_roots(be, known, tolerance)[1:]
        del known  # each of these stacks may be a third as large as the data
        precisions = be.product(precisions, precisions.mT) * divisors
        root = be.cholesky(xp.sum(precisions, axis=1))[1]
        stacked = xp.reshape(precisions, (b, groups * p, p))
        shares = be.product(stacked, be.product(root, root.mT))  # the transposes of the A_j

        def less_common(means: Array) -> Array:
            return means - be.product(xp.reshape(means, (b, 1, groups * p)), shares)

        # The first step takes off any offset. No one group's mean could serve for that: a far row
        # would move it, and the gaps among the other groups would be lost.
        gaps = less_common(less_common(shift) + mean)[:, :, None, :]
        value = _dot(be, be.product(gaps, precisions)[:, :, 0, :], gaps[:, :, 0, :])
        del precisions, stacked
        traces = _of_rest(p, *traces_of(be, xp.reshape(shares, (b, groups, p, p))))
        flags = flags | ~xp.isfinite(value)
    return WaldStatistic(value, be.full((b,), float(p), x.dtype), counts[:, :, 0], *traces), flags


@jit
def by_pooling(
    be: Backend,
    z: Array,
    weights: Array | None,
    codes: Array,
    *,
    groups: int,
    ridge: float = RIDGE,
    tolerance: Tolerance | None = None,
) -> WaldStatistic:
    """The fallback of permutations, for a ``(b, n, k)`` basis. Any covariance may be singular.

    It takes one pass over the rows, where `by_qr` takes two for each group, and it may make a huge
    statistic too small. A basis needs no `tolerance`, which is taken only because the fast path
    takes it.
    """
    xp, (n, k), eps = be.xp, z.shape[1:], precision(be, z).eps
    live, identity = xp.astype(live_columns(be, z, weights), z.dtype), be.eye(k, z.dtype)
    padding = (1 - live)[:, None, :] * identity
    known = moments(be, z, weights, codes, groups, pooled=False)
    means = known.shift + known.mean
    counts, rank, present = known.count, xp.sum(live, axis=-1), known.count[..., None] > 0
    variances = known.gram * reciprocal(be, counts * (counts - 1), counts > 1)[..., None]

    # A group that is constant throughout has only the rounding of its mean to go by.
    least = eps**1.5 / n * identity[None, None, ...]
    size, floor = (_trace(be, be.stop_gradient(v))[..., None, None] for v in (variances, least))
    size, least = size + xp.where(size <= floor, floor, 0.0), xp.where(size <= floor, least, 0.0)
    variances = variances + size * padding[:, None, ...]
    untestable = too_small(be, counts[:, :, 0], rank)
    variances = xp.where(untestable[:, None, None, None], identity, variances)
    margins = be.stop_gradient(variances) - (least + _CONSTANT * eps * size * identity)
    singular = ~xp.all(be.diagonal(be.cholesky(margins)[0]) > 0, axis=(1, 2))
    none = xp.zeros_like(margins)
    constant = size * be.recompute_where(singular, none, _negative_projector, (margins,))
    rounding = least + eps * (ridge * size * identity + _CONSTANT * constant)
    value, shares = _pool(be, means[..., None], variances + rounding, present)

    parts = xp.where(present, (identity - shares) * live[:, None, None, :], 0.0)
    parts = be.if_any(singular, parts, _where_groups_vary, parts, variances, constant)
    return WaldStatistic(value, rank, counts[:, :, 0], *traces_of(be, parts))


def traces_of(be: Backend, parts: Array) -> list[Array]:
    """The traces of some matrices, and of their squares."""
    return [_trace(be, parts), _dot(be, parts, parts.mT)]


def _of_rest(p: int, trace: Array, of_square: Array) -> list[Array]:
    """The same for the identity less those matrices."""
    return [p - trace, (p - 2 * trace) + of_square]


def _dot(be: Backend, left: Array, right: Array) -> Array:
    """The sum of the products of the entries of each pair of matrices."""
    shape = (*left.shape[:-2], left.shape[-2] * left.shape[-1])
    return be.xp.vecdot(be.xp.reshape(left, shape), be.xp.reshape(right, shape))


def _negative_projector(be: Backend, symmetric: Array) -> Array:
    values, vectors = be.eigh(symmetric)
    return be.product(be.xp.where(values[..., None, :] < 0, vectors, 0.0), vectors.mT)


def _where_groups_vary(be: Backend, parts: Array, variances: Array, constant: Array) -> Array:
    """Restrict each group's ``I - A`` to the directions in which that group varies.

    Groups that are constant in a direction test nothing among themselves there, so the traces then
    add up to the rank of the contrasts' covariance. If no group varies at all, nothing is changed.
    """
    xp = be.xp
    # This projects on a covariance's span even as that turns, and so has the right derivative.
    root = cholesky(be, variances + constant)[1]
    restricted = parts - (parts @ constant @ root) @ root.mT
    some_vary = xp.sum(_trace(be, restricted), axis=1) > 0.5
    return xp.where(some_vary[:, None, None, None], restricted, parts)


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
