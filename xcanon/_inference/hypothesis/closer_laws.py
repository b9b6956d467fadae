"""Laws for the criteria at sizes where R's F laws do not hold their level.

That is so with several roots and few degrees of freedom for the error. The arguments are p
responses, and q and v degrees of freedom for the hypothesis and the error, and `df2` of R's law;
m is ``v - p``.
"""

from typing import NamedTuple

from ..._backend import HOST, Array, Backend

_TERMS = 8
"""Terms of the cumulants' series that are summed before an integral takes over."""

_INFINITE = 1e7
"""With this many degrees of freedom in its denominator, an F law stands for a χ² law."""


class Law(NamedTuple):
    """Where it is `needed`, the score has about the law of ``shift + scale * F(df1, df2)``."""

    needed: Array
    df1: Array
    df2: Array
    shift: Array | None = None
    scale: Array | None = None
    """None if the law is that of R's F statistic, and not of the score."""


def _or_placeholder(be: Backend, needed: Array, *values: Array) -> tuple[Array, ...]:
    """Dimensions for which every formula here has a value and a derivative."""
    return tuple(be.xp.where(needed, value, 4.0) for value in values)


def pillai(be: Backend, p: Array, q: Array, v: Array, df2: Array) -> Law:
    """Muller's (1998) Beta law, which has the trace's mean and variance. R's has only the mean.

    It is needed where the variance is a quarter under that of R's law.
    """
    s, total = be.xp.minimum(p, q), v + q
    exact, as_in_r = (total - s) * (s * total + 2), s * (total - 1) * (total + 2)
    needed = (s > 1) & (v >= p) & (exact < 0.75 * as_in_r)
    exact, both = _or_placeholder(be, needed, exact, s * total)
    growth = ((both + 2) * as_in_r / exact - 2) / both
    return Law(needed, growth * p * q, growth * df2)


def hotelling_lawley(be: Backend, p: Array, q: Array, v: Array, df2: Array) -> Law:
    """McKeon's (1974) F law, which has the trace's mean and variance. R's has only the mean.

    It is needed where the variance is 31% above that of R's law, whose level at 5% is 7.2% there.
    (car's standard example, Soils, is at 30%, and so keeps its published p-values.) For m up to 3
    the variance is infinite, and the law takes the power of the trace's tail instead.
    """
    xp, m = be.xp, v - p
    too_narrow = (v - 1) * (m + q - 1) * (df2 - 4) > 1.31 * m * (m - 3) * (p * q + df2 - 2)
    needed = (xp.minimum(p, q) > 2) & (m >= 0) & (too_narrow | (m <= 3))
    p, q, m = _or_placeholder(be, needed, p, q, m)
    finite = xp.where(m > 3, m, 4.0)
    spare = finite * (finite - 3)
    df2 = 4 + (p * q + 2) * spare / ((finite + p - 1) * (finite + q - 1) - spare)
    scale = xp.where(m > 3, (df2 - 2) / (df2 * (finite - 1)), 1 / (m + 1))
    return Law(needed, p * q, xp.where(m > 3, df2, m + 1), xp.zeros_like(m), p * q * scale)


def wilks(be: Backend, p: Array, q: Array, v: Array, df2: Array) -> Law:
    """The shifted χ² law that has the first three cumulants of ``-log Λ``.

    It is needed where Rao's law has its mean a tenth of a standard deviation too low.
    """
    xp, s, m = be.xp, be.xp.minimum(p, q), v - p
    # That shortfall is under s**2.5 / (m + s / 2)**1.5 / 20, which rules out most sizes.
    near = (s > 2) & (m >= 0) & (s**5 > 4 * (m + s / 2) ** 3)
    if be is HOST and not near.any():
        return Law(near, p * q, df2)
    p, q, m, df2 = _or_placeholder(be, near, p, q, m, df2)
    sums = _cumulant_sums(be, m, xp.stack([xp.zeros_like(p), p + q, p, q], axis=-1))
    mean, variance, third = (c[..., 0] + c[..., 1] - c[..., 2] - c[..., 3] for c in sums)
    power = (df2 + p * q / 2 - 1) / (m + (p + q - 1) / 2)
    rao_mean = power * (xp.log1p(p * q / (df2 - 1)) - 1 / (6 * (df2 - 1) ** 2))
    needed = near & (mean - rao_mean > 0.1 * xp.sqrt(variance))
    scale = 2 * variance**2 / third
    df1 = 2 * scale**2 / variance
    return Law(needed, df1, xp.full_like(df1, _INFINITE), mean - scale, scale)


def _cumulant_sums(be: Backend, m: Array, steps: Array) -> tuple[Array, Array, Array]:
    """``(k - 1)! Σ ceil(t / 2) (2 / (y + t))**k`` over t from 1, at ``y = m + steps``.

    Λ is a product of Beta variables, and so ``-log Λ`` has the cumulants of a sum of exponential
    ones. The k-th is a second difference of these sums, in which all that is linear in y cancels,
    the divergent parts included.
    """
    xp, y = be.xp, m[..., None] + steps
    t = be.asarray(list(range(1, _TERMS + 1)), y.dtype)
    means = 2 / (y[..., None] + t)
    first, second, third = (xp.sum(xp.ceil(t / 2) * means**k, axis=-1) for k in (1, 2, 3))
    start, lag = y + (_TERMS + 0.5), y - 0.5
    log = xp.log1p(steps / start[..., :1])
    return (
        first + lag * log + 0.25 / start,
        second - 2 * log + 2 * (_TERMS + 1) / start,
        2 * third + 8 / start - 4 * lag / start**2,
    )


CLOSER_LAWS = {"pillai": pillai, "wilks": wilks, "hotelling_lawley": hotelling_lawley}
