"""Ellison's rule from a factor of the training rows' total scatter, which ignores their labels.

In coordinates z where that scatter is I, let U have the rows ``sqrt(count) * mean`` of the c
classes. The pooled scatter is ``I - U'U``, and its inverse is ``I + L'L``, where ``L = V'U`` and
``V V'`` is the inverse of the c x c matrix ``I - U U'``. So new labels cost no new factorisation.

Squared distances have the classes on their last axis but one. With r arrangements of the labels
they are ``(t, m, c, r)``, for m held-out rows.
"""

import math
from typing import Any, NamedTuple

from ..._backend import Array, Backend, Tree, jit
from ..._core.distances import safe_root
from ..._core.factor import factor
from ..._core.factorization import scalings
from ..._core.sums import reciprocal
from ..._core.tolerances import Tolerance, precision

_MARGIN = 16
"""Differences within this many eps are rounding."""


class Metric(NamedTuple):
    """The classes of the training rows, and the inverse of their pooled scatter."""

    counts: Array  # (t, c, 1)
    means: Array  # (t, c, k)
    further: Array  # (t, k, c): L'
    null: Array  # (t, k, c): the part of L' along which the classes differ and do not vary


@jit
def class_means(be: Backend, z: Array, weights: Array, members: Array) -> tuple[Array, Array]:
    """The counts ``(t, c, 1)`` and the means, for indicators `members` ``(t, n, c)``."""
    weighted = (members * weights).mT
    counts = be.xp.sum(weighted, axis=2, keepdims=True)
    return counts, be.product(weighted, z) * reciprocal(be, counts, counts > 0)


def metric_of(
    be: Backend, z: Array, weights: Array, members: Array, classes: Tree, penalty: Array | None
) -> Metric:
    """``I - U U'`` cancels for classes far apart, so it is factored as a Gram matrix.

    Its rows are the residuals of the scaled indicators on z, and `penalty` for a ridge. A small
    multiple of I keeps it regular, and gives a direction with no variance a very large weight.
    """
    xp, (counts, means), floor = be.xp, classes, precision(be, z).eps ** 0.75
    root = safe_root(be, counts).mT
    scaled = means.mT * root
    residuals = members * reciprocal(be, root, root > 0) - be.product(z, scaled)
    least = be.eye(root.shape[2], z.dtype) * xp.where(root > 0, floor, xp.ones_like(root))
    more = least if penalty is None else xp.concat([least, penalty * root], axis=1)
    rows = xp.concat([residuals, more], axis=1)
    weights = xp.concat([weights, xp.ones_like(more[:, :, :1])], axis=1)
    inverse = scalings(factor(be, rows, weights, tolerance=Tolerance(0.0), centre=False))
    further = be.product(scaled, inverse)
    return Metric(counts, means, further, floor * be.product(further, inverse.mT))


def within_coordinates(be: Backend, z: Array, metric: Metric) -> Array:
    """Rows in k + c coordinates, whose Euclidean metric is that of the pooled scatter."""
    return be.xp.concat([z, be.product(z, metric.further)], axis=-1)


def _to_each(be: Backend, z: Array, metric: Metric) -> Tree:
    """Squared distances ``(t, c, m)`` from the means: in all, and where there is no variance.

    Only along the c further axes can they cancel, so only those are taken by differences.
    """
    xp, c = be.xp, metric.means.shape[1]
    axes = xp.concat([metric.further, metric.null, metric.means.mT], axis=2)
    rows, means = axes.mT @ z.mT, be.product(metric.means, axes)
    plain = be.squares(z)[:, None, :] - 2 * rows[:, 2 * c :, :]
    plain = plain + be.squares(metric.means)[..., None]

    def along(start: int, sums: Array) -> Array:
        def add(at: Any, sums: Array) -> Array:
            return sums + (rows[:, start + at, None, :] - means[:, :, start + at, None]) ** 2

        return be.loop(c, add, sums)

    return along(0, xp.where(plain > 0, plain, 0.0)), along(c, xp.zeros_like(plain))


@jit
def class_scores(
    be: Backend, z: Array, metric: Metric, members: Array, held: Array | None
) -> tuple[Array, Array | None]:
    """The `scores` ``(t, c, m)`` of the rows of `z`. Fitted rows give up the weight `held`.

    For those, the last result of `left_out` comes second.
    """
    z, metric, held = be.stop_gradient((z, metric, held))
    (squares, decisive), counts, rest = _to_each(be, z, metric), metric.counts, None
    if held is not None:
        members = be.eye(counts.shape[1], z.dtype) @ members.mT  # in the order of `squares`
        gaps = _to_each(be, metric.means, metric)[0] @ members
        squares, counts, rest = left_out(be, squares, gaps, members, counts, held.mT)
    # As in the classifier, the counts play no part in the directions that have no variance.
    return scores(be, squares + decisive / counts, counts), rest


def scores(be: Backend, squares: Array, counts: Array) -> Array:
    """What the rule minimises. A tie up to rounding goes to the first class."""
    xp, c = be.xp, squares.shape[-2]
    later = xp.astype(be.arange(c), squares.dtype)[:, None] * precision(be, squares).eps
    weighted = squares * (counts / (counts + 1) * (1 + _MARGIN * later))
    return xp.where(counts > 0, weighted, math.inf)


def left_out(
    be: Backend, squares: Array, gaps: Array, members: Array, counts: Array, held: Array
) -> tuple[Array, Array, Array]:
    """The squared distances and counts, had each row been left out (Sherman and Morrison).

    `gaps` are the squared distances from the mean of the row's own class to the others. Last comes
    the share of the scatter that is left in the row's direction.
    """
    xp, least = be.xp, _MARGIN * precision(be, squares).eps
    own = xp.sum(members * squares, axis=-2, keepdims=True)
    size = xp.sum(members * counts, axis=-2, keepdims=True)
    stretch = size * reciprocal(be, size - held, size > held)
    rest = 1 - held * stretch * own
    rest, products = xp.where(rest > least, rest, least), (squares + own - gaps) / 2
    squares = squares + products * products * (held * stretch / rest)
    return squares * (1 + members * (stretch * stretch - 1)), counts - members * held, rest


@jit
def crossnobis(be: Backend, z: Array, weights: Array, members: Array, metric: Metric) -> Tree:
    """Training times held-out differences, ``(t, c, c)``; and 1 where `z` has both classes."""
    counts, means = class_means(be, z, weights, members)
    fitted, held = (within_coordinates(be, one, metric) for one in (metric.means, means))

    def with_class(j: Tree) -> Array:
        return be.xp.sum((fitted - fitted[:, j, None, :]) * (held - held[:, j, None, :]), axis=-1)

    both = be.xp.astype((counts > 0) & (counts.mT > 0), z.dtype)
    return be.map_range(with_class, counts.shape[1]) * both, both


def rearranged_squares(
    be: Backend, sums: Array, counts: Array, z: Array, *, with_gaps: bool
) -> tuple[Array, Array | None]:
    """Squared distances by products alone, and those between the means, ``(t, c, c, r)``.

    `sums` ``(t, r, c, k)`` and `counts` ``(t, r, c, 1)`` are those of the training classes.
    """
    xp, (t, r, c, k), m = be.xp, sums.shape, z.shape[1]
    per_root = reciprocal(be, safe_root(be, counts), counts > 0)
    scaled = sums * per_root
    gram = be.product(scaled, scaled.mT)
    identity = be.eye(c, z.dtype) * (1 + _MARGIN * k**0.5 * precision(be, z).eps)
    inverse = be.cholesky(identity - gram)[1]
    further, solver = be.product(inverse.mT, scaled), inverse * per_root

    def along(axes: Array) -> Array:
        axes = xp.reshape(xp.permute_dims(axes, (0, 2, 1, 3)), (t, c * r, k))
        return xp.reshape(z @ axes.mT, (t, m, c, r))

    products = be.product(solver, be.product(inverse.mT, gram)) * per_root.mT
    lengths = be.diagonal(products).mT[:, None, :, :]
    common = be.squares(along(further), -2) + be.squares(z)[:, :, None]
    squares = along(be.product(-2 * solver, further)) + lengths + common[:, :, None, :]
    if not with_gaps:
        return squares, None
    return squares, lengths + xp.permute_dims(lengths, (0, 2, 1, 3)) - 2 * xp.moveaxis(
        products, 1, -1
    )
