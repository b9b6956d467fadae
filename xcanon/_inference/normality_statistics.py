"""The statistics of the tests of normality, from an orthonormal basis z of the centred data."""

from .._backend import Array, Backend, Tree, jit
from .._core.moments import gram_of
from .._core.regression import products
from .._core.sums import or_ones, weigh
from .normality_laws import smoothing
from .pair_sums import pair_sum


@jit
def skewness_and_kurtosis(
    be: Backend, z: Array, weights: Array | None, count: Array, rank: Array
) -> Array:
    """The skewness, and the kurtosis less the squared rank, ``(b, 2)``.

    That difference comes from the variance of the leverages. Near rank n - 1 it is so small that
    adding the squared rank would round it away.
    """
    xp = be.xp
    _, n, k = z.shape

    def moments(z: Array, weights: Array | None, mean_leverage: Array) -> Array:
        w, leverage = or_ones(be, weights, z), be.squares(z)[:, :, None]

        def third_moments(axis: Array) -> Array:
            slab = gram_of(be, z, weigh(z[:, :, axis][:, :, None], weights))
            return xp.sum(be.squares(slab), axis=-1)

        if k * k <= n:
            cubes = xp.sum(be.map_range(third_moments, k), axis=-1)
        else:
            cubes = pair_sum(be, lambda entry: entry * entry * entry, z, z, w)
            cubes = cubes + products(be, w * leverage, leverage * leverage, weights)[:, 0, 0]
        deviation = leverage - mean_leverage[:, None, None]
        return xp.stack([cubes, products(be, deviation, deviation, weights)[:, 0, 0]], axis=-1)

    return count[:, None] * be.map_blocks(moments, (z, weights, rank / count), cost=n * k // 2)


@jit
def henze_zirkler_excess(
    be: Backend, z: Array, weights: Array | None, count: Array, rank: Array
) -> Array:
    """The Henze-Zirkler statistic less 1, ``(b, 1)``.

    Each row paired with itself gives that 1. In many dimensions the rest is so small that adding
    them would round it away.
    """
    xp = be.xp
    beta = smoothing(count, rank)

    def sums(z: Array, weights: Array | None, beta: Array, count: Array) -> Tree:
        w, beta = or_ones(be, weights, z), beta[:, None, None]
        z = z * xp.sqrt(beta * count[:, None, None])
        half, ones = -be.squares(z)[:, :, None] / 2, xp.ones_like(w)
        # The product of two of these rows is minus half their squared distance.
        left, right = xp.concat([z, half, ones], axis=-1), xp.concat([z, ones, half], axis=-1)
        pairs = pair_sum(be, xp.exp, left, right, w) + products(be, w, w - 1, None)[:, 0, 0]
        return pairs, products(be, w, xp.exp(half / (1 + beta)), None)[:, 0, 0]

    pairs, singles = be.map_blocks(
        sums, (z, weights, beta, count), cost=z.shape[1] * (z.shape[2] + 2) // 2
    )
    singles = 2 * (1 + beta) ** (-rank / 2) * singles
    return (pairs / count - singles + count * (1 + 2 * beta) ** (-rank / 2))[:, None]
