"""Euclidean distances between whitened rows: symmetric, never negative, 0 between equal rows."""

from .._backend import Array, Backend, jit, replayed

_STRIDE = 8
"""Columns added per step of the loop, which a compiler then fuses into one pass."""


@replayed
def distances(
    be: Backend, a: Array, b: Array, rounding_bound: Array | None, *, root: bool = False
) -> Array:
    """Squared distances, or with `root` distances, from ``(s, n, k)`` rows to ``(s, m, k)`` rows.

    A product gives equal rows different bits, so rows within `rounding_bound` ``(s,)`` times their
    length of each other are at distance 0. The derivative of a root there is 0.
    """
    slack = [
        be.full(z.shape[:-1], 0.0, z.dtype)
        if rounding_bound is None
        else rounding_bound[:, None] ** 2 * be.squares(z)
        for z in be.stop_gradient((a, b))
    ]
    fused = be.kernel("distances", a, b, *slack, root=root)
    if fused is not None:
        return fused
    if be.differentiable:
        squared = be.with_derivative_of(summed_differences, _expanded, a, b, *slack, root=False)
        return safe_root(be, squared) if root else squared
    return summed_differences(be, a, b, *slack, root=root)


def safe_root(be: Backend, squared: Array) -> Array:
    """The square root, with derivative 0 at 0."""
    xp = be.xp
    return xp.where(squared == 0, 0.0, xp.sqrt(xp.where(squared == 0, 1.0, squared)))


@jit
def summed_differences(
    be: Backend, a: Array, b: Array, slack_a: Array, slack_b: Array, *, root: bool
) -> Array:
    """Sum the squared differences, and set to 0 a sum under the two rows' slack.

    Unlike the expanded square, this does not cancel for close rows, and it is exactly symmetric.
    """
    xp = be.xp
    sets, n, k = a.shape
    m = b.shape[1]

    def by_rows(a: Array, b: Array, slack_a: Array, slack_b: Array) -> Array:
        def rows(a: Array, slack_a: Array) -> Array:
            def add(first: int, count: int, total: Array) -> Array:
                for j in range(count):
                    gap = a[..., first + j][:, :, None] - b[..., first + j][:, None, :]
                    total = total + gap * gap
                return total

            total = be.full((a.shape[0], a.shape[1], m), 0.0, a.dtype)
            total = be.loop(
                k // _STRIDE, lambda at, total: add(at * _STRIDE, _STRIDE, total), total
            )
            total = add(k - k % _STRIDE, k % _STRIDE, total)
            total = xp.where(total < slack_a[:, :, None] + slack_b[:, None, :], 0.0, total)
            return xp.sqrt(total) if root else total

        return be.map_blocks(rows, (a, slack_a), axis=1, cost=a.shape[0] * m)

    if sets < 8:
        return by_rows(a, b, slack_a, slack_b)
    return be.map_blocks(by_rows, (a, b, slack_a, slack_b), cost=n * m)


def _expanded(be: Backend, a: Array, b: Array, *slack: Array, root: bool) -> Array:
    return be.squares(a)[:, :, None] + be.squares(b)[:, None, :] - 2 * (a @ b.mT)
